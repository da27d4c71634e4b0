"""The bias that balances experts without a loss: how a step moves it, and where it is kept."""

import dataclasses
import json

import pytest
import torch
from safetensors.torch import load_file
from torch.func import grad
from torch.testing import assert_close

import layers
import parallel
import zoo
from layers import Routing
from parallel import Mesh
from parallel._jit.ir import calls
from tests.ranks import run_ranks
from tests.zoo.small import packed_batch, small_model
from tests.zoo.test_pretrained import EXACT, read
from zoo._errors import InputError

RATE = 0.25
BATCH = packed_batch([5, 6, -5], [4, -12])
BIAS = "blocks.1.mlp.balancing_bias"


def routed(rate=RATE, **changes):
    routing = Routing(groups=3, active_groups=2, scale=2.0, bias_rate=rate)
    sizes = dict(experts=6, active_experts=3, expert_dim=8, shared_expert_dim=8, balancing=0)
    model, params = small_model(**sizes | changes, routing=routing)
    noise = torch.Generator().manual_seed(1)
    return model, {
        n: torch.randn(6, generator=noise).double() / 8 if "balancing" in n else x for n, x in params.items()
    }


def biases(params):
    return {name: x for name, x in parallel.gather(params).items() if name.endswith("balancing_bias")}


def loads_by_hand(model, params):
    """From the routers' outputs, a token at a time."""
    found = zoo.activations(model, params, BATCH.tokens, BATCH.segments, names="*.router")
    loads = {}
    for name, bias in biases(params).items():
        loads[name] = torch.zeros(6, dtype=torch.float64)
        for rated in (found[name.replace("balancing_bias", "router")][BATCH.segments >= 0].sigmoid() + bias).tolist():
            worst = min(range(3), key=lambda group: rated[2 * group] + rated[2 * group + 1])
            loads[name][sorted((n for n in range(6) if n // 2 != worst), key=rated.__getitem__)[-3:]] += 1
    return loads


def moved_by_hand(model, params):
    return {n: params[n] + RATE * (x.mean() - x).sign() for n, x in loads_by_hand(model, params).items()}


def one_step(model, params, mesh=None, batch=BATCH, shard=False, freeze=(), **options):
    # This optimizer would move a weight that has no gradient.
    optimizer = zoo.optim.adamw(0.1, weight_decay=0.5, decay=lambda name, p: True)
    params = {name: x.clone() for name, x in params.items()}
    state = zoo.TrainState.create(params, optimizer, mesh=mesh if shard else None, freeze=freeze)
    return zoo.train_step(model, optimizer, mesh, **{"compile": False} | options)(state, batch)


def check_step(model, params, mesh=None, **options):
    state, metrics = one_step(model, params, mesh, **options)
    assert_close(biases(state.params), moved_by_hand(model, params), **EXACT)
    loads = loads_by_hand(model, params).values()  # a few wrong tokens change no sign, but they change this metric
    assert_close(metrics["imbalance"], (sum(x.max() / x.mean() - 1 for x in loads) / len(loads)).float())
    assert "balancing_bias" not in str(state.opt_state) + str(list(metrics))


@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate": 2}, {"remat": "full", "donate": True}, {"mesh": Mesh.simulated(data=2, seq=3)}],
    ids=["plain", "accumulate", "remat", "mesh"],
)
def test_it_moves_against_the_load_of_the_whole_step(options):
    check_step(*routed(), **options)


def test_tiles_add_up(monkeypatch):
    monkeypatch.setattr("zoo._models.block._TILE", 24 * 8)
    check_step(*routed(), remat="full")


def test_layers_are_still_traced_once(monkeypatch):
    traced, trace = [], calls.trace
    monkeypatch.setattr(calls, "trace", lambda *args: traced.append(None) or trace(*args))
    check_step(*routed(layers=3), compile="trace", remat="keep_attention")
    assert len(traced) == 2


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"remat": "full", "accumulate": 2}], ids=["plain", "lean"])
def test_under_inductor(options):
    model, params = routed(balancing=0.1)
    check_step(model, params, compile=True, donate=True, **options)
    got, want = (one_step(model, params, compile=compile, **options) for compile in (True, False))
    assert_close((got[0].params, got[1]), (want[0].params, want[1]))


def with_sharded_parameters(compile):
    check_step(*routed(layers=1), Mesh(seq=2), shard=True, compile=compile, donate=True)


@pytest.mark.parametrize("compile", [False, "trace", True])
@pytest.mark.quick("False")
def test_real_ranks_with_sharded_parameters(compile):
    run_ranks(with_sharded_parameters, 2, compile, timeout=600)


def test_it_has_no_gradient():
    model, params = routed(balancing=1.0)
    gradient = grad(lambda p: zoo.next_token_loss(model, p, BATCH)[0])(params)
    assert [name for name, x in gradient.items() if not x.any()] == list(biases(params))


@pytest.mark.slow
def test_torch_compile_takes_the_loss_in_one_graph():
    model, params = routed(layers=1, balancing=1.0)
    f = grad(lambda p: zoo.next_token_loss(model, p, BATCH)[::2], has_aux=True)
    assert_close(torch.compile(f, fullgraph=True, backend="aot_eager")(params), f(params))


