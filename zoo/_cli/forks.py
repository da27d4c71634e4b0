"""Pure Python work on several cores. A fork starts at once, where a new process would take seconds to import torch."""

import json
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import IO, TypeVar

T = TypeVar("T")


def side_by_side(f: Callable[[T], list[int]], items: Sequence[T]) -> Iterator[list[int]]:
    """map(f, items). The first is done here, and so is any whose fork fails, so that its error is raised here."""
    with ExitStack() as stack:
        pipes = [_start(f, item, stack) if n and _can_fork() else None for n, item in enumerate(items)]
        for item, pipe in zip(items, pipes, strict=True):
            yield json.loads(answer) if pipe and (answer := pipe.read()) else f(item)


def _can_fork() -> bool:
    return sys.platform == "linux" and threading.active_count() == 1 and len(os.sched_getaffinity(0)) > 1


def _start(f: Callable[[T], list[int]], item: T, stack: ExitStack) -> IO[bytes]:
    reading, writing = os.pipe()
    pipe = stack.enter_context(os.fdopen(reading, "rb"))
    with os.fdopen(writing, "wb", buffering=0) as answer, suppress(OSError):  # without a fork, the pipe stays empty
        if child := os.fork():
            stack.callback(_end, child)
        else:
            try:
                warnings.simplefilter("ignore")  # the first item gives the same ones
                answer.write(json.dumps(f(item)).encode())
            finally:
                os._exit(0)
    return pipe


def _end(child: int) -> None:
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
