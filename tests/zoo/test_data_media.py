"""Images, video and sound in the data."""

import json
import re

import pytest

from tests.zoo.chats import with_template
from tests.zoo.corpora import load_corpus
from zoo._data.read.columns import Columns
from zoo._data.read.sources import open_sources
from zoo._data.tokenize.tokenizer import Tokenizer
from zoo._errors import InputError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PLAIN = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
CHAT = [{"role": "user", "content": "What is this?"}, {"role": "assistant", "content": "A cat."}]
OLLAMA = [CHAT[0] | {"images": ["cat.png"]}, CHAT[1]]


def documents(source, **options):
    return list(open_sources([source], Columns(), **options)[0].read())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": CHAT, "images": ["cat.png"]}, "images in the column 'images'"),
        ({"messages": CHAT, "Image_1": {"bytes": b"PNG", "path": None}}, "images in the column 'Image_1'"),
        ({"prompt": "What?", "completion": "A cat.", "image_url": "cat.png"}, "column 'image_url'"),
        ({"prompt": "Say.", "completion": "Miaow.", "audios": ["cat.wav"]}, "audio in the column 'audios'"),
        ({"text": "<image>\nA cat.", "image": "cat.png"}, "images in the column 'image'"),
        ({"input_ids": [1, 2], "pixel_values": [[0.0, 0.5]]}, "column 'pixel_values'"),
        ({"messages": OLLAMA}, "images in a message's 'images'"),
        ([CHAT[0] | {"content": [{"type": "text", "text": "What?", "image": "cat.png"}]}, CHAT[1]], "'image'"),
        (OLLAMA, "images in a message's 'images'"),
    ],
)
def test_a_document_that_needs_its_media_gets_a_warning_that_names_them(row, message):
    with pytest.warns(UserWarning) as caught:
        load_corpus([row], with_template(PLAIN))
    assert any(re.search(f"{message}.*emove the records", str(x.message)) for x in caught)


def test_a_part_without_text_is_refused():
    with pytest.raises(InputError, match="Only text and reasoning can be trained on"):
        load_corpus([[CHAT[0] | {"content": [{"video": "cat.mp4"}, {"text": "What?"}]}, CHAT[1]]], with_template(PLAIN))


@pytest.mark.parametrize("nothing", [None, "", [], [None], "[]", float("nan"), False, {"bytes": None, "path": None}])
def test_an_empty_column_is_no_image(nothing):
    assert not documents([{"messages": CHAT, "images": nothing}])[0].value.notes


def test_the_first_record_with_an_image_is_named(tmp_path):
    rows = [{"messages": CHAT}] * 1500 + [{"messages": CHAT, "image": "cat.png"}]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.warns(UserWarning, match=r"line 1,?501.*'image'"):
        load_corpus(tmp_path / "chats.jsonl", with_template(PLAIN))


def test_plain_text_stands_without_its_picture():
    rows = [{"text": "An article.", "image": "cat.png"}] * 2
    with pytest.warns(UserWarning, match="images in the column 'image', and only its text") as caught:
        assert [record.value for record in documents(rows)] == ["An article."] * 2
    assert len(caught) == 1
    load_corpus(rows, Tokenizer.bytes(), text_column="text")
    assert documents([{"image": "A column of that name, but text."}])
