"""Tile sizes, chosen ahead of time so that the first step compiles three kernels and times none."""

import functools
from typing import NamedTuple

import torch


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a cap for each thread, to fit one more program on a multiprocessor
    variant: int = 0
    pack: int = 4


class Tuning(NamedTuple):
    attend: Tiling
    query_gradient: Tiling
    key_gradients: Tiling
    tma: bool = False


# Keyed by the width of a head.
_HOPPER = {
    64: Tuning(Tiling(64, 128, 4, 2), Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 3), tma=True),
    128: Tuning(Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(64, 128, 8, 3), tma=True),
    256: Tuning(Tiling(128, 64, 8, 2), Tiling(64, 32, 4, 2), Tiling(32, 64, 8, 2), tma=True),
}
# These fit the 99 KiB of shared memory that every GPU from Ampere on has.
_PORTABLE = {
    64: Tuning(Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(32, 64, 4, 2)),
    128: Tuning(Tiling(128, 32, 8, 3), Tiling(64, 32, 4, 2), Tiling(32, 64, 4, 2)),
    256: Tuning(Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 1), Tiling(32, 32, 8, 1)),
}
_FLOAT32 = {
    64: Tuning(Tiling(32, 32, 4, 2), Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1)),
    128: Tuning(Tiling(32, 32, 4, 1), Tiling(32, 16, 4, 1), Tiling(16, 32, 4, 1)),
    256: Tuning(Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1)),
}


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9


def choose(device: torch.device, dtype: torch.dtype, width: int) -> Tuning:
    """The interpreter gets Hopper's tiles in every dtype: it has no memory to run out of, and small tiles slow it."""
    if dtype == torch.float32 and device.type == "cuda":
        return _FLOAT32[max(width, 64)]
    return (_HOPPER if is_hopper(device) else _PORTABLE)[max(width, 64)]
