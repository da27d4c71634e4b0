"""Weights that are trained beside adapters, against peft's `modules_to_save`."""

import copy
import json
import warnings

import peft
import pytest
import torch
import transformers
from safetensors import safe_open
from torch.testing import assert_close

import parallel
import zoo
from tests.ranks import run_ranks
from tests.zoo.small import small_model
from tests.zoo.test_families import CASES
from tests.zoo.test_lora import BATCH, NO_IDS, trained
from tests.zoo.test_pretrained import TOKENS, write
from zoo._errors import InputError

pytestmark = [
    pytest.mark.filterwarnings(f"ignore:{text}")
    for text in ("fan_in_fan_out", "Model has `tie_word", "Setting `save_", "Found unexpected.*embed_out")
]


def checkpoint(folder, name, **changes):
    keys = copy.deepcopy(CASES[name]) | NO_IDS | {"model_type": name.partition("-")[0]} | changes
    return write(folder, transformers.AutoConfig.for_model(**keys)), *zoo.load(folder)


def stored(folder):
    with safe_open(folder / "adapter_model.safetensors", "pt") as file:
        keys = {key.removeprefix("base_model.model.") for key in file.offset_keys() if ".lora_" not in key}
        return keys, file.metadata()["funczoo_format"]


def test_trained_embeddings_are_saved_unasked(tmp_path):
    plain, base = small_model()
    model, params = zoo.lora.add(plain, base)
    optimizer = zoo.optim.adamw(0.05)
    state = zoo.TrainState.create(
        {n: x.clone() for n, x in params.items()}, optimizer, freeze=["blocks.*", "!*.lora_?"]
    )
    state = zoo.train(zoo.train_step(model, optimizer, compile=False, donate=True), state, [BATCH] * 5)
    zoo.lora.save(model, state.params, tmp_path)
    assert stored(tmp_path) == ({"model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"}, "2")
    again, values = zoo.lora.load(plain, base, tmp_path)
    assert_close(values, state.params)
    assert again.config.tie_embeddings and zoo.loss(again, values, BATCH) < zoo.loss(plain, base, BATCH) - 1
    zoo.lora.save(again, values, tmp_path / "again")
    assert stored(tmp_path / "again") == stored(tmp_path)


def test_a_cast_is_no_change_and_the_least_change_is_one(tmp_path):
    plain, _ = small_model()
    model, params = zoo.lora.add(plain, plain.init())
    for dtype in (torch.float64, torch.bfloat16, torch.float16):
        zoo.lora.save(model.with_options(remat="full"), {n: x.to(dtype) for n, x in params.items()}, tmp_path)
        assert stored(tmp_path) == (set(), "1")
    params["norm.weight"][3] += 1e-6
    zoo.lora.save(model, params, tmp_path)
    assert stored(tmp_path)[0] == {"model.norm.weight"}
    zoo.lora.save(model, params, tmp_path, also=())
    assert stored(tmp_path)[0] == set()
    model, params = zoo.lora.add(plain, plain.init())
    zoo.lora.save(model, params | {"embed.weight": params["embed.weight"].flip(0)}, tmp_path)
    assert "model.embed_tokens.weight" in stored(tmp_path)[0]


