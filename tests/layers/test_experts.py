"""Experts against the dense sum over all of them."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap
from torch.testing import assert_close

import layers
import parallel
from layers._experts import ops
from layers._experts.layer import Experts
from tests.layers.battery import TRANSFORMS, check, peak_bytes, run

PLAIN = dict(experts=5, active=2, std=0.5)


def dense(params, x, active=2, normalize=True, limit=None, **_):
    def linear(name, x):  # every expert on every token
        y = (params[f"experts.{name}.weight"] * x[..., None, :]).sum(-1)
        return y + params.get(f"experts.{name}.bias", 0)

    probabilities = (x @ params["router.weight"].T + params.get("router.bias", 0)).softmax(-1)
    picked = (probabilities[..., None, :] > probabilities[..., None]).sum(-1) < active
    weights = probabilities * picked
    weights = weights / weights.sum(-1, keepdim=True) if normalize else weights
    gate, up = linear("gate", x[..., None, :]), linear("up", x[..., None, :])
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    y = (linear("down", gate * (gate * (1.702 if limit else 1)).sigmoid() * up) * weights[..., None]).sum(-2)
    if "shared_gate.weight" in params:
        inner = F.silu(x @ params["shared.gate.weight"].T) * (x @ params["shared.up.weight"].T)
        y = y + inner @ params["shared.down.weight"].T * (x @ params["shared_gate.weight"].T).sigmoid()
    return y, torch.stack([picked.to(x.dtype), probabilities]).flatten(1, -2).sum(1)


def problem(dtype=torch.float64, **options):
    layer = Experts(4, 6, **PLAIN | options)
    shapes = {name: p.shape for name, p in layer.named_parameters()}
    inputs = [torch.randn(shape, dtype=dtype) * 0.7 for shape in [(2, 3, 4), *shapes.values()]]

    def f(x, *weights):
        return layers.apply(layer, dict(zip(shapes, weights, strict=True)), x)

    return f, lambda x, *weights: dense(dict(zip(shapes, weights, strict=True)), x, **options), inputs


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_every_transform(transform):
    check(*problem(), transform, "eager")


@pytest.mark.parametrize(
    ("transform", "mode"), [("grad", "jit"), ("vmap(grad)", "compile"), ("jvp", "jit"), ("backward", "compile")]
)
@pytest.mark.quick("*-jit", "backward-compile")
def test_traced(transform, mode):
    check(*problem(bias=True), transform, mode)


@pytest.mark.parametrize("transform", ["vmap(grad)", "jvp(grad)"])
@pytest.mark.parametrize(
    "options", [dict(bias=True, limit=0.5), dict(normalize=False, shared=3, active=1), dict(active=5)], ids=str
)
def test_options_under_remat(options, transform):
    f, reference, inputs = problem(**options)
    check(layers.remat(f), reference, inputs, transform, "eager")


def test_no_token_is_dropped_when_all_choose_the_same_experts():
    layer = Experts(4, 6, bias=True, **PLAIN)
    params = layers.init(layer, dtype=torch.float64) | {"router.bias": torch.tensor([0.0, 40, 0, 41, 0]).double()}
    x = torch.randn(50, 4, dtype=torch.float64)
    y, load = layers.apply(layer, params, x)
    assert load[0].tolist() == [0, 50, 0, 50, 0]
    assert_close(y, dense(params, x)[0])
    assert_close(Experts.balancing_loss(load).item(), 5.0)
    gradient = grad(lambda p: layers.apply(layer, p, x)[0].sum())(params)["experts.up.weight"]
    assert gradient.flatten(1).any(1).tolist() == [False, True, False, True, False]


def test_the_load_leaves_out_what_is_not_counted():
    layer, x = Experts(4, 6, **PLAIN), torch.randn(7, 4)
    params, counted = layers.init(layer), torch.arange(7) % 3 > 0
    assert_close(layers.apply(layer, params, x, counted)[1], layers.apply(layer, params, x[counted])[1])
    assert Experts.balancing_loss(layers.apply(layer, params, x, counted & False)[1]) == 0


def test_work_follows_the_active_experts():
    layer, x = Experts(8, 16, experts=32, active=2), torch.randn(40, 8)
    params = layers.init(layer)
    with torch.profiler.profile(with_flops=True) as profile:
        grad(lambda p, x: layers.apply(layer, p, x)[0].sum(), (0, 1))(params, x)
    flops = sum(event.flops for event in profile.key_averages() if event.key == "aten::mm")
    assert flops == 3 * 2 * 40 * 8 * (32 + 2 * 3 * 16)  # the router, and three products in each of two experts


def test_vmap_and_bfloat16_copy_no_whole_weight():
    layer = Experts(64, 64, experts=32, active=1)
    params, x = layers.init(layer), torch.randn(4, 1, 64).bfloat16()
    peak = peak_bytes(lambda: vmap(lambda x: layers.apply(layer, params, x))(x))
    assert peak < params["experts.up.weight"].nbytes / 4


def test_torchs_grouped_product_gives_the_same(monkeypatch):
    """The route of a GPU, on the CPU form of the same operator. Some experts are idle."""
    layer = Experts(8, 16, experts=12, active=2, std=0.5)
    params, x = layers.init(layer), torch.randn(5, 8)

    def f(x, *weights):
        return layers.apply(layer, dict(zip(params, weights, strict=True)), x)

    expected = run(f, [x, *params.values()], "vmap(grad)")
    monkeypatch.setattr(ops, "_has_kernel", lambda *_: True)
    assert_close(run(f, [x, *params.values()], "vmap(grad)"), expected)


def test_torchs_grouped_product_gets_a_copy_only_of_a_weight_that_it_would_refuse(monkeypatch):
    monkeypatch.setattr(ops, "_has_kernel", lambda *_: True)
    x, w = torch.randn(8, 16), torch.randn(2, 16, 32)
    usable = w[..., :16], w[..., 16:].mT, w[..., :16].contiguous()
    refused = w[..., ::2], w[..., 1:17], torch.randn(2, 16, 17)[..., :16], torch.randn(16, 16, 2).permute(2, 0, 1)
    for weight in (*usable, *refused):
        got = torch.ops.funczoo.grouped_product(x, weight, torch.tensor([3, 8]))
        assert_close(got, torch.cat([x[:3] @ weight[0].T, x[3:] @ weight[1].T]))
    assert all(ops._aligned(weight) is weight for weight in usable)


def test_a_device_without_the_kernel_warns():
    with pytest.warns(UserWarning, match="one after another"):
        assert not ops._has_kernel(torch.empty(4, 8, device="meta"), (2, 8, 8))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="active must be from 1"):
        Experts(4, 6, experts=2, active=3)
    with pytest.raises(ValueError, match="limit must be"):
        Experts(4, 6, limit=7.0, activation="gelu", **PLAIN)
    layer = Experts(4, 6, **PLAIN)
    with pytest.raises(ValueError, match="a boolean for each token"):
        layers.apply(layer, layers.init(layer), torch.ones(3, 4), torch.zeros(3, dtype=torch.int64))


def test_rows_that_are_large_enough_to_be_rewritten_for_inductor():
    x, order = torch.randn(4096, 256).bfloat16(), torch.randperm(3 * 4096)

    def f(x, order):
        copies = (x * 2)[:, None].expand(-1, 3, -1).flatten(0, 1)[order].unflatten(0, (-1, 3))
        twice = x.float().expand(2, 2, -1, -1).permute(2, 0, 1, 3).contiguous().sum(-2).sum(-2)
        return copies.sum(1), copies.float().sum(-2, keepdim=True), twice

    for got, want in zip(parallel.jit(f)(x, order), f(x, order), strict=True):
        assert_close(got, want)
