"""`remat="auto"`: a step that recomputes and offloads, for each shape of batch, no more than it must to fit."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._core import Mix, lift, tree_leaves
from parallel import Mesh
from parallel._internal import Channel, Jitted, bytes_on_host, to_local
from zoo._errors import InputError
from zoo._training.step.frozen import KEPT_WHOLE, WholeCopies, sharded_and_frozen, whole_bytes
from zoo._training.step.memory import ADVICE, GIB, held_bytes, usable_bytes, usable_on_host
from zoo._training.step.remembered import place_for, recall, remember
from zoo._training.step.search import ENDLESS, Estimate, fastest, in_words
from zoo._training.step.state import TrainState

_MARGIN = 0.08  # of a limit that the user did not give, which a mix leaves free
ONLY_FOR_A_GPU = "--host-memory-limit (host_memory_limit=) is for a GPU's step. On a CPU, leave it out."


class Limits(NamedTuple):
    """In GiB on each rank. None stands for most of what there is."""

    device: float | None
    host: float | None


class _Room(NamedTuple):
    """In bytes: the limits, and what the step's inputs hold of each."""

    limit: float
    held: int
    host_limit: int
    host_held: int


def can_offload(device: torch.device) -> bool:
    return device.type == "cuda"


def shapes_of(state: TrainState, batch: Any) -> Hashable:
    """What a step's need of memory depends on, from one call to the next."""
    return state.step.device, state.frozen, *(x.shape for x in tree_leaves(batch) if isinstance(x, Tensor))


