"""Matrix products that apply the gate to a tile while it is still in registers. Shapes are those of `ops.py`."""

import triton
import triton.language as tl
from torch import Tensor

from layers._triton import INTERPRETED
from layers._triton_products import COLUMNS, DEPTH, ROWS, corner, count_tiles, launch, product_tile, tiles

_EXACT = tl.constexpr(INTERPRETED)


@triton.jit
def _halves(x):
    return tl.split(x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def sigmoid(x):
    """The tensor cores idle meanwhile, so it takes a single instruction, which is right to within 2⁻¹²."""
    if _EXACT:
        y = tl.sigmoid(x)
    else:
        y = 0.5 + 0.5 * tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [0.5 * x], tl.float32, True, 1)
    return y


@triton.jit(do_not_specialize=["M"])
def _product(X, Weights, Hidden, Gate, Up, M, N, K):
    programs = tl.num_programs(0)
    finished = tl.program_id(0) - programs  # with one counter for both ends of the loop, Triton would not overlap them
    for tile in tl.range(tl.program_id(0), count_tiles(M, 2 * N), programs, flatten=True):
        total = product_tile(X, Weights, tile, M, 2 * N, K, True)
        finished += programs
        m, n = corner(finished, M, 2 * N)
        gate, up = _halves(total)
        if Gate is not None:
            Gate.store([m, n // 2], gate.to(Hidden.dtype))
            Up.store([m, n // 2], up.to(Hidden.dtype))
        Hidden.store([m, n // 2], (gate * sigmoid(gate) * up).to(Hidden.dtype))


def forward_(x: Tensor, weights: Tensor, hidden: Tensor, gate: Tensor, up: Tensor) -> None:
    results = (tiles(y, ROWS, COLUMNS // 2) for y in (hidden, gate, up))
    operands = tiles(x, ROWS, DEPTH), tiles(weights, COLUMNS, DEPTH)
    launch(_product, x.device, *operands, *results, *hidden.shape, x.shape[1])
