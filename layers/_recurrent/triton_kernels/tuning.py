"""Tile sizes. Hopper's were timed on an H100, and the others chosen by the registers and shared memory they need.

`benchmarks/mixer_tiles.py` checks and times others. On Hopper, mind that ptxas before CUDA 13.3 miscompiles some chains
of warpgroup products (triton-lang/triton#9433 and #11366), most often on tiles 32 wide. With fewer than four warps,
Triton uses the older instructions.
"""

import functools
from typing import NamedTuple

import torch


class Tiling(NamedTuple):
    keys: int  # at most so many features of a key at once
    values: int
    warps: int
    stages: int
    registers: int | None = None  # a cap for each thread, to fit one more program on a multiprocessor


Tuning = dict[str, Tiling]

# These fit the 99 KiB of shared memory that every GPU from Ampere on has.
PORTABLE: Tuning = {
    "gates": Tiling(0, 0, 1, 1),
    "solve": Tiling(128, 0, 4, 1),
    "add": Tiling(64, 64, 4, 4),
    "erase": Tiling(256, 64, 4, 2),
    "erase back": Tiling(256, 64, 4, 2),
    "read": Tiling(64, 128, 4, 2),
    "scores": Tiling(64, 64, 4, 2),
    "overlaps": Tiling(64, 64, 4, 2),
    "queries": Tiling(64, 64, 4, 2),
    "keys": Tiling(64, 64, 4, 2),
    "decays": Tiling(0, 0, 1, 1),
}
HOPPER: Tuning = PORTABLE | {
    "add": Tiling(64, 64, 4, 5),
    "erase": Tiling(256, 64, 4, 3),
    "erase back": Tiling(256, 64, 4, 3),
    "scores": Tiling(64, 64, 4, 3),
    "overlaps": Tiling(128, 128, 4, 2),
    "queries": Tiling(128, 64, 4, 2),
    "keys": Tiling(64, 64, 4, 3),
}


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9


def choose(device: torch.device, keys: int) -> Tuning:
    tuning = HOPPER if _is_hopper(device) else PORTABLE
    if keys <= 128:
        return tuning
    # The delta rule holds whole keys, so longer ones leave room for a stage less.
    return tuning | {name: tuning[name]._replace(stages=tuning[name].stages - 1) for name in ("erase", "erase back")}
