"""Forward, backward, collectives and optimizer, as one compiled function."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

import parallel
from layers._nn.weights import Params
from layers._torch.trees import tree_flatten_with_path, tree_leaves, tree_map, tree_map_only, tree_unflatten
from layers._transforms.regions import Remat
from parallel._sharding.mesh import as_mesh
from parallel._sharding.sharded import placed_like
from parallel._torch.dtensor import is_dtensor
from zoo._models.losses import next_token_loss
from zoo._models.model import Model, Precision, as_model
from zoo._training.state import TrainState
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
    remat: Remat | None = None,
    precision: Precision | None = None,
    accumulate: int = 1,
    donate: bool = False,
    compile: bool | Literal["trace"] = True,
) -> "TrainStep":
    """`step(state, batch) -> (state, metrics)`, compiled once for each shape of batch.

    The metrics are tensors: "loss", "grad_norm" (before the optimizer), "count" (of targets), and the loss's own.

    Args:
        loss: `loss(model, params, batch, *, mesh, seed) -> (sum, count, metrics)`, for a batch that is any pytree.
            The step minimises sum / count. `params` are whole tensors, and `seed` is an int64 tensor [] that is new
            for each step and each part. Each metric is a sum too, and is reported divided by the count.
        remat: "none", "keep_attention" or "full"; by default, the model's.
        precision: of matrix products. By default the model's, or else bfloat16 on a GPU.
        accumulate: run the batch in this many parts, cut along its first dimension, to save memory.
        donate: write the new state over the old one, which then raises if used.
        compile: False runs eagerly. "trace" runs the traced graph on torch's own kernels, which needs no compiler.

    >>> model, optimizer = Model(preset("tiny")), optim.adamw(1e-3)
    >>> step = train_step(model, optimizer, compile=False)
    >>> state, metrics = step(TrainState.create(model.init(), optimizer), Batch.from_tokens(torch.arange(64)))
    >>> sorted(metrics)
    ['count', 'grad_norm', 'loss']
    """
    if not isinstance(accumulate, int) or accumulate < 1:
        raise ValueError(f"accumulate must be a positive whole number, got {accumulate!r}.")
    if compile not in (True, False, "trace"):
        raise ValueError(f'compile must be True, False or "trace", got {compile!r}.')
    options = {name: value for name, value in (("remat", remat), ("precision", precision)) if value is not None}
    model = as_model(model).with_options(**options)
    on_gpu = model if model._options["precision"] else model.with_options(precision="bfloat16")
    mesh = None if mesh is None else as_mesh(mesh)
    step = functools.partial(_step, model, on_gpu, optimizer, mesh, loss or next_token_loss, accumulate)
    return TrainStep(step, donate, compile)


class TrainStep:
    def __init__(self, step: Callable[..., tuple[TrainState, Metrics]], donate: bool, compile: bool | str) -> None:
        self._donate, self._eager = donate, None if compile else step
        self._jitted = parallel.jit(step, donate=0 if donate else (), inductor=compile is True)

    @property
    def compiles(self) -> int:
        """How many executables have been made."""
        return self._jitted.compiles

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        if not isinstance(state, TrainState):
            raise TypeError(f"A step takes (state, batch), with a zoo.TrainState first, got {type(state).__name__}.")
        device = state.step.device
        batch = tree_map_only(Tensor, lambda x: x.to(device, non_blocking=x.is_cpu).contiguous(), batch)
        # Without this, a tensor that requires grad would make `jit` run the step eagerly and chain the steps' graphs.
        with torch.no_grad():
            new, metrics = (self._eager or self._jitted)(state, batch)
            if self._eager and self._donate:
                new = tree_map(lambda old, x: old.detach().copy_(x), state, new)
        if self._donate:
            state._give_up()
        return new, metrics


def _step(
    model: Model, on_gpu: Model, optimizer: Optimizer, mesh: Any, loss: Loss, parts: int, state: TrainState, batch: Any
) -> tuple[TrainState, Metrics]:
    params = state.params
    model = on_gpu if any(x.is_cuda for x in params.values()) else model

    def objective(whole: Params, part: Any, seed: Tensor) -> tuple[Tensor, Any]:
        total, count, metrics = _checked(loss(model, whole, part, mesh=mesh, seed=seed))
        # With one part, dividing here spares a pass over every gradient.
        return total / _or_one(count) if parts == 1 else total, {"loss": total, "count": count, **metrics}

    # Under `jit` this is no more than a promise: each weight is gathered when a block needs it.
    whole = parallel.gather(params)
    grads: Params = {}
    sums: Metrics = {}
    for number, part in enumerate(_split(batch, parts)):
        more, more_sums = torch.func.grad(objective, has_aux=True)(whole, part, _mix(state.seed, state.step * parts + number))
        more = {name: placed_like(more[name], params[name]) for name in params}
        grads, sums = (tree_map(torch.add, (grads, sums), (more, more_sums)) if number else (more, more_sums))
    count = sums.pop("count")
    if parts > 1:
        grads = {name: g / _or_one(count) for name, g in grads.items()}
    metrics = {name: x / _or_one(count) for name, x in sums.items()} | {"grad_norm": global_norm(grads), "count": count}

    updates, opt_state = optimizer.update(grads, state.opt_state, params)
    new = state.replace(params=apply_updates(params, updates), opt_state=opt_state, step=state.step + 1)
    if any(map(is_dtensor, params.values())):  # an optimizer may have gathered a matrix
        new = _placed_like(new, state)
    return new, parallel.gather(metrics)


def _placed_like(new: Any, old: Any) -> Any:
    """Match by name, since an optimizer may build its dicts in any order."""
    before = dict(tree_flatten_with_path(old)[0])
    leaves, structure = tree_flatten_with_path(new)
    return tree_unflatten([placed_like(x, before.get(path)) for path, x in leaves], structure)


def _checked(result: Any) -> tuple[Tensor, Tensor, Metrics]:
    shaped = isinstance(result, tuple) and len(result) == 3 and isinstance(result[2], dict)
    if not shaped or not isinstance(result[0], Tensor) or result[0].dim() or getattr(result[1], "ndim", 0):
        raise TypeError("A loss must return (sum, count, metrics): a scalar tensor, a number or scalar tensor, and a dict.")
    total, count, metrics = result
    if taken := [name for name in metrics if name in _OWN_METRICS]:
        raise ValueError(f"The step reports {taken[0]!r} itself. Give the loss's metric another name.")
    count, *values = (x if isinstance(x, Tensor) else torch.full((), x, device=total.device) for x in (count, *metrics.values()))
    return total, count.detach(), dict(zip(metrics, values, strict=True))


def _or_one(count: Tensor) -> Tensor:
    return torch.where(count == 0, 1, count)


def _split(batch: Any, parts: int) -> list[Any]:
    if parts == 1:
        return [batch]
    rows = {x.shape[0] if x.dim() else None for x in tree_leaves(batch) if isinstance(x, Tensor)}
    if len(rows) != 1 or None in rows or next(iter(rows)) % parts or getattr(getattr(batch, "tokens", None), "ndim", 2) < 2:
        shapes = [tuple(x.shape) for x in tree_leaves(batch) if isinstance(x, Tensor)]
        raise ValueError(f"accumulate={parts} needs one number of rows in every tensor, a multiple of {parts}, got {shapes}.")
    return [tree_map_only(Tensor, lambda x, i=i: x.unflatten(0, (parts, -1))[i], batch) for i in range(parts)]


def _mix(seed: Tensor, counter: Tensor) -> Tensor:
    """A 31-bit hash of both, so that runs with neighbouring seeds do not share their steps' seeds. Nothing overflows."""
    x = torch.zeros_like(seed)
    for word in (seed, seed >> 31, counter, counter >> 31):
        x = ((x ^ word) & 0x7FFFFFFF) * 0x45D9F3B + 1 & 0x7FFFFFFF
        x = x ^ (x >> 15)
    return x
