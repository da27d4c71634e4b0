"""The flags that choose the data, and the batches that they give."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import parallel
import zoo
from zoo._data.pack.base import Batches
from zoo._data.pack.batches import arrange, epochs_for, phases_of, shares_of
from zoo._data.pack.epochs import Epochs
from zoo._data.pack.preferences import read_preferences
from zoo._data.pack.summary import sources_table, steps_table
from zoo._data.read.columns import Columns
from zoo._data.read.sources import Documents, open_sources
from zoo._data.tokenize.corpus import Corpus, joined, tokenize
from zoo._data.tokenize.streams import Stream, sample_of
from zoo._errors import InputError

_HELD_OUT_TOKENS = 32768


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    data: tuple[Path, ...] = ()
    """Text, JSON, CSV, Parquet or Arrow files, folders, globs, or owner/name:config:split on the Hub."""
    text_column: str | None = None
    """The column that holds the text, ids or chat, where records have several candidates."""
    prompt_column: str | None = None
    """With --completion-column, the columns of a pair, of which only the completion gets a loss."""
    completion_column: str | None = None
    """Columns called prompt and completion are found without these two flags."""
    pairs_as_chats: bool = False
    """Write each pair with the chat template, as a question and its answer. By default the two are just joined."""
    max_length: int | None = None
    """The longest row, in tokens. By default 1024."""
    tokens_per_step: int | None = None
    """For the whole mesh, and a multiple of --max-length. By default the first from 4096 on."""
    buckets: int = 3
    """How many row lengths there may be: --max-length and its halves."""
    pack: bool = True
    """Let documents share a row. With --no-pack each has its own."""
    allow_dropped: bool = False
    """Go on, with a warning, where the chat template drops or changes a part of a chat."""


@dataclass(frozen=True, kw_only=True)
class TrainingDataSettings(DataSettings):
    data_weights: tuple[float, ...] = ()
    """One for each --data: its share of the tokens. By default the sources are joined."""
    streaming: bool = False
    """Tokenize the data during the run, and store nothing."""
    context_schedule: str | None = None
    """The longest row from each step on, such as 0:1024,2000:8192."""
    eval_data: tuple[Path, ...] = ()
    """Data to measure the loss on, all of it each time. By default a part of --data is set aside."""
    held_out_tokens: int | None = None
    """How much of --data is set aside, at most 5% of it. By default 32768; 0 for none."""
    dpo: bool = False
    """Direct preference optimization: --data has pairs of a chosen and a rejected answer to a prompt."""
    chosen_column: str | None = None
    """For --dpo, with --rejected-column: the columns of the answers. --prompt-column names the prompt's."""
    rejected_column: str | None = None
    """Columns called chosen and rejected are found without these two flags."""


class Data(NamedTuple):
    batches: Batches
    held_out: Batches | None
    summary: str
    corpora: list[tuple[str, Corpus]]  # by name: what is trained on, or a stream's start

    @property
    def identity(self) -> dict[str, Any]:
        return self.batches._run_identity()


def check_data(settings: DataSettings, accumulate: int = 1) -> None:
    """Refuse at once what can be refused without a tokenizer."""
    if isinstance(settings, TrainingDataSettings):
        shares_of(settings.data_weights or None, len(settings.data))
        if settings.eval_data and settings.held_out_tokens:
            raise InputError("--eval-data takes the place of held-out data. Leave out --held-out-tokens.")
    _phases(settings, accumulate)
    _open(settings)


