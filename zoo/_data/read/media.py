"""Images, video and sound beside the text. Trained without them, a model would learn to describe what is not there."""

import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from zoo._data.read.records import Chat, Pair
from zoo._data.read.rows import is_blank, plain
from zoo._errors import InputError, warn

_COLUMN = re.compile(
    r"(image|img|picture|photo|video|audio)s?([_ ]?(\d+|(url|path|file|filename|name|byte|list)s?|base64|data))?"
    r"|pixel_values(_videos)?|input_features"
)
# What the common formats and chat templates put where an image goes.
_PLACEHOLDER = re.compile(
    r"<(image|video|audio)( ?\d+)?>|<start_of_(image|audio)>|<\|(image|video|audio)(_pad|_\d+)?\|>|\[IMG\]"
)
_REMOVE = "Remove the records that need more."


def media_warning(origin: str, used: Collection[str], named: bool) -> Callable[[Mapping[str, Any], Any], None]:
    """A function of (row, its text or ids) that warns once of the row's media.

    An article stands without its picture, unless it marks the picture's place. So it needs no warning if the user
    `named` its column.
    """
    warned = False

    def check(row: Mapping[str, Any], document: Any) -> None:
        nonlocal warned
        if warned or not (found := _media(row, used)):
            return
        marks_place = isinstance(document, str) and _PLACEHOLDER.search(document)
        is_needed = bool(marks_place) or plain(found).startswith("pixel_values")
        if warned := is_needed or not named:
            fix = _REMOVE if is_needed else "If that is meant, name the text's column with --text-column."
            warn(f"{origin} has {_kind(found)} in the column {found!r}, and only its text is used. {fix}")

    return check


def media_notes(document: Chat | Pair, row: Mapping[str, Any], used: Collection[str]) -> list[str]:
    return [
        f"only the text is used, without the {_kind(name)} in {place}; remove the records that need more"
        for place, name in _places(document, row, used)
    ]


def refuse_media(document: Chat | Pair, row: Mapping[str, Any], used: Collection[str], where: str) -> None:
    for place, name in _places(document, row, used):
        raise InputError(
            f"{where} has {_kind(name)} in {place}, and funczoo trains on text only. Remove the records that have any "
            f"or, if the text stands without them, remove {name!r}."
        )


def _places(document: Chat | Pair, row: Mapping[str, Any], used: Collection[str]) -> Iterator[tuple[str, str]]:
    """Where media are, in words, and the name of that field.

    Ollama's format has a message's images beside its content, and a part that is read as text may have them too.
    """
    if found := _media(row, used):
        yield f"the column {found!r}", found
    for message in document.messages if isinstance(document, Chat) else ():
        content = message.get("content") if isinstance(message, Mapping) else None
        for fields in (message, *(content if isinstance(content, list) else [content])):
            is_read = isinstance(fields, Mapping) and (fields is message or not _names_media(str(fields.get("type"))))
            if is_read and (found := _media(fields, ())):
                yield f"a message's {found!r}", found
                return


def _media(fields: Mapping[str, Any], used: Collection[str]) -> str | None:
    return next((x for x in fields if _names_media(x) and x not in used and _holds_any(fields[x])), None)


@functools.lru_cache(maxsize=1024)  # it is asked for each key of each message
def _names_media(name: Any) -> bool:
    return bool(_COLUMN.fullmatch(plain(name)))


def _holds_any(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping):
        return any(map(_holds_any, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, str):  # as CSV spells an empty cell
        return plain(value) not in ("", "[]", "null", "none", "nan", "false", "0")
    return not is_blank(value) and not (isinstance(value, int) and value == 0)


def _kind(name: str) -> str:
    return "video" if "video" in plain(name) else "audio" if re.match("audio|input_", plain(name)) else "images"
