"""What the kernels share. A program owns one tile of queries (or keys) and walks over the other side.

Each walks first over the tiles that need no mask and then over those that do. They end with the same arguments:

    Plan        with a predicate, `tile_table.lists`; without, `schedule.query_walks` for keys and None for queries
    Own, Other  with a predicate, its words for the program's side and for the side that it walks over
    share       how many rows of the batch read each row of the mask

Grids have one dimension, the only one that may pass 65,535.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from layers._attention.triton_kernels.schedule import count_walks, key_walk, load_walk, step_of
from layers._attention.triton_kernels.tile_table import listed_step, listed_walk
from layers._attention.triton_kernels.words import load_words, stream_words

SIZES = ["T", "S", "H", "share"]  # new values of these compile nothing
INF = tl.constexpr(float("inf"))


class Constants(NamedTuple):
    """What a kernel is compiled for."""

    queries: int  # in a tile
    keys: int
    size: int  # of a head of q and k
    value_size: int
    group: int  # query heads for each key head
    pack: int  # how many of those share a tile of queries
    precision: str  # of float32 products
    tma: bool  # whether tiles are streamed by the copy engine
    words_tma: bool  # and the predicate's words
    plain: bool  # whether the scores are just a positive multiple of q.k
    by_head: bool  # whether the predicate reads `h`
    own_words: int
    other_words: int


@triton.jit
def own_queries(T, H, C: tl.constexpr):
    """(b, first head, first query, each row's head, each row's query) of this program's tile.

    A tile holds the same queries of `pack` heads that share their keys: for its height it then wastes less along the
    mask's edges. Heads vary fastest, to share keys in the cache. Late queries go first, as they tend to take longest.
    """
    TOKENS: tl.constexpr = C.queries // C.pack
    program, packs, tiles = tl.program_id(0), H // C.pack, tl.cdiv(T, TOKENS)
    h, i = program % packs * C.pack, (tiles - 1 - program // packs % tiles) * TOKENS
    rows = tl.arange(0, C.queries)
    return program // packs // tiles, h, i, h + rows // TOKENS, i + rows % TOKENS


@triton.jit
def walk_over_keys(Plan, m, h, i, lo, hi, T, S, H, C: tl.constexpr):
    if Plan is None:
        walk = key_walk(lo, hi, C.keys)
    else:
        walk = listed_walk(Plan, m * H + h if C.by_head else m, i, T, S, C.keys)
    return walk


@triton.jit
def own_keys(S, H, share, C: tl.constexpr):
    """(b, key head, row of the mask, number of the tile, its keys) of this program."""
    program, key_heads, tiles = tl.program_id(0), H // C.group, tl.cdiv(S, C.keys)
    b, g, tile = program // key_heads // tiles, program % key_heads, program // key_heads % tiles
    return b, g, b // share, tile, tile * C.keys + tl.arange(0, C.keys)


@triton.jit
def walks_over_queries(Plan, m, tile, S, PREDICATE: tl.constexpr, C: tl.constexpr):
    """How many. Query heads that have the same mask take turns within one, which keeps the pipeline of loads full."""
    return count_walks(Plan, m * tl.cdiv(S, C.keys) + tile) if PREDICATE is None else C.group if C.by_head else 1


@triton.jit
def walk_over_queries(Plan, m, h, tile, w, T, S, H, PREDICATE: tl.constexpr, C: tl.constexpr):
    if PREDICATE is None:
        walk = load_walk(Plan, m * tl.cdiv(S, C.keys) + tile, w)
    else:
        walk = listed_walk(Plan, m * H + h if C.by_head else m, tile * C.keys, S, T, C.queries)
    return walk


@triton.jit
def step(walk, n, MASKED: tl.constexpr, STEP: tl.constexpr, PREDICATE: tl.constexpr):
    return step_of(walk, n, MASKED, STEP) if PREDICATE is None else listed_step(walk, n, MASKED, STEP)


@triton.jit
def own_words(Own, m, h, H, tokens, length, C: tl.constexpr):
    return load_words(Own, m, h * C.by_head, H if C.by_head else 1, tokens[:, None], length, C.own_words)


@triton.jit
def other_words(Other, m, h, H, start, length, TOKENS: tl.constexpr, C: tl.constexpr):
    heads = H if C.by_head else 1
    return stream_words(Other, m, h * C.by_head, heads, start, length, C.other_words, TOKENS, C.words_tma)
