"""Rows as public data sets have them: with further columns, further fields, and calls in other forms."""

import json
import warnings

import pytest

import zoo
from parallel import Buckets
from tests.zoo.chats import TOOLS, answer, calls, only_document, result, system, trained_on, user
from tests.zoo.test_chat_templates import published
from zoo._errors import InputError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
QWEN = published("qwen2_5")
CHATML = QWEN._with_template("chatml")
ASKED, GOOD, BAD = user("Which tree?"), answer("Good"), answer("Bad")
NAMED = {"prompt_column": "prompt", "completion_column": "chosen"}


def called(**fields):
    return [user("Tide?"), answer(None, **fields), result("06:10"), answer("Early.")]


@pytest.mark.parametrize("tokenizer", [QWEN, CHATML], ids=["qwen", "chatml"])
@pytest.mark.parametrize(("key", "kind"), [("args", "tool_call"), ("input", "tool_use"), ("parameters", "function")])
def test_arguments_under_another_name(key, kind, tokenizer):
    given = called(tool_calls=[{"name": "tide", key: {"port": "Hull"}, "type": kind, "id": "1"}])
    assert trained_on(given, tokenizer)[1][0].count('{"name": "tide", "arguments": {"port": "Hull"}}') == 1


def test_arguments_under_an_unknown_name_are_refused():
    with pytest.raises(InputError, match="has the tool call"):
        trained_on(called(tool_calls=[{"name": "tide", "with": {"port": "Hull"}}]), QWEN)


@pytest.mark.parametrize(
    "fields", [{"function_call": {"name": None, "arguments": None}}, {"tool_calls": "null"}, {"thinking": True}]
)
def test_fields_that_say_nothing(fields):
    assert trained_on([ASKED, GOOD | fields], CHATML) == trained_on([ASKED, GOOD], CHATML)


@pytest.mark.parametrize(
    ("prompt", "chosen", "whole"),
    [
        ("Which tree?", [system("S"), ASKED, GOOD], [system("S"), ASKED, GOOD]),
        ("Which tree?", [{"from": "human", "value": "Which tree?"}, {"from": "gpt", "value": "Good"}], [ASKED, GOOD]),
        ([system("S"), ASKED], [ASKED | {"country": None}, GOOD], [system("S"), ASKED, GOOD]),
        ("Which tree?", [user("A"), answer("B"), ASKED, GOOD], [user("A"), answer("B"), ASKED, GOOD]),
        (json.dumps([ASKED]), json.dumps([GOOD]), [ASKED, GOOD]),
    ],
)
def test_a_prompt_that_the_answer_repeats_stands_once(prompt, chosen, whole):
    text, answers = trained_on({"prompt": prompt, "chosen": chosen, "rejected": [BAD]}, QWEN, **NAMED)
    assert (text, answers) == (trained_on(whole, QWEN)[0], ["Good<|im_end|>"])


def test_pairs_as_chats_take_the_system_prompt_the_tools_and_the_reasoning():
    row = {"system_prompt": "Be brief.", "question": "Which tree?", "thinking": "Red berries.", "response": "Good"}
    row |= {"tools": json.dumps(TOOLS)}
    named = {"prompt_column": "question", "completion_column": "response"}
    chat = [system("Be brief."), ASKED, GOOD | {"reasoning_content": "Red berries."}]
    expected = trained_on({"messages": chat, "tools": TOOLS}, CHATML)
    assert trained_on(row, CHATML, **named, pairs_as_chats=True) == expected and "Red berries." in expected[1][0]
    with pytest.warns(UserWarning, match="is left out; --pairs-as-chats") as caught:
        assert trained_on(row, CHATML, **named)[0] == "<s>Which tree?Good</s>"
    assert [str(each.message).split("'")[1] for each in caught] == ["system_prompt", "thinking", "tools"]


def test_the_cache_tells_pairs_from_chats(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"prompt": "Which tree?", "completion": "Good"}')
    assert only_document(path, QWEN)[1] == ["Good</s>"]
    assert only_document(path, QWEN, pairs_as_chats=True)[1] == ["Good<|im_end|>"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASKED], "completion": [GOOD], "reasoning": "Red berries."},
        {"instruction": "Which tree?", "output": "Good", "reasoning_content": "Red berries.", "reasoning": "on"},
        {"messages": [ASKED, GOOD], "thinking": "Red berries.", "prompt": "Which tree?", "id": "a1"},
    ],
)
def test_reasoning_in_a_column(row):
    assert trained_on(row, CHATML)[1] == ["<think>\nRed berries.\n</think>\n\nGood<|im_end|>"]


