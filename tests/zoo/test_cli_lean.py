"""The flags for lean state, in `zoo train`, `zoo export` and `zoo plan`."""

import json
import math
from pathlib import Path

import pytest
import transformers
from torch.testing import assert_close

import zoo
from tests.forked import Job, metrics
from tests.zoo.test_cli_runs import SETTINGS, TEXT, save_model, train
from tests.zoo.test_plan import LLAMA, planned  # noqa: F401 (a fixture)
from zoo._cli import estimates, plan
from zoo._cli.main import run
from zoo._cli.sample import Sample

LEAN = "--weight-dtype bfloat16 --compensate --moment-dtype int8"
SHORT = "--lr 0.01 --decay-steps 4 --warmup-steps 0"


@pytest.fixture(autouse=True)
def _with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("model", dim=32)
    Path("text.txt").write_text(TEXT), Path("run.toml").write_text(SETTINGS)


def losses(out):
    return [line["loss"] for line in metrics(out)]


def test_a_run_with_dropout_resumes_exactly(capsys):
    flags = f"{SHORT} --lora-rank 4 --accumulate 2"
    train(f"{flags} --out plain --steps 2")
    for out, steps in ("whole", 3), ("cut", 2):
        train(f"{flags} --dropout 0.1 --lora-dropout 0.2 --out {out} --steps {steps}")
    run("train", ["--config", "cut/settings.toml", "--steps", "3"])
    assert losses("cut") == losses("whole") and losses("plain")[0] != losses("whole")[0]
    train(f"{flags} --out plain --steps 2 --dropout 0")
    with pytest.raises(SystemExit):
        train(f"{flags} --out plain --steps 2 --dropout 0.1")
    assert "finished run: --dropout was 0.0 and is now 0.1" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        train("--lora-dropout 0.1")
    assert "needs --lora-rank" in capsys.readouterr().err


@pytest.mark.quick("plain")
@pytest.mark.parametrize(
    "flags",
    ["", "--optimizer muon --grad-dtype float32 --accumulate 2", "--lora-rank 32"],
    ids=["plain", "muon", "lora"],
)
def test_a_lean_run_learns_as_float32_does_resumes_exactly_and_exports(flags):
    for out, more in ("wide", "--steps 4"), ("whole", f"{LEAN} --steps 4"), ("cut", f"{LEAN} --steps 2"):
        train(f"{SHORT} {flags} --out {out} {more}")
    run("train", ["--config", "cut/settings.toml", "--steps", "4"])
    assert losses("cut") == losses("whole") == pytest.approx(losses("wide"), rel=0.01)
    whole, cut = map(zoo.load_state, ("whole", "cut"))
    assert_close((cut.params, cut.opt_state), (whole.params, whole.opt_state), rtol=0, atol=0)
    stored = json.loads(Path("cut/checkpoints/step-00000004/state.json").read_text())["tensors"]
    assert {x["dtype"] for x in stored.values()} == {"bfloat16", "int8", "uint8", "int64"}
    run("export", ["cut", "--out", "exported"])
    theirs = transformers.AutoModelForCausalLM.from_pretrained("exported", dtype="auto")
    assert_close(theirs.model.norm.weight, cut.params["norm.weight"], rtol=0, atol=0)


def test_a_resume_may_offload_but_not_change_the_stored_dtypes(capsys):
    train(f"{SHORT} --out a --steps 1 --weight-dtype float32")
    for flags, message in [
        ("--moment-dtype bfloat16", "--moment-dtype was unset and is now bfloat16"),
        ("--compensate", "--compensate is for --weight-dtype bfloat16"),
    ]:
        with pytest.raises(SystemExit):
            train(f"{SHORT} --out a --steps 2 {flags}")
        assert message in capsys.readouterr().err
    train(f"{SHORT} --out a --steps 3 --offload-optimizer"), train(f"{SHORT} --out b --steps 3")
    assert "saves nothing on a CPU" in capsys.readouterr().err and losses("a") == pytest.approx(losses("b"), rel=1e-6)


@pytest.mark.slow
def test_a_lean_run_goes_on_compiled_on_another_mesh():
    flags = f"{SHORT} {LEAN} --offload-optimizer --buckets 1 --freeze *attention* *norm*"
    train(f"{flags} --out one --steps 4"), train(f"{flags} --out two --steps 2")
    more = ["--config", "two/settings.toml", "--steps", "4", "--mesh", "seq=2", "--compile"]
    Job(run, "train", more, world=2, limit=500).finish()
    assert losses("two") == pytest.approx(losses("one"), rel=1e-3)
    assert {line["compiles"] for line in metrics("two")} == {1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "held"),
    [
        ("--weight-dtype bfloat16 --moment-dtype bfloat16", 6),
        (LEAN, 3 + 2 * 33 / 32),
        (f"{LEAN} --offload-optimizer", 2),
        ("--offload-optimizer --optimizer muon --grad-dtype bfloat16 --mesh data=2", 2),
    ],
    ids=["bfloat16", "int8", "offloaded", "muon on a mesh"],
)
def test_the_plan_counts_the_state_and_a_few_layers_stand_for_all(planned, flags, held, monkeypatch):  # noqa: F811
    keys = LLAMA | {"num_hidden_layers": 9, "num_key_value_heads": 2}
    flags += " --max-length 32 --tokens-per-step 64 --remat full"
    title, quick = planned(keys, flags)
    count = int(title.split(": ")[1].split()[0].replace(",", ""))
    assert quick["full"][0] * 1024 == pytest.approx(held * count, rel=0.002)
    monkeypatch.setattr(estimates, "sample", lambda model, frozen, *_: Sample(model, list(frozen), {}))
    assert quick["full"] == pytest.approx(planned(keys, flags)[1]["full"], rel=0.01)


def test_the_plan_counts_offloaded_state_as_torch_pins_it(capsys, monkeypatch):
    monkeypatch.setattr(plan, "GIB", 1)
    run("plan", ["--model", "model", "--max-length", "32", "--remat", "full", "--offload-optimizer"])
    sizes = [2 ** math.ceil(math.log2(x.nbytes)) for x in zoo.load("model")[1].values()]
    assert f"and {2 * sum(sizes)}.00 on the host" in capsys.readouterr().out
