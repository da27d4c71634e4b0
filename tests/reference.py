"""Dense attention in float64, and masks written out from their definitions. Nothing here imports the product.

A dense mask is booleans that broadcast against [..., heads, T, S], so masks combine with `&` and `|`. With fewer
queries than keys, the queries are the last positions. Everything but `documents` and `from_fn` runs under torch.func.
"""

import itertools
import math

import torch


def attention(
    q, k, v, seen=None, *, scale=None, softcap=None, sinks=None, alibi=None, return_lse=False, score_mod=None
):
    """`layers.attention` with a dense mask, in float64 and differentiable to any order."""
    T, heads, size = q.shape[-3:]
    k, v = (x.double().repeat_interleave(heads // x.shape[-2], -2) for x in (k, v))
    scores = torch.einsum("...thd,...shd->...hts", q.double(), k) * (size**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    if alibi is not None and alibi is not False:
        slopes = torch.tensor(alibi_slopes(heads), dtype=torch.float64) if alibi is True else alibi.double()
        i, j = _positions(T, k.shape[-3])
        scores = scores - slopes.to(q.device)[:, None, None] * (i - j).abs().to(q.device)
    if score_mod is not None:
        scores = _modified(score_mod, scores, seen)
    if seen is not None:
        scores = torch.where(seen.to(q.device), scores, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    top = scores.detach().amax(-1, keepdim=True)
    blind = top == -math.inf
    weights = (scores - torch.where(blind, 0, top)).exp()
    total = torch.where(blind, 1, weights.sum(-1, keepdim=True))
    out = torch.einsum("...hts,...shd->...thd", (weights / total)[..., : k.shape[-3]], v)
    return (out, (top + total.log())[..., 0].mT) if return_lse else out


def _modified(score_mod, scores, seen):
    """For [B, H, T, S]. A hidden pair is taken to be the first pair, so that it sends back no NaN."""
    indices = torch.meshgrid(*(torch.arange(n) for n in scores.shape), indexing="ij")
    indices = [x if seen is None else x * seen for x in indices]
    return torch.vmap(score_mod)(scores.flatten(), *(x.flatten() for x in indices)).double().view(scores.shape)


def alibi_slopes(heads):
    """The recipe of the ALiBi paper."""
    base = 2 ** math.floor(math.log2(heads))
    series = [2 ** (-8 * (i + 1) / base) for i in range(base)]
    return series if base == heads else series + alibi_slopes(2 * base)[::2][: heads - base]


def _positions(T, S=None):
    S = T if S is None else S
    return torch.arange(S - T, S)[None, :, None], torch.arange(S)[None, None, :]


def _per_row(size):
    return size.cpu()[..., None, None, None] if isinstance(size, torch.Tensor) else size


def causal(T, S=None):
    i, j = _positions(T, S)
    return j <= i


def sliding_window(size, T, S=None):
    i, j = _positions(T, S)
    return (j <= i) & (i - j < _per_row(size))


def chunked(size, T, S=None):
    i, j = _positions(T, S)
    return (j <= i) & (i // _per_row(size) == j // _per_row(size))


def prefix_lm(length, T, S=None):
    i, j = _positions(T, S)
    return (j <= i) | (j < _per_row(length))


def documents(segments, T=None):
    """segments [..., S]: a run of equal values is a document, and a negative value is padding."""
    S = segments.shape[-1]
    rows = segments.reshape(-1, S).tolist()
    seen = torch.zeros(len(rows), S, S, dtype=torch.bool)
    for row, values in zip(seen, rows, strict=True):
        start = 0
        for value, run in itertools.groupby(values):
            end = start + len(list(run))
            row[start:end, start:end] = value >= 0
            start = end
    return seen[:, S - (T or S) :].reshape(*segments.shape[:-1], 1, -1, S)


def padding(keep):
    return keep.cpu().bool()[..., None, None, :]


def from_fn(mask_mod, batch, heads, T, S=None, device="cpu"):
    """A FlexAttention `mask_mod` at every index, as FlexAttention evaluates it: [batch, heads, T, S]."""
    for dims in ((None, None, None, 0), (None, None, 0, None), (None, 0, None, None), (0, None, None, None)):
        mask_mod = torch.vmap(mask_mod, dims)
    return mask_mod(*(torch.arange(n, device=device) for n in (batch, heads, T, S or T))).cpu()


def segments(*lengths):
    """One row of documents of these lengths. A negative length is that much padding."""
    return torch.tensor([i if n > 0 else -1 for i, n in enumerate(lengths) for _ in range(abs(n))])
