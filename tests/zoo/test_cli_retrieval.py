"""`zoo eval --retrieval`: its texts, its counts, and a real model."""

import json
import re
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import zoo
from tests.forked import Job
from tests.zoo.chats import INSTRUCT
from tests.zoo.test_cli_runs import error_of
from zoo._cli import pass_keys
from zoo._cli.main import run
from zoo._cli.pass_keys import PassKeys, is_right

BASE = "HuggingFaceTB/SmolLM2-135M"
COMMON = "--retrieval --no-compile --device cpu --out result.json"


@pytest.fixture(autouse=True)
def _with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = zoo.Model(zoo.preset("tiny", dim=16, layers=1, heads=2, kv_heads=1, head_dim=8, max_length=1024))
    zoo.save(model, model.init(), "model", tokenizer=zoo.Tokenizer.bytes())


def evaluate(flags):
    run("eval", f"{COMMON} {flags}".split())
    return json.loads(Path("result.json").read_text())


def sentencepiece():
    """As Llama 2's, it puts a token and a space before each text. It also puts a token after it."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    alphabet = [*map(chr, range(33, 127)), "\n"]
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    backend.train_from_iterator(pass_keys._FILLER, trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    files = {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": b'{"eos_token": "</s>"}'}
    return zoo.Tokenizer(files, "sentencepiece")


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "base", "chat"])
def test_a_text_has_its_length_its_depth_and_the_ids_of_its_tokenizer(kind):
    tokenizer = {"bytes": zoo.Tokenizer.bytes, "sentencepiece": sentencepiece}.get(kind)
    tokenizer = tokenizer() if tokenizer else zoo.load_tokenizer(INSTRUCT)
    texts = PassKeys(tokenizer, kind == "chat", seed=0)
    for depth, keys in (0, 1), (0.3, 5), (1, 2):
        prompt, key = texts.trial(9001, depth, keys, 0)
        text = tokenizer.decode(prompt[kind == "sentencepiece" :])
        assert len(prompt) == 9001 - 10 and tokenizer.encode(text)[: len(prompt)] == prompt
        hidden = dict(re.findall(r"key for (\w+) is (\d+)\.", text))
        (name,) = re.findall(r"What is the pass key for (\w+)\?", text)
        assert len(set(hidden.values())) == keys and hidden[name] == key
        assert text.index(key) / len(text) == pytest.approx(depth, abs=0.025)
        turn = "<|im_end|>\n<|im_start|>assistant\n" if kind == "chat" else " "
        assert text.endswith(f"?{turn}The pass key for {name} is") and "  " not in text and "</s>" not in text
    assert texts.trial(900, 0, 1, 0) == texts.trial(900, 0, 1, 0) != texts.trial(900, 0, 1, 1)


def test_only_the_first_number_counts():
    assert is_right(": **12345**. 6", "12345")
    assert not any(is_right(answer, "12345") for answer in (" 123456", " 1234", " 54321 or 12345", ""))


def read_the_last_700(model, params, prompts, max_new_tokens, **options):
    """Stands in for a model whose window is that long."""
    rows = []
    for prompt in prompts:
        text = bytes(prompt[-700:]).decode()
        found = re.search(rf"key for {text.split()[-2]} is( \d+)", text)
        rows.append(torch.tensor([*prompt, *(found[1] if found else " 0").encode()]))
    return rows


def evaluate_with_a_window(flags):
    zoo.generate = read_the_last_700
    run("eval", f"{COMMON} {flags}".split())


def test_the_cells_show_how_far_back_a_model_sees(monkeypatch, capsys):
    monkeypatch.setattr(zoo, "generate", read_the_last_700)
    flags = "--model model --lengths 3000 600 1200 --depths 1 0 0.7 --keys 1 3 --trials 3 --tokens-per-step 2500"
    result = evaluate(f"{flags} --plot map.svg")
    expected = {600: [1, 1, 1], 1200: [0, 1, 1], 3000: [0, 0, 1]}
    assert [(x["length"], x["keys"], x["depth"], x["accuracy"]) for x in result["retrieval"]] == [
        (length, keys, depth, found)
        for length, row in expected.items()
        for keys in (1, 3)
        for depth, found in zip((0, 0.7, 1), row, strict=True)
    ]
    assert (result["format"], result["context_length"]) == (3, 1024)
    assert capsys.readouterr().out.splitlines()[3].split() == ["1,200", "1", "0%", "100%", "100%"]
    assert "one of 3 keys" in Path("map.svg").read_text() and "dasharray" in Path("map.svg").read_text()
    Job(evaluate_with_a_window, f"{flags} --out two.json", world=2).finish()
    assert json.loads(Path("two.json").read_text()) == result


def test_a_run_with_an_extended_context_answers_as_transformers_does():
    Path("run").mkdir(), Path("model").rename("run/final")
    Path("run/run.json").write_text(json.dumps({"format": 1, "identity": {}, "exported": 1}))
    model, params = zoo.load("run/final")
    params = {name: x * 30 if x.dim() > 1 else x for name, x in params.items()}  # so that positions matter
    zoo.save(model, params, "run/final", tokenizer=(tokenizer := zoo.Tokenizer.bytes()))
    zoo.save(*zoo.load("run/final", max_length=2000, rope_scaling="yarn"), "longer")
    flags = "--model run --lengths 2000 --depths 0.5 --keys 2 --trials 1"
    result, prompt = evaluate(f"{flags} --rope-scaling yarn"), PassKeys(tokenizer, False, 0).trial(2000, 0.5, 2, 0)[0]
    theirs = transformers.AutoModelForCausalLM.from_pretrained("longer")
    ids = theirs.generate(torch.tensor([prompt]), max_new_tokens=10, do_sample=False, eos_token_id=256)[0, -10:]
    assert result["retrieval"][0]["trials"][0]["answer"] == tokenizer.decode(ids)
    assert (result["model"], result["context_length"]) == ("run/final", 2000)
    assert evaluate(flags)["retrieval"] != result["retrieval"]


def test_finished_lengths_outlast_a_failure(monkeypatch, capsys):
    def generate(model, params, prompts, *args, **options):
        if len(prompts[0]) > 512:
            raise MemoryError
        return read_the_last_700(model, params, prompts, 10)

    monkeypatch.setattr(zoo, "generate", generate)
    assert "Out of memory" in error_of("eval", f"{COMMON} --model model", capsys)
    assert [cell["length"] for cell in json.loads(Path("result.json").read_text())["retrieval"]] == [512] * 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lengths 512", "--lengths is for the retrieval test"),
        ("--retrieval --max-length 512", "has no use for --max-length"),
        ("--retrieval --no-pack", "has no use for --no-pack"),
        ("--retrieval --depths 50", "--depths takes numbers from 0 to 1"),
        ("--retrieval --depths nan", "--depths takes numbers from 0 to 1"),
        ("--retrieval --keys", "--keys takes numbers from 1 to 32"),
        ("--retrieval --trials 0", "--trials must be positive"),
        ("--retrieval --lengths 100", "A length of 100 is too short"),
        ("--retrieval --rope-scaling yarn", "--context-length, or --lengths"),
        ("--retrieval --plot map.txt", "ends in .png"),
        ("--retrieval --plot a.png --out a.png", "the same file"),
        ("--retrieval --chat", "chat template"),
        (f"--retrieval --tokenizer {INSTRUCT}", "which the model lacks"),
    ],
)
def test_refusals(flags, message, capsys):
    assert message in error_of("eval", f"--model model --no-compile --device cpu {flags}", capsys)


@pytest.mark.slow
@pytest.mark.parametrize("model", [BASE, f"{INSTRUCT} --chat"])
def test_a_real_model_finds_a_key_in_a_short_text(model):
    result = evaluate(f"--model {model} --lengths 256 --depths 0 1 --keys 1 --trials 1")
    assert [cell["accuracy"] for cell in result["retrieval"]] == [1, 1]


@pytest.mark.slow
def test_ranks_on_seq_give_one_processs_answers():
    model, params = zoo.load("model")
    params = {name: x * 30 if x.dim() > 1 else x for name, x in params.items()}  # so that answers depend on the text
    zoo.save(model, params, "sharp", tokenizer=zoo.Tokenizer.bytes())
    flags = "--model sharp --lengths 600 --depths 0 0.5 1 --keys 1 --trials 1"
    cells = evaluate(flags)["retrieval"]
    assert len({cell["trials"][0]["answer"] for cell in cells}) > 1
    Job(evaluate, f"{flags} --mesh data=2,seq=2 --out four.json", world=4).finish()
    assert json.loads(Path("four.json").read_text())["retrieval"] == cells
