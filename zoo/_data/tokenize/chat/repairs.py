"""Other ways to say the same chat, for a template that refuses it or drops a part of it."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from zoo._data.tokenize.chat.messages import (
    SHIELD,
    Conversation,
    Message,
    function_of,
    split_thought,
    with_function,
)

_RESULTS = ("observation", "function", "function_response", "function-response", "tool_response", "ipython")
_TAGGED = re.compile(r"\s*<tool_response>\s*(.*?)\s*</tool_response>\s*", re.DOTALL)
_STANDARD = {"developer": "system"} | dict.fromkeys(_RESULTS, "tool")


class Repair(NamedTuple):
    apply: Callable[[Conversation], Conversation]
    note: str = ""  # for the user, if it changes more than the form


def fitted(chat: Conversation, words: set[str], to_field: bool) -> Conversation:
    """With standard roles for those that the template's `words` lack, and perhaps the reasoning in its own field."""

    writes_tags = any("<tool_response>" in word for word in words)

    def fit(message: Message) -> Message:
        # "function" is also the name of a field.
        if message.role in _STANDARD and (message.role not in words or message.role == "function"):
            message = replace(message, role=_STANDARD[message.role])
        if message.role == "tool" and writes_tags and (tagged := _TAGGED.fullmatch(_as_text(message.content))):
            message = replace(message, content=tagged[1])  # Hermes' data has the tags that Qwen's template adds
        parts = split_thought(message.content) if to_field and message.role == "assistant" else None
        if parts and message.reasoning.strip() in ("", parts[1].strip()):
            return replace(message, reasoning=parts[1].strip(), content=parts[3].lstrip("\n"))
        return message

    chat = _each(fit)(chat)
    return chat if "tool_call_id" in words else _results_in_order(chat)


def _results_in_order(chat: Conversation) -> Conversation:
    """Where no ids are written, only the order tells which call a result answers."""
    messages = list(chat.messages)
    for turn, message in enumerate(chat.messages):
        if len(message.calls) > 1 and (results := _results(chat.messages, turn)):
            messages[turn + 1 : turn + 1 + len(results)] = results
    return chat._replace(messages=messages)


def _each(change: Callable[[Message], Message]) -> Callable[[Conversation], Conversation]:
    return lambda chat: chat._replace(messages=list(map(change, chat.messages)))


def _each_call(change: Callable[[dict[str, Any]], dict[str, Any]]) -> Callable[[Conversation], Conversation]:
    return _each(
        lambda message: replace(message, calls=tuple(map(change, message.calls))) if message.calls else message
    )


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _joined(*texts: Any) -> str:
    return "\n\n".join(_as_text(text) for text in texts if text)


def _nested(call: Any) -> Any:
    """A call or a tool, in OpenAI's form."""
    if not isinstance(call, dict):
        return call
    if function_of(call) is not call:
        return {"type": "function"} | call
    outer = {key: call[key] for key in ("id", "type") if key in call}
    return {"type": "function"} | outer | {"function": {key: call[key] for key in call if key not in outer}}


def _nested_call(call: dict[str, Any]) -> dict[str, Any]:
    function = function_of(call)
    return with_function(_nested(call), arguments=function.get("arguments") or {})


def _nested_tools(chat: Conversation) -> Conversation:
    if not isinstance(tools := chat.variables.get("tools"), list):
        return chat
    return chat._replace(variables=chat.variables | {"tools": list(map(_nested, tools))})


def _results(messages: list[Message], turn: int) -> list[Message] | None:
    """The results of a message's calls, in the calls' order, if each has one."""
    calls = messages[turn].calls
    results = list(itertools.takewhile(lambda each: each.role == "tool", messages[turn + 1 : turn + 2 + len(calls)]))
    if len(results) != len(calls):
        return None
    by_id = {str(result.others.get("tool_call_id")): result for result in results}
    ids = [str(call.get("id")) for call in calls]
    return [by_id[each] for each in ids] if sorted(ids) == sorted(by_id) else results


