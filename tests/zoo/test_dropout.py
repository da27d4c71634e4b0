"""Dropout in training: where it acts, and that nothing but the seed and a token's place decides its masks."""

import pytest
import torch
from torch import nn
from torch.func import grad
from torch.testing import assert_close

import layers
import parallel
import zoo
from tests.ranks import run_ranks
from tests.zoo.small import Mixer, packed_batch, raw_gradient, small_model
from zoo._models import block

BATCH = packed_batch([5, 4, -2], [11], [3, 8])
RATES = {"dropout": 0.3, "lora_dropout": 0.2}


def adapted(**changes):
    model, params = small_model(**changes)
    model, params = zoo.lora.add(model, params, rank=3, targets=["blocks.*", *["*.experts.*"] * ("experts" in changes)])
    return model, {name: x + 0.3 * torch.randn_like(x) if "lora_b" in name else x for name, x in params.items()}


def gradient(model, params, mesh=None):
    return grad(lambda p: zoo.loss(model.with_dropout(5, **RATES), p, BATCH, mesh))(params)


def test_each_branch_is_dropped_with_a_mask_of_its_own():
    (model, params), tokens = small_model(dim=64), torch.randint(31, (4, 32))
    names = [f"blocks.{n}{part}" for n in (0, 1) for part in (":input", ".attention", ".mlp_norm:input", ".mlp", "")]
    found, masks = zoo.activations(model.with_dropout(1, 0.25), params, tokens, names=names), []
    for x, attention, h, mlp, y in ([found[name] for name in names[at : at + 5]] for at in (0, 5)):
        for added, branch in (h - x, attention), (y - h, mlp):
            masks.append(added != 0)
            assert_close(added, branch * masks[-1] / 0.75)
    masks = torch.stack(masks).double()
    assert (masks.mean((1, 2, 3)) - 0.75).abs().max() < 0.02
    for dim in 0, 1, 2:  # layers, rows and tokens
        assert torch.corrcoef(masks.movedim(dim, 0).flatten(1)).triu(1).abs().max() < 0.12


def test_an_adapter_drops_its_input_and_the_base_does_not():
    model, params = zoo.lora.add(*small_model(), rank=16, alpha=16, targets="blocks.0.attention.q")
    q = "blocks.0.attention.q"
    params |= dict.fromkeys([f"{q}.lora_a", f"{q}.lora_b"], torch.eye(16).double())
    found = zoo.activations(model.with_dropout(1, lora_dropout=0.5), params, BATCH.tokens, names=[q, f"{q}:input"])
    ratio = (found[q] - found[f"{q}:input"] @ params[f"{q}.weight"].T) / found[f"{q}:input"]
    assert_close(ratio, (ratio > 1).double() * 2)
    assert 0.8 < ratio.mean() < 1.2


@pytest.mark.parametrize("layout", ["zigzag", "striped", "contiguous", "balanced"])
@pytest.mark.quick("striped")
def test_the_same_masks_on_any_mesh(layout):
    model, params = adapted(experts=4, active_experts=2, layers=1)
    mesh = parallel.Mesh.simulated(data=3, seq=2, heads=2)
    assert_close(gradient(model.with_options(layout=layout), params, mesh), gradient(model, params))


@pytest.mark.parametrize("long", [1, 1 << 29], ids=["around attention", "mlp"])
@pytest.mark.parametrize("how", ["eager", "trace"])
@pytest.mark.quick("eager-*")
def test_the_same_masks_recomputed_and_in_tiles(long, how, monkeypatch):
    monkeypatch.setattr(block, "_TILE", 8 * 48)
    monkeypatch.setattr(block, "_LONG", long)
    model, params = adapted(experts=4, active_experts=2, layers=1)
    assert model._module.blocks[0].tile == 8
    f = gradient if how == "eager" else parallel.jit(gradient, compile="trace")
    assert_close(f(model.with_options(remat="full"), params), gradient(model, params))


