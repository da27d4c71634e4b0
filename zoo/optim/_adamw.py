"""Adam with decoupled weight decay (Loshchilov and Hutter, arXiv:1711.05101)."""

import math
from typing import Any

import torch
from torch import Tensor

from layers._core import differentiating
from zoo.optim import _base as base
from zoo.optim._base import Optimizer, Params, Selector
from zoo.optim._rates import with_rates
from zoo.optim._schedules import LearningRate, check_rate, rate_at


def adamw(
    lr: LearningRate,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    decay: Selector | None = None,
) -> Optimizer:
    """AdamW, with the defaults and the numbers of `torch.optim.AdamW`.

    `lr` is a number or a schedule. `decay(name, p)` says which parameters decay; by default all do.

    >>> optimizer, params = adamw(0.1, decay=lambda name, p: p.ndim > 1), {"bias": torch.ones(2)}
    >>> updates, state = optimizer.update({"bias": torch.tensor([5.0, -2.0])}, optimizer.init(params), params)
    >>> updates, state["step"]
    ({'bias': tensor([-0.1000,  0.1000])}, tensor(1))
    """
    beta1, beta2 = betas
    check_rate(lr)
    base.check_range("betas[0]", beta1, below=1)
    base.check_range("betas[1]", beta2, below=1)
    base.check_range("eps", eps)
    base.check_decay(weight_decay, decay)

    def init(params: Params) -> dict[str, Any]:
        return {"step": base.zero_step(params), "mean": base.zero_moments(params), "square": base.zero_moments(params)}

    def scalars(step: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        # Both bias corrections are folded into scalars, which spares each parameter two operations.
        rate, count = -rate_at(lr, step, dtype), (step + 1).to(dtype)
        root = _correction(beta2, count).sqrt()
        return rate * root / _correction(beta1, count), eps * root, rate * weight_decay

    def update(grads: Params, state: dict[str, Any], params: Params) -> tuple[Params, dict[str, Any]]:
        base.check_state("adamw", state, {"step", "mean", "square"})
        base.check_alike(params, grads=grads, state=state["mean"])
        updates, mean, square, shared = {}, {}, {}, {}
        guard_root = differentiating()  # the slope of sqrt at 0 would turn every unused weight into NaN
        with base.untracked():
            for name in sorted(params):
                dtype = state["mean"][name].dtype
                if dtype not in shared:
                    shared[dtype] = scalars(state["step"], dtype)
                size, floor, shrink = shared[dtype]
                g, p = grads[name].to(dtype), params[name]
                mean[name] = m = torch.lerp(state["mean"][name], g, 1 - beta1)
                square[name] = v = torch.lerp(state["square"][name], g * g, 1 - beta2)
                root = (v.clamp_min(torch.finfo(dtype).tiny) if guard_root else v).sqrt()
                updates[name] = m / (root + floor) * size
                if weight_decay and (decay is None or decay(name, p)):
                    updates[name] = torch.addcmul(updates[name], p.to(dtype), shrink)
        return updates, {"step": state["step"] + 1, "mean": mean, "square": square}

    return Optimizer(init, with_rates(update, lambda state: [(lr, state["step"])]))


def _correction(beta: float, count: Tensor) -> Tensor:
    """1 − beta ** count, by expm1. The plain subtraction would keep four digits in float32 in the first steps."""
    return -torch.expm1(count * math.log(beta)) if beta else torch.ones_like(count)
