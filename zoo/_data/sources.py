"""One form for every kind of source: files, the default corpus, a dataset, a list."""

import hashlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from zoo._data.columns import Record, documents_of
from zoo._data.encoding import document
from zoo._data.files import COMPRESSIONS, file_format, find_files, names_files, standard_library
from zoo._data.reading import is_utf8, read_dataset, read_files
from zoo._errors import InputError


class Documents(NamedTuple):
    read: Callable[[], Iterator[Record]]
    name: Any = None  # a JSON value that picks the cache entry; None for data that stays in memory
    state: Any = None  # a JSON value that changes when the data does
    size: int | None = None  # the records' sizes together, where known


def open_source(source: Any, text_column: str | None) -> Documents:
    """Check `source` and find its files."""
    if source is None:
        refuse_column(text_column, "the default corpus")
        files = standard_library()
        # Its tests include a few files in other encodings, and some that are wrong on purpose.
        name = ["standard library", str(files[0])]
        return Documents(lambda: read_files(list(filter(is_utf8, files)), None), name, _state(files), _size(files))
    if isinstance(source, str | os.PathLike):
        return _files([source], text_column)
    datasets = sys.modules.get("datasets")  # if it was never imported, this is none of its objects
    if datasets and isinstance(source, datasets.Dataset):
        read = partial(read_dataset, source, text_column)
        return Documents(read, ["dataset", _content_hash(read())])
    if datasets and isinstance(source, datasets.DatasetDict):
        raise InputError(f"This dataset has the splits {', '.join(source)}. Pass one of them: dataset[split].")
    if isinstance(source, bytes) or not isinstance(source, Sequence | np.ndarray | torch.Tensor):
        raise InputError(
            f"Cannot read data from a {type(source).__name__}. Pass a path, a datasets.Dataset (streams are not "
            "supported), or a list of paths, of texts or of token lists."
        )
    items = list(source)
    if names_files(items):
        return _files(items, text_column)
    records = [Record(item, f"Item {index} of the list") for index, item in enumerate(items)]
    if items and all(isinstance(item, Mapping) for item in items):
        return Documents(partial(documents_of, records, "the list", text_column))
    refuse_column(text_column, "a list of documents")
    return Documents(records.__iter__)


def refuse_column(text_column: str | None, what: str) -> None:
    if text_column is not None:
        raise InputError(f"--text-column is {text_column!r}, but there are no columns in {what}. Leave it out.")


def _files(paths: Sequence[str | os.PathLike[str]], text_column: str | None) -> Documents:
    files = find_files(paths)
    if all(file_format(file) == "text" for file in files):
        refuse_column(text_column, f"plain text such as {files[0]}")
    name = ["files", [os.path.abspath(os.path.expanduser(path)) for path in paths], text_column]
    return Documents(partial(read_files, files, text_column), name, _state(files), _size(files))


def _state(files: Sequence[Path]) -> list[tuple[str, int, int, int]]:
    # The change time catches a file that was replaced by a copy with its modification time kept.
    stats = [(os.path.abspath(file), file.stat()) for file in files]
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def _size(files: Sequence[Path]) -> int | None:
    plain = all(file_format(file) in ("text", "jsonl") and file.suffix not in COMPRESSIONS for file in files)
    return sum(file.stat().st_size for file in files) if plain else None


def _content_hash(records: Iterator[Record]) -> str:
    """Reading is quick beside tokenizing, and a dataset's own fingerprint can outlive a change to what it maps."""
    digest = hashlib.sha256()
    for value, where, _ in records:
        value = document(value, where)
        content = value.astype("<i8").tobytes() if isinstance(value, np.ndarray) else (value or "").encode()
        digest.update(f"{type(value).__name__} {len(content)} ".encode() + content)
    return digest.hexdigest()
