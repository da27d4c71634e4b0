"""Activation offloading: each block's input waits in the host's memory until the backward pass needs it.

A copy runs on a second stream while one block computes, and is awaited right after that block. So the allocator needs
no `record_stream`, but a copy that takes longer than the block stalls the GPU.

Where the host has too little room, up to every second input can be dropped, and made again from the one before it. That
one then returns a block earlier, in place of the dropped one, so the GPU holds no more.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from parallel._host_memory import pinned_size
from parallel._jit.ir import graphs
from parallel._jit.ir.calls import REGION, Region
from parallel._jit.ir.graphs import aten
from parallel._jit.loops.summation import summations

_SHORTEST_GAP = 3  # regions from one use to the next; with fewer, the copy back would start at once
# Rounding may waste this share of a tensor, or this many bytes. Sparing less is not worth another copy.
_WASTE, _FEW_BYTES = 1 / 128, 1 << 20


class _Move(NamedTuple):
    x: Node
    early: Node  # the region that last read it
    ahead: Node  # the one that hides its return
    late: Node  # the one that needs it


def offload(graph: fx.Graph, budget: float = math.inf, rerun: bool = False) -> None:
    """`budget` is in bytes of the host's memory. What waits from the earliest on goes first.

    With `rerun`, blocks run once more to make inputs again, until the others are within the budget.
    """
    if rerun:
        _drop_inputs(graph, budget)
    place, tick, moves = _moves(graph)
    regions = list(tick)
    for x, early, ahead, late in filter(_within(budget, moves, tick).__contains__, moves):
        with graph.inserting_before(early):
            here = _available_at(graph, x, place[early], place)
            host = [graphs.call(graph, MOVE, chunk, torch.device("cpu")) for chunk in _chunks(graph, here)]
        with graph.inserting_before(ahead):
            shape, _, _, device = graphs.layout(x)
            how = (MOVE, host[0], device) if len(host) == 1 else (MOVE_BACK, host, list(shape), device)
            back = graphs.call(graph, *how)
        for region, busy in ((early, here), (ahead, back)):
            with graph.inserting_after(region):
                graphs.call(graph, AWAIT, busy)
        for region in regions[tick[late] : tick[late] + _SHORTEST_GAP]:  # too soon for a move of their own
            region.replace_input_with(x, back)
    graphs.eliminate_dead_code(graph)


def _moves(graph: fx.Graph) -> tuple[dict[Node, int], dict[Node, int], list[_Move]]:
    """Each node's place, each region's number in turn, and all that could wait on the host."""
    regions = [node for node in graph.nodes if node.target is REGION]
    place, tick = {node: i for i, node in enumerate(graph.nodes)}, {node: i for i, node in enumerate(regions)}
    moves = []
    for late in regions:
        for x in filter(_is_activation, late.all_input_nodes):
            before = [node for node in graphs.readers(graphs.base(x)) if place[node] < place[late]]
            early = max(before, key=place.__getitem__, default=None)
            if early is not None and early in tick and tick[late] - tick[early] >= _SHORTEST_GAP:
                moves.append(_Move(x, early, regions[tick[late] - 1], late))
    return place, tick, moves


def _drop_inputs(graph: fx.Graph, budget: float) -> None:
    """Call a region again for a result that would wait, if one of that region's inputs waits longer anyway."""
    _, tick, moves = _moves(graph)
    kept, dropped = list(moves), set[Node]()
    for move in sorted(moves, key=lambda move: tick[move.early]):
        maker = _repeatable_maker(move.x)
        if maker is None or not dropped.isdisjoint(map(graphs.base, maker.all_input_nodes)):
            continue
        if not any(m.early is maker and tick[m.late] > tick[move.late] for m in kept):
            continue
        left = set(kept) - _within(budget, kept, tick)
        if any(tick[m.early] < tick[move.ahead] and tick[move.early] < tick[m.ahead] for m in left):
            with graph.inserting_before(move.late):
                move.late.replace_input_with(move.x, graphs.made_again(graph, move.x, maker))
            kept.remove(move)
            dropped.add(graphs.base(move.x))


