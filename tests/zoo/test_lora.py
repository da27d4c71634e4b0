"""Adapters and frozen parameters, against peft and plain gradients."""

import json
import warnings

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.func import grad, vmap
from torch.testing import assert_close

import parallel
import zoo
from tests.ranks import run_ranks
from tests.zoo.small import Mixer, packed_batch, small_model
from tests.zoo.test_pretrained import SIZES, TOKENS, write
from zoo._cli.main import run
from zoo._errors import InputError

BATCH = packed_batch([9, 3, -4], [7, 9])
ONLY_ADAPTERS = ["*", "!*.lora_?"]
NO_IDS = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
FAMILIES = {  # separate, fused, transposed and interleaved weights
    "llama": dict(SIZES, num_key_value_heads=2),
    "phi3": dict(SIZES, num_key_value_heads=2),
    "gpt2": dict(
        vocab_size=50, n_embd=32, n_layer=2, n_head=4, n_positions=64, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
    ),
    "gpt_neox": SIZES,
}


def trained(model, params, **options):
    model, params = zoo.lora.add(model, params, **options)
    return model, {name: torch.randn_like(x) / 8 if "lora_b" in name else x for name, x in params.items()}


def checkpoint(folder, family):
    oracle = write(folder, transformers.AutoConfig.for_model(family, **FAMILIES[family], **NO_IDS))
    return oracle.eval(), *zoo.load(folder)


def test_new_adapters_change_nothing_and_leave_the_model_alone():
    model, params = small_model()
    adapted, more = zoo.lora.add(model, params)
    assert torch.equal(adapted(more, BATCH.tokens), model(params, BATCH.tokens))
    assert len(more) - len(params) == 2 * 7 * 2 and model.shapes.keys() == params.keys()
    assert not torch.equal(more["blocks.0.attention.q.lora_a"], more["blocks.1.attention.q.lora_a"])


@pytest.mark.parametrize("targets", ["blocks.*", "head", ["*.attention.*", "!*.k"]])
@pytest.mark.quick("blocks.*", "head")
def test_the_adapted_model_is_the_merged_one_with_its_gradients(targets):
    plain, base = small_model(tie_embeddings=False, attention_bias=True)
    model, params = trained(plain, base, rank=3, alpha=5, targets=targets)

    def by_hand(p):
        sums = {n[:-6] + "weight": 5 / 3 * p[n] @ p[n[:-1] + "a"] for n in p if n.endswith("lora_b")}
        return {name: p[name] + sums.get(name, 0) for name in base}

    assert_close(zoo.lora.merge(model, params)[1], by_hand(params))
    expected = grad(lambda p: zoo.loss(plain, by_hand(p), BATCH))(params)
    for mesh in (None, parallel.Mesh.simulated(seq=2)):
        assert_close(
            parallel.jit(grad(lambda p, m=mesh: zoo.loss(model, p, BATCH, m)), compile="trace")(params), expected
        )


def test_adapters_in_a_module_of_your_own_and_many_at_once():
    model, params = trained(Mixer(), zoo.Model(Mixer()).init(), targets="qkv")
    several = torch.randn(3, *params["qkv.lora_b"].shape)
    each = vmap(lambda b: zoo.loss(model, params | {"qkv.lora_b": b}, BATCH))(several)
    expected = [zoo.loss(*zoo.lora.merge(model, params | {"qkv.lora_b": b}), BATCH) for b in several]
    assert_close(each, torch.stack(expected))


@pytest.mark.parametrize("targets", ["blocks.*", ["*.attention.[qv]", "blocks.1.mlp.up"]])
@pytest.mark.parametrize("family", FAMILIES)
def test_peft_loads_what_we_save(family, targets, tmp_path):
    oracle, plain, base = checkpoint(tmp_path, family)
    model, params = trained(plain, base, rank=2, alpha=3, targets=targets)
    zoo.lora.save(model, params, tmp_path / "adapter", base=str(tmp_path))
    logits = model(params, TOKENS)
    assert (logits - plain(base, TOKENS)).abs().max() > 0.01
    assert_close(peft.PeftModel.from_pretrained(oracle, tmp_path / "adapter")(TOKENS).logits, logits, atol=1e-4, rtol=0)
    again, values = zoo.lora.load(plain, base, tmp_path / "adapter")
    assert_close(again(values, TOKENS), logits, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", FAMILIES)
def test_we_load_what_peft_saves(family, tmp_path):
    oracle, plain, base = checkpoint(tmp_path, family)
    special = [{"gpt2": "c_proj", "gpt_neox": "dense"}.get(family, "o_proj")]
    patterns = {"rank_pattern": dict.fromkeys(special, 5), "alpha_pattern": dict.fromkeys(special, 2)}
    config = peft.LoraConfig(r=3, use_rslora=True, target_modules="all-linear", init_lora_weights=False, **patterns)
    oracle = peft.get_peft_model(oracle, config).eval()
    oracle.save_pretrained(tmp_path / "adapter")
    model, params = zoo.lora.load(plain, base, tmp_path / "adapter")
    assert_close(model(params, TOKENS), oracle(TOKENS).logits, atol=1e-4, rtol=0)


def test_refusals(tmp_path):
    plain, base = small_model()
    model, params = zoo.lora.add(plain, base)
    zoo.lora.save(model, params, tmp_path)
    tied = Mixer()
    tied.head = nn.Linear(8, 31)
    tied.head.weight = tied.embed.weight
    for call, message in [
        (lambda: zoo.lora.add(plain, base, targets="*.q_proj"), "No linear layer has a name like"),
        (lambda: zoo.lora.add(plain, base, rank=0), "rank must be"),
        (lambda: zoo.lora.add(model, params), "has adapters already"),
        (lambda: zoo.lora.add(tied, zoo.Model(tied).init(), targets="head"), "is tied"),
        (lambda: zoo.lora.merge(plain, base), "has no adapters"),
        (lambda: zoo.save(model, params, tmp_path / "whole"), "zoo.lora.merge"),
        (lambda: zoo.save(zoo.patch(plain, {"embed": lambda x, _: -x}), base, tmp_path / "whole"), "patched"),
        (lambda: zoo.lora.load(*small_model(mlp_dim=8), tmp_path), "does not fit"),
        (lambda: zoo.lora.load(*small_model(layers=1), tmp_path), "layers.1"),
        (lambda: zoo.TrainState.create(base, zoo.optim.sgd(1), freeze="embedding.*"), "nearest are embed.weight"),
        (lambda: zoo.TrainState.create(base, zoo.optim.sgd(1), freeze="*"), "no parameter to train"),
        (lambda: zoo.TrainState.create(params, zoo.optim.sgd(1), freeze="!*.lora_?"), r"Put '\*' first"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"use_dora": True}))
    with pytest.raises(InputError, match="use_dora"):
        zoo.lora.load(plain, base, tmp_path)


