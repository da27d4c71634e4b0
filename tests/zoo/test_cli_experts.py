"""`zoo train` and `zoo export` with a balancing bias, and with adapters on experts."""

from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import zoo
from layers import Routing
from tests.forked import metrics
from tests.zoo.test_cli_runs import SETTINGS, TEXT, error_of, save_model, train
from tests.zoo.test_pretrained import EXACT, agree, read
from zoo._cli.main import run

BIAS = "blocks.0.mlp.balancing_bias"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("zoo._training.run.run.plot", lambda *args: None)
    save_model("model", family="glm4_moe", experts=4, expert_dim=8, shared_expert_dim=8, routing=Routing(), balancing=0)
    Path("text.txt").write_text(TEXT), Path("run.toml").write_text(SETTINGS)


def test_the_bias_resumes_and_exports():
    flags = "--bias-rate 0.01 --decay-steps 4 --save-every 2 --optimizer muon"
    train(f"--out whole --steps 4 {flags}")
    train(f"--out broken --steps 2 {flags}"), train(f"--out broken --steps 4 {flags}")
    model, params = zoo.load("whole/final")
    assert_close(zoo.load("broken/final")[1], params, **EXACT)
    assert (
        params[BIAS].abs().max() >= 0.01 == model.config.routing.bias_rate and "imbalance" in metrics(Path("whole"))[0]
    )
    run("export", ["whole", "--dtype", "bfloat16", "--out", "narrow"])
    stored = load_file("narrow/model.safetensors")
    assert_close(stored.pop("model.layers.0.mlp.gate.e_score_correction_bias"), params[BIAS], **EXACT)
    assert {x.dtype for x in stored.values()} == {torch.bfloat16}


def test_adapters_on_experts_leave_the_bias_alone():
    train("--out run --steps 3 --lr 0.05 --save-every 3 --optimizer muon --lora-rank 2 --lora-targets *.q *.experts.*")
    run("export", ["run", "--adapter", "--out", "again"])
    model, params = zoo.load("run/final")
    name = "blocks.0.mlp.experts.up.weight"
    assert not params[BIAS].any() and not params[name].equal(zoo.load("model")[1][name])
    for folder in ("run/adapter", "again"):
        agree(peft.PeftModel.from_pretrained(read("model"), folder), model, params)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model tiny --bias-rate 0", "no experts with a balancing bias"),
        ("--bias-rate 0.1 --lora-rank 2", "has frozen"),
        ("--bias-rate=-1", "0 or more"),
    ],
)
def test_refused_flags(flags, message, capsys):
    assert message in error_of("train", f"--config run.toml {flags}", capsys)
