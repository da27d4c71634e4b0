"""The state, or with REVERSE its gradient, passed from chunk to chunk.

Tiles here have tokens as their columns. So each product's result is the first operand of the next, which can stay in
registers, and only what was loaded ahead of time is in shared memory.
"""

import triton
import triton.language as tl

from layers._recurrent.triton_kernels.gates import BETA, FROM_START, TO_END, gate, over_chunk
from layers._recurrent.triton_kernels.tiles import (
    CHUNK,
    load_state,
    load_tokens,
    program,
    square,
    store_state,
    store_tokens,
)


@triton.jit(do_not_specialize=["length"])
def pass_states(
    Initial, Gates, Under, Added, K, Wanted, Solved, States, Final, Errors, length,
    UNDER_STRIDE: tl.constexpr, ADDED_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, WANTED_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, SHARE: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, REVERSE: tl.constexpr,
):  # fmt: skip
    """A chunk writes in up to two ways. It adds the values `Added` under the keys `Under`. And with `Solved` it moves
    what the keys K hold towards `Wanted`, or zeros, and stores its Z or Y in `Errors`. That needs all keys in one block.
    """
    KEY_PARTS: tl.constexpr = (KEYS + KEY_BLOCK - 1) // KEY_BLOCK
    row, head, part = program(HEADS, KEY_PARTS * ((VALUES + VALUE_BLOCK - 1) // VALUE_BLOCK))
    value, key = part // KEY_PARTS * VALUE_BLOCK, part % KEY_PARTS * KEY_BLOCK
    READ: tl.constexpr = TO_END if REVERSE else FROM_START
    WRITE: tl.constexpr = FROM_START if REVERSE else TO_END
    SIGN: tl.constexpr = -1.0 if REVERSE else 1.0
    chunks = tl.cdiv(length, CHUNK)
    state = load_state(Initial, row * HEADS + head, value, key, VALUES, KEYS, VALUE_BLOCK, KEY_BLOCK)
    kept = over_chunk(Gates, (row * chunks + (chunks - 1 if REVERSE else 0)) * HEADS + head)
    for step in range(chunks):
        n = chunks - 1 - step if REVERSE else step
        slot, token, left = (row * chunks + n) * HEADS + head, row * length + n * CHUNK, length - n * CHUNK
        # Triton loads tiles ahead of time, but no scalars.
        following = tl.maximum(n - 1, 0) if REVERSE else tl.minimum(n + 1, chunks - 1)
        kept_next = over_chunk(Gates, (row * chunks + following) * HEADS + head)
        before, write = state.to(States.dtype.element_ty), gate(Gates, slot, WRITE)[None, :]
        store_state(States, before, slot, value, key, VALUES, KEYS)
        state *= kept
        if Solved is not None:
            k = load_tokens(K, K_STRIDE, token, left, head // SHARE, 0, KEYS, KEY_BLOCK)
            beta, solved = gate(Gates, slot, BETA)[None, :], tl.load(square(Solved, slot))
            error = tl.dot(before, tl.trans(k)) * (-SIGN * gate(Gates, slot, READ))[None, :]
            if Wanted is not None:
                wanted = load_tokens(Wanted, WANTED_STRIDE, token, left, head, value, VALUES, VALUE_BLOCK)
                error += tl.trans(wanted).to(tl.float32)
            error = tl.dot((error * -beta).to(k.dtype), solved if REVERSE else tl.trans(solved), error)
            store_tokens(Errors, tl.trans(error.to(k.dtype)), HEADS, token, left, head, value, VALUES)
            # The scales go on the values. Rounding scaled keys would write under keys that no token holds and so none
            # erases, and over a long run of one token that error adds up to the size of the state.
            state = tl.dot((error * (SIGN * write * beta)).to(k.dtype), k, state)
        if Added is not None:
            under = load_tokens(Under, UNDER_STRIDE, token, left, head // SHARE, key, KEYS, KEY_BLOCK)
            added = load_tokens(Added, ADDED_STRIDE, token, left, head, value, VALUES, VALUE_BLOCK)
            state = tl.dot((tl.trans(added) * write).to(under.dtype), under, state)
        kept = kept_next
    store_state(Final, state, row * HEADS + head, value, key, VALUES, KEYS)
