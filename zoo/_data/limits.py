"""The sizes past which input is refused, before it can exhaust the memory. docs/data.md lists them."""

from zoo._errors import InputError

RECORD = 1 << 29  # characters in a text file, a line or a JSON value
ANSWERED = 1 << 23  # characters in a chat or a pair, which is tokenized in one go
MESSAGES = 10_000  # in a chat
UNBROKEN = 1 << 23  # characters with no end of a word among them


def too_large(where: str) -> InputError:
    return InputError(
        f"{where} is over the limit of {RECORD / 2**20:g} MiB for one record. Split it into several files or lines."
    )
