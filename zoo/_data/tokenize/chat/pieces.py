"""Where each piece of a chat stands in its rendered text, if it does.

A piece is a text that the user wrote: a message's content or reasoning, a call's name, a key or string of its
arguments, a tool's name. Searching would find a short piece anywhere. So the chat is rendered again with a numbered
mark inside each piece. If that gives the same text apart from the marks, they show where the pieces went. Marks can
change what a template does, as when it compares a piece with a string. Those pieces are found by bisection.

Numbers and booleans in arguments cannot carry a mark, and count as present if their key is.
"""

import itertools
import json
import re
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from zoo._data.tokenize.chat.messages import SHIELD, Conversation, Message, function_of, split_thought, with_function

Kind = Literal["content", "reasoning", "call", "arguments", "tool"]  # "arguments" is all of them, as JSON text
Render = Callable[..., str]  # (conversation, prompted=) -> text. It raises `Refused`.
Change = Callable[[str, int, Kind], str]  # (piece, its message's index, kind) -> what takes its place

_SPACE = re.compile(r"\s|$")
# How a template may write a piece: as it is, or inside a string of JSON or of Python.
_ENCODINGS: list[Callable[[str], str]] = [
    str,
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: json.dumps(text)[1:-1],
    lambda text: repr(text + "\"'")[1:-4],
]


class Refused(Exception):
    """The template raised an error of its own."""


class Piece(NamedTuple):
    number: int
    turn: int  # the index of its message, or -1 for a tool
    kind: Kind
    text: str  # without the white space around it, which templates may trim
    start: int = -1  # in the rendered text, if it is there as itself
    mark: int = -1  # where its mark fell, even if the text around that is changed
    end: int = -1


