"""What the step of a `zoo train` command holds and sends on each rank, from a trace of a few layers."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, cast

import torch

import parallel
import zoo
from layers._core import OFFLOADING, Mix, Remat, lift, tree_flatten_with_path
from parallel._internal import (
    Channel,
    Traffic,
    abstract_mesh,
    add_offloading,
    bytes_on_host,
    peak_with_repeats,
    pinned_with_repeats,
    replicas_of,
    traffic_with_repeats,
)
from zoo._cli import lean, losses
from zoo._cli.data import longest_buckets
from zoo._cli.forks import side_by_side
from zoo._cli.model import ModelChoice, choose_model
from zoo._cli.sample import Sample, layer_of, sample
from zoo._cli.settings import Settings
from zoo._cli.step import make_optimizer, make_step
from zoo._errors import InputError
from zoo._models.frozen import stored_as
from zoo._models.losses import AnyBatch
from zoo._models.presets import PRESETS
from zoo._patterns import matching
from zoo._pretrained.config_file import find_config
from zoo._pretrained.wrappers import wrapper_of
from zoo._training.step.frozen import sharded_and_frozen, whole_bytes
from zoo._training.step.memory import GIB, held_bytes, policies
from zoo._training.step.search import ENDLESS, Estimate
from zoo.lora._layer import is_adapter


def prepared(settings: Settings) -> tuple[Settings, ModelChoice, AnyBatch]:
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
    kind, shape = zoo.Groups if settings.dpo else zoo.Batch, (buckets.rows(length), length)
    return settings, chosen, kind(*(torch.empty(shape, dtype=torch.int64, device="meta") for _ in kind._fields))


def leanest(settings: Settings) -> tuple[int, int]:
    settings, chosen, batch = prepared(from_config_alone(settings)[0])
    with abstract_mesh(settings.shard_over, **settings._axes() or {"data": 1}) as mesh:
        mixes = Mixes(settings, chosen, batch, mesh, {})
        needs = mixes.needs(Mix("full", mixes.room_on_host, rerun=0 < mixes.room_on_host < ENDLESS))
    return needs.device, needs.host


def from_config_alone(settings: Settings) -> tuple[Settings, bool]:
    """With bytes for a tokenizer that is not there, and whether the checkpoint has more than a text model."""
    if settings.model.lower() not in PRESETS:
        with suppress(InputError):  # choosing the model raises it again, with more advice
            source, file = find_config(settings.model, settings.revision)
            tokenizer = settings.tokenizer or (None if "tokenizer.json" in source.files else "bytes")
            return dataclasses.replace(settings, tokenizer=tokenizer), bool(wrapper_of(source.read_json(file)))
    return settings, False


class Needs(NamedTuple):
    """In bytes."""

    held: int  # by the state and the batch, on the device
    step: int
    held_on_host: int
    pinned: int
    frozen: int  # more, to keep the frozen weights whole
    traffic: dict[str, Traffic]  # by axis

    @property
    def device(self) -> int:
        return self.held + self.step

    @property
    def host(self) -> int:
        return self.held_on_host + self.pinned

    def fit(self, settings: Settings) -> bool:
        pairs = (self.device, settings.memory_limit), (self.host, settings.host_memory_limit)
        return all(limit is None or need <= limit * GIB for need, limit in pairs)


class _Tracer:
    """Of the step of a few layers that stand for all."""

    def __init__(
        self, settings: Settings, chosen: ModelChoice, batch: AnyBatch, mesh: parallel.Mesh, *cuts: int
    ) -> None:
        self.sample = sample(chosen.model, set(matching(chosen.freeze, chosen.model.shapes, "parameter")), cuts)
        model, frozen, repeats = self.sample
        optimizer = make_optimizer(settings, chosen)
        state = _state(settings, model, optimizer, frozen, mesh)
        other, its_repeats = _frozen(settings, chosen, self.sample, state, mesh)
        loss = losses.make_loss(settings, model, other, mesh)
        layer = {id(x): layer_of(repr(path)) for path, x in tree_flatten_with_path(state)[0]}
        if other:  # its layers run at other times than the model's, so they get other numbers: negative ones
            layer |= {id(x): ~n for name, x in other.params.items() if (n := layer_of(name)) is not None}
            repeats = repeats | {~n: count for n, count in its_repeats.items() if n is not None}
        self._repeats = repeats
        # In the order of the graph's.
        inputs = [*lift(state, sort_dicts=True).tensors, *batch, *lift(loss, freeze_captured=True).tensors]
        self._layers, self._target = [layer.get(id(x)) for x in inputs], (settings.compile, settings.device != "cpu")
        counted = [(x, repeats.get(n, 1)) for x, n in zip(inputs, self._layers, strict=True)]
        self.held_on_host = sum(bytes_on_host(x) * n for x, n in counted)
        self._held = sum(held_bytes(x) * n for x, n in counted if not x.is_cpu)
        frozen_shares = sharded_and_frozen(state).items()
        self._frozen = sum(whole_bytes({name: x}) * repeats.get(layer_of(name), 1) for name, x in frozen_shares)
        named = dataclasses.replace(settings, remat="auto", memory_limit=None, host_memory_limit=None, compile=True)
        self._step, self._inputs = make_step(named, model, optimizer, mesh, loss)._step, (state, batch)
        self._axes = _names_of_groups(mesh)

    @torch.no_grad()
    def trace(self, mix: Mix) -> Any:
        return self._step.jitted(mix).trace(*self._inputs)

    def needs(self, traced: Any) -> Needs:
        how = traced, self._layers, self._repeats
        peak, sent = peak_with_repeats(*how, self._target), traffic_with_repeats(*how) if self._axes else {}
        by_axis = {name: sent.get(group, Traffic()) for group, name in self._axes.items()}
        return Needs(self._held, peak, self.held_on_host, pinned_with_repeats(*how), self._frozen, by_axis)


def _names_of_groups(mesh: parallel.Mesh) -> dict[str, str]:
    """Weights and gradients travel in a group of their own."""
    if mesh._groups is None:
        return {}
    along = {group.name: axis for axis, group in mesh._groups.along.items() if mesh.shape[axis] > 1}
    shards = mesh._groups.shards.get_group()
    if (replicas := replicas_of(shards)) is None:
        return {shards.group_name: "weights"} | along
    return {shards.group_name: "weights", replicas.across.group_name: "replicas"} | along


def _state(
    settings: Settings, model: zoo.Model, optimizer: zoo.optim.Optimizer, frozen: list[str], mesh: Any
) -> zoo.TrainState:
    params = {name: torch.empty(shape, device="meta") for name, shape in model.shapes.items()}
    params = lean.with_weight_dtype(settings, params)
    params |= {name: stored_as(params[name], x) for name, x in settings._narrow_dtypes(model, frozen).items()}
    over = mesh if settings.shard_params else None
    return zoo.TrainState.create(params, optimizer, mesh=over, freeze=frozen)


def _frozen(
    settings: Settings, chosen: ModelChoice, own: Sample, state: zoo.TrainState, mesh: Any, short: bool = True
) -> tuple[losses.Frozen | None, dict[int | None, int]]:
    """Any reference or teacher for the model in `own`, and its layers' repeats. A `short` teacher is a sample too."""
    if (named := losses.load_frozen(settings, chosen, Channel(None), device="meta")) is None:
        return losses.first_weights(settings, own.model, state), own.repeats
    model, _, repeats = own if settings.dpo else sample(named.model, ()) if short else Sample(named.model, [], {})
    params = {name: torch.empty(shape, device="meta") for name, shape in model.shapes.items() if not is_adapter(name)}
    params = lean.with_weight_dtype(settings, params)
    params |= {name: stored_as(params[name], x) for name, x in losses.frozen_model_dtypes(settings, model).items()}
    return losses.Frozen(model, parallel.shard(params, mesh) if mesh and settings.shard_params else params), repeats


