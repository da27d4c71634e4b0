"""Attention's kernels in Gluon, against dense float64. Gluon has no interpreter, so a CPU can only compile them."""

import contextlib
import itertools
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import triton

import layers
from layers._attention import cuda, hopper, ops, triton_kernels
from layers._attention.scores import Dense
from layers._attention.triton_kernels import tuning
from layers._core import branches
from layers._kernels import hopper as _hopper
from tests.compiling import launched
from tests.layers.test_kernels import (
    MASKS,
    arange,
    assert_close,
    causal,
    check,
    documents,
    inputs,
    intervals,
    ints,
    randn,
    reference,
)

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
needs_hopper = pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")
SIZES = [(64, 64), (128, 128), (192, 128), (256, 256)]  # of keys and of values; each has other tiles or kernels
OTHER_SIZES = [(80, 80), (64, 128), (160, 48), (192, 192), (256, 64)]

COMPILE = """
from layers._attention.hopper import launch
from layers._attention.scores import Scores
from layers._gated import kernels
from layers._kernels import products

products.programs_on = launch.programs_on = lambda device: 132
bounds, w = torch.empty(1, 256, dtype=torch.int32), torch.empty(256, 256, dtype=torch.bfloat16)
q, v = (w.new_empty(1, 256, 2, size) for size in {sizes})
scores = Scores(bounds, bounds, 0.125, {softcap})
forward, backward = (q, q, v, scores), (q, q, v, v, torch.empty(1, 2, 256), v, None, scores)
{calls}
"""
BOTH = "launch.forward(*forward), launch.backward(*backward)"
IN_TURN = "launch.backward(*backward, earlier=launch.backward(*backward, last=False)[0])"
GATED = "kernels.forward_(*[w] * 5), kernels.backward_(*[w] * 6)"
ADAPTED = "kernels.adapted_forward_(w, [w, w], w, [w, w], w, w, w), kernels.adapted_backward_(*[w] * 8)"
PAIRED = "torch.ops.funczoo.paired_products(w, w[:, :16], w[:, :16])"


@pytest.mark.skipif(not triton.__version__.startswith(_hopper.GLUON_VERSIONS), reason="not used with this Triton")
@pytest.mark.parametrize(
    ("sizes", "softcap", "calls", "launches"),
    [
        ((128, 128), None, f"{BOTH}, {GATED}", 5),
        pytest.param((128, 128), None, IN_TURN, 2, marks=pytest.mark.slow),
        pytest.param((128, 128), None, f"{ADAPTED}, {PAIRED}", 3, marks=pytest.mark.slow),
        *(pytest.param(sizes, 30.0, BOTH, 3, marks=pytest.mark.slow) for sizes in [(64, 64), (128, 128)]),
        *(pytest.param(sizes, 30.0, BOTH, 4, marks=pytest.mark.slow) for sizes in SIZES[2:] + OTHER_SIZES[1:]),
    ],
)
def test_the_kernels_in_gluon_compile_for_hopper_and_fit_its_shared_memory(sizes, softcap, calls, launches):
    used = launched(COMPILE.format(sizes=sizes, softcap=softcap, calls=calls))
    large = [size for size in map(int, used) if size > 64 << 10]
    assert len(large) == launches and max(large) <= 227 << 10


def test_a_triton_that_cannot_run_them_gives_a_warning(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "4.0.0")
    with pytest.warns(UserWarning, match="this is 4.0.0, so slower ones run"):
        assert not _hopper._has_gluon.__wrapped__()


@pytest.mark.parametrize(
    ("length", "size", "mask", "kernels"),
    [
        (2048, 128, layers.causal(), "other other"),
        (4096, 128, layers.causal(), "gluon gluon"),
        (8192, 128, layers.sliding_window(1024), "gluon gluon"),
        (8192, 128, layers.sliding_window(128), "gluon other"),
        (8192, 64, layers.sliding_window(128), "gluon gluon"),
        (2048, 256, layers.causal(), "gluon gluon"),
        (8192, 72, layers.causal(), "other other"),
        (8192, 512, layers.causal(), "other other"),
    ],
)
def test_which_kernels_run_forward_and_backward(length, size, mask, kernels, monkeypatch):
    ran = []
    for name, module in ("gluon", hopper), ("other", triton_kernels):
        monkeypatch.setattr(
            module, "forward", lambda q, *_, name=name: ran.append(name) or (q + 0, q[..., 0].mT.float())
        )
        monkeypatch.setattr(module, "backward", lambda *x, name=name: ran.append(name) or [y + 0 for y in x[:3]])
    monkeypatch.setattr(_hopper, "runs_gluon", lambda x: True)
    monkeypatch.setitem(ops._BACK_ENDS, "cpu", "cuda")
    q = torch.zeros(length, 32 if size < 512 else 2, size, dtype=torch.bfloat16, requires_grad=True)
    torch.autograd.grad(layers.attention(q, q[:, :1], q[:, :1], mask), q, q)
    assert ran == kernels.split()


