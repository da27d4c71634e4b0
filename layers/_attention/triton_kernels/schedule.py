"""Which tiles a program visits, when the mask is one key interval per query.

A *walk* is (start, before, full, partial): from token `start` on come `before` tiles that need the mask, `full` that do
not, and the rest of the `partial` that do. Queries that see no key are left out of the reckoning, so that padding does
not slow its neighbours: the kernels zero such rows themselves.

A tile of queries works its walk out from its own intervals. A tile of keys cannot, since any query may see it, so
`query_walks` lists the runs of query tiles that reach it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from layers._attention.triton_kernels.scoring import Rule, load_intervals
from layers._kernels.triton import ceil_div

# Walks kept for a tile of keys. If it has more runs than this, the last walk goes through the gaps between the rest.
MAX_WALKS = tl.constexpr(32)
FAR = tl.constexpr(2**31 - 1)
_SCAN, _RANKED = tl.constexpr(1024), tl.constexpr(32)


@triton.jit
def reach(lo, hi):
    """Over the last axis: the span of keys that any query sees, and the span that all of them see."""
    sees = lo < hi
    first, last = tl.min(tl.where(sees, lo, FAR), -1), tl.max(tl.where(sees, hi, 0), -1)
    return first, last, tl.max(tl.where(sees, lo, 0), -1), tl.min(tl.where(sees, hi, FAR), -1)


@triton.jit
def key_walk(lo, hi, STEP: tl.constexpr):
    first, last, shared_first, shared_last = reach(lo, hi)
    return walk_within(first, last, shared_first, shared_last, STEP)


@triton.jit
def walk_within(first, last, shared_first, shared_last, STEP: tl.constexpr):
    """It starts at the first key seen, aligned or not: within a document no tile then needs the mask on the left."""
    first = tl.minimum(first, last)
    tiles = tl.cdiv(last - first, STEP)
    before = tl.cdiv(shared_first - first, STEP)
    full = tl.maximum((tl.minimum(shared_last, last) - first) // STEP - before, 0)
    return first, before, full, tiles - full


@triton.jit
def step_of(walk, n, MASKED: tl.constexpr, STEP: tl.constexpr):
    """The first token of the walk's nth tile with the mask, or of its nth without."""
    start, before, full, _ = walk
    return start + (tl.where(n < before, n, n + full) if MASKED else before + n) * STEP


@triton.jit
def load_walk(Walks, column, n):
    At = Walks + (column.to(tl.int64) * (MAX_WALKS + 1) + 1 + n) * 4
    return tl.load(At), tl.load(At + 1), tl.load(At + 2), tl.load(At + 3)


@triton.jit
def count_walks(Walks, column):
    return tl.load(Walks + column.to(tl.int64) * (MAX_WALKS + 1) * 4)


@triton.jit
def longest_walk(Walks):
    """In tokens, over all the tiles of keys."""
    return tl.load(Walks + 1)


@triton.jit
def tile_in_turn(Walks, column):
    """The tile of keys that has this place in its row. Unless `ranked`, they keep their order."""
    return tl.load(Walks + column.to(tl.int64) * (MAX_WALKS + 1) * 4 + 3)


@triton.jit(do_not_specialize=["T"])
def _summarise(rule, Reach, Heaviest, Walks, T, QUERIES: tl.constexpr):
    tl.store(Heaviest + tl.program_id(0), 0)
    tl.store(Walks + 1, 0, tl.program_id(0) == 0)
    tiles = tl.cdiv(T, QUERIES)
    m, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    lo, hi = load_intervals(rule, m, tile * QUERIES + tl.arange(0, QUERIES), T)
    spans = reach(lo, hi)
    for n in tl.static_range(4):
        tl.store(Reach + (m.to(tl.int64) * 4 + n) * tiles + tile, spans[n])


@triton.jit
def _find(Reach, tiles, start, stop, first_key, last_key, FULL: tl.constexpr, WANTED: tl.constexpr):
    """The first query tile in [start, stop) that does (or does not) reach these keys (or see them all), else `stop`."""
    found = stop
    while start < found:
        at = start + tl.arange(0, _SCAN)
        inside = at < stop
        hit = (tl.load(Reach + at, inside, 0) < last_key) & (tl.load(Reach + tiles + at, inside, 0) > first_key)
        if FULL:
            hit &= tl.load(Reach + 2 * tiles + at, inside, 0) <= first_key
            hit &= tl.load(Reach + 3 * tiles + at, inside, 0) >= last_key
        found = tl.min(tl.where(inside & (hit == WANTED), at, stop))
        start += _SCAN
    return found


