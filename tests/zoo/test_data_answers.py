"""Pairs, chats and labels: transformers' ids, and a loss on the answers only."""

import itertools
import json

import datasets
import pytest
import torch
import transformers

import zoo
from parallel import Buckets
from tests.zoo.chats import INSTRUCT, only_document
from tests.zoo.corpora import load_corpus
from zoo._data.read import limits
from zoo._errors import InputError

BYTES = zoo.Tokenizer.bytes()


def chat(*contents, system=None):
    turns = zip(itertools.cycle(["user", "assistant"]), contents)
    return [{"role": role, "content": text} for role, text in [*[("system", system)] * bool(system), *turns]]


CHAT = chat("Say assistant: é?", "assistant", "Again", " Once more, 日本.\n")


@pytest.fixture(scope="module")
def instruct():
    return zoo.load_tokenizer(INSTRUCT)


@pytest.fixture(scope="module")
def oracle():
    return transformers.AutoTokenizer.from_pretrained(INSTRUCT)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Makes a tokenizer of bytes and a few special tokens with a given template, and transformers' form of it."""
    folder = tmp_path_factory.mktemp("tokenizer")
    BYTES.save(folder)
    other = transformers.AutoTokenizer.from_pretrained(folder, split_special_tokens=False)
    other.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": ["<turn>", "<end>", "<call>"]})

    def make(template):
        other.chat_template = template
        other.save_pretrained(folder)
        return zoo.Tokenizer._from_folder(folder), other

    return make


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_a_real_template_gives_the_ids_of_transformers(instruct, oracle, system):
    messages = chat("What is 2+2?", "It is 4.", "And in French, é?", "Quatre 🙂", "Thanks", system=system)
    ids, answers = only_document([{"messages": messages}], instruct)
    assert ids == oracle.apply_chat_template(messages)["input_ids"]
    assert ("named SmolLM" in instruct.decode(ids)) == (system is None)
    assert answers == ["It is 4.<|im_end|>", "Quatre 🙂<|im_end|>"]


@pytest.mark.parametrize(
    ("prompt", "completion", "answer"),
    [("Capital:", " Paris", " Paris"), ("Capital: ", "Paris", " Paris"), ("🙂", "é", "é"), (None, "A cat", " cat")],
)
def test_a_pair_is_tokenized_as_one_text(instruct, oracle, prompt, completion, answer):
    ids, answers = only_document([{"Prompt": prompt, "completion": completion}], instruct)
    assert ids == [*oracle((prompt or "") + completion).input_ids, oracle.eos_token_id]
    assert answers == [answer + "<|im_end|>"]


