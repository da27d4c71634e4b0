"""Documents that take more than one value of a row: ids with labels, pairs and chats."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from zoo._data.read import limits
from zoo._data.read.records import Chat, Labelled, Pair, check_text, document
from zoo._errors import InputError
from zoo._models.batch import NO_TARGET

REASONING = ("reasoning_content", "thinking", "reasoning")  # the names of that field, in data and in templates
MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
NUMBER = re.compile(r"[-+\d\s.,:/%eE]*|true|false|nan|n/?a|null|none", re.IGNORECASE)  # a CSV cell that is no text
_SPEAKER = r"""["'](role|from)["']\s*:\s*["']"""
_USUAL_SPEAKER = re.compile(rf"""{_SPEAKER}(system|user|human|assistant|gpt)["']""", re.IGNORECASE)
_ANY_SPEAKER, _CONTENT = re.compile(_SPEAKER), re.compile(r"""["'](content|value|tool_calls)["']\s*:""")
_BESIDE_A_CHAT = ("chat_template_kwargs", "tools", "system")


def plain(name: Any) -> str:
    return str(name).strip().lower()


def is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def token_ids(row: Mapping[str, Any], value: Any, where: str, ignore_labels: bool) -> np.ndarray | Labelled | None:
    """The ids without the padding that `attention_mask` marks, and which of them get no loss."""
    ids = document(parsed(value, "input_ids", where), f"{where}, column 'input_ids'")
    if not isinstance(ids, np.ndarray):
        return None

    def beside(name: str, default: Any) -> np.ndarray:
        values = parsed(cell(row, name), name, where)
        # A single label is a class, not targets.
        if values is None or (name == "labels" and not isinstance(values, list)):
            return np.broadcast_to(default, ids.shape)
        if not isinstance(values, list) or len(values) != len(ids) or not set(map(type, values)) <= {int, bool}:
            raise InputError(f"{where}: {name} must be a list of integers as long as input_ids ({len(ids)}).")
        return np.array(values)

    kept = beside("attention_mask", 1) != 0
    if ignore_labels:
        return ids[kept]
    labels = beside("labels", ids)
    if ((labels != ids) & (labels != NO_TARGET))[kept].any():
        raise InputError(
            f"{where}: labels differ from input_ids. Each label must be its own token's id, unshifted, or {NO_TARGET} "
            "for no loss. To ignore them and train on every token, pass --text-column input_ids."
        )
    ignored = (labels == NO_TARGET) | (beside("completion_mask", 1) == 0) | (beside("assistant_masks", 1) == 0)
    return Labelled(ids[kept], ignored[kept]) if ignored[kept][1:].any() else ids[kept]


def pair_of(row: Mapping[str, Any], prompt: Any, completion: Any, where: str) -> Pair | Chat | None:
    """A prompt and its completion: two texts, or two lists of messages."""
    prompt, completion = ([each] if isinstance(each, Mapping) else each for each in (prompt, completion))
    if not is_chat(completion) and document(completion, f"{where}, the completion") is None:
        return None
    if is_chat(prompt) or is_chat(completion):
        asked = list(prompt) if is_chat(prompt) else [{"role": "user", "content": prompt}]
        answer = list(completion) if is_chat(completion) else [{"role": "assistant", "content": completion}]
        chat = chat_of(row, asked + answer, where)
        return chat and replace(chat, prompt=len(asked))
    prompt = "" if prompt is None else prompt
    if not isinstance(prompt, str) or not isinstance(completion, str):
        raise InputError(
            f"{where} has the prompt {prompt!r:.40} and the completion {completion!r:.40}. "
            "Each must be a string or a list of messages."
        )
    return Pair(check_text(prompt, where), completion)


def chat_of(row: Mapping[str, Any], value: Any, where: str) -> Chat | None:
    """The messages, with the row's system prompt, tools and options."""
    value = parsed(value, "messages", where)
    if not value:
        return None
    if len(value) > limits.MESSAGES:
        raise InputError(f"{where} has {len(value):,} messages, over the limit of {limits.MESSAGES:,}. Split the chat.")
    options, tools, system = (None if is_blank(x := cell(row, name)) else x for name in _BESIDE_A_CHAT)
    options, tools = parsed(options, "chat_template_kwargs", where) or {}, parsed(tools, "tools", where)
    if not isinstance(options, Mapping):
        raise InputError(f'{where}: chat_template_kwargs must be an object, such as {{"enable_thinking": false}}.')
    try:
        variables = _json_only({**options, "tools": tools} if tools else options)
        return Chat(_json_only(list(value)), variables, system=system if isinstance(system, str) else "")
    except RecursionError:
        raise InputError(f"{where} is nested too deeply for a chat. Mend the record or remove it.") from None


def _json_only(value: Any) -> Any:
    """A copy with only JSON's types, as a template could call any method of another object."""
    if isinstance(value, Mapping):
        return {str(key): _json_only(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_only(item) for item in value]
    return value if value is None or type(value) in (str, int, float, bool) else str(value)


def cell(row: Mapping[str, Any], wanted: str) -> Any:
    """The value in the column of that name, in any letter case."""
    return next((value for name, value in row.items() if plain(name) == wanted), None)


def is_blank(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, str) and not value.strip()) or (type(value) is float and value != value)


def messages_in(value: Any, column: str, where: str) -> Any:
    """CSV holds a list of messages as JSON in a string."""
    is_listed = isinstance(value, str) and MESSAGES.match(value) and has_message(value)
    return parsed(value, column, where) if is_listed else value


def has_message(text: str) -> bool:
    """An answer may be JSON too, such as {"from": "Oslo", "to": "Rome"}."""
    return bool(_USUAL_SPEAKER.search(text) or (_ANY_SPEAKER.search(text) and _CONTENT.search(text)))


def parsed(value: Any, name: str, where: str) -> Any:
    """`value` as a list, if it came as a tensor or, as in CSV, as JSON in a string."""
    if isinstance(value, np.ndarray | Tensor):
        return value.tolist()
    if not isinstance(value, str):
        return list(value) if isinstance(value, tuple) else value
    limits.check_json(value, 0, where)
    try:
        result = json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        result = value
    if isinstance(result, str) and name != "labels":
        raise InputError(f"{where}: {name} is the string {value!r:.60}, not a list. Write it as JSON, as in [1, 2].")
    return result
