"""Checkpoints with vision or with heads for multi-token prediction: their text model, and what is carried along."""

import dataclasses
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import zoo
from tests.zoo.published import VISION, with_vision
from tests.zoo.test_cli_runs import SETTINGS, TEXT, train
from tests.zoo.test_families import CASES
from tests.zoo.test_pretrained import EXACT, TOKENS, agree, edit, edit_tensors, write
from zoo._cli.main import run
from zoo._errors import InputError
from zoo._pretrained import save as saving
from zoo._pretrained.tensors import StoredTensor
from zoo._pretrained.wrappers import WRAPPERS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PROCESSOR = b'{"size":  8}\r\n'
TIE = "tie_word_embeddings"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    made = {}

    def original(name):
        if name not in made:
            folder, oracle = tmp_path_factory.mktemp(name), with_vision(name)
            oracle.save_pretrained(folder)
            (folder / "preprocessor_config.json").write_bytes(PROCESSOR)
            made[name] = SimpleNamespace(folder=folder, oracle=oracle)
        return made[name]

    return original


@pytest.fixture
def name():
    return "gemma3"


@pytest.fixture
def oracle(originals, name):
    return originals(name).oracle


@pytest.fixture
def source(originals, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(originals(name).folder, tmp_path / "model")


def read(folder):
    auto = transformers.AutoModelForImageTextToText
    model, report = auto.from_pretrained(folder, output_loading_info=True, attn_implementation="eager")
    assert not any(report.values())
    return model


def tensors(folder):
    return {key: x for path in Path(folder).glob("*.safetensors") for key, x in load_file(path).items()}


def towers(folder):
    return {key: x for key, x in tensors(folder).items() if "language_model" not in key and "lm_head" not in key}


def keys_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def edit_text(folder, drop=(), **changes):
    text = {key: x for key, x in keys_of(folder)["text_config"].items() if key not in drop}
    edit(folder / "config.json", text_config=text | changes)


def test_every_wrapper_is_tested():
    assert {kind for kind, _, _ in VISION.values()} == WRAPPERS.keys()


@pytest.mark.parametrize("name", VISION)
def test_the_text_model_loads_and_is_saved_as_the_class_it_came_from(source, oracle, monkeypatch):
    """With Qwen's, this also shows that its multimodal RoPE is the plain one for text."""
    model, params = zoo.load(source)
    agree(oracle, model, params)
    monkeypatch.setattr(saving, "_SHARD_BYTES", 60_000)
    zoo.save(model, trained := {key: x * 0.9 for key, x in params.items()}, "out")
    agree(again := read("out"), model, trained)
    assert type(again) is type(oracle)
    assert_close(towers("out"), towers(source), **EXACT)
    assert tensors("out").keys() == tensors(source).keys() and towers(source)
    assert keys_of("out") == keys_of(source) | {"funczoo_format": 1, "torch_dtype": "float32"}
    assert Path("out/preprocessor_config.json").read_bytes() == PROCESSOR


@pytest.mark.parametrize("name", ["gemma3", "mistral3", "qwen3_5_moe", "gemma4_unified"])
def test_the_names_of_transformers_5_load_and_stay(source, oracle):
    oracle.save_pretrained("new", save_original_format=False)
    model, params = zoo.load("new")
    assert_close(params, zoo.load(source)[1], **EXACT)
    zoo.save(model, params, "out")
    assert_close(read("out").state_dict(), oracle.state_dict(), **EXACT)
    assert all(key.startswith(("model.", "lm_head.")) for key in tensors("out"))


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_a_model_saved_without_its_head_and_under_wrappers_loads(source, oracle):
    oracle.model.save_pretrained("bare")
    edit_tensors(Path("bare"), lambda t: {f"module._orig_mod.{key}": x for key, x in t.items()})
    zoo.save(*zoo.load("bare"), "out")
    assert_close(read("out").state_dict(), oracle.state_dict(), **EXACT)


def test_loading_reads_only_samples_of_the_towers(source, monkeypatch):
    edit_tensors(source, lambda t: t | {"vision_tower.large": torch.ones(1 << 20)})
    sizes, raw = [], StoredTensor.raw
    monkeypatch.setattr(
        StoredTensor, "raw", lambda x, a, b: sizes.append((b - a) * ("large" in x.name)) or raw(x, a, b)
    )
    zoo.load(source)
    assert 0 < sum(sizes) < 1 << 14


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl", "qwen3_5"])
def test_a_longer_context_and_new_stops_reach_the_outer_config(source, name):
    edit(source / "config.json", eos_token_id=[1, 7])
    (source / "generation_config.json").unlink()
    model, params = zoo.load(source, max_length=512, rope_scaling="yarn")
    assert model.config.extras["eos_token_id"] == [1, 7]
    extras = model.config.extras | {"eos_token_id": [1, 7, 9]}
    zoo.save(zoo.Model(dataclasses.replace(model.config, extras=extras)), params, "out")
    agree(again := read("out"), model, params)
    assert again.generation_config.eos_token_id == [1, 7, 9] and zoo.load("out")[0].config == model.config
    rope = keys_of(source)["text_config"]["rope_parameters"]
    assert again.config.text_config.rope_parameters.get("mrope_section") == rope.get("mrope_section")


@pytest.mark.parametrize("name", ["qwen3_vl"])
def test_qwen3_vl_has_its_own_defaults_and_the_keys_of_transformers_4(source):
    scaling = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    edit_text(source, ["rope_parameters", "max_position_embeddings"], rope_scaling=scaling)
    model, params = zoo.load(source)
    agree(oracle := read(source), model, params)
    assert model.config.max_length == oracle.config.text_config.max_position_embeddings


@pytest.mark.parametrize(
    ("name", "stored", "outer", "text"),
    [
        ("mistral3", False, None, None),  # as Mistral Small 3.1 is published
        ("mistral3", False, True, False),
        ("mistral3", True, None, False),
        ("qwen3_vl", True, None, True),
        ("qwen3_vl", True, True, None),
        ("gemma3", False, False, True),
    ],
)
def test_where_the_two_configs_disagree_on_tying_the_weights_decide(name, stored, outer, text, tmp_path):
    (oracle := with_vision(name, **{TIE: stored})).save_pretrained(tmp_path)
    edit(tmp_path / "config.json", [TIE] * (outer is None), **{TIE: outer})
    edit_text(tmp_path, [TIE], **({} if text is None else {TIE: text}))
    model, params = zoo.load(tmp_path)
    agree(oracle, model, params)
    zoo.save(model, params, tmp_path / "out")
    agree(read(tmp_path / "out"), model, params)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gemma3", lambda x: edit_text(x, final_logit_softcapping=3.0), "text_config.*final_logit_softcapping"),
        ("qwen3_vl", lambda x: edit_text(x, use_sliding_window=True), "use_sliding_window"),
        ("mistral3", lambda x: edit_text(x, model_type="gpt2"), 'family "gpt2".*mistral or ministral3'),
        ("gemma3", lambda x: edit(x / "config.json", ["text_config"]), 'lacks "text_config"'),
        ("gemma3", lambda x: edit_text(x, quantization_config={"quant_method": "awq"}), "quantised with awq"),
        ("gemma3", lambda x: edit_tensors(x, lambda t: t | {"score.weight": torch.ones(1)}), "Surplus: score"),
        ("qwen3_vl", lambda x: edit_tensors(x, lambda t: t.pop("lm_head.weight").any() and t), "Missing: lm_head"),
    ],
)
def test_refused_checkpoints(source, change, message):
    change(source)
    with pytest.raises(InputError, match=message):
        zoo.load(source)


