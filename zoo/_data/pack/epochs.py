"""One corpus, packed once and shuffled anew for each epoch."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from parallel import Buckets
from zoo._data.pack.base import Batches, identity
from zoo._data.pack.steps import Order, StepPlan
from zoo._data.tokenize.corpus import Corpus
from zoo._models.batch import Batch


class Epochs(Batches):
    steps_by_length: dict[int, int]  # an epoch's steps in each bucket that is used, longest first
    steps_per_epoch: int
    padding: float  # the fraction of an epoch's slots that hold no token

    def __init__(
        self, corpus: Corpus, buckets: Buckets, seed: int, epochs: int | None, packed: bool, whole: bool = False
    ) -> None:
        """With `whole`, as always for chats and pairs, no document that fits a row is cut to save padding."""
        self._corpus, self._buckets, self._seed, self._epochs, self._packed = corpus, buckets, seed, epochs, packed
        self._layout = layout = StepPlan(corpus._starts, corpus._lengths, buckets, packed, whole or corpus.has_answers)
        self._sources = [corpus]
        self._latest: tuple[int, Order] | None = None
        self.steps_by_length, self.steps_per_epoch, self.padding = layout.steps_by_length, layout.steps, layout.padding

    def __len__(self) -> int:
        if self._epochs is None:
            raise TypeError("Batches with epochs=None never end, so they have no length. See steps_per_epoch.")
        return self._epochs * self.steps_per_epoch

    def _identity(self) -> dict[str, Any]:
        return identity([self._corpus.identity], [1.0], {0: self._buckets}, self._seed, self._packed)

    def _from(self, step: int, place: Any = None) -> Iterator[Batch]:
        return map(self.__getitem__, itertools.count(step) if self._epochs is None else range(step, len(self)))

    def __getitem__(self, step: int) -> Batch:
        step = operator.index(step)
        if self._epochs is not None:
            if not -len(self) <= step < len(self):
                raise IndexError(f"There is no step {step} in {len(self)} steps. Pass more epochs, or epochs=None.")
            step %= len(self)
        elif step < 0:
            raise IndexError("Batches with epochs=None have no end to count back from.")
        number, step = divmod(step, self.steps_per_epoch)
        latest = self._latest
        if latest is None or latest[0] != number:
            latest = self._latest = number, self._layout.shuffle(self._seed, number, longest_first=number == 0)
        return self._batch(latest[1], step)

    def _batch(self, order: Order, step: int) -> Batch:
        return self._layout.batch(order, step, self._corpus.read)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{steps:,} of {self._buckets.rows(n)}×{n}" for n, steps in self.steps_by_length.items())
        return (
            f"Batches({self._corpus.documents:,} documents, {self._corpus.tokens:,} tokens; steps an epoch: {shapes}; "
            f"{self.padding:.2%} padding; seed={self._seed}, epochs={self._epochs})"
        )
