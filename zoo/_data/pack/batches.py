"""The batch of each training step."""

import math
import numbers
import operator
import os
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from parallel import Buckets
from zoo._data.pack.base import Batches
from zoo._data.pack.epochs import Epochs
from zoo._data.pack.preferences import PreferenceEpochs, Preferences, read_preferences
from zoo._data.pack.windows import Windows
from zoo._data.read import limits
from zoo._data.read.columns import Columns
from zoo._data.read.records import Reading
from zoo._data.read.sources import open_sources
from zoo._data.tokenize.corpus import Corpus, tokenize
from zoo._data.tokenize.streams import Stream, sample_of
from zoo._data.tokenize.tokenizer import Tokenizer
from zoo._errors import InputError

if TYPE_CHECKING:
    import datasets

Source: TypeAlias = "str | os.PathLike[str] | Sequence[Any] | datasets.Dataset | datasets.IterableDataset | None"


def batches(
    dataset: Source,
    tokenizer: Tokenizer,
    buckets: Buckets,
    *,
    seed: int = 0,
    epochs: int | None = 1,
    text_column: str | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    weights: Sequence[float] | None = None,
    streaming: bool = False,
    pack: bool = True,
    schedule: Mapping[int, int] | None = None,
    allow_dropped: bool = False,
    pairs_as_chats: bool = False,
    preferences: bool = False,
    chosen_column: str | None = None,
    rejected_column: str | None = None,
) -> Batches:
    """The documents of `dataset`, tokenized and packed into steps of `buckets.tokens_per_step` tokens.

    `dataset` is a file, a folder, a glob, "owner/name:config:split" on the Hub, a `datasets.Dataset` or
    `IterableDataset`, or a list of those; a list of texts, token lists, chats or rows; or None for the source of
    Python's standard library. Chats and pairs of a prompt and a completion get a loss on their answers only.

    The result is a sequence of `Batch` [rows, length]. For one corpus that is not streamed it also has
    `steps_per_epoch`, `steps_by_length` and `padding`.

    Args:
        epochs: None never ends. A mixture ends when every source has been read so often.
        text_column: which column holds the text, where its name does not tell.
        prompt_column, completion_column: likewise, for pairs.
        weights: mixes the sources that `dataset` lists, giving each this share of the tokens.
        streaming: tokenize while the batches are read, and store nothing. An `IterableDataset` always streams.
        pack: False gives each document a row of its own.
        schedule: step -> the longest bucket that is used from then on, such as {0: 512, 1000: 2048}.
        allow_dropped: go on, with a warning, where the chat template drops or changes a part of a chat.
        pairs_as_chats: write each pair of strings with the chat template, as a question and its answer.
        preferences: each row has a prompt, a chosen and a rejected answer. The batches are then `Groups` of
            (prompt, [chosen, rejected]), for `dpo_loss`.
        chosen_column, rejected_column: which columns hold those, where their names do not tell.

    >>> batches([[1, 2, 3], [4]], Tokenizer.bytes(), Buckets([8]))[0].targets
    tensor([[   2,    3,  256, -100,  256, -100, -100, -100]])
    >>> batches([{"prompt": "ab", "completion": "c"}], Tokenizer.bytes(), Buckets([4]))[0].targets
    tensor([[-100,   99,  256, -100]])
    """
    if not isinstance(tokenizer, Tokenizer):
        raise TypeError(f"tokenizer must come from zoo.load_tokenizer(name), got a {type(tokenizer).__name__}.")
    if not isinstance(buckets, Buckets):
        raise TypeError(f"buckets must be a parallel.Buckets, such as Buckets([512, 2048]), got {buckets!r}.")
    if epochs is not None and operator.index(epochs) < 1:
        raise InputError(f"epochs must be at least 1, or None for no end, got {epochs}.")
    given = [dataset]
    if preferences:
        refuse_for_preferences({"weights": weights is not None, "streaming": streaming, "schedule": schedule})
    if weights is not None:
        if not isinstance(dataset, list | tuple):
            raise InputError("With weights, pass a list of sources, one for each weight.")
        given = list(dataset)
    shares, phases = shares_of(weights, len(given)), phases_of(schedule, buckets)
    columns = Columns(text_column, prompt_column, completion_column, pairs_as_chats)
    columns = columns._replace(preferences=preferences, chosen=chosen_column, rejected=rejected_column)

    def read(reading: Reading) -> Batches:
        sources: list[Corpus | Stream] = [
            read_preferences(each, tokenizer, tokenizer.vocab_size, buckets.lengths[-1])
            if preferences
            else (Stream if streaming or each.only_streams else tokenize)(each, tokenizer, tokenizer.vocab_size)
            for each in open_sources(given, columns, reading)
        ]
        return arrange(sources, shares, phases, operator.index(seed), epochs, pack, tokenizer, reading == "released")

    found = read("lenient" if allow_dropped else "strict")
    found._as_released = None if preferences else partial(read, "released")
    return found


