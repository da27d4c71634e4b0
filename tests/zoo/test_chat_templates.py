"""Published chat templates, as the trl package ships them, against transformers."""

import importlib.util
import itertools
from pathlib import Path

import pytest
import transformers

from tests.zoo.chats import TOOLS, answer, calls, only_document, result, system, trained_on, user, with_template
from zoo._errors import InputError

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# How each ends an answer, and a call if it can write one.
ENDS = {
    "llama3": ("<|eot_id|>", None),
    "llama3_1": ("<|eot_id|>", "<|eot_id|>"),
    "qwen2_5": ("<|im_end|>", "<|im_end|>"),
    "qwen3": ("<|im_end|>", "<|im_end|>"),
    "qwen3_5_think": ("<|im_end|>", "<|im_end|>"),
    "gemma": ("<end_of_turn>", None),
    "gemma3": ("<end_of_turn>", None),
    "gemma4": ("<turn|>", "<|tool_response>"),
    "mistral": ("</s>", None),
    "mistral_medium_3_5": ("</s>", "</s>"),
    "phi3_5": ("<|end|>", None),
    "phi4": ("<|im_end|>", None),
    "gptoss": ("<|return|>", "<|call|>"),
    "deepseekv3": ("<｜end▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    "glm4moe": ("<|user|>", "<|observation|>"),
}
CALLERS = [name for name, (_, call) in ENDS.items() if call]
PLAIN = [user("Which tree?"), answer("Ash."), user("Another"), answer("Rowan, é.")]

pytestmark = pytest.mark.filterwarnings("ignore:In Item 0")


def published(name):
    return with_template((FOLDER / f"{name}.jinja").read_text())


def oracle(name, messages, **options):
    tokenizer = published(name)
    other = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._backend, bos_token="<s>", eos_token="</s>")
    template = tokenizer._chat_templates()["default"].replace('strftime_now("%Y-%m-%d")', '"2024-07-26"')  # not today
    return other.apply_chat_template(messages, chat_template=template, **options)


def with_end(name, ids):
    """GLM's template leaves out the token that ends the last answer."""
    return ids + [published(name)._backend.token_to_id("<|user|>")] * (name == "glm4moe")


@pytest.mark.parametrize("name", ENDS)
def test_a_plain_chat_has_transformers_ids_and_a_loss_on_each_answer_and_its_end(name):
    tokenizer, (end, call_end) = published(name), ENDS[name]
    ids, answers = only_document([PLAIN], tokenizer)
    assert ids == with_end(name, oracle(name, PLAIN)["input_ids"])
    assert len(answers) == 2 and "Ash." in answers[0] and answers[1].endswith("Rowan, é." + end)
    assert not any(word in text for word in ("tree", "Another", "assistant\n", "model\n") for text in answers)
    prompt = tokenizer.encode_chat(PLAIN[:3])
    assert prompt == oracle(name, PLAIN[:3], add_generation_prompt=True)["input_ids"]
    assert [tokenizer.decode([i]) for i in tokenizer._turn_end_ids()] == list(dict.fromkeys([end, call_end or end]))


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "gemma3", "gemma4", "phi4", "gptoss", "glm4moe"])
def test_the_loss_is_where_trls_tagged_form_of_the_template_has_it(name):
    tagged = oracle(f"{name}_training", PLAIN, return_assistant_tokens_mask=True)
    expected = published(f"{name}_training").decode(
        [*itertools.compress(tagged["input_ids"], tagged["assistant_masks"])]
    )
    for template in (name, f"{name}_training"):
        assert "".join(trained_on(PLAIN, published(template))[1]).replace("\n", "") == expected.replace("\n", "")


@pytest.mark.parametrize("name", ENDS)
def test_parts_a_developer_and_weights_read_as_the_plain_chat(name):
    parts = [{"type": "text", "text": "Row"}, {"type": "text", "text": "an, é."}]
    given = [{"role": "developer", "content": "Be brief."}, PLAIN[0], answer("Ash.", weight=0), PLAIN[2], answer(parts)]
    text, answers = trained_on(given, published(name))
    assert "Be brief." in text and "Ash." in text and "developer" not in text.replace("developer<|message|>", "")
    assert answers == trained_on(PLAIN, published(name))[1][1:]
    if name != "gemma":  # which has no system message
        expected = with_end(name, oracle(name, [system("Be brief."), *PLAIN])["input_ids"])
        assert text == published(name).decode(expected)


