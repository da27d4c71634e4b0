"""A matrix product whose results go to a function of the caller's in place of memory.

Two groups of four warps multiply, each for half of a tile's rows. They hand their results to other warps in shared
memory, and go on with the next tile. Half of the columns wait in registers until those warps have finished the first
half, which leaves room for a fourth stage of operands.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from layers._kernels.gluon import barrier, barriers, buffers_for, load_async, of_step, wait
from layers._kernels.products import COLUMNS, DEPTH, ROWS, corner, count_tiles

HEIGHT, WIDTH = gl.constexpr(ROWS.value // 2), gl.constexpr(COLUMNS.value // 2)  # of a part that is handed over
_STAGES = gl.constexpr(4)


@gluon.jit
def _own_tiles(M, N):
    return gl.cdiv(count_tiles(M, N) - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def _load_from(A, B, C, stages, step, m, n, k):
    lefts, rights, loaded, freed = stages
    wait(freed, step - _STAGES)
    mbarrier.expect(of_step(loaded, step), (ROWS + COLUMNS) * DEPTH * A.dtype.primitive_bitwidth // 8)
    load_async(A, [m, k], of_step(loaded, step), of_step(lefts, step))
    if C is None:
        load_async(B, [k, n] if B.block_shape[0] == DEPTH else [n, k], of_step(loaded, step), of_step(rights, step))
    else:
        BLOCK: gl.constexpr = B.block_shape[0]
        for i in gl.static_range(COLUMNS // BLOCK):
            block = of_step(rights, step).slice(i * BLOCK, BLOCK)
            load_async(B if i % 2 == 0 else C, [n // 2 + i // 2 * BLOCK, k], of_step(loaded, step), block)


@gluon.jit
def _load_at(operands, step, m, n, k, K: gl.constexpr, RANK: gl.constexpr):
    """The adapter's steps come after the layer's."""
    layer, adapter, stages = operands
    END: gl.constexpr = (K + DEPTH - 1) // DEPTH * DEPTH
    if RANK == 0:  # noqa: SIM114 (this branch is taken when compiling)
        _load_from(*layer, stages, step, m, n, k)
    elif k < END:
        _load_from(*layer, stages, step, m, n, k)
    else:
        _load_from(*adapter, stages, step, m, n, k - END)


@gluon.jit
def _load(operands, step, M, N: gl.constexpr, K: gl.constexpr, RANK: gl.constexpr):
    """Steps are counted through all of this program's tiles."""
    tile = gl.program_id(0) + step // gl.cdiv(K + RANK, DEPTH) * gl.num_programs(0)
    if tile < count_tiles(M, N):
        m, n = corner(tile, M, N, K)
        _load_at(operands, step, m, n, step % gl.cdiv(K + RANK, DEPTH) * DEPTH, K, RANK)


@gluon.jit
def _load_all(operands, M, N: gl.constexpr, K: gl.constexpr, RANK: gl.constexpr):
    step = 0
    for i in range(_own_tiles(M, N)):
        m, n = corner(gl.program_id(0) + i * gl.num_programs(0), M, N, K)
        for k in range(0, K + RANK, DEPTH):
            _load_at(operands, step, m, n, k, K, RANK)
            step += 1


@gluon.jit
def _halves(tile):
    return tile.reshape([HEIGHT, 2, WIDTH]).permute([0, 2, 1]).split()


@gluon.jit
def _hand_over(part, hatch, number):
    buffer, given, taken = hatch
    wait(taken, number - 1)
    buffer.store(part)
    barrier()
    mbarrier.arrive(given.index(0))


