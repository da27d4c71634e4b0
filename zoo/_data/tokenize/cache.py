"""Token ids on disk, memory-mapped. docs/formats.md describes the format."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from zoo._atomic import staged, sweep
from zoo._cache import cache_root
from zoo._data.tokenize.encoding import Group
from zoo._errors import InputError, reason
from zoo._parsing import load_json

FORMAT = 3  # raise it when the layout changes, or when the same input would give other ids
RELEASED_FORMAT = 2  # the same files, of chats as version 0.1 read them
_CHUNK = 1 << 18  # ids
Note = tuple[str, int, str]  # what the user should know of some chats, how many they are, and the first


class Summary(NamedTuple):
    dtype: str  # of the ids
    documents: int
    tokens: int
    ignored: int  # how many tokens get no loss, other than each document's first
    empty_records: int
    largest_id: int
    largest_at: str  # so that cached ids can be checked against another vocabulary
    fingerprint: str  # of the ids, the documents' lengths and the places that get no loss
    notes: Sequence[Note] = ()


# With the ids [tokens], the lengths [documents] and which tokens get no loss [tokens].
Entry = tuple[Summary, np.ndarray, np.ndarray, np.ndarray | None]
Write = Callable[[BinaryIO, BinaryIO, BinaryIO], Summary]


def cached(source: Any, state: Any, write: Write, version: int = FORMAT) -> Entry:
    """The entry for `source`, which `write` makes anew unless it was made in the same `state`. Both are JSON values.

    With `state` None, any entry will do.
    """
    if entry := stored(source, state, version):  # without the lock, so that ranks check it side by side
        return entry
    folder = _folder(source, version)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            held = lock.acquire(timeout=10)
        except Timeout:
            print("Waiting for another process to tokenize the same data.", file=sys.stderr)
            held = lock.acquire()
        with held:
            return stored(source, state, version) or _write(folder, json_hash(state), write, version)
    except OSError as error:
        raise InputError(
            f"Cannot write the token cache in {folder.parent}: {reason(error)}. "
            "Set FUNCZOO_CACHE to a folder that is writable and has room."
        ) from None


def write_ids(
    groups: Iterable[Group], vocab_size: int, ids_file: BinaryIO, lengths_file: BinaryIO, ignored_file: BinaryIO
) -> Summary:
    """Write the ids, each document's length as int64 and, if any token gets no loss, a byte for each token."""
    dtype = "<u2" if vocab_size <= 1 << 16 else "<u4"
    ids_hash, lengths_hash, ignored_hash = hashlib.sha256(), hashlib.sha256(), hashlib.sha256()
    documents = tokens = ignored = empty = 0
    largest = -1, ""
    notes: dict[str, Note] = {}
    for group in groups:
        sizes = group.lengths[group.lengths > 0]
        ids_hash.update(group.ids.data)
        lengths_hash.update(sizes.data)
        ids_file.write(group.ids.astype(dtype, copy=False).data)
        lengths_file.write(sizes.data)
        if ignored or (group.ignored is not None and group.ignored.any()):
            mask = np.zeros(len(group.ids), bool) if group.ignored is None else group.ignored
            ignored_file.seek(tokens)  # what is skipped reads as zeros
            ignored_file.write(mask.tobytes())
            ignored_hash.update((tokens + np.flatnonzero(mask)).astype("<i8").data)
            ignored += int(mask.sum())
        largest = group.largest if group.largest[0] > largest[0] else largest
        documents, tokens = documents + len(sizes), tokens + len(group.ids)
        empty += len(group.lengths) - len(sizes)
        for note, where in group.notes:
            _, count, first = notes.get(note, (note, 0, where))
            notes[note] = note, count + 1, first
    if not documents:
        cause = "every record is empty or has no answer" if empty else "it has no records"
        found = "".join(f" In {count:,} of them, {note}." for note, count, _ in notes.values())
        raise InputError(f"The data has no text to train on: {cause}.{found}")
    digests = ids_hash.digest() + lengths_hash.digest() + ignored_hash.digest() * (ignored > 0)
    fingerprint = hashlib.sha256(digests).hexdigest()[:32]
    return Summary(dtype, documents, tokens, ignored, empty, *largest, fingerprint, list(notes.values()))


def json_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _folder(source: Any, version: int) -> Path:
    return cache_root() / "corpora" / json_hash([version, source])


def stored(source: Any, state: Any, version: int) -> Entry | None:
    """None for an entry that is absent, stale or damaged."""
    folder, stamp = _folder(source, version), None if state is None else json_hash(state)
    try:
        meta = load_json(folder / "meta.json")
        if meta.pop("format") == version and stamp in (meta.pop("stamp"), None):
            summary = Summary(**meta | {"notes": [(note, int(n), first) for note, n, first in meta.get("notes", ())]})
            if _summary_of(entry := _map(folder, summary)) == summary:
                return entry
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    return None


def _summary_of(entry: Entry) -> Summary:
    """The summary and the hash of the files as they are now, to compare with the stored ones."""
    kept, ids, lengths, ignored = entry

    def groups() -> Iterator[Group]:
        for at in range(0, len(ids), _CHUNK):
            part = ids[at : at + _CHUNK]
            mask = None if ignored is None else ignored[at : at + _CHUNK]
            yield Group(part.astype("<u4"), mask, lengths[at : at + _CHUNK], (int(part.max()), kept.largest_at))

    with open(os.devnull, "wb") as nowhere:
        found = write_ids(groups(), 1 << 8 * ids.itemsize, nowhere, nowhere, nowhere)
    return found._replace(empty_records=int(kept.empty_records), notes=kept.notes)


def _map(folder: Path, summary: Summary) -> Entry:
    ids, lengths = np.memmap(folder / "ids.bin", summary.dtype, "r"), np.memmap(folder / "lengths.bin", "<i8", "r")
    ignored = np.asarray(np.memmap(folder / "ignored.bin", bool, "r", shape=len(ids))) if summary.ignored else None
    return summary, np.asarray(ids), np.asarray(lengths), ignored


def _write(folder: Path, stamp: str, write: Write, version: int) -> Entry:
    """A run that has the old files mapped keeps them."""
    folder.mkdir(exist_ok=True)  # so that the staged files lie inside it, where the lock covers them
    sweep(folder)
    try:
        with staged(folder, "meta.json") as new, ExitStack() as stack:
            files = [stack.enter_context(open(new / f"{name}.bin", "wb")) for name in ("ids", "lengths", "ignored")]
            summary = write(*files)
            meta = {"format": version, "stamp": stamp, **summary._asdict()}
            if version == RELEASED_FORMAT:
                del meta["notes"]
            (new / "meta.json").write_text(json.dumps(meta, indent=2))
    finally:
        with suppress(OSError):
            folder.rmdir()  # only if it is still empty
    return _map(folder, summary)