HEADER = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
PLAIN = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
KEPT, TRIMMED = ["assistant<end>", " Once more, 日本.\n<end>"], ["assistant<end>", "Once more, 日本.<end>"]
TEMPLATES = {
    "default system prompt": ("{{ bos_token }}<turn>system\nHelp.<end>\n" + PLAIN + HEADER, KEPT),
    "no generation prompt": (PLAIN, KEPT),
    "a header always": (PLAIN + "<turn>assistant\n", KEPT),
    "trims": (PLAIN.replace("m.content", "m.content | trim") + HEADER, TRIMMED),
    "escapes": (
        PLAIN.replace("m.content", "m.content | tojson") + HEADER,
        ['"assistant"<end>', '" Once more, 日本.\\n"<end>'],
    ),
    "ends the text": (PLAIN + HEADER.replace("{% endif", "{% else %}{{ eos_token }}{% endif"), KEPT),
    "brackets, with a note in the last question": (
        "{% for m in messages %}{% if m.role == 'user' %}[Q]{{ 'Note. ' if loop.revindex <= 2 }}{{ m.content }}[/Q]"
        "{% else %}{{ m.content.strip() }} {{ eos_token }}{% endif %}{% endfor %}",
        ["assistant <|endoftext|>", "Once more, 日本. <|endoftext|>"],
    ),
    "no special tokens": (
        "{% for m in messages %}{{ m.role | upper }}: {{ m.content | trim + '\\n\\n' }}{% endfor %}",
        ["assistant\n\n", "Once more, 日本.\n\n"],
    ),
    "keeps count": (
        "{% set n = namespace(of=0) %}{% for m in messages %}{% set n.of = n.of + 2 * 1 %}{{ dict(n=n.of) | tojson }}"
        "{{ m['content'] }}<end>{% endfor %}",
        KEPT,
    ),
    "generation tags": (
        "{% for m in messages %}\n  {% if m.role == 'assistant' %}\n    {%- generation %}[{{ m.content | trim }}]"
        "{% endgeneration %}<end>{% continue %}{% endif %}{{ m.content }}{% endfor %}",
        ["[assistant]", "[Once more, 日本.]"],
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_of_other_styles(small, name):
    template, expected = TEMPLATES[name]
    tokenizer, other = small(template)
    ids, answers = only_document([CHAT], tokenizer)
    assert (ids, answers) == (other.apply_chat_template(CHAT)["input_ids"], expected)
    if name == "generation tags":
        masks = other.apply_chat_template(CHAT, return_assistant_tokens_mask=True)["assistant_masks"]
        assert tokenizer.decode(list(itertools.compress(ids, masks))) == "".join(answers)
    _, answers = only_document([{"prompt": CHAT[:3], "completion": CHAT[3:]}], tokenizer)
    assert answers == expected[1:]


def test_a_template_that_drops_the_reasoning_of_earlier_turns(small):
    tokenizer, other = small(
        "{% for m in messages %}<turn>{{ m.role }}\n{% set parts = m.content.split('</think>') %}"
        "{% if m.role == 'assistant' and loop.last %}<think>{{ parts[0][7:] if parts[1:] }}</think>{% endif %}"
        "{{ parts[-1] }}<end>\n{% endfor %}" + HEADER
    )
    for first, last, expected in [
        ("<think>x</think>A", "<think>y</think>B", "<think>y</think>B<end>"),
        ("A", "B", "<think></think>B<end>"),
    ]:
        messages = chat("a", first, "b", last)
        ids = other.apply_chat_template(messages)["input_ids"]
        assert only_document([messages], tokenizer) == (ids, ["A<end>", expected])


def test_tool_calls_get_a_loss_and_their_results_none(small):
    tokenizer, other = small(
        "{{ tools | tojson }}{{ mood }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}{{ m.tool_calls | tojson }}<call>{% else %}<end>{% endif %}\n\n{% endfor %}" + HEADER
    )
    call, tools = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}, [{"name": "f", "of": "<é>"}]
    messages = [*chat("Q"), call, {"role": "tool", "content": "7"}, {"role": "assistant", "content": "Seven"}]
    row = {"messages": messages, "tools": json.dumps(tools), "chat_template_kwargs": {"mood": "calm"}}
    ids, answers = only_document(datasets.Dataset.from_list([row]), tokenizer)
    assert ids == other.apply_chat_template(messages, tools=tools, mood="calm")["input_ids"]
    assert answers == ['[{"name": "f"}]<call>', "Seven<end>"]
    call["tool_calls"].append({"of": None})  # in JSON that is data, and in Arrow an absent key
    assert only_document([row], tokenizer)[1][0] == '[{"name": "f"}, {"of": null}]<call>'
    assert only_document(datasets.Dataset.from_list([row]), tokenizer)[1][0] == '[{"name": "f"}, {}]<call>'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ cycler.__init__.__globals__.os.mkdir('FOLDER') }}", "unsafe"),
        ("{{ messages.__class__ }}", r"unsafe.*list\.__class__"),
        ("{{ '{0.__class__}'.format(messages) }}", "unsafe"),
        ("{{ namespace(__html__=1) }}", "unsafe.*__html__"),
        ("{% set n = namespace() %}{% set n.__html__ = 1 %}", "unsafe.*__html__"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'FOLDER' %}", "fails on Item 0.*no loader"),
        ("{{ 'a' * 10**9 }}", "too large"),
        ("{{ 9**999999 }}", "too large"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "too many steps"),
        ("{% for a in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", "over the limit"),
        ("{{ raise_exception('Roles must alternate') }}", "fails on Item 0 of the list: Roles must alternate"),
        ("{% for m in messages %}", "damaged"),
        ("{{ messages[0].content }}", "Cannot tell where .* generation"),
    ],
)
def test_a_hostile_or_broken_template_is_refused(template, message, tmp_path):
    files = BYTES._files | {"chat_template.jinja": template.replace("FOLDER", str(tmp_path / "made")).encode()}
    with pytest.raises(InputError, match=message):
        zoo.batches([CHAT], zoo.Tokenizer(files, "a test"), Buckets([64]))
    assert not (tmp_path / "made").exists()