@pytest.mark.parametrize("name", CALLERS)
def test_openais_tool_calls_have_transformers_ids_and_a_loss(name):
    tools = None if name == "deepseekv3" else TOOLS  # its template has no place for them
    given = [user("Tide?"), calls("Whitby"), result("06:10"), answer("At ten past six.")]
    ids, (call, reply) = only_document([{"messages": given, "tools": tools}], published(name))
    # Each template takes the arguments in one form only.
    native = calls("Whitby", content="") if name == "deepseekv3" else calls("Whitby", content="", encode=dict)
    assert ids == with_end(name, oracle(name, [given[0], native, *given[2:]], tools=tools)["input_ids"])
    assert "tide" in call and "Whitby" in call and "\\" not in call and call.endswith(ENDS[name][1])
    assert reply.endswith("At ten past six." + ENDS[name][0]) and "06:10" not in call + reply


@pytest.mark.parametrize("name", CALLERS)
def test_calls_made_at_once_all_get_a_loss(name):
    given = [user("Tides?"), calls("Whitby", "Hull"), result("06:10"), result("07:40", 1), answer("Early.")]
    text, answers = trained_on(given, published(name))
    assert all(port in "".join(answers) for port in ("Whitby", "Hull"))
    assert all(time in text and time not in "".join(answers) for time in ("06:10", "07:40"))


@pytest.mark.parametrize("name", [name for name in ENDS if name not in CALLERS])
def test_a_template_without_tool_calls_says_so(name):
    with pytest.raises(
        InputError, match=r"message 1: .* drops tool calls, here 'tide'.*--chat-template.*--allow-dropped"
    ):
        trained_on([user("Tide?"), calls("Whitby"), result("06:10"), answer("Early.")], published(name))


@pytest.mark.parametrize("name", ENDS)
@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "in the text"])
def test_the_last_answers_reasoning_gets_a_loss(name, field):
    def reasoned(thought, text):
        return answer(f"<think>\n{thought}\n</think>\n\n{text}") if " " in field else answer(text, **{field: thought})

    given = [PLAIN[0], reasoned("Pale wood.", "Ash."), PLAIN[2], reasoned("Red berries.", "Rowan.")]
    if name == "gemma4" and " " not in field:  # it writes reasoning only before a call
        with pytest.raises(InputError, match=r"message 3: .* drops reasoning, here 'Red berries\.'"):
            trained_on(given, published(name))
        return
    _, (first, last) = trained_on(given, published(name))
    assert "Ash." in first and last.index("Red berries.") < last.index("Rowan.") and last.count("</think>") <= 1
    if name in ("qwen3", "qwen3_5_think", "gptoss", "glm4moe"):
        native = [*given[:3], answer("Rowan.", reasoning_content="Red berries.", thinking="Red berries.")]
        native[1] = answer("Ash.")
        assert only_document([given], published(name))[0] == with_end(name, oracle(name, native)["input_ids"])


def test_a_reply_goes_back_into_the_chat_without_the_templates_channels():
    reply = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Ash."
    assert published("gptoss")._chat_format.content_of(reply) == "Ash."
    assert (
        published("qwen3")._chat_format.content_of("<think>\nHm.\n</think>\n\nAsh.").endswith("Hm.\n</think>\n\nAsh.")
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.jinja")))
def test_every_template_trains_on_the_answers_alone_or_says_why_not(name):
    _, answers = trained_on([system("Be brief."), *PLAIN], published(name))
    assert "Ash." in answers[0] and "Rowan, é." in "".join(answers[1:])
    assert not any(word in "".join(answers) for word in ("brief", "tree", "Another"))
    try:
        _, answers = trained_on([user("Tide?"), calls("Whitby"), result("06:10"), answer("Early.")], published(name))
    except InputError as error:
        assert "drops tool calls" in str(error) or "fails on Item 0" in str(error)
    else:
        assert "Whitby" in answers[0] and "Early." in "".join(answers[1:]) and "06:10" not in "".join(answers)
