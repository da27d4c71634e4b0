"""Render a chat so that nothing of it is lost, and find the answers in that text, for the loss mask."""

import bisect
import contextlib
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from zoo._data.read import limits
from zoo._data.read.records import Chat, check_text
from zoo._data.tokenize.chat.answers import Answers, last_special, usual_ending
from zoo._data.tokenize.chat.messages import ROLES, SHIELD, Conversation, conversation_of, names_calls
from zoo._data.tokenize.chat.oddities import dropped_fields, oddities
from zoo._data.tokenize.chat.pieces import Piece, Refused, Rendered
from zoo._data.tokenize.chat.repairs import REPAIRS, thought_in_text
from zoo._data.tokenize.chat.sandbox import Template
from zoo._data.tokenize.chat.search import Attempt, repaired
from zoo._data.tokenize.chat.template import CLOSES, OPENS, Span, Templates, tagged_spans
from zoo._errors import InputError, warn

_QUESTION, _ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}
_CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {}}}]}


class Written(NamedTuple):
    text: str
    answers: list[Span]  # the characters that get a loss
    notes: list[str]  # what the user should know, each to follow "In 3 records, "


class ChatFormat:
    def __init__(self, templates: Templates) -> None:
        self.templates = templates

    def render(self, chat: Chat, where: str, allow_dropped: bool = False) -> Written:
        """For training."""
        template, (repairs, rendered, lost) = self._best(chat, where, prompted=False)
        if not allow_dropped and (complaint := self._complaint(rendered, lost, where)):
            raise InputError(
                f"{complaint} To train on what is left, pass --allow-dropped (in Python, allow_dropped=True)."
            )
        notes = [f"{each.note}, as the template needs" for each in REPAIRS if each in repairs and each.note]
        notes += [f"the template {' '.join(_fault(rendered, piece))}" for piece in lost]
        notes += oddities(rendered, template.words, self.turn_ends)

        turns = {turn for turn, message in enumerate(rendered.chat.messages) if message.trained}
        spans = _tagged(rendered, turns) if "_opens" in template.names else []
        answers = self._answers(template, rendered)
        spans += answers.spans(turns)
        starts = {start for start, _ in spans}
        last = (answers.text[start:end] for start, end in spans if end not in starts)
        if not all(last_special(text, self.templates.special) for text in last):
            notes.append("an answer ends in no special token, so the model does not learn to stop there")
        return Written(answers.text, sorted(spans), list(dict.fromkeys(notes)))

    def prompt(self, chat: Chat, where: str, generation_prompt: bool = True) -> str:
        """For generation."""
        _, (repairs, rendered, lost) = self._best(chat, where, generation_prompt)
        if complaint := self._complaint(rendered, lost, where):
            raise InputError(complaint)
        for note in sorted(each.note for each in repairs if each.note):
            warn(f"In the prompt, {note}, as the template needs.")
        return rendered.text

    def before_answer(self, chat: Chat, where: str) -> str:
        """Its prompt, as for generation. It is not checked, as `render` does that for the whole chat."""
        asked = replace(chat, messages=chat.messages[: chat.prompt])
        return self._best(asked, where, prompted=True)[1].rendered.text

    def continued(self, chat: Chat, where: str) -> str:
        """The text up to the end of the last message's content, for the model to go on with."""
        *earlier, last = chat.messages
        text = self.prompt(Chat([*earlier, last | {"content": last["content"] + OPENS}]), where, False)
        return text.rpartition(OPENS)[0]

    def content_of(self, reply: str) -> str:
        """What the model wrote, as the content of a message: without gpt-oss's channels, and with all of <think>."""
        with contextlib.suppress(InputError):
            if self.prompt(Chat([_QUESTION]), "A chat").rstrip().endswith("<think>"):
                return f"<think>{reply}" if "</think>" in reply else reply
            text, ((start, _),), _ = self.render(Chat([_QUESTION, _ANSWER]), "A chat")
            if opening := text[start:].partition(_ANSWER["content"])[0].strip():
                # A reply that was cut short, or a call, may have tokens that a template refuses in a message.
                return self.templates.special.sub(" ", reply.rpartition(opening)[2]).strip()
        return reply

    @cached_property
    def turn_ends(self) -> list[str]:
        """The special tokens with which the model ends an answer or a call."""
        ends = []
        for message in (_ANSWER, _CALL):
            with contextlib.suppress(InputError):
                template, (_, rendered, _) = self._best(Chat([_QUESTION, message]), "A chat", prompted=False)
                answers = self._answers(template, rendered)
                ends += [last_special(answers.text[a:b], self.templates.special) for a, b in answers.spans({1})[-1:]]
        return list(dict.fromkeys(filter(None, ends)))

    @cached_property
    def _ending(self) -> str:
        with contextlib.suppress(InputError):
            _, (_, rendered, lost) = self._best(Chat([_QUESTION, _ANSWER, _QUESTION]), "A chat", prompted=False)
            return "" if lost else usual_ending(rendered, self.templates.special)
        return ""

    def _answers(self, template: Template, rendered: Rendered) -> Answers:
        return Answers(rendered, self.templates.special, "add_generation_prompt" in template.names, self._ending)

    def _best(self, chat: Chat, where: str, prompted: bool) -> tuple[Template, Attempt]:
        def render(each: Conversation, prompted: bool = False, marks: tuple[str, str] = ("", "")) -> str:
            messages = [message.for_template() for message in each.messages]
            text = self.templates.render(template, each.variables, messages, prompted, marks)
            return text.replace(f"<{SHIELD}/", "</")

        try:
            given = conversation_of(chat, where)
            template = self.templates.choose(given.variables, where)
            if sum(len(each.content) for each in given.messages if isinstance(each.content, str)) > limits.ANSWERED:
                raise InputError(f"{where} is over the limit of {limits.ANSWERED:,} characters for a chat. Split it.")
            best = repaired(given, template.words, partial(Rendered, render=render, prompted=prompted))
        except Refused as error:
            raise self.templates.failure(error, where) from None
        except RecursionError:
            raise InputError(f"{where} is nested too deeply for a chat. Mend the record or remove it.") from None
        check_text(best.rendered.text, where)
        return template, best

    def _complaint(self, rendered: Rendered, lost: list[Piece], where: str) -> str | None:
        if not lost:
            for message, field in dropped_fields(rendered):
                if names_calls(field):
                    return (
                        f"{where}, message {message.number}: the chat template of {self.templates.origin} drops the "
                        f"field {field!r:.40}. Write the calls as tool_calls, or name a template that knows that field."
                    )
            return None
        verb, what = _fault(rendered, piece := lost[0])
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


def without_template(chat: Chat, where: str) -> tuple[str, list[Span]]:
    """The messages with blank lines between them, and the answers. The last takes in the end of the text."""
    parts, spans, size = [], [], 0
    for message in conversation_of(chat, where).messages:
        parts.append(thought_in_text(message).content)
        spans += [(size, size + len(parts[-1]) + 2)] * message.trained
        size += len(parts[-1]) + 2
    return "\n\n".join(parts), spans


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
