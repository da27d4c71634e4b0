"""The triangular system of each chunk of the delta rule.

It is inverted by recursive doubling (Heller, "A Survey of Parallel Algorithms in Numerical Linear Algebra", 1978):
blocks on the diagonal are merged in pairs, by two products for all pairs at once. Most of that arithmetic is on zeros,
but it is all on tensor cores. The shorter product of (I + A^2ⁿ) would cancel catastrophically where keys repeat.
"""

import triton
import triton.language as tl

from layers._recurrent.triton_kernels.gates import BETA, between, gate
from layers._recurrent.triton_kernels.tiles import CHUNK, load_tokens, program, square, tokens_of

_LEVELS = tl.constexpr(CHUNK.value.bit_length() - 1)


@triton.jit(do_not_specialize=["length"])
def solve(
    K, Q, Gates, Solved, Scores, length, K_STRIDE: tl.constexpr, Q_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, SHARE: tl.constexpr, KEYS: tl.constexpr, KEY_BLOCK: tl.constexpr,
):  # fmt: skip
    """G = (I + A β)⁻¹ A, for keys at most 1 long and β from 0 to 1. Given Q, also the scores q kᵀ ⊙ between."""
    chunk, head, _ = program(HEADS, 1)
    token, left = tokens_of(chunk, length)
    slot = chunk * HEADS + head
    overlaps, scores = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for key in tl.static_range(0, KEYS, KEY_BLOCK):
        k = load_tokens(K, K_STRIDE, token, left, head // SHARE, key, KEYS, KEY_BLOCK)
        overlaps = tl.dot(k, tl.trans(k), overlaps)
        if Q is not None:
            q = load_tokens(Q, Q_STRIDE, token, left, head // SHARE, key, KEYS, KEY_BLOCK)
            scores = tl.dot(q, tl.trans(k), scores)
    decays = between(Gates, slot, False)
    if Q is not None:
        tl.store(square(Scores, slot), (scores * decays).to(Scores.dtype.element_ty))

    # No entry exceeds 1, so float16 serves, with three more bits than bfloat16.
    narrow: tl.constexpr = tl.float16 if K.dtype.element_ty == tl.bfloat16 else K.dtype.element_ty
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    overlaps = tl.where(j < i, overlaps * decays, 0.0)
    minus_beta = -gate(Gates, slot, BETA)[:, None]
    solved = tl.where(i ^ j == 1, overlaps, 0.0)
    for level in range(1, _LEVELS):
        # The block below two that are solved is (I − G β) A (I − β G).
        below = tl.where((i ^ j) >> level == 1, overlaps, 0.0)
        below = tl.dot(below.to(narrow), (minus_beta * solved).to(narrow), below)
        solved = tl.dot(solved.to(narrow), (minus_beta * below).to(narrow), solved + below)
    tl.store(square(Solved, slot), solved.to(Solved.dtype.element_ty))
