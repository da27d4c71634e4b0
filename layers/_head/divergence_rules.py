"""The rules of divergence and entropy for grad, jvp and vmap. Shapes are those of the operator."""

import functools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from layers._core.flat import Tensors
from layers._core.fold import fold_into_batch
from layers._core.softcap import capped
from layers._core.tiled import SUMS, Tile, TiledSum, tiled, zeros_for_none
from layers._core.torch.functorch import inside_jvp_rule
from layers._head.divergence_op import Measure, measure_dtype
from layers._head.ops import chunks


def _tile(how: Measure, *heads: Tensor) -> Tensors:
    each = zip(heads[::2], heads[1::2], how.softcaps, strict=True)
    logs = [(capped(hidden @ weight.mT, cap) / how.temperature).log_softmax(2) for hidden, weight, cap in each]

    def kl(a: Tensor, b: Tensor | float) -> Tensor:
        return (a.exp() * (a - b)).sum(2)

    if len(logs) == 1:
        return (-kl(logs[0], 0),)
    if how.beta == 0:
        return (kl(*logs),)
    # logaddexp's second derivative is NaN where the two are far apart.
    mixture = torch.stack([logs[0] + math.log(how.beta), logs[1] + math.log(1 - how.beta)]).logsumexp(0)
    return (how.beta * kl(logs[0], mixture) + (1 - how.beta) * kl(logs[1], mixture),)


def _tiles(options: str, inputs: Tensors, constants: Tensors) -> Iterator[Tile]:
    f = functools.partial(_tile, Measure(*json.loads(options)))
    for group, tokens in chunks(inputs[0], 64 * inputs[1].shape[1]):  # autograd keeps many copies of a tile's logits
        one = slice(group, group + 1)
        yield {"t": (one, tokens), "w": (one,)}, f


SUMS["entropy"] = TiledSum("tw", "t", lambda hidden, *_: (hidden[..., 0],), _tiles)
SUMS["divergence"] = SUMS["entropy"]._replace(input_roles="twtw")


def _derivative(kinds: str, options: str, heads: Tensors, *more: Tensor) -> Tensors:
    """A tiled derivative in full precision."""
    tensors = [x.to(measure_dtype(heads)) for x in (*heads, *more)]
    return tiled("entropy" if len(heads) == 2 else "divergence", options, kinds, tensors, [])


def _pull(options: str, heads: Tensors, needed: Sequence[bool], dvalues: Tensor) -> list[Tensor | None]:
    wanted = [i for i, each in enumerate(needed) if each]
    gradients = Gradients.apply(options, frozenset(wanted), dvalues, *heads)[1:] if wanted else ()
    return _in_their_places(gradients, wanted, heads)


def _in_their_places(values: Sequence[Tensor | None], wanted: Sequence[int], heads: Tensors) -> list[Tensor | None]:
    return list(map(dict(zip(wanted, values, strict=True)).get, range(len(heads))))


class Values(torch.autograd.Function):
    """Each token's divergence or entropy. The backward pass computes the logits again."""

    vmap = staticmethod(fold_into_batch(lambda *args: Values.apply(*args)))

    @staticmethod
    def forward(options: str, *heads: Tensor) -> Tensors:
        return tuple(torch.ops.funczoo.divergence(heads, None, options, []))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.options, *heads = inputs
        ctx.save_for_backward(*heads)
        ctx.save_for_forward(*heads)

    @staticmethod
    def backward(ctx: Any, dvalues: Tensor) -> Any:
        return None, *_pull(ctx.options, ctx.saved_tensors, ctx.needs_input_grad[1:], dvalues)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensors:
        with inside_jvp_rule(*ctx.saved_tensors) as heads:
            return _derivative("j", ctx.options, heads, *zeros_for_none(tangents[1:], heads))


class Gradients(torch.autograd.Function):
    """Each token's value, and the gradients of the weighted sum for the `wanted` heads' tensors, from one pass.

    Their places are a set, since torch.func would take a tuple apart.
    """

    vmap = staticmethod(fold_into_batch(lambda *args: Gradients.apply(*args)))

    @staticmethod
    def forward(options: str, wanted: frozenset[int], weights: Tensor, *heads: Tensor) -> Tensors:
        return tuple(torch.ops.funczoo.divergence(heads, weights, options, sorted(wanted)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.options, ctx.wanted, tensors = inputs[0], sorted(inputs[1]), inputs[2:]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, dvalues: Tensor | None, *rest: Tensor | None) -> Any:
        weights, *heads = ctx.saved_tensors
        assert dvalues is None, "the values from here are only ever read detached"
        if all(x is None for x in rest):  # as in every first derivative of a total
            return None, None, None, *[None] * len(heads)
        given = zeros_for_none(_in_their_places(rest, ctx.wanted, heads), heads)
        *dheads, dweights = _derivative("vv", ctx.options, heads, weights, *given)
        return None, None, dweights, *dheads

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensors:
        with inside_jvp_rule(*ctx.saved_tensors) as (weights, *heads):
            tweights, *theads = zeros_for_none(tangents[2:], [weights, *heads])
            (values,) = _derivative("j", ctx.options, heads, *theads)
            gradients = _derivative("vj", ctx.options, heads, weights, *theads, tweights)
            return values, *(gradients[i].to(heads[i].dtype) for i in ctx.wanted)