def test_steps_and_parts_differ_and_evaluation_and_generation_have_none():
    (model, params), optimizer = adapted(layers=1), zoo.optim.sgd(0.0)
    state, twice = zoo.TrainState.create(params, optimizer), BATCH.rows([1, 1])
    step = zoo.train_step(model, optimizer, compile=False, **RATES)
    later, first = step(state, BATCH)
    assert first["loss"] == step(state, BATCH)[1]["loss"] != step(later, BATCH)[1]["loss"]
    assert step.evaluate(state, [BATCH]) == pytest.approx(zoo.loss(model, params, BATCH).item(), abs=1e-12)
    assert_close(*(zoo.generate(each, params, [[1]], 4, compile=False) for each in (model.with_dropout(0, 0.9), model)))
    seen = []

    def loss(model, params, batch, *, mesh, seed):
        result = zoo.next_token_loss(model, params, batch)
        return seen.append(result[0].item()) or result

    zoo.train_step(model, optimizer, loss=loss, accumulate=2, compile=False, **RATES)(state, twice)
    assert len(set(seen)) == 2


def test_blocks_compile_once_and_a_step_without_dropout_draws_nothing():
    (model, params), optimizer = adapted(layers=3, mlp_gated=False), zoo.optim.sgd(0.1)
    state = zoo.TrainState.create(params, optimizer, freeze=["*", "!*.lora_?", "!embed.*"])
    off, on = (zoo.train_step(model, optimizer, **rates)._step.trace(state, BATCH).graph for rates in ({}, RATES))
    assert "philox" in on and "philox" not in off
    assert on.count("\nblock") == off.count("\nblock") == 2


@pytest.mark.slow
@pytest.mark.parametrize("remat", ["none", "auto"])
def test_a_step_under_inductor(remat):
    model, params = adapted(layers=2)
    params, options = {name: x.float() for name, x in params.items()}, {"accumulate": 3, "precision": "float32"} | RATES
    want, _ = raw_gradient(model, params, BATCH, compile=False, **options)
    got, _ = raw_gradient(model, params, BATCH, compile=True, remat=remat, **options)
    assert_close(got, want, rtol=1e-3, atol=1e-4)


def on_ranks():
    model, params = adapted(layers=1)
    got, _ = raw_gradient(model, params, BATCH, parallel.Mesh(seq=2), shard=True, **RATES)
    assert_close(got, raw_gradient(model, params, BATCH, compile=False, **RATES)[0])


@pytest.mark.slow
def test_the_same_masks_on_two_processes():
    run_ranks(on_ranks, 2)


class Dropping(Mixer):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(layers.Dropout(), self.head)


def test_a_module_of_ones_own():
    model = zoo.Model(Dropping())
    params, dropping = model.init(dtype=torch.float64), model.with_dropout(3, 0.5)
    want = zoo.loss(dropping, params, BATCH)
    assert_close(zoo.loss(dropping, params, BATCH, parallel.Mesh.simulated(seq=2)), want)
    assert want != zoo.loss(model, params, BATCH)
    seeded = parallel.jit(lambda model: zoo.loss(model, params, BATCH), compile="trace")
    assert seeded(model.with_dropout(4, 0.5)) != seeded(dropping) == pytest.approx(want.item())
    assert seeded.compiles == 1


def test_dropout_that_would_do_nothing_is_refused():
    optimizer, (model, params) = zoo.optim.sgd(0.1), small_model(tie_embeddings=False)
    with pytest.raises(ValueError, match=r"Mixer has no place.*layers\.Dropout"):
        zoo.train_step(Mixer(), optimizer, dropout=0.1)
    with pytest.raises(ValueError, match="model with adapters"):
        zoo.train_step(model, optimizer, lora_dropout=0.1)
    (own := Mixer()).lora_a = layers.weight(2, 8)
    with pytest.raises(ValueError, match="model with adapters"):
        zoo.train_step(own, optimizer, lora_dropout=0.1)
    with pytest.raises(ValueError, match="less than 1"):
        zoo.train_step(model, optimizer, dropout=1)
    model, params = zoo.lora.add(model, params, targets="head")
    with pytest.raises(ValueError, match="never calls"):
        zoo.loss(model.with_dropout(0, lora_dropout=0.1), params, BATCH)
