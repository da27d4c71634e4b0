"""Real processes, as ranks or to inject faults into. They fork from one that has done the slow imports."""

import gc
import json
import multiprocessing
import os
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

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


class Job:
    """fn(*args), a top-level function, on `world` ranks that can meet as torchrun's do.

    They see no GPU, unless `gpu` is set. CUDA does not survive a fork, so those processes start afresh.
    """

    def __init__(self, fn, *args, world=1, limit=LIMIT, gpu=False):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        hidden = {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
        env = os.environ | meeting | {"WORLD_SIZE": str(world)} | hidden
        context = multiprocessing.get_context("spawn") if gpu else _CONTEXT
        self._folder, self._deadline = tempfile.TemporaryDirectory(), time.monotonic() + limit
        self._logs = [Path(self._folder.name, str(rank)) for rank in range(world)]
        self.ranks = []
        for rank, log in enumerate(self._logs):
            log.touch()
            self.ranks.append(context.Process(target=_main, args=(fn, args, env | {"RANK": str(rank)}, log)))
            with mock.patch.dict(os.environ, hidden):  # for the fork server too
                self.ranks[-1].start()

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
            assert self.has_time() and all(p.is_alive() for p in self.ranks), self.output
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
