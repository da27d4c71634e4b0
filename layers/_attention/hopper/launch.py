"""`forward` and `backward` as `scores.py` describes them, for the blocks that `supports` accepts.

Gluon is imported only when a kernel runs, since `supports` must work with any version of Triton.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._attention.hopper import staging, tuning
from layers._attention.scores import NARROW, Scores
from layers._attention.triton_kernels import schedule
from layers._attention.triton_kernels.scoring import Rule, make_rule
from layers._attention.triton_kernels.tiles import aligned
from layers._attention.triton_kernels.tuning import splits_for
from layers._kernels.hopper import takes_gluon_attention
from layers._kernels.products import programs_on
from layers._kernels.triton import ceil_div, launching_on

_CACHED = 20 << 20  # bytes of keys and values that stay in the L2 cache, which may keep two copies
# Queries of all heads. On documents, starting the longest first gains 6% at this size, and loses 5% at four times it.
_MOST_RANKED = 1 << 18
_SUM_COLUMNS = 256  # the longest row that the copy engine takes


class Running(NamedTuple):
    """What the backward pass of one block of keys leaves for the next. See `staging.py`."""

    sums: Tensor
    deltas: Tensor | None


def supports(q: Tensor, v: Tensor, scores: Scores) -> bool:
    return (
        q.dtype in (torch.bfloat16, torch.float16)
        and len(q) * q.shape[2] * (q.shape[1] + 128) < 2**30  # the copy engine's coordinates have 32 bits
        and scores.scale > 0
        and scores.slopes is None
        and scores.predicate is None
        and takes_gluon_attention(q, v.shape[1], v.shape[3])
    )


def supports_backward(q: Tensor, v: Tensor, scores: Scores) -> bool:
    """With heads of 128, one pass spends more on its sums for dq than it saves, unless queries see many keys."""
    few_keys = scores.narrow or v.shape[1] <= 2 * NARROW
    return supports(q, v, scores) and not (few_keys and 64 < max(q.shape[3], v.shape[3]) <= 128)


def _tiles(x: Tensor, rows: int, columns: int, pack: int = 1) -> Any:
    from layers._kernels.gluon import described

    return described(aligned(x).transpose(1, 2), [1, pack, rows // pack, columns])


def _over_keys(kernel: Any, C: tuning.OverKeys, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Callable[..., Any]:
    """A function that starts the kernel, given the arguments between v and the mask, and those after the mask."""
    (batch, T, heads, _), (S, key_heads) = q.shape, k.shape[1:3]
    columns = tuning.chunking(C.size)[1]
    inputs = _tiles(q, 64, columns, C.pack), _tiles(k, C.keys, columns), _tiles(v, C.keys, tuning.width(C.value_size))
    band = max(1, min(batch * key_heads, _CACHED // (S * (C.size + C.value_size) * 2)))
    last = rule.scale, rule.softcap, batch, T, heads, batch // len(rule.Lo), heads // key_heads, band, C
    jobs = batch * heads // C.pack * ceil_div(T, C.groups * 64 // C.pack)
    start = kernel[(min(jobs, programs_on(q.device)),)]
    registers = 512 // (C.groups + 1) // 8 * 8  # at the start; the kernel then shares them out
    return lambda own, counts: start(*inputs, *own, rule.Lo, rule.Hi, *counts, *last, num_warps=4, maxnreg=registers)


def forward(q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> tuple[Tensor, Tensor]:
    from layers._attention.hopper.attend import attend

    (batch, T, heads, size), (key_heads, value_size) = q.shape, v.shape[2:]
    out, lse = q.new_empty(batch, T, heads, value_size), q.new_empty(batch, heads, T, dtype=torch.float32)
    counts = q.new_zeros(3, dtype=torch.int32)
    C = tuning.attend(size, value_size, heads // key_heads)
    with launching_on(q.device):
        start = _over_keys(attend, C, q, k, v, make_rule(scores, batch))
        start((out, lse), (counts, 0))
        if q.dtype == torch.bfloat16:
            start((out, lse), (counts, 1))
    return out, lse


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *parts: Scores,
    earlier: Running | None = None, last: bool = True,
) -> tuple[Any, Tensor, Tensor]:  # fmt: skip
    """It sums over `parts`, which differ only in their intervals. In one pass they all add to the same sums for dq.

    So can several blocks of keys, which then always take one pass: all but the `last` give a `Running` in place of dq.
    """
    from layers._attention.hopper import one_pass, two_pass
    from layers._kernels.gluon import REGISTERS, described

    (batch, T, heads, size), (S, key_heads, value_size) = q.shape, v.shape[1:]
    alone = earlier is None and last
    at_once = tuning.fits_one_pass(size, value_size) and not (alone and torch.are_deterministic_algorithms_enabled())
    C = (tuning.one_pass if at_once else tuning.key_gradients)(size, value_size)
    columns, value_columns = tuning.chunking(size)[1], tuning.width(value_size)
    tiles, dout, capped = batch * ceil_div(T, C.queries), dout.contiguous(), parts[0].softcap is not None

    offsets = q.new_empty(tiles * heads * C.queries, staging.OFFSETS.value, dtype=torch.bfloat16)
    notes = lse.new_empty(tiles * heads * 2 * C.queries) if capped or not at_once else None
    spans = parts[0].lo.new_empty(tiles * 2 * C.queries)
    sums, deltas = earlier or (
        lse.new_empty(tiles * heads * staging.SUMS.value) if at_once else None,
        None if last else lse.new_empty(lse.shape),
    )
    programs, group = batch * key_heads * ceil_div(S, C.keys), heads // key_heads
    splits, ranked = splits_for(group, programs, programs_on(q.device)), batch * T * heads <= _MOST_RANKED
    dq = q.new_empty(batch * (last if at_once else len(parts)), T, heads, size)
    dk, dv = (x.new_empty(batch * len(parts), S, key_heads * splits, x.shape[3]) for x in (k, v))
    with launching_on(q.device):
        for n, scores in enumerate(parts):
            rule, own = make_rule(scores, batch), slice(n * batch, None)
            share, known = batch // len(rule.Lo), earlier or (n and not last)
            staging.prepare[(tiles * heads,)](
                None if known else out.contiguous(),
                *(dout, lse.contiguous(), None if dlse is None else dlse.contiguous()),
                *(offsets, notes, spans, None if n or earlier else sums, deltas),
                *(rule, T, heads, share, C.queries, value_size, value_columns),
            )
            arguments = (
                *(_tiles(q, C.queries, columns), _tiles(k, C.keys, columns)),
                *(_tiles(v, C.keys, value_columns), _tiles(dout, C.queries, value_columns)),
                described(offsets, [C.queries, staging.OFFSETS.value], 32),
                described(notes, [C.queries], 0) if capped and notes is not None else None,
                described(spans, [2 * C.queries], 0),
                *(dk[own], dv[own], schedule.query_walks(rule, S, C.queries, C.keys, ranked)),
                *(rule.scale, rule.softcap, batch, T, S, heads, share, group // splits, splits, C),
            )
            grid = (programs * splits,)
            if sums is not None:
                half = [staging.SUMS.value // 2 // _SUM_COLUMNS, _SUM_COLUMNS]
                halves = described(sums.view(-1, _SUM_COLUMNS), half, 0)
                one_pass.gradients[grid](halves, *arguments, num_warps=4, maxnreg=REGISTERS.value)
            else:
                two_pass.key_gradients[grid](*arguments, num_warps=4, maxnreg=REGISTERS.value)
                Q = tuning.query_gradient(size, value_size, group)
                start = _over_keys(two_pass.query_gradient, Q, q, k, v, rule)
                start((_tiles(dout, 64, value_columns, Q.pack), notes, dq[own]), (spans.new_zeros(1),))
        if sums is not None:
            if not last:
                return Running(sums, deltas), _summed(dk, k), _summed(dv, v)
            staging.finish[(tiles * heads,)](sums, dq, rule.scale, T, heads, C.queries, size)
    return _summed(dq, q), _summed(dk, k), _summed(dv, v)


def _summed(x: Tensor, like: Tensor) -> Tensor:
    """[parts × B, T, heads × splits, D] -> [B, T, heads, D]"""
    if x.shape == like.shape:
        return x
    return x.unflatten(2, (like.shape[2], -1)).unflatten(0, (-1, len(like))).sum((0, 4))
