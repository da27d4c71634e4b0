"""Preference data looks like chats, but trained on as such it teaches the bad answers, or only the history."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zoo._data.read.rows import cell, is_blank, plain
from zoo._errors import InputError

_VERDICTS = ("label", "kto_tag")


def ranked_columns(names: Sequence[Any]) -> tuple[Any, Any] | None:
    """The columns of the better and the worse answer, such as `chosen_response` and `rejected_response`."""
    by_name = {plain(name): name for name in names}
    for name in sorted(by_name, key=len):
        if "chosen" in name and (other := name.replace("chosen", "rejected")) in by_name:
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
    # 0 and 1 alone are how spreadsheets and data frames save false and true. Among other numbers, 0 is a class.
    labels = {plain(cell(row, name)) for row in sample for name in _VERDICTS if not is_blank(cell(row, name))}
    bad = ("false", "0", "0.0") if labels <= {"0", "1", "0.0", "1.0"} else ("false",)
    by_choice = "chosen" in plain(column) or "rejected" in plain(column)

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