def training_data(
    settings: TrainingDataSettings,
    tokenizer: zoo.Tokenizer,
    vocab_size: int,
    seed: int,
    accumulate: int,
    released: bool = False,
    config: zoo.Config | None = None,
) -> Data:
    """With `released`, the records are read as version 0.1 did. With `config`, they must fit that model's positions."""
    phases, shares = _phases(settings, accumulate), shares_of(settings.data_weights or None, len(settings.data))
    buckets = max(phases.values(), key=lambda each: each.lengths[-1])
    check_length = partial(_check_positions, config, buckets.lengths[-1])
    opened, separate = _open(settings, released)
    if separate and (both := separate.origins & frozenset().union(*(each.origins for each in opened))):
        warnings.warn(f"{min(both)} is in both --data and --eval-data, so its loss is not held out.", stacklevel=2)
    read: Callable[..., Corpus] = partial(read_preferences, longest=buckets.lengths[-1]) if settings.dpo else tokenize
    held = [read(separate, tokenizer, vocab_size)] if separate else []
    budget = 0 if separate else _HELD_OUT_TOKENS if settings.held_out_tokens is None else settings.held_out_tokens

    sources: list[Corpus | Stream] = []
    for documents, share in zip(opened, shares, strict=True):
        tokens = budget and max(round(budget * share), 1)
        source: Corpus | Stream
        if settings.streaming:
            source = Stream(documents, tokenizer, vocab_size, tokens, check_length)
            part = source.held_out
        else:
            source, part = read(documents, tokenizer, vocab_size).split(tokens)
        sources.append(source)
        held += [part] if part else []
    check_length(max(corpus.positions for corpus in (*map(sample_of, sources), *held)))
    batches = arrange(sources, shares, phases, seed, None, settings.pack, tokenizer, released)

    mixed = len(sources) > 1
    names = list(map(str, settings.data)) if mixed else [_name(settings.data)]
    rows = [(name, each, share if mixed else None) for name, each, share in zip(names, sources, shares, strict=True)]
    held_out = None
    if held:
        corpus = joined(held, vocab_size) if len(held) > 1 else held[0]
        longest = parallel.Buckets(buckets.lengths[-1:], buckets.tokens_per_step // accumulate)  # one compilation
        held_out = epochs_for(corpus)(corpus, longest, 0, 1, settings.pack, whole=True)
        rows.append(("held out" + f": {_name(settings.eval_data)}" * bool(separate), corpus, None))
    summary = sources_table(rows, buckets.lengths[-1]) + "\nnothing is held out" * (not held)

    corpora = [(name, sample_of(source)) for name, source in zip(names, sources, strict=True)]
    return Data(batches, held_out, f"{summary}\n{steps_table(batches)}", corpora)


def evaluation_data(
    settings: DataSettings, tokenizer: zoo.Tokenizer, vocab_size: int, config: zoo.Config | None = None
) -> Data:
    """One pass over all of the data. A cut to save padding would make the result depend on the size of a step."""
    ((documents,), _), phases = _open(settings), _phases(settings, 1)
    corpus = tokenize(documents, tokenizer, vocab_size)
    _check_positions(config, phases[0].lengths[-1], corpus.positions)
    batches = Epochs(corpus, phases[0], 0, 1, settings.pack, whole=True)
    summary = sources_table([(_name(settings.data), corpus, None)], phases[0].lengths[-1])
    return Data(batches, None, f"{summary}\n{steps_table(batches)}", [(_name(settings.data), corpus)])


def _check_positions(config: zoo.Config | None, row: int, document: int) -> None:
    """Positions restart with each document, so a row may be longer than the model's context."""
    if config and config.learned_positions and min(row, document) > config.max_length:
        raise InputError(
            f"This model has learned only {config.max_length:,} positions, but a row of {row:,} tokens would hold "
            f"{min(row, document):,} of one document. Lower --max-length to {config.max_length}."
        )


def _open(settings: DataSettings, released: bool = False) -> tuple[list[Documents], Documents | None]:
    """The sources that are mixed, or else the only one; and the evaluation set."""
    sources: list[Any] = [list(settings.data) or None]
    separate = []
    columns = Columns(settings.text_column, settings.prompt_column, settings.completion_column, settings.pairs_as_chats)
    if isinstance(settings, TrainingDataSettings):
        sources = list(settings.data) if settings.data_weights else sources
        separate = [list(settings.eval_data)] if settings.eval_data else []
        columns = columns._replace(
            preferences=settings.dpo, chosen=settings.chosen_column, rejected=settings.rejected_column
        )
    opened = open_sources(
        sources + separate, columns, "released" if released else "lenient" if settings.allow_dropped else "strict"
    )
    return opened[: len(sources)], opened[-1] if separate else None


def _name(paths: tuple[Path, ...]) -> str:
    return str(paths[0]) + f" and {len(paths) - 1} more" * (len(paths) > 1) if paths else "the standard library"


def longest_buckets(settings: DataSettings, accumulate: int) -> parallel.Buckets:
    """Those of the phase with the longest rows."""
    return max(_phases(settings, accumulate).values(), key=lambda each: each.lengths[-1])


def _phases(settings: DataSettings, accumulate: int) -> dict[int, parallel.Buckets]:
    schedule = _schedule(settings) if isinstance(settings, TrainingDataSettings) else None
    scheduled = list(schedule.values()) if schedule else []
    length = settings.max_length or max(scheduled, default=min(1024, settings.tokens_per_step or 1024))
    if scheduled and length != max(scheduled):
        raise InputError(
            f"--max-length is {length}, but the longest row of --context-schedule is {max(scheduled)}. "
            "Make them equal, or leave out --max-length."
        )
    unit = length * accumulate
    tokens = settings.tokens_per_step or -(-4096 // unit) * unit
    parts = f" times --accumulate ({accumulate})" * (accumulate > 1)
    if tokens % unit:
        raise InputError(f"--tokens-per-step ({tokens}) must be a multiple of --max-length ({length}){parts}.")
    if odd := [n for n in scheduled if tokens % (n * accumulate)]:
        raise InputError(
            f"--tokens-per-step ({tokens}) must be a multiple of each length of --context-schedule ({odd[0]}){parts}."
        )
    halves = parallel.Buckets.up_to(length, tokens, count=settings.buckets).lengths
    return phases_of(schedule, parallel.Buckets([*halves, *scheduled], tokens))


def _schedule(settings: TrainingDataSettings) -> dict[int, int] | None:
    if settings.context_schedule is None:
        return None
    parts = settings.context_schedule.split(",")
    pairs = [re.fullmatch(r"\s*(\d{1,18})\s*:\s*([1-9]\d{0,17})\s*", part) for part in parts]
    schedule = {int(pair[1]): int(pair[2]) for pair in pairs if pair}
    if len(schedule) != len(pairs) or min(schedule) or list(schedule) != sorted(schedule):
        raise InputError(
            "--context-schedule takes STEP:LENGTH pairs in order from step 0, as in 0:1024,2000:8192; "
            f"got {settings.context_schedule!r}."
        )
    return schedule
