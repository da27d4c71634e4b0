"""A run's progress bar and messages."""

import math
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from zoo._errors import printable
from zoo._models.batch import Batch
from zoo._models.groups import Groups

_SECONDS_BETWEEN_LINES = 10  # where there is no terminal for a bar


class Report:
    """Messages and progress on standard error. A `silent` rank shows neither."""

    def __init__(self, silent: bool, skips: bool = True) -> None:
        """`skips` is whether a step that is not finite is known to change nothing."""
        from rich import progress
        from rich.console import Console

        self._console = Console(stderr=True, quiet=silent, highlight=False, markup=False, emoji=False, soft_wrap=True)
        # Ctrl-C also ends the `tee` that reads this output, and the run must still save.
        self._console.on_broken_pipe = lambda: setattr(self._console, "quiet", True)  # type: ignore[method-assign]
        self._live = (self._console.is_terminal or self._console.is_jupyter) and not silent
        columns = progress.BarColumn(20), progress.TextColumn("{task.description}")
        self._bar = progress.Progress(*columns, console=self._console, disable=not self._live)
        self._shown, self._skips = -math.inf, skips
        self._recent: deque[tuple[int, float]] = deque(maxlen=20)  # tokens and seconds

    def say(self, text: str) -> None:
        with suppress(OSError):
            self._console.print(printable(text))

    def start(self, done: int, steps: int | None, compiles: int) -> None:
        self._steps, self._compiles = steps, compiles
        self._task = self._bar.add_task("starting; the first step of each shape compiles", total=steps, completed=done)
        if self._live:
            self._bar.start()

    def close(self) -> None:
        if self._live:
            self._bar.stop()

    def compiled(self, batch: Any, seconds: float, remat: str | None = None) -> None:
        """`remat` is the policy that remat="auto" chose."""
        shape = " × ".join(map(str, batch.tokens.shape)) if isinstance(batch, Batch | Groups) else "a new shape"
        policy = "" if remat in (None, "none") else f", with remat {remat}"
        self.say(f"compiled the step for {shape} in {seconds:.1f} s{policy}")

    def held_out(self, step: int, line: Mapping[str, Any]) -> None:
        found = {name.removeprefix("held_out_"): x for name, x in line.items() if name.startswith("held_out_")}
        own = [name for name, x in found.items() if isinstance(x, float) and not name.endswith("_before")]
        others = "".join(f", {name} {found[name]:.4g}" for name in own if name not in ("loss", "cross_entropy"))
        self.say(f"step {step}: held-out loss {found['loss']:.4f}{others}")

    def step(self, line: dict[str, Any]) -> None:
        if line["compiles"] == self._compiles:
            self._recent.append((line.get("tokens", 0), line["seconds"]))
        self._compiles = line["compiles"]
        if line.get("skipped"):
            norm = f", gradient norm {line['grad_norm']:.4g}" if isinstance(line.get("grad_norm"), float) else ""
            result = ", so it changed nothing" * self._skips
            self.say(f"warning: step {line['step']} is not finite (loss {line['loss']:.4g}{norm}){result}")
        text = f"step {line['step']}{f'/{self._steps}' if self._steps else ''}  loss {line['loss']:.4f}"
        if all(isinstance(line.get(name), float) for name in ("accuracy", "margin")):  # as DPO reports them
            text += f"  accuracy {line['accuracy']:.2f}  margin {line['margin']:.3f}"
        if self._recent:
            tokens, seconds = map(sum, zip(*self._recent, strict=True))
            text += f"  {tokens / seconds:,.0f} tokens/s" if tokens else ""
            if self._steps:
                minutes, rest = divmod(round((self._steps - line["step"]) * seconds / len(self._recent)), 60)
                text += f"  {minutes // 60}:{minutes % 60:02}:{rest:02} left"
        self._bar.update(self._task, completed=line["step"], description=text)
        if not self._live and (time.monotonic() - self._shown > _SECONDS_BETWEEN_LINES or line["step"] == self._steps):
            self._shown = time.monotonic()
            self.say(text)
        if "held_out_loss" in line:
            self.held_out(line["step"], line)
