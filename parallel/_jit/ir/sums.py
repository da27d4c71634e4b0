"""Finding sums of large matrix products, as a layer with an adapter has in both of its passes."""

from typing import NamedTuple

from torch.fx import Node

from parallel._jit.ir import graphs
from parallel._jit.ir.graphs import aten

_THIN = 256  # the inner size up to which a product is bound by storing its result
_FEWEST = 1 << 20  # values in a sum


def products_in_sum(node: Node) -> list[Node]:
    """The terms, if `node` is a large sum of products alone, and nothing else reads them."""
    if node.target is not aten.add.Tensor or (value := node.meta["val"]).numel() < _FEWEST or not value.is_contiguous():
        return []
    terms, pending = [], [node]
    while pending:
        part = pending.pop()
        x, inputs = part.meta["val"], part.all_input_nodes
        if (x.numel(), x.shape[-1:], x.dtype) != (value.numel(), value.shape[-1:], value.dtype):
            return []
        if not x.is_contiguous() or (part is not node and len(part.users) > 1):
            return []
        if part.target is aten.mm.default:
            terms.append(part)
        elif part.target in (aten.view.default, aten._unsafe_view.default) or (
            part.target is aten.add.Tensor and len(inputs) == 2 and not part.kwargs
        ):
            pending += inputs
        else:
            return []
    return terms


def is_thin(product: Node) -> bool:
    return bool(graphs.source(product).meta["val"].shape[1] <= _THIN)


class Identity(NamedTuple):
    """A matrix as the values of `root` in some shape, and then perhaps transposed."""

    root: Node
    shape: tuple[int, ...]
    transposed: bool


def identity(matrix: Node, transposed: bool = False) -> Identity:
    """Equal only for the same values. It does not go by strides, which a rewrite may have left out of date."""
    while matrix.target is aten.t.default or (matrix.target is aten.permute.default and matrix.args[1] == [1, 0]):
        matrix, transposed = graphs.source(matrix), not transposed
    shape = tuple(matrix.meta["val"].shape)
    while matrix.target in (aten.view.default, aten._unsafe_view.default):
        matrix = graphs.source(matrix)
    return Identity(matrix, shape, transposed)
