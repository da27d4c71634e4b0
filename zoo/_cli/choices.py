"""Tell the user which strategy of attention was chosen."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from parallel._internal import CHOICES


class _EachOnce(logging.Handler):
    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__()
        self._say, self._said = say, set[str]()

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) not in self._said:
            self._said.add(text)
            self._say(text)


@contextlib.contextmanager
def telling_choices(say: Callable[[str], None]) -> Iterator[None]:
    handler, level = _EachOnce(say), CHOICES.level
    CHOICES.addHandler(handler)
    CHOICES.setLevel(logging.INFO)
    try:
        yield
    finally:
        CHOICES.setLevel(level)
        CHOICES.removeHandler(handler)
