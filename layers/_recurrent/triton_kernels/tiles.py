"""Where a program works, and reading and writing its tiles.

Chunks are numbered through all rows. What one kernel leaves for another is [chunks, heads, ...], and a `slot` counts
through those two. The rest is [B, T, heads, width], with a stride from token to token that a kernel is compiled for.
"""

import triton
import triton.language as tl

from layers._recurrent import sizes

CHUNK = tl.constexpr(sizes.CHUNK)


@triton.jit
def program(COUNT: tl.constexpr, PARTS: tl.constexpr):
    """This program's chunk or row, which of its COUNT heads, and which part. Neighbours share what they read."""
    n = tl.program_id(0)
    return (n // (COUNT * PARTS)).to(tl.int64), n // PARTS % COUNT, n % PARTS


@triton.jit
def tokens_of(chunk, length):
    """The chunk's first token, counted through all rows, and how many tokens its row has from there on."""
    chunks = tl.cdiv(length, CHUNK)
    first = chunk.to(tl.int32) % chunks * CHUNK
    return (chunk.to(tl.int32) // chunks).to(tl.int64) * length + first, length - first


@triton.jit
def _places(STRIDE: tl.constexpr, rows, first, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    i, j = tl.arange(0, ROWS)[:, None], first + tl.arange(0, COLUMNS)[None, :]
    inside = i < rows
    if WIDTH // COLUMNS * COLUMNS != WIDTH:
        inside = inside & (j < WIDTH)
    return i * STRIDE + j, inside


@triton.jit
def _rows(value, VALUES: tl.constexpr, ROWS: tl.constexpr):
    """A constant where it can be, which spares the mask."""
    return ROWS if VALUES // ROWS * ROWS == VALUES else VALUES - value


@triton.jit
def load_tokens(X, STRIDE: tl.constexpr, token, left, head, first, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """[CHUNK, BLOCK] of one head, from its feature `first` on, with zeros beyond the ends."""
    at, inside = _places(STRIDE, left, first, WIDTH, CHUNK, BLOCK)
    return tl.load(X + (token * STRIDE + head * WIDTH) + at, inside, 0.0)


@triton.jit
def store_tokens(X, x, HEADS: tl.constexpr, token, left, head, first, WIDTH: tl.constexpr):
    at, inside = _places(HEADS * WIDTH, left, first, WIDTH, CHUNK, x.shape[1])
    tl.store(X + (token * HEADS + head) * WIDTH + at, x.to(X.dtype.element_ty), inside)


@triton.jit
def load_state(
    States, slot, value, key, VALUES: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """[ROWS, COLUMNS] of a state [VALUES, KEYS], from this value and key on."""
    at, inside = _places(KEYS, _rows(value, VALUES, ROWS), key, KEYS, ROWS, COLUMNS)
    return tl.load(States + (slot * VALUES + value) * KEYS + at, inside, 0.0)


@triton.jit
def store_state(States, x, slot, value, key, VALUES: tl.constexpr, KEYS: tl.constexpr):
    ROWS: tl.constexpr = x.shape[0]
    at, inside = _places(KEYS, _rows(value, VALUES, ROWS), key, KEYS, ROWS, x.shape[1])
    tl.store(States + (slot * VALUES + value) * KEYS + at, x.to(States.dtype.element_ty), inside)


@triton.jit
def diagonal(SIZE: tl.constexpr):
    i = tl.arange(0, SIZE)
    return i[:, None] == i[None, :]


@triton.jit
def identity_for(X):
    """[CHUNK, CHUNK] in X's dtype. A product with it brings a tile from shared memory into registers, exactly."""
    return tl.where(diagonal(CHUNK), 1.0, 0.0).to(X.dtype.element_ty)


@triton.jit
def square(Squares, slot):
    """Pointers to a number for each pair of a chunk's tokens."""
    i = tl.arange(0, CHUNK)
    return Squares + slot * (CHUNK * CHUNK) + (i[:, None] * CHUNK + i[None, :])


@triton.jit
def line(Lines, slot):
    """Pointers to a number for each of a chunk's tokens."""
    return Lines + slot * CHUNK + tl.arange(0, CHUNK)
