"""The GPU kernels against dense float64: on a GPU where there is one, and otherwise in Triton's interpreter."""

import json
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

import triton
import triton.language as tl

from layers._attention import cuda, triton_kernels
from layers._attention.scores import Dense, Scores
from layers._attention.triton_kernels import codegen, schedule, scoring, special, tile_table, tuning
from layers._core.torch import cudnn
from layers._head import ops as head
from layers._head.triton_softmax import losses_and_gradient_
from layers._kernels.casting import cast_into
from layers._kernels.triton import ceil_div
from layers._masks.predicate import OPS, evaluate

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
# Of the error's norm, relative to the result's. For the half dtypes it is two units of rounding.
TOLERANCE = {torch.float32: 2e-6, torch.float16: 2**-10, torch.bfloat16: 2**-7}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def ints(values):
    return torch.as_tensor(values).to(DEVICE, torch.int32)


def arange(*args):
    return ints(torch.arange(*args))


def inputs(T, S, *, batch=1, heads=2, key_heads=1, size=16, value_size=None, dtype=torch.float16):
    shapes = (T, heads, size), (S, key_heads, size), (S, key_heads, value_size or size)
    return [randn(batch, *shape, dtype=dtype) for shape in shapes]


def intervals(lo, hi, **options):
    lo, hi = torch.broadcast_tensors(torch.atleast_2d(ints(lo)), torch.atleast_2d(ints(hi)))
    return Scores(lo.contiguous(), hi.contiguous(), **{"scale": 0.25, **options})


def causal(T, **options):
    return intervals(0, arange(T) + 1, **options)


