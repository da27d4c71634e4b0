"""The gradients of q and k, and on the way the parts of the decays'.

A program goes through all SHARE heads that use its q and k, so their gradients are never stored for each head.

In these loops, a tile that goes into a product is used for nothing else. On Hopper, Triton (3.6 to 3.9) would give it
one buffer too few, and load the next tile over it while the product still runs.
"""

import triton
import triton.language as tl

from layers._recurrent.triton_kernels.gates import BETA, FROM_START, TO_END, between, gate, over_chunk
from layers._recurrent.triton_kernels.tiles import (
    CHUNK,
    diagonal,
    identity_for,
    line,
    load_state,
    load_tokens,
    program,
    square,
    store_tokens,
    tokens_of,
)


@triton.jit(do_not_specialize=["length"])
def pair_gradients(
    Q, K, DOut, Z, Gates, DPairs, DTotals, DV, DBeta, length,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, DOUT_STRIDE: tl.constexpr, Z_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, SHARE: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, SCALED: tl.constexpr, TOTALS: tl.constexpr, PART: tl.constexpr,
):  # fmt: skip
    """The gradient of q kᵀ, from that of (q kᵀ ⊙ between) Z, where with SCALED, Z counts β times.

    Given DV, it is the gradient of k kᵀ in the delta rule: Q is k and DOut is Y. Those of v and β come with it.
    """
    chunk, key_head, _ = program(HEADS // SHARE, 1)
    token, left = tokens_of(chunk, length)
    i, identity = tl.arange(0, CHUNK), identity_for(DOut)
    earlier = i[None, :] < i[:, None]
    pairs, d_pairs = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for key in range(0, KEYS, KEY_BLOCK):
        q = load_tokens(Q, Q_STRIDE, token, left, key_head, key, KEYS, KEY_BLOCK)
        pairs = tl.dot(q, tl.trans(load_tokens(K, K_STRIDE, token, left, key_head, key, KEYS, KEY_BLOCK)), pairs)
    # A token's pair with itself has no decay. Its two terms would cancel, and drown the rest where decay is strong.
    pairs = tl.where(earlier, pairs, 0.0)
    for n in range(SHARE):
        head = key_head * SHARE + n
        slot = chunk * HEADS + head
        d = tl.zeros([CHUNK, CHUNK], tl.float32)
        for value in range(0, VALUES, VALUE_BLOCK):
            d_out = load_tokens(DOut, DOUT_STRIDE, token, left, head, value, VALUES, VALUE_BLOCK)
            d = tl.dot(d_out, tl.trans(load_tokens(Z, Z_STRIDE, token, left, head, value, VALUES, VALUE_BLOCK)), d)
            if DV is not None:
                dv = tl.dot(identity, d_out) * gate(Gates, slot, BETA)[:, None]
                store_tokens(DV, dv, HEADS, token, left, head, value, VALUES)
        if DV is not None:
            d_beta = tl.sum(tl.where(diagonal(CHUNK), d, 0.0), 1)
            tl.store(DBeta + (token + i) * HEADS + head, d_beta, i < left)
            d = tl.where(earlier, d * -gate(Gates, slot, BETA)[:, None], 0.0)
        d *= between(Gates, slot, False)
        if SCALED:
            d *= gate(Gates, slot, BETA)[None, :]
        d_pairs += d
        d *= pairs
        tl.store(line(DTotals, slot * TOTALS + PART), tl.sum(d, 1) - tl.sum(d, 0))
    tl.store(square(DPairs, chunk * (HEADS // SHARE) + key_head), d_pairs.to(DPairs.dtype.element_ty))


@triton.jit(do_not_specialize=["length"])
def state_gradients(
    X, Other, DOut, Z, States, DStates, Gates, DScores, DOverlaps, DX, DTotals, DEnds, length,
    X_STRIDE: tl.constexpr, OTHER_STRIDE: tl.constexpr, DOUT_STRIDE: tl.constexpr, Z_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, SHARE: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, TOTALS: tl.constexpr, PART: tl.constexpr,
):  # fmt: skip
    """The gradient of X, which is q, or given Z is k. `Other` is the other of them.

    X reads the state, and DOut is the gradient of what it reads: that of y for q, and minus that of v for the delta
    rule's k. And k writes Z into the next state. DScores and DOverlaps are the gradients of q kᵀ and k kᵀ.
    """
    PARTS: tl.constexpr = (KEYS + KEY_BLOCK - 1) // KEY_BLOCK
    chunk, key_head, part = program(HEADS // SHARE, PARTS)
    token, left = tokens_of(chunk, length)
    key, key_slot = part * KEY_BLOCK, chunk * (HEADS // SHARE) + key_head
    x = load_tokens(X, X_STRIDE, token, left, key_head, key, KEYS, KEY_BLOCK)
    dx = tl.zeros([CHUNK, KEY_BLOCK], tl.float32)
    if DScores is not None:
        d_scores = tl.load(square(DScores, key_slot))
        other = load_tokens(Other, OTHER_STRIDE, token, left, key_head, key, KEYS, KEY_BLOCK)
        dx = tl.dot(d_scores if Z is None else tl.trans(d_scores), other, dx)
    if DOverlaps is not None:
        d_overlaps = tl.load(square(DOverlaps, key_slot))
        dx = tl.dot(tl.trans(d_overlaps), x, tl.dot(d_overlaps, x, dx))

    for n in range(SHARE):
        head = key_head * SHARE + n
        slot = chunk * HEADS + head
        reading, writing = tl.zeros([CHUNK, KEY_BLOCK], tl.float32), tl.zeros([CHUNK, KEY_BLOCK], tl.float32)
        both = tl.zeros([KEY_BLOCK, KEY_BLOCK], tl.float32)  # its trace is the gradient of `over_chunk`
        for value in range(0, VALUES, VALUE_BLOCK):
            state = load_state(States, slot, value, key, VALUES, KEYS, VALUE_BLOCK, KEY_BLOCK)
            if DOut is not None:
                d_out = load_tokens(DOut, DOUT_STRIDE, token, left, head, value, VALUES, VALUE_BLOCK)
                reading = tl.dot(d_out, state, reading)
            if Z is not None:
                d_state = load_state(DStates, slot, value, key, VALUES, KEYS, VALUE_BLOCK, KEY_BLOCK)
                z = load_tokens(Z, Z_STRIDE, token, left, head, value, VALUES, VALUE_BLOCK)
                writing = tl.dot(z, d_state, writing)
                both = tl.dot(tl.trans(state), d_state, both)
        d_total = tl.zeros([CHUNK], tl.float32)
        if DOut is not None:
            reading *= ((1.0 if Z is None else -1.0) * gate(Gates, slot, FROM_START))[:, None]
            dx += reading
            d_total = tl.sum(reading * x, 1)
        if Z is not None:
            scale = gate(Gates, slot, TO_END)
            if DOverlaps is not None:
                scale *= gate(Gates, slot, BETA)
            writing *= scale[:, None]
            dx += writing
            tl.store(line(DEnds, slot * PARTS + part), tl.sum(writing * x, 1))
            trace = tl.sum(tl.sum(tl.where(diagonal(KEY_BLOCK), both, 0.0), 1))
            d_total += tl.where(tl.arange(0, CHUNK) == CHUNK - 1, trace * over_chunk(Gates, slot), 0.0)
        tl.store(line(DTotals, slot * TOTALS + PART + part), d_total)
    store_tokens(DX, dx, HEADS // SHARE, token, left, key_head, key, KEYS)
