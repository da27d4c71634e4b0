"""Documents out of files and datasets. `datasets` is imported late, because that takes seconds."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from zoo._data.read import limits
from zoo._data.read.columns import Columns, documents_of
from zoo._data.read.csv_rows import csv_rows
from zoo._data.read.decoding import chunks_of, encoding_of, open_text
from zoo._data.read.files import file_format
from zoo._data.read.json_rows import json_rows
from zoo._data.read.records import Record
from zoo._data.read.rows import is_chat
from zoo._errors import InputError

_BINARY = ("parquet", "arrow")


def read_files(files: Sequence[Path], columns: Columns) -> Iterator[Record]:
    """The documents of `files`, in order."""
    # Every file's start is checked first, so that a binary file among them is refused before any tokenizing.
    kinds = [(kind := file_format(path), "" if kind in _BINARY else encoding_of(path)) for path in files]
    for path, (kind, encoding) in zip(files, kinds, strict=True):
        if kind == "text":
            if _looks_like_json_lines(text := read_text(path, encoding)):
                raise InputError(f"{path} holds JSON Lines, but its name says plain text. Rename it to end in .jsonl.")
            yield Record(text, str(path), path.stat().st_size)
        elif kind == "csv":
            yield from documents_of(csv_rows(path, encoding, columns), str(path), columns, typed=False)
        elif kind in _BINARY:
            yield from documents_of(_table_rows(path, kind), str(path), columns)
        else:
            yield from documents_of(json_rows(path, encoding, kind == "jsonl", columns), str(path), columns)


def read_dataset(dataset: Any, columns: Columns, origin: str = "the dataset") -> Iterator[Record]:
    """The documents of a `datasets.Dataset` or `IterableDataset`."""
    if getattr(dataset, "format", {}).get("type") != "custom":  # a transform makes the data; other formats wrap it
        dataset = dataset.with_format(None)
    return documents_of(_rows(dataset, origin), origin, columns)


def is_utf8(path: Path) -> bool:
    try:
        return "\0" not in path.read_bytes().decode()
    except UnicodeDecodeError:
        return False


def read_text(path: Path, encoding: str) -> str:
    parts, size = [], 0
    with open_text(path, encoding) as file:
        for part in chunks_of(file, path):
            parts.append(part)
            if (size := size + len(part)) > limits.RECORD:
                raise limits.too_large(str(path))
    return "".join(parts)


def _looks_like_json_lines(text: str) -> bool:
    try:
        lines = (line[0][: limits.CONTAINERS] for line in itertools.islice(re.finditer(r"\S.*", text), 2))
        return bool(re.match(r'\s*\{\s*"', text)) and all(isinstance(json.loads(line), dict) for line in lines)
    except (ValueError, RecursionError):
        return False


def _table_rows(path: Path, kind: str) -> Iterator[Record]:
    try:
        yield from _rows(_arrow(path) if kind == "arrow" else _parquet(path), str(path))
    except InputError:
        raise
    except UnicodeEncodeError:
        raise InputError(f"Arrow cannot open {path}, whose name is not UTF-8. Rename it.") from None
    except (OSError, ValueError) as error:  # Arrow's errors are these
        raise InputError(f"Cannot read {path} as {kind.title()}: {error} Write the file again.") from None


def _parquet(path: Path) -> Any:
    import datasets
    import pyarrow.parquet
    from datasets.data_files import DataFilesDict, DataFilesList

    with open(path, "rb") as file:
        about = pyarrow.parquet.read_metadata(file)
    for group in map(about.row_group, range(about.num_row_groups)):
        if group.total_byte_size > limits.RECORD * max(group.num_rows, 1):
            raise limits.too_large(f"A row of {path}")
    # Given as a plain path, a name with brackets would be read as a pattern.
    files = DataFilesDict(train=DataFilesList([str(path.absolute())], [()]))
    # Unlike load_dataset, this reports nothing over the network.
    return datasets.Dataset.from_parquet(files, split="train", streaming=True, batch_size=256)


def _arrow(path: Path) -> Any:
    import datasets
    import pyarrow

    with open(path, "rb") as file:
        is_stream = file.read(6) != b"ARROW1"
    if is_stream:
        return datasets.Dataset.from_file(str(path))
    # Arrow's other format, also called Feather. Without a fingerprint, datasets would hash the whole table.
    return datasets.Dataset(pyarrow.ipc.open_file(pyarrow.memory_map(str(path))).read_all(), fingerprint="feather")


def _rows(table: Any, origin: str) -> Iterator[Record]:
    chunks: Iterable[dict[str, Any]] = table.iter(256)
    rows = (zip(chunk, row, strict=True) for chunk in chunks for row in zip(*chunk.values(), strict=True))
    for number, row in enumerate(rows):
        yield Record({name: _without_nulls(value) for name, value in row}, f"{origin}, row {number}")


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all the others, which a chat template would print."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if is_chat(value) else value
