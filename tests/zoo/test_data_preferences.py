"""Preference data in the shapes that people have it, against TRL's DPOTrainer."""

import csv
import json
import types
import warnings
from collections import Counter

import datasets
import pytest
import transformers

import zoo
from parallel import Buckets
from tests.zoo.chats import INSTRUCT, TOOLS, answer, calls, result, system, user, with_template
from tests.zoo.test_chat_templates import published
from zoo._errors import InputError

ASK, GOOD, BAD = "Which tree has red berries?", "The rowan, é.", "The ash does"
QUESTION, HISTORY = [user(ASK)], [system("Be brief."), user("Hello there"), answer("Good day."), user(ASK)]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
PLAIN = with_template(TEMPLATE)


def pairs_in(batch):
    """(prompt, chosen, rejected) of each group, from the layout that `Groups` documents."""
    for tokens, targets, segments, _, completions in zip(*batch, strict=True):
        for segment in segments[segments >= 0].unique():
            own = segments == segment
            chosen, rejected = (completions == n for n in completions[own & (completions >= 0)].unique())
            prompt = tokens[own & (completions < 0)].tolist() + tokens[chosen][:1].tolist()
            yield prompt, *(targets[each & (targets != -100)].tolist() for each in (chosen, rejected))


def read(source, tokenizer=PLAIN, length=2048, **options):
    batches = zoo.batches(source, tokenizer, Buckets([length]), preferences=True, **options)
    return sorted(pair for batch in batches for pair in pairs_in(batch))


def texts(source, tokenizer=PLAIN, **options):
    return [tuple(map(tokenizer.decode, pair)) for pair in read(source, tokenizer, **options)]


def by_trl(rows, tokenizer, folder):
    from trl import DPOTrainer

    tokenizer.save(folder)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    trainer = types.SimpleNamespace(_tokenizer=theirs)
    args = types.SimpleNamespace(dataset_num_proc=None, max_length=None)
    with pytest.MonkeyPatch.context() as patch:  # it would need an accelerator's state
        patch.setattr("trl.trainer.dpo_trainer.logger", types.SimpleNamespace(warning_once=len))
        found = DPOTrainer._prepare_dataset(trainer, datasets.Dataset.from_list(rows), theirs, args, "train")
    return sorted((row["prompt_ids"], row["chosen_ids"], row["rejected_ids"]) for row in found)


def row(prompt, chosen, rejected, **more):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **more}


def whole(*messages):
    return {"chosen": [*messages, answer(GOOD)], "rejected": [*messages, answer(BAD)]}


HH = f"\n\nHuman: Hello there\n\nAssistant: Good day.\n\nHuman: {ASK}\n\nAssistant: "
OF_TRL = {
    "text": [
        row("The sky is", " blue.", " green"),
        row("A space ", "joins a word", "\n\n12"),
        row("Say wh", "ere", "y?"),
    ],
    "ended": [row("Say it.", " Yes<|im_end|>", " No")],
    "transcripts": [{"chosen": HH + a, "rejected": HH + b} for a, b in [(GOOD, BAD), ("Yes", "No"), ("An", "An oak")]],
    "chats": [row(prompt, [answer(GOOD)], [answer(f"\n{BAD}")]) for prompt in (QUESTION, HISTORY)],
    "whole chats": [whole(*QUESTION), whole(*HISTORY)],
}


@pytest.mark.parametrize("shape", OF_TRL)
def test_the_ids_are_trls(shape, tmp_path):
    tokenizer = zoo.load_tokenizer(INSTRUCT)
    assert read(OF_TRL[shape], tokenizer) == by_trl(OF_TRL[shape], tokenizer, tmp_path)


