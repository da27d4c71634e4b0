"""The table that a run shows at its start."""

from collections.abc import Sequence

from parallel import Buckets
from zoo._data.pack.epochs import Epochs
from zoo._data.pack.preferences import Preferences
from zoo._data.pack.steps import StepPlan
from zoo._data.pack.windows import Windows
from zoo._data.tokenize.corpus import Corpus
from zoo._data.tokenize.streams import Stream, sample_of
from zoo._errors import printable


def sources_table(rows: Sequence[tuple[str, Corpus | Stream, float | None]], longest: int) -> str:
    """For each (name, source, share of the mixture). Columns that say nothing are left out."""
    lines = [["data", "documents", "tokens", "with a loss", "over a row", "empty records", "share"]]
    if isinstance(rows[0][1], Preferences):
        lines = [["data", "pairs", "tokens", "with a loss", "left out: over a row", "left out: unusable", ""]]
    for name, source, share in rows:
        corpus = sample_of(source)
        name = printable(name)
        name = name if len(name) <= 40 else f"...{name[-37:]}"
        over = corpus.too_long if isinstance(corpus, Preferences) else int((corpus._lengths > longest).sum())
        counts = corpus.documents, corpus.tokens, over, corpus.empty_records
        documents, tokens, long, empty = (f"{count:,}" if count else "" for count in counts)
        answers = f"{corpus.targets / corpus.tokens:.1%}" if corpus.has_answers else ""
        name += " (the stream's start)" * isinstance(source, Stream)
        lines.append([name, documents, tokens, answers, long, empty, "" if share is None else f"{share:.1%}"])
    return _table(lines)


def steps_table(batches: Epochs | Windows) -> str:
    if isinstance(batches, Epochs):
        layout = batches._layout
        shapes = ", ".join(f"{steps:,} of {_shape(layout, n)}" for n, steps in layout.steps_by_length.items())
        cells = [f"{layout.steps:,}", shapes, f"{layout.padding:.1%}"]
        return _table([["steps an epoch", "buckets", "padding"], cells])
    lines = [["from step", "buckets, in a sample", "padding"]]
    for step, buckets in batches._phases.items():
        layout = _sample(batches, buckets)
        shapes = ", ".join(f"{n / layout.steps:.1%} {_shape(layout, k)}" for k, n in layout.steps_by_length.items())
        lines.append([f"{step:,}", shapes, f"{layout.padding:.1%}"])
    return _table(lines)


def _sample(batches: Windows, buckets: Buckets) -> StepPlan:
    corpora = list(map(sample_of, batches._sources))
    return next(Windows(corpora, batches._shares, {0: buckets}, 0, None, batches._packed)._windows(None)).layout


def _shape(layout: StepPlan, length: int) -> str:
    return f"{layout.buckets.rows(length)} × {length}"


def _table(lines: list[list[str]]) -> str:
    first, *others = (column for column in zip(*lines, strict=True) if any(column[1:]))
    columns = [[cell.ljust(max(map(len, first))) for cell in first]]
    columns += [[cell.rjust(max(map(len, column))) for cell in column] for column in others]
    return "\n".join("   ".join(line).rstrip() for line in zip(*columns, strict=True))
