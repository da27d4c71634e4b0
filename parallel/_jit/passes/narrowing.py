"""A value that waits only to be cast to 16 bits is cast first, and waits at half the size."""

import bisect

import torch
from torch import fx

from parallel._jit.ir import graphs
from parallel._jit.ir.calls import REGION
from parallel._jit.ir.graphs import aten, is_alias, source

NARROWED = "narrowed"  # marks a cast that takes over a value's waiting


def narrow_early(graph: fx.Graph) -> None:
    """Gradients are such values: each block's backward pass makes some, and the optimizer comes after all blocks."""
    place = {node: i for i, node in enumerate(graph.nodes)}
    regions = [node for node in place if node.target is REGION]
    clock = [place[node] for node in regions]
    casts = graph.find_nodes(op="call_function", target=aten._to_copy.default) if regions else ()
    for cast in (node for node in casts if node.all_input_nodes):  # under vmap, torch casts plain numbers too
        wide, chain = graphs.base(source(cast)), [cast]
        narrows = graphs.layout(cast).dtype == torch.bfloat16 and graphs.layout(wide).dtype.itemsize > 2
        if not narrows or wide.op != "call_function" or list(graphs.readers(wide)) != [cast]:
            continue
        while is_alias(source(chain[0])):
            chain.insert(0, source(chain[0]))
        tick = bisect.bisect_right(clock, place[wide])
        for node in chain if tick < len(regions) else ():
            if place[node] > clock[tick]:
                regions[tick].prepend(node)
                place[node], cast.meta[NARROWED] = clock[tick] - 1, True
