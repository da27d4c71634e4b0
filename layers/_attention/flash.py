"""FlashAttention-4, on request, for the one shape at which it can beat our kernels: keys of 192 with values of 128.

It serves blocks that are full or causal, as `cudnn.py` does. For documents it would need their number on the host.
"""

import os
from typing import Any

import torch
from torch import Tensor

from layers._core.torch import cudnn
from layers._kernels import hopper

SIZE, VALUE_SIZE = 192, 128


def is_wanted(q: Tensor) -> bool:
    """For q [B, T, H, D]."""
    if q.shape[3] != SIZE or q.dtype not in (torch.bfloat16, torch.float16):
        return False
    if (setting := os.environ.get("FUNCZOO_FLASH") or "0") not in ("0", "1"):
        raise ValueError(f"FUNCZOO_FLASH must be 0 or 1, got {setting!r}.")
    return setting == "1" and hopper._is_hopper(q.device)


def supports(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return (
        is_wanted(q)
        and v.shape[3] == VALUE_SIZE
        and q.shape[2] == v.shape[2]  # on Hopper its backward pass groups heads only if the two sizes are equal
        and max(q.numel(), k.numel()) <= cudnn.MOST_ELEMENTS  # the estimate of scratch memory holds up to there
        and not torch.are_deterministic_algorithms_enabled()  # its backward adds with atomics
    )


def _interface() -> Any:
    """Its public function cannot take the log-sum-exp of a larger softmax, as a ring's backward pass must."""
    try:
        from flash_attn.cute import interface
    except ImportError as error:
        raise ImportError("FUNCZOO_FLASH=1 needs FlashAttention-4. Install it: pip install 'funczoo[flash]'") from error
    return interface


def forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    with torch.cuda.device_of(q):
        return _interface()._flash_attn_fwd(q, k, v, softmax_scale=scale, causal=causal, return_lse=True)[:2]


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    with torch.cuda.device_of(q):
        dq, dk, dv = _interface()._flash_attn_bwd(q, k, v, out, dout, lse.contiguous(), scale, causal)
    return dq.contiguous(), dk.contiguous(), dv.contiguous()  # they have their inputs' strides
