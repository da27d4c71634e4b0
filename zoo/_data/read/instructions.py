"""Alpaca's rows: an instruction, perhaps an input for it, and an output."""

from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import Any

from zoo._data.read.records import Chat
from zoo._data.read.rows import cell, chat_of, is_blank, parsed, plain
from zoo._data.read.side_columns import is_prose, texts_in
from zoo._errors import InputError

INSTRUCTION, OUTPUTS = "instruction", ("output", "response")
_ROLES = ("user", "assistant")


def instruction_chat(row: Mapping[str, Any], instruction: Any, output: Any, where: str) -> Chat | None:
    """With the columns `system` and `history`, which holds pairs of a question and an answer."""
    if is_blank(output):
        return None
    messages = [*instruction_messages(row, instruction, where), {"role": "assistant", "content": _text(output, where)}]
    chat = chat_of(row, messages, where)
    return chat and replace(chat, template_optional=True)


def instruction_messages(row: Mapping[str, Any], instruction: Any, where: str) -> list[Any]:
    """Those before the output."""
    turns = _history(row, where)
    earlier = [{"role": role, "content": text} for turn in turns for role, text in zip(_ROLES, turn, strict=True)]
    return [*earlier, {"role": "user", "content": _request(row, instruction, where)}]


def instruction_prompt(row: Mapping[str, Any], instruction: Any, where: str) -> str:
    """For a pair: all that comes before the output, as one text. Columns of another form than Alpaca's stay out."""
    row = {name: x for name, x in row.items() if _is_alpacas(plain(name), x)}
    earlier = [cell(row, "system"), *(text for turn in _history(row, where) for text in turn)]
    if all(map(is_blank, [*earlier, cell(row, "input"), cell(row, "context")])):
        return instruction
    return "\n\n".join([*(_text(x, where) for x in earlier if not is_blank(x)), _request(row, instruction, where)])


def unread_inputs(row: Mapping[str, Any]) -> tuple[str, ...]:
    """Notes of the inputs that `instruction_prompt` leaves out. `with_notes` finds those that hold prose."""
    return tuple(
        f"the column {name!r} is left out, since it is not a string; put it in quotes"
        for name, x in row.items()
        if plain(name) in ("input", "context") and not (_is_alpacas(plain(name), x) or is_blank(x))
        if not (isinstance(x, Sized) and not len(x)) and not any(map(is_prose, texts_in(x)))
    )


def _is_alpacas(name: str, value: Any) -> bool:
    if name != "history":
        return type(value) is int or isinstance(value, str)
    try:
        return bool([_text(x, "") for turn in _history({name: value}, "") for x in turn if not is_blank(x)])
    except InputError:
        return False


def _history(row: Mapping[str, Any], where: str) -> list[Any]:
    given = cell(row, "history")
    is_listed = not is_blank(given) and not (isinstance(given, str) and not given.lstrip().startswith("["))
    history = parsed(given, "history", where) if is_listed else []
    if not isinstance(history, list) or not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in history):
        raise InputError(f'{where} has the history {history!r:.60}, but one is like [["Hello", "Hello to you"]].')
    return history


def _request(row: Mapping[str, Any], instruction: Any, where: str) -> str:
    """The instruction, with its input after a blank line. Dolly's rows call that the context."""
    parts = instruction, cell(row, "input"), cell(row, "context")
    return "\n\n".join(_text(part, where) for part in parts if not is_blank(part))


def _text(value: Any, where: str) -> str:
    if type(value) is int or isinstance(value, str):
        return str(value)
    raise InputError(f"{where} has {value!r:.60} as an instruction, input or output. Put it in quotes, as text.")
