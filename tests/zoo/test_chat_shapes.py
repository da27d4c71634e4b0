"""Chats as people have them: each piece is trained on, or the run says why not."""

import csv
import json
import re
import warnings

import datasets
import pytest

import zoo
from parallel import Buckets
from tests.zoo.chats import (
    INSTRUCT,
    TOOLS,
    answer,
    calls,
    only_document,
    result,
    system,
    trained_on,
    user,
    with_template,
)
from zoo._data.tokenize.chat.sandbox import Template
from zoo._errors import InputError

ASKED = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
PLAIN = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}" + ASKED
CALLING = (
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}<|end|>{% endfor %}" + ASKED
)
# In the manner of Mistral 0.3: no generation prompt, turns that alternate, and a system message only before an answer.
ALTERNATING = (
    "{% set n = namespace(turn=0) %}{% for m in messages if m.role != 'system' %}"
    "{% if not (m.role == 'tool' or m.tool_calls) %}{% if (m.role == 'user') != (n.turn % 2 == 0) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% set n.turn = n.turn + 1 %}{% endif %}"
    "{% if m.role == 'user' %}[INST]{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
    "{{ m.content }}[/INST]{% elif m.tool_calls %}[TOOL_CALLS]{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}"
    "{{ c.function | tojson }}{% endfor %}</s>{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
TIDE = [user("Tide?"), calls("Whitby"), result("06:10"), answer("Early.")]
CALL = 'tide{"port": "Whitby"}<|end|>'


@pytest.fixture(autouse=True)
def _no_unexpected_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "In ")
        yield


@pytest.mark.parametrize("cast", ["m.content", "m.content if m.content is string", "'' + m.content"])
def test_content_in_parts_under_a_template_that_wants_a_string(cast):
    given = [user([{"type": "input_text", "text": "Tree?"}]), answer([{"type": "text", "text": "Rowan."}])]
    expected = "<|turn|>user\nTree?<|end|><|turn|>assistant\nRowan.<|end|>", ["Rowan.<|end|>"]
    assert trained_on(given, with_template(PLAIN.replace("m.content", cast))) == expected


def test_a_string_under_a_template_that_wants_parts():
    template = PLAIN.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    assert trained_on([user("Tree?"), answer("Rowan.")], with_template(template))[1] == ["Rowan.<|end|>"]


@pytest.mark.parametrize("content", [None, "", "Let me look."])
def test_smollm2s_template_drops_tool_calls(content):
    tokenizer, given = zoo.load_tokenizer(INSTRUCT), [TIDE[0], calls("Whitby", content=content), *TIDE[2:]]
    with pytest.raises(InputError, match=r"Item 0 of the list, message 1: .* drops tool calls, here 'tide'"):
        trained_on(given, tokenizer)
    with pytest.raises(InputError, match="drops tool calls"):
        tokenizer.encode_chat(given[:3])
    with pytest.warns(UserWarning, match="In Item 0 of the list, the template drops tool calls"):
        _, answers = trained_on(given, tokenizer, allow_dropped=True)
    assert answers == ["Let me look.<|im_end|>"] * bool(content) + ["Early.<|im_end|>"]  # never an empty answer


def test_chatml_writes_every_piece():
    tokenizer = zoo.load_tokenizer(INSTRUCT, chat_template="chatml")
    given = [system("Be brief."), *TIDE[:3], answer("Early.", reasoning="Six is early.")]
    text, answers = trained_on({"messages": given, "tools": TOOLS}, tokenizer)
    assert text.startswith("<|im_start|>system\nBe brief.\n") and json.dumps(TOOLS[0]) in text
    assert answers == [
        '<tool_call>\n{"name": "tide", "arguments": {"port": "Whitby"}}\n</tool_call><|im_end|>',
        "<think>\nSix is early.\n</think>\n\nEarly.<|im_end|>",
    ]
    assert tokenizer.decode(tokenizer.encode_chat(given[:2], TOOLS)) == text[: text.index("<tool_call>")]


