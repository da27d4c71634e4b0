"""`zoo plan`: the memory that a `zoo train` command would need on each rank, found with no GPU and no weights."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

import parallel
import zoo
from layers._core import OFFLOADING, Mix, Remat, is_balancing_bias, lift, tree_flatten_with_path
from parallel._internal import abstract_mesh, add_offloading, bytes_on_host, peak_with_repeats, pinned_with_repeats
from zoo._cli import lean
from zoo._cli import settings as training
from zoo._cli.data import longest_buckets
from zoo._cli.flags import flag
from zoo._cli.forks import side_by_side
from zoo._cli.model import ModelChoice, choose_model
from zoo._cli.remedies import advice
from zoo._cli.sample import layer_of, sample
from zoo._cli.step import make_optimizer, make_step
from zoo._errors import InputError, printable
from zoo._models.frozen import stored_as
from zoo._models.presets import PRESETS
from zoo._patterns import matching
from zoo._pretrained.config_file import find_config
from zoo._pretrained.wrappers import wrapper_of
from zoo._training.step.memory import ADVICE, GIB, held_bytes, policies
from zoo._training.step.search import ENDLESS, Estimate, fastest, in_words


@dataclass(frozen=True, kw_only=True)
class Settings(training.Settings):
    """Estimate the memory of each rank for `zoo train` with the same flags. It reads only the model's config.json."""

    device: Literal["cpu", "cuda"] | None = "cuda"
    """The kind of device to plan for."""


def run(settings: training.Settings) -> None:
    settings.validate()
    given, (settings, has_vision) = settings, _from_config_alone(settings)
    settings, chosen, batch = _prepared(settings)
    axes, gpu = settings._axes() or {"data": 1}, settings.device != "cpu"
    (rows, length), size = batch.tokens.shape, math.prod(axes.values())
    count = f"{_count(chosen.model):,} parameters{' in its text model' * has_vision}"
    print(
        f"{printable(settings.model)}: {count}, {rows} × {length:,} tokens a step, "
        f"{settings.precision or 'float32'} products, on {size} {'GPU' if gpu else 'CPU process'}"
        + ("" if size == 1 else "s" if gpu else "es")
        + f"\n\n{'--remat':<22}{'state':>9}{'step':>9}{'total':>9}   GiB a rank"
    )
    limit, fits, table = settings.memory_limit, False, dict[Remat, _Needs]()
    with abstract_mesh(**axes) as mesh:
        for policy, needs in _estimates(settings, chosen, batch, mesh):
            table[policy] = needs
            first = not fits and limit is not None and needs.fit(settings)
            fits |= first
            sizes = "".join(f" {x / GIB:>8.2f}" for x in (needs.held, needs.step, needs.device))
            on_host = f"   and {needs.host / GIB:.2f} on the host" * bool(needs.host)
            on_host += ", over its limit" * (not needs.fit(dataclasses.replace(settings, memory_limit=None)))
            print(f"{policy:<22}{sizes}{on_host}" + "   the fastest within --memory-limit" * first, flush=True)
        if limit is None or table["none"].fit(settings):
            return
        mixes = _Mixes(settings, chosen, batch, mesh, table)
        mix, estimate = fastest(mixes.estimate, limit * GIB, mixes.room_on_host)
        if mixes.needs(mix).fit(settings):
            return print(f"\n--remat auto needs {estimate.device / GIB:.2f} GiB, with {in_words(mix, estimate)}.")
        host = mixes.needs(mix).host
    name, least = ("memory_limit", estimate.device) if estimate.device > limit * GIB else ("host_memory_limit", host)
    print(f"\nNone is within {flag(name)}: the least is {least / GIB:.2f} GiB.", end=" ", flush=True)
    print(advice(given, estimate.device / GIB, _leanest))


