"""Give results the shapes and strides that were traced, on which later views and compiled pieces rely.

This works round two faults of torch. Inductor sometimes drops a reduction's dimensions of size one. And a kernel may
choose other strides than its meta function: `cat` can take a tensor with a dimension of size one for channels-last.
"""

import operator
from collections.abc import Callable

from torch import Tensor
from torch.fx import Node

from layers._core import Tensors, TensorSpec
from parallel._jit.ir import graphs
from parallel._jit.ir.graphs import aten
from parallel._torch.tracing import namespace

_ALWAYS_DENSE = aten.mm.default, aten.addmm.default, aten.bmm.default, aten.embedding.default


def may_change_strides(node: Node) -> bool:
    """Whether torch's own kernel may give this node other strides than the trace did."""
    maker, value = graphs.source(node) if graphs.is_item(node) else node, node.meta.get("val")
    if namespace(maker) != "aten" or maker.target in (*_ALWAYS_DENSE, aten.copy_.default) or graphs.is_alias(node):
        return False
    if not isinstance(value, Tensor) or sum(size > 1 for size in value.shape) < 2:
        return False
    operands = [x for read in maker.all_input_nodes for x in graphs.values(read)]
    if any(map(_may_pass_for_channels_last, operands)) and not _may_pass_for_channels_last(value):
        return True
    return not all(x.is_contiguous() for x in (value, *operands))


def _may_pass_for_channels_last(x: Tensor) -> bool:
    """Even if it is contiguous, by the strides of its dimensions of size one, which a trace does not record."""
    return x.dim() in (4, 5) and 1 in (x.shape[1], x.shape[2:].numel())


def restrider(layout: TensorSpec) -> Callable[[Tensor], Tensor]:
    def in_layout(x: Tensor) -> Tensor:
        return _restride(x, layout)

    in_layout.__qualname__ = "in_layout"  # fx calls a plain function by its name
    return in_layout


def keeping_layouts(run: Callable[..., Tensors], traced: list[TensorSpec]) -> Callable[..., Tensors]:
    kept = False  # every call gives the same layouts, so one that needed no change settles it

    def compiled(*tensors: Tensor) -> Tensors:
        nonlocal kept
        results = run(*tensors)
        if kept:
            return results
        fixed = list(map(_restride, results, traced))
        kept = all(map(operator.is_, fixed, results))
        return fixed

    return compiled


def _restride(x: Tensor, layout: TensorSpec) -> Tensor:
    if x.shape == layout.shape and x.stride() == layout.strides:
        return x
    x = x.reshape(layout.shape)
    return x if TensorSpec.of(x) == layout else layout.empty().copy_(x)