SHAREGPT = [
    {"from": "human", "value": "Tide?"},
    {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Whitby"}}'},
    {"from": "observation", "value": "06:10"},
    {"from": "gpt", "value": "Early."},
]
OLDER = answer(None, function_call={"name": "tide", "arguments": '{"port":"Whitby"}'})
SAME_CHATS = {
    "arguments as an object": {"messages": [TIDE[0], calls("Whitby", encode=dict), *TIDE[2:]]},
    "arguments encoded twice": {
        "messages": [TIDE[0], calls("Whitby", encode=lambda x: json.dumps(json.dumps(x))), *TIDE[2:]]
    },
    "calls in a string": {"messages": [TIDE[0], answer("", tool_calls=json.dumps(TIDE[1]["tool_calls"])), *TIDE[2:]]},
    "OpenAI's older form": {"messages": [TIDE[0], OLDER, {"role": "function", "content": "06:10"}, TIDE[3]]},
    "empty fields": {"messages": [*TIDE[:3], answer("Early.", tool_calls=[], reasoning=None, refusal=None, weight=1)]},
    "a refusal": {"messages": [*TIDE[:3], answer(None, refusal="Early.")]},
    "ShareGPT": {"conversations": SHAREGPT},
}  # fmt: skip


@pytest.mark.parametrize("name", SAME_CHATS)
@pytest.mark.parametrize("tools", [{"tools": TOOLS}, {"functions": json.dumps([TOOLS[0]["function"]])}])
def test_each_shape_of_a_chat_with_a_call_reads_the_same(name, tools):
    text = f"tide;<|turn|>user\nTide?<|end|><|turn|>assistant\n{CALL}<|turn|>tool\n06:10<|end|><|turn|>assistant\n"
    assert trained_on(SAME_CHATS[name] | tools, with_template(CALLING)) == (
        text + "Early.<|end|>",
        [CALL, "Early.<|end|>"],
    )


def test_a_tool_that_is_only_a_name_reaches_the_template():
    tokenizer = with_template("{{ tools | tojson }}" + PLAIN)
    with pytest.warns(UserWarning, match="a tool is only a name"):
        text, _ = trained_on({"messages": [user("A"), answer("B")], "tools": ["search", TOOLS[0]]}, tokenizer)
    assert text.startswith(json.dumps(["search", TOOLS[0]]))


@pytest.mark.parametrize("written", ["c.function.arguments", "'' + c.function.arguments"])
@pytest.mark.parametrize("encode", [json.dumps, dict])
def test_a_template_that_wants_the_arguments_as_text(written, encode):
    tokenizer = with_template(CALLING.replace("c.function.arguments | tojson", written))
    assert trained_on([TIDE[0], calls("Whitby", encode=encode)], tokenizer)[1] == [CALL]


def test_arguments_that_are_not_json_are_never_encoded_again():
    with pytest.raises(InputError, match="changes tool calls"):
        trained_on([TIDE[0], calls("Whitby", encode=lambda x: json.dumps(x)[:-1])], with_template(CALLING))


def test_a_template_with_no_generation_prompt_that_demands_alternating_turns():
    tokenizer, call = with_template(ALTERNATING), '[TOOL_CALLS]{"name": "tide", "arguments": {"port": "Whitby"}}</s>'
    assert trained_on(TIDE, tokenizer)[1] == [call, "Early.</s>"]
    with pytest.warns(UserWarning, match="the system message opens the user's next message"):
        assert trained_on([system("Be brief."), *TIDE], tokenizer)[0].startswith("[INST]Be brief.\n\nTide?[/INST]")
    with pytest.warns(UserWarning, match="messages of one role in a row are joined"):
        assert trained_on([user("A"), user("B"), answer("C")], tokenizer) == ("[INST]A\n\nB[/INST]C</s>", ["C</s>"])


def test_a_system_message_with_no_question_after_it_is_not_lost_in_silence():
    tokenizer = with_template(PLAIN.replace("in messages", "in messages if m.role != 'system'"))
    with pytest.raises(InputError, match=r"message 1: .* drops system messages, here 'Be brief\.'"):
        trained_on([user("A"), {"role": "developer", "content": "Be brief."}, answer("B")], tokenizer)


@pytest.mark.parametrize(
    ("written", "fault"),
    [
        ("m.content[:5]", "(drops|changes) user messages, here 'Which tree"),
        ("m.content | replace('tree', 'bush')", "changes user messages"),
        ("m.content if not loop.first", "drops user messages, here 'Which tree"),
        ("m.content if loop.index != 2", "message 1: .* drops assistant messages, here 'a'"),  # "a" stands elsewhere
    ],
)
def test_any_change_to_a_piece_is_found(written, fault):
    with pytest.raises(InputError, match=fault):
        given = [user("Which tree?"), answer("a"), user("a"), answer("a")]
        trained_on(given, with_template(PLAIN.replace("m.content", written)))


def test_a_template_may_compare_a_piece_with_a_string():
    tokenizer = with_template(PLAIN.replace("{{ m.content }}", "{{ '!' if m.content == 'Yes' }}{{ m.content }}"))
    assert trained_on([user("Yes"), answer("No"), user("No"), answer("Yes")], tokenizer)[1] == [
        "No<|end|>",
        "!Yes<|end|>",
    ]


def test_an_answer_that_speaks_of_the_closing_tag_stays_whole():
    tokenizer = with_template(PLAIN.replace("m.content", "m.content.split('</think>')[-1]"))
    given = [user("How?"), answer("End with </think> then."), user("Ah"), answer("Yes")]
    assert trained_on(given, tokenizer)[1] == ["End with </think> then.<|end|>", "Yes<|end|>"]


@pytest.mark.parametrize("tagged", [False, True])
@pytest.mark.parametrize("off", [{"weight": 0}, {"weight": 0.0}, {"weight": "0"}, {"train": False}])
def test_an_answer_of_no_weight_is_context(off, tagged):
    tags = "{% if m.role == 'user' %}\\g<0>{% else %}{% generation %}\\g<0>{% endgeneration %}{% endif %}"
    body = "{{ m.content }}<|end|>"
    tokenizer = with_template(PLAIN.replace(body, tags.replace("\\g<0>", body)) if tagged else PLAIN)
    text, answers = trained_on([user("A"), answer("B", **off), user("C"), answer("D", weight=1)], tokenizer)
    assert "B<|end|>" in text and answers == ["D<|end|>"]


def test_an_answer_outside_the_generation_tags_still_gets_a_loss():
    template = CALLING.replace("{{ m.content }}", "{% if m.role == 'assistant' and m.content %}{% generation %}"
        "{{ m.content }}<|end|>{% endgeneration %}{% continue %}{% endif %}{{ m.content }}")  # fmt: skip
    assert trained_on(TIDE, with_template(template))[1] == [CALL, "Early.<|end|>"]


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (answer("B", weight=0.5), "weight 0.5. Give 1"),
        (answer([{"type": "image_url", "image_url": {"url": "a.png"}}]), "a part of type 'image_url'"),
        (answer("B", reasoning="x", thinking="y"), "two different texts"),
        (answer(None, tool_calls="tide(Whitby)"), "the tool call 'tide.Whitby.'"),
        (answer(None), "a message is like"),
        (answer(1.5), "Put it in quotes"),
    ],
)
def test_a_message_that_cannot_be_trained_on_is_named(message, complaint):
    with pytest.raises(InputError, match=f"message 1 .*{complaint}"):
        trained_on([user("A"), message], with_template(PLAIN))


