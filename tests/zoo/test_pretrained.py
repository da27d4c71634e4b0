"""Loading and saving, on tiny checkpoints that transformers writes and judges."""

import dataclasses
import json
import os
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from layers._nn.rope import Rope
from zoo._data.tokenize.tokenizer import Tokenizer
from zoo._errors import InputError
from zoo._models.config import Config
from zoo._models.model import Model
from zoo._pretrained import save as saving
from zoo._pretrained import tensors
from zoo._pretrained.families.llama import LLAMA
from zoo._pretrained.load import load, load_tokenizer
from zoo._pretrained.save import save

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

EXACT = {"rtol": 0, "atol": 0}
TOKENS = torch.randint(50, (2, 24), generator=torch.Generator().manual_seed(0))
SIZES = dict(vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
# With 16 positions at first, one frequency is kept, one blended and two stretched.
LLAMA3 = dict(
    rope_type="llama3", factor=8.0, low_freq_factor=0.5, high_freq_factor=2.0, original_max_position_embeddings=16
)
VARIANTS = {
    "plain": {},
    "tied": dict(tie_word_embeddings=True, num_key_value_heads=2, rms_norm_eps=1e-2),
    "biases": dict(attention_bias=True, mlp_bias=True, head_dim=12, num_key_value_heads=1),
    "linear": dict(rope_parameters=dict(rope_type="linear", factor=4.0, rope_theta=500.0)),
    "llama3": dict(rope_parameters=dict(LLAMA3, rope_theta=100.0)),
}
CONFIG = Config(vocab_size=257, dim=16, layers=2, heads=2, kv_heads=1, head_dim=8, mlp_dim=24, init_std=0.2)
NORM, EMBED = "model.norm.weight", "model.embed_tokens.weight"


def write(folder, config=None, shard="1GB", **options):
    """Save a random model. Its norms and biases are random too, or swapping two would go unseen."""
    torch.manual_seed(0)
    config = config or transformers.LlamaConfig(**SIZES, **options)
    oracle = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, p in oracle.named_parameters():
        adds_one = re.match("gemma[23]|qwen3_next|qwen3_5", config.model_type) and "linear_attn" not in name
        is_gain = re.search(r"(norm|norm_.|ln_.)\.weight|scale$", name) and not adds_one
        torch.nn.init.normal_(p, 1.0 if is_gain else 0.0, 0.2)
    for name, buffer in oracle.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
        elif name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2)
    oracle.save_pretrained(folder, max_shard_size=shard)
    return oracle


def read(folder):
    oracle, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values())
    return oracle


def agree(oracle, model, params):
    with torch.no_grad():
        assert_close(model(params, TOKENS), oracle(TOKENS).logits, rtol=0, atol=1e-4)


def edit(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))


def edit_tensors(folder, change):
    stored = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    save_file(change(stored), folder / "model.safetensors", metadata={"format": "pt"})


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    write(folder, **VARIANTS["tied"])
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "checkpoint")


@pytest.fixture
def fresh():
    model = Model(CONFIG)
    return model, model.init(seed=0)


