"""The gradients in two passes, with no atomics.

At d = 256 the registers hold dk and dv of only 64 keys, so one pass would add twice as many bytes to dq for each
product as it does at 128. In `key_gradients` both groups have the same keys: one makes the weights and dv, and hands
the weights to the other, which makes dk. `query_gradient` is laid out like the forward pass.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma_wait

from layers._attention.hopper import over_keys, over_queries
from layers._attention.hopper.parts import (
    ROWS,
    add_products,
    chunks_of,
    hidden_zero,
    in_register_order,
    in_registers,
    load_in_register_order,
    scored,
    start_products,
    store_chunks,
    zero_chunks,
)
from layers._kernels.gluon import barrier, barriers, buffers_for, of_step, wait


@gluon.jit
def _value_step(state, fixed, at, MASKED: gl.constexpr, PART: gl.constexpr, C: gl.constexpr):
    step, dv = state
    ks, stream, handed, first_key, scale, softcap = fixed
    buffers, written, used = handed
    tiles = over_queries.arrived(stream, step, C)
    k = ks if C.held else chunks_of(ks, hidden_zero(step), C.chunks)
    x = over_queries.start_scores(k, tiles, softcap)
    p, slope = over_queries.weights(warpgroup_mma_wait(0, [x]), tiles, first_key, scale, softcap, MASKED)
    wait(used, step - C.handed)
    of_step(buffers, step).store(in_register_order(slope))
    barrier()
    mbarrier.arrive(of_step(written, step))
    dv = add_products(dv, p.to(k[0].dtype), tiles[1])
    over_queries.release(stream, step)
    return step + 1, dv


@gluon.jit
def _key_step(state, fixed, at, MASKED: gl.constexpr, PART: gl.constexpr, C: gl.constexpr):
    step, dk = state
    vs, stream, handed = fixed
    buffers, written, used = handed
    tiles = over_queries.arrived(stream, step, C)
    v = vs if C.held else chunks_of(vs, hidden_zero(step), 1)
    dp = over_queries.start_cotangents(v, tiles)
    wait(written, step)
    ds = load_in_register_order(of_step(buffers, step)) * warpgroup_mma_wait(0, [dp])
    barrier()
    mbarrier.arrive(of_step(used, step))
    dk = add_products(dk, ds.to(v[0].dtype), tiles[0])
    over_queries.release(stream, step)
    return step + 1, dk


@gluon.jit
def _values(DV, place, own, stream, handed, route, scale, softcap, C: gl.constexpr):
    ks, vs, started = own
    mbarrier.wait(started, 0)
    state = gl.to_tensor(0), zero_chunks(vs.shape[4], 1)
    k = in_registers(chunks_of(ks, 0, C.chunks), C.queries) if C.held else ks
    _, dv = over_queries.walk(_value_step, state, (k, stream, handed, place[2], scale, softcap), route, 0, C)
    store_chunks(DV, dv, 1.0, place, C.value_size, 1)


@gluon.jit
def _keys(DK, place, own, stream, handed, route, scale, C: gl.constexpr):
    ks, vs, started = own
    mbarrier.wait(started, 0)
    state = gl.to_tensor(0), zero_chunks(ks.shape[4], C.chunks)
    v = in_registers(chunks_of(vs, 0, 1), C.queries) if C.held else vs
    _, dk = over_queries.walk(_key_step, state, (v, stream, handed), route, 1, C)
    store_chunks(DK, dk, scale, place, C.size, 1)


@gluon.jit(do_not_specialize=["B", "T", "S", "H", "share", "group", "splits"])
def key_gradients(
    Q, K, V, DOut, Offsets, Notes, Spans, DK, DV, Walks, scale, softcap,
    B, T, S, H, share, group, splits, C: gl.constexpr,
):  # fmt: skip
    buffers = gl.allocate_shared_memory(gl.float32, [C.handed, ROWS * ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    handed, sizes = (buffers, barriers(C.handed, 1), barriers(C.handed, 1)), (B, T, S, H, share, group, splits)
    place, own, stream, route, loading = over_queries.begin((Q, K, V, DOut, Offsets, Notes, Spans), Walks, sizes, C)
    LOAD: gl.constexpr = over_queries.load_step
    gl.warp_specialize(
        [
            (_values, (DV, place, own, stream, handed, route, scale, softcap, C)),
            (_keys, (DK, place, own, stream, handed, route, scale, C)),
            (over_queries.copy, (LOAD, ((Q, K, V, DOut, Offsets, Notes, Spans), loading), route, 0, C)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


@gluon.jit
def _query_step(step, dq, fixed, rule, key, MASKED: gl.constexpr, PART: gl.constexpr, C: gl.constexpr):
    qs, dout, keys, values, lse, delta = fixed
    lo, count, scale, softcap = rule
    part, k = PART + hidden_zero(step), over_keys.arrived(keys, step)
    products = start_products(chunks_of(qs, part, C.chunks), k)
    dp = start_products(dout if C.held else chunks_of(dout, part, 1), over_keys.arrived(values, step))
    x, unit = scored(warpgroup_mma_wait(1, [products]), scale, softcap)
    exponent = x * unit - lse[:, None]
    if MASKED:
        exponent = over_keys.masked_from(exponent, key, lo, count)
    slope = gl.exp2(exponent) if softcap is None else gl.exp2(exponent) * (1 - x * x)
    over_keys.hold_order(keys, step)
    dp = warpgroup_mma_wait(0, [dp])
    over_keys.release(values, step)
    dq = add_products(dq, (slope * (dp - delta[:, None])).to(k[0].dtype), k)
    over_keys.release(keys, step)
    return step + 1, dq


@gluon.jit
def _queries(DQ, Notes, jobs, own, keys, values, mask, H, scale, softcap, PART: gl.constexpr, C: gl.constexpr):
    qs, douts, loaded, read = own
    T, number, step = mask[3], gl.to_tensor(0), gl.to_tensor(0)
    b, h, i, walk = over_keys.take(jobs, number)
    while over_keys.steps_in(walk) > 0:
        first_query = i + PART * ROWS // C.pack
        heads, queries, lo, count = over_keys.own_rows(mask, b, h, first_query, C)
        At = Notes + ((b.to(gl.int64) * H + heads) * gl.cdiv(T, ROWS) + queries // ROWS) * 2 * ROWS + queries % ROWS
        lse, delta = gl.load(At, queries < T, float("inf")), gl.load(At + ROWS, queries < T, 0.0)
        dq = zero_chunks(qs.shape[4], C.chunks)
        mbarrier.wait(loaded.index(PART), number & 1)
        dout = in_registers(chunks_of(douts, PART, 1), C.keys) if C.held else douts
        fixed = qs, dout, keys, values, lse, delta
        for n in range(walk[3]):
            key = over_keys.key_of(walk, n, C)
            step, dq = _query_step(step, dq, fixed, (lo, count, scale, softcap), key, True, PART, C)
        for _n in range(walk[2]):
            step, dq = _query_step(step, dq, fixed, (lo, count, scale, softcap), 0, False, PART, C)
        mbarrier.arrive(read.index(PART))
        store_chunks(DQ, dq, scale, (b, h, first_query, T, H), C.size, C.pack)
        number += 1
        b, h, i, walk = over_keys.take(jobs, number)


@gluon.jit(do_not_specialize=["B", "T", "H", "share", "group", "band"])
def query_gradient(
    Q, K, V, DOut, Notes, DQ, Lo, Hi, Claimed, scale, softcap, B, T, H, share, group, band, C: gl.constexpr
):  # fmt: skip
    jobs, keys, values = over_keys.allocate(K, V, C)
    own = buffers_for(Q, C.groups * C.chunks), buffers_for(DOut, C.groups), barriers(C.groups, 1), barriers(C.groups, 1)
    mask, sizes = (Lo, Hi, share, T), (B, T, H, group, band)
    gl.warp_specialize(
        [
            (_queries, (DQ, Notes, jobs, own, keys, values, mask, H, scale, softcap, 0, C)),
            (_queries, (DQ, Notes, jobs, own, keys, values, mask, H, scale, softcap, 1, C)),
            (over_keys.load_keys, (Q, DOut, K, jobs, own, keys, mask, Claimed, True, False, sizes, C)),
            (over_keys.load_values, (V, jobs, values, group, C)),
        ],
        worker_num_warps=[4, 1, 1],
        worker_num_regs=[240, 24, 24],
    )
