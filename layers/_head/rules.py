"""The head's rules for grad, jvp and vmap. Shapes are those of the operators."""

import functools
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from layers._core.dtypes import at_least_float32
from layers._core.flat import Tensors
from layers._core.fold import fold_into_batch
from layers._core.softcap import capped
from layers._core.tiled import SUMS, Tile, TiledSum, tiled, zeros_for_none
from layers._core.torch.functorch import inside_jvp_rule
from layers._head.ops import NO_TARGET, chunks


def _tile(targets: Tensor, softcap: float | None, hidden: Tensor, weight: Tensor) -> Tensors:
    logits = capped(hidden[0] @ weight[0].T, softcap)
    chosen = logits.gather(1, targets.clamp(min=0)[:, None])[:, 0]
    return (torch.where(targets != NO_TARGET, logits.logsumexp(1) - chosen, 0)[None],)


def _tiles(options: str, inputs: Tensors, constants: Tensors) -> Iterator[Tile]:
    for group, tokens in chunks(inputs[0], 16 * inputs[1].shape[1]):  # autograd keeps many copies of a tile's logits
        one = slice(group, group + 1)
        yield (
            {"t": (one, tokens), "w": (one,)},
            functools.partial(_tile, constants[0][group, tokens], json.loads(options)),
        )


SUMS["head"] = TiledSum("tw", "t", lambda hidden, weight: (hidden[..., 0],), _tiles)


def _derivative(
    kinds: str, softcap: float | None, targets: Tensor, inputs: Tensors, given: Any, like: Tensors
) -> Tensors:
    """A tiled derivative in full precision, at `inputs`, applied to `given` (None for zeros shaped as in `like`)."""
    dtype = at_least_float32(inputs[0].dtype)
    tensors = [x.to(dtype) for x in (*inputs, *zeros_for_none(given, like))]
    return tiled("head", json.dumps(softcap), kinds, tensors, [targets])


def _pull_losses(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, dlosses: Tensor) -> tuple[Tensor, Any]:
    frozen = not ctx.needs_input_grad[1]
    _, dhidden, dweight = Gradients.apply(hidden, weight, targets, dlosses, ctx.softcap, False, frozen)
    return dhidden, None if frozen else dweight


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

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor) -> Any:
        hidden, weight, targets = ctx.saved_tensors
        return *_pull_losses(ctx, hidden, weight, targets, dlosses), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensors:
        with inside_jvp_rule(*ctx.saved_tensors) as (*inputs, targets):
            return _derivative("j", ctx.softcap, targets, inputs, tangents[:2], inputs)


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
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor | None, *rest: Tensor | None) -> Any:
        hidden, weight, targets, weights = ctx.saved_tensors
        dhidden = dweight = dweights = None
        rest = (rest[0], None) if ctx.frozen else rest
        if any(x is not None for x in rest):
            inputs = hidden, weight, weights
            dhidden, dweight, dweights = _derivative("vv", ctx.softcap, targets, inputs, rest, inputs[:2])
        if dlosses is not None:
            a, b = _pull_losses(ctx, hidden, weight, targets, dlosses)
            dhidden, dweight = (
                new if old is None or new is None else old + new for old, new in [(dhidden, a), (dweight, b)]
            )
        return dhidden, dweight, None, dweights, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensors:
        with inside_jvp_rule(*ctx.saved_tensors) as (hidden, weight, targets, weights):
            inputs, given = (hidden, weight, weights), (*tangents[:2], tangents[3])
            (losses,) = _derivative("j", ctx.softcap, targets, inputs[:2], given[:2], inputs[:2])
            dhidden, dweight = _derivative("vj", ctx.softcap, targets, inputs, given, inputs)
            return losses, dhidden.to(hidden.dtype), dweight[:, : 0 if ctx.frozen else None].to(weight.dtype)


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
