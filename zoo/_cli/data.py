"""The flags that choose the data, and the batches that they give."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import parallel
import zoo
from zoo._cli.flags import check_numbers
from zoo._data.batches import Batches
from zoo._data.corpus import load_corpus
from zoo._data.sources import open_source
from zoo._errors import InputError


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    data: tuple[Path, ...] = ()
    """Text or JSON Lines files, folders of them, or globs."""
    text_column: str | None = None
    """The field that holds the text, where records have several candidates."""
    max_length: int | None = None
    """The longest row, in tokens. By default 1024."""
    tokens_per_step: int | None = None
    """A multiple of --max-length. By default the first from 4096 on."""
    buckets: int = 3
    """How many row lengths there may be: --max-length and its halves."""


@dataclass(frozen=True, kw_only=True)
class TrainingDataSettings(DataSettings):
    held_out_tokens: int = 32768
    """How much data is set aside to measure the loss on; at most 5% of it. 0 for none."""


class Data(NamedTuple):
    batches: Batches
    held_out: Batches | None
    identity: dict[str, Any]  # JSON values, by a name fit for a message, that settle which tokens form step n
    summary: str


def check_data(settings: DataSettings, accumulate: int = 1) -> None:
    """Refuse at once what can be refused without a tokenizer."""
    check_numbers(settings, ("max_length", "tokens_per_step", "buckets"))
    if isinstance(settings, TrainingDataSettings):
        check_numbers(settings, not_negative=("held_out_tokens",))
    _buckets(settings, accumulate)
    open_source(list(settings.data) or None, settings.text_column)


def training_data(
    settings: TrainingDataSettings, tokenizer: zoo.Tokenizer, vocab_size: int, seed: int, accumulate: int
) -> Data:
    buckets = _buckets(settings, accumulate)
    data = list(settings.data) or None
    corpus = load_corpus(data, tokenizer, text_column=settings.text_column, vocab_size=vocab_size)
    training, held_out = corpus.split(settings.held_out_tokens)
    batches = zoo.batches(training, tokenizer, buckets, seed=seed, epochs=None)
    shapes = ", ".join(f"{n:,} of {buckets.rows(length)} × {length}" for length, n in batches.steps_by_length.items())
    summary = (
        f"data: {corpus.documents:,} documents, {corpus.tokens:,} tokens"
        + (f", {held_out.tokens:,} of them held out" if held_out else ", none held out")
        + f"; {corpus.empty_records:,} empty records skipped" * (corpus.empty_records > 0)
        + f"\nsteps in an epoch: {shapes}; {batches.padding:.1%} padding"
    )
    identity = {
        "the data's fingerprint": training.fingerprint,
        "--tokens-per-step": buckets.tokens_per_step,
        "the row lengths": list(buckets.lengths),
    }
    longest = parallel.Buckets(buckets.lengths[-1:], buckets.tokens_per_step // accumulate)  # one compilation
    return Data(batches, zoo.batches(held_out, tokenizer, longest) if held_out else None, identity, summary)


def evaluation_data(settings: DataSettings, tokenizer: zoo.Tokenizer, vocab_size: int) -> Data:
    """One pass over all of the data."""
    data = list(settings.data) or None
    corpus = load_corpus(data, tokenizer, text_column=settings.text_column, vocab_size=vocab_size)
    summary = f"data: {corpus.documents:,} documents, {corpus.tokens:,} tokens"
    return Data(zoo.batches(corpus, tokenizer, _buckets(settings, 1)), None, {}, summary)


def _buckets(settings: DataSettings, accumulate: int) -> parallel.Buckets:
    length = settings.max_length or min(1024, settings.tokens_per_step or 1024)
    unit = length * accumulate
    tokens = settings.tokens_per_step or -(-4096 // unit) * unit
    if tokens % unit:
        parts = f" times --accumulate ({accumulate})" * (accumulate > 1)
        raise InputError(f"--tokens-per-step ({tokens}) must be a multiple of --max-length ({length}){parts}.")
    return parallel.Buckets.up_to(length, tokens, count=settings.buckets)