@pytest.mark.filterwarnings("ignore:In .*(count too|otherwise before)")
@pytest.mark.quick("qwen3")
@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "qwen3_5_think", "llama3_1", "gemma4", "mistral_medium_3_5"])
def test_published_templates_with_tools_and_options_give_trls_ids(name, tmp_path):
    call, tokenizer = calls("Hull", content="", encode=dict), published(name)
    call["tool_calls"][0]["id"] = "call00000"
    outcome = result("06:10") | {"tool_call_id": "call00000"}
    for rows in (
        [row(QUESTION, [call], [answer(BAD)], tools=json.dumps(TOOLS))],
        [row(QUESTION, [call, outcome, answer(GOOD)], [answer(BAD)], tools=json.dumps(TOOLS))],
        [whole(*HISTORY) | {"chat_template_kwargs": {"enable_thinking": False}}],
        OF_TRL["text"],
    ):
        assert read(rows, tokenizer) == by_trl(rows, tokenizer, tmp_path)


def sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}.get(message["role"], "system"), "value": message["content"]}


EARLIER = {"system": "Be brief.", "history": [["Hello there", "Good day."]]}
# Each says what TRL's conversational form says with HISTORY as its prompt.
SHAPES = {
    "UltraFeedback": {"prompt": ASK, "prompt_id": "7", **whole(*HISTORY), "messages": [*HISTORY, answer(GOOD)]},
    "the first question as the prompt": {"prompt": "Hello there", **whole(*HISTORY), "score_chosen": 8.0},
    "messages beside whole chats": {**whole(*HISTORY), "messages": [*HISTORY, answer(GOOD)]},
    "a prompt that the chats repeat": {"prompt": HISTORY[:2], **whole(*HISTORY[1:])},
    "texts as answers": row(HISTORY, GOOD, BAD),
    "Orca": {"question": ASK, "chosen": GOOD, "rejected": BAD, **EARLIER},
    "distilabel": {"input": ASK, "chosen": GOOD, "rejected": BAD, "chosen_score": 9, "rejected_score": 1, **EARLIER},
    "Alpaca": {"instruction": ASK, "input": "", "Chosen": GOOD, "Rejected": BAD, **EARLIER},
    "Argilla": {"instruction": ASK, "chosen_model": "a", "rejected_model": "b", **EARLIER}
    | {"chosen_response": GOOD, "rejected_response": BAD},
    "ShareGPT": {"conversations": list(map(sharegpt, HISTORY))}
    | {"chosen": sharegpt(answer(GOOD)), "rejected": sharegpt(answer(BAD))},
    "Alpaca, with messages": {"instruction": ASK, "chosen": [answer(GOOD)], "rejected": [answer(BAD)], **EARLIER},
    "a history beside the prompt": row(ASK, answer(GOOD), answer(BAD), **EARLIER),
    "a chat that ends in the chosen answer": {"messages": [*HISTORY, answer(GOOD)], "chosen": GOOD, "rejected": BAD},
    "OpenAI": {
        "input": {"messages": HISTORY},
        "preferred_output": [answer(GOOD)],
        "non_preferred_output": [answer(BAD)],
    },
}
MEANT = [(f"system:Be brief.<|end|>user:Hello there<|end|>assistant:Good day.<|end|>user:{ASK}<|end|>assistant:",)]
MEANT[0] += (f"{GOOD}<|end|>", f"{BAD}<|end|>")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("shape", SHAPES)
def test_other_shapes_read_as_the_conversational_form_from_every_kind_of_file(shape, tmp_path):
    given = SHAPES[shape]
    (tmp_path / "a.jsonl").write_text(json.dumps(given) + "\n")
    (tmp_path / "a.json").write_text(json.dumps({"data": [given]}, indent=1))
    with open(tmp_path / "a.csv", "w", newline="", encoding="utf-8") as file:
        cells = [x if isinstance(x, str) else json.dumps(x) for x in given.values()]
        csv.writer(file, delimiter=";").writerows([given, cells])
    (dataset := datasets.Dataset.from_list([given])).to_parquet(tmp_path / "a.parquet")
    for source in [given], dataset, *sorted(tmp_path.glob("a.*")):
        assert texts(source) == MEANT, source


