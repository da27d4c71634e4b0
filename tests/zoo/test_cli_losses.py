"""`zoo train --dpo` and `--teacher`, against the same losses on transformers' logits."""

import json
import math
import shlex
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import zoo
from tests.forked import Job, metrics
from tests.zoo.chats import answer, user, with_template
from tests.zoo.test_data_preferences import PLAIN
from zoo._cli.main import run
from zoo._training.run.plot import _curves

BASE = "--model model --max-length 64 --tokens-per-step 128 --device cpu --no-compile --out run --eval-data held.jsonl"
DPO, TAUGHT = f"{BASE} --dpo --data pairs.jsonl", f"{BASE} --teacher teacher --data pairs.jsonl --text-column chosen"
HELD = [("Tree 100?", "Ash.", "Cod"), ("Tree?", "Ash, an ash.", "Cod, a cod."), ("T", "A", "Cod")]


def save(folder, seed=0, tokenizer=PLAIN, **shape):
    sizes = dict(layers=1, dim=32, heads=2, kv_heads=2, head_dim=16, mlp_dim=64, vocab_size=260)
    model = zoo.Model(zoo.preset("tiny", **sizes | shape))
    zoo.save(model, {name: 3 * x for name, x in model.init(seed).items()}, folder, tokenizer=tokenizer)


def write(name, triples):
    rows = ({"chosen": [user(q), answer(good)], "rejected": [user(q), answer(bad)]} for q, good, bad in triples)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("model")
    save("teacher", seed=1, dim=64, layers=2, vocab_size=264)
    write("pairs.jsonl", [(f"Tree {n}?", "Ash" + "." * (n % 4), "Cod" + "!" * (n % 3)) for n in range(24)])
    write("held.jsonl", HELD)


def train(flags):
    run("train", shlex.split(flags))


def refusal(flags, capsys):
    with pytest.raises(SystemExit):
        train(flags)
    return capsys.readouterr().err.partition("error: ")[2]


@torch.no_grad()
def answer_logits(folder, question, said):
    """Those that predict the answer [T, vocab], and its ids."""
    prompt, ids = (PLAIN.encode(text)[1:] for text in (f"user:{question}<|end|>assistant:", f"{said}<|end|>"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    return model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1], torch.tensor(ids)


def margins(trained, reference, beta):
    def gain(*turn):
        now, before = (F.cross_entropy(*answer_logits(x, *turn), reduction="sum") for x in (trained, reference))
        return before - now

    return beta * torch.stack([gain(question, good) - gain(question, bad) for question, good, bad in HELD])


@pytest.mark.quick("whole")
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--lora-rank 2 --unfreeze *norm.* embed.*",
        "--lora-rank 2 --lora-dropout 0.1",
        "--freeze embed.* --accumulate 2",
    ],
    ids=["whole", "unfrozen", "lora", "frozen"],
)
def test_dpo_starts_at_log_2_and_a_resumed_run_still_compares_with_the_first_model(flags, capsys):
    command = f"{DPO} --beta 0.3 --lr 3e-3 --decay-steps 6 --keep-best --eval-every 2 {flags}"
    train(f"{command} --steps 3")
    train(f"{command} --steps 6")
    assert "accuracy" in (said := capsys.readouterr().err) and "resuming" in said and "⟦Cod" in said
    first, *_, last = lines = metrics("run")
    assert first["loss"] == pytest.approx(math.log(2)) == first["held_out_loss_before"]
    expected = margins("run/final", "model", 0.3)
    assert last["held_out_margin"] == pytest.approx(float(expected.mean()), rel=1e-3) and expected.min() > 0
    assert last["held_out_loss"] == pytest.approx(float(-F.logsigmoid(expected).mean()), rel=1e-3)
    assert last["held_out_accuracy"] == 1 and first["length"] == 64 and 0 < first["tokens"] <= 128
    train(f"{command} --steps 6 --out straight")
    assert [line["loss"] for line in metrics("straight")] == [line["loss"] for line in lines]


@pytest.mark.slow
def test_an_epoch_counts_each_pair_once_at_dpos_own_rate():
    train(f"{DPO} --epochs 1")
    assert sum(line["count"] for line in metrics("run")) == 24
    assert max(line["lr"] for line in metrics("run")) == pytest.approx(1e-6, rel=0.05)
    run("plot", ["run", "--metric", "accuracy", "--out", "accuracy.svg"])
    assert "held out" in Path("accuracy.svg").read_text()
    for metric in "held_out_loss", "held_out_accuracy":  # from before the first step
        assert _curves(Path("run"), metric, "step")[metric][0, 0] == 0


