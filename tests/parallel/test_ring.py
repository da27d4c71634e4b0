"""Sharded attention against dense attention in float64. test_mesh.py runs `check_case` on real ranks too."""

import itertools
import random
import warnings

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import layers
import parallel
from parallel import Mesh, P, shard_map, sharded_attention
from tests import reference
from tests.parallel.test_shard_map import compiled, jit, randn
from tests.ranks import run_ranks
from tests.reference import segments

HEADS = 12  # all-to-alls over 2, 3, 4 and 6 ranks divide them


def _packed(rows, T):
    return torch.stack([segments(1, 7 + row, T - 10 - row, -2) for row in range(rows)])


def _by_row_and_head(rows, T):
    widths = torch.randint(1, T, (rows, HEADS))

    def mask_mod(b, h, q, k):
        return ((q - k).abs() < widths[b, h]) & ((k + h) % 3 != 0)

    return layers.mask_from_fn(mask_mod), reference.from_fn(mask_mod, rows, HEADS, T)


def _both(name, *args):
    return lambda rows, T: (getattr(layers, name)(*args), getattr(reference, name)(*args, T))


def _per_row(name):
    return lambda rows, T: _both(name, torch.arange(rows) * 5 + 2)(rows, T)


def _union(rows, T):
    docs = _packed(rows, T)
    return layers.sliding_window(3) | layers.documents(docs), reference.sliding_window(3, T) | reference.documents(docs)


def _causal_documents(rows, T):
    docs = _packed(rows, T)
    return layers.causal() & layers.documents(docs), reference.causal(T) & reference.documents(docs)


def _padding(rows, T):
    keep = torch.rand(rows, T) < 0.6
    return layers.causal() & layers.padding(keep), reference.causal(T) & reference.padding(keep)


MASKS = {
    "none": lambda rows, T: (None, None),
    "causal": _both("causal"),
    "window": _both("sliding_window", 8),
    "chunks by row": _per_row("chunked"),
    "prefix": _both("prefix_lm", 15),
    "documents": _causal_documents,
    "union": _union,
    "padding": _padding,
    "function": _by_row_and_head,
}

# name: (a learned value for each head) -> keyword arguments
SCORES = {
    "plain": lambda w: {},
    "scale, softcap": lambda w: {"scale": 0.7, "softcap": 1.5},
    "alibi, sinks": lambda w: {"alibi": True, "sinks": w},
    "learned alibi, lse": lambda w: {"alibi": w.abs(), "return_lse": True},
}


def _loss(f):
    return lambda xs: f(*xs).sin().sum()


def _backward(f):
    def run(*xs):
        xs = [x.clone().requires_grad_() for x in xs]
        return (y := f(*xs)), torch.autograd.grad(y.sin().sum(), xs, materialize_grads=True)

    return run


def _grad(f):
    return lambda *xs: torch.func.grad_and_value(_loss(f))(xs)


def _jvp(f):
    return lambda *xs: jvp(f, xs, tuple(x.cos() for x in xs))


TRANSFORMS = {
    "grad": _grad,
    "vmap of grad": lambda f: lambda q, *rest: vmap(lambda q: _grad(f)(q, *rest))(torch.stack([q, q.cos()])),
    "jvp": _jvp,
    "jvp of grad": lambda f: _jvp(_grad(f)),
    "grad of grad": lambda f: _grad(lambda *xs: sum(g.square().sum() for g in _grad(f)(*xs)[0]) / 1000),
    "backward": _backward,
}

MODES = {
    "eager": lambda transform, f: transform(f),
    "remat": lambda transform, f: transform(layers.remat(f)),
    "jit": lambda transform, f: jit(transform(f)),
    "inductor": lambda transform, f: parallel.jit(transform(f)),
    "compile": lambda transform, f: transform(compiled(f)) if transform is _backward else compiled(transform(f)),
}