def retrain_the_projector(folder):
    edit_tensors(Path(folder), lambda t: {key: x + ("projector" in key) for key, x in t.items()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (shutil.rmtree, "has gone"),
        (retrain_the_projector, "have changed"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "preprocessor_config.json has gone"),
    ],
)
def test_a_source_that_has_gone_or_changed_is_named_with_the_ways_out(source, oracle, change, message):
    model, params = zoo.load("model")
    shutil.copytree(source, "copy"), change(source)
    with pytest.raises(InputError, match=f"left in model.*{message}.*carry=NAME.*carry=False"):
        zoo.save(model, params, "out")
    assert not Path("out").exists()
    zoo.save(model, params, "out", carry="copy")
    zoo.save(model, params, "out")  # they are there now
    assert_close(towers("out"), towers("copy"), **EXACT)
    zoo.save(model, params, "alone", carry=False)
    agree(alone := transformers.AutoModelForCausalLM.from_pretrained("alone"), model, params)
    assert type(alone).__name__ == "Gemma3ForCausalLM"


def test_saving_over_the_source_and_from_another_directory(source, oracle, monkeypatch):
    model, params = zoo.load("model", dtype=torch.bfloat16)
    before = towers(source)
    monkeypatch.chdir(source)
    zoo.save(model, params, source), zoo.save(model, params, "../out")
    assert_close(towers("../out"), before, **EXACT)
    assert read("../out").model.language_model.dtype == torch.bfloat16


