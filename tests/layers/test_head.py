"""The loss head against dense cross-entropy."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap
from torch.testing import assert_close

import layers
from layers._head import hessian_op, ops, second_order
from tests.layers.battery import MODES, TRANSFORMS, assert_near, check, in_mode, peak_bytes, run

VOCAB = 11
TARGETS = torch.tensor([[3, -100, 0, 10, 7], [-100, -100, 1, 1, 5]])


def dense(hidden, weight, targets, softcap=None):
    logits = hidden.double() @ weight.double().T
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    chosen = (logits.log_softmax(-1) * (targets[..., None] == torch.arange(len(weight)))).sum(-1)
    return -chosen


def compare(method, softcap, transform, mode, targets=TARGETS):
    def theirs(hidden, weight):
        each = dense(hidden, weight, targets, softcap)
        return each.sum() if method == "total_loss" else each

    def ours(hidden, weight):
        logits = layers.Logits(hidden, weight, softcap)
        return logits.total_loss(targets) if method == "total_loss" else logits.token_losses(targets)

    inputs = [torch.randn(*shape, dtype=torch.float64) / 2 for shape in ((*targets.shape, 6), (VOCAB, 6))]
    check(ours, theirs, inputs, transform, mode)


METHODS = ["token_losses", "total_loss"]
SOFTCAPS = {
    "value": None,
    "backward": 1.5,
    "grad": 2,
    "vmap": None,
    "vmap(grad)": 1.5,
    "vmap_first(grad)": 2,
    "grad(vmap_last)": None,
    "jvp": 1.5,
    "jvp(grad)": 2,
    "grad(grad)": None,
    "grad(jvp)": 1.5,
    "jvp(jvp)": 2,
    "jvp(vmap(grad))": None,
    "jacrev": 1.5,
}
# The method and the softcap with which torch.compile takes each transform.
COMPILED = {
    "value": ("total_loss", None),
    "backward": ("token_losses", 1.5),
    "grad": ("total_loss", None),
    "vmap": ("total_loss", 1.5),
    "vmap(grad)": ("token_losses", None),
    "vmap_first(grad)": ("total_loss", 1.5),
    "grad(vmap_last)": ("total_loss", None),
    "jvp": ("token_losses", 1.5),
    "jvp(grad)": ("total_loss", None),
    "grad(grad)": ("total_loss", 1.5),
    "grad(jvp)": ("token_losses", None),
    "jvp(jvp)": ("total_loss", 1.5),
    "jvp(vmap(grad))": ("total_loss", None),
    "jacrev": ("token_losses", 1.5),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("mode", ["eager", "jit"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(method, transform, mode):
    compare(method, SOFTCAPS[transform], transform, mode)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.quick("backward", "grad", "jvp")
def test_transforms_under_torch_compile(transform):
    compare(*COMPILED[transform], transform, "compile")


@pytest.mark.parametrize("tokens", [1, 63, 64, 65, 129])
@pytest.mark.parametrize("method", METHODS)
def test_chunk_boundaries(monkeypatch, method, tokens):
    chunks = ops.chunks
    for module in (ops, hessian_op, second_order):
        monkeypatch.setattr(module, "chunks", lambda hidden, vocab: chunks(hidden, 1 << 30))
    assert len(list(ops.chunks(torch.empty(1, tokens), VOCAB))) == -(-tokens // 64)
    for transform in ("vmap(grad)", "jvp(grad)"):
        compare(method, 3.0, transform, "eager", torch.randint(VOCAB, (tokens,)))


@pytest.mark.parametrize("mode", MODES)
def test_vmap_over_targets_alone(mode):
    hidden, weight = torch.randn(5, 6).double(), torch.randn(VOCAB, 6).double()
    ours = vmap(lambda t: grad(lambda w: layers.Logits(hidden, w).total_loss(t))(weight))
    theirs = vmap(lambda t: grad(lambda w: dense(hidden, w, t).sum())(weight))
    assert_near(in_mode(lambda t: ours(t), mode)(TARGETS), theirs(TARGETS))


def test_dense_and_vmap_over_a_function_that_returns_logits():
    hidden, weight = torch.randn(2, 5, 6), torch.randn(VOCAB, 6)
    logits = vmap(lambda x: layers.Logits(x, weight, 2.0))(hidden)
    again = vmap(layers.Logits.dense)(logits)
    assert_near(F.cross_entropy(again.mT, TARGETS, reduction="none"), dense(hidden, weight, TARGETS, 2.0))


@pytest.mark.parametrize("method", METHODS)
def test_no_targets_give_zero_loss_and_gradient(method):
    def f(hidden, weight):
        return getattr(layers.Logits(hidden, weight), method)(torch.full((4,), -100))

    inputs = torch.randn(4, 6), torch.randn(VOCAB, 6)
    assert not any(x.any() for transform in ("value", "grad") for x in run(f, inputs, transform))


@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("method", METHODS)
def test_bfloat16_is_as_accurate_as_torch(method, weight_dtype):
    hidden, weight = torch.randn(200, 32).bfloat16(), (torch.randn(300, 32) / 4).to(weight_dtype)
    targets = torch.randint(300, (200,))
    ours = grad(lambda h, w: getattr(layers.Logits(h, w), method)(targets).sum(), (0, 1))(hidden, weight)
    torchs = grad(lambda h, w: F.cross_entropy((h @ w.bfloat16().T).float(), targets, reduction="sum"), (0, 1))
    exact = grad(lambda h, w: dense(h, w, targets).sum(), (0, 1))(hidden.double(), weight.double())
    for a, b, e in zip(ours, torchs(hidden, weight), exact, strict=True):
        assert a.dtype == b.dtype and (a - e).norm() <= 2 * (b - e).norm()
    assert getattr(layers.Logits(hidden, weight), method)(targets).dtype == torch.float32


@pytest.mark.parametrize("transform", ["backward", "jvp(grad)"])
def test_autocast_changes_nothing_inside(transform):
    inputs = torch.randn(2, 5, 6), torch.randn(VOCAB, 6)
    with torch.autocast("cpu"):
        check(
            lambda *xs: layers.Logits(*xs).token_losses(TARGETS),
            lambda *xs: dense(*xs, TARGETS),
            inputs,
            transform,
            "eager",
        )


@pytest.mark.parametrize(("transform", "tokens"), [("grad", 2048), ("jvp(grad)", 2048)])
def test_all_the_logits_are_never_held(transform, tokens):
    def peak(tokens):
        inputs, targets = (torch.randn(tokens, 2), torch.randn(16384, 2)), torch.randint(16384, (tokens,))
        return peak_bytes(lambda: run(lambda *xs: layers.Logits(*xs).total_loss(targets), inputs, transform))

    assert peak(tokens) - peak(tokens // 2) < tokens * 16384 * 4 / 50


def test_torch_compile_serves_new_lengths_with_one_dynamic_graph():
    f = in_mode(lambda h, w, t: grad(lambda w: layers.Logits(h, w, 2.0).total_loss(t))(w), "compile")
    for i, tokens in enumerate([3, 4, 5, 7]):
        h, w, t = torch.randn(tokens, 6).double(), torch.randn(VOCAB, 6).double(), torch.randint(VOCAB, (tokens,))
        with torch.compiler.set_stance("fail_on_recompile" if i > 1 else "default"):
            actual = f(h, w, t)
        assert_near(actual, grad(lambda w, h, t: dense(h, w, t, 2.0).sum())(w, h, t))


@pytest.mark.parametrize(
    ("targets", "softcap", "error", "message"),
    [
        (torch.tensor([0, 11]), None, IndexError, "Target 11 is outside the vocabulary of 11"),
        (torch.tensor([0, -1]), None, IndexError, "use -100"),
        (torch.tensor([0]), None, ValueError, r"hidden \(2, 6\), weight \(11, 6\) and targets \(1,\)"),
        (torch.zeros(2), None, TypeError, "integer tensor"),
        ([0, 1], None, TypeError, "integer tensor"),
        (torch.tensor([0, 1], device="meta"), None, ValueError, "one device"),
        (torch.tensor([0, 1]), -1.0, ValueError, "softcap must be positive"),
    ],
)
def test_errors(targets, softcap, error, message):
    with pytest.raises(error, match=message):
        layers.Logits(torch.randn(2, 6), torch.randn(VOCAB, 6), softcap).token_losses(targets)


@pytest.mark.parametrize("summed", [False, True])
def test_a_frozen_weight_costs_no_product_and_can_still_be_differentiated_from_outside(summed):
    hidden, weight, targets = torch.randn(9, 4).double(), torch.randn(7, 4).double(), torch.randint(7, (9,))

    def ours(hidden, weight):
        logits = layers.Logits(hidden, weight)
        return logits.total_loss(targets) if summed else logits.token_losses(targets).sum()

    def dense(hidden, weight):
        return torch.nn.functional.cross_entropy(hidden @ weight.T, targets, reduction="sum")

    with torch.profiler.profile() as profile:
        got = torch.func.grad(ours)(hidden, weight)
    assert_close(got, torch.func.grad(dense)(hidden, weight))
    assert not any(event.name == "aten::addmm_" for event in profile.events())
    for outer, argnum in itertools.product((torch.func.jacrev, torch.func.jacfwd), (0, 1)):
        assert_close(*(outer(torch.func.grad(f), argnum)(hidden, weight) for f in (ours, dense)))


def test_a_cpu_computes_no_logits_for_tokens_without_a_target():
    hidden, weight = torch.randn(40, 6), torch.randn(VOCAB, 6)
    targets = torch.where(torch.arange(40) % 10 == 3, 5, -100)
    with torch.profiler.profile(record_shapes=True) as profile:
        grad(lambda hidden: layers.Logits(hidden, weight).token_losses(targets).square().sum())(hidden)
    assert {event.input_shapes[0][0] for event in profile.events() if event.name == "aten::mm"} == {4}
