"""One form for a message, out of OpenAI's, ShareGPT's and transformers'."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from zoo._data.read.records import Chat
from zoo._data.read.rows import REASONING, plain
from zoo._errors import InputError

ROLES = ("system", "user", "assistant", "tool")
# Put inside </think>, this noncharacter hides the tag from a template. It is taken out of the rendered text.
SHIELD = "\ufdd4"

_ASSISTANTS = ("gpt", "bot", "model", "chatgpt", "bing", "bard", "ai")
_SPEAKERS = {"human": "user", "prompter": "user"} | dict.fromkeys(_ASSISTANTS, "assistant")
_CALLERS = ("function_call", "function-call", "tool_call")  # ShareGPT's roles for a turn that is a call, in JSON
_KEYS = {"from": "role", "value": "content"}  # ShareGPT's
_WEIGHTS = ("weight", "train", "training", "loss")
_KNOWN = {"role", "content", "tool_calls", "function_call", "refusal", *_KEYS, *_WEIGHTS, *REASONING}
_ARGUMENTS = ("parameters", "args", "input")  # as Llama, LangChain and Anthropic call them
_A_CALL = 'one is JSON like {"name": "f", "arguments": {"x": 1}}.'
_NAME = re.compile(r"\w[\w .:/-]*")  # of a tool; unlike JSON that was cut short
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
# Models whose prompt ends in <think> write only the closing tag.
_THOUGHT = re.compile(rf"(\s*<think>|(?!.*<think>)(?=.*\n<{SHIELD}?/think>))(.*?)(<{SHIELD}?/think>)(.*)", re.DOTALL)


@dataclass(frozen=True)
class Message:
    number: int  # its place in the record, for errors
    role: str
    content: Any = ""  # text; a tool's result may be any JSON value
    reasoning: str = ""
    calls: tuple[dict[str, Any], ...] = ()
    trained: bool = False
    others: dict[str, Any] = field(default_factory=dict)  # such as `name` and `tool_call_id`
    in_parts: bool = False  # whether the template is given the content as a list of parts
    was_result: bool = False  # a tool's result that a repair gave to the user

    def for_template(self) -> dict[str, Any]:
        content = self.content
        if self.in_parts:
            thought = [{"type": "thinking", "thinking": self.reasoning}] * bool(self.reasoning)
            content = thought + [{"type": "text", "text": content}] * bool(content)
        fields = {"role": self.role, "content": content} | self.others
        fields |= dict.fromkeys(REASONING, self.reasoning) if self.reasoning and not self.in_parts else {}
        return fields | ({"tool_calls": list(self.calls)} if self.calls else {})


class Conversation(NamedTuple):
    messages: list[Message]
    variables: dict[str, Any]  # for the template, such as `tools`

    def current_turn(self) -> int:
        """The index of the first message after the user's last."""
        asked = (i + 1 for i, each in enumerate(self.messages) if each.role == "user" and not each.was_result)
        return max(asked, default=0)


def conversation_of(chat: Chat, where: str) -> Conversation:
    messages = [_message(given, number, f"{where}, message {number}") for number, given in enumerate(chat.messages)]
    messages[: chat.prompt] = [replace(message, trained=False) for message in messages[: chat.prompt]]
    # The row's system prompt is a default, which a chat's own overrides.
    if chat.system and messages[0].role not in ("system", "developer"):
        messages.insert(0, Message(0, "system", chat.system))
    tools = {"tools": _tools(chat.variables["tools"], where)} if "tools" in chat.variables else {}
    return Conversation(messages, chat.variables | tools)


def _tools(given: Any, where: str) -> list[Any]:
    tools = list(map(_decoded, given)) if isinstance(given, list) else [given]
    if not all(isinstance(tool, dict) or (isinstance(tool, str) and _NAME.fullmatch(tool)) for tool in tools):
        raise InputError(
            f'{where} has the tools {given!r:.80}, but each is JSON like {{"name": "f", "parameters": {{}}}}.'
        )
    return tools


def split_thought(text: str) -> tuple[str, ...] | None:
    """(opening tag, reasoning, closing tag, answer), if the text starts with reasoning."""
    found = _THOUGHT.fullmatch(text) if "/think>" in text else None
    return found.groups() if found else None


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The object with `name` and `arguments`, which OpenAI nests and others do not. Likewise for a tool."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def with_function(call: dict[str, Any], **fields: Any) -> dict[str, Any]:
    function = function_of(call)
    return call | fields if function is call else call | {"function": function | fields}


