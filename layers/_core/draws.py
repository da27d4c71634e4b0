"""Counting the draws from each of dropout's seeds, so that a layer that is called again gets another mask.

Draw number n uses `seed + n`, which to a counter-based generator is an unrelated key. A block, `remat` or `scan` is
given its seeds as they are by then, and counts from 0. So every run of it draws the same, and its trace does not depend
on what was drawn before.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from layers._core.flat import Flat, Tensors
from layers._core.state import DRAWS, setting


@dataclass(eq=False)
class Counter:
    seed: Tensor  # []
    draws: int = 0

    def current(self) -> Tensor:
        return self.seed + self.draws if self.draws else self.seed


def counting(seeds: Iterable[Tensor]) -> contextlib.AbstractContextManager[None]:
    return setting(DRAWS, {id(seed): Counter(seed) for seed in seeds})


def next_seed(seed: Tensor) -> Tensor:
    if (counter := (DRAWS.get() or {}).get(id(seed))) is None:
        raise RuntimeError(
            "A layer with dropout ran where its calls cannot be counted, so it might repeat a mask: under a "
            "parallel.jit, shard_map or torch.utils.checkpoint inside the model. Put jit and the mesh around the whole "
            "model, and recompute with layers.remat."
        )
    seed, counter.draws = counter.current(), counter.draws + 1
    return seed


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """What is drawn inside is drawn again afterwards."""
    counters = None if torch.compiler.is_dynamo_compiling() else DRAWS.get()
    before = [(counter, counter.draws) for counter in (counters or {}).values()]
    yield
    for counter, draws in before:
        counter.draws = draws


class SeedsOfCall:
    """The seeds among the tensors of a `FlatCall`."""

    def __init__(self, tensors: Tensors) -> None:
        known, found = DRAWS.get() or {}, dict[Counter, list[int]]()
        for i, x in enumerate(tensors if known else ()):
            if id(x) in known:
                found.setdefault(known[id(x)], []).append(i)
        self.places = tuple(map(tuple, found.values()))  # for each seed, where it is among the tensors
        self.current = [counter.current() for counter in found]
        self._before = [(counter, counter.draws) for counter in found]
        self._inner: list[Counter] = []

    def placed(self, tensors: Tensors, seeds: Tensors) -> list[Tensor]:
        others = {i: seed for places, seed in zip(self.places, seeds, strict=True) for i in places}
        return [others.get(i, x) for i, x in enumerate(tensors)] if others else list(tensors)

    @contextlib.contextmanager
    def counting(self, inputs: Tensors) -> Iterator[list[Counter]]:
        """For one run of the call."""
        inner = [Counter(inputs[places[0]]) for places in self.places]
        with setting(DRAWS, {id(inputs[i]): x for places, x in zip(self.places, inner, strict=True) for i in places}):
            yield inner
        self._inner = inner

    def settle(self, draws: Iterable[int], runs: int) -> None:
        """Tell the caller's counters how many draws each of so many runs made."""
        for (counter, before), more in zip(self._before, draws, strict=True):
            counter.draws = before + more * runs

    def carried(self, step: Flat) -> Flat:
        """A loop's step with the seeds as its first carries."""
        count = len(self.places)

        def fn(*tensors: Tensor) -> Tensors:
            results = step.fn(*self.placed(tensors[count:], tensors[:count]))
            return *(counter.current() for counter in self._inner), *results

        return Flat(("with seeds", step.key), fn) if count else step
