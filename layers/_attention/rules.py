"""Attention over one block, with rules for grad, jvp and vmap to any order.

With p = exp(score - lse) and lse held fixed, let U = (p @ v, sum of p). The backward pass is the vjp of U at the
cotangent (dout, -delta), and the tangents of out and lse follow from the jvp of U. U is a sum over tiles and over
blocks of keys, so a ring adds up what these functions return for each block. `second_order.py` goes on from there.

lse is rounded, so the sum of p misses 1 by about the scores' size times the dtype's precision. That only scales a
gradient, but beyond the gradient it leaves large terms that should cancel. So float32 sums p again and divides by it.
Likewise, parts that are merged by their rounded lse get other shares of out than the backward pass gives them, and
that spoils even the gradient. So float32 merges by an lse in float64.
The half dtypes lose more than that in rounding their inputs, and float64 has digits to spare.
"""

from typing import Any

import torch
from torch import Tensor

from layers._attention import tiles
from layers._attention.block import Block
from layers._attention.ops import dtotal_of, triton_for
from layers._attention.scores import GRADIENTS, Point
from layers._attention.second_order import SUMS, hessian_product, is_too_wide, sums
from layers._core.flat import Tensors
from layers._core.fold import fold_into_batch
from layers._core.saving import restore, save
from layers._core.tiled import zeros_for_none
from layers._core.torch.functorch import forward_mode_active, inside_jvp_rule, needs_gradient, transforms_active
from layers._core.torch.old_transforms import apply_batched, pure

Maybe = Tensor | None


def forward(q: Tensor, k: Tensor, v: Tensor, learned: Maybe, block: Block) -> tuple[Tensor, Tensor]:
    """q [B, T, H, D], k and v [B, S, KV, D], learned as in `Point` -> out [B, T, H, D], lse [B, H, T]."""
    inputs = (q, k, v) if learned is None else (q, k, v, learned)
    # Inference skips the cost of a Function.
    ruled = transforms_active() or forward_mode_active() or needs_gradient(*inputs)
    return (_Forward.apply if ruled else _Forward.forward)(block.options, q, k, v, learned, *block.constants)


def forward_to_merge(q: Tensor, k: Tensor, v: Tensor, learned: Maybe, block: Block) -> tuple[Tensor, Tensor]:
    """`forward` for one of several blocks, with no derivatives. For float32, lse is in float64."""
    return (_Part.apply if transforms_active() else _Part.forward)(block.options, q, k, v, learned, *block.constants)


def backward(
    q: Tensor, k: Tensor, v: Tensor, learned: Maybe, out: Tensor, lse: Tensor, dout: Maybe, dlse: Maybe,
    block: Block, learned_too: bool, whole: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Maybe]:  # fmt: skip
    """This block's share of dq, dk, dv and dlearned, given out and lse over all blocks. `whole`: it is the only one."""
    dout = torch.zeros_like(out) if dout is None else dout
    if dlse is not None:  # what was computed from an lse of -inf may send back NaN
        dlse = torch.where(lse == -torch.inf, 0, dlse)
    if learned_too and block.modifies and q.is_cuda and torch.are_deterministic_algorithms_enabled():  # no atomics
        at = Point(q, k, v, learned, lse, dout, dtotal_of(out, dout, dlse))
        return tiles.derivative(block, at, [], GRADIENTS)[:4]
    inputs = q, k, v, learned, out, lse, dout, dlse, *block.constants
    dq, dk, dv, *dlearned = apply_batched(_Backward, block.options, learned_too, whole, *inputs)
    return dq, dk, dv, dlearned[0] if learned_too else None


def tangent_sums(q: Tensor, k: Tensor, v: Tensor, learned: Maybe, lse: Tensor, tangents: Any, block: Block) -> Tensors:
    """This block's share of the jvp of U, for the tangents of (q, k, v, learned); in float32, of U too."""
    again = q.dtype == torch.float32
    at = Point(q, k, v, learned, lse.detach() if again else lse)  # a ratio of these sums does not depend on lse
    along = Point(*tangents)
    along = along._replace(q=torch.zeros_like(q)) if all(x is None for x in along) else along
    *_, weighted, total = hessian_product(block, at, along, SUMS)
    return weighted, total.mT, *(sums(block, at) if again else ())


def tangents_from_sums(out: Tensor, weighted: Tensor, total: Tensor, *again: Tensor) -> tuple[Tensor, Tensor]:
    """The tangents of out and lse."""
    if again:
        norm = _nonzero(again[1])
        out, weighted, total = again[0] / norm[..., None], weighted / norm[..., None], total / norm
    return (weighted - total[..., None] * out).to(out.dtype), total.mT


def sum_of_weights(q: Tensor, k: Tensor, v: Tensor, learned: Maybe, lse: Tensor, block: Block) -> Tensor:
    """This block's share [B, T, H] of the sum of p, as a constant."""
    return sums(block, _detached(q, k, v, learned, lse))[1]


def rounds_in_two_ways(q: Tensor, v: Tensor, modifies: bool) -> bool:
    """Whether float32's gradient comes from a kernel and its second order from `tiles.py`. `modifies`: a score_mod."""
    return q.dtype == torch.float32 and bool(triton_for(q)) and (modifies or is_too_wide(q, v))


def sums_in_tiles(q: Tensor, k: Tensor, v: Tensor, learned: Maybe, lse: Tensor, block: Block) -> Tensors:
    """This block's share of U, [B, T, H, D] and [B, T, H]. No kernel has a part in it or in its derivatives."""
    found = tiles.derivative(block, Point(q, k, v, learned, lse), [], SUMS)
    return found.dout, found.dtotal.mT