@pytest.mark.filterwarnings("error::UserWarning")
def test_transcripts_and_texts_become_chats_on_request():
    hh = {"chosen": HH + GOOD, "rejected": HH + BAD, "system": "Be brief."}
    split = row(HH.rstrip(), f" {GOOD}", f" {BAD}", system="Be brief.")
    named = {"q": ASK, "a": BAD, "b": GOOD, **EARLIER}
    assert texts([hh], pairs_as_chats=True) == texts([split], pairs_as_chats=True) == MEANT
    assert texts([named], pairs_as_chats=True, prompt_column="q", chosen_column="b", rejected_column="a") == MEANT


@pytest.mark.filterwarnings("error::UserWarning")
def test_each_row_of_a_joined_file_keeps_its_own_prompt():
    asked = {"instruction": "Translate", "input": "Hund", "chosen": [answer("dog")], "rejected": [answer("cat")]}
    whole_texts = [{"chosen": "Q a", "rejected": "Q b"}] * 1000  # all that the columns are chosen by
    assert ("<s>1+1?", "It is 2</s>", "It is 3</s>") in texts([*whole_texts, row("1+1?", "It is 2", "It is 3")])
    assert texts([row("P", "x", "y"), asked]) == [
        ("user:Translate\n\nHund<|end|>assistant:", "dog<|end|>", "cat<|end|>"),
        ("<s>P", "x</s>", "y</s>"),
    ]


def test_a_prompt_that_ends_with_another_answer_gets_a_warning():
    with pytest.warns(UserWarning, match="the prompt ends with a message of the assistant"):
        read([row([*QUESTION, answer("An oak")], GOOD, BAD)])


@pytest.mark.parametrize("said", ['{"name": "Ann", "role": "nurse"}', '[{"from": "Oslo"}]', '[{"value": 3}]'])
def test_an_answer_in_json_is_no_message(said, tmp_path):
    def saved(chosen):
        with open(tmp_path / "a.csv", "w", newline="") as file:
            csv.writer(file).writerows([["prompt", "chosen", "rejected"], ["Q", chosen, "B"]])
        return tmp_path / "a.csv"

    assert texts(saved(said)) == texts([row("Q", said, "B")]) == [("<s>Q", f"{said}</s>", "B</s>")]
    (batch,) = zoo.batches([{"prompt": "Q", "completion": said}], PLAIN, Buckets([64]))
    assert PLAIN.decode(batch.targets[batch.targets >= 0]) == f"{said}</s>"
    with pytest.raises(InputError, match="Write it as JSON"):
        read(saved(answer(said)))  # as pandas writes a message


def test_without_a_template_a_question_is_plain_text():
    assert texts([{"question": "Q?", "chosen": "A", "rejected": 7}], with_template(None)) == [
        ("<s>Q?\n\n", "A</s>", "7</s>")
    ]


