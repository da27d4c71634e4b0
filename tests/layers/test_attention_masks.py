"""Every kind of mask against its definition, and masks as data."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import grad, vmap
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks
from torch.utils._pytree import tree_leaves, tree_map

import layers
from layers._attention.block import Queries
from layers._masks.resolve import Grid
from layers._masks.structure import reach
from tests import reference as ref
from tests.layers.battery import MODES, assert_near, check, in_mode


@st.composite
def segments(draw, length):
    """Boundaries anywhere, ids that come back, and padding anywhere."""
    row = torch.zeros(length, dtype=torch.int64)
    for start in sorted(draw(st.lists(st.integers(0, length - 1), max_size=6))):
        row[start:] = draw(st.integers(-1, 2))
    return row


@st.composite
def masks(draw, rows, T, S, depth=2):
    """A mask and its dense definition."""
    kinds = ["causal", "sliding_window", "chunked", "prefix_lm", "padding", "function"]
    kind = draw(st.sampled_from(["&", "|", "&"] * bool(depth) + ["documents"] * 2 * (T <= S) + kinds))
    if kind in "&|":
        (a, dense_a), (b, dense_b) = (draw(masks(rows, T, S, depth - 1)) for _ in range(2))
        return (a & b, dense_a & dense_b) if kind == "&" else (a | b, dense_a | dense_b)
    if kind == "causal":
        return layers.causal(), ref.causal(T, S)
    if kind in ("documents", "padding", "function"):
        ids = torch.stack([draw(segments(S)) for _ in range(rows)])
        if kind == "function":

            def mask_mod(b, h, q, k):
                return (ids[b, k] != h) & (q + S - T >= k // 2)

            return layers.mask_from_fn(mask_mod), ref.from_fn(mask_mod, rows, 2, T, S)
        ids = ids[0] if draw(st.booleans()) else ids
        if kind == "padding":
            return layers.padding(ids > 0), ref.padding(ids > 0)
        return layers.documents(ids), ref.documents(ids, T)
    sizes = st.integers(kind != "prefix_lm", S + 2)
    size = draw(sizes | st.lists(sizes, min_size=rows, max_size=rows).map(torch.tensor))
    return getattr(layers, kind)(size), getattr(ref, kind)(size, T, S)


@settings(max_examples=150)
@given(st.data(), st.integers(1, 12), st.integers(1, 12))
def test_dense_is_the_definition_and_reach_bounds_it(data, T, S):
    mask, dense = data.draw(masks(2, T, S))
    assert torch.equal(mask.dense(T, S, batch=2, heads=2), dense.expand(2, 2, T, S))
    back, forward = reach(mask._node)
    ahead = torch.arange(S) - torch.arange(S - T, S)[:, None]
    assert T > S or not (dense & ((ahead < -back) | (ahead > forward))).any()


def compare(data, place, rows, T, S):
    mask, dense = data.draw(masks(rows, T, S))
    options = data.draw(st.sampled_from([{}, {}, {}, {"softcap": 2.0}, {"alibi": True}]))
    torch.manual_seed(0)
    inputs = [torch.randn(rows, n, heads, 16, **place) for n, heads in ((T, 2), (S, 1), (S, 1))]
    ours, theirs = (
        lambda *xs: layers.attention(*xs, mask, **options),
        lambda *xs: ref.attention(*xs, dense, **options),
    )
    check(ours, theirs, inputs, "backward", "eager")
    return ours, theirs, inputs


CPU = {"dtype": torch.float64}
EDGES = st.sampled_from([1, 2, 31, 32, 33, 64, 65, 255, 256, 257, 300])


@settings(max_examples=120)
@given(st.data(), st.integers(1, 3), EDGES | st.integers(1, 200), st.none() | st.integers(1, 300))
def test_any_lengths_and_boundaries(data, rows, T, S):
    compare(data, CPU, rows, T, S or T)


@settings(max_examples=12)
@given(st.data(), st.integers(257, 600), st.integers(1025, 1400))
def test_more_keys_than_one_rectangle_holds(data, T, S):
    check(*compare(data, CPU, 1, T, S), "jvp", "eager")


@pytest.mark.parametrize("place", ["kernels"], indirect=True)
def test_any_lengths_and_boundaries_on_the_kernels(place):
    @settings(max_examples=40 if torch.cuda.is_available() else 6)
    @given(st.data(), st.integers(1, 70), st.none() | st.integers(1, 70))
    def case(data, T, S):
        compare(data, place, 1, T, S or T)

    case()


ROWS, HEADS, N = 2, 3, 12
IDS = torch.stack([ref.segments(5, 7), ref.segments(2, 6, 4)])
OFFSETS = torch.tensor([0, 3, 3, 8, 12])
DOCUMENT = torch.repeat_interleave(torch.arange(4), OFFSETS.diff())
TABLE = torch.rand(ROWS, HEADS, N, N, generator=torch.Generator().manual_seed(0))
WINDOWS, SHIFT = torch.tensor([1, 4, 9], dtype=torch.int32), torch.tensor(2)


def causal(b, h, q, k):
    return q >= k


def within_documents(b, h, q, k):
    start = OFFSETS[DOCUMENT[q]]
    return (DOCUMENT[q] == DOCUMENT[k]) & causal(b, h, q - start, k - OFFSETS[DOCUMENT[k]])


def neighbourhood(b, h, q, k):
    (qx, qy), (kx, ky) = [(i // 4, i % 4) for i in (q, k)]
    return ((qx.clamp(1, 1) - kx).abs() <= 1) & (torch.abs(torch.clamp(qy, min=1, max=2) - ky) <= 1)


def in_place(b, h, q, k):
    gap = q - k
    gap += 2
    gap.abs_()
    seen = gap < 3
    alias = seen
    seen |= k == 0
    return alias


MASK_MODS = {
    "noop": noop_mask,
    "and_masks": and_masks(causal, lambda b, h, q, k: q - k < 3),
    "or_masks": or_masks(causal, lambda b, h, q, k: k < OFFSETS[b + 2]),
    "documents": within_documents,
    "chained": lambda b, h, q, k: IDS[b][q] == IDS[b][k],
    "table": lambda b, h, q, k: TABLE[b, h, q, k] > 0.6,
    "per_head": lambda b, h, q, k: abs(q - k) <= WINDOWS[h],
    "scalar": lambda b, h, q, k: q + SHIFT >= k,
    "neighbourhood": neighbourhood,
    "in_place": in_place,
    "negative": lambda b, h, q, k: ((k - q) // 3 % 2 == 0) ^ (IDS[-1, q - k] == 1),
    "where": lambda b, h, q, k: torch.where(h == 0, q > k, ~(5 - q < k)),
    "logical": lambda b, h, q, k: torch.logical_or(torch.logical_not(q % 3), (q > k).logical_and(k & 1)),
    "float": lambda b, h, q, k: (torch.sqrt((q - k).float() ** 2 + 1) / 2 < 2 ** (h * 0.5)) | (1 / (k + 1) > 0.4),
    "division": lambda b, h, q, k: torch.div(q - k, 4, rounding_mode="trunc") == torch.fmod(k - q, 2),
    "overflow": lambda b, h, q, k: (q.int() * 1103515245 + k.int()) % 7 < 3,
    "half": lambda b, h, q, k: TABLE.half()[0, 0, q, k] * 3.3 == (TABLE.half() * 3.3)[0, 0, q, k].half(),
    "bucketize": lambda b, h, q, k: torch.bucketize(q, OFFSETS, right=True) == torch.searchsorted(OFFSETS, k),
    "spelt_out": lambda b, h, q, k: (q - k).relu().masked_fill(k == 3, 9).square().float().rsqrt().isinf(),
    "constants": lambda b, h, q, k: torch.tensor([2, 0, 5], device=q.device)[h] + torch.ones_like(k) > (q ^ k) >> 1,
    "unary": lambda b, h, q, k: ~(-q + (+k) > torch.min(h, b) - torch.max(q, k) // 2),
    "nothing": lambda b, h, q, k: q < 0,
}


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:torch.searchsorted")  # in the reference
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", MASK_MODS)
@pytest.mark.quick("*-eager", "*-jit", "documents-compile", "in_place-compile", "table-compile", "constants-compile")
def test_mask_mods(name, mode):
    dense = ref.from_fn(MASK_MODS[name], ROWS, HEADS, N)
    q, k, v = torch.randn(3, ROWS, N, HEADS, 8, **CPU)
    assert torch.equal(layers.mask_from_fn(MASK_MODS[name]).dense(N, batch=ROWS, heads=HEADS), dense)
    f = in_mode(lambda q, k, v: layers.attention(q, k, v, layers.mask_from_fn(MASK_MODS[name])), mode)
    assert_near(f(q, k, v), ref.attention(q, k, v, dense))


@pytest.mark.parametrize(
    ("mask_mod", "error", "message"),
    [
        (lambda b, h, q, k: q - k, TypeError, "must return a boolean"),
        (lambda b, h, q, k: q >= k and k > 0, TypeError, "cannot branch"),
        (lambda b, h, q, k: [True, False][h], TypeError, "index tensors rather than lists"),
        (lambda b, h, q, k: IDS[b] == 0, ValueError, "Index every dimension"),
        (lambda b, h, q, k: IDS[:, q] == 0, ValueError, "Index every dimension"),
        (lambda b, h, q, k: IDS[b, q, k] == 0, IndexError, "3 indices"),
        (lambda b, h, q, k: torch.digamma(q) > 0, NotImplementedError, "cannot record digamma"),
        (lambda b, h, q, k: OFFSETS[k] > 0, IndexError, r"shape \(5,\) at each of 12 keys"),
        (lambda b, h, q, k: IDS[h, q] > 0, IndexError, "each of 3 heads"),
    ],
)
def test_a_mask_mod_that_cannot_work_says_why(mask_mod, error, message):
    q = torch.randn(ROWS, N, HEADS, 8)
    with pytest.raises(error, match=message):
        layers.attention(q, q, q, layers.mask_from_fn(mask_mod))


def test_a_mask_mod_over_a_python_number_that_changes_under_torch_compile():
    f = in_mode(lambda q, n: layers.attention(q, q, q, layers.mask_from_fn(lambda b, h, i, j: i - j < n)), "compile")
    q = torch.randn(N, 1, 8, **CPU)
    for n in (2, 3, 4, 5):
        with torch.compiler.set_stance("fail_on_recompile" if n > 3 else "default"):
            actual = f(q, n)
        assert_near(actual, ref.attention(q, q, q, ~ref.causal(N) | ref.sliding_window(n, N)))


def test_decoding_with_a_mask_mod_is_one_program():
    node = layers.mask_from_fn(causal)._node
    grids = [Grid.whole((), 1, keys, torch.device("cpu")) for keys in (5, 6, 7)]
    assert len({Queries.resolve(node, grid, 1.0, None, False).program for grid in grids}) == 1


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: layers.sliding_window(0), ValueError, "at least 1"),
        (lambda: layers.chunked(2.0), ValueError, "whole number"),
        (lambda: layers.prefix_lm(torch.tensor(2.0)), TypeError, "integer tensor"),
        (lambda: layers.documents(torch.rand(4)), TypeError, "segments must be an integer tensor"),
        (lambda: layers.padding(torch.rand(4)), TypeError, "boolean or integer"),
        (lambda: layers.causal() & torch.ones(2, 2), TypeError, "combines with another mask"),
        (lambda: layers.causal() and layers.chunked(2), TypeError, "with & and |"),
        (lambda: layers.mask_from_fn(MASK_MODS["per_head"]).dense(4), ValueError, "needs heads="),
        (lambda: layers.documents(IDS).dense(5), ValueError, r"shape \(2, 12\), but attention needs \(2, 5\)"),
        (lambda: layers.documents(IDS).dense(13, 12), ValueError, "a key for each query"),
        (lambda: layers.chunked(WINDOWS).dense(4, batch=2), ValueError, "one value for each row"),
    ],
)
def test_a_wrong_mask_says_why(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_repr_and_numpy_sizes():
    mask = (layers.sliding_window(np.int64(4)) | layers.padding(IDS)) & layers.causal()
    assert layers.mask_from_fn(lambda b, h, q, k: k == np.int64(1)).dense(1, 3).tolist() == [[False, True, False]]
    assert repr(mask) == "(sliding_window(4) | padding(<[2, 12]>)) & causal()"


def test_cu_seqlens_with_empty_documents_rows_and_a_late_start():
    boundaries = torch.tensor([[0, 2, 2, 5], [1, 3, 4, 4]], dtype=torch.int32)
    assert layers.segments_from_cu_seqlens(boundaries, 5).tolist() == [[0, 0, 2, 2, 2], [-1, 0, 0, 1, -1]]


def every_kind(boundaries, size, keep):
    ids = layers.segments_from_cu_seqlens(boundaries, N)
    return (
        layers.documents(ids) & layers.sliding_window(size) & layers.padding(keep)
        | layers.chunked(size) & layers.mask_from_fn(lambda b, h, q, k: ids[k] + size > q)
        | layers.prefix_lm(size) & layers.sliding_window(1)
    )


def every_kind_dense(boundaries, size, keep):
    ids = ref.segments(*boundaries.diff().tolist(), boundaries[-1] - N)
    return (
        ref.documents(ids) & ref.sliding_window(size, N) & ref.padding(keep)
        | ref.chunked(size, N) & (ids + size > torch.arange(N)[:, None])
        | ref.sliding_window(1, N)
    )


VALUES = [(torch.tensor([0, i, 7, 12 - i]), torch.tensor(i + 1), torch.arange(N) != i) for i in (1, 2, 4)]


@pytest.mark.parametrize("mode", ["jit", "compile"])
@pytest.mark.parametrize("made", ["inside", "outside"])
def test_new_values_compile_nothing(mode, made):
    def f(q, *given):
        mask = every_kind(*given) if made == "inside" else given[0]
        return grad(lambda q: layers.attention(q, q, q, mask).sin().sum())(q)

    compiled, q = in_mode(f, mode), torch.randn(N, 2, 8, **CPU)
    for i, values in enumerate(VALUES):
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            actual = compiled(q, *(values if made == "inside" else [every_kind(*values)]))
        dense = every_kind_dense(*values)
        assert_near(actual, grad(lambda q, dense=dense: ref.attention(q, q, q, dense).sin().sum())(q))
    assert mode == "compile" or compiled.compiles == 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("made", ["inside", "outside"])
@pytest.mark.quick("*-eager", "*-jit")
def test_vmap_over_masks_alone(mode, made):
    q = torch.randn(2, N, 2, 8, **CPU)

    def f(*given):
        mask = every_kind(*given) if made == "inside" else given[0]
        return grad(lambda q: layers.attention(q, q, q, mask).sin().sum())(q)

    each = VALUES if made == "inside" else [(every_kind(*values),) for values in VALUES]
    actual = in_mode(lambda *xs: vmap(f)(*xs), mode)(*tree_map(lambda *xs: torch.stack(xs), *each))
    for row, values in zip(actual, VALUES, strict=True):
        dense = every_kind_dense(*values)
        assert_near(row, grad(lambda q, dense=dense: ref.attention(q, q, q, dense).sin().sum())(q))


def test_a_mask_holds_nothing_longer_than_the_sequence():
    assert max(x.numel() for x in tree_leaves(every_kind(*VALUES[0]))) == N


@pytest.mark.parametrize("mode", MODES)
def test_documents_of_6_and_4_under_vmap(mode):
    ids = torch.stack([ref.segments(6, 4), ref.segments(4, 6)])
    q = torch.randn(2, 10, 2, 8, **CPU)
    f = vmap(lambda q, ids: layers.attention(q, q, q, layers.causal() & layers.documents(ids)))
    assert_near(in_mode(lambda *xs: f(*xs), mode)(q, ids), ref.attention(q, q, q, ref.causal(10) & ref.documents(ids)))


def test_vmap_of_grad_over_rows_whose_padding_differs(place):
    ids = torch.stack([ref.segments(10), ref.segments(3, -7), ref.segments(-10)])
    q = torch.randn(3, 10, 2, 16, **place)
    ours = vmap(grad(lambda q, ids: layers.attention(q, q, q, layers.documents(ids)).sin().sum()))
    theirs = grad(lambda q, ids: ref.attention(q, q, q, ref.documents(ids)).sin().sum())
    assert_near(ours(q, ids.to(q.device)), torch.stack([theirs(*row) for row in zip(q.double(), ids, strict=True)]))