def test_every_form_of_a_chat_is_the_same_and_the_cache_follows_the_template(small, tmp_path):
    tokenizer, _ = small(PLAIN)
    messages = chat("Q", "A", system="S")
    shared = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "Q", "Messages": messages}))
    (tmp_path / "b.json").write_text(json.dumps([{"system": "S", "conversations": shared}]))
    (tmp_path / "c.csv").write_text('messages\n"' + json.dumps(messages).replace('"', '""') + '"')
    datasets.Dataset.from_list([{"id": "x", "dialog": messages}]).to_parquet(tmp_path / "d.parquet")
    expected = only_document([messages], tokenizer)
    for path in sorted(tmp_path.iterdir()) * 2:
        assert only_document(path, tokenizer) == expected
    assert only_document(tmp_path / "a.jsonl", small(PLAIN.replace("<end>", "<call>"))[0])[1] == ["A<call>"]


def test_labels_and_named_pairs():
    ids = list(b"Q: A")
    for row in [{"labels": [-100] * 3 + ids[3:]}, {"completion_mask": [0, 0, 0, 1]}]:
        assert only_document([{"input_ids": ids} | row], BYTES) == ([*ids, 256], ["A<|endoftext|>"])
    row = {"input_ids": ids, "labels": [*ids[:3], -100]}
    assert only_document([row], BYTES)[1] == [": "]
    assert only_document([row], BYTES, text_column="input_ids")[1] == [": A<|endoftext|>"]
    options = {"prompt_column": "q", "completion_column": "a"}
    assert only_document([{"Q": "Q: ", "A": "A", "text": "x"}], BYTES, **options)[1] == ["A<|endoftext|>"]


def test_records_without_an_answer_are_counted(small):
    corpus = load_corpus([{"messages": m} for m in (chat("Q"), [], None, chat("Q", "A"))], small(PLAIN)[0])
    assert (corpus.documents, corpus.empty_records, corpus.targets) == (1, 3, 2)
    corpus = load_corpus([{"prompt": "Q", "completion": text} for text in ("", None, "A")], BYTES)
    assert (corpus.documents, corpus.empty_records, corpus.targets) == (1, 2, 2)


def test_bad_chats_and_pairs_are_named(monkeypatch):
    monkeypatch.setattr(limits, "ANSWERED", 100)
    for source, options, message in [
        ([CHAT], {}, "has no chat template.*--chat-template"),
        ([{"messages": [{"speaker": "me"}]}], {}, "message 0 is .*role"),
        ([CHAT * 2501], {}, "over the limit of 10,000"),
        ([{"prompt": "a" * 100, "completion": "b"}], {}, "over the limit of 100"),
        ([{"prompt": 7, "completion": "b"}], {}, "prompt 7"),
        ([{"prompt": "a", "completion": "b", "text": "c"}], {}, "--text-column.*--prompt-column"),
        ([{"q": "a"}], {"prompt_column": "q"}, "go together"),
        ([{"q": "a"}], {"prompt_column": "q", "completion_column": "a"}, "no column 'a'.*--completion-column"),
    ]:
        with pytest.raises(InputError, match=message):
            zoo.batches(source, BYTES, Buckets([64]), **options)


def test_no_answer_is_cut_from_its_prompt_unless_it_must_be():
    pairs = [{"prompt": "q" * 30, "completion": "a" * 9}] * 200
    _, held = load_corpus(pairs, BYTES).split(100)
    assert set(held._lengths) == {40} and held.targets == 10 * held.documents
    for data in (zoo.batches(pairs, BYTES, Buckets([64])), zoo.batches(pairs, BYTES, Buckets([64]), streaming=True)):
        assert {(int((b.segments >= 0).sum()), int((b.targets >= 0).sum())) for b in data} == {(40, 10)}
    with pytest.warns(UserWarning, match="200 of 200 chats or pairs are longer than a row of 32"):
        assert sum(int((b.targets >= 0).sum()) for b in zoo.batches(pairs, BYTES, Buckets([32]))) == 2000


def test_documents_without_a_mask_may_stand_around_those_with_one(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "ab"}\n' * 5000)
    (tmp_path / "b.jsonl").write_text('{"prompt": "cd", "completion": "e"}')
    (tmp_path / "c.jsonl").write_text('{"text": "ab"}\n' * 5000)
    targets = torch.cat([batch.targets.flatten() for batch in zoo.batches(tmp_path, BYTES, Buckets([4096]))])
    assert targets[targets >= 0].bincount()[[*b"abcde", 256]].tolist() == [0, 10_000, 0, 0, 1, 10_001]
