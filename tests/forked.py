"""Real processes, as ranks or to inject faults into. They fork from one that has done the slow imports."""

import gc
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "zoo._cli.main",
        "torch._inductor.compile_fx",
        "torch.distributed.tensor",
        "datasets",
        "matplotlib.figure",
        "pytest",
    ]
)
LIMIT = 240  # seconds
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def variables(world, gpu=False):
    """For each rank."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(world)}
    return [meeting | {"RANK": str(rank)} | (_on_gpu(rank, world) if gpu else NO_GPU) for rank in range(world)]


def _on_gpu(rank, world):
    import torch

    count = torch.cuda.device_count()
    # After an error, NCCL's watchdog would leave a minute for debugging dumps.
    own = {"LOCAL_RANK": str(rank % count), "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500", "NCCL_DEBUG": "WARN"}
    own |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    own |= {"TORCHINDUCTOR_COMPILE_THREADS": "2"} if world > 1 else {}
    # NCCL lets ranks share a GPU if it takes them for different hosts. It then joins them by sockets.
    return own | ({"NCCL_HOSTID": f"host{rank}"} if count < world else {})


class Job:
    """fn(*args), a top-level function, on `world` ranks that can meet as torchrun's do.

    They see no GPU, unless `gpu` is set. CUDA does not survive a fork, so those processes start afresh.
    """

    def __init__(self, fn, *args, world=1, limit=LIMIT, gpu=False):
        context = multiprocessing.get_context("spawn") if gpu else _CONTEXT
        for env, log in zip(variables(world, gpu), self._prepare(world, limit), strict=True):
            self.ranks.append(context.Process(target=_main, args=(fn, args, os.environ | env, log)))
            with mock.patch.dict(os.environ, {} if gpu else NO_GPU):  # for the fork server too
                self.ranks[-1].start()

    def _prepare(self, world, limit):
        self._folder, self._deadline = tempfile.TemporaryDirectory(), time.monotonic() + limit
        self.ranks, self._logs = [], [Path(self._folder.name, str(rank)) for rank in range(world)]
        for log in self._logs:
            log.touch()
        return self._logs

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.ranks:
            process.kill()
            process.join()
        self._folder.cleanup()

    @property
    def output(self):
        return "\n".join(log.read_text() for log in self._logs)

    def has_time(self):
        return time.monotonic() < self._deadline

    def until(self, condition):
        while not condition():
            assert (self.has_time() and all(p.is_alive() for p in self.ranks)) or condition(), self.output
            time.sleep(0.01)

    def send(self, number, rank=0):
        os.kill(self.ranks[rank].pid, number)

    def finish(self, status=0):
        """The output, once every rank has ended with this status, or with one of these."""
        with self:
            for process in self.ranks:
                process.join(max(self._deadline - time.monotonic(), 0))
            self.codes, output = [process.exitcode for process in self.ranks], self.output
        assert set(self.codes) <= ({status} if isinstance(status, int) else set(status)), f"{self.codes}\n{output}"
        return output


class Programs(Job):
    """Commands in place of a function, for what depends on how a real program starts and ends."""

    def __init__(self, commands, envs, folders=None, limit=LIMIT):
        shared = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]),
            "OMP_NUM_THREADS": "1",
        }
        logs = self._prepare(len(commands), limit)
        for command, env, folder, log in zip(commands, envs, folders or [None] * len(logs), logs, strict=True):
            with log.open("a") as output:
                options = {"env": shared | env, "cwd": folder, "stdout": output, "stderr": output}
                self.ranks.append(_Program(list(map(str, command)), stdin=subprocess.DEVNULL, **options))

    @classmethod
    def python(cls, code, world, gpu=False):
        return cls([[sys.executable, "-c", code]] * world, variables(world, gpu))


class _Program(subprocess.Popen):
    """With the methods of multiprocessing's processes."""

    exitcode = property(subprocess.Popen.poll)

    def is_alive(self):
        return self.poll() is None

    def join(self, timeout=None):
        with suppress(subprocess.TimeoutExpired):
            self.wait(timeout)

    def kill(self):
        for child in psutil.Process(self.pid).children(recursive=True) if self.is_alive() else ():
            with suppress(psutil.NoSuchProcess):
                child.kill()
        super().kill()


def _main(fn, args, env, log):
    import torch

    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.update(env)
    torch.set_num_threads(1)
    gc.freeze()  # or each collection would copy the parent's pages
    gc.set_threshold(50_000)
    status = 0
    try:
        fn(*args)
    except SystemExit as stop:
        status = stop.code
    except BaseException:
        traceback.print_exc()
        status = 70
    sys.stdout.flush(), sys.stderr.flush()
    os._exit(status)  # gloo's threads can abort the interpreter as it shuts down


def metrics(out):
    """The whole lines so far."""
    path = Path(out, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
