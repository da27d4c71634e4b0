"""Render a chat so that nothing of it is lost, and find the answers in that text, for the loss mask.

Templates drop or mangle what they do not expect, and say nothing. So one check follows each rendering: every piece of
every message must stand in the text as itself. Where one does not, the fewest repairs that make it so are applied.
"""

import bisect
import contextlib
import itertools
import re
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import NamedTuple

from zoo._data.read import limits
from zoo._data.read.records import Chat, check_text
from zoo._data.tokenize.chat.answers import Answers
from zoo._data.tokenize.chat.messages import REASONING, ROLES, SHIELD, Conversation, conversation_of
from zoo._data.tokenize.chat.pieces import Piece, Refused, Rendered
from zoo._data.tokenize.chat.repairs import REPAIRS, Repair, fitted, thought_in_text
from zoo._data.tokenize.chat.sandbox import Template
from zoo._data.tokenize.chat.template import CLOSES, OPENS, Span, Templates, tagged_spans
from zoo._errors import InputError

_MOST_AT_ONCE = 4  # repairs that are tried together on a chat that the template refuses
_QUESTION, _ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}
_CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {}}}]}


class Written(NamedTuple):
    text: str
    answers: list[Span]  # the characters that get a loss
    notes: list[str]  # what the user should know, each to follow "In 3 chats, "


class _Attempt(NamedTuple):
    repairs: frozenset[Repair]
    rendered: Rendered
    lost: list[Piece]


