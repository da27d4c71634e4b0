"""Use the seconds in which large weights travel to a GPU, when Python is mostly idle, to start torch's compiler."""

import contextlib
import signal
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from layers._core import import_compiler, prepare_for_gpu
from zoo._training.run.signals import STOPPING

_FEWEST_VALUES = 1 << 29  # fewer arrive before the import ends, and not everyone goes on to compile


@contextlib.contextmanager
def head_start(shapes: Mapping[str, torch.Size], device: Any, mesh: Any) -> Iterator[None]:
    """The thread ends with the block, so it cannot meet the caller's own imports. A mesh makes imports of its own."""
    large = sum(shape.numel() for shape in shapes.values()) >= _FEWEST_VALUES
    if not large or mesh is not None or device is None or torch.device(device).type != "cuda":
        yield
        return
    (thread := threading.Thread(target=_start_compiler)).start()
    try:
        yield
    finally:
        thread.join()


def _start_compiler() -> None:
    # Its workers inherit this thread's mask. A scheduler signals them too, and the run must live to save itself.
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    import_compiler()
    prepare_for_gpu()
