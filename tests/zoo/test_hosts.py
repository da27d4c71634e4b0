"""`zoo train` on several hosts, each with its own folders and caches, must end as one undisturbed process does."""

import faulthandler
import os
import re
import shutil
import signal
import socket
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close

import parallel
import zoo
from parallel._internal import Channel, Disagreement
from parallel._sharding import channel
from tests.forked import NO_GPU, Job, Programs, free_port, metrics
from tests.hosts import Hosts, srun_variables
from tests.ranks import ROOT, run_ranks
from tests.zoo.small import small_model
from tests.zoo.test_resume_faults import (  # noqa: F401 (fixtures)
    assert_same_run,
    before_step,
    command,
    saved,
    signalled,
    train,
    undisturbed,
)
from zoo._cli import finish
from zoo._cli.model import ModelSettings, choose_model
from zoo._data.tokenize import cache
from zoo._pretrained import copies
from zoo._training.checkpoint import saving

# ruff: noqa: F811 (the fixtures are imported)


@pytest.mark.quick("SIGUSR1")
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2], ids=lambda number: number.name)
def test_a_schedulers_notice_saves(number, command, tmp_path):
    assert f"stopped by {number.name} after step 5" in signalled(command(tmp_path), tmp_path, 5, number, 128 + number)
    assert saved(tmp_path) == [3, 5]


def handle_the_notice_oneself():
    signal.signal(signal.SIGUSR1, lambda *_: print("mine"))
    faulthandler.register(signal.SIGUSR2, file=2)  # in C, where `signal.getsignal` does not look
    before_step(2, signal.raise_signal, signal.SIGUSR1)
    before_step(2, signal.raise_signal, signal.SIGUSR2)


def test_a_program_keeps_its_own_use_of_a_notice(command, tmp_path):
    output = Job(train, command(tmp_path, "--steps", 3), handle_the_notice_oneself).finish()
    assert "mine" in output and "most recent call first" in output


def load_copies(folder):
    """Ranks 0 and 2 share a copy."""
    mesh, (model, params) = parallel.Mesh(data=3), small_model()
    os.chdir(folder / "aba"[mesh.rank])
    assert_close(parallel.gather(zoo.load("same", mesh=mesh, dtype=torch.float64)[1]), params)
    with (
        mock.patch.object(socket, "gethostname", lambda: f"host{mesh.rank}"),
        mock.patch.object(copies, "_checksum", None),
    ):
        zoo.load(folder / "a/same", mesh=mesh)  # in a folder that all hosts share, there is nothing to compare
    with pytest.raises(Disagreement, match=r"disagree: the model's layers is 1 on rank 0 and 2 on rank 1\. Every"):
        zoo.load("deeper", mesh=mesh)
    other = r"holds other weights for rank 1 than for rank 0: \S*embed\S*weight\."
    with pytest.raises(Disagreement, match=other):
        zoo.load("other", mesh=mesh)
    with pytest.raises(Disagreement, match=other):  # as with --no-shard-params
        choose_model(ModelSettings(model="other", tokenizer="bytes"), 0, Channel(mesh), device="cpu")
    with pytest.raises(Disagreement, match="adapter holds other weights"):
        zoo.lora.load(model, parallel.shard(params, mesh), "adapter")
    with pytest.raises((Disagreement, ValueError), match="no config.json" if mesh.rank == 1 else "Rank 1 has failed"):
        zoo.load("half", mesh=mesh)


def test_copies_of_a_model_must_be_equal(tmp_path):
    model, params = small_model()
    swapped = params["embed.weight"][[*range(29), 30, 29]]  # which no sum would notice
    for seed, (host, embedding) in enumerate({"a": params["embed.weight"], "b": swapped}.items()):
        zoo.save(model, params, tmp_path / host / "same")
        zoo.save(model, params | {"embed.weight": embedding}, tmp_path / host / "other")
        zoo.save(*small_model(layers=1 + seed), tmp_path / host / "deeper")
        zoo.lora.save(*zoo.lora.add(model, params, seed=seed), tmp_path / host / "adapter")
    zoo.save(model, params, tmp_path / "a/half")
    (tmp_path / "b/half").mkdir()
    run_ranks(load_copies, 3, tmp_path)


