"""Activation offloading: each block's input waits in the host's memory until the backward pass needs it.

A copy runs on a second stream while one block computes, and is awaited right after that block. So the allocator needs
no `record_stream`, but a copy that takes longer than the block stalls the GPU.
"""

import functools

import torch
from torch import Tensor, fx
from torch.fx import Node

from parallel._jit.ir import graphs
from parallel._jit.ir.calls import REGION
from parallel._jit.loops.summation import summations

_SHORTEST_GAP = 3  # regions from one use to the next; with fewer, the copy back would start at once


def offload(graph: fx.Graph) -> None:
    regions = [node for node in graph.nodes if node.target is REGION]
    place, tick = {node: i for i, node in enumerate(graph.nodes)}, {node: i for i, node in enumerate(regions)}
    moves = []  # (a tensor, the region that last read it, the one that hides its return, the one that needs it)
    for late in regions:
        for x in filter(_is_activation, late.all_input_nodes):
            before = [node for node in graphs.readers(graphs.base(x)) if place[node] < place[late]]
            early = max(before, key=place.__getitem__, default=None)
            if early in tick and tick[late] - tick[early] >= _SHORTEST_GAP:
                moves.append((x, early, regions[tick[late] - 1], late))
    for x, early, ahead, late in moves:
        with graph.inserting_before(early):
            here = _available_at(graph, x, place[early], place)
            host = graphs.call(graph, MOVE, here, torch.device("cpu"))
        with graph.inserting_before(ahead):
            back = graphs.call(graph, MOVE, host, graphs.layout(x).device)
        for region, busy in ((early, here), (ahead, back)):
            with graph.inserting_after(region):
                graphs.call(graph, AWAIT, busy)
        late.replace_input_with(x, back)
    graphs.eliminate_dead_code(graph)


def pinned_bytes(graph: fx.Graph) -> int:
    """What a graph keeps in the host's memory. torch rounds each allocation up to a power of two."""
    own = sum(1 << (node.meta["val"].nbytes - 1).bit_length() for node in filter(moves_to_host, graph.nodes))
    return own + sum(pinned_bytes(loop.graph) for loop in summations(graph))


def moves_to_host(node: Node) -> bool:
    return node.target is MOVE and graphs.source(node).target is not MOVE


def _is_activation(x: Node) -> bool:
    maker = graphs.base(x)
    made_here = maker.op == "call_function" and not graphs.is_collective(maker)
    return made_here and x.meta["val"].is_floating_point() and x.meta["val"].is_contiguous()


def _available_at(graph: fx.Graph, x: Node, now: int, place: dict[Node, int]) -> Node:
    """x, or if it is a view that the graph takes after `now`, a copy of that view's nodes."""
    return x if place[x] < now else graph.node_copy(x, lambda read: _available_at(graph, read, now, place))


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _start_move(x: Tensor, device: torch.device) -> Tensor:
    if x.device == device:
        return x.clone()
    gpu = x.device if x.is_cuda else device
    moved = torch.empty(x.shape, dtype=x.dtype, device=device, pin_memory=x.is_cuda)
    _stream(gpu).wait_stream(torch.cuda.current_stream(gpu))
    with torch.cuda.stream(_stream(gpu)):
        return moved.copy_(x, non_blocking=True)


def _await_move(x: Tensor) -> None:
    """x is the tensor on the GPU, whose memory must not be reused before this."""
    if x.is_cuda:
        torch.cuda.current_stream(x.device).wait_stream(_stream(x.device))


torch.library.define("funczoo::start_move", "(Tensor x, Device device) -> Tensor")
torch.library.impl("funczoo::start_move", "default", _start_move)
torch.library.register_fake("funczoo::start_move", lambda x, device: x.new_empty(x.shape, device=device))
torch.library.define("funczoo::await_move", "(Tensor x) -> ()")
torch.library.impl("funczoo::await_move", "default", _await_move)
torch.library.register_fake("funczoo::await_move", lambda x: None)
MOVE, AWAIT = torch.ops.funczoo.start_move.default, torch.ops.funczoo.await_move.default
