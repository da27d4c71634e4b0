"""A source's tokens, before they are packed."""

from zoo._data.columns import Columns
from zoo._data.corpus import tokenize
from zoo._data.sources import open_sources


def load_corpus(source, tokenizer, *, text_column=None, vocab_size=None):
    (documents,) = open_sources([source], Columns(text_column))
    return tokenize(documents, tokenizer, vocab_size or tokenizer.vocab_size)
