"""The rewrites of LoRA's products, against float64.

Without a GPU they run in float32, and definitions stand in for the kernels in Gluon.
"""

import collections

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

import parallel
import zoo
from layers._adapters import ops
from layers._core import nf4
from layers._core.remat import run_region
from parallel._jit.backend import executable
from parallel._jit.ir import sums
from parallel._jit.passes import adapted_gates, adapters
from tests.layers.interpreter import teach_bfloat16
from tests.parallel.test_fusions import HOPPER, PLACE, check

pytestmark = pytest.mark.skipif(torch.cuda.is_available() and not HOPPER, reason="needs Hopper, or no GPU")


@torch.library.impl("funczoo::adapted_gated_product", "cpu")
def adapted_gated_product(x, weights, inner, b, keep):
    assert inner.shape[1] % 16 == 0
    gate, up = (x @ weights[i].T + inner @ b[i].T for i in range(2))
    return F.silu(gate) * up, gate[: len(x) * keep], up[: len(x) * keep]


@torch.library.impl("funczoo::adapted_gated_gradient", "cpu")
def adapted_gated_gradient(dy, down, dinner, a, gate, up, again):
    assert len(a) % 16 == 0
    return torch.ops.funczoo.gated_gradient(torch.cat([dy, dinner], 1), torch.cat([down, a]), gate, up, again)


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
    monkeypatch.setattr(adapters, "_FEWEST_COLUMNS", 90)
    for module in adapted_gates, adapters:
        monkeypatch.setattr(module, "takes_adapted_products", lambda x: x.dtype == PLACE[1])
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
    check_block(lambda x, q, k, v: q(x) * k(x).tanh() * v(x), [layer(80, 88, rank) for rank in (3, 16, 1)])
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


def test_an_adapter_reads_its_cotangent_once(launched):
    check_block(lambda x, f, g: g(f(x).tanh()), [layer(80, 300, 5), layer(300, 96, 33)])
    assert launched["paired_products"] == 1


def test_products_that_are_no_pair_stay_apart(launched):
    x, b = torch.randn(96, 96), torch.randn(96, 4)
    for f in (
        lambda x, b: x.T @ (x @ b),
        lambda x, b: (x @ b, x.T @ b[:, :3]),
        lambda x, b: (x[:95] @ b, x[1:].T @ b[1:]),
    ):
        check(f, x, b)
    assert not launched["paired_products"]
    check(lambda x, b: (x @ b, x.T @ (b * 3).view(4, 96).T), x, b)  # a pair, whose scale stays where it is
    assert launched["paired_products"] == 1


@pytest.mark.parametrize(
    ("rows", "columns", "rank"),
    [(9001, 14336, 16), (4099, 2051, 5), (70, 2304, 32)] if HOPPER else [(330, 300, 5), (1, 256, 32)],
)
def test_the_paired_kernel(rows, columns, rank, monkeypatch):
    """On one half of a wider matrix, and with b in float32."""
    teach_bfloat16(monkeypatch)
    monkeypatch.setattr(ops, "_PROGRAMS", ops._PROGRAMS if HOPPER else 8)  # so that one block is empty
    dy = torch.randn(rows, 2 * columns, device=PLACE[0]).bfloat16()[:, columns:]
    b, inner = torch.randn(columns, rank, device=PLACE[0]), torch.randn(rows, rank, device=PLACE[0]).bfloat16()
    first, second = (torch.ops.funczoo.paired_products(dy, b, inner) for _ in range(2))
    exact = dy.double() @ b.bfloat16().double(), dy.double().T @ inner.double()
    for shares, again, want, error in zip(first, second, exact, (2**-7, 1e-4), strict=True):  # bfloat16, float32
        assert (shares.double().sum(0) - want).abs().max() < error * want.abs().max() and torch.equal(shares, again)


def mlp(x, gate, up, down):
    return down(F.silu(gate(x)) * up(x))


def fused(launched):
    return launched["adapted_gated_product"], launched["adapted_gated_gradient"]


@pytest.mark.quick("ranks0-*", "ranks2-*", "ranks3-*", "ranks4-*")
@pytest.mark.parametrize(
    ("ranks", "policy", "hidden", "counts"),
    [
        ((16, 16, 16), "none", 512, (1, 1)),
        ((3, 70, 5), "none", 512, (1, 1)),
        ((3, 70, 5), "full", 512, (1, 1)),
        ((4, 4, 4), "full", 512, (1, 1)),
        ((0, 4, 0), "full", 512, (1, 0)),
        ((4, 0, 0), "none", 512, (1, 0)),
        ((0, 0, 4), "none", 512, (0, 1)),
        ((76, 4, 76), "none", 512, (0, 0)),
        ((4, 4, 4), "none", 384, (0, 0)),
    ],
)
def test_a_gated_mlp_with_adapters(ranks, policy, hidden, counts, launched):
    check_block(mlp, [layer(80, hidden, ranks[0]), layer(80, hidden, ranks[1]), layer(hidden, 80, ranks[2])], policy)
    assert fused(launched) == counts


