"""Graph partitioning for Inductor: cut a graph into pieces, such that repeated work compiles once.

Inductor's time grows with the graph. Regions take the blocks out of it, but the optimizer still has some twenty
operations for every weight. Weights are independent of each other apart from a few scalars, so cutting at the
scalars leaves many small pieces of a few kinds. The cost is that nothing fuses across a cut.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, fx
from torch.fx import Node

from layers._core import backward_in_turn
from parallel._host_memory import TO_DEVICE, TO_HOST
from parallel._jit.ir import graphs
from parallel._jit.ir.calls import REGION
from parallel._jit.ir.graphs import Copier, aten, base, is_alias, is_item, is_scalar, is_store, readers, source
from parallel._jit.passes.bucketing import PACK, UNPACK
from parallel._jit.passes.offload import MOVE, MOVE_BACK

_WORTH_CUTTING = 200  # operations in a run; a piece costs a second or two to compile, however small
# Inductor fuses no concatenation of more parts, and the piece around it would hold them all until it returns.
_FEW_PARTS, _LARGE = 8, 1 << 28  # the second in bytes
# Inductor would add up embedding gradients with atomics, in another order on every run, and would wrap a
# negative token id round to the end of the vocabulary.
_LEFT_TO_TORCH = aten.embedding.default, aten.embedding_dense_backward.default
# Autograd uses these for a write to a view, and reads their memory by its strides. Inductor would close any gaps in it.
_BY_STRIDES = aten.new_empty_strided.default, aten.copy.default, aten.as_strided_scatter.default


class Piece(NamedTuple):
    nodes: list[Node]
    compiled: bool  # false where there is nothing to fuse, and torch's own kernels do as well


def _is_read_by_strides(node: Node) -> bool:
    scatter = aten.as_strided_scatter.default
    return node.target is scatter or any(
        user.target in _BY_STRIDES and source(user) is node and _is_read_by_strides(user) for user in node.users
    )


def _has_gaps(x: Tensor) -> bool:
    return sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True)) >= x.numel() > 0


def _stands_alone(node: Node) -> bool:
    node = source(node) if is_item(node) else node
    if node.target in _BY_STRIDES and _has_gaps(node.meta["val"]) and _is_read_by_strides(node):
        return True
    if node.target is aten.cat.default and len(node.all_input_nodes) > _FEW_PARTS:
        return node.meta["val"].nbytes >= _LARGE
    return (
        node.target in (REGION, MOVE, MOVE_BACK, TO_DEVICE, TO_HOST, PACK, UNPACK, backward_in_turn, *_LEFT_TO_TORCH)
        or graphs.has_effect(node)
        or graphs.is_collective(node)
    )


def pieces(graph: fx.Graph, region: bool) -> Iterator[Piece]:
    """In an order in which they can run. Views and constants are in no piece: each piece makes those it needs.

    A `region` repeats as a whole and not within, so a cut there would only stop Inductor from fusing.
    """
    work = [node for node in graph.nodes if node.op == "call_function" and not is_alias(node)]
    for alone, group in itertools.groupby(work, _stands_alone):
        run = list(group)
        if alone:
            yield Piece(run, compiled=False)
        elif region or len(run) < _WORTH_CUTTING:
            yield Piece(run, compiled=not _is_trivial(run))
        else:
            for stage in _stages(run):
                yield from _repeats(graphs.components(stage))


def extract(nodes: list[Node]) -> tuple[fx.Graph, list[Node], list[Node]]:
    """A piece as a graph, with the nodes that it reads and those that it gives."""
    members = set(nodes)
    copier = Copier(lambda node: node not in members and not is_alias(node) and node.op != "get_attr")
    for node in nodes:
        copier.copy(node)
    given = [node for node in nodes if not is_store(node) and any(user not in members for user in readers(node))]
    return copier.finish(given), copier.inputs, given


def _reads(node: Node) -> list[Node]:
    return [base(x) for x in node.all_input_nodes]


def _on_scalars(node: Node) -> bool:
    return is_scalar(node) and all(map(is_scalar, _reads(node)))


def _is_trivial(nodes: list[Node]) -> bool:
    members = set(nodes)
    edge = [x for node in nodes for x in _reads(node) if x not in members]
    edge += [node for node in nodes if any(user not in members for user in readers(node))]
    return sum(not is_item(node) for node in nodes) == 1 or all(map(is_scalar, edge))


def _stages(run: list[Node]) -> list[list[Node]]:
    """As-late-as-possible scheduling, with a new stage wherever a scalar comes from or goes into tensor work."""
    before_end: dict[Node, int] = {}
    for node in reversed(run):
        # A scalar is stored last of all, since the work on any weight may still read the old value.
        stage = -1 if is_store(node) and is_scalar(node) else 0
        for user in readers(node):
            if user in before_end:
                crossing = is_scalar(node) and not is_item(user) and not (_on_scalars(node) and _on_scalars(user))
                stage = max(stage, before_end[user] + crossing)
        before_end[node] = stage
    stages = defaultdict(list)
    for node in run:
        stages[before_end[source(node) if is_item(node) else node]].append(node)
    return [stages[i] for i in sorted(stages, reverse=True)]


def _repeats(components: list[list[Node]]) -> Iterator[Piece]:
    """Components with equal graphs are one kind. Kinds that occur equally often share a piece, so fewer compile.

    With 30 each of kinds a and b, one piece (a, b) is compiled, and runs 30 times.
    """
    kinds = defaultdict(list)
    for component in components:
        if _is_trivial(component):
            yield Piece(component, compiled=False)
        else:
            kinds[graphs.signature(extract(component)[0])].append(component)
    by_count = defaultdict(list)
    for alike in kinds.values():
        by_count[len(alike)].append(alike)
    for group in by_count.values():
        for together in zip(*group, strict=True):
            yield Piece([node for component in together for node in component], compiled=True)
