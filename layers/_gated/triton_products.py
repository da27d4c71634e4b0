"""Matrix products that apply the gate to a tile while it is still in registers. Shapes are those of `ops.py`.

One program stays on each multiprocessor, and loads its next tile's operands while it finishes this one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from layers._gated.ops import BLOCK
from layers._triton import INTERPRETED, launching_on

_ROWS, _COLUMNS, _DEPTH = map(tl.constexpr, (128, 2 * BLOCK, 64))  # of one step of a product
_BAND = tl.constexpr(16)  # tiles of rows that go through the columns together, to share them in the cache
_EXACT = tl.constexpr(INTERPRETED)


@triton.jit
def _corner(tile, M, N):
    in_band = N // _COLUMNS * _BAND
    first = tile // in_band * _BAND
    height, within = tl.minimum(tl.cdiv(M, _ROWS) - first, _BAND), tile % in_band
    return (first + within % height) * _ROWS, within // height * _COLUMNS


@triton.jit
def _halves(x):
    return tl.split(x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def _sigmoid(x):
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
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, _ROWS) * (2 * N // _COLUMNS), programs, flatten=True):
        m, n = _corner(tile, M, 2 * N)
        total = tl.zeros((_ROWS, _COLUMNS), tl.float32)
        for k in range(tl.cdiv(K, _DEPTH)):
            total = tl.dot(X.load([m, k * _DEPTH]), Weights.load([n, k * _DEPTH]).T, total)
        finished += programs
        m, n = _corner(finished, M, 2 * N)
        gate, up = _halves(total)
        if Gate is not None:
            Gate.store([m, n // 2], gate.to(Hidden.dtype))
            Up.store([m, n // 2], up.to(Hidden.dtype))
        Hidden.store([m, n // 2], (gate * _sigmoid(gate) * up).to(Hidden.dtype))


@triton.jit
def _through_gate(dhidden, Gate, Up, Both, Hidden, m, n, M, N):
    rows, columns = tl.arange(0, _ROWS)[:, None], n + tl.arange(0, dhidden.shape[1])
    start, at, inside = m.to(tl.int64) * N, rows * N + columns, rows < M - m
    gate, up = tl.load(Gate + start + at, inside).to(tl.float32), tl.load(Up + start + at, inside).to(tl.float32)
    share = _sigmoid(gate)
    active = gate * share
    Both += 2 * start + (rows * (2 * N) + columns)
    tl.store(Both, (dhidden * up * (share + active - active * share)).to(Both.dtype.element_ty), inside)
    tl.store(Both + N, (dhidden * active).to(Both.dtype.element_ty), inside)
    if Hidden is not None:
        tl.store(Hidden + start + at, (active * up).to(Both.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["M"])
def _gradient(Dy, Down, Gate, Up, Both, Hidden, M, N, K):
    programs = tl.num_programs(0)
    finished = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, _ROWS) * (N // _COLUMNS), programs, flatten=True):
        m, n = _corner(tile, M, N)
        total = tl.zeros((_ROWS, _COLUMNS), tl.float32)
        for k in range(tl.cdiv(K, _DEPTH)):
            total = tl.dot(Dy.load([m, k * _DEPTH]), Down.load([k * _DEPTH, n]), total)
        finished += programs
        m, n = _corner(finished, M, N)
        halves = _halves(total)  # by quarters, or the gate's values would not fit the registers
        for i in tl.static_range(2):
            quarters = _halves(halves[i])
            for j in tl.static_range(2):
                _through_gate(quarters[j], Gate, Up, Both, Hidden, m, n + (2 * i + j) * (_COLUMNS // 4), M, N)


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def _tiles(x: Tensor, rows: tl.constexpr, columns: tl.constexpr) -> TensorDescriptor | None:
    return TensorDescriptor.from_tensor(_dense(x), [rows.value, columns.value]) if len(x) else None


def _launch(kernel: triton.JITFunction, device: torch.device, *arguments: object) -> None:
    programs = 3 if INTERPRETED else torch.cuda.get_device_properties(device).multi_processor_count
    with launching_on(device):
        kernel[(programs,)](*arguments, num_warps=8, num_stages=3)


def forward_(x: Tensor, weights: Tensor, hidden: Tensor, gate: Tensor, up: Tensor) -> None:
    results = (_tiles(y, _ROWS, _COLUMNS // 2) for y in (hidden, gate, up))
    operands = _tiles(x, _ROWS, _DEPTH), _tiles(weights, _COLUMNS, _DEPTH)
    _launch(_product, x.device, *operands, *results, *hidden.shape, x.shape[1])


def backward_(dy: Tensor, down: Tensor, gate: Tensor, up: Tensor, both: Tensor, hidden: Tensor) -> None:
    operands = _tiles(dy, _ROWS, _DEPTH), _tiles(down, _DEPTH, _COLUMNS), _dense(gate), _dense(up)
    _launch(_gradient, dy.device, *operands, both, hidden if len(hidden) else None, *gate.shape, dy.shape[1])
