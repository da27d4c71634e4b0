"""What the battery does not ask of latent attention, and of the checkpoints of DeepSeek-V3, GLM and Nemotron."""

import dataclasses
import json
import shutil

import pytest
import torch
import transformers
from torch.func import grad, jvp
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import layers
import parallel
import zoo
from tests.zoo.small import decoded, raw_gradient
from tests.zoo.test_families import BATCH, case, cases  # noqa: F401 (fixtures)
from tests.zoo.test_pretrained import EXACT, TOKENS, agree, edit, edit_tensors, read
from zoo._errors import InputError
from zoo._pretrained.config_file import _parse

# ruff: noqa: F811 (the fixtures)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
latent = pytest.mark.parametrize("name", ["deepseek_v3"])


def check_decoding(model, params, compile=False):
    logits, session = decoded(model, params, TOKENS[:, :12], 5, compile)
    assert_close(logits, model(params, TOKENS[:, :12])[:, 4:])
    return sum(x.numel() for x in tree_leaves(session.pools.entries()) if isinstance(x, torch.Tensor))


@latent
@pytest.mark.parametrize("compile", [False, "trace", True])
@pytest.mark.quick("False-*")
def test_the_cache_holds_only_the_latent(case, compile):
    rows, layers_, slots, keys = 2, 2, 128, case.keys
    width = keys["kv_lora_rank"] + keys["qk_rope_head_dim"]
    assert check_decoding(case.model, case.wide, compile) == rows * layers_ * slots * width


@latent
def test_decoding_with_a_window_a_softcap_adapters_and_a_patch(case):
    model = zoo.Model(dataclasses.replace(case.model.config, windows=(3, None), attention_softcap=0.5))
    assert check_decoding(model, case.wide) == 2 * (2 + 128) * 18
    model, params = zoo.lora.add(case.model, case.wide, targets="*.kv")
    check_decoding(model, {name: torch.randn_like(x) if "lora_b" in name else x for name, x in params.items()})
    check_decoding(zoo.patch(case.model, {"*.kv": lambda x, context: x.tanh()}), case.wide)


@latent
def test_keys_of_192_and_values_of_128_are_not_padded(case, monkeypatch):
    config, seen, attend = case.model.config, [], layers.Context.attend
    mixer = dataclasses.replace(config.mixers[0], rotary_dim=64, value_dim=128)
    model = zoo.Model(dataclasses.replace(config, layers=1, head_dim=192, mixers=(mixer,)))
    monkeypatch.setattr(layers.Context, "attend", lambda *args, **how: seen.extend(args[1:4]) or attend(*args, **how))
    model(model.init(), TOKENS)
    assert [x.shape[-1] for x in seen] == [192, 192, 128]


@latent
@pytest.mark.parametrize("strategy", ["all_gather", "all_to_all"])
def test_other_strategies_and_forward_mode(case, strategy):
    model = case.model.with_options(strategy=strategy)

    def along(mesh):
        return jvp(lambda params: zoo.loss(model, params, BATCH, mesh), (case.wide,), (case.wide,))

    assert_close(along(parallel.Mesh.simulated(seq=2)), along(None))


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["deepseek_v3", "nemotron_h-latent"])
def test_a_step_under_inductor(case):
    got, want = (raw_gradient(case.model, case.wide, BATCH, compile=compile) for compile in (True, False))
    assert_close(got, want)


@latent
@pytest.mark.slow
def test_torch_compile_takes_it_in_one_graph(case):
    f = grad(lambda params: zoo.next_token_loss(case.model, params, BATCH)[0])
    assert_close(torch.compile(f, fullgraph=True, backend="aot_eager")(case.wide), f(case.wide))


@latent
def test_a_longer_yarn_scales_the_scores_as_in_transformers(case, tmp_path):
    model, params = zoo.load(case.folder, max_length=3 * case.model.config.max_length, rope_scaling="yarn")
    assert model._module.blocks[0].attention.scale > case.model._module.blocks[0].attention.scale
    zoo.save(model, params, tmp_path)
    agree(read(tmp_path), model, params)
    scaling = json.loads((tmp_path / "config.json").read_text())["rope_scaling"]
    del scaling["attention_factor"]  # the two mscales alone say the same
    edit(tmp_path / "config.json", rope_scaling=scaling)
    agree(read(tmp_path), model, params)


