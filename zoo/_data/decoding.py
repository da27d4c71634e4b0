"""A file as text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TextIO

import zstandard

from zoo._data import limits
from zoo._errors import InputError

DAMAGED = (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError)


class _Zstd(io.RawIOBase):
    """zstandard's own reader takes a file that was cut short for a whole one."""

    def __init__(self, path: Path) -> None:
        self._chunks, self._rest = self._decompress(path), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(filter(None, self._chunks), b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count

    @staticmethod
    def _decompress(path: Path) -> Iterator[bytes]:
        decompressor, frame, data = zstandard.ZstdDecompressor(max_window_size=1 << 31), None, b""
        with open(path, "rb") as file:
            while data := data or file.read(4096):  # a little at a time, as it can grow 30,000-fold
                frame = frame or decompressor.decompressobj()
                yield frame.decompress(data)
                data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
        if frame:
            raise EOFError("the compressed data ends early")


def _open_zstd(path: Path) -> IO[bytes]:
    return io.BufferedReader(_Zstd(path), 1 << 16)


COMPRESSIONS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSIONS


@contextlib.contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """The file, open. An error while it is read becomes one that names it."""
    try:
        with io.TextIOWrapper(_open(path), encoding) as file:
            yield file
    except (UnicodeError, *DAMAGED) as error:
        raise unreadable(path, encoding, error) from None


def lines_of(file: TextIO, path: Path) -> Iterator[str]:
    """The lines with their ends, but without the byte-order marks that joined files have inside."""
    number = 0
    while line := file.readline(limits.RECORD + 1):
        number += 1
        if len(line) > limits.RECORD:
            raise limits.too_large(f"{path}, line {number}")
        yield line.removeprefix("\ufeff")


def encoding_of(path: Path) -> str:
    try:
        with _open(path) as file:
            head = file.read(4096)
    except DAMAGED as error:
        raise unreadable(path, "", error) from None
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


def unreadable(path: Path, encoding: str, error: Exception) -> InputError:
    if not isinstance(error, UnicodeError):
        return InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.")
    with io.TextIOWrapper(_open(path), encoding, errors="replace") as file:
        number = next((number for number, line in enumerate(lines_of(file, path), start=1) if "\ufffd" in line), 1)
    name = encoding.removesuffix("-sig").upper()
    return InputError(f"{path}, line {number} is not valid {name}. Save the file as UTF-8, for example with iconv.")


def _open(path: Path) -> Any:
    return COMPRESSIONS[path.suffix.lower()](path) if compressed(path) else open(path, "rb")
