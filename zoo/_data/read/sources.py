"""One form for every kind of source: files, the default corpus, a name on the Hub, a dataset, a list."""

import hashlib
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from zoo._data.read import hub
from zoo._data.read.columns import Columns, documents_of
from zoo._data.read.decoding import compressed
from zoo._data.read.files import file_format, find_files, names_files, standard_library
from zoo._data.read.media import media_notes
from zoo._data.read.reading import is_utf8, read_dataset, read_files
from zoo._data.read.records import Chat, Labelled, Reading, Record, document
from zoo._data.read.rows import chat_of, is_chat
from zoo._data.read.side_columns import noted
from zoo._errors import InputError

Read = Callable[[], Iterator[Record]]

# The steps of an IterableDataset that treat each row alone. With any other, such as `skip` or `shuffle`, its shards
# would not add up to the whole.
_BY_ROW = {f"{kind}ExamplesIterable" for kind in ("", "Arrow", "RebatchedArrow", "Formatted", "Mapped", "Filtered")}


class Changed(InputError):
    """The data is not what it was earlier in the run."""


class Documents(NamedTuple):
    read: Read
    shards: Callable[[], Sequence[Read]]  # the same documents, in parts that a stream can start from
    name: Any = None  # a JSON value that picks the cache entry; None for data that stays in memory
    state: Any = None  # a JSON value that changes when the data does; None if that cannot be told now
    size: int | None = None  # the records' sizes together, where known
    version: Any = None  # like `state`, but cheap and the same on every machine
    origins: frozenset[Any] = frozenset()  # its files and names on the Hub
    plain: str | None = None  # for messages: what kind of source it is, if it has no columns
    only_streams: bool = False
    reading: Reading = "strict"


def open_sources(sources: Sequence[Any], columns: Columns, reading: Reading = "strict") -> list[Documents]:
    """Check each source and find its files."""
    columns = columns._replace(released=reading == "released")
    opened = [_open(source, columns)._replace(reading=reading) for source in sources]
    columns.check(opened[0].plain if all(each.plain for each in opened) else None)
    return opened


def _open(source: Any, columns: Columns) -> Documents:
    if source is None:
        return _standard_library()
    if name := hub.hub_name(source):
        return _hub(name, columns)
    if isinstance(source, str | os.PathLike):
        return _files([source], columns)
    if _is_dataset(source, "Dataset"):
        read = partial(read_dataset, source, columns)
        digest = _content_hash(read())
        return Documents(read, lambda: [read], ["dataset", digest], digest, version=digest)
    if _is_dataset(source, "IterableDataset"):
        shards = partial(_shards, source, columns, "the stream")
        return Documents(partial(read_dataset, source, columns), shards, only_streams=True)
    if _is_dataset(source, "DatasetDict", "IterableDatasetDict"):
        raise InputError(f"This dataset has the splits {', '.join(source)}. Pass one of them: dataset[split].")
    if isinstance(source, bytes) or not isinstance(source, Sequence | np.ndarray | torch.Tensor):
        raise InputError(
            f"Cannot read data from a {type(source).__name__}. Pass a path, a name on the Hub, a datasets.Dataset or "
            "IterableDataset (from_generator makes one), or a list of those, of texts, of token lists or of chats."
        )
    items = list(source)
    if any(_is_dataset(item, "Dataset", "IterableDataset") for item in items):
        return _joined([_open(item, columns) for item in items])
    if names_files(items):
        runs = itertools.groupby(items, key=hub.hub_name)
        return _joined([_hub(name, columns) if name else _files(list(paths), columns) for name, paths in runs])
    return _list(items, columns)


def _is_dataset(source: Any, *kinds: str) -> bool:
    datasets = sys.modules.get("datasets")  # if it was never imported, this is none of its objects
    return datasets is not None and isinstance(source, tuple(getattr(datasets, kind) for kind in kinds))


def _standard_library() -> Documents:
    def read(files: Sequence[Path]) -> Iterator[Record]:
        # Its tests include a few files in other encodings, and some that are wrong on purpose.
        return read_files(list(filter(is_utf8, files)), Columns())

    files = standard_library()
    return _of_files(files, read, ["standard library", str(files[0])])._replace(plain="the default corpus")


def _files(paths: Sequence[str | os.PathLike[str]], columns: Columns) -> Documents:
    files = find_files(paths)
    name = ["files", [os.path.abspath(os.path.expanduser(path)) for path in paths], columns.key]
    plain = f"plain text such as {files[0]}" if all(file_format(file) == "text" for file in files) else None
    return _of_files(files, partial(read_files, columns=columns), name)._replace(plain=plain)


