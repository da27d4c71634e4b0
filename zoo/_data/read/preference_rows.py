"""Rows of preference data, each as a prompt with a chosen and a rejected answer."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from zoo._data.read.instructions import (
    INSTRUCTION,
    instruction_chat,
    instruction_messages,
    instruction_prompt,
    unread_inputs,
)
from zoo._data.read.media import refuse_media
from zoo._data.read.preferences import opens_with_answer, ranked_pairs, without_answer, without_repeats
from zoo._data.read.records import Chat, Pair, Preference, Record, check_text
from zoo._data.read.rows import cell, has_message, is_blank, is_chat, messages_in, pair_of, parsed, plain
from zoo._data.read.side_columns import with_notes, with_usual_names
from zoo._errors import InputError

Row = Mapping[str, Any]

# In order of precedence. Only the first is TRL's, whose strings are joined as they are. The others hold a question.
PROMPTS = ("prompt", INSTRUCTION, "question", "query", "conversations", "conversation", "messages", "input")
EMPTY, NO_PROMPT = "an answer is empty", "the answers have no prompt in common"
_ABOUT = re.compile(r"model|score|rating|reward|rank|source|name|label|len|logp|(\b|_)ids?\b")  # beside an answer
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # in the transcripts of Anthropic's HH
_OBJECT = re.compile(r"\s*\{.*\}\s*", re.DOTALL)


class Names(NamedTuple):
    """Of the columns."""

    prompt: str | None
    chosen: str
    rejected: str


def answer_columns(present: Sequence[str], origin: str) -> tuple[str, str]:
    """The columns of the two answers, where the user has named none."""
    pairs = [pair for pair in ranked_pairs(present) if not _ABOUT.search(plain(pair[0]))]
    if len(pairs) == 1 or (pairs and plain(pairs[0][0]) == "chosen"):
        return pairs[0]
    raise InputError(
        f"Cannot tell which columns of {origin} hold the chosen and the rejected answer. Its columns are "
        f"{', '.join(map(repr, present)) or 'none'}. Name them with --chosen-column and --rejected-column (in Python, "
        "chosen_column= and rejected_column=)."
    )


def preferences_of(
    rows: Iterable[Record], origin: str, usual: Names, named_prompt: bool, as_chats: bool, typed: bool
) -> Iterator[Record]:
    """Unless `typed`, as in CSV, a message is JSON in a string."""
    for given, where, size in rows:
        names = usual if named_prompt else _with_own_prompt(given, usual)
        prompt, *answers = (_cell(given, name, where, typed) for name in names)
        row, column = with_usual_names(given), plain(names.prompt)
        if isinstance(prompt, Mapping) and "messages" in prompt:  # OpenAI's form
            row, prompt = {**row, **prompt}, prompt["messages"]
        prompt, *answers = (_text_or_chat(x, name, where) for x, name in zip([prompt, *answers], names, strict=True))
        if not all(answers) or (names.prompt is not None and not prompt and not any(map(is_chat, answers))):
            _check_columns(given, names, where)
            yield Record(Preference(fault="the prompt is empty" if all(answers) else EMPTY), where, size)
            continue
        if as_chats and (transcripts := _transcripts(prompt, answers)):
            prompt, answers = "", transcripts
        is_all = named_prompt or column == "prompt"  # and not a question, to which other columns may add
        is_whole = all(is_chat(each) and not opens_with_answer(each) for each in answers)
        # Beside whole chats, a text or a column such as `messages` only repeats a part of them.
        is_spare = is_whole and not (is_chat(prompt) and is_all)
        if is_spare or not prompt:
            pair = _implicit(row, answers[0], answers[1], where, as_chats)
        elif is_chat(prompt) or any(map(is_chat, answers)):
            if not is_chat(prompt):
                beside = {"history": cell(row, "history")} if is_all and not as_chats else _without(row, column)
                prompt = instruction_messages(beside, prompt, where)
            pair = _chats(row, prompt, answers, where)
        elif as_chats or not is_all:
            pair = _questions(row, column, prompt, answers, where, template_optional=not as_chats)
        else:
            prompt = instruction_prompt(row, prompt, where) if column == INSTRUCTION else prompt
            notes = unread_inputs(row) if column == INSTRUCTION else ()
            if all(x.startswith(prompt) for x in answers):
                notes += ("both answers repeat the prompt, which then stands twice",)
            pair = _ranked([Pair(prompt, x) for x in answers], notes)
        if pair.fault == NO_PROMPT and not any(map(is_chat, answers)):
            raise InputError(
                f"{where} has no prompt: its answers do not start alike, and none of the columns "
                f"{', '.join(map(repr, given))} is known as one. Name it with --prompt-column (prompt_column=)."
            )
        for side in pair.sides:
            refuse_media(side, given, [name for name in usual if name], where)
        if pair.sides:
            others = {name: x for name, x in given.items() if plain(name) not in map(plain, names)}
            others |= {name: _cell(given, name, where, typed) for name in others if plain(name) in PROMPTS}
            others |= {names.prompt: prompt} if names.prompt and is_spare else {}
            pair = replace(pair, notes=pair.notes + with_notes(others, [], pair.sides[0]).notes)
        yield Record(pair, where, size)


def _with_own_prompt(row: Row, names: Names) -> Names:
    """Where files of several shapes were joined, a row may have its prompt under another name."""
    if names.prompt is not None and cell(row, plain(names.prompt)) is not None:
        return names
    own = (name for wanted in PROMPTS for name, x in row.items() if plain(name) == wanted and not is_blank(x))
    return names._replace(prompt=next((name for name in own if name not in names[1:]), names.prompt))


def _without(row: Row, column: str) -> Row:
    return {name: x for name, x in row.items() if plain(name) != column}


def _check_columns(row: Row, names: Names, where: str) -> None:
    """A row of another shape is not an empty one."""
    absent = [name for name in names[1:] if plain(name) not in map(plain, row)]
    if absent and any(not is_blank(x) for name, x in row.items() if plain(name) not in map(plain, names)):
        raise InputError(
            f"{where} has no column {absent[0]!r}, only {', '.join(map(repr, row))}. "
            "Give every record that column; null marks an empty one."
        )


def _cell(row: Row, name: str | None, where: str, typed: bool) -> Any:
    if name is None:
        return None
    value = messages_in(row[name] if name in row else cell(row, plain(name)), name, where)
    is_message = not typed and isinstance(value, str) and _OBJECT.fullmatch(value) and has_message(value)
    return parsed(value, name, where) if is_message else value


def _text_or_chat(value: Any, name: str | None, where: str) -> Any:
    """A list of messages or a text, which is "" for an empty cell."""
    if isinstance(value, Mapping):
        return [value]
    if is_chat(value):
        return list(value)
    if is_blank(value) or (isinstance(value, list | tuple) and not value):
        return ""
    if isinstance(value, str) or type(value) is int:
        return check_text(str(value), where)
    raise InputError(
        f"{where} has {value!r:.60} in the column {name!r}, but a prompt or an answer is a string, a message or a "
        "list of messages. Mend it, or name other columns with --prompt-column, --chosen-column and --rejected-column."
    )


def _transcripts(prompt: Any, answers: list[Any]) -> list[Any] | None:
    """The messages of each, if both are texts in which "Human:" and "Assistant:" take turns."""
    if not all(isinstance(text, str) for text in (prompt, *answers)):
        return None
    parts = [_SPEAKER.split(prompt + answer) for answer in answers]
    if any(each[0] or each[1] != "Human" or "Assistant" not in each[1::2] for each in parts):
        return None
    roles = {"Human": "user", "Assistant": "assistant"}
    turns = (zip(each[1::2], each[2::2], strict=True) for each in parts)
    return [[{"role": roles[speaker], "content": text} for speaker, text in each] for each in turns]


def _implicit(row: Row, chosen: Any, rejected: Any, where: str, as_chats: bool) -> Preference:
    """The prompt is what the two start with. Each keeps at least its last character or message."""
    if is_chat(chosen) != is_chat(rejected):
        raise InputError(f"{where} has no prompt, and one answer is a chat and the other a text. Make them alike.")
    shared = next((n for n, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), None)
    if shared is None:
        shared = min(len(chosen), len(rejected)) - 1
    elif shared and chosen[shared - 1] == " ":  # a space belongs to the word after it
        shared -= 1
    if not shared:
        return Preference(fault=NO_PROMPT)
    if as_chats and not is_chat(chosen):
        raise InputError(
            f"{where} has its prompt inside two texts, so --pairs-as-chats cannot tell the question from the answer. "
            'Leave it out, or give the prompt a column. Transcripts of "Human:" and "Assistant:" need none.'
        )
    return _ranked([pair_of(row, chosen[:shared], each[shared:], where) for each in (chosen, rejected)])


def _chats(row: Row, prompt: list[Any], answers: list[Any], where: str) -> Preference:
    prompt = without_answer(prompt, answers)
    if all(map(is_chat, answers)):
        parts = [without_repeats(prompt, answer) for answer in answers]
        if all(len(rest) < len(answer) for (_, rest), answer in zip(parts, answers, strict=True)):
            chosen, rejected = (asked + rest for asked, rest in parts)
            return _implicit(row, chosen, rejected, where, as_chats=False)
    return _ranked([pair_of(row, prompt, answer, where) for answer in answers])


def _questions(
    row: Row, column: str, prompt: str, answers: list[str], where: str, template_optional: bool
) -> Preference:
    """As Alpaca's rows are read."""
    chats = filter(None, (instruction_chat(_without(row, column), prompt, answer, where) for answer in answers))
    return _ranked([replace(x, prompt=len(x.messages) - 1, template_optional=template_optional) for x in chats])


def _ranked(sides: Sequence[Pair | Chat | None], notes: tuple[str, ...] = ()) -> Preference:
    chosen, rejected = sides
    return Preference(fault=EMPTY) if chosen is None or rejected is None else Preference((chosen, rejected), "", notes)
