"""Which matrices of a module get their whole gradient from one call of one layer, found by tracing it.

Only for those is a layer's norm the parameter's. One that is also read directly, or whose layer runs twice, has a sum
of gradients, and so each example's is made and kept.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node

import layers
from layers import Context, Logits
from layers._core import (
    AMBIENT,
    COMPILER,
    DependsOnValues,
    ForeignTensor,
    Params,
    RoutedLogits,
    TensorSpec,
    lift,
    outside_transforms,
    replace_in,
    setting,
    trace,
)
from zoo._privacy.taps import listening, matrices_of

Site = tuple[str, str]  # the path of a layer, and the name of a matrix in it


class Uses(NamedTuple):
    once: dict[str, Site]  # by parameter
    head: str | None = None  # the weight of the module's `Logits`, if nothing else reads it but `tied`
    tied: Site | None = None  # where the tokens are looked up in that weight


_KNOWN: weakref.WeakKeyDictionary[nn.Module, Uses] = weakref.WeakKeyDictionary()


def uses_in(module: nn.Module, params: Params, row: Tensor, dtype: torch.dtype, trained: Sequence[str] = ()) -> Uses:
    """`row` [1, T] has the shape of the tokens. What the zoo's own decoder does never changes, and is remembered."""
    if module in _KNOWN:
        return _KNOWN[module]
    is_ours = getattr(module, "_is_constant", False)
    try:
        with outside_transforms(), torch.no_grad(), setting(COMPILER, None), setting(AMBIENT, None):
            found = _traced(module, params, row, dtype, () if is_ours else trained)
    except (DependsOnValues, ForeignTensor):  # it runs only eagerly, and may do anything
        found = Uses({})
    if is_ours:
        _KNOWN[module] = found
    return found


def _traced(module: nn.Module, params: Params, row: Tensor, dtype: torch.dtype, trained: Sequence[str]) -> Uses:
    """A module may run otherwise with gradients on, or have a backward pass of its own, so `trained` get gradients."""
    names = {id(p): name for name, p in module.named_parameters()}
    sites = {
        (path, own): names[id(layer._parameters[own])]
        for path, layer in module.named_modules()
        for own in matrices_of(layer)
    }
    calls: dict[str, list[tuple[Site, bool]]] = defaultdict(list)  # and whether the input was the tokens
    heads: list[str] = []
    # What else it holds, such as a patch's tensors, must be an input of the trace. Its own weights are not used.
    held = lift(replace_in(module, {id(p): layers.weight(*p.shape) for p in module.parameters()}))

    def forward(weights: Params, probe: Tensor | int, tokens: Tensor, others: Sequence[Tensor]) -> list[Tensor]:
        def count(site: Site, x: Tensor) -> None:
            calls[sites[site]].append((site, x is tokens))

        listeners: dict[Site, Any] = {
            site: _Cut(_Opaque(functools.partial(count, site)), probe if name in trained else 0)
            for site, name in sites.items()
        }
        own = listening(held.build(others), listeners)
        output: Any = layers.apply(own, weights, tokens, Context.create(tokens, torch.zeros_like(tokens), dtype=dtype))
        if type(output) in (Logits, RoutedLogits):
            heads.extend(name for name, x in weights.items() if x is output.weight)
        return [output.hidden] if heads else [x for x in lift(output).tensors if x.is_floating_point()]

    def both_passes(*tensors: Tensor) -> list[Tensor]:
        weights, (tokens, *others) = dict(zip(params, tensors, strict=False)), tensors[len(params) :]
        if not trained:
            return forward(weights, 0, tokens, others)
        moving = {name: weights[name] for name in trained}
        probe = tokens.new_zeros((), dtype=dtype)
        outputs, pull = torch.func.vjp(lambda w, probe: forward(weights | w, probe, tokens, others), moving, probe)[:2]
        counted = {name: list(each) for name, each in calls.items()}
        gradients = pull(outputs)[0].values()
        calls.update(counted)  # `remat` has called its layers again
        return [*gradients, *outputs]

    graph = trace(both_passes, [TensorSpec.of(x).dense() for x in (*params.values(), row, *held.tensors)]).graph
    graph.eliminate_dead_code()
    inputs = graph.find_nodes(op="placeholder")
    results: Any = graph.output_node().args[0]
    read = {name for name, node in zip(params, inputs, strict=False) if not all(map(_is_zero, node.users))}
    read |= {name for name, node in zip(trained, results, strict=False) if not _is_zero(node)}
    once = {name: each[0][0] for name, each in calls.items() if len(each) == 1 and name not in (*read, *heads)}
    if not heads or (head := heads[0]) in read or [is_lookup for _, is_lookup in calls[head]] not in ([], [True]):
        return Uses(once)
    return Uses(once, head, calls[head][0][0] if calls[head] else None)


def _is_zero(node: Node) -> bool:
    """As the gradient is for a matrix that only its layer reads, since the listeners cut that off."""
    return node.target in (torch.ops.aten.zeros_like.default, torch.ops.aten.zeros.default)


class _Opaque:
    """A function that copies of a module share, with all that it closes over."""

    def __init__(self, f: Any) -> None:
        self._f = f

    def __call__(self, *args: Any) -> None:
        self._f(*args)


class _Cut(NamedTuple):
    """A listener whose result depends on x, and no longer on the matrix. Through `probe` it still needs a gradient."""

    note: _Opaque
    probe: Tensor | int

    def __call__(self, x: Tensor, y: Tensor, *groups: Tensor) -> Tensor:
        self.note(x)
        return (x.sum() + self.probe).to(y.dtype).expand(y.shape).clone()
