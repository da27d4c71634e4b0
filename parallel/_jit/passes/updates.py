"""An optimizer's work, one weight at a time, where transfers or collectives would otherwise cut it into layers.

An optimizer is written as passes over all the weights: clip, update, add, choose, store. Inductor fuses those for each
weight, unless an opaque operation lies between them. Then each pass would be stored whole, in float32.

State that waits on the host comes in on the computing stream, and leaves on a second one while the next weight's comes
in. So both directions of the bus are busy, but no transfer hides behind the backward pass: the gradient's norm, which
decides whether there is an update at all, is known only at its end.
"""

import functools

import torch
from torch import Tensor, fx
from torch.fx import Node

from parallel._host_memory import TO_DEVICE, TO_HOST
from parallel._jit.ir import graphs
from parallel._jit.ir.calls import REGION
from parallel._jit.ir.graphs import is_store, source
from parallel._torch.collectives import ALL_GATHER

IN_TURN = "in_turn"  # marks the nodes whose values are gone once the next weight's update has run


def cancel_round_trips(graph: fx.Graph) -> None:
    """What goes to the host and back stays on the device, and nothing is fetched twice."""
    first: dict[tuple, Node] = {}
    fetches = [node for node in graph.nodes if node.target is TO_DEVICE]
    for node in fetches:
        same = source(source(node)) if source(node).target is TO_HOST else first.setdefault(node.args, node)
        if same is not node and graphs.layout(same).device == graphs.layout(node).device:
            node.replace_all_uses_with(same)
    if fetches:
        graphs.eliminate_dead_code(graph)


def update_in_turn(graph: fx.Graph) -> None:
    nodes, end = graphs.operations(graph), graph.output_node()
    if not any(node.target in (TO_HOST, ALL_GATHER) for node in nodes):
        return
    # What no scalar and no block depends on can wait until the end. There it falls apart, into a piece for each weight.
    roots = [node for node in nodes if node.target is REGION or (graphs.is_scalar(node) and not is_store(node))]
    early = set(graphs.needed(nodes, roots))
    late = [node for node in nodes if node not in early and not graphs.is_scalar(node)]
    turns = list(filter(_is_cut_update, graphs.components(late)))
    leaving: list[Node] = []
    for turn in turns:
        for node in turn:
            end.prepend(node)
            node.meta[IN_TURN] = True
        if stores := [node for node in turn if is_store(node) and _is_only_stored(node.args[1])]:  # type: ignore[arg-type]
            for x in leaving:
                graphs.append(graph, _AWAIT, x, False)
            leaving = [_store_in_background(graph, store) for store in stores]
    for x in leaving:
        graphs.append(graph, _AWAIT, x, True)
    for node in nodes if turns else ():
        if is_store(node) and graphs.is_scalar(node):  # any weight's update may read the old value
            end.prepend(node)


def _is_cut_update(nodes: list[Node]) -> bool:
    targets = {node.target for node in nodes}
    return TO_HOST in targets or (ALL_GATHER in targets and any(map(is_store, nodes)))


def _is_only_stored(node: Node) -> bool:
    return node.target is TO_HOST and len(node.users) == 1


def _store_in_background(graph: fx.Graph, store: Node) -> Node:
    """Straight into the donated input. Returns the value on the device, which must live until the copy has ended."""
    dest, moved = store.all_input_nodes
    graphs.append(graph, _START, dest, value := source(moved))
    graph.erase_node(store)
    graph.erase_node(moved)
    return value


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _start_store(dest: Tensor, x: Tensor) -> None:
    if not x.is_cuda:
        dest.copy_(x)
        return
    _stream(x.device).wait_stream(torch.cuda.current_stream(x.device))  # x is ready, and dest has been read
    with torch.cuda.stream(_stream(x.device)):
        dest.copy_(x, non_blocking=True)


def _await_store(x: Tensor, on_host: bool) -> None:
    """The host waits for the last, since nothing would make it wait before it reads its own memory."""
    if x.is_cuda and on_host:
        _stream(x.device).synchronize()
    elif x.is_cuda:
        torch.cuda.current_stream(x.device).wait_stream(_stream(x.device))


torch.library.define("funczoo::start_store", "(Tensor(a!) dest, Tensor x) -> ()")
torch.library.impl("funczoo::start_store", "default", _start_store)
torch.library.register_fake("funczoo::start_store", lambda dest, x: None)
torch.library.define("funczoo::await_store", "(Tensor x, bool on_host) -> ()")
torch.library.impl("funczoo::await_store", "default", _await_store)
torch.library.register_fake("funczoo::await_store", lambda x, on_host: None)
_START, _AWAIT = torch.ops.funczoo.start_store.default, torch.ops.funczoo.await_store.default
