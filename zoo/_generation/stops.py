"""Where a row ends, and generated tokens as text up to there."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from os.path import commonprefix

from zoo._data.tokenize.tokenizer import Tokenizer


@dataclass(frozen=True)
class Stops:
    ids: Collection[int]
    texts: Sequence[str] = ()
    tokenizer: Tokenizer | None = None
    in_prompt: bool = True  # whether a text may begin there, as in transformers

    def __call__(self, row: list[int], prompt: int) -> bool:
        """Whether the row's last token is one of the ids, or completes one of the texts."""
        if row[-1] in self.ids or self.tokenizer is None or not self.texts:
            return row[-1] in self.ids
        # A token has at least a byte. The first ones may lose a space, or be the rest of a character.
        reach = max(len(text.encode()) for text in self.texts) + 4
        tail = row[max(len(row) - reach, 0 if self.in_prompt else prompt) :]
        # Some decoders give up a whole run of bytes if one character is cut, so cuts move by up to three tokens.
        decode = self.tokenizer._decode_known
        for start in range(4):
            now = decode(tail[start:])
            if found := [text for text in self.texts if text in now]:
                old = max(len(commonprefix([now, decode(tail[start:-back])])) for back in range(1, 5))  # noqa: RUF071
                return any(text in now[max(old + 1 - len(text), 0) :] for text in found)
            if not now.startswith("\ufffd"):
                break
        return False


def as_text(tokens: Iterable[int], prompt: Sequence[int], tokenizer: Tokenizer, stops: Sequence[str]) -> Iterator[str]:
    """What the tokens add to the prompt's text, as it becomes certain, up to the first of `stops`."""
    ids = list(prompt[-8:])  # some tokenizers drop a text's first space
    start, text, shown = len(tokenizer._decode_known(ids)), "", 0
    for token in tokens:
        ids.append(token)
        text = tokenizer._decode_known(ids)[start:]
        if ends := [text.index(stop) for stop in stops if stop in text]:
            text = text[: min(ends)]
            break
        certain = text.rstrip("\ufffd")  # the rest of a character may be still to come
        started = [n for stop in stops for n in range(1, len(stop)) if certain.endswith(stop[:n])]
        if (end := len(certain) - max(started, default=0)) > shown:
            yield text[shown:end]
            shown = end
    yield text[shown:]
