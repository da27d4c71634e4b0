"""cuDNN's fused attention, through the private operators that return and accept the log-sum-exp.

q, out and dout are [B, T, H, D], k and v are [B, S, KV, D], and lse is [B, H, T].
"""

import functools

import torch
from torch import Tensor

MOST_ELEMENTS = 2**31 - 1  # torch keys its plans on 32-bit strides


@functools.cache
def _widest_head(device: torch.device) -> int:
    """0 where cuDNN's kernels are missing, or predate gradients for grouped heads in any layout."""
    if torch.version.hip or not torch.backends.cudnn.is_available() or (torch.backends.cudnn.version() or 0) < 90501:
        return 0
    return 128 if torch.cuda.get_device_capability(device) >= (8, 0) else 0


def supports(q: Tensor, k: Tensor) -> bool:
    """Whether both `forward` and `backward` can take these, and the user's global settings allow it."""
    return (
        q.is_cuda
        and q.dtype in (torch.bfloat16, torch.float16)
        and q.shape[3] % 8 == 0
        and q.shape[3] <= _widest_head(q.device)
        and max(q.shape[0], q.shape[2]) <= 65535  # rows and heads are dimensions of its grid
        and max(q.numel(), k.numel()) <= MOST_ELEMENTS
        and torch.backends.cuda.cudnn_sdp_enabled()
        and not torch.are_deterministic_algorithms_enabled()  # its backward adds with atomics
    )


def _heads_first(x: Tensor) -> Tensor:
    """One layout for each shape: torch reuses a plan without comparing the strides of out and dout."""
    x = x.contiguous()
    if x.data_ptr() % 16:
        x = x.clone()
    batch, length, heads, width = x.shape
    return x.as_strided((batch, heads, length, width), (length * heads * width, width, heads * width, 1))


def forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention.default(
        _heads_first(q), _heads_first(k), _heads_first(v), None, True, 0.0, causal, False, scale=scale
    )
    return out.transpose(1, 2).contiguous(), lse.view(out.shape[:3])


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    lse = lse.contiguous()
    if lse.data_ptr() % 16:
        lse = lse.clone()
    seed = q.new_empty((), dtype=torch.int64)  # read only with dropout
    dq, dk, dv = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
        *map(_heads_first, (dout, q, k, v, out)),
        lse.unsqueeze(-1),
        *(seed, seed, None, None, None),  # no bias and no packed sequences
        *(q.shape[1], k.shape[1], 0.0, causal),
        scale=scale,
    )
    return dq.transpose(1, 2).contiguous(), dk.transpose(1, 2).contiguous(), dv.transpose(1, 2).contiguous()
