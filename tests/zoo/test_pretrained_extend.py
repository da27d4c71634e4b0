"""Extending the context on loading."""

import dataclasses

import pytest
import torch
import transformers
from torch.testing import assert_close

import zoo
from layers import Rope
from tests.zoo.test_pretrained import LLAMA3, SIZES, TOKENS, agree, read, write
from zoo._errors import InputError
from zoo._pretrained.extend import extended

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SHORT = dict(SIZES, max_position_embeddings=8, num_key_value_heads=2, pad_token_id=None)
SHORT |= dict(bos_token_id=None, eos_token_id=None)
TINY = zoo.preset("tiny", rope=Rope(500.0), max_length=100)


@pytest.mark.parametrize(
    ("family", "keys", "scaling"),
    [
        *(("llama", {}, scaling) for scaling in ("linear", "dynamic", "yarn", "llama3", "longrope")),
        ("llama", {}, Rope(50.0)),
        ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 4}}, "llama3"),
        ("mistral", {"sliding_window": 4}, "yarn"),
        ("gemma3_text", {"head_dim": 8, "sliding_window": 4, "sliding_window_pattern": 2}, "yarn"),
        ("smollm3", {"no_rope_layer_interval": 2}, "yarn"),
        ("phi3", {"original_max_position_embeddings": 8}, "longrope"),
        ("gpt_neox", {"rotary_pct": 0.5, "num_key_value_heads": None}, "dynamic"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_transformers_agrees_beyond_the_old_length(family, keys, scaling, tmp_path):
    keys = {key: x for key, x in (SHORT | keys).items() if x is not None or key.endswith("_id")}
    before = write(tmp_path / "in", transformers.AutoConfig.for_model(family, **keys))
    model, params = zoo.load(tmp_path / "in", max_length=24, rope_scaling=scaling)
    assert (model(params, TOKENS) - before(TOKENS).logits).abs().max() > 1e-3
    zoo.save(model, params, tmp_path / "out")
    after = read(tmp_path / "out")
    agree(after, model, params)
    assert after.config.max_position_embeddings == (8 if scaling == "dynamic" else 24)
    again, same = zoo.load(tmp_path / "out", max_length=24, rope_scaling=scaling)  # extends nothing twice
    assert again.config == model.config
    assert_close(same, zoo.load(tmp_path / "in")[1])


@pytest.mark.parametrize("scaling", ["linear", "dynamic", "yarn", "llama3", "longrope"])
def test_the_factor_is_the_ratio_of_the_lengths_in_one_step_or_two(scaling):
    once = extended(TINY, 600, scaling).rope
    assert (once.theta, once.scaling, once.factor) == (500, scaling, 6)
    assert scaling == "linear" or once.original_length == 100
    twice = extended(extended(TINY, 200, scaling), 600, scaling).rope
    angles = [rope.angles(torch.arange(9), 32, lengths=torch.full((9,), 600)) for rope in (once, twice)]
    assert_close(*angles)


def test_a_rope_of_windows_alone_is_left_as_it_is():
    config = dataclasses.replace(TINY, layers=4, windows=(10, None), rope=(Rope(), Rope(500.0)))
    assert extended(config, 200, "linear").rope == (Rope(), Rope(500.0, "linear", 2.0))


def test_without_a_scaling_only_a_longer_length_is_recorded():
    assert extended(TINY, 200, None) == dataclasses.replace(TINY, max_length=200)
    assert extended(TINY, 50, None) == extended(TINY, None, None) == TINY


@pytest.mark.parametrize(
    ("fields", "length", "scaling", "message"),
    [
        ({}, None, "yarn", "max_length must be"),
        ({}, 200, "ntk", "linear, dynamic.*got 'ntk'"),
        ({}, 100, "yarn", "covers 100 tokens already"),
        ({}, 200, Rope(scaling="linear", factor=2.0), "theta=500"),
        ({}, 200, Rope(500.0, fraction=0.5), "fraction=1"),
        ({"rope": Rope(scaling="llama3", factor=8.0)}, 200, "yarn", 'Use "llama3"'),
        ({"rope": None}, 200, "yarn", "no RoPE"),
        ({"rope": None, "learned_positions": True}, 200, None, "learned positions for 100"),
    ],
)
def test_refusals(fields, length, scaling, message):
    with pytest.raises(InputError, match=message):
        extended(dataclasses.replace(TINY, **fields), length, scaling)