def _repeatable_maker(x: Node) -> Node | None:
    """The call of a region that gave x, unless another call would draw other random numbers."""
    item = graphs.base(x)
    called = graphs.source(item).meta.get("region") if graphs.is_item(item) else None
    return graphs.source(item) if isinstance(called, Region) and not called.draws else None


def _within(budget: float, moves: list[_Move], tick: dict[Node, int]) -> set[_Move]:
    taken: dict[_Move, int] = {}
    for move in sorted(moves, key=lambda move: tick[move.early]):
        size = sum(map(pinned_size, _chunk_bytes(move.x.meta["val"].nbytes)))
        if size + sum(n for other, n in taken.items() if tick[other.ahead] > tick[move.early]) <= budget:
            taken[move] = size
    return set(taken)


def _chunk_bytes(size: int) -> list[int]:
    """torch rounds each allocation of pinned memory up to a power of two, so a tensor goes as a sum of such powers."""
    chunks, spare = [], max(_WASTE * size, _FEW_BYTES)
    while pinned_size(size) - size > spare:
        chunks.append(pinned_size(size) // 2)
        size -= chunks[-1]
    return [*chunks, size]


def _chunks(graph: fx.Graph, x: Node) -> list[Node]:
    value = x.meta["val"]
    ends = [end // value.itemsize for end in itertools.accumulate(_chunk_bytes(value.nbytes), initial=0)]
    if len(ends) == 2:
        return [x]
    flat = graphs.call(graph, aten.view.default, x, [-1])
    return [graphs.call(graph, aten.slice.Tensor, flat, 0, *pair) for pair in itertools.pairwise(ends)]


def pinned_bytes(graph: fx.Graph, copies: Callable[[Node], int] = lambda _: 1) -> int:
    """The most that a graph keeps in the host's memory at once, if each move stands for so many `copies`."""
    held: dict[Node, int] = {}
    most = max((pinned_bytes(loop.graph, copies) for loop in summations(graph)), default=0)
    for node in graph.nodes:
        if moves_to_host(node):
            held[node] = pinned_size(node.meta["val"].nbytes) * copies(node)
            most = max(most, sum(held.values()))
        elif node.target in (MOVE, MOVE_BACK):
            for chunk in node.all_input_nodes:
                del held[chunk]
    return most


def moves_to_host(node: Node) -> bool:
    return node.target is MOVE and not moves_to_host(graphs.source(node))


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


def _start_move_back(chunks: Sequence[Tensor], shape: Sequence[int], device: torch.device) -> Tensor:
    moved = torch.empty(shape, dtype=chunks[0].dtype, device=device)
    if moved.is_cuda:
        _stream(device).wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(_stream(device)) if moved.is_cuda else contextlib.nullcontext():
        for home, chunk in zip(moved.view(-1).split([len(x) for x in chunks]), chunks, strict=True):
            home.copy_(chunk, non_blocking=True)
    return moved


def _await_move(x: Tensor) -> None:
    """x is the tensor on the GPU, whose memory must not be reused before this."""
    if x.is_cuda:
        torch.cuda.current_stream(x.device).wait_stream(_stream(x.device))


torch.library.define("funczoo::start_move", "(Tensor x, Device device) -> Tensor")
torch.library.impl("funczoo::start_move", "default", _start_move)
torch.library.register_fake("funczoo::start_move", lambda x, device: x.new_empty(x.shape, device=device))
torch.library.define("funczoo::start_move_back", "(Tensor[] chunks, int[] shape, Device device) -> Tensor")
torch.library.impl("funczoo::start_move_back", "default", _start_move_back)
torch.library.register_fake("funczoo::start_move_back", lambda xs, shape, device: xs[0].new_empty(shape, device=device))
torch.library.define("funczoo::await_move", "(Tensor x) -> ()")
torch.library.impl("funczoo::await_move", "default", _await_move)
torch.library.register_fake("funczoo::await_move", lambda x: None)
MOVE, AWAIT = torch.ops.funczoo.start_move.default, torch.ops.funczoo.await_move.default
MOVE_BACK = torch.ops.funczoo.start_move_back.default  # of a tensor that went in chunks
