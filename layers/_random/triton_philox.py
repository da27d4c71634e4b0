"""The operator of `ops.py` on a GPU. The rounds are Triton's own."""

import triton
import triton.language as tl
from torch import Tensor

from layers._kernels.triton import ceil_div, launching_on

_BLOCK = tl.constexpr(256)  # counters of one program


@triton.jit(do_not_specialize=["total", "blocks"])
def _philox(Out, Seeds, First, total, blocks, count, STREAM: tl.constexpr, BELOW: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    inside, row, block = at < total, at // blocks, at % blocks
    counter = tl.load(First + row, inside, 0) + block
    low, high, zeros = counter.to(tl.uint32), (counter >> 32).to(tl.uint32), tl.zeros([_BLOCK], tl.uint32)
    a, b, c, d = tl.philox(tl.load(Seeds + row, inside, 0), low, high, zeros + STREAM, zeros)
    lane = tl.arange(0, 4)[None, :]
    words = tl.where(lane < 2, tl.where(lane == 0, a[:, None], b[:, None]), tl.where(lane == 2, c[:, None], d[:, None]))
    column = 4 * block[:, None] + lane
    places, wanted = Out + row[:, None] * count + column, inside[:, None] & (column < count)
    if BELOW is None:
        tl.store(places, words.to(tl.int32, bitcast=True), wanted)
    else:
        tl.store(places, words.to(tl.int64) < tl.full([1, 1], BELOW, tl.int64), wanted)


def fill_(out: Tensor, seeds: Tensor, first: Tensor, stream: int, below: int | None) -> Tensor:
    """out is contiguous [..., count], and seeds and first are [...]. `stream` is small."""
    blocks = ceil_div(out.shape[-1], 4)
    if total := seeds.numel() * blocks:
        with launching_on(out.device):
            start = _philox[(ceil_div(total, _BLOCK.value),)]
            start(out, seeds.contiguous(), first.contiguous(), total, blocks, out.shape[-1], stream, below)
    return out
