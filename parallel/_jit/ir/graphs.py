"""Small operations on fx graphs."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from layers._core import KEEP, TensorSpec, is_draw, is_in_place, tree_leaves
from parallel._torch.tracing import is_view, namespace, returns_nothing, run_on_fakes

aten = torch.ops.aten


def is_item(node: Node) -> bool:
    return node.target is operator.getitem


def source(node: Node) -> Node:
    """The first argument."""
    return node.all_input_nodes[0]


def is_alias(node: Node) -> bool:
    return is_view(node) or (is_item(node) and is_view(source(node)))


def base(node: Node) -> Node:
    """The node whose memory a view shares."""
    while is_alias(node):
        node = source(node)
    return node


def readers(node: Node) -> Iterator[Node]:
    """The operations that read a node, directly or through views."""
    for user in node.users:
        yield from readers(user) if is_alias(user) else (user,)


def is_store(node: Node) -> bool:
    return node.target is aten.copy_.default


def is_collective(node: Node) -> bool:
    return namespace(node) == "_c10d_functional"


def values(node: Node) -> list[Tensor]:
    """The fake tensors that a node gives."""
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]


def is_scalar(node: Node) -> bool:
    return all(x.dim() == 0 for x in values(node))


def layout(node: Node) -> TensorSpec:
    return TensorSpec.of(node.meta["val"])


def placeholders(graph: fx.Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def outputs(graph: fx.Graph) -> list[Node]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def is_check(node: Node) -> bool:
    """An operation that is run for the error that it may raise."""
    return returns_nothing(node) and node.target is not KEEP


def draws(node: Node) -> bool:
    """Whether it takes random numbers. Such nodes are never dropped or reordered, so a seed gives eager's numbers."""
    called = node.meta.get("region")
    return is_draw(node.target, node.args, node.kwargs) if called is None else called.draws


def has_effect(node: Node) -> bool:
    return is_check(node) or draws(node)


def drop_identities(graph: fx.Graph) -> None:
    """Autograd and torch.func leave many detach and alias nodes behind."""
    for node in list(graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(source(node))
            graph.erase_node(node)
        elif node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)


def eliminate_dead_code(graph: fx.Graph) -> None:
    """Unlike fx's own pass, this also removes collectives that nothing reads."""
    for node in reversed(list(graph.nodes)):
        if node.op in ("call_function", "get_attr") and not node.users and not (has_effect(node) or is_in_place(node)):
            graph.erase_node(node)


def put_in_order(graph: fx.Graph) -> None:
    """After a rewrite: each node that stands too late moves to just before its first use, and those replaced go."""
    order = dict.fromkeys(placeholders(graph))
    # Stores into donated inputs stay last, since a new node may read what they overwrite.
    pending = [graph.output_node(), *reversed(sorted(operations(graph), key=is_store))]
    while pending:
        if missing := [x for x in pending[-1].all_input_nodes if x not in order]:
            pending += reversed(missing)
        else:
            order[pending.pop()] = None
    for following, node in itertools.pairwise(reversed(order)):
        if node.next is not following:
            following.prepend(node)
    eliminate_dead_code(graph)