def test_towers_of_another_model_are_refused(source, originals):
    model, params = zoo.load(source)
    with pytest.raises(InputError, match=r"family='mistral', and this one has 'gemma3_text'"):
        zoo.save(model, params, "out", carry=originals("mistral3").folder)
    wider = zoo.Model(dataclasses.replace(model.config, dim=48))
    with pytest.raises(InputError, match=r"dim=32.*carry=False"):
        zoo.save(wider, wider.init(), "out")
    zoo.save(model, params, "alone", carry=False)
    with pytest.raises(InputError, match="nothing beside its text model"):
        zoo.save(model, params, "out", carry="alone")


def with_head(folder, family, names, **keys):
    write(folder, transformers.AutoConfig.for_model(family, **CASES[family], **keys))
    head = {name: torch.randn(3, 5).bfloat16() for name in names}
    edit_tensors(folder, lambda t: t | head)
    return head


@pytest.mark.parametrize(
    ("family", "names", "keys"),
    [
        ("qwen3_5_text", ["mtp.fc.weight"], {"mtp_num_hidden_layers": 1}),
        ("glm4_moe", ["model.layers.2.eh_proj.weight", "model.layers.2.mlp.experts.0.up_proj.weight"], {}),
        ("deepseek_v3", ["model.layers.2.enorm.weight", "model.layers.3.enorm.weight"], {"num_mtp_layers": 2}),
    ],
)
def test_heads_for_multi_token_prediction_are_carried(family, names, keys, tmp_path):
    head = with_head(source := tmp_path / "model", family, names, **keys)
    model, params = zoo.load(source)
    zoo.save(model, params, tmp_path / "out")
    assert_close({name: tensors(tmp_path / "out")[name] for name in names}, head, **EXACT)
    assert {key: x for key, x in keys_of(source).items() if "mtp" in key}.items() <= keys_of(tmp_path / "out").items()
    agree(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model, params)
    edit_tensors(source, lambda t: t | {"model.layers.4.enorm.weight": torch.ones(1)})
    with pytest.raises(InputError, match=r"Surplus: model.layers.4"):
        zoo.load(source)
    shutil.rmtree(source)
    with pytest.raises(InputError, match=r"multi-token prediction.*has gone"):
        zoo.save(model, params, tmp_path / "other")


def test_qwen3_next_still_saves_once_its_source_has_gone(tmp_path):
    with_head(source := tmp_path / "model", "qwen3_next", ["mtp.fc.weight"])
    model, params = zoo.load(source)
    zoo.save(model, params, tmp_path / "with"), shutil.rmtree(source)
    with pytest.warns(UserWarning, match="Saving without the head"):
        zoo.save(model, params, tmp_path / "without")
    assert tensors(tmp_path / "with").keys() - tensors(tmp_path / "without").keys() == {"mtp.fc.weight"}


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "gemma4", "mistral3", "qwen3_vl"])
@pytest.mark.quick("gemma3", "qwen3_5")
def test_peft_loads_an_adapter_on_the_class_that_the_model_came_from(source):
    base = zoo.load(source)
    model, params = zoo.lora.add(*base, rank=2, alpha=3)
    torch.manual_seed(0)
    moved = {key: x + torch.randn_like(x) / 10 for key, x in params.items() if "lora_b" in key or key == "norm.weight"}
    zoo.lora.save(model, params := params | moved, "adapter")
    agree(peft.PeftModel.from_pretrained(read(source), "adapter"), model, params)
    with torch.no_grad():
        again, loaded = zoo.lora.load(*base, "adapter")
        assert_close(again(loaded, TOKENS), model(params, TOKENS), rtol=0, atol=1e-4)


