"""Runs that the first release stopped after three steps go on to the losses that it reached itself."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import parallel
import zoo
from tests.forked import Job, metrics
from zoo._cli.main import run

STORED = Path(__file__).parent / "stored" / "runs-format-1"


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


@pytest.mark.parametrize(("kind", "ranks"), [("lora", 1), ("muon", 1), ("sharded", 2)])
def test_a_stored_run_resumes(kind, ranks):
    flags = ["--config", f"{kind}/settings.toml", "--steps", "6"]
    assert "resuming from the checkpoint of step 3" in Job(run, "train", flags, world=ranks).finish()
    expected = json.loads(Path("losses.json").read_text())[kind]
    # Muon orthogonalises in bfloat16, which rounds differently on each kind of CPU.
    assert [line["loss"] for line in metrics(kind)] == pytest.approx(expected, rel=1e-3 if kind == "muon" else 1e-5)


def test_a_stored_adapter_gives_the_stored_merged_model():
    adapted, params = zoo.lora.load(*zoo.load("model"), "lora/adapter")
    merged, merged_params = zoo.load("lora/final")
    tokens = torch.arange(16)
    torch.testing.assert_close(adapted(params, tokens), merged(merged_params, tokens))


def _goes_on(kind, said):
    assert "resuming from the checkpoint of step 3" in said
    expected = json.loads(Path("losses.json").read_text())[Path(kind).name.replace("model-1", "parts")]
    assert [line["loss"] for line in metrics(kind)] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "change"), [("parts", "corrected reading changes its tokens"), ("calls", "refuses this data.*tool call")]
)
def test_a_stored_run_on_chats_keeps_its_tokens_and_says_what_the_corrected_reading_changes(kind, change, capsys):
    for steps in "4", "6":
        run("train", ["--config", f"{kind}/settings.toml", "--steps", steps])
    _goes_on(kind, said := capsys.readouterr().err)
    assert len(re.findall(f"version 0.1 began {kind}.*{change}", said)) == 2


def test_a_stored_run_on_plain_text_gets_no_such_warning(capsys):
    run("train", ["--config", "lora/settings.toml", "--steps", "4"])
    assert "0.1" not in re.sub(r"\d\.\d\d", "", capsys.readouterr().err)


def test_a_stored_run_without_its_record_keeps_its_tokens(capsys):
    Path("parts/run.json").unlink()
    run("train", ["--config", "parts/settings.toml", "--steps", "6"])
    _goes_on("parts", capsys.readouterr().err)


def test_only_its_own_command_takes_up_a_stored_run_under_runs(capsys):
    Path("runs").mkdir()
    old = Path("parts").rename("runs/model-1")
    (old / "run.json").write_text((old / "run.json").read_text().replace('"exported": 3', '"exported": null'))
    text = (old / "settings.toml").read_text().replace("\nsteps = 3", "\nsteps = 6").replace('out = "parts"\n', "")
    for path in old / "settings.toml", Path("command.toml"):
        path.write_text(text)
    run("train", ["--config", "command.toml", "--seed", "1", "--steps", "1"])
    assert "version 0.1" not in (said := capsys.readouterr().err) and "runs/model-2" in said
    run("train", ["--config", "command.toml"])
    _goes_on(old, capsys.readouterr().err)


def test_a_stored_run_of_a_program_keeps_its_tokens(capsys):
    """The program is the one that made it."""
    model, params = zoo.load("model")
    optimizer = zoo.optim.adamw(0.02)
    batches = zoo.batches("parts.jsonl", zoo.load_tokenizer("chat-tokenizer"), parallel.Buckets([64]), epochs=None)
    step = zoo.train_step(model, optimizer, compile=False)
    zoo.train(step, zoo.TrainState.create(params, optimizer), batches, steps=6, out="program")
    _goes_on("program", said := capsys.readouterr().err)
    assert "corrected reading changes its tokens" in said


def test_zoo_data_shows_a_stored_runs_own_reading(capsys):
    run("data", ["--config", "parts/settings.toml", "--out", "new"])
    today = capsys.readouterr()
    run("data", ["--config", "parts/settings.toml"])
    old = capsys.readouterr()
    assert old.out != today.out and "version 0.1 began" in old.err and "version 0.1" not in today.err