def check_case(mesh, strategy, layout, mask, scores, transform, mode, shape, dtype=torch.float64):
    (rows, T), (mask, seen) = shape, MASKS[mask](*shape)
    value_size = {"plain": 6, "alibi, sinks": 3}.get(scores, 4)  # so that values of their own width meet every factor
    args = randn(rows, T, HEADS, 4), randn(rows, T, 2, 4), randn(rows, T, 2, value_size), randn(HEADS)
    options, transform = SCORES[scores], TRANSFORMS[transform]

    def flat(result):
        return result if isinstance(result, torch.Tensor) else result[0] + result[1].clamp(min=-9)[..., None]

    def sharded(q, k, v, w):
        return flat(sharded_attention(q, k, v, mask, mesh=mesh, layout=layout, strategy=strategy, **options(w)))

    expected = transform(lambda q, k, v, w: flat(reference.attention(q, k, v, seen, **options(w))))(*args)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* rows of padding")
        got = MODES[mode](transform, sharded)(*(x.to(mesh.device, dtype) for x in args))
    narrow = {"rtol": 1e-4, "atol": 1e-4, "check_dtype": False, "check_device": False}
    assert_close(got, expected, **{} if dtype == torch.float64 else narrow)


def pairwise(*factors):
    """A few combinations, in which every two values of different factors meet."""
    rng, cases = random.Random(0), []

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    missing = {
        ((i, a), (j, b)) for (i, f), (j, g) in itertools.combinations(enumerate(factors), 2) for a in f for b in g
    }
    while missing:
        fixed = dict(min(missing, key=repr))
        tries = [tuple(fixed.get(i, rng.choice(list(f))) for i, f in enumerate(factors)) for _ in range(30)]
        cases.append(max(tries, key=lambda case: len(pairs(case) & missing)))
        missing -= pairs(cases[-1])
    return cases


STRATEGIES = "ring", "all_gather", "all_to_all"
LAYOUTS = "contiguous", "zigzag", "striped", "balanced"
SHAPES = (2, 24), (3, 19)  # the second needs padding, of rows and of tokens
MESHES = {"seq=3": {"seq": 3}, "data=2,seq=2": {"data": 2, "seq": 2}, "heads=2,seq=3": {"heads": 2, "seq": 3}}
EAGER = pairwise(MESHES, STRATEGIES, LAYOUTS, MASKS, SCORES, TRANSFORMS, ("eager", "remat"), SHAPES)
# The mesh comes first here too. test_mesh.py traces others on real ranks.
TRACED = [
    ("seq=3", "all_gather", "balanced", "union", "learned alibi, lse", "vmap of grad", "jit", (3, 19)),
    ("data=2,seq=2", "ring", "contiguous", "window", "learned alibi, lse", "jvp of grad", "jit", (2, 24)),
    ("heads=2,seq=3", "all_to_all", "contiguous", "padding", "alibi, sinks", "jvp", "jit", (3, 19)),
    ("seq=3", "all_gather", "zigzag", "prefix", "plain", "backward", "compile", (2, 24)),
]


@pytest.mark.parametrize("case", EAGER + TRACED, ids=str)
def test_pairs_of_features(case):
    check_case(Mesh.simulated(**MESHES[case[0]]), *case[1:])


@pytest.mark.quick("7-balanced-*")
@pytest.mark.parametrize(
    ("ranks", "layout", "mask", "scores", "transform"),
    [
        (7, "balanced", "documents", "alibi, sinks", "grad"),
        (6, "zigzag", "documents", "plain", "jvp of grad"),
        (11, "striped", "function", "learned alibi, lse", "vmap of grad"),
        (19, "contiguous", "union", "scale, softcap", "grad of grad"),
        (12, "contiguous", "window", "plain", "backward"),
    ],
)
def test_a_ring_whose_calls_take_several_blocks(ranks, layout, mask, scores, transform):
    check_case(Mesh.simulated(seq=ranks), "ring", layout, mask, scores, transform, "eager", (2, 23))


def compiled_on_real_ranks():
    for mode, transform in (("inductor", "grad"), ("compile", "backward")):
        check_case(Mesh(seq=3), "ring", "balanced", "documents", "plain", transform, mode, (2, 23))
    check_case(Mesh(seq=3), "auto", None, "documents", "alibi, sinks", "backward", "compile", (2, 23))


@pytest.mark.slow
def test_such_a_ring_compiles():
    run_ranks(compiled_on_real_ranks, 3, timeout=500)


@pytest.mark.parametrize(
    ("sizes", "layout", "mask", "chosen"),
    [
        ({"seq": 4}, None, "documents", "all_to_all"),
        ({"seq": 3, "heads": 2}, "zigzag", "function", "all_to_all"),
        ({"seq": 4, "heads": 2}, None, "documents", "all_gather"),
        ({"seq": 5}, None, "causal", "ring"),
        ({"seq": 3}, None, "window", "ring"),
        ({"seq": 6}, None, "window", "all_to_all"),
    ],
    ids=str,
)
def test_the_automatic_strategy_says_what_it_chose(sizes, layout, mask, chosen, caplog):
    with caplog.at_level("INFO", "parallel.strategy"):
        check_case(Mesh.simulated(**sizes), "auto", layout, mask, "alibi, sinks", "grad", "eager", (2, 24))
    assert caplog.messages and all(f" uses {chosen}, " in message for message in caplog.messages)