@pytest.mark.parametrize("why", ["rate", "frozen", "lora", "skipped", "padding"])
def test_it_stays(why):
    (model, params), options = routed(0 if why == "rate" else RATE), {}
    if why == "lora":
        model, params = zoo.lora.add(model, params)
        options["freeze"] = "*", "!*.lora_?"
    if why == "skipped":
        params["norm.weight"] = params["norm.weight"] * torch.nan
    options |= {"frozen": {"freeze": "*balancing_bias"}, "padding": {"batch": packed_batch([-4])}}.get(why, {})
    state, metrics = one_step(model, params, **options)
    assert_close(biases(state.params), biases(params), **EXACT)
    assert metrics["imbalance"].isfinite()


def test_it_moves_beside_adapters_if_it_is_not_frozen():
    check_step(*zoo.lora.add(*routed()), freeze=("*", "!*.lora_?", "!*balancing_bias"))
    with pytest.raises(InputError, match="no parameter to train"):
        one_step(*routed(), freeze=("*", "!*balancing_bias"))


def test_it_evens_the_load():
    model, params = routed(0.05, layers=1)
    params["blocks.0.mlp.balancing_bias"] = torch.tensor([0.5, 0.5, 0, 0, -0.5, -0.5]).double()
    optimizer, batch = zoo.optim.sgd(0.0), packed_batch([200])
    step, state, seen = zoo.train_step(model, optimizer, compile=False), zoo.TrainState.create(params, optimizer), []
    for _ in range(16):
        state, metrics = step(state, batch)
        seen.append(metrics["imbalance"])
    assert seen[0] > 0.9 and max(seen[-3:]) < 0.5
    assert not biases(step.evaluate(state, [batch], return_metrics=True)[1])


def test_a_loss_of_ones_own_passes_the_load_on_or_is_refused():
    def doubled(model, params, batch, **how):
        total, count, metrics = zoo.next_token_loss(model, params, batch, **how)
        return 2 * total, count, metrics

    def bare(model, params, batch, **how):
        return zoo.loss(model, params, batch), 1, {}

    check_step(*routed(), loss=doubled)
    with pytest.raises(InputError, match=r"metrics of zoo.next_token_loss.*freeze="):
        one_step(*routed(), loss=bare)
    one_step(*routed(), loss=bare, freeze="*balancing_bias"), one_step(*routed(0), loss=bare)


class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.balancing_bias = layers.Embedding(31, 8, std=1), layers.weight(8, mean=1.0)
        self.mlp = layers.Experts(8, 8, experts=6, active=3, std=0.5, routing=routed()[0].config.routing)

    def forward(self, tokens, context):
        y, load = context.block(self.mlp, self.embed(tokens) + self.balancing_bias, context.segments >= 0)
        context.aux["mlp.balancing_bias"] = load[0]
        return layers.Logits(y, self.embed.weight)


def test_a_module_of_ones_own():
    model = zoo.Model(Own())
    params = model.init(dtype=torch.float64)
    state, _ = one_step(model, params, Mesh.simulated(seq=2))
    chosen = layers.apply(
        model._module.mlp,
        {name.removeprefix("mlp."): x for name, x in params.items() if name.startswith("mlp.")},
        params["embed.weight"][BATCH.tokens[BATCH.segments >= 0]] + 1,
    )[1][0]
    assert_close(state.params["mlp.balancing_bias"], RATE * (chosen.mean() - chosen).sign())
    assert "'balancing_bias'" in str(state.opt_state)  # the name alone makes no bias of experts


def test_it_is_float32_among_bfloat16(tmp_path):
    model = routed(1e-4, family="glm4_moe")[0]
    params = model.init(dtype=torch.bfloat16)
    assert {name for name, x in params.items() if x.dtype == torch.float32} == biases(params).keys()
    state, _ = one_step(model, {name: x.bfloat16() + ("balancing" in name) for name, x in params.items()})
    assert_close((state.params[BIAS] - 1).abs().max(), torch.tensor(1e-4), rtol=0.01, atol=0)
    with pytest.raises(InputError, match="Keep it in float32"):
        narrow = state.replace(params=state.params | {BIAS: state.params[BIAS].bfloat16()})
        zoo.train_step(model, zoo.optim.adamw(0.1), compile=False)(narrow, BATCH)

    zoo.save(model, state.params, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"
    stored = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert_close(load_file(tmp_path / "model.safetensors")[stored], state.params[BIAS], **EXACT)
    assert_close(read(tmp_path).state_dict()[stored], state.params[BIAS], **EXACT)
    again, loaded = zoo.load(tmp_path, dtype=torch.bfloat16)
    assert_close(loaded, state.params, **EXACT)
    assert again.config.routing == model.config.routing


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    (model, params), optimizer = routed(0.01), zoo.optim.adamw(0.01)
    step, fresh = zoo.train_step(model, optimizer, compile=False), zoo.TrainState.create(params, optimizer)
    first = step(fresh, BATCH)[0]
    zoo.save_state(first, tmp_path)
    other = packed_batch([9, 7], seed=1)
    for resumed in (zoo.load_state(tmp_path, fresh), zoo.load_state(tmp_path)):
        assert_close(step(resumed, other)[0].params, step(first, other)[0].params, **EXACT)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"routing": "sigmoid"}, "routing must be a layers.Routing"),
        ({"experts": 7}, "routing must be one that fits.*equal parts"),
        (
            {"experts": 0, "active_experts": 2, "expert_dim": None, "shared_expert_dim": None},
            "routing must be left out",
        ),
    ],
)
def test_bad_options(fields, message):
    with pytest.raises(InputError, match=message):
        dataclasses.replace(routed()[0].config, **fields)