class ChatFormat:
    def __init__(self, templates: Templates) -> None:
        self.templates = templates

    def render(self, chat: Chat, where: str, allow_dropped: bool = False) -> Written:
        """For training."""
        template, (repairs, rendered, lost) = self._best(chat, where, prompted=False)
        if lost and not allow_dropped:
            go_on = " To train on what is left, pass --allow-dropped (in Python, allow_dropped=True)."
            raise InputError(self._complaint(rendered, lost[0], where) + go_on)
        notes = [f"{each.note}, as the template needs" for each in REPAIRS if each in repairs and each.note]
        notes += [f"the template {' '.join(_fault(rendered, piece))}" for piece in lost]
        notes += self._oddities(template, rendered)

        turns = {turn for turn, message in enumerate(rendered.chat.messages) if message.trained}
        spans = _tagged(rendered, turns) if "_opens" in template.names else []
        answers = self._answers(template, rendered)
        spans += answers.spans(turns)
        return Written(answers.text, sorted(spans), list(dict.fromkeys(notes)))

    def prompt(self, chat: Chat, where: str, generation_prompt: bool = True) -> str:
        """For generation."""
        _, (_, rendered, lost) = self._best(chat, where, generation_prompt)
        if lost:
            raise InputError(self._complaint(rendered, lost[0], where))
        return rendered.text

    def continued(self, chat: Chat, where: str) -> str:
        """The text up to the end of the last message's content, for the model to go on with."""
        *earlier, last = chat.messages
        text = self.prompt(Chat([*earlier, last | {"content": last["content"] + OPENS}]), where, False)
        return text.rpartition(OPENS)[0]

    def content_of(self, reply: str) -> str:
        """What the model wrote, without the template's own opening of an answer, as gpt-oss's final channel."""
        with contextlib.suppress(InputError):
            text, ((start, _),), _ = self.render(Chat([_QUESTION, _ANSWER]), "A chat")
            if opening := text[start:].partition(_ANSWER["content"])[0].strip():
                return reply.rpartition(opening)[2]
        return reply

    @cached_property
    def turn_ends(self) -> list[str]:
        """The special tokens with which the model ends an answer or a call."""
        return list(dict.fromkeys(filter(None, [self._answer_end, self._end_of(_CALL)])))

    @cached_property
    def _answer_end(self) -> str:
        return self._end_of(_ANSWER)

    def _end_of(self, message: dict) -> str:
        with contextlib.suppress(InputError):
            template, (_, rendered, _) = self._best(Chat([_QUESTION, message]), "A chat", prompted=False)
            answers = self._answers(template, rendered)
            for start, end in answers.spans({1}):
                for special in self.templates.special.finditer(answers.text, start, end):
                    if special.end() == end:
                        return special[0].strip()
        return ""

    def _answers(self, template: Template, rendered: Rendered) -> Answers:
        prompts = "add_generation_prompt" in template.names
        return Answers(rendered, self.templates.special, prompts, lambda: self._answer_end)

    def _best(self, chat: Chat, where: str, prompted: bool) -> tuple[Template, _Attempt]:
        def render(each: Conversation, prompted: bool = False, marks: tuple[str, str] = ("", "")) -> str:
            messages = [message.for_template() for message in each.messages]
            text = self.templates.render(template, each.variables, messages, prompted, marks)
            return text.replace(f"<{SHIELD}/", "</")

        try:
            given = conversation_of(chat, where)
            template = self.templates.choose(given.variables, where)
            if sum(len(each.content) for each in given.messages if isinstance(each.content, str)) > limits.ANSWERED:
                raise InputError(f"{where} is over the limit of {limits.ANSWERED:,} characters for a chat. Split it.")
            reads_reasoning = not template.words.isdisjoint(REASONING)
            # Tags of another kind would be foreign to a template that has its own way to write reasoning.
            foreign = reads_reasoning and not any("think>" in word for word in template.words)
            repairs = [each for each in REPAIRS if not (foreign and "<think>" in each.note)]
            given = fitted(given, template.words.__contains__, reads_reasoning)
            best = _repaired(given, repairs, partial(Rendered, render=render, prompted=prompted), reads_reasoning)
        except Refused as error:
            raise self.templates.failure(error, where) from None
        except RecursionError:
            raise InputError(f"{where} is nested too deeply for a chat. Mend the record or remove it.") from None
        check_text(best.rendered.text, where)
        return template, best

    def _complaint(self, rendered: Rendered, piece: Piece, where: str) -> str:
        verb, what = _fault(rendered, piece)
        answers = [each for each in rendered.pieces if each.turn >= 0 and rendered.chat.messages[each.turn].trained]
        if what == "assistant messages" and all(each.mark < 0 for each in answers):
            return (
                f"Cannot tell where the chat template of {self.templates.origin} puts the answers of {where}. Mend it "
                "to write each answer unchanged, best between {% generation %} and {% endgeneration %}."
            )
        if piece.turn >= 0:
            where = f"{where}, message {rendered.chat.messages[piece.turn].number}"
        return (
            f"{where}: the chat template of {self.templates.origin} {verb} {what}, here {piece.text!r:.80}. Take that "
            "out of the chat, or name a template that writes it: --chat-template chatml, or a Jinja file."
        )

    def _oddities(self, template: Template, rendered: Rendered) -> list[str]:
        """What is rendered faithfully, and yet unlikely to be meant."""
        roles = {message.role for message in rendered.chat.messages} - set(ROLES) - template.words
        notes = ["a message has a role that the template does not name, and gets no loss"] * bool(roles)
        if not all(piece.text for piece in rendered.pieces):
            notes.append("an answer is empty, so only its end gets a loss")
        if self._answer_end and any(self._answer_end in piece.text for piece in rendered.pieces):
            notes.append(f"a message spells {self._answer_end}, which becomes the token that ends a turn")
        return notes


def without_template(chat: Chat, where: str) -> tuple[str, list[Span]]:
    """The messages with blank lines between them, and the answers. The last takes in the end of the text."""
    parts, spans, size = [], [], 0
    for message in conversation_of(chat, where).messages:
        parts.append(thought_in_text(message).content)
        spans += [(size, size + len(parts[-1]) + 2)] * message.trained
        size += len(parts[-1]) + 2
    return "\n\n".join(parts), spans


