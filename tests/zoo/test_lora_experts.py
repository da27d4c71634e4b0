"""Adapters on experts and routers, against peft and against merged weights."""

import json

import peft
import pytest
import torch
from einops import rearrange
from safetensors.torch import load_file, save_file
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import parallel
import zoo
from parallel import Mesh
from tests.ranks import run_ranks
from tests.zoo import test_pretrained_vision
from tests.zoo.published import with_vision
from tests.zoo.small import raw_gradient, small_model
from tests.zoo.test_families import BATCH, CASES, VARIANTS, case, cases  # noqa: F401 (fixtures)
from tests.zoo.test_pretrained import TOKENS, agree, edit, read
from zoo._errors import InputError

# ruff: noqa: F811 (the fixtures)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ALL = "blocks.*", "!*.out_proj", "*.experts.*", "*.router"
ROUTED = [
    name
    for name, keys in (CASES | VARIANTS).items()
    if keys.get("enable_moe_block") or (name in CASES and "num_experts_per_tok" in keys)
] + ["nemotron_h-latent"]


def trained(model, params, targets, rank=3):
    model, params = zoo.lora.add(model, params, rank=rank, alpha=5.0, targets=targets)
    return model, {name: torch.randn_like(x) / 8 if "lora_b" in name else x for name, x in params.items()}


def small(**changes):
    return trained(*small_model(layers=1, experts=3, expert_dim=8, mlp_bias=True, **changes), "*.experts.*")


def test_only_a_pattern_with_the_word_reaches_them():
    def adapted(*targets):
        shapes = zoo.lora.add(*small_model(experts=3, shared_expert_dim=4), targets=targets or None)[0].shapes
        return {name.removesuffix(".lora_a") for name in shapes if name.endswith(".lora_a")}

    assert adapted() == adapted("*") and not any("experts" in name or "router" in name for name in adapted())
    assert adapted("*.up") == {"blocks.0.mlp.shared.up", "blocks.1.mlp.shared.up"}
    assert adapted("*.experts.up", "*.router", "!blocks.0.*") == {"blocks.1.mlp.experts.up", "blocks.1.mlp.router"}
    assert adapted("*", "!*.experts.*") == adapted()