def _short_ids(chat: Conversation) -> Conversation:
    """Mistral's templates demand ids of nine letters or digits."""
    messages = list(chat.messages)
    for turn, message in enumerate(chat.messages):
        if message.calls:
            seeds = (json.dumps([turn, i, call]).encode() for i, call in enumerate(message.calls))
            ids = [hashlib.sha256(seed).hexdigest()[:9] for seed in seeds]
            calls = tuple(call | {"id": each} for call, each in zip(message.calls, ids, strict=True))
            for i, result in enumerate(_results(messages, turn) or []):
                messages[turn + 1 + i] = replace(result, others=result.others | {"tool_call_id": ids[i]})
            messages[turn] = replace(message, calls=calls)
    return chat._replace(messages=messages)


def _one_call_a_turn(chat: Conversation) -> Conversation:
    messages, turn = [], 0
    while turn < len(chat.messages):
        message = chat.messages[turn]
        results = _results(chat.messages, turn) or [] if len(message.calls) > 1 else []
        messages += [message] * (not results)
        for call, result in zip(message.calls, results, strict=False):
            messages += [replace(message, calls=(call,)), result]
            message = replace(message, content="", reasoning="")
        turn += 1 + len(results)
    return chat._replace(messages=messages)


def _system_in_question(keep_first: bool) -> Callable[[Conversation], Conversation]:
    def repair(chat: Conversation) -> Conversation:
        messages: list[Message] = []
        for turn, message in reversed(list(enumerate(chat.messages))):
            is_system = message.role in ("system", "developer") and not (keep_first and turn == 0)
            if is_system and messages and messages[-1].role == "user":
                messages[-1] = replace(messages[-1], content=_joined(message.content, messages[-1].content))
            else:
                messages.append(message)
        return chat._replace(messages=messages[::-1])

    return repair


def _alternating(chat: Conversation) -> Conversation:
    messages = chat.messages[:1]
    for message in chat.messages[1:]:
        last = messages[-1]
        in_order = not message.reasoning and not (last.calls and message.content)
        if (last.role, last.trained) == (message.role, message.trained) and message.role != "tool" and in_order:
            content = _joined(last.content, message.content)
            messages[-1] = replace(last, content=content, calls=last.calls + message.calls)
        else:
            messages.append(message)
    return chat._replace(messages=messages)


def _result_as_question(message: Message) -> Message:
    if message.role != "tool":
        return message
    return replace(message, role="user", content=_as_text(message.content), was_result=True)


def thought_in_text(message: Message) -> Message:
    thought = f"<think>\n{message.reasoning.strip()}\n</think>\n\n" * bool(message.reasoning)
    return replace(message, content=thought + message.content, reasoning="")


def _reasoning_in_text(chat: Conversation) -> Conversation:
    """In the current turn, with the closing tag hidden, since DeepSeek-R1's template cuts the text there."""
    messages = list(chat.messages)
    for turn in range(chat.current_turn(), len(messages)):
        if (message := messages[turn]).role == "assistant":
            messages[turn] = _shielded(thought_in_text(message))
    return chat._replace(messages=messages)


def _shielded(message: Message) -> Message:
    return replace(message, content=message.content.replace("</think>", f"<{SHIELD}/think>"))


def _quoted_tag(message: Message) -> Message:
    """An answer may speak of the tag."""
    return _shielded(message) if message.role == "assistant" and not split_thought(message.content) else message


REASONING_IN_TEXT = Repair(_reasoning_in_text, "reasoning stands before its answer, between <think> and </think>")
ALTERNATING = Repair(_alternating, "messages of one role in a row are joined")
# Any of them are applied in this order. Those that keep the content a string come first.
REPAIRS = (
    Repair(_each(_quoted_tag)),
    REASONING_IN_TEXT,
    Repair(_one_call_a_turn, "calls that were made at once are made one after another"),
    Repair(_system_in_question(keep_first=True), "a later system message opens the user's next message"),
    Repair(_system_in_question(keep_first=False), "the system message opens the user's next message"),
    Repair(_each(_result_as_question), "a tool's result is a message of the user"),
    ALTERNATING,
    Repair(_each(lambda message: replace(message, content=_as_text(message.content)))),
    Repair(_nested_tools),
    Repair(_each_call(_nested_call)),
    Repair(_each_call(lambda call: with_function(call, arguments=_as_text(function_of(call).get("arguments", {}))))),
    Repair(_short_ids),
    Repair(_each(lambda message: replace(message, in_parts=isinstance(message.content, str)))),
    Repair(_each(lambda message: replace(message, content=message.content or None) if message.calls else message)),
)
