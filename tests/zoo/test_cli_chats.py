"""`zoo data`, and what `zoo train` says of chats."""

import json
import pickle
from pathlib import Path

import pytest
import torch

import parallel
import zoo
from tests.zoo.chats import answer, calls, result, user, with_template
from zoo._cli.main import run
from zoo._errors import printable

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
TOKENIZER = with_template(TEMPLATE)
CHATS = [[user("Tree?" * (n + 1)), answer(f"Ash {n}.\x1b")] for n in range(4)]
SHOWN = "user:Tree?<|end|>assistant:⟦Ash 0." + printable("\x1b") + "<|end|>⟧"
FLAGS = [
    "--model",
    "model",
    "--data",
    "chats.jsonl",
    "--max-length",
    "32",
    "--tokens-per-step",
    "64",
    "--device",
    "cpu",
]


def write(chats):
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def save(change=lambda table: None):
    model = zoo.Model(zoo.preset("tiny", layers=1, dim=16, heads=2, kv_heads=1, head_dim=8, mlp_dim=16, vocab_size=260))
    params = model.init()
    change(params.get("head.weight", params["embed.weight"]))
    zoo.save(model, params, "model", tokenizer=TOKENIZER)
    return "head.weight" if "head.weight" in params else "embed.weight"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(CHATS)


@pytest.mark.filterwarnings("ignore:.*longer than a row")
@pytest.mark.parametrize("flags", [[], ["--streaming"], ["--lora-rank", "2", "--epochs", "2", "--out", "run"]])
def test_zoo_data_shows_examples_and_lengths_without_weights(flags, capsys):
    save()
    Path("model/model.safetensors").unlink()
    run("data", [*FLAGS, "--examples", "2", *flags])
    shown = capsys.readouterr().out
    assert SHOWN in shown and "⟦Ash 2." in shown and "Ash 1." not in shown and not Path("run").exists()
    lines = [line.split() for line in shown.splitlines()]  # the chats have 29, 34, 39 and 44 tokens
    assert ["17-32", "1", "#" * 14] in lines and ["33-64", "3", "#" * 40, "over", "a", "row"] in lines


def test_every_run_on_chats_or_pairs_starts_with_an_example(capsys):
    save()
    write(CHATS[:1])
    run("train", [*FLAGS, "--steps", "1", "--no-compile"])
    assert capsys.readouterr().err.count(SHOWN) == 1
    (model, params), optimizer = zoo.load("model"), zoo.optim.sgd(0.1)
    for rows, shown in ([{"prompt": "1+1=", "completion": "2"}], ["1+1=⟦2</s>⟧"]), (["plain text"], []):
        batches = zoo.batches(rows, TOKENIZER, parallel.Buckets([16]))
        zoo.train(zoo.train_step(model, optimizer, compile=False), zoo.TrainState.create(params, optimizer), batches)
        assert [line.removeprefix("  | <s>") for line in capsys.readouterr().err.splitlines() if "|" in line] == shown


def test_a_dropped_call_stops_the_run_unless_a_flag_allows_it(capsys):
    save()
    write([[user("?"), calls("Hull"), result("6"), answer("Six.")]])
    flags = [*FLAGS, "--max-length", "64", "--steps", "1", "--no-compile", "--out", "run"]
    with pytest.raises(SystemExit):
        run("train", flags)
    assert "chats.jsonl, line 1" in (said := capsys.readouterr().err) and "--allow-dropped" in said
    with pytest.warns(UserWarning, match="the template drops tool calls"):
        run("train", [*flags, "--allow-dropped"])
    assert Path("run/final/config.json").exists()


@pytest.mark.parametrize(("unseen", "unfrozen"), [(True, False), (True, True), (False, False)])
def test_a_frozen_end_token_that_pretraining_never_saw_gets_a_warning(unseen, unfrozen, capsys):
    table = save(lambda table: table[TOKENIZER.encode("<|end|>")[1]].copy_(table[0] * 1.01) if unseen else None)
    write(CHATS[:1])
    run("train", [*FLAGS, "--steps", "1", "--no-compile", "--lora-rank", "2", *["--unfreeze", table] * unfrozen])
    assert (f"add --unfreeze {table}" in capsys.readouterr().err) == (unseen and not unfrozen)


def test_batches_of_chats_can_go_to_another_process():
    batches = zoo.batches(CHATS, TOKENIZER, parallel.Buckets([64]))
    assert torch.equal(pickle.loads(pickle.dumps(batches))[0].targets, batches[0].targets)
