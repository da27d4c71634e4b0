"""Preference pairs, packed whole into rows, in which the two answers share their prompt."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zoo._data.pack.epochs import Epochs
from zoo._data.pack.steps import Order
from zoo._data.read.sources import Documents
from zoo._data.tokenize.corpus import Corpus, tokenize
from zoo._data.tokenize.examples import example
from zoo._data.tokenize.preferences import PARTS, encode_preferences
from zoo._data.tokenize.tokenizer import Tokenizer
from zoo._errors import InputError, warn
from zoo._models.groups import from_rows, size_of


@dataclass(frozen=True, eq=False, repr=False)
class Preferences(Corpus):
    """A corpus whose documents are pairs. To the packer, one starts at its number and is as long as it is in a row."""

    _parts: Corpus  # of all pairs
    sizes: np.ndarray  # [all pairs]: the places that each takes in a row, also those that are left out
    too_long: int = 0

    @property
    def has_answers(self) -> bool:
        return True

    @property
    def positions(self) -> int:
        """Both answers continue from the prompt."""
        lengths = self._parts._lengths.reshape(-1, PARTS)[self._starts]
        return int((lengths[:, 0] + lengths[:, 1:].max(1)).max(initial=0))

    @property
    def targets(self) -> int:
        return int(self._parts._lengths.reshape(-1, PARTS)[self._starts, 1:].sum())

    @property
    def identity(self) -> str:
        return f"{self.documents:,} preference pairs of {self.tokens:,} tokens (hash {self.fingerprint[:16]})"

    def split(self, held_out_tokens: int, whole: bool = True) -> tuple[Corpus, Corpus | None]:
        train, held = super().split(held_out_tokens, whole)
        assert held is None or isinstance(held, Preferences)
        return train, held and replace(held, too_long=0, _summary=self._summary._replace(empty_records=0))

    def pair(self, number: int) -> tuple[list[int], list[list[int]]]:
        """(prompt, [chosen, rejected])."""
        at = slice(PARTS * number, PARTS * (number + 1))
        spans = zip(self._parts._starts[at], self._parts._lengths[at], strict=True)
        prompt, *answers = (self._ids[start : start + length].tolist() for start, length in spans)
        return prompt, answers

    def example(self, index: int, tokenizer: Tokenizer, most: int, title: str = "example") -> str:
        """The prompt with the chosen answer, and then the rejected one. See `examples.example`."""
        prompt, answers = self.pair(int(self._starts[index]))
        views = []
        for answer, name, shown in zip(answers, (f"{title}, chosen", "rejected"), (0, len(prompt)), strict=True):
            trained = np.arange(len(prompt) + len(answer)) >= len(prompt)
            views.append(example(np.array(prompt + answer), trained, tokenizer, most, name, begin=shown))
        return "\n".join(views)


def read_preferences(source: Documents, tokenizer: Tokenizer, vocab_size: int, longest: int) -> Preferences:
    """Those that fit a row of `longest` places. A cut answer would lose its end, and a cut prompt its meaning."""
    if source.only_streams:
        raise InputError("Preference pairs are not streamed. Pass list(dataset) in place of the IterableDataset.")
    parts = tokenize(source, tokenizer, vocab_size, encode_preferences)
    lengths = parts._lengths.reshape(-1, PARTS).tolist()
    sizes = np.array([size_of(prompt, answers) for prompt, *answers in lengths], np.int64)
    fit = np.flatnonzero(sizes <= longest)
    if over := len(sizes) - len(fit):
        problem = f"{over:,} of {len(sizes):,} pairs are longer than a row of {longest:,} tokens"
        fix = f"With both its answers, the longest takes {sizes.max():,}. Raise --max-length (in Python, the buckets)."
        if not len(fit):
            raise InputError(f"{problem}, so none is left. {fix}")
        warn(f"{problem}, and are left out. {fix}")
    every = Preferences(parts._ids, None, np.arange(len(sizes)), sizes, parts._summary, parts, sizes)
    return replace(every, _starts=fit, _lengths=sizes[fit], too_long=over)


class PreferenceEpochs(Epochs):
    """Its batches are `Groups`, each group a prompt with the chosen and the rejected answer."""

    _corpus: Preferences

    def _batch(self, order: Order, step: int) -> Any:
        (numbers, _, counts), length = self._layout.pieces(order, step), int(order.lengths[step])
        rows = [list(map(self._corpus.pair, row.tolist())) for row in np.split(numbers, np.cumsum(counts)[:-1])]
        return from_rows(rows + [[]] * (self._buckets.rows(length) - len(rows)), length)