def append(graph: fx.Graph, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """A new last operation."""
    with graph.inserting_before(graph.output_node()):
        return call(graph, target, *args, **kwargs)


def call(graph: fx.Graph, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """A new operation at the graph's insertion point, with its fake result."""
    node = graph.call_function(target, args, kwargs)
    node.meta["val"] = run_on_fakes(target, fx.map_arg(args, lambda x: x.meta["val"]), kwargs)
    return node


def made_again(graph: fx.Graph, node: Node, first: Node) -> Node:
    """A copy of the chain of views and items that leads from `first` to `node`, at the graph's insertion point."""
    return graph.node_copy(node, lambda x: x if node is first else made_again(graph, x, first))


def dense_copy(graph: fx.Graph, node: Node) -> Node:
    return append(graph, aten.clone.default, node, memory_format=torch.contiguous_format)


def own_results(graph: fx.Graph, count: int) -> None:
    """Make the first `count` results contiguous, and share no memory with an input or each other."""
    results, taken = outputs(graph), set(placeholders(graph))
    for i, node in enumerate(results[:count]):
        if base(node) in taken or not node.meta["val"].is_contiguous():
            results[i] = dense_copy(graph, node)
        taken.add(base(results[i]))
    graph.output_node().args = (tuple(results),)
    eliminate_dead_code(graph)


class Copier:
    """Builds a new graph from nodes of an old one. A node is copied when something first needs it."""

    def __init__(self, is_input: Callable[[Node], bool], inputs: Iterable[Node] = ()) -> None:
        self.graph = fx.Graph()
        self.is_input = is_input
        self.inputs: list[Node] = []  # the old nodes that became placeholders
        self.copies: dict[Node, Node] = {}
        self._first = self.graph.call_function(operator.truth, (None,))  # placeholders go before this mark
        for node in inputs:
            self.placeholder(node)

    def placeholder(self, node: Node) -> None:
        with self.graph.inserting_before(self._first):
            self.copies[node] = self.graph.placeholder(f"x{len(self.graph.nodes)}")
        self.copies[node].meta["val"] = node.meta["val"]
        self.inputs.append(node)

    def add_input(self, like: TensorSpec) -> Node:
        """A placeholder that stands for no old node."""
        with self.graph.inserting_before(self._first):
            node = self.graph.placeholder(f"x{len(self.graph.nodes)}")
        node.meta["val"] = run_on_fakes(like.empty, (), {})
        return node

    def copy(self, wanted: Node) -> Node:
        pending = [wanted]  # not recursion: a chain of nodes can be longer than Python's stack
        while pending:
            node = pending[-1]
            if node in self.copies:
                pending.pop()
            elif self.is_input(node):
                self.placeholder(node)
            elif missing := [x for x in node.all_input_nodes if x not in self.copies]:
                pending += reversed(missing)
            else:
                args, kwargs = fx.map_arg((node.args, node.kwargs), self.copies.__getitem__)
                self.copies[node] = self.graph.create_node(node.op, node.target, args, kwargs)
                self.copies[node].meta = {k: v for k, v in node.meta.items() if k in ("val", "constant", "region")}
        return self.copies[wanted]

    def finish(self, results: Sequence[Node]) -> fx.Graph:
        copied = tuple(map(self.copy, results))
        self.graph.erase_node(self._first)
        self.graph.output(copied)
        return self.graph


def needed(
    nodes: Sequence[Node], results: Iterable[Node], given: Container[Node] = (), checks: bool = True
) -> list[Node]:
    """The backward slice: those of `nodes` that the results or an effect depend on, stopping at the given ones."""
    found = set(results)
    for node in reversed(nodes):
        if (node in found or (checks and has_effect(node))) and node not in given:
            found |= {node, *node.all_input_nodes}
    return [node for node in nodes if node in found and node not in given]


def operations(graph: fx.Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def depending_on(graph: fx.Graph, roots: Iterable[Node], opaque: Callable[[Node], bool] = lambda _: False) -> set[Node]:
    """The forward slice: the roots and all that depends on them, other than through an opaque node."""
    found = set(roots)
    for node in operations(graph):
        if not found.isdisjoint(node.all_input_nodes) and not opaque(node):
            found.add(node)
    return found


def components(nodes: list[Node]) -> list[list[Node]]:
    """Connected components, by union-find. An input that is stored into joins its readers to the store."""
    parent = {node: node for node in (*nodes, *(source(node) for node in nodes if is_store(node)))}

    def find(node: Node) -> Node:
        while parent[node] is not node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    for node in nodes:
        for read in map(base, node.all_input_nodes):
            if read in parent:
                parent[find(read)] = find(node)
    found = defaultdict(list)
    for node in nodes:
        found[find(node)].append(node)
    return list(found.values())


def rewired(graph: fx.Graph, inputs: Sequence[Node], results: Sequence[Node], checks: bool = True) -> fx.Graph:
    """A copy with these inputs and results."""
    copier = Copier(lambda _: False, inputs)
    for node in needed(operations(graph), results, set(inputs), checks):
        copier.copy(node)
    return copier.finish(results)


def detach_constants(module: fx.GraphModule) -> fx.Graph:
    """The module's graph, with each constant held by its node, so that the graph can be cut up without the module."""
    for node in module.graph.find_nodes(op="get_attr"):
        node.meta["constant"] = getattr(module, str(node.target))
    drop_identities(module.graph)
    return module.graph


def as_module(graph: fx.Graph) -> fx.GraphModule:
    constants = {}
    for number, node in enumerate(graph.find_nodes(op="get_attr")):
        node.target = f"constant{number}"
        constants[node.target] = node.meta["constant"]
    return fx.GraphModule(constants, graph)


def signature(graph: fx.Graph) -> str:
    """Equal for two graphs that do the same to inputs of the same layouts."""
    numbers = {node: f"%{i}" for i, node in enumerate(graph.nodes)}

    def describe(node: Node) -> Any:
        if node.op == "placeholder":
            return layout(node)
        if node.op == "get_attr":
            return TensorSpec.of(node.meta["constant"]), node.meta["constant"].tolist()
        return str(node.target), fx.map_arg((node.args, node.kwargs), numbers.__getitem__)

    return repr([describe(node) for node in graph.nodes])
