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
from zoo.optim._storage import Storage


def adamw(
    lr: LearningRate,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    decay: Selector | None = None,
    moment_dtype: torch.dtype | None = None,
    compensate: bool = False,
    offload: bool = False,
    seed: int = 0,
) -> Optimizer:
    """AdamW, with the defaults and the numbers of `torch.optim.AdamW`.

    `lr` is a number or a schedule. `decay(name, p)` says which parameters decay; by default all do.

    Args:
        moment_dtype: in which the moments are stored: torch.bfloat16, or torch.int8 for blocks of 8-bit codes. The
            arithmetic is in float32 at least.
        compensate: keep a further byte of each bfloat16 parameter, so that the noise of rounding builds up far more
            slowly. The optimizer must then be the last of its chain.
        offload: keep the state in the host's memory between steps.
        seed: for the stochastic rounding of the state.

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
    storage = Storage("adamw", ("mean", "square"), moment_dtype, compensate, offload, seed)

    def scalars(step: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        # Both bias corrections are folded into scalars, which spares each parameter two operations.
        rate, count = -rate_at(lr, step, dtype), (step + 1).to(dtype)
        root = _correction(beta2, count).sqrt()
        return rate * root / _correction(beta1, count), eps * root, rate * weight_decay

    def update(grads: Params, state: dict[str, Any], params: Params) -> tuple[Params, dict[str, Any]]:
        stored = storage.open(grads, state, params)
        updates, shared = {}, {}
        guard_root = differentiating()  # the slope of sqrt at 0 would turn every unused weight into NaN
        with base.untracked():
            for name in sorted(params):
                m, v = stored.read("mean", name), stored.read("square", name)
                if (dtype := m.dtype) not in shared:
                    shared[dtype] = scalars(state["step"], dtype)
                size, floor, shrink = shared[dtype]
                g, p = grads[name].to(dtype), params[name]
                m, v = torch.lerp(m, g, 1 - beta1), torch.lerp(v, g * g, 1 - beta2)
                stored.write("mean", name, m)
                stored.write("square", name, v)
                root = (v.clamp_min(torch.finfo(dtype).tiny) if guard_root else v).sqrt()
                change = m / (root + floor) * size
                if weight_decay and (decay is None or decay(name, p)):
                    change = torch.addcmul(change, p.to(dtype), shrink)
                updates[name] = stored.finished(name, change)
        return updates, stored.state()

    return Optimizer(storage.init, with_rates(update, lambda state: [(lr, state["step"])]))


def _correction(beta: float, count: Tensor) -> Tensor:
    """1 − beta ** count, by expm1. The plain subtraction would keep four digits in float32 in the first steps."""
    return -torch.expm1(count * math.log(beta)) if beta else torch.ones_like(count)
