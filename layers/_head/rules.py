"""The head's rules for grad, jvp and vmap. Shapes are those of the operators."""

import functools
from typing import Any

import torch
from torch import Tensor

from layers._core.dtypes import at_least_float32
from layers._core.flat import Tensors
from layers._core.fold import fold_into_batch
from layers._core.tiled import zeros_for_none
from layers._core.torch.functorch import inside_jvp_rule
from layers._head.second_order import Point, hessian_product


class Losses(torch.autograd.Function):
    """Each token's loss. The backward pass computes the logits again."""

    vmap = staticmethod(fold_into_batch(lambda *args: Losses.apply(*args)))

    @staticmethod
    def forward(hidden: Tensor, weight: Tensor, targets: Tensor, softcap: float | None) -> Tensors:
        return (torch.ops.funczoo.head(hidden, weight, targets, softcap),)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        *tensors, ctx.softcap = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor | None) -> Any:
        if dlosses is None:
            return None, None, None, None
        hidden, weight, targets = ctx.saved_tensors
        frozen = not ctx.needs_input_grad[1]
        _, dhidden, dweight = Gradients.apply(hidden, weight, targets, dlosses, ctx.softcap, False, frozen)
        return dhidden, None if frozen else dweight, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensors:
        with inside_jvp_rule(*ctx.saved_tensors) as (hidden, weight, targets):
            at = Point(hidden, weight, torch.ones_like(targets, dtype=at_least_float32(hidden.dtype)))
            found = hessian_product(targets, ctx.softcap, at, Point(*tangents[:2]), (False, False, True))
            return tuple(zeros_for_none(found[2:], at[2:]))


class Gradients(torch.autograd.Function):
    """Each token's loss, and the gradients of the weighted sum for hidden and weight, from one pass over the logits.

    The gradient of a `frozen` weight has no rows, and costs nothing. `summed` only chooses the kernels.
    """

    vmap = staticmethod(fold_into_batch(lambda *args: Gradients.apply(*args)))

    @staticmethod
    def forward(
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        weights: Tensor,
        softcap: float | None,
        summed: bool,
        frozen: bool,
    ) -> Tensors:
        return torch.ops.funczoo.head_gradients(hidden, weight, targets, weights, softcap, summed, frozen)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        Losses.setup_context(ctx, inputs[:-2], output)
        ctx.frozen = inputs[-1]

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor | None, *rest: Tensor | None) -> Any:
        hidden, weight, targets, weights = ctx.saved_tensors
        along = Point(rest[0], None if ctx.frozen else rest[1], dlosses)
        wanted = *ctx.needs_input_grad[:2], ctx.needs_input_grad[3]
        found = hessian_product(targets, ctx.softcap, Point(hidden, weight, weights), along, wanted)
        return found.hidden, found.weight, None, found.weights, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensors:
        with inside_jvp_rule(*ctx.saved_tensors) as (hidden, weight, targets, weights):
            at, along = Point(hidden, weight, weights), Point(tangents[0], tangents[1], tangents[3])
            found = hessian_product(targets, ctx.softcap, at, along, (True, not ctx.frozen, True))
            dhidden, dweight, losses = zeros_for_none(found, (hidden, weight[:, :0] if ctx.frozen else weight, weights))
            return losses, dhidden, dweight


class KnownGradients(torch.autograd.Function):
    """(total, *inputs, *gradients) -> total, which has these gradients for the inputs.

    They came from a `Gradients` and are differentiable themselves, so higher orders are right too.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(total: Tensor, *tensors: Tensor) -> Tensor:
        return total.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        gradients = inputs[1 + len(inputs) // 2 :]
        ctx.save_for_backward(*gradients)
        ctx.save_for_forward(*gradients)

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor) -> Any:
        wanted = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=False)
        gradients = [(x * dtotal).to(x.dtype) if needed else None for x, needed in wanted]
        return None, *gradients, *[None] * len(gradients)

    @staticmethod
    def jvp(ctx: Any, ttotal: Tensor, *tangents: Tensor) -> Tensor:
        with inside_jvp_rule(*ctx.saved_tensors) as gradients:
            terms = [(x.to(ttotal.dtype) * tangent).sum() for x, tangent in zip(gradients, tangents, strict=False)]
            return functools.reduce(torch.add, terms)
