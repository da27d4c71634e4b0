"""A tokenizer's chat templates, as functions from messages to text."""

import re
from collections.abc import Iterable
from typing import Any

from jinja2.sandbox import SecurityError

from zoo._data.tokenize.chat.pieces import Refused
from zoo._data.tokenize.chat.sandbox import Template
from zoo._errors import InputError

Span = tuple[int, int]

OPENS, CLOSES = "\ufdd0\ufdd1", "\ufdd0\ufdd2"  # noncharacters, which Unicode keeps for such internal use


class Templates:
    def __init__(self, sources: dict[str, str], tokens: dict[str, str], specials: Iterable[str], origin: str) -> None:
        """`sources` are the templates by name, `tokens` their variables such as eos_token."""
        self.sources, self._tokens, self.origin = sources, tokens, origin
        self._compiled: dict[str, Template] = {}
        longest_first = sorted(specials, key=len, reverse=True)
        self.special = re.compile(rf"\s*(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def choose(self, variables: dict[str, Any], where: str) -> Template:
        name = "tool_use" if "tools" in variables and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise InputError(
                f"{where} needs a template, but the tokenizer ({self.origin}) has no chat template. Name one, with "
                "--chat-template chatml or a Jinja file, or take an instruction-tuned model or its tokenizer."
            )
        if name not in self._compiled:
            try:
                self._compiled[name] = Template(self.sources[name])
            except SecurityError as error:
                raise self._unsafe(error) from None
            except Exception as error:
                raise InputError(f"The chat template of {self.origin} is damaged ({error}). Fetch it again.") from None
        return self._compiled[name]

    def render(
        self,
        template: Template,
        variables: dict[str, Any],
        messages: list[dict[str, Any]],
        prompted: bool = False,
        marks: tuple[str, str] = ("", ""),
    ) -> str:
        """`marks` go around each `{% generation %}` block."""
        given = {"messages": messages, "add_generation_prompt": prompted, "_opens": marks[0], "_closes": marks[1]}
        try:
            return template.render(self._tokens | {"tools": None, "documents": None} | variables | given)
        except SecurityError as error:
            raise self._unsafe(error) from None
        except Exception as error:  # a template can cause any
            raise Refused(str(error)) from None

    def failure(self, error: Refused, where: str) -> InputError:
        return InputError(
            f"The chat template of {self.origin} fails on {where}: {str(error).rstrip('.')}. "
            "Mend the chat, or name another template with --chat-template."
        )

    def _unsafe(self, error: SecurityError) -> InputError:
        return InputError(f"The chat template of {self.origin} is refused as unsafe: {error}. Use another tokenizer.")


def tagged_spans(text: str, marked: str) -> list[Span] | None:
    """The `{% generation %}` blocks of `text`, from its rendering with marks. None if the marks changed the rest."""
    spans, at, parts = [], 0, re.split(f"{OPENS}(.*?){CLOSES}", marked, flags=re.DOTALL)
    for number, part in enumerate(parts):
        if number % 2:
            spans.append((at, at + len(part)))
        at += len(part)
    return spans if "".join(parts) == text else None