def step_of_adapters(mesh=None):
    plain, base = small_model()
    model, params = zoo.lora.add(plain, base if mesh is None else parallel.shard(base, mesh))
    optimizer = zoo.optim.chain(zoo.optim.clip_by_global_norm(0.1), zoo.optim.adamw(0.01))
    state = zoo.TrainState.create(params, optimizer, freeze=ONLY_ADAPTERS)
    step = zoo.train_step(model, optimizer, mesh, compile="trace", donate=True)
    for _ in range(2):
        state, metrics = step(state, BATCH)
    assert step.compiles == 1 and all("lora" in name for name in state.opt_state[1]["mean"])
    return parallel.gather([state.params, zoo.lora.merge(model, state.params)[1], metrics["grad_norm"]])


def test_frozen_parameters_stay_and_the_rest_follow_torch():
    model, params = zoo.lora.add(*small_model())
    moving = [x.requires_grad_() for name, x in params.items() if "lora" in name]
    optimizer = torch.optim.AdamW(moving, 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        zoo.loss(model, params, BATCH).backward()
        norm = torch.nn.utils.clip_grad_norm_(moving, 0.1)
        optimizer.step()
    got, _, got_norm = step_of_adapters()
    assert_close((got, got_norm), (params, norm))
    assert all(torch.equal(got[name], x) for name, x in small_model()[1].items())


def on_two_ranks():
    assert_close(step_of_adapters(parallel.Mesh(seq=2)), step_of_adapters())


@pytest.mark.slow
def test_adapters_on_sharded_parameters():
    run_ranks(on_two_ranks, 2)


def train_adapters(tmp_path, *more):
    plain = zoo.Model(zoo.preset("tiny", layers=1, max_length=16))
    zoo.save(plain, plain.init(), tmp_path / "base", tokenizer=zoo.Tokenizer.bytes())
    (tmp_path / "text.txt").write_text("to be, or not to be\n" * 30)
    flags = f"--model {tmp_path}/base --data {tmp_path}/text.txt --out {tmp_path}/run --max-length 32 --steps 3"
    run("train", [*flags.split(), *more, "--tokens-per-step", "64", "--lora-rank", "2", "--lr", "0.01", "--no-compile"])
    return plain, *zoo.load(tmp_path / "run/final")


def test_adapters_of_an_extended_context_do_not_pass_for_those_of_the_base(tmp_path):
    _, model, params = train_adapters(tmp_path, "--rope-scaling", "yarn")
    base, adapter = tmp_path / "base", tmp_path / "run/adapter"
    assert peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path is None
    config = transformers.AutoConfig.from_pretrained(tmp_path / "run/final")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(base, config=config)
    assert_close(
        peft.PeftModel.from_pretrained(oracle, adapter)(TOKENS).logits, model(params, TOKENS), atol=1e-4, rtol=0
    )
    with pytest.warns(UserWarning, match="trained with the RoPE.*yarn"):
        zoo.lora.load(*zoo.load(base), adapter)
    with warnings.catch_warnings(action="error"):
        again, values = zoo.lora.load(*zoo.load(base, max_length=32, rope_scaling="yarn"), adapter)
    assert_close(again(values, TOKENS), model(params, TOKENS), atol=1e-4, rtol=0)


def test_train_py_writes_an_adapter_and_the_merged_model(tmp_path):
    plain, model, params = train_adapters(tmp_path)
    assert torch.equal(params["embed.weight"], plain.init()["embed.weight"])
    assert (model(params, TOKENS) - plain(plain.init(), TOKENS)).abs().max() > 0.01
    oracle = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/adapter")
    assert_close(oracle(TOKENS).logits, model(params, TOKENS), atol=1e-4, rtol=0)
