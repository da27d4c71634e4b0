"""The peak memory of a deep model's step, from the trace of a few of its layers.

Some of the traced layers stand for many. What such a layer only hands to its neighbour, like a weight that is gathered
ahead or the gradient of its input, is there once however deep the model is. What waits while further blocks run, like
a saved activation or a weight's gradient, is there once for each layer.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, fx
from torch.fx import Node

from layers._core import collecting_rarely
from parallel._jit.backend.memory import Target, timeline
from parallel._jit.backend.traffic import Traffic, traffic
from parallel._jit.ir import graphs
from parallel._jit.ir.calls import REGION
from parallel._jit.loops.summation import summation_of, summations
from parallel._jit.passes.bucketing import PACK, UNPACK
from parallel._jit.passes.narrowing import NARROWED
from parallel._jit.passes.offload import offload, pinned_bytes
from parallel._jit.passes.updates import IN_TURN
from parallel._jit.stages import Traced
from parallel._torch.collectives import ALL_REDUCE, REDUCE_SCATTER

_WAITS = 2  # blocks that run without reading a tensor; a handover sees at most one


@collecting_rarely()
def peak_with_repeats(
    traced: Traced[Any], layers: Sequence[int | None], repeats: Mapping[int | None, int], target: tuple[bool, bool]
) -> int:
    """As `Traced.peak_bytes`, for the model in which each layer `n` is there `repeats[n]` times.

    Args:
        layers: for each of the leading inputs, the layer that it belongs to.
        repeats: may not name the first two layers or the last two, which lack neighbours.
        target: whether Inductor fuses operations, and whether the device is a GPU.
    """
    owners = _owners(traced._graph, layers)
    launches, held = zip(*timeline(traced._graph, Target(*target)), strict=True)
    last = {node: i for i, launch in enumerate(launches) for node in (*launch.makes, *launch.reads)}
    blocks = [i for i, launch in enumerate(launches) if any(_is_from_block(x, owners) for x in launch.makes)]
    made = {node: i for i, launch in enumerate(launches) for node in launch.makes}
    origins: dict[Node, int] = {}
    changes = {layer: [0] * (len(launches) + 1) for layer in repeats}
    for i, launch in enumerate(launches):
        for node, size in launch.makes.items():
            if IN_TURN in node.meta:
                continue
            # The copies of a layer that ran before it have their values in the last form while it still sends or casts.
            forms = [origins.get(x, made[x]) for x in launch.reads if x in (made if NARROWED in node.meta else origins)]
            if NARROWED in node.meta or _is_sent(node):
                origins[node] = min(forms, default=i)
            born = i if _is_bucket(node) else origins.get(node, i)
            later = blocks[bisect.bisect_right(blocks, born) :]
            waits = sum(j < last[node] and node not in launches[j].reads for j in later)
            if (layer := owners[node]) in repeats and last[node] > i and (waits >= _WAITS or not later):
                changes[layer][born + 1] += size
                changes[layer][last[node] + (last[node] in blocks)] -= size  # the copies outlast its last block
    totals = list(held)
    for layer, change in changes.items():
        for i, waiting in enumerate(itertools.accumulate(change[:-1])):
            # While a layer's own work runs, its copies are each at another stage. The layers at the ends bound that.
            if not any(owners[node] == layer for node in launches[i].makes):
                totals[i] += waiting * (repeats[layer] - 1)
    return max(totals)


def pinned_with_repeats(traced: Traced[Any], layers: Sequence[int | None], repeats: Mapping[int | None, int]) -> int:
    """Likewise for `Traced.host_bytes`."""
    owners = _owners(traced._graph, layers)
    return pinned_bytes(traced._graph, lambda move: repeats.get(owners[move], 1))


def traffic_with_repeats(
    traced: Traced[Any], layers: Sequence[int | None], repeats: Mapping[int | None, int]
) -> dict[str, Traffic]:
    """Likewise for what is sent in each process group."""
    owners = _owners(traced._graph, layers)
    return traffic(traced._graph, lambda node: repeats.get(owners[node], 1))


def add_offloading(traced: Traced[Any]) -> None:
    """Make it the graph that the same policy gives with offloading, which spares a trace. It may not be compiled."""
    for graph in (traced._graph, *(loop.graph for loop in summations(traced._graph))):
        offload(graph)


def _owners(graph: fx.Graph, layers: Sequence[int | None], totals: Collection[Node] = ()) -> dict[Node, int | None]:
    """The layer whose work each node is: a block's by most of its inputs, and any other's by its largest input.

    The `totals` of a summation's body belong to the layers whose terms are added to them.
    """
    owners: dict[Node, int | None] = dict.fromkeys(graph.nodes)
    owners |= zip(graphs.placeholders(graph), layers, strict=False)
    for node in graph.nodes:
        if loop := summation_of(node):
            own = graphs.placeholders(loop.graph)[: len(loop.outputs)]
            owners |= _owners(loop.graph, [*[None] * len(own), *map(owners.get, node.args[0])], set(own))  # type: ignore[arg-type]
            owners |= {item: owners[next(iter(own[item.args[1]].users))] for item in node.users}  # type: ignore[index]
        elif graphs.is_item(node) and summation_of(graphs.source(node)):
            continue
        elif node.target is REGION:
            votes = Counter(owners[x] for x in node.all_input_nodes if owners[x] is not None)
            owners[node] = votes.most_common(1)[0][0] if votes else None
        elif node.all_input_nodes:
            reads = [x for x in node.all_input_nodes if x not in totals] or node.all_input_nodes
            owners[node] = owners[max(reads, key=_elements)]
    return owners


def _is_sent(node: Node) -> bool:
    """Whether it is a gradient on its way through sums over ranks."""
    maker = graphs.source(node) if graphs.is_item(node) else node
    return maker.target in (PACK, UNPACK, ALL_REDUCE, REDUCE_SCATTER)


def _is_bucket(node: Node) -> bool:
    return node.target is PACK or (graphs.is_collective(node) and graphs.source(node).target is PACK)


def _elements(node: Node) -> int:
    value = node.meta.get("val")
    return value.numel() if isinstance(value, Tensor) else sum(x.numel() for x in graphs.values(node))


def _is_from_block(node: Node, owners: Mapping[Node, int | None]) -> bool:
    call = graphs.source(node) if graphs.is_item(node) else node
    return call.target is REGION and not summation_of(call) and owners[node] is not None
