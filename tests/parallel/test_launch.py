"""How ranks find their places and each other, how long they wait, and how they end."""

import os
import signal
import socket
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from parallel import Mesh, P, psum, shard_map
from parallel._internal import Channel, Disagreement, mesh_of, warn_of_idle_tasks, world_size
from parallel._sharding import launch, rendezvous
from parallel._sharding.sharded import shard
from tests.forked import Job, Programs
from tests.hosts import srun_variables
from tests.ranks import run_ranks

TORCHRUN = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"


@pytest.fixture
def env():
    kept = {name: x for name, x in os.environ.items() if name not in TORCHRUN and not name.startswith("SLURM_")}
    with mock.patch.dict(os.environ, kept, clear=True):
        yield os.environ


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("a", "a"),
        ("a,b", "a"),
        ("gpu[07-09,12],big1", "gpu07"),
        ("big1,n[1-2]", "big1"),
        ("r[2,4]-n[10-11].x", "r2-n10.x"),
    ],
)
def test_slurms_variables_become_torchruns(hosts, first, env):
    env.update(srun_variables([2, 3], hosts)[3])
    launch.export_variables(world_size())
    assert [env[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")] == ["3", "5", "1", first]


def test_jobs_and_steps_get_ports_of_their_own_and_given_variables_stay(env):
    def exported(**given):
        with mock.patch.dict(env, srun_variables([2])[1] | given):
            launch.export_variables(world_size())
            return dict(env)

    ports = {
        exported(SLURM_JOB_ID=str(job), SLURM_STEP_ID=str(step))["MASTER_PORT"] for job in (8, 9) for step in (0, 1)
    }
    assert len(ports) == 4
    given = {"MASTER_ADDR": "elsewhere", "MASTER_PORT": "5", "WORLD_SIZE": "2"}  # as from a batch script
    assert (given | {"RANK": "1"}).items() <= exported(**given).items()
    assert exported(RANK="1") == exported()
    assert "LOCAL_RANK" not in exported(**given | {"RANK": "7", "WORLD_SIZE": "8"})  # a task that starts ranks itself


def test_who_runs_alone_under_slurm(env):
    env.update(SLURM_NTASKS="4", SLURM_PROCID="0", SLURM_JOB_ID="1")  # a batch script
    with pytest.warns(UserWarning, match="4 tasks, but this process runs alone. Start it with srun"):
        warn_of_idle_tasks()
    assert world_size() == 1
    env.update(srun_variables([4])[2])
    assert world_size() == 4 and Mesh(data=1, device="cpu").rank == 0 and not dist.is_initialized()  # a sweep
    with pytest.raises(ValueError, match=r"needs 2 processes, but 4 are running.*srun --ntasks 2"):
        Mesh(data=2)
    env["SLURM_PTY_PORT"] = "1"
    assert world_size() == 1


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ({"WORLD_SIZE": "two"}, {}, "WORLD_SIZE must be a whole number"),
        ({"WORLD_SIZE": "2", "RANK": "1"}, {}, "lacks MASTER_ADDR and MASTER_PORT"),
        ({"WORLD_SIZE": "2", "RANK": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"}, {}, "from 0 to 1"),
        ({"WORLD_SIZE": "2"}, {"timeout": -1}, "positive number of seconds"),
        ({"WORLD_SIZE": "2"}, {"timeout": 1e300}, "positive number of seconds"),
    ],
)
def test_bad_variables_are_named(given, options, message, env):
    env.update(given)
    with pytest.raises(ValueError, match=message):
        Mesh(a=2, device="cpu", **options)


def test_a_port_in_use_is_named(env):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env.update(WORLD_SIZE="2", RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(taken.getsockname()[1]))
        with pytest.raises(ConnectionError, match=f"port {env['MASTER_PORT']}.*MASTER_PORT is free"):
            Mesh(a=2, device="cpu", timeout=2)


@pytest.mark.parametrize(("given", "gpu"), [({}, 0), ({"WORLD_SIZE": "1"}, 3)])
def test_a_lone_task_of_srun_keeps_its_gpu(given, gpu, env):
    env.update(given, SLURM_STEP_NUM_TASKS="4", SLURM_LOCALID="3")
    cuda = {"is_available": lambda: True, "device_count": lambda: 4, "current_device": lambda: 0, "set_device": id}
    with mock.patch.multiple(torch.cuda, **cuda):
        assert Mesh(data=1).device == torch.device("cuda", gpu)


def gpu_taken(visible, host, current=0, **given):
    """By `connect`, on a stand-in for CUDA whose GPUs have these names, up to where NCCL would start."""
    chosen = [current]
    cuda = {"is_available": lambda: True, "device_count": lambda: len(visible), "current_device": lambda: chosen[-1]}
    cuda |= {"set_device": chosen.append, "get_device_properties": lambda x: SimpleNamespace(uuid=visible[x.index])}
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.dict(os.environ, given),
        mock.patch("socket.gethostname", lambda: host),
        mock.patch.object(dist, "init_process_group", lambda *_, store, **__: STORES.append(store)),
    ):
        rendezvous.connect(3, "cuda", torch.distributed.default_pg_timeout)
        return visible[chosen[-1]], os.environ["LOCAL_WORLD_SIZE"]


STORES = []  # the first keeps rank 0's server alive


def choose_gpus():
    rank = int(os.environ["RANK"])
    assert gpu_taken("xyz", "aba"[rank]) == [("x", "2"), ("x", "1"), ("y", "2")][rank]  # RANK without LOCAL_RANK
    assert gpu_taken("xyz"[rank], "a", LOCAL_RANK=str(rank + 1)) == ("xyz"[rank], "3")  # one visible GPU a task
    assert gpu_taken("wxyz", "a", current=3 - rank)[0] == "zyx"[rank]  # the program has chosen
    with pytest.raises(ValueError, match="GPU of its own, but ranks 0 and 1 have the same one"):
        gpu_taken("x", "a")
    assert gpu_taken("x", "a", NCCL_HOSTID=str(rank))[0] == "x"
    with pytest.raises(ValueError, match="Process 2 on this host needs a GPU of its own, but there are 2"):
        gpu_taken("xy", "a", LOCAL_RANK="2")
    time.sleep(0.5 * (rank == 0))


def test_each_rank_takes_a_gpu_of_its_own():
    Job(choose_gpus, world=3).finish()


def impatient(seconds):
    mesh = Mesh(a=2)
    shard(torch.ones(2), mesh), Channel(mesh, "saving"), Channel(mesh).exchange(None)  # starting may take longer
    return Mesh(a=2, timeout=seconds)


def wait_or_not():
    mesh = impatient(2)
    channel, late = Channel(mesh), mesh.rank == 1
    with channel.patiently():
        time.sleep(3 * late)
    assert channel.exchange(mesh.rank) == [0, 1]

    kind, message = (KeyError, "its own") if late else (Disagreement, "Rank 1 has failed")
    with pytest.raises(kind, match=message), channel.patiently():
        if late:
            raise KeyError("its own")
    assert channel.exchange(mesh.rank) == [0, 1]

    saving = Channel(mesh_of([shard(torch.ones(2), mesh)]), "saving")  # as a run finds it, from its state
    if not late:  # and the other lives on, but never comes
        with pytest.raises(Disagreement, match="lost touch"):
            saving.exchange(None)
    Channel(Mesh(a=2, timeout=60)).exchange(None)


def test_slow_work_is_waited_for_and_all_else_has_the_timeout():
    Job(wait_or_not, world=2, limit=60).finish()


def freeze_in_slow_work():
    mesh = impatient(2)
    with pytest.raises(Disagreement, match="Rank 0 lost touch"), Channel(mesh).patiently():
        if mesh.rank:
            os.kill(os.getpid(), signal.SIGSTOP)


def test_a_frozen_rank_is_not_waited_for():
    with Job(freeze_in_slow_work, world=2) as job:
        job.ranks[0].join(60)
        assert job.ranks[0].exitcode == 0, job.output


def under_srun():
    rank, job = int(os.environ["RANK"]), int(os.environ["MASTER_PORT"])
    for name in TORCHRUN:
        os.environ.pop(name, None)
    os.environ.update(srun_variables([2], job=job)[rank])
    mesh = Mesh(a=2)
    assert mesh.rank == rank and shard_map(lambda x: psum(x, "a"), mesh, P("a"), P())(torch.tensor([3, 4])) == 7
    assert os.environ["LOCAL_WORLD_SIZE"] == "2"  # so that each takes half of the host's memory


def test_tasks_of_srun_form_one_mesh():
    run_ranks(under_srun, 2, connected=False)


FAILS_IN_A_COLLECTIVE = """
import sys, time, torch, torch.distributed as dist
from parallel import Mesh
from parallel._internal import note_failure

if Mesh(a=2).rank == 0:
    time.sleep(600)
dist.destroy_process_group = dist.all_reduce(torch.ones(1), async_op=True).wait  # as NCCL's does, unlike gloo's
print("failing", flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["raise ArithmeticError", "note_failure(); sys.exit(1)"])
def test_a_rank_that_fails_does_not_wait_for_its_collectives(ending):
    with Programs.python(FAILS_IN_A_COLLECTIVE + ending, world=2) as job:
        job.until(lambda: "failing" in job.output)
        job.ranks[1].join(30)
        assert job.ranks[1].exitcode == 1, job.output


SLOW_AT_EXIT = """
import atexit, time
from parallel import Mesh
from parallel._sharding import leaving

leaving._GRACE = 2
atexit.register(lambda: time.sleep(3) or print("uploaded", flush=True))
Mesh(a=2)
raise ArithmeticError
"""


@pytest.mark.slow
def test_a_failed_programs_own_exit_handlers_finish():
    assert Programs.python(SLOW_AT_EXIT, world=2).finish(1).count("uploaded") == 2
