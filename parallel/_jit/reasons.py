"""Saying why a call needed another executable."""

import inspect
import reprlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from layers._masks.mask import Mask
from layers._torch.tracing import Layout
from layers._transforms.flat import AMBIENT
from layers._transforms.lift import lift
from layers._transforms.outline import outline
from parallel._torch.dtensor import to_local

_SHOWN = 3  # differences in one reason
_REMEMBERED = 32  # earlier calls to compare with


class _Fact(NamedTuple):
    key: Hashable
    text: str
    details: dict[str, str] | None = None  # of a tensor


Facts = dict[str, _Fact]


def describe_call(f: Any, args: Sequence[Any], kwargs: Mapping[str, Any], settings: Mapping[str, Hashable]) -> Facts:
    """All that the call's executable is chosen by, under the names that the caller knows. It holds no tensor."""
    try:
        parameters = inspect.signature(f).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    except ValueError:  # a built-in function
        names = []
    parts = [outline(x, names[i] if i < len(names) else f"argument {i}") for i, x in enumerate(args)]
    parts += [outline(x, f"{name}=") for name, x in kwargs.items()]
    parts += [outline(f, "f"), outline(AMBIENT.get(), "the enclosing shard_map")]
    facts = {name: _Fact(value, str(value or ("off" if value == () else value))) for name, value in settings.items()}
    masks: tuple[str, ...] = ()  # each is described as a whole
    for path, value, key in (found for part in parts for found in part):
        if path.startswith(masks):
            continue
        masks = (f"{path}.",) if isinstance(value, Mask) else ()
        while path in facts:  # two closures of one name
            path += "'"
        facts[path] = _fact(value, key)
    return facts


def _fact(value: Any, key: Hashable) -> _Fact:
    if isinstance(value, Tensor):
        (local,), (placed,) = to_local([value])
        details = {
            "shape": str(list(value.shape)),
            "dtype": str(value.dtype).removeprefix("torch."),
            "device": str(value.device),
            "placement": f"{placed.placements} on {placed.mesh}" if placed else "whole",
            "strides": str(list(Layout.of(local).strides)),
        }
        return _Fact(tuple(details.values()), f"a tensor {details['shape']}", details)
    if isinstance(value, Mask):
        lifted = lift(value)
        return _Fact((lifted.key, tuple(map(Layout.of, lifted.tensors))), repr(value))
    if type(value).__module__.startswith(("parallel.", "zoo.")) and type(value).__name__ in ("Mesh", "Model"):
        return _Fact(key, repr(value))
    if inspect.isfunction(value):
        return _Fact(key, f"{value.__name__} (line {value.__code__.co_firstlineno})")
    simple = value is None or isinstance(value, int | float | str) or type(value).__module__ in ("torch", "enum")
    return _Fact(key, reprlib.repr(value) if simple else f"a {type(value).__name__}")


class History:
    def __init__(self) -> None:
        self.reasons: list[str] = []
        self._calls: list[Facts] = []

    def add(self, facts: Facts) -> None:
        nearest = min(reversed(self._calls), key=lambda old: _distance(old, facts), default=None)
        found = ["first call"] if nearest is None else _differences(nearest, facts)
        more = [f"and {len(found) - _SHOWN} more"] * (len(found) > _SHOWN)
        self.reasons.append(
            "; ".join(found[:_SHOWN] + more)
            or "the order of a closed-over dict, or which of the inputs are one object, changed"
        )
        self._calls = [*self._calls, facts][-_REMEMBERED:]


def _distance(old: Facts, new: Facts) -> tuple[int, int]:
    """How many parts differ, and then in how many details."""
    pairs = [(old[path].details or {}, new[path].details or {}) for path in new.keys() & old.keys()]
    changed = sum(old[path].key != new[path].key for path in new.keys() & old.keys())
    return changed + len(new.keys() ^ old.keys()), sum(len(a.items() - b.items()) for a, b in pairs)


def _differences(old: Facts, new: Facts) -> list[str]:
    found = [
        f"{path}: {_change(old[path], new[path])}" for path in new if path in old and old[path].key != new[path].key
    ]
    found += [f"{path} is new" for path in new if path not in old]
    return found + [f"{path} is gone" for path in old if path not in new]


def _change(old: _Fact, new: _Fact) -> str:
    if old.details and new.details:
        changed = [name for name in new.details if old.details[name] != new.details[name]]
        changed = [name for name in changed if name != "strides" or "shape" not in changed]  # they follow it
        return ", ".join(f"{name} {old.details[name]} -> {new.details[name]}" for name in changed)
    return (
        f"{old.text} -> {new.text}" if old.text != new.text else f"{new.text} that is not the same one, or has changed"
    )
