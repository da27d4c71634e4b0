"""The forward pass. In each step a group starts the next tile's scores and this tile's weighted values, and works out
the next weights while those run. The groups take turns to start their products.

Softmax subtracts a number from each row's scores only to keep the exponentials in range, and any number near their
maximum serves. Finding the maximum in every step makes the pass 17% slower with heads of 64 or 128. So only a job's
first steps are *careful*: those with the mask, and one more, by which every query has seen a key. The rest keep the
number that those found, since bfloat16 has the range of float32. If a later score is higher by 44, the kernel raises a
flag. A second launch, which otherwise ends at once, then does everything again with care. In float16 every step is
careful.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma_wait

from layers._attention.hopper.over_keys import (
    allocate,
    arrived,
    hold_order,
    key_of,
    load_keys,
    load_values,
    masked_from,
    own_rows,
    release,
    steps_in,
    take,
)
from layers._attention.hopper.parts import (
    ROWS,
    chunks_of,
    hidden_zero,
    in_registers,
    scored,
    start_adding,
    start_products,
    store_chunks,
    zeros,
)
from layers._attention.triton_kernels.scoring import LOG2_E
from layers._kernels.gluon import barrier, barriers, buffers_for

_INF = gl.constexpr(float("inf"))
_SLACK = gl.constexpr(8.0)  # a careful step lets a weight reach 2⁸ before it rescales the row, as FlashAttention-4 does
_LARGEST_SUM = gl.constexpr(2.0**64)  # of a row's weights; it leaves as much range again for the values


@gluon.constexpr_function
def _turn_text(verb, part):
    """Hardware barriers 12 to 14, which Triton leaves free. One group waits at each, and the one before it arrives."""
    return f"bar.{verb} {12 + part}, 256; mov.u32 $0, 0;"


@gluon.jit
def _turn(VERB: gl.constexpr, PART: gl.constexpr):
    gl.inline_asm_elementwise(_turn_text(VERB, PART), "=r", [], gl.int32, False, 1)


@gluon.constexpr_function
def _rescale_text(n):
    """A thread's n values lie in two rows. Its warp skips the products if all of their factors are 1."""
    upper, lower = f"${2 * n}", f"${2 * n + 2}"
    products = "".join(f"mul.f32 ${i}, ${i}, {lower if i & 2 else upper};" for i in range(n))
    return (
        f"{{.reg .pred same; setp.eq.f32 same, {upper}, 1.0; setp.eq.and.f32 same, {lower}, 1.0, same;"
        f"vote.sync.all.pred same, same, -1; @same bra.uni done; {products} done:}}"
    )


@gluon.constexpr_function
def _rescale_operands(n):
    return ",".join(["=f"] * n + [str(i) for i in range(n)] + ["f"] * n)