def test_what_looks_unmeant_gets_a_warning_each_time_and_in_a_stream(tmp_path):
    odd = [[user("A"), answer("")], [user("A"), {"role": "asistant", "content": "B"}], [user("<|end|>"), answer("B")]]
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in odd * 2))
    for streaming in (False, False, True):  # the second comes from the cache
        with pytest.warns(UserWarning) as caught:
            zoo.batches(path, with_template(PLAIN), Buckets([64]), streaming=streaming)
        said = [str(each.message) for each in caught]
        for line, words in enumerate(["an answer is empty", "a role that", "spells <|end|>"], start=1):
            assert any(words in each and f"line {line}" in each and ("2 records" in each) != streaming for each in said)


def test_a_long_chat_takes_few_renderings(monkeypatch):
    tokenizer, render, count = with_template(CALLING), Template.render, []
    trained_on(TIDE, tokenizer)
    monkeypatch.setattr(Template, "render", lambda *args: count.append(1) or render(*args))
    assert trained_on(TIDE * 30, tokenizer)[1] == [CALL, "Early.<|end|>"] * 30
    assert len(count) < 16


ALPACA = {"instruction": "Add.", "input": "2 and 3", "output": "5"}


def test_alpacas_rows_are_chats_or_else_plain_text():
    text = "<|turn|>user\nAdd.\n\n2 and 3<|end|><|turn|>assistant\n5<|end|>"
    for row in (ALPACA, ALPACA | {"output": 5}, {"Instruction": "Add.", "context": "2 and 3", "response": "5"}):
        assert trained_on(row, with_template(PLAIN)) == (text, ["5<|end|>"])
    assert trained_on(ALPACA, with_template(None)) == ("<s>Add.\n\n2 and 3\n\n5</s>", ["5</s>"])
    assert trained_on(ALPACA | {"input": ""}, with_template(None))[0] == "<s>Add.\n\n5</s>"
    longer = ALPACA | {"system": "Be brief.", "history": [["Hi", "Hello"]]}
    chat = [system("Be brief."), user("Hi"), answer("Hello"), user("Add.\n\n2 and 3"), answer("5")]
    assert trained_on(longer, with_template(PLAIN)) == trained_on(chat, with_template(PLAIN))


