"""What each kernel is compiled for, given the sizes of a head of keys and of values. Measured on an H100."""

import functools
import math
from typing import NamedTuple

_MOST_PACKED = 8  # heads in one tile of queries; the copy engine moves at least 8 of each head's 64 / 8 tokens
_ROOM = 224 << 10  # bytes of shared memory for tiles, which leaves 3 KiB for the rest


class OverKeys(NamedTuple):
    size: int
    value_size: int
    chunks: int  # of a head of q or k
    pack: int  # query heads that share a tile
    groups: int  # of four warps, with 64 rows each
    keys: int  # in a step
    key_stages: int  # buffers
    value_stages: int
    held: bool = False  # whether a job's q, or in the backward pass its dout, stays in registers


class OverQueries(NamedTuple):
    size: int
    value_size: int
    chunks: int
    keys: int  # of a program
    queries: int  # in a step
    stages: int
    handed: int = 0  # buffers for the weights that one group hands to the other
    held: bool = False  # whether k and v stay in registers


def width(size: int) -> int:
    return max(64, 1 << (size - 1).bit_length())


def chunking(size: int) -> tuple[int, int]:
    """(chunks, the columns of each)"""
    return (3, 64) if 128 < size <= 192 else (1, width(size))


@functools.cache
def attend(size: int, value_size: int, group: int) -> OverKeys:
    chunks, pack = chunking(size)[0], math.gcd(group, _MOST_PACKED)
    if max(size, value_size) <= 64:
        # The exponentials take as long as the products, and a third group fills the gaps. Longer steps would gain 1% on
        # a long causal row, and lose 13% on documents.
        return OverKeys(size, value_size, chunks, pack, 3, 64, 4, 4)
    keys = 128 if math.prod(chunking(size)) + width(value_size) <= 320 and value_size <= 128 else 64
    return OverKeys(size, value_size, chunks, pack, 2, keys, 2, 2, held=width(size) == width(value_size) == 128)


def fits_one_pass(size: int, value_size: int) -> bool:
    return width(size) == width(value_size) <= 128


@functools.cache
def one_pass(size: int, value_size: int) -> OverQueries:
    return OverQueries(size, value_size, 1, 128, 2 * 64 * 64 // width(size), 2)


@functools.cache
def key_gradients(size: int, value_size: int) -> OverQueries:
    columns = math.prod(chunking(size)) + width(value_size)
    roomy = columns <= 320
    return OverQueries(size, value_size, chunking(size)[0], 64, 64, 2 + roomy, 1 + (columns < 512), held=roomy)


@functools.cache
def query_gradient(size: int, value_size: int, group: int) -> OverKeys:
    k, v = (64 * 2 * columns for columns in (math.prod(chunking(size)), width(value_size)))  # bytes of 64 rows
    stages = next((m, n) for m, n in [(3, 3), (2, 2), (2, 1)] if (2 + m) * k + (2 + n) * v <= _ROOM)
    held = size <= 192 and value_size <= 128
    return OverKeys(size, value_size, chunking(size)[0], math.gcd(group, _MOST_PACKED), 2, 64, *stages, held)
