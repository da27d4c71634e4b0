"""Scheduling of collectives: they overlap with arithmetic, and whole weights live only while they are used.

This is fully sharded data parallelism (ZeRO-3) as a compiler pass, an idea also found in SimpleFSDP (Zhang et al.,
arXiv:2411.00284). The traced step gathers every weight, computes, all-reduces every gradient and keeps a share. Here
the collectives move, so that one block's run while its neighbour computes. A block's tensors share a bucket.
There is no cost model: the distance is always one call of a region.
"""

import bisect
from collections import defaultdict
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from parallel._jit.ir import graphs
from parallel._jit.ir.calls import REGION
from parallel._jit.ir.graphs import aten, is_alias, source
from parallel._jit.ir.partition import is_cheap
from parallel._jit.loops.summation import calls_of_regions
from parallel._jit.passes.bucketing import buckets, finish_bucket, is_cast, start_bucket
from parallel._jit.passes.updates import IN_TURN
from parallel._torch.collectives import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER, WAIT, place_in
from parallel._torch.replicas import replicas_of

_SUMS = ALL_REDUCE, REDUCE_SCATTER


def schedule(graph: fx.Graph) -> None:
    if any(map(graphs.is_collective, graph.nodes)):
        _form_reduce_scatters(graph)
        _prefetch_gathers(graph)
        graphs.eliminate_dead_code(graph)
        _sink_waits(graph)
        _hoist_reductions(graph)
        _finish_before_last_reductions(graph)
        _bucket_reductions(graph)
        graphs.eliminate_dead_code(graph)


def gathered_inputs(graph: fx.Graph) -> list[Node]:
    """The waits for gathers of the graph's inputs, such as weights."""
    waits = (node for node in graph.find_nodes(op="call_function", target=WAIT) if source(node).target is ALL_GATHER)
    return [wait for wait in waits if _before_preparation(source(source(wait))).op == "placeholder"]


def _form_reduce_scatters(graph: fx.Graph) -> None:
    """own_rows(all_reduce(x)) becomes reduce_scatter(x), also where a cast or other terms come in between.

    Where parameters have replicas, an all-reduce of the shares follows, which alone crosses between the hosts.
    """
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
            elif is_cast(whole):
                with graph.inserting_before(node):
                    pending.append(graphs.call(graph, own_rows, source(whole), size, rank, group))
                    new = graphs.call(graph, aten._to_copy.default, pending[-1], dtype=graphs.layout(whole).dtype)
            elif whole.target is WAIT and _sums_over(source(whole), group):
                x, extra = source(source(whole)), -shape[0] % size
                if extra:
                    x = graphs.call(graph, aten.constant_pad_nd.default, x, [0, 0] * (len(shape) - 1) + [0, extra])
                new = graphs.call(graph, WAIT, graphs.call(graph, REDUCE_SCATTER, x, "sum", size, group))
                with graph.inserting_before(node):  # after all the reduce-scatters, so that those can share buckets
                    if replicas := replicas_of(group):
                        new = graphs.call(graph, ALL_REDUCE, new, "sum", replicas.across.group_name)
                        new = graphs.call(graph, WAIT, new)
                    new = graphs.call(graph, aten.slice.Tensor, new, 0, 0, len(node.meta["val"]))
            else:
                continue
        node.replace_all_uses_with(new)
        graph.erase_node(node)
        graph.erase_node(whole)


def _sums_over(node: Node, shards: Any) -> bool:
    """Whether it is a sum over the ranks of this group and of all its replicas."""
    if node.target is not ALL_REDUCE or node.args[1] != "sum":
        return False
    replicas = replicas_of(shards)
    return place_in(str(node.args[2]))[1] == replicas.everyone.size() if replicas else node.args[2] == shards


def _timeline(graph: fx.Graph) -> tuple[dict[Node, int], list[Node], list[int]]:
    """Each node's place in the graph, the calls of regions, and their places. A `tick` is an index into those."""
    place = {node: i for i, node in enumerate(graph.nodes)}
    regions = calls_of_regions(graph)
    return place, regions, [place[node] for node in regions]


def _prefetch_gathers(graph: fx.Graph) -> None:
    """Gather a weight again for each block that reads it, starting one block ahead."""
    place, regions, clock = _timeline(graph)
    uses = defaultdict[int, dict[Node, list[Node]]](dict)  # by tick and wait, the readers
    for wait in gathered_inputs(graph):
        first = last = -2
        for reader in sorted(set(graphs.readers(wait)), key=place.__getitem__):
            tick = bisect.bisect_left(clock, place[reader])
            # A gather for the very next block would start while the weight is still here, so it stays instead.
            first, last = first if tick <= last + 1 else tick, tick
            uses[first].setdefault(wait, []).append(reader)
    for tick, readers in sorted(uses.items()):  # so a block's bucket is unpacked and freed before the next is made
        alone = [wait for wait in readers if not regions or IN_TURN in wait.meta]
        together = buckets([wait for wait in readers if wait not in alone], source)
        for waits in (*together, *([wait] for wait in alone)):
            reader = min((readers[wait][0] for wait in waits), key=place.__getitem__)
            copies = _gather_again(graph, waits, regions[tick - 1] if tick else reader, reader)
            for user in sorted({x for wait in waits for x in readers[wait]}, key=place.__getitem__):
                with graph.inserting_before(user):
                    for read in [x for x in user.all_input_nodes if graphs.base(x) in waits]:
                        user.replace_input_with(read, _copy_chain(graph, read, copies))