@pytest.mark.parametrize(
    ("name", "extra", "surplus"),
    [
        ("deepseek_v3", "model.layers.2.eh_proj.weight", "model.layers.3.eh_proj.weight"),
        ("glm4_moe", "model.layers.2.mlp.gate.weight", "model.layers.20.mlp.gate.weight"),
        ("nemotron_h", "mtp.layers.0.eh_proj.weight", "backbone.layers.4.norm.weight"),
    ],
)
def test_only_the_layers_of_multi_token_prediction_are_skipped(case, extra, surplus, tmp_path):
    zoo.save(case.model, case.params, tmp_path)
    edit_tensors(tmp_path, lambda stored: stored | {extra: torch.ones(2, 2)})
    assert_close(zoo.load(tmp_path)[1], case.params, **EXACT)
    edit_tensors(tmp_path, lambda stored: stored | {surplus: torch.ones(2, 2)})
    with pytest.raises(InputError, match=f"Surplus: {surplus}"):
        zoo.load(tmp_path)


OWN_CODE = {"auto_map": {"AutoConfig": "configuration.Config"}, "torch_dtype": "bfloat16"}
ROUTER = dict(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1, ep_size=1, num_nextn_predict_layers=1)
UNREAD = dict(attention_head_dim=128, rms_norm_eps=1e-5, rope_theta=10000, time_step_rank=256, expand=2)


@pytest.mark.parametrize(
    "keys",
    [
        dict(ROUTER, model_type="deepseek_v3", num_hidden_layers=4, seq_aux=True, aux_loss_alpha=0.001),
        dict(ROUTER, model_type="glm4_moe_lite", num_hidden_layers=2, partial_rotary_factor=1.0),
        dict(UNREAD, model_type="nemotron_h", hybrid_override_pattern="M-*E", mamba_d_conv=3, mamba_n_groups=4),
    ],
    ids=lambda keys: keys["model_type"],
)
def test_full_sizes_with_the_keys_of_the_makers_own_code(keys):
    with torch.device("meta"):
        oracle = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**keys))
    shapes = zoo.Model(_parse(keys | OWN_CODE, "the config")).shapes
    assert sum(x.numel() for name, x in shapes.items() if "balancing_bias" not in name) == oracle.num_parameters()


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"num_key_value_heads": 2}, "num_key_value_heads"),
        ("deepseek_v3", {"topk_group": 4}, "topk_group.*from 1 to groups"),
        ("deepseek_v3", {"n_group": 4}, "equal parts"),
        ("deepseek_v3", {"kv_lora_rank": 1 << 40}, "kv_lora_rank.*limit"),
        ("deepseek_v3", {"rope_parameters": {"rope_type": "linear", "factor": 2, "mscale_all_dim": 1}}, "mscale_all"),
        ("glm4_moe_lite", {"mlp_layer_types": None, "first_k_dense_replace": 2}, "first_k_dense_replace"),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse"]}, "mlp_layer_types.*2 layers"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "MX"}, r"M, \*, - or E"),
        ("nemotron_h", {"layers_block_type": ["conv"]}, "layers_block_type"),
        ("nemotron_h", {"attention_head_dim": 8}, "attention_head_dim"),
        ("nemotron_h", {"mlp_bias": True}, "mlp_bias"),
        ("nemotron_h", {"tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
)
def test_refused_settings(case, keys, message, tmp_path):
    shutil.copy(case.folder / "config.json", tmp_path)
    edit(tmp_path / "config.json", **keys)
    with pytest.raises(InputError, match=message):
        zoo.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("deepseek_v3", {"qk_norm": "head"}, "Latent attention cannot have qk_norm"),
        ("deepseek_v3", {"kv_heads": 2}, "Latent attention cannot have fewer kv_heads"),
        ("deepseek_v3", {"attention_scale": 0.5}, "cannot express attention_scale"),
        ("deepseek_v3", {"mixers": ("attention",)}, "must have latent attention"),
        ("deepseek_v3", {"expert_layers": (True, False)}, "cannot express expert_layers"),
        ("glm4_moe", {"routing": None}, "must have experts with a routing"),
        ("glm4_moe", {"routing": layers.Routing(scores="softmax")}, "cannot express routing"),
        ("glm4_moe", {"routing": layers.Routing(bias_rate=None)}, "cannot express routing"),
        ("glm4_moe", {"shared_expert_dim": 12}, "cannot express shared_expert_dim"),
        ("mixtral", {"routing": layers.Routing()}, "cannot express routing"),
        ("nemotron_h", {"mlps": (None,)}, "cannot express .*mlps"),
        ("nemotron_h", {"rope": layers.Rope()}, "cannot express rope"),
    ],
)
def test_refused_saves(case, fields, message, tmp_path):
    with pytest.raises(InputError, match=message):
        model = zoo.Model(dataclasses.replace(case.model.config, **fields))
        zoo.save(model, model.init(), tmp_path)
