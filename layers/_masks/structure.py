"""Static analysis of a mask: what is known without reading its tensors."""

import math
from typing import Literal

import torch
from torch import Tensor

from layers._masks.mask import Mask, Node, documents
from layers._masks.predicate import result_reads


def reach(node: Node) -> tuple[float, float]:
    """At most how many positions before and after its own a query sees."""
    kind, static, _, parts = node
    if kind == "branches":  # other branches lie between a query and the trunk
        return math.inf, 0
    if parts:
        combine = min if kind == "&" else max
        (a, b), (c, d) = map(reach, parts)
        return combine(a, c), combine(b, d)
    if kind in ("causal", "sliding_window", "chunked"):
        return static[0] - 1 if static else math.inf, 0
    if kind == "prefix_lm" and static:
        return math.inf, max(static[0] - 1, 0)
    return math.inf, math.inf


def reads_rows(node: Node) -> bool:
    """Whether a `mask_mod` in it uses its first argument."""
    kind, static, _, parts = node
    return result_reads(static[0], "b") if kind == "mask_from_fn" else any(map(reads_rows, parts))


def dense_form(node: Node, keys: int) -> tuple[Literal["full", "causal"] | None, list[Tensor]]:
    """Whether the mask is nothing or plain causal, provided that the host flags returned are all true."""
    kind, static, data, parts = node
    if kind == "&":
        (left, some), (right, others) = (dense_form(part, keys) for part in parts)
        if left and right:
            return "causal" if "causal" in (left, right) else "full", some + others
    elif kind == "everything" or (kind == "documents" and len(data) > 2):
        return "full", list(data[2:])
    elif kind == "causal" or (kind in ("sliding_window", "chunked") and static and static[0] >= keys):
        return "causal", []
    return None, []


def documents_or_dense(segments: Tensor) -> Mask:
    """`documents`, with a flag on the host for rows that are one document each, which cuDNN runs faster.

    On a GPU the flag costs one wait for the device, so make the mask once for all layers.
    """
    kind, static, (start, end), parts = documents(segments)._node
    if not segments.is_cuda:
        return Mask((kind, static, (start, end), parts))
    single = torch.all(end[..., :1] == segments.shape[-1], -1).cpu()
    return Mask((kind, static, (start, end, single), parts))
