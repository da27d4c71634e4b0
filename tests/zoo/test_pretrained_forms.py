"""Other forms of the same weights: quantised, fused, or under the names that a training script gave them."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import zoo
from tests.zoo.published import with_vision
from tests.zoo.test_families import CASES, VARIANTS
from tests.zoo.test_pretrained import EXACT, SIZES, agree, edit, edit_tensors, read, write
from zoo._cli.carrying import keep_copy, with_copy
from zoo._errors import InputError
from zoo._pretrained import tensors

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

E4M3 = torch.float8_e4m3fn
UP = "model.layers.0.mlp.up_proj.weight"
EXPERT_KEYS = {"num_experts_per_tok", "top_k_experts"}
WITH_EXPERTS = [name for name, keys in (CASES | VARIANTS).items() if EXPERT_KEYS & keys.keys()]
WITH_EXPERTS = list({name.partition("-")[0]: name for name in reversed(WITH_EXPERTS)}.values())


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    """So that they end inside blocks and inside experts."""
    monkeypatch.setattr(tensors, "_CHUNK", 230)


def write_case(folder, name, **changes):
    keys = (CASES | VARIANTS)[name] | dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]) | changes
    return write(folder, transformers.AutoConfig.for_model(name.partition("-")[0], **json.loads(json.dumps(keys))))


def to_float8(x, block, dtype=E4M3, scale_dtype=torch.float32):
    """The values, their scales, and what the two mean."""
    rows, columns = (size or whole for size, whole in zip(block, x.shape[-2:], strict=True))
    scales = (F.max_pool2d(x.abs()[None], (rows, columns), ceil_mode=True)[0] / 400).to(scale_dtype)
    each = scales.float().repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., : x.shape[-2], : x.shape[-1]]
    values = (x / each).clamp(-448, 448).to(dtype)
    return values, scales, values.float() * each


def quantise(folder, about, block, suffix="_scale_inv", stored=lambda x: x, beside=(), which="_proj", **dtypes):
    """Gives the weights that the checkpoint now means."""
    meant = load_file(folder / "model.safetensors")
    new = dict(meant)
    for name in [name for name, x in meant.items() if re.search(which, name) and x.dim() > 1]:
        new[name], scales, meant[name] = to_float8(meant[name], block, **dtypes)
        new[name + suffix] = stored(scales).contiguous()
        new |= {f"{name.removesuffix('.weight')}.{other}": torch.tensor(0.1) for other in beside}
    save_file(new, folder / "model.safetensors", {"format": "pt"})
    edit(folder / "config.json", quantization_config=about)
    return meant


def saved(folder, **options):
    zoo.save(*zoo.load(folder, **options), folder / "out")
    return load_file(folder / "out" / "model.safetensors")


def dequantised_by_transformers(folder, dtype, auto=transformers.AutoModelForCausalLM, kind="FineGrainedFP8Config"):
    config = getattr(transformers, kind)(dequantize=True)
    return auto.from_pretrained(folder, dtype=dtype, quantization_config=config, attn_implementation="eager")


def fp8(block, **more):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block, **more}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "about", "options"),
    [
        ("qwen3", fp8([8, 4], fmt="e4m3"), {}),
        ("qwen3_moe", fp8([4, 4]), {"scale_dtype": torch.bfloat16}),
        ("qwen3", fp8([8, 4], scale_fmt="ue8m0"), {"scale_dtype": torch.float8_e8m0fnu}),
        ("mistral", fp8(None, activation_scheme="static"), {"stored": torch.squeeze, "beside": ["activation_scale"]}),
    ],
    ids=["blocks", "experts", "exponents", "tensors"],
)
def test_fp8_equals_the_dequantisation_of_transformers(name, about, options, dtype, tmp_path):
    write_case(tmp_path, name)
    quantise(tmp_path, about, about["weight_block_size"] or (0, 0), **options)
    saved(tmp_path, dtype=dtype)
    assert_close(
        read(tmp_path / "out").state_dict(), dequantised_by_transformers(tmp_path, dtype).state_dict(), **EXACT
    )
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()


def compressed(strategy, kind="float", bits=8, **more):
    weights = {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True, **more}
    return {"quant_method": "compressed-tensors", "format": "x", "config_groups": {"group_0": {"weights": weights}}}


SCALE = {"suffix": "_scale"}
FORMS = {
    "blocks cut short": (fp8([20, 20]), (20, 20), {}),  # 32 rows have two scales, but are not two blocks of 16
    "e5m2": (fp8([8, 8]), (8, 8), {"dtype": torch.float8_e5m2}),
    "exponents as bytes": (
        {"quant_method": "mxfp8"},
        (1, 32),
        {"scale_dtype": torch.float8_e8m0fnu, "stored": lambda x: x.view(torch.uint8)},
    ),
    "AutoFP8": (
        {"quant_method": "fp8"},
        (0, 0),
        SCALE | {"stored": torch.squeeze, "beside": ["input_scale", "k_scale"]},
    ),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, (1, 0), SCALE),
    "compressed tensors": (compressed("tensor"), (0, 0), SCALE | {"stored": torch.flatten, "beside": ["input_scale"]}),
    "compressed rows": (compressed("channel"), (1, 0), SCALE | {"scale_dtype": torch.bfloat16}),
    "compressed blocks": (compressed("block", block_structure=[16, 8]), (16, 8), SCALE),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, (0, 0), SCALE | {"stored": torch.squeeze}),
    "modelopt in its own file": (None, (1, 0), SCALE | {"stored": torch.flatten, "beside": ["input_scale"]}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_scale(form, tmp_path):
    write(tmp_path)
    meant = quantise(tmp_path, *FORMS[form][:2], **FORMS[form][2])
    assert_close(saved(tmp_path), meant, **EXACT)


@pytest.mark.parametrize(("block", "stored"), [((4, 8), torch.clone), ((0, 0), torch.flatten)])
def test_fused_experts_in_fp8(block, stored, tmp_path):
    write_case(tmp_path / "split", "qwen3_moe").save_pretrained(tmp_path, save_original_format=False)
    meant = quantise(tmp_path, fp8([4, 8]), block, stored=stored, which="experts")
    params = zoo.load(tmp_path)[1]
    save_file(meant, tmp_path / "model.safetensors")
    assert_close(params, zoo.load(tmp_path)[1], **EXACT)


def test_quantised_towers_are_saved_dequantised_even_over_their_source(tmp_path):
    with_vision("ministral3").save_pretrained(tmp_path)
    meant = quantise(tmp_path, fp8(None), (0, 0), stored=torch.squeeze, beside=["activation_scale"], which=r"_proj\.")
    model, params = zoo.load(tmp_path)
    agree(dequantised_by_transformers(tmp_path, torch.float32, transformers.AutoModelForImageTextToText), model, params)
    for folder in (tmp_path, tmp_path / "out"):
        zoo.save(model, params, folder)
        assert_close(load_file(folder / "model.safetensors"), meant, **EXACT)


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float8_e8m0fnu], ids=str)
def test_a_runs_copy_of_quantised_weights_exports(scale_dtype, tmp_path):
    source, run = tmp_path / "source", tmp_path / "run"
    write(source), edit_tensors(source, lambda stored: stored | {"mtp.eh_proj.weight": torch.randn(16, 16)})
    meant = quantise(source, fp8([8, 8]), (8, 8), scale_dtype=scale_dtype)
    model, params = zoo.load(source)
    keep_copy(model.config, run), shutil.rmtree(source)
    zoo.save(zoo.Model(with_copy(model.config, run)), params, tmp_path / "out")
    assert_close(load_file(tmp_path / "out" / "model.safetensors"), meant, **EXACT)


def to_mxfp4(folder):
    def change(stored):
        for name in [name for name in stored if re.search(r"experts.*proj$", name)]:
            experts, inputs, outputs = stored.pop(name).shape
            stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            stored[f"{name}_scales"] = torch.randint(118, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
        return stored

    edit_tensors(folder, change)
    edit(folder / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mxfp4_equals_the_dequantisation_of_transformers(dtype, tmp_path):
    write_case(tmp_path, "gpt_oss", hidden_size=64, intermediate_size=96), to_mxfp4(tmp_path)
    saved(tmp_path, dtype=dtype)
    oracle = dequantised_by_transformers(tmp_path, dtype, kind="Mxfp4Config")
    assert_close(read(tmp_path / "out").state_dict(), oracle.state_dict(), **EXACT)
    edit_tensors(tmp_path, lambda t: {key: x[:, 1:].contiguous() if "_scales" in key else x for key, x in t.items()})
    with pytest.raises(InputError, match=r"proj_blocks.*a byte of scale for each 16"):
        zoo.load(tmp_path)


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "awq"),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "modelopt .NVFP4"),
        ({"quantization_config": compressed("group", "int", 4)}, "compressed-tensors .x, int4"),
        ({"compression_config": compressed("group", "float", 4)}, "compressed-tensors .x, float4"),
        (
            {"quantization_config": compressed("tensor") | {"transform_config": {"a": 1}}},
            "compressed-tensors .with rot",
        ),
        ({"quantization_config": "yes"}, '"yes"'),
    ],
)
def test_other_quantisations_are_refused_by_name_before_any_weight_is_needed(keys, name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **keys}))
    with pytest.raises(InputError, match=f"quantised with {name}.*Load the unquantised model"):
        zoo.load(tmp_path)


@pytest.mark.parametrize(
    ("mark", "name"), [("weight_scale_2", "NVFP4"), ("qweight", "GPTQ or AWQ"), ("weight.absmax", "bitsandbytes")]
)
def test_a_quantisation_that_only_its_tensors_show_is_named(mark, name, tmp_path):
    packed = {UP: torch.zeros(48, 16, dtype=torch.uint8), UP.replace("weight", mark): torch.ones(1)}
    write(tmp_path), edit_tensors(tmp_path, lambda stored: stored | packed)
    with pytest.raises(InputError, match=f"quantised with {name}.*Load the unquantised model"):
        zoo.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {key: x for key, x in t.items() if key != f"{UP}_scale_inv"}, f"lack their scales: {UP}"),
        (lambda t: t | {f"{UP}_scale_inv": torch.ones(3, 2)}, r"\[3, 2\], which are not the scales.*8 × 8"),
        (lambda t: t | {UP: t[UP].float()}, f"Surplus: {UP}_scale_inv"),
        (lambda t: t | {f"{UP}_scale_inv": t[f"{UP}_scale_inv"] * 1e7}, f"{UP} has values too large for float16"),
    ],
)
def test_scales_that_do_not_fit_are_refused(change, message, tmp_path):
    write(tmp_path), quantise(tmp_path, fp8([8, 8]), (8, 8)), edit_tensors(tmp_path, change)
    with pytest.raises(InputError, match=message):
        zoo.load(tmp_path, dtype=torch.float16)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_dequantising_takes_little_memory_beside_the_result(name, tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "1000000")  # so that these small tensors are freed as real ones are
    sizes = dict(hidden_size=512, num_hidden_layers=12, num_local_experts=8, layer_types=None)
    write_case(
        tmp_path, name, **sizes, intermediate_size=1024, **{"moe_intermediate_size": 1024} if "q" in name else {}
    )
    to_mxfp4(tmp_path) if name == "gpt_oss" else quantise(tmp_path, fp8([128, 128]), (128, 128))
    script = f"""
