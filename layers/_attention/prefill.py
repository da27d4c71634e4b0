"""Chunked prefill: attention of a prompt's next tokens to each other and to a cache, on the ordinary kernels."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._attention import rules
from layers._attention.api import Options, check_inputs, with_options
from layers._attention.block import Queries
from layers._attention.ops import merge
from layers._core.dtypes import at_least_float32
from layers._masks.mask import Node
from layers._masks.resolve import Grid


class Span(NamedTuple):
    """Keys and values [B, S, KV, D] at the positions first, first + step, and so on. Those below 0 are padding."""

    k: Tensor
    v: Tensor
    first: Tensor | int  # [B, 1]
    step: int = 1


def in_order(ring: Tensor, count: int, longest: int) -> Iterator[tuple[int, Tensor]]:
    """What a ring still holds of `count` positions, as first positions and views [n, B, up to `longest`, KV, D]."""
    slots = ring.shape[3]
    first = max(count - slots, 0)
    while first < count:
        size = min(count - first, slots - first % slots, longest)
        yield first, ring.narrow(3, first % slots, size).transpose(2, 3)
        first += size


def store_several_(ring: Tensor, new: Tensor, rows: Tensor, first: Tensor) -> None:
    """Write new [n, B, KV, T, D] into `rows` [B], from positions `first` [B] on. Padding lands in unused slots."""
    slots, length = ring.shape[3], new.shape[3]
    positions = first[:, None] + torch.arange(max(length - slots, 0), length, device=ring.device)
    ring[:, rows[:, None], :, positions % slots] = new[:, :, :, -slots:].permute(1, 3, 0, 2, 4)


def attend_chunk(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Iterable[Span],
    positions: Tensor,
    end: int,
    node: Node,
    options: Options,
    finish: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = lambda out, lse: (out, lse),
) -> Any:
    """`attention` for q [B, T, H, D] at positions [B, T], all below `end`, to the keys of `spans`.

    The mask is asked about positions, so a row with padding before it sees what it would alone. The chunk's own k and
    v count only if they are among the spans. `finish` may add other ranks' keys to the output and log-sum-exp.
    """
    check_inputs(q, k, v)
    rows = torch.arange(len(q), device=q.device)
    grid = Grid((len(q),), end, end, rows, positions.clamp(min=0), heads=q.shape[2])

    def core(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, scale: float, softcap: float | None) -> Any:
        queries = Queries.resolve(node, grid, scale, softcap, slopes is not None)
        queries, learned = queries.modified(options.score_mod, grid, slopes)

        def against(span: Span) -> tuple[Tensor, Tensor]:
            size, step = span.k.shape[1], span.step
            first = span.first[..., None] if isinstance(span.first, Tensor) else span.first
            lo, hi = (((x - (first - step + 1)) // step).clamp(0, size) for x in (queries.lo, queries.hi))
            key_positions = (torch.arange(0, size * step, step, device=q.device) + span.first).clamp(min=0)
            return rules.forward(q, span.k, span.v, learned, queries.against(lo, hi, key_positions, None))

        parts = map(against, spans)  # one at a time, since a latent's keys are made as they are asked for
        out, lse = finish(*functools.reduce(lambda a, b: merge(*a, *b), parts, next(parts, None) or _no_keys(q, v)))
        return out.to(q.dtype), lse

    return with_options(core, q, k, v, options, modifies=True)


def _no_keys(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    rows, length, heads, _ = q.shape
    lse = q.new_full((rows, heads, length), -torch.inf, dtype=at_least_float32(q.dtype))
    return q.new_zeros(rows, length, heads, v.shape[3]), lse
