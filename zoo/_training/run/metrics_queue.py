"""Read each step's metrics and time asynchronously, so that the GPU never idles while the host waits for them."""

import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from zoo._models.batch import Batch
from zoo._models.groups import Groups
from zoo._training.run.metrics import BEFORE

_RESERVED = f"step tokens length tokens_per_second compiles seconds skipped held_out_loss {BEFORE} format"


class _Timestamp:
    """The time at which the device finishes the work queued so far: a CUDA event, or on a CPU the clock."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record(torch.cuda.current_stream(device))

    def seconds_since(self, earlier: "_Timestamp") -> float:
        if self._event is None:
            return self._time - earlier._time
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000  # type: ignore[union-attr]


def steps_behind(device: torch.device) -> int:
    """A GPU must have the next step in its queue before the host waits for this one. A CPU has no queue."""
    return int(device.type == "cuda")


class MetricsQueue:
    def __init__(self, device: torch.device) -> None:
        self._device, self._behind = device, steps_behind(device)
        self._waiting: deque[tuple[dict[str, Any], dict[str, Tensor], _Timestamp, _Timestamp]] = deque()
        self.restart_clock()

    def restart_clock(self) -> None:
        """Call it after work that must not count in the next step's time, such as an evaluation."""
        self._latest = _Timestamp(self._device)

    def add(self, step: int, batch: Any, metrics: Mapping[str, Tensor], compiles: int) -> None:
        if taken := [name for name in metrics if name in _RESERVED.split()]:
            raise ValueError(f"A run records {taken[0]!r} itself. Give that metric another name.")
        facts, tensors = {"step": step, "compiles": compiles}, dict(metrics)
        if isinstance(batch, Batch | Groups):
            facts["length"], tensors["tokens"] = batch.tokens.shape[-1], (batch.segments >= 0).sum()
        copies = {name: x.to("cpu", non_blocking=True, copy=True) for name, x in tensors.items()}
        start, self._latest = self._latest, _Timestamp(self._device)
        self._waiting.append((facts, copies, start, self._latest))

    def lines(self, catch_up: bool) -> Iterator[dict[str, Any]]:
        """The lines of `metrics.jsonl` for the steps that can be read without a stall, or with `catch_up` for all."""
        while len(self._waiting) > (0 if catch_up else self._behind):
            facts, copies, start, end = self._waiting.popleft()
            seconds = end.seconds_since(start)
            values: dict[str, Any] = {name: x.tolist() for name, x in copies.items()}
            line = {"step": facts["step"]} | values | facts | {"seconds": seconds}
            if "tokens" in line:
                line["tokens_per_second"] = line["tokens"] / seconds
            if not all(math.isfinite(x) for x in (line["loss"], line.get("grad_norm")) if isinstance(x, float)):
                line["skipped"] = True
            yield line
