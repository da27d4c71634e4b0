"""What a graph sends to other ranks, without running it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import fx
from torch.fx import Node

from parallel._jit.ir import graphs
from parallel._jit.ir.calls import REGION
from parallel._jit.loops.step import LoopCall
from parallel._jit.loops.summation import summation_of
from parallel._torch.collectives import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, WAIT, place_in
from parallel._torch.fake_group import repeats_of


class Traffic(NamedTuple):
    collectives: int = 0
    bytes: int = 0  # that this rank sends, if each gather and sum goes round a ring


def traffic(graph: fx.Graph, copies: Callable[[Node], int] = lambda _: 1) -> dict[str, Traffic]:
    """By the name of the process group. Each collective or block stands for so many `copies`."""
    counts, sent = defaultdict[str, float](float), defaultdict[str, float](float)
    for node, times in _collectives(graph, copies):
        group, repeats = repeats_of(str(node.args[-1]))
        counts[group] += times * repeats
        sent[group] += times * repeats * _sent(node, *place_in(group))
    return {group: Traffic(round(counts[group]), round(sent[group])) for group in counts}


def _collectives(graph: fx.Graph, copies: Callable[[Node], int]) -> Iterator[tuple[Node, int]]:
    """Each one, with how often it runs."""
    for node in graph.nodes:
        if loop := summation_of(node):
            yield from ((x, times * loop.length) for x, times in _collectives(loop.graph, copies))
        elif node.target is REGION:
            called = node.meta["region"]
            is_loop = isinstance(called, LoopCall)
            parts = [(called.step.before, 1), (called.step.graph, called.length)] if is_loop else [(called.graph, 1)]
            for part, runs in parts:
                yield from ((x, times * runs * copies(node)) for x, times in _collectives(part, lambda _: 1))
        elif graphs.is_collective(node) and node.target is not WAIT:
            yield node, copies(node)


def _sent(node: Node, rank: int, size: int) -> float:
    given = graphs.source(node).meta["val"].nbytes
    if node.target is ALL_GATHER:
        return given * (size - 1)
    if node.target is ALL_TO_ALL:
        rows: Any = node.args[2]  # for each rank
        return given * (1 - rows[rank] / max(sum(rows), 1))
    return given * (size - 1) / size * (2 if node.target is ALL_REDUCE else 1)
