"""Attention of one new token to the keys before it, which are kept in a ring of slots.

It is plain tensor code: with one query there is no square to avoid, and a compiler can split the keys among cores.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layers._attention.api import Options, check_inputs, with_options
from layers._attention.stacking import stacked, unstacked
from layers._core.dtypes import at_least_float32
from layers._core.softcap import capped
from layers._masks.mask import Node
from layers._masks.predicate import evaluate
from layers._masks.resolve import Grid, intervals, is_intervals, predicate
from layers._masks.structure import reach


def slots_needed(node: Node) -> float:
    """How many earlier keys to keep. A predicate's tables are sized by the ring, which must then hold them all."""
    return max(reach(node)[0], 1) if is_intervals(node) else math.inf


def ring_of(k: Tensor, v: Tensor | None, slots: float) -> Tensor:
    """k and v [B, T, KV, D] of positions 0 to T - 1 -> `stacked` [B, KV, S, D], with position p in slot p % S.

    Values that are the first elements of their keys need no room of their own, and are given as None.
    """
    length = k.shape[1]
    kept = int(min(length, slots))
    ring = stacked([x[:, -kept:] for x in (k, v) if x is not None]).transpose(2, 3)
    return (ring.roll(length % kept, 3) if length % kept else ring).contiguous()


def keys_and_values(ring: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    """Views of a ring, which holds keys and values as wide as k and v, `stacked`."""
    inside = len(ring) == 1 and ring.shape[-1] == k.shape[-1]
    return (ring[0], ring[0, ..., : v.shape[-1]]) if inside else unstacked(ring, (k, v))


def store_(ring: Tensor, new: Tensor, positions: Tensor) -> None:
    """Write `new`, a ring of one slot, for positions [B]."""
    ring.scatter_(3, (positions % ring.shape[3]).view(-1, 1, 1, 1).expand(new.shape), new)


def attend_next(q: Tensor, k: Tensor, v: Tensor, ring: Tensor, positions: Tensor, node: Node, options: Options) -> Any:
    """`attention` for q [B, 1, H, D], and k and v [B, 1, KV, D], at positions [B]."""
    inside = len(ring) == 1 and ring.shape[-1] == k.shape[-1]  # the values are the first elements of the keys
    if not inside:  # a latent may be wider than the kernels' heads, and no kernel ever sees it
        check_inputs(q, k, v)
    slots, at = ring.shape[3], positions[:, None]
    earlier = at - 1 - (at - 1 - torch.arange(slots, device=q.device)) % slots  # negative in an unused slot
    key_positions = torch.cat([earlier, at], 1)
    seen = _seen(node, positions, key_positions, q.shape[2])

    def core(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, scale: float, softcap: float | None) -> Any:
        wide = at_least_float32(q.dtype)
        keys, values = (ring[0], ring[0, ..., : v.shape[-1]]) if inside else unstacked(ring, (k, v))
        grouped = q[:, 0].unflatten(1, (k.shape[2], -1)).to(wide) * scale  # [B, KV, G, D]
        own = (grouped * k[:, 0, :, None]).sum(-1, keepdim=True)
        scores = capped(torch.cat([grouped @ keys.to(wide).mT, own], -1).flatten(1, 2), softcap)
        if slopes is not None:
            scores = scores - slopes[..., None] * (at - key_positions)[:, None]
        scores = torch.where(seen, scores, -math.inf)
        lse = scores.logsumexp(-1, keepdim=True)
        p = (scores - torch.where(lse == -math.inf, 0, lse)).exp().unflatten(1, (k.shape[2], -1))
        out = p[..., :-1].to(q.dtype) @ values + p[..., -1:] * v[:, 0, :, None]
        return out.flatten(1, 2)[:, None].to(q.dtype), lse

    return with_options(core, q, k, v, options)


def _seen(node: Node, positions: Tensor, key_positions: Tensor, heads: int) -> Tensor:
    """Booleans [B, 1 or H, S]. A grid's rows share their positions, so this asks for all and takes each row's own."""
    rows, keys = torch.arange(len(positions), device=positions.device), key_positions[:, None]
    limit = 1 << 30 if is_intervals(node) else keys.shape[2] - 1
    grid = Grid((len(rows),), limit, limit, rows, positions, heads=heads)
    lo, hi = (x[rows, :, rows][..., None] for x in intervals(node, grid))
    seen = ((keys >= lo) & (keys < hi)).any(1, keepdim=True)
    program, tables = predicate(node, grid)
    if program:
        h = torch.arange(heads, device=rows.device)[:, None]
        seen = seen & evaluate(program, tables, rows[:, None, None], h, positions[:, None, None], keys.clamp(min=0))
    return seen