def load_in_turns(folder):
    mesh, (model, params) = parallel.Mesh(data=2), small_model()
    expected = zoo.lora.load(model, params, folder / "adapter")[1]
    unnamed = init_device_mesh("cpu", (2,))
    own = {name: distribute_tensor(x, unnamed, [Shard(0)]) for name, x in params.items()}
    assert_close(parallel.gather(zoo.lora.load(model, own, folder / "adapter")[1]), expected)
    channel._SECONDS_TO_ARRIVE = 0.1
    if mesh.rank:
        dist.barrier()
    with pytest.warns(UserWarning, match="are not compared"):
        loaded = zoo.lora.load(*zoo.load(folder / "model", mesh=mesh, dtype=torch.float64), folder / "adapter")[1]
    if not mesh.rank:
        dist.barrier()
    assert_close(parallel.gather(loaded), expected)


def test_rank_zero_may_load_first_and_a_device_mesh_needs_no_names(tmp_path):
    zoo.save(*small_model(), tmp_path / "model")
    zoo.lora.save(*zoo.lora.add(*small_model()), tmp_path / "adapter")
    run_ranks(load_in_turns, 2, tmp_path, timeout=60)


def delay(owner, name, seconds):
    """Its first call takes that much longer."""
    f, delays = getattr(owner, name), [seconds]
    setattr(owner, name, lambda *args: time.sleep(delays.pop() if delays else 0) or f(*args))


def be_slow(folder, seconds):
    """Each in its turn, while the other waits."""
    os.environ["FUNCZOO_CACHE"] = str(folder / os.environ["RANK"])
    if os.environ["RANK"] == "1":
        delay(cache, "_write", seconds)
        delay(saving.PendingSave, "_write", seconds)
    else:
        delay(finish, "_mapped", seconds)
        delay(finish, "_write", seconds)


@pytest.mark.slow
def test_tokenizing_saving_and_exporting_may_outlast_the_timeout(command, undisturbed, tmp_path):
    Job(train, command(tmp_path / "run", "--timeout", 6), be_slow, tmp_path, 8, world=2).finish()
    assert_same_run(tmp_path / "run", undisturbed, exact=False)


def train_in_its_own_folder(flags, folders):
    os.chdir(folders[int(os.environ["RANK"])])
    saving._SECONDS_TO_APPEAR = 0.3
    train(flags)


