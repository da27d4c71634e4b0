"""Let a ring's backward kernels add to one running sum for dq, where each would clear, round and store its own.

It works on graphs that are already differentiated, so it needs no rules. A dq that anything else reads, such as a
higher derivative, is left as it is. The sum takes no more memory than was estimated for the parts and their scratch.
"""

from typing import Any

import torch
from torch import fx
from torch.fx import Node

from layers._core import backward_in_turn, gains_in_turn
from parallel._jit.ir import graphs
from parallel._jit.ir.graphs import aten, source
from parallel._jit.ir.values import Numbering
from parallel._jit.passes.bucketing import is_cast

_BACKWARD = torch.ops.funczoo.attention_backward.default
_OF_THE_SOFTMAX = 0, 3, 4, 5, 6  # the places of q, out, lse, dout and dlse among its arguments


def chain_attention_gradients(graph: fx.Graph) -> fx.Graph:
    """A copy that is fit only to be run, or the graph itself."""
    if sum(map(_gains, graph.find_nodes(op="call_function", target=_BACKWARD))) < 2:
        return graph
    original, graph = graph, fx.Graph()
    graph.output(graph.graph_copy(original, {}))
    place = {node: i for i, node in enumerate(graph.nodes)}
    numbers = Numbering().within(graph, graphs.placeholders(graph))
    for total in filter(is_cast, graphs.operations(graph)):
        dqs = sorted(_terms(source(total)) or (), key=lambda dq: place[source(dq)])
        softmaxes = {tuple(numbers.get(source(dq).args[i]) for i in _OF_THE_SOFTMAX) for dq in dqs}  # type: ignore[arg-type]
        if len(dqs) < 2 or len(softmaxes) > 1 or graphs.layout(total).dtype != graphs.layout(dqs[0]).dtype:
            continue
        for earlier, dq in zip([None, *dqs], dqs, strict=False):
            call = source(dq)
            call.target, call.args = backward_in_turn, (earlier, dq is dqs[-1], *call.args)
        with graph.inserting_before(total):
            total.replace_all_uses_with(graphs.call(graph, aten.view.default, dqs[-1], list(total.meta["val"].shape)))
    graphs.eliminate_dead_code(graph)
    return graph


def _gains(call: Node) -> bool:
    arguments: Any = fx.map_arg(call.args, lambda x: x.meta["val"])
    return gains_in_turn(*arguments)


def _terms(node: Node) -> list[Node] | None:
    """The dq of each call, if the node is their sum, element by element, and has one use, as has all on the way."""
    if len(node.users) != 1 or not graphs.values(node) or not graphs.values(node)[0].is_contiguous():
        return None
    if graphs.is_item(node):
        call = source(node)
        is_dq = call.target is _BACKWARD and [x for x in call.users if x.args[1] == 0] == [node]
        return [node] if is_dq and _gains(call) else None
    if node.target is aten.view.default or (is_cast(node) and graphs.layout(node).dtype == torch.float32):
        return _terms(source(node))
    operands = node.all_input_nodes
    if node.target is not aten.add.Tensor or node.kwargs or len(operands) != 2:
        return None
    if any(x.meta["val"].shape != node.meta["val"].shape for x in operands):
        return None
    first, second = map(_terms, operands)
    return first and second and first + second