@pytest.mark.parametrize("shard", ["1GB", "20KB"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_gradients_and_round_trip(tmp_path, variant, shard):
    oracle = write(tmp_path / "in", shard=shard, **VARIANTS[variant])
    assert (tmp_path / "in" / tensors.INDEX).exists() == (shard == "20KB")
    model, params = load(tmp_path / "in")
    agree(oracle, model, params)

    oracle(TOKENS).logits.sin().mean().backward()
    grads = torch.func.grad(lambda params: model(params, TOKENS).sin().mean())(params)
    stored = {name: g for link in LLAMA.links(model.config, model.shapes) for name, g in link.store(grads).items()}
    assert_close(stored, {name: p.grad for name, p in oracle.named_parameters()}, rtol=1e-4, atol=1e-6)

    save(model, params, tmp_path / "out")
    agree(read(tmp_path / "out"), model, params)
    again, same = load(tmp_path / "out")
    assert (again.config, again.config.extras) == (model.config, model.config.extras)
    assert_close(same, params, **EXACT)


@pytest.mark.parametrize("scaling", [None, {"type": "linear", "factor": 2}, LLAMA3])
def test_keys_of_transformers_4_and_omitted_defaults(tmp_path, scaling):
    write(tmp_path)
    keys = dict(SIZES, model_type="llama", rope_scaling=scaling, torch_dtype="float32", top_k=50, pruned_heads={})
    (tmp_path / "config.json").write_text(json.dumps(keys | ({"rope_theta": 100} if scaling else {})))
    model, params = load(tmp_path)
    oracle = read(tmp_path)
    agree(oracle, model, params)
    assert model.config.norm_eps == oracle.config.rms_norm_eps
    assert model.config.max_length == oracle.config.max_position_embeddings
    assert model.config.extras["eos_token_id"] == oracle.config.eos_token_id


@pytest.mark.parametrize("keys", [{"rope_theta": 50.0}, {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}])
def test_rope_in_both_styles_warns_and_follows_transformers(folder, keys):
    edit(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 200.0}, **keys)
    with pytest.warns(UserWarning, match="disagree"):
        agree(read(folder), *load(folder))


def test_a_tied_embedding_is_one_parameter_and_stays_tied(folder):
    model, params = load(folder)
    untied = Model(dataclasses.replace(model.config, tie_embeddings=False))
    assert untied.shapes.keys() - params.keys() == {"head.weight"}
    grad = torch.func.grad(lambda params, model: model(params, TOKENS).sin().mean())
    both = grad(params | {"head.weight": params["embed.weight"].clone()}, untied)
    assert_close(grad(params, model)["embed.weight"], both["embed.weight"] + both["head.weight"])
    save(model, params, folder)
    assert load(folder)[1].keys() == params.keys()
    oracle = read(folder)
    assert oracle.lm_head.weight is oracle.model.embed_tokens.weight


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t | {"lm_head.weight": t[EMBED].clone()},
        lambda t: {"lm_head.weight" if name == EMBED else name: x for name, x in t.items()},
        lambda t: {name.removeprefix("model."): x for name, x in t.items()},
        lambda t: t | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)},
    ],
    ids=["tied twice", "tied as head", "no prefix", "stale buffer"],
)
def test_other_spellings_of_the_same_weights(original, folder, change):
    edit_tensors(folder, change)
    assert_close(load(folder)[1], load(original)[1], **EXACT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_dtypes(folder, dtype):
    expected = {name: p.to(dtype) for name, p in load(folder)[1].items()}
    model, params = load(folder, dtype=dtype)
    assert_close(params, expected, **EXACT)
    save(model, params, folder)
    assert read(folder).dtype == dtype
    assert_close(load(folder, dtype=dtype)[1], expected, **EXACT)


def test_device(folder):
    assert all(p.is_meta for p in load(folder, device="meta")[1].values())


def test_parameters_outlive_their_file(original, folder):
    params = load(folder)[1]
    (folder / "model.safetensors").write_bytes(b"")
    assert_close(params, load(original)[1], **EXACT)


def test_progress_shows_only_in_a_terminal(folder, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    load(folder)
    assert capsys.readouterr().err == ""
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    load(folder)
    assert "Loading" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"junk": 1, "auto_map": {"AutoModel": "code.Model"}}, "auto_map, junk"), ({"attention_dropout": 0.1}, "dropout")],
)
def test_keys_that_warn(original, folder, keys, message):
    edit(folder / "config.json", **keys)
    with pytest.warns(UserWarning, match=message):
        assert load(folder)[0].config == load(original)[0].config


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "bert"}, 'unknown family "bert".*llama'),
        ({"model_type": None}, "model_type"),
        ({"funczoo_format": 3}, "funczoo_format 3.*Upgrade"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ({"hidden_act": "mish"}, "hidden_act.*mish"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "proportional"),
        ({"rope_parameters": None, "rope_scaling": {"type": "axial", "factor": 2.0}}, "axial"),
        ({"rope_parameters": {"rope_type": "linear"}}, 'lacks "factor"'),
        ({"rope_parameters": LLAMA3 | {"low_freq_factor": 2.0}}, "low_freq_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "layer type"),
        ({"hidden_size": "32"}, "hidden_size.*whole number"),
        ({"num_attention_heads": 0}, "num_attention_heads.*positive"),
        ({"num_key_value_heads": 3}, "config.json.*kv_heads"),
        ({"tie_word_embeddings": False}, "Missing: lm_head.weight"),
        ({"num_hidden_layers": 1}, "Surplus: model.layers.1.input_layernorm.weight.* and 5 more"),
    ],
)
def test_refused_settings(folder, keys, message):
    edit(folder / "config.json", **keys)
    with pytest.raises(InputError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {name: x for name, x in t.items() if name != NORM}, f"Missing: {NORM}"),
        (lambda t: t | {"score.weight": torch.ones(2)}, "Surplus: score.weight"),
        (lambda t: t | {NORM: torch.ones(1)}, rf"{NORM} is \[1\] and not \[32\]"),
        (lambda t: t | {NORM: torch.ones(32, dtype=torch.int8)}, rf"quantised.*{NORM} \(I8\)"),
        (lambda t: t | {NORM: t[NORM].to(torch.float8_e4m3fn)}, f"quantised.*{NORM}"),
        (lambda t: t | {"lm_head.weight": t[EMBED] + 1}, "lm_head.weight differs.*tie_word_embeddings"),
        (lambda t: t | {NORM: t[NORM] * 1e6}, f"{NORM} has values too large for float16"),
    ],
)
def test_refused_tensors(folder, change, message):
    edit_tensors(folder, change)
    with pytest.raises(InputError, match=message):
        load(folder, dtype=torch.float16)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], f"truncated.*{NORM}"),
        ("model.safetensors", lambda data: data[:100], "model.safetensors is truncated"),
        ("model.safetensors", lambda data: b"", "model.safetensors is truncated"),
        ("model.safetensors", lambda data: data + b"more", "4 bytes follow"),
        ("model.safetensors", lambda data: data.replace(b"F32", b"F16", 1), f"damaged.*{EMBED}"),
        ("model.safetensors", lambda data: data.replace(b"shape", b"shade", 1), "not a safetensors file"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("config.json", lambda data: data[:-9], "config.json cannot be read"),
        ("config.json", lambda data: b"[]", "JSON object"),
    ],
)
def test_damaged_files(folder, file, change, message):
    (folder / file).write_bytes(change((folder / file).read_bytes()))
    with pytest.raises(InputError, match=message):
        load(folder)


