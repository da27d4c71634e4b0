"""The fused products of a gated MLP, against float64.

Without a GPU only the rewriting of the graph is tested, in float32, with the kernels' definitions in their place.
"""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map

import layers
import parallel
import zoo
from layers._core.remat import run_region
from layers._gated.ops import BLOCK
from parallel._jit.backend import executable
from parallel._jit.passes import fusions

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
pytestmark = pytest.mark.skipif(torch.cuda.is_available() and not HOPPER, reason="needs Hopper, or no GPU")
PLACE, ERROR = (("cuda", torch.bfloat16), 1.5e-2) if HOPPER else (("cpu", torch.float32), 1e-5)


@torch.library.impl("funczoo::gated_product", "cpu")
def gated_product(x, weights, keep):
    gate, up = (x @ half.flatten(0, 1).T for half in weights.unflatten(0, (-1, 2, BLOCK)).unbind(1))
    return F.silu(gate) * up, gate[: len(x) * keep], up[: len(x) * keep]


@torch.library.impl("funczoo::gated_gradient", "cpu")
def gated_gradient(dy, down, gate, up, again):
    dhidden, active = dy @ down, F.silu(gate)
    both = torch.cat([torch.ops.aten.silu_backward(dhidden * up, gate), dhidden * active], 1)
    return both, (active * up)[: len(dy) * again]


@pytest.fixture
def launched(monkeypatch):
    """The names of the products in each compiled graph. Only a GPU goes on to Inductor."""
    names, inductor = [], executable.inductor

    def note(module, inputs):
        names.extend(node.target.name().split("::")[1] for node in module.graph.nodes if hasattr(node.target, "name"))
        return inductor(module, inputs) if HOPPER else module.forward

    monkeypatch.setattr(executable, "inductor", note)
    monkeypatch.setattr(executable, "_COMPILED", {})
    monkeypatch.setattr(fusions, "takes_fused_products", lambda x: x.dtype == PLACE[1])
    monkeypatch.setattr(fusions, "runs_gluon", lambda x: True)
    return lambda: tuple(map(names.count, ("gated_product", "gated_gradient", "mm")))


def check(f, *inputs, donate=()):
    inputs = tree_map(lambda x: x.to(*PLACE), [dict(sorted(x.items())) if type(x) is dict else x for x in inputs])
    want = f(*tree_map(lambda x: x.cpu().double(), inputs))
    got = parallel.jit(f, donate=donate)(*inputs)
    for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
        assert a.shape == b.shape and (a.cpu() - b).norm() < ERROR * b.norm()


def with_gradients(module, policy):
    def f(params, x, dy):
        y, pull = torch.func.vjp(lambda *args: run_region(layers.apply, (module, *args), {}, policy), params, x)
        return y, pull(dy)

    return f


@pytest.mark.parametrize(
    ("options", "policy", "counts"),
    [
        ({}, "none", (1, 1, 5)),
        ({}, "keep_attention", (1, 1, 7)),
        ({"bias": True}, "none", (0, 1, 4)),
        ({"activation": "gelu"}, "none", (0, 0, 9)),
        ({"hidden": 384}, "none", (0, 0, 9)),
    ],
)
def test_an_mlp_and_its_gradients(options, policy, counts, launched):
    mlp = layers.MLP(80, **{"hidden": 512, "std": 0.2} | options)
    check(with_gradients(mlp, policy), layers.init(mlp), *torch.randn(2, 3, 50, 80))  # no size fills its last tile
    assert launched() == counts


@pytest.mark.parametrize("policy", ["none", "full"])
@pytest.mark.quick("none")
def test_a_hessian_product_reads_what_the_fused_product_keeps(policy, launched):
    mlp = layers.MLP(80, 512, std=0.1)

    def f(params, direction, x, dy):
        return torch.func.jvp(lambda p: with_gradients(mlp, policy)(p, x, dy), (params,), (direction,))[1]

    check(f, layers.init(mlp), layers.init(mlp, seed=1), *torch.randn(2, 3, 50, 80))
    assert policy == "full" or launched()[0] == 1


def test_the_batched_products_of_per_example_norms(launched):
    model = zoo.Model(zoo.preset("tiny", layers=1, dim=32, mlp_dim=256))
    batch = zoo.Batch.from_tokens(torch.randint(257, (3, 50)))
    check(lambda params: zoo.per_example_norms(model, params, batch.to(params["norm.weight"].device)), model.init())
    assert launched()[:2] == (1, 1)


@pytest.mark.parametrize("dim", [16, 4096] if HOPPER else [16])  # the backward kernel has two forms
def test_more_tiles_than_programs_and_a_frozen_weight(dim, launched):
    mlp, rows = layers.MLP(dim, 256, std=1.6 / dim**0.5), (40_000 if dim == 16 else 17_000) if HOPPER else 2100

    def f(params, x, dy):
        y, pull = torch.func.vjp(lambda x: run_region(layers.apply, (mlp, params, x), {}, "none"), x)
        return y, pull(dy)

    check(f, layers.init(mlp), *torch.randn(2, rows, dim))
    assert launched() == (1, 1, 2)


@pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")
def test_the_many_short_programs_that_run_among_ranks(launched, monkeypatch):
    from layers._kernels import products

    gpu = torch.empty(0, device="cuda").device
    monkeypatch.setattr(products, "COMMUNICATING", {gpu})
    monkeypatch.setattr(products, "_WAVES", 2)  # so that they still have more than one tile
    assert products.programs_for(40_000, 256, gpu) == 2 * products.programs_on(gpu)
    test_more_tiles_than_programs_and_a_frozen_weight(16, launched)


def test_a_gate_that_is_read_elsewhere_or_feeds_a_weight(launched):
    def read(x, a, b):
        gate = x @ a.T
        return gate.exp(), F.silu(gate) * (x @ b.T)

    def fed(x, a, b):
        gate = x @ a.T
        return F.silu(gate) * (x @ (b + gate[0, :, None]).T)

    inputs = torch.randn(20, 16), torch.randn(256, 16) / 8, torch.randn(256, 16)
    check(read, *inputs)
    assert launched() == (1, 0, 0)
    check(fed, *inputs)
    assert launched() == (1, 0, 2)


def test_a_donated_input_is_read_before_it_is_overwritten(launched):
    check(lambda x, a, b: (x + 1, F.silu(x @ a.T) * (x @ b.T)), torch.randn(20, 16), *torch.randn(2, 256, 16), donate=0)
    assert launched() == (1, 0, 0)


def test_gradients_that_the_kernel_cannot_take_are_left_alone(launched):
    def sliced(dy, down, gate, up):
        d, gate = dy @ down, gate[:, 1:]
        return d * F.silu(gate), torch.ops.aten.silu_backward(d * up, gate)

    def circular(dy, down, gate, up):
        d = dy @ down
        dup = d * F.silu(up)
        return dup, torch.ops.aten.silu_backward(d * dup.tanh(), up)

    for f in (sliced, circular):
        check(f, torch.randn(2, 9, 16), torch.randn(16, 256) / 4, torch.randn(2, 10, 256), torch.randn(2, 9, 256))
    assert launched() == (0, 0, 2)


def test_both_passes_in_one_graph(launched):
    mlp = layers.MLP(16, 256, std=0.4)

    def f(params, x):
        with torch.enable_grad():
            leaves = {name: w.detach().requires_grad_() for name, w in params.items()}
            return torch.autograd.grad(layers.apply(mlp, leaves, x).square().sum(), [leaves[n] for n in sorted(leaves)])

    check(f, layers.init(mlp), torch.randn(2, 30, 16))
    assert launched() == (1, 1, 4)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "fused with its matrix products"),
        ({"hidden": 100}, "not fused, as its widths must be multiples of 16 and of 256, and are 32 and 100"),
        ({"bias": True}, "not fused, as it is not in the form silu(x @ a.T) * (x @ b.T), with no bias"),
        ({"dtype": torch.float64}, "not fused, as that takes 8,192 rows or more of bfloat16 on a Hopper GPU, and this"),
    ],
)
def test_a_fusion_says_why_it_does_not_apply(changes, expected, launched):
    mlp, dtype = layers.MLP(32, changes.get("hidden", 256), bias="bias" in changes), changes.get("dtype", PLACE[1])
    params, x = layers.init(mlp, dtype=dtype, device=PLACE[0]), torch.ones(8, 32, dtype=dtype, device=PLACE[0])
    traced = parallel.jit(layers.remat(lambda x: layers.apply(mlp, params, x))).trace(x)
    before, (line,) = traced.graph, traced.fusions()
    assert line.startswith(f"block0, silu: {expected}") and traced.graph == before


def test_the_products_of_adapted_layers_add_into_one_result(monkeypatch):
    seen, inductor = [], executable.inductor

    def note(module, inputs):
        seen.extend(len(node.args[0]) for node in module.graph.nodes if "summed_products" in str(node.target))
        return inductor(module, inputs)

    def adapted(x, w, a, b):
        return F.linear(x, w) + F.linear(F.linear(x, a) * 2, b)

    def f(x, first, second, dy):
        block = functools.partial(run_region, lambda x, p, q: adapted(x, *p) * adapted(x, *q).tanh())
        y, pull = torch.func.vjp(lambda *args: block(args, {}, "none"), x, first, second)
        return y, pull(dy)

    monkeypatch.setattr(executable, "inductor", note)
    x, dy = torch.randn(2, 2, 1700, 320)
    check(f, x, *([torch.randn(shape) / 20 for shape in [(320, 320), (4, 320), (320, 4)]] for _ in "pq"), dy)
    assert seen == [2, 2, 3]  # in the backward pass, both adapters' products are one
