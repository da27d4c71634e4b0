"""The head's tangent and second order, as one Function. Shapes are those of the operators.

Let Φ(hidden, weight, weights) be the weighted sum of the losses. Its gradient is what `Gradients` gives: the two
gradients, and the losses themselves. So `jvp`, `jvp` of `grad`, `grad` of `grad` and `grad` of `jvp` all need some part
of Φ's Hessian times a direction. The Hessian is symmetric, so that product is its own transpose. Only a derivative for
the point itself is of the third order, and is a sum over tiles.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._core.dtypes import at_least_float32
from layers._core.flat import Choice, Tensors, replace, select
from layers._core.fold import fold_into_batch
from layers._core.saving import restore, save
from layers._core.softcap import capped
from layers._core.tiled import SUMS, Tile, TiledSum, tiled, zeros_for_none
from layers._core.torch.functorch import inside_jvp_rule
from layers._core.torch.old_transforms import apply_batched, pure
from layers._head import hessian_op  # noqa: F401
from layers._head.ops import chunks
from layers._head.targets import NO_TARGET


class Point(NamedTuple):
    """Φ's arguments, a direction in them, or a derivative for each. None is zero."""

    hidden: Any = None
    weight: Any = None
    weights: Any = None


def hessian_product(targets: Tensor, softcap: float | None, at: Point, along: Point, wanted: Choice) -> Point:
    """The wanted parts, in the dtypes of `at`. The others, and some that are zero, are None."""
    wanted = *wanted[:2], wanted[2] and _moves_logits(along)
    if not any(wanted) or all(x is None for x in along):
        return Point()
    along = Point(*(t if t is None else t.to(x.dtype) for t, x in zip(along, at, strict=True)))
    return Point(*replace(Point(), wanted, apply_batched(_Product, softcap, wanted, targets, *at, *along)))


def _moves_logits(along: Point) -> bool:
    return along.hidden is not None or along.weight is not None


def _third_order(targets: Tensor, softcap: float | None, at: Point, one: Point, other: Point, wanted: Choice) -> Point:
    if not any(wanted) or all(x is None for x in other):
        return Point()
    for a, b in (one, other), (other, one):
        if not _moves_logits(b):  # Φ is linear in the weights
            moved = at._replace(weights=b.weights.to(at.weights.dtype))
            return hessian_product(targets, softcap, moved, a._replace(weights=None), (*wanted[:2], False))
    tensors = (*at, *zeros_for_none(one, at), *zeros_for_none(other, at))
    wide = [x.to(at_least_float32(at.hidden.dtype)) for x in tensors]
    found = tiled("head", json.dumps(softcap), "vv", wide, [targets])
    return Point(*(y.to(x.dtype) if chosen else None for y, x, chosen in zip(found, at, wanted, strict=False)))


def _tile(targets: Tensor, softcap: float | None, hidden: Tensor, weight: Tensor, weights: Tensor) -> Tensors:
    """Φ's gradient."""
    logits = capped(hidden[0] @ weight[0].T, softcap)
    chosen = logits.gather(1, targets.clamp(min=0)[:, None])[:, 0]
    losses = torch.where(targets != NO_TARGET, logits.logsumexp(1) - chosen, 0)[None]
    return *torch.autograd.grad(losses, (hidden, weight), weights, create_graph=True), losses


def _tiles(options: str, inputs: Tensors, constants: Tensors) -> Iterator[Tile]:
    for group, tokens in chunks(inputs[0], 16 * inputs[1].shape[1]):  # autograd keeps many copies of a tile's logits
        one = slice(group, group + 1)
        yield (
            {"t": (one, tokens), "w": (one,)},
            functools.partial(_tile, constants[0][group, tokens], json.loads(options)),
        )


SUMS["head"] = TiledSum("twt", "twt", lambda *point: point, _tiles)


@pure
class _Product(torch.autograd.Function):
    vmap = staticmethod(fold_into_batch(lambda *args: _Product.apply(*args)))

    @staticmethod
    def forward(softcap: float | None, wanted: Choice, *tensors: Any) -> Tensors:
        targets, (hidden, weight, weights), along = _parts(tensors)
        if not _moves_logits(along):  # then it is a gradient, with other weights
            options = softcap, False, not wanted[1]
            _, *found = torch.ops.funczoo.head_gradients(hidden, weight, targets, along.weights, *options)
            return tuple(select(found, wanted[:2]))
        direction = *along[:2], *zeros_for_none([along.weights], [weights])
        found = torch.ops.funczoo.head_hessian(hidden, weight, targets, weights, *direction, softcap, *wanted[:2])
        return tuple(select(found, wanted))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.softcap, ctx.wanted = inputs[:2]
        save(ctx, *inputs[2:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        targets, at, along = _parts(restore(ctx, ctx.saved_tensors))
        back, needed = Point(*replace(Point(), ctx.wanted, cotangents)), ctx.needs_input_grad[3:]
        of_point = _third_order(targets, ctx.softcap, at, along, back, needed[:3])
        return None, None, None, *of_point, *hessian_product(targets, ctx.softcap, at, back, needed[3:])

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Tensor | None) -> Tensors:
        with inside_jvp_rule(*ctx.saved_tensors) as saved:
            (targets, at, along), (_none, at_moves, along_moves) = _parts(restore(ctx, saved)), _parts(tangents)
            terms = (
                _third_order(targets, ctx.softcap, at, along, at_moves, ctx.wanted),
                hessian_product(targets, ctx.softcap, at, along_moves, ctx.wanted),
            )
            first, second = (zeros_for_none(select(term, ctx.wanted), select(at, ctx.wanted)) for term in terms)
            return tuple(a + b for a, b in zip(first, second, strict=True))


def _parts(tensors: Sequence[Any]) -> tuple[Tensor, Point, Point]:
    return tensors[0], Point(*tensors[1:4]), Point(*tensors[4:])
