"""Muon: momentum, with each matrix's update made nearly orthogonal.

It is from Jordan et al., kellerjordan.github.io/posts/muon, and `match_adamw` is the scaling of Liu et al.,
arXiv:2502.16982. On a mesh every rank orthogonalises every matrix, so that work does not shrink with more ranks.
"""

from typing import Any

import torch
from torch import Tensor

import parallel
from parallel._internal import placed_like
from zoo._errors import InputError
from zoo.optim import _base as base
from zoo.optim._base import Optimizer, Params
from zoo.optim._rates import with_rates
from zoo.optim._schedules import LearningRate, check_rate, rate_at
from zoo.optim._storage import Storage

_QUINTIC = 3.4445, -4.7750, 2.0315  # steep at zero, so that a few iterations lift small singular values near to one


def muon(
    lr: LearningRate,
    *,
    momentum: float = 0.95,
    nesterov: bool = True,
    weight_decay: float = 0.1,
    iterations: int = 5,
    match_adamw: bool = False,
    moment_dtype: torch.dtype | None = None,
    compensate: bool = False,
    offload: bool = False,
    seed: int = 0,
) -> Optimizer:
    """Muon, with the defaults and the numbers of `torch.optim.Muon`. It takes matrices only: see `partition`.

    With `match_adamw`, updates are about as large as AdamW's, so that its learning rate serves. The last four options
    are as for `adamw`.

    >>> optimizer, params = muon(1.0, weight_decay=0), {"w": torch.zeros(2, 2)}
    >>> updates, _ = optimizer.update({"w": torch.diag(torch.tensor([90.0, 9.0]))}, optimizer.init(params), params)
    >>> updates["w"].diag().round()
    tensor([-1., -1.])
    """
    check_rate(lr)
    base.check_range("momentum", momentum, below=1)
    base.check_range("weight_decay", weight_decay)
    if not isinstance(iterations, int) or iterations < 1:
        raise InputError(f"iterations must be a positive whole number, got {iterations!r}.")
    storage = Storage("muon", ("mean",), moment_dtype, compensate, offload, seed)

    def init(params: Params) -> dict[str, Any]:
        state = storage.init(params)
        if others := sorted(name for name, p in params.items() if p.ndim != 2):
            raise InputError(
                f"Muon takes matrices only, but {others[0]!r} has shape {list(params[others[0]].shape)}. "
                "Give the rest to another optimizer: partition(lambda name, p: p.ndim == 2, muon(...), adamw(...))."
            )
        return state

    def update(grads: Params, state: dict[str, Any], params: Params) -> tuple[Params, dict[str, Any]]:
        stored = storage.open(grads, state, params)
        updates, rates = {}, {}
        with base.untracked():
            for name in sorted(params):
                p, mean = params[name], stored.read("mean", name)
                g, (rows, columns) = grads[name].to(dtype := mean.dtype), p.shape
                stored.write("mean", name, mean := torch.lerp(mean, g, 1 - momentum))
                ahead = torch.lerp(g, mean, momentum) if nesterov else mean
                # Every rank works on the whole matrix, and keeps its share.
                direction = placed_like(_newton_schulz(parallel.gather(ahead.bfloat16()), iterations), p).to(dtype)
                size = 0.2 * max(rows, columns) ** 0.5 if match_adamw else max(1, rows / columns) ** 0.5
                if dtype not in rates:
                    rates[dtype] = -rate_at(lr, state["step"], dtype)
                updates[name] = stored.finished(name, (direction * size + p.to(dtype) * weight_decay) * rates[dtype])
        return updates, stored.state()

    return Optimizer(init, with_rates(update, lambda state: [(lr, state["step"])]))


def _newton_schulz(x: Tensor, iterations: int) -> Tensor:
    """x [rows, columns] with its singular values moved near to one. They do not converge to it exactly."""
    linear, cubic, quintic = _QUINTIC
    tall = x.shape[0] > x.shape[1]
    x = x.T if tall else x  # the smaller Gram matrix
    # Not a scalar, at which `jit` would cut the work, and hold every matrix's momentum in float32 meanwhile.
    x = x / torch.linalg.vector_norm(x, keepdim=True).clamp(min=1e-7)
    for _ in range(iterations):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.T if tall else x
