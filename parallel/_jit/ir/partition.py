"""Rematerialisation partitioning: cut a joint graph into forward and backward, and choose what is saved between them.

torch's own partitioner finds a minimum cut (`min_cut_rematerialization_partition`). This one goes by rules: `may_save`
names the values that the `remat` policy allows, and the backward pass recomputes all else from the nearest of those.
So a policy means the same for every model, but the cut may hold more memory than the smallest one.
"""

from collections.abc import Sequence, Set
from typing import NamedTuple, get_args

import torch
from torch import fx
from torch.fx import Node

from layers._core import KEEP, Remat, is_inexact, select
from parallel._jit.ir import graphs
from parallel._jit.ir.graphs import Copier, aten
from parallel._jit.ir.sums import is_thin, products_in_sum
from parallel._torch.collectives import ALL_GATHER, WAIT
from parallel._torch.tracing import tags

# Cheap to recompute, like elementwise operations: Inductor fuses them into kernels that the backward pass runs anyway.
_CHEAP = {
    aten._to_copy, aten.clone, aten.cat, aten.stack, aten.flip, aten.roll, aten.constant_pad_nd, aten.lift_fresh_copy,
    aten.sum, aten.mean, aten.amax, aten.var_mean, aten.native_layer_norm, aten.silu, aten.gelu, aten.floor_divide,
    aten.arange, aten.full, aten.zeros, aten.ones, aten.scalar_tensor, aten.index,
    aten.full_like, aten.zeros_like, aten.ones_like, aten.new_zeros, aten.new_ones, aten.new_full,
}  # fmt: skip
_REDUCTIONS = aten.sum, aten.mean, aten.amax, aten.var_mean, aten.native_layer_norm
_SMALL_REDUCTION = 256  # inputs for each output, from which saving the result costs next to nothing


def is_cheap(node: Node) -> bool:
    return torch.Tag.pointwise in tags(node) or getattr(node.target, "overloadpacket", None) in _CHEAP


def reduces(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _REDUCTIONS


def _is_small_reduction(node: Node, maker: Node) -> bool:
    """Such as a norm's mean square. Recomputing it would take a pass over its whole input."""
    return reduces(maker) and node.meta["val"].numel() * _SMALL_REDUCTION <= graphs.source(maker).meta["val"].numel()


class Halves(NamedTuple):
    forward: fx.Graph  # inputs -> (*outputs, *saved)
    backward: fx.Graph  # the `reads` of (*inputs, *cotangents, *outputs, *saved), cotangents first -> gradients
    reads: list[int]
    saved: int
    cotangents: int


def partition(joint: fx.Graph, inputs: int, outputs: int, remat: Remat, saveable: Set[Node] | None = None) -> Halves:
    """`joint` takes the inputs and returns (*outputs, *cotangents, *gradients).

    The cotangents, one for each floating output, cannot be inputs, since their shapes are not known before the forward
    pass is traced. They are `empty` nodes that mark where the backward pass begins. `saveable` overrides `remat`.
    """
    nodes, results = list(joint.nodes), graphs.outputs(joint)
    floating = sum(is_inexact(node.meta["val"]) for node in results[:outputs])
    outs, cotangents, gradients = (
        results[:outputs],
        results[outputs : outputs + floating],
        results[outputs + floating :],
    )
    cut = len(forward_part(joint, outputs))
    forward_nodes, arguments = nodes[:cut], graphs.placeholders(joint)[:inputs]

    given = {*arguments, *cotangents, *(may_save(forward_nodes, remat) if saveable is None else saveable)}
    backward = Copier(given.__contains__, cotangents)
    for node in graphs.needed(nodes[cut:-1], gradients):
        backward.copy(node)  # what it recomputes comes just before its first use
    backward_graph = backward.finish(gradients)
    at_hand = {*arguments, *cotangents, *(node for node in outs if node.meta["val"].is_contiguous())}
    saved = [node for node in backward.inputs if node not in at_hand]

    forward = Copier(lambda _: False, arguments)
    for node in graphs.needed(forward_nodes, [*outs, *saved]):
        forward.copy(node)
    available = [*arguments, *cotangents, *(node if node in at_hand else None for node in outs), *saved]
    reads = [available.index(node) for node in backward.inputs]
    return Halves(forward.finish([*outs, *saved]), backward_graph, reads, len(saved), len(cotangents))


def forward_part(joint: fx.Graph, outputs: int) -> list[Node]:
    nodes, results = list(joint.nodes), graphs.outputs(joint)
    differentiable = any(is_inexact(node.meta["val"]) for node in results[:outputs])
    return nodes[: nodes.index(results[outputs]) if differentiable else -1]


def may_save(nodes: Sequence[Node], remat: Remat) -> set[Node]:
    """What `keep` asks for under this policy, all random draws, and under "none" whatever is costly to recompute."""
    order = get_args(Remat)
    chosen = set()
    for node in nodes:
        if node.target is KEEP:
            if order.index(remat) <= order.index(node.args[1]):
                chosen.add(graphs.base(graphs.source(node)))
        elif (
            node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor) and not graphs.is_alias(node)
        ):
            maker = graphs.source(node) if graphs.is_item(node) else node
            cheap = is_cheap(maker) and not _is_small_reduction(node, maker)
            cheap &= not any(map(is_thin, products_in_sum(node)))  # one tensor in place of a layer's and its adapter's
            cheap |= maker.target is WAIT and graphs.source(maker).target is ALL_GATHER  # saving it would undo sharding
            if torch.Tag.nondeterministic_seeded in tags(maker) or (remat == "none" and not cheap):
                chosen.add(node)
    return chosen


def reached_by(backward: fx.Graph, live: Sequence[bool]) -> set[Node]:
    """The nodes that depend on a live cotangent, which is one whose output the loss has used."""
    cotangents = graphs.placeholders(backward)[: len(live)]
    return graphs.depending_on(backward, select(cotangents, live), _reads_only_a_shape)


def prune_cotangents(backward: fx.Graph, live: Sequence[bool]) -> fx.Graph:
    """A copy without the work on cotangents that are not live. Passing zeros could give 0 × inf, which is NaN."""
    graph = graphs.rewired(backward, graphs.placeholders(backward), graphs.outputs(backward))
    zero = reached_by(graph, [True] * len(live)) - reached_by(graph, live)
    for user in [node for node in graph.nodes if node not in zero]:
        for node in [node for node in user.all_input_nodes if node in zero]:
            shape, strides, dtype, device = graphs.layout(node)
            span = 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
            with graph.inserting_before(user):
                zeros = graphs.call(graph, aten.full.default, [span], 0, dtype=dtype, device=device)
                user.replace_input_with(node, graphs.call(graph, aten.as_strided.default, zeros, shape, strides))
    graphs.eliminate_dead_code(graph)
    return graph


def _reads_only_a_shape(node: Node) -> bool:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    return name.endswith("_like") or name.startswith("new_")
