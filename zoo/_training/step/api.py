"""Forward, backward, collectives and optimizer, as one compiled function."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor, nn

import parallel
from layers import random
from layers._core import (
    COMPILER,
    OFFLOADING,
    Mix,
    Params,
    Remat,
    lift,
    replace,
    select,
    tree_flatten,
    tree_flatten_with_path,
    tree_map_only,
    tree_unflatten,
)
from parallel import Mesh
from parallel._internal import (
    as_mesh,
    is_dtensor,
    naming_lost_ranks,
    placed_like,
    refuse_idle_check,
    refuse_shared,
    summed,
)
from zoo._errors import warn
from zoo._models.dropout import check_dropout
from zoo._models.losses import AnyBatch, next_token_loss
from zoo._models.matrices import has_no_gradient
from zoo._models.model import Model, Precision, as_model
from zoo._training.checkpoint.identity import model_identity
from zoo._training.step.balance import balanced, biases_in, imbalance
from zoo._training.step.fitted import Fitted, Limits
from zoo._training.step.lean import check_grad_dtype, kept_in, new_or_old
from zoo._training.step.memory import advising
from zoo._training.step.offloading import HostCheck
from zoo._training.step.state import TrainState
from zoo.optim import Optimizer, apply_updates, global_norm

Metrics = dict[str, Tensor]
Loss = Callable[..., tuple[Tensor, Tensor | int | float, Metrics]]

_OWN_METRICS = "loss", "grad_norm", "count"


def train_step(
    model: Model | nn.Module,
    optimizer: Optimizer,
    mesh: Any = None,
    *,
    loss: Loss | None = None,
    remat: Remat | Literal["auto"] | None = None,
    memory_limit: float | None = None,
    precision: Precision | None = None,
    accumulate: int = 1,
    donate: bool = False,
    compile: bool | Literal["trace"] = True,
    check: bool = False,
    host_memory_limit: float | None = None,
    grad_dtype: torch.dtype | None = None,
    dropout: float = 0.0,
    lora_dropout: float = 0.0,
) -> "TrainStep":
    """`step(state, batch) -> (state, metrics)`, compiled once for each shape of batch.

    The metrics are tensors: "loss", "grad_norm" (before the optimizer), "count" (of targets), and the loss's own.
    If the loss or that norm is not finite, the parameters and the optimizer's state stay as they were. `state.step`
    counts the batch all the same. Experts with a balancing bias add "imbalance": by what share the busiest expert's
    load is above the mean, on average over the layers.

    Args:
        loss: `loss(model, params, batch, *, mesh, seed) -> (sum, count, metrics)`, for a batch that is any pytree.
            The step minimises sum / count. `params` are whole tensors, and `seed` is an int64 tensor [] that is new
            for each step and each part. Each metric is a sum too, and is reported divided by the count.
        remat: "none", "keep_attention", "keep_attention_offload", "full" or "offload"; by default, the model's.
            "auto" recomputes and offloads, for each shape of batch, only as many blocks as it must to fit.
        memory_limit: for "auto", in GiB on each rank. By default most of the device's memory.
        host_memory_limit: likewise, for what a GPU's step keeps on the host. With 0, "auto" offloads nothing.
            A policy that offloads is refused if it needs more.
        precision: of matrix products. By default the model's, or else bfloat16 on a GPU.
        accumulate: run the batch in this many parts, cut along its first dimension, to save memory.
        donate: write the new state over the old one, which then raises if used.
        compile: False runs eagerly. "trace" runs the traced graph on torch's own kernels, which needs no compiler.
        check: compare each new executable's first step with torch's own kernels, as `parallel.jit` does.
        grad_dtype: in which gradients wait for the optimizer, and parts are added up. By default their parameter's.
        dropout: the rate for what each mixer and MLP adds to the residual stream, and for each `layers.Dropout`.
        lora_dropout: the rate for the input of each adapter, as in peft.

    >>> model, optimizer = Model(preset("tiny")), optim.adamw(1e-3)
    >>> step = train_step(model, optimizer, compile=False)
    >>> state, metrics = step(TrainState.create(model.init(), optimizer), Batch.from_tokens(torch.arange(64)))
    >>> sorted(metrics)
    ['count', 'grad_norm', 'loss']
    """
    if not isinstance(accumulate, int) or accumulate < 1:
        raise ValueError(f"accumulate must be a positive whole number, got {accumulate!r}.")
    if memory_limit is not None and (remat != "auto" or not memory_limit > 0):
        raise ValueError(f'memory_limit must be positive and needs remat="auto", got {memory_limit} and {remat!r}.')
    offloads = (remat or as_model(model)._options["remat"]) in OFFLOADING
    if host_memory_limit is not None and (not (remat == "auto" or offloads) or not host_memory_limit >= 0):
        raise ValueError(
            f'host_memory_limit must be 0 or more and needs remat="auto" or offloading, got {host_memory_limit}.'
        )
    if remat == "auto" and not compile:
        raise ValueError('remat="auto" measures the traced step. Use compile=True or "trace", or name a policy.')
    refuse_idle_check(check, compile)
    check_grad_dtype(grad_dtype)
    model = as_model(model) if precision is None else as_model(model).with_options(precision=precision)
    mesh = None if mesh is None else as_mesh(mesh)
    check_dropout(model._module, *(rates := (dropout, lora_dropout)))

    def recipe(policy: Remat | None) -> Recipe:
        own = model if policy is None else model.with_options(remat=policy)
        return Recipe(own, for_gpu(own), optimizer, mesh, loss or next_token_loss, accumulate, grad_dtype, rates)

    def step(policy: Remat | Mix | None) -> Any:
        chosen = recipe(policy.policy)._replace(mix=policy) if isinstance(policy, Mix) else recipe(policy)
        eager = functools.partial(_step, chosen)
        return parallel.jit(eager, donate=0 if donate else (), compile=compile, check=check) if compile else eager

    base, limits = recipe(None), Limits(memory_limit, host_memory_limit)
    run: Any = Fitted(step, limits, mesh, base, base.facts(compile, donate)) if remat == "auto" else step(remat)
    host = HostCheck(run, host_memory_limit, mesh) if offloads and compile else None
    return TrainStep(base, run, donate, compile, check, host)


def for_gpu(model: Model) -> Model:
    return model if model._options["precision"] else model.with_options(precision="bfloat16")


class Recipe(NamedTuple):
    model: Model
    on_gpu: Model
    optimizer: Optimizer
    mesh: Mesh | None
    loss: Loss
    parts: int
    grad_dtype: torch.dtype | None
    dropout: tuple[float, float]  # the residual stream's rate, and the adapters'
    mix: Mix | None = None

    def facts(self, *more: Any) -> str:
        """Enough to tell most steps apart between processes."""
        loss = getattr(self.loss, "__qualname__", type(self.loss).__name__)
        more += self.dropout * any(self.dropout)
        return repr((model_identity(self.model), self.model._options, loss, self.parts, self.grad_dtype, *more))

    def model_for(self, params: Params, seed: Tensor | None) -> Model:
        """Without a seed it has no dropout."""
        model = self.on_gpu if any(x.is_cuda for x in params.values()) else self.model
        if seed is None or not any(self.dropout):
            return model
        # A number that a loss would not fold into the seed for its own draws.
        return model.with_dropout(random.fold_in(seed, -(2**63)), self.dropout[0], lora_dropout=self.dropout[1])

    def sums(self, whole: Params, part: Any, seed: Tensor, training: bool = True) -> Metrics:
        if self.mix and (compiler := COMPILER.get()):
            compiler.follow(self.mix)
        model = self.model_for(whole, seed if training else None)
        total, count, metrics = _checked(self.loss(model, whole, part, mesh=self.mesh, seed=seed))
        return {"loss": total, "count": count, **metrics}


class TrainStep:
    """What `train_step` returns."""

    _draws_its_batches = False

    def __init__(
        self,
        recipe: Recipe,
        step: Any,
        donate: bool,
        compile: bool | Literal["trace"],
        check: bool,
        host: HostCheck | None = None,
    ) -> None:
        self._model, self._mesh, self._donate, self._compile = recipe.model, recipe.mesh, donate, compile
        self._step, self._optimizer, self._check_host = step, recipe.optimizer, host
        self._check_inputs = getattr(recipe.loss, "_check_on_host", lambda state, batch: None)
        self._main_metric = getattr(recipe.loss, "_without_extras", "cross_entropy")
        self._evaluate: Any = parallel.jit(
            lambda state, batch: recipe.sums(parallel.gather(state.params), batch, state.seed, training=False),
            compile=compile,
            check=check,
        )

    @property
    def compiles(self) -> int:
        """How many executables of the step have been made."""
        return self._step.compiles if self._compile else 0

    @property
    def reasons(self) -> tuple[str, ...]:
        """Why each was made, as `parallel.jit` tells it."""
        return self._step.reasons if self._compile else ()

    def _identity(self) -> dict[str, Any]:
        return model_identity(self._model)

    # Without no_grad, a tensor that requires grad would make `jit` run eagerly and chain the steps' graphs.
    @torch.no_grad()
    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        """The state after one step on `batch`, and the metrics of the step."""
        given, batch = batch, _beside(state, batch)
        self._check_inputs(state, given)
        if self._donate and not self._compile:  # `jit` does this for a traced step
            refuse_shared(lift(state).tensors, lift((self._step, batch)).tensors)
        with naming_lost_ranks(self._mesh), advising():
            if self._check_host:
                self._check_host(state, batch)
            new, metrics = self._step(state, batch)
        if self._donate:
            if not self._compile:
                new = _match(lambda x, old: x if old is None else old.detach().copy_(x), new, state)
            state._give_up()
        return new, metrics

    @overload
    def evaluate(self, state: TrainState, batches: Iterable[Any]) -> float: ...

    @overload
    def evaluate(self, state: TrainState, batches: Iterable[Any], *, return_metrics: bool) -> Any: ...

    @torch.no_grad()
    def evaluate(self, state: TrainState, batches: Iterable[Any], *, return_metrics: bool = False) -> Any:
        """The loss over all the batches together, without training on them.

        Where the loss reports a "cross_entropy", as the default does for experts, it is that part alone, and
        `dpo_loss` and `distillation_loss` leave out the balancing loss likewise. With `return_metrics` the result is a
        pair, with a dict of the loss's own metrics, each divided by the whole count.
        """
        total = count = 0.0
        own: dict[str, Tensor | None] = {}
        for batch in batches:
            with naming_lost_ranks(self._mesh):
                sums = self._evaluate(state, _beside(state, batch))
            total, count = total + float(sums.get(self._main_metric, sums["loss"])), count + float(sums["count"])
            for name, x in sums.items() if return_metrics else ():
                before = own.get(name, x.new_zeros(x.shape, device="cpu"))
                own[name] = before + x.cpu().double() if before is not None and before.shape == x.shape else None
        if not count:
            raise ValueError("There is nothing to evaluate: the batches hold no targets.")
        if uneven := [name for name, x in own.items() if x is None]:
            warn(f"The shape of {uneven[0]!r} differs between batches, so it has no sum over the held-out data.")
        hidden = *_OWN_METRICS, *biases_in(state.params)
        metrics = {name: x / count for name, x in own.items() if x is not None and name not in hidden}
        return (total / count, metrics) if return_metrics else total / count


def _beside(state: TrainState, batch: Any) -> Any:
    """The batch on the state's device, with the strides that the step was compiled for."""
    if not isinstance(state, TrainState):
        raise TypeError(f"A step takes (state, batch), with a zoo.TrainState first, got {type(state).__name__}.")
    return tree_map_only(Tensor, lambda x: x.to(state.step.device).contiguous(), batch)


