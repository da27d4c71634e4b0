"""Chats as version 0.1 read them, faults included, so that the runs that it started go on with the same tokens.

Nothing here may change. It passes messages to the template nearly as they come, and checks nothing. Answers are found
by rendering the chat again with a sentinel in place of each.
"""

import contextlib
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from zoo._data.read.records import Chat
from zoo._data.read.rows import plain
from zoo._data.tokenize.chat.pieces import Refused
from zoo._data.tokenize.chat.template import CLOSES, OPENS, Span, Templates, tagged_spans
from zoo._errors import InputError

_MARK = "\ufdd0\ufdd3"
_MARKED = {"role": "assistant", "content": _MARK}
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_KEYS = {"role": "role", "content": "content", "from": "role", "value": "content"}


def render_as_released(templates: Templates, chat: Chat, where: str) -> tuple[str, list[Span]]:
    """The text, and the characters that get a loss."""
    messages, prompt = [_message(each, where) for each in chat.messages], chat.prompt
    if chat.system and messages[0]["role"] != "system":
        messages, prompt = [{"role": "system", "content": chat.system}, *messages], prompt + bool(prompt)
    template = templates.choose(chat.variables, where)
    render = partial(templates.render, template, chat.variables)
    turns = [i for i, message in enumerate(messages) if message["role"] == "assistant" and i >= prompt]
    try:
        text, spans = render(messages), None
        if turns and "_opens" in template.names:
            skipped = render(messages[:prompt], marks=(OPENS, "")).count(OPENS) if prompt else 0
            spans = (tagged_spans(text, render(messages, marks=(OPENS, CLOSES))) or [])[skipped:]
        elif turns:
            spans = _answers(
                text, messages, turns, render, "add_generation_prompt" in template.names, templates.special
            )
    except Refused as error:
        raise templates.failure(error, where) from None
    if turns and not spans:
        raise InputError(f"Cannot tell where the chat template of {templates.origin} puts the answers of {where}.")
    return text, spans or []


def _message(given: Any, where: str) -> dict[str, Any]:
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, Mapping) else {}
    for key in [key for key in message if _KEYS.get(plain(key), key) not in message]:
        message[_KEYS[plain(key)]] = message.pop(key)
    if not isinstance(message.get("role"), str):
        raise InputError(f"{where} has a message without a role.")
    message["role"] = _ROLES.get(role := plain(message["role"]), role)
    for name in ("reasoning_content", "thinking", "reasoning"):
        if name in message:
            return {"thinking": message[name]} | message | {"reasoning_content": message[name]}
    return message


def _answers(
    text: str, messages: list[Any], turns: list[int], render: Callable[..., str], prompts: bool, tokens: re.Pattern[str]
) -> list[Span] | None:
    def prompt(turn: int) -> str | None:
        """What the model would be given to write this answer, if the whole chat still begins so."""
        with contextlib.suppress(Refused):
            if prompts and turn and text.startswith(given := render(messages[:turn], prompted=True)):
                return given
        return None

    def closing(tail: str) -> int:
        """How much of the text after an answer ends its turn."""
        if special := tokens.match(tail):
            return special.end()
        if not endings:
            endings.append(render([*messages[: turns[0]], _MARKED]).partition(_MARK)[2])
        pairs = enumerate(zip(tail, endings[0], strict=False))
        shared = next((i for i, (a, b) in pairs if a != b), min(len(tail), len(endings[0])))
        return special.end() if (special := tokens.search(tail, 0, shared)) else shared

    def marked(chosen: set[int]) -> list[str]:
        try:
            return render([_MARKED if i in chosen else each for i, each in enumerate(messages)]).split(_MARK)
        except Refused:
            return []

    endings: list[str] = []
    # Most templates copy each answer, perhaps trimmed. Then one rendering finds them all.
    parts, answers = marked(set(turns)), [messages[turn].get("content") for turn in turns]
    if len(parts) == len(turns) + 1 and all(isinstance(answer, str) for answer in answers):
        for copies in (list(map(str, answers)), [str(answer).strip() for answer in answers]):
            if parts[0] + "".join(map(str.__add__, copies, parts[1:])) == text:
                spans, at = [], len(parts[0])
                for copy, tail in zip(copies, parts[1:], strict=True):
                    spans.append((at, at + len(copy) + closing(tail)))
                    at += len(copy) + len(tail)
                if (given := prompt(turns[-1])) is None or len(given) == spans[-1][0]:
                    return spans

    spans = []
    for turn in turns:
        parts, given = marked({turn}), prompt(turn)
        if parts == [text]:  # the template leaves this answer out
            continue
        if given is None and len(parts) == 2 and text.startswith(parts[0]):
            given = parts[0]
        if given is None:
            return None
        if len(parts) == 2 and text.endswith(parts[1]):
            end = len(text) - len(parts[1]) + closing(parts[1])
        elif text.startswith(through := render(messages[: turn + 1])):
            end = len(through.rstrip())
        else:
            return None
        spans.append((len(given), end))
    return spans