@triton.jit(do_not_specialize=["tiles", "columns"])
def _list_walks(Reach, Heaviest, Walks, tiles, columns, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    column = tl.program_id(0)
    Reach += (column // columns).to(tl.int64) * 4 * tiles
    Longest = Walks + 1
    Walks += column.to(tl.int64) * (MAX_WALKS + 1) * 4
    left = column % columns * KEYS
    right = left + KEYS
    count, steps, stop = tl.zeros([], tl.int32), tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    start = _find(Reach, tiles, count, tiles, left, right, False, True)
    while start < tiles:
        stop = _find(Reach, tiles, start, tiles, left, right, False, False)
        following = _find(Reach, tiles, stop, tiles, left, right, False, True)
        count += 1
        while (count == MAX_WALKS) & (following < tiles):
            stop = _find(Reach, tiles, following, tiles, left, right, False, False)
            following = _find(Reach, tiles, stop, tiles, left, right, False, True)
        full_start = _find(Reach, tiles, start, stop, left, right, True, True)
        full = _find(Reach, tiles, full_start, stop, left, right, True, False) - full_start
        walk = start * QUERIES, full_start - start, full, stop - start - full
        for n in tl.static_range(4):
            tl.store(Walks + count * 4 + n, walk[n])
        tl.atomic_max(Longest, (stop - start) * QUERIES, sem="relaxed")
        steps += stop - start
        start = following
    tl.store(Walks, count)
    tl.store(Walks + 2, stop)
    tl.store(Walks + 3, column % columns)
    tl.atomic_max(Heaviest + (column // columns).to(tl.int64) * tiles + stop - 1, steps, count > 0, sem="relaxed")


@triton.jit
def _weight(Heaviest, Walks, at, columns):
    end = tl.load(Walks + at.to(tl.int64) * (MAX_WALKS + 1) * 4 + 2, at < columns, 0)
    return tl.load(Heaviest + end - 1, end > 0, 0)


@triton.jit(do_not_specialize=["tiles", "columns"])
def _rank(Heaviest, Walks, tiles, columns):
    """Longest first, so that no long program is left to run alone at the end.

    Tiles of keys whose walks end together, as in a document, all count as the longest of them. So they stay together,
    and share their queries in the L2 cache.
    """
    parts = tl.cdiv(columns, _RANKED)
    row, own = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts * _RANKED + tl.arange(0, _RANKED)
    Heaviest += row * tiles
    Walks += row * columns * (MAX_WALKS + 1) * 4
    mine, ahead = _weight(Heaviest, Walks, own, columns)[:, None], tl.zeros([_RANKED], tl.int32)
    for start in range(0, columns, 8 * _RANKED):
        other = start + tl.arange(0, 8 * _RANKED)
        theirs = _weight(Heaviest, Walks, other, columns)[None, :]
        ahead += tl.sum(((theirs > mine) | (theirs == mine) & (other[None, :] < own[:, None])).to(tl.int32), 1)
    tl.store(Walks + ahead.to(tl.int64) * (MAX_WALKS + 1) * 4 + 3, own, own < columns)


def query_walks(rule: Rule, length: int, queries: int, keys: int, ranked: bool = False) -> Tensor:
    """int32 [M, key tiles, 1 + MAX_WALKS, 4]: for each tile of the `length` keys, a count and then that many walks.

    Three words follow a count: `longest_walk` (after the very first only), the tile of queries before which the last
    walk ends, and `tile_in_turn`.
    """
    rows, T = rule.Lo.shape
    tiles, columns = ceil_div(T, queries), ceil_div(length, keys)
    spans = rule.Lo.new_empty(rows, 4, tiles)
    walks = rule.Lo.new_empty(rows, columns, 1 + MAX_WALKS.value, 4, dtype=torch.int32)
    heaviest = walks.new_empty(rows, tiles)  # the most steps of any tile of keys whose last step is this tile
    intervals = Rule(rule.Lo, rule.Hi, None, None, None, None, None, 1.0, None)  # one compilation serves all rules
    _summarise[(rows * tiles,)](intervals, spans, heaviest, walks, T, queries, num_warps=1)
    _list_walks[(rows * columns,)](spans, heaviest, walks, tiles, columns, queries, keys, num_warps=4)
    if ranked:
        _rank[(rows * ceil_div(columns, _RANKED.value),)](heaviest, walks, tiles, columns, num_warps=4)
    return walks