@pytest.mark.quick("lora")
@pytest.mark.parametrize("flags", ["", "--lora-rank 2"], ids=["whole", "lora"])
def test_another_reference_is_used_and_belongs_to_the_run(flags, capsys):
    save("other", seed=2)
    train(f"{DPO} --steps 1 --reference other {flags}")
    expected = float(margins("model", "other", 0.1).mean())
    assert metrics("run")[0]["held_out_margin_before"] == pytest.approx(expected, rel=1e-3)
    assert "--beta was 0.1" in refusal(f"{DPO} --steps 2 --reference other --beta 0.2 {flags}", capsys)
    save("other", seed=3)
    for changed in "--reference other", "":
        assert "checksum of --reference's weights" in refusal(f"{DPO} --steps 2 {changed} {flags}", capsys)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--precision bfloat16 --frozen-dtype bfloat16",
        "--precision bfloat16 --frozen-dtype bfloat16 --reference model --lora-rank 2",
        "--weight-dtype bfloat16",
        "--add-tokens Tree --lora-rank 2",
        "--add-tokens Tree --reference model --rope-scaling yarn --context-length 2048",
        "--model hybrid --tokenizer model",
        "--model experts --precision bfloat16 --frozen-dtype bfloat16",
        "--model experts --reference experts --balancing 0.5",
        "--model wide --lora-rank 2 --frozen-dtype nf4 --unfreeze blocks.0.mlp.up.* --precision bfloat16",
        "--model wide --lora-rank 2 --frozen-dtype nf4 --reference wide",
    ],
)
def test_the_reference_equals_the_first_model_in_every_form(flags):
    save("experts", experts=4, family="mixtral")
    save("wide", dim=64, head_dim=32)
    train(f"{DPO} --steps 2 --lr 1e-2 {flags}")
    first, second = metrics("run")
    assert first["margin"] == 0 != second["margin"]


@pytest.mark.quick("whole")
@pytest.mark.parametrize("flags", ["", "--lora-rank 2 --accumulate 2"], ids=["whole", "lora"])
def test_distillation_lowers_the_divergence_from_a_teacher_that_belongs_to_the_run(flags, capsys):
    def divergence(student):
        pairs = ([answer_logits(x, question, said)[0] for x in (student, "teacher")] for question, said, _ in HELD)
        ours, theirs = (torch.cat(each)[:, :260].div(2).log_softmax(-1) for each in zip(*pairs, strict=True))
        return float(F.kl_div(ours, theirs, log_target=True, reduction="batchmean"))

    command = f"{TAUGHT} --temperature 2 --lr 3e-3 {flags}"
    train(f"{command} --steps 2")
    train(f"{command} --steps 4")
    before, after = metrics("run")[0]["held_out_loss_before"], metrics("run")[-1]["held_out_loss"]
    assert (before, after) == pytest.approx((divergence("model"), divergence("run/final")), rel=1e-3) and after < before
    assert "--temperature was 2.0" in refusal(f"{command} --steps 5 --temperature 1", capsys)
    save("teacher", seed=2, dim=64, layers=2, vocab_size=264)
    assert "checksum of --teacher's weights" in refusal(f"{command} --steps 5", capsys)


def test_a_teacher_in_bfloat16_multiplies_in_the_precision_of_the_run():
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.update([args[0].dtype] if op is torch.ops.aten.mm.default else [])
            return op(*args, **kwargs or {})

    seen = set()
    with Products():
        train(f"{TAUGHT} --frozen-dtype bfloat16 --steps 1")
    assert seen == {torch.float32}


@pytest.mark.slow
def test_the_folder_of_a_run_with_an_nf4_teacher_is_another_runs(capsys):
    train(f"{TAUGHT} --frozen-dtype nf4 --steps 1")
    assert "run holds another run" in refusal(DPO, capsys)
    train(f"{TAUGHT} --steps 2")
    assert "the frozen ones in nf4" in capsys.readouterr().err


def test_a_checkpoint_without_its_run_is_exported_whatever_the_reference_was_kept_in():
    train(f"{DPO} --frozen-dtype bfloat16 --steps 1")
    Path("run/checkpoints/step-00000001").rename("alone")
    with pytest.warns(UserWarning, match="has no settings.toml"):
        run("export", ["alone", "--model", "model", "--out", "exported"])
    torch.testing.assert_close(zoo.load("exported")[1], zoo.load("run/final")[1], rtol=0, atol=0)