def _gather_again(graph: fx.Graph, waits: list[Node], start: Node, reader: Node) -> dict[Node, Node]:
    """Copies of the gathers before `start`, and if they form a bucket, what stands for the waits before `reader`."""
    copies: dict[Node, Node] = {}
    with graph.inserting_before(start):
        gathers = [_copy_chain(graph, source(wait), copies) for wait in waits]
        if len(gathers) == 1:
            return copies
        bucket = start_bucket(graph, gathers)
    with graph.inserting_before(reader):
        return dict(zip(waits, finish_bucket(graph, bucket, gathers), strict=True))


def _prepares(node: Node) -> bool:
    return is_alias(node) or node.target in (aten.constant_pad_nd.default, aten.clone.default) or is_cast(node)


def _before_preparation(node: Node) -> Node:
    while _prepares(node):
        node = source(node)
    return node


def _copy_chain(graph: fx.Graph, node: Node, copies: dict[Node, Node]) -> Node:
    if node.op != "placeholder" and node not in copies:
        copied = _copy_chain(graph, source(node), copies)
        copies[node] = graph.node_copy(node, lambda _: copied)
    return copies.get(node, node)


def _sink_waits(graph: fx.Graph) -> None:
    """Move each wait, with the views of its result, to just before the first operation that needs the values.

    The cast that narrows a sum moves too. Left among the next sums, it would keep them from sharing a bucket.
    """
    moving: set[Node] = set()

    def is_sum(node: Node) -> bool:
        return node in moving and source(_before_preparation(node)).target in _SUMS

    def is_message(node: Node) -> bool:
        return node in moving and source(_before_preparation(node)).target is ALL_TO_ALL

    def narrows_sum(node: Node) -> bool:
        return is_cast(node) and graphs.layout(node).dtype.itemsize == 2 and is_sum(source(node))

    def bring(node: Node, before: Node) -> None:
        for read in node.all_input_nodes:
            if read in moving:
                moving.remove(read)
                bring(read, before)
                before.prepend(read)

    first_of_run = first_of_loop = None
    for node in list(graph.nodes):
        if node.target is WAIT or (is_alias(node) and source(node) in moving) or narrows_sum(node):
            moving.add(node)
        elif graphs.is_collective(node) or node.target is REGION or node.op != "call_function":
            bring(node, node)
            first_of_run = first_of_loop = None
        else:
            # A wait ends a piece. So those for gradients go before the optimizer's run of operations, not amid it.
            first_of_run = first_of_run or node
            sums = all(is_sum(x) for x in node.all_input_nodes if x in moving)
            # Nor do those for messages cut up what could be one loop, such as a ring's sum of gradients.
            if not (is_cheap(node) or is_alias(node)):
                first_of_loop = None
            elif any(map(is_message, node.all_input_nodes)):
                first_of_loop = first_of_loop or node
            bring(node, first_of_run if sums else first_of_loop or node)


def _hoist_reductions(graph: fx.Graph) -> None:
    """Start each sum before the next block runs, and finish it after that block, which frees the whole gradient."""
    place, regions, clock = _timeline(graph)
    for node in (node for node in place if node.target in _SUMS):
        chain = [node]
        while _prepares(source(chain[0])):
            chain.insert(0, source(chain[0]))
        tick = bisect.bisect_right(clock, place[source(chain[0])])
        for moved, at in (*((link, tick) for link in chain), *((wait, tick + 1) for wait in node.users)):
            if at < len(regions) and clock[at] < place[moved]:
                regions[at].prepend(moved)
                place[moved] = clock[at] - 1


def _finish_before_last_reductions(graph: fx.Graph) -> None:
    """Sums that ran beside the last block end before that block's own start, so that one bucket is held at a time."""
    place, _, clock = _timeline(graph)
    sums = [node for node in place if node.target in _SUMS and not graphs.is_scalar(node)] if clock else []
    if last := next((node for node in sums if place[node] > clock[-1]), None):
        for wait in (wait for node in sums if place[node] < clock[-1] for wait in node.users):
            if place[wait] > place[last]:
                last.prepend(wait)


def _bucket_reductions(graph: fx.Graph) -> None:
    """Sums that start between the same two blocks, with no wait for one of them in between, become one."""
    place, regions, _ = _timeline(graph)
    runs: list[list[Node]] = [[]]
    for node in place if regions else ():
        if node.target in _SUMS and not graphs.is_scalar(node) and len(node.users) == 1:
            runs[-1].append(node)
        elif node.target is REGION or graphs.is_store(node) or (node.target is WAIT and source(node) in runs[-1]):
            runs.append([])
    for starts in (starts for run in runs for starts in buckets(run, lambda x: x) if len(starts) > 1):
        waits = [next(iter(start.users)) for start in starts]
        with graph.inserting_before(starts[-1]):
            bucket = start_bucket(graph, starts)
        with graph.inserting_before(min(waits, key=place.__getitem__)):
            for wait, result in zip(waits, finish_bucket(graph, bucket, starts), strict=True):
                wait.replace_all_uses_with(result)
