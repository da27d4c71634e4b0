"""RoPE settings that hold more than one RoPE, or more than RoPE."""

from collections.abc import Iterable
from typing import Any

from layers import Rope
from zoo._errors import InputError
from zoo._models.config import Config
from zoo._pretrained.rope import write_rope
from zoo._pretrained.settings import Settings
from zoo._pretrained.windows import FULL, SLIDING

# How images turn parts of a head by row and by column. For text, every part turns by the position.
MULTIMODAL = "mrope_section", "mrope_interleaved"


def take_from_rope(settings: Settings, keys: Iterable[str]) -> Settings:
    """Remove these keys from the RoPE settings, in either style, and give them."""
    found: dict[str, Any] = {}
    for name in ("rope_parameters", "rope_scaling"):
        if group := settings.get(name, dict, {}):
            found |= {key: group[key] for key in keys if key in group}
            settings.values = settings.values | {name: {key: x for key, x in group.items() if key not in keys}}
    return Settings(found, f"the RoPE settings of {settings.origin}")


def by_layer_type(settings: Settings) -> dict[str, dict[str, Any]]:
    """The set for each of the two types, perhaps empty."""
    nested = Settings(settings.get("rope_parameters", dict, {}), f'"rope_parameters" in {settings.origin}')
    if nested.values.keys() - {FULL, SLIDING}:
        raise InputError(f'{nested.origin} must hold a set for each layer type, under "{FULL}" and "{SLIDING}".')
    return {kind: nested.get(kind, dict, {}) for kind in (FULL, SLIDING)}


def ropes_by_type(config: Config, full: Rope, sliding: Rope) -> dict[str, Rope]:
    """The arguments serve for a type that no layer has. `write_config` refuses a model that has several of one type."""
    found = {SLIDING if config._window(n) else FULL: rope for n, rope in enumerate(config._ropes()) if rope}
    return {FULL: full, SLIDING: sliding} | found


def as_parameters(rope: Rope, max_length: int) -> dict[str, Any]:
    """One set of "rope_parameters", which only transformers 5 reads."""
    keys = write_rope(rope, max_length)
    return (keys["rope_scaling"] or {"rope_type": "default"}) | {"rope_theta": keys["rope_theta"]}
