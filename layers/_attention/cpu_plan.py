"""Cover what a mask leaves with rectangles that torch's fused CPU kernel can run."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from layers._attention.scores import Scores
from layers._attention.tiles import visible

_SHORTEST_RUN = 32  # below this, a call of its own costs more than a mask
_QUERIES, _KEYS = 256, 1024  # the largest rectangle that gets a mask


class Rectangle(NamedTuple):
    rows: slice
    queries: slice
    keys: slice
    causal: bool = False
    seen: Tensor | None = None  # [1 or H, t, s], where the rectangle is neither full nor a triangle


def rectangles(scores: Scores, heads: int) -> Iterator[Rectangle]:
    """Disjoint rectangles. They are small unless the fused kernel needs no tensor of their size."""
    # The kernel's own triangle is -inf before scaling, so it needs a positive scale.
    plain = scores.predicate is None and scores.plain
    lo, hi = scores.lo.numpy(), scores.hi.numpy()
    alike = plain and bool((lo == lo[0]).all() and (hi == hi[0]).all())
    for row in range(1 if alike else len(lo)):
        rows, done = slice(0, len(lo)) if alike else slice(row, row + 1), 0
        for start, end, step in _regular_runs(lo[row], hi[row]) if plain else ():
            yield from _masked(scores, heads, rows, lo[row], hi[row], done, start)
            first, last, done = int(lo[row, start]), int(hi[row, start]) - step, end
            if last > first:
                yield Rectangle(rows, slice(start, end), slice(first, last))
            if step:
                yield Rectangle(rows, slice(start, end), slice(last, last + end - start), causal=True)
        yield from _masked(scores, heads, rows, lo[row], hi[row], done, lo.shape[1])


def _regular_runs(lo: np.ndarray, hi: np.ndarray) -> list[tuple[int, int, int]]:
    """(start, end, step) for long runs of queries whose lo is fixed and whose hi grows by a step of 0 or 1."""
    live = hi > lo
    if len(lo) == 1:
        return [(0, 1, 0)] if live[0] else []
    step = np.where(live[1:] & live[:-1] & (lo[1:] == lo[:-1]), hi[1:] - hi[:-1], -1)
    if step[0] in (0, 1) and (step == step[0]).all():
        return [(0, len(lo), int(step[0]))]
    edges = np.concatenate([[0], np.flatnonzero(np.diff(step)) + 1, [len(step)]])
    runs, done = [], 0
    for i in np.flatnonzero(np.diff(edges) >= _SHORTEST_RUN - 1):
        if step[edges[i]] in (0, 1):
            start, done = max(int(edges[i]), done), int(edges[i + 1]) + 1
            runs.append((start, done, int(step[edges[i]])))
    return runs


def _masked(
    scores: Scores, heads: int, rows: slice, lo: np.ndarray, hi: np.ndarray, begin: int, end: int
) -> Iterator[Rectangle]:
    for start in range(begin, end, _QUERIES):
        queries = slice(start, min(start + _QUERIES, end))
        live = hi[queries] > lo[queries]
        if not live.any():
            continue
        first, last = int(lo[queries][live].min()), int(hi[queries][live].max())
        for j in range(first, last, _KEYS):
            keys = slice(j, min(j + _KEYS, last))
            if scores.predicate is None and lo[queries].max() <= j and hi[queries].min() >= keys.stop:
                yield Rectangle(rows, queries, keys)
                continue
            seen = visible(scores, rows.start, queries, keys, heads)
            for a, b in _occupied(seen):
                yield Rectangle(rows, queries, slice(j + a, j + b), seen=seen[..., a:b])


def _occupied(seen: Tensor) -> list[tuple[int, int]]:
    """The stretches of keys that some query sees, joined across short gaps."""
    used = np.flatnonzero(seen.numpy().any((0, 1)))
    stretches = np.split(used, np.flatnonzero(np.diff(used) > 2 * _SHORTEST_RUN) + 1) if len(used) else []
    return [(int(stretch[0]), int(stretch[-1]) + 1) for stretch in stretches]


def bias(seen: Tensor | None, gap: Tensor | None, slopes: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """What to add to a rectangle's scores, [1, 1 or H, t, s]."""
    added = torch.zeros((), dtype=dtype) if gap is None or slopes is None else -slopes[:, None, None].to(dtype) * gap
    if seen is None:
        return added[None] if added.dim() else None
    return torch.where(seen, added, -torch.inf)[None]
