"""Real processes of `zoo train` are stopped, killed, starved and moved, and must end as an undisturbed run does."""

import itertools
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from torch.testing import assert_close

import zoo
from tests.forked import LIMIT, Job, metrics
from zoo._cli.main import run

ROOT = Path(__file__).parent.parent.parent
STEPS = 12


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("given")
    (folder / "text.txt").write_text((ROOT / "LICENSE").read_text())
    model = zoo.Model(zoo.preset("tiny", dim=18, layers=1, heads=2, kv_heads=1, head_dim=8, mlp_dim=21))
    zoo.save(model, model.init(), folder / "model", tokenizer=zoo.Tokenizer.bytes())
    flags = f"--max-length 32 --tokens-per-step 64 --buckets 1 --lr 0.01 --steps {STEPS} --held-out-tokens 64"
    given = "--model", folder / "model", "--data", folder / "text.txt", *flags.split(), "--no-compile", "--device=cpu"
    return lambda out, *more: list(map(str, (*given, "--out", out, "--save-every", 3, *more)))


def train(flags, fault=None, *args):
    if fault:
        fault(*args)
    run("train", flags)


@pytest.fixture(scope="module")
def undisturbed(command, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    Job(train, command(out)).finish()
    return out


def assert_same_run(out, expected, exact=True):
    assert [line["step"] for line in metrics(out)] == list(range(1, STEPS + 1))
    for line, wanted in zip(metrics(out), metrics(expected), strict=True):
        for name in ("tokens", "count", "loss", "grad_norm"):
            assert line[name] == (wanted[name] if exact else pytest.approx(wanted[name], rel=1e-4))
    tolerance = {"rtol": 0, "atol": 0 if exact else 1e-4}
    assert_close(zoo.load(out / "final")[1], zoo.load(expected / "final")[1], **tolerance)
    assert_close(zoo.load_state(out).opt_state, zoo.load_state(expected).opt_state, **tolerance)
    assert not list(out.rglob(".saving-*"))


def saved(out):
    return sorted(int(path.name[5:]) for path in out.glob("checkpoints/step-*"))


def before_step(number, act, *args):
    call = zoo._training.step.api.TrainStep.__call__

    def disturbed(self, state, batch):
        if int(state.step) + 1 == number:
            act(*args)
        return call(self, state, batch)

    zoo._training.step.api.TrainStep.__call__ = disturbed


def wait_for_signal(out, rank=0):
    """Tells the test that the step has begun, and holds it until the test has sent its signal."""
    if int(os.environ["RANK"]) == rank:
        (out / "waiting").touch()
        while not (out / "sent").exists():
            time.sleep(0.01)


def signalled(flags, out, step, number, status, rank=0, world=1):
    with Job(train, flags, before_step, step, wait_for_signal, out, rank, world=world) as job:
        job.until((out / "waiting").exists)
        job.send(number, rank)
        (out / "sent").touch()
        output = job.finish(status)
    (out / "waiting").unlink(), (out / "sent").unlink()
    return output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_saves_and_the_same_command_gives_the_same_bits(number, command, undisturbed, tmp_path):
    output = signalled(command(tmp_path), tmp_path, 5, number, 128 + number)
    assert f"stopped by {number.name} after step 5" in output and "error" not in output
    assert saved(tmp_path) == [3, 5] and not (tmp_path / "final").exists()
    assert "resuming from the checkpoint of step 5" in Job(train, command(tmp_path)).finish()
    assert_same_run(tmp_path, undisturbed)
    assert saved(tmp_path) == [6, 9, 12]


def test_a_second_run_is_refused_and_a_second_ctrl_c_quits(command, tmp_path):
    with Job(train, command(tmp_path), before_step, 5, wait_for_signal, tmp_path) as job:
        job.until((tmp_path / "waiting").exists)
        assert "is in use by another run" in Job(train, command(tmp_path)).finish(1)
        job.send(signal.SIGINT)
        job.until(lambda: "Ctrl-C again" in job.output)
        job.send(signal.SIGINT)
        assert "error: interrupted" in job.finish(130)
    assert saved(tmp_path) == [3] and len(metrics(tmp_path)) == 4


def die_at_file_operation(out, number, after):
    """kill -9 just before a change to the folder: the one with this number, counted from the first to name `after`."""
    counter, counting = itertools.count(1), threading.Event()

    def hook(event, args):
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.rename", "os.mkdir", "os.chmod", "shutil.rmtree")) and str(out) in str(args):
            if after in str(args) and event != "shutil.rmtree":  # a start first sweeps what the last one left
                counting.set()
            if counting.is_set() and next(counter) == number:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def test_kill_9_at_every_file_operation_of_a_save(command, undisturbed, tmp_path):
    """Each start dies one operation later than the last, until one lives to the end."""
    flags, during_saves = command(tmp_path, "--keep", 1, "--save-every", 2), 0
    (tmp_path / "checkpoints").mkdir()  # so that every start counts the same operations
    for number in range(1, 60):
        (job := Job(train, flags, die_at_file_operation, tmp_path, number, "checkpoints")).finish((0, -9))
        during_saves += any(tmp_path.glob("checkpoints/.saving-*"))
        for folder in tmp_path.glob("checkpoints/step-*"):
            assert int(zoo.load_state(folder).step) == int(folder.name[5:])
        if job.codes == [0]:
            break
    assert during_saves >= 8
    assert_same_run(tmp_path, undisturbed)


def test_kill_9_at_random_moments(command, undisturbed, tmp_path):
    draw, flags = random.Random(0), command(tmp_path, "--save-every", 1)
    for step in (1, 4, 7):
        with Job(train, flags) as job:
            job.until(lambda step=step: len(metrics(tmp_path)) >= step or (tmp_path / "final").exists())
            time.sleep(draw.uniform(0, 0.03))
            job.send(signal.SIGKILL)
    Job(train, flags).finish()
    assert_same_run(tmp_path, undisturbed)


def test_kill_9_while_an_extended_run_replaces_its_model(command, undisturbed, tmp_path):
    Job(train, command(tmp_path, "--steps", 6, "--decay-steps", STEPS)).finish()
    old = zoo.load(tmp_path / "final")[1]
    Job(train, command(tmp_path), die_at_file_operation, tmp_path, 1, "/model.safetensors").finish(-9)
    assert_close(zoo.load(tmp_path / "final")[1], old, rtol=0, atol=0)
    Job(train, command(tmp_path), die_at_file_operation, tmp_path, 3, "-old/config.json").finish(-9)
    assert not (tmp_path / "final/config.json").exists()  # so nothing loads a mixture
    Job(train, command(tmp_path)).finish()
    assert_same_run(tmp_path, undisturbed)


def fill_the_disk(size, rank=0):
    """From now on the kernel refuses to let a file grow beyond `size`."""
    if int(os.environ["RANK"]) == rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_full_disk_stops_the_run_at_its_last_good_checkpoint(command, undisturbed, tmp_path):
    output = Job(train, command(tmp_path), before_step, 9, fill_the_disk, 20_000).finish(1)
    assert "error: Cannot save to" in output and "The last good checkpoint is of step" in output
    assert saved(tmp_path) in ([3], [3, 6]) and not list(tmp_path.rglob(".saving-*"))
    size = len("".join((tmp_path / "metrics.jsonl").read_text().splitlines(keepends=True)[:7])) + 50
    output = Job(train, command(tmp_path), before_step, 7, fill_the_disk, size).finish(1)
    assert "metrics.jsonl: File too large" in output and not (tmp_path / "metrics.jsonl").read_text().endswith("\n")
    assert "resuming from the checkpoint of step" in Job(train, command(tmp_path)).finish()
    assert_same_run(tmp_path, undisturbed)


def test_damaged_checkpoints_are_passed_over_and_kept(command, undisturbed, tmp_path):
    shutil.copytree(undisturbed, out := tmp_path / "run", ignore=shutil.ignore_patterns("final"))
    (newest,), (older,) = (out.glob(f"checkpoints/step-{step:08}/*.safetensors") for step in (12, 9))
    newest.write_bytes(newest.read_bytes()[:-900] + b"\x55" * 4 + newest.read_bytes()[-896:])
    older.write_bytes(older.read_bytes()[:5000])
    output = Job(train, command(out)).finish()
    for text in ("does not match its checksum", "has 5,000 bytes", "checkpoint of step 6", "steps 7 to 12 are in no"):
        assert text in output
    assert len(list(out.glob("checkpoints/damaged-*"))) == 2
    assert_same_run(out, undisturbed)


def test_a_run_moves_from_data_to_one_process_to_seq(command, undisturbed, tmp_path):
    # Only rank 1 hears of it. Both stop a step later, when they have counted their votes.
    flags = command(tmp_path, "--mesh", "data=2")
    assert "after step 4" in signalled(flags, tmp_path, 3, signal.SIGTERM, 143, rank=1, world=2)
    assert len(list(tmp_path.glob("checkpoints/step-00000004/rank*"))) == 2
    shutil.copytree(tmp_path, copy := tmp_path / "copy")
    Job(train, command(tmp_path)).finish()
    assert_same_run(tmp_path, undisturbed, exact=False)

    flags = command(copy, "--mesh", "seq=2", "--no-shard-params")
    output = Job(train, flags, before_step, 9, fill_the_disk, 20_000, 1, world=2).finish(1)
    assert output.count("error: Cannot save to") == 2 and 9 not in saved(copy)
    Job(train, command(copy, "--mesh", "seq=2"), world=2).finish()
    assert_same_run(copy, undisturbed, exact=False)


@pytest.mark.parametrize("world", [1, 2])
def test_a_run_that_diverges_stops(world, command, tmp_path):
    flags = command(tmp_path, "--lr", 1e30, "--max-skips", 3, "--no-shard-params")
    output = Job(train, flags, world=world).finish(1)
    assert output.count("not finite in 3 steps in a row") == world and output.count("so it changed nothing") == 3
    assert [line.get("skipped") for line in metrics(tmp_path)][-4:] == [None, True, True, True]
    assert not (tmp_path / "final").exists()


@pytest.mark.slow
def test_torchrun_restarts_a_killed_rank_without_out(command, undisturbed, tmp_path):
    """The first attempt dies after its first checkpoint. The second must meet, and find the run by itself."""
    flags = command("", "--no-shard-params")
    del flags[flags.index("--out") : flags.index("--out") + 2]
    (tmp_path / "dying.py").write_text(
        "import os, sys\nfrom tests.zoo.test_resume_faults import before_step, train\n"
        "if (os.environ['RANK'], os.environ['TORCHELASTIC_RESTART_COUNT']) == ('1', '0'):\n"
        "    before_step(8, os.kill, os.getpid(), 9)\n"
        "train(sys.argv[1:])\n"
    )
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--max-restarts=1"
    env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    process = subprocess.Popen(
        [*launcher, "dying.py", *flags], cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True
    )
    try:
        output = process.communicate(timeout=LIMIT)[1]
    except subprocess.TimeoutExpired:
        for each in (*psutil.Process(process.pid).children(recursive=True), process):
            each.kill()
        raise
    assert process.returncode == 0 and "resuming from the checkpoint of step" in output, output
    (out,) = (tmp_path / "runs").iterdir()
    assert_same_run(out, undisturbed, exact=False)
