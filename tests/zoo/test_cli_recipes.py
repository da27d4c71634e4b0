"""--epochs, --lr-schedule, --from-scratch, --add-tokens and --unfreeze."""

import json
import math
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

import zoo
from tests.forked import metrics
from tests.zoo.test_cli_runs import SETTINGS, TEXT, error_of, losses, save_model, train
from tests.zoo.test_pretrained import SIZES
from zoo._cli.main import run


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("zoo._training.run.run.plot", lambda *args: None)
    save_model("model"), Path("text.txt").write_text(TEXT[:639]), Path("run.toml").write_text(SETTINGS)


def rates(out):
    return [line["lr"] for line in metrics(out)]


def test_an_epoch_has_each_target_once_and_more_epochs_extend_the_run(capsys):
    texts = [TEXT[300 : 300 + n] for n in (3, 70, 9, 31, 14, 5, 22, 40, 6, 17)]
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    for epochs in (1, 2):
        train(f"--out a --data a.jsonl --epochs {epochs}")  # the flag overrides the file's steps
        assert sum(line["count"] for line in metrics("a")) == epochs * sum(map(len, texts))
    run("train", ["--config", "a/settings.toml", "--epochs", "2"])
    assert "A larger --epochs extends" in capsys.readouterr().err


@pytest.mark.parametrize(("epochs", "steps"), [(0.7, 7), (0.01, 1), (0.25, 3)])
def test_a_part_of_an_epoch(epochs, steps):
    Path("run.toml").write_text(SETTINGS.replace("steps = 10", f"epochs = {epochs}"))
    train("--out a")
    assert len(metrics("a")) == steps == tomllib.loads(Path("a/settings.toml").read_text())["steps"]


def test_wsd_and_an_extension_before_its_cooldown(capsys):
    flags = "--lr-schedule wsd --lr 0.01 --warmup-steps 1"
    train(f"--out once --steps 10 {flags}")
    assert rates("once") == pytest.approx([0.005, *[0.01] * 8, 0.005])
    train(f"--out twice --steps 5 --decay-steps 7 {flags}"), train(f"--out twice --steps 10 {flags}")
    assert losses("twice") == losses("once") and "step 6 has the learning rate 0.01\n" in capsys.readouterr().err
    assert "--lr-schedule was wsd" in error_of("train", "--config run.toml --out once --lr 0.01", capsys)
    train(f"--out short --steps 4 --cooldown-steps 3 {flags}")
    assert rates("short") == pytest.approx([0.005, 0.01, 0.02 / 3, 0.01 / 3])


@pytest.mark.parametrize("model", ["shape", "shape/config.json", "mine.json"])
def test_from_scratch_out_of_a_config(model):
    config = transformers.Qwen3Config(**SIZES, num_key_value_heads=2, head_dim=8, bos_token_id=7, eos_token_id=9)
    config.quantization_config = {"quant_method": "fp8"}
    config.save_pretrained("shape"), shutil.copy("shape/config.json", "mine.json")
    for steps in (3, 6):
        train(f"--model {model} --from-scratch --tokenizer bytes --out a --steps {steps} --decay-steps 6")
    assert rates("a")[0] == pytest.approx(0.4 / config.hidden_size)
    assert losses("a")[0] == pytest.approx(math.log(257), abs=0.1) and losses("a")[-1] < 4.5
    oracle = transformers.AutoModelForCausalLM.from_pretrained("a/final")
    assert (oracle.config.model_type, oracle.config.bos_token_id, oracle.config.eos_token_id) == ("qwen3", None, 256)
    ours, params = zoo.load("a/final")
    assert_close(ours(params, tokens := torch.arange(9)[None]), oracle(tokens).logits, atol=1e-4, rtol=0)


def test_from_scratch_leaves_a_checkpoints_weights_unread(capsys):
    train("--from-scratch --seed 1 --out a --steps 1 --lr 0")
    assert_close(zoo.load("a/final")[1], zoo.load("model")[0].init(1))
    assert "--from-scratch was True" in error_of("train", "--config run.toml --seed 1 --out a", capsys)


@pytest.mark.parametrize(("tied", "rows"), [(True, 257), (False, 257), (False, 258), (True, 300), (True, 250)])
def test_new_tokens_start_as_the_mean_of_their_spelling(tied, rows):
    save_model("model", tie_embeddings=tied, vocab_size=rows)
    (model, params), tokens = zoo.load("model"), torch.arange(30)[None]
    longer, values, tokenizer = zoo.add_tokens(model, params, zoo.Tokenizer.bytes(), ["<a>", "<bc>"])
    zoo.save(longer, values, "new", tokenizer=tokenizer)
    assert transformers.AutoTokenizer.from_pretrained("new")("x<bc><a>").input_ids == [120, 258, 257]
    assert zoo.load_tokenizer("new").encode("x<bc><a>") == [120, 258, 257]
    old, new = model(params, tokens), transformers.AutoModelForCausalLM.from_pretrained("new")(tokens).logits
    assert new.shape[-1] == max(rows, 259)
    assert_close(new[..., : min(rows, 257)], old[..., :257], atol=1e-4, rtol=0)
    assert_close(new[..., 258], old[..., list(b"<bc>")].mean(-1), atol=1e-4, rtol=0)
    assert_close(values["embed.weight"][257], params["embed.weight"][list(b"<a>")].mean(0))
    assert torch.equal(values["embed.weight"][259:], params["embed.weight"][259:])


