"""RoPE settings in config.json, both ways."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from layers import Rope
from zoo._errors import InputError, warn
from zoo._models.config import LARGEST, Config
from zoo._pretrained.settings import Settings

ORIGINAL = "original_max_position_embeddings"
_FRACTION = "partial_rotary_factor"
SCALINGS = ("linear", "dynamic", "llama3", "yarn", "longrope")


def read_rope(
    settings: Settings,
    default_theta: float,
    max_length: int,
    default_fraction: float | None = None,
    aliases: Mapping[str, str] | None = None,
) -> Rope:
    """transformers 4 writes `rope_theta` and `rope_scaling`; 5 writes both into `rope_parameters`.

    A family with no `default_fraction` rotates whole heads only. `aliases` are its other names for scalings.
    """
    old, new = settings.get("rope_scaling", dict, {}), settings.get("rope_parameters", dict, {})
    group = Settings(old or new, f"the RoPE settings of {settings.origin}")
    outer_theta = settings.positive("rope_theta", float, None)
    theta = group.positive("rope_theta", float, outer_theta or default_theta)
    if (old and new and not old.items() <= new.items()) or {outer_theta, new.get("rope_theta")} - {None, theta}:
        warn(
            f"The RoPE settings of {settings.origin} disagree. As in transformers 5, {old or new} and "
            f'rope_theta={theta} count. Keep either "rope_parameters", or "rope_theta" and "rope_scaling".'
        )
    if default_fraction is None:
        for place in (settings, group):
            place.only(_FRACTION, 1)
    fraction = group.positive(_FRACTION, float, settings.positive(_FRACTION, float, default_fraction or 1.0))
    settings.only("rope_interleaved", False)
    for key in ("mrope_section", "short_mscale", "long_mscale"):
        group.only(key)

    kind = group.get("rope_type", str, group.get("type", str, "default"))
    kind = (aliases or {}).get(kind, kind)
    if kind not in ("default", *SCALINGS):
        raise InputError(
            f'{settings.origin} asks for the RoPE scaling "{kind}", which is not implemented. '
            f"Use a checkpoint with one of {', '.join(SCALINGS)}, or with none."
        )
    if any(isinstance(value, dict) for value in group.values.values()):
        raise InputError(f'{settings.origin} nests "rope_parameters" by layer type. Give one set for all layers.')
    original = settings.positive(ORIGINAL, int, group.positive(ORIGINAL, int, max_length))
    options = {} if kind == "default" else _read_scaling(group, kind, original, max_length)
    try:
        rope = Rope(theta, fraction=fraction, **options)
    except ValueError as error:
        raise InputError(f"In {group.origin}: {error}") from None
    group.warn_unread()
    return simplest(rope)


def _read_scaling(group: Settings, kind: str, original: int, max_length: int) -> dict[str, Any]:
    factor = group.positive("factor", float, max_length / original if kind in ("yarn", "longrope") else ...)
    options: dict[str, Any] = {"scaling": kind, "factor": factor}
    if kind != "linear":
        options["original_length"] = max_length if kind == "dynamic" else original
    if kind == "llama3":
        options |= {key: group.positive(key, float) for key in ("low_freq_factor", "high_freq_factor")}
    elif kind == "yarn":
        options |= {key: group.positive(key, float, getattr(Rope, key)) for key in ("beta_slow", "beta_fast")}
        options["truncate"] = group.get("truncate", bool, True)
        top, bottom = (0.1 * group.get(key, float, 0.0) for key in ("mscale", "mscale_all_dim"))
        growth = math.log(max(factor, 1))
        derived = (1 + top * growth) / (1 + bottom * growth) if top and bottom else None
        options["attention_factor"] = group.positive("attention_factor", float, derived)
    elif kind == "longrope":
        options["attention_factor"] = group.positive("attention_factor", float, None)
        for key in ("short_factor", "long_factor"):
            options[key] = group.get(key, list)
            if not all(type(x) in (int, float) and abs(x) <= LARGEST for x in options[key]):
                raise InputError(f'"{key}" in {group.origin} must be a list of finite numbers, got {options[key]}.')
    return options


def read_mscale(settings: Settings) -> float:
    """YaRN's "mscale_all_dim", by which latent attention scales its scores; 0 if there is none."""
    keys = settings.get("rope_scaling", dict, {}) or settings.get("rope_parameters", dict, {})
    group = Settings(keys, f"the RoPE settings of {settings.origin}")
    if group.get("rope_type", str, group.get("type", str, None)) != "yarn":
        group.only("mscale_all_dim", 0)
    return group.get("mscale_all_dim", float, 0.0)


def write_mscale(scaling: dict[str, Any] | None, rope: Rope, all_dim: float) -> dict[str, Any] | None:
    """`scaling` with both of DeepSeek's keys. Programs that read no "attention_factor" derive it from them."""
    if scaling is None or rope.scaling != "yarn" or not all_dim:
        return scaling
    growth, amplitude = 0.1 * math.log(max(rope.factor, 1)), rope._amplitude()
    mscale = round((amplitude * (1 + all_dim * growth) - 1) / growth, 9) if growth else all_dim
    return scaling | {"mscale": mscale, "mscale_all_dim": all_dim, "attention_factor": float(amplitude)}


def simplest(rope: Rope) -> Rope:
    """The same RoPE, without an `attention_factor` that its `factor` implies."""
    implied = dataclasses.replace(rope, attention_factor=None)
    return implied if implied._amplitude() == rope._amplitude() else rope


def first_rope(config: Config) -> Rope:
    """For a family whose file has room for one RoPE. `write_config` refuses a model that has several."""
    return next(filter(None, config._ropes()), Rope())


def write_rope(rope: Rope, max_length: int) -> dict[str, Any]:
    """In the keys of transformers 4, which 5 reads too. Version 4 would silently ignore those of 5."""
    keys: dict[str, Any] = {"rope_theta": float(rope.theta)}
    scaling: dict[str, Any] = {"rope_type": rope.scaling, "factor": float(rope.factor)}
    if rope.scaling == "dynamic" and rope.original_length != max_length:
        raise InputError(
            f"transformers starts dynamic RoPE scaling at max_length ({max_length}), but original_length is "
            f"{rope.original_length}. Set the config's max_length to {rope.original_length}."
        )
    if rope.scaling in ("llama3", "yarn", "longrope"):
        scaling[ORIGINAL] = rope.original_length
    if rope.scaling == "llama3":
        scaling |= {"low_freq_factor": float(rope.low_freq_factor), "high_freq_factor": float(rope.high_freq_factor)}
    elif rope.scaling == "yarn":
        scaling |= {"beta_slow": float(rope.beta_slow), "beta_fast": float(rope.beta_fast)}
        scaling |= {} if rope.truncate else {"truncate": False}
    elif rope.scaling == "longrope":
        scaling |= {key: [float(x) for x in getattr(rope, key)] for key in ("short_factor", "long_factor")}
        keys[ORIGINAL] = rope.original_length
    # For LongRoPE, transformers 4 takes the ratio of the two lengths in place of `factor`.
    misread = rope.scaling == "longrope" and rope.factor != max_length / rope.original_length
    if rope.attention_factor is not None or misread:
        scaling["attention_factor"] = float(rope._amplitude())
    return keys | {"rope_scaling": scaling if rope.scaling else None}
