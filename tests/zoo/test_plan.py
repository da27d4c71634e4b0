"""`zoo plan` from a config alone, and its short cuts against the whole trace."""

import json
import os
import re

import pytest
import torch
import transformers

from layers._core import OFFLOADING
from parallel._sharding import route
from tests.zoo.published import TEXT, VISION, with_vision
from tests.zoo.test_families import CASES
from zoo._cli import estimates, plan
from zoo._cli.forks import side_by_side
from zoo._cli.main import run
from zoo._cli.sample import Sample

LLAMA = dict(model_type="llama", vocab_size=2000, hidden_size=256, intermediate_size=1024, num_attention_heads=4)
HYBRID = dict(LLAMA, model_type="qwen3_5_moe_text", num_experts=4, num_experts_per_tok=2, head_dim=64)
HYBRID |= dict(full_attention_interval=3, linear_num_key_heads=2, linear_num_value_heads=2)
BIASED = dict(LLAMA, model_type="glm4_moe", n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
SHARING = dict(LLAMA, model_type="gemma4_text", head_dim=32, global_head_dim=64, hidden_size_per_layer_input=16)
SHARING |= dict(layer_types=["sliding_attention", "sliding_attention", "full_attention"] * 7, num_kv_shared_layers=12)


@pytest.fixture
def planned(tmp_path, capsys, monkeypatch):
    """(config, flags) -> the first line, and the state and the step of each policy in KiB."""
    monkeypatch.setattr(plan, "GIB", 1024)

    def planned(keys, flags="", file="config.json"):
        (tmp_path / file).write_text(json.dumps(keys))
        run("plan", ["--model", str(tmp_path if file == "config.json" else tmp_path / file), *flags.split()])
        title, _, table = capsys.readouterr().out.partition("\n")
        return title, {x[0]: (float(x[1]), float(x[2])) for x in re.findall(r"^(\w+) +([\d.]+) +([\d.]+)", table, re.M)}

    return planned


@pytest.fixture
def title(planned, monkeypatch):
    monkeypatch.setattr(plan, "by_policy", lambda *args: [])
    return lambda *args, **kwargs: planned(*args, **kwargs)[0]


@pytest.mark.parametrize("name", VISION)
def test_with_vision_it_counts_the_text_model_as_transformers_does(title, name):
    with torch.device("meta"):
        model = with_vision(name)
    count = sum(p.numel() for p in {*model.model.language_model.parameters(), model.lm_head.weight})
    assert f": {count:,} parameters in its text model," in title(model.config.to_diff_dict())


def test_it_takes_a_quantised_config_by_any_name_and_counts_no_buffers(title):
    config = transformers.AutoConfig.for_model("glm4_moe", **CASES["glm4_moe"])
    count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    keys = config.to_diff_dict() | {"quantization_config": {"quant_method": "fp8"}}
    assert f": {count:,} parameters," in title(keys, file="glm.json")
    assert "parameters," in title(dict(TEXT, model_type="llama"), "--lora-rank 2 --add-tokens <call>")


@pytest.mark.slow
def test_the_state_counts_a_reference_or_teacher(planned, tmp_path):
    keys = LLAMA | {"num_hidden_layers": 7, "tie_word_embeddings": True}
    (tmp_path / "teacher").mkdir()
    (tmp_path / "teacher/config.json").write_text(json.dumps(keys | {"num_hidden_layers": 9, "vocab_size": 2048}))

    def state(flags):
        return planned(keys, f"--max-length 64 --tokens-per-step 64 --remat none {flags}")[1]["none"][0] * 1024

    block, norms, further_field = 4 * 256 * 256 + 3 * 256 * 1024, 2 * 256, 64 * 8
    plain = state("")
    reference = 2 * 7 * block + 4 * (2000 * 256 + 7 * norms + 256)
    teacher = 2 * (9 * block + 2048 * 256) + 4 * (9 * norms + 256)
    assert state("--dpo") - plain == pytest.approx(reference + further_field, abs=16)
    assert state(f"--teacher {tmp_path / 'teacher'}") - plain == pytest.approx(teacher, abs=16)
    assert state("--dpo --lora-rank 2") - state("--lora-rank 2") == pytest.approx(further_field, abs=16)


@pytest.mark.quick("offloading")
@pytest.mark.parametrize(
    ("keys", "layers", "flags", "policies"),
    [
        (LLAMA, 6, "--max-length 2048", ["offload"]),
        (LLAMA, 8, "--max-length 4096 --mesh seq=2 --strategy ring", ["none", "keep_attention_offload"]),
        (LLAMA, 8, "--max-length 64 --tokens-per-step 128 --mesh data=2 --optimizer muon", ["full"]),
        (LLAMA, 8, "--max-length 4096 --lora-rank 4 --mesh heads=2", ["none", "offload"]),
        (LLAMA, 9, "--max-length 64 --tokens-per-step 320 --accumulate 5 --freeze blocks.[0-3].*", ["keep_attention"]),
        (LLAMA, 7, "--max-length 1024 --tokens-per-step 6144 --accumulate 3 --mesh data=2", ["full"]),
        (LLAMA, 2, "--max-length 65536 --mesh seq=28 --strategy ring", ["full"]),
        (BIASED, 8, "--max-length 512", ["full"]),
        (LLAMA, 8, "--max-length 1024 --dpo --mesh data=2", ["none", "full"]),
        (LLAMA, 8, "--max-length 1024 --dpo --lora-rank 4 --unfreeze *norm.*", ["none"]),
        (LLAMA, 8, "--max-length 1024 --teacher . --mesh data=2", ["none", "full"]),
        (HYBRID, 15, "--max-length 4096", ["none", "full"]),
        (SHARING, 21, "--max-length 4096", ["none", "keep_attention"]),
    ],
    ids=[
        *("offloading", "ring", "muon", "lora", "parts", "mesh parts", "long ring", "experts"),
        *("dpo", "dpo with lora", "teacher", "hybrid", "shared keys"),
    ],
)
def test_a_few_layers_and_hops_give_the_estimate_of_all(planned, keys, layers, flags, policies, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    keys = keys | {"num_hidden_layers": layers, "num_key_value_heads": 2}
    monkeypatch.setattr(estimates, "policies", lambda gpu: [x for p in policies for x in (OFFLOADING.get(p), p) if x])
    tables = []
    monkeypatch.setattr(plan, "_print_traffic", tables.append)
    quick = planned(keys, flags)[1]
    monkeypatch.setattr(estimates, "sample", lambda model, frozen, cuts=(): Sample(model, list(frozen), {}))
    monkeypatch.setattr(route, "_CALLS_TO_MEASURE", 1000)
    for policy in policies:
        assert quick[policy] == pytest.approx(planned(keys, f"{flags} --remat {policy}")[1][policy], rel=0.01)
        if "--mesh" in flags:
            assert tables[0][policy].traffic == tables[-1][policy].traffic


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux forks")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_traces_run_side_by_side_and_an_error_comes_from_the_caller(monkeypatch):
    monkeypatch.setattr("zoo._cli.forks._can_fork", lambda: True)
    numbers, processes = zip(*side_by_side(lambda n: [n * n, os.getpid()], [1, 2, 3]), strict=True)
    assert numbers == (1, 4, 9) and processes[0] == os.getpid() and len(set(processes)) == 3
    with pytest.raises(ZeroDivisionError):
        list(side_by_side(lambda n: [1 // n], [1, 0, 2]))
