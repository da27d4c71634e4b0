"""Passes that run inside Inductor or just before it, and keep its simplifications from changing a result."""

from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._inductor.fx_passes.reinplace import _SCATTER_OP_TO_VIEW, inplaceable_ops
from torch._inductor.fx_utils import get_node_storage
from torch.fx import Node

aten = torch.ops.aten
HALVES = torch.bfloat16, torch.float16
_CAST = torch.ops.prims.convert_element_type.default


def _call(graph: fx.Graph, target: Any, *args: Any, **kwargs: Any) -> Node:
    node = graph.call_function(target, args, kwargs)
    values = fx.map_arg(args, lambda x: x.meta["val"])
    with detect_fake_mode(values):  # type: ignore[union-attr]
        node.meta["val"] = target(*values, **kwargs)
    return node


def _find(graph: fx.Graph, *targets: Any) -> list[Node]:
    return [node for target in targets for node in graph.find_nodes(op="call_function", target=target)]


def keep_layout_of_repeats(graph: fx.Graph) -> None:
    """Inductor lays `cat([x, x])` out like x, so that a view which was traced after it may no longer be possible."""
    for node in _find(graph, aten.cat.default):
        if len(node.all_input_nodes) == 1 and (val := node.meta.get("val")) is not None:
            layout: dict[str, Any] = {"memory_format": torch._prims_common.suggest_memory_format(val)}
            with graph.inserting_after(node):
                copy = graph.call_function(aten.clone.default, (node,), layout)
            node.replace_all_uses_with(copy, lambda user: user is not copy)  # noqa: B023


def spell_out_options(graph: fx.Graph) -> None:
    """A pattern matches whatever keyword arguments it does not name, and its replacement then lacks them.

    So `add(x, a @ b, alpha=2)` would become `addmm(x, a, b)`. Decompositions, such as lerp's, make these nodes too.
    """
    for node in _find(graph, aten.add.Tensor, aten.sub.Tensor):
        alpha, other, dtype = node.kwargs.get("alpha", 1), node.args[1], node.meta["val"].dtype
        if alpha == 1 or dtype == torch.bool:
            continue
        with graph.inserting_before(node):
            if isinstance(other, Node):
                other = other if other.meta["val"].dtype == dtype else _call(graph, _CAST, other, dtype)
                node.update_arg(1, _call(graph, aten.mul.Tensor, other, alpha))
            else:
                node.update_arg(1, other * alpha)  # type: ignore[operator]
        node.kwargs = {}


def keep_products_with_zero(graph: fx.Graph) -> None:
    """Inductor takes `x * 0` for zeros, even where x is NaN or infinite. It leaves `x * 0.0` alone."""
    for node in _find(graph, aten.mul.Tensor, aten.mul.Scalar):
        if node.meta["val"].is_floating_point():
            node.args = tuple(0.0 if isinstance(x, int) and x == 0 else x for x in node.args)


def drop_dimensions_of_scalars(graph: fx.Graph) -> None:
    """torch allows `x.flip(0)` and `x.cumsum(0)` on a tensor [], and Inductor then fails."""
    for node in _find(graph, torch.ops.prims.rev.default, aten.cumsum.default):
        if not node.meta["val"].dim():
            with graph.inserting_before(node):
                node.replace_all_uses_with(_call(graph, _CAST, node.args[0], node.meta["val"].dtype))
            graph.erase_node(node)


def keep_scales_positive(graph: fx.Graph) -> None:
    """Inductor turns softmax(q @ k.T * scale) @ v into fused attention, which needs a positive scale on a GPU."""
    for node in graph.nodes:
        scale = node.kwargs.get("scale")
        name = str(node.target)
        if isinstance(scale, int | float) and scale <= 0 and "scaled_dot_product" in name and "backward" not in name:
            with graph.inserting_before(node):
                node.update_arg(0, _call(graph, aten.mul.Tensor, node.args[0], -1.0 if scale else 0.0))
            node.update_kwarg("scale", -scale or 1.0)


def keep_casts_apart(graph: fx.Graph) -> None:
    """torch 2.11 merges two casts in a row, even where the first one rounds. It first drops any no-op between them."""
    for node in _find(graph, _CAST):
        first = node.all_input_nodes[0]
        if first.meta["val"].dtype in HALVES:
            with graph.inserting_before(node):
                node.update_arg(0, _call(graph, aten.mul.Tensor, first, 1.0))


def restore_copies(graph: fx.Graph) -> None:
    """Inductor drops what changes no value, such as a clone or a product with ones, and leaves an alias in its place.

    That is wrong where the original is overwritten afterwards: by a store in this graph, or by whoever gets a result.
    """
    stores, output = _find(graph, aten.copy_.default), graph.output_node()
    overwritten: set[int | None] = set()
    for store in stores:
        home, value = store.args[:2]
        assert isinstance(home, Node) and isinstance(value, Node)
        overwritten.add(get_node_storage(home))
        if get_node_storage(value) in overwritten:
            first = next(other for other in stores if get_node_storage(other.args[0]) == get_node_storage(value))  # type: ignore[arg-type]
            store.update_arg(1, _copy_before(graph, value, first))
    taken, results = set(map(get_node_storage, graph.find_nodes(op="placeholder"))), []
    for node in output.args[0]:  # type: ignore[union-attr]
        if isinstance(node, Node) and node not in stores and get_node_storage(node) in taken:
            node = _copy_before(graph, node, stores[0] if stores else output)
        taken.add(get_node_storage(node))  # type: ignore[arg-type]
        results.append(node)
    output.args = (tuple(results),)


def scatter_into_copies(graph: fx.Graph) -> None:
    """Inductor scatters into an input that is overwritten anyway, even if the scatter's result must outlive that."""
    stores = {get_node_storage(store.all_input_nodes[0]): store for store in _find(graph, aten.copy_.default)}
    for node in _find(graph, *_SCATTER_OP_TO_VIEW, *inplaceable_ops):
        target = node.all_input_nodes[0]
        if (store := stores.get(get_node_storage(target))) and list(node.users) != [store]:
            node.replace_input_with(target, _copy_before(graph, target, node))


def scatter_apart_from_joins(graph: fx.Graph) -> None:
    """Inductor computes the parts of a `cat` inside its result, so a scatter into a part in place would change both."""
    parts = {get_node_storage(part) for join in _find(graph, aten.cat.default) for part in join.all_input_nodes}
    parts -= set(map(get_node_storage, graph.find_nodes(op="placeholder")))
    for node in _find(graph, *_SCATTER_OP_TO_VIEW, *inplaceable_ops):
        if get_node_storage(target := node.all_input_nodes[0]) in parts:
            node.replace_input_with(target, _copy_before(graph, target, node))


def _copy_before(graph: fx.Graph, node: Node, place: Node) -> Node:
    """Inductor sorts the graph after this pass, so what the copy reads need not come before `place` yet."""
    with graph.inserting_before(place):
        return _call(graph, aten.clone.default, node)
