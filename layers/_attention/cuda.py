"""The GPU back end: our kernels for Hopper where they apply, else cuDNN for blocks known to be dense, else Triton.

`forward` and `backward` are as `scores.py` describes them. Neither waits for the device.
"""

import math

import torch.nn.functional as F
from torch import Tensor

from layers._attention.scores import Dense, Scores
from layers._core.torch import cudnn

# cuDNN builds a plan for each new shape, which takes longer than thousands of calls on a block with a shorter side.
_SHORTEST_PLANNED = 1024


def _block_for_cudnn(q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> Dense | None:
    dense = scores.dense
    if dense is None or not scores.plain or scores.predicate is not None or v.shape != k.shape:
        return None
    queries = q.shape[1] - dense.first_query
    if min(queries, dense.keys) < _SHORTEST_PLANNED or q.numel() == 0:
        return None
    if scores.dense_if is not None and not scores.dense_if.all():
        return None
    return dense if cudnn.supports(q, k) else None


def _pad_tokens(x: Tensor, before: int, after: int) -> Tensor:
    return F.pad(x, (0, 0, 0, 0, before, after)) if before or after else x


def forward(q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> tuple[Tensor, Tensor]:
    from layers._attention import hopper, triton_kernels

    if scores.score_mod is None and hopper.supports(q, v, scores):
        return hopper.forward(q, k, v, scores)
    dense = _block_for_cudnn(q, k, v, scores)
    if dense is None:
        return triton_kernels.forward(q, k, v, scores)

    first, keys, causal = dense
    if first:
        q = q[:, first:]
    if keys < k.shape[1]:
        k, v = k[:, :keys], v[:, :keys]
    out, lse = cudnn.forward(q, k, v, causal, scores.scale)
    return _pad_tokens(out, first, 0), F.pad(lse, (first, 0), value=-math.inf) if first else lse


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, scores: Scores
) -> tuple[Tensor, ...]:
    from layers._attention import hopper, triton_kernels

    if scores.score_mod is None and hopper.supports_backward(q, v, scores):
        return hopper.backward(q, k, v, out, lse, dout, dlse, scores)
    dense = _block_for_cudnn(q, k, v, scores) if dlse is None else None
    if dense is None:
        return triton_kernels.backward(q, k, v, out, lse, dout, dlse, scores)

    first, keys, causal = dense
    unseen = k.shape[1] - keys
    if first:
        q, out, dout, lse = q[:, first:], out[:, first:], dout[:, first:], lse[:, :, first:]
    if unseen:
        k, v = k[:, :keys], v[:, :keys]
    dq, dk, dv = cudnn.backward(q, k, v, out, lse, dout, causal, scores.scale)
    return _pad_tokens(dq, first, 0), _pad_tokens(dk, 0, unseen), _pad_tokens(dv, 0, unseen)