import re, torch, zoo
import torch._dynamo  # 160 MB, which a stack on the meta device would import in the middle of the measurement
memory = lambda key: int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = memory("VmRSS")
size = sum(p.nbytes for p in zoo.load({str(tmp_path)!r}, dtype=torch.bfloat16)[1].values())
print((memory("VmHWM") - before) / size)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    (tmp_path / "model.safetensors").unlink()  # pytest keeps its folders
    assert 0.9 < float(done.stdout or 0) < 1.3, done


@pytest.mark.parametrize("name", [*WITH_EXPERTS, "gpt_neox"])
def test_the_form_in_which_transformers_5_holds_the_weights_loads(name, tmp_path):
    write_case(tmp_path / "usual", name).save_pretrained(tmp_path, save_original_format=False)
    assert_close(zoo.load(tmp_path)[1], zoo.load(tmp_path / "usual")[1], **EXACT)


def test_experts_one_by_one_load_in_a_family_that_fuses_them(tmp_path):
    with_vision("gemma4").save_pretrained(tmp_path)
    expected = zoo.load(tmp_path)[1]

    def apart(stored):
        for name in [name for name in stored if ".experts." in name]:
            module, _, parts = name.removesuffix("_proj").rpartition(".")
            for n, expert in enumerate(stored.pop(name)):
                for part, x in zip(parts.split("_"), expert.chunk(parts.count("_") + 1), strict=True):
                    stored[f"{module}.{n}.{part}_proj.weight"] = x.clone()
        return stored

    edit_tensors(tmp_path, apart)
    assert_close(zoo.load(tmp_path)[1], expected, **EXACT)


