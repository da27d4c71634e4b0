"""`zoo data`: what a run would train on."""

import sys
from dataclasses import dataclass
from functools import partial

from zoo._cli import settings as training
from zoo._cli.data import check_data, training_data
from zoo._cli.model import choose_model
from zoo._data.pack.preferences import Preferences
from zoo._data.tokenize.examples import histogram
from zoo._errors import printable
from zoo._training.run.upgrade import has_old_reading, reading_notice

_SHOWN = 1024  # tokens of an example


@dataclass(frozen=True, kw_only=True)
class Settings(training.Settings):
    """Show the data as the model will see it, and its lengths. It takes the flags of train, and reads no weights."""

    examples: int = 3
    """How many documents to show of each source, spread evenly from its first."""


def run(settings: Settings) -> None:
    settings.validate()
    check_data(settings, settings.accumulate)
    chosen = choose_model(settings, settings.seed, device="meta")
    read = partial(
        training_data, settings, chosen.tokenizer, chosen.model.config.vocab_size, settings.seed, settings.accumulate
    )
    out = settings.out and settings.out.expanduser()
    data = read(released=bool(out and not settings.dpo and has_old_reading(out)))
    if out and data.batches._is_released and (notice := reading_notice(out, data.batches, lambda: read().batches)):
        print(printable(notice), file=sys.stderr)
    longest_row = max(data.identity["the list of row lengths"])
    unit = "pair" if settings.dpo else "document"
    for name, corpus in data.corpora:
        count = min(settings.examples, corpus.documents)
        for index in (n * corpus.documents // count for n in range(count)):
            title = f"{printable(name)}, {unit} {index + 1:,} of {corpus.documents:,}"
            print(corpus.example(index, chosen.tokenizer, _SHOWN, title), end="\n\n")
        lengths = corpus.sizes if isinstance(corpus, Preferences) else corpus._lengths
        print(histogram(lengths, longest_row, f"{unit}s"), end="\n\n")
    print(data.summary)
