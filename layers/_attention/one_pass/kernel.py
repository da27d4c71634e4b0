"""A program owns one tile of keys, and takes a *step* for each tile of queries, of each head, that sees them.

Its warps have separate jobs, and meet only at barriers in shared memory. One loads. Two groups of four take half of the
keys each, and go at their own pace, so that one's exponentials overlap the other's products. dq needs the score
gradients of both halves, so each group makes half of its rows a step later, and another warp adds those to memory.

Tiles have keys along their rows. Buffers come in pairs, and step n uses buffer n % 2.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from layers._attention.one_pass.staging import HALF, OFFSETS, SIZE, SUM_ROWS, TILE
from layers._attention.triton_kernels.schedule import count_walks, load_walk, step_of
from layers._attention.triton_kernels.scoring import LOG2_E
from layers._gluon import add_async, barrier, barriers, buffers_for, load_async, wait

_WIDE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE.value, 16]))  # of [HALF, TILE]
_NARROW = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SIZE.value, 16]))  # of [HALF, SIZE]
# x where `scoring.within`, else -inf. Given the three operations apart, the compiler spills the comparisons' results.
_MASK = gl.constexpr(
    "{.reg .pred seen; .reg .u32 at; sub.u32 at, $2, $3; setp.lt.u32 seen, at, $4; selp.f32 $0, $1, 0fFF800000, seen;}"
)


@gluon.jit
def _matrix(tile):
    return tile.reshape([TILE, SIZE])


@gluon.jit
def _walk(STEP: gl.constexpr, state, fixed, Walks, column, group, PART: gl.constexpr):
    """Every job takes the same steps, as `state = STEP(state, fixed, query tile, head of the group, ...)`."""
    for w in range(count_walks(Walks, column)):
        walk = load_walk(Walks, column, w)
        for MASKED in gl.static_range(2):
            for n in range(walk[2 + MASKED] * group):
                state = STEP(state, fixed, step_of(walk, n // group, MASKED, TILE) // TILE, n % group, MASKED, PART)
    return state


@gluon.jit
def _load_step(step, fixed, tile, head, MASKED: gl.constexpr, PART: gl.constexpr):
    Q, DOut, Offsets, Spans, buffers, loaded, read, b, first_head, first_tile, tiles = fixed
    qs, douts, offsets, spans = buffers
    slot = step & 1
    arrival = loaded.index(slot)
    wait(read, step - 2)
    mbarrier.expect(arrival, 2 * Q.block_type.nbytes + Offsets.block_type.nbytes + MASKED * Spans.block_type.nbytes)
    load_async(Q, [b, first_head + head, tile * TILE, 0], arrival, qs.index(slot))
    load_async(DOut, [b, first_head + head, tile * TILE, 0], arrival, douts.index(slot))
    load_async(Offsets, [(first_tile + head * tiles + tile) * TILE, 0], arrival, offsets.index(slot))
    if MASKED:
        load_async(Spans, [(b * tiles + tile) * 2 * TILE], arrival, spans.index(slot))
    return step + 1


@gluon.jit
def _add_step(step, fixed, tile, head, MASKED: gl.constexpr, PART: gl.constexpr):
    Sums, dqs, made, added, first_tile, tiles = fixed
    mbarrier.wait(made.index(PART), step & 1)
    add_async(Sums, [((first_tile + head * tiles + tile) * 2 + PART) * SUM_ROWS, 0], dqs.index(PART))
    tma.store_wait(0)
    mbarrier.arrive(added.index(PART))
    return step + 1


@gluon.jit
def _copy(STEP: gl.constexpr, fixed, Walks, column, group, PART: gl.constexpr):
    _walk(STEP, gl.to_tensor(0), fixed, Walks, column, group, PART)


@gluon.jit
def _offset_product(a, b, offsets, FIRST: gl.constexpr):
    """Start a @ b.T, plus the sum of eight columns of each query's offsets."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, _WIDE, 2)
    columns = gl.arange(0, OFFSETS, gl.SliceLayout(0, OPERAND))[None, :]
    ones = gl.where(columns // 8 == FIRST // 8, gl.full([HALF, OFFSETS], 1, gl.bfloat16, OPERAND), 0).to(gl.bfloat16)
    unset = gl.zeros([HALF, TILE], gl.float32, _WIDE)
    total = warpgroup_mma(ones, offsets.permute([1, 0]), unset, use_acc=False, is_async=True)
    return warpgroup_mma(a, b.permute([1, 0]), total, is_async=True)


@gluon.jit
def _accumulate(total, a, b):
    a = gl.convert_layout(a, gl.DotOperandLayout(0, _NARROW, 2), assert_trivial=True)
    return warpgroup_mma(a, b, total, is_async=True)


@gluon.jit
def _start_dq(dscores, k, written, step, PART: gl.constexpr):
    wait(written, step)
    own, unset = dscores.index(step & 1).slice(HALF * PART, HALF, 1), gl.zeros([HALF, SIZE], gl.float32, _NARROW)
    return warpgroup_mma(own.permute([1, 0]), _matrix(k), unset, use_acc=False, is_async=True)


@gluon.jit
def _stage_dq(dq, dqs, added, step, PART: gl.constexpr):
    """In the order of the registers: each thread stores 16 bytes beside its neighbour's, with no conflict of banks."""
    mbarrier.wait(added.index(PART), step & 1 ^ 1, step >= 0)
    dqs.index(PART).store(dq.reshape([4, 2, 8, 8, 4, 2]).permute([0, 3, 2, 4, 1, 5]).reshape(dqs.index(PART).shape))
    fence_async_shared()


@gluon.jit
def _compute_step(state, fixed, tile, head, MASKED: gl.constexpr, PART: gl.constexpr):
    step, dk, dv = state
    kv, dscores, dqs, buffers, signals, first_key, scale = fixed
    qs, douts, offsets, spans = buffers
    loaded, read, written, used, made, added = signals
    slot, zero = step & 1, step >> 31  # were it known to be 0, all addresses in k and v would be held in registers
    k, v = kv.index(zero), kv.index(zero + 1)
    q, dout = _matrix(qs.index(slot)), _matrix(douts.index(slot))
    wait(loaded, step)
    x = _offset_product(_matrix(k).slice(HALF * PART, HALF), q, offsets.index(slot), 0)
    dp = _offset_product(_matrix(v).slice(HALF * PART, HALF), dout, offsets.index(slot), 8)
    x = warpgroup_mma_wait(2, [x])
    if MASKED:
        keys = (first_key + HALF * PART + gl.arange(0, HALF, gl.SliceLayout(1, _WIDE)))[:, None]
        lo = spans.index(slot).slice(0, TILE).load(gl.SliceLayout(0, _WIDE))[None, :]
        count = spans.index(slot).slice(TILE, TILE).load(gl.SliceLayout(0, _WIDE))[None, :]
        x = gl.inline_asm_elementwise(_MASK, "=f,f,r,r,r", [x, keys, lo, count], gl.float32, True, 1)
    p = gl.exp2(x * (scale * LOG2_E))
    wait(used, step - 2)
    ds = (p * warpgroup_mma_wait(0, [dp])).to(q.dtype)
    dscores.index(slot).slice(HALF * PART, HALF).store(ds)
    dq = _start_dq(dscores, k, written, step - 1, PART)  # in the first step it is of nothing, and is dropped
    dv, dk = _accumulate(dv, p.to(q.dtype), dout), _accumulate(dk, ds, q)
    _stage_dq(warpgroup_mma_wait(2, [dq]), dqs, added, step - 1, PART)
    dk, dv = warpgroup_mma_wait(0, [dk, dv])
    barrier()
    mbarrier.arrive(read.index(slot))
    mbarrier.arrive(written.index(slot))
    mbarrier.arrive(made.index(PART), pred=step > 0)
    mbarrier.arrive(used.index(slot ^ 1), pred=step > 0)
    return step + 1, dk, dv


@gluon.jit
def _compute(results, S, started, fixed, Walks, column, group, PART: gl.constexpr):
    kv, dscores, dqs, _, signals, first_key, scale = fixed
    _, _, written, _, made, added = signals
    zeros = gl.zeros([HALF, SIZE], gl.float32, _NARROW)
    mbarrier.wait(started, 0)
    steps, dk, dv = _walk(_compute_step, (gl.to_tensor(0), zeros, zeros), fixed, Walks, column, group, PART)
    if steps > 0:
        last = warpgroup_mma_wait(0, [_start_dq(dscores, kv.index(0), written, steps - 1, PART)])
        _stage_dq(last, dqs, added, steps - 1, PART)
        barrier()
        mbarrier.arrive(made.index(PART))

    DK, DV, per_token = results
    tokens = (first_key + HALF * PART + gl.arange(0, HALF, gl.SliceLayout(1, _NARROW)))[:, None]
    at = tokens.to(gl.int64) * per_token + gl.arange(0, SIZE, gl.SliceLayout(0, _NARROW))[None, :]
    gl.store(DK + at, (dk * scale).to(kv.dtype), tokens < S)
    gl.store(DV + at, dv.to(kv.dtype), tokens < S)


@gluon.jit(do_not_specialize=["T", "S", "H", "share", "group"])
def gradients(Q, K, V, DOut, Offsets, Spans, Sums, DK, DV, Walks, scale, T, S, H, share, group):
    program, key_heads, columns, tiles = gl.program_id(0), H // group, gl.cdiv(S, TILE), gl.cdiv(T, TILE)
    b, g, tile = program // key_heads // columns, program % key_heads, program // key_heads % columns
    column, first_key = b // share * columns + tile, tile * TILE

    dscores = gl.allocate_shared_memory(Q.dtype, [2, TILE, TILE], gl.NVMMASharedLayout(128, 16, 2))
    kv, dqs = buffers_for(K, 2), buffers_for(Sums, 2)
    buffers = buffers_for(Q, 2), buffers_for(DOut, 2), buffers_for(Offsets, 2), buffers_for(Spans, 2)
    started = barriers(1, 1).index(0)  # of `kv`
    loaded, read = barriers(2, 1), barriers(2, 2)  # of `buffers`
    written, used = barriers(2, 2), barriers(2, 2)  # of `dscores`
    made, added = barriers(2, 1), barriers(2, 1)  # of each group's `dqs`
    mbarrier.expect(started, 2 * K.block_type.nbytes)
    load_async(K, [b, g, first_key, 0], started, kv.index(0))
    load_async(V, [b, g, first_key, 0], started, kv.index(1))

    start = (b.to(gl.int64) * S * key_heads + g) * SIZE
    results, first_tile = (DK + start, DV + start, key_heads * SIZE), (b * H + g * group) * tiles
    computing = kv, dscores, dqs, buffers, (loaded, read, written, used, made, added), first_key, scale
    loading = Q, DOut, Offsets, Spans, buffers, loaded, read, b, g * group, first_tile, tiles
    adding = Sums, dqs, made, added, first_tile, tiles
    gl.warp_specialize(
        [
            (_compute, (results, S, started, computing, Walks, column, group, 0)),
            (_compute, (results, S, started, computing, Walks, column, group, 1)),
            (_copy, (gl.constexpr(_load_step), loading, Walks, column, group, 0)),
            (_copy, (gl.constexpr(_add_step), adding, Walks, column, group, 0)),
            (_copy, (gl.constexpr(_add_step), adding, Walks, column, group, 1)),
        ],
        worker_num_warps=[4, 1, 1, 1],
        worker_num_regs=[240, 24, 24, 24],
    )
