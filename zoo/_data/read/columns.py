"""Which columns of a table hold the documents."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from zoo._data.read.instructions import INSTRUCTION, OUTPUTS, instruction_chat, instruction_prompt, unread_inputs
from zoo._data.read.media import media_notes, media_warning
from zoo._data.read.preference_rows import PROMPTS, Names, answer_columns, preferences_of
from zoo._data.read.preferences import doubts, ends_in_question, ranked_answers, ranked_error, without_repeats
from zoo._data.read.records import Chat, Pair, Record
from zoo._data.read.rows import MESSAGES, NUMBER, chat_of, is_blank, is_chat, messages_in, pair_of, plain, token_ids
from zoo._data.read.side_columns import noted, with_notes, with_reasoning, with_usual_names
from zoo._errors import InputError, warn

_SAMPLE_ROWS, _SAMPLE_SIZE = 1000, 1 << 24
_LABELS = re.compile(r"(.*[_ ])?(id|uuid|url|source|lang|language|date|timestamp|path|filename|label|split)")
_CHATS = ("messages", "conversations", "conversation")
_TEXTS, _PROMPTS, _COMPLETIONS = ("text", "input_ids", *_CHATS), ("prompt",), ("completion", "response")
_ANSWERS = (*OUTPUTS, "completion", "completions")

Row = Mapping[str, Any]


class Columns(NamedTuple):
    """The names that the user gave. Each may list several, with commas, for sources that differ."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    as_chats: bool = False  # a pair of strings is a question and its answer
    released: bool = False  # read the rows as version 0.1 did
    preferences: bool = False  # each row has a chosen and a rejected answer
    chosen: str | None = None
    rejected: str | None = None

    @property
    def given(self) -> tuple[str | None, str | None, str | None]:
        return self.text, self.prompt, self.completion

    @property
    def key(self) -> list[Any]:
        """For the cache."""
        return [*self.given, *["as chats"] * self.as_chats, *[[self.chosen, self.rejected]] * self.preferences]

    def check(self, plain_source: str | None) -> None:
        """`plain_source` describes the data if none of it has columns."""
        if self.preferences:
            return self._check_for_preferences(plain_source)
        if self.chosen is not None or self.rejected is not None:
            raise InputError("--chosen-column and --rejected-column are for --dpo (in Python, preferences=True).")
        if (self.prompt is None) != (self.completion is None):
            raise InputError("--prompt-column and --completion-column go together. Give both.")
        if self.as_chats and (plain_source or self.text is not None):
            raise InputError(
                "--pairs-as-chats is for data with a prompt and a completion in two columns. Leave it out."
            )
        for kind, name in zip(self._fields, self.given, strict=False):
            if name is not None and plain_source:
                raise InputError(
                    f"--{kind}-column is {name!r}, but there are no columns in {plain_source}. Leave it out."
                )

    def _check_for_preferences(self, plain_source: str | None) -> None:
        if plain_source:
            raise InputError(
                f"Preference data has columns such as prompt, chosen and rejected, but there are none in {plain_source}"
                ". Name a table with --data; in Python, a list of dicts serves too."
            )
        for kind in "text", "completion":
            if getattr(self, kind) is not None:
                raise InputError(
                    f"--{kind}-column does not go with --dpo (preferences=True). The columns of a pair are named by "
                    "--prompt-column, --chosen-column and --rejected-column."
                )
        if (self.chosen is None) != (self.rejected is None):
            raise InputError("--chosen-column and --rejected-column go together. Give both.")

    def names(self) -> set[str]:
        """The column names by which a line is recognised as the header."""
        named = *self.given, self.chosen, self.rejected
        given = {plain(name) for names in named if names is not None for name in _listed(names)}
        if self.preferences:
            return given | {*PROMPTS, "chosen", "rejected"}
        return given or {*_TEXTS, *_PROMPTS, *_COMPLETIONS, INSTRUCTION}


