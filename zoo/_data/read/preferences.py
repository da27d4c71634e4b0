"""Recognise preference data. It looks like chats, but as such it teaches the bad answers, or only the history."""

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

from zoo._data.read.rows import NUMBER, cell, is_blank, is_chat, plain
from zoo._data.read.side_columns import texts_in
from zoo._errors import InputError

_VERDICTS, _BETTER = ("label", "kto_tag"), ("chosen", "accepted", "preferred")
_RANKS = (*((word, "rejected") for word in _BETTER), ("preferred", "non_preferred"))
# What marks a bad answer, and a good one. Among any other values, 0 or -1 is a class.
_OPPOSITES = (("0", "0.0"), ("1", "1.0")), (("-1",), ("1",)), (("bad",), ("good",))


def ranked_pairs(names: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Columns of a better and a worse answer, such as `chosen_response` and `rejected_response`, shortest first."""
    by_name = {plain(name): name for name in names}
    others = ((name, name.replace(*words)) for name in sorted(by_name, key=len) for words in _RANKS if words[0] in name)
    return [(by_name[name], by_name[other]) for name, other in others if other in by_name]


def ranked_columns(names: Sequence[Any]) -> tuple[Any, Any] | None:
    return next(iter(ranked_pairs(names)), None)


def ranked_error(where: str, ranked: tuple[Any, Any]) -> InputError:
    chosen, rejected = ranked
    return InputError(
        f"{where} is preference data: it has the columns {chosen!r} and {rejected!r}. To train on the pairs, pass "
        "--dpo to zoo train (in Python, preferences=True). To use the chosen answers alone, pass --prompt-column NAME "
        f"--completion-column {chosen}, or --text-column {chosen} if that holds whole chats."
    )


def ranked_answers(sample: Sequence[Mapping[str, Any]]) -> tuple[Any, Any] | None:
    """The `ranked_columns`, unless they hold only such things as counts of votes."""
    names = list(dict.fromkeys(name for row in sample for name in row))
    found = (pair for pair in ranked_pairs(names) if any(_is_answer(row.get(pair[0])) for row in sample))
    return next(found, None)


def _is_answer(value: Any) -> bool:
    return bool(value) and not NUMBER.fullmatch(value) if isinstance(value, str) else isinstance(value, Sized)


def ends_in_question(value: Any) -> bool:
    """Whether it is a chat whose last answer is missing, as in the prompt of a pair."""
    last = value[-1] if is_chat(value) else None
    return isinstance(last, Mapping) and _role(last) in ("user", "human")


def doubts(sample: Sequence[Mapping[str, Any]], column: str) -> Callable[[Mapping[str, Any]], list[str]]:
    """A function that gives a row's notes, where its other columns say that `column` may be no good answer."""
    labels = {plain(cell(row, name)) for row in sample for name in _VERDICTS if not is_blank(cell(row, name))}
    bad = ["false", *(x for worse, better in _OPPOSITES if labels <= {*worse, *better} for x in worse)]
    bad = [] if _names_the_class(sample, column) else bad
    by_choice = any(word in plain(column) for word in (*_BETTER, "rejected"))

    def notes(row: Mapping[str, Any]) -> list[str]:
        found = [
            f"the {name} is {cell(row, name)!r}, and the answer is trained on; if that marks a bad one, remove the row"
            for name in _VERDICTS
            if plain(cell(row, name)) in bad
        ]
        ranked = None if by_choice else ranked_columns([name for name in row if _is_answer(row[name])])
        if ranked and row[ranked[0]] != row.get(column):
            found.append(
                f"{column!r} is trained on, and not the pair in {ranked[0]!r} and {ranked[1]!r}, which --dpo "
                "(preferences=True) reads"
            )
        return found

    return notes


def without_repeats(prompt: Sequence[Any], answer: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Preference data often has the whole chat as each answer, and all or the end of it again as the prompt."""
    asked, said = ([_said(message) for message in each] for each in (prompt, answer))
    end = next((n for n in reversed(range(1, len(said))) if said[n - 1] == asked[-1]), 0)
    if not end or opens_with_answer(answer):
        return list(prompt), list(answer)
    missing = [message for message, text in zip(prompt, asked, strict=True) if text not in said[:end]]
    return [*missing, *answer[:end]], list(answer[end:])


def without_answer(prompt: list[Any], answers: Sequence[Any]) -> list[Any]:
    """A chat that also serves supervised tuning ends in one of the answers, which the model must not be shown."""
    said = [_said(each[0] if is_chat(each) else each) for each in answers if not is_chat(each) or len(each) == 1]
    is_answered = len(prompt) > 1 and isinstance(prompt[-1], Mapping) and _role(prompt[-1]) in ("assistant", "gpt")
    return prompt[:-1] if is_answered and _said(prompt[-1]) in filter(None, said) else prompt


def _role(message: Mapping[str, Any]) -> str:
    return plain(message.get("role") or message.get("from"))


def opens_with_answer(messages: Sequence[Any]) -> bool:
    return _role(messages[0]) not in ("system", "developer", "user", "human")


def _said(message: Any) -> str:
    content = message.get("content", message.get("value")) if isinstance(message, Mapping) else message
    return "".join(text for text in texts_in(content) if text != "text").strip()


def _names_the_class(sample: Sequence[Mapping[str, Any]], column: str) -> bool:
    """In data for classification, all rows with one label have one answer."""
    answers: list[tuple[Any, Any]] = [(cell(row, "label"), row.get(column)) for row in sample]
    pairs = {(plain(label), str(x[-1] if is_chat(x) else x)) for label, x in answers}
    return len(sample) > len(pairs) == len({label for label, _ in pairs}) == len({x for _, x in pairs}) > 1
