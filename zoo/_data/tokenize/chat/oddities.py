"""What a template renders without complaint, and yet is unlikely to be meant."""

import json
from collections.abc import Iterator

from zoo._data.read.side_columns import is_prose, texts_in
from zoo._data.tokenize.chat.messages import ROLES, Message, names_calls
from zoo._data.tokenize.chat.pieces import Rendered
from zoo._data.tokenize.chat.search import lists_tool


def oddities(rendered: Rendered, words: set[str], turn_ends: list[str]) -> Iterator[str]:
    """Notes for the user. `words` are the template's."""
    messages, pieces = rendered.chat.messages, rendered.pieces
    if {message.role for message in messages} - set(ROLES) - words:
        yield "a message has a role that the template does not name, and gets no loss"
    if not all(piece.text for piece in pieces):
        yield "an answer is empty, so only its end gets a loss"
    if messages[0].trained and len(messages) == 1:
        yield "an answer has no message before it"
    if messages[-1].role == "user" and not messages[-1].was_result and any(each.trained for each in messages):
        yield "the user's last message has no answer"
    for end in turn_ends:
        if any(end in piece.text for piece in pieces):
            yield f"a message spells {end}, which becomes the token that ends a turn"
    current = rendered.chat.current_turn()
    if any(piece.kind == "reasoning" and piece.start < 0 and piece.turn >= current for piece in pieces):
        yield "the template drops the reasoning between the calls of the last turn"
    if any(piece.kind == "tool" and piece.start >= 0 and lists_tool(rendered.chat, piece.text) for piece in pieces):
        yield "the tools are listed twice, by the system message and by the template"
    if any(isinstance(tool, str) for tool in rendered.chat.variables.get("tools", ())):
        yield "a tool is only a name, where templates expect its JSON schema"
    for _, field in dropped_fields(rendered):
        yield f"the template drops the field {field!r:.40} of a message"


def dropped_fields(rendered: Rendered) -> Iterator[tuple[Message, str]]:
    """Fields that we do not know may be metadata. Those with prose, calls or a speaker's name may well not be."""

    def is_written(text: str) -> bool:
        forms = text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]
        return any(form in rendered.text for form in forms)

    for message in rendered.chat.messages:
        for field, value in message.others.items():
            matters = names_calls(field) or (field == "name" and message.role != "tool" and not message.was_result)
            if any((matters or is_prose(text)) and not is_written(text.strip()) for text in texts_in(value)):
                yield message, field
