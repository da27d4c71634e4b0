"""The head's divergences and entropy against dense float64."""

import itertools
import json

import pytest
import torch
from torch.func import grad, jacfwd, jacrev, vmap
from torch.utils._python_dispatch import TorchDispatchMode

import parallel
from layers import Logits
from layers._head import divergence_op, divergence_rules, ops
from parallel._jit.backend import replay
from tests.layers.battery import TRANSFORMS, assert_near, check, peak_bytes, run

WHERE = torch.tensor([[1, 0, 1, 1, 1], [0, 0, 1, 1, 1]]).bool()
# method, beta, temperature, softcaps
CASES = {
    "forward": ("total", 0, 1, (None, None)),
    "reverse": ("token", 1, 2.0, (1.5, None)),
    "mixed": ("total", 0.3, 0.7, (2, 3.0)),
    "entropy": ("entropy", 0, 1.5, (2.5,)),
}


def heads(tokens=(2, 5), vocab=11, count=2):
    shapes = (*tokens, 6), (vocab, 6), (*tokens, 4), (vocab, 4)
    return [torch.randn(shape, dtype=torch.float64) / 2 for shape in shapes[: 2 * count]]


def functions(method, beta, temperature, softcaps, where=WHERE):
    def ours(*xs):
        p, *q = [Logits(xs[2 * i], xs[2 * i + 1], cap) for i, cap in enumerate(softcaps)]
        if method == "entropy":
            return p.token_entropies(temperature=temperature)
        if method == "total":
            return p.total_divergence(*q, where.to(xs[0].device), beta=beta, temperature=temperature)
        return p.token_divergences(*q, beta=beta, temperature=temperature)

    def dense(*xs):
        logits = [hidden.double() @ weight.double().T for hidden, weight in zip(xs[::2], xs[1::2], strict=True)]
        logits = [x if cap is None else cap * (x / cap).tanh() for x, cap in zip(logits, softcaps, strict=True)]
        p, q = ((x / temperature).softmax(-1) for x in (logits[0], logits[-1]))
        if method == "entropy":
            return -(p * p.log()).sum(-1)

        def kl(a, b):
            return (a * (a / b).log()).sum(-1)

        m = beta * p + (1 - beta) * q
        each = kl(p, q) if beta == 0 else kl(q, p) if beta == 1 else beta * kl(p, m) + (1 - beta) * kl(q, m)
        return (each * where).sum() if method == "total" else each

    return ours, dense


def compare(case, transform, mode):
    check(*functions(*CASES[case]), heads(count=len(CASES[case][3])), transform, mode)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("mode", ["eager", "jit"])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.quick("*-eager-*", "grad-jit-*", "jvp(grad)-jit-mixed")
def test_transforms(case, transform, mode):
    compare(case, transform, mode)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["jit+inductor", "compile"])
@pytest.mark.parametrize(
    ("transform", "case"),
    [("grad", "forward"), ("vmap(grad)", "reverse"), ("jvp(grad)", "mixed"), ("grad(grad)", "entropy")],
)
def test_compiled(case, transform, mode):
    compare(case, transform, mode)


@pytest.mark.parametrize("tokens", [1, 64, 65, 129])
@pytest.mark.parametrize("method", ["token", "total"])
def test_boundaries_of_chunks_and_slices(monkeypatch, method, tokens):
    for module in (divergence_op, divergence_rules):
        monkeypatch.setattr(module, "chunks", lambda hidden, vocab: ops.chunks(hidden, 1 << 30))
    monkeypatch.setattr(divergence_op, "_tokens_in_slice", lambda *_: 24)
    pair = functions(method, 0.5, 2.0, (None, 3.0), torch.arange(tokens) % 3 != 1)
    for transform in ("vmap(grad)", "jvp(grad)"):
        check(*pair, heads((tokens,)), transform, "eager")


@pytest.mark.parametrize("beta", [0, 0.5, 1])
@pytest.mark.parametrize(("method", "passes"), [("total", 1), ("token", 2)])
def test_only_the_wanted_gradients_cost_a_product(method, passes, beta):
    (ours, dense), inputs = functions(method, beta, 2.0, (None, 3.0)), heads()
    for wanted in [(0,), (1,), (2,), (2, 3), (0, 3), (0, 1, 2, 3)]:
        with torch.profiler.profile() as profile:
            got = grad(lambda *xs: ours(*xs).sum(), wanted)(*inputs)
        assert_near(got, grad(lambda *xs: dense(*xs).sum(), wanted)(*inputs))
        products = [event for event in profile.events() if event.name in ("aten::mm", "aten::bmm", "aten::addmm_")]
        assert len(products) == 2 * passes + len(wanted)


@pytest.mark.parametrize("method", ["total", "token"])
def test_a_frozen_head_can_still_be_differentiated_from_outside(method):
    pair, inputs = functions(method, 0, 1, (None, None)), heads()
    for outer, argnum in itertools.product((jacrev, jacfwd), (0, 1, 3)):
        assert_near(*(outer(grad(lambda *xs, f=f: f(*xs).sum(), 2), argnum)(*inputs) for f in pair))