def test_alpacas_input_is_kept_when_the_other_columns_are_named():
    named = {"prompt_column": "instruction", "completion_column": "output"}
    assert trained_on(ALPACA, with_template(PLAIN), **named) == ("<s>Add.\n\n2 and 35</s>", ["5</s>"])
    assert trained_on(ALPACA | {"input": None}, with_template(PLAIN), **named)[0] == "<s>Add.5</s>"


GOOD, BAD = answer("Good"), answer("Bad")


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"messages": [user("A"), answer("B"), user("C")], "chosen": GOOD, "rejected": BAD}, {}),
        ({"prompt": "A", "chosen": GOOD, "rejected": BAD}, {}),
        ({"prompt": "A", "chosen_response": "Good", "rejected_response": "Bad"}, {}),
        ({"chosen": [user("A"), GOOD], "rejected": [user("A"), BAD]}, {}),
        ({"instruction": "A", "input": "", "chosen": "Good", "rejected": "Bad"}, {}),
        ({"instruction": "A", "output": "", "chosen": "Good", "rejected": "Bad"}, {}),
    ],
)
def test_preference_data_is_recognised(row, options):
    with pytest.raises(InputError, match="is preference data"):
        trained_on(row, with_template(PLAIN), **options)


def test_preference_data_is_recognised_in_csv_and_beside_an_empty_row(tmp_path):
    row = {"messages": [user("A"), answer("B"), user("C")], "chosen": "Good", "rejected": "Bad"}
    with open(tmp_path / "pairs.csv", "w", newline="") as file:
        csv.writer(file).writerows([row, [json.dumps(row["messages"]), "Good", "Bad"]])
    for source in tmp_path / "pairs.csv", [row, dict.fromkeys(row)]:
        with pytest.raises(InputError, match="is preference data"):
            zoo.batches(source, with_template(PLAIN), Buckets([128]))


PAIR, CHAT = {"prompt": "A", "completion": "B"}, {"messages": [user("A"), answer("B")]}
NAMED = {"instruction": "A", "output": "B"}, {"prompt_column": "instruction", "completion_column": "output"}


