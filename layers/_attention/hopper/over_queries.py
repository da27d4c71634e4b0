"""What the kernels share that own one tile of keys, and take a *step* for each tile of queries, of each head, that
sees them. Tiles here have keys along their rows. `C` is a `tuning.OverQueries`.

A key head counts as `splits` heads, each with `group` of its query heads and with a dk and dv of its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma

from layers._attention.hopper.parts import (
    ROWS,
    chunks_of,
    in_bands,
    load_chunks,
    masked,
    operand_layout,
    scored,
    start_products,
    zeros,
)
from layers._attention.hopper.staging import OFFSETS
from layers._attention.triton_kernels.schedule import count_walks, load_walk, longest_walk, step_of, tile_in_turn
from layers._kernels.gluon import barriers, buffers_for, load_async, of_step, slot_of, wait

# Long walks share their queries through the L2 cache only if few heads are in progress. Short ones need many, or the
# last programs would run alone. A band's heads times the longest walk's tokens is at most this, measured on an H100.
_BAND = gl.constexpr(40960)


@gluon.jit
def begin(inputs, Walks, sizes, C: gl.constexpr):
    """Find this program's keys, and start to load them. Gives:

    place    (b, key head, first key, S, key heads)
    own      (buffers of k, of v, the barrier for both)
    stream   (buffers for each step, barriers that say they are loaded, barriers that say they have been read)
    route    what `walk` needs
    loading  what `load_step` needs
    """
    Q, K, V, DOut, Offsets, Notes, Spans = inputs
    B, T, S, H, share, group, splits = sizes
    key_heads, columns, tiles = H // group, gl.cdiv(S, C.keys), gl.cdiv(T, C.queries)
    band, longest = 1, longest_walk(Walks)
    while (band < B * key_heads) & (longest <= _BAND // (2 * band)):
        band *= 2
    unit, turn = in_bands(gl.program_id(0), B * key_heads, gl.minimum(band, B * key_heads), columns)
    b, g = unit // key_heads, unit % key_heads
    tile = tile_in_turn(Walks, b // share * columns + turn)

    ks, vs, started = buffers_for(K, C.chunks), buffers_for(V, 1), barriers(1, 1).index(0)
    qs, douts = buffers_for(Q, C.stages * C.chunks), buffers_for(DOut, C.stages)
    offsets, spans = buffers_for(Offsets, C.stages), buffers_for(Spans, C.stages)
    notes = spans if Notes is None else buffers_for(Notes, C.stages)
    stream = (qs, douts, offsets, notes, spans), barriers(C.stages, 1), barriers(C.stages, 2)
    mbarrier.expect(started, C.chunks * K.block_type.nbytes + V.block_type.nbytes)
    load_chunks(K, b, g // splits, tile * C.keys, started, ks, 0, C.chunks)
    load_chunks(V, b, g // splits, tile * C.keys, started, vs, 0, 1)
    route = Walks, b // share * columns + tile, group, (b * H + g * group) * tiles, tiles
    return (b, g, tile * C.keys, S, key_heads), (ks, vs, started), stream, route, (stream, b, g * group, tiles)


@gluon.jit
def walk(STEP: gl.constexpr, state, fixed, route, PART: gl.constexpr, C: gl.constexpr):
    """Every warp takes the same steps, as `state = STEP(state, fixed, at, ...)`.

    `at` is the tile of queries, the head within the group, and that tile's number in [B, H, tiles]. One head is
    finished before the next, which keeps neighbouring programs close enough to share what they read.
    """
    Walks, column, group, first, tiles = route
    for w in range(count_walks(Walks, column)):
        run = load_walk(Walks, column, w)
        for head in range(group):
            for MASKED in gl.static_range(2):
                for n in range(run[2 + MASKED]):
                    tile = step_of(run, n, MASKED, C.queries) // C.queries
                    state = STEP(state, fixed, (tile, head, first + head * tiles + tile), MASKED, PART, C)
    return state


@gluon.jit
def copy(STEP: gl.constexpr, fixed, route, PART: gl.constexpr, C: gl.constexpr):
    """The job of a warp whose only state is the number of its step."""
    walk(STEP, gl.to_tensor(0), fixed, route, PART, C)


@gluon.jit
def load_step(step, fixed, at, MASKED: gl.constexpr, PART: gl.constexpr, C: gl.constexpr):
    Q, _, _, DOut, Offsets, Notes, Spans = fixed[0]
    stream, b, first_head, tiles = fixed[1]
    buffers, loaded, read = stream
    qs, douts, offsets, notes, spans = buffers
    tile, head, number = at
    slot, arrival = slot_of(loaded, step), of_step(loaded, step)
    SMALL: gl.constexpr = MASKED * Spans.block_type.nbytes + (0 if Notes is None else Notes.block_type.nbytes)
    wait(read, step - C.stages)
    mbarrier.expect(
        arrival, C.chunks * Q.block_type.nbytes + DOut.block_type.nbytes + Offsets.block_type.nbytes + SMALL
    )
    load_chunks(Q, b, first_head + head, tile * C.queries, arrival, qs, slot, C.chunks)
    load_chunks(DOut, b, first_head + head, tile * C.queries, arrival, douts, slot, 1)
    load_async(Offsets, [number * C.queries, 0], arrival, offsets.index(slot))
    if Notes is not None:
        load_async(Notes, [number * 2 * C.queries], arrival, notes.index(slot))
    if MASKED:
        load_async(Spans, [(b * tiles + tile) * 2 * C.queries], arrival, spans.index(slot))
    return step + 1


@gluon.jit
def arrived(stream, step, C: gl.constexpr):
    """Wait for a step's tiles, and give (chunks of q, of dout, offsets, notes, spans)."""
    qs, douts, offsets, notes, spans = stream[0]
    slot = slot_of(stream[1], step)
    wait(stream[1], step)
    q, dout = chunks_of(qs, slot, C.chunks), chunks_of(douts, slot, 1)
    return q, dout, offsets.index(slot), notes.index(slot), spans.index(slot)


