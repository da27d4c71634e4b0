"""The CPU back end: torch's fused kernel on each rectangle that the mask leaves, merged by log-sum-exp."""

import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from layers._attention.cpu_plan import Rectangle, bias, rectangles
from layers._attention.ops import merge
from layers._attention.scores import Scores
from layers._attention.tiles import distance, modified, needs_float64, products, weigh
from layers._core.dtypes import at_least_float32
from layers._core.torch import cpu_flash


def forward(q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> tuple[Tensor, Tensor]:
    rows, length, heads, _ = q.shape
    dtype, size = q.dtype, v.shape[3]
    q, k, v = _prepared(q, k, v)
    wide = torch.float64 if dtype == torch.float32 and scores.score_mod is not None else q.dtype
    out, lse = q.new_zeros(q.shape), q.new_full((rows, heads, length), -torch.inf, dtype=wide)
    begun = np.zeros((rows, length), bool)
    for r in rectangles(scores, heads):
        block = q[r.rows, r.queries], k[r.rows, r.keys], v[r.rows, r.keys]
        added = _bias(scores, r, q.dtype)
        if scores.score_mod is not None:
            part, part_lse = _modified_forward(*block, r, scores, wide)
        elif scores.softcap is None:
            part, part_lse = cpu_flash.forward(*block, added, r.causal, scores.scale)
            if r.seen is not None:
                part_lse = torch.where(r.seen.any(-1), part_lse, -torch.inf)
        else:
            part, part_lse = _capped_forward(*block, added, scores)
        if block[0].shape == q.shape and block[1].shape == k.shape:  # the only rectangle
            return part[..., :size].to(dtype).contiguous(), part_lse
        if begun[r.rows, r.queries].any():
            part, part_lse = merge(out[r.rows, r.queries], lse[r.rows, :, r.queries], part, part_lse)
        out[r.rows, r.queries], lse[r.rows, :, r.queries], begun[r.rows, r.queries] = part, part_lse, True
    return out[..., :size].to(dtype).contiguous(), lse


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, scores: Scores
) -> tuple[Tensor, ...]:
    sizes, dtype = [x.shape[3] for x in (q, k, v)], q.dtype
    if dtype == torch.float32 and needs_float64(lse, scores):
        q, k, v, out, lse, dout = (x.double() for x in (q, k, v, out, lse, dout))
    q, k, v, out, dout = _prepared(q, k, v, out, dout)
    if dlse is not None:
        # The fused kernel takes no dlse. One more feature, 1 in v and dlse in dout, adds it to every dout.v.
        q, k, out = (F.pad(x, (0, 1)) for x in (q, k, out))
        v, dout = F.pad(v, (0, 1), value=1), torch.cat([dout, dlse.mT[..., None]], -1)
    lse = torch.where(lse == -torch.inf, 0, lse)
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    for r in rectangles(scores, q.shape[2]):
        queries, keys = (r.rows, r.queries), (r.rows, r.keys)
        block = q[queries], k[keys], v[keys], out[queries], lse[r.rows, :, r.queries], dout[queries]
        added = _bias(scores, r, q.dtype)
        if scores.softcap is None:
            parts = cpu_flash.backward(*block, added, r.causal, scores.scale)
        else:
            parts = _capped_backward(*block, added, scores)
        if block[0].shape == q.shape and block[1].shape == k.shape:
            dq, dk, dv = parts
            break
        for total, part in zip((dq[queries], dk[keys], dv[keys]), parts, strict=True):
            total += part
    return tuple(x[..., :size].to(dtype).contiguous() for x, size in zip((dq, dk, dv), sizes, strict=True))


def _prepared(*tensors: Tensor) -> Iterator[Tensor]:
    """Half types are widened for the merges. The fused kernel takes one width, and misreads a strided one."""
    widest = max(x.shape[3] for x in tensors)
    for x in tensors:
        x = x.to(at_least_float32(x.dtype))
        x = F.pad(x, (0, widest - x.shape[3])) if x.shape[3] < widest else x
        yield x if x.stride(-1) == 1 and 0 not in x.stride() else x.clone(memory_format=torch.contiguous_format)


def _bias(scores: Scores, r: Rectangle, dtype: torch.dtype) -> Tensor | None:
    slopes = None if scores.slopes is None else scores.slopes[r.rows.start]
    return bias(r.seen, distance(scores, r.rows.start, r.queries, r.keys), slopes, dtype)


def _capped_forward(q: Tensor, k: Tensor, v: Tensor, added: Tensor | None, scores: Scores) -> tuple[Tensor, Tensor]:
    """One row's rectangle with a softcap, which the fused kernel lacks."""
    assert scores.softcap is not None
    s = _tanh_of_products(q, k, scores).mul_(scores.softcap)
    return _softmax_times_(s if added is None else s.add_(added[0]), v, s.dtype)


def _modified_forward(
    q: Tensor, k: Tensor, v: Tensor, r: Rectangle, scores: Scores, wide: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The same with a score_mod. Its backward pass is that of `tiles.py`."""
    row, s = r.rows.start, products(q[0] * scores.scale, k[0])
    seen = s.new_ones((), dtype=torch.bool) if r.seen is None else r.seen
    learned = None if scores.learned is None else scores.learned[row // (len(scores.lo) // len(scores.learned))]
    return _softmax_times_(torch.where(seen, modified(scores, row, r.queries, r.keys, s, learned), -torch.inf), v, wide)


def _softmax_times_(s: Tensor, v: Tensor, wide: torch.dtype) -> tuple[Tensor, Tensor]:
    """out, and lse in the dtype `wide`, from scores [H, t, s]."""
    top = s.amax(-1, keepdim=True).clamp_(min=torch.finfo(s.dtype).min)
    total = _exp_(s.sub_(top)).sum(-1)  # at least 1, unless the query sees no key
    return (weigh(s, v[0]) / total.clamp(min=1).T[..., None])[None], (top[..., 0].to(wide) + total.log())[None]


def _tanh_of_products(q: Tensor, k: Tensor, scores: Scores) -> Tensor:
    """[H, t, s]. Constants multiply the small tensors, here and below, to save passes over the large ones."""
    assert scores.softcap is not None
    return products(q[0] * (scores.scale / scores.softcap), k[0]).tanh_()


def _exp_(x: Tensor) -> Tensor:
    """torch's exp is several times slower than exp2 on the -inf of masked scores."""
    return x.mul_(math.log2(math.e)).exp2_()


def _capped_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, added: Tensor | None, scores: Scores
) -> list[Tensor]:
    assert scores.softcap is not None
    groups = k.shape[2], -1
    tanh = _tanh_of_products(q, k, scores)
    p = torch.add(-lse[0, ..., None], tanh, alpha=scores.softcap)
    p = _exp_(p if added is None else p.add_(added[0]))
    ds = products(dout[0], v[0]).sub_((dout[0] * out[0]).sum(-1).T[..., None]).mul_(p)
    ds.addcmul_(ds, tanh.square_(), value=-1)
    dk, dv = (
        torch.einsum("kgts,tkgd->skd", a.unflatten(0, groups), b[0].unflatten(1, groups))
        for a, b in ((ds, q), (p, dout))
    )
    return [weigh(ds, k[0])[None] * scores.scale, dk[None] * scores.scale, dv[None]]
