"""--frozen-dtype: what a run holds, how it resumes, and what it exports."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import zoo
from tests.forked import Job
from tests.zoo.test_cli_runs import SETTINGS, TEXT, error_of, losses, save_model, train
from tests.zoo.test_stored_runs import STORED
from zoo._cli import plan
from zoo._cli.main import run
from zoo._cli.settings import Settings
from zoo._training.checkpoint.loading import read_params

TOKENS = torch.arange(40, 64)[None]
LORA = "--lora-rank 2 --lr 0.02 --decay-steps 4"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("zoo._training.run.run.plot", lambda *args: None)
    save_model("model", dim=64, layers=2, tie_embeddings=False)
    Path("text.txt").write_text(TEXT), Path("run.toml").write_text(SETTINGS)


@pytest.fixture
def gpus_default(monkeypatch):
    real = Settings._with_frozen_dtype
    monkeypatch.setattr(Settings, "_with_frozen_dtype", lambda self, gpu, earlier=None: real(self, True, earlier))


def weights(out):
    return read_params(max(Path(out, "checkpoints").glob("step-*")))[0].params


@pytest.mark.parametrize(("kind", "dtype"), [("bfloat16", torch.bfloat16), ("nf4", torch.uint8)])
def test_adapters_on_a_narrow_base_resume_exactly_and_export_what_was_trained(kind, dtype, capsys):
    flags = f"{LORA} --unfreeze blocks.1.mlp.up.* --frozen-dtype {kind}"
    train(f"{flags} --out whole --steps 4"), train(f"{flags} --out parts --steps 2")
    run("train", ["--config", "parts/settings.toml", "--steps", "4"])
    assert losses("parts") == losses("whole") and f"frozen ones in {kind}" in capsys.readouterr().err
    params = weights("parts")
    found = [params[f"{name}.weight"].dtype for name in ("blocks.0.mlp.up", "blocks.1.mlp.up", "head", "embed", "norm")]
    assert found == [dtype, torch.float32, torch.bfloat16, torch.bfloat16, torch.float32]

    model = zoo.lora.add(*zoo.load("model"), rank=2)[0]
    want = model({name: x if x.dtype == torch.uint8 else x.double() for name, x in params.items()}, TOKENS)
    shutil.rmtree("model"), run("export", ["parts", "--out", "exported"])
    for folder in "parts/final", "exported":
        merged, merged_params = zoo.load(folder, dtype=torch.float64)
        assert_close(merged(merged_params, TOKENS), want, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_run_in_4_bits_resumes_on_another_mesh():
    train(f"{LORA} --frozen-dtype nf4 --out whole --steps 4"), train(f"{LORA} --frozen-dtype nf4 --out parts --steps 2")
    flags = ["--config", "parts/settings.toml", "--steps", "4", "--mesh", "seq=2"]
    assert "resuming from the checkpoint of step 2" in Job(run, "train", flags, world=2).finish()
    assert losses("parts") == pytest.approx(losses("whole"), rel=1e-5)
    assert_close(zoo.load("parts/final")[1], zoo.load("whole/final")[1], rtol=0, atol=1e-3)


@pytest.mark.slow
def test_4_bits_go_with_lean_state_and_accumulation():
    flags = f"{LORA} --frozen-dtype nf4 --steps 3 --tokens-per-step 128"
    train(f"{flags} --out plain")
    train(f"{flags} --out lean --weight-dtype bfloat16 --moment-dtype int8 --accumulate 4 --memory-limit 1")
    assert {x.dtype for x in weights("lean").values()} == {torch.uint8, torch.bfloat16}
    assert losses("lean") == pytest.approx(losses("plain"), rel=0.01)


def test_the_default_is_bfloat16_on_a_gpu_but_a_run_keeps_its_own(gpus_default, capsys):
    train("--freeze embed.* blocks.0.* --out frozen --steps 1")
    narrow = {name for name, x in weights("frozen").items() if x.dtype == torch.bfloat16}
    assert len(narrow) == 7 and all(name.startswith("blocks.0.") for name in narrow)
    assert {x.dtype for x in zoo.load("frozen/final")[1].values()} == {torch.float32}
    train(f"{LORA} --precision float32 --out exact --steps 1"), train(f"{LORA} --out exact --steps 2")
    assert {x.dtype for x in weights("exact").values()} == {torch.float32}
    assert "--frozen-dtype was unset and is now nf4" in error_of(
        "train", f"--config run.toml {LORA} --out exact --frozen-dtype nf4", capsys
    )


@pytest.mark.parametrize("under_runs", [False, True])
def test_a_run_of_the_first_release_stays_in_float32_on_a_gpu(gpus_default, under_runs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    out, text = Path("lora"), Path("lora/settings.toml").read_text()
    if under_runs:
        Path("runs").mkdir()
        out, text = (
            out.rename("runs/model-1"),
            re.sub(r"(?m)^out = .*\n", "", text).replace("\nsteps = 3", "\nsteps = 6"),
        )
        (out / "run.json").write_text((out / "run.json").read_text().replace('"exported": 3', '"exported": null'))
        (out / "settings.toml").write_text(text)
    run("train", ["--config", str(out / "settings.toml"), "--steps", "6"])
    assert losses(out) == pytest.approx(json.loads(Path("losses.json").read_text())["lora"], rel=1e-5)


@pytest.mark.slow
def test_only_the_run_that_a_command_resumes_decides_its_default(gpus_default, capsys, monkeypatch):
    monkeypatch.setattr(plan, "advice", lambda *args: "")  # it would trace the step for each flag

    def unfinished(flags):
        train(f"{LORA} --steps 1 {flags}")
        *_, record = sorted(Path("runs").glob("*/run.json"))
        record.write_text(record.read_text().replace('"exported": 1', '"exported": null'))

    def dtype_of(flags):
        capsys.readouterr(), train(f"{LORA} --steps 1 {flags}")
        return re.search(r"(?s)frozen ones in (\w+).*folder: (\S+)", capsys.readouterr().err).groups()

    unfinished("--precision float32"), unfinished("--frozen-dtype bfloat16"), unfinished("--frozen-dtype nf4")
    assert dtype_of("--seed 5") == ("bfloat16", "runs/model-4")
    assert dtype_of("") == ("float32", "runs/model-1")
    run("train", ["--config", "runs/model-1/settings.toml", "--out", "lean", "--weight-dtype", "bfloat16"])
    refused = f"--config run.toml {LORA} --frozen-dtype nf4 --out refused --memory-limit 0.00001"
    assert "GiB" in error_of("train", refused, capsys) and dtype_of("--out refused") == ("bfloat16", "refused")


def test_the_plan_counts_the_bytes_that_a_run_holds_and_needs_no_kernels(capsys, monkeypatch):
    train(f"{LORA} --frozen-dtype nf4 --out run --steps 1")
    held = sum(x.nbytes * (3 if "lora" in name else 1) for name, x in weights("run").items())
    monkeypatch.setattr(plan, "GIB", 1), monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    run("plan", ["--config", "run/settings.toml", "--remat", "none"])
    state = float(re.search(r"^none +([\d.]+)", capsys.readouterr().out, re.M)[1])
    assert state == pytest.approx(held + 4 * 64 * 8, abs=64)  # with the batch, and a few counters


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--frozen-dtype bfloat16", "under --lora-rank or --freeze"),
        ("--frozen-dtype nf4 --from-scratch --freeze blocks.*", "a checkpoint's weights"),
        ("--frozen-dtype float32 --lora-rank 2 --weight-dtype bfloat16", "narrows the frozen weights too"),
        ("--frozen-dtype nf4 --freeze embed.*", "none of those is frozen"),
        ("--frozen-dtype nf4 --freeze blocks.* --precision float8", "no float8"),
    ],
)
def test_a_dtype_that_would_do_nothing_is_refused(flags, message, capsys):
    assert message in error_of("train", f"--config run.toml {flags}", capsys)