@gluon.jit
def release(stream, step):
    mbarrier.arrive(of_step(stream[2], step))


@gluon.jit
def _start_with_offsets(a, b, offsets, HALF: gl.constexpr):
    """Start a @ b.T, plus the sum of one half of each query's offsets."""
    OPERAND: gl.constexpr = operand_layout(offsets.shape[0])
    columns = gl.arange(0, OFFSETS, gl.SliceLayout(0, OPERAND))[None, :]
    ones = gl.where(columns // 8 == HALF, gl.full([ROWS, OFFSETS], 1, gl.bfloat16, OPERAND), 0).to(gl.bfloat16)
    total = warpgroup_mma(ones, offsets.permute([1, 0]), zeros(offsets.shape[0]), use_acc=False, is_async=True)
    for n in gl.static_range(len(a)):
        total = warpgroup_mma(a[n], b[n].permute([1, 0]), total, is_async=True)
    return total


@gluon.jit
def start_scores(k, tiles, softcap):
    """k @ q.T - lse / scale. With a cap, the lse has to wait until after the tanh."""
    return _start_with_offsets(k, tiles[0], tiles[2], 0) if softcap is None else start_products(k, tiles[0])


@gluon.jit
def start_cotangents(v, tiles):
    """v @ dout.T - delta, as two products in flight."""
    return _start_with_offsets(v, tiles[1], tiles[2], 1)


@gluon.jit
def weights(products, tiles, first_key, scale, softcap, MASKED: gl.constexpr):
    """The softmax's weights, and the same times the cap's derivative."""
    _, _, _, notes, spans = tiles
    QUERIES: gl.constexpr = products.shape[1]
    ROW: gl.constexpr = gl.SliceLayout(0, products.type.layout)
    x, unit = scored(products, scale, softcap)
    exponent = x * unit
    if softcap is not None:
        exponent -= notes.load(ROW)[None, :]
    if MASKED:
        keys = first_key + gl.arange(0, ROWS, gl.SliceLayout(1, products.type.layout))
        lo, count = spans.slice(0, QUERIES).load(ROW), spans.slice(QUERIES, QUERIES).load(ROW)
        exponent = masked(exponent, keys[:, None], lo[None, :], count[None, :])
    p = gl.exp2(exponent)
    return p, p if softcap is None else p * (1 - x * x)