def test_the_automatic_strategy_gathers_no_long_row(caplog):
    x, docs = torch.empty(1, 5 << 18, 2, 128, device="meta"), torch.empty(5 << 18, dtype=torch.int64, device="meta")
    with caplog.at_level("INFO", "parallel.strategy"):
        sharded_attention(x, x, x, layers.documents(docs), mesh=Mesh.simulated(seq=5))
    assert " uses ring, " in caplog.text


def check_in_own_map(mesh, layout, mode):
    """The sequence is split over the axis "b". Gradients are taken inside the map and outside it."""
    T, ranks = 24, mesh.shape["b"]
    order, (mask, seen) = parallel.sequence_order(layout, T, ranks), _causal_documents(2, T)
    q, k, v, w = randn(2, T, 4, 4), randn(2, T, 2, 4), randn(2, T, 2, 4), randn(4)

    def local(q, k, v):
        return parallel.ring_attention(q, k, v, mask, axis="b", layout=layout, sinks=w)

    def whole(q, k, v):
        return reference.attention(q, k, v, seen, sinks=w)

    def mapped(f):
        return lambda *xs: shard_map(f, mesh, P(None, "b"), P(None, "b"))(*[x[:, order] for x in xs])[
            :, order.argsort()
        ]

    expected = _grad(whole)(q, k, v)
    assert_close(MODES[mode](_grad, mapped(local))(q, k, v), expected)
    inside = mapped(grad(lambda *xs: local(*xs).sin().sum(), 1))
    assert_close(MODES[mode](lambda f: f, inside)(q, k, v), expected[0][1])


@pytest.mark.parametrize(("layout", "mode"), [("contiguous", "eager"), ("striped", "jit"), ("zigzag", "compile")])
@pytest.mark.quick("*-eager", "*-jit")
def test_in_a_users_own_map(layout, mode):
    check_in_own_map(Mesh.simulated(a=2, b=2), layout, mode)


def test_leading_dimensions_and_meshes_without_seq():
    docs = torch.stack([segments(3, 7), segments(6, 4)])[:, None]
    for batch, sizes in (
        ((2, 3), {"data": 2, "seq": 2}),
        ((2, 3), {"heads": 2}),
        ((2, 3), {"data": 3}),
        ((), {"seq": 4}),
    ):
        x, own = randn(*batch, 10, 2, 4), docs if batch else docs[0, 0]
        got = sharded_attention(x, x, x, layers.documents(own), mesh=Mesh.simulated(**sizes))
        assert_close(got, reference.attention(x, x, x, reference.documents(own)))


