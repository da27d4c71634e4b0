"""`zoo plan`: the memory that a `zoo train` command would need on each rank, found with no GPU and no weights."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

import torch

import zoo
from parallel._internal import abstract_mesh
from zoo._cli import settings as training
from zoo._cli.data import _phases
from zoo._cli.model import choose_model
from zoo._cli.step import make_optimizer, make_step
from zoo._errors import printable
from zoo._training.step.memory import ADVICE, GIB, held_bytes, policies


@dataclass(frozen=True, kw_only=True)
class Settings(training.Settings):
    """Estimate the memory of each rank for `zoo train` with the same flags. It reads no data and no weights."""

    device: Literal["cpu", "cuda"] | None = "cuda"
    """The kind of device to plan for."""


def run(settings: training.Settings) -> None:
    settings.validate()
    buckets = max(_phases(settings, settings.accumulate).values(), key=lambda each: each.lengths[-1])
    axes, gpu = settings._axes() or {"data": 1}, settings.device != "cpu"
    length, size = buckets.lengths[-1], math.prod(axes.values())
    # The model and the step are traced on tensors that have shapes and no memory.
    chosen = choose_model(settings, 0, device="meta")
    precision = settings.precision or ("bfloat16" if gpu else None)
    settings = dataclasses.replace(
        settings, lr=chosen.default_lr, warmup_steps=0, cooldown_steps=None, precision=precision
    )
    batch = zoo.Batch(*(torch.empty(buckets.rows(length), length, dtype=torch.int64, device="meta") for _ in range(4)))
    count = sum(shape.numel() for shape in chosen.model.shapes.values())
    with abstract_mesh(**axes) as mesh:
        optimizer = make_optimizer(settings, chosen)
        params = {name: torch.empty(shape, device="meta") for name, shape in chosen.model.shapes.items()}
        over = mesh if settings.shard_params else None
        state = zoo.TrainState.create(params, optimizer, mesh=over, freeze=chosen.freeze)
        held = held_bytes((state, batch))
        print(
            f"{printable(settings.model)}: {count:,} parameters, {buckets.rows(length)} × {length:,} tokens a step, "
            f"{precision or 'float32'} products, on {size} {'GPU' if gpu else 'CPU process'}"
            + ("" if size == 1 else "s" if gpu else "es")
            + f"\n\n{'--remat':<22}{'state':>9}{'step':>9}{'total':>9}   GiB a rank"
        )
        fits = False
        for policy in policies(gpu) if settings.remat == "auto" else [settings.remat]:
            named = dataclasses.replace(settings, remat=policy, memory_limit=None, compile=True)
            with torch.no_grad():
                traced = make_step(named, chosen.model, optimizer, mesh)._step.trace(state, batch)
            need = traced.peak_bytes(device="cuda" if gpu else "cpu", fused=settings.compile)
            first = not fits and settings.memory_limit is not None and held + need <= settings.memory_limit * GIB
            fits |= first
            sizes = "".join(f"{x / GIB:>9.2f}" for x in (held, need, held + need))
            print(f"{policy:<22}{sizes}" + "   the fastest within --memory-limit" * first, flush=True)
    if settings.memory_limit is not None and not fits:
        print(f"\nNone is within --memory-limit. {ADVICE}")
