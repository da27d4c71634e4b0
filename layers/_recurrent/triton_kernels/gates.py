"""The decays within a chunk, which all other kernels read, and their gradient. `decay.py` has them in torch."""

import math

import triton
import triton.language as tl

from layers._recurrent import decay, sizes
from layers._recurrent.triton_kernels.tiles import CHUNK, line, program, tokens_of

# A slot's lines: log₂ of the decay since the document or chunk began; the token at which the document began, or -1;
# the decay from before the chunk; that to its end; and β.
TOTAL, BEGAN, FROM_START, TO_END, BETA = map(tl.constexpr, range(sizes.GATES))
GATES = tl.constexpr(sizes.GATES)
_FORGOTTEN, _LOG2_E = tl.constexpr(decay.FORGOTTEN), tl.constexpr(math.log2(math.e))


@triton.jit
def gate(Gates, slot, WHICH: tl.constexpr):
    return tl.load(line(Gates, slot * GATES + WHICH))


@triton.jit
def over_chunk(Gates, slot):
    """How much of the state survives the whole chunk."""
    return tl.load(Gates + (slot * GATES + FROM_START) * CHUNK + (CHUNK - 1))


@triton.jit
def _sees(began):
    i = tl.arange(0, CHUNK)
    return (began[:, None] <= i[None, :].to(tl.float32)) & (i[None, :] <= i[:, None])


@triton.jit
def between(Gates, slot, TRANSPOSED: tl.constexpr):
    """[CHUNK, CHUNK], the decay from the second token to the first: 0 if it is later, or in another document."""
    total, began, i = gate(Gates, slot, TOTAL), gate(Gates, slot, BEGAN), tl.arange(0, CHUNK)
    if TRANSPOSED:
        sees = (began[None, :] <= i[:, None].to(tl.float32)) & (i[:, None] <= i[None, :])
        exponent = total[None, :] - total[:, None]
    else:
        sees, exponent = _sees(began), total[:, None] - total[None, :]
    return tl.exp2(tl.where(sees, exponent, -float("inf")))


@triton.jit(do_not_specialize=["length"])
def find_gates(Starts, LogDecay, Beta, Gates, length, HEADS: tl.constexpr):
    chunk, head, _ = program(HEADS, 1)
    token, left = tokens_of(chunk, length)
    i, first = tl.arange(0, CHUNK), (chunk * HEADS + head) * GATES
    log_decay = tl.load(LogDecay + (token + i) * HEADS + head, i < left, 0.0)
    # A token that forgets everything counts as a start. So the sums stay small, and their differences accurate.
    starts = (tl.load(Starts + token + i, i < left, 0) != 0) | (log_decay < _FORGOTTEN)
    began = tl.max(tl.where(starts[None, :] & (i[None, :] <= i[:, None]), i[None, :], -1), 1).to(tl.float32)
    # Each document is summed alone, so that it cannot change even the rounding of the next.
    total = tl.sum(tl.where(_sees(began), tl.where(starts, 0.0, log_decay * _LOG2_E)[None, :], 0.0), 1)
    lasts = i.to(tl.float32) >= tl.max(began)
    to_end = tl.sum(tl.where(i == CHUNK - 1, total, 0.0)) - total
    tl.store(line(Gates, first + TOTAL), total)
    tl.store(line(Gates, first + BEGAN), began)
    tl.store(line(Gates, first + FROM_START), tl.where(began < 0, tl.exp2(total), 0.0))
    tl.store(line(Gates, first + TO_END), tl.exp2(tl.where(lasts, to_end, -float("inf"))))
    if Beta is not None:
        tl.store(line(Gates, first + BETA), tl.load(Beta + (token + i) * HEADS + head, i < left, 0.0))


@triton.jit(do_not_specialize=["length"])
def decay_gradient(
    Gates, DTotals, DEnds, DLogDecay, length, HEADS: tl.constexpr, TOTALS: tl.constexpr, ENDS: tl.constexpr
):
    """DTotals and DEnds hold, in so many parts, the gradients of the logarithms of from_start and to_end.

    A token's decay is a factor in the first for itself and later tokens, and in the second for earlier ones.
    """
    chunk, head, _ = program(HEADS, 1)
    token, left = tokens_of(chunk, length)
    i, slot = tl.arange(0, CHUNK), chunk * HEADS + head
    d_total, d_end = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    for part in tl.static_range(TOTALS):
        d_total += tl.load(line(DTotals, slot * TOTALS + part))
    for part in tl.static_range(ENDS):
        d_end += tl.load(line(DEnds, slot * ENDS + part))
    # A start has no decay, so it gets exactly 0, and not what is left of terms that cancel.
    later = gate(Gates, slot, BEGAN)[None, :] < i[:, None].to(tl.float32)
    terms = tl.where(i[None, :] < i[:, None], d_end[None, :], tl.where(later, d_total[None, :], 0.0))
    tl.store(DLogDecay + (token + i) * HEADS + head, tl.sum(terms, 1), i < left)
