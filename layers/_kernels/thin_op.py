"""The operator for `thin.py`, which only a pass of `jit` calls, after all differentiation."""

import torch
from torch import Tensor

from layers._core.kernels import register_kernel
from layers._kernels.hopper import _is_hopper

MOST_MATRICES = 3
_MOST_ROWS = 64
_FEWEST_ELEMENTS = 1 << 19  # of the matrices together. With fewer, only the launch takes time, and cuBLAS's is quicker.


def takes_thin_products(x: Tensor, matrices: list[Tensor]) -> bool:
    """For x [M, K] and matrices [N, K]. With several rows, cuBLAS does as well on a lone matrix."""
    fits = x.dtype in (torch.bfloat16, torch.float16) and 0 < len(x) <= (_MOST_ROWS if matrices[1:] else 1)
    return fits and sum(w.numel() for w in matrices) >= _FEWEST_ELEMENTS and _is_hopper(x.device)


def _launch(x: Tensor, matrices: list[Tensor]) -> list[Tensor]:
    from layers._kernels import thin

    return thin.products(x, matrices)


_NAME = "funczoo::thin_products"
torch.library.define(_NAME, "(Tensor x, Tensor[] matrices) -> Tensor[]")
torch.library.impl(_NAME, "default", _launch)
torch.library.register_fake(_NAME, lambda x, matrices: [x.new_empty(len(x), len(w)) for w in matrices])
THIN_PRODUCTS = torch.ops.funczoo.thin_products.default
register_kernel(THIN_PRODUCTS)
