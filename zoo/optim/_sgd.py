"""Stochastic gradient descent."""

from typing import Any

import torch

from zoo._errors import InputError
from zoo.optim import _base as base
from zoo.optim._base import Optimizer, Params, Selector
from zoo.optim._rates import with_rates
from zoo.optim._schedules import LearningRate, check_rate, rate_at
from zoo.optim._storage import Storage


def sgd(
    lr: LearningRate,
    *,
    momentum: float = 0.0,
    nesterov: bool = False,
    weight_decay: float = 0.0,
    decay: Selector | None = None,
    moment_dtype: torch.dtype | None = None,
    compensate: bool = False,
    offload: bool = False,
    seed: int = 0,
) -> Optimizer:
    """SGD, with the defaults and the numbers of `torch.optim.SGD`: weight decay is added to the gradient.

    `lr` is a number or a schedule. `decay(name, p)` says which parameters decay; by default all do. The last four
    options are as for `adamw`.

    >>> optimizer, params = sgd(0.5, momentum=0.9), {"w": torch.ones(2)}
    >>> optimizer.update({"w": torch.tensor([1.0, -2.0])}, optimizer.init(params), params)[0]
    {'w': tensor([-0.5000,  1.0000])}
    """
    check_rate(lr)
    base.check_range("momentum", momentum)
    base.check_decay(weight_decay, decay)
    if nesterov and not momentum:
        raise InputError("nesterov=True needs a momentum, such as momentum=0.9.")
    storage = Storage("sgd", ("velocity",) if momentum else (), moment_dtype, compensate, offload, seed)

    def update(grads: Params, state: dict[str, Any], params: Params) -> tuple[Params, dict[str, Any]]:
        stored = storage.open(grads, state, params)
        updates, size = {}, {}
        with base.untracked():
            for name in sorted(params):
                g, p = base.widen(grads[name]), params[name]
                if weight_decay and (decay is None or decay(name, p)):
                    g = torch.add(g, p, alpha=weight_decay)
                if momentum:
                    old = stored.read("velocity", name)
                    stored.write("velocity", name, v := torch.add(g.to(old.dtype), old, alpha=momentum))
                    g = torch.add(g, v, alpha=momentum) if nesterov else v
                if g.dtype not in size:
                    size[g.dtype] = -rate_at(lr, state["step"], g.dtype)
                updates[name] = stored.finished(name, g * size[g.dtype])
        return updates, stored.state()

    return Optimizer(storage.init, with_rates(update, lambda state: [(lr, state["step"])]))
