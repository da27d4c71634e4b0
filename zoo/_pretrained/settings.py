"""A config.json that remembers which of its keys were understood."""

import json
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from zoo._errors import InputError

_KINDS = {int: "a whole number", float: "a finite number", bool: "true or false", str: "a string", dict: "an object"}


class Settings:
    def __init__(self, values: dict[str, Any], origin: str) -> None:
        self.values = values
        self.origin = origin
        self._unread = set(values)

    def get(self, key: str, kind: type, default: Any = ...) -> Any:
        """The value of `key`. If it is absent or null, `default`; without a default the key is required."""
        self._unread.discard(key)
        value = self.values.get(key)
        if value is None:
            if default is ...:
                raise InputError(f'{self.origin} lacks "{key}". Add it as {_KINDS[kind]}.')
            return default
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise InputError(f'"{key}" in {self.origin} must be {_KINDS[kind]}, got {json.dumps(value)}.')
        return value

    def positive(self, key: str, kind: type, default: Any = ...) -> Any:
        value = self.get(key, kind, default)
        if value is not None and value <= 0:
            raise InputError(f'"{key}" in {self.origin} must be positive, got {value}.')
        return value

    def fields(self, table: Mapping[str, tuple[str, Any]]) -> dict[str, Any]:
        """Read a table of `field: (key, default)`. The default gives the type; whole numbers are sizes."""
        return {
            field: (self.positive if type(default) is int else self.get)(key, type(default), default)
            for field, (key, default) in table.items()
        }

    def only(self, key: str, *implemented: Any) -> None:
        """Refuse any value of `key` but null and those given, because it would change the maths."""
        self._unread.discard(key)
        if (value := self.values.get(key)) is not None and value not in implemented:
            choices = " or ".join(map(json.dumps, implemented or [None]))
            raise InputError(
                f'{self.origin} sets "{key}" to {json.dumps(value)}, which changes the maths and is not implemented. '
                f"Use a checkpoint where it is {choices}."
            )

    def take(self, keys: Iterable[str]) -> dict[str, Any]:
        """Those of `keys` that are present, unchecked."""
        found = {key: self.values[key] for key in keys if key in self.values}
        self._unread -= found.keys()
        return found

    def warn_unread(self) -> None:
        if self._unread:
            warnings.warn(f"Ignoring unknown keys in {self.origin}: {', '.join(sorted(self._unread))}.", stacklevel=2)
