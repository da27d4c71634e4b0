"""The other columns of a row that holds a chat or a pair: those that belong to it, and those that are left out."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from zoo._data.read.records import Chat, Pair
from zoo._data.read.rows import REASONING, cell, plain

Row = Mapping[str, Any]
_SYNONYMS = {"functions": "tools", "system_prompt": "system"}
_OBJECTS = re.compile(r"""\s*(\[\s*"?)?\{(\s|\\n)*\\?["']""")
_OF_A_CHAT = ("system", "tools", *_SYNONYMS, *REASONING)


def with_usual_names(row: Row) -> Row:
    """With `system` as one text, and `tools`, if the row has them in another form."""
    found = {_SYNONYMS[plain(name)]: x for name, x in row.items() if plain(name) in _SYNONYMS}
    if "tools" in found and not _are_tools(found["tools"]):
        del found["tools"]
    found = {name: x for name, x in found.items() if not cell(row, name)}
    if isinstance(parts := found.get("system") or cell(row, "system"), list):
        found["system"] = "".join(
            str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in parts
        )
    return {name: x for name, x in row.items() if plain(name) not in found} | found if found else row


def _are_tools(value: Any) -> bool:
    """Objects, perhaps as JSON in a string. A column called `functions` may as well hold code or names."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, Mapping) or (isinstance(first, str) and bool(_OBJECTS.match(first)))


def with_reasoning(row: Row, chat: Chat) -> Chat:
    """A column of reasoning goes to the last message, unless that has its own. A word like "off" is a setting."""
    *earlier, last = chat.messages
    thought = next((x for name, x in row.items() if plain(name) in REASONING and is_prose(x)), None)
    if thought is None or not isinstance(last, dict) or any(last.get(name) for name in REASONING):
        return chat
    if any(thought.strip() in text for text in texts_in(chat.messages)):
        return chat
    return replace(chat, messages=[*earlier, last | {"reasoning_content": thought}])


def with_notes(row: Row, used: list[str], document: Chat | Pair) -> Chat | Pair:
    """It names each further column that has text which the document lacks."""
    others = {name: x for name, x in row.items() if name not in used and isinstance(x, str | list | dict)}
    notes, known = [], None
    for name, value in others.items():
        if "rejected" in plain(name) or (
            isinstance(document, Chat) and plain(name) in ("tools", "functions", "history")
        ):
            continue
        known = "\0".join(texts_in(vars(document))) if known is None else known
        if any(is_prose(text) and text.strip() not in known for text in texts_in(value)):
            fix = "; --pairs-as-chats (pairs_as_chats=True) uses it" * (
                isinstance(document, Pair) and plain(name) in _OF_A_CHAT
            )
            notes.append(f"the column {name!r:.40} has text that is left out{fix}")
    return noted(document, *notes)


def noted(document: Chat | Pair, *notes: str) -> Chat | Pair:
    return replace(document, notes=document.notes + notes) if notes else document


def is_prose(value: Any) -> bool:
    """Unlike an id, a label or a setting, it has several words, or is in a script without spaces."""
    return isinstance(value, str) and (" " in value.strip() or (len(value) > 8 and not value.isascii()))


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for item in value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
        yield from texts_in(item)
