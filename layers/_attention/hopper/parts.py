"""What a group of warps does to its 64 rows, in every kernel.

q and k lie in shared memory in *chunks* of columns. Each is a power of two wide, so a head of 192 needs no padding.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from layers._attention.triton_kernels.scoring import LOG2_E
from layers._kernels.gluon import load_async

ROWS = gl.constexpr(64)
# x where `scoring.within`, else -inf. Given the three operations apart, the compiler spills the comparisons' results.
_MASK = gl.constexpr(
    "{.reg .pred seen; .reg .u32 at; sub.u32 at, $2, $3; setp.lt.u32 seen, at, $4; selp.f32 $0, $1, 0fFF800000, seen;}"
)


@gluon.constexpr_function
def product_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns):
    """Of the first operand, in registers, of a product with so many columns."""
    return gl.DotOperandLayout(0, product_layout(columns), 2)


@gluon.constexpr_function
def _store_layout(columns):
    """A product's layout after neighbouring threads swap values, so that four of them store 32 bytes in a row."""
    registers = [[0, 1], [0, 2], [8, 0]] + [[0, 1 << n] for n in range(4, columns.bit_length() - 1)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def in_bands(work, units, band, each):
    """(unit, n), where every unit has `each` pieces of work. The units of a band take turns, and then the next band's.

    A unit is one key head of one row. The fewer are in progress, the more of what they read is in the L2 cache.
    Bands are counted from the end, where a short one would have too little work to run beside its longest pieces.
    """
    left = units * each - 1 - work
    first = left // (band * each) * band
    within, height = left - first * each, gl.minimum(units - first, band)
    return first + within % height, each - 1 - within // height


@gluon.jit
def matrix(tile):
    """[1, heads, tokens, columns] -> [heads * tokens, columns]"""
    return tile.reshape([tile.shape[1] * tile.shape[2], tile.shape[3]])


@gluon.jit
def load_chunks(Source, b, h, token, arrival, buffers, slot, CHUNKS: gl.constexpr):
    for n in gl.static_range(CHUNKS):
        load_async(Source, [b, h, token, n * Source.block_shape[3]], arrival, buffers.index(slot * CHUNKS + n))


@gluon.jit
def chunks_of(buffers, slot, CHUNKS: gl.constexpr):
    chunks = ()  # type: tuple
    for n in gl.static_range(CHUNKS):
        chunks += (matrix(buffers.index(slot * CHUNKS + n)),)
    return chunks


@gluon.jit
def in_registers(chunks, COLUMNS: gl.constexpr):
    """As the first operand of products with so many columns, which then read less from shared memory."""
    loaded = ()  # type: tuple
    for n in gl.static_range(len(chunks)):
        loaded += (chunks[n].load(operand_layout(COLUMNS)),)
    return loaded


@gluon.jit
def hidden_zero(step):
    """Were the index of a buffer known to be constant, every address in it would be held in a register."""
    return step >> 31


@gluon.jit
def zeros(COLUMNS: gl.constexpr):
    return gl.zeros([ROWS, COLUMNS], gl.float32, product_layout(COLUMNS))


@gluon.jit
def zero_chunks(COLUMNS: gl.constexpr, CHUNKS: gl.constexpr):
    chunks = ()  # type: tuple
    for _ in gl.static_range(CHUNKS):
        chunks += (zeros(COLUMNS),)
    return chunks


@gluon.jit
def start_products(a, b):
    """Start a @ b.T, of two tuples of chunks."""
    total = zeros(b[0].shape[0])
    for n in gl.static_range(len(a)):
        total = warpgroup_mma(a[n], b[n].permute([1, 0]), total, use_acc=n > 0, is_async=True)
    return total


@gluon.jit
def start_adding(total, a, b):
    """Start total + a @ b, with `a` in registers."""
    return warpgroup_mma(gl.convert_layout(a, operand_layout(b.shape[1]), assert_trivial=True), b, total, is_async=True)


@gluon.jit
def add_products(totals, a, b):
    """totals + a @ b, where `totals` and `b` are tuples of chunks."""
    started = ()  # type: tuple
    done = ()  # type: tuple
    for n in gl.static_range(len(b)):
        started += (start_adding(totals[n], a, b[n]),)
    for n in gl.static_range(len(b)):
        done += (warpgroup_mma_wait(0, [started[n]]),)
    return done


@gluon.jit
def scored(products, scale, softcap):
    """(x, unit): the scores in base 2 are x * unit. With a cap, x is the tanh.

    The GPU's own tanh is one instruction. Its error is lost in the rounding of the weights to half precision.
    """
    x, unit = products, scale * LOG2_E
    if softcap is not None:
        x = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x * (scale / softcap)], gl.float32, True, 1)
        unit = softcap * LOG2_E
    return x, unit


@gluon.jit
def masked(x, keys, lo, count):
    return gl.inline_asm_elementwise(_MASK, "=f,f,r,r,r", [x, keys, lo, count], gl.float32, True, 1)


@gluon.jit
def in_register_order(x):
    """[64, 64] -> [4096], so that each thread stores 16 bytes beside its neighbour's, with no conflict of banks."""
    return x.reshape([4, 2, 8, 8, 4, 2]).permute([0, 3, 2, 4, 1, 5]).reshape([ROWS * ROWS])


@gluon.jit
def load_in_register_order(buffer):
    x = buffer.load(in_register_order(zeros(ROWS)).type.layout)
    x = x.reshape([4, 8, 8, 4, 2, 2]).permute([0, 4, 2, 1, 3, 5]).reshape([ROWS, ROWS])
    return gl.convert_layout(x, product_layout(ROWS), assert_trivial=True)


@gluon.jit
def store_chunks(X, chunks, factor, place, SIZE: gl.constexpr, PACK: gl.constexpr):
    """chunks * factor, into contiguous [B, length, heads, SIZE]. Their rows are the same tokens of PACK heads."""
    b, h, token, length, heads = place
    WIDTH: gl.constexpr = chunks[0].shape[1]
    LAYOUT: gl.constexpr = _store_layout(WIDTH)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    tokens = token + rows % (ROWS // PACK)
    X += ((b.to(gl.int64) * length + tokens) * heads + h + rows // (ROWS // PACK)) * SIZE
    for n in gl.static_range(len(chunks)):
        columns = n * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
        tile = gl.convert_layout((chunks[n] * factor).to(X.dtype.element_ty), LAYOUT)
        gl.store(X + columns, tile, (tokens < length) & (columns < SIZE))