@pytest.mark.slow
def test_all_the_rewrites_under_inductor(launched):
    launched["use inductor"] = True
    check_block(mlp, [layer(96, 512, 16), layer(96, 512, 5), layer(512, 96, 16)])
    assert (*fused(launched), launched["paired_products"], launched["mm"]) == (1, 1, 3, 4)


def test_a_gate_and_an_up_that_cannot_be_made_together_are_left_alone(launched):
    def fed(x, w, v, a, b):
        gate = x @ w.T
        return F.silu(gate) * (x @ v.T + gate[:, :4] @ b.T)

    def other_input(x, w, v, a, b):
        return F.silu(x @ w.T) * adapted(x.flip(0), v, (a, b))

    def scaled_sum(x, w, v, a, b):
        return F.silu(x @ w.T) * torch.add(x @ v.T, x @ a.T @ b.T, alpha=3)

    for f in fed, other_input, scaled_sum:
        check(f, torch.randn(20, 80), *torch.randn(2, 256, 80) / 9, *layer(80, 256, 4)[1])
    assert fused(launched) == (0, 0)


def test_a_fused_gate_with_adapters_says_so(launched):
    (w, _), (v, adapter) = layer(80, 256, 0), layer(80, 256, 4)
    inputs = [x.to(*PLACE) for x in (torch.randn(20, 80), w, v, *adapter)]
    traced = parallel.jit(lambda x, w, v, *adapter: F.silu(x @ w.T) * adapted(x, v, adapter)).trace(*inputs)
    assert traced.fusions() == ["function, silu: fused with its matrix products"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the graphs are the same on a GPU")
@pytest.mark.quick("full-0.0-nf4")
@pytest.mark.parametrize("frozen", ["float32", "nf4"])
@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("remat", ["none", "keep_attention", "full"])
def test_a_step_with_adapters_is_the_eager_one(remat, dropout, frozen, launched):
    base = zoo.Model(zoo.preset("tiny", layers=1, dim=128, mlp_dim=256))
    model, params = zoo.lora.add(base, base.init(), rank=5, alpha=3)
    params |= {name: torch.randn_like(x) / 8 for name, x in params.items() if name.endswith("lora_b")}
    if frozen == "nf4":
        pytest.importorskip("bitsandbytes")
        params |= {n: nf4.quantize(x) for n, x in params.items() if n.removesuffix("weight") + "lora_a" in params}
    optimizer, batch = zoo.optim.sgd(1.0), zoo.Batch.from_tokens(torch.randint(257, (3, 50)))
    state = zoo.TrainState.create(params, optimizer, freeze=["*", "!*.lora_?"])
    got, want = (
        zoo.train_step(model, optimizer, remat=remat, lora_dropout=dropout, compile=compile)(state, batch)[0].params
        for compile in (True, False)
    )
    for name in params.keys() - state.frozen:
        assert (got[name] - want[name]).norm() < 1e-4 * (want[name] - params[name]).norm(), name
    assert fused(launched) == (1, not dropout)


@pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize(("rows", "dim", "rank"), [(9001, 80, 80), (9001, 4096, 16)])  # the backward has two forms
def test_the_gated_kernels_with_more_tiles_than_programs(rows, dim, rank):
    def randn(*shape, scale=1):
        return (torch.randn(shape, device="cuda") * scale).bfloat16()

    x, inner = randn(rows, dim), randn(rows, rank)
    weights, b = ([randn(768, size, scale=size**-0.5) for _ in "gu"] for size in (dim, rank))
    exact = [x.double() @ w.double().T + inner.double() @ v.double().T for w, v in zip(weights, b, strict=True)]
    hidden, gate, up = torch.ops.funczoo.adapted_gated_product(x, weights, inner, b, True)
    down, a = weights[1].T.contiguous(), b[1].T.contiguous()  # so that hidden's cotangent is up
    both, again = torch.ops.funczoo.adapted_gated_gradient(x, down, inner, a, gate, up, True)
    want, pull = torch.func.vjp(lambda gate, up: F.silu(gate) * up, *exact)
    wanted = *exact, want, want, *pull(exact[1])
    for got, each in zip((gate, up, hidden, again, *both.chunk(2, 1)), wanted, strict=True):
        assert ((got - each).norm(dim=1) < 1.5e-2 * each.norm(dim=1)).all()
