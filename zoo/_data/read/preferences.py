"""Preference data looks like chats, but trained on as such it teaches the bad answers, or only the history."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zoo._data.read.rows import cell, is_blank, is_chat, plain
from zoo._errors import InputError

_VERDICTS, _BETTER = ("label", "kto_tag"), ("chosen", "accepted", "preferred")
# What marks a bad answer, and a good one. Among any other values, 0 or -1 is a class.
_OPPOSITES = (("0", "0.0"), ("1", "1.0")), (("-1",), ("1",)), (("bad",), ("good",))


def ranked_columns(names: Sequence[Any]) -> tuple[Any, Any] | None:
    """The columns of the better and the worse answer, such as `chosen_response` and `rejected_response`."""
    by_name = {plain(name): name for name in names}
    for name in sorted(by_name, key=len):
        for word in _BETTER:
            if word in name and (other := name.replace(word, "rejected")) in by_name:
                return by_name[name], by_name[other]
    return None


def ranked_error(where: str, ranked: tuple[Any, Any]) -> InputError:
    chosen, rejected = ranked
    return InputError(
        f"{where} is preference data: it has the columns {chosen!r} and {rejected!r}. To fine-tune on the chosen "
        f"answers alone, pass --prompt-column NAME --completion-column {chosen}, or --text-column {chosen} if that "
        "holds whole chats."
    )


def answer_check(sample: Sequence[Mapping[str, Any]], column: str) -> Callable[[Mapping[str, Any], str], None]:
    """A function of (row, where) that refuses a row whose `column` is not known to be a good answer."""
    labels = {plain(cell(row, name)) for row in sample for name in _VERDICTS if not is_blank(cell(row, name))}
    bad = ["false", *(x for worse, better in _OPPOSITES if labels <= {*worse, *better} for x in worse)]
    bad = [] if _names_the_class(sample, column) else bad
    by_choice = any(word in plain(column) for word in (*_BETTER, "rejected"))

    def check(row: Mapping[str, Any], where: str) -> None:
        for name in _VERDICTS:
            if plain(cell(row, name)) in bad:
                raise InputError(
                    f"{where} is preference data: its {name} is {cell(row, name)!r}, which marks a bad answer. Keep "
                    "only the rows with good answers or, if the column means something else, rename it."
                )
        ranked = None if by_choice else ranked_columns([name for name in row if not is_blank(row[name])])
        if ranked and row[ranked[0]] != row.get(column):
            raise ranked_error(where, ranked)

    return check


def _names_the_class(sample: Sequence[Mapping[str, Any]], column: str) -> bool:
    """In data for classification, all rows with one label have one answer."""
    answers: list[tuple[Any, Any]] = [(cell(row, "label"), row.get(column)) for row in sample]
    pairs = {(plain(label), str(x[-1] if is_chat(x) else x)) for label, x in answers}
    return len(sample) > len(pairs) == len({label for label, _ in pairs}) == len({x for _, x in pairs}) > 1
