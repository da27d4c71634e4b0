"""The batch of each training step."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from parallel._buckets import Buckets
from zoo._data.batch import NO_TARGET, Batch
from zoo._data.corpus import Corpus, Source, load_corpus
from zoo._data.packing import pack, ranges
from zoo._data.shuffle import permutation, uniform
from zoo._data.tokenizer import Tokenizer
from zoo._errors import InputError


def batches(
    dataset: Source,
    tokenizer: Tokenizer,
    buckets: Buckets,
    *,
    seed: int = 0,
    epochs: int | None = 1,
    text_column: str | None = None,
) -> "Batches":
    """The documents of `dataset`, tokenized and packed into steps of `buckets.tokens_per_step` tokens.

    `dataset` is a file, a folder, a glob or a list of those; a `datasets.Dataset`; a list of texts or of token lists;
    or None for the source of Python's standard library. `epochs=None` never ends.

    >>> batches([[1, 2, 3], [4]], Tokenizer.bytes(), Buckets([8]))[0].targets
    tensor([[   2,    3,  256, -100,  256, -100, -100, -100]])
    """
    if not isinstance(buckets, Buckets):
        raise TypeError(f"buckets must be a parallel.Buckets, such as Buckets([512, 2048]), got {buckets!r}.")
    if epochs is not None and operator.index(epochs) < 1:
        raise InputError(f"epochs must be at least 1, or None for no end, got {epochs}.")
    return Batches(load_corpus(dataset, tokenizer, text_column=text_column), buckets, operator.index(seed), epochs)


class _Epoch(NamedTuple):
    number: int
    lengths: np.ndarray  # [steps]: each step's bucket
    first_rows: np.ndarray  # [steps]: where its rows begin in `rows`
    rows: np.ndarray  # the plan's rows, shuffled within each bucket


class Batches:
    """A sequence of `Batch`, each [rows, length]. `batches[n]` depends on the data, buckets, seed and n alone."""

    steps_by_length: dict[int, int]  # an epoch's steps in each bucket that is used, longest first
    steps_per_epoch: int
    padding: float  # the fraction of an epoch's slots that hold no token

    def __init__(self, corpus: Corpus, buckets: Buckets, seed: int, epochs: int | None) -> None:
        self._corpus, self._buckets, self._seed, self._epochs = corpus, buckets, seed, epochs
        self._plan = pack(corpus._starts, corpus._lengths, buckets)
        self._document_ends = corpus._starts + corpus._lengths
        self._latest: _Epoch | None = None
        self.steps_by_length = {length: -(-rows // buckets.rows(length)) for length, rows in self._plan.rows.items()}
        self.steps_per_epoch = sum(self.steps_by_length.values())
        self.padding = 1 - corpus.tokens / (self.steps_per_epoch * buckets.tokens_per_step)

    def __len__(self) -> int:
        if self._epochs is None:
            raise TypeError("Batches with epochs=None never end, so they have no length. See steps_per_epoch.")
        return self._epochs * self.steps_per_epoch

    def __bool__(self) -> bool:
        return True  # never empty, and an endless one has no length to ask

    def __iter__(self) -> Iterator[Batch]:
        return self._from(0)

    def _place(self, step: int) -> Any:
        """The JSON value that a checkpoint stores after `step` steps, for `_from`. None if `step` alone is enough.

        A stream knows its place only for the last 64 steps that it gave, and for the step that it began from.
        """
        return None

    def _from(self, step: int, place: Any = None) -> Iterator[Batch]:
        """The batches from `step` on. With `place`, from `_place(step)`, a stream need not be read from its start."""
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
        epoch = self._latest
        if epoch is None or epoch.number != number:
            epoch = self._latest = self._shuffle(number)
        length, first = int(epoch.lengths[step]), epoch.first_rows[step]
        return self._gather(epoch.rows[first : first + self._buckets.rows(length)], length)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{steps:,} of {self._buckets.rows(n)}×{n}" for n, steps in self.steps_by_length.items())
        return (
            f"Batches({self._corpus.documents:,} documents, {self._corpus.tokens:,} tokens; steps an epoch: {shapes}; "
            f"{self.padding:.2%} padding; seed={self._seed}, epochs={self._epochs})"
        )

    def _shuffle(self, number: int) -> _Epoch:
        rows = np.arange(sum(self._plan.rows.values()))
        lengths, first_rows, times, first = [], [], [], 0
        for length, steps in self.steps_by_length.items():
            per_step = self._buckets.rows(length)
            # The last step keeps its rows, so that it stays the only one that is part-filled.
            count = per_step * (steps - (length == min(self.steps_by_length)))
            rows[first : first + count] = first + permutation(count, self._seed, number, length, 0)
            # Each step falls somewhere in its own share of the epoch, which mixes the buckets evenly.
            time = (np.arange(steps) + uniform(steps, self._seed, number, length, 1)) / steps
            if number == 0:
                time[0] = -length  # every compilation, and any lack of memory, shows in the first steps
            times.append(time)
            lengths.append(np.full(steps, length))
            first_rows.append(first + per_step * np.arange(steps))
            first += self._plan.rows[length]
        order = np.argsort(np.concatenate(times), kind="stable")
        return _Epoch(number, np.concatenate(lengths)[order], np.concatenate(first_rows)[order], rows)

    def _gather(self, rows: np.ndarray, length: int) -> Batch:
        plan, ids = self._plan, self._corpus._ids
        counts = plan.first_piece[rows + 1] - plan.first_piece[rows]
        pieces = ranges(plan.first_piece[rows], counts)
        starts, sizes = plan.starts[pieces], plan.lengths[pieces]

        positions = ranges(0, sizes)
        places = np.repeat(starts, sizes) + positions
        targets = ids.take(places + 1, mode="clip").astype(np.int64)
        # A piece that was cut keeps its last target. Only a document's own end has none.
        ends = starts + sizes
        is_last = self._document_ends[np.searchsorted(self._document_ends, ends)] == ends
        targets[np.cumsum(sizes)[is_last] - 1] = NO_TARGET

        used = np.zeros(self._buckets.rows(length), np.int64)
        used[: len(rows)] = np.add.reduceat(sizes, np.cumsum(counts) - counts)
        filled = np.arange(length) < used[:, None]

        def padded(values: np.ndarray, pad: int) -> torch.Tensor:
            out = np.full(filled.shape, pad, np.int64)
            out[filled] = values
            return torch.from_numpy(out)

        segments = np.repeat(ranges(0, counts), sizes)
        return Batch(padded(ids[places], 0), padded(targets, NO_TARGET), padded(segments, -1), padded(positions, 0))
