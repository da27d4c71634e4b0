"""A float32 tensor's bits as int32, and back."""

from typing import Any

import torch
from torch import Tensor

from layers._core import transforms_active


def to_bits(x: Tensor) -> Tensor:
    return _viewed(x, torch.int32)


def from_bits(x: Tensor) -> Tensor:
    return _viewed(x, torch.float32)


def _viewed(x: Tensor, dtype: torch.dtype) -> Tensor:
    return _View.apply(x.detach(), dtype) if transforms_active() else x.view(dtype)


class _View(torch.autograd.Function):
    """torch 2.11 has no vmap rule for `view(dtype)`."""

    @staticmethod
    def forward(x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.view(dtype).clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        return None

    @staticmethod
    def vmap(info: Any, dims: Any, x: Tensor, dtype: torch.dtype) -> Any:
        return _viewed(x, dtype), dims[0]
