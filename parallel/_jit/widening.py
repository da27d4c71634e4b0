"""Move a region's last casts to float32 out of it, and into the loops that read them.

A block's weight gradients come out of bfloat16 products. They then wait in that dtype, and the optimizer reads half
the bytes. No value changes.
"""

from collections import defaultdict

import torch
from torch import fx
from torch.fx import Node

from parallel._jit import graphs
from parallel._jit.calls import REGION, Region
from parallel._jit.graphs import aten, source
from parallel._jit.partition import is_cheap


def widen_late(graph: fx.Graph) -> None:
    calls = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=REGION):
        if isinstance(node.meta["region"], Region):
            calls[node.meta["region"]].append(node)
    for region, nodes in calls.items():
        results, items = graphs.outputs(region.graph), [item for node in nodes for item in node.users]
        whole = {item.args[1] for item in items if not all(map(is_cheap, item.users))}
        moved = {i for i, result in enumerate(results) if i not in whole and _widens(result)}
        if not moved:
            continue
        narrowed = [source(result) if i in moved else result for i, result in enumerate(results)]
        new = Region(graphs.rewired(region.graph, graphs.placeholders(region.graph), narrowed), saved=len(results))
        values = graphs.run_on_fakes(lambda layouts: [x.empty() for x in layouts], (new.outputs,), {})
        for node in nodes:
            node.args, node.meta["region"], node.meta["val"] = (node.args[0], new.number), new, values
        for item in items:
            if item.args[1] in moved:
                _widen_for_each_user(graph, item, values[item.args[1]])  # type: ignore[index]


def _widens(node: Node) -> bool:
    if node.target is not aten._to_copy.default or graphs.base(source(node)).op == "placeholder":
        return False
    before, after = graphs.layout(source(node)), graphs.layout(node)
    return before.dtype in (torch.bfloat16, torch.float16) and after == before._replace(dtype=torch.float32)


def _widen_for_each_user(graph: fx.Graph, item: Node, narrow: torch.Tensor) -> None:
    """One cast for all of them would be stored, as they end up in different pieces."""
    wide, item.meta["val"] = item.meta["val"], narrow
    for user in list(item.users):
        with graph.inserting_before(user):
            cast = graph.call_function(aten._to_copy.default, (item,), {"dtype": wide.dtype})
        cast.meta["val"] = wide
        user.replace_input_with(item, cast)