class Fitted:
    """A step like those that `make` gives, which chooses among them at its first call with each shape.

    Args:
        closure: holds the tensors that the step reads beside its arguments, such as a reference model's weights.
        facts: tell this step from others in the cache on disk.
    """

    def __init__(
        self, make: Callable[[Mix], Jitted], limits: Limits, mesh: Mesh | None, closure: Any, facts: str
    ) -> None:
        self._make, self._limits, self._mesh, self._closure, self._facts = make, limits, mesh, closure, facts
        self._steps: dict[Mix, Jitted] = {}
        self._chosen: dict[Hashable, tuple[Mix, str, bool]] = {}
        self._copies = WholeCopies()
        self.latest: str | None = None  # the last call's choice, in words
        self.advise: Callable[[float, float, float], str] = lambda need, limit, host_limit: ADVICE  # all in GiB

    @property
    def compiles(self) -> int:
        return sum(step.compiles for step in self._steps.values())

    @property
    def reasons(self) -> tuple[str, ...]:
        return tuple(reason for step in self._steps.values() for reason in step.reasons)

    def __call__(self, state: TrainState, batch: Any) -> Any:
        key = shapes_of(state, batch)
        if (chosen := self._chosen.get(key)) is None:
            chosen = self._chosen[key] = self._choose(state, batch)
        mix, words, whole = chosen
        self.latest = words + KEPT_WHOLE * whole
        if whole:
            return self._copies.run(self.jitted(mix), state, batch)
        self._copies.drop()
        return self._steps[mix](state, batch)

    def jitted(self, mix: Mix) -> Jitted:
        if mix not in self._steps:
            self._steps[mix] = self._make(mix)
        return self._steps[mix]

    def _choose(self, state: TrainState, batch: Any) -> tuple[Mix, str, bool]:
        """The mix, that in words, and whether the frozen weights stay whole."""
        # Ranks run the same collectives only if they recompute the same. So each goes by the tightest rank's figures.
        device, channel = state.step.device, Channel(self._mesh, "remat")
        given, captured = lift((state, batch)).tensors, lift(self._closure, freeze_captured=True).tensors
        rooms = [_Room(*each) for each in channel.exchange(self._room(state, [*given, *captured]))]
        room = min(rooms, key=lambda each: each.limit - each.held)
        on_host = min(rooms, key=lambda each: each.host_limit - each.host_held)
        self._check_host(on_host)
        spare = int(rooms[channel.rank].limit - rooms[channel.rank].held - (room.limit - room.held))
        target, traces = "cuda" if can_offload(device) else device, dict[Mix, Any]()

        def traced(mix: Mix) -> Any:
            if mix not in traces:
                traces[mix] = self.jitted(mix).trace(state, batch)
            return traces[mix]

        def measure(mix: Mix) -> Estimate:
            return Estimate(traced(mix).peak_bytes(device=target), traced(mix).host_bytes(), traced(mix)._blocks)

        def on_any_rank(condition: bool) -> bool:
            return bool(channel.largest([int(condition)])()[0])

        def estimate(mix: Mix) -> Estimate:
            if on_any_rank(mix not in known):
                known[mix] = measure(mix)
            peak, pinned, blocks = known[mix]
            return Estimate(*channel.largest([room.held + peak - spare, pinned, blocks])())

        def settle(mix: Mix, words: str) -> tuple[Mix, str, bool]:
            # Gathers hide behind arithmetic and recomputation does not, so whole weights get only what is left.
            copies = whole_bytes(sharded_and_frozen(state))
            whole = copies > 0 and estimate(mix).device + copies <= room.limit - margin
            if not whole:
                traced(mix).compile()  # so that the call need not trace again
            return mix, words, whole

        margin = _MARGIN * room.limit * (self._limits.device is None)
        layouts = [(x.shape, x.dtype, x.device.type) for x in (*given, *captured)]
        where = self._mesh and dict(self._mesh.shape), channel.rank
        known = recall(path := place_for(repr((self._facts, layouts, state.frozen, where))))
        if on_any_rank(not known):  # most steps fit with room to spare, as a quick upper bound shows
            known.clear()
            bound = traced(Mix("none")).peak_bytes(device=target, fused=False)
            if not on_any_rank(room.held + bound - spare > room.limit):
                return settle(Mix("none"), "none")
        host = max(on_host.host_limit - on_host.host_held, 0)
        before = dict(known)
        mix, needs = fastest(estimate, room.limit, host, margin)
        probe = mix if mix in before else next(iter(before), None)
        if on_any_rank(probe is not None and measure(probe) != before[probe]):  # the step has changed since
            known.clear()
            mix, needs = fastest(estimate, room.limit, host, margin)
        if known != before:
            remember(path, known)
        self._check(needs, room, on_host)
        return settle(mix, in_words(mix, needs))

    def _room(self, state: TrainState, inputs: list[Tensor]) -> _Room:
        device, (limit, host_limit) = state.step.device, self._limits
        # A reference model may be the frozen weights themselves.
        distinct = list({(x.device, x.data_ptr() or id(x), x.nbytes): x for x in to_local(inputs)[0]}.values())
        held = held_bytes([x for x in distinct if x.device == device])
        on_host = sum(bytes_on_host(x) for x in distinct if x.device != device)
        usable = usable_bytes(device) if limit is None else limit * GIB
        if can_offload(device):
            host = usable_on_host(sum(map(held_bytes, tree_leaves(state)))) if host_limit is None else host_limit * GIB
        elif host_limit is None:
            host = on_host
        else:
            raise InputError(ONLY_FOR_A_GPU)
        return _Room(min(usable, ENDLESS), held, int(max(min(host, ENDLESS), 0)), on_host)

    def _check_host(self, on_host: _Room) -> None:
        if on_host.host_held > on_host.host_limit:
            snapshot = " beside a checkpoint's copy of the state" * (self._limits.host is None)
            _refuse(
                f"The step keeps {on_host.host_held / GIB:.3g} GiB on the host, where the limit is "
                f"{on_host.host_limit / GIB:.3g}{snapshot}. Keep less there, or raise --host-memory-limit.",
                strict=self._limits.host is not None,
            )

    def _check(self, needs: Estimate, room: _Room, on_host: _Room) -> None:
        if needs.device <= room.limit:
            return
        problem = f"The step needs about {needs.device / GIB:.3g} GiB, and the limit is {room.limit / GIB:.3g}."
        if on_host.host_limit > on_host.host_held:
            problem += (
                f" That is with {(on_host.host_held + needs.pinned) / GIB:.3g} GiB on the host, where the limit is "
                f"{on_host.host_limit / GIB:.3g}."
            )
        advice = self.advise(needs.device / GIB, room.limit / GIB, on_host.host_limit / GIB)
        _refuse(f"{problem} {advice}", strict=self._limits.device is not None)


def _refuse(problem: str, strict: bool) -> None:
    """Without a limit from the user the step is tried all the same, since the estimate may be too high."""
    if strict:
        raise InputError(problem)
    warnings.warn(problem, stacklevel=4)