@pytest.mark.parametrize("name", ROUTED)
@pytest.mark.quick("mixtral", "gpt_oss", "nemotron_h")
def test_peft_loads_what_is_saved(case, tmp_path):
    targets = [x for x in ALL if x[0] != "!" or case.model.config.family == "nemotron_h"]
    model, params = trained(case.model, case.params, targets)
    zoo.lora.save(model, params, tmp_path)
    agree(oracle := peft.PeftModel.from_pretrained(read(case.folder), tmp_path), model, params)
    agree(oracle, *zoo.lora.load(case.model, case.params, tmp_path))
    agree(oracle, *zoo.lora.merge(model, params))


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize("targets", ["*.1.*.experts.up", "*.experts.down"])
@pytest.mark.quick("*.experts.up-deepseek_v3")
def test_some_of_the_experts_layers(case, targets, tmp_path):
    model, params = trained(case.model, case.params, targets)
    zoo.lora.save(model, params, tmp_path)
    oracle = peft.PeftModel.from_pretrained(read(case.folder), tmp_path)
    agree(oracle, model, params)
    agree(oracle, *zoo.lora.load(case.model, case.params, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4"])
def test_peft_loads_them_on_a_model_with_vision(name, tmp_path):
    with_vision(name).save_pretrained(tmp_path / "base")
    model, params = trained(*(base := zoo.load(tmp_path / "base")), ["*.experts.*", "*.router", "*.q"])
    zoo.lora.save(model, params, tmp_path / "adapter")
    oracle = peft.PeftModel.from_pretrained(test_pretrained_vision.read(tmp_path / "base"), tmp_path / "adapter")
    agree(oracle, model, params)
    agree(oracle, *zoo.lora.load(*base, tmp_path / "adapter"))


def from_peft(case, folder, **options):
    oracle = peft.get_peft_model(read(case.folder), peft.LoraConfig(r=2, lora_alpha=3, **options))
    for name, p in oracle.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(p, 0, 0.15)
    oracle.save_pretrained(folder)
    return oracle


@pytest.mark.parametrize("name", ROUTED)
@pytest.mark.quick("qwen3_moe", "nemotron_h")
def test_what_peft_writes_loads(case, tmp_path):
    stacks = [f"experts.{name}_proj" for name in ("gate_up" if case.model.config.mlp_gated else "up", "down")]
    options = dict(rank_pattern={"experts.down_proj": 4}, alpha_pattern={stacks[0]: 7}, use_rslora=True)
    oracle = from_peft(case, tmp_path, target_modules=["o_proj"], target_parameters=stacks, **options)
    agree(oracle, *zoo.lora.load(case.model, case.params, tmp_path))


@pytest.mark.parametrize("name", ["mixtral", "qwen3_next", "deepseek_v3"])
@pytest.mark.quick("mixtral")
def test_all_linear_has_experts_and_routers(case, tmp_path):
    oracle = from_peft(case, tmp_path, target_modules="all-linear")
    model, params = zoo.lora.load(case.model, case.params, tmp_path)
    assert {"blocks.1.mlp.experts.gate.lora_a", "blocks.1.mlp.router.lora_a"} <= params.keys()
    agree(oracle, model, params)


@pytest.mark.parametrize("name", ["mixtral"])
def test_adapters_of_single_experts_from_transformers_4(case, tmp_path):
    """Against the sum that they stand for. One expert has none, and one has another rank and alpha."""
    tensors, expected = {}, {name: x.clone() for name, x in case.params.items()}
    for expert, rank, alpha in [(0, 2, 3), (1, 4, 5), (3, 2, 3)]:
        a, b = torch.randn(rank, 32) / 4, torch.randn(48, rank) / 4
        expected["blocks.1.mlp.experts.up.weight"][expert] += alpha / rank * b @ a
        key = f"base_model.model.model.layers.1.block_sparse_moe.experts.{expert}.w3"
        tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "lora_alpha": 3, "alpha_pattern": {"block_sparse_moe.experts.1.w3": 5}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert_close(zoo.lora.merge(*zoo.lora.load(case.model, case.params, tmp_path))[1], expected)


@pytest.mark.parametrize(("width", "version"), [(8, "0.18.1"), (16, "0.18.1"), (16, "0.19.0"), (16, None)])
def test_earlier_peft_transposed_them(width, version, tmp_path):
    """With a width of 16, down_proj is square, and only the version tells."""
    base = small_model(layers=1, experts=3, expert_dim=width, mlp_dim=width, family="mixtral")
    model, params = trained(*base, "*.experts.down")
    zoo.lora.save(model, params, tmp_path)
    assert_close(zoo.lora.load(*base, tmp_path)[1], params)
    (key_a, a), (key_b, b) = sorted(load_file(file := tmp_path / "adapter_model.safetensors").items())
    a, b = rearrange(b, "o (r e) -> (e r) o", e=3), rearrange(a, "(e r) i -> i (r e)", e=3)
    save_file({key_a: a.contiguous(), key_b: b.contiguous()}, file)
    edit(tmp_path / "adapter_config.json", peft_version=version)
    assert_close(zoo.lora.load(*base, tmp_path)[1], params)


def test_an_adapter_for_other_experts_is_refused(tmp_path):
    zoo.lora.save(*trained(*small_model(experts=3, family="mixtral"), "*.experts.down", rank=1), tmp_path)
    with pytest.raises(InputError, match=r"experts.down_proj .* does not fit"):
        zoo.lora.load(*small_model(experts=4, family="mixtral"), tmp_path)


@pytest.mark.parametrize("name", ["nemotron_h"])
def test_whole_weights_take_the_names_in_memory(case, tmp_path):
    model, params = trained(case.model, case.params, "*.experts.*")
    params = {name: x * 1.5 if name in ("norm.weight", "embed.weight") else x for name, x in params.items()}
    zoo.lora.save(model, params, tmp_path)
    agree(peft.PeftModel.from_pretrained(read(case.folder), tmp_path), model, params)
    assert_close(zoo.lora.load(case.model, case.params, tmp_path)[1], params)
    with pytest.raises(InputError, match="balancing_bias cannot be saved"):
        zoo.lora.save(model, params, tmp_path, also="*balancing_bias")


def test_transforms_and_a_mesh_agree_with_merged_weights():
    model, params = small()
    plain, own = zoo.lora.merge(model, params)[0], {name: x for name, x in params.items() if "lora" in name}

    def adapted(own, batch=BATCH, mesh=None):
        return zoo.loss(model, params | own, batch, mesh)

    def merged(own, batch=BATCH):
        sums = {
            name: x + 5 / 3 * own[f"{name[:-7]}.lora_b"] @ own[f"{name[:-7]}.lora_a"]
            for name, x in params.items()
            if f"{name[:-7]}.lora_a" in own and name.endswith(".weight")
        }
        return zoo.loss(plain, {name: params[name] for name in plain.shapes} | sums, batch)

    assert_close(grad(adapted)(own, BATCH, Mesh.simulated(seq=2)), grad(merged)(own))
    assert_close(*(vmap(grad(f), (None, 0))(own, BATCH) for f in (adapted, merged)))
    assert_close(*(jvp(grad(f), (own,), (own,)) for f in (adapted, merged)))
    tokens = zoo.generate(model, params, TOKENS[:, :3] % 31, 3, compile=False)
    assert_close(tokens[:, 3:], model(params, tokens)[:, 2:-1].argmax(-1))


def with_sharded_parameters():
    mesh, (plain, base), (_, params) = (
        Mesh(seq=2),
        small_model(layers=1, experts=3, expert_dim=8, mlp_bias=True),
        small(),
    )
    model, sharded = zoo.lora.add(plain, parallel.shard(base, mesh), rank=3, alpha=5.0, targets="*.experts.*")
    assert all(hasattr(x, "placements") for x in sharded.values())
    want = raw_gradient(model, params, BATCH, compile=False)
    assert_close(raw_gradient(model, params, BATCH, mesh, shard=True), want)
    merged = zoo.lora.merge(model, parallel.shard(params, mesh))[1]
    assert_close(parallel.gather(merged), zoo.lora.merge(model, params)[1])


@pytest.mark.slow
def test_real_ranks_with_sharded_parameters():
    run_ranks(with_sharded_parameters, 2)


@pytest.mark.slow
def test_a_step_under_inductor():
    (model, params), optimizer = small(), zoo.optim.sgd(1.0)
    state = zoo.TrainState.create(params, optimizer, freeze=["*", "!*.lora_?"])
    got, want = (zoo.train_step(model, optimizer, compile=compile)(state, BATCH) for compile in (True, False))
    assert_close((got[0].params, got[1]), (want[0].params, want[1]))


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "deepseek_v3"])
@pytest.mark.quick("qwen3_moe")
def test_experts_that_peft_saved_whole_load(case, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], modules_to_save=["mlp"], init_lora_weights=False)
    oracle = peft.get_peft_model(read(case.folder), config).eval()
    with torch.no_grad():
        for x in (x for key, x in oracle.named_parameters() if "modules_to_save" in key):
            x += torch.randn_like(x) / 20
    oracle.save_pretrained(tmp_path)
    agree(oracle, *zoo.lora.load(case.model, case.params, tmp_path))
