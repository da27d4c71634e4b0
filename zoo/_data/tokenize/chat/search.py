"""The form of a chat of which the template loses least.

Templates drop or mangle what they do not expect, and say nothing. So one check follows each rendering: every piece of
every message must stand in the text as itself. Where one does not, a greedy search adds the repairs that help most.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from zoo._data.read.rows import REASONING
from zoo._data.tokenize.chat.messages import Conversation, function_of
from zoo._data.tokenize.chat.pieces import Piece, Refused, Rendered
from zoo._data.tokenize.chat.repairs import ALTERNATING, REASONING_IN_TEXT, REPAIRS, Repair, fitted

# How many repairs are tried together: on a chat that the template refuses, and on one that it drops a piece of.
_AGAINST_A_REFUSAL, _AGAINST_A_LOSS = 4, 2


class Attempt(NamedTuple):
    repairs: frozenset[Repair]
    rendered: Rendered
    lost: list[Piece]


def repaired(chat: Conversation, words: set[str], render: Callable[[Conversation], Rendered]) -> Attempt:
    """`words` are those of the template. Raises its first refusal if it refuses every form."""
    has_field = not words.isdisjoint(REASONING)
    # <think> would be foreign to a template that has a way of its own to write reasoning.
    foreign = has_field and not any("think>" in word for word in words)
    repairs = [each for each in REPAIRS if not (foreign and each is REASONING_IN_TEXT)]
    best = _search(fitted(chat, words, has_field), repairs, render, has_field)
    if best.lost and foreign:  # where the user wrote the tags, they may stay
        return min(best, _search(fitted(chat, words, False), repairs, render, has_field), key=_cost)
    return best


def _search(
    chat: Conversation, repairs: list[Repair], render: Callable[[Conversation], Rendered], has_field: bool
) -> Attempt:
    refusals: list[Refused] = []

    def attempts(choices: Iterable[Iterable[Repair]]) -> Iterator[Attempt]:
        for chosen in map(frozenset, choices):
            changed = chat
            for repair in filter(chosen.__contains__, repairs):
                changed = repair.apply(changed)
            try:
                rendered = render(changed)
            except Refused as error:
                refusals.append(error)
            else:
                yield Attempt(chosen, rendered, _lost(rendered, has_field))

    def improved(best: Attempt | None, most: int) -> Attempt | None:
        applied = best.repairs if best else frozenset()
        for size in range(1, most + 1):
            more = itertools.combinations([each for each in useful if each not in applied], size)
            found = min(attempts(map(applied.union, more)), key=_cost, default=None)
            if found and (best is None or _cost(found)[0] < _cost(best)[0]):
                return found
        return None

    best = next(attempts([()]), None)
    if best and not best.lost:
        return best
    # Messages may need joining only after another repair.
    useful = [each for each in repairs if each is ALTERNATING or each.apply(chat) != chat]
    if not (best := best or improved(None, _AGAINST_A_REFUSAL)):
        raise refusals[0]
    while best.lost and (better := improved(best, _AGAINST_A_LOSS)):
        best = better
    return best


def _cost(attempt: Attempt) -> tuple[int, int]:
    """How many parts of messages are lost, and how many repairs change more than the form."""
    parts = {(piece.turn, "call" if piece.kind == "arguments" else piece.kind) for piece in attempt.lost}
    return len(parts), sum(bool(repair.note) for repair in attempt.repairs)


def _lost(rendered: Rendered, has_field: bool) -> list[Piece]:
    """The pieces that should stand in the text, and do not."""
    messages = rendered.chat.messages
    # Templates for reasoning drop it from earlier turns. gpt-oss's also does between the calls of the last.
    current = len(messages) - 1 if has_field else rendered.chat.current_turn()

    def excused(piece: Piece) -> bool:
        if piece.kind == "tool":
            return lists_tool(rendered.chat, piece.text)
        earlier = piece.turn < current or not messages[piece.turn].trained
        return not piece.text or (piece.kind == "reasoning" and earlier and piece.mark < 0)

    lost = [piece for piece in rendered.pieces if piece.start < 0 and not excused(piece)]
    return sorted(lost, key=lambda piece: piece.turn < 0)


def lists_tool(chat: Conversation, name: str) -> bool:
    """Whether the system message describes that tool itself, as some data's does."""
    system = chat.messages[0]
    functions = (function_of(each) for each in chat.variables["tools"] if isinstance(each, dict))
    tool = next(each for each in functions if str(each.get("name")).strip() == name)
    if system.role != "system" or name not in system.content:
        return False
    return (
        bool(re.search(rf"""["']{re.escape(name)}["']""", system.content))
        or str(tool.get("description")) in system.content
    )
