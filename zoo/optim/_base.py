"""What an optimizer is, and the rules that all of them share."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._core import Params, at_least_float32, at_trace_time, differentiating
from parallel._internal import as_rows_of, first_row, local_rows
from zoo._errors import InputError
from zoo.optim._rates import Rates, rates_of, with_rates
from zoo.optim._rounding import HALVES, hashed, noise_for, random_bits, rounded

Selector = Callable[[str, Tensor], bool]


class Optimizer(NamedTuple):
    """Two pure functions: `init(params) -> state` and `update(grads, state, params) -> (updates, state)`.

    >>> halve = Optimizer(lambda params: {}, lambda grads, state, params: ({n: g / 2 for n, g in grads.items()}, state))
    >>> params = {"w": torch.ones(2)}
    >>> halve.update({"w": torch.ones(2)}, halve.init(params), params)
    ({'w': tensor([0.5000, 0.5000])}, {})
    """

    init: Callable[[Params], Any]
    update: Callable[[Params, Any, Params], tuple[Params, Any]]


def apply_updates(params: Params, updates: Params, *, seed: Tensor | int | None = None) -> Params:
    """`params + updates`, name by name, in the dtypes and the order of `params`.

    16-bit parameters need a `seed` that is new for each step, such as the step's number, as an int64 tensor []. They
    are then rounded stochastically, so that small updates count on average.

    >>> apply_updates({"w": torch.ones(2)}, {"w": torch.tensor([1.0, -1.0])})
    {'w': tensor([2., 0.])}
    """
    check_alike(params, updates=updates)
    short, key = [name for name, p in params.items() if p.dtype in HALVES], None
    if seed is not None:
        _check_seed(seed)
        key = hashed(torch.as_tensor(seed, device=params[short[0]].device)) if short else None
    elif short:
        _warn_of_lost_updates(short[0], str(params[short[0]].dtype))

    def one(name: str, p: Tensor) -> Tensor:
        if key is None or p.dtype not in HALVES:
            return (p + updates[name]).to(p.dtype)
        total = local_rows(p.float() + updates[name].float(), p)
        noise = noise_for("weight", random_bits(key, name, total.shape, first_row(p)))
        return as_rows_of(p, rounded(total, p.dtype, noise))

    with untracked():
        return {name: one(name, p) for name, p in params.items()}


def _check_seed(seed: Any) -> None:
    if isinstance(seed, Tensor) and (seed.dim() or seed.dtype != torch.int64):
        raise InputError(f"seed must be an int64 tensor [], got {seed.dtype} {list(seed.shape)}.")
    if not isinstance(seed, Tensor) and (type(seed) is not int or not -(2**63) <= seed < 2**63):
        raise InputError(f"seed must be an int64 tensor [] or a whole number that fits one, got {seed!r}.")


@at_trace_time
def _warn_of_lost_updates(name: str, dtype: str) -> None:
    warnings.warn(
        f"{name!r} is {dtype}, and rounding to the nearest value loses its small updates. Pass apply_updates a seed= "
        "that is new for each step, which rounds stochastically, or keep the parameters in float32.",
        stacklevel=3,
    )


def _compensates(state: Any) -> bool:
    if isinstance(state, dict):
        return {"step", "remainder"} <= state.keys() or any(map(_compensates, state.values()))
    return isinstance(state, tuple | list) and any(map(_compensates, state))


def chain(*optimizers: Optimizer) -> Optimizer:
    """Run optimizers in order, each on the updates of the one before. The state is a tuple of their states.

    >>> from zoo.optim import clip_by_global_norm, sgd
    >>> optimizer, params = chain(clip_by_global_norm(1.0), sgd(0.1)), {"w": torch.zeros(2)}
    >>> optimizer.update({"w": torch.tensor([3.0, 4.0])}, optimizer.init(params), params)[0]
    {'w': tensor([-0.0600, -0.0800])}
    """
    if not optimizers or not all(hasattr(o, "init") and hasattr(o, "update") for o in optimizers):
        raise InputError(
            "chain takes one or more optimizers as separate arguments, as in chain(clip_by_global_norm(1.0), "
            f"adamw(3e-4)); got {[type(o).__name__ for o in optimizers]}."
        )

    def init(params: Params) -> tuple:
        states = tuple(optimizer.init(params) for optimizer in optimizers)
        if _compensates(states[:-1]):
            raise InputError(
                "An optimizer with compensate=True must be the last of its chain: its updates take each weight exactly "
                "to the next value, and changing them would lose part of the sum. Move the others before it."
            )
        return states

    def update(grads: Params, state: tuple, params: Params) -> tuple[Params, tuple]:
        if not isinstance(state, tuple | list) or len(state) != len(optimizers):
            raise InputError(f"A chain of {len(optimizers)} needs a tuple of as many states. Make it with its `init`.")
        states = []
        for optimizer, own in zip(optimizers, state, strict=True):
            grads, own = optimizer.update(grads, own, params)
            states.append(own)
        return grads, tuple(states)

    def rates(state: tuple) -> Rates:
        return [rate for optimizer, own in zip(optimizers, state, strict=True) for rate in rates_of(optimizer, own)]

    return Optimizer(init, with_rates(update, rates))


def untracked() -> torch.set_grad_enabled:
    """Hide a step from `.backward()`, whose graph would grow with every step, but not from `torch.func.grad`."""
    return torch.set_grad_enabled(torch.is_grad_enabled() and differentiating())


def widen(x: Tensor) -> Tensor:
    return x.to(at_least_float32(x.dtype))


def zero_step(params: Params) -> Tensor:
    """The step count [] of a fresh state: a plain tensor, even beside sharded parameters."""
    if not isinstance(params, Mapping) or not params:
        raise InputError("params must be a flat dict from names to tensors, with at least one entry.")
    for name, p in params.items():
        if not isinstance(p, Tensor) or not p.is_floating_point():
            found = p.dtype if isinstance(p, Tensor) else type(p).__name__
            raise InputError(f"params must be a flat dict of floating-point tensors, but {name!r} is {found}.")
    return torch.zeros((), dtype=torch.int64, device=params[min(params)].device)


def check_alike(params: Params, **trees: Params) -> None:
    """Each tree must have the names and shapes of `params`: broadcasting would hide a wrong shape."""
    for what, tree in trees.items():
        if tree.keys() != params.keys():
            missing, surplus = sorted(params.keys() - tree.keys()), sorted(tree.keys() - params.keys())
            raise InputError(f"{what} must have the names of params. Missing: {missing}. Not in params: {surplus}.")
        for name, p in params.items():
            if not isinstance(x := tree[name], Tensor) or x.shape != p.shape:
                found = f"has shape {list(x.shape)}" if isinstance(x, Tensor) else f"is {type(x).__name__}"
                raise InputError(f"{what}[{name!r}] {found}; it must be a tensor of shape {list(p.shape)}.")


def check_state(optimizer: str, state: Any, keys: set[str]) -> None:
    if not isinstance(state, Mapping) or state.keys() != keys:
        raise InputError(f"This {optimizer} needs a state with the keys {sorted(keys)}. Make it with its `init`.")


def check_range(name: str, value: float, below: float = math.inf) -> None:
    if not isinstance(value, int | float) or not 0 <= value < below:
        limit = "finite" if below == math.inf else f"below {below}"
        raise InputError(f"{name} must be a number that is at least 0 and {limit}, got {value!r}.")


def check_decay(weight_decay: float, decay: Selector | None) -> None:
    check_range("weight_decay", weight_decay)
    if decay is not None and not callable(decay):
        raise InputError(
            f"decay chooses parameters, as in `decay=lambda name, p: p.ndim > 1`; got {decay!r}. "
            "The strength is `weight_decay`."
        )
