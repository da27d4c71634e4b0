"""A weight that is only ever read in 16 bits is cast before it is gathered. No value changes, and half as much travels.

The cast is inside a block, so the block is rewritten to take the narrow weight.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import fx
from torch.fx import Node

from parallel._jit.ir import graphs
from parallel._jit.ir.calls import REGION, Region
from parallel._jit.ir.graphs import aten, source
from parallel._jit.passes.schedule import gathered_inputs
from parallel._torch.tracing import fake_of

_CAST = aten._to_copy.default
# These give the same whether a cast comes before or after them.
_COMMUTING = {
    aten.slice, aten.select, aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.expand, aten.t,
    aten.transpose, aten.permute, aten.clone, aten.constant_pad_nd,
}  # fmt: skip
# Kernels that cast their second operand to the dtype of their first.
_CASTING = torch.ops.funczoo.grouped_product.default, torch.ops.funczoo.head.default

_Rewritten = dict[tuple[Region, frozenset[tuple[int, torch.dtype]]], Region]


def cast_before_gathers(graph: fx.Graph) -> None:
    narrow = {}
    for wait in gathered_inputs(graph):
        read_as = set(_dtypes_read(wait))
        if graphs.layout(wait).dtype == torch.float32 and read_as in ({torch.bfloat16}, {torch.float16}):
            gather, narrow[wait] = source(wait), (dtype := read_as.pop())
            with graph.inserting_before(gather):
                gather.update_arg(0, graphs.call(graph, _CAST, source(gather), dtype=dtype))
            _set_dtype(gather, dtype)
    _narrow(graph, narrow, {})


def _commutes(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _COMMUTING and node.target is not aten.view.dtype


def _places(call: Node, x: Node) -> list[int]:
    """Of x, among the inputs of a block."""
    return [i for i, given in enumerate(call.args[0]) if given is x]  # type: ignore[arg-type]


def _dtypes_read(x: Node) -> Iterator[torch.dtype]:
    for user in x.users:
        if user.target is _CAST:
            yield graphs.layout(user).dtype
        elif _commutes(user):
            yield from _dtypes_read(user)
        elif user.target in _CASTING and user.args[1] is x:
            yield graphs.layout(source(user)).dtype
        elif user.target is REGION and isinstance(user.meta["region"], Region):
            inputs = graphs.placeholders(user.meta["region"].graph)
            yield from (dtype for i in _places(user, x) for dtype in _dtypes_read(inputs[i]))
        else:
            yield graphs.layout(x).dtype


def _narrow(graph: fx.Graph, dtypes: Mapping[Node, torch.dtype], rewritten: _Rewritten) -> None:
    """Give these nodes other dtypes, and suit their readers to that."""
    pending, calls = list(dtypes.items()), defaultdict[Node, dict[int, torch.dtype]](dict)
    results = set(map(graphs.base, graphs.outputs(graph)))
    while pending:
        x, dtype = pending.pop()
        _set_dtype(x, dtype)
        for user in list(x.users):
            if _commutes(user):
                pending.append((user, dtype))
            elif user.target is REGION:
                calls[user] |= dict.fromkeys(_places(user, x), dtype)
            elif user.target is _CAST and graphs.layout(user) == graphs.layout(x) and user not in results:
                user.replace_all_uses_with(x)
                graph.erase_node(user)
    for call, changes in calls.items():
        if (key := (call.meta["region"], frozenset(changes.items()))) not in rewritten:
            inner = graphs.rewired(old := key[0].graph, graphs.placeholders(old), graphs.outputs(old))
            inputs = graphs.placeholders(inner)
            _narrow(inner, {inputs[i]: dtype for i, dtype in changes.items()}, rewritten)
            rewritten[key] = Region(inner, saved=len(graphs.outputs(inner)))
        call.update_arg(1, rewritten[key].number)
        call.meta["region"] = rewritten[key]


def _set_dtype(node: Node, dtype: torch.dtype) -> None:
    node.meta["val"] = fake_of(graphs.layout(node)._replace(dtype=dtype))
