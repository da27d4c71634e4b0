"""Choosing names by shell-style patterns."""

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase

from layers._nn.weights import some
from zoo._errors import InputError

Patterns = str | Iterable[str]


def matching(patterns: Patterns, names: Iterable[str], what: str) -> list[str]:
    """The names that fit any pattern, in their own order. A pattern that fits none is a mistake."""
    names, found = list(names), set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (fitting := {name for name in names if fnmatchcase(name, pattern)}):
            close = difflib.get_close_matches(pattern, names, n=4, cutoff=0) or names
            raise InputError(f"No {what} has a name like {pattern!r}. The nearest are {some(close)}; * is any text.")
        found |= fitting
    return [name for name in names if name in found]
