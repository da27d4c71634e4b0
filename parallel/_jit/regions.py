"""Regions: functions that are traced and compiled once, and appear in the outer graph as one opaque call."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from layers._torch.functorch import Dims, outside_transforms, unwrap, vmap_levels, wrap
from layers._transforms.flat import Flat, Tensors, is_inexact, replace, select
from layers._transforms.lift import Build
from layers._transforms.regions import Remat, Shortcut
from parallel._jit import graphs
from parallel._jit.partition import partition
from parallel._torch.tracing import Layout, is_in_place, trace

_NUMBERS = itertools.count()
_REGIONS: weakref.WeakValueDictionary[int, "Region"] = weakref.WeakValueDictionary()


class Region:
    """A graph whose outputs are new contiguous tensors, but for the last `saved`, which only a backward pass reads."""

    def __init__(self, graph: fx.Graph, saved: int = 0) -> None:
        results, taken = graphs.outputs(graph), set(graphs.placeholders(graph))
        for i, node in enumerate(results[: len(results) - saved]):
            if graphs.base(node) in taken or not node.meta["val"].is_contiguous():
                results[i] = graphs.dense_copy(graph, node)
            taken.add(graphs.base(results[i]))
        graph.output_node().args = (tuple(results),)
        graphs.drop_dead(graph)
        self.graph, self.number = graph, next(_NUMBERS)
        self.inputs = [graphs.layout(node) for node in graphs.placeholders(graph)]
        self.outputs = [graphs.layout(node) for node in results]
        _REGIONS[self.number] = self

    def __call__(self, tensors: Tensors) -> list[Tensor]:
        assert [Layout.of(x) for x in tensors] == self.inputs
        return torch.ops.funczoo.region(list(tensors), self.number) if self.outputs else []


def _fake_outputs(tensors: Tensors, number: int) -> list[Tensor]:
    return [layout.empty() for layout in _REGIONS[number].outputs]


# This only ever runs on fake tensors: the executable calls the compiled region in its place.
torch.library.define("funczoo::region", "(Tensor[] tensors, int number) -> Tensor[]")
torch.library.impl("funczoo::region", "default", _fake_outputs)
torch.library.register_fake("funczoo::region", _fake_outputs)
REGION = torch.ops.funczoo.region.default


def traced(fn: Callable[..., Tensors], inputs: Sequence[Layout]) -> fx.Graph:
    """fn's graph, in which each call of a region holds that region."""
    graph = graphs.detach_constants(trace(fn, inputs))
    for node in graph.nodes:
        if node.target is REGION:
            node.meta["region"] = _REGIONS[node.args[1]]
        elif is_in_place(node):
            raise RuntimeError(
                "A function under jit changed one of its arguments in place. Return the new value instead; "
                "jit's `donate` reuses the argument's memory for it."
            )
    return graph


