"""Fitting a step into memory: what there is, what each `remat` policy needs, and what to do when it runs out."""

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from layers._core import OFFLOADING, Remat, tree_leaves
from parallel import Mesh
from parallel._internal import Channel, Jitted, on_accelerator, to_local
from zoo._errors import InputError
from zoo._training.step.state import TrainState

GIB = 1 << 30
_HOST = torch.device("cpu")
_USABLE = {"cuda": 0.92, "cpu": 0.8}  # the rest is for fragments, the estimate's error, and on a CPU all else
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
    # All of it, not what is free now, so that a resumed run makes the same choice.
    try:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):  # as on Windows
        warnings.warn("The size of the host's memory is unknown. If it runs out, set --remat (remat=).", stacklevel=1)
        return math.inf
    with contextlib.suppress(OSError, ValueError):  # no control group, or no limit on it
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return _USABLE["cpu"] * total / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


class Fitted:
    """A step that takes, for each shape of batch, the fastest policy whose estimate is within the limit (in GiB)."""

    def __init__(self, make: Callable[[Remat], Jitted], limit: float | None, mesh: Mesh | None) -> None:
        self._make, self._limit, self._mesh = make, limit, mesh
        self._steps: dict[Remat, Jitted] = {}
        self._chosen: dict[Hashable, Remat] = {}
        self.latest: Remat | None = None

    @property
    def compiles(self) -> int:
        return sum(step.compiles for step in self._steps.values())

    @property
    def reasons(self) -> tuple[str, ...]:
        return tuple(reason for step in self._steps.values() for reason in step.reasons)

    def __call__(self, state: TrainState, batch: Any) -> Any:
        key = state.step.device, state.frozen, *(x.shape for x in tree_leaves(batch) if isinstance(x, Tensor))
        if key not in self._chosen:
            self._chosen[key] = self._choose(state, batch)
        self.latest = self._chosen[key]
        return self._step(self.latest)(state, batch)

    def _step(self, policy: Remat) -> Jitted:
        if policy not in self._steps:
            self._steps[policy] = self._make(policy)
        return self._steps[policy]

    def _choose(self, state: TrainState, batch: Any) -> Remat:
        device, held = state.step.device, held_bytes((state, batch))
        limit = usable_bytes(device) if self._limit is None else self._limit * GIB
        gpu, channel, needs, crowded = device.type == "cuda", Channel(self._mesh, "remat"), {}, 0
        for policy in policies(gpu):
            traced = self._step(policy).trace(state, batch)
            need, pinned = held + traced.peak_bytes(fused=False), traced.host_bytes()
            if need > limit:  # the quick bound does not settle it
                need = held + traced.peak_bytes()
            # Ranks run the same collectives only if they recompute the same.
            over, on_host = channel.largest(
                [need * (need > limit), pinned and pinned * (pinned > usable_bytes(_HOST))]
            )()
            if not (over or on_host):
                traced.compile()  # so that the call need not trace again
                return policy
            if on_host:
                crowded = on_host
            else:
                needs[policy] = over
        leanest = min(needs, key=needs.__getitem__)
        problem = f"The step needs about {needs[leanest] / GIB:.3g} GiB, and the limit is {limit / GIB:.3g}."
        if crowded:
            problem += f" Offloading would take {crowded / GIB:.3g} GiB of the host's memory, which is too much."
        if self._limit is not None:
            raise InputError(f"{problem} {ADVICE}")
        warnings.warn(f"{problem} {ADVICE}", stacklevel=2)
        return leanest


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
