"""Our back end of lm-evaluation-harness against its back end for transformers."""

import json
import sys
from pathlib import Path

import lm_eval
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import parallel
import zoo
from tests.zoo.small import Mixer
from zoo._generation.session import Session
from zoo.harness import LM

WORDS = (Path(__file__).parent.parent.parent / "LICENSE").read_text().split()
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}{% if add_generation_prompt %}<assistant>"
    "{% endif %}"
)
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "last_word": {"output_type": "loglikelihood", "doc_to_target": "{{choices[0]}}"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{text * 3}}"},
    "free": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["e", "t"], "max_gen_toks": 8, "do_sample": False},
    },
}
pytestmark = pytest.mark.filterwarnings("ignore:Some requests are longer")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A checkpoint that writes letters, and a folder of tasks. Some requests are too long for it."""
    folder = tmp_path_factory.mktemp("harness")
    # Not trained: a few dozen steps grow a CPU's rounding into another model. Large weights keep the choices clear.
    model = zoo.Model(zoo.preset("tiny", layers=1, max_length=64, init_std=0.1, tie_embeddings=False))
    params = model.init()
    params["head.weight"][[i for i in range(257) if chr(i) not in "etaoinshrdlu"]] = 0
    zoo.save(model, params, folder / "model", tokenizer=zoo.Tokenizer.bytes())
    (folder / "model/chat_template.jinja").write_text(TEMPLATE)
    rows = [
        {"text": " ".join(WORDS[10 * i : 11 * i + 1]), "choices": [WORDS[11 * i + 1], WORDS[i + 200]], "label": 0}
        for i in range(12)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, task in TASKS.items():
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(common | {"doc_to_text": "text"} | task))
    return folder


def evaluate(lm, folder, tasks=tuple(TASKS), **options):
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    return lm_eval.simple_evaluate(lm, tasks=list(tasks), task_manager=manager, bootstrap_iters=0, **options)


def loaded(folder, *mesh, **options):
    return LM(*zoo.load(folder / "model"), zoo.load_tokenizer(folder / "model"), *mesh, compile=False, **options)


def assert_equal(ours, theirs):
    for task, samples in theirs["samples"].items():
        assert ours["results"][task].keys() == theirs["results"][task].keys()
        for name, score in theirs["results"][task].items():
            assert ours["results"][task][name] == (score if isinstance(score, str) else pytest.approx(score, rel=1e-4))
        for mine, other in zip(ours["samples"][task], samples, strict=True):
            assert mine["arguments"] == other["arguments"]
            for a, b in zip(mine["filtered_resps"], other["filtered_resps"], strict=True):
                assert a == (b if isinstance(b, str) else pytest.approx(b, rel=1e-5, abs=1e-4))


@pytest.mark.parametrize("mesh", [None, parallel.Mesh.simulated(seq=3)], ids=str)
def test_every_answer_and_score_equals_transformers(folder, mesh):
    theirs = evaluate(HFLM(str(folder / "model"), device="cpu"), folder)
    answers = {sample["filtered_resps"][0] for sample in theirs["samples"]["free"]}
    assert len(answers) > 6 and min(map(len, answers)) < 8 == max(map(len, answers))  # both ways to stop
    assert_equal(evaluate(loaded(folder, mesh, batch_size=5), folder), theirs)


def test_chats_and_greedy_continuations(folder):
    ours, theirs = loaded(folder), HFLM(str(folder / "model"), device="cpu")
    chat = {"tasks": ["choice", "free"], "apply_chat_template": True, "num_fewshot": 1, "limit": 3}
    assert_equal(evaluate(ours, folder, **chat), evaluate(theirs, folder, **chat))
    begun = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert (
        ours.apply_chat_template(begun, False) == theirs.apply_chat_template(begun, False) == "<user>a</><assistant>b"
    )

    (text,) = theirs.generate_until([Instance("generate_until", {}, ("the", {"max_gen_toks": 5}), 0)])
    asked = [Instance("loglikelihood", {}, pair, 0) for pair in (("the", text), ("the", text[:-1] + "~"), ("", "a"))]
    assert [greedy for _, greedy in ours.loglikelihood(asked)] == [True, False, theirs.loglikelihood(asked)[2][1]]


def test_the_command_line_knows_it(folder, tmp_path, monkeypatch):
    flags = f"--model funczoo --model_args pretrained={folder}/model --tasks {folder}/choice.yaml --batch_size 4"
    monkeypatch.setattr(sys, "argv", ["lm_eval", *flags.split(), "--output_path", str(tmp_path)])
    monkeypatch.setattr("lm_eval.tasks.TaskManager.__init__", _without_defaults(TaskManager.__init__))
    import zoo.harness.__main__  # noqa: F401

    result = json.loads(next(tmp_path.rglob("results*.json")).read_text())["results"]["choice"]
    assert result["acc,none"] == evaluate(loaded(folder), folder, ["choice"])["results"]["choice"]["acc,none"]


def _without_defaults(init):
    """Reading the thousands of built-in tasks is slow."""
    return lambda self, *args, **options: init(self, *args, **options | {"include_defaults": False})


def test_a_module_of_your_own_that_returns_plain_logits():
    model = zoo.Model(Mixer())
    lm, params = LM(model, model.init(), zoo.Tokenizer.bytes(), max_length=8), model.init()
    ((found, _),) = lm.loglikelihood([Instance("loglikelihood", {}, ("\1\2", "\3\4"), 0)])
    assert found == pytest.approx(float(model(params, torch.tensor([1, 2, 3])).log_softmax(-1)[[1, 2], [3, 4]].sum()))
    with pytest.raises(ValueError, match="Pass max_length"):
        LM(model, params, zoo.Tokenizer.bytes())


def test_requests_with_options_of_their_own_share_a_cache(folder, monkeypatch):
    starts, read = [], Session.read
    monkeypatch.setattr(Session, "read", lambda *args: starts.append(args[2:]) or read(*args))
    texts = ["the shore: a", "the shore: bc", "a tide", "the shore", "the shore: a"]
    asked = [
        Instance("generate_until", {}, (x, {"max_gen_toks": n}), 0) for x, n in zip(texts, (5, 6, 7, 7, 4), strict=True)
    ]
    assert loaded(folder).generate_until(asked) == HFLM(str(folder / "model"), device="cpu").generate_until(asked)
    assert starts == [(0,), (len("the shore: "),), (), (0,)]


def test_what_it_cannot_do_is_refused(folder):
    with pytest.raises(ValueError, match="cannot generate with num_beams"):
        loaded(folder).generate_until([Instance("generate_until", {}, ("a", {"num_beams": 2}), 0)])
    with pytest.raises(ValueError, match="continuation of 1 to max_length=64"):
        loaded(folder).loglikelihood([Instance("loglikelihood", {}, ("a", "b" * 65), 0)])
    with pytest.raises(ValueError, match="no argument peft"):
        LM.create_from_arg_string(f"pretrained={folder}/model,peft=x")
    with pytest.raises(ValueError, match="batch_size must be a positive whole number, got 'many'"):
        LM.create_from_arg_string(f"pretrained={folder}/model", {"batch_size": "many"})
    with pytest.warns(UserWarning, match="lose their first tokens"):
        loaded(folder).loglikelihood([Instance("loglikelihood", {}, ("a" * 99, "b"), 0)])


def test_the_options_that_are_usual_with_transformers(folder, tmp_path, monkeypatch):
    zoo.save(*zoo.load(folder / "model", dtype=torch.bfloat16), tmp_path, tokenizer=zoo.Tokenizer.bytes())
    assert LM.create_from_arg_string(f"pretrained={tmp_path},dtype=auto")._params["norm.weight"].dtype == torch.bfloat16

    monkeypatch.setattr("zoo.harness._backend._AUTO_TOKENS", 12)
    ours = LM.create_from_arg_string(f"pretrained={folder}/model,dtype=auto,compile=False", {"batch_size": "auto:4"})
    theirs = HFLM(str(folder / "model"), device="cpu")
    options = {"max_gen_toks": 9, "num_beams": 1, "repetition_penalty": 1.5}
    asked = [Instance("generate_until", {}, (text, options), 0) for text in WORDS[:4]]
    assert ours.generate_until(asked) == theirs.generate_until(asked)
    asked = [Instance("loglikelihood", {}, (text, "e"), 0) for text in WORDS[:9]]
    assert [x for x, _ in ours.loglikelihood(asked)] == pytest.approx([x for x, _ in theirs.loglikelihood(asked)], 1e-5)


@pytest.mark.parametrize("add", [None, False, True])
def test_add_bos_token(folder, add):
    name = "HuggingFaceTB/SmolLM2-135M"
    ours = LM(*zoo.load(folder / "model"), zoo.load_tokenizer(name), add_bos_token=add)
    theirs = HFLM(str(folder / "model"), tokenizer=name, device="cpu", add_bos_token=add)
    for text in ("The tide", "<|endoftext|>The tide"):
        assert ours.tok_encode(text) == theirs.tok_encode(text)