class Rendered:
    """A conversation's text, and its pieces."""

    def __init__(self, chat: Conversation, render: Render, prompted: bool = False) -> None:
        self.chat, self.render, self._prompted = chat, render, prompted
        self.text = render(chat, prompted=prompted)
        # "!" sorts before letters, so a template that sorts marked keys keeps their order.
        self._salt = next(salt for n in itertools.count() if (salt := f"!{n}~") not in self.text)
        self.pieces: list[Piece] = []

        def listed(text: str, turn: int, kind: Kind) -> str:
            self.pieces.append(Piece(len(self.pieces), turn, kind, text.strip().replace(SHIELD, "")))
            return text

        _rewritten(chat, listed)
        self._locate(range(len(self.pieces)))
        self._check_containers()

    def after(self, piece: Piece | None, turns: int, *more: Message, prompted: bool = False) -> str | None:
        """What follows `piece` if the chat has only its first `turns` messages, and then `more`."""
        chat = self._marked(self.chat._replace(messages=self.chat.messages[:turns]), [piece.number] if piece else [])
        try:
            text = self.render(chat._replace(messages=[*chat.messages, *more]), prompted=prompted)
        except Refused:
            return None
        if piece is None:
            return text
        _, found, rest = text.partition(mark := f"{self._salt}{piece.number}!")
        return rest.replace(mark, "")[piece.end - piece.mark :] if found else None

    def _marked(self, chat: Conversation, chosen: Container[int]) -> Conversation:
        numbers = itertools.count()

        def mark(text: str, _turn: int, _kind: Kind) -> str:
            if (number := next(numbers)) not in chosen:
                return text
            cut = _first_word_end(text, len(text) - len(text.lstrip()))
            return f"{text[:cut]}{self._salt}{number}!{text[cut:]}"

        return _rewritten(chat, mark)

    def _locate(self, chosen: range) -> None:
        try:
            marked = self.render(self._marked(self.chat, chosen), prompted=self._prompted)
        except Refused:
            marked = ""
        parts = re.split(rf"{self._salt}(\d+)!", marked)
        if "".join(parts[::2]) == self.text:
            places = list(zip(map(int, parts[1::2]), itertools.accumulate(map(len, parts[::2])), strict=False))
            for number, at in reversed(places):  # the first of several copies counts
                self._place(number, at)
        elif len(chosen) > 1:
            self._locate(chosen[: len(chosen) // 2])
            self._locate(chosen[len(chosen) // 2 :])
        elif chosen:
            piece = self.pieces[chosen[0]]
            if len(parts) > 1 and self.text.startswith(parts[0]):
                self._place(piece.number, len(parts[0]))
            elif len(parts) > 1 and self.text.endswith(parts[-1]):
                self._place(piece.number, len(self.text) - len(parts[-1]))
            if self.pieces[piece.number].start < 0 and piece.text:
                earlier = max((each.end for each in self.pieces[: piece.number] if each.turn < piece.turn), default=0)
                if (start := self.text.find(piece.text, max(earlier, 0))) >= 0:
                    self._place(piece.number, start + _first_word_end(piece.text))

    def _place(self, number: int, at: int) -> None:
        piece = self.pieces[number]._replace(mark=at)
        cut = _first_word_end(piece.text)
        for encode in _ENCODINGS[: {"arguments": 1, "call": None}.get(piece.kind, 3)]:
            head, tail = encode(piece.text[:cut]), encode(piece.text[cut:])
            if self.text.endswith(head, 0, at) and self.text.startswith(tail, at):
                piece = piece._replace(start=at - len(head), end=at + len(tail))
                break
        self.pieces[number] = piece

    def _check_containers(self) -> None:
        """A template that expects a string prints an object as Python does, with all its pieces inside."""
        printed = set()
        for turn, message in enumerate(self.chat.messages):
            values = [function_of(call).get("arguments") for call in message.calls]
            values.append(content := message.for_template()["content"])
            forms = [str(value) for value in values if value and isinstance(value, dict | list)]
            forms += [json.dumps(content, ensure_ascii=False)] * bool(message.in_parts and content)
            # A list of numbers reads the same in JSON.
            if any(form in self.text and form != json.dumps(content) * (not message.in_parts) for form in forms):
                printed.add(turn)
        self.pieces = [piece._replace(start=-1) if piece.turn in printed else piece for piece in self.pieces]


def _first_word_end(text: str, start: int = 0) -> int:
    """The place for a mark. Templates look at a text's two ends, and for tags, which hold no space."""
    return _SPACE.search(text, start).start()  # type: ignore[union-attr]


def _rewritten(chat: Conversation, change: Change) -> Conversation:
    """`chat` with `change` applied to each piece, in an order that more messages at the end do not alter."""

    def text(value: str, turn: int, kind: Kind) -> str:
        return change(value, turn, kind) if value.strip() else value

    def nested(value: Any, turn: int, kind: Kind) -> Any:
        if isinstance(value, dict):
            return {text(key, turn, kind): nested(item, turn, kind) for key, item in value.items()}
        if isinstance(value, list):
            return [nested(item, turn, kind) for item in value]
        return text(value, turn, kind) if isinstance(value, str) else value

    def function(given: Any, turn: int, kind: Kind) -> Any:
        if not isinstance(given, dict) or not isinstance(name := function_of(given).get("name"), str):
            return given
        fields = {"name": text(name, turn, kind)}
        if kind == "call" and (arguments := function_of(given).get("arguments")) is not None:
            fields["arguments"] = nested(arguments, turn, "arguments" if isinstance(arguments, str) else kind)
        return with_function(given, **fields)

    def message(given: Message, turn: int) -> Message:
        reasoning = text(given.reasoning, turn, "reasoning")
        if given.role == "assistant" and (parts := split_thought(given.content or "")):
            content = parts[0] + text(parts[1], turn, "reasoning") + parts[2] + text(parts[3], turn, "content")
        elif given.trained and not (given.calls or given.reasoning):
            content = change(given.content, turn, "content")  # even an empty answer has a place
        else:
            content = nested(given.content, turn, "content")
        calls = tuple(function(call, turn, "call") for call in given.calls)
        return replace(given, content=content, reasoning=reasoning, calls=calls)

    variables = chat.variables
    if isinstance(tools := variables.get("tools"), list):
        variables = variables | {"tools": [function(tool, -1, "tool") for tool in tools]}
    return Conversation([message(each, turn) for turn, each in enumerate(chat.messages)], variables)
