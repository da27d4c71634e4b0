"""A block's tangent and higher orders read the products that its earlier calls made, and do not make them again.

Each such rule is traced as a function of the block's inputs, so it starts by repeating the passes before it. Value
numbering through the calls finds what is repeated. The earlier call then returns that, and the later one takes it.

`remat` still decides what may wait. A tangent reads from the call that it follows at once. Across a longer gap, only a
block that keeps its activations gives up more than it has saved anyway.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx import Node

from parallel._jit.ir import graphs
from parallel._jit.ir.calls import Region, calls_by_region, region_of, replace_region
from parallel._jit.ir.graphs import aten
from parallel._jit.ir.values import Numbering, is_kernel

_PRODUCTS = aten.mm.default, aten.bmm.default, aten.addmm.default


class _Maker(NamedTuple):
    call: Node
    node: Node  # in that call's region
    lasts: bool  # whether the value may wait for any later call
    run: int  # counts the calls that are no tangents


def share_products(graph: fx.Graph) -> None:
    """It must come before dead code goes, which may take the first block's backward pass."""
    calls = calls_by_region(graph)
    if not any(map(_repeats, calls)):
        return
    makers = _makers(graph)
    # Every call of a region takes the same nodes, so there are no more regions to compile than before.
    taken = {
        region: _frontier(region.graph, set.intersection(*(set(makers[call]) for call in own)))
        for region, own in calls.items()
    }
    results = {region: graphs.outputs(region.graph) for region in calls}
    reads: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
    for region, own in calls.items():
        for call in own:
            for maker in (makers[call][node] for node in taken[region]):
                if maker.node not in (given := results[maker.call.meta["region"]]):
                    given.append(maker.node)
                reads[call].append((maker.call, given.index(maker.node)))
    changed = [region for region in calls if taken[region] or len(results[region]) > len(region.outputs)]
    for region in changed:
        inputs = [*graphs.placeholders(region.graph), *taken[region]]
        replace_region(calls[region], inputs, results[region], owned=len(region.outputs) if taken[region] else 0)
    for call, places in reads.items():
        call.update_arg(0, [*call.args[0], *(_item(graph, *place) for place in places)])  # type: ignore[misc]
    graphs.eliminate_dead_code(graph)
    for region in changed:
        _drop_unused_results([call for call in calls[region] if call.users])


def _repeats(region: Region) -> bool:
    """A first backward pass repeats only what `remat` has told it to."""
    return region.derivatives not in ("", "v")


def _makers(graph: fx.Graph) -> dict[Node, dict[Node, _Maker]]:
    """For each call, the costly nodes of its region that it may read from an earlier call."""
    numbering, run = Numbering(), 0
    numbers: dict[Node, Hashable] = {}
    latest: dict[Hashable, _Maker] = {}
    makers: dict[Node, dict[Node, _Maker]] = {}
    costly = {region: sorted(_costly(region.graph)) for region in calls_by_region(graph)}
    keeping: set[Node] = set()
    for outer in graph.nodes:
        if not (region := region_of(outer)):
            numbers[outer] = numbering.of(outer, numbers)
            continue
        inner = numbering.within(region.graph, [numbers[x] for x in outer.args[0]])
        results = graphs.outputs(region.graph)
        numbers[outer] = tuple(inner[node] for node in results)
        run += not region.derivatives.endswith("j")
        known = {node: latest[inner[node]] for node in costly[region] if _repeats(region) and inner[node] in latest}
        makers[outer] = {node: maker for node, maker in known.items() if maker.lasts or maker.run == run}
        if region.keeps or any(maker.call in keeping for maker in makers[outer].values()):
            keeping.add(outer)
        for node in costly[region]:
            if node not in makers[outer]:
                latest[inner[node]] = _Maker(outer, node, outer in keeping or node in results, run)
    return makers


def _costly(graph: fx.Graph) -> set[Node]:
    """The products, their sums, and the results of our kernels and of inner blocks."""
    found: set[Node] = set()
    for node in graphs.operations(graph):
        maker, terms = graphs.source(node) if graphs.is_item(node) else node, map(graphs.base, node.all_input_nodes)
        is_sum = node.target is aten.add.Tensor and len(node.all_input_nodes) == 2 and found.issuperset(terms)
        is_made = maker.target in _PRODUCTS or is_kernel(maker) or region_of(maker)
        if (is_sum or is_made) and isinstance(node.meta.get("val"), torch.Tensor):
            found.add(node)
    return found


def _frontier(graph: fx.Graph, offered: set[Node]) -> list[Node]:
    """Those of the offered nodes that the rest of the graph reads."""
    rest = graphs.needed(graphs.operations(graph), graphs.outputs(graph), offered)
    read = {x for node in (*rest, graph.output_node()) for x in node.all_input_nodes}
    return [node for node in graph.nodes if node in offered and node in read]


def _item(graph: fx.Graph, call: Node, position: int) -> Node:
    with graph.inserting_after(call):
        return next((x for x in call.users if x.args[1] == position), None) or graphs.call(
            graph, getitem, call, position
        )


def _drop_unused_results(calls: Sequence[Node]) -> None:
    """Such as the weights' gradients, where only their tangents are asked for."""
    items: list[Any] = [item for call in calls for item in call.users]
    used = sorted({item.args[1] for item in items})
    if calls and len(used) < len((region := calls[0].meta["region"]).outputs):
        results = graphs.outputs(region.graph)
        replace_region(calls, graphs.placeholders(region.graph), [results[i] for i in used])
        for item in items:
            item.update_arg(1, used.index(item.args[1]))
