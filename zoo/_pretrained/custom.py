"""Families that users describe in their own code."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from zoo._errors import InputError
from zoo._models.config import Config
from zoo._models.model import Model
from zoo._pretrained.families import ADDED, FAMILIES, find_family
from zoo._pretrained.family import Link, fuse
from zoo._pretrained.settings import Settings


def add_family(
    model_type: str,
    *,
    architecture: str,
    like: str = "llama",
    read: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None,
    write: Callable[[Config], Mapping[str, Any]] | None = None,
    weights: Mapping[str | tuple[str, ...], str] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> None:
    """Teach `load` and `save` another `model_type`, by how it differs from the family that it is `like`.

    Args:
        architecture: its class in transformers.
        read: the keys of config.json -> the fields of `Config` that differ. Raise for a setting that you cannot honour.
        write: a `Config` -> the keys that differ. `save` reads them back, and refuses a model that they do not give.
        weights: our name of a module or parameter -> the stored one, with "*" for a layer's number. A tuple of ours is
            stored as one tensor, one below the other.
        defaults: what transformers assumes for omitted keys, where that differs.

    >>> import zoo
    >>> add_family("my_llama", architecture="MyLlamaForCausalLM", weights={"embed": "model.words"})
    >>> model = Model(preset("tiny", family="my_llama"))
    >>> zoo.save(model, model.init(), "mine")
    >>> zoo.load("mine")[0].config.family
    'my_llama'
    """
    if not isinstance(model_type, str) or model_type in FAMILIES:
        raise InputError(f"model_type must be a name that no built-in family has, got {model_type!r}.")
    base = find_family(like, "`like`")
    names = {(ours,) if isinstance(ours, str) else ours: stored for ours, stored in (weights or {}).items()}
    for parts, stored in names.items():
        if {name.count("*") for name in (*parts, stored)} not in ({0}, {1}):
            raise InputError(f'`weights` needs one "*" on both sides or on neither, got {", ".join(parts)}: {stored}.')

    def read_config(settings: Settings) -> dict[str, Any]:
        own = dict(read(_Keys(settings))) if read else {}
        allowed = {field.name for field in dataclasses.fields(Config)} - {"family", "extras", "labels"}
        if unknown := sorted(own.keys() - allowed):
            raise InputError(f'`read` of "{model_type}" gives {", ".join(unknown)}. Return fields of zoo.Config.')
        return base.read_config(settings) | own

    def links(config: Config) -> list[Link]:
        own = list(_links(names, config))
        taken = {name for link in own for name in link.params}
        return [*(link for link in base.weights(config) if taken.isdisjoint(link.params)), *own]

    ADDED[model_type] = dataclasses.replace(
        base,
        architecture=architecture,
        read_config=read_config,
        write_config=lambda config: base.write_config(config) | dict(write(config) if write else {}),
        weights=links,
        defaults={**base.defaults, **(defaults or {})},
    )


def _links(names: Mapping[tuple[str, ...], str], config: Config) -> Iterator[Link]:
    untied = dataclasses.replace(config, tie_embeddings=False, labels=None)  # a head that is not used may be stored too
    shapes = Model(untied).shapes
    for parts, stored in names.items():
        for n in map(str, range(config.layers if "*" in stored else 1)):
            for suffix in ("", ".weight", ".bias"):
                params = [part.replace("*", n) + suffix for part in parts]
                if all(name in shapes for name in params):
                    theirs, rows = stored.replace("*", n) + suffix, [shapes[name][0] for name in params]
                    yield fuse(params, theirs, rows) if len(params) > 1 else Link((params[0],), (theirs,))


class _Keys(Mapping[str, Any]):
    """config.json as a plain mapping. A key that was looked up is not warned about."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def __getitem__(self, key: str) -> Any:
        if key not in self._settings.values:
            raise _Absent(f'{self._settings.origin} lacks "{key}". Add it there, or to the family\'s `defaults`.')
        return self._settings.take([key])[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._settings.values)

    def __len__(self) -> int:
        return len(self._settings.values)


class _Absent(InputError, KeyError):
    """A KeyError too, so that `get` and `in` work."""

    __str__ = Exception.__str__  # a KeyError would quote the message
