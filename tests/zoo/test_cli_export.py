"""`zoo export`, the stop tokens of a run, `zoo eval --adapter`, and folders that are taken for a model."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save
from torch.testing import assert_close

import parallel
import zoo
from tests.forked import Job, metrics
from tests.zoo.test_cli_runs import SETTINGS, TEXT, error_of, save_model, train
from tests.zoo.test_pretrained import SIZES, edit
from tests.zoo.test_stored_runs import STORED
from zoo._cli.main import run
from zoo._errors import InputError
from zoo._training.run.folder import write_record

TOKENS = torch.arange(40, 64)[None]
LORA = "--lora-rank 2 --lora-alpha 3 --unfreeze *norm.* --add-tokens <call> --lr 0.02"


def export(flags):
    run("export", flags.split())


def logits(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(TOKENS).logits


def files(folder):
    """safetensors writes its metadata in any order."""
    return {
        path.name: save(load_file(path)) if path.suffix == ".safetensors" else path.read_bytes()
        for path in Path(folder).iterdir()
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("runs"))
        patch.setattr("zoo._training.run.run.plot", lambda *args: None)
        save_model("model"), Path("text.txt").write_text(TEXT), Path("run.toml").write_text(SETTINGS)
        Path("other.txt").write_text("0123456789 " * 6)
        # What the licence teaches soon harms these digits, so the best step is not the last.
        train("--out full --steps 6 --lr 0.1 --save-every 2 --keep 2 --keep-best --eval-data other.txt --eval-every 1")
        train(f"--out lora --steps 4 --save-every 2 {LORA}")
    return folder


@pytest.fixture(autouse=True)
def _in_a_copy(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(runs, tmp_path / "copy"))
    monkeypatch.setattr("zoo._training.run.run.plot", lambda *args: None)


def test_any_checkpoint_is_the_model_of_a_run_that_ended_there_and_needs_nothing_else():
    train("--out short --steps 4 --decay-steps 6 --lr 0.1")
    shutil.rmtree("model"), shutil.move("full/final", "final"), shutil.move("full", "moved")
    export("moved --out last"), export("moved --step 4 --out four"), export("moved/checkpoints/step-00000004 --out too")
    assert files("last") == files("final") and files("four") == files("too") == files("short/final")
    export("moved --step 4 --dtype bfloat16 --out half")
    half = transformers.AutoModelForCausalLM.from_pretrained("half")
    assert_close(half.model.norm.weight, load_file("four/model.safetensors")["model.norm.weight"].bfloat16())


def test_the_best_checkpoint_has_the_lowest_held_out_loss():
    losses = [line["held_out_loss"] for line in metrics("full")]
    best = losses.index(min(losses)) + 1
    assert best < 4
    export("full --step best --out best"), export(f"full --step {best} --out same")
    flags = "--model best --data other.txt --max-length 32 --no-compile --device cpu --out best.json"
    run("eval", flags.split())
    assert json.loads(Path("best.json").read_text())["loss"] == pytest.approx(min(losses), rel=1e-5)
    assert files("best") == files("same")
    versions = [json.loads(path.read_text())["format"] for path in sorted(Path("full").glob("*/*/state.json"))]
    assert versions == [2, 1, 1] and {line["format"] for line in metrics("full")} == {2}


def test_an_adapter_with_new_tokens_and_whole_weights_is_the_merged_model():
    export("lora --adapter --out adapter"), export("lora --out merged")
    assert files("adapter") == files("lora/adapter") and files("merged") == files("lora/final")
    export("lora --step 2 --adapter --out early"), export("lora --step 2 --out early-merged")
    assert (logits("early-merged") - logits("merged")).abs().max() > 0.01
    oracle = peft.AutoPeftModelForCausalLM.from_pretrained("early")
    assert_close(oracle(TOKENS).logits, logits("early-merged"), atol=1e-4, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained("early")("<call>").input_ids == [257]
    config = json.loads(Path("early/adapter_config.json").read_text())
    assert {"model.norm", "model.embed_tokens", "lm_head"} <= set(config["modules_to_save"])
    export("lora --adapter --dtype float16 --out half")
    assert {x.dtype for x in load_file("half/adapter_model.safetensors").values()} == {torch.float16}


def evaluate(model, out):
    Path("calls.txt").write_text("to <call> or not to <call>, that is the question")
    return f"--model {model} --data calls.txt --max-length 32 --no-compile --device cpu --out {out}".split()


@pytest.mark.filterwarnings("error:.*was trained on")
def test_eval_takes_an_adapter_with_its_tokenizer(runs):
    run("eval", evaluate("lora/final", "merged.json"))
    run("eval", evaluate(f"{runs / 'model'} --adapter lora/adapter", "a.json"))
    merged, adapted = (json.loads(Path(name).read_text()) for name in ("merged.json", "a.json"))
    assert (adapted["targets"], adapted["loss"]) == (merged["targets"], pytest.approx(merged["loss"], rel=1e-5))
    assert (merged["format"], adapted["format"], adapted["adapter"]) == (1, 2, "lora/adapter")
    with pytest.warns(UserWarning, match="was trained on .*model, and --model is lora/final"):
        run("eval", evaluate("lora/final --adapter lora/adapter", "twice.json"))


def test_a_checkpoint_that_was_taken_out_of_its_run_keeps_its_new_tokens():
    save_model("roomy", vocab_size=300)  # so the shapes do not show that there are any
    train(f"--model roomy --out a --steps 1 {LORA}"), shutil.move("a/checkpoints/step-00000001", "alone")
    with pytest.warns(UserWarning, match="the tokenizer is that of roomy"):
        export("alone --model roomy --adapter --out adapter")
    assert files("adapter") == files("a/adapter")


def test_an_adapter_whose_base_has_moved(capsys):
    shutil.move("model", "moved"), save_model("wider", mlp_dim=32)
    export("lora/checkpoints --adapter --model moved --out a")
    oracle = peft.AutoPeftModelForCausalLM.from_pretrained("a")
    assert oracle.peft_config["default"].base_model_name_or_path == str(Path("moved").resolve())
    assert_close(oracle(TOKENS).logits, logits("lora/final"), atol=1e-4, rtol=0)
    assert "differs in blocks.0.mlp" in error_of("export", "lora --adapter --model wider --out b", capsys)
    with pytest.warns(UserWarning, match="--model is not used"):
        export("lora --model wider --out b")
    assert files("b") == files("lora/final")


@pytest.mark.slow
def test_all_of_it_on_sharded_ranks():
    flags = f"--config run.toml --out two {LORA} --mesh seq=2 --keep-best --eval-data other.txt --decay-steps 4"
    for steps in ("2", "4"):
        Job(run, "train", [*flags.split(), "--steps", steps], world=2).finish()
    export("two --out merged"), export("two --step best --adapter --out best")
    assert files("merged") == files("two/final")
    assert_close(logits("merged"), logits("lora/final"), atol=1e-3, rtol=0)
    Job(run, "eval", evaluate("model --adapter two/adapter --mesh seq=2", "two.json"), world=2).finish()
    run("eval", evaluate("merged", "one.json"))
    one, two = (json.loads(Path(name).read_text())["loss"] for name in ("one.json", "two.json"))
    assert two == pytest.approx(one, rel=1e-5)


@pytest.mark.parametrize("kind", ["lora", "muon", "sharded"])
def test_a_run_of_the_first_release(kind, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED, "stored"))
    if kind == "lora":
        export("lora --out from-final"), shutil.move("lora/final", "final"), shutil.move("lora/adapter", "adapter")
        export("lora --adapter --out again")
        assert_close(*(load_file(f"{x}/adapter_model.safetensors") for x in ("again", "adapter")), rtol=0, atol=0)
        assert_close(logits("from-final"), logits("final"))
    export(f"{kind} --step 3 --out out")
    assert_close(zoo.load("out")[1], zoo.load("final")[1] if kind == "lora" else zoo.load_state(kind).params)
    shutil.move("model", "moved"), save_model("another")
    assert "--model names another place" in error_of("export", f"{kind} --out b --model ./model", capsys)
    assert "the model's dim was 8 and is now 16" in error_of("export", f"{kind} --out b --model another", capsys)
    export(f"{kind} --out b --model moved")
    assert files("b") == files("out")


def test_a_run_made_in_python_needs_its_model(capsys):
    (model, params), optimizer = zoo.load("model"), zoo.optim.sgd(0.1)
    batches = zoo.batches([TEXT], zoo.Tokenizer.bytes(), parallel.Buckets([16]))
    for out, (each, values) in {"a": zoo.lora.add(model, params), "b": (model, params)}.items():
        step = zoo.train_step(each, optimizer, compile=False)
        state = zoo.train(step, zoo.TrainState.create(values, optimizer), batches, steps=1, out=out)
    assert "adapters' alpha" in error_of("export", "a --out out --model model", capsys)
    assert "Name a --model" in error_of("export", "b --out out", capsys)
    export("b --out out --model model")
    assert_close(zoo.load("out")[1], state.params)


def test_a_damaged_checkpoint_is_passed_over_unless_it_is_named(capsys):
    next(Path("full/checkpoints/step-00000006").glob("rank*")).write_bytes(b"")
    assert "is damaged" in error_of("export", "full --step 6 --out a", capsys)
    with pytest.warns(UserWarning, match="Exporting step 4"):
        export("full --out a")


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("export", "full --step 5 --out a", "no checkpoint of step 5. --step may be 4, 6, best (step "),
        ("export", "lora --step best --out a", "needs --keep-best"),
        ("export", "full --step -1 --out a", "the number of a step, or best"),
        ("export", "full/checkpoints/best --step 4 --out a", "is one checkpoint"),
        ("export", "full --adapter --out a", "trained no adapters"),
        ("export", "model --out a", "It holds a model already"),
        ("export", "absent --out a", "There is no run in absent"),
        ("export", "full --out model", "already holds config.json"),
        ("export", "full --out lora/adapter", "already holds adapter_config.json"),
        ("export", "full --out full/checkpoints/a", "belongs to the run"),
        ("export", "full --out text.txt", "is a file"),
        ("eval", "--no-compile --adapter lora/adapter", "needs a trained --model"),
        ("eval", "--no-compile --model model --adapter lora", "Its trained adapter is lora/adapter"),
        ("eval", "--no-compile --model model --adapter model", "holds a whole model"),
    ],
)
def test_refusals(command, flags, message, capsys):
    before = files("model")
    assert message in error_of(command, flags, capsys)
    assert not Path("a").exists() and files("model") == before


def test_values_that_float16_cannot_hold_are_refused(capsys):
    state = zoo.load_state("full")
    state.params["norm.weight"][0] = 1e5
    zoo.save_state(state, "full/checkpoints/step-00000006")
    assert "too large for float16 in norm.weight" in error_of("export", "full --dtype float16 --out a", capsys)


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("lora/adapter", "a LoRA adapter.*--model /.*model --adapter lora/adapter"),
        ("lora", "folder of a run.*lora/final.*zoo export lora --out"),
        ("lora/checkpoints", "a run's checkpoints.*zoo export"),
        ("lora/checkpoints/step-00000002", "a checkpoint of a run.*zoo export /.*lora --step 2 --out"),
        ("full/checkpoints/best", "zoo export /.*full --step best --out"),
        ("shape", "config.json.* no weights.*zoo train --model shape --from-scratch --tokenizer"),
        ("shape/config.json", "is a file.*--from-scratch"),
        ("classifier", r"a classifier \((LlamaForSequenceClassification|labels=2)\), which has no head for the next"),
        ("tagger", r"a classifier \(LlamaForTokenClassification\)"),
    ],
)
def test_a_folder_that_is_no_model_is_called_what_it_is(folder, message, capsys):
    config = transformers.LlamaConfig(**SIZES)
    config.save_pretrained("shape")
    classes = {
        "classifier": transformers.LlamaForSequenceClassification,
        "tagger": transformers.LlamaForTokenClassification,
    }
    if folder in classes:
        classes[folder](config).save_pretrained(folder)
        zoo.Tokenizer.bytes().save(folder)
    if folder != "classifier":  # which only the command line refuses
        with pytest.raises(InputError, match=message):
            zoo.load(folder)
    for command, flags in [("train", "--config run.toml"), ("eval", "--no-compile"), ("generate", "--prompt a")]:
        if (command, folder) == ("eval", "lora"):  # a finished run stands for its model, and an unfinished one does not
            write_record(Path(folder), exported=None)
        with pytest.raises(InputError, match=message):
            raise InputError(error_of(command, f"{flags} --model {folder}", capsys))


def chat_tokenizer(folder, turn_end):
    """Its end id is 2."""
    words = ["<|endoftext|>", "<start>", "<end>", "<turn>", "?", "user", "assistant", "yes", "no"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(words[:4])
    turns = "{% for m in messages %}<start>{{ m.role }} {{ m.content }}" + turn_end + "{% endfor %}"
    template = turns + "{% if add_generation_prompt %}<start>assistant {% endif %}"
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=template)
    fast.save_pretrained(folder)


@pytest.mark.parametrize(
    ("turn_end", "flags", "generation", "expected"),
    [
        ("<end>", "--data chats.jsonl", {"eos_token_id": 0, "do_sample": True}, [0, 2]),
        ("<turn>", "--data chats.jsonl --streaming --lora-rank 2", None, [0, 2, 3]),
        ("<turn>", "", {"eos_token_id": 0}, [0, 2]),
    ],
)
def test_the_saved_stop_tokens_include_the_trained_one(turn_end, flags, generation, expected):
    chat_tokenizer("chatty", turn_end), edit(Path("model/config.json"), eos_token_id=0, bos_token_id=1)
    if generation:
        Path("model/generation_config.json").write_text(json.dumps(generation))
    chat = [{"role": "user", "content": "yes no"}, {"role": "assistant", "content": "no"}]
    Path("chats.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * 9)
    train(f"--out tuned --steps 1 --tokenizer chatty {flags}"), export("tuned --out exported")
    for folder in ("tuned/final", "exported"):
        oracle = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert oracle.config.eos_token_id == oracle.generation_config.eos_token_id == expected
        stored = json.loads(Path(folder, "generation_config.json").read_text())
        assert stored == (generation or {"bos_token_id": 1}) | {"eos_token_id": expected}
    if "lora" in flags:
        zoo.save(*zoo.lora.merge(*zoo.lora.load(*zoo.load("model"), "tuned/adapter")), "merged")
        assert transformers.GenerationConfig.from_pretrained("merged").eos_token_id == expected


@pytest.mark.slow
def test_an_adapter_names_the_revision_of_its_base():
    train("--model distilbert/distilgpt2 --revision main --lora-rank 1 --steps 1 --out a")
    export("a --adapter --out adapter")
    assert {peft.PeftConfig.from_pretrained(folder).revision for folder in ("adapter", "a/adapter")} == {"main"}
