"""The characters of a rendered chat that get a loss: all that the model would write itself.

An answer's pieces lie between two gaps of the template's own text. It starts in the first, where the generation prompt
ends, and ends in the second, after the token that ends the turn. Rendering the chat only that far shows both places.
Most gaps recur, so a long chat needs few such renderings, unless each call has an id that the template writes.
"""

import itertools
import os
import re

from zoo._data.tokenize.chat.messages import Message
from zoo._data.tokenize.chat.pieces import Piece, Rendered
from zoo._data.tokenize.chat.template import Span

_SENTINEL = "\ufdd0\ufdd3"  # noncharacters, which Unicode keeps for such internal use
_LONGEST_TOKEN = 128  # characters
_WHOLE_TAGS = re.compile(r".*[\s>\]:]", re.DOTALL)


class Answers:
    def __init__(self, rendered: Rendered, special: re.Pattern[str], prompts: bool, ending: str) -> None:
        """`special` matches a special token, with any white space before it. `prompts`: the template has a generation
        prompt. `ending` is what `usual_ending` gives."""
        self._rendered, self._special, self._prompts, self._ending = rendered, special, prompts, ending
        self._current = rendered.chat.current_turn()
        self._starts: dict[str, int] = {}
        self._ends: dict[tuple[str, bool], int] = {}
        self.text = rendered.text  # `spans` adds the last answer's end token to it, if the template leaves that out

    def spans(self, turns: set[int]) -> list[Span]:
        """Those of these messages."""
        placed = sorted((piece for piece in self._rendered.pieces if piece.start >= 0), key=lambda piece: piece.start)
        runs = [list(run) for _, run in itertools.groupby(placed, key=lambda piece: piece.turn)]
        spans = []
        for i, run in enumerate(runs):
            if run[0].turn in turns:
                limit = runs[i + 1][0].start if i + 1 < len(runs) else len(self.text)
                spans.append((self._start(runs[i - 1][-1] if i else None, run[0]), self._end(run[-1], limit)))
        return spans

    def _start(self, before: Piece | None, first: Piece) -> int:
        at = before.end if before else 0
        if (gap := self.text[at : first.start]) not in self._starts:
            prompt = self._rendered.after(before, first.turn, prompted=True) if self._prompts else None
            if prompt is not None and gap.startswith(prompt):
                self._starts[gap] = len(prompt)
            else:  # what comes before a plain answer serves as the prompt
                more = [Message(0, "assistant", _SENTINEL), Message(0, "user", "?")]
                answered = self._rendered.after(before, first.turn, *more[: 1 + (first.turn < self._current)])
                prompts = [each.partition(_SENTINEL)[0] for each in (prompt, answered) if each is not None]
                self._starts[gap] = max((_shared(each, gap) for each in prompts), default=len(gap))
        return at + self._starts[gap]

    def _end(self, last: Piece, limit: int) -> int:
        gap, in_text = self.text[last.end : limit], last.kind == "content"
        if (gap, in_text) not in self._ends:
            self._ends[gap, in_text] = self._closing(last, gap)
        closing = gap[: self._ends[gap, in_text]]
        if (
            last.turn == len(self._rendered.chat.messages) - 1
            and closing == gap
            and not last_special(gap, self._special)
        ):
            closing = self._with_next_header(last, gap)
        return last.end + len(closing)

    def _closing(self, last: Piece, gap: str) -> int:
        """How much of the gap after an answer's last piece belongs to the answer."""
        if last.kind == "content" and (special := self._special.match(gap)):
            return max(special.end(), len(self._ending) * gap.startswith(self._ending))
        own = gap[: _shared(self._rendered.after(last, last.turn + 1) or "", gap)]
        if last.kind == "content":
            if special := self._special.search(own):
                return special.end()
        elif self._ending and self._ending in own:  # a call's own syntax may have special tokens too
            return own.index(self._ending) + len(self._ending)
        if last_special(own, self._special):
            return len(own.rstrip())
        return special.end() if (special := self._special.match(gap, len(own))) else len(own)

    def _with_next_header(self, last: Piece, gap: str) -> str:
        """In GLM's template the next message's header ends an answer. Without it the last would teach no stop."""
        following = Message(0, "tool" if self._rendered.chat.messages[-1].calls else "user", _SENTINEL)
        longer = self._rendered.after(last, last.turn + 1, following) or ""
        if not longer.startswith(gap) or not (special := self._special.match(longer, len(gap))):
            return gap
        self.text += special[0]
        return gap + special[0]


def usual_ending(rendered: Rendered, special: re.Pattern[str]) -> str:
    """The special tokens after the answer of a question, an answer and a question. Some templates write several."""
    answer = rendered.pieces[1]
    at_the_end = (rendered.after(answer, 2) or "").rstrip()
    if not special.sub("", at_the_end) and rendered.text.startswith(at_the_end, answer.end):
        return at_the_end
    return found[0] if (found := special.search(at_the_end)) else ""


def last_special(text: str, special: re.Pattern[str]) -> str:
    """The special token with which `text` ends, apart from white space, or ""."""
    tail = text.rstrip()[-_LONGEST_TOKEN:]
    return next((found[0].strip() for found in special.finditer(tail) if found.end() == len(tail)), "")


def _shared(a: str, b: str) -> int:
    """The length of their common start, without part of a word or a tag in which they differ."""
    common = os.path.commonprefix([a, b])  # noqa: RUF071 - these are not paths
    if common in (a, b):
        return len(common)
    return whole.end() if (whole := _WHOLE_TAGS.match(common)) else 0
