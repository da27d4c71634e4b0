"""Generated tokens as text, which ends at a stop string."""

from collections.abc import Iterable, Iterator, Sequence

from zoo._data.tokenize.tokenizer import Tokenizer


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
