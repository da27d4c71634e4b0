"""Documents that are tokenized as they are needed, and never stored."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from zoo._data.read.sources import Documents
from zoo._data.tokenize.cache import json_hash
from zoo._data.tokenize.corpus import Corpus, in_memory
from zoo._data.tokenize.encoding import Group, encode
from zoo._data.tokenize.tokenizer import Tokenizer
from zoo._errors import warn

_FEWEST_SAMPLED = 1 << 16  # tokens


class Streamed(NamedTuple):
    record: int  # its number in its shard
    ids: np.ndarray  # [T], empty for an empty record
    ignored: np.ndarray | None


class Stream:
    """Its first documents are read at once. They show what it holds, and the held-out ones are taken from them."""

    sample: Corpus
    held_out: Corpus | None
    identity: str  # a description and a hash of its first documents
    version: str  # a hash of what is known of the rest without reading it: the files' sizes, or the commit

    def __init__(
        self, source: Documents, tokenizer: Tokenizer, vocab_size: int, held_out_tokens: int = 0,
        check_length: Callable[[int], None] | None = None,
    ) -> None:  # fmt: skip
        """`check_length` may refuse a document by its number of tokens."""
        self._check_length = check_length
        self._shards, self._tokenizer, self._vocab_size = source.shards(), tokenizer, vocab_size
        self._reading, self._noted = source.reading, set[str]()
        self.shards = len(self._shards)
        self._held: set[tuple[int, int]] = set()
        groups, places, size = [], [], 0
        for shard, (record, ids, ignored) in ((i, each) for i in range(self.shards) for each in self.read(i, 0)):
            groups.append(Group(ids, ignored, np.array([len(ids)], "<i8"), (0, "")))
            places += [(shard, record)] * (len(ids) > 0)
            if (size := size + len(ids)) >= max(_FEWEST_SAMPLED, 20 * held_out_tokens):
                break
        self.sample = in_memory(groups, vocab_size)
        _, self.held_out = self.sample.split(held_out_tokens, whole=True)
        if self.held_out:
            self._held = {places[i] for i in np.searchsorted(self.sample._starts, self.held_out._starts)}
        start = json_hash([self.sample.fingerprint, sorted(self._held)])[:16]
        held = f"{self.held_out.tokens:,} tokens held out, " if self.held_out else ""
        self.identity = f"a stream in {self.shards:,} part{'s' * (self.shards > 1)} ({held}hash {start})"
        self.version = json_hash(source.version)[:16]

    def read(self, shard: int, first: int) -> Iterator[Streamed]:
        """A shard's records from number `first` on, but for the held-out ones. Those before it are not tokenized."""
        numbers = itertools.count(first)
        records = itertools.islice(self._shards[shard](), first, None)
        for group in encode(records, self._tokenizer, self._vocab_size, self._reading):
            for note, where in group.notes:
                if note not in self._noted:
                    self._noted.add(note)
                    warn(f"In {where}, and perhaps in later records, {note}.")
            for start, end in itertools.pairwise([0, *np.cumsum(group.lengths).tolist()]):
                if (shard, number := next(numbers)) not in self._held:
                    if self._check_length:
                        self._check_length(end - start)
                    ignored = None if group.ignored is None else group.ignored[start:end]
                    yield Streamed(number, group.ids[start:end], ignored)


def sample_of(source: Corpus | Stream) -> Corpus:
    return source.sample if isinstance(source, Stream) else source
