"""The state, or with REVERSE its gradient, passed from chunk to chunk.

Tiles here have tokens as their columns. So each product's result is the first operand of the next, which can stay in
registers, and only what was loaded ahead of time is in shared memory.
"""

import triton
import triton.language as tl

from layers._recurrent.triton_kernels.gates import BETA, FROM_START, TO_END, gate, over_chunk
from layers._recurrent.triton_kernels.tiles import (
    CHUNK,
    identity_for,
    load_state,
    load_tokens,
    program,
    square,
    store_state,
    store_tokens,
)


@triton.jit(do_not_specialize=["length"])
def pass_states(
    Initial, Gates, V, Under, K, Solved, Scores, States, Final, Errors, length,
    V_STRIDE: tl.constexpr, UNDER_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, SHARE: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, REVERSE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """V is v or the gradient of y, and None for zeros. A chunk writes it in one or both of two ways.

    It adds V under the keys `Under`. And by the delta rule it moves what the keys K hold towards V, or towards
    Scoresᵀ V, and stores Z or Y in `Errors`. That needs whole keys in one block.
    """
    KEY_PARTS: tl.constexpr = (KEYS + KEY_BLOCK - 1) // KEY_BLOCK
    row, head, part = program(HEADS, KEY_PARTS * ((VALUES + VALUE_BLOCK - 1) // VALUE_BLOCK))
    value, key = part // KEY_PARTS * VALUE_BLOCK, part % KEY_PARTS * KEY_BLOCK
    READ: tl.constexpr = TO_END if REVERSE else FROM_START
    WRITE: tl.constexpr = FROM_START if REVERSE else TO_END
    SIGN: tl.constexpr = -1.0 if REVERSE else 1.0
    chunks = tl.cdiv(length, CHUNK)
    # V is transposed by a product with this. Triton would otherwise load it through registers, and wait for it.
    identity = identity_for(States)
    state = load_state(Initial, row * HEADS + head, value, key, VALUES, KEYS, VALUE_BLOCK, KEY_BLOCK)
    for step in tl.range(chunks, num_stages=STAGES):  # named here, the stages serve the gates too
        n = chunks - 1 - step if REVERSE else step
        slot, token, left = (row * chunks + n) * HEADS + head, row * length + n * CHUNK, length - n * CHUNK
        before = state.to(identity.dtype)
        store_state(States, before, slot, value, key, VALUES, KEYS)
        # Loaded as a vector, since Triton would wait for a scalar.
        state *= over_chunk(Gates, slot + tl.zeros([VALUE_BLOCK], tl.int64))[:, None]
        if V is not None:
            v = tl.trans(load_tokens(V, V_STRIDE, token, left, head, value, VALUES, VALUE_BLOCK))
        if K is not None:
            k = load_tokens(K, K_STRIDE, token, left, head // SHARE, 0, KEYS, KEY_BLOCK)
            error = tl.dot(before, tl.trans(k)) * (-SIGN * gate(Gates, slot, READ))[None, :]
            if V is not None:
                error = tl.dot(v, identity if Scores is None else tl.load(square(Scores, slot)), error)
            beta, solved = gate(Gates, slot, BETA)[None, :], tl.load(square(Solved, slot))
            error = tl.dot((error * -beta).to(k.dtype), solved if REVERSE else tl.trans(solved), error)
            store_tokens(Errors, tl.trans(error.to(k.dtype)), HEADS, token, left, head, value, VALUES)
            # The scales go on the values. Rounding scaled keys would write under keys that no token holds and so none
            # erases, and over a long run of one token that error adds up to the size of the state.
            state = tl.dot((error * (SIGN * beta * gate(Gates, slot, WRITE)[None, :])).to(k.dtype), k, state)
        if Under is not None:
            under = load_tokens(Under, UNDER_STRIDE, token, left, head // SHARE, key, KEYS, KEY_BLOCK)
            state = tl.dot((tl.dot(v, identity) * gate(Gates, slot, WRITE)[None, :]).to(v.dtype), under, state)
    store_state(Final, state, row * HEADS + head, value, key, VALUES, KEYS)