class Compiler:
    """The regions of one trace. `layers` reaches it through `COMPILER`."""

    def __init__(self) -> None:
        self.cache: dict[Hashable, Any] = {}
        self.checks: dict[Hashable, Callable[[], None]] = {}  # to run on the host before every call

    def cached(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self.cache:
            self.cache[key] = make()
        return self.cache[key]

    def result_builder(self, flat: Flat, tensors: Tensors, built: list[Build]) -> Build:
        return self.cached(("result", flat.key, tuple((x.shape, x.dtype) for x in tensors)), lambda: built[0])

    def call(self, flat: Flat, tensors: Tensors) -> Tensors:
        batched = _Batched(flat, tensors, (False,) * len(tensors))
        with outside_transforms(), torch.no_grad():
            plain = [x.detach() for x in batched.tensors]
            inputs = tuple(map(Layout.of, plain))
            results = self.cached((batched.key, inputs), lambda: Region(traced(batched.fn, inputs)))(plain)
        return batched.wrap(results)

    def call_for_backward(
        self, flat: Flat, tensors: Tensors, wanted: tuple[bool, ...], remat: Remat
    ) -> tuple[Tensors, Shortcut]:
        batched = _Batched(flat, tensors, wanted)

        def make() -> tuple[Region, Region, list[int], int]:
            joint, count = _joint(batched.fn, inputs, wanted)
            halves = partition(joint, len(inputs), count, remat)
            return Region(halves.forward, halves.saved), Region(halves.backward), halves.reads, count

        with outside_transforms(), torch.no_grad():
            inputs = tuple(map(Layout.of, batched.tensors))
            forward, backward, reads, count = self.cached((batched.key, inputs, wanted, remat), make)
            results = forward(batched.tensors)

        def shortcut(cotangents: Tensors) -> Tensors | None:
            now = _Batched(flat, cotangents, (True,) * len(cotangents))
            if now.sizes != batched.sizes:  # as under jacrev, which maps over the cotangents alone
                return None
            with outside_transforms(), torch.no_grad():
                available = [*batched.tensors, *(x.contiguous() for x in now.tensors), *results]
                gradients = backward([available[i] for i in reads])
            return now.wrap(gradients)

        return batched.wrap(results[:count]), shortcut


def _joint(fn: Callable[..., Tensors], inputs: Sequence[Layout], wanted: tuple[bool, ...]) -> tuple[fx.Graph, int]:
    """The graph that `partition` takes, and how many outputs fn has."""
    count = 0

    def both(*tensors: Tensor) -> Tensors:
        nonlocal count
        leaves = [x.detach().requires_grad_() for x in select(tensors, wanted)]
        with torch.enable_grad():
            outputs = fn(*replace(tensors, wanted, leaves))
        count, floating = len(outputs), list(filter(is_inexact, outputs))
        cotangents = [torch.empty(y.shape, dtype=y.dtype, device=y.device) for y in floating]
        live = [y.requires_grad for y in floating]
        if any(live):
            gradients = torch.autograd.grad(
                select(floating, live), leaves, select(cotangents, live), materialize_grads=True
            )
        else:
            gradients = tuple(map(torch.zeros_like, leaves))
        return *outputs, *cotangents, *gradients

    return traced(both, inputs), count


class _Batched:
    """A call under any number of vmaps, as a call on plain tensors of a function that does the vmaps itself.

    The `each` tensors get a copy for every mapped example, because each example has its own gradient for them.
    """

    def __init__(self, flat: Flat, tensors: Tensors, each: tuple[bool, ...]) -> None:
        levels = vmap_levels()
        unwrapped = [unwrap(x, [level for level, _ in levels]) for x in tensors]
        used = [any(each) or any(dims[i] is not None for _, dims in unwrapped) for i in range(len(levels))]
        self.levels, self.sizes = ([pair[i] for pair in select(levels, used)] for i in (0, 1))
        self.tensors, in_dims = [], []
        with outside_transforms(), torch.no_grad():
            for (x, dims), expand in zip(unwrapped, each, strict=True):
                x, mapped = self._in_front(x, tuple(select(dims, used)), expand)
                self.tensors.append(x)
                in_dims.append(mapped)
        self.key, self.fn = (flat.key, tuple(in_dims)), flat.fn
        for i in range(len(self.levels)):
            self.fn = torch.vmap(self.fn, in_dims=tuple(dims[i] for dims in in_dims))

    def _in_front(self, x: Tensor, dims: Dims, expand: bool) -> tuple[Tensor, Dims]:
        """Move the mapped dimensions to the front, the outermost level's first."""
        placed = 0
        for dim, size in zip(reversed(dims), reversed(self.sizes), strict=True):
            if dim is not None:
                x = x.movedim(placed + dim, placed) if dim else x
            elif expand:
                x = x.unsqueeze(placed).expand(*x.shape[:placed], size, *x.shape[placed:])
            placed += dim is not None or expand
        return x, tuple(0 if dim is not None or expand else None for dim in dims)

    def wrap(self, results: Tensors) -> list[Tensor]:
        return [wrap(x, self.levels) for x in results]
