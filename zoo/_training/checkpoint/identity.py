"""A run's identity: the named JSON values that must not change when it resumes, such as its model and data."""

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo._errors import InputError
from zoo._models.model import Model

_MOST = 5  # differences in one message
_ADDRESS = re.compile(" at 0x[0-9a-f]+")  # in the repr of a function, and new in each process


def check_identity(out: Path, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    if not (of_model(old) and of_model(new)):  # a step of the user's own does not show its model
        old, new = ({name: x for name, x in each.items() if name not in of_model(each)} for each in (old, new))
    if found := differences(old, as_json(new)):
        raise InputError(f"{out} holds another run: {found}. Undo that to resume it, or choose another folder.")


def of_model(identity: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that `model_identity` made."""
    return {name: x for name, x in identity.items() if name == "the model" or name.startswith("the model's ")}


def as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(dict(values), default=str))


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """In words, or "" if there are none. None counts as no entry."""
    found = [
        f"{name} was {_shown(old.get(name))} and is now {_shown(new.get(name))}"
        for name in {**new, **old}
        if old.get(name) != new.get(name)
    ]
    return "; ".join(found[:_MOST]) + f"; and {len(found) - _MOST} more" * (len(found) > _MOST)


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value)


def model_identity(model: Model) -> dict[str, Any]:
    """The config's fields that are not at their defaults, so that a field added by an upgrade blocks no resume."""
    config = getattr(model._module, "config", None)
    if not dataclasses.is_dataclass(config):
        return {"the model": type(model._module).__name__}
    return _changed_fields(config, "the model's ")


def _changed_fields(config: Any, prefix: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for field in dataclasses.fields(config):
        value, name = getattr(config, field.name), prefix + field.name
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        # `extras` does not change what is learnt. The defaults of a user's spec may change between two starts.
        if field.compare and (value != default or hasattr(config, "build")):
            found |= _described(value, name)
    return found


def _described(value: Any, name: str) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):
        return {name: type(value).__name__} | _changed_fields(value, f"{name}.")
    if isinstance(value, tuple) and any(map(dataclasses.is_dataclass, value)):
        return {key: x for i, each in enumerate(value) for key, x in _described(each, f"{name}[{i}]").items()}
    return {name: value if isinstance(value, int | float | str) else _ADDRESS.sub("", repr(value))}
