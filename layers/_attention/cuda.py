"""The GPU back end: our kernels for Hopper where they apply, else cuDNN for blocks known to be dense, else Triton.

FlashAttention-4 comes before all of them where the user asks for it.
`forward` and `backward` are as `scores.py` describes them. Neither waits for the device.
"""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from layers._attention import flash
from layers._attention.scores import Dense, Scores
from layers._core.torch import cudnn

# cuDNN builds a plan for each new shape, which takes longer than thousands of calls on a block with a shorter side.
_SHORTEST_PLANNED = 1024


def _dense_block(q: Tensor, scores: Scores) -> Dense | None:
    dense = scores.dense
    if dense is None or not scores.plain or scores.predicate is not None:
        return None
    queries = q.shape[1] - dense.first_query
    if min(queries, dense.keys) < _SHORTEST_PLANNED or q.numel() == 0:
        return None
    return dense if scores.dense_if is None or scores.dense_if.all() else None


def _library(q: Tensor, k: Tensor, v: Tensor, scores: Scores, has_gluon: bool) -> tuple[Any, Dense] | None:
    """The module of another library's kernels, if they are to take this block, and what they are to see of it."""
    if flash.supports(q, k, v) and (dense := _dense_block(q, scores)):
        return flash, dense
    if not has_gluon and v.shape == k.shape and (dense := _dense_block(q, scores)) and cudnn.supports(q, k):
        return cudnn, dense
    return None


def _pad_tokens(x: Tensor, before: int, after: int) -> Tensor:
    return F.pad(x, (0, 0, 0, 0, before, after)) if before or after else x


def forward(q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> tuple[Tensor, Tensor]:
    from layers._attention import hopper, triton_kernels

    has_gluon = scores.score_mod is None and hopper.supports(q, v, scores)
    if not (found := _library(q, k, v, scores, has_gluon)):
        return (hopper if has_gluon else triton_kernels).forward(q, k, v, scores)

    library, (first, keys, causal) = found
    if first:
        q = q[:, first:]
    if keys < k.shape[1]:
        k, v = k[:, :keys], v[:, :keys]
    out, lse = library.forward(q, k, v, causal, scores.scale)
    return _pad_tokens(out, first, 0), F.pad(lse, (first, 0), value=-math.inf) if first else lse


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, scores: Scores
) -> tuple[Tensor, ...]:
    from layers._attention import hopper, triton_kernels

    has_gluon = scores.score_mod is None and hopper.supports_backward(q, v, scores)
    if dlse is not None or not (found := _library(q, k, v, scores, has_gluon)):
        return (hopper if has_gluon else triton_kernels).backward(q, k, v, out, lse, dout, dlse, scores)

    library, (first, keys, causal) = found
    unseen = k.shape[1] - keys
    if first:
        q, out, dout, lse = q[:, first:], out[:, first:], dout[:, first:], lse[:, :, first:]
    if unseen:
        k, v = k[:, :keys], v[:, :keys]
    dq, dk, dv = library.backward(q, k, v, out, lse, dout, causal, scores.scale)
    return _pad_tokens(dq, first, 0), _pad_tokens(dk, 0, unseen), _pad_tokens(dv, 0, unseen)
