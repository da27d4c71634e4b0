"""Regions: subgraphs that are traced and compiled once, and appear in the outer graph as one opaque call."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from layers._core import Tensors, TensorSpec, is_in_place, trace
from parallel._jit.ir import aliases, graphs
from parallel._torch.tracing import run_on_fakes

_NUMBERS = itertools.count()
_REGIONS: weakref.WeakValueDictionary[int, "Opaque"] = weakref.WeakValueDictionary()


class Opaque:
    """One call in the outer graph, which `executable.build` replaces with the compiled region or loop."""

    alias_groups: aliases.AliasGroups

    def __init__(self, outputs: list[TensorSpec], graph: fx.Graph) -> None:
        self.outputs, self.number = outputs, next(_NUMBERS)
        self.draws = any(map(graphs.draws, graph.nodes))
        _REGIONS[self.number] = self

    def __call__(self, tensors: Tensors) -> list[Tensor]:
        return torch.ops.funczoo.region(list(tensors), self.number)


class Region(Opaque):
    """A graph whose outputs are new contiguous tensors, but for the last `saved`, which only a backward pass reads.

    `derivatives` is as in `Flat`. One that `keeps` is a pass of a block that recomputes nothing costly.
    """

    def __init__(self, graph: fx.Graph, saved: int = 0, derivatives: str = "", keeps: bool = False) -> None:
        self.derivatives, self.keeps = derivatives, keeps
        count = len(graphs.outputs(graph)) - saved
        visible = graphs.placeholders(graph) + graphs.outputs(graph)[:count]
        self.alias_groups = aliases.alias_groups(graph, visible, alias_groups_of)
        graphs.own_results(graph, count)
        self.graph, self.inputs = graph, [graphs.layout(node) for node in graphs.placeholders(graph)]
        super().__init__([graphs.layout(node) for node in graphs.outputs(graph)], graph)

    def __call__(self, tensors: Tensors) -> list[Tensor]:
        assert [TensorSpec.of(x) for x in tensors] == self.inputs
        return super().__call__(tensors) if self.outputs or self.draws else []


def _fake_outputs(tensors: Tensors, number: int) -> list[Tensor]:
    return [layout.empty() for layout in _REGIONS[number].outputs]


# This only ever runs on fake tensors: the executable calls the compiled region in its place.
torch.library.define("funczoo::region", "(Tensor[] tensors, int number) -> Tensor[]")
torch.library.impl("funczoo::region", "default", _fake_outputs)
torch.library.register_fake("funczoo::region", _fake_outputs)
REGION = torch.ops.funczoo.region.default


def alias_groups_of(node: fx.Node) -> aliases.AliasGroups:
    return _REGIONS[node.args[1]].alias_groups if node.target is REGION else []  # type: ignore[index]


def region_of(node: fx.Node) -> Region | None:
    """What it calls, unless that is a loop or it is no call."""
    return called if isinstance(called := node.meta.get("region"), Region) else None


def calls_by_region(graph: fx.Graph) -> dict[Region, list[fx.Node]]:
    calls = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=REGION):
        if region := region_of(node):
            calls[region].append(node)
    return calls


def replace_region(
    calls: Sequence[fx.Node], inputs: Sequence[fx.Node], results: Sequence[fx.Node], owned: int = 0
) -> None:
    """Point the calls at a copy of their region, with these of its nodes as inputs and results.

    The first `owned` results get memory of their own, even if they are now among the inputs.
    """
    new = Region(graphs.rewired(calls[0].meta["region"].graph, inputs, results), saved=len(results) - owned)
    values = run_on_fakes(lambda: [layout.empty() for layout in new.outputs], (), {})
    for call in calls:
        call.update_arg(1, new.number)
        call.meta |= {"region": new, "val": values}


def traced(fn: Callable[..., Tensors], inputs: Sequence[TensorSpec]) -> fx.Graph:
    """fn's graph, in which each call of a region holds that region."""
    graph = graphs.detach_constants(trace(fn, inputs, lambda graph: aliases.refuse_lost_writes(graph, alias_groups_of)))
    aliases.check_offsets(graph)
    for node in graph.nodes:
        if node.target is REGION:
            node.meta["region"] = _REGIONS[node.args[1]]
        elif is_in_place(node):
            raise RuntimeError(
                "A function under jit, or a block, remat or scan inside it, changed one of its arguments in place, or "
                "a tensor that it closes over. Compute a new value instead (x = x + y for x += y); jit's `donate` "
                "reuses an argument's memory."
            )
    return graph