HERMES = system(f"Tools: <tools>{json.dumps(TOOLS)}</tools>")


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ({"instruction": "A", "question": "Which tree?", "output": "B"}, "column 'question' has text that is left out"),
        ({"instruction": "A", "output": "B", "text": "A, B"}, "'text' .* as plain text.*--completion-column output"),
        ({"prompt": "A", "completions": ["B"], "labels": [True]}, "'prompt' .* as plain text"),
        ([ASKED, GOOD, user("And?")], "last message has no answer"),
        ([GOOD], "no message before it"),
        ([ASKED, GOOD | {"tool_plan": "Look it up."}], "drops the field 'tool_plan'"),
        ([ASKED | {"name": "Ann"}, GOOD], "drops the field 'name'"),
        ({"messages": [HERMES, ASKED, GOOD], "tools": TOOLS}, "listed twice"),
    ],
)
def test_what_is_left_out_or_odd_gets_a_warning(row, note):
    with pytest.warns(UserWarning, match=note):
        trained_on(row, QWEN)


def test_calls_in_a_field_that_the_template_does_not_know_stop_the_run():
    with pytest.raises(InputError, match=r"message 1: .* drops the field 'function_calls'.*--allow-dropped"):
        trained_on(called(function_calls="tide(port='Hull')"), QWEN)


def test_reasoning_between_calls_is_never_dropped_in_silence():
    given = called(tool_calls=calls("Hull")["tool_calls"], reasoning_content="Look it up.")
    with pytest.raises(InputError, match=r"message 1: .* drops"):
        trained_on(given, published("llama3_1"))
    with pytest.warns(UserWarning, match="drops the reasoning between the calls"):
        trained_on(given, published("gptoss"))


@pytest.mark.parametrize("tools", [TOOLS, TOOLS[0], [json.dumps(TOOLS[0])]], ids=["list", "one", "strings"])
def test_tools_in_any_form_are_checked_even_if_the_system_message_has_their_name(tools):
    row = {"messages": [system("You know the tide."), ASKED, GOOD], "tools": tools}
    assert json.dumps(TOOLS[0]) in trained_on(row, CHATML)[0]
    with pytest.raises(InputError, match="drops the list of tools"):
        trained_on(row, published("deepseekv3"))


def test_results_that_are_tagged_out_of_order_or_falsy():
    def chat(*results):
        return [user("Tides?"), calls("Whitby", "Hull"), *results, answer("Early.")]

    plain = trained_on(chat(result("06:10"), result("07:40", 1)), QWEN)
    assert trained_on(chat(result("07:40", 1), result("<tool_response>\n06:10\n</tool_response>")), QWEN) == plain
    assert "tool\n0<|im_end|>\n<|im_start|>tool\n<|im_end|>" in trained_on(chat(result(0), result(None, 1)), CHATML)[0]


def test_a_system_column_in_parts_and_a_thought_before_a_sharegpt_call():
    call = {"from": "function_call", "value": '<think>\nHm.\n</think>\n\n{"name": "tide", "arguments": {}}'}
    text, (trained,) = trained_on({"conversations": [ASKED, call], "system": [{"text": "Be brief."}]}, CHATML)
    assert "system\nBe brief.<" in text and trained.index("Hm.") < trained.index('<tool_call>\n{"name": "tide"')


@pytest.mark.parametrize(("good", "bad"), [(1, 0), (1, -1), ("good", "bad"), (True, False)])
def test_labels_are_verdicts_unless_each_has_one_answer(good, bad):
    rows = [
        {"prompt": f"Review {n}:", "completion": "yes" if n % 2 else "no", "label": [bad, good][n % 2]}
        for n in range(4)
    ]
    assert len(zoo.batches(rows, QWEN, Buckets([128]))) == 1
    with pytest.warns(UserWarning, match="if that marks a bad one"):
        zoo.batches([*rows, {"prompt": "A", "completion": "maybe", "label": bad}], QWEN, Buckets([128]))


def test_columns_that_only_have_a_familiar_name_are_no_obstacle():
    row = {"instruction": "Add.", "output": "5", "history": "none", "functions": "main"}
    assert trained_on(row, QWEN)[1] == ["5<|im_end|>"]


def test_encode_chat_refuses_what_only_transformers_takes():
    with pytest.raises(InputError, match="generation_prompt= in its place"):
        QWEN.encode_chat([ASKED], add_generation_prompt=False)
    with pytest.raises(InputError, match="has the tools"):
        QWEN.encode_chat([ASKED], tools=[len])


@pytest.mark.parametrize(
    ("name", "reply", "kept"),
    [
        ("gptoss", "<|channel|>analysis<|message|>Hm, cut", "Hm, cut"),
        ("qwen3_5_think", "Hm.\n</think>\n\nAsh.", "Ash."),
    ],
)
def test_any_reply_can_go_back_into_the_chat(name, reply, kept):
    tokenizer = published(name)
    with warnings.catch_warnings(action="error"):
        ids = tokenizer.encode_chat([ASKED, answer(tokenizer._chat_format.content_of(reply)), ASKED])
    assert kept in (text := tokenizer.decode(ids)) and "</think>" not in text
