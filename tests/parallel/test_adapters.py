"""The rewrites of LoRA's products, against float64.

Without a GPU they run in float32, and definitions stand in for the kernels in Gluon.
"""

import collections

import pytest
import torch
import torch.nn.functional as F

from layers._core.remat import run_region
from parallel._jit.backend import executable
from parallel._jit.ir import sums
from parallel._jit.passes import adapters
from tests.parallel.test_fusions import HOPPER, check

pytestmark = pytest.mark.skipif(torch.cuda.is_available() and not HOPPER, reason="needs Hopper, or no GPU")


@pytest.fixture
def launched(monkeypatch):
    """How often each operator is in the compiled graphs, with small tensors rewritten too."""
    counts, inductor = collections.Counter(), executable.inductor

    def note(module, inputs):
        counts.update(node.target.name().split("::")[1] for node in module.graph.nodes if hasattr(node.target, "name"))
        return inductor(module, inputs) if counts["use inductor"] else module.forward

    monkeypatch.setattr(executable, "inductor", note)
    monkeypatch.setattr(executable, "_COMPILED", {})
    monkeypatch.setattr(adapters, "_FEWEST", 1)
    monkeypatch.setattr(sums, "_FEWEST", 1)
    monkeypatch.setattr(sums, "_THIN", 72)
    return counts


def layer(inputs, outputs, rank):
    """A weight, and with a rank its adapter."""
    adapter = [torch.randn(rank, inputs) / inputs**0.5, torch.randn(outputs, rank) / rank**0.5] if rank else []
    return torch.randn(outputs, inputs) / inputs**0.5, adapter


def adapted(x, weight, adapter):
    out = F.linear(x, weight)
    return out + F.linear(F.linear(x, adapter[0]) * 0.75, adapter[1]) if adapter else out


def check_block(block, layers, policy="none", rows=(3, 50)):
    """The result of block(x, *functions), and its gradients for x and the adapters. No size fills its last tile."""

    def f(weights, adapters, x, dy):
        def run(x, weights, adapters):
            return block(x, *(lambda x, each=each: adapted(x, *each) for each in zip(weights, adapters, strict=True)))

        y, pull = torch.func.vjp(lambda x, adapters: run_region(run, (x, weights, adapters), {}, policy), x, adapters)
        return y, pull(dy)

    weights, adapters = map(list, zip(*layers, strict=True))
    check(f, weights, adapters, torch.randn(*rows, weights[0].shape[1]), torch.randn(*rows, len(weights[-1])))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_adapters_that_share_an_input_read_it_once(compiled, launched):
    launched["use inductor"] = compiled
    check_block(lambda x, q, k, v: q(x) * k(x).tanh() * v(x), [layer(80, 96, rank) for rank in (3, 16, 1)])
    assert launched["mm"] == 2 + 6  # x @ a and its gradient for all three, and dy @ b and b's gradient for each


def test_thin_products_that_cannot_run_together_stay_apart(launched):
    def fed(x, a, b):
        first = x @ a
        return x @ (b + first[0])

    def far_apart(x, a, b):
        return (x @ a).tanh(), x @ (b * x.T.exp().mean(1, keepdim=True))

    def other_values(x, a, b):
        return x[:80] @ a, x[1:81] @ b, x[:80].T @ a

    for f, count in (fed, 2), (far_apart, 2), (other_values, 3):
        launched.clear()
        check(f, torch.randn(90, 80), *torch.randn(2, 80, 4))
        assert launched["mm"] == count


def test_joined_products_read_a_donated_input_before_it_is_overwritten(launched):
    check(lambda x, a, b: (x + 1, x @ a, x @ b), torch.randn(90, 80), *torch.randn(2, 80, 4), donate=0)
    assert launched["mm"] == 1
