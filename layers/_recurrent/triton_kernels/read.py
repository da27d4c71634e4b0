"""What each token reads: from the state before its chunk, and from the chunk's own tokens."""

import triton
import triton.language as tl

from layers._recurrent.triton_kernels.gates import BETA, FROM_START, TO_END, between, gate
from layers._recurrent.triton_kernels.tiles import CHUNK, load_state, load_tokens, program, store_tokens, tokens_of


@triton.jit(do_not_specialize=["length"])
def read(
    Q, K, V, States, Gates, Out, length, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, SHARE: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, SCALED: tl.constexpr, REVERSE: tl.constexpr,
):  # fmt: skip
    """from_start · q Sᵀ + (q kᵀ ⊙ between) v, where V is None for zeros. With SCALED, v counts β times.

    With REVERSE, tokens read later ones. Given k for q, q for k and the gradients of y and S, that is the one of v.
    """
    chunk, head, part = program(HEADS, (VALUES + VALUE_BLOCK - 1) // VALUE_BLOCK)
    token, left = tokens_of(chunk, length)
    slot, value = chunk * HEADS + head, part * VALUE_BLOCK
    out, scores = tl.zeros([CHUNK, VALUE_BLOCK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for key in range(0, KEYS, KEY_BLOCK):
        q = load_tokens(Q, Q_STRIDE, token, left, head // SHARE, key, KEYS, KEY_BLOCK)
        out = tl.dot(q, tl.trans(load_state(States, slot, value, key, VALUES, KEYS, VALUE_BLOCK, KEY_BLOCK)), out)
        if V is not None:
            k = load_tokens(K, K_STRIDE, token, left, head // SHARE, key, KEYS, KEY_BLOCK)
            scores = tl.dot(q, tl.trans(k), scores)
    out *= gate(Gates, slot, TO_END if REVERSE else FROM_START)[:, None]
    if V is not None:
        v = load_tokens(V, V_STRIDE, token, left, head, value, VALUES, VALUE_BLOCK)
        scores *= between(Gates, slot, REVERSE)
        if SCALED:
            scores *= gate(Gates, slot, BETA)[None, :]
        out = tl.dot(scores.to(v.dtype), v, out)
    store_tokens(Out, out, HEADS, token, left, head, value, VALUES)
