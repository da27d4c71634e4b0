"""Tile sizes, chosen ahead of time so that the first step compiles three kernels and times none."""

import functools
from typing import NamedTuple

import torch

_WAVES = 3  # programs for each multiprocessor; with fewer, the longest under a causal mask ends up alone


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a cap for each thread, to fit one more program on a multiprocessor


class Tuning(NamedTuple):
    attend: Tiling
    query_gradient: Tiling
    key_gradients: Tiling
    tma: bool = False


# Keyed by the width of a head. Measured on an H100, on packed documents and windows. Triton does not overlap a
# program's softmax with its own products, so what wins is several small programs on each multiprocessor.
_HOPPER = {
    64: Tuning(Tiling(64, 128, 4, 2, 168), Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 3, 168), tma=True),
    128: Tuning(Tiling(128, 64, 8, 2, 128), Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2), tma=True),
    256: Tuning(Tiling(128, 64, 8, 2), Tiling(64, 32, 4, 2), Tiling(32, 64, 8, 2), tma=True),
    512: Tuning(Tiling(64, 64, 8, 1), Tiling(32, 32, 4, 2), Tiling(64, 32, 8, 1), tma=True),
}
# A predicate, a cap or a bias needs more registers than those caps leave, and a list of tiles takes up stages.
_HOPPER_ROOMY = {
    64: Tuning(Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 5), tma=True),
    128: Tuning(Tiling(128, 64, 8, 4), Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2), tma=True),
    256: _HOPPER[256],
    512: _HOPPER[512],
}
# These fit the 99 KiB of shared memory that every GPU from Ampere on has.
_PORTABLE = {
    64: Tuning(Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(32, 64, 4, 2)),
    128: Tuning(Tiling(128, 32, 8, 3), Tiling(64, 32, 4, 2), Tiling(32, 64, 4, 2)),
    256: Tuning(Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 1), Tiling(32, 32, 8, 1)),
    512: Tuning(Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 8, 1)),
}
_FLOAT32 = {
    64: Tuning(Tiling(32, 32, 4, 2), Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1)),
    128: Tuning(Tiling(32, 32, 4, 1), Tiling(32, 16, 4, 1), Tiling(16, 32, 4, 1)),
    256: Tuning(Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1)),
}


class SecondOrder(NamedTuple):
    tangent: Tiling
    queries: Tiling
    keys: Tiling


# These kernels hold twice as many tiles, and so take heads half as wide. Measured on an H100, on causal rows. No side
# may be under 32: the copy engine would put a row of notes or words at an address that it cannot write to.
_SECOND_HOPPER = {
    64: SecondOrder(Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2)),
    128: SecondOrder(Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 3), Tiling(32, 128, 8, 3)),
    256: SecondOrder(Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 1), Tiling(32, 32, 8, 2)),
}
_SECOND_PORTABLE = {
    64: SecondOrder(Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2), Tiling(16, 64, 4, 2)),
    128: SecondOrder(Tiling(64, 32, 4, 1), Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1)),
    256: SecondOrder(Tiling(32, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1)),
}
_SECOND_FLOAT32 = {
    64: SecondOrder(Tiling(32, 32, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1)),
    128: SecondOrder(Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1)),
}


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9


def choose(device: torch.device, dtype: torch.dtype, width: int, simple: bool) -> Tuning:
    """`simple` is for plain scores under a mask of intervals."""
    # The interpreter gets Hopper's tiles in every dtype: it has no memory to run out of, and small tiles slow it.
    if dtype == torch.float32 and device.type == "cuda":
        return _FLOAT32[max(width, 64)]
    if not is_hopper(device):
        return _PORTABLE[max(width, 64)]
    return (_HOPPER if simple else _HOPPER_ROOMY)[max(width, 64)]


def choose_second(device: torch.device, dtype: torch.dtype, width: int) -> SecondOrder:
    if dtype == torch.float32 and device.type == "cuda":
        return _SECOND_FLOAT32[max(width, 64)]
    return (_SECOND_HOPPER if is_hopper(device) else _SECOND_PORTABLE)[max(width, 64)]


def splits_for(group: int, programs: int, multiprocessors: int) -> int:
    """Into how many parts to cut each key head's `group` of query heads, so that a pass over keys fills the GPU."""
    return next((n for n in range(1, group) if group % n == 0 and programs * n >= _WAVES * multiprocessors), group)
