"""Matrix products that apply the gate to each tile before it leaves the multiprocessor. Shapes are those of `ops.py`.

The gate's part moves up to five times as many bytes as the product's result has, so it has warps of its own.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from layers._gated.product import HEIGHT, WIDTH, product
from layers._kernels.gluon import REGISTERS, described, wait
from layers._kernels.products import COLUMNS, DEPTH, ROWS, dense, programs_for
from layers._kernels.triton import ceil_div, launching_on

_DEEP = 4096  # the inner size from which a tile takes so long that two warps keep up with the backward pass


@gluon.jit
def _sigmoid(x):
    """In a single instruction, which is right to within 2⁻¹²."""
    return 0.5 + 0.5 * gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [0.5 * x], gl.float32, True, 1)


@gluon.jit
def _places(strip, n, height, N: gl.constexpr):
    """The strip's rows, its places in a matrix of N columns, and which rows exist."""
    ACROSS: gl.constexpr = strip.shape[1] // 8
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [32 // ACROSS, ACROSS], [gl.num_warps(), 1], [1, 0])
    rows = gl.arange(0, strip.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    return rows, rows * N + n + gl.arange(0, strip.shape[1], gl.SliceLayout(0, LAYOUT))[None, :], rows < height


@gluon.jit
def _gate(part, ready, tensors, m, n, M, N: gl.constexpr):
    """The part holds the gate's columns, and then as many of up's."""
    Hidden, Gate, Up = tensors
    STRIP: gl.constexpr = 8 * gl.num_warps()  # rows at once; more would not fit the registers
    wait(*ready)
    for first in gl.static_range(0, HEIGHT, STRIP):
        strip, start = part.slice(first, STRIP), (m + first).to(gl.int64) * (N // 2)
        _rows, at, inside = _places(strip.slice(0, WIDTH // 2, 1), n // 2, M - m - first, N // 2)
        gate = strip.slice(0, WIDTH // 2, 1).load(at.type.layout)
        up = strip.slice(WIDTH // 2, WIDTH // 2, 1).load(at.type.layout)
        if Gate is not None:
            gl.store(Gate + start + at, gate, inside)
            gl.store(Up + start + at, up, inside)
        wide = gate.to(gl.float32)
        gl.store(Hidden + start + at, (wide * _sigmoid(wide) * up.to(gl.float32)).to(part.dtype), inside)


@gluon.jit
def _prefetch(X, m, n, M, N: gl.constexpr):
    """A part's worth of X into the L2 cache, whose lines hold 64 values."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [16, 2], [gl.num_warps(), 1], [1, 0])
    rows = gl.minimum(m + gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT)), M - 1)[:, None].to(gl.int64)
    At = X + rows * N + n + 64 * gl.arange(0, WIDTH // 64, gl.SliceLayout(0, LAYOUT))[None, :]
    gl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [At.to(gl.int64)], gl.int32, False, 1)


@gluon.jit
def _back_through_gate(part, ready, tensors, m, n, M, N: gl.constexpr):
    Gate, Up, Both, Hidden = tensors
    STRIP: gl.constexpr = 8 * gl.num_warps()
    if gl.num_warps() < 4:  # too few loads in flight to hide the wait for memory
        _prefetch(Gate, m, n, M, N)
        _prefetch(Up, m, n, M, N)
    wait(*ready)
    for first in gl.static_range(0, HEIGHT, STRIP):
        strip, start = part.slice(first, STRIP), (m + first).to(gl.int64) * N
        rows, at, inside = _places(strip, n, M - m - first, N)
        gate, up = gl.load(Gate + start + at, inside).to(gl.float32), gl.load(Up + start + at, inside).to(gl.float32)
        dhidden, share = strip.load(at.type.layout).to(gl.float32), _sigmoid(gate)
        active, Left = gate * share, Both + 2 * start + (at + rows * N)
        gl.store(Left, (dhidden * up * (share + active - active * share)).to(part.dtype), inside)
        gl.store(Left + N, (dhidden * active).to(part.dtype), inside)
        if Hidden is not None:
            gl.store(Hidden + start + at, (active * up).to(part.dtype), inside)


def _launch(terms: list[tuple[Tensor, ...]], forward: bool, tensors: tuple[Tensor, ...]) -> None:
    """The terms are the layer's operands, and perhaps its adapter's. Forward, each may have two second operands."""
    a, b, *apart = terms[0]
    left = [ROWS.value, DEPTH.value]
    right = [WIDTH.value // 2 if apart else COLUMNS.value, DEPTH.value][:: 1 if forward else -1]
    wanted = tuple(dense(x) if len(x) else None for x in tensors)
    sizes = len(a), b.shape[not forward] * (2 if apart else 1), a.shape[1]
    start, finish = product[(programs_for(*sizes[:2], a.device),)], _gate if forward else _back_through_gate
    operands: dict[str, Any] = {
        name: described(dense(x), right if i else left)
        for names, term in zip(("ABC", "UVW"), terms, strict=False)
        for i, (name, x) in enumerate(zip(names, term, strict=False))
    }
    rank = ceil_div(terms[1][0].shape[1], DEPTH.value) * DEPTH.value if terms[1:] else 0
    with launching_on(a.device):
        first = operands.pop("A"), operands.pop("B"), finish, wanted, *sizes, forward or a.shape[1] >= _DEEP
        start(*first, **operands, RANK=rank, num_warps=4, maxnreg=REGISTERS.value)


def forward_(x: Tensor, weights: Tensor, hidden: Tensor, gate: Tensor, up: Tensor) -> None:
    _launch([(x, weights)], True, (hidden, gate, up))


def backward_(dy: Tensor, down: Tensor, gate: Tensor, up: Tensor, both: Tensor, hidden: Tensor) -> None:
    _launch([(dy, down)], False, (gate, up, both, hidden))


def adapted_forward_(x: Tensor, weights: list[Tensor], inner: Tensor, b: list[Tensor], *results: Tensor) -> None:
    _launch([(x, *weights), (inner, *b)], True, results)


def adapted_backward_(dy: Tensor, down: Tensor, dinner: Tensor, a: Tensor, *gate_up_and_results: Tensor) -> None:
    _launch([(dy, down), (dinner, a)], False, gate_up_and_results)