def test_no_safetensors(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"pickle.*pytorch_model\.bin"):
        load(folder)
    (folder / "pytorch_model.bin").unlink()
    with pytest.raises(InputError, match="no weights"):
        load(folder)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["../outside.safetensors"], "outside"),
        (["{parent}/outside.safetensors"], "own folder"),
        (["pytorch_model.bin"], "only name .safetensors"),
        (["a.safetensors", "gone.safetensors"], "has no gone.safetensors"),
        (["a.safetensors", "b.safetensors"], "in both"),
        ([None], "weight_map"),
    ],
)
def test_refused_indexes(folder, files, message):
    for copy in ("../outside", "b"):
        shutil.copy(folder / "model.safetensors", folder / f"{copy}.safetensors")
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    index = {name: file and file.format(parent=folder.parent) for name, file in zip((EMBED, NORM), files, strict=False)}
    (folder / tensors.INDEX).write_text(json.dumps({"weight_map": index}))
    with pytest.raises(InputError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda folder: load(folder, revision="main"), "no revisions"),
        (lambda folder: load(folder, dtype=torch.int8), "dtype"),
        (lambda folder: load(folder, device="cuda:99"), "cuda:99"),
        (lambda folder: load(folder / "config.json"), "is a file"),
        (lambda folder: load(f"{folder}/absent"), "no folder"),
        (lambda folder: load(folder.parent), "Did you mean .*checkpoint"),
        (lambda folder: load(""), "Name a folder"),
        (load_tokenizer, "no tokenizer.json"),
    ],
)
def test_refused_arguments(folder, call, message):
    with pytest.raises(InputError, match=message):
        call(folder)


def test_a_model_that_was_never_loaded_saves_with_its_tokenizer(tmp_path):
    rope = Rope(100, "llama3", factor=8, original_length=16)
    model = Model(dataclasses.replace(CONFIG, rope=rope, windows=(None, None)))
    params, folder = model.init(seed=0), tmp_path / "a" / "b"
    save(model, params, folder, tokenizer=Tokenizer.bytes())
    oracle = read(folder)
    agree(oracle, model, params)
    assert (oracle.config.bos_token_id, oracle.generation_config.eos_token_id) == (None, 256)
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("hé") == load_tokenizer(folder).encode("hé")
    keys = json.loads((folder / "config.json").read_text())
    assert (keys["funczoo_format"], keys["rope_theta"], keys["rope_scaling"]["factor"]) == (1, 100, 8)
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    assert os.listdir(folder.parent) == ["b"]


