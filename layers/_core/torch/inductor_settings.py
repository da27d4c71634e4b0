"""The settings, passes and patches under which Inductor gives eager's results.

Importing this module imports Inductor.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.dependencies import MemoryDep
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.lowering import fallback_handler, lowerings
from torch._inductor.scheduler import SchedulerNode
from torch.fx import Node

from layers._core.torch import inductor_passes as passes
from layers._core.torch import inductor_rows
from layers._core.torch.inductor_passes import HALVES, aten
from layers._core.torch.versions import needs

_CASTS: dict[Any, int] = {aten._to_copy.default: 0, aten.copy.default: 1}  # with the position of what they cast
_WHOLE = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_SEARCHES = aten.searchsorted.Tensor, aten.bucketize.Tensor
_IMPORTED = {  # by every GPU kernel, since other processes compile those
    "unpack 16-bit additions": "layers._core.torch.ptxas",
    "keep layout conversions": "layers._core.torch.triton_retry",
}
_SOURCE = hashlib.sha256(Path(__file__).read_bytes() + Path(passes.__file__).read_bytes()).digest()
_RECOMPUTE = SchedulerNode.recompute_size_and_body


@contextlib.contextmanager
def configured(graph: fx.Graph) -> Iterator[dict[str, Any]]:
    """Inductor's settings for a traced graph. This takes the fake values off it, as Inductor makes its own."""
    early = [passes.spell_out_options, passes.keep_products_with_zero, passes.drop_dimensions_of_scalars]
    late = [passes.keep_scales_positive, passes.restore_copies, passes.scatter_into_copies]
    late.append(passes.scatter_apart_from_joins)
    settings: dict[str, Any] = {"post_grad_custom_post_pass": _Passes(*late)}
    # Inductor would add this while other threads start g++. A new variable moves the environment, and a start can fail.
    os.environ.setdefault("_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR", "")
    with contextlib.ExitStack() as stack:
        if needs("keep loop order"):
            stack.enter_context(mock.patch.object(SchedulerNode, "recompute_size_and_body", _recompute_in_order))
        if needs("no cumsum shortcut"):  # for a constant's: it forgets the dtype, and gives a view that is read-only
            without: dict[Any, Any] = {("call_function", aten.cumsum.default): []}
            stack.enter_context(mock.patch.dict(pass_patterns[1].patterns, without))
        if needs("torch's own search"):  # Inductor's fails on a reshaped table, and ignores where a slice starts
            stack.enter_context(mock.patch.dict(lowerings, {op: fallback_handler(op, False) for op in _SEARCHES}))
        if torch.version.cuda and (modules := [name for patch, name in _IMPORTED.items() if needs(patch)]):
            imports = TritonKernel.gen_common_triton_imports() + f"import {', '.join(modules)}\n"
            stack.enter_context(mock.patch.object(TritonKernel, "gen_common_triton_imports", lambda *_: imports))
        # A kernel holds 16-bit floats in float32, so `x - x.bfloat16().float()` would be zero.
        if any(map(_rounding_shows, graph.nodes)):
            settings["emulate_precision_casts"] = True
            if needs("keep casts"):  # older versions have two more ways to skip the rounding
                early.append(passes.keep_casts_apart)
                stack.enter_context(mock.patch("torch._inductor.codegen.cpp.CppKernel.cache_dtype_convert"))
        inductor_rows.store_repeated_rows(graph)
        inductor_rows.unroll_sums_of_rows(graph)
        passes.keep_layout_of_repeats(graph)
        for node in graph.nodes:
            node.meta = {}
        yield settings | {"joint_custom_pre_pass": _Passes(*early)}


class _Passes(CustomGraphPass):
    def __init__(self, *passes: Callable[[fx.Graph], None]) -> None:
        self.passes = passes

    def __call__(self, graph: fx.Graph) -> None:
        for run in self.passes:
            run(graph)

    def uuid(self) -> bytes:
        """Part of the key in Inductor's cache on disk, so code that other passes made is never loaded."""
        return _SOURCE


def _recompute_in_order(node: SchedulerNode, *args: Any, **kwargs: Any) -> None:
    """When it reshapes a CPU's loop to fuse it, Inductor forgets which writes the loop must come before or after."""
    order = {read for read in node.read_writes.reads if not isinstance(read, MemoryDep)}
    _RECOMPUTE(node, *args, **kwargs)
    for read in sorted(order, key=str):
        node.add_fake_dep(read)
    node.set_read_writes(node.read_writes.rename(node.mutation_renames))


def _rounding_shows(node: Node) -> bool:
    """Whether it casts to a 16-bit float for the rounding's sake, which is then compared, measured or returned.

    A cast on the way to more arithmetic, as models have many, may keep the further digits.
    """
    position = _CASTS.get(node.target)
    if position is None or _dtype(node) not in HALVES or _dtype(source := node.args[position]) == _dtype(node):
        return False
    if not isinstance(source, Node):  # a number
        return False
    while _is_view(source):
        source = source.all_input_nodes[0]
    rounded = _forms(node)
    unrounded = {form for form in _forms(source) - rounded if _dtype(form) != _dtype(node)}
    return any(
        _dtype(form) != _dtype(node)
        if user.op == "output"
        else _dtype(user) in _WHOLE or not unrounded.isdisjoint(user.all_input_nodes)
        for form in rounded
        for user in form.users.keys() - rounded
        if user.op == "output" or getattr(user.target, "namespace", None) == "aten"
    )


def _forms(node: Node) -> set[Node]:
    """The node, with its views and its casts to floats."""
    same = (user for user in node.users if _is_view(user) or (user.target in _CASTS and _dtype(user) not in _WHOLE))
    return {node}.union(*map(_forms, same))


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False)


def _dtype(node: Any) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None) if isinstance(node, Node) else None
