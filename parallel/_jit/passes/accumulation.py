"""In a summation's body, add each term to its total as soon as it exists, so that the terms are never all held."""

import bisect

from torch import fx
from torch.fx import Node

from parallel._jit.ir import graphs
from parallel._jit.ir.graphs import aten
from parallel._jit.ir.partition import is_cheap
from parallel._jit.loops.summation import calls_of_regions


def accumulate_early(graph: fx.Graph) -> None:
    """Move each store, with the cheap work that only it reads, to just before the next block."""
    place, regions = {node: i for i, node in enumerate(graph.nodes)}, calls_of_regions(graph)
    clock = [place[node] for node in regions]
    for store in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if graphs.is_scalar(store):  # it holds no memory, and would only make more pieces
            continue
        chain = _feeding(store)
        ready = max(place[x] for node in chain for x in node.all_input_nodes if x not in chain)
        if (tick := bisect.bisect_right(clock, ready)) < len(regions):
            for node in sorted(chain, key=place.__getitem__):
                if place[node] > clock[tick]:
                    regions[tick].prepend(node)


def _feeding(store: Node) -> set[Node]:
    chain, pending = {store}, [store]
    while pending:
        for node in pending.pop().all_input_nodes:
            if len(node.users) == 1 and (is_cheap(node) or graphs.is_alias(node)) and not graphs.has_effect(node):
                chain.add(node)
                pending.append(node)
    return chain