def test_groups_of_heads_are_split_only_until_the_gpu_is_full():
    assert [tuning.splits_for(12, programs, 100) for programs in (300, 299, 100, 70, 1)] == [1, 2, 3, 6, 12]
    assert tuning.splits_for(1, 1, 100) == 1


def operands(T, S, sizes, *, batch=2, heads=4, key_heads=2, dtype=torch.bfloat16):
    return inputs(T, S, batch=batch, heads=heads, key_heads=key_heads, size=sizes[0], value_size=sizes[1], dtype=dtype)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


MORE_MASKS = {
    "long documents": lambda: (3000, documents(700, 1, 1290, -200, 809)),
    "long window": lambda: (2100, ((arange(2100) - 600).clamp(min=0), arange(2100) + 1)),
    "long prefix": lambda: (1100, (0, (arange(1100) + 1).clamp(min=700))),
    "more runs than walks": lambda: (200, (0, ([200] * 128 + [0] * 128) * 40)),
}


@needs_hopper
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_intervals(sizes, monkeypatch):
    for mask, waves in itertools.product((MASKS | MORE_MASKS).values(), (0, tuning._WAVES)):
        monkeypatch.setattr(tuning, "_WAVES", waves)  # with 0, a key head's query heads stay in one program
        S, (lo, hi) = mask()
        scores = intervals(lo, hi, scale=sizes[0] ** -0.5)
        check(*operands(scores.lo.shape[1], S, sizes), scores, backend=hopper)


@needs_hopper
@pytest.mark.parametrize(
    ("sizes", "heads", "key_heads"), list(zip(OTHER_SIZES, (3, 16, 8, 2, 12), (3, 1, 2, 2, 2), strict=True)), ids=str
)
def test_other_sizes_and_groups_of_heads(sizes, heads, key_heads):
    scores = intervals(*documents(777, -5, 120), scale=0.1)
    check(*operands(902, 902, sizes, batch=3, heads=heads, key_heads=key_heads), scores, backend=hopper)


@needs_hopper
@pytest.mark.parametrize("size", [64, 256])
def test_float16_strided_inputs_and_a_gradient_through_the_log_sum_exp(size):
    q = randn(2, 2, 700, size, dtype=torch.float16).transpose(1, 2)
    k = randn(1, 700, 2, size + 1, dtype=torch.float16)[..., 1:].expand(2, -1, -1, -1)
    v = randn(2, 700, 3, 2 * size, dtype=torch.float16)[:, :, 1:, size:]
    bounds = map(torch.stack, zip(documents(600, 100), documents(5, 595, -100), strict=True))
    dout = randn(1, dtype=torch.float16).expand(q.shape)
    check(q, k, v, intervals(*bounds, scale=size**-0.5), dout=dout, with_dlse=True, backend=hopper)


@needs_hopper
@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_softcap(size):
    """The GPU's tanh is right to 2⁻¹¹, and so the log-sum-exp to half precision. The last scores reach the cap."""
    q, k, v = operands(900, 900, (size, size))
    for spread, softcap in [(1, 50.0), (8, 50.0), (8, 5.0)]:
        scores = intervals(*documents(800, -7, 93), scale=spread * size**-0.5, softcap=softcap)
        check(q, k, v, scores, with_dlse=True, backend=hopper, lse_dtype=torch.float16)


@needs_hopper
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (256, 256)], ids=str)
def test_scores_far_above_those_of_the_first_steps(sizes):
    """A tile's first steps are on its diagonal and at key 0. At 30 the weights still fit, and at 500 they overflow."""
    for height in (30, 60, 500, -500):
        q, k, v = operands(1500, 1500, sizes)
        q[..., 0], k[..., 0] = 8, 0
        k[:, 400:700, :, 0] = height
        scores = causal(1500, scale=0.125)
        for got, want in zip(
            hopper.forward(q, k, v, scores), reference(q.double(), k.double(), v.double(), scores), strict=True
        ):
            assert_close(got, want, got.dtype, height)


@needs_hopper
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_blocks_of_one_softmax_in_many_programs_agree_with_the_other_kernels(sizes):
    """A race would show here. The second half of the keys is one block of a ring.

    There are rows enough that no group of heads is split, which would round dk and dv once more.
    """
    q, k, v = operands(8192, 8192, sizes, batch=3, heads=12, key_heads=6)
    whole = intervals(*documents(5000, 92, 3000, -100), scale=sizes[0] ** -0.5)
    out, lse = triton_kernels.forward(q, k, v, whole)
    dout = randn(*out.shape, dtype=q.dtype)
    part = replace(whole, lo=(whole.lo - 4096).clamp(min=0), hi=(whole.hi - 4096).clamp(min=0))
    for first, scores in [(0, whole), (4096, part)] * 5:
        block = q, k[:, first:], v[:, first:]
        for got, want in zip(hopper.forward(*block, scores), triton_kernels.forward(*block, scores), strict=True):
            assert_close(got, want, got.dtype, "forward")
        arguments = *block, out, lse, dout, None, scores
        for got, want in zip(hopper.backward(*arguments), triton_kernels.backward(*arguments), strict=True):
            assert_close(got, want, torch.float16, "only the order of the sums differs")