def _message(given: Any, number: int, where: str) -> Message:
    items = given.items() if isinstance(given, Mapping) else ()
    fields = {plain(key) if plain(key) in _KNOWN else key: value for key, value in items if value is not None}
    for old, new in _KEYS.items():
        if old in fields and new not in fields:
            fields[new] = fields.pop(old)
    role = fields.pop("role", None)
    has_content = fields.keys() & {"content", "tool_calls", "function_call", "refusal", *REASONING}
    # Null content is empty where that can be meant, as for a tool that returned nothing.
    may_be_null = plain(role) in ("system", "developer", "tool") or any(map(names_calls, fields))
    if not isinstance(role, str) or not (has_content or (may_be_null and "content" in given)):
        raise InputError(f'{where} is {given!r:.60}, but a message is like {{"role": "user", "content": "Hello"}}.')
    role, content, refusal = plain(role), fields.pop("content", ""), fields.pop("refusal", "")
    role, content = _SPEAKERS.get(role, role), content or refusal or content
    calls = _calls(fields.pop("tool_calls", ()), where) + _calls(fields.pop("function_call", ()), where)
    if role in _CALLERS:
        *before, call = (split_thought(content) if isinstance(content, str) else None) or [content]
        role, content, calls = "assistant", "".join(before), calls + _calls(call, where)
    thoughts = [fields.pop(name) for name in REASONING if not isinstance(fields.get(name, False), bool)]
    if role in ("system", "developer", "user", "assistant") or _is_parts(content):
        content, thought = _text(content, where)
        thoughts.append(thought)
    if len(thoughts := list(dict.fromkeys(_text(each, where)[0] for each in thoughts if each))) > 1:
        raise InputError(f"{where} has two different texts as its reasoning. Keep one.")
    weights = [_decoded(fields.pop(name)) for name in _WEIGHTS if name in fields]  # "0" and "false" too
    if role == "assistant" and (odd := [weight for weight in weights if weight not in (0, 1)]):
        raise InputError(f"{where} has the weight {odd[0]!r:.40}. Give 1 for a loss on it, or 0 for none.")
    return Message(number, role, content, "".join(thoughts), calls, role == "assistant" and all(weights), fields)


def _is_parts(content: Any) -> bool:
    kinds = (*_TEXT_PARTS, "image", "image_url")
    return isinstance(content, list) and any(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _text(content: Any, where: str) -> tuple[str, str]:
    """The text and the reasoning of a string, or of a list of parts."""
    if type(content) in (str, int):
        return str(content), ""
    if not isinstance(content, list | dict):
        raise InputError(f"{where} has the content {content!r:.40}, which is not text. Put it in quotes.")
    texts, thoughts = list[str](), list[str]()
    for part in content if isinstance(content, list) else [content]:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type") or "text"
        said = next((part[key] for key in (str(kind), "text", "content") if isinstance(part.get(key), str)), None)
        if said is None or kind not in (*_TEXT_PARTS, *REASONING):
            raise InputError(
                f"{where} has a part of type {kind!r:.40}, {part!r:.80}. Only text and reasoning can be trained on. "
                "Remove it, or the chat; tool calls go in the message's tool_calls."
            )
        (thoughts if kind in REASONING else texts).append(said)
    return "".join(texts), "".join(thoughts)


def _calls(given: Any, where: str) -> tuple[dict[str, Any], ...]:
    """Each with its arguments as an object, where they are one in a string."""
    calls = (given and _decoded(given)) or ()
    calls = list(map(_decoded, calls)) if isinstance(calls, list | tuple) else [calls]
    if not all(isinstance(call, dict) for call in calls):
        raise InputError(f"{where} has the tool call {given!r:.80}, but {_A_CALL}")
    # A table gives every message the fields that any has, as nulls.
    return tuple(
        _call(call, where) for call in calls if function_of(call).get("name", 1) or any(function_of(call).values())
    )


def _call(call: dict[str, Any], where: str) -> dict[str, Any]:
    function = function_of(call)
    if function.get("arguments") is None:
        if key := next((key for key in _ARGUMENTS if function.get(key) is not None), None):
            renamed = {name: x for name, x in function.items() if name not in (key, "type")} | {
                "arguments": function[key]
            }
            call = renamed if function is call else call | {"function": renamed}
        elif any(isinstance(x, dict | list) and x for x in function.values()):
            raise InputError(f"{where} has the tool call {call!r:.80}, but {_A_CALL}")
    if isinstance(text := function_of(call).get("arguments"), str):
        arguments = _decoded(text) if text.strip() else {}
        return with_function(call, arguments=arguments if isinstance(arguments, dict) else text)
    return call


def names_calls(field: Any) -> bool:
    """Whether a field that only some templates know holds tool calls, as OLMo's `function_calls` does."""
    return plain(field).endswith("calls")


def _decoded(value: Any) -> Any:
    """What a string holds as JSON, however often it was encoded."""
    try:
        while isinstance(value, str):
            value = json.loads(value)
    except ValueError:
        pass
    return value
