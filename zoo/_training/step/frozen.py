"""Whole copies of a state's frozen weights, kept between steps, so that no step gathers them."""

from collections.abc import Callable
from typing import Any

import parallel
from layers._core import Params, versions
from parallel._internal import is_dtensor, to_local
from zoo._training.step.state import TrainState

KEPT_WHOLE = ", and the frozen weights whole on each rank"


def sharded_and_frozen(state: TrainState) -> Params:
    return {name: state.params[name] for name in state.frozen if is_dtensor(state.params.get(name))}


def whole_bytes(params: Params) -> int:
    return sum(x.numel() * x.itemsize for x in params.values())


class WholeCopies:
    """The state itself stays sharded, so what is saved and resumed does not depend on the copies."""

    def __init__(self) -> None:
        self.drop()

    def drop(self) -> None:
        self._whole: Params = {}
        self._made_from: tuple[Params, Any] = {}, None  # holding the shares keeps their ids from being used again

    def run(self, step: Callable[[TrainState, Any], Any], state: TrainState, batch: Any) -> tuple[TrainState, Any]:
        shares = sharded_and_frozen(state)
        local = to_local(list(shares.values()))[0]
        key = list(shares), list(map(id, local)), versions([*shares.values(), *local])
        if key != self._made_from[1]:
            self.drop()
            self._whole, self._made_from = parallel.gather(shares), (shares, key)
        new, metrics = step(state.replace(params=state.params | self._whole), batch)
        return new.replace(params=new.params | shares), metrics
