"""Families that the zoo lacks, added as a user would and judged by transformers."""

import dataclasses

import pytest
import transformers

import zoo
from tests.zoo.test_pretrained import SIZES, agree, edit, read, write
from zoo._errors import InputError
from zoo._pretrained.custom import add_family

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

KEYS = dict(SIZES, num_key_value_heads=2, bos_token_id=None, eos_token_id=None, pad_token_id=None)


def add_starcoder2(**changes):
    def read(keys):
        for key in ("residual_dropout", "embedding_dropout"):
            assert not keys.get(key)
        biases = dict.fromkeys(["attention_bias", "mlp_bias"], keys["use_bias"])
        return {"norm": "layer", "norm_eps": keys["norm_epsilon"], "mlp_gated": False, **biases}

    family = dict(
        architecture="Starcoder2ForCausalLM",
        like="mistral",
        read=read,
        write=lambda config: {"norm_epsilon": config.norm_eps, "use_bias": config.mlp_bias},
        weights={"blocks.*.mlp.up": "model.layers.*.mlp.c_fc", "blocks.*.mlp.down": "model.layers.*.mlp.c_proj"},
        defaults={"tie_word_embeddings": True, "use_bias": True},
    )
    add_family("starcoder2", **family | changes)


@pytest.fixture
def starcoder2(tmp_path):
    return write(tmp_path, transformers.AutoConfig.for_model("starcoder2", sliding_window=5, norm_epsilon=0.1, **KEYS))


def test_an_added_family_loads_and_saves(starcoder2, tmp_path):
    with pytest.raises(InputError, match=r'unknown family "starcoder2".*zoo\.add_family'):
        zoo.load(tmp_path)
    add_starcoder2()
    edit(tmp_path / "config.json", drop=["use_bias", "tie_word_embeddings"])
    model, params = zoo.load(tmp_path)
    agree(starcoder2, model, params)
    zoo.save(model, params, tmp_path / "out")
    agree(read(tmp_path / "out"), model, params)
    other = zoo.Model(dataclasses.replace(model.config, attention_bias=False))
    with pytest.raises(InputError, match="cannot express attention_bias"):
        zoo.save(other, other.init(), tmp_path / "out")


def test_fused_weights(tmp_path):
    oracle = write(tmp_path, transformers.AutoConfig.for_model("phi3", **KEYS))
    edit(tmp_path / "config.json", model_type="fused")
    weights = {
        tuple(f"blocks.*.attention.{part}" for part in "qkv"): "model.layers.*.self_attn.qkv_proj",
        ("blocks.*.mlp.gate.weight", "blocks.*.mlp.up.weight"): "model.layers.*.mlp.gate_up_proj.weight",
    }
    add_family("fused", architecture="Phi3ForCausalLM", weights=weights)
    model, params = zoo.load(tmp_path)
    agree(oracle, model, params)
    zoo.save(model, params, tmp_path)
    edit(tmp_path / "config.json", model_type="phi3")
    agree(read(tmp_path), model, params)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"like": "lama"}, '`like` names the unknown family "lama"'),
        ({"read": lambda keys: {"eps": 1}}, "gives eps"),
        ({"read": lambda keys: keys["absent"]}, '^config.json of .* lacks "absent"'),
        ({"weights": {"blocks.*.mlp.upp": "model.layers.*.mlp.c_fc"}}, "Missing: .*up_proj.*Surplus: .*c_fc"),
        ({"weights": {"blocks.*.mlp.up": "model.mlp"}}, 'one "\\*" on both sides or on neither'),
    ],
)
def test_mistakes_are_named(starcoder2, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        add_starcoder2(**changes)
        zoo.load(tmp_path)


def test_a_built_in_family_cannot_be_replaced():
    with pytest.raises(InputError, match="no built-in family"):
        add_family("llama", architecture="Mine")
