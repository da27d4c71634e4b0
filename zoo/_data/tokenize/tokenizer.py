"""Text to token ids and back, with the ids that transformers gives."""

import builtins
import hashlib
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tokenizers
from torch import Tensor

from zoo._data.read import limits
from zoo._data.read.rows import chat_of, is_chat
from zoo._errors import InputError, reason
from zoo._parsing import parse_json

if TYPE_CHECKING:
    from zoo._data.tokenize.chat.format import ChatFormat

# All that belongs to a checkpoint's tokenizer, as glob patterns.
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
_END_OF_TEXT = "<|endoftext|>"
_CHATML, _CHATML_TOKENS = Path(__file__).parent / "chat" / "chatml.jinja", ("<|im_start|>", "<|im_end|>")
_CHUNK, _CONTEXT = 1 << 17, 512  # characters
_END_OF_WORD = re.compile(r"(?<=\w)\W")


class Tokenizer:
    """Made by `zoo.load_tokenizer(name)` or `Tokenizer.bytes()`.

    >>> Tokenizer.bytes().encode("hé")
    [104, 195, 169]
    """

    vocab_size: int  # one more than the largest id
    eos_id: int  # ends each document

    def __init__(self, files: dict[str, builtins.bytes], origin: str) -> None:
        # The files are held in memory, so that `save` works after their folder has gone.
        self._files = files
        self._origin = origin
        try:
            self._backend = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        except Exception as error:  # tokenizers has no narrower class
            raise InputError(f"tokenizer.json in {origin} is damaged ({error}). Fetch it again.") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        config = _settings(files, "special_tokens_map.json", origin) | _settings(files, "tokenizer_config.json", origin)
        self._config = config
        self._backend.encode_special_tokens = bool(config.get("split_special_tokens"))
        eos = config.get("eos_token") or _END_OF_TEXT  # GPT-2's files name none
        try:
            self._add_tokens(config.get("added_tokens_decoder") or {})
            eos_id = self._backend.token_to_id(eos["content"] if isinstance(eos, dict) else eos)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"tokenizer_config.json in {origin} is damaged ({error!r}). Fetch it again.") from None
        if eos_id is None:
            raise InputError(
                f"The tokenizer in {origin} has no end-of-text token. "
                'Set "eos_token" in its tokenizer_config.json to a token of the vocabulary.'
            )
        self.eos_id = eos_id
        self.vocab_size = max(self._backend.get_vocab().values()) + 1

    @staticmethod
    def _from_folder(folder: str | os.PathLike[str], name: str | None = None) -> "Tokenizer":
        """The tokenizer of the checkpoint in `folder`. Messages call it `name`."""
        folder = Path(folder)
        if not (folder / "tokenizer.json").is_file():
            raise InputError(
                f"There is no tokenizer.json in {folder}. Copy it from the model's repository, or write it with "
                "transformers: AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
            )
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in tokenizer_files(folder)}
        return _Bytes() if files == _byte_files() else Tokenizer(files, name or str(folder))

    @staticmethod
    def bytes() -> "Tokenizer":
        """Ids 0 to 255 are the bytes of UTF-8. 256 is the end of a text, and no text encodes to it."""
        return _Bytes()

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with the special tokens (such as a leading one) that the checkpoint adds.

        A text that already has them gets no second ones.
        """
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """`encode` of each text, in parallel."""
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise TypeError("encode takes one string, and encode_batch a list of strings.")
        return [ids[self._once(ids)].tolist() for ids in self._encode_arrays(texts)]

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        generation_prompt: bool = True,
        **options: Any,
    ) -> list[int]:
        """The ids of a chat as its template writes it, by default followed by the start of an answer.

        Messages are read and checked as for training, so a piece that the template drops is an error. `options` are
        variables of the template, such as `enable_thinking=False`.

        >>> tokenizer = zoo.load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "Hi"}])[-10:])
        '<|im_start|>user\\nHi<|im_end|>\\n<|im_start|>assistant\\n'
        """
        if "add_generation_prompt" in options:
            raise InputError("encode_chat has no add_generation_prompt. Pass generation_prompt= in its place.")
        row = {"tools": tools, "chat_template_kwargs": options}
        if not is_chat(messages) or (chat := chat_of(row, messages, "The chat")) is None:
            raise InputError(f'A chat is a list like [{{"role": "user", "content": "Hello"}}], got {messages!r:.60}.')
        if options:
            words = self._chat_format.templates.choose(chat.variables, "The chat").names
            if unused := sorted(options.keys() - words):
                raise InputError(f"The chat template of {self._origin} has no variable {unused[0]}. Leave it out.")
        return self._ids([self._chat_format.prompt(chat, "The chat", generation_prompt)])[0].tolist()

    def decode(self, ids: Sequence[int] | Tensor) -> str:
        """The text of ids [T], special tokens included."""
        array = np.asarray(ids.tolist() if isinstance(ids, Tensor) else ids)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise ValueError(f"decode takes one row of integers, got {array.dtype} of shape {array.shape}.")
        # tokenizers would silently drop such an id.
        if (unknown := array[(array < 0) | (array >= self.vocab_size)]).size:
            raise InputError(f"Token id {unknown[0]} is outside the tokenizer's ids, 0 to {self.vocab_size - 1}.")
        return self._backend.decode(array.tolist(), skip_special_tokens=False)

    def _decode_known(self, ids: list[int]) -> str:
        """Many models have more rows than the tokenizer has ids. Such an id decodes to nothing."""
        return self._backend.decode(ids, skip_special_tokens=False)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the files that `zoo.load_tokenizer` and transformers load, in place of any tokenizer that is there."""
        folder = Path(folder)
        for stale in tokenizer_files(folder):
            stale.unlink()
        for name, content in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    @cached_property
    def _fingerprint(self) -> str:
        """A hash of all that decides the ids. It is the same on any machine and after `save`."""
        added = sorted((i, token.content) for i, token in self._backend.get_added_tokens_decoder().items())
        settings = json.dumps([self.eos_id, self._backend.encode_special_tokens, added])
        if templates := self._chat_templates():
            settings += json.dumps([templates, self._named_tokens()], sort_keys=True)
        return hashlib.sha256(self._files["tokenizer.json"] + settings.encode()).hexdigest()[:32]

    def __repr__(self) -> str:
        return f"Tokenizer({self._origin}, vocab_size={self.vocab_size}, eos_id={self.eos_id})"

    @cached_property
    def _chat_format(self) -> "ChatFormat":
        from zoo._data.tokenize.chat.format import ChatFormat  # jinja2 is slow to import
        from zoo._data.tokenize.chat.template import Templates

        added = self._backend.get_added_tokens_decoder().values()
        specials = {token.content for token in added if token.special} | set(self._named_tokens().values())
        return ChatFormat(Templates(self._chat_templates(), self._named_tokens(), specials - {""}, self._origin))

    def _with_template(self, name: str | os.PathLike[str]) -> "Tokenizer":
        """With "chatml", or the Jinja file of that name, as its only chat template."""
        path = _CHATML if name == "chatml" else Path(name).expanduser()
        try:
            source = path.read_bytes()
            source = source.decode(json.detect_encoding(source)).replace("\r\n", "\n").encode()
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"A chat template is chatml or a Jinja file, but {path} cannot be read: {reason(error)}."
            ) from None
        if path is _CHATML and (absent := [x for x in _CHATML_TOKENS if self._ids([x])[0].size > 1]):
            raise InputError(
                f"The template chatml needs tokens that the tokenizer ({self._origin}) lacks. "
                f"Train with --add-tokens {' '.join(map(repr, absent))}, or name a Jinja file of your own."
            )
        files = {name: content for name, content in self._files.items() if "chat_template" not in name}
        if "chat_template" in (config := _settings(files, "tokenizer_config.json", self._origin)):
            del config["chat_template"]  # some programs read only this one
            files["tokenizer_config.json"] = json.dumps(config, indent=2).encode()
        tokenizer = Tokenizer(files | {"chat_template.jinja": source}, self._origin)
        tokenizer._chat_format.templates.origin = str(name)
        tokenizer._chat_format.templates.choose({}, "This")  # a damaged one is refused now
        return tokenizer

    def _turn_end_ids(self) -> list[int]:
        """The tokens with which the chat template ends an answer or a call."""
        if self._backend.encode_special_tokens or not self._chat_templates():
            return []
        return [i for i in map(self._backend.token_to_id, self._chat_format.turn_ends) if i is not None]

    def _chat_templates(self) -> dict[str, str]:
        """By name. Files of their own come before the settings."""
        files = {Path(name).stem: content for name, content in self._files.items() if name.endswith(".jinja")}
        if files:
            texts = {name: content.decode("utf-8-sig", "replace") for name, content in files.items()}
            return {"default" if name == "chat_template" else name: text for name, text in texts.items()}
        given = (_settings(self._files, "chat_template.json", self._origin) | self._config).get("chat_template") or {}
        if isinstance(given, list):
            return {str(each.get("name")): each.get("template", "") for each in given if isinstance(each, dict)}
        return given if isinstance(given, dict) else {"default": given}

    def _named_tokens(self) -> dict[str, str]:
        extra = self._config.get("extra_special_tokens")
        named = {"eos_token": self._backend.id_to_token(self.eos_id)} | self._config
        named |= extra if isinstance(extra, dict) else {}
        named = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
        return {name: token for name, token in named.items() if name.endswith("_token") and isinstance(token, str)}

    def _encode_with_offsets(self, texts: list[str], special: bool) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids [T], and the characters [T, 2] at which each token starts and ends."""
        encodings = self._backend.encode_batch(texts, add_special_tokens=special)
        return [(np.array(each.ids, np.uint32), np.array(each.offsets, np.int64).reshape(-1, 2)) for each in encodings]

    def _encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        short = iter(self._ids([text for text in texts if len(text) <= _CHUNK], special=True))
        return [next(short) if len(text) <= _CHUNK else self._encode_long(text) for text in texts]

    @cached_property
    def _added_ids(self) -> tuple[list[int], list[int]]:
        """The special tokens before and after any text. In a sample, they are those without a sequence id."""
        sample = self._backend.encode("a")
        inside = [at for at, sequence in enumerate(sample.sequence_ids) if sequence is not None] or [len(sample)]
        return sample.ids[: inside[0]], sample.ids[inside[-1] + 1 :]

    def _once(self, ids: np.ndarray) -> slice:
        """The part of a text's ids [T] without the added tokens that the text itself spells next to them."""
        before, after = self._added_ids
        start = len(before) if before and ids[: 2 * len(before)].tolist() == 2 * before else 0
        return slice(start, -len(after) if after and ids[-2 * len(after) :].tolist() == 2 * after else None)

    def _ids(self, texts: list[str], special: bool = False) -> list[np.ndarray]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=special)
        return [np.array(each.ids, np.uint32) for each in encodings]

    def _encode_long(self, text: str) -> np.ndarray:
        """Encode in overlapping chunks, as tokenizers needs a hundred times a text's size in memory.

        Chunks meet at ends of words that no token crosses. Each starts with some context, whose ids are dropped, so
        that it is not taken for a text's start. The ids are exact if no token depends on text beyond that context.
        """
        spans, start, skip = [], 0, 0
        for near in range(_CHUNK, len(text) - _CHUNK // 2, _CHUNK):
            for end_of_word in itertools.islice(_END_OF_WORD.finditer(text, near, near + _CHUNK // 2), 16):
                cut = end_of_word.start()
                before, around = self._ids([text[cut - _CONTEXT : cut], text[cut - _CONTEXT : cut + _CONTEXT]])
                if np.array_equal(before, around[: len(before)]):  # no token lies across the cut
                    spans.append((start, cut, skip))
                    start, skip = cut - _CONTEXT, len(before)
                    break
        spans.append((start, len(text), skip))
        if max(end - start for start, end, _ in spans) > limits.UNBROKEN:
            raise InputError(
                f"The text has a stretch of over {limits.UNBROKEN:,} characters with no end of a word, which the "
                "tokenizer would need a hundred times as much memory for. Split it or remove it."
            )
        parts = []
        for first in range(0, len(spans), 8):
            group = spans[first : first + 8]
            encoded = self._ids([text[start:end] for start, end, _ in group])
            parts += [ids[skip:] for ids, (_, _, skip) in zip(encoded, group, strict=True)]
        before, after = (np.array(ids, np.uint32) for ids in self._added_ids)
        return np.concatenate([before, *parts, after])

    def _add_tokens(self, declared: dict[str, dict[str, Any]]) -> None:
        """Some checkpoints declare tokens in tokenizer_config.json alone."""
        known = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        for _, token in sorted(declared.items(), key=lambda item: int(item[0])):
            if token["content"] not in known:
                self._backend.add_tokens([tokenizers.AddedToken(**token)])


class _Bytes(Tokenizer):
    def __init__(self) -> None:
        super().__init__(_byte_files(), "bytes")

    def _encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


def tokenizer_files(folder: Path) -> list[Path]:
    return [path for pattern in TOKENIZER_FILES for path in folder.glob(pattern)]


def _settings(files: dict[str, bytes], name: str, origin: str) -> dict[str, Any]:
    try:
        return dict(parse_json(files.get(name, b"{}")))
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} in {origin} is damaged ({error}). Fetch it again.") from None


def _byte_files() -> dict[str, bytes]:
    """A byte-level BPE without merges."""
    # ByteLevel spells a printable byte as itself and the others, in order, from U+0100 on.
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([_END_OF_TEXT])
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _END_OF_TEXT,
        "split_special_tokens": True,  # text that spells the token is bytes like any other
        "clean_up_tokenization_spaces": False,
    }
    return {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": json.dumps(config, indent=2).encode()}