def dense_mask(scores, batch, heads, S):
    """bool [B, H, T, S]"""
    masks = []
    keys, h = arange(S), arange(heads)[:, None, None]
    for row in range(batch):

        def own(x, row=row):
            return x[row // (batch // len(x))]

        mask = (own(scores.lo)[:, None] <= keys) & (keys < own(scores.hi)[:, None])
        if scores.predicate is not None:
            at = own(scores.rows), h, own(scores.q_pos)[:, None], own(scores.k_pos)
            mask = mask & evaluate(scores.predicate, [own(table) for table in scores.tables], *at)
        masks.append(mask.expand(heads, -1, -1))
    return torch.stack(masks)


def reference(q, k, v, scores):
    batch, _, heads, _ = q.shape
    k, v = (x.repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    s = torch.einsum("bthd,bshd->bhts", q, k) * scores.scale
    if scores.softcap is not None:
        s = scores.softcap * torch.tanh(s / scores.softcap)
    if scores.slopes is not None:
        slopes, q_pos, k_pos = (
            x.repeat_interleave(batch // len(x), 0) for x in (scores.slopes, scores.q_pos, scores.k_pos)
        )
        s = s - slopes.double()[:, :, None, None] * (q_pos[:, None, :, None] - k_pos[:, None, None, :]).abs()
    mask = dense_mask(scores, batch, heads, k.shape[1])
    sees = mask.any(-1)
    s = s.masked_fill(~mask & sees[..., None], -math.inf)
    out = torch.einsum("bhts,bshd->bthd", s.softmax(-1) * mask, v)
    return out, s.logsumexp(-1).masked_fill(~sees, -math.inf)


def assert_close(got, want, dtype, name):
    assert got.shape == want.shape and got.is_contiguous(), name
    assert torch.equal(got == -math.inf, want == -math.inf), name
    got, want = (x.double().masked_fill(want == -math.inf, 0) for x in (got, want))
    # Where the true result cancels to nothing, the error is measured against entries of size 1.
    size = want.norm().item() if want.norm() > 1e-9 else want.numel() ** 0.5
    assert (got - want).norm().item() <= TOLERANCE[dtype] * size, name


def check(q, k, v, scores, *, dout=None, with_dlse=False, backend=triton_kernels, lse_dtype=torch.float32):
    out, lse = backend.forward(q, k, v, scores)
    dout = randn(*out.shape, dtype=q.dtype) if dout is None else dout
    dlse = randn(*lse.mT.shape).mT if with_dlse else None
    gradients = backend.backward(q, k, v, out, lse, dout, dlse, scores)

    exact, pull_back = torch.func.vjp(lambda *qkv: reference(*qkv, scores), q.double(), k.double(), v.double())
    exact_gradients = pull_back((dout.double(), (dlse if with_dlse else torch.zeros_like(lse)).double()))
    assert lse.dtype == torch.float32
    assert_close(lse, exact[1], lse_dtype, "lse")
    for name, got, want in zip(("out", "dq", "dk", "dv"), (out, *gradients), (exact[0], *exact_gradients), strict=True):
        assert got.dtype == q.dtype
        assert_close(got, want, q.dtype, name)


# Intervals


def documents(*lengths):
    """(lo, hi) of causal documents. A negative length is padding."""
    sizes = ints(lengths).abs()
    starts = ints(sizes.cumsum(0) - sizes).repeat_interleave(sizes)
    return starts, torch.where((ints(lengths) > 0).repeat_interleave(sizes), arange(len(starts)) + 1, 0)


MASKS = {
    "documents and padding": lambda: (330, documents(1, 20, -3, 280, 9, -17)),
    "window": lambda: (400, ((arange(400) - 270).clamp(min=0), arange(400) + 1)),
    "everything, whole tiles": lambda: (256, (0, [256] * 128)),
    "nothing": lambda: (70, (5, [5, 0] * 40)),
    "random": lambda: (150, torch.randint(151, (2, 100))),
    "gap between queries": lambda: (130, (0, [130] * 64 + [0] * 128 + [129] * 10)),
    "one query": lambda: (257, (0, [257])),
    "one key": lambda: (1, (0, [1, 0, 1])),
}


@pytest.mark.parametrize("name", MASKS)
def test_intervals(name):
    S, (lo, hi) = MASKS[name]()
    scores = intervals(lo, hi)
    check(*inputs(scores.lo.shape[1], S), scores)


def test_rows_of_the_batch_share_rows_of_the_mask():
    lo, hi = map(torch.stack, zip(documents(30, 10), documents(5, 25, -10), strict=True))
    check(*inputs(40, 40, batch=4), intervals(lo, hi))
    check(*inputs(40, 40, batch=2), Scores(lo[:1].expand(2, -1), hi, 0.25))


@pytest.mark.parametrize(
    ("size", "dtype", "heads", "key_heads"),
    [
        (20, torch.float32, 2, 2),
        (64, torch.bfloat16, 6, 2),
        (80, torch.float16, 1, 1),
        (96, torch.float32, 2, 1),
        (128, torch.bfloat16, 4, 1),
        (256, torch.float16, 1, 1),
        (256, torch.float32, 1, 1),
        (512, torch.float16, 2, 1),
    ],
    ids=str,
)
def test_heads_and_dtypes(size, dtype, heads, key_heads):
    T = 70 if DEVICE.type == "cpu" else 700
    check(*inputs(T, T, heads=heads, key_heads=key_heads, size=size, dtype=dtype), causal(T, scale=size**-0.5))


@pytest.mark.parametrize("size", [48, 128, 256, 512])
def test_the_path_for_gpus_without_a_copy_engine(size, monkeypatch):
    monkeypatch.setattr(tuning, "is_hopper", lambda device: False)
    check(*inputs(75, 75, batch=2, heads=1, size=size), causal(75, scale=size**-0.5))


def test_strided_inputs():
    q = randn(2, 2, 40, 16, dtype=torch.float16).transpose(1, 2)
    k = randn(1, 40, 1, 17, dtype=torch.float16)[..., 1:].expand(2, -1, -1, -1)
    v = randn(2, 40, 3, 32, dtype=torch.float16)[:, :, 1:2, 16:]
    check(q, k, v, causal(40), dout=randn(1, dtype=torch.float16).expand(q.shape))


@pytest.mark.parametrize(
    ("scale", "softcap", "alibi"), [(0.25, 1.5, False), (0.25, 1e4, True), (-0.25, None, False), (0.0, None, True)]
)
def test_scores(scale, softcap, alibi):
    scores = intervals(*documents(50, -4, 16), scale=scale, softcap=softcap)
    if alibi:
        positions = ints(torch.randperm(70))[None] + 10**6
        scores = replace(scores, slopes=randn(2, 2).abs() / 16, q_pos=positions, k_pos=positions + 3)
    check(*inputs(70, 70, batch=2, dtype=torch.float32), scores, with_dlse=True)


def test_blocks_of_one_softmax_add_up():
    """As in a ring: each block gets the whole softmax's out and lse, also in rows that it masks entirely."""
    q, k, v = inputs(100, 100, dtype=torch.float32)
    lo, hi = documents(30, 60, -10)
    out, lse = triton_kernels.forward(q, k, v, intervals(lo, hi))
    dout = randn(*q.shape)
    whole = triton_kernels.backward(q, k, v, out, lse, dout, None, intervals(lo, hi))
    parts = []
    for start in (0, 50):
        scores = intervals((lo - start).clamp(0, 50), (hi - start).clamp(0, 50))
        block = k[:, start : start + 50], v[:, start : start + 50]
        parts.append(triton_kernels.backward(q, *block, out, lse, dout, None, scores))
    dq, dk, dv = zip(*parts, strict=True)
    for got, want in zip((sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)), whole, strict=True):
        assert_close(got, want, torch.float32, "sum of blocks")


@pytest.mark.parametrize(("T", "S"), [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(T, S):
    check(*inputs(T, S), intervals([0] * T, 0))


def test_unsupported_inputs_say_why():
    with pytest.raises(TypeError, match="float64"):
        triton_kernels.forward(*inputs(4, 4, dtype=torch.float64), causal(4))
    with pytest.raises(ValueError, match="up to 512"):
        triton_kernels.forward(*inputs(4, 4, size=528), causal(4))
    with pytest.raises(ValueError, match=r"up to 256 in torch\.float32"):
        triton_kernels.forward(*inputs(4, 4, value_size=272, dtype=torch.float32), causal(4))


def walks_of_first_keys(hi):
    walks = schedule.query_walks(scoring.make_rule(intervals(0, hi), 1), 64, 64, 64)[0, 0].tolist()
    return walks[1 : 1 + walks[0][0]]


def test_keys_skip_the_queries_that_do_not_see_them():
    hi = ints([0, 10, 64, 64, 10, 0, 0, 64]).repeat_interleave(64)
    assert walks_of_first_keys(hi) == [[64, 1, 2, 2], [448, 0, 1, 0]]


@pytest.mark.parametrize(
    "sizes", [(100, 400, 30, -70, 230), pytest.param((500, 2100, 30, -70, 1700), marks=pytest.mark.slow)]
)
def test_tiles_of_keys_are_ordered_by_documents_with_the_longest_first(sizes):
    """The longer row has more tiles than the kernel ranks, or compares with, at once."""
    length = sum(map(abs, sizes))
    rows, columns = ceil_div(length, 64), ceil_div(length, 16)
    lo, hi = (torch.stack([ints(x) for x in each]) for each in zip(documents(*sizes), documents(length), strict=True))
    rule = scoring.make_rule(intervals(lo, hi), 2)
    walks = schedule.query_walks(rule, length, 64, 16, ranked=True)
    for row, order in enumerate(walks[:, :, 0, 3].tolist()):
        seen = (arange(columns * 16) >= lo[row, :, None]) & (arange(columns * 16) < hi[row, :, None])
        tiles = torch.nn.functional.pad(seen, (0, 0, 0, -length % 64)).view(rows, 64, columns, 16).any(3).any(1)
        steps, ends = tiles.sum(0), (tiles * (arange(rows)[:, None] + 1)).amax(0)
        assert order == sorted(range(columns), key=lambda tile: -int(steps[ends == ends[tile]].max()))
    assert walks[0, 0, 0, 3] == sizes[0] // 16
    assert schedule.query_walks(rule, length, 64, 16)[:, :, 0, 3].tolist() == [list(range(columns))] * 2


def test_the_last_walk_takes_all_the_runs_that_are_left():
    limit = schedule.MAX_WALKS.value
    walks = walks_of_first_keys(ints([10, 0] * (limit + 2)).repeat_interleave(64))
    assert [(start // 64, full + partial) for start, _, full, partial in walks] == [
        *((2 * n, 1) for n in range(limit - 1)),
        (2 * (limit - 1), 5),
    ]


# Predicates


def program(expression):
    """From nested (op, dtype, *operands). A string is an index, and a bare integer an int64 constant."""
    lines = []

    def add(node):
        if isinstance(node, str):
            line = [node, "int64"]
        elif isinstance(node, int):
            line = ["const", "int64", node]
        else:
            literal = 3 if node[0] in ("const", "load") else 2
            line = [*node[:literal], *map(add, node[literal:])]
        lines.append(line)
        return len(lines) - 1

    add(expression)
    return json.dumps(lines)


def with_predicate(scores, expression, S, tables=(), batch=1):
    positions = {"q_pos": arange(scores.lo.shape[1])[None], "k_pos": arange(S)[None]}
    return replace(scores, predicate=program(expression), rows=arange(batch), tables=tables, **positions)


DISTANCE = ("sub", "int64", "q", "k")
NEAR_OR_FIRST = ("bitwise_or", "bool", ("lt", "bool", DISTANCE, 260), ("lt", "bool", "k", 4))


def test_predicate_with_empty_full_and_partial_tiles():
    scores = with_predicate(causal(400), NEAR_OR_FIRST, 400)
    check(*inputs(400, 400), scores)


def test_predicate_of_row_head_and_tables():
    ids = torch.randint(3, (2, 140), device=DEVICE)
    reach = ints([[[0, 200], [9, 30]]])  # the first head of the first row sees nothing
    same = ("eq", "bool", ("load", "int64", 0, "q"), ("load", "int64", 0, "k"))
    near = ("lt", "bool", ("abs", "int64", DISTANCE), ("cast", "int64", ("load", "int32", 1, "b", "h")))
    scores = with_predicate(intervals(0, [140] * 50), ("bitwise_and", "bool", same, near), 140, (ids, reach), batch=2)
    check(*inputs(50, 140, batch=2), scores, with_dlse=True)


def test_predicate_that_reads_a_value_for_each_pair():
    """On a GPU, these look-ups outgrow shared memory at the tuned depth of the pipeline."""
    tables = tuple(torch.randint(4, (3, 1, 130, 130), device=DEVICE))
    both = ("add", "int64", ("load", "int64", 0, "q", "k"), ("load", "int64", 1, "k", "q"))
    differ = ("ne", "bool", both, ("load", "int64", 2, "q", "k"))
    check(*inputs(130, 130, heads=1, size=128), with_predicate(causal(130, scale=0.1), differ, 130, tables))


def test_the_table_leaves_only_the_tiles_that_the_mask_does():
    scores = with_predicate(causal(768), NEAR_OR_FIRST, 768)
    kinds = tile_table.classify(scoring.make_rule(scores, 1), 768, 1, codegen.generate(scores.predicate)).kinds
    tiles = dense_mask(scores, 1, 1, 768).view(6, 128, 6, 128)
    assert torch.equal(kinds[0].int(), tiles.any((1, 3)).int() + tiles.all((1, 3)).int())


def operation_cases():
    """Expressions that cover every operation on integers and floats, with negative and wide values."""
    a, b = ("sub", "int64", "q", 11), ("sub", "int64", ("mul", "int64", "k", 2), 15)  # b is odd, so never 0
    wide = ("mul", "int64", a, 2**31 + 5)
    on_floats = {"true_divide", "sqrt", "exp", "exp2", "log", "log2", "sin", "cos", "tanh", "sigmoid", "erf"}
    unary = {"neg", "abs", "sign", "bitwise_not", "floor", "ceil", "trunc", "round"} | on_floats - {"true_divide"}
    groups = {"int64": [], "int8": [], "float32": [], "float64": []}
    for dtype, cases in groups.items():
        x, y = ("cast", dtype, a), ("cast", dtype, b)
        if dtype.startswith("float"):
            x = ("mul", dtype, x, ("const", dtype, 0.25))
        for op in sorted(OPS.keys() - {"where", *special.CALLS}):  # test_elementwise.py has those, within their domains
            if op.startswith("bitwise") if dtype.startswith("float") else op in on_floats:
                continue
            result = "bool" if op in ("eq", "ne", "lt", "le", "gt", "ge") else dtype
            cases.append((op, result, x) if op in unary else (op, result, x, y))
    positive = ("gt", "bool", a, 0)
    groups["mixed"] = [
        *((op, "int64", x, y) for op in ("floor_divide", "remainder") for x, y in ((a, 4), (a, -4), (wide, b))),
        *((op, "bool", positive, ("lt", "bool", b, 0)) for op in ("add", "mul", "lt", "maximum", "bitwise_xor")),
        ("bitwise_not", "bool", positive),
        ("where", "int64", positive, wide, b),
        ("mul", "int64", ("mul", "int64", a, 2**20), ("mul", "int64", b, 2**20)),
        ("cast", "uint8", a),
        ("cast", "int32", wide),
        ("cast", "float16", ("mul", "int64", a, 1001)),
        ("cast", "int64", ("true_divide", "float32", a, b)),
        ("pow", "float32", ("cast", "float32", a), ("const", "float32", 2.0)),
        ("load", "int64", 0, b),
        ("load", "bool", 1, a, wide),
    ]
    return groups


@pytest.mark.parametrize("group", operation_cases())
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_generated_code_agrees_with_torch(group):
    """Each value is compared, inside the predicate, with a table of what torch makes of it on a CPU."""
    tables = [torch.arange(7) * 3, torch.rand(4, 3) < 0.5]
    at = torch.tensor(0), torch.tensor(0), torch.arange(24)[:, None], torch.arange(16)
    cases, agreements = operation_cases()[group], []
    for case in cases:
        tables.append(evaluate(program(case), tables, *at).expand(24, 16))
        dtype, want = case[1], ("load", case[1], len(tables) - 1, "q", "k")
        agrees = ("eq", "bool", case, want)
        if dtype in ("float32", "float64"):
            slack = ("mul", dtype, ("abs", dtype, want), ("const", dtype, 3e-7 if dtype == "float32" else 1e-13))
            close = ("le", "bool", ("abs", dtype, ("sub", dtype, case, want)), slack)
            both_nan = ("bitwise_and", "bool", ("ne", "bool", case, case), ("ne", "bool", want, want))
            agrees = ("bitwise_or", "bool", agrees, ("bitwise_or", "bool", close, both_nan))
        agreements.append(agrees)

    failed = [case[0] for case, ok in zip(cases, everywhere(agreements, tables), strict=True) if not ok]
    assert not failed


def everywhere(expressions, tables):
    """Whether each holds for all q < 24 and k < 16. They become the heads of one predicate, to compile once."""
    chosen = expressions[0]
    for n, expression in enumerate(expressions[1:], 1):
        chosen = ("where", "bool", ("eq", "bool", "h", n), expression, chosen)
    result = torch.zeros(64, 32, 16, dtype=torch.bool, device=DEVICE)
    arguments = tuple(codegen.table_argument(table.to(DEVICE)[None], 1) for table in tables)
    _tabulate[(1,)](result, arguments, *codegen.generate(program(chosen))[:3], 64 if DEVICE.type == "cpu" else 1)
    return result[: len(expressions), :24].all((1, 2)).tolist()


@triton.jit
def _tabulate(Result, tables, OF_QUERY: tl.constexpr, OF_KEY: tl.constexpr, OF_PAIR: tl.constexpr, HEADS: tl.constexpr):
    q, k, zero = tl.arange(0, 32)[None, :, None], tl.arange(0, 16)[None, None, :], tl.program_id(0)
    for first in range(0, 64, HEADS):
        h = first + tl.arange(0, HEADS)[:, None, None]
        words = OF_QUERY(zero, h, q, zero, tables), OF_KEY(zero, h, k, zero, tables)
        tl.store(Result + (h * 32 + q) * 16 + k, OF_PAIR(zero, h, words[0], words[1], zero, tables))


@pytest.mark.parametrize("size", [5, 80])
def test_merging_two_intervals(size):
    """Some queries see keys in both, in either or in neither, and some scores are far apart."""
    outs, lses = randn(2, 2, 70, 3, size, dtype=torch.float16), randn(2, 2, 3, 70) * 3
    lses[0, ..., ::3], lses[1, ..., ::4], lses[1, ..., 5], lses[1, ..., 7] = -math.inf, -math.inf, 500, -500
    outs *= lses.isfinite().mT[..., None]
    exact = (outs * lses.double().softmax(0).nan_to_num().mT[..., None]).sum(0)
    out, lse = triton_kernels.merge_(outs[0], lses[0], outs[1], lses[1])
    assert_close(out, exact, torch.float16, "out")
    assert_close(lse, lses.double().logsumexp(0), torch.float32, "lse")


# cuDNN


def dense_scores(dense, T, **options):
    hi = arange(T) - dense.first_query + 1 if dense.causal else dense.keys
    return intervals(0, torch.where(arange(T) >= dense.first_query, hi, 0), scale=0.125, dense=dense, **options)


@needs_gpu
@pytest.mark.parametrize("dense", [Dense(0, 2100, True), Dense(1050, 2100, False), Dense(0, 1050, False)], ids=str)
def test_dense_blocks_go_to_cudnn(dense, monkeypatch):
    monkeypatch.setattr(triton_kernels, "forward", None)
    monkeypatch.setattr(triton_kernels, "backward", None)
    q, k, v = inputs(2100, 2100, batch=2, heads=6, key_heads=2, size=64, dtype=torch.bfloat16)
    check(q, k, v, dense_scores(dense, 2100), backend=cuda)
    # torch would reuse the first call's plan, with its strides.
    check(q, k, v, dense_scores(dense, 2100), dout=randn(2, 6, 2100, 64, dtype=q.dtype).transpose(1, 2), backend=cuda)


@needs_gpu
def test_cudnn_gives_way_when_the_block_is_not_dense_after_all(monkeypatch):
    monkeypatch.setattr(cudnn, "forward", None)
    monkeypatch.setattr(cudnn, "backward", None)
    scores = intervals(*documents(1000, 1100), dense=Dense(0, 2100, True), dense_if=torch.tensor([True, False]))
    check(*inputs(2100, 2100), scores, backend=cuda)


# Sizes that only a GPU can run


@needs_gpu
@pytest.mark.xdist_group("most of the memory")
@pytest.mark.parametrize("hopper", [True, False])
def test_offsets_beyond_32_bits(hopper, monkeypatch):
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB")
    if not hopper:
        monkeypatch.setattr(tuning, "is_hopper", lambda device: False)
    T, tail = 2**19 + 256, 256
    q, dout = (torch.randn(1, T, 32, 128, device=DEVICE, dtype=torch.bfloat16) for _ in range(2))
    k, v = randn(2, 1, T, 8, 128, dtype=torch.bfloat16)
    scores = intervals(*documents(*[tail] * (T // tail)), scale=0.1)
    out, lse = triton_kernels.forward(q, k, v, scores)
    results = out, *triton_kernels.backward(q, k, v, out, lse, dout, None, scores)
    last = (x[:, -tail:].double() for x in (q, k, v))
    exact, pull_back = torch.func.vjp(lambda *qkv: reference(*qkv, causal(tail, scale=0.1))[0], *last)
    for got, want in zip(results, (exact, *pull_back(dout[:, -tail:].double())), strict=True):
        assert_close(got[:, -tail:], want, torch.bfloat16, "last document")


@needs_gpu
def test_more_rows_than_a_grid_dimension_holds():
    q, k, v = inputs(3, 3, batch=70_000)
    out, lse = triton_kernels.forward(q, k, v, causal(3))
    many = out, *triton_kernels.backward(q, k, v, out, lse, q, None, causal(3))
    q, k, v, out, lse = (x[-2:] for x in (q, k, v, out, lse))
    few = triton_kernels.forward(q, k, v, causal(3))[0], *triton_kernels.backward(q, k, v, out, lse, q, None, causal(3))
    assert all(torch.equal(a[-2:], b) for a, b in zip(many, few, strict=True))


@needs_gpu
def test_new_lengths_compile_nothing_and_nothing_waits_for_the_device(monkeypatch):
    def prepare(T, batch):
        plain = causal(T)
        table = (torch.ones(1, T, dtype=torch.bool, device=DEVICE),)
        return inputs(T, T, batch=batch), (plain, with_predicate(plain, ("load", "bool", 0, "k"), T, table))

    def run(qkv, masks):
        for scores in masks:
            out, lse = cuda.forward(*qkv, scores)
            cuda.backward(*qkv, out, lse, out, None, scores)

    run(*prepare(300, 1))
    cases, compiled = [prepare(1, 1), prepare(2048, 16), prepare(77, 3)], []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for case in cases:
            run(*case)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiled


# The loss head


@pytest.mark.parametrize(
    ("vocab", "dtype", "softcap"),
    [
        (1, torch.float32, None),
        (5, torch.float32, None),
        (1003, torch.float16, None),
        (4104, torch.float32, 3.0),
        (50257, torch.bfloat16, None),
        (262144, torch.bfloat16, 30.0),
    ],
    ids=str,
)
def test_cross_entropy(vocab, dtype, softcap):
    logits, weights = randn(6, vocab, dtype=dtype) * 4, randn(6)
    targets = torch.tensor([0, vocab - 1, -100, 0, vocab - 1, vocab // 2], device=DEVICE)

    def exact_losses(x):
        return F.cross_entropy(x if softcap is None else softcap * torch.tanh(x / softcap), targets, reduction="none")

    exact, pull_back = torch.func.vjp(exact_losses, logits.double())
    overwritten = logits.clone()
    assert_close(losses_and_gradient_(overwritten, targets, None, softcap), exact, torch.float32, "losses alone")
    assert torch.equal(overwritten, logits)
    assert_close(losses_and_gradient_(overwritten, targets, weights, softcap), exact, torch.float32, "losses")
    assert_close(overwritten, pull_back(weights.double())[0], dtype, "gradient")
    assert not overwritten[2].any()


def test_cross_entropy_of_bad_targets_banned_tokens_and_a_view():
    storage = randn(4, 50)
    storage[:, 10:30] = -math.inf
    before, logits = storage.clone(), storage[:, 3:40]
    targets = torch.tensor([37, -1, 2**32 + 1, 2], device=DEVICE)
    losses = losses_and_gradient_(logits, targets, torch.ones(4, device=DEVICE), None)
    assert losses[:3].isnan().all()
    torch.testing.assert_close(losses[3], -before[3, 3:40].log_softmax(0)[2])
    assert torch.equal(storage[:, :3], before[:, :3]) and torch.equal(storage[:, 40:], before[:, 40:])


def head_by_odds(hidden, weight, targets, weights, monkeypatch):
    if DEVICE.type == "cuda" and not tuning.is_hopper(DEVICE):
        pytest.skip("needs Hopper or the interpreter")
    monkeypatch.setattr(head, "takes_fused_products", lambda x: True)
    monkeypatch.setattr(head, "_losses_and_gradient_", None)
    monkeypatch.setattr(head, "tokens_in_chunk", lambda vocab, gpu: 256)
    inputs = (x[None] for x in (hidden, weight, targets, weights))
    return [x[0] for x in torch.ops.funczoo.head_gradients(*inputs, None, True, False)]


@pytest.mark.parametrize(("vocab", "spread"), [(1, 1), (512, 1), (1003, 3), (1003, 100)])
def test_the_head_that_stores_odds(vocab, spread, monkeypatch):
    """With a spread of 100, the odds against most targets are beyond float32."""
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    hidden, weight, weights = randn(300, 80, dtype=dtype), randn(vocab, 80, dtype=dtype) * spread / 9, randn(300)
    hidden, weight = ((x * 16).round() / 16 for x in (hidden, weight))  # so that float32 holds even large logits
    targets = torch.randint(vocab, (300,), device=DEVICE)
    targets[::7], targets[1::7] = -100, (hidden[1::7] @ weight.T).argmax(1)
    losses, dhidden, dweight = head_by_odds(hidden, weight, targets, weights, monkeypatch)
    exact, pull_back = torch.func.vjp(
        lambda h, w: F.cross_entropy(h @ w.T, targets, reduction="none"), hidden.double(), weight.double()
    )
    assert_close(losses, exact, torch.float32, "losses")
    for got, want in zip((dhidden, dweight), pull_back(weights.double()), strict=True):
        assert_close(got, want, dtype, "gradient")
    assert (losses >= 0).all() and not losses[::7].any() and not dhidden[::7].any()


def test_the_head_that_stores_odds_takes_a_last_chunk_of_one_strided_row(monkeypatch):
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    hidden, weight, targets = randn(257, 17, dtype=dtype)[:, :16], randn(5, 16, dtype=dtype), arange(257).long() % 5
    losses = head_by_odds(hidden, weight, targets, randn(257), monkeypatch)[0]
    exact = F.cross_entropy(hidden.double() @ weight.double().T, targets, reduction="none")
    assert_close(losses, exact, torch.float32, "losses")


def test_the_head_that_stores_odds_gives_nan_for_a_bad_target(monkeypatch):
    hidden, weight = randn(2, 4, 16, dtype=torch.bfloat16 if DEVICE.type == "cuda" else torch.float32)
    targets = torch.tensor([4, -1, 2**32 + 1, 2], device=DEVICE)
    losses, dhidden, _ = head_by_odds(hidden, weight, targets, torch.ones(4, device=DEVICE), monkeypatch)
    assert losses.isnan().tolist() == dhidden.isnan().all(1).tolist() == [True, True, True, False]


def test_only_idle_experts_gradients_are_zeroed():
    zero_idle_ = pytest.importorskip("layers._experts.idle").zero_idle_
    device = "cuda" if torch.cuda.is_available() else "cpu"
    out, ends = torch.randn(5, 260, 264, device=device), torch.tensor([0, 3, 3, 9, 9], device=device)
    torch.testing.assert_close(
        zero_idle_(out.clone(), ends), out * torch.tensor([0, 1, 0, 1, 0], device=device)[:, None, None]
    )


@pytest.mark.parametrize("width", [5, 4096, 4101])
def test_a_cast_into_rows_that_lie_apart(width):
    x, table = randn(width, 3, dtype=torch.bfloat16).T, torch.ones(3, width + 9, device=DEVICE)
    cast_into(table[:, 2:-7], x)
    assert torch.equal(table, F.pad(x.float(), (2, 7), value=1))
