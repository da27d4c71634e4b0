"""The loop around the step."""

import itertools
import os
import time
from collections.abc import Iterable, Sized
from typing import Any

from zoo._data.batch import Batch
from zoo._data.batches import Batches
from zoo._errors import InputError
from zoo._training.report import Report
from zoo._training.state import TrainState
from zoo._training.step import TrainStep


def train(
    step: TrainStep,
    state: TrainState,
    batches: Iterable[Any],
    *,
    steps: int | None = None,
    held_out: Iterable[Any] | None = None,
    eval_every: int | None = None,
    out: str | os.PathLike[str] | None = None,
) -> TrainState:
    """Run `step` on the batches, with progress, until `state.step` is `steps` or the batches end.

    Step n trains on batch n of `zoo.batches`, so a state that has taken some steps goes on where it was.

    Args:
        held_out: batches whose loss is measured before the first step, after the last, and every `eval_every`.
        out: a folder for `metrics.jsonl`, which gets one line a step.

    >>> model, optimizer = Model(preset("tiny")), optim.adamw(1e-3)
    >>> data = batches(["some text"], Tokenizer.bytes(), parallel.Buckets([16]), epochs=None)
    >>> state = TrainState.create(model.init(), optimizer)
    >>> int(train(train_step(model, optimizer, compile=False), state, data, steps=2).step)
    2
    """
    if eval_every is not None and (held_out is None or eval_every < 1):
        raise InputError(f"eval_every needs held_out batches and a positive number of steps, got {eval_every}.")
    if held_out is not None and iter(held_out) is held_out:
        held_out = list(held_out)  # it is read more than once
    done = int(state.step)
    source = batches._from(done) if isinstance(batches, Batches) else iter(batches)
    steps = _last_step(batches, done) if steps is None else steps
    with Report(out, done, steps, silent=step._mesh is not None and step._mesh.rank > 0) as report:
        if held_out is not None:
            report.held_out(done, step.evaluate(state, held_out))
        started = time.perf_counter()
        upcoming = itertools.islice(source, None if steps is None else max(steps - done, 0))
        for batch, following in itertools.pairwise(itertools.chain(upcoming, [_END])):
            compiles = step.compiles
            state, metrics = step(state, batch)
            done += 1
            line: dict[str, Any] = {"step": done} | {name: x.tolist() for name, x in metrics.items()}
            seconds = time.perf_counter() - started
            if isinstance(batch, Batch):
                tokens = int((batch.segments >= 0).sum())
                line |= {"tokens": tokens, "length": batch.tokens.shape[-1], "tokens_per_second": tokens / seconds}
            line |= {"compiles": step.compiles, "seconds": seconds}
            if step.compiles > compiles:
                report.compiled(batch, seconds)
            if held_out is not None and (following is _END or (eval_every and done % eval_every == 0)):
                line["held_out_loss"] = step.evaluate(state, held_out)
                report.held_out(done, line["held_out_loss"])
            started = time.perf_counter()
            report.step(line, timed=step.compiles == compiles)
    return state


_END = object()


def _last_step(batches: Iterable[Any], done: int) -> int | None:
    if isinstance(batches, Batches):
        try:
            return len(batches)
        except TypeError:
            raise InputError("These batches never end, so train needs steps=.") from None
    return done + len(batches) if isinstance(batches, Sized) else None
