"""The GPU's head on the scored tokens alone, against dense float64. Without a GPU, Triton's interpreter runs it."""

import math

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

import triton

import layers
from layers._head import ops, triton_odds
from tests.compiling import launched

GPU = torch.cuda.is_available()
DEVICE, DTYPE, TOLERANCE = ("cuda", torch.bfloat16, 2**-7) if GPU else ("cpu", torch.float32, 2e-6)
pytestmark = pytest.mark.skipif(GPU and torch.cuda.get_device_capability()[0] != 9, reason="needs Hopper")
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


@pytest.fixture
def small(monkeypatch):
    """Small inputs take these kernels, in chunks of 256, and memory that is not written holds NaN."""
    monkeypatch.setattr(ops, "takes_fused_products", lambda x: True)
    monkeypatch.setattr(ops, "_SMALLEST_VOCAB", 1)
    monkeypatch.setattr(ops, "tokens_in_chunk", lambda vocab, gpu: 256)
    monkeypatch.setattr(ops, "_on_all_", None)
    empty = torch.Tensor.new_empty

    def spoiled(*args, **options):
        return x.fill_(math.nan) if (x := empty(*args, **options)).is_floating_point() else x

    monkeypatch.setattr(torch.Tensor, "new_empty", spoiled)


def problem(tokens, scored, vocab, width, spread=1):
    """The ignored rows of hidden and of the cotangent are NaN."""
    torch.manual_seed(scored)
    hidden, weight = torch.randn(tokens, width), torch.randn(vocab, width) * spread / width**0.5
    hidden, weight = ((x * 64).round().div(64).to(DEVICE, DTYPE) for x in (hidden, weight))  # exact logits in float32
    targets, cotangent = torch.randint(vocab, (tokens,), device=DEVICE), torch.randn(tokens, device=DEVICE)
    ignored = torch.randperm(tokens, device=DEVICE)[scored:]
    hidden[ignored], targets[ignored], cotangent[ignored] = math.nan, -100, math.nan
    return hidden, weight, targets, cotangent


def ours(hidden, weight, targets, cotangent):
    losses, pull_back = torch.func.vjp(lambda *xs: layers.Logits(*xs).token_losses(targets), hidden, weight)
    return losses, *pull_back(cotangent)


def check(found, hidden, weight, targets, cotangent):
    kept = targets != -100
    losses, pull_back = torch.func.vjp(
        lambda h, w: F.cross_entropy(h[kept] @ w.T, targets[kept], reduction="none"), hidden.double(), weight.double()
    )
    exact = losses.new_zeros(len(kept)).masked_scatter(kept, losses), *pull_back(cotangent[kept].double())
    for got, want, tolerance in zip(found, exact, (2e-6, TOLERANCE, TOLERANCE), strict=False):
        assert (got - want).norm() <= tolerance * want.norm()
    assert not found[0][~kept].any() and not found[1][~kept].any()


@pytest.mark.parametrize(
    ("scored", "width", "spread"), [(0, 80, 1), (1, 80, 1), (129, 80, 100), (256, 80, 1), (321, 144, 1), (513, 80, 1)]
)
@pytest.mark.quick("0-*", "129-*", "321-*")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_any_number_of_scored_tokens(small, scored, width, spread):
    """With a spread of 100, the odds are made a second time. A width of 144 has the other shape of tiles."""
    inputs = problem(513, scored, 300, width, spread)
    check(ours(*inputs), *inputs)


def test_a_frozen_weight_strided_rows_and_vmap(small):
    hidden, weight, targets, cotangent = problem(140, 50, 300, 80)

    def one(hidden, targets, cotangent):
        losses, pull_back = torch.func.vjp(lambda h: layers.Logits(h, weight).token_losses(targets), hidden)
        return losses, *pull_back(cotangent)

    rows = (x.unflatten(0, (2, 70)) for x in (F.pad(hidden, (1, 0))[:, 1:], targets, cotangent))
    check([x.flatten(0, 1) for x in torch.func.vmap(one)(*rows)], hidden, weight, targets, cotangent)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_bad_target_gives_nan(small):
    hidden, weight, _, cotangent = problem(5, 5, 300, 80)
    losses, dhidden, _ = ours(hidden, weight, torch.tensor([-100, 300, -1, 2**32 + 1, 2], device=DEVICE), cotangent)
    assert losses.isnan().tolist() == dhidden.isnan().all(1).tolist() == [False, True, True, True, False]


def test_no_odds_are_made_beyond_the_last_scored_tile(small):
    hidden, weight, targets, cotangent = problem(300, 300, 300, 80)
    targets[100:] = -100
    odds = triton_odds.losses_and_odds(hidden, weight, targets, targets.new_tensor(100).int(), cotangent)[1]
    assert odds[:128].isfinite().all() and odds[128:, 1:].isnan().all()


@needs_gpu
def test_a_graph_follows_the_count_and_nothing_waits_or_compiles(monkeypatch):
    """At sizes that take these kernels by themselves, in two chunks."""
    monkeypatch.setattr(ops, "_on_all_", None)
    monkeypatch.setattr(ops, "tokens_in_chunk", lambda vocab, gpu: 8192)
    sizes, compiled, graph = (8201, 512), [], torch.cuda.CUDAGraph()
    ours(*(inputs := problem(9280, 1026, *sizes)))
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        found = ours(*inputs)
    for scored in 9280, 1026, 0, 8193:
        for fixed, new in zip(inputs, problem(9280, scored, *sizes), strict=True):
            fixed.copy_(new)
        graph.replay()
        check(found, *inputs)
    check(ours(*(other := problem(8300, 77, *sizes))), *other)
    assert not compiled


COMPILE = """
from layers._head import triton_scored
from layers._kernels import products

products.programs_on = lambda device: 132
for width in 512, 576:
    x, losses = torch.empty(512, width, dtype=torch.bfloat16), torch.empty(512)
    for gradients in (), (losses, x, x.float()):
        triton_scored.on_scored_(losses, x, x, losses.long(), [slice(0, 256), slice(256, 512)], *gradients)
"""


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="the other tests compile them")
def test_the_kernels_compile_for_hopper_and_fit_its_shared_memory():
    used = launched(COMPILE)
    assert 128 << 10 < max(map(int, used)) <= 227 << 10
