"""Messages, tokenizers with a given template, and what a chat is trained on."""

import functools
import itertools
import json
import re

import tokenizers

import zoo
from parallel import Buckets

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A harbour"}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High water", "parameters": PORT}}]
_SPECIAL = re.compile(
    r'<\|[\w/"]+\|?>|<\w+\|>|<｜end▁of▁sentence｜>|<(?:start|end)_of_\w+>|\[/?(?:INST|TOOL_\w+|ARGS)\]'
)


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calls(*ports, content=None, encode=json.dumps):
    """As in OpenAI's files, unless `encode` leaves the arguments an object."""
    each = [{"name": "tide", "arguments": encode({"port": port})} for port in ports]
    return answer(
        content, tool_calls=[{"id": f"call_{i}", "type": "function", "function": f} for i, f in enumerate(each)]
    )


def result(content, number=0):
    return {"role": "tool", "tool_call_id": f"call_{number}", "content": content}


@functools.cache
def with_template(template):
    """Bytes, with a special token for each that the template spells, and a leading <s>."""
    backend = tokenizers.Tokenizer.from_str(zoo.Tokenizer.bytes()._backend.to_str())
    backend.add_special_tokens(["<s>", "</s>", *sorted(set(_SPECIAL.findall(template or "")))])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config)}
    files |= {"chat_template.jinja": template} if template else {}
    return zoo.Tokenizer({name: text.encode() for name, text in files.items()}, "a test")


def only_document(source, tokenizer, **options):
    """Its ids, and the text of each run of targets."""
    (batch,) = zoo.batches(source, tokenizer, Buckets([4096]), **options)
    ids, targets = (x[batch.segments == 0].tolist() for x in (batch.tokens, batch.targets))
    assert all(target in (-100, following) for target, following in zip(targets, [*ids[1:], None], strict=True))
    runs = itertools.groupby(targets, key=lambda target: target != -100)
    return ids, [tokenizer.decode(list(run)) for counted, run in runs if counted]


def trained_on(row, tokenizer, **options):
    """The whole text of a row or a list of messages, and each run of targets."""
    ids, answers = only_document([row], tokenizer, **options)
    return tokenizer.decode(ids), answers
