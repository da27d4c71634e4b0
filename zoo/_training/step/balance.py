"""Balancing experts without a loss (Wang et al., arXiv:2408.15664): each step moves their biases against the load."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

import parallel
from layers import Experts
from layers._core import BIAS, Params, at_least_float32, is_balancing_bias
from parallel._internal import placed_like
from zoo._errors import InputError


def biases_in(names: Collection[str]) -> list[str]:
    return sorted(name for name in names if is_balancing_bias(name, names))


def balanced(module: nn.Module, biases: Params, loads: Params) -> Params:
    """The `biases` [experts] that move, after a step in which `loads` [experts] tokens chose each expert."""
    layers = {f"{path}.{BIAS}".lstrip("."): x for path, x in module.named_modules() if isinstance(x, Experts)}
    new = {}
    for name, bias in biases.items():
        if (routing := getattr(layers.get(name), "routing", None)) is None:
            raise InputError(f"{name} is no balancing bias of the step's model, so it has no rate. Freeze it.")
        if routing.bias_rate:
            load = _checked(name, bias, loads.get(name))
            # The sign of mean - load. With no division, whole numbers compare exactly.
            direction = (load.sum() - len(load) * load).sign().to(bias.dtype)
            new[name] = placed_like(parallel.gather(bias) + routing.bias_rate * direction, bias)
    return new


def _checked(name: str, bias: Tensor, load: Tensor | None) -> Tensor:
    if bias.dtype != at_least_float32(bias.dtype):
        raise InputError(f"{name} is {bias.dtype}, which would lose its small steps. Keep it in float32.")
    if load is None:
        raise InputError(
            f"{name} follows the load of its experts, but the loss does not report that. A loss of your own must pass "
            f"on the metrics of zoo.next_token_loss, and a module of your own set context.aux[{name!r}] = load[0]. "
            f'To keep the bias fixed instead, create the state with freeze="*{BIAS}", or set bias_rate=0.'
        )
    if load.shape != bias.shape:
        raise InputError(
            f"The load for {name} must be the tokens that chose each expert, load[0] of shape {list(bias.shape)}; "
            f"got {list(load.shape)}."
        )
    return load


def imbalance(loads: Params) -> Tensor:
    """How far a layer's busiest expert is above the mean load, as a share of it; the mean [] over the layers."""
    each = [x.float() for x in loads.values()]
    return torch.stack([(x.max() - x.mean()) / x.mean().clamp(min=1e-30) for x in each]).mean()
