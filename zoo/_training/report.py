"""What a run shows and records."""

import json
import math
import os
import time
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Self

from zoo._data.batch import Batch
from zoo._errors import InputError

METRICS = "metrics.jsonl"
METRICS_FORMAT = 1
_SECONDS_BETWEEN_LINES = 10  # where there is no terminal for a bar


class Report:
    """Progress on standard error, and a line a step in `metrics.jsonl`. A `silent` rank does neither."""

    def __init__(self, out: str | os.PathLike[str] | None, done: int, steps: int | None, silent: bool) -> None:
        from rich import progress
        from rich.console import Console

        self._console = Console(stderr=True, quiet=silent, highlight=False, markup=False, soft_wrap=True)
        self._live = (self._console.is_terminal or self._console.is_jupyter) and not silent
        columns = progress.BarColumn(20), progress.TextColumn("{task.description}")
        self._bar = progress.Progress(*columns, console=self._console, disable=not self._live)
        self._task = self._bar.add_task("starting; the first step of each shape compiles", total=steps, completed=done)
        self._path = None if out is None or silent else Path(out, METRICS)
        self._done, self._steps, self._shown = done, steps, -math.inf
        self._recent: deque[tuple[int, float]] = deque(maxlen=20)  # tokens and seconds
        self._file: IO[str] | None = None
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        if self._path:
            _check_continues(self._path, self._done)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._stack.enter_context(self._path.open("a", buffering=1))
        if self._live:
            self._stack.enter_context(self._bar)
        return self

    def __exit__(self, *_: Any) -> None:
        self._stack.close()

    def compiled(self, batch: Any, seconds: float) -> None:
        shape = " × ".join(map(str, batch.tokens.shape)) if isinstance(batch, Batch) else "a new shape"
        self._console.print(f"compiled the step for {shape} in {seconds:.1f} s")

    def held_out(self, step: int, loss: float) -> None:
        self._console.print(f"step {step}: held-out loss {loss:.4f}")

    def step(self, line: dict[str, Any], timed: bool) -> None:
        if self._file:
            finite = {k: None if isinstance(x, float) and not math.isfinite(x) else x for k, x in line.items()}
            self._file.write(json.dumps(finite | {"format": METRICS_FORMAT}) + "\n")  # JSON has no NaN
        if timed:
            self._recent.append((line.get("tokens", 0), line["seconds"]))
        text = f"step {line['step']}{f'/{self._steps}' if self._steps else ''}  loss {line['loss']:.4f}"
        if self._recent:
            tokens, seconds = map(sum, zip(*self._recent, strict=True))
            text += f"  {tokens / seconds:,.0f} tokens/s" if tokens else ""
            if self._steps:
                minutes, rest = divmod(round((self._steps - line["step"]) * seconds / len(self._recent)), 60)
                text += f"  {minutes // 60}:{minutes % 60:02}:{rest:02} left"
        self._bar.update(self._task, completed=line["step"], description=text)
        if not self._live and (time.monotonic() - self._shown > _SECONDS_BETWEEN_LINES or line["step"] == self._steps):
            self._shown = time.monotonic()
            self._console.print(text)


def _check_continues(path: Path, done: int) -> None:
    """A file of metrics holds one run, each step once."""
    lines = path.read_text().splitlines() if path.exists() else []
    if lines and not lines[-1].startswith(f'{{"step": {done},'):
        raise InputError(f"{path} holds another run, which does not end at step {done}. Choose another folder.")
