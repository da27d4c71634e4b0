"""From documents to one run of token ids, a few at a time so that memory stays flat."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from zoo._data.read import limits
from zoo._data.read.records import Chat, Labelled, Pair, Reading, Record, check_text, document
from zoo._data.tokenize.tokenizer import Tokenizer
from zoo._errors import InputError

GROUP_SIZE, GROUP_RECORDS = 1 << 20, 4096


class Group(NamedTuple):
    """Some records, tokenized."""

    ids: np.ndarray  # [tokens]
    ignored: np.ndarray | None  # [tokens], true for a token that is not to be predicted; None if all are
    lengths: np.ndarray  # [records], 0 for an empty one
    largest: tuple[int, str]  # the largest id, and its record
    notes: tuple[tuple[str, str], ...] = ()  # (what the user should know of a chat, its record)


def check_id(token: int, where: str, vocab_size: int) -> None:
    if not 0 <= token < vocab_size:
        raise InputError(
            f"{where} has token id {token}, but the vocabulary has ids 0 to {vocab_size - 1}. "
            "Tokenize the data with the model's own tokenizer."
        )


def encode(
    records: Iterable[Record], tokenizer: Tokenizer, vocab_size: int, reading: Reading = "strict"
) -> Iterator[Group]:
    """The ids of every record. Each ends with the end-of-text id, but a chat ends as its template has it."""
    check_id(tokenizer.eos_id, "The tokenizer's end-of-text token", vocab_size)
    end = np.array([tokenizer.eos_id], np.uint32)
    for group in _groups(records, tokenizer, reading):
        parts, lengths, masks, size = [end[:0]], [], [], 0
        for (value, where, _), ids in zip(group, _tokenize(group, tokenizer, reading), strict=True):
            ids, ignored = (ids.ids, ids.ignored) if isinstance(ids, Labelled) else (ids, None)
            if ids is None or not len(ids):
                lengths.append(0)
                continue
            if isinstance(value, np.ndarray | Labelled):  # ready-made ids may be anything that int64 holds
                for extreme in (ids.min(), ids.max()):
                    check_id(int(extreme), where, vocab_size)
            ended = ids[-1] == tokenizer.eos_id or (isinstance(value, _Answered) and value.is_chat)
            if ignored is not None:
                # The first token is never a target, so its flag is cleared. An added end token copies the last flag.
                ignored = np.concatenate([[False], ignored[1:], ignored[len(ids) - (not ended) :]])
                if ignored[1:].all():
                    lengths.append(0)
                    continue
                masks.append((size, ignored))
            parts += [ids] if ended else [ids, end]
            lengths.append(len(ids) + (not ended))
            size += lengths[-1]
        joined, sizes = np.concatenate(parts, dtype=np.dtype("<u4"), casting="unsafe"), np.array(lengths, "<i8")
        largest, mask = (-1, ""), np.zeros(size, bool) if masks else None
        if size:
            top = joined.argmax()
            largest = int(joined[top]), group[np.searchsorted(np.cumsum(sizes), top, side="right")].where
            check_id(*largest, vocab_size)
        for start, ignored in masks:
            mask[start : start + len(ignored)] = ignored  # type: ignore[index]
        answered = [record for record in group if isinstance(record.value, _Answered)]
        yield Group(joined, mask, sizes, largest, tuple((note, x.where) for x in answered for note in x.value.notes))


class _Answered(NamedTuple):
    """A chat or a pair, as one text."""

    text: str
    answers: list[tuple[int, int]]  # the characters that get a loss
    is_chat: bool
    notes: Sequence[str] = ()


def _written(chat: Chat, where: str, tokenizer: Tokenizer, reading: Reading) -> _Answered:
    # These import jinja2, which is slow.
    from zoo._data.tokenize.chat.format import without_template
    from zoo._data.tokenize.chat.released import render_as_released

    if reading == "released":
        return _Answered(*render_as_released(tokenizer._chat_format.templates, chat, where), is_chat=True)
    if chat.template_optional and not tokenizer._chat_format.templates.sources:
        return _Answered(*without_template(chat, where), is_chat=False, notes=chat.notes)
    text, answers, notes = tokenizer._chat_format.render(chat, where, allow_dropped=reading == "lenient")
    return _Answered(text, answers, True, [*chat.notes, *notes])


def _groups(records: Iterable[Record], tokenizer: Tokenizer, reading: Reading) -> Iterator[list[Record]]:
    """Records that hold None, text, ids, `Labelled` or `_Answered`."""
    group: list[Record] = []
    size = empty = 0
    for given, where, _ in records:
        value: Any = document(given, where)
        if isinstance(value, Chat):
            value = _written(value, where, tokenizer, reading)
        elif isinstance(value, Pair):
            text = value.prompt + value.completion
            value = _Answered(text, [(len(value.prompt), len(text) + 1)], False, value.notes)
        if isinstance(value, _Answered) and len(check_text(value.text, where)) > limits.ANSWERED:
            raise InputError(f"{where} is over the limit of {limits.ANSWERED:,} characters for a pair. Shorten it.")
        group.append(Record(value, where))
        content = value.text if isinstance(value, _Answered) else value.ids if isinstance(value, Labelled) else value
        length = 0 if content is None else len(content)
        limits.check_empty(empty := 0 if length else empty + 1, where)
        if length > limits.RECORD:
            raise limits.too_large(where)
        size += length
        if size >= GROUP_SIZE or len(group) == GROUP_RECORDS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _tokenize(group: list[Record], tokenizer: Tokenizer, reading: Reading) -> list[Any]:
    """None, ids or `Labelled` for each record."""
    values = [record.value for record in group]
    once = tokenizer._once if reading != "released" else lambda _: slice(None)
    texts = [i for i, value in enumerate(values) if isinstance(value, str)]
    try:
        for i, ids in zip(texts, tokenizer._encode_arrays([values[i] for i in texts]), strict=True):
            values[i] = ids[once(ids)]
    except InputError as error:
        raise InputError(f"{group[max(texts, key=lambda i: len(values[i]))].where}: {error}") from None
    for is_chat in (False, True):  # a template writes its own special tokens
        chosen = [i for i, value in enumerate(values) if isinstance(value, _Answered) and value.is_chat == is_chat]
        encoded = tokenizer._encode_with_offsets([values[i].text for i in chosen], special=not is_chat)
        for i, (ids, offsets) in zip(chosen, encoded, strict=True):
            # A token that lies across an answer's edge belongs to it. Added tokens have offsets of 0.
            starts, ends = np.maximum.accumulate(offsets, axis=0).T
            ignored = np.ones(len(ids), bool)
            for start, end in values[i].answers:
                ignored[np.searchsorted(ends, start, side="right") : np.searchsorted(starts, end)] = False
            kept = slice(None) if is_chat else once(ids)
            values[i] = Labelled(ids[kept], ignored[kept])
    return values