@pytest.mark.parametrize("tokens", ["<a>", {"<a>", "<b>"}, {"pad_token": "<pad>"}, [], [3]])
def test_new_tokens_come_in_a_list(tokens):
    with pytest.raises(ValueError, match="must be a list"):
        zoo.add_tokens(*zoo.load("model"), zoo.Tokenizer.bytes(), tokens)


@pytest.mark.quick("as published")
@pytest.mark.parametrize("resaved", [False, True], ids=["as published", "as transformers saves it"])
def test_new_tokens_in_a_published_tokenizer(resaved):
    name = "HuggingFaceTB/SmolLM2-135M"
    oracle, model = transformers.AutoTokenizer.from_pretrained(name), zoo.Model(zoo.preset("tiny", vocab_size=49152))
    oracle.save_pretrained("saved")
    old = zoo.load_tokenizer("saved" if resaved else name)
    tokenizer = zoo.add_tokens(model, model.init(), old, ["<call>", "</call>"])[2]
    tokenizer.save("new")
    oracle.add_special_tokens({"extra_special_tokens": ["<call>", "</call>"]}, replace_extra_special_tokens=False)
    loaded, text = transformers.AutoTokenizer.from_pretrained("new"), "Go <call> f(é)</call>\n<|im_end|>"
    assert loaded(text).input_ids == oracle(text).input_ids == tokenizer.encode(text) != old.encode(text)
    assert (len(loaded), set(loaded.all_special_ids)) == (len(oracle), set(oracle.all_special_ids))


@pytest.mark.parametrize("flags", ["", "--lora-rank 2", "--lora-rank 2 --unfreeze norm.* *.mlp.up.* --optimizer muon"])
def test_new_tokens_are_trained_and_the_run_resumes(flags, capsys):
    save_model("model", tie_embeddings=False), Path("text.txt").write_text("say <call> now. " * 40)
    for out, steps in [("twice", 2), ("twice", 4), ("once", 4)]:
        train(f"{flags} --add-tokens <call> --out {out} --steps {steps} --decay-steps 4 --lr 0.01 --weight-decay 0")
    assert losses("twice") == losses("once") and "never has" not in capsys.readouterr().err
    _, first, _ = zoo.add_tokens(*zoo.load("model"), zoo.Tokenizer.bytes(), ["<call>"])
    last = zoo.load("twice/final")[1]
    assert all((last[name][257] - first[name][257]).abs().max() > 0.005 for name in ("embed.weight", "head.weight"))
    assert torch.equal(last["norm.weight"], first["norm.weight"]) == (flags == "--lora-rank 2")
    other = f"--config run.toml {flags} --add-tokens <ring> --out twice"
    assert "holds another run" in error_of("train", other, capsys)


def test_a_new_token_that_the_data_lacks_is_named(capsys):
    Path("text.txt").write_text("say <call> now. " * 40)
    train("--add-tokens <cal> <call> --steps 1")
    assert "the data never has '<cal>' of --add-tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epochs 1 --steps 300", "both say how long"),
        ("--config both.toml", "both say how long"),
        ("--epochs 0", "--epochs must be positive"),
        ("--epochs 1e30", "--epochs 1e+30 is"),
        ("--epochs 1 --streaming", "does not go with --streaming"),
        ("--epochs 1 --data text.txt text.txt --data-weights 1 2", "does not go with --data-weights"),
        ("--epochs 1 --context-schedule 0:16,2:32", "does not go with --context-schedule"),
        ("--epochs 1 --warmup-steps 11", "is 10 steps. --warmup-steps (11) must not exceed"),
        ("--cooldown-steps 2", "is for --lr-schedule wsd"),
        ("--lr-schedule wsd --cooldown-steps 9 --warmup-steps 2", "the 8 steps"),
        ("--lr-schedule wsd --decay-steps 5", "learn nothing"),
        ("--keep-best", "Leave out --held-out-tokens 0"),
        ("--keep-best --held-out-tokens 64 --data both.toml", "too small to spare any"),
        ("--from-scratch --lora-rank 2", "--from-scratch has none"),
        ("--from-scratch --model shape", "Give --tokenizer"),
        ("--from-scratch --model text.txt", "cannot be read as JSON"),
        ("--add-tokens <a> <a>", "given twice"),
        ("--add-tokens <|endoftext|>", "already, as id 256"),
        ("--add-tokens <a> --freeze embed.*", "needs embed.weight to be trained"),
        ("--unfreeze norm.*", "Add --lora-rank"),
        ("--lora-rank 2 --unfreeze lm_head", "No parameter has a name like"),
        ("--lora-rank 2 --unfreeze *.router.* --model routed", "experts and their routers"),
    ],
)
def test_refusals(flags, message, capsys):
    Path("both.toml").write_text("steps = 3\nepochs = 1"), Path("shape").mkdir()
    shutil.copy("model/config.json", "shape"), save_model("routed", experts=4, family="mixtral")
    assert message in error_of("train", flags if "--config" in flags else f"--config run.toml {flags}", capsys)
    assert not Path("runs").exists()
