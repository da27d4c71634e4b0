"""Derivatives of any order, in linear memory, for a function that is a sum over tiles.

The vjp and the jvp of a sum over tiles are sums over the same tiles. So one opaque operator serves every order: it
differentiates one small tile at a time, with eager autograd in a Python loop, which is slow. So attention and the loss
head have kernels for the lowest orders, and use this only beyond them.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._core.flat import Tensors, autocast_as
from layers._core.fold import fold_into_batch
from layers._core.torch.functorch import inside_jvp_rule
from layers._core.torch.old_transforms import apply_batched, pure

TileFunction = Callable[..., Tensors]
Tile = tuple[Mapping[str, tuple[slice, ...]], TileFunction]


class TiledSum(NamedTuple):
    """Each input and output has a role, one letter. A tile says which part of the tensors of each role it covers."""

    input_roles: str
    output_roles: str
    outputs_like: Callable[..., Tensors]  # inputs -> tensors with the outputs' shapes
    tiles: Callable[[str, Tensors, Tensors], Iterator[Tile]]  # (options, inputs, constants) -> tiles


SUMS: dict[str, TiledSum] = {}


def tiled(name: str, options: str, derivatives: str, inputs: Tensors, constants: Tensors) -> Tensors:
    """The sum `name` after the `derivatives`, left to right. All tensors begin with a batch dimension.

    "v" appends a cotangent for each output to the inputs, and gives a gradient for each input.
    "j" appends a tangent for each input, and gives a tangent for each output.
    """
    return apply_batched(_Tiled, name, options, derivatives, len(inputs), *inputs, *constants)


def zeros_for_none(values: Any, like: Tensors) -> list[Tensor]:
    return [torch.zeros_like(x) if value is None else value.to(x.dtype) for value, x in zip(values, like, strict=True)]


def _gradients(outputs: Tensors, inputs: Tensors, cotangents: Tensors) -> Tensors:
    live = [(y, g) for y, g in zip(outputs, cotangents, strict=True) if y.requires_grad]
    if not live:
        return [torch.zeros_like(x) for x in inputs]
    ys, gs = zip(*live, strict=True)
    return zeros_for_none(torch.autograd.grad(ys, inputs, gs, create_graph=True, allow_unused=True), inputs)


def _differentiate(f: TileFunction, count: int, kind: str, *tensors: Tensor) -> Tensors:
    # Fresh nodes, so that the gradient stops here even where an outer derivative made one input from another.
    inputs, given = [x.view_as(x) for x in tensors[:count]], tensors[count:]
    outputs = f(*inputs)
    if kind == "v":
        return _gradients(outputs, inputs, given)
    # The double-vjp trick: a vjp is linear in its cotangents, so differentiating it for them gives the jvp.
    probes = [torch.zeros_like(y, requires_grad=True) for y in outputs]
    return _gradients(_gradients(outputs, inputs, probes), probes, given)


def _signature(name: str, derivatives: str, inputs: Tensors) -> tuple[str, str, Tensors]:
    """The roles of the inputs and outputs after the derivatives, and tensors shaped like those outputs."""
    ins, outs, outputs_like, _ = SUMS[name]
    like = outputs_like(*inputs[: len(ins)])
    for kind in derivatives:
        ins, outs, like = (ins + outs, ins, inputs[: len(ins)]) if kind == "v" else (ins + ins, outs, like)
    return ins, outs, like


def _zeros(name: str, options: str, derivatives: str, inputs: Tensors, constants: Tensors) -> list[Tensor]:
    return [x.new_zeros(x.shape) for x in _signature(name, derivatives, inputs)[2]]


@autocast_as(())
def _sum_tiles(name: str, options: str, derivatives: str, inputs: Tensors, constants: Tensors) -> list[Tensor]:
    ins, outs, _ = _signature(name, derivatives, inputs)
    totals = _zeros(name, options, derivatives, inputs, constants)
    for parts, f in SUMS[name].tiles(options, inputs, constants):
        for done, kind in enumerate(derivatives):
            f = functools.partial(_differentiate, f, len(_signature(name, derivatives[:done], inputs)[0]), kind)
        with torch.inference_mode(False), torch.enable_grad():  # an operator's body runs with autograd switched off
            tile = [x[parts[role]].detach().clone().requires_grad_() for x, role in zip(inputs, ins, strict=True)]
            results = [y.detach() for y in f(*tile)]
        for total, role, result in zip(totals, outs, results, strict=True):
            total[parts[role]] += result
    return totals


torch.library.define(
    "funczoo::tiled", "(str name, str options, str derivatives, Tensor[] inputs, Tensor[] constants) -> Tensor[]"
)
torch.library.impl("funczoo::tiled", "default", _sum_tiles)
torch.library.register_fake("funczoo::tiled", _zeros)


@pure
class _Tiled(torch.autograd.Function):
    vmap = staticmethod(fold_into_batch(lambda *args: _Tiled.apply(*args)))

    @staticmethod
    def forward(name: str, options: str, derivatives: str, count: int, *tensors: Tensor) -> Tensors:
        return tuple(torch.ops.funczoo.tiled(name, options, derivatives, tensors[:count], tensors[count:]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.static = inputs[:4]
        ctx.save_for_backward(*inputs[4:])
        ctx.save_for_forward(*inputs[4:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        name, options, derivatives, count = ctx.static
        saved = ctx.saved_tensors
        gradients = tiled(name, options, derivatives + "v", [*saved[:count], *cotangents], saved[count:])
        return *[None] * 4, *gradients, *[None] * (len(saved) - count)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensors:
        name, options, derivatives, count = ctx.static
        with inside_jvp_rule(*ctx.saved_tensors) as saved:
            given = zeros_for_none(tangents[4 : 4 + count], saved[:count])
            return tiled(name, options, derivatives + "j", [*saved[:count], *given], saved[count:])