@pytest.mark.quick("a resume")
@pytest.mark.parametrize("kind", ["a new run", "a resume"])
def test_a_folder_that_is_not_shared_is_refused_and_stays_as_it_is(kind, command, undisturbed, tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder in folders:
        folder.mkdir()
    if kind == "a resume":
        shutil.copytree(undisturbed, tmp_path / "a/run")
    output = Job(train_in_its_own_folder, command("run", "--steps", 15), folders, world=2).finish(1)
    assert output.count("need a folder that all hosts share") == 2 and "damaged" not in output
    assert saved(tmp_path / "a/run") == [6, 9, 12] * (kind == "a resume")


@pytest.fixture
def srun(command, tmp_path):
    """Starts train.py on two hosts, with only SLURM's variables. The run's folder is the only one that they share."""
    flags = command("run")
    (tmp_path / "shared").mkdir()
    with Hosts(tmp_path, 2) as hosts:
        for name in hosts.names:
            shutil.copytree(Path(flags[1]).parent, tmp_path / name)
            (tmp_path / name / f"mount-{name}").symlink_to(tmp_path / "shared")

        def start(tasks, *more, folder=None, **env):
            commands, envs, folders = [], [], []
            for slurm in srun_variables(tasks, "node[01-02]"):
                name = hosts.names[host := int(slurm["SLURM_NODEID"])]
                own = "--model", "model", "--data", "text.txt", "--out", f"mount-{name}/run"
                commands.append([*hosts.enter[host], sys.executable, ROOT / "train.py", *flags, *own, *more])
                envs.append(slurm | NO_GPU | {"FUNCZOO_CACHE": str(tmp_path / name / "cache")} | env)
                folders.append(folder or tmp_path / name)
            return Programs(commands, envs, folders, limit=400)

        start.hosts, start.out = hosts, tmp_path / "shared/run"
        yield start


@pytest.mark.slow
def test_srun_forms_one_run_on_hosts_whose_names_mean_the_loopback(srun, undisturbed):
    assert srun([2, 1], "--mesh", "seq=3").finish().count("Mesh(seq=3)") == 1
    assert_same_run(srun.out, undisturbed, exact=False)


@pytest.mark.slow
def test_a_bare_srun_forms_one_run_across_hosts(srun, undisturbed, tmp_path):
    given = "--model", tmp_path / "node01/model", "--data", tmp_path / "node01/text.txt", "--out", srun.out
    assert srun([2, 1], *given, folder=tmp_path).finish().count("Mesh(data=3)") == 1
    assert_same_run(srun.out, undisturbed, exact=False)


@pytest.mark.slow
def test_a_cut_link_ends_both_hosts_and_the_run_goes_on_later(srun, undisturbed):
    more = "--mesh", "data=2", "--timeout", 15, "--no-shard-params", "--decay-steps", 12, "--warmup-steps", 1
    with srun([1, 1], *more, "--steps", 10**6, "--keep", 10**6) as job:
        job.until(lambda: 6 in saved(srun.out))
        srun.hosts.link(1, "down")
        for process in job.ranks:
            process.join(60)
        assert [process.exitcode for process in job.ranks] == [1, 1], job.output
        assert job.output.count("lost touch with another rank") == 2 and "Traceback" not in job.output, job.output
    srun.hosts.link(1, "up")
    last = max(*saved(srun.out), 12) + 1
    assert "resuming from the checkpoint" in srun([1, 1], *more, "--steps", last).finish()
    assert [line["step"] for line in metrics(srun.out)] == list(range(1, last + 1))
    losses = [[line["loss"] for line in metrics(out)[:12]] for out in (srun.out, undisturbed)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.slow
def test_an_interface_that_reaches_no_other_host_is_named(srun):
    output = srun([1, 1], "--mesh", "data=2", "--timeout", 10, GLOO_SOCKET_IFNAME="lo").finish(1)
    assert len(re.findall("error: .*set GLOO_SOCKET_IFNAME", output)) == 2, output


SRUN = """#!{python}
import os, subprocess, sys
command = sys.argv[sys.argv.index("python") + 1 :]
tasks = [subprocess.Popen([sys.executable, *command], env=os.environ | env) for env in {variables}]
sys.exit(max(task.wait() for task in tasks))
"""


@pytest.mark.slow
def test_the_batch_script_outlasts_the_time_limit_and_pre_emption(command, tmp_path):
    """With stand-ins for srun and scontrol. The test sends the signals that SLURM would."""
    script, out, requeued = ROOT / "docs/train.sbatch", tmp_path / "runs/job-4711", tmp_path / "requeued"
    srun = SRUN.format(python=sys.executable, variables=srun_variables([2]))
    for name, text in {"srun": srun, "scontrol": f'#!/bin/sh\necho "$@" >> "{requeued}"\n'}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "train.py").symlink_to(ROOT / "train.py")
    flags = command("", "--no-shard-params", "--save-every", 10**6)
    del flags[flags.index("--out") : flags.index("--out") + 2]
    env = NO_GPU | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "4711", "MASTER_PORT": str(free_port())}

    def sbatch(steps):
        return Programs([["bash", script, *flags, "--steps", steps]], [env], [tmp_path])

    notice = signal.Signals["SIG" + re.search(r"^#SBATCH --signal=(\w+)@", script.read_text(), re.M)[1]]
    for number in notice, signal.SIGTERM:
        with sbatch(10**6) as job:
            job.until(lambda before=len(metrics(out)): len(metrics(out)) > before)  # noqa: B008
            shell = psutil.Process(job.ranks[0].pid)
            for process in [shell] * (number == signal.SIGTERM) + shell.children()[0].children():
                process.send_signal(number)
            job.finish(128 + number)
        assert saved(out)[-1] == len(metrics(out)) and requeued.read_text() == "requeue 4711\n"
    sbatch(last := saved(out)[-1] + 1).finish()
    assert [line["step"] for line in metrics(out)] == list(range(1, last + 1)) and (out / "final").exists()
    assert requeued.read_text() == "requeue 4711\n"
