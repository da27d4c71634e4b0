"""The opaque operator for the head's tangent and second order. Shapes are as in `ops.py`.

With z = hidden @ weight.T and g the gradient for z, the two gradients are g @ weight and g.T @ hidden. So their
tangents take g and its own tangent, and one pass over z and its tangent gives both. A name with `t` is a tangent.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layers._core.dtypes import at_least_float32
from layers._core.flat import autocast_as
from layers._core.kernels import register_kernel
from layers._head.ops import add_product_, chunks, tokens_in_chunk
from layers._head.targets import NO_TARGET

Maybe = Tensor | None
_ALIGNMENT = 16  # of the rows of logits, so that the kernel's accesses are wide for any vocabulary


def tangents_(
    pair: Tensor, vocab: int, targets: Tensor, weights: Maybe, tweights: Tensor, softcap: float | None
) -> Tensor:
    """The tangent [N] of the cross-entropy. pair [2, N, vocab + padding] holds the logits and their tangent.

    With `weights` [N], these become the gradient of the weighted sum and its tangent. A target of -100 gives zeros, and
    any other outside the vocabulary NaN.
    """
    logits, tlogits = pair[..., :vocab]
    x, tx = pair[..., :vocab].to(at_least_float32(pair.dtype))
    counted, at = (targets != NO_TARGET)[:, None], targets.clamp(0, vocab - 1)[:, None]
    if softcap is not None:
        t = x.div_(softcap).tanh_()
        slope, bend = t.square().neg_().add_(1), (t * tx).mul_(-2 / softcap)  # bend is the tangent of log(slope)
        x, tx = t.mul_(softcap), tx.mul_(slope)
    p = x.sub_(x.amax(1, keepdim=True)).exp_()
    p.div_(torch.where(at == targets[:, None], p.sum(1, keepdim=True), torch.nan))
    tx.sub_((p * tx).sum(1, keepdim=True))
    tlosses = torch.where(counted, -tx.gather(1, at), 0)[:, 0]
    if weights is not None:
        tp = tx.mul_(p)
        error = p.scatter_add_(1, at, p.new_full(at.shape, -1))
        tg = tp.mul_(weights[:, None]).addcmul_(error, tweights[:, None])
        g = error.mul_(weights[:, None])
        if softcap is not None:
            tg.addcmul_(g, bend).mul_(slope)
            g.mul_(slope)
        logits.copy_(g.masked_fill_(~counted, 0))
        tlogits.copy_(tg.masked_fill_(~counted, 0))
    return tlosses


def _tangents_for(hidden: Tensor) -> Callable[..., Tensor]:
    if hidden.is_cuda and hidden.dtype != torch.float64:
        from layers._head import triton_hessian

        return triton_hessian.tangents_
    return tangents_


def _product_rule_(out: Tensor, a: Tensor, ta: Maybe, b: Tensor, tb: Maybe) -> None:
    """out = ta @ b + a @ tb, without the term of a missing tangent."""
    terms = [(x, y) for x, y in ((ta, b), (a, tb)) if x is not None and y is not None]
    for i, (x, y) in enumerate(terms):
        add_product_(out, x, y, first=i == 0)


@autocast_as(())
def _run(
    hidden: Tensor, weight: Tensor, targets: Tensor, weights: Tensor, thidden: Maybe, tweight: Maybe, tweights: Tensor,
    softcap: float | None, of_hidden: bool, of_weight: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The tangents of both gradients and of the losses. One that is not wanted has no rows.

    `thidden` or `tweight` must be given.
    """
    vocab, dtype, rowwise_ = weight.shape[1], at_least_float32(hidden.dtype), _tangents_for(hidden)
    tdhidden, tdweight = _empty(hidden, of_hidden, hidden.dtype), _empty(weight, of_weight, dtype)
    tlosses = hidden.new_empty(targets.shape, dtype=dtype)
    for group, tokens in chunks(hidden, 2 * vocab):
        if tokens.start == 0:
            matrix = weight[group].to(hidden.dtype)
            tmatrix = None if tweight is None else tweight[group].to(hidden.dtype)
        rows, trows = hidden[group, tokens], None if thidden is None else thidden[group, tokens]
        pair = rows.new_empty(2, len(rows), vocab + -vocab % _ALIGNMENT)
        z, tz = pair[..., :vocab]
        add_product_(z, rows, matrix.T, first=True)
        _product_rule_(tz, rows, trows, matrix.T, None if tmatrix is None else tmatrix.T)
        own = weights[group, tokens] if of_hidden or of_weight else None
        tlosses[group, tokens] = rowwise_(pair, vocab, targets[group, tokens], own, tweights[group, tokens], softcap)
        if of_hidden:  # z and tz now hold g and its tangent
            _product_rule_(tdhidden[group, tokens], z, tz, matrix, tmatrix)
        if of_weight:
            add_product_(tdweight[group], tz.T, rows, first=tokens.start == 0)
            if trows is not None:
                add_product_(tdweight[group], z.T, trows, first=False)
        del pair, z, tz
    return tdhidden, tdweight.to(weight.dtype), tlosses


def _empty(x: Tensor, wanted: bool, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] if wanted else 0, x.shape[2], dtype=dtype)


def _results(hidden: Tensor, weight: Tensor, targets: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    tlosses = hidden.new_empty(targets.shape, dtype=at_least_float32(hidden.dtype))
    return _empty(hidden, rest[-2], hidden.dtype), _empty(weight, rest[-1], weight.dtype), tlosses


def _scratch(gpu: bool, hidden: Tensor, weight: Tensor, *rest: Any) -> int:
    """A chunk's logits and their tangent, the matrices in the products' dtype, and a 16-bit result's float32 sum."""
    _, _, _, tweight, _, softcap, _, of_weight = rest
    logits = min(hidden.shape[1], tokens_in_chunk(2 * weight.shape[1], gpu)) * weight.shape[1]
    temporaries = 0 if gpu else 1 + 2 * (softcap is not None) + 2 * (hidden.itemsize < 4)
    casts = (weight.dtype != hidden.dtype) * (1 + (tweight is not None)) * weight[0].numel() * hidden.itemsize
    summed = 2 * weight.nbytes * (of_weight and weight.itemsize < 4)
    return logits * (2 * hidden.itemsize + temporaries * max(4, hidden.itemsize)) + casts + summed


torch.library.define(
    "funczoo::head_hessian",
    "(Tensor hidden, Tensor weight, Tensor targets, Tensor weights, Tensor? thidden, Tensor? tweight, Tensor tweights, "
    "float? softcap, bool of_hidden, bool of_weight) -> (Tensor, Tensor, Tensor)",
)
torch.library.impl("funczoo::head_hessian", "default", _run)
torch.library.register_fake("funczoo::head_hessian", _results)
register_kernel(torch.ops.funczoo.head_hessian.default, _scratch)
