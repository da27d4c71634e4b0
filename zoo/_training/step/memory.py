"""How much memory there is, what a state holds of it, and what to do when it runs out."""

import contextlib
from collections.abc import Iterator
from typing import Any, get_args

import torch
from torch import Tensor

from layers._core import OFFLOADING, Remat, tree_leaves
from parallel._internal import on_accelerator, to_local
from zoo._training.step.host import share_of_host

GIB = 1 << 30
_USABLE = {"cuda": 0.92, "cpu": 0.8}  # the rest is for fragments, the estimate's error, and on a CPU all else
_WITH_A_SNAPSHOT, _PINNABLE = 0.95, 0.9
ADVICE = (
    "Use fewer tokens at once (--accumulate, --tokens-per-step, --max-length), recompute more (--remat, or a lower "
    "--memory-limit), train fewer weights (--lora-rank), or add processes (--mesh seq=2). See `zoo plan`."
)


def policies(gpu: bool) -> list[Remat]:
    """From the fastest to the leanest."""
    return [policy for policy in get_args(Remat) if gpu or policy not in OFFLOADING]


def held_bytes(tree: Any) -> int:
    """On this rank."""
    return sum(x.nbytes for x in to_local(on_accelerator([x for x in tree_leaves(tree) if isinstance(x, Tensor)]))[0])


def usable_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return _USABLE["cuda"] * (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))
    return _USABLE["cpu"] * share_of_host()


def usable_on_host(state_bytes: int) -> float:
    """Beside a GPU. Pinned memory is never given back, so it must leave room for a checkpoint's copy of the state."""
    share = share_of_host()
    return min(_USABLE["cpu"] * share, _WITH_A_SNAPSHOT * share - state_bytes)


def most_on_host() -> float:
    """Beyond this, too little is left for the process itself and the system."""
    return _PINNABLE * share_of_host()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


@contextlib.contextmanager
def advising() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            error.add_note(ADVICE)
        raise