@needs_hopper
@pytest.mark.parametrize("size", [64, 256])
def test_rows_with_their_own_documents_and_a_short_band_of_heads(size):
    """Each row's tiles of keys are taken in another order, and no power of two divides the 3 × 3 key heads."""
    q, k, v = operands(6000, 6000, (size, size), batch=3, heads=3, key_heads=3)
    rows = [documents(*sizes) for sizes in [(300, 5700), (5200, 800), (900, 100, 2000, -500, 2500)]]
    lo, hi = (torch.stack([ints(x) for x in each]) for each in zip(*rows, strict=True))
    check(q, k, v, intervals(lo, hi, scale=size**-0.5), backend=hopper)


@needs_hopper
@pytest.mark.parametrize("size", [64, 256])
def test_two_intervals_for_each_query(size, monkeypatch):
    """Two rows with a prompt and completions, and padding. Heads of 64 take one pass, and those of 256 two."""
    monkeypatch.setattr(_hopper, "_FEWEST_SCORES", 0)
    monkeypatch.setattr(_hopper, "_FEWEST_WIDE_SCORES", 0)
    monkeypatch.setattr(triton_kernels, "forward", None)
    monkeypatch.setattr(triton_kernels, "backward", None)
    at, qkv = arange(900), operands(900, 900, (size, size))
    ids = torch.stack([(at - 500) // 170, (at - 131) // 400]).clamp(min=-1)
    segments = torch.stack([at * 0, -(at >= 870).int()])
    seen = (at[:, None] >= at) & ((ids[:, None] < 0) | (ids[:, None] == ids[..., None]))

    def dense(q, k, v):
        k, v = (x.repeat_interleave(2, 2) for x in (k, v))
        scores = torch.einsum("bthd,bshd->bhts", q, k).masked_fill(~seen[:, None], -torch.inf) * size**-0.5
        return torch.einsum("bhts,bshd->bthd", scores.softmax(-1), v) * (segments >= 0)[..., None, None]

    out, pull_back = torch.func.vjp(lambda *qkv: layers.attention(*qkv, branches(segments, ids)), *qkv)
    exact, pull_back_exactly = torch.func.vjp(dense, *(x.double() for x in qkv))
    dout = randn(*out.shape, dtype=out.dtype)
    for got, want in zip((out, *pull_back(dout)), (exact, *pull_back_exactly(dout.double())), strict=True):
        assert_close(got, want, torch.bfloat16, "two intervals")


@needs_hopper
@pytest.mark.xdist_group("most of the memory")
def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 45 * 2**30:
        pytest.skip("needs 45 GiB")
    T, tail = 2**19 + 256, 256
    q, k, v = (torch.randn(1, T, h, 128, device="cuda", dtype=torch.bfloat16) for h in (32, 16, 16))
    scores = intervals(*documents(*[tail] * (T // tail)), scale=0.1)
    out, lse = hopper.forward(q, k, v, scores)
    results = out, *hopper.backward(q, k, v, out, lse, q, None, scores)
    last = [x[:, -tail:].double() for x in (q, k, v)]
    exact, pull_back = torch.func.vjp(lambda *qkv: reference(*qkv, causal(tail, scale=0.1))[0], *last)
    for got, want in zip(results, (exact, *pull_back(last[0])), strict=True):
        assert_close(got[:, -tail:], want, torch.bfloat16, "last document")


@needs_hopper
@pytest.mark.parametrize("size", [64, 128])
def test_they_are_used_and_can_repeat_their_results(size, monkeypatch):
    monkeypatch.setattr(_hopper, "_FEWEST_SCORES", 0)
    monkeypatch.setattr(triton_kernels, "forward", None)
    monkeypatch.setattr(triton_kernels, "backward", None)
    qkv, scores = operands(3000, 3000, (size, size)), causal(3000, scale=0.1, dense=Dense(0, 3000, True))
    check(*qkv, scores, backend=cuda)
    with deterministic():
        out, lse = cuda.forward(*qkv, scores)
        first, second = (cuda.backward(*qkv, out, lse, qkv[0], None, scores) for _ in range(2))
    assert all(map(torch.equal, first, second))
    exact = torch.func.vjp(lambda *qkv: reference(*qkv, scores)[0], *(x.double() for x in qkv))[1](qkv[0].double())
    for got, want in zip(first, exact, strict=True):
        assert_close(got, want, torch.bfloat16, "two passes")
