"""`metrics.jsonl`, which holds each step of a run once."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zoo._errors import InputError
from zoo._parsing import parse_json

METRICS = "metrics.jsonl"
FORMAT = 2  # a run that version 0.1 began has lines of 1 first, with fewer keys
BEFORE = "held_out_loss_before"


def read_metrics(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each line, and the offset of its end. A damaged line, such as one that a kill cut short, is passed over."""
    end = 0
    with path.open("rb") as file:
        for text in file:
            end += len(text)
            try:
                line = parse_json(text)
            except ValueError:
                continue
            if text.endswith(b"\n") and isinstance(line, dict) and isinstance(line.get("step"), int):
                yield line, end


class MetricsFile:
    """Opening it drops the lines after step `done`, since those steps are about to be taken again."""

    def __init__(self, out: Path, done: int) -> None:
        self._path = out / METRICS
        self.last_found, size = 0, 0
        with self._naming_the_file():
            self._file = self._path.open("ab", buffering=0)
            for line, end in read_metrics(self._path):
                self.last_found = line["step"]
                size = end if line["step"] <= done else size
            self._file.truncate(size)

    def write(self, line: dict[str, Any]) -> None:
        rest = json.dumps({name: _finite(x) for name, x in line.items()} | {"format": FORMAT}).encode() + b"\n"
        with self._naming_the_file():
            while rest:
                rest = rest[self._file.write(rest) :]

    def sync(self) -> None:
        """Call it before a checkpoint, or a power cut could leave steps that are saved but have no line."""
        with self._naming_the_file():
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"Cannot write {self._path}: {error.strerror}. The same command goes on from the last checkpoint."
            ) from error


def _finite(x: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(x, list):
        return list(map(_finite, x))
    return None if isinstance(x, float) and not math.isfinite(x) else x