def _repaired(
    chat: Conversation, repairs: list[Repair], render: Callable[[Conversation], Rendered], reads_reasoning: bool
) -> _Attempt:
    """A greedy search for the repairs that lose the fewest pieces. It raises the first refusal if all are refused."""
    refusals: list[Refused] = []

    def attempts(choices: Iterable[Iterable[Repair]]) -> Iterable[_Attempt]:
        for chosen in map(frozenset, choices):
            changed = chat
            for repair in filter(chosen.__contains__, repairs):
                changed = repair.apply(changed)
            try:
                rendered = render(changed)
            except Refused as error:
                refusals.append(error)
            else:
                yield _Attempt(chosen, rendered, _lost(rendered, reads_reasoning))

    best = next(iter(attempts([()])), None)
    if best and not best.lost:
        return best
    # Joining messages can be called for only after another repair.
    useful = [each for each in repairs if each.apply(chat) != chat or "joined" in each.note]
    for size in range(1, _MOST_AT_ONCE + 1):
        best = best or min(attempts(itertools.combinations(useful, size)), key=_cost, default=None)
    if best is None:
        raise refusals[0]
    while best.lost:
        choices = [best.repairs | {each} for each in useful if each not in best.repairs]
        better = min(attempts(choices), key=_cost, default=best)
        if _cost(better)[0] >= _cost(best)[0]:
            break
        best = better
    return best


def _cost(attempt: _Attempt) -> tuple[int, int]:
    """How many parts of messages are lost, and how many repairs change more than the form."""
    parts = {(piece.turn, "call" if piece.kind == "arguments" else piece.kind) for piece in attempt.lost}
    return len(parts), sum(bool(repair.note) for repair in attempt.repairs)


def _lost(rendered: Rendered, reads_reasoning: bool) -> list[Piece]:
    """The pieces that should stand in the text, and do not."""
    messages = rendered.chat.messages
    # Templates for reasoning drop it from earlier turns. gpt-oss's also does between the calls of the last.
    current = len(messages) - 1 if reads_reasoning else rendered.chat.current_turn()

    def excused(piece: Piece) -> bool:
        if piece.kind == "tool":  # some data lists the tools in its system message too
            return messages[0].role == "system" and bool(
                re.search(rf"\b{re.escape(piece.text)}\b", messages[0].content)
            )
        earlier = piece.turn < current or not messages[piece.turn].trained
        return not piece.text or (piece.kind == "reasoning" and earlier and piece.mark < 0)

    lost = [piece for piece in rendered.pieces if piece.start < 0 and not excused(piece)]
    return sorted(lost, key=lambda piece: piece.turn < 0)


def _fault(rendered: Rendered, piece: Piece) -> tuple[str, str]:
    """In words: what the template does, and to what."""
    message = rendered.chat.messages[piece.turn]
    role = message.role if message.role in ROLES else "other"
    content = {"tool": "tools' results", "other": "messages of other roles"}.get(role, f"{role} messages")
    content = "the text beside a tool call" if message.calls else content
    kinds = {"content": content, "reasoning": "reasoning", "tool": "the list of tools"}
    return "drops" if piece.mark < 0 else "changes", kinds.get(piece.kind, "tool calls")


def _tagged(rendered: Rendered, turns: set[int]) -> list[Span]:
    """The template's own `{% generation %}` blocks, for these messages. Those that they cover leave `turns`."""
    blocks = tagged_spans(rendered.text, rendered.render(rendered.chat, marks=(OPENS, CLOSES))) or []
    held: dict[int, set[int]] = {}  # for each block, the messages in it
    uncovered = set()
    for piece in rendered.pieces:
        if piece.start >= 0:
            i = bisect.bisect_right(blocks, piece.start, key=lambda block: block[0]) - 1
            if i >= 0 and piece.end <= blocks[i][1]:
                held.setdefault(i, set()).add(piece.turn)
            else:
                uncovered.add(piece.turn)
    # A block without a piece, such as a lone end token, goes with the block before it.
    spans, kept = [], True
    for i, block in enumerate(blocks):
        kept = held[i] <= turns if i in held else kept
        spans += [block] * kept
        uncovered |= held.get(i, set()) if not kept else set()
    turns &= uncovered
    return spans