def test_a_teacher_that_cannot_read_a_whole_row_is_refused_before_the_run(capsys):
    config = transformers.GPT2Config(vocab_size=260, n_positions=16, n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained("short")
    PLAIN.save("short")
    with pytest.warns(UserWarning, match="dropout"):
        assert "--teacher short has learned only 16 positions" in refusal(f"{TAUGHT} --teacher short", capsys)


@pytest.mark.filterwarnings("ignore:.*dropout")
@pytest.mark.parametrize("kind", ["text", "held out", "streamed", "pairs", "eval"])
def test_a_document_beyond_the_learned_positions_is_refused_before_a_step(kind, capsys, monkeypatch):
    config = transformers.GPT2Config(vocab_size=260, n_positions=16, n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained("short")
    PLAIN.save("short")

    def command(name, extra):
        """The longest document takes 16 + `extra` positions, with <s> and </s>. Rows are longer."""
        for file, more in (name, extra), ("fits", 0):
            row = {"prompt": "Q" * 5, "chosen": "A" * (9 + more), "rejected": "B" * 8}
            Path(f"{file}.jsonl").write_text(json.dumps(row if kind == "pairs" else {"text": "x" * (14 + more)}))
        flags = {"held out": f"--data fits.jsonl --eval-data {name}.jsonl"}.get(kind, f"--data {name}.jsonl")
        flags += {"streamed": " --streaming", "pairs": " --dpo"}.get(kind, "")
        flags += " --model short --max-length 64 --tokens-per-step 64 --buckets 1 --device cpu --no-compile"
        run(*(("eval", flags.split()) if kind == "eval" else ("train", f"{flags} --steps 1 --out {name}".split())))

    command("exact", 0)
    monkeypatch.setattr("parallel.jit", None)
    with pytest.raises(SystemExit):
        command("over", 1)
    message = "error: This model has learned only 16 positions, but a row of 64 tokens would hold 17 of one document."
    assert capsys.readouterr().err.splitlines()[-1] == f"{message} Lower --max-length to 16."


def test_export_says_how_to_write_a_classifier(capsys):
    state = zoo.TrainState.create(zoo.load("model", labels=2)[1], zoo.optim.adamw(1e-3))
    zoo.save_state(state, "state")
    with pytest.raises(SystemExit):
        run("export", ["state", "--model", "model", "--out", "exported"])
    assert "trained a classifier" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{DPO} --streaming", "--streaming cannot serve preference pairs"),
        (f"{DPO} --data-weights 1", "--data-weights cannot serve"),
        (f"{DPO} --context-schedule 0:64", "--context-schedule cannot serve"),
        (f"{DPO} --completion-column chosen", "--completion-column does not go with --dpo"),
        (f"{DPO} --teacher teacher", "two different losses"),
        (f"{DPO} --beta 0", "--beta must be positive"),
        (f"{DPO} --temperature 2", "--temperature is for --teacher"),
        (f"{DPO} --reference teacher", "the same model with other weights"),
        (f"{DPO} --frozen-dtype nf4", "none of those is frozen"),
        ("--dpo", "none in the default corpus"),
        (f"{BASE} --data pairs.jsonl", "pass --dpo"),
        (f"{BASE} --data pairs.jsonl --chosen-column chosen", "are for --dpo"),
        (f"{TAUGHT} --beta 0.5", "--beta is for --dpo"),
        (f"{TAUGHT} --temperature 0", "must be positive"),
        (f"{TAUGHT} --teacher small", "is a preset"),
        (f"{TAUGHT} --teacher foreign", "has another tokenizer: id 259 is '<|stop|>' for it"),
        (f"{TAUGHT} --add-tokens <new>", "id 260 is no token for it"),
    ],
    ids=lambda text: " ".join(text.split()[-2:]),
)
def test_flags_that_do_not_go_together_are_refused(flags, message, capsys):
    save("foreign", tokenizer=with_template("<|stop|>"))
    assert message in refusal(flags, capsys) and not Path("run/run.json").exists()


def test_zoo_data_shows_both_answers_and_counts_what_is_left_out(capsys):
    write("pairs.jsonl", [("Q", "Ash", "Cod"), ("Q", "Ash", "Ash"), ("Q", "Ash" * 20, "Cod"), ("Q", "Ash" * 30, "Cod")])
    with pytest.warns(UserWarning, match="left out"):
        run("data", DPO.split())
    shown = capsys.readouterr().out
    assert "| user:Q<|end|>assistant:⟦Ash<|end|>⟧\nrejected" in shown and "| ⟦Cod<|end|>⟧" in shown
    lines = [line.split() for line in shown.splitlines()]
    assert ["65-128", "2", "#" * 40, "over", "a", "row"] in lines
    assert ["pairs.jsonl", "1", "26", "30.8%", "2", "1"] in lines


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [DPO, f"{DPO} --lora-rank 2 --unfreeze *norm.*", TAUGHT], ids=["dpo", "lora", "teacher"]
)
def test_a_compiled_run_that_is_killed_on_a_mesh_ends_as_one_process_does(flags):
    flags += " --lr 1e-3 --steps 40 --save-every 2 --eval-every 20"
    train(f"{flags} --out alone")
    command = f"{flags.replace(' --no-compile', '')} --mesh seq=2".split()
    with Job(run, "train", command, world=2) as job:
        job.until(Path("run/checkpoints/step-00000002").exists)
        for rank in range(2):
            job.send(signal.SIGKILL, rank)
    assert "resuming from" in Job(run, "train", command, world=2).finish()
    for name in "loss", "held_out_loss":
        found, expected = ([line[name] for line in metrics(out) if name in line] for out in ("run", "alone"))
        assert found == pytest.approx(expected, rel=2e-3)
