"""Under `jit`, a block's tangent and second order read what its earlier passes made."""

import collections

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import layers
import parallel
import zoo
from parallel._jit.ir import graphs
from tests.layers.battery import TRANSFORMS, assert_near
from tests.zoo.small import packed_batch, small_model


def jvp_of_grad(model, params, direction, batch):
    return jvp(grad(lambda p: zoo.loss(model, p, batch)), (params,), (direction,))[1]


def grad_of_grad(model, params, direction, batch):
    gradient = grad(lambda p: zoo.loss(model, p, batch))
    return grad(lambda p: sum((g * direction[name]).sum() for name, g in gradient(p).items()))(params)


def traced(product, preset, remat):
    model = zoo.Model(zoo.preset(preset, layers=3), precision="bfloat16", remat=remat)
    params, direction = (model.init(device="meta") for _ in range(2))
    batch = zoo.Batch.from_tokens(torch.zeros(1, 32768, dtype=torch.long)).to("meta")
    return parallel.jit(product).trace(model, params, direction, batch)


def operations(graph):
    """How often each runs, within blocks too."""
    counts = collections.Counter()
    for node in graphs.operations(graph):
        counts += operations(node.meta["region"].graph) if "region" in node.meta else {node.target.__name__: 1}
    return counts


def test_a_models_hessian_product_makes_no_product_twice():
    trace = traced(jvp_of_grad, "135m", "none")
    counts = operations(trace._graph)
    for kernel in "attention", "attention_tangent", "attention_backward", "attention_hessian":
        assert counts[f"{kernel}.default"] == 3
    # For each of seven matrices: the product and its input's gradient, and two terms for each of three tangents.
    assert counts["mm.default"] == 3 * 7 * 8
    assert counts["head_hessian.default"] == 1 and "tiled.default" not in counts
    assert len({node.meta["region"] for node in trace._graph.nodes if "region" in node.meta}) == 4


@pytest.mark.slow
def test_an_mlp_in_tiles_repeats_only_what_remat_does_not_keep():
    counts = operations(traced(jvp_of_grad, "1b", "keep_attention")._graph)
    kernels = "attention", "attention_tangent", "attention_backward", "attention_hessian"
    assert [counts[f"{kernel}.default"] for kernel in kernels] == [3, 6, 3, 3]


def stack(policy):
    """Blocks with a gate, a bias and a constant. Two share their weights, and one is called twice with one input."""

    def block(x, a, b):
        gate = torch.nn.functional.silu(torch.nn.functional.linear(x, a, b[0]))
        return x + (gate * (x @ b)) @ a * torch.tensor(0.5), x @ a

    def f(x, a, b, depth=1):
        context = layers.Context.create(torch.zeros(len(x), dtype=torch.long, device=x.device), remat=policy)
        total = context.block(block, x, b, a)[1]
        for weights in [(b, a), (a, b), (a, b)] * depth:
            x, _ = context.block(block, x, *weights)
        return x + total

    return f


@pytest.mark.parametrize("transform", ["jvp", "jvp(grad)", "grad(grad)", "grad(jvp)", "jvp(jvp)", "jvp(vmap(grad))"])
@pytest.mark.parametrize("policy", ["none", "full"])
@pytest.mark.quick("none-jvp(grad)", "none-grad(grad)")
def test_the_values_are_those_of_plain_code(transform, policy):
    inputs = [torch.randn(*shape, dtype=torch.float64) / 3 for shape in ((5, 4), (4, 4), (4, 4))]
    found = parallel.jit(TRANSFORMS[transform](stack(policy)), compile="trace")(*inputs)
    assert_near(found, TRANSFORMS[transform](stack("none"))(*inputs))


@pytest.mark.parametrize("transform", ["jvp(grad)", "grad(grad)"])
@pytest.mark.quick("jvp(grad)")
def test_a_block_that_recomputes_still_keeps_only_its_inputs(transform):
    """Those are its own and a tangent, or its own and a cotangent."""
    x, a, b = (torch.empty(*shape, device="meta") for shape in ((1 << 16, 8), (8, 8), (8, 8)))

    def peak(depth):
        f = TRANSFORMS[transform](lambda *xs: stack("full")(*xs, depth))
        return parallel.jit(f).trace(x, a, b).peak_bytes(device="cpu", fused=False)

    assert peak(3) - peak(2) < 3 * 2.1 * x.nbytes


@pytest.mark.parametrize("transform", ["jvp(grad)", "grad(grad)", "grad(jvp)", "jvp(jvp)"])
@pytest.mark.quick("jvp(grad)")
def test_blocks_within_blocks_and_one_that_is_linear(transform):
    def f(x, a, remat):
        inner = remat(lambda x: (x @ a).tanh() @ a)
        return remat(lambda x: 2 * x)(remat(lambda x: inner(remat(torch.neg)(inner(x @ a))) @ a)(x))

    inputs = [torch.randn(*shape, dtype=torch.float64) / 2 for shape in ((5, 4), (4, 4))]
    found = parallel.jit(TRANSFORMS[transform](lambda *xs: f(*xs, layers.remat)), compile="trace")(*inputs)
    assert_near(found, TRANSFORMS[transform](lambda *xs: f(*xs, lambda g: g))(*inputs))


def test_results_that_are_one_product_have_memory_of_their_own():
    def tangents(x, a):
        blocks = layers.remat(lambda x: (x @ a,)), layers.remat(lambda x: (x @ a, x.sin()))
        return [jvp(block, (x,), (x,))[1][0] for block in blocks]

    x, a = torch.randn(2, 4, 4)
    first, second = parallel.jit(tangents, compile="trace")(x, a)
    first.zero_()
    assert_close(second, x @ a)


@pytest.mark.slow
def test_two_products_in_one_function_keep_their_directions_apart():
    def both(x, a, b, directions):
        gradient = grad(lambda a: stack("none")(x, a, b).sin().sum())
        first = jvp(gradient, (a,), (directions[0],))[1]
        return first, jvp(gradient, (a,), (first,))[1], vmap(lambda v: jvp(gradient, (a,), (v,))[1])(directions)

    inputs = [torch.randn(*shape, dtype=torch.float64) / 3 for shape in ((5, 4), (4, 4), (4, 4), (2, 4, 4))]
    assert_near(parallel.jit(both, compile="trace")(*inputs), both(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("product", "remat"), [(jvp_of_grad, "none"), (jvp_of_grad, "keep_attention"), (grad_of_grad, "none")]
)
def test_a_compiled_model_against_differences_of_gradients(product, remat):
    model = zoo.Model(small_model()[0].config, remat=remat)
    params, batch = model.init(seed=0), packed_batch([9, 7])
    direction = {name: torch.randn_like(x) * 0.02 for name, x in params.items()}
    ahead, behind = (
        grad(lambda p: zoo.loss(model, p, batch))(
            {n: x.double() + step * direction[n].double() for n, x in params.items()}
        )
        for step in (1e-5, -1e-5)
    )
    for name, x in parallel.jit(product)(model, params, direction, batch).items():
        expected = (ahead[name] - behind[name]) / 2e-5
        assert_close(x.double(), expected, rtol=0, atol=1e-4 * expected.abs().max().item())
