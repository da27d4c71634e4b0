"""From documents to one run of token ids, a few at a time so that memory stays flat."""

import hashlib
from collections.abc import Generator, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

from zoo._data.columns import Record
from zoo._data.tokenizer import Tokenizer
from zoo._errors import InputError

_GROUP_SIZE, _GROUP_RECORDS = 1 << 20, 4096


class Summary(NamedTuple):
    dtype: str  # of the ids
    documents: int
    tokens: int
    empty_records: int
    largest_id: int
    largest_at: str  # so that cached ids can be checked against another vocabulary
    fingerprint: str  # of the ids and the documents' lengths


def check_id(token: int, where: str, vocab_size: int) -> None:
    if not 0 <= token < vocab_size:
        raise InputError(
            f"{where} has token id {token}, but the vocabulary has ids 0 to {vocab_size - 1}. "
            "Tokenize the data with the model's own tokenizer."
        )


def write_ids(
    records: Iterable[Record], tokenizer: Tokenizer, vocab_size: int, ids_file: BinaryIO, lengths_file: BinaryIO
) -> Summary:
    """Write the ids of every document, each ending with the end-of-text id, and its length as int64."""
    check_id(tokenizer.eos_id, "The tokenizer's end-of-text token", vocab_size)
    dtype = "<u2" if vocab_size <= 1 << 16 else "<u4"
    ids_hash, lengths_hash = hashlib.sha256(), hashlib.sha256()
    documents = tokens = empty = 0
    largest, end = (-1, ""), np.array([tokenizer.eos_id], np.uint32)
    for group in _groups(records):
        encoded = iter(tokenizer._encode_arrays([value for value, _, _ in group if isinstance(value, str)]))
        parts: list[np.ndarray] = []
        lengths, wheres = [], []
        for value, where, _ in group:
            ids = next(encoded) if isinstance(value, str) else value
            if ids is None or not len(ids):
                empty += 1
                continue
            if ids is value:  # ready-made ids may be anything that int64 holds
                for extreme in (ids.min(), ids.max()):
                    check_id(int(extreme), where, vocab_size)
            ended = ids[-1] == tokenizer.eos_id
            parts += [ids] if ended else [ids, end]
            lengths.append(len(ids) + (not ended))
            wheres.append(where)
        if not parts:
            continue
        joined, sizes = np.concatenate(parts, dtype=np.dtype("<u4"), casting="unsafe"), np.array(lengths, "<i8")
        if joined[top := joined.argmax()] > largest[0]:
            largest = int(joined[top]), wheres[np.searchsorted(np.cumsum(sizes), top, side="right")]
            check_id(*largest, vocab_size)
        ids_hash.update(joined.data)
        lengths_hash.update(sizes.data)
        ids_file.write(joined.astype(dtype, copy=False).data)
        lengths_file.write(sizes.data)
        documents, tokens = documents + len(sizes), tokens + len(joined)
    if not documents:
        cause = "every record is empty" if empty else "it has no records"
        raise InputError(f"The data has no text to train on: {cause}.")
    fingerprint = hashlib.sha256(ids_hash.digest() + lengths_hash.digest()).hexdigest()[:32]
    return Summary(dtype, documents, tokens, empty, *largest, fingerprint)


def with_progress(records: Iterable[Record], total_size: int | None) -> Generator[Record, None, None]:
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


def document(value: Any, where: str) -> str | np.ndarray | None:
    """`value` as text or as ids [T], or None if it is empty."""
    if value is None:
        return None
    if isinstance(value, str):
        try:
            value.isascii() or value.encode()
        except UnicodeEncodeError as error:
            half = value[error.start]
            raise InputError(f"{where} has half of a surrogate pair, {half!a}, which is not text. Remove it.") from None
        return value if value and not value.isspace() else None
    if isinstance(value, list | tuple | np.ndarray | torch.Tensor):
        try:
            ids = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value)
            if ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size):
                return ids
        except ValueError:  # ragged
            pass
    raise InputError(
        f"{where} holds {value!r:.60}, but a document is a string or a list of integer token ids. "
        "Mend it, or name another column with --text-column."
    )


def _groups(records: Iterable[Record]) -> Iterator[list[Record]]:
    group: list[Record] = []
    size = 0
    for value, where, _ in records:
        group.append(Record(value := document(value, where), where))
        size += 0 if value is None else len(value)
        if size >= _GROUP_SIZE or len(group) == _GROUP_RECORDS:
            yield group
            group, size = [], 0
    yield group
