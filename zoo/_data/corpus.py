"""Tokenized documents, from whatever holds them."""

import hashlib
import io
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

import numpy as np

from zoo._data.cache import Entry, cached
from zoo._data.encoding import Summary, check_id, with_progress, write_ids
from zoo._data.shuffle import permutation
from zoo._data.sources import Documents, open_source, refuse_column
from zoo._data.tokenizer import Tokenizer
from zoo._errors import InputError

if TYPE_CHECKING:
    import datasets

Source: TypeAlias = "str | os.PathLike[str] | Sequence[Any] | datasets.Dataset | Corpus | None"

_FEWEST_HELD_OUT = 16  # tokens


@dataclass(frozen=True, eq=False, repr=False)
class Corpus:
    """Documents as spans of one array of ids. Made by `load_corpus`."""

    _ids: np.ndarray  # shared by the parts of a split
    _starts: np.ndarray  # [documents], ascending
    _lengths: np.ndarray  # [documents]
    _summary: Summary  # of all the ids
    _tokenizer: str  # its fingerprint

    @property
    def documents(self) -> int:
        return len(self._lengths)

    @cached_property
    def tokens(self) -> int:
        """How many there are, each document's end-of-text id included."""
        return int(self._lengths.sum())

    @property
    def empty_records(self) -> int:
        """How many records of the source were left out for having no text."""
        return self._summary.empty_records

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the documents' ids. It does not depend on where the files lie or how they were saved."""
        spans = np.stack([self._starts, self._lengths]).astype("<i8")
        return hashlib.sha256(self._summary.fingerprint.encode() + spans.tobytes()).hexdigest()[:32]

    def split(self, held_out_tokens: int) -> tuple["Corpus", "Corpus | None"]:
        """(train, held_out), the same in every run. At most 5% is held out, and nothing of a tiny corpus."""
        if held_out_tokens < 0:
            raise InputError(f"The number of held-out tokens must be 0 or more, got {held_out_tokens}.")
        if not held_out_tokens or self.tokens // 20 < _FEWEST_HELD_OUT:
            return self, None
        held = _held_out_lengths(self._lengths, min(max(held_out_tokens, _FEWEST_HELD_OUT), self.tokens // 20))
        kept = self._lengths - held
        return self._spans(self._starts, kept), self._spans(self._starts + kept, held)

    def _spans(self, starts: np.ndarray, lengths: np.ndarray) -> "Corpus":
        return replace(self, _starts=starts[lengths > 0], _lengths=lengths[lengths > 0])

    def __repr__(self) -> str:
        return f"Corpus({self.documents:,} documents, {self.tokens:,} tokens, {self.empty_records:,} empty records)"


def load_corpus(
    source: Source, tokenizer: Tokenizer, *, text_column: str | None = None, vocab_size: int | None = None
) -> Corpus:
    """Tokenize `source`, or find it in the cache. Ids must lie under `vocab_size`, by default the tokenizer's."""
    if not isinstance(tokenizer, Tokenizer):
        raise TypeError(f"tokenizer must come from zoo.load_tokenizer(name), got a {type(tokenizer).__name__}.")
    if isinstance(source, Corpus):
        refuse_column(text_column, "a corpus that is already tokenized")
        if source._tokenizer != tokenizer.fingerprint:
            raise InputError(f"This corpus was not tokenized by {tokenizer}. Load it again with that tokenizer.")
        corpus = source
    else:
        limit = tokenizer.vocab_size if vocab_size is None else vocab_size
        summary, ids, lengths = _tokenize(open_source(source, text_column), tokenizer, limit)
        corpus = Corpus(ids, np.cumsum(lengths) - lengths, lengths, summary, tokenizer.fingerprint)
    # A Corpus was checked when it was loaded, perhaps against a model with more ids than its tokenizer.
    if vocab_size is not None or corpus is not source:
        check_id(corpus._summary.largest_id, corpus._summary.largest_at, vocab_size or tokenizer.vocab_size)
    return corpus


def _tokenize(source: Documents, tokenizer: Tokenizer, vocab_size: int) -> Entry:
    if source.name is None:
        ids, lengths = io.BytesIO(), io.BytesIO()
        summary = write_ids(source.read(), tokenizer, vocab_size, ids, lengths)
        return summary, np.frombuffer(ids.getbuffer(), summary.dtype), np.frombuffer(lengths.getbuffer(), "<i8")

    def write(ids_file: BinaryIO, lengths_file: BinaryIO) -> Summary:
        with closing(with_progress(source.read(), source.size)) as records:  # the bar ends before an error is shown
            return write_ids(records, tokenizer, vocab_size, ids_file, lengths_file)

    return cached([source.name, tokenizer.fingerprint], source.state, write)


def _held_out_lengths(lengths: np.ndarray, target: int) -> np.ndarray:
    """[documents]: how many tokens of each one's end are held out, about `target` in all and never more."""
    held, order = np.zeros_like(lengths), permutation(len(lengths), 0)
    # Many whole documents if that can be, else a few. They must be a sample, not all the short ones that there are.
    for longest in (target // 8, target // 2, target):
        eligible = order[(lengths[order] <= longest) & (lengths[order] > 1)]
        chosen = eligible[np.cumsum(lengths[eligible]) <= target]
        if lengths[eligible].sum() >= 4 * target and lengths[chosen].sum() >= 0.7 * target:
            held[chosen] = lengths[chosen]
            return held
    # Else the ends of the longest documents, a quarter of each at most where they are large.
    order = np.argsort(-lengths, kind="stable")
    chosen = order[: np.searchsorted(np.cumsum(lengths[order]), 4 * target) + 1]
    held[chosen] = np.diff(np.cumsum(lengths[chosen]) * target // lengths[chosen].sum(), prepend=0)
    return held
