"""The characters of a rendered chat that get a loss: all that the model would write itself.

An answer's pieces lie between two gaps of the template's own text. It starts in the first, where the generation prompt
ends, and ends in the second, after the token that ends the turn. Rendering the chat only that far shows both places.
Most gaps recur, so a long chat needs few such renderings, unless each call has an id that the template writes.
"""

import functools
import itertools
import os
import re
from collections.abc import Callable

from zoo._data.tokenize.chat.messages import Message
from zoo._data.tokenize.chat.pieces import Piece, Rendered
from zoo._data.tokenize.chat.template import Span

_SENTINEL = "\ufdd0\ufdd3"  # noncharacters, which Unicode keeps for such internal use
_WHOLE_TAGS = re.compile(r".*[\s>\]:]", re.DOTALL)


class Answers:
    def __init__(self, rendered: Rendered, special: re.Pattern[str], prompts: bool, ending: Callable[[], str]) -> None:
        """`special` matches a special token, with any white space before it. `prompts`: the template has a generation
        prompt. `ending` gives the token that ends a plain answer."""
        self._rendered, self._special, self._prompts, self._ending = rendered, special, prompts, functools.cache(ending)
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
                answered = self._rendered.after(before, first.turn, Message(0, "assistant", _SENTINEL))
                prompts = [each.partition(_SENTINEL)[0] for each in (prompt, answered) if each is not None]
                self._starts[gap] = max((_shared(each, gap) for each in prompts), default=len(gap))
        return at + self._starts[gap]

    def _end(self, last: Piece, limit: int) -> int:
        gap, in_text = self.text[last.end : limit], last.kind == "content"
        if (gap, in_text) not in self._ends:
            self._ends[gap, in_text] = self._closing(last, gap)
        closing = gap[: self._ends[gap, in_text]]
        if last.turn == len(self._rendered.chat.messages) - 1 and closing == gap and not self._is_closed(gap):
            closing = self._with_next_header(last, gap)
        return last.end + len(closing)

    def _closing(self, last: Piece, gap: str) -> int:
        """How much of the gap after an answer's last piece belongs to the answer."""
        if last.kind == "content" and (special := self._special.match(gap)):
            return special.end()
        own = gap[: _shared(self._rendered.after(last, last.turn + 1) or "", gap)]
        if last.kind == "content":
            if special := self._special.search(own):
                return special.end()
        elif (ending := self._ending()) and ending in own:  # a call's own syntax may have special tokens too
            return own.index(ending) + len(ending)
        if self._is_closed(own):
            return len(own.rstrip())
        return special.end() if (special := self._special.match(gap, len(own))) else len(own)

    def _is_closed(self, text: str) -> bool:
        return any(found.end() == len(text.rstrip()) for found in self._special.finditer(text))

    def _with_next_header(self, last: Piece, gap: str) -> str:
        """In GLM's template the next message's header ends an answer. Without it the last would teach no stop."""
        following = Message(0, "tool" if self._rendered.chat.messages[-1].calls else "user", _SENTINEL)
        longer = self._rendered.after(last, last.turn + 1, following) or ""
        if not longer.startswith(gap) or not (special := self._special.match(longer, len(gap))):
            return gap
        self.text += special[0]
        return gap + special[0]


def _shared(a: str, b: str) -> int:
    """The length of their common start, without part of a word or a tag in which they differ."""
    common = os.path.commonprefix([a, b])  # noqa: RUF071 - these are not paths
    if common in (a, b):
        return len(common)
    return whole.end() if (whole := _WHOLE_TAGS.match(common)) else 0
