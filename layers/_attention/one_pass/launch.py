"""`backward` as `scores.py` describes it, for the blocks that `supports` accepts."""

import torch
from torch import Tensor

from layers._attention.one_pass import staging
from layers._attention.scores import Scores
from layers._attention.triton_kernels import schedule
from layers._attention.triton_kernels.scoring import make_rule
from layers._attention.triton_kernels.tiles import aligned
from layers._hopper import runs_gluon
from layers._triton import ceil_div, launching_on

_SIZE, _TILE, _OFFSETS = staging.SIZE.value, staging.TILE.value, staging.OFFSETS.value
_SUMS = [staging.SUM_ROWS.value, staging.HALF.value * _SIZE // staging.SUM_ROWS.value]  # half a tile's
_FEWEST_SCORES = 1 << 30  # a smaller call is bound by the host, and this one has more to launch


def supports(q: Tensor, k: Tensor, scores: Scores) -> bool:
    return (
        runs_gluon(q)
        and q.dtype in (torch.bfloat16, torch.float16)
        and q.shape[3] == _SIZE
        and q.shape[:3].numel() * k.shape[1] >= _FEWEST_SCORES
        and len(q) * q.shape[2] * (q.shape[1] + _TILE) < 2**30  # the copy engine's coordinates have 32 bits
        and scores.plain
        and scores.predicate is None
        and not torch.are_deterministic_algorithms_enabled()
    )


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, scores: Scores
) -> tuple[Tensor, Tensor, Tensor]:
    from layers._attention.one_pass.kernel import gradients
    from layers._gluon import REGISTERS, described

    (batch, T, heads, _), (S, key_heads) = q.shape, k.shape[1:3]
    rule, tiles = make_rule(scores, batch), batch * ceil_div(T, _TILE)
    share, dout = batch // len(rule.Lo), dout.contiguous()
    offsets = q.new_empty(tiles * heads * _TILE, _OFFSETS, dtype=torch.bfloat16)
    spans = rule.Lo.new_empty(tiles * 2 * _TILE)
    sums = lse.new_empty(tiles * heads * 2 * _SUMS[0], _SUMS[1])
    dk, dv = k.new_empty(k.shape), v.new_empty(v.shape)
    with launching_on(q.device):
        totals = lse.contiguous(), None if dlse is None else dlse.contiguous()
        staging.prepare[(tiles * heads,)](out.contiguous(), dout, *totals, offsets, spans, sums, rule, T, heads, share)
        gradients[(batch * key_heads * ceil_div(S, _TILE),)](
            *(described(aligned(x).transpose(1, 2), [1, 1, _TILE, _SIZE]) for x in (q, k, v, dout)),
            described(offsets, [_TILE, _OFFSETS], 32),
            described(spans, [2 * _TILE], 0),
            described(sums, _SUMS, 0),
            *(dk, dv, schedule.query_walks(rule, S, _TILE, _TILE)),
            *(rule.scale, T, S, heads, share, heads // key_heads),
            num_warps=4,
            maxnreg=REGISTERS.value,  # at the start; the kernel then shares them out
        )
        dq = q.new_empty(q.shape)
        staging.finish[(tiles * heads,)](sums, dq, rule.scale, T, heads)
    return dq, dk, dv
