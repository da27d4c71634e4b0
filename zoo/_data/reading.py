"""Documents out of files and datasets. `datasets` streams them, and is imported late because it takes seconds."""

import bz2
import codecs
import gzip
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from zoo._data.columns import Record, documents_of
from zoo._data.files import file_format
from zoo._errors import InputError

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DAMAGED = (OSError, EOFError, zlib.error, lzma.LZMAError)
_MAX_TEXT_BYTES = 2**31 - 2  # an Arrow string's limit


def read_files(files: Sequence[Path], text_column: str | None) -> Iterator[Record]:
    """The documents of `files`, in order."""
    # Every file's start is checked first. Text files then share a stream, as opening one takes longer than most files.
    kinds = [(kind := file_format(file), _encoding(file) if kind in ("text", "jsonl") else "") for file in files]
    for (kind, encoding), group in itertools.groupby(zip(kinds, files, strict=True), key=lambda pair: pair[0]):
        paths = [path for _, path in group]
        if kind == "text":
            yield from _texts(paths, encoding)
            continue
        for path in paths:
            rows = _json_rows(path, encoding) if kind == "jsonl" else _table_rows(path, kind)
            yield from documents_of(rows, str(path), text_column)


def read_dataset(dataset: Any, text_column: str | None) -> Iterator[Record]:
    """The documents of a `datasets.Dataset`."""
    if dataset.format["type"] != "custom":  # a transform makes the data, but other formats only wrap it
        dataset = dataset.with_format(None)
    return documents_of(_rows(dataset, "the dataset"), "the dataset", text_column)


def is_utf8(path: Path) -> bool:
    try:
        return "\0" not in path.read_bytes().decode()
    except UnicodeDecodeError:
        return False


def _stream(paths: Sequence[Path], kind: str, **options: Any) -> Any:
    import datasets
    from datasets.data_files import DataFilesDict, DataFilesList

    # Files that are already resolved, or a name with brackets would be read as a pattern.
    files = DataFilesDict(train=DataFilesList([str(path.absolute()) for path in paths], [()] * len(paths)))
    # Unlike load_dataset, these report nothing over the network.
    read = datasets.Dataset.from_text if kind == "text" else datasets.Dataset.from_parquet
    return read(files, split="train", streaming=True, **options)


def _texts(paths: Sequence[Path], encoding: str) -> Iterator[Record]:
    sizes = [path.stat().st_size for path in paths]
    if max(sizes) > _MAX_TEXT_BYTES:
        raise InputError(
            f"{paths[sizes.index(max(sizes))]} is one document of over 2 GiB. Split it into several files."
        )
    plain = [path for path in paths if not _compressed(path)]
    stream = iter(_stream(plain, "text", sample_by="document", encoding=encoding) if plain else ())
    for path, size in zip(paths, sizes, strict=True):
        try:
            text = "".join(_lines(path, encoding)) if _compressed(path) else next(stream)["text"]
        except (UnicodeError, *_DAMAGED) as error:
            raise _unreadable(path, encoding, error) from None
        if _looks_like_json_lines(text):
            raise InputError(f"{path} holds JSON Lines, but its name says plain text. Rename it to end in .jsonl.")
        yield Record(text, str(path), size)


def _lines(path: Path, encoding: str) -> Iterator[str]:
    if _compressed(path):  # datasets would ignore `encoding` and decode by the locale
        with _open(path, "rt", encoding=encoding) as file:
            yield from file
    else:
        for chunk in _stream([path], "text", encoding=encoding, chunksize=1 << 20, keep_linebreaks=True).iter(64):
            yield from chunk["text"]


def _looks_like_json_lines(text: str) -> bool:
    try:
        lines = itertools.islice(re.finditer(r"\S.*", text), 2)
        return bool(re.match(r'\s*\{\s*"', text)) and all(isinstance(json.loads(line[0]), dict) for line in lines)
    except ValueError:
        return False


def _json_rows(path: Path, encoding: str) -> Iterator[Record]:
    # Parsed here, as Arrow's JSON reader names no line, refuses columns of mixed types and turns some text into dates.
    try:
        for number, line in enumerate(_lines(path, encoding), start=1):
            if content := line.lstrip("\ufeff").strip():  # joined files have byte-order marks inside
                where = f"{path}, line {number}"
                yield Record(_json_object(content, where), where, len(line))
    except (UnicodeError, *_DAMAGED) as error:
        raise _unreadable(path, encoding, error) from None


def _json_object(line: str, where: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        cause = f"is not valid JSON ({error.msg.removesuffix(' at')} at character {error.colno})"
    except (ValueError, RecursionError) as error:
        cause = f"is not valid JSON ({error})"
    else:
        if isinstance(row, dict):
            return row
        cause = "is not a JSON object"
    fix = "Convert a JSON array with `jq -c '.[]'`." if line.startswith("[") else "Mend the line or remove it."
    raise InputError(f'{where} {cause}. JSON Lines has one object a line, such as {{"text": "..."}}. {fix}')


def _table_rows(path: Path, kind: str) -> Iterator[Record]:
    import datasets

    try:
        table = datasets.Dataset.from_file(str(path)) if kind == "arrow" else _stream([path], kind, batch_size=256)
        yield from _rows(table, str(path))
    except (OSError, ValueError) as error:  # Arrow's errors are these
        raise InputError(f"Cannot read {path} as {kind.title()}: {error} Write the file again.") from None


def _rows(table: Any, origin: str) -> Iterator[Record]:
    chunks: Iterable[dict[str, Any]] = table.iter(256)
    rows = (dict(zip(chunk, row, strict=True)) for chunk in chunks for row in zip(*chunk.values(), strict=True))
    return (Record(row, f"{origin}, row {number}") for number, row in enumerate(rows))


def _compressed(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


def _open(path: Path, mode: str, **options: Any) -> Any:
    return _OPENERS.get(path.suffix.lower(), open)(path, mode, **options)


def _encoding(path: Path) -> str:
    try:
        with _open(path, "rb") as file:
            head = file.read(4096)
    except _DAMAGED as error:
        raise _unreadable(path, "", error) from None
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" not in head:
        return "utf-8-sig"
    # UTF-16 without a mark: in Latin script nearly every other byte is zero.
    for encoding, low, high in (("utf-16-le", head[::2], head[1::2]), ("utf-16-be", head[1::2], head[::2])):
        if high.count(0) > 0.7 * len(high) and low.count(0) < 0.05 * len(low):
            return encoding
    raise InputError(
        f"{path} is not text: it has zero bytes. Save it as UTF-8, "
        "or leave it out with a glob such as 'folder/**/*.txt'."
    )


def _unreadable(path: Path, encoding: str, error: Exception) -> InputError:
    if not isinstance(error, UnicodeError):
        return InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.")
    with _open(path, "rt", encoding=encoding, errors="replace") as file:
        number = next((number for number, line in enumerate(file, start=1) if "\ufffd" in line), 1)
    name = encoding.removesuffix("-sig").upper()
    return InputError(f"{path}, line {number} is not valid {name}. Save the file as UTF-8, for example with iconv.")
