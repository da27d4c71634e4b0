"""torch's fused CPU attention, with its log-sum-exp. Tensors are [B, T, H, D], with a dense last dimension."""

import torch
from torch import Tensor


def forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """out [B, T, H, D] and lse [B, H, T]. The lse of a query whose bias is all -inf is wrong."""
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        *(x.transpose(1, 2) for x in (q, k, v)), 0.0, causal, attn_mask=bias, scale=scale
    )
    return out.transpose(1, 2), lse


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor,
    bias: Tensor | None, causal: bool, scale: float,
) -> list[Tensor]:  # fmt: skip
    gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *(x.transpose(1, 2) for x in (dout, q, k, v, out)), lse, 0.0, causal, attn_mask=bias, scale=scale
    )
    return [x.transpose(1, 2) for x in gradients]
