"""`zoo plan`: the memory that a `zoo train` command would need on each rank, found with no GPU and no weights."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import torch

import parallel
import zoo
from layers._core import OFFLOADING, Remat, is_balancing_bias, lift, tree_flatten_with_path
from parallel._internal import abstract_mesh, add_offloading, peak_with_repeats
from zoo._cli import settings as training
from zoo._cli.data import _phases
from zoo._cli.forks import side_by_side
from zoo._cli.model import ModelChoice, choose_model
from zoo._cli.sample import layer_of, sample
from zoo._cli.step import make_optimizer, make_step
from zoo._errors import InputError, printable
from zoo._models.presets import PRESETS
from zoo._patterns import matching
from zoo._pretrained.config_file import find_config
from zoo._pretrained.wrappers import wrapper_of
from zoo._training.step.memory import ADVICE, GIB, held_bytes, policies


@dataclass(frozen=True, kw_only=True)
class Settings(training.Settings):
    """Estimate the memory of each rank for `zoo train` with the same flags. It reads only the model's config.json."""

    device: Literal["cpu", "cuda"] | None = "cuda"
    """The kind of device to plan for."""


def run(settings: training.Settings) -> None:
    settings.validate()
    buckets = max(_phases(settings, settings.accumulate).values(), key=lambda each: each.lengths[-1])
    axes, gpu = settings._axes() or {"data": 1}, settings.device != "cpu"
    length, size = buckets.lengths[-1], math.prod(axes.values())
    # The model and the step are traced on tensors that have shapes and no memory.
    settings, has_vision = _from_config_alone(settings)
    chosen = choose_model(settings, 0, device="meta")
    precision = settings.precision or ("bfloat16" if gpu else None)
    settings = dataclasses.replace(
        settings, lr=chosen.default_lr, warmup_steps=0, cooldown_steps=None, precision=precision
    )
    batch = zoo.Batch(*(torch.empty(buckets.rows(length), length, dtype=torch.int64, device="meta") for _ in range(4)))
    count = f"{_count(chosen.model):,} parameters{' in its text model' * has_vision}"
    print(
        f"{printable(settings.model)}: {count}, {buckets.rows(length)} × {length:,} tokens a step, "
        f"{precision or 'float32'} products, on {size} {'GPU' if gpu else 'CPU process'}"
        + ("" if size == 1 else "s" if gpu else "es")
        + f"\n\n{'--remat':<22}{'state':>9}{'step':>9}{'total':>9}   GiB a rank"
    )
    fits = False
    with abstract_mesh(**axes) as mesh:
        for policy, held, need in _estimates(settings, chosen, batch, mesh):
            first = not fits and settings.memory_limit is not None and held + need <= settings.memory_limit * GIB
            fits |= first
            sizes = "".join(f" {x / GIB:>8.2f}" for x in (held, need, held + need))
            print(f"{policy:<22}{sizes}" + "   the fastest within --memory-limit" * first, flush=True)
    if settings.memory_limit is not None and not fits:
        print(f"\nNone is within --memory-limit. {ADVICE}")


def _from_config_alone(settings: training.Settings) -> tuple[training.Settings, bool]:
    """With bytes for a tokenizer that is not there, and whether the checkpoint has more than a text model."""
    if settings.model.lower() not in PRESETS:
        with suppress(InputError):  # choosing the model raises it again, with more advice
            source, file = find_config(settings.model, settings.revision)
            tokenizer = settings.tokenizer or (None if "tokenizer.json" in source.files else "bytes")
            return dataclasses.replace(settings, tokenizer=tokenizer), bool(wrapper_of(source.read_json(file)))
    return settings, False


def _count(model: zoo.Model) -> int:
    """As transformers counts: without what no gradient moves, which it holds as buffers."""
    shapes = model.shapes
    fixed = {name for name in shapes if is_balancing_bias(name, shapes) or name.endswith(".constant_gain")}
    return sum(shape.numel() for name, shape in shapes.items() if name not in fixed)


def _estimates(
    settings: training.Settings, chosen: ModelChoice, batch: zoo.Batch, mesh: parallel.Mesh
) -> Iterator[tuple[Remat, int, int]]:
    """Each policy, with the bytes of the state and the batch, and those of the step."""
    model, frozen, repeats = sample(chosen.model, set(matching(chosen.freeze, chosen.model.shapes, "parameter")))
    optimizer = make_optimizer(settings, chosen)
    params = {name: torch.empty(shape, device="meta") for name, shape in model.shapes.items()}
    over = mesh if settings.shard_params else None
    state = zoo.TrainState.create(params, optimizer, mesh=over, freeze=frozen)
    layer = {id(x): layer_of(repr(path)) for path, x in tree_flatten_with_path(state)[0]}
    inputs = lift(state, sort_dicts=True).tensors  # in the order of the graph's
    layers = [layer[id(x)] for x in inputs]
    held = held_bytes(batch) + sum(held_bytes(x) * repeats.get(n, 1) for x, n in zip(inputs, layers, strict=True))
    gpu = settings.device != "cpu"

    def needs(group: list[Remat]) -> list[int]:
        named = dataclasses.replace(settings, remat=group[0], memory_limit=None, compile=True)
        with torch.no_grad():
            traced = make_step(named, model, optimizer, mesh)._step.trace(state, batch)
        found = [peak_with_repeats(traced, layers, repeats, (settings.compile, gpu))]
        if group[1:]:
            add_offloading(traced)
            found.append(peak_with_repeats(traced, layers, repeats, (settings.compile, gpu)))
        return found

    # A policy shares its trace with the one after it, which adds offloading.
    chosen_policies = policies(gpu) if settings.remat == "auto" else [settings.remat]
    groups = [list(group) for _, group in itertools.groupby(chosen_policies, lambda x: OFFLOADING.get(x, x))]
    for group, found in zip(groups, side_by_side(needs, groups), strict=True):
        yield from ((policy, held, need) for policy, need in zip(group, found, strict=True))