@gluon.jit
def _column(x, tile):
    return gl.convert_layout(x, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _rescaled(out, decay):
    N: gl.constexpr = out.shape[1] // 2
    operands = out, _column(decay, out)
    return gl.inline_asm_elementwise(_rescale_text(N), _rescale_operands(N), operands, gl.float32, False, N)


@gluon.jit
def _by_thread(x):
    """[rows, n, 4, 2], where the third axis is the four threads that share a row."""
    return x.reshape([ROWS, x.shape[1] // 8, 4, 2])


@gluon.jit
def _weights(products, top, rule, key, MASKED: gl.constexpr, CAREFUL: gl.constexpr):
    """exp2(score - top), each thread's sum of them [rows, 4], and the `top` that it took."""
    lo, count, scale, softcap = rule
    x, unit = scored(products, scale, softcap)
    if MASKED:
        x = masked_from(x, key, lo, count)
    if CAREFUL:
        highest = gl.max(gl.max(gl.max(_by_thread(x), 1), 2), 1) * unit
        highest = gl.convert_layout(highest, top.type.layout, assert_trivial=True)
        top = gl.where(highest > top + _SLACK, highest, top)
    p = gl.exp2(x * unit - top[:, None])
    return p, gl.sum(gl.sum(_by_thread(p), 1), 2), top


@gluon.jit
def _paired(p, dtype: gl.constexpr):
    """int32, whose even columns hold two weights each. A loop would take any 16-bit tensor apart in every step."""
    TEXT: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $3, $2;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $3, $2;"
    return gl.inline_asm_elementwise(TEXT, "=r,=r,f,f", [p], gl.int32, False, 2)


@gluon.jit
def _start_values(out, pairs, values, step):
    v = arrived(values, step)[0]
    return start_adding(out, gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [pairs], v.dtype, True, 2), v)


@gluon.jit
def _step(state, fixed, key, MASKED: gl.constexpr, PART: gl.constexpr, C: gl.constexpr):
    step, out, pairs, top, total = state
    q, keys, values, rule = fixed
    CAREFUL: gl.constexpr = MASKED or q[0].dtype == gl.float16
    k = arrived(keys, step + 1)
    _turn("sync", PART)
    products = start_products(q, k)
    out = _start_values(out, pairs, values, step)
    _turn("arrive", (PART + 1) % C.groups)
    products = warpgroup_mma_wait(1, [products])
    release(keys, step + 1)
    p, sums, new = _weights(products, top, rule, key, MASKED, CAREFUL)
    if CAREFUL:
        decay = gl.exp2(top - new)
        total *= _column(decay, total)
    total += sums
    hold_order(values, step)
    out = warpgroup_mma_wait(0, [out])
    release(values, step)
    if CAREFUL:
        out = _rescaled(out, decay)
    return step + 1, out, _paired(p, q[0].dtype), new, total


@gluon.jit
def _compute(results, jobs, own, keys, values, mask, H, scale, softcap, PART: gl.constexpr, C: gl.constexpr):
    Out, Lse, Overflowed = results
    qs, _, loaded, read = own
    T = mask[3]
    if C.groups == PART + 1:
        _turn("arrive", 0)
    number, step = gl.to_tensor(0), gl.to_tensor(0)
    b, h, i, walk = take(jobs, number)
    while steps_in(walk) > 0:
        first_query = i + PART * ROWS // C.pack
        heads, queries, lo, count = own_rows(mask, b, h, first_query, C)
        q, rule = chunks_of(qs, PART + hidden_zero(number), C.chunks), (lo, count, scale, softcap)
        mbarrier.wait(loaded.index(PART), number & 1)
        if C.held:
            q = in_registers(q, C.keys)
            fence_async_shared()  # the next job's q may now be loaded
            barrier()
            mbarrier.arrive(read.index(PART))
        products = warpgroup_mma_wait(0, [start_products(q, arrived(keys, step))])
        release(keys, step)
        lowest = gl.full([ROWS], -3e38, gl.float32, lo.type.layout)  # finite, or a row with no key would give inf - inf
        p, total, top = _weights(products, lowest, rule, key_of(walk, 0, C), True, True)

        state, fixed = (step, zeros(values[0].shape[4]), _paired(p, qs.dtype), top, total), (q, keys, values, rule)
        careful = gl.minimum(walk[3] + 1, steps_in(walk))
        for n in range(1, careful):
            state = _step(state, fixed, key_of(walk, n, C), True, PART, C)
        for _n in range(careful, steps_in(walk)):
            state = _step(state, fixed, 0, False, PART, C)
        step, out, pairs, top, total = state
        if not C.held:
            mbarrier.arrive(read.index(PART))

        started = _start_values(out, pairs, values, step)
        sums = gl.convert_layout(gl.sum(total, 1), top.type.layout, assert_trivial=True)
        blind = (count == 0) | (sums == 0)
        lse = gl.where(blind, -_INF, (top + gl.log2(sums)) * (1 / LOG2_E))
        gl.store(Lse + (b.to(gl.int64) * H + heads) * T + queries, lse, queries < T)
        gl.store(Overflowed + gl.zeros_like(queries), 1, (count > 0) & (sums > _LARGEST_SUM))
        out = warpgroup_mma_wait(0, [started])
        release(values, step)
        out = gl.where(_column(blind, out), 0.0, out * _column(1 / sums, out))
        store_chunks(Out, (out,), 1.0, (b, h, first_query, T, H), C.value_size, C.pack)
        number, step = number + 1, step + 1
        b, h, i, walk = take(jobs, number)


@gluon.jit(do_not_specialize=["again", "B", "T", "H", "share", "group", "band"])
def attend(Q, K, V, Out, Lse, Lo, Hi, Counts, again, scale, softcap, B, T, H, share, group, band, C: gl.constexpr):
    """`Counts` starts as three zeros: the jobs claimed in each launch, and the flag. `again` is 1 in the second."""
    jobs, keys, values = allocate(K, V, C)
    qs = buffers_for(Q, C.groups * C.chunks)
    own = qs, qs, barriers(C.groups, 1), barriers(C.groups, 1)
    results, mask, sizes = (Out, Lse, Counts + 2), (Lo, Hi, share, T), (B, T, H, group, band)
    Claimed, wanted = Counts + again, gl.load(Counts + 2, again == 1, 1) == 1
    if C.groups == 2:
        gl.warp_specialize(
            [
                (_compute, (results, jobs, own, keys, values, mask, H, scale, softcap, 0, C)),
                (_compute, (results, jobs, own, keys, values, mask, H, scale, softcap, 1, C)),
                (load_keys, (Q, None, K, jobs, own, keys, mask, Claimed, wanted, again == 1, sizes, C)),
                (load_values, (V, jobs, values, group, C)),
            ],
            worker_num_warps=[4, 1, 1],
            worker_num_regs=[240, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_compute, (results, jobs, own, keys, values, mask, H, scale, softcap, 0, C)),
                (_compute, (results, jobs, own, keys, values, mask, H, scale, softcap, 1, C)),
                (_compute, (results, jobs, own, keys, values, mask, H, scale, softcap, 2, C)),
                (load_keys, (Q, None, K, jobs, own, keys, mask, Claimed, wanted, again == 1, sizes, C)),
                (load_values, (V, jobs, values, group, C)),
            ],
            worker_num_warps=[4, 4, 1, 1],
            worker_num_regs=[160, 160, 32, 32],
        )
