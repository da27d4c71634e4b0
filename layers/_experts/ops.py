"""The opaque operators of grouped products.

Rows are sorted by group, and `ends` [..., G] holds the row after each group's last. Leading dimensions broadcast.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._core.dtypes import at_least_float32
from layers._core.flat import autocast_as

loops = 0  # how many products have run group by group. Each waits for the device, so no CUDA graph can hold one.


def _groups(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """The rows of each group that has any."""
    global loops
    loops += 1
    bounds = itertools.pairwise([0, *ends.tolist()])
    return ((group, slice(start, end)) for group, (start, end) in enumerate(bounds) if end > start)


def _has_kernel(x: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether torch multiplies x by all the matrices [G, O, I] in one launch."""
    if x.device.type == "cpu":
        return False
    fits = x.dtype == torch.bfloat16 and shape[0] < 1024 and shape[1] % 8 == shape[2] % 8 == 0
    if fits and x.is_cuda and torch.cuda.get_device_capability(x.device)[0] in (9, 10):
        return True
    warnings.warn(
        "Experts run one after another here, and each product waits for the device, which rules out CUDA graphs. One "
        "kernel serves them all on a Hopper or Blackwell data-centre GPU, with bfloat16 products, widths that are "
        "multiples of 8 and fewer than 1,024 experts.",
        stacklevel=1,
    )
    return False


def _aligned(weight: Tensor) -> Tensor:
    """[G, O, I] with strides that torch's kernel takes. Inductor may choose others, whatever the traced code asked."""
    step, line = sorted(weight.stride()[1:])
    offsets = weight.data_ptr(), weight.stride(0) * weight.itemsize, line * weight.itemsize
    return weight if step == 1 and not any(n % 16 for n in offsets) else weight.new_empty(weight.shape).copy_(weight)


def _product(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """x [N, I] and weight [G, O, I] -> [N, O], in x's dtype."""
    if _has_kernel(x, weight.shape):
        return F.grouped_mm(x.contiguous(), _aligned(weight.to(x.dtype)).mT, offs=ends.int())
    out = x.new_empty(len(x), weight.shape[1])
    for group, rows in _groups(ends):  # an idle expert is not even cast
        torch.mm(x[rows], weight[group].to(x.dtype).T, out=out[rows])
    return out


def _outer(y: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """y [N, O] and x [N, I] -> each group's sum of outer products, [G, O, I]."""
    shape = len(ends), y.shape[1], x.shape[1]
    if _has_kernel(x, shape):
        from layers._experts.idle import zero_idle_

        return zero_idle_(F.grouped_mm(y.contiguous().T, x.contiguous(), offs=ends.int()).contiguous(), ends)
    out = x.new_zeros(shape)
    for group, rows in _groups(ends):
        torch.mm(y[rows].T, x[rows], out=out[group])
    return out


def _outer_square(y: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """The sum [] of the squares of `_outer`. Under `vmap`, only one example's products are held at a time."""
    return torch.linalg.vector_norm(_outer(y, x, ends), dtype=at_least_float32(x.dtype)).square()


def _define(
    name: str, one: Callable[..., Tensor], own_shape: Callable[..., tuple[int, ...]], wide: bool = False
) -> None:
    def fake(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
        dims = ends.dim() - 1
        shape = *torch.broadcast_shapes(*(x.shape[:dims] for x in (a, b, ends))), *own_shape(a, b, ends)
        return a.new_empty(shape, dtype=at_least_float32(a.dtype) if wide else a.dtype)

    @autocast_as(())
    def run(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
        if ends.dim() == 1:
            return one(a, b, ends).contiguous()
        out = fake(a, b, ends)
        for i in range(len(out)):
            out[i] = run(*(x[i % len(x)] for x in (a, b, ends)))
        return out

    # For exact strides, Inductor would store an operand a second time if another product reads it too.
    schema, tags = "(Tensor a, Tensor b, Tensor ends) -> Tensor", (torch.Tag.flexible_layout,)
    torch.library.define(f"funczoo::{name}", schema, tags=tags)
    torch.library.impl(f"funczoo::{name}", "default", run)
    torch.library.register_fake(f"funczoo::{name}", fake)


_define("grouped_product", _product, lambda x, weight, ends: (x.shape[-2], weight.shape[-2]))
_define("grouped_outer", _outer, lambda y, x, ends: (ends.shape[-1], y.shape[-1], x.shape[-1]))
_define("grouped_outer_square", _outer_square, lambda *_: (), wide=True)
OPERATORS = torch.ops.funczoo.grouped_product.default, torch.ops.funczoo.grouped_outer.default