def _detached(*tensors: Maybe) -> Point:
    return Point(*(x if x is None else x.detach() for x in tensors))


def _nonzero(total: Tensor) -> Tensor:
    """A divisor that serves a query with no key too."""
    return torch.where(total == 0, 1, total)


@pure
class _Forward(torch.autograd.Function):
    vmap = staticmethod(fold_into_batch(lambda *args: _Forward.apply(*args)))

    @staticmethod
    def forward(options: str, q: Tensor, k: Tensor, v: Tensor, learned: Maybe, *constants: Tensor) -> Any:
        return torch.ops.funczoo.attention(q, k, v, learned, options, constants)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.options = inputs[0]
        save(ctx, *inputs[1:5], *output, *inputs[5:])

    @staticmethod
    def backward(ctx: Any, dout: Maybe, dlse: Maybe) -> Any:
        q, k, v, learned, out, lse, *constants = restore(ctx, ctx.saved_tensors)
        gradients = backward(
            q, k, v, learned, out, lse, dout, dlse, Block(ctx.options, constants), ctx.needs_input_grad[4], whole=True
        )
        return None, *gradients, *[None] * len(constants)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Maybe) -> Any:
        with inside_jvp_rule(*ctx.saved_tensors) as saved:
            q, k, v, learned, out, lse, *constants = restore(ctx, saved)
            return tangents_from_sums(
                out, *tangent_sums(q, k, v, learned, lse, tangents[:4], Block(ctx.options, constants))
            )


class _Part(torch.autograd.Function):
    vmap = staticmethod(fold_into_batch(lambda *args: _Part.apply(*args)))

    @staticmethod
    def forward(options: str, q: Tensor, k: Tensor, v: Tensor, learned: Maybe, *constants: Tensor) -> Any:
        return torch.ops.funczoo.attention(q, k, v, learned, options, constants, True)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass


@pure
class _Backward(torch.autograd.Function):
    """The fused backward kernel. out and dlse enter it only through `dtotal_of`."""

    vmap = staticmethod(fold_into_batch(lambda *args: _Backward.apply(*args)))

    @staticmethod
    def forward(options: str, learned_too: bool, whole: bool, *tensors: Any) -> Any:
        q, k, v, learned, out, lse, dout, dlse, *constants = tensors
        op = torch.ops.funczoo.attention_backward_learned if learned_too else torch.ops.funczoo.attention_backward
        return op(q, k, v, out, lse, dout, dlse, learned, options, constants)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.options, ctx.learned_too, ctx.whole = inputs[:3]
        save(ctx, *inputs[3:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Maybe) -> Any:
        q, k, v, learned, out, lse, dout, dlse, *constants = restore(ctx, ctx.saved_tensors)
        *of_inputs, of_out, of_lse, of_dout, of_dlse = ctx.needs_input_grad[3:11]
        wanted = *of_inputs, of_lse, of_dout, of_out or of_dout or of_dlse
        block = Block(ctx.options, constants)
        again, norm = ctx.whole and q.dtype == torch.float32, lse.new_ones(1, 1, 1)
        # A kernel and `tiles.py` round the scores differently, and terms that should cancel must all come from one.
        all_in_tiles = again and rounds_in_two_ways(q, v, block.modifies)
        if again:  # what goes back through out and lse is weighed by p a second time
            weighted, total = sums(block, _detached(q, k, v, learned, lse))
            norm = _nonzero(total).mT
            out = out + (weighted / norm.mT[..., None] - out.detach()) if all_in_tiles else out
        at = Point(q, k, v, learned, lse, dout, dtotal_of(out, dout, dlse))
        g = hessian_product(block, at, Point(*cotangents), wanted)
        gout = gdout = None
        if g.dtotal is not None:
            gdelta = -g.dtotal.mT[..., None]
            gout = (gdelta / norm.mT[..., None] * dout).to(out.dtype) if of_out else None
            gdout = (g.dout + gdelta * out).to(dout.dtype) if of_dout else None
        glse = None if g.lse is None else g.lse / norm
        if all_in_tiles and gout is not None:
            back = at._replace(dout=gout, dtotal=dtotal_of(out, gout, glse))
            more = tiles.derivative(block, back, [], (*of_inputs, False, False, False))
            g, gout, glse = Point(*(b if a is None else a + b for a, b in zip(g[:4], more, strict=False))), None, None
        return None, None, None, *g[:4], gout, glse, gdout, g.dtotal if of_dlse else None, *[None] * len(constants)

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, ___: None, *tangents: Maybe) -> Any:
        with inside_jvp_rule(*ctx.saved_tensors) as saved:
            q, k, v, learned, out, lse, dout, dlse, *constants = restore(ctx, saved)
            tout, tlse, tdout = zeros_for_none(tangents[4:7], (out, lse, dout))
            at = Point(q, k, v, learned, lse, dout, dtotal_of(out, dout, dlse))
            tdtotal = dtotal_of(tout, dout, tangents[7]) + dtotal_of(out, tdout, None)
            along = Point(*tangents[:4])._replace(lse=tlse, dout=tdout, dtotal=tdtotal)
            wanted = True, True, True, ctx.learned_too, False, False, False
            return hessian_product(Block(ctx.options, constants), at, along, wanted)[: 3 + ctx.learned_too]