def test_an_adapter_of_peft_loads_with_its_patterns_and_without_its_part_for_vision(source):
    pattern = {r"language_model\.layers\.1\..*": 40}
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], alpha_pattern=pattern, init_lora_weights=False)
    (adapted := peft.get_peft_model(read(source), config)).save_pretrained("adapter")
    with pytest.warns(UserWarning, match=r"for vision or audio.*vision_tower"):
        agree(adapted, *zoo.lora.load(*zoo.load(source), "adapter"))


@pytest.fixture
def to_train(source, monkeypatch):
    monkeypatch.setattr("zoo._training.run.run.plot", lambda *args: None)
    zoo.Tokenizer.bytes().save(source)
    Path("text.txt").write_text(TEXT[:2000]), Path("run.toml").write_text(SETTINGS)


@pytest.mark.usefixtures("to_train")
def test_a_run_keeps_its_own_copy_for_every_export(source, oracle, capsys, monkeypatch):
    before, real = towers(source), zoo.train
    monkeypatch.setattr(zoo, "train", lambda *args, **kwargs: source.rename("moved") and real(*args, **kwargs))
    train("--out run --steps 2 --lora-rank 2 --lr 0.02")
    Path("run").rename("elsewhere")
    run("export", ["elsewhere", "--out", "merged"]), run("export", ["elsewhere", "--out", "adapter", "--adapter"])
    for folder in ("elsewhere/final", "merged"):
        assert_close(towers(folder), before, **EXACT)
        assert type(read(folder)) is type(oracle) and Path(folder, "preprocessor_config.json").read_bytes() == PROCESSOR
    for folder in ("elsewhere/adapter", "adapter"):
        agree(peft.PeftModel.from_pretrained(read("moved"), folder), *zoo.load("merged"))

    shutil.rmtree("elsewhere/model-files/carried")
    with pytest.raises(SystemExit):
        run("export", ["elsewhere", "--out", "other"])
    assert "has gone" in (message := capsys.readouterr().err) and "--model for zoo export" in message
    run("export", ["elsewhere", "--out", "other", "--model", "moved"])
    assert_close(tensors("other"), tensors("merged"), **EXACT)


@pytest.mark.usefixtures("to_train")
def test_a_resumed_run_keeps_the_towers_that_it_began_with(source):
    before = towers(source)
    train("--out run --steps 1"), retrain_the_projector(source)
    with pytest.warns(UserWarning, match="--model has changed"):
        train("--out run --steps 2")
    assert_close(towers("run/final"), before, **EXACT)


def test_a_run_from_python_exports_with_the_towers_of_its_model(source):
    (model, params), optimizer = zoo.load(source), zoo.optim.sgd(0.1)
    step, state = zoo.train_step(model, optimizer, compile=False), zoo.TrainState.create(params, optimizer)
    zoo.Tokenizer.bytes().save(source)
    zoo.train(step, state, [zoo.Batch.from_tokens(TOKENS)], steps=1, out="run")
    run("export", ["run", "--out", "out", "--model", "model"])
    assert_close(towers("out"), towers(source), **EXACT)


def test_from_the_hub_the_cache_serves_and_then_the_same_commit(source, monkeypatch):
    def download(name, file, revision):
        asked.append(revision)
        Path("cache").mkdir(exist_ok=True)
        return shutil.copy(source / file, Path("cache", file).absolute())

    asked, files = [], [SimpleNamespace(rfilename=path.name) for path in source.iterdir()]
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: SimpleNamespace(sha="a" * 40, siblings=files))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    model, params = zoo.load("owner/model")
    asked.clear(), zoo.save(model, params, "cached")
    assert not asked
    shutil.rmtree("cache"), zoo.save(model, params, "fetched")
    assert set(asked) == {"a" * 40} and Path("fetched/preprocessor_config.json").exists()
    assert_close(towers("fetched"), towers(source), **EXACT)