def test_token_ids_and_generation_settings_survive(folder, tmp_path):
    edit(folder / "config.json", bos_token_id=None, eos_token_id=[3, 4], pad_token_id=5)
    edit(folder / "generation_config.json", do_sample=True, temperature=0.6)
    save(*load(folder), tmp_path / "out", tokenizer=Tokenizer.bytes())
    oracle = read(tmp_path / "out")
    assert (oracle.config.bos_token_id, oracle.config.eos_token_id, oracle.config.pad_token_id) == (None, [3, 4], 5)
    assert oracle.generation_config.temperature == 0.6


def test_save_takes_views_shared_tensors_and_any_order(fresh, tmp_path):
    model, params = fresh
    params["embed.weight"] = params["embed.weight"].T.contiguous().T.requires_grad_()
    params["norm.weight"] = params["blocks.0.mlp_norm.weight"]
    save(model, dict(reversed(params.items())), tmp_path)
    assert_close(load(tmp_path)[1], params, **EXACT)


def test_saving_again_removes_the_old_checkpoint_and_nothing_else(fresh, tmp_path, monkeypatch):
    write(tmp_path, shard="20KB")
    Tokenizer.bytes().save(tmp_path)
    for name in ("notes.txt", "optimizer.safetensors"):
        (tmp_path / name).write_text("mine")
    others = {"notes.txt", "optimizer.safetensors", "tokenizer.json", "tokenizer_config.json", "config.json"}
    save(*fresh, tmp_path)
    assert set(os.listdir(tmp_path)) == others | {"model.safetensors"}

    (tmp_path / "merges.txt").write_text("of another tokenizer")
    monkeypatch.setattr(saving, "_SHARD_BYTES", 20_000)
    save(*fresh, tmp_path, tokenizer=Tokenizer.bytes())
    shards = {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", tensors.INDEX}
    assert set(os.listdir(tmp_path)) == others | shards
    assert (tmp_path / "optimizer.safetensors").read_text() == "mine"
    agree(read(tmp_path), *fresh)
    assert_close(load(tmp_path)[1], fresh[1], **EXACT)


@pytest.mark.parametrize("target", ["checkpoint", "new"])
def test_a_full_disk_changes_nothing(fresh, folder, target, monkeypatch):
    def fill(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = contents(folder.parent)
    monkeypatch.setattr(saving, "save_file", fill)
    with pytest.raises(InputError, match="No space left"):
        save(*fresh, folder.parent / target)
    assert contents(folder.parent) == before


@pytest.mark.parametrize("moves", range(1, 6))  # three old files go and two new ones come
def test_an_interrupted_swap_is_undone_and_never_loads_as_a_mixture(fresh, folder, moves, monkeypatch):
    replace, loadable = os.replace, []

    def interrupt(origin, target):
        replace(origin, target)
        loadable.append((folder / "config.json").exists())
        if len(loadable) == moves:
            raise KeyboardInterrupt

    before = contents(folder)
    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save(*fresh, folder)
    assert contents(folder) == before
    assert loadable[:moves] == [False, False, False, False, True][:moves]


@pytest.mark.parametrize(
    ("fields", "change", "message"),
    [
        ({"windows": (None, 4)}, {}, r"cannot express windows=\(None, 4\)"),
        ({"family": "bert"}, {}, "unknown family"),
        ({"heads": 3}, {}, "multiple of heads"),
        ({"extras": {"hidden_size": 1}}, {}, "hidden_size"),
        ({"extras": {"note": object()}}, {}, "JSON"),
        ({}, {"norm.weight": None}, "Missing: norm.weight"),
        ({}, {"head.weight": torch.ones(257, 16)}, "Surplus: head.weight"),
        ({}, {"norm.weight": torch.ones(2, 16)}, r"norm.weight has shape \[2, 16\]"),
        ({}, {"norm.weight": torch.ones(16, dtype=torch.int64)}, "norm.weight.*int64"),
        ({}, {"norm.weight": torch.ones(16, device="meta")}, "norm.weight.*meta"),
    ],
)
def test_refused_saves(tmp_path, fields, change, message):
    model = Model(dataclasses.replace(CONFIG, **fields))
    params = {name: p for name, p in (model.init(seed=0) | change).items() if p is not None}
    with pytest.raises(InputError, match=message):
        save(model, params, tmp_path / "out")
    assert not contents(tmp_path)


def test_save_overwrites_only_checkpoints(fresh, tmp_path):
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    with pytest.raises(InputError, match="would be overwritten"):
        save(*fresh, tmp_path)
    with pytest.raises(InputError, match="is a file"):
        save(*fresh, tmp_path / "config.json" / "final")
    assert list(contents(tmp_path).values()) == [b'{"lr": 0.1}']
