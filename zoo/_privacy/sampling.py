"""Poisson sampling: each document is in a step's batch by a coin of its own."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layers import random
from zoo._data.pack.epochs import Epochs
from zoo._data.pack.preferences import Preferences
from zoo._errors import InputError
from zoo._models.batch import NO_TARGET, Batch

_PADDING = 0, NO_TARGET, -1, 0  # for each field of a batch


class PoissonSampler:
    def __init__(self, data: Any, batch_size: int) -> None:
        if not isinstance(data, Epochs):
            raise InputError(
                "A private step samples from one whole corpus: zoo.batches(..., pack=False), without streaming, "
                f"weights or a schedule. Got {type(data).__name__}."
            )
        if isinstance(data._corpus, Preferences):
            raise InputError("A private step has the next-token loss, not one on preference pairs. Pass it documents.")
        if data._packed:
            raise InputError(
                "Each document is clipped on its own, so it needs its own row. Pass zoo.batches pack=False."
            )
        self._corpus, self._buckets = corpus, buckets = data._corpus, data._buckets
        if (longest := int(corpus._lengths.max())) > buckets.lengths[-1]:
            raise InputError(
                f"A document has {longest:,} tokens, and a row {buckets.lengths[-1]:,}. In several rows it would count "
                "several times, and epsilon would not hold for it. Shorten the documents, or add a longer bucket."
            )
        if type(batch_size) is not int or not 1 <= batch_size <= corpus.documents:
            raise InputError(f"batch_size must be from 1 to the {corpus.documents:,} documents, got {batch_size!r}.")
        self.identity = corpus.identity
        self.rate = round(batch_size / corpus.documents * 2**32) / 2**32  # exactly the coins' probability

    def parts(self, seed: Tensor) -> Iterator[Batch]:
        """One batch, in as many parts of the buckets' shapes as it takes. So no document that was drawn is dropped."""
        drawn = random.bernoulli(seed, self.rate, self._corpus.documents).nonzero()[:, 0].cpu().numpy()
        # Never in the spare rows of a longer bucket: a module may read its row's length, which others must not decide.
        fitting = np.searchsorted(self._buckets.lengths, self._corpus._lengths[drawn])
        for n, length in reversed(list(enumerate(self._buckets.lengths))):
            own, rows = drawn[fitting == n], self._buckets.rows(length)
            for at in range(0, len(own), rows):
                yield self._padded(own[at : at + rows], rows, length)

    def _padded(self, documents: np.ndarray, rows: int, length: int) -> Batch:
        lengths = self._corpus._lengths[documents]
        tokens, targets, segments, positions = fields = [np.full((rows, length), x, np.int64) for x in _PADDING]
        filled = np.arange(length) < np.pad(lengths, (0, rows - len(lengths)))[:, None]
        tokens[filled], targets[filled] = self._corpus.read(self._corpus._starts[documents], lengths)
        segments[filled], positions[filled] = 0, filled.nonzero()[1]
        return Batch(*map(torch.from_numpy, fields))