def state_bytes(settings: Settings, chosen: ModelChoice) -> int:
    """On one device, with the gradients and any reference or teacher."""
    frozen = matching(chosen.freeze, chosen.model.shapes, "parameter")
    state = _state(settings, chosen.model, make_optimizer(settings, chosen), frozen, None)
    other, _ = _frozen(settings, chosen, Sample(chosen.model, frozen, {}), state, None, short=False)
    gradients = [x for name, x in state.params.items() if name not in state.frozen]
    return held_bytes((state, gradients, other.params if other else {}))


def by_policy(
    settings: Settings, chosen: ModelChoice, batch: AnyBatch, mesh: parallel.Mesh
) -> Iterator[tuple[Remat, Needs]]:
    """Each policy for all blocks, with what it needs."""
    tracer = _Tracer(settings, chosen, batch, mesh)

    def needs(group: list[Remat]) -> list[Any]:
        traced, found = tracer.trace(Mix(OFFLOADING.get(group[0], group[0]))), []
        for policy in group:
            if policy in OFFLOADING:
                add_offloading(traced)
            found.append(tracer.needs(traced))
        return found

    # A policy shares its trace with the one after it, which adds offloading.
    chosen_policies = policies(settings.device != "cpu") if settings.remat == "auto" else [settings.remat]
    groups = [list(group) for _, group in itertools.groupby(chosen_policies, lambda x: OFFLOADING.get(x, x))]
    for group, found in zip(groups, side_by_side(needs, groups), strict=True):
        for policy, (*sizes, sent) in zip(group, cast(Any, found), strict=True):  # a fork answers with plain lists
            yield policy, Needs._make([*sizes, {axis: Traffic(*x) for axis, x in sent.items()}])


class Mixes:
    """Estimates for the search that `--remat auto` makes. `table` has those that are known."""

    def __init__(
        self,
        settings: Settings,
        chosen: ModelChoice,
        batch: AnyBatch,
        mesh: parallel.Mesh,
        table: dict[Remat, Needs],
    ) -> None:
        self._tracer = functools.partial(_Tracer, settings, chosen, batch, mesh)
        self._layers, self._uncut = chosen.model.config.layers, self._tracer()
        self._known = {Mix(OFFLOADING.get(name, name), ENDLESS * (name in OFFLOADING)): x for name, x in table.items()}
        limit = ENDLESS if settings.host_memory_limit is None else int(min(settings.host_memory_limit * GIB, ENDLESS))
        room = limit if limit == ENDLESS else max(limit - self._uncut.held_on_host, 0)
        self.room_on_host = room * (settings.device != "cpu")

    def estimate(self, mix: Mix) -> Estimate:
        return Estimate(self.needs(mix).device, self.needs(mix).pinned, self._layers)

    def needs(self, mix: Mix) -> Needs:
        if mix not in self._known:
            self._known[mix] = self._with_reruns(mix) if mix.rerun else self._traced(mix)
        return self._known[mix]

    def _with_reruns(self, mix: Mix) -> Needs:
        """An input that is made again takes the device's memory as one that is offloaded does."""
        whole, inputs = self.needs(Mix(mix.policy, ENDLESS)), self._layers - 1
        if mix.host >= whole.pinned:
            return whole
        each = -(-whole.pinned // inputs)
        covered = mix.host // each + inputs // 2
        needs = whole if covered >= inputs else self.needs(Mix(mix.policy, covered * each))
        return needs._replace(pinned=mix.host // each * each)

    def _traced(self, mix: Mix) -> Needs:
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
