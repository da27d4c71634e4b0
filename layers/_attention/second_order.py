"""Attention's tangent and second order, as two opaque operators behind one Function.

With p = exp(score - lse) and lse held fixed, let Φ be the sum of p * (dout.v + dtotal) over all queries and keys. It is
a function of a `Point`. The backward pass is its gradient for q, k, v and `learned`. Its gradient for dout and dtotal
is (p @ v, sum of p), from whose tangents follow those of out and lse. So `jvp`, `jvp` of `grad`, `grad` of `grad` and
`grad` of `jvp` all need some part of Φ's Hessian times a direction. The Hessian is symmetric, so that product is its
own transpose. Only a derivative for the point itself is of the third order, and goes to `tiles.py`.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layers._attention import ops, tiles
from layers._attention.block import Block
from layers._attention.scores import GRADIENTS, Point, widest_on_gpu
from layers._core.flat import Choice, autocast_as, cut, replace, select
from layers._core.fold import fold_into_batch
from layers._core.saving import restore, save
from layers._core.tiled import zeros_for_none
from layers._core.torch.functorch import inside_jvp_rule
from layers._core.torch.old_transforms import apply_batched, pure

SUMS: Choice = (False,) * 5 + (True,) * 2  # p @ v and the sum of p
_UNFUSED = (
    "attention's tangent and second order have no fused kernel. They run in plain torch, one tile at a time, which is "
    "much slower. A softcap, ALiBi and sinks have kernels as options of attention, and so do narrower heads."
)


def hessian_product(block: Block, at: Point, along: Point, wanted: Choice) -> Point:
    """This block's share of the wanted parts. The others, and some that are zero, are None.

    Either `along` or `wanted` keeps to q, k, v and `learned`.
    """
    if not any(wanted) or all(x is None for x in along):
        return Point()
    if not is_fused(block, at):
        if ops.triton_for(at.q):
            cause = "a score_mod" if block.modifies else f"heads above {widest_on_gpu(at.q.dtype) // 2} in {at.q.dtype}"
            warnings.warn(f"With {cause}, {_UNFUSED}", stacklevel=1)
        return tiles.derivative(block, at, [along], wanted)
    return Point(
        *replace(Point(), wanted, apply_batched(_Product, block.options, wanted, *at, *along, *block.constants))
    )


def sums(block: Block, at: Point) -> tuple[Tensor, Tensor]:
    """p @ v [B, T, H, D] and the sum of p [B, T, H], with p rounded just as `hessian_product` rounds it."""
    if (at.q.is_cpu and not ops.triton_for(at.q)) or not is_fused(block, at):
        found = tiles.derivative(block, at, [], SUMS)
        return found.dout, found.dtotal.mT
    weighted, total = (hessian_product(block, at, Point(v=x), SUMS).dout for x in (at.v, torch.ones_like(at.v)))
    return weighted, total[..., 0]


def is_fused(block: Block, at: Point) -> bool:
    return not (is_too_wide(at.q, at.v) or block.modifies)


def is_too_wide(q: Tensor, v: Tensor) -> bool:
    """For the tiles of the second order's kernels to fit."""
    return max(q.shape[3], v.shape[3]) > widest_on_gpu(q.dtype) // 2


def _third_order(block: Block, at: Point, first: Point, second: Point, wanted: Choice) -> Point:
    if not any(wanted) or all(x is None for x in second):
        return Point()
    if all(x is None for x in second[:5]):  # Φ is linear in dout and dtotal
        return hessian_product(block, Point(*at[:5], *second[5:]), Point(*first[:5]), (*wanted[:5], False, False))
    return tiles.derivative(block, at, [first, second], wanted)


def _like(at: Point) -> Point:
    """Tensors with the shapes and dtypes of the product's parts."""
    q, _, v, _, lse, *_ = at
    return at._replace(dout=lse.mT[..., None].expand(*q.shape[:3], v.shape[3]), dtotal=lse)