def test_vmap_over_the_counted_tokens_alone():
    inputs = heads((5,))
    assert_near(*(vmap(lambda w, i=i: grad(functions(*CASES["mixed"], w)[i], 3)(*inputs))(WHERE) for i in (0, 1)))


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_probabilities_that_underflow_leave_every_order_finite(beta):
    inputs = [(20 * x).float() for x in heads()]
    ours, _ = functions("total", beta, 1, (None, None))
    assert all(x.isfinite().all() for name in ("value", "grad", "grad(grad)", "jvp") for x in run(ours, inputs, name))


@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
@pytest.mark.parametrize("beta", [0, 0.5, 1])
@pytest.mark.parametrize("dtypes", ["bbbb", "bbbf", "bbff", "ffbf"])
def test_bfloat16_is_as_accurate_as_torch(dtypes, beta, device):
    kinds, where = {"b": torch.bfloat16, "f": torch.float32}, torch.arange(200) % 4 > 0
    inputs = [x.to(device, kinds[kind]) for x, kind in zip(heads((200,), 300), dtypes, strict=True)]
    ours, dense = functions("total", beta, 2.0, (None, 5.0), where)

    def torchs(*xs):
        logits, eye = [(xs[i] @ xs[i + 1].to(xs[i].dtype).T).cpu() for i in (0, 2)], torch.eye(300)
        return dense(logits[0], eye, logits[1], eye)

    exact = grad(dense, (0, 1, 2, 3))(*(x.cpu().double() for x in inputs))
    for a, b, e in zip(*(grad(f, (0, 1, 2, 3))(*inputs) for f in (ours, torchs)), exact, strict=True):
        assert a.dtype == b.dtype and (a.cpu() - e).norm() <= 2 * (b.cpu() - e).norm()
    assert ours(*inputs).dtype == torch.float32


def test_autocast_changes_nothing_inside():
    with torch.autocast("cpu"):
        check(*functions(*CASES["mixed"]), [x.float() for x in heads()], "jvp(grad)", "eager")


@pytest.mark.parametrize(
    ("case", "transform", "tokens"), [("forward", "grad", 1024), ("entropy", "grad", 2048), ("reverse", "jvp", 128)]
)
@pytest.mark.quick("forward-*")
def test_all_the_logits_are_never_held(case, transform, tokens):
    def peak(tokens):
        inputs = [x.float() for x in heads((tokens,), 16384, len(CASES[case][3]))]
        return peak_bytes(lambda: run(functions(*CASES[case], torch.ones(tokens).bool())[0], inputs, transform))

    assert peak(tokens) - peak(tokens // 2) < tokens * 16384 * 4 / 50


@pytest.mark.parametrize("case", CASES)
@pytest.mark.quick("mixed")
def test_the_estimate_of_memory_is_near_what_is_allocated(case):
    inputs = [x.float() for x in heads((100,), 8192, len(CASES[case][3]))]
    ours = functions(*CASES[case], torch.ones(100).bool())[0]
    f = parallel.jit(grad(lambda *xs: ours(*xs).sum(), (0, 1)), compile="trace")
    f(*inputs)
    assert 0.99 < f.trace(*inputs).peak_bytes() / peak_bytes(lambda: f(*inputs)) < 1.4


@pytest.mark.parametrize("case", CASES)
def test_products_keep_the_heads_dtype_and_no_value_is_read(case):
    """A tensor on the meta device has no values to wait for."""
    inputs = [x[None].to("meta", torch.bfloat16) for x in heads((300,), 1000, len(CASES[case][3]))]
    products = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket is torch.ops.aten.mm:
                products.append((len(args[0]), args[0].dtype))
            return op(*args, **kwargs or {})

    _, beta, temperature, softcaps = CASES[case]
    options = json.dumps([softcaps, temperature, beta % 1])
    with Watch():
        divergence_op._run(inputs, torch.ones(1, 300, device="meta"), options, [0])
    assert products == [(300, torch.bfloat16)] * (len(softcaps) + 1)


def test_jit_knows_its_arithmetic_and_may_replay_it():
    inputs = heads()
    graph = parallel.jit(grad(functions(*CASES["forward"])[0], (2, 3)), compile="trace").trace(*inputs)._graph
    assert sum(map(replay._flops, graph.nodes)) == 2 * 10 * 11 * (6 + 3 * 4)
    assert all(replay._can_capture(node, inputs[0].device) for node in replay._operations(graph))


P = Logits(torch.ones(2, 6), torch.ones(11, 6))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: P.token_divergences(P.dense()), TypeError, "other must be layers.Logits"),
        (lambda: P.token_divergences(Logits(P.hidden, P.weight[:9])), ValueError, "got 11 and 9 tokens"),
        (lambda: P.token_divergences(Logits(P.hidden[:1], P.weight)), ValueError, "for the same tokens"),
        (lambda: P.token_divergences(Logits(P.hidden, P.weight.to("meta"))), ValueError, "one device"),
        (lambda: P.token_divergences(P, beta=1.5), ValueError, "beta must be from 0"),
        (lambda: P.token_entropies(temperature=0), ValueError, "temperature must be positive"),
        (lambda: P.token_entropies(temperature=torch.ones(())), TypeError, "Python numbers"),
        (lambda: Logits(P.hidden[:0], P.weight).token_entropies(), ValueError, "at least one"),
        (lambda: P.total_divergence(P, torch.tensor([3, -100])), TypeError, "boolean tensor"),
        (lambda: P.total_divergence(P, torch.ones(1).bool()), ValueError, "tokens' shape"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