@pytest.mark.parametrize(
    ("odd", "why"),
    [
        (row("Q", "same", "same"), "the two answers are equal"),
        (whole(*QUESTION) | {"rejected": [*QUESTION, answer(GOOD)]}, "the two answers are equal"),
        (row("Q", "A", " "), "an answer is empty"),
        (row("Q", None, "B"), "an answer is empty"),
        (row(QUESTION, [answer("")], [answer(BAD)]), "an answer is empty"),
        ({"chosen": "The A", "rejected": "The B"}, "the prompt is empty"),
        (row("", "The A", "The B"), "the prompt is empty"),
        (whole(*QUESTION) | {"rejected": [user("Other?"), answer(BAD)]}, "no prompt in common"),
        (whole(*HISTORY) | {"rejected": [system("Be brief."), user("Other?"), answer(BAD)]}, "not an answer"),
        (row("Q", "A" * 200, "B" * 200), "1 of 2 pairs are longer than a row of 400 tokens.* 405"),
    ],
)
def test_a_pair_that_is_left_out_gets_a_warning_at_every_start(odd, why, tmp_path):
    (path := tmp_path / "a.jsonl").write_text(f"{json.dumps(row('P', 'x', 'y'))}\n{json.dumps(odd)}\n")
    for _ in range(2):  # the second time from the cache
        with pytest.warns(UserWarning, match=f"(?=.*left out).*{why}"):
            assert texts(path, length=400) == [("<s>P", "x</s>", "y</s>")]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([row("Q", "A", "B")], {"weights": [1]}, "weights cannot serve"),
        ([row("Q", "A", "B")], {"streaming": True}, "streaming cannot serve"),
        ([row("Q", "A", "B")], {"schedule": {0: 2048}}, "schedule cannot serve"),
        ([row("Q", "A", "B")], {"text_column": "chosen"}, "--text-column does not go"),
        ([row("Q", "A", "B")], {"chosen_column": "chosen"}, "go together"),
        ([row("Q", "A", "B")], {"prompt_column": "q"}, "has no column 'q'"),
        ([row("Q", "A", "B")], {"length": 4}, "none is left"),
        ([row("Q", "A", "A")], {}, "In 1 of them, the two answers are equal"),
        ([row("Q", [1], [2])], {}, "a string, a message or a list"),
        ([row("Q", "A", "B"), {"prompt": "Q", "good": "A", "bad": "B"}], {}, "Item 1.* has no column 'chosen'"),
        ([{"problem": "Q", "chosen": "A", "rejected": "B"}], {}, "--prompt-column"),
        ([{"chosen": "Q A", "rejected": "Q B"}], {"pairs_as_chats": True}, "cannot tell the question"),
        ([{"prompt": "Q", "completion": "A", "label": True}], {}, "--chosen-column"),
        ([row(QUESTION, [calls("Hull")], [answer(BAD)])], {}, "chosen answer.* drops tool calls"),
        ([row("Q", "A", "B", images=["a.png"])], {}, "text only"),
        (["plain text"], {}, "there are none in a list"),
        (datasets.Dataset.from_list([row("Q", "A", "B")]).to_iterable_dataset(), {}, "not streamed"),
    ],
)
def test_what_cannot_be_read_as_pairs_is_refused(source, options, message):
    with pytest.raises(InputError, match=message):
        read(source, **options)


def test_one_file_serves_dpo_and_tuning_on_the_chosen_answers(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json.dumps(row("Q", "A", "B")))
    with pytest.raises(InputError, match=r"is preference data.*--dpo"):
        zoo.batches(path, PLAIN, Buckets([8]))
    assert texts(path) == [("<s>Q", "A</s>", "B</s>")]
    assert texts(path, chosen_column="rejected", rejected_column="chosen") == [("<s>Q", "B</s>", "A</s>")]
    (batch,) = zoo.batches(path, PLAIN, Buckets([8]), prompt_column="prompt", completion_column="chosen")
    assert PLAIN.decode(batch.targets[batch.targets >= 0]) == "A</s>"


@pytest.mark.quick("True")
@pytest.mark.parametrize("pack", [True, False])
def test_each_epoch_has_every_pair_once_and_whole_in_an_order_of_the_seed(pack):
    rows = [row(f"{n}" + "p" * (n * 7 % 90), "c" * (1 + n % 17), "r" * (1 + n * 5 % 13)) for n in range(150)]
    expected = Counter((f"<s>{x['prompt']}", f"{x['chosen']}</s>", f"{x['rejected']}</s>") for x in rows)

    def steps(seed):
        with warnings.catch_warnings(action="error"):
            data = zoo.batches(
                rows, PLAIN, Buckets([32, 64, 128], 512), preferences=True, seed=seed, epochs=2, pack=pack
            )
        assert all(isinstance(batch, zoo.Groups) and batch.tokens.numel() == 512 for batch in data)
        fewest = -(-sum(int((batch.segments >= 0).sum()) for batch in data) // 2 // 512)
        assert data.steps_per_epoch <= fewest + 1 if pack else max(batch.segments.max() for batch in data) == 0
        return [[tuple(map(PLAIN.decode, pair)) for pair in pairs_in(data[n])] for n in range(len(data))]

    found = steps(0)
    first, second = found[: len(found) // 2], found[len(found) // 2 :]
    assert all(Counter(pair for step in epoch for pair in step) == expected for epoch in (first, second))
    assert first != second and found == steps(0) != steps(1)
