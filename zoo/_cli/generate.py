"""`zoo generate`: continue a text or hold a conversation, printing it as it comes."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

import zoo
from zoo._cli.flags import check_numbers, flag
from zoo._data.read.decoding import encoding_of
from zoo._data.read.reading import read_text
from zoo._data.read.records import check_text
from zoo._errors import InputError, printable, reason
from zoo._generation.generate import check_seed
from zoo._generation.sampling import Sampling
from zoo._generation.stops import Stops, as_text
from zoo._generation.stream import Request, check_length, stream
from zoo._parsing import load_json
from zoo._pretrained.load import load_as
from zoo._pretrained.mistaken import ADAPTER_CONFIG, warn_of_another_base
from zoo._pretrained.source import find
from zoo._pretrained.stops import generation_stops

_RESULT = "/tool "  # starts a line that gives a tool's result


@dataclass(frozen=True)
class Settings:
    """Continue a text, or with --chat answer it, until a stop token of the checkpoint or --max-new-tokens."""

    model: str
    """A checkpoint's folder, or its name on the Hugging Face Hub."""
    prompt: str | None = None
    """The text to continue or answer."""
    prompt_file: Path | None = None
    """A file that holds it, or - for standard input."""
    chat: bool = False
    """Use the chat template. With no prompt, hold a conversation: each line of standard input is a message."""
    system: str | None = None
    """The system message, for --chat."""
    tools: Path | None = None
    """A JSON file with a list of tools, for --chat. In a conversation, a line '/tool TEXT' gives a call's result."""
    chat_template: str | None = None
    """In place of the tokenizer's own: chatml, or a Jinja file."""
    adapter: str | None = None
    """The folder or Hub name of LoRA adapters for --model."""
    stop: tuple[str, ...] = ()
    """Texts at which to stop too, as in --stop A B. They are not printed."""
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub."""
    max_new_tokens: int | None = None
    """The most tokens to add. By default 100, and 1024 for an answer."""
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int | None = None
    """Sample among this many of the likeliest tokens."""
    top_p: float | None = None
    """Sample among the fewest tokens that hold this much of the probability."""
    seed: int = 0
    """For sampling."""
    device: Literal["cpu", "cuda"] | None = None
    """By default the GPU where there is one."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """Of the weights. By default bfloat16 on a GPU, and float32 on a CPU."""
    compile: bool = True
    """Compile the decode step."""
    min_p: float | None = None
    """Sample among the tokens that are at least this many times as likely as the likeliest."""
    repetition_penalty: float = 1.0
    """Above 1, makes the tokens that are already in the text less likely."""

    def validate(self) -> None:
        check_numbers(self, but="seed")
        check_seed(self.seed, "--seed")
        for name in ("system", "tools", "chat_template"):
            if getattr(self, name) is not None and not self.chat:
                raise InputError(f"{flag(name)} is for chats. Add --chat.")
        if self.prompt is not None and self.prompt_file is not None:
            raise InputError("--prompt and --prompt-file both give the prompt. Leave one out.")
        if self.prompt is None and self.prompt_file is None and not self.chat:
            raise InputError(
                "Give a text to continue with --prompt or --prompt-file, or talk to the model with --chat."
            )
        if not all(self.stop):
            raise InputError("--stop must not be empty.")


def run(settings: Settings) -> None:
    settings.validate()
    sampling = Sampling(
        settings.temperature, settings.top_k, settings.top_p, settings.min_p, settings.repetition_penalty
    )
    prompt, tools = _prompt(settings), _tools(settings.tools)
    tokenizer = _tokenizer(settings)
    history = (
        [] if settings.system is None else [{"role": "system", "content": check_text(settings.system, "--system")}]
    )
    if settings.chat:  # a template's refusal need not wait for the weights
        tokenizer.encode_chat([*history, {"role": "user", "content": prompt or "Hello"}], tools)
    writer = _Writer(settings, tokenizer, sampling)
    if prompt is None:
        _converse(writer, history, tools)
    elif settings.chat:
        writer.write(tokenizer.encode_chat([*history, {"role": "user", "content": prompt}], tools))
    else:
        writer.write(tokenizer.encode(prompt), echo=prompt)


class _Writer:
    """The loaded model, which prints what it adds to a prompt."""

    def __init__(self, settings: Settings, tokenizer: zoo.Tokenizer, sampling: Sampling) -> None:
        self._settings, self.tokenizer, self._sampling = settings, tokenizer, sampling
        device = settings.device or ("cuda" if torch.cuda.is_available() else "cpu")
        dtype = getattr(torch, settings.dtype or ("bfloat16" if device == "cuda" else "float32"))
        self._model, self._params = load_as(lambda _: {}, settings.model, dtype, device, settings.revision)
        if settings.adapter is not None:
            self._model, self._params = zoo.lora.load(self._model, self._params, settings.adapter)
        self._stops = [tokenizer.eos_id, *generation_stops(self._model.config)]
        self._stops += tokenizer._turn_end_ids() if settings.chat else []
        self._seeds = itertools.count(settings.seed)  # so that a question asked twice can get another answer
        self._cache = zoo.Cache()  # so that a turn reads only what is new

    def write(self, ids: list[int], echo: str = "") -> str:
        settings, config = self._settings, self._model.config
        if (most := settings.max_new_tokens) is None:
            room = config.max_length + 1 - len(ids) if config.learned_positions else 1024
            most = min(max(room, 1), 1024) if settings.chat else 100
        check_length(self._model, len(ids), most)
        request = Request(most, self._sampling, Stops(self._stops), next(self._seeds) % 2**64, settings.compile)
        cut = False

        def tokens() -> Iterator[int]:
            nonlocal cut
            for token in stream(self._model, self._params, [ids], request, self._cache):
                if token.id in self._stops:
                    return
                yield token.id
            cut = True

        parts = []
        _show(echo)
        for part in as_text(tokens(), ids, self.tokenizer, settings.stop):
            _show(part)
            parts.append(part)
        _show("\n")
        if cut and settings.chat:
            print(f"warning: the answer was cut at {most:,} tokens. --max-new-tokens allows more.", file=sys.stderr)
        return "".join(parts)


def _converse(writer: _Writer, history: list[dict[str, str]], tools: Any) -> None:
    """Until the input ends. At a terminal, an error or Ctrl-C drops only the turn that it came in."""
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        with contextlib.suppress(ImportError):  # Windows has none, and needs none
            import readline  # noqa: F401 - gives `input` its line editing
        print("Ctrl-D ends the conversation, and Ctrl-C an answer.", file=sys.stderr)
    while True:
        try:
            line = input("> " if at_terminal else "")
        except EOFError:
            return _show("\n" * at_terminal)
        if not line.strip():
            continue
        role, content = ("tool", line.removeprefix(_RESULT)) if line.startswith(_RESULT) else ("user", line)
        asked = [*history, {"role": role, "content": content}]
        try:
            reply = writer.write(writer.tokenizer.encode_chat(asked, tools))
        except (InputError, KeyboardInterrupt) as error:
            if not at_terminal:
                raise
            print(f"\n{str(error) or 'Interrupted.'} That turn is left out.", file=sys.stderr)
        else:
            history = [*asked, {"role": "assistant", "content": writer.tokenizer._chat_format.content_of(reply)}]


def _prompt(settings: Settings) -> str | None:
    if (path := settings.prompt_file) is None:
        text, name = settings.prompt, "--prompt"
    elif str(path) == "-":
        text, name = sys.stdin.read().removeprefix("\ufeff"), "Standard input"
    elif path.expanduser().is_fifo():  # as from <(...), which can be read only once
        text, name = path.expanduser().read_text("utf-8-sig", "surrogateescape"), str(path)
    else:
        text, name = read_text(path.expanduser(), encoding_of(path.expanduser())), str(path)
    if text is not None and not check_text(text, name):
        raise InputError(f"{name} must not be empty.")
    # An editor ends a file with a line break, which is no part of a question.
    return text.removesuffix("\n") if text and path and settings.chat else text


def _tools(path: Path | None) -> Any:
    try:
        tools = path and load_json(path.expanduser())
    except (OSError, ValueError) as error:
        raise InputError(f"--tools takes a JSON file, but {path} cannot be read: {reason(error)}.") from None
    if path and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise InputError(f'{path} must hold a list of tools, like [{{"type": "function", "function": {{...}}}}].')
    return tools


def _tokenizer(settings: Settings) -> zoo.Tokenizer:
    """The adapter's, if it has one: it may have been trained with other tokens or another template."""
    if settings.adapter is not None:
        source = find(settings.adapter, None, ADAPTER_CONFIG)
        source.fetch(ADAPTER_CONFIG)
        warn_of_another_base(settings.model, settings.adapter, source.folder)
        if "tokenizer.json" in source.files:
            return zoo.load_tokenizer(settings.adapter, chat_template=settings.chat_template)
    return zoo.load_tokenizer(settings.model, revision=settings.revision, chat_template=settings.chat_template)


def _show(text: str) -> None:
    """A model can write a terminal's control codes. A file or a pipe gets them as they are."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
