"""Scheduling of collectives: they overlap with arithmetic, and whole weights live only while they are used.

This is fully sharded data parallelism (ZeRO-3) as a compiler pass, an idea also found in SimpleFSDP (Zhang et al.,
arXiv:2411.00284). The traced step gathers every weight, computes, all-reduces every gradient and keeps a share. Here
the collectives move, so that one block's run while its neighbour computes. There is no bucketing, so each weight has
its own collectives, and no cost model: the distance is always one call of a region.
"""

import bisect
from collections import defaultdict

import torch
from torch import fx
from torch.fx import Node

from parallel._jit.ir import graphs
from parallel._jit.ir.calls import REGION
from parallel._jit.ir.graphs import aten, is_alias, source
from parallel._jit.loops.summation import calls_of_regions
from parallel._torch.collectives import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER, WAIT

_PREPARATIONS = aten.constant_pad_nd.default, aten.clone.default


def schedule(graph: fx.Graph) -> None:
    if any(map(graphs.is_collective, graph.nodes)):
        _form_reduce_scatters(graph)
        _prefetch_gathers(graph)
        graphs.eliminate_dead_code(graph)
        _sink_waits(graph)
        _hoist_reductions(graph)


def _form_reduce_scatters(graph: fx.Graph) -> None:
    """own_rows(all_reduce(x)) becomes reduce_scatter(x), also where other terms are added in between."""
    own_rows = torch.ops.funczoo.own_rows.default
    pending = [node for node in graph.nodes if node.target is own_rows]
    while pending:
        node = pending.pop()
        whole, (size, rank, group) = source(node), node.args[1:]
        shape = whole.meta["val"].shape
        terms = [x for x in whole.args if isinstance(x, Node) and x.meta["val"].shape == shape]
        if len(whole.users) > 1:
            continue
        with graph.inserting_before(whole):
            if whole.target is aten.add.Tensor and len(terms) == 2:
                pending += (shares := [graphs.call(graph, own_rows, x, size, rank, group) for x in terms])
                new = graphs.call(graph, aten.add.Tensor, *shares, **whole.kwargs)
            elif (
                whole.target is WAIT and source(whole).target is ALL_REDUCE and source(whole).args[1:] == ("sum", group)
            ):
                x, extra = source(source(whole)), -shape[0] % size
                x = (
                    graphs.call(graph, aten.constant_pad_nd.default, x, [0, 0] * (len(shape) - 1) + [0, extra])
                    if extra
                    else x
                )
                new = graphs.call(graph, WAIT, graphs.call(graph, REDUCE_SCATTER, x, "sum", size, group))
                new = graphs.call(graph, aten.slice.Tensor, new, 0, 0, len(node.meta["val"]))
            else:
                continue
        node.replace_all_uses_with(new)
        graph.erase_node(node)
        graph.erase_node(whole)


def _timeline(graph: fx.Graph) -> tuple[dict[Node, int], list[Node], list[int]]:
    """Each node's place in the graph, the calls of regions, and their places. A `tick` is an index into those."""
    place = {node: i for i, node in enumerate(graph.nodes)}
    regions = calls_of_regions(graph)
    return place, regions, [place[node] for node in regions]


def _prefetch_gathers(graph: fx.Graph) -> None:
    """Gather a weight again for each block that reads it, starting one block ahead."""
    place, regions, clock = _timeline(graph)
    uses: dict[tuple[int, Node], list[Node]] = defaultdict(list)
    for wait in (node for node in place if node.target is WAIT and source(node).target is ALL_GATHER):
        if _before_preparation(source(source(wait))).op == "placeholder":
            for reader in sorted(set(graphs.readers(wait)), key=place.__getitem__):
                uses[bisect.bisect_left(clock, place[reader]), wait].append(reader)
    for (tick, wait), readers in uses.items():
        copies: dict[Node, Node] = {}
        with graph.inserting_before(regions[tick - 1] if tick else readers[0]):
            _copy_chain(graph, source(wait), copies)
        for reader in readers:
            with graph.inserting_before(reader):
                for read in [x for x in reader.all_input_nodes if graphs.base(x) is wait]:
                    reader.replace_input_with(read, _copy_chain(graph, read, copies))


def _before_preparation(node: Node) -> Node:
    while is_alias(node) or node.target in _PREPARATIONS:
        node = source(node)
    return node


def _copy_chain(graph: fx.Graph, node: Node, copies: dict[Node, Node]) -> Node:
    if node.op != "placeholder" and node not in copies:
        copied = _copy_chain(graph, source(node), copies)
        copies[node] = graph.node_copy(node, lambda _: copied)
    return copies.get(node, node)


def _sink_waits(graph: fx.Graph) -> None:
    """Move each wait, with the views of its result, to just before the first operation that needs the values."""
    moving: set[Node] = set()

    def bring(node: Node, before: Node) -> None:
        for read in node.all_input_nodes:
            if read in moving:
                moving.remove(read)
                bring(read, before)
                before.prepend(read)

    first_of_run = None
    for node in list(graph.nodes):
        if node.target is WAIT or (is_alias(node) and source(node) in moving):
            moving.add(node)
        elif graphs.is_collective(node) or node.target is REGION or node.op != "call_function":
            bring(node, node)
            first_of_run = None
        else:
            # A wait ends a piece. So those for gradients go before the optimizer's run of operations, not amid it.
            first_of_run = first_of_run or node
            sums = all(
                source(graphs.base(x)).target in (ALL_REDUCE, REDUCE_SCATTER)
                for x in node.all_input_nodes
                if x in moving
            )
            bring(node, first_of_run if sums else node)


def _hoist_reductions(graph: fx.Graph) -> None:
    """Start each sum before the next block runs, and finish it after that block, which frees the whole gradient."""
    place, regions, clock = _timeline(graph)
    for node in (node for node in place if node.target in (ALL_REDUCE, REDUCE_SCATTER)):
        chain = [node]
        while is_alias(source(chain[0])) or source(chain[0]).target in _PREPARATIONS:
            chain.insert(0, source(chain[0]))
        tick = bisect.bisect_right(clock, place[source(chain[0])])
        for moved, at in (*((link, tick) for link in chain), *((wait, tick + 1) for wait in node.users)):
            if at < len(regions) and clock[at] < place[moved]:
                regions[at].prepend(moved)
                place[moved] = clock[at] - 1