def test_a_trained_router_does_not_keep_the_rest_from_being_saved(tmp_path):
    model, params = zoo.lora.add(*small_model(experts=4, family="mixtral"))
    params |= {name: params[name] + 1 for name in ("blocks.0.mlp.router.weight", "norm.weight")}
    with pytest.warns(UserWarning, match="left out. blocks.0.mlp.router.weight cannot be saved"):
        zoo.lora.save(model, params, tmp_path, base="owner/model", revision="v2")
    assert stored(tmp_path)[0] == {"model.norm.weight"}
    assert peft.PeftConfig.from_pretrained(tmp_path).revision == "v2"


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick("llama-yarn-*", "gpt2-tied", "gpt_neox-untied", "gpt_oss-untied")
def test_peft_loads_any_weight_that_we_save(name, tied, tmp_path):
    if name == "nemotron_h" and tied:
        pytest.skip("this family is refused with tied embeddings")
    oracle, plain, base = checkpoint(tmp_path, name, tie_word_embeddings=tied)
    has_mamba = name in ("mamba2", "nemotron_h")  # peft takes no adapter on its out_proj, which the default leaves out
    model, params = trained(plain, base, rank=2, targets=None if has_mamba else "blocks.0.*")
    routed = ".experts.", ".router.", ".shared_gate.", ".balancing_bias"  # `save` warns that it leaves these out
    params |= {n: x + torch.randn_like(x) / 10 for n, x in base.items() if not any(part in n for part in routed)}
    zoo.lora.save(model, params, tmp_path / "adapter")
    logits = model(params, TOKENS)
    loaded = peft.PeftModel.from_pretrained(oracle, tmp_path / "adapter")
    assert_close(loaded(TOKENS).logits, logits, atol=2e-4, rtol=0)
    assert_close(loaded.merge_and_unload()(TOKENS).logits, logits, atol=2e-4, rtol=0)
    again, values = zoo.lora.load(plain, base, tmp_path / "adapter")
    assert_close(again(values, TOKENS), logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "tied", "options", "stays_tied"),
    [
        ("mistral", False, {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}, False),
        ("mistral", True, {"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ("mistral", True, {"modules_to_save": ["lm_head"]}, False),
        ("mistral", True, {"modules_to_save": ["embed_tokens"]}, False),
        ("mistral", True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ("qwen2", True, {"bias": "all", "modules_to_save": ["mlp"]}, True),
        ("gpt2", True, {"modules_to_save": ["wpe", "c_fc"], "bias": "lora_only", "target_modules": ["c_attn"]}, True),
        (
            "gpt_neox",
            False,
            {"modules_to_save": ["embed_in", "embed_out", "lm_head"], "target_modules": ["dense"]},
            False,
        ),
    ],
)
def test_we_load_the_modules_that_peft_saves(name, tied, options, stays_tied, tmp_path):
    oracle, plain, base = checkpoint(tmp_path, name, tie_word_embeddings=tied)
    config = peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": ["q_proj"]} | options)
    oracle = peft.get_peft_model(oracle, config).eval()
    for weight in oracle.parameters():
        weight.data += torch.randn_like(weight) / 10 * weight.requires_grad
    oracle.save_pretrained(tmp_path / "adapter")
    model, params = zoo.lora.load(plain, base, tmp_path / "adapter")
    assert_close(model(params, TOKENS), oracle(TOKENS).logits, atol=1e-4, rtol=0)
    assert model.config.tie_embeddings == stays_tied
    zoo.lora.save(model, params, tmp_path / "again")
    again, values = zoo.lora.load(plain, base, tmp_path / "again")
    assert_close(again(values, TOKENS), model(params, TOKENS))


def test_we_load_a_vocabulary_that_peft_saved_resized(tmp_path):
    _, plain, base = checkpoint(tmp_path, "mistral", tie_word_embeddings=True)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    oracle.resize_token_embeddings(53, mean_resizing=False)
    oracle = peft.get_peft_model(oracle, peft.LoraConfig(r=2, init_lora_weights=False)).eval()
    oracle.save_pretrained(tmp_path / "adapter")
    model, params = zoo.lora.load(plain, base, tmp_path / "adapter")
    tokens = torch.tensor([[1, 52, 50, 7]])
    assert_close(model(params, tokens), oracle(tokens).logits, atol=1e-4, rtol=0)


def test_refusals(tmp_path):
    plain, base = small_model()
    model, params = zoo.lora.add(plain, base, targets="*.attention.q")
    zoo.lora.save(model, params, tmp_path, also="*.mlp.up.*")
    routed = zoo.lora.add(*small_model(experts=4, family="mixtral"))
    for call, message in [
        (lambda: zoo.lora.load(*small_model(mlp_dim=8), tmp_path), r"up_proj.weight in .* is \[24, 16\]"),
        (lambda: zoo.lora.save(model, params, tmp_path, also="embed_tokens"), "nearest are embed.weight"),
        (lambda: zoo.lora.save(*routed, tmp_path, also="*.router.*"), "experts and their routers"),
        (lambda: zoo.lora.save(model, params, tmp_path, tokenizer="gpt2"), "zoo.load_tokenizer"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"modules_to_save": 3}))
    with pytest.raises(InputError, match="modules_to_save"):
        zoo.lora.load(plain, base, tmp_path)
    model, _ = zoo.lora.add(plain, {name: x.to("meta") for name, x in base.items()}, targets="*.attention.q")
    with pytest.warns(UserWarning, match="no telling whether"):
        zoo.lora.save(model, params, tmp_path)


def with_new_tokens_on_two_ranks(folder):
    warnings.simplefilter("error", UserWarning)
    mesh, (plain, base) = parallel.Mesh(data=2), small_model(vocab_size=257, tie_embeddings=False)
    longer, params, _ = zoo.add_tokens(plain, parallel.shard(base, mesh), zoo.Tokenizer.bytes(), ["<a>", "<b>"])
    assert_close(parallel.gather(params), zoo.add_tokens(plain, base, zoo.Tokenizer.bytes(), ["<a>", "<b>"])[1])
    model, params = zoo.lora.add(longer, params)
    whole, folder = parallel.gather(params), folder / str(mesh.rank)
    whole["norm.weight"] = whole["norm.weight"] * 2
    zoo.lora.save(model, whole, folder)
    assert stored(folder)[0] == {"model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"}
    _, loaded = zoo.lora.load(plain, parallel.shard(base, mesh), folder)
    assert all(hasattr(x, "placements") for x in loaded.values())
    assert_close(parallel.gather(loaded), whole)


@pytest.mark.slow
def test_on_sharded_parameters(tmp_path):
    run_ranks(with_new_tokens_on_two_ranks, 2, tmp_path)