def advice_for_run(
    settings: training.Settings, mesh: parallel.Mesh, least: float, limit: float, host_limit: float
) -> str:
    """For a run whose step needs `least`, which is beyond these limits. All are in GiB."""
    gpu = mesh.device.type == "cuda"
    limits: dict[str, Any] = {"memory_limit": limit, "host_memory_limit": host_limit if gpu else None}
    if "WORLD_SIZE" in os.environ:  # a plan makes a process group of its own
        flags = f"--mesh {','.join(f'{axis}={size}' for axis, size in mesh.shape.items())} --device {mesh.device.type}"
        flags += "".join(f" {flag(name)} {x:.4g}" for name, x in limits.items() if x is not None)
        return f"{ADVICE} With this run's flags and {flags}, it names those that would make the step fit."
    return advice(dataclasses.replace(settings, device="cuda" if gpu else "cpu", **limits), least, _leanest)


def _prepared(settings: training.Settings) -> tuple[training.Settings, ModelChoice, zoo.Batch]:
    """The model and the longest batch, on tensors that have shapes and no memory."""
    buckets = longest_buckets(settings, settings.accumulate)
    length, gpu = buckets.lengths[-1], settings.device != "cpu"
    settings = settings._with_frozen_dtype(gpu)
    chosen = choose_model(settings, 0, device="meta")
    precision = settings.precision or ("bfloat16" if gpu else None)
    settings = dataclasses.replace(
        settings, lr=chosen.default_lr, warmup_steps=0, cooldown_steps=None, precision=precision
    )
    settings = dataclasses.replace(settings, offload_optimizer=settings.offload_optimizer and gpu)
    batch = zoo.Batch(*(torch.empty(buckets.rows(length), length, dtype=torch.int64, device="meta") for _ in range(4)))
    return settings, chosen, batch


def _leanest(settings: training.Settings) -> tuple[int, int]:
    settings, chosen, batch = _prepared(_from_config_alone(settings)[0])
    with abstract_mesh(**settings._axes() or {"data": 1}) as mesh:
        mixes = _Mixes(settings, chosen, batch, mesh, {})
        needs = mixes.needs(Mix("full", mixes.room_on_host))
    return needs.device, needs.host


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


class _Needs(NamedTuple):
    """In bytes."""

    held: int  # by the state and the batch, on the device
    step: int
    held_on_host: int
    pinned: int

    @property
    def device(self) -> int:
        return self.held + self.step

    @property
    def host(self) -> int:
        return self.held_on_host + self.pinned

    def fit(self, settings: training.Settings) -> bool:
        pairs = (self.device, settings.memory_limit), (self.host, settings.host_memory_limit)
        return all(limit is None or need <= limit * GIB for need, limit in pairs)


class _Tracer:
    """Of the step of a few layers that stand for all."""

    def __init__(
        self, settings: training.Settings, chosen: ModelChoice, batch: zoo.Batch, mesh: parallel.Mesh, *cuts: int
    ) -> None:
        self.sample = sample(chosen.model, set(matching(chosen.freeze, chosen.model.shapes, "parameter")), cuts)
        model, frozen, repeats = self.sample
        optimizer = make_optimizer(settings, chosen)
        state = _state(settings, model, optimizer, frozen, mesh)
        layer = {id(x): layer_of(repr(path)) for path, x in tree_flatten_with_path(state)[0]}
        inputs = lift(state, sort_dicts=True).tensors  # in the order of the graph's
        self._layers, self._target = [layer[id(x)] for x in inputs], (settings.compile, settings.device != "cpu")
        counted = [(batch.tokens, len(batch)), *((x, repeats.get(layer[id(x)], 1)) for x in inputs)]
        self.held_on_host = sum(bytes_on_host(x) * n for x, n in counted)
        self._held = sum(held_bytes(x) * n for x, n in counted if not x.is_cpu)
        named = dataclasses.replace(settings, remat="auto", memory_limit=None, host_memory_limit=None, compile=True)
        self._step, self._inputs = make_step(named, model, optimizer, mesh)._step, (state, batch)

    @torch.no_grad()
    def trace(self, mix: Mix) -> Any:
        return self._step.jitted(mix).trace(*self._inputs)

    def needs(self, traced: Any) -> _Needs:
        how = traced, self._layers, self.sample.repeats
        return _Needs(self._held, peak_with_repeats(*how, self._target), self.held_on_host, pinned_with_repeats(*how))