def test_fused_experts_of_another_shape_are_refused(tmp_path):
    write_case(tmp_path / "usual", "mixtral").save_pretrained(tmp_path, save_original_format=False)
    edit_tensors(tmp_path, lambda t: {key: x.mT.contiguous() if "gate_up" in key else x for key, x in t.items()})
    with pytest.raises(InputError, match=r"Wrong shape: .*gate_up_proj is \[\d, 32, 96\] and not \[\d, 96, 32\]"):
        zoo.load(tmp_path)


@pytest.mark.parametrize("outer", ["", "_orig_mod.", "module.", "_orig_mod.module.", "module._orig_mod."])
def test_names_from_compiled_distributed_and_checkpointed_modules(outer, tmp_path):
    oracle = write(tmp_path, transformers.LlamaConfig(**SIZES))
    expected, blocks = zoo.load(tmp_path)[1], oracle.model.layers
    blocks[0], blocks[1] = torch.compile(blocks[0]), checkpoint_wrapper(torch.compile(blocks[1]))
    stored = {outer + name: x.detach() for name, x in oracle.named_parameters()}
    assert any("._checkpoint_wrapped_module._orig_mod." in name for name in stored)
    save_file(stored, tmp_path / "model.safetensors")
    assert_close(zoo.load(tmp_path)[1], expected, **EXACT)
    save_file(stored | {UP: torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="which name one weight"):
        zoo.load(tmp_path)