def documents_of(rows: Iterable[Record], origin: str, columns: Columns, typed: bool = True) -> Iterator[Record]:
    """The document of each row, from the columns that were named or else from the only ones that can be meant.

    Unless `typed`, numbers are strings too.
    """
    rows, sample, size = iter(rows), [], 0
    for record in rows:
        sample.append(record)
        if len(sample) == _SAMPLE_ROWS or (size := size + record.size) > _SAMPLE_SIZE:
            break
    if not sample:
        return
    if columns.preferences:
        names = _choose_for_preferences([row.value for row in sample], origin, columns)
        how = columns.prompt is not None, columns.as_chats, typed
        yield from preferences_of(itertools.chain(sample, rows), origin, names, *how)
        return
    *prompt, column = _choose([row.value for row in sample], origin, columns, typed)
    holds_ids, holds_chats = plain(column) == "input_ids", plain(column) in _CHATS
    doubts_of, used = doubts([row.value for row in sample], column), [*prompt, column]
    warn_of_media = media_warning(origin, used, named=columns.text is not None)
    cells = (row.value.get(column) for row in sample if holds_chats and not columns.released)
    only_chats = any(is_chat(value) or (isinstance(value, str) and MESSAGES.match(value)) for value in cells)
    if not (prompt or holds_ids or holds_chats or columns.text or columns.released):
        _warn_of_answers(sample[0].value, column, origin)
    for given, where, size in itertools.chain(sample, rows):
        row, value = given, given[column] if column in given else _missing(given, column, where)
        if not columns.released:
            value = messages_in(value, column, where) if prompt or not typed or plain(column) == "chosen" else value
            row = with_usual_names(row) if prompt or holds_chats or is_chat(value) else row
        place = where if prompt else f"{where}, column {column!r}"
        if prompt:
            asked = given[prompt[0]] if prompt[0] in given else value and _missing(given, prompt[0], where)
            value = _answered(row, prompt[0], asked, value, where, columns)
        elif holds_ids:
            value = token_ids(row, value, where, ignore_labels=columns.text is not None)
        elif is_chat(value) or (holds_chats and isinstance(value, str) and value.lstrip().startswith("[")):
            value = chat_of(row, value, where)
        elif only_chats and isinstance(value, str) and value.strip():
            raise InputError(f"{place} is the text {value!r:.60}, but other records have chats there. Make it a chat.")
        if isinstance(value, Chat | Pair) and not columns.released:
            if len(given) > len(used):
                value = with_notes(given, used, with_reasoning(row, value) if isinstance(value, Chat) else value)
            value = noted(value, *doubts_of(row), *media_notes(value, given, used))
        elif not columns.released:
            warn_of_media(given, value)
        yield Record(value, place, size)


def _warn_of_answers(row: Row, column: str, origin: str) -> None:
    """A column of plain text was chosen, although the rows look like pairs."""
    if is_chat(row.get(column)):
        return
    if answer := next((x for x in row if plain(x) in _ANSWERS and x != column), None):
        fix = f"For a loss on {answer!r} alone, pass --prompt-column NAME --completion-column {answer} --pairs-as-chats"
    elif plain(column) != "text" and {"chosen", "rejected"} <= {plain(x) for x in row if x != column}:
        fix = "To train on the pairs in 'chosen' and 'rejected', pass --dpo (preferences=True)"  # they may be numbers
    else:
        return
    warn(
        f"All of the column {column!r} of {origin} gets a loss, as plain text. {fix}. "
        f"--text-column {column} ends this warning."
    )


def _answered(row: Row, column: str, prompt: Any, answer: Any, where: str, columns: Columns) -> Chat | Pair | None:
    """The document of a row with two columns, of which `column` is the prompt's."""
    if columns.released:
        return pair_of(row, prompt, answer, where)
    prompt = messages_in(prompt, column, where)
    if plain(column) == INSTRUCTION and not is_chat(prompt) and not is_chat(answer):
        if columns.prompt is None or columns.as_chats:
            return instruction_chat(row, prompt, answer, where)
        pair = pair_of(row, instruction_prompt(row, prompt, where), answer, where)
        return pair and noted(pair, *unread_inputs(row))
    if isinstance(prompt, str) and (columns.as_chats or is_chat(answer)):
        prompt = [{"role": "user", "content": prompt}]
    if is_chat(prompt) and is_chat(answer):
        prompt, answer = without_repeats(prompt, answer)
    return pair_of(row, prompt, answer, where)


def _listed(names: str) -> list[str]:
    return [names, *names.split(",")]