def _of_files(files: Sequence[Path], read: Callable[[Sequence[Path]], Iterator[Record]], name: Any) -> Documents:
    stats = [(os.path.abspath(file), file.stat()) for file in files]
    # The change time catches a file that was replaced by a copy with its modification time kept.
    state = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    sizes = [stat.st_size for _, stat in stats]
    measured = not any(file_format(file) in ("parquet", "arrow") or compressed(file) for file in files)

    def check(chosen: slice) -> None:
        for file, size in zip(files[chosen], sizes[chosen], strict=True):
            if not file.exists() or file.stat().st_size != size:
                now = f"has {file.stat().st_size:,}" if file.exists() else "is gone"
                raise Changed(
                    f"{file} had {size:,} bytes at the start, and now {now}. Data must not change while it is read. "
                    "Restore it, or wait until it is complete and start another run."
                )

    def unchanged(chosen: slice) -> Iterator[Record]:
        check(chosen)
        try:
            yield from read(files[chosen])
        except InputError:
            check(chosen)  # if the file is still being written, say that in place of a syntax error
            raise
        check(chosen)

    return Documents(
        partial(unchanged, slice(None)),
        lambda: [partial(unchanged, slice(i, i + 1)) for i in range(len(files))],
        name,
        state,
        size=sum(sizes) if measured else None,
        version=sizes,
        origins=frozenset(map(os.path.realpath, files)),
    )


def _hub(name: hub.HubName, columns: Columns) -> Documents:
    commit: str | None = None
    try:
        commit = hub.find_commit(name)
    except hub.Unreachable as error:
        unreachable = error
        warnings.warn(f"The Hub cannot be reached. Looking for the tokens of {name} in the cache.", stacklevel=2)

    def load(streaming: bool) -> Any:
        if commit is None:
            raise unreachable
        return hub.load(name, commit, streaming)

    return Documents(
        lambda: read_dataset(load(streaming=False), columns, str(name)),
        lambda: _shards(load(streaming=True), columns, str(name)),
        ["hub", name, columns.key],
        commit,
        version=commit,
        origins=frozenset([str(name)]),
    )


def _shards(stream: Any, columns: Columns, origin: str) -> list[Read]:
    def read(index: int) -> Iterator[Record]:
        return read_dataset(stream.shard(stream.num_shards, index), columns, f"shard {index} of {origin}")

    step = getattr(stream, "_ex_iterable", None)
    while type(step).__name__ in (*_BY_ROW, "SelectColumnsIterable") and not getattr(step, "with_indices", False):
        if not hasattr(step, "ex_iterable") and stream.num_shards > 1:
            return [partial(read, index) for index in range(stream.num_shards)]
        step = getattr(step, "ex_iterable", None)
    return [partial(read_dataset, stream, columns, origin)]


def _list(items: list[Any], columns: Columns) -> Documents:
    records = [Record(item, f"Item {index} of the list") for index, item in enumerate(items)]
    if items and all(isinstance(item, Mapping) for item in items):
        read: Read = partial(documents_of, records, "the list", columns)
        return Documents(read, lambda: [read])
    records = [Record(chat_of({}, value, where) if is_chat(value) else value, where) for value, where, _ in records]
    for n, (value, where, _) in enumerate(records):
        if isinstance(value, Chat) and not columns.released:
            records[n] = Record(noted(value, *media_notes(value, {}, ())), where)
    return Documents(records.__iter__, lambda: [records.__iter__], plain="a list of documents")


def _joined(parts: list[Documents]) -> Documents:
    if len(parts) == 1:
        return parts[0]
    names, states, sizes = ([getattr(part, field) for part in parts] for field in ("name", "state", "size"))
    return Documents(
        lambda: itertools.chain(*(part.read() for part in parts)),
        lambda: [shard for part in parts for shard in part.shards()],
        None if None in names else names,
        None if None in states else states,
        None if None in sizes else sum(sizes),
        [part.version for part in parts],
        frozenset().union(*(part.origins for part in parts)),
        parts[0].plain if all(part.plain for part in parts) else None,
        any(part.only_streams for part in parts),
    )


def _content_hash(records: Iterator[Record]) -> str:
    """A dataset's own fingerprint can miss a change to a mapped function. Reading is quick beside tokenizing."""
    digest = hashlib.sha256()
    for value, where, _ in records:
        value = document(value, where)
        if isinstance(value, Labelled):
            content = value.ids.astype("<i8").tobytes() + value.ignored.tobytes()
        elif isinstance(value, np.ndarray):
            content = value.astype("<i8").tobytes()
        else:
            content = str(value).encode()
        digest.update(f"{type(value).__name__} {len(content)} ".encode() + content)
    return digest.hexdigest()
