"""Token ids on disk, memory-mapped. docs/data.md describes the format."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock, Timeout

from zoo._data.encoding import Summary
from zoo._errors import InputError

FORMAT = 1  # raise it when the layout changes, or when the same input would give other ids

Entry = tuple[Summary, np.ndarray, np.ndarray]  # with the ids [tokens] and the lengths [documents]


def cached(source: Any, state: Any, write: Callable[[BinaryIO, BinaryIO], Summary]) -> Entry:
    """The entry for `source`, which `write` makes anew unless it was made in the same `state`. Both are JSON values."""
    folder, stamp = _root() / "corpora" / _digest([FORMAT, source]), _digest(state)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            lock.acquire(timeout=10)
        except Timeout:
            print("Waiting for another process to tokenize the same data.", file=sys.stderr)
            lock.acquire()
        try:
            return _read(folder, stamp) or _write(folder, stamp, write)
        finally:
            lock.release()
    except OSError as error:
        raise InputError(
            f"Cannot write the token cache in {folder.parent}: {error.strerror or error}. "
            "Set FUNCZOO_CACHE to a folder that is writable and has room."
        ) from None


def _root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "funczoo"
    return Path(os.environ.get("FUNCZOO_CACHE") or default).expanduser()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _read(folder: Path, stamp: str) -> Entry | None:
    """None for an entry that is absent, stale or damaged."""
    try:
        meta = json.loads((folder / "meta.json").read_bytes())
        if (meta.pop("format"), meta.pop("stamp")) == (FORMAT, stamp):
            summary = Summary(**meta)
            _, ids, lengths = entry = _map(folder, summary)
            if len(lengths) == summary.documents and len(ids) == lengths.sum() == summary.tokens:
                return entry
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        pass
    return None


def _map(folder: Path, summary: Summary) -> Entry:
    ids, lengths = np.memmap(folder / "ids.bin", summary.dtype, "r"), np.memmap(folder / "lengths.bin", "<i8", "r")
    return summary, np.asarray(ids), np.asarray(lengths)


def _write(folder: Path, stamp: str, write: Callable[[BinaryIO, BinaryIO], Summary]) -> Entry:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
    partial.mkdir()
    try:
        with open(partial / "ids.bin", "wb") as ids, open(partial / "lengths.bin", "wb") as lengths:
            summary = write(ids, lengths)
            for file in (ids, lengths):
                file.flush()
                os.fsync(file.fileno())
        meta = {"format": FORMAT, "stamp": stamp, **summary._asdict()}
        (partial / "meta.json").write_text(json.dumps(meta, indent=2))
        shutil.rmtree(folder, ignore_errors=True)  # a run that has the old files mapped keeps them
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return _map(folder, summary)
