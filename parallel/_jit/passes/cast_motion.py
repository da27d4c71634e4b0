"""Cast motion: move casts into or out of regions, to where they fuse with a loop that runs anyway.

Inductor cannot fuse across a region's edge, so a cast there costs a pass over memory. No value changes. The rewrites
match what a decoder's train step needs, and are no general search.
"""

from operator import getitem

import torch
from torch import fx
from torch.fx import Node

from layers._core import select
from parallel._jit.ir import graphs
from parallel._jit.ir.calls import calls_by_region, replace_region
from parallel._jit.ir.graphs import aten, source
from parallel._jit.ir.partition import is_cheap
from parallel._torch.collectives import ALL_REDUCE

_CAST = aten._to_copy.default


def move_casts(graph: fx.Graph) -> None:
    for calls in calls_by_region(graph).values():
        _drop_unused_inputs(calls)
        _sink_upcasts(graph, calls)
        _hoist_downcast(graph, calls)
    graphs.eliminate_dead_code(graph)
    _sink_scaling(graph)


def _drop_unused_inputs(calls: list[Node]) -> None:
    """Dead argument elimination. A block is passed the whole context, and often reads only part of it."""
    inner = calls[0].meta["region"].graph
    read = [bool(node.users) for node in graphs.placeholders(inner)]
    if not all(read):
        replace_region(calls, select(graphs.placeholders(inner), read), graphs.outputs(inner))
        for call in calls:
            call.update_arg(0, list(select(call.args[0], read)))  # type: ignore[arg-type]


def _sink_upcasts(graph: fx.Graph, calls: list[Node]) -> None:
    """Let a block return its weight gradients in bfloat16, at half the memory. Their readers cast them to float32."""
    inner = calls[0].meta["region"].graph
    results, items = graphs.outputs(inner), [item for call in calls for item in call.users]
    # The cast before a sum over ranks joins the copy into its bucket.
    needed_wide = {_position(x) for x in items for user in x.users if not (is_cheap(user) or user.target is ALL_REDUCE)}
    moved = {i for i, result in enumerate(results) if _is_movable_upcast(result)} - needed_wide
    if not moved:
        return
    replace_region(calls, graphs.placeholders(inner), [source(x) if i in moved else x for i, x in enumerate(results)])
    for item in (item for item in items if _position(item) in moved):
        wide, item.meta["val"] = item.meta["val"], source(item).meta["val"][_position(item)]
        for user in list(item.users):  # a cast each: readers in different pieces would have to store a shared one
            with graph.inserting_before(user):
                cast = graph.call_function(_CAST, (item,), {"dtype": wide.dtype})
            cast.meta["val"] = wide
            user.replace_input_with(item, cast)


def _is_movable_upcast(node: Node) -> bool:
    """Not the upcast of a slice: returning that slice would keep its whole tensor alive."""
    if node.target is not _CAST or not _is_narrow(source(node), of=node):
        return False
    whole = graphs.base(source(node))
    return whole.op != "placeholder" and whole.meta["val"].numel() == node.meta["val"].numel()


def _hoist_downcast(graph: fx.Graph, calls: list[Node]) -> None:
    """In a chain of calls, let each also return its result in 16 bits, which the next would otherwise cast.

    A block's backward pass starts by casting its float32 cotangent. The call before makes that cotangent in a fused
    loop, where the cast costs no further read.
    """
    inner = calls[0].meta["region"].graph
    inputs, results = graphs.placeholders(inner), graphs.outputs(inner)
    for i, wide in enumerate(inputs if len(calls) > 1 else ()):
        cast = next((user for user in wide.users if user.target is _CAST and _is_narrow(user, of=wide)), None)
        given: list[Node] = [call.args[0][i] for call in calls]  # type: ignore[index, misc]
        chained = all(x.target is getitem and source(x) is call for x, call in zip(given[1:], calls, strict=False))
        if cast is None or not chained or len(set(map(_position, given[1:]))) > 1:
            continue
        made = results[_position(given[1])]
        if not is_cheap(made) or graphs.layout(made) != graphs.layout(wide):
            continue
        dtype = graphs.layout(cast).dtype
        replace_region(calls, [*inputs, cast], [*results, extra := graphs.append(inner, _CAST, made, dtype=dtype)])
        inner.erase_node(extra)  # other regions may still call the old graph
        with graph.inserting_before(calls[0]):
            narrow = [graphs.call(graph, _CAST, given[0], dtype=dtype)]
        for call in calls[:-1]:
            with graph.inserting_after(call):
                narrow.append(graphs.call(graph, getitem, call, len(results)))
        for call, x in zip(calls, narrow, strict=True):
            call.update_arg(0, [*call.args[0], x])  # type: ignore[misc]
        return


def _sink_scaling(graph: fx.Graph) -> None:
    """Make a product with a scalar again before each reader, with which it fuses. The head's gradient has one."""
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        tensors, readers = [x for x in node.all_input_nodes if not graphs.is_scalar(x)], list(graphs.readers(node))
        if any(x.target is ALL_REDUCE for reader in readers for x in reader.users):
            continue  # the reader widens it for a sum over ranks, which could then not start early
        if len(tensors) == 1 and all(map(is_cheap, readers)) and graphs.is_item(graphs.base(tensors[0])):
            for reader in dict.fromkeys(readers):
                with graph.inserting_before(reader):
                    for view in [x for x in reader.all_input_nodes if graphs.base(x) is node]:
                        reader.replace_input_with(view, graphs.made_again(graph, view, node))
    graphs.eliminate_dead_code(graph)


def _position(item: Node) -> int:
    return item.args[1]  # type: ignore[return-value]


def _is_narrow(node: Node, of: Node) -> bool:
    narrow = graphs.layout(node)
    return narrow.dtype in (torch.bfloat16, torch.float16) and graphs.layout(of) == narrow._replace(dtype=torch.float32)