def _state(
    settings: training.Settings, model: zoo.Model, optimizer: zoo.optim.Optimizer, frozen: list[str], mesh: Any
) -> zoo.TrainState:
    params = {name: torch.empty(shape, device="meta") for name, shape in model.shapes.items()}
    params = lean.with_weight_dtype(settings, params)
    params |= {name: stored_as(params[name], x) for name, x in settings._narrow_dtypes(model, frozen).items()}
    over = mesh if settings.shard_params else None
    return zoo.TrainState.create(params, optimizer, mesh=over, freeze=frozen)


def _estimates(
    settings: training.Settings, chosen: ModelChoice, batch: zoo.Batch, mesh: parallel.Mesh
) -> Iterator[tuple[Remat, _Needs]]:
    """Each policy for all blocks, with what it needs."""
    tracer = _Tracer(settings, chosen, batch, mesh)

    def needs(group: list[Remat]) -> list[int]:
        traced, found = tracer.trace(Mix(OFFLOADING.get(group[0], group[0]))), list[int]()
        for policy in group:
            if policy in OFFLOADING:
                add_offloading(traced)
            found += tracer.needs(traced)
        return found

    # A policy shares its trace with the one after it, which adds offloading.
    chosen_policies = policies(settings.device != "cpu") if settings.remat == "auto" else [settings.remat]
    groups = [list(group) for _, group in itertools.groupby(chosen_policies, lambda x: OFFLOADING.get(x, x))]
    size = len(_Needs._fields)
    for group, found in zip(groups, side_by_side(needs, groups), strict=True):
        yield from ((policy, _Needs(*found[size * i : size * (i + 1)])) for i, policy in enumerate(group))


class _Mixes:
    """Estimates for the search that `--remat auto` makes. `table` has those that are known."""

    def __init__(
        self,
        settings: training.Settings,
        chosen: ModelChoice,
        batch: zoo.Batch,
        mesh: parallel.Mesh,
        table: dict[Remat, _Needs],
    ) -> None:
        self._tracer = functools.partial(_Tracer, settings, chosen, batch, mesh)
        self._layers, self._uncut = chosen.model.config.layers, self._tracer()
        self._known = {Mix(OFFLOADING.get(name, name), ENDLESS * (name in OFFLOADING)): x for name, x in table.items()}
        limit = ENDLESS if settings.host_memory_limit is None else int(min(settings.host_memory_limit * GIB, ENDLESS))
        room = limit if limit == ENDLESS else max(limit - self._uncut.held_on_host, 0)
        self.room_on_host = room * (settings.device != "cpu")

    def estimate(self, mix: Mix) -> Estimate:
        return Estimate(self.needs(mix).device, self.needs(mix).pinned, self._layers)

    def needs(self, mix: Mix) -> _Needs:
        if mix not in self._known:
            self._known[mix] = self._traced(mix)
        return self._known[mix]

    def _traced(self, mix: Mix) -> _Needs:
        cuts, offloaded = [mix.first] if mix.rest else [], 0
        if 0 < mix.host < ENDLESS:
            if mix.host >= (most := self.needs(Mix(mix.policy, ENDLESS)).pinned):
                return self.needs(mix._replace(host=ENDLESS))
            each = -(-most // (self._layers - 1))  # the last block's input stays
            cuts.append(offloaded := mix.host // each)
        tracer = self._tracer(*cuts) if cuts else self._uncut
        short = mix._replace(first=tracer.sample.before(mix.first))
        if 0 < mix.host < ENDLESS:
            short = short._replace(host=tracer.sample.before(offloaded) * each)
        return tracer.needs(tracer.trace(short))
