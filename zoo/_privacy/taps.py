"""Layers that report the squared norm of their matrix's gradient, and never hand on the gradient itself.

That gradient is dy.T @ x. Its squared norm is also the sum of (x @ x.T) * (dy @ dy.T), the "ghost norm" (Li et al.,
arXiv:2110.05679). Each layer takes the cheaper of the two (Bu et al., arXiv:2205.10683). The result leaves as the
gradient of a probe, a scalar that the layer is given, and so it passes through `remat` and compiled blocks.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import layers
import parallel
from layers._core import GroupedLinear, at_least_float32, autocast_as, grouped_outer_square, mapped_like, replace_in
from parallel._internal import axes_in_scope, in_scope
from zoo._models.block import Block
from zoo.lora._layer import Adapted, AdaptedExperts

# (x, y, *groups) -> y, where the layer has made y from x with one of its matrices
Listener = Callable[..., Tensor]
Axes = tuple[str, ...]  # of the mesh, over which an example's tokens are spread

_PLAIN = layers.Linear, nn.Linear, GroupedLinear, layers.Embedding, nn.Embedding


def matrices_of(layer: nn.Module) -> tuple[str, ...]:
    """Those that can be listened to. A subclass may do anything with its weight, so it has none."""
    unusual = isinstance(layer, nn.Embedding) and (
        layer.padding_idx is not None or layer.max_norm or layer.scale_grad_by_freq or layer.sparse
    )
    if unusual or "forward" in vars(layer):
        return ()
    if type(layer) in (Adapted, AdaptedExperts):
        return "weight", "lora_a", "lora_b"
    return ("weight",) if type(layer) in _PLAIN else ()


def listening(module: nn.Module, listeners: Mapping[tuple[str, str], Listener]) -> nn.Module:
    """A copy of the module, with a listener for each (path of a layer, name of its matrix)."""
    chosen = [module.get_submodule(path) for path, _ in listeners]
    new = replace_in(module, {id(layer): _subclass(type(layer)) for layer in chosen})  # type: ignore[arg-type]
    for (path, name), listener in listeners.items():
        layer: Any = new.get_submodule(path)
        layer._listeners = {**layer._listeners, name: listener}
    for block in (each for each in new.modules() if isinstance(each, Block)):
        block.tile = None  # the norm of a sum over tiles is not the sum of their norms
    return new


class _Listening:
    _listeners: Mapping[str, Listener] = {}

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        plain = super().forward  # type: ignore[misc]
        x, *groups = inspect.signature(plain).bind(*args, **kwargs).args
        y = plain(x, *groups)
        return y if isinstance(self, Adapted) else self._tap("weight", x, y, *groups)

    def _tap(self, name: str, x: Tensor, y: Tensor, *groups: Tensor) -> Tensor:
        return self._listeners[name](x, y, *groups) if name in self._listeners else y


@functools.cache
def _subclass(base: type) -> type:
    return type(base.__name__, (_Listening, base), {"__module__": __name__})


class Probe(NamedTuple):
    """A listener. The gradient for `value` [] is the squared norm."""

    value: Tensor
    axes: Axes

    def __call__(self, x: Tensor, y: Tensor, *groups: Tensor) -> Tensor:
        square = _of_experts if groups else _of_linear if x.is_floating_point() else _of_embedding
        axes = {name: axes_in_scope()[name] for name in self.axes}
        # A tensor that a Function closes over may be dead in its backward pass, so the ranks' numbers are arguments.
        rule = _Rule(square, {name: axis._replace(number=None) for name, axis in axes.items()}, self.value.dtype)  # type: ignore[arg-type]
        (y,) = mapped_like([y], [self.value])
        return _Tap.apply(rule, y, self.value, *(axis.number for axis in axes.values()), x.detach(), *groups)


class _Rule:
    """No tuple, which `vmap` would take apart."""

    def __init__(self, square: Callable[..., Tensor], axes: dict[str, Any], dtype: torch.dtype) -> None:
        self.square, self.axes, self.dtype = square, axes, dtype

    def __call__(self, dy: Tensor, *saved: Tensor) -> Tensor:
        axes = {name: axis._replace(number=n) for (name, axis), n in zip(self.axes.items(), saved, strict=False)}
        with in_scope(axes), autocast_as(()):
            return self.square(tuple(axes), dy.detach().reshape(-1, dy.shape[-1]), *saved[len(axes) :]).to(self.dtype)


class _Tap(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(rule: _Rule, y: Tensor, probe: Tensor, *saved: Tensor) -> Tensor:
        return y.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.rule = inputs[0]
        ctx.save_for_backward(*inputs[3:])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        saved = ctx.saved_tensors
        return None, dy, ctx.rule(dy, *saved), *[None] * len(saved)


def _of_linear(axes: Axes, dy: Tensor, x: Tensor) -> Tensor:
    """dy [N, outputs], x [..., inputs] -> []."""
    x = x.reshape(len(dy), -1).to(dy.dtype)
    tokens, inputs, outputs = len(x) * (parallel.axis_size(axes) if axes else 1), x.shape[1], dy.shape[1]
    if tokens * (inputs + outputs) >= inputs * outputs:
        return sum_of_squares(parallel.psum(dy.T @ x, axes) if axes else dy.T @ x)
    x, dy = _whole(axes, x, dy)
    return (_wide(x @ x.T) * _wide(dy @ dy.T)).sum()


def _of_experts(axes: Axes, dy: Tensor, x: Tensor, groups: Tensor, ends: Tensor) -> Tensor:
    if axes:
        dy, x, groups = _whole(axes, dy, x, groups)
        order = groups.argsort(stable=True)
        dy, x, ends = dy[order], x[order], parallel.psum(ends, axes)
    # A GPU's grouped product takes only widths that are multiples of 8, and an adapter's rank may be none.
    return grouped_outer_square(dy, F.pad(x, (0, -x.shape[1] % 8)), ends)


def _of_embedding(axes: Axes, dy: Tensor, ids: Tensor) -> Tensor:
    return sum_of_squares(by_id(*_whole(axes, dy, ids.flatten())))


def by_id(dy: Tensor, ids: Tensor) -> Tensor:
    """The gradient of a table from which `ids` [N] read dy's rows [N, D], without the table's other rows.

    Row i of the result [N, D] is for the i-th id in sorted order, and is zero if that id has come before.
    """
    ordered, order = ids.sort(stable=True)
    starts = F.pad(ordered[1:] != ordered[:-1], (1, 0), value=True)
    first = torch.where(starts, torch.arange(len(ids), device=ids.device), 0).cummax(0).values
    slots = torch.zeros_like(first).scatter(0, order, first)
    # Unlike index_add, an embedding adds up its gradient in a fixed order.
    return torch.ops.aten.embedding_dense_backward(_wide(dy), slots, len(ids), -1, False)


def _whole(axes: Axes, *tensors: Tensor) -> tuple[Tensor, ...]:
    """All the tokens of the example, in any order."""
    return parallel.all_gather(tensors, axes, tiled=True) if axes else tensors


def _wide(x: Tensor) -> Tensor:
    return x.to(at_least_float32(x.dtype))


def sum_of_squares(x: Tensor) -> Tensor:
    return _wide(x).square().sum()
