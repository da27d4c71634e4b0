"""What the groups of flags share."""

import math
from typing import Any

from zoo._errors import InputError


def flag(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def check_numbers(settings: Any, positive: tuple[str, ...] = (), not_negative: tuple[str, ...] = ()) -> None:
    for name in (*positive, *not_negative):
        value = getattr(settings, name)
        if value is not None and not (0 <= value < math.inf and (value or name not in positive)):
            raise InputError(f"{flag(name)} must be {'positive' if name in positive else '0 or more'}, got {value}.")
