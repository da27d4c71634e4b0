"""Which column of a table holds the documents."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from zoo._errors import InputError

_SAMPLE_ROWS, _SAMPLE_SIZE = 1000, 1 << 24
_LABELS = re.compile(r"(.*[_ ])?(id|uuid|url|source|lang|language|date|timestamp|path|filename|label|split)")
_CHATS = ("messages", "conversations", "conversation")


class Record(NamedTuple):
    value: Any  # a table's row, or a document: text, token ids, or None
    where: str  # for messages
    size: int = 0  # about how many bytes of its file it took


def documents_of(rows: Iterable[Record], origin: str, text_column: str | None) -> Iterator[Record]:
    """The document of each row, from `text_column` or else from the one column that can be meant."""
    rows, sample, size = iter(rows), [], 0
    for row in rows:
        sample.append(row)
        if len(sample) == _SAMPLE_ROWS or (size := size + row.size) > _SAMPLE_SIZE:
            break
    if not sample:
        return
    column = _choose([row.value for row in sample], origin, text_column)
    for row, where, size in itertools.chain(sample, rows):
        value = row[column] if column in row else _missing(row, column, where)
        if _plain(column) == "input_ids" and value is not None:
            value = _token_ids(row, value, where, ignore_labels=text_column is not None)
        yield Record(value, f"{where}, column {column!r}", size)


def _plain(name: str) -> str:
    return name.strip().lower()


def _holds_text(name: str, value: Any) -> bool:
    return isinstance(value, str) and not _LABELS.fullmatch(_plain(name))


def _choose(rows: list[Mapping[str, Any]], origin: str, text_column: str | None) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    listing = f"Its columns are {', '.join(map(repr, columns)) or 'none'}."
    if text_column in columns:
        return str(text_column)
    wanted = ("text", "input_ids") if text_column is None else (_plain(text_column),)
    candidates = [name for name in columns if _plain(name) in wanted]
    if not candidates and text_column is not None:
        raise InputError(f"{origin} has no column {text_column!r}. {listing} Name one of them with --text-column.")
    if not candidates and any(_plain(name) in _CHATS for name in columns):
        raise InputError(
            f"{origin} holds chats, which are not supported. {listing} "
            "Write each chat as one text, in a column 'text' or in one that you name with --text-column."
        )
    candidates = candidates or [name for name in columns if any(_holds_text(name, row.get(name)) for row in rows)]
    # Two spellings of a name are one column, unless a row has both.
    if len(set(map(_plain, candidates))) != 1 or any(sum(name in row for name in candidates) > 1 for row in rows):
        raise InputError(
            f"Cannot tell which column of {origin} holds the text. {listing} "
            "Name it with --text-column (in Python, text_column=)."
        )
    return candidates[0]


def _missing(row: Mapping[str, Any], column: str, where: str) -> Any:
    """Some writers leave out an empty value. Text under another name, though, must not be lost in silence."""
    for name, value in row.items():
        if _plain(name) == _plain(column):
            return value
    if any(value and (_holds_text(name, value) or isinstance(value, list)) for name, value in row.items()):
        raise InputError(
            f"{where} has no column {column!r}, only {', '.join(map(repr, row))}. "
            "Give every record that column; null marks an empty one."
        )
    return None


def _token_ids(row: Mapping[str, Any], ids: Any, where: str, ignore_labels: bool) -> Any:
    """The ids without the padding that `attention_mask` marks."""
    if isinstance(ids, str):
        raise InputError(f"{where}: input_ids is a string, not a list. Write the ids without quotes, as in [1, 2].")
    # Rows that come from Python may hold tensors.
    values = (ids, row.get("attention_mask"), row.get("labels"))
    ids, mask, labels = (value.tolist() if isinstance(value, np.ndarray | Tensor) else value for value in values)
    if mask is not None and isinstance(ids, list):
        if not isinstance(mask, list) or len(mask) != len(ids):
            raise InputError(f"{where}: attention_mask must be a list as long as input_ids ({len(ids)}).")
        ids = list(itertools.compress(ids, mask))
        labels = list(itertools.compress(labels, mask)) if isinstance(labels, list) else labels
    if isinstance(labels, list) and labels != ids and not ignore_labels:
        raise InputError(
            f"{where}: labels differ from input_ids, and a loss on chosen tokens is not supported. "
            "To train on every token, pass --text-column input_ids."
        )
    return ids