def _holds_text(name: str, value: Any) -> bool:
    return isinstance(value, str) and not _LABELS.fullmatch(plain(name))


def _choose(rows: list[Row], origin: str, columns: Columns, typed: bool) -> tuple[str, ...]:
    """(text,) or (prompt, completion)."""
    present = list(dict.fromkeys(name for row in rows for name in row))
    listing = f"Its columns are {', '.join(map(repr, present)) or 'none'}."
    unclear = InputError(
        f"Cannot tell which column of {origin} holds the text. {listing} Name it with --text-column (in Python, "
        "text_column=), or name a pair with --prompt-column and --completion-column."
    )

    def only(candidates: list[str]) -> str:
        # Two spellings of a name are one column, unless a row has both.
        if len(set(map(plain, candidates))) != 1 or any(sum(name in row for name in candidates) > 1 for row in rows):
            raise unclear
        return candidates[0]

    def called(*wanted: str) -> list[str]:
        return [name for name in present if plain(name) in wanted]

    def named(names: str | None) -> str | None:
        for name in _listed(names) if names is not None else ():
            if name in present or called(plain(name)):
                return name if name in present else only(called(plain(name)))
        return None

    if any(names is not None for names in columns.given):
        text, prompt, completion = map(named, columns.given)
        if prompt is not None and completion is not None:
            return prompt, completion
        if text is not None:
            return (text,)
        kind = "text" if columns.text is not None else "prompt" if prompt is None else "completion"
        raise InputError(
            f"{origin} has no column {getattr(columns, kind)!r}. {listing} Name one of them with --{kind}-column."
        )
    if called(*_PROMPTS) and called(*_COMPLETIONS):
        if called(*_TEXTS):
            raise unclear
        return only(called(*_PROMPTS)), only(called(*_COMPLETIONS))
    ranked = None if columns.released else ranked_answers(rows)
    if called(*_TEXTS):
        text = only(called(*_TEXTS))
        chats = (messages_in(row[text], text, origin) for row in rows if not is_blank(row.get(text)))
        if ranked and set(map(ends_in_question, chats)) == {True}:
            raise ranked_error(origin, ranked)
        return (text,)
    has_output = any(not is_blank(row.get(name)) for name in called(*OUTPUTS) for row in rows)
    if not columns.released and (has_output or not ranked) and called(INSTRUCTION) and called(*OUTPUTS):
        return only(called(INSTRUCTION)), only(called(*OUTPUTS))
    texts = [key for key in present if any(_holds_text(key, row.get(key)) or is_chat(row.get(key)) for row in rows)]
    if not typed and len(present) > 1:
        texts = [name for name in texts if not all(NUMBER.fullmatch(row[name]) for row in rows)]
    if ranked and (len(texts) != 1 or plain(texts[0]) in PROMPTS):
        raise ranked_error(origin, ranked)
    return (only(texts),)


def _choose_for_preferences(rows: list[Row], origin: str, columns: Columns) -> Names:
    present = list(dict.fromkeys(name for row in rows for name in row))

    def first(names: Sequence[str]) -> str | None:
        alike = (each for name in names for each in (name, *present) if each in present and plain(each) == plain(name))
        return next(alike, None)

    def named(kind: str) -> str:
        if (found := first(_listed(names := getattr(columns, kind)))) is None:
            raise InputError(
                f"{origin} has no column {names!r}. Its columns are {', '.join(map(repr, present)) or 'none'}. "
                f"Name one of them with --{kind}-column."
            )
        return found

    answers = answer_columns(present, origin) if columns.chosen is None else (named("chosen"), named("rejected"))
    return Names(first(PROMPTS) if columns.prompt is None else named("prompt"), *answers)


def _missing(row: Row, column: str, where: str) -> Any:
    """The value of a row that lacks `column`. It counts as empty, unless the row has text under another name."""
    for name, value in row.items():
        if plain(name) == plain(column):
            return value
    if any(value and (_holds_text(name, value) or isinstance(value, list)) for name, value in row.items()):
        raise InputError(
            f"{where} has no column {column!r}, only {', '.join(map(repr, row))}. "
            "Give every record that column; null marks an empty one."
        )
    return None
