"""dy @ down, taken back through the gate. Shapes are those of `ops.py`.

The gate's part moves five times as many bytes as the product's result has. So the warps that multiply hand each tile to
others in shared memory, and go on with the next.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from layers._gated.triton_products import sigmoid
from layers._gluon import barrier, barriers, buffers_for, described, load_async, of_step, wait
from layers._triton import launching_on
from layers._triton_products import COLUMNS, ROWS, corner, count_tiles, dense


@gluon.jit
def _load(Dy, Down, dys, downs, loaded, step, M, N: gl.constexpr, K: gl.constexpr):
    """Steps are counted through all of this program's tiles."""
    steps = gl.cdiv(K, downs.shape[1])
    tile, k = gl.program_id(0) + step // steps * gl.num_programs(0), step % steps * downs.shape[1]
    if tile < count_tiles(M, N):
        m, n = corner(tile, M, N)
        mbarrier.expect(of_step(loaded, step), Dy.block_type.nbytes + Down.block_type.nbytes)
        load_async(Dy, [m, k], of_step(loaded, step), of_step(dys, step))
        load_async(Down, [k, n], of_step(loaded, step), of_step(downs, step))


@gluon.jit
def _multiply(Dy, Down, result, given, taken, M, N: gl.constexpr, K: gl.constexpr, STAGES: gl.constexpr):
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, COLUMNS, 16])
    dys, downs, loaded = buffers_for(Dy, STAGES), buffers_for(Down, STAGES), barriers(STAGES, 1)
    for early in range(STAGES - 1):
        _load(Dy, Down, dys, downs, loaded, early, M, N, K)
    step = 0
    for i in range(gl.cdiv(count_tiles(M, N) - gl.program_id(0), gl.num_programs(0))):
        total = gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT)
        for _ in range(0, K, downs.shape[1]):
            wait(loaded, step)
            started = warpgroup_mma(of_step(dys, step), of_step(downs, step), total, is_async=True)
            total = warpgroup_mma_wait(1, [started])  # only for the step before, whose buffers are then free
            barrier()
            _load(Dy, Down, dys, downs, loaded, step + STAGES - 1, M, N, K)
            step += 1
        dhidden = warpgroup_mma_wait(0, [total])
        wait(taken, i - 1)
        result.store(dhidden.to(result.dtype))
        barrier()
        mbarrier.arrive(given.index(0))


@gluon.jit
def _through_gate(Gate, Up, Both, Hidden, result, given, taken, M, N, HEIGHT: gl.constexpr):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [4, 1], [1, 0])
    rows = gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    i = 0
    for tile in range(gl.program_id(0), count_tiles(M, N), gl.num_programs(0)):
        m, n = corner(tile, M, N)
        wait(given, i)
        for first in gl.static_range(0, ROWS, HEIGHT):
            start, at, inside = (m + first).to(gl.int64) * N, rows * N + n + columns, rows < M - m - first
            gate, up = gl.load(Gate + start + at, inside).to(gl.float32), gl.load(Up + start + at, inside).to(gl.float32)
            dhidden = result.slice(first, HEIGHT).load(LAYOUT).to(gl.float32)
            share = sigmoid(gate)
            active = gate * share
            Left = Both + 2 * start + (at + rows * N)
            gl.store(Left, (dhidden * up * (share + active - active * share)).to(result.dtype), inside)
            gl.store(Left + N, (dhidden * active).to(result.dtype), inside)
            if Hidden is not None:
                gl.store(Hidden + start + at, (active * up).to(result.dtype), inside)
        barrier()
        mbarrier.arrive(taken.index(0))
        i += 1


@gluon.jit(do_not_specialize=["M"])
def _gradient(Dy, Down, Gate, Up, Both, Hidden, M, N: gl.constexpr, K: gl.constexpr, STAGES: gl.constexpr, HEIGHT: gl.constexpr):
    result = gl.allocate_shared_memory(Dy.dtype, [ROWS, COLUMNS], Down.layout)
    given, taken = barriers(1, 1), barriers(1, 1)
    gl.warp_specialize(
        [
            (_multiply, (Dy, Down, result, given, taken, M, N, K, STAGES)),
            (_through_gate, (Gate, Up, Both, Hidden, result, given, taken, M, N, HEIGHT)),
        ],
        worker_num_warps=[4],
        worker_num_regs=[168],
    )


def backward_(dy: Tensor, down: Tensor, gate: Tensor, up: Tensor, both: Tensor, hidden: Tensor, depth=64, stages=3, height=16) -> None:
    operands = described(dense(dy), [ROWS.value, depth], 2 * depth), described(dense(down), [depth, COLUMNS.value])
    tensors = dense(gate), dense(up), both, hidden if len(hidden) else None
    programs = torch.cuda.get_device_properties(dy.device).multi_processor_count
    with launching_on(dy.device):
        _gradient[(programs,)](*operands, *tensors, *gate.shape, dy.shape[1], stages, height, num_warps=8, maxnreg=168)