@gluon.jit
def _multiply(
    operands, hatch, M, N: gl.constexpr, K: gl.constexpr, RANK: gl.constexpr, GROUP: gl.constexpr, LOADS: gl.constexpr
):
    """A @ B or A @ B.T, as the shape of B's tiles says."""
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16])
    STEPS: gl.constexpr = (K + RANK + DEPTH - 1) // DEPTH
    lefts, rights, loaded, freed = operands[2]
    if LOADS:
        for early in range(_STAGES - 1):
            _load(operands, early, M, N, K, RANK)
    step, second = 0, _halves(gl.zeros([HEIGHT, COLUMNS], lefts.dtype, LAYOUT))[1]
    for i in range(_own_tiles(M, N)):
        total = gl.zeros([HEIGHT, COLUMNS], gl.float32, LAYOUT)
        for k in range(STEPS):
            right = of_step(rights, step) if rights.shape[1] == DEPTH else of_step(rights, step).permute([1, 0])
            wait(loaded, step)
            started = warpgroup_mma(of_step(lefts, step).slice(GROUP * HEIGHT, HEIGHT), right, total, is_async=True)
            total = warpgroup_mma_wait(1, [started])  # only for the step before, whose buffers are then free
            mbarrier.arrive(of_step(freed, step - 1), pred=k > 0)
            if LOADS:
                _load(operands, step + _STAGES - 1, M, N, K, RANK)
            if (k == STEPS // 2) & (i > 0):
                _hand_over(second, hatch, 2 * i - 1)
            step += 1
        total = warpgroup_mma_wait(0, [total])
        mbarrier.arrive(of_step(freed, step - 1))
        first, second = _halves(total.to(lefts.dtype))
        _hand_over(first, hatch, 2 * i)
    if _own_tiles(M, N) > 0:
        _hand_over(second, hatch, 2 * _own_tiles(M, N) - 1)


@gluon.jit
def _finish(FINISH: gl.constexpr, tensors, hatches, M, N: gl.constexpr, K: gl.constexpr):
    for number in range(2 * _own_tiles(M, N)):
        m, n = corner(gl.program_id(0) + number // 2 * gl.num_programs(0), M, N, K)
        for group in gl.static_range(2):
            buffer, given, taken = hatches[group]
            FINISH(buffer, (given, number), tensors, m + group * HEIGHT, n + number % 2 * WIDTH, M, N)
            barrier()
            mbarrier.arrive(taken.index(0))


@gluon.jit(do_not_specialize=["M"])
def product(
    A, B, FINISH: gl.constexpr, tensors, M, N: gl.constexpr, K: gl.constexpr, LOADER: gl.constexpr,
    C=None, U=None, V=None, W=None, RANK: gl.constexpr = 0,
):  # fmt: skip
    """`FINISH(part, ready, tensors, first row, first column, M, N)` reads the part after `wait(*ready)`.

    The registers hold twelve warps. With a LOADER, one does nothing but load, which is faster if two are enough to
    finish. Otherwise four finish, and the second group loads between its products.

    With C, the second operand is a block of B's rows, then one of C's, and so on in turn. With a RANK, which is a
    multiple of DEPTH, an adapter's product is added: U, V and W are its A, B and C. Beyond their ends all are zero.
    """
    lefts = buffers_for(A, _STAGES)
    if C is None:
        rights = buffers_for(B, _STAGES)
    else:
        rights = gl.allocate_shared_memory(B.dtype, [_STAGES, COLUMNS, DEPTH], B.layout)
    operands = (A, B, C), (U, V, W), (lefts, rights, barriers(_STAGES, 1), barriers(_STAGES, 2))
    parts = gl.allocate_shared_memory(A.dtype, [2, HEIGHT, WIDTH], A.layout)
    upper, lower = (parts.index(0), barriers(1, 1), barriers(1, 1)), (parts.index(1), barriers(1, 1), barriers(1, 1))
    if LOADER:
        gl.warp_specialize(
            [
                (_multiply, (operands, upper, M, N, K, RANK, 0, False)),
                (_multiply, (operands, lower, M, N, K, RANK, 1, False)),
                (_finish, (FINISH, tensors, (upper, lower), M, N, K)),
                (_load_all, (operands, M, N, K, RANK)),
            ],
            worker_num_warps=[4, 2, 1],
            worker_num_regs=[192, 120, 120],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (operands, upper, M, N, K, RANK, 0, False)),
                (_multiply, (operands, lower, M, N, K, RANK, 1, True)),
                (_finish, (FINISH, tensors, (upper, lower), M, N, K)),
            ],
            worker_num_warps=[4, 4],
            worker_num_regs=[192, 120],
        )
