"""srun without --mesh: tasks with the same settings are one run, and those of a sweep run alone."""

import os
import socket
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from parallel._sharding import roll_call
from tests.forked import Job, metrics
from tests.hosts import srun_variables
from tests.zoo.test_resume_faults import assert_same_run, command, train, undisturbed  # noqa: F401 (fixtures)
from zoo._cli.settings import Settings

# ruff: noqa: F811 (the fixtures are imported)


def become_a_task(count):
    """Of the variables that a Job sets, only the free port stays."""
    task = int(os.environ.pop("RANK"))
    del os.environ["WORLD_SIZE"], os.environ["MASTER_ADDR"]
    os.environ.update(srun_variables([count])[task])
    return task


def train_as_a_task(commands):
    train(commands[become_a_task(len(commands))])


def test_tasks_with_the_same_settings_are_one_run(command, undisturbed, tmp_path):
    output = Job(train_as_a_task, [command(tmp_path, "--no-shard-params")] * 2, world=2).finish()
    assert output.count("Mesh(data=2)") == 1 and "alone" not in output
    assert_same_run(tmp_path, undisturbed, exact=False)


@pytest.mark.slow
def test_a_sweep_gives_the_runs_that_its_tasks_give_alone(command, undisturbed, tmp_path):
    output = Job(train_as_a_task, [command(tmp_path / "a"), command(tmp_path / "b", "--lr", 0.1)], world=2).finish()
    assert output.count("each runs alone, since tasks 0 and 1 differ in --out, --lr.") == 2
    assert_same_run(tmp_path / "a", undisturbed)
    assert metrics(tmp_path / "b")[-1]["lr"] == pytest.approx(10 * metrics(undisturbed)[-1]["lr"])


def connect(size=1, **settings):
    assert Settings(device="cpu", **settings).connect().size == size and dist.is_initialized() == (size > 1)


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def sweep_in_turns(folder):
    """Task 2 starts only once the others are running, and task 3 never."""
    if (task := become_a_task(4)) == 2:
        wait_for(folder / "0"), wait_for(folder / "1")
    os.chdir(folder / "own" if task == 1 else folder)
    connect(out=Path("run"), timeout=1000)
    (folder / str(task)).touch()
    wait_for(folder / "2")


def test_a_sweep_waits_for_no_task_once_two_differ(tmp_path):
    (tmp_path / "own").mkdir()
    output = Job(sweep_in_turns, tmp_path, world=3, limit=60).finish()
    assert output.count("each runs alone, since tasks 0 and 1 differ in the working folder.") == 3


def arrive_unless(absent):
    roll_call._QUIET, roll_call._SECONDS = 0.1, 0.6
    if become_a_task(2) != absent:
        connect()


@pytest.mark.parametrize(("absent", "reason"), [(0, "task 0 did not answer"), (1, "task 1 did not arrive")])
def test_a_task_says_that_it_waits_and_then_runs_alone(absent, reason):
    output = Job(arrive_unless, absent, world=2, limit=60).finish()
    assert 0 <= output.find(f"Task {1 - absent} waits up to 0.6 s") < output.find(f"each runs alone, since {reason}")


def arrive_late(late):
    task = become_a_task(3)
    time.sleep(2 * (task == late))
    while task == 2:  # as a monitor of ports does
        with socket.socket() as stranger:
            if not stranger.connect_ex(("127.0.0.1", int(os.environ["MASTER_PORT"]))):
                stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
                break
        time.sleep(0.01)
    connect(3)


@pytest.mark.slow
@pytest.mark.parametrize("late", [0, 1])
def test_a_run_waits_for_a_late_task(late):
    Job(arrive_late, late, world=3, limit=60).finish()


@pytest.mark.parametrize(("task", "reason"), [(0, "cannot listen on port"), (1, "task 0 did not answer")])
def test_a_port_of_another_program_is_left_alone(task, reason, monkeypatch):
    monkeypatch.setattr(roll_call, "_REPLY", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for name, x in (srun_variables([2])[task] | {"MASTER_PORT": str(taken.getsockname()[1])}).items():
            monkeypatch.setenv(name, x)
        with pytest.warns(UserWarning, match=reason):
            connect(timeout=0.1)
        assert not task or taken.accept()[0].recv(1) == b""
        connect(mesh="data=1", timeout=1000)
