"""What our opaque operators tell the compiler about themselves, and what they are told about their device."""

from collections.abc import Callable
from typing import Any

import torch

# For each operator that launches kernels of our own: (whether on a GPU, its arguments as fake tensors) -> the bytes
# that it allocates beside its results.
KERNELS: dict[Any, Callable[..., int]] = {}
# The devices of meshes with several ranks, where collectives run beside our kernels.
COMMUNICATING: set[torch.device] = set()


def register_kernel(op: Any, scratch: Callable[..., int] = lambda *_: 0) -> None:
    """`jit` also runs the operator once on zeros, to compile it early. So it must accept zeros, and change no input."""
    KERNELS[op] = scratch
