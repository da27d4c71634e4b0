"""The token ids at which a saved model stops generating."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from zoo._models.config import Config


def stops_of(config: Config) -> list[int]:
    """Those of config.json and of generation_config.json."""
    both = config.extras, config.extras.get("generation_config") or {}
    return list(dict.fromkeys(x for each in both for x in as_ids(each.get("eos_token_id"))))


def generation_stops(config: Config) -> list[int]:
    """Those that transformers follows: generation_config.json's, or else config.json's."""
    own = as_ids((config.extras.get("generation_config") or {}).get("eos_token_id"))
    return own or as_ids(config.extras.get("eos_token_id"))


def with_stops(config: Config, ids: Iterable[int]) -> Config:
    """Both files list these too, after their own: transformers reads only one of them, and other programs the other."""
    ids, extras = list(ids), dict(config.extras)
    own, generation = as_ids(extras.get("eos_token_id")), extras.get("generation_config")
    if generation is None and own and not set(ids) <= set(own):
        generation = {key: extras[key] for key in ("bos_token_id", "pad_token_id") if extras.get(key) is not None}
    if generation is not None:
        extras["generation_config"] = _listing(generation, ids if "eos_token_id" in generation else own + ids)
    return dataclasses.replace(config, extras=_listing(extras, ids))


def as_ids(value: Any) -> list[int]:
    return [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, int)]


def _listing(keys: dict[str, Any], ids: list[int]) -> dict[str, Any]:
    own = as_ids(keys.get("eos_token_id"))
    joined = list(dict.fromkeys(own + ids))
    return keys if set(ids) <= set(own) else keys | {"eos_token_id": joined if len(joined) > 1 else joined[0]}
