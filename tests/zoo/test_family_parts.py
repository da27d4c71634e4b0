"""What the families with parts of their own must also do: recompute, tile, compile, shard, and be read and adapted."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.func import jvp
from torch.testing import assert_close

import parallel
import zoo
from layers import Rope
from tests.zoo.small import raw_gradient
from tests.zoo.test_families import BATCH, CASES, case, cases  # noqa: F401 (fixtures)
from tests.zoo.test_pretrained import TOKENS, agree, edit_tensors, read
from zoo._errors import InputError
from zoo._models import block
from zoo._pretrained.config_file import _parse

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NAMES = ["gemma4_text", "gemma4_text-experts", "qwen3_5_text", "granite", "ministral3", "lfm2"]


@pytest.mark.parametrize("remat", ["full", "keep_attention"])
@pytest.mark.parametrize("name", NAMES)
def test_recomputed_in_tiles(case, remat, monkeypatch):  # noqa: F811
    monkeypatch.setattr(block, "_TILE", 1 << 10)
    expected = raw_gradient(case.model, case.wide, BATCH, compile=False)
    assert_close(raw_gradient(zoo.Model(case.model.config), case.wide, BATCH, compile=False, remat=remat), expected)


@pytest.mark.parametrize("compile", ["trace", True], ids=["trace", "inductor"])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.quick("gemma4_text-trace")
def test_a_compiled_step_on_a_ring(case, compile):  # noqa: F811
    expected = raw_gradient(case.model, case.wide, BATCH, compile=False)
    mesh = parallel.Mesh.simulated(seq=2)
    assert_close(raw_gradient(case.model, case.wide, BATCH, mesh, compile=compile, remat="full"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_compiled_decoding(case):  # noqa: F811
    prompts = [TOKENS[0, :5], TOKENS[1, :9]]
    expected = zoo.generate(case.model, case.wide, prompts, 6, compile=False)
    assert_close(zoo.generate(case.model, case.wide, prompts, 6), expected)


@pytest.mark.parametrize("name", NAMES)
def test_forward_mode_equals_a_finite_difference(case):  # noqa: F811
    def f(embeddings):
        return zoo.loss(case.model, case.wide | {"embed.weight": embeddings}, BATCH)

    x = case.wide["embed.weight"]
    direction = torch.randn(x.shape, dtype=x.dtype, generator=torch.Generator().manual_seed(0))
    assert_close(
        jvp(f, (x,), (direction,))[1], (f(x + 1e-7 * direction) - f(x - 1e-7 * direction)) / 2e-7, rtol=1e-5, atol=1e-7
    )


@pytest.mark.parametrize("name", ["gemma4_text"])
def test_gemma4s_blocks_are_read_as_transformers_hidden_states(case):  # noqa: F811
    found = zoo.activations(case.model, case.params, TOKENS, names=["blocks.[012]"])
    expected = case.oracle(TOKENS, output_hidden_states=True).hidden_states[1:4]
    assert_close(tuple(found.values()), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["gemma4_text"])
def test_no_optimizer_moves_gemma4s_constant_gains(case):  # noqa: F811
    optimizer = zoo.optim.adamw(0.1, weight_decay=0.1)
    state, _ = zoo.train_step(case.model, optimizer, compile=False)(
        zoo.TrainState.create(case.params, optimizer), BATCH
    )
    moved = {name for name, x in state.params.items() if not x.equal(case.params[name])}
    assert case.params.keys() - moved == {f"blocks.{n}.constant_gain" for n in range(4)}


@pytest.mark.parametrize("name", ["gemma4_text"])
def test_gemma4s_unused_keys_and_values_are_carried(case, tmp_path):  # noqa: F811
    folder = shutil.copytree(case.folder, tmp_path / "published")
    unused = {f"model.layers.3.self_attn.{name}.weight": torch.randn(4) for name in ("k_proj", "v_proj", "k_norm")}
    edit_tensors(folder, lambda stored: stored | unused)
    model, params = zoo.load(folder)
    assert_close(params, case.params, rtol=0, atol=0)
    zoo.save(model, params, tmp_path / "saved")
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    assert all(saved[name].equal(x) for name, x in unused.items())
    agree(read(tmp_path / "saved"), model, params)

    unshared = zoo.Model(replace(model.config, wiring=replace(model.config.wiring, sharing_layers=0, double_mlp=False)))
    with pytest.raises(InputError, match=r"wiring=.*carry=False"):
        zoo.save(unshared, unshared.init(), tmp_path / "unshared")


@pytest.mark.parametrize("name", ["gemma4_text"])
def test_adapters_of_gemma4s_unused_keys_are_left_out(case, tmp_path):  # noqa: F811
    """transformers had those layers at first, so adapters of that time have them too."""
    model, params = zoo.lora.add(case.model, case.params, rank=2)
    params = {name: torch.randn_like(x) / 8 if "lora_b" in name else x for name, x in params.items()}
    zoo.lora.save(model, params, tmp_path)
    path, layer = tmp_path / "adapter_model.safetensors", "base_model.model.model.layers.3.self_attn.k_proj"
    unused = {f"{layer}.lora_A.weight": torch.ones(2, 32), f"{layer}.lora_B.weight": torch.ones(32, 2)}
    save_file({key: x.clone() for key, x in load_file(path).items()} | unused, path)
    with pytest.warns(UserWarning, match=r"does not run: .*3\.self_attn\.k_proj"):
        again, loaded = zoo.lora.load(case.model, case.params, tmp_path)
    assert_close(again(loaded, TOKENS), model(params, TOKENS))


@pytest.mark.parametrize("name", ["gemma4_text", "olmo3", "ministral3", "qwen3_5_text", "lfm2"])
def test_a_longer_context_exports(case, name, tmp_path):  # noqa: F811
    scaling = "linear" if name == "gemma4_text" else "yarn"
    model, params = zoo.load(case.folder, max_length=4 * case.model.config.max_length, rope_scaling=scaling)
    assert not torch.allclose(model(params, TOKENS), case.model(params, TOKENS))
    zoo.save(model, params, tmp_path)
    agree(read(tmp_path), model, params)


def test_olmo3s_theta_is_ambiguous_between_versions_of_transformers():
    keys = CASES["olmo3"] | {"model_type": "olmo3", "rope_theta": 100.0, "rope_scaling": None}
    with pytest.warns(UserWarning, match="not for the layers with a window"):
        config = _parse(keys, "a file")
    expected = json.loads(transformers.AutoConfig.for_model(**keys).to_json_string())["rope_parameters"]
    assert [rope.theta for rope in config.rope] == [expected[kind]["rope_theta"] for kind in keys["layer_types"]]


@pytest.mark.parametrize("turning", [0, 1.5])
def test_a_share_of_pairs_is_from_0_to_1(turning):
    with pytest.raises(ValueError, match="turning"):
        Rope(turning=turning)


def test_a_block_may_lack_its_mixer_or_its_mlp():
    whole = zoo.Model(zoo.preset("tiny", layers=1))
    halves = zoo.Model(zoo.preset("tiny", layers=2, mixers=("attention", None), mlps=(False, None)))
    params = whole.init()
    split = {name.replace("0.mlp", "1.mlp"): x for name, x in params.items()}
    assert_close(halves(split, TOKENS), whole(params, TOKENS), rtol=0, atol=0)
    with pytest.raises(InputError, match="wiring must be"):
        zoo.preset("tiny", wiring="granite")
