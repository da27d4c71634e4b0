"""A tokenized corpus, in memory or in the cache, and its held-out split."""

import hashlib
import io
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import BinaryIO

import numpy as np
from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

from zoo._data.indices import permutation, ranges
from zoo._data.read.records import Reading, Record
from zoo._data.read.sources import Documents
from zoo._data.tokenize.cache import RELEASED_FORMAT, Entry, Summary, cached, stored, write_ids
from zoo._data.tokenize.encoding import Group, check_id, encode
from zoo._data.tokenize.examples import example
from zoo._data.tokenize.tokenizer import Tokenizer
from zoo._errors import InputError, warn
from zoo._models.batch import NO_TARGET

_FEWEST_HELD_OUT = 16  # tokens

Encode = Callable[[Iterable[Record], Tokenizer, int, Reading], Iterable[Group]]


@dataclass(frozen=True, eq=False, repr=False)
class Corpus:
    """Documents as spans of one array of ids. Made by `tokenize`."""

    _ids: np.ndarray  # shared by the parts of a split
    _ignored: np.ndarray | None  # for each id, whether it gets no loss; None if all do
    _starts: np.ndarray  # [documents], ascending
    _lengths: np.ndarray  # [documents]
    _summary: Summary  # of all the ids

    @property
    def documents(self) -> int:
        return len(self._lengths)

    @cached_property
    def tokens(self) -> int:
        """How many there are, each document's end-of-text id included."""
        return int(self._lengths.sum())

    @property
    def positions(self) -> int:
        """How many the longest document takes, if no row cuts it."""
        return int(self._lengths.max(initial=0))

    @property
    def targets(self) -> int:
        """How many tokens are predicted."""
        ignored = self._summary.ignored
        if self._ignored is not None and self.documents < self._summary.documents:
            ignored = int(self._ignored[ranges(self._starts, self._lengths)].sum())
        return self.tokens - self.documents - ignored

    @property
    def empty_records(self) -> int:
        """How many records of the source were left out for having no text."""
        return self._summary.empty_records

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the documents' ids. It does not depend on where the files lie or how they were saved."""
        spans = np.stack([self._starts, self._lengths]).astype("<i8")
        return hashlib.sha256(self._summary.fingerprint.encode() + spans.tobytes()).hexdigest()[:32]

    @property
    def identity(self) -> str:
        held = self._summary.tokens - self.tokens
        size = f"{self._summary.documents:,} documents of {self._summary.tokens:,} tokens"
        return f"{size} ({f'{held:,} held out, ' * bool(held)}hash {self.fingerprint[:16]})"

    @property
    def has_answers(self) -> bool:
        """Whether only some tokens get a loss. Such a document is not cut without need, or they lose their prompt."""
        return self._ignored is not None

    def split(self, held_out_tokens: int, whole: bool = False) -> tuple["Corpus", "Corpus | None"]:
        """(train, held_out), the same in every run. At most 5% is held out, and nothing of a tiny corpus."""
        if held_out_tokens < 0:
            raise InputError(f"The number of held-out tokens must be 0 or more, got {held_out_tokens}.")
        if not held_out_tokens or self.tokens // 20 < _FEWEST_HELD_OUT:
            return self, None
        target = min(max(held_out_tokens, _FEWEST_HELD_OUT), self.tokens // 20)
        held = _held_out_lengths(self._lengths, target, whole or self.has_answers)
        if not held.any():
            return self, None
        kept = self._lengths - held
        return self._spans(self._starts, kept), self._spans(self._starts + kept, held)

    def read(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and the targets of these pieces of documents, each joined."""
        places, ends = ranges(starts, lengths), starts + lengths
        targets = self._ids.take(places + 1, mode="clip").astype(np.int64)
        if self._ignored is not None:
            targets[self._ignored.take(places + 1, mode="clip")] = NO_TARGET
        # A piece that was cut keeps its last target. Only a document's own end has none.
        documents = np.searchsorted(self._starts, starts, side="right") - 1
        targets[np.cumsum(lengths)[self._starts[documents] + self._lengths[documents] == ends] - 1] = NO_TARGET
        return self._ids[places], targets

    def example(self, index: int, tokenizer: Tokenizer, most: int, title: str = "example") -> str:
        """One document. See `examples.example`."""
        span = slice(self._starts[index], self._starts[index] + self._lengths[index])
        trained = np.ones(self._lengths[index], bool) if self._ignored is None else ~self._ignored[span]
        return example(self._ids[span], trained, tokenizer, most, title)

    def _spans(self, starts: np.ndarray, lengths: np.ndarray) -> "Corpus":
        return replace(self, _starts=starts[lengths > 0], _lengths=lengths[lengths > 0])

    def __repr__(self) -> str:
        return f"Corpus({self.documents:,} documents, {self.tokens:,} tokens, {self.empty_records:,} empty records)"


def tokenize(source: Documents, tokenizer: Tokenizer, vocab_size: int, encode: Encode = encode) -> Corpus:
    def write(*files: BinaryIO) -> Summary:
        with closing(_with_progress(source.read(), source.size)) as records:  # the bar ends before an error is shown
            return write_ids(encode(records, tokenizer, vocab_size, source.reading), vocab_size, *files)

    name = [source.name, tokenizer._fingerprint]
    if source.name is None:
        corpus = in_memory(encode(source.read(), tokenizer, vocab_size, source.reading), vocab_size)
    elif source.reading == "released":
        corpus = _corpus(cached(name, source.state, write, RELEASED_FORMAT))
    elif (old := stored(name, source.state, RELEASED_FORMAT)) and _reads_the_same(_corpus(old), tokenizer):
        corpus = _corpus(old)
    else:
        corpus = _corpus(cached([*name, source.reading], source.state, write))
    check_id(corpus._summary.largest_id, corpus._summary.largest_at, vocab_size)
    for note, count, first in corpus._summary.notes:
        warn(f"In {count:,} records, {note}. The first is {first}." if count > 1 else f"In {first}, {note}.")
    return corpus


def _reads_the_same(old: Corpus, tokenizer: Tokenizer) -> bool:
    """Whether tokens that version 0.1 cached are still right: they are plain text, with no added token twice."""
    before, after = tokenizer._added_ids
    if old.has_answers or not (before or after):
        return not old.has_answers
    second = old._ids.take(old._starts + len(before), mode="clip")
    return not after and not (second == before[0]).any()


def _with_progress(records: Iterable[Record], total_size: int | None) -> Generator[Record, None, None]:
    """`records`, with a bar on standard error. Without their total size it shows only the count."""
    columns = (*Progress.get_default_columns(), TimeElapsedColumn(), TextColumn("{task.fields[count]:,} records"))
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False) as progress:
        task, count, size = progress.add_task("Tokenizing", total=total_size, count=0), 0, 0
        for count, record in enumerate(records, start=1):
            yield record
            size += record.size
            if count % 256 == 0 or record.size > 4096:
                progress.update(task, completed=size, count=count)
        progress.update(task, total=1, completed=1, count=count)


def in_memory(groups: Iterable[Group], vocab_size: int) -> Corpus:
    ids, lengths, ignored = io.BytesIO(), io.BytesIO(), io.BytesIO()
    summary = write_ids(groups, vocab_size, ids, lengths, ignored)
    arrays = np.frombuffer(ids.getbuffer(), summary.dtype), np.frombuffer(lengths.getbuffer(), "<i8")
    mask = np.frombuffer(ignored.getbuffer(), bool) if summary.ignored else None
    return _corpus((summary, *arrays, mask))


def joined(parts: Sequence[Corpus], vocab_size: int) -> Corpus:
    """A copy in memory of the documents of all the parts."""
    groups = []
    for part in parts:
        places, largest = ranges(part._starts, part._lengths), (part._summary.largest_id, part._summary.largest_at)
        ignored = None if part._ignored is None else part._ignored[places]
        groups.append(Group(part._ids[places].astype("<u4"), ignored, part._lengths, largest))
    return in_memory(groups, vocab_size)


def _corpus(entry: Entry) -> Corpus:
    summary, ids, lengths, ignored = entry
    return Corpus(ids, ignored, np.cumsum(lengths) - lengths, lengths, summary)


def _held_out_lengths(lengths: np.ndarray, target: int, whole: bool) -> np.ndarray:
    """[documents]: how many tokens of each one's end are held out, about `target` in all and never more."""
    held, order = np.zeros_like(lengths), permutation(len(lengths), 0)
    # Prefer many short documents to a few long ones. Take at most a quarter of those that are short enough, so that
    # training still sees documents of that length.
    for longest in (target // 8, target // 2, target):
        eligible = order[(lengths[order] <= longest) & (lengths[order] > 1)]
        chosen = eligible[np.cumsum(lengths[eligible]) <= target]
        if lengths[eligible].sum() >= 4 * target and lengths[chosen].sum() >= 0.7 * target:
            held[chosen] = lengths[chosen]
            return held
    if whole:
        held[chosen] = lengths[chosen]
        return held
    # Else the ends of the longest documents, a quarter of each at most where they are large.
    order = np.argsort(-lengths, kind="stable")
    chosen = order[: np.searchsorted(np.cumsum(lengths[order]), 4 * target) + 1]
    held[chosen] = np.diff(np.cumsum(lengths[chosen]) * target // lengths[chosen].sum(), prepend=0)
    return held
