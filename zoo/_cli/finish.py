"""Check and write the model of a finished run."""

import dataclasses
import functools
import itertools
import math
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

import parallel
import zoo
from layers._core import tree_map
from parallel._internal import Channel, naming_lost_ranks
from zoo._atomic import temporary_name
from zoo._cli.carrying import with_copy
from zoo._cli.data import Data
from zoo._cli.machine import say
from zoo._cli.trained import Trained
from zoo._errors import InputError
from zoo._models.batch import NO_TARGET
from zoo._training.checkpoint.ranks import on_rank_zero
from zoo._training.run.divergence import ADVICE
from zoo._training.run.folder import write_record
from zoo._training.run.metrics import METRICS, read_metrics
from zoo._training.step.api import TrainStep
from zoo.lora._layer import is_adapter


def why_unusable(
    step: TrainStep, state: zoo.TrainState, data: Data, parts: int, out: Path, channel: Channel
) -> str | None:
    """Why the model must not be exported, or None. Steps from before a resume count too."""

    def recorded() -> tuple[int, dict[str, Any]]:
        idle, line = 0, dict[str, Any]()
        for line, _ in read_metrics(out / METRICS):
            idle += bool(line.get("skipped") or line.get("count") == 0)
        return idle, line

    idle, last = on_rank_zero(channel, recorded)
    if idle == int(state.step):
        return "The run never took a step: each was skipped or had no targets. Check the model and the data."
    # No training loss reflects the last update. Use the held-out loss, or else the first rows that have a target.
    if last.get("step") == int(state.step) and "held_out_loss" in last:
        loss = last["held_out_loss"]
    else:
        batches = itertools.islice(data.batches, int(state.step))
        rows = (tree_map(lambda x: x[: len(x) // parts], batch) for batch in batches)
        probe = next((batch for batch in rows if (batch.targets != NO_TARGET).any()), None)
        loss = 0 if probe is None else step.evaluate(state, [probe])
    if loss is None or not math.isfinite(loss):
        return f"The loss of the trained weights is not finite. {ADVICE}"
    return None


def export_model(state: zoo.TrainState, trained: Trained, mesh: parallel.Mesh, out: Path) -> None:
    """Sharded weights are gathered one at a time and spilled to memory-mapped files, so they need not fit in memory.

    While rank 0 writes, the others wait for it on the host. In the next gather they would run into the timeout.
    """
    whole, spill, channel = dict(state.params), temporary_name(out), Channel(mesh)

    def keep(name: str, gathered: torch.Tensor, path: Path) -> None:
        whole[name] = _mapped(gathered, path)

    try:
        for number, (name, weight) in enumerate(state.params.items()):
            with naming_lost_ranks(mesh):
                gathered = parallel.gather(weight)
            if gathered is not weight:
                on_rank_zero(channel, functools.partial(keep, name, gathered, spill / str(number)))
        where = on_rank_zero(channel, lambda: _write(state.replace(params=whole), trained, out))
        say(mesh, f"saved {where}, and each step's metrics in {out / METRICS}")
    finally:
        shutil.rmtree(spill, ignore_errors=True)


def _write(state: zoo.TrainState, trained: Trained, out: Path) -> str:
    """Says what it wrote, and where."""
    trained = dataclasses.replace(trained, config=with_copy(trained.config, out))
    where = f"the model in {out / 'final'}"
    if any(map(is_adapter, state.params)):
        trained.save_adapter(state.params, state.frozen, out / "adapter")
        where += f", its adapters in {out / 'adapter'}"
        where += " (for --model with the config.json of final/)" * (trained.base is None)
    trained.save_model(state.params, out / "final")
    write_record(out, exported=int(state.step))
    return where


def _mapped(x: torch.Tensor, path: Path) -> torch.Tensor:
    try:
        path.parent.mkdir(exist_ok=True)
        save_file({"x": x.contiguous()}, path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot write the model in {path.parent.parent} ({error}). Free some space.") from error
    is_utf8 = str(path).encode(errors="replace") == os.fsencode(path)  # safetensors maps no other path
    return load_file(path, backend="mmap" if is_utf8 else "pread")["x"]