def test_errors():
    x, mesh = torch.zeros(8, 3, 4), Mesh.simulated(seq=2)
    for options, message in [
        ({"layout": "spiral"}, "layout must be one of"),
        ({"strategy": "tree"}, "strategy must be one of"),
        ({"strategy": "all_to_all"}, "there are 3 to share"),
        ({"mesh": Mesh.simulated(model=2)}, "'model' would idle"),
        ({"mask": layers.documents(segments(4))}, "attention needs"),
        ({"dropout": 0.1}, "dropout"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            sharded_attention(x, x, x, **{"mesh": mesh} | options)
    with pytest.raises(ValueError, match="as many queries as keys"):
        sharded_attention(x[:4], x, x, mesh=mesh)
    with pytest.raises(ValueError, match="multiple of 4 tokens"):
        shard_map(lambda x: parallel.ring_attention(x, x, x, layout="zigzag"), mesh, P("seq"), P("seq"))(x[:6])
    with pytest.warns(UserWarning, match="1 rows of padding"):
        sharded_attention(x, x, x, mesh=Mesh.simulated(data=2))


# Faults that users of other libraries have met. Each takes a mesh of the number of ranks that it names.


def _everywhere(mesh, mask):
    for layout in LAYOUTS:
        yield lambda q, k, v, layout=layout: sharded_attention(q, k, v, mask, mesh=mesh, layout=layout, strategy="ring")


def _moved_by(f, T, token):
    x = randn(T, 2, 4)
    changed = x.index_add(0, torch.tensor([token]), randn(1, 2, 4))
    return (f(x, x, x) != f(changed, changed, changed)).flatten(1).any(1).nonzero().flatten().tolist()


def fault_documents_leak(mesh):
    for f in _everywhere(mesh, layers.causal() & layers.documents(segments(5, 11))):
        assert _moved_by(f, 16, 0) == [0, 1, 2, 3, 4]


def fault_window_leaks(mesh):
    for f in _everywhere(mesh, layers.sliding_window(3)):
        assert _moved_by(f, 16, 3) == [3, 4, 5]


def fault_padding_gives_nan(mesh):
    for f in _everywhere(mesh, layers.causal() & layers.documents(segments(4, 4, -8))):
        out, gradients = _backward(f)(*randn(3, 16, 2, 4))
        assert out[:8].all() and not out[8:].any()
        assert all(g.isfinite().all() and not g[8:].any() for g in gradients)


def fault_tokens_lost(mesh):
    docs = segments(7) if mesh.size == 2 else segments(1, 7, 5)
    qkv, seen = randn(3, len(docs), 2, 4), reference.causal(len(docs)) & reference.documents(docs)
    for f in _everywhere(mesh, layers.causal() & layers.documents(docs)):
        assert_close(_backward(f)(*qkv), _backward(lambda *qkv: reference.attention(*qkv, seen))(*qkv))


def fault_new_boundaries_recompile(mesh):
    def attend(q, k, v, cu_seqlens):
        mask = layers.causal() & layers.documents(layers.segments_from_cu_seqlens(cu_seqlens, 16))
        return sharded_attention(q, k, v, mask, mesh=mesh, layout="zigzag", strategy="ring")

    graphs = []
    torch.compiler.reset()
    ours, theirs = jit(attend), torch.compile(attend, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for lengths in ((5, 11, 0), (1, 2, 13), (16, 0, 0), (7, 1, 8)):
        qkv, seen = randn(3, 16, 2, 4), reference.causal(16) & reference.documents(segments(*lengths))
        for f in (ours, theirs):
            assert_close(f(*qkv, torch.tensor([0, *lengths]).cumsum(0)), reference.attention(*qkv, seen))
    assert ours.compiles == len(graphs) == 1


def fault_forward_mode_is_wrong(mesh):
    (x, direction), step = randn(2, 3, 12, 2, 4), 1e-6
    for attend in _everywhere(mesh, layers.causal() & layers.documents(segments(5, 7))):
        for f in (lambda x, attend=attend: attend(*x), grad(_loss(attend))):
            assert_close(
                jvp(f, (x,), (direction,))[1], (f(x + step * direction) - f(x - step * direction)) / (2 * step)
            )


FAULTS = {
    2: [fault_documents_leak, fault_tokens_lost, fault_new_boundaries_recompile, fault_forward_mode_is_wrong],
    4: [fault_window_leaks, fault_padding_gives_nan, fault_tokens_lost],
}


@pytest.mark.parametrize(("ranks", "fault"), [(ranks, fault) for ranks in FAULTS for fault in FAULTS[ranks]])
def test_fault(ranks, fault):
    fault(Mesh.simulated(seq=ranks))


def check_bfloat16(mesh, strategy):
    q, k, v, dout = (torch.randn(512, heads, 32).bfloat16() for heads in (8, 2, 2, 8))

    def gradients(f, dtype):
        return torch.func.vjp(f, q.to(dtype), k.to(dtype), v.to(dtype))[1](dout.to(dtype))

    exact = gradients(lambda *qkv: reference.attention(*qkv, reference.causal(512)), torch.float64)
    one = gradients(lambda *qkv: layers.attention(*qkv, layers.causal()), torch.bfloat16)
    many = gradients(
        lambda *qkv: sharded_attention(*qkv, layers.causal(), mesh=mesh, strategy=strategy), torch.bfloat16
    )
    for a, b, true in zip(many, one, exact, strict=True):
        assert a.dtype == torch.bfloat16 and (a - true).norm() <= 2 * (b - true).norm()


@pytest.mark.parametrize(("ranks", "strategy"), [(1, "ring"), (2, "ring"), (4, "ring"), *((8, s) for s in STRATEGIES)])
def test_bfloat16_error_does_not_grow_with_the_ranks(ranks, strategy):
    check_bfloat16(Mesh.simulated(seq=ranks), strategy)