@pure
class _Product(torch.autograd.Function):
    vmap = staticmethod(fold_into_batch(lambda *args: _Product.apply(*args)))

    @staticmethod
    def forward(options: str, wanted: Choice, *tensors: Any) -> Any:
        at, along, constants = _points(tensors)
        like, found = _like(at), list(Point())
        moved = zeros_for_none(along[:3], at[:3])
        dout, dtotal = (like.dout.new_zeros(like.dout.shape) if at.dout is None else at.dout), at.dtotal
        dtotal = torch.zeros_like(at.lse) if dtotal is None else dtotal
        if any(wanted[:4]):
            tdout = None if along.dout is None else along.dout.to(at.q.dtype)
            tlse, tdtotal = zeros_for_none((along.lse, along.dtotal), (at.lse, at.lse))
            point, direction = (*at[:5], dout.to(at.q.dtype), dtotal), (*moved, along.learned, tlse, tdout, tdtotal)
            found[: 3 + wanted[3]] = torch.ops.funczoo.attention_hessian(
                *point, *direction, wanted[3], options, constants
            )
        if any(wanted[4:]):
            found[5:] = torch.ops.funczoo.attention_tangent(*at[:5], *moved, along.learned, options, constants)
        if wanted[4]:  # Φ's gradient for lse is minus each query's own terms
            found[4] = ops.dtotal_of(found[5], dout, -dtotal * found[6])
        return tuple(select(found, wanted))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.options, ctx.wanted = inputs[:2]
        save(ctx, *inputs[2:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        at, along, constants = _points(restore(ctx, ctx.saved_tensors))
        block, back = Block(ctx.options, constants), Point(*replace(Point(), ctx.wanted, cotangents))
        needed = ctx.needs_input_grad[2:]
        gradients = *_third_order(block, at, along, back, needed[:7]), *hessian_product(block, at, back, needed[7:14])
        cast = (None if g is None else g.to(x.dtype) for g, x in zip(gradients, (*at, *along), strict=True))
        return None, None, *cast, *[None] * len(constants)

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Tensor | None) -> Any:
        with inside_jvp_rule(*ctx.saved_tensors) as saved:
            (at, along, constants), (at_moves, along_moves, _rest) = _points(restore(ctx, saved)), _points(tangents)
            block, like = Block(ctx.options, constants), select(_like(at), ctx.wanted)
            terms = (
                _third_order(block, at, along, at_moves, ctx.wanted),
                hessian_product(block, at, along_moves, ctx.wanted),
            )
            first, second = (zeros_for_none(select(term, ctx.wanted), like) for term in terms)
            return tuple(a + b for a, b in zip(first, second, strict=True))


def _points(tensors: Sequence[Any]) -> tuple[Point, Point, list[Any]]:
    first, second, rest = cut(tensors, 7, 7)
    return Point(*first), Point(*second), rest


@autocast_as(())
def _tangent(*args: Any) -> Any:
    at, along, block = Point(*args[:5]), Point(*args[5:9]), Block(*args[9:])
    if kernels := ops.triton_for(at.q):
        parts = [kernels.tangent(at, along, scores) for scores in block.parts(at.learned, at.k.shape[1])]
    else:
        parts = [tiles.derivative(block, at, [along], SUMS, within_operator=True)[5:]]
    return ops.sum_of_parts(parts, (at.lse, at.lse))


@autocast_as(())
def _hessian(*args: Any) -> Any:
    at, along, (learned_too, *rest) = _points(args)
    block, count = Block(*rest), 3 + learned_too
    if kernels := ops.triton_for(at.q):
        parts = [kernels.hessian_product(at, along, x, learned_too) for x in block.parts(at.learned, at.k.shape[1])]
    else:
        parts = [tiles.derivative(block, at, [along], GRADIENTS, within_operator=True)[:count]]
    return ops.sum_of_parts(parts, at[:count])


_AT = "Tensor q, Tensor k, Tensor v, Tensor? learned, Tensor lse"
_ALONG = "Tensor tq, Tensor tk, Tensor tv, Tensor? tlearned"
ops.define(
    "attention_tangent",
    f"({_AT}, {_ALONG}, str options, Tensor[] constants) -> (Tensor, Tensor)",
    _tangent,
    lambda *args: ops.empty_like(*_like(Point(*args[:5]))[5:]),
)
ops.define(
    "attention_hessian",
    f"({_AT}, Tensor dout, Tensor dtotal, {_ALONG}, Tensor tlse, Tensor? tdout, Tensor tdtotal, bool learned_too, "
    "str options, Tensor[] constants) -> Tensor[]",
    lambda *args: list(_hessian(*args)),
    lambda *args: list(ops.empty_like(*args[: 3 + args[14]])),
    1,
)