def arrange(
    sources: Sequence[Corpus | Stream],
    shares: Sequence[float],
    phases: dict[int, Buckets],
    seed: int,
    epochs: int | None,
    packed: bool,
    tokenizer: Tokenizer,
    released: bool = False,
) -> Epochs | Windows:
    longest = min(buckets.lengths[-1] for buckets in phases.values())
    for corpus in map(sample_of, sources):
        if corpus.has_answers and (count := int((corpus._lengths > longest).sum())):
            warnings.warn(
                f"{count:,} of {corpus.documents:,} chats or pairs are longer than a row of {longest:,} tokens. Their "
                f"answers go on in further rows, without the prompt. The longest has {corpus._lengths.max():,}.",
                stacklevel=4,
            )
    found: Epochs | Windows
    if len(sources) == len(phases) == 1 and isinstance(sources[0], Corpus):
        found = epochs_for(sources[0])(sources[0], phases[0], seed, epochs, packed)
    else:
        found = Windows(sources, shares, phases, seed, epochs, packed)
    found._example, found._is_released = _first_example(list(map(sample_of, sources)), tokenizer), released
    return found


def epochs_for(corpus: Corpus) -> type[Epochs]:
    return PreferenceEpochs if isinstance(corpus, Preferences) else Epochs


def _first_example(corpora: list[Corpus], tokenizer: Tokenizer) -> str | None:
    """A short view of the first chat or pair, if there is one."""
    for corpus in corpora:
        if corpus.has_answers:
            first = 0 if corpus._ignored is None else corpus._ignored.argmax()
            index = np.searchsorted(corpus._starts, first, side="right") - 1
            return corpus.example(max(int(index), 0), tokenizer, most=256)
    return None


def refuse_for_preferences(options: Mapping[str, Any]) -> None:
    """`options` are the weights, streaming and schedule, under the names by which the user gives them."""
    if given := [name for name, x in options.items() if x]:
        raise InputError(f"{given[0]} cannot serve preference pairs, which are packed once and whole. Leave it out.")


def shares_of(weights: Sequence[float] | None, sources: int) -> list[float]:
    if weights is None:
        return [1.0]
    if len(weights) != sources or not sources:
        raise InputError(f"There are {len(weights)} weights for {sources} sources of data. Give one for each.")
    if not all(isinstance(weight, numbers.Real) and 1e-100 <= weight <= 1e100 for weight in weights):
        raise InputError(f"Each source's weight must be a positive number, from 1e-100 to 1e100, got {list(weights)}.")
    total = math.fsum(weights)
    return [float(f"{weight / total:.12g}") for weight in weights]  # so that 7, 3 is exactly 0.7, 0.3


def phases_of(schedule: Mapping[int, int] | None, buckets: Buckets) -> dict[int, Buckets]:
    """The buckets from each step on."""
    if buckets.tokens_per_step > limits.STEP:
        raise InputError(
            f"A step of {buckets.tokens_per_step:,} tokens is over the limit of {limits.STEP:,}. "
            "Lower --tokens-per-step (tokens_per_step), --max-length or --accumulate."
        )
    if schedule is None:
        return {0: buckets}
    if not isinstance(schedule, Mapping) or not all(isinstance(n, int) for n in schedule) or min(schedule, default=1):
        raise InputError(f"A schedule gives a row length for step 0 and for later steps, got {schedule!r}.")
    if unknown := [length for length in schedule.values() if length not in buckets.lengths]:
        raise InputError(f"The schedule's length {unknown[0]} is none of the buckets, {list(buckets.lengths)}.")
    return {
        step: Buckets([n for n in buckets.lengths if n <= schedule[step]], buckets.tokens_per_step)
        for step in sorted(schedule)
    }
