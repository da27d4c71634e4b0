"""Documents as the model sees them, for a person to check."""

import itertools

import numpy as np

from zoo._data.tokenize.tokenizer import Tokenizer
from zoo._errors import printable

OPENS, CLOSES = "⟦", "⟧"
_CONTEXT = 8  # tokens decoded before a stretch, as some tokenizers drop a text's first space
_BAR = 40  # characters


def example(ids: np.ndarray, trained: np.ndarray, tokenizer: Tokenizer, most: int, title: str, begin: int = 0) -> str:
    """The ids [T] from `begin` on, with those that are `trained` [T] in brackets. About `most` tokens are shown."""
    length = len(ids)
    trained[0] = False  # nothing comes before it to predict it from
    stretches = list(itertools.pairwise([0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), length]))
    stretches = [(first, end) for first, end in stretches if first >= begin]
    side = length if length <= most else max(most // len(stretches) // 2, 16)

    def text(first: int, end: int) -> str:
        context = ids[max(first - _CONTEXT, 0) : first].tolist()
        before = tokenizer._decode_known(context).rstrip("\ufffd")  # the rest of that character follows
        return tokenizer._decode_known(context + ids[first:end].tolist()).rstrip("\ufffd" * (end < length))[
            len(before) :
        ]

    parts, shown = [], 0
    for first, end in stretches:
        if shown > 2 * most:
            parts.append(f" [... {length - first:,} more tokens]")
            break
        skipped = end - first - 2 * side
        if skipped > _CONTEXT:
            part = f"{text(first, first + side)} [... {skipped:,} tokens ...] {text(end - side, end)}"
        else:
            part = text(first, end)
        parts.append(OPENS + part + CLOSES if trained[first] else part)
        shown += min(end - first, 2 * side)
    heading = f"{title}: {length:,} tokens, of which {trained.sum():,} get a loss, marked {OPENS}thus{CLOSES}"
    # Indented, so that no line of the data passes for one of ours.
    return "\n  | ".join([heading, *printable("".join(parts)).split("\n")])


def histogram(lengths: np.ndarray, longest_row: int, unit: str = "documents") -> str:
    """Of the documents' lengths [documents], in ranges that double. One of them ends at the longest row."""
    ends = sorted({*(1 << n for n in range(int(lengths.max()).bit_length() + 1)), longest_row})
    counts = np.bincount(np.searchsorted(ends, lengths))
    lines = [f"{'tokens':>19} {unit:>11}"]
    for i in range(int(np.flatnonzero(counts)[0]), len(counts)):
        span, bar = f"{ends[i - 1] + 1 if i else 1:,}-{ends[i]:,}", "#" * -(-_BAR * counts[i] // counts.max())
        over = " over a row" * bool(counts[i] and ends[i] > longest_row)
        lines.append(f"{span:>19} {counts[i]:>11,} {bar}{over}".rstrip())
    return "\n".join([*lines, f"median {np.median(lengths):,.0f}, longest {lengths.max():,}"])