@pytest.mark.parametrize(
    ("row", "options", "more", "warning"),
    [
        (PAIR, {}, {"accepted": "Good", "rejected": "Bad"}, "'completion' is trained on, and not the pair.*--dpo"),
        (CHAT, {}, {"chosen": GOOD, "rejected": BAD}, "'messages' is trained on, and not the pair"),
        (
            {"messages": [user("A"), answer("B"), user("C")]},
            {"text_column": "messages"},
            {"chosen": GOOD, "rejected": BAD},
            "not the pair",
        ),
        (PAIR, {}, {"accepted": True, "rejected": False}, None),
        ({"text": "A"}, {}, {"chosen": "Good", "rejected": "Bad"}, None),
        ({"body": "A"}, {}, {"accepted": 3, "rejected": 0}, None),
        ({"prompt": "A"}, {}, {"accepted": True, "rejected": False}, None),
        ({"prompt": "2+2="}, {}, {"chosen": 4, "rejected": 5}, "'prompt' .* as plain text.*--dpo"),
        (ALPACA, {}, {"chosen": "Good", "rejected": "Bad"}, "'output' is trained on, and not the pair"),
        (CHAT, {}, {"label": False}, "the label is False.*bad"),
        (PAIR, {}, {"label": "FALSE"}, "the label is 'FALSE'"),
        ({"prompt": [user("A")], "completion": [BAD]}, {}, {"label": 0}, "the label is 0"),
        (ALPACA, {}, {"kto_tag": False}, "the kto_tag is False"),
        (PAIR, {}, {"image_url": "cat.png"}, "without the images in the column 'image_url'"),
        (CHAT, {}, {"functions": ["main", "run"]}, None),
        (CHAT, {}, {"functions": "{ return 0; }"}, None),
        (CHAT, {}, {"tools": ["search"]}, "a tool is only a name"),
        (*NAMED, {"history": [[{"a": 1}, {"b": 2}]]}, None),
        (*NAMED, {"context": ["A passage."], "history": 0.5}, "'context' has text that is left out"),
        (*NAMED, {"input": [3, 1]}, "'input' is left out"),
        (*NAMED, {"input": 2.5}, "'input' is left out"),
        (*NAMED, {"input": [], "context": float("nan")}, None),
    ],
)
def test_further_columns_leave_a_document_its_tokens(row, options, more, warning):
    """Version 0.1 trained on such rows."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected = trained_on(row, tokenizer := with_template(PLAIN), **options)
        caught.clear()
        assert trained_on(row | more, tokenizer, **options) == expected
    assert re.search(warning, " ".join(str(x.message) for x in caught)) if warning else not caught


def test_the_good_answers_of_preference_data_can_be_trained_on():
    tokenizer, named = with_template(PLAIN), {"prompt_column": "prompt", "completion_column": "chosen"}
    whole = {"prompt": "A", "chosen": [user("A"), GOOD], "rejected": [user("A"), BAD]}
    for row, options in [
        (whole, {"text_column": "chosen"}),
        (whole, named),
        ({"prompt": [user("A")], "chosen": GOOD, "rejected": BAD}, named),
        ({"messages": [user("A"), GOOD], "label": True}, {}),
    ]:
        assert trained_on(row, tokenizer, **options) == trained_on([user("A"), GOOD], tokenizer)
    classes = [{"messages": [user("A"), GOOD], "label": n} for n in range(3)]
    assert len(zoo.batches(classes, tokenizer, Buckets([128]))) == 1


def test_tables_give_what_json_does(tmp_path):
    tokenizer = with_template(CALLING)
    for number, row in enumerate([{"dialog": TIDE}, {"prompt": TIDE[:1], "completion": TIDE[1:]}, ALPACA]):
        with open(path := tmp_path / f"{number}.csv", "w", newline="") as file:
            csv.writer(file).writerows([row, [x if isinstance(x, str) else json.dumps(x) for x in row.values()]])
        expected = only_document([row], tokenizer)
        assert only_document(path, tokenizer) == expected == only_document(datasets.Dataset.from_list([row]), tokenizer)


def test_a_text_that_has_the_leading_token_gets_no_second():
    tokenizer = with_template(None)
    assert tokenizer.encode("<s>ab") == tokenizer.encode("ab") == [257, 97, 98]
    assert trained_on("<s>ab", tokenizer)[0] == "<s>ab</s>"
    assert trained_on({"prompt": "<s>a", "completion": "b"}, tokenizer) == ("<s>ab</s>", ["b</s>"])


def test_encode_chat_takes_the_templates_variables_and_no_others():
    tokenizer = with_template("{{ mood }}" + PLAIN)
    ids = tokenizer.encode_chat([user("A"), answer("B")], generation_prompt=False, mood="calm")
    assert tokenizer.decode(ids) == "calm<|turn|>user\nA<|end|><|turn|>assistant\nB<|end|>"
    with pytest.raises(InputError, match="no variable mod"):
        tokenizer.encode_chat([user("A")], mod="calm")
    for messages in ("A", [], ["A"]):
        with pytest.raises(InputError, match="A chat is a list like"):
            tokenizer.encode_chat(messages)


def test_a_text_among_chats_is_refused_but_a_column_of_texts_is_not():
    tokenizer = zoo.load_tokenizer(INSTRUCT)
    with pytest.raises(InputError, match=r"Item 1 .* is the text 'Oak\.', but other records have chats"):
        only_document([{"messages": [user("Tree?"), answer("Ash.")]}, {"messages": "Oak."}], tokenizer)
    assert trained_on({"conversation": "A: Tree? B: Ash."}, tokenizer)[0] == "A: Tree? B: Ash.<|im_end|>"
