"""What a source gives, before it is tokenized."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from zoo._errors import InputError


class Record(NamedTuple):
    value: Any  # a table's row, or a document
    where: str  # for messages
    size: int = 0  # about how many bytes of its file it took


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str
    notes: tuple[str, ...] = field(default=(), repr=False)  # for the user, each to follow "In 3 records, "


@dataclass(frozen=True)
class Chat:
    messages: list[Any]  # as the record has them
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as `tools`
    prompt: int = 0  # how many messages at the start get no loss, whoever wrote them
    system: str = ""  # the row's system prompt
    # A streamed dataset's version is a hash of the repr, so later fields stay out of it.
    template_optional: bool = field(default=False, repr=False)  # whether it is plain text where there is no template
    notes: tuple[str, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Preference:
    sides: tuple[Pair | Chat, ...] = ()  # one prompt, with the chosen answer and with the rejected one
    fault: str = ""  # why there are none
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Labelled:
    ids: np.ndarray  # [T]
    ignored: np.ndarray  # [T], true for a token that is not to be predicted


Document: TypeAlias = str | np.ndarray | Pair | Chat | Labelled | Preference
# "lenient" goes on where a chat template drops a piece. "released" reads as version 0.1 did, for the runs it began.
Reading: TypeAlias = Literal["strict", "lenient", "released"]


def document(value: Any, where: str) -> Document | None:
    """`value` as one of the kinds of document, or None if it is empty."""
    if isinstance(value, str):
        return check_text(value, where) if value and not value.isspace() else None
    if value is None or isinstance(value, Pair | Chat | Labelled | Preference):
        return value
    if isinstance(value, float) and np.isnan(value):  # pandas writes a missing value so
        return None
    if isinstance(value, list | tuple | np.ndarray | torch.Tensor):
        try:
            ids = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value)
            if ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size):
                return ids if ids.size else None
        except ValueError:  # ragged
            pass
    raise InputError(
        f"{where} holds {value!r:.60}, but a document is a string, a list of integer token ids or a list of "
        "messages. Mend it, or name another column with --text-column."
    )


def check_text(text: str, where: str) -> str:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        half = text[error.start]
        raise InputError(f"{where} has half of a surrogate pair, {half!a}, which is not text. Remove it.") from None
    return text
