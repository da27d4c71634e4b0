"""Cross-entropy and its gradients with no pass over the logits: the product stores exp(logit - shift) in their place.

Those *odds* are the softmax times a factor for each row, which is then applied to matrices far smaller. bfloat16 has
float32's range, so the target's logit can serve as the shift. If it is too far below the largest in some row, the
product runs again with the largest. The device decides that itself, and otherwise the second launch does nothing.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from layers._head.targets import NO_TARGET
from layers._kernels.products import COLUMNS, DEPTH, ROWS, corner, count_tiles, dense, programs_for
from layers._kernels.triton import ceil_div, launching_on

_LARGEST = 40  # of logit - shift. The rest of the range is for the sum, and for dividing by it.
_CHOSEN = tl.constexpr(64)  # rows for each program of `_target_logits`


@triton.jit(do_not_specialize=["M", "V"])
def _target_logits(Hidden, Weight, Targets, Chosen, M, V, K):
    """By the tensor cores too, so that it rounds as the product does."""
    own = tl.arange(0, _CHOSEN)
    rows = tl.program_id(0).to(tl.int64) * _CHOSEN + own
    targets = tl.load(Targets + rows, rows < M, -1)
    known = (targets >= 0) & (targets < V)
    total = tl.zeros((_CHOSEN, _CHOSEN), tl.float32)
    for k in range(0, K, DEPTH):
        columns = k + tl.arange(0, DEPTH)[None, :]
        wanted = known[:, None] & (columns < K)
        hidden = tl.load(Hidden + rows[:, None] * K + columns, wanted, 0.0)
        total = tl.dot(hidden, tl.load(Weight + targets[:, None] * K + columns, wanted, 0.0).T, total)
    chosen = tl.sum(tl.where(own[:, None] == own[None, :], total, 0.0), 1)
    tl.store(Chosen + rows, tl.where(known, chosen, float("nan")), rows < M)


@triton.jit(do_not_specialize=["M"])
def _odds(Hidden, Weight, Odds, Shifts, Sums, Tops, Wanted, M, K: tl.constexpr, V: tl.constexpr):
    """For the tiles that hold the first `Wanted` of the M rows."""
    programs, wanted = tl.num_programs(0), tl.load(Wanted)
    finished = tl.program_id(0) - programs  # with one counter for both ends of the loop, Triton would not overlap them
    for tile in tl.range(tl.program_id(0), count_tiles(wanted, V), programs, flatten=True):
        m, n = corner(tile, wanted, V, K)
        logits = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(tl.cdiv(K, DEPTH)):
            logits = tl.dot(Hidden.load([m, k * DEPTH]), Weight.load([n, k * DEPTH]).T, logits)
        finished += programs
        m, n = corner(finished, wanted, V, K)
        rows = m + tl.arange(0, ROWS)
        x = logits - tl.load(Shifts + rows, rows < M, 0.0)[:, None]
        if V % COLUMNS.value:
            x = tl.where(tl.arange(0, COLUMNS)[None, :] < V - n, x, -float("inf"))
        odds = tl.exp(x)
        tl.store(Tops + n // COLUMNS * M + rows, tl.max(x, 1), rows < M)
        tl.store(Sums + n // COLUMNS * M + rows, tl.sum(odds, 1), rows < M)
        if Odds is not None:
            Odds.store([m, n], odds.to(Odds.dtype))


@triton.jit
def _scale_rows(Hidden, Scaled, DHidden, Factors, K: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside, factor = row * K + columns, columns < K, tl.load(Factors + row)
    tl.store(Scaled + at, tl.load(Hidden + at, inside) * factor, inside)
    tl.store(DHidden + at, tl.load(DHidden + at, inside) * factor, inside)


def losses_and_odds(
    hidden: Tensor, weight: Tensor, targets: Tensor, wanted: Tensor, weights: Tensor | None
) -> tuple[Tensor, ...]:
    """The losses [N]; with `weights` also odds [N, V] and factors [N], whose product is the gradient for the logits.

    hidden [N, D] and weight [V, D] are dense, with D a multiple of 16. Targets and weights are as in `triton_softmax`.
    No row after the first `wanted` (int32 []) has a target, and the odds are unwritten from the next tile of rows on.
    """
    (count, width), vocab = hidden.shape, len(weight)
    targets, counted = targets.contiguous(), targets != NO_TARGET
    chosen = hidden.new_empty(count, dtype=torch.float32)
    _target_logits[(ceil_div(count, _CHOSEN.value),)](hidden, weight, targets, chosen, count, vocab, width)
    padded = hidden.new_empty(0 if weights is None else count, vocab + -vocab % 16)
    sums, tops = chosen.new_empty(2, ceil_div(vocab, COLUMNS.value), count)
    tiles = (hidden, ROWS, DEPTH), (weight, COLUMNS, DEPTH), (padded, ROWS, COLUMNS)
    matrices = [TensorDescriptor.from_tensor(x, [m.value, n.value]) if len(x) else None for x, m, n in tiles]

    def store_odds(rows: Tensor) -> None:
        start = _odds[(programs_for(count, vocab, hidden.device),)]
        start(*matrices, shifts, sums, tops, rows, count, width, vocab, num_warps=8, num_stages=3)

    shifts = torch.where(counted, chosen, math.inf)
    store_odds(wanted)
    excess = torch.where(counted & ((top := tops.amax(0)) > _LARGEST), top, 0)
    shifts += excess
    store_odds(wanted * excess.any())

    own = (chosen - shifts).exp()
    totals = torch.maximum(sums.sum(0), own)  # rounding must not make a loss negative
    losses = torch.where(counted, totals.log() + (shifts - chosen), 0)
    if weights is None:
        return (losses,)
    target_odds = torch.where(counted, own - totals, 0).to(hidden.dtype)
    odds = padded[:, :vocab].scatter_(1, targets.clamp(0, vocab - 1)[:, None], target_odds[:, None])
    return losses, odds, torch.where(counted, weights / totals, 0)


def losses_and_gradients_(
    hidden: Tensor, weight: Tensor, targets: Tensor, weights: Tensor, dhidden: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Fills dhidden, and gives the losses [N], a [N, V] and b [N, D], where a.T @ b is the gradient for the weight."""
    with launching_on(hidden.device):
        (count, width), hidden, weight = hidden.shape, dense(hidden), dense(weight)
        all_rows = targets.new_full((), count, dtype=torch.int32)
        losses, odds, factors = losses_and_odds(hidden, weight, targets, all_rows, weights)
        torch.mm(odds, weight, out=dhidden)
        scaled = torch.empty_like(hidden)
        _scale_rows[(count,)](hidden, scaled, dhidden, factors, width, triton.next_power_of_2(width))
        return losses, odds, scaled