def _step(recipe: Recipe, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
    parts, biases, params = recipe.parts, biases_in(state.params), trained_in(state)
    grads, sums = _gradients(recipe, state, params, batch)
    count, loads = sums.pop("count"), {name: sums.pop(name) for name in biases if name in sums}
    moved = balanced(recipe.model._module, {n: state.params[n] for n in biases if n not in state.frozen}, loads)
    if parts > 1:
        divisor = _or_one(count)
        grads = {name: g / divisor for name, g in grads.items()}
    metrics = {name: x / _or_one(count) for name, x in sums.items()} | {"grad_norm": global_norm(grads), "count": count}
    if loads and "imbalance" in metrics:
        raise ValueError("The step reports 'imbalance' itself. Give the loss's metric another name.")
    metrics = parallel.gather(metrics | ({"imbalance": imbalance(loads)} if loads else {}))
    return updated_state(recipe.optimizer, state, grads, metrics, moved), metrics


def trained_in(state: TrainState) -> Params:
    return {n: x for n, x in state.params.items() if n not in state.frozen and not has_no_gradient(n, state.params)}


def updated_state(
    optimizer: Optimizer, state: TrainState, grads: Params, metrics: Metrics, moved: Params
) -> TrainState:
    """The next state. `moved` are the new values of parameters that have no gradient."""
    params = trained_in(state)
    updates, opt_state = optimizer.update(grads, state.opt_state, params)
    updated = apply_updates(params, updates, seed=_mix(state.seed, ~state.step))  # no seed that a loss gets
    new = state.replace(params=state.params | updated | moved, opt_state=opt_state)
    if any(map(is_dtensor, params.values())):  # an optimizer may have gathered a matrix
        new = _match(placed_like, new, state)
    # Both are sums over all ranks, so the ranks agree. The choice fuses into the update of each weight.
    finite = metrics["loss"].isfinite() & metrics["grad_norm"].isfinite()
    return _match(functools.partial(_if, finite), new, state).replace(step=state.step + 1)


def _gradients(recipe: Recipe, state: TrainState, params: Params, batch: Any) -> tuple[Params, Metrics]:
    """The gradient for the trained `params`, and the loss's sums. With several parts, it is not yet divided."""
    parts = recipe.parts
    # An eager step gathers each weight once. Under `jit` each part does, when a block needs it.
    weights = state.params if COMPILER.get() else parallel.gather(state.params)

    def gradient(part: Any, seed: Tensor) -> tuple[Params, Metrics]:
        frozen = parallel.gather({name: x for name, x in weights.items() if name not in params})

        def objective(whole: Params) -> tuple[Tensor, Metrics]:
            sums = recipe.sums(weights | whole | frozen, part, seed)  # in the caller's order
            # With one part, dividing here spares a pass over every gradient.
            return sums["loss"] / _or_one(sums["count"]) if parts == 1 else sums["loss"], sums

        grads, sums = torch.func.grad(objective, has_aux=True)(parallel.gather({n: weights[n] for n in params}))
        # Sorted, so that no rank's order of names changes the order of the collectives.
        grads = params | {name: placed_like(grads[name], params[name]) for name in sorted(params)}
        return kept_in(recipe.grad_dtype, grads, parts), sums

    if parts == 1:
        return gradient(batch, _mix(state.seed, state.step))
    stacks, part_of = _split(batch, parts)
    seeds = _mix(state.seed, state.step * parts + torch.arange(parts, device=state.step.device))
    return summed(lambda rows: gradient(part_of(rows[1:]), rows[0]), [seeds, *stacks], "The loss")


def _if(finite: Tensor, new: Any, old: Any) -> Any:
    if new is old or not (isinstance(new, Tensor) and isinstance(old, Tensor)) or new.shape != old.shape:
        return new
    return new_or_old(finite, new, old)


def _match(f: Callable[[Any, Any], Any], new: Any, old: Any) -> Any:
    """f(leaf, the old leaf of that name or None). An optimizer may build its dicts in any order."""
    before = dict(tree_flatten_with_path(old)[0])
    leaves, structure = tree_flatten_with_path(new)
    return tree_unflatten([f(x, before.get(path)) for path, x in leaves], structure)


def _checked(result: Any) -> tuple[Tensor, Tensor, Metrics]:
    shaped = isinstance(result, tuple) and len(result) == 3 and isinstance(result[2], dict)
    if not shaped or not isinstance(result[0], Tensor) or result[0].dim() or getattr(result[1], "ndim", 0):
        raise TypeError(
            "A loss must return (sum, count, metrics): a scalar tensor, a number or scalar tensor, and a dict."
        )
    total, count, metrics = result
    if taken := [name for name in metrics if name in _OWN_METRICS]:
        raise ValueError(f"The step reports {taken[0]!r} itself. Give the loss's metric another name.")
    count, *values = (
        x if isinstance(x, Tensor) else torch.full((), x, device=total.device) for x in (count, *metrics.values())
    )
    return total, count.detach(), dict(zip(metrics, values, strict=True))


def _or_one(count: Tensor) -> Tensor:
    return torch.where(count == 0, 1, count)


def _split(batch: Any, parts: int) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Any]]:
    """The batch's tensors as [parts, rows, ...], and how to make a part from one row of each."""
    leaves, structure = tree_flatten(batch)
    is_tensor = [isinstance(x, Tensor) for x in leaves]
    shapes = [tuple(x.shape) for x in select(leaves, is_tensor)]
    rows = {shape[0] if shape else 1 for shape in shapes}
    if len(rows) != 1 or rows.pop() % parts or (isinstance(batch, AnyBatch) and batch.tokens.dim() < 2):
        raise ValueError(
            f"accumulate={parts} needs one number of rows in every tensor, a multiple of {parts}, got {shapes}."
        )
    others = replace(leaves, is_tensor, [None] * len(shapes))
    stacks = [x.unflatten(0, (parts, -1)) for x in select(leaves, is_tensor)]
    return stacks, lambda tensors: tree_unflatten(list(replace(others, is_tensor, tensors)), structure)


def _mix(seed: Tensor, counter: Tensor) -> Tensor:
    """A 31-bit hash of both, so that runs with neighbouring seeds share no step's seed. Nothing overflows."""
    x = torch.zeros_like(seed)
    for word in (seed, seed >> 31, counter, counter >> 31):
        x = ((x ^ word) & 0x7FFFFFFF) * 0x45D9F3B + 1 & 0x7FFFFFFF
        x = x ^ (x >> 15)
    return x
