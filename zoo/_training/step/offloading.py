"""A policy that offloads every block's input is checked against the host's size before it pins anything.

A process that pins too much gets no error. The system kills it, or stalls.
"""

import warnings
from collections.abc import Hashable
from typing import Any

from layers._core import COMPILER, lift, tree_leaves
from parallel import Mesh
from parallel._internal import Channel, Jitted, bytes_on_host, to_local
from zoo._errors import InputError
from zoo._training.step import fitted, memory
from zoo._training.step.memory import GIB
from zoo._training.step.search import ENDLESS
from zoo._training.step.state import TrainState


class HostCheck:
    """Call it before each call of `step`. `limit` is in GiB, and None stands for what `remat="auto"` would take."""

    def __init__(self, step: Jitted, limit: float | None, mesh: Mesh | None) -> None:
        self._step, self._limit, self._mesh = step, limit, mesh
        self._passed: set[Hashable] = set()

    def __call__(self, state: TrainState, batch: Any) -> None:
        if not fitted.can_offload(state.step.device):
            if self._limit is not None:
                raise InputError(fitted.ONLY_FOR_A_GPU)
        elif COMPILER.get() is None and (key := fitted.shapes_of(state, batch)) not in self._passed:
            traced = self._step.trace(state, batch)
            self._check(traced.host_bytes(), state)
            traced.compile()  # so that the call need not trace again
            self._passed.add(key)

    def _check(self, pinned: int, state: TrainState) -> None:
        beside = [x for x in to_local(lift(state).tensors)[0] if x.device != state.step.device]
        need = pinned + sum(map(bytes_on_host, beside))
        if self._limit is None:
            limit, most = memory.usable_on_host(sum(map(memory.held_bytes, tree_leaves(state)))), memory.most_on_host()
        else:
            limit = most = self._limit * GIB
        # All ranks go by the tightest, so that none is left waiting for one that has stopped.
        own = need, int(max(min(limit, ENDLESS), 0)), int(min(most, ENDLESS))
        ranks = Channel(self._mesh, "host").exchange(own)
        need, limit, most = max(ranks, key=lambda each: (each[0] > each[2], each[0] - each[1]))
        problem = (
            f"The step would keep {need / GIB:.3g} GiB on the host, where the limit is {limit / GIB:.3g}. Use --remat "
            'auto (remat="auto"), which offloads only what has room, or fewer tokens at once, or raise '
            "--host-memory-limit (host_memory_limit=)."
        )
        if need > most:
            raise InputError(problem)
        if need > limit:
            warnings.warn(problem, stacklevel=5)
