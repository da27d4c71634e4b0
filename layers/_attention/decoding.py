"""Attention of one new token to the keys before it, which are kept in a ring of slots.

On a CPU it is plain tensor code, since with one query there is no square to avoid. A GPU has a kernel that reads only
the slots in use, and takes no score_mod.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layers._attention.api import Options, check_inputs, with_options
from layers._attention.stacking import stacked, unstacked
from layers._core.dtypes import at_least_float32
from layers._core.kernels import register_kernel
from layers._core.softcap import capped
from layers._masks.mask import Node
from layers._masks.predicate import evaluate
from layers._masks.record import Recorded
from layers._masks.resolve import Grid, intervals, is_intervals, predicate
from layers._masks.structure import dense_form, reach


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
    """`attention` for q [B, 1, H, D], and k and v [B, 1, KV, D], at positions [B]. `options` are `recorded`."""
    inside = len(ring) == 1 and ring.shape[-1] == k.shape[-1]  # the values are the first elements of the keys
    if not inside:  # a latent may be wider than the kernels' heads, and no kernel ever sees it
        check_inputs(q, k, v)
    attend: Any = functools.partial(_attend_ring, score_mod=options.score_mod)
    attend = torch.ops.funczoo.attend_ring if takes_kernel(q) and options.score_mod is None else attend
    seen = _seen(node, positions, ring.shape[3], q.shape[2])

    def core(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, scale: float, softcap: float | None) -> Any:
        keys, values = keys_and_values(ring, k, v)
        return attend(q, k, v, keys, values, positions, *seen, slopes, scale, softcap)

    return with_options(core, q, k, v, options, modifies=True)


def takes_kernel(q: Tensor) -> bool:
    return q.is_cuda


def _key_positions(positions: Tensor, slots: int) -> Tensor:
    """[B, S + 1]: of each slot, negative if it is unused, and last the query's own."""
    at = positions[:, None]
    return torch.cat([at - 1 - (at - 1 - torch.arange(slots, device=at.device)) % slots, at], 1)


def _seen(node: Node, positions: Tensor, slots: int, heads: int) -> tuple[Tensor | None, ...]:
    """K intervals of positions, as lo and hi [B, K], and booleans [B, 1 or H, S + 1] if a predicate cuts them.

    A grid's rows share their positions, so this asks for all and takes each row's own. A causal mask needs none.
    """
    if dense_form(node, 1 << 30) == ("causal", []):
        return None, None, None
    rows, limit = torch.arange(len(positions), device=positions.device), 1 << 30 if is_intervals(node) else slots
    grid = Grid((len(rows),), limit, limit, rows, positions, heads=heads)
    lo, hi = (x[rows, :, rows] for x in intervals(node, grid))
    program, tables = predicate(node, grid)
    if not program:
        return lo, hi, None
    h, keys = torch.arange(heads, device=rows.device)[:, None], _key_positions(positions, slots)[:, None]
    allowed = evaluate(program, tables, rows[:, None, None], h, positions[:, None, None], keys.clamp(min=0))
    return lo, hi, allowed & (keys >= 0)


def _attend_ring(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, positions: Tensor, lo: Tensor | None,
    hi: Tensor | None, allowed: Tensor | None, slopes: Tensor | None, scale: float, softcap: float | None,
    score_mod: Recorded | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output [B, 1, H, D] and the log-sum-exp [B, H, 1], for keys and values [B, KV, S, D] and slopes [B, H]."""
    wide, places = at_least_float32(q.dtype), _key_positions(positions, keys.shape[2])[:, None]
    if lo is None or hi is None:
        seen = places >= 0
    else:
        seen = ((places >= lo[..., None]) & (places < hi[..., None])).any(1, keepdim=True)
    grouped = q[:, 0].unflatten(1, (k.shape[2], -1)).to(wide) * scale  # [B, KV, G, D]
    own = (grouped * k[:, 0, :, None]).sum(-1, keepdim=True)
    scores = capped(torch.cat([grouped @ keys.to(wide).mT, own], -1).flatten(1, 2), softcap)
    if slopes is not None:
        scores = scores - slopes[..., None] * (positions[:, None, None] - places)
    if score_mod is not None:
        b, h = (torch.arange(n, device=q.device) for n in scores.shape[:2])
        indices = b[:, None, None], h[:, None], positions[:, None, None], places.clamp(min=0)
        scores = evaluate(score_mod[0], [x.to(q.device) for x in score_mod[1]], *indices, scores).expand_as(scores)
    scores = torch.where(seen if allowed is None else seen & allowed, scores, -math.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    p = (scores - torch.where(lse == -math.inf, 0, lse)).exp().unflatten(1, (k.shape[2], -1))
    out = p[..., :-1].to(q.dtype) @ values + p[..., -1:] * v[:, 0, :, None]
    return out.flatten(1, 2)[:, None].to(q.dtype), lse


def _launch(*args: Any) -> tuple[Tensor, Tensor]:
    from layers._attention.triton_kernels import decode

    return decode.attend(*args)


def _shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(len(q), q.shape[2], 1, dtype=torch.float32)


torch.library.define(
    "funczoo::attend_ring",
    "(Tensor q, Tensor k, Tensor v, Tensor keys, Tensor values, Tensor positions, Tensor? lo, Tensor? hi, "
    "Tensor? allowed, Tensor? slopes, float scale, float? softcap) -> (Tensor, Tensor)",
)
torch.library.impl("funczoo::attend_ring", "default", _launch)
torch.library.register_fake("funczoo::attend_ring", _shapes)
register_kernel(torch.ops.funczoo.attend_ring.default)
