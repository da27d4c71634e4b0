"""How much memory a graph will take when it runs, without running or compiling it.

It follows the executable's order, and assumes that Inductor stores only what a fused loop cannot pass on in registers.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import fx
from torch.fx import Node

from layers._core import KERNELS
from parallel._host_memory import TO_HOST
from parallel._jit.backend.pieces import Piece, pieces
from parallel._jit.ir import graphs
from parallel._jit.ir.calls import REGION
from parallel._jit.ir.graphs import is_alias, is_item, is_store, source
from parallel._jit.ir.partition import is_cheap, reduces
from parallel._jit.loops.step import LoopCall
from parallel._jit.loops.summation import summation_of
from parallel._jit.passes.bucketing import sums_in_place
from parallel._jit.passes.offload import moves_to_host
from parallel._torch.collectives import WAIT


class Target(NamedTuple):
    inductor: bool
    gpu: bool  # a graph that was traced for another device may stand in for a GPU's


class _Launch(NamedTuple):
    reads: set[Node]
    makes: dict[Node, int]  # bytes
    scratch: int = 0
    reuses: bool = False  # may write over an input that nothing else reads


def peak_bytes(graph: fx.Graph, target: Target, known: dict[int, int] | None = None) -> int:
    """The most that is held at once, results included and inputs left out."""
    return max(held for _, held in timeline(graph, target, known))


def timeline(graph: fx.Graph, target: Target, known: dict[int, int] | None = None) -> Iterator[tuple[_Launch, int]]:
    """Each launch, and the bytes that are held while it runs."""
    launches = list(_launches(graph, target, {} if known is None else known, region=known is not None))
    launches.append(_Launch(set(map(_storage, graphs.outputs(graph))), {}))
    last = {node: i for i, launch in enumerate(launches) for node in (*launch.makes, *launch.reads)}
    live: dict[Node, int] = {}
    held = 0
    for i, launch in enumerate(launches):
        dying = [live[node] for node in launch.reads if last[node] == i and node in live]
        made = sum(launch.makes.values())
        yield launch, held + launch.scratch + (0 if launch.reuses and made in dying else made)
        live |= launch.makes
        held += made - sum(
            live.pop(node) for node in {*launch.reads, *launch.makes} if last[node] == i and node in live
        )


def _storage(node: Node) -> Node:
    while is_alias(node) or node.target is WAIT or sums_in_place(node):
        node = source(node)
    return node


def _launches(graph: fx.Graph, target: Target, known: dict[int, int], region: bool) -> Iterator[_Launch]:
    work = [node for node in graphs.operations(graph) if not is_alias(node)]
    for piece in pieces(graph, region) if target.inductor else [Piece(work, compiled=False)]:
        members = set(piece.nodes)
        fused: dict[Node, set[Node]] = {}  # what is never stored, and what it is computed from
        for node in piece.nodes:
            if node.target is WAIT and graphs.is_collective(source(node)):  # what is sent is held until here
                yield _Launch({_storage(source(source(node)))}, {})
            if is_item(node) or node.target is WAIT or sums_in_place(node):
                continue
            if loop := summation_of(node):  # its totals are there from the start, and its inputs until the end
                yield _Launch(set(), {x: _bytes(x, target) for x in node.users})
                yield from _launches(loop.graph, target, known, region)
                yield _Launch({*map(_storage, node.all_input_nodes), *node.users}, {})
                continue
            reads = {x for read in map(_storage, node.all_input_nodes) for x in fused.get(read, {read})}
            if piece.compiled and _is_loop(node) and not reduces(node) and all(
                user in members and _is_loop(user) for user in graphs.readers(node)
            ):  # fmt: skip
                fused[node] = reads
                continue
            results = [node] if isinstance(node.meta.get("val"), torch.Tensor) else filter(is_item, node.users)
            makes = {x: _bytes(x, target) for x in results}
            scratch = scratch_bytes(node, target, known) - (sum(makes.values()) if node.target is REGION else 0)
            yield _Launch(reads, makes, max(scratch, 0), piece.compiled and _is_loop(node))
        if piece.compiled:  # the caller holds a piece's inputs until it returns
            yield _Launch({x for node in piece.nodes for x in map(_storage, node.all_input_nodes)} - members, {})


def _is_loop(node: Node) -> bool:
    return is_cheap(node) or is_store(node)


def _bytes(node: Node, target: Target) -> int:
    on_host = target.gpu and (moves_to_host(node) or node.target is TO_HOST)
    return 0 if on_host or is_store(node) else sum(x.nbytes for x in graphs.values(node))


def scratch_bytes(node: Node, target: Target, known: dict[int, int]) -> int:
    """What an opaque call allocates inside: for a region with its results, and for a kernel beside them."""
    if node.target is REGION:
        called = node.meta["region"]
        if called.number not in known:
            if isinstance(called, LoopCall):
                results = sum(math.prod(x.shape) * x.dtype.itemsize for x in called.outputs)
                known[called.number] = results + peak_bytes(called.step.graph, target, known)
            else:
                known[called.number] = peak_bytes(called.graph, target, known)
        return known[called.number]
    if node.target in KERNELS:
        return KERNELS[node.target](target.gpu, *fx.map_arg(node.args, lambda x: x.meta["val"]))
    return 0
