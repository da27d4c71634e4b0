"""RoPE settings in config.json, both ways."""

import warnings
from typing import Any

from layers._nn.rope import Rope
from zoo._errors import InputError
from zoo._pretrained.settings import Settings


def read_rope(settings: Settings, default_theta: float, max_length: int) -> Rope:
    """transformers 4 writes `rope_theta` and `rope_scaling`; 5 writes both into `rope_parameters`."""
    old, new = settings.get("rope_scaling", dict, {}), settings.get("rope_parameters", dict, {})
    group = Settings(old or new, f"the RoPE settings of {settings.origin}")
    outer_theta = settings.positive("rope_theta", float, None)
    theta = group.positive("rope_theta", float, outer_theta or default_theta)
    if (old and new and not old.items() <= new.items()) or {outer_theta, new.get("rope_theta")} - {None, theta}:
        warnings.warn(
            f"The RoPE settings of {settings.origin} disagree. As in transformers 5, {old or new} and "
            f'rope_theta={theta} count. Keep either "rope_parameters", or "rope_theta" and "rope_scaling".',
            stacklevel=2,
        )
    for place in (settings, group):
        place.only("partial_rotary_factor", 1)
    settings.only("rope_interleaved", False)

    kind = group.get("rope_type", str, group.get("type", str, "default"))
    if kind == "default":
        if any(isinstance(value, dict) for value in group.values.values()):
            raise InputError(f'{settings.origin} nests "rope_parameters" by layer type. Give one set for all layers.')
        rope = Rope(theta)
    elif kind == "linear":
        rope = Rope(theta, "linear", group.positive("factor", float))
    elif kind == "llama3":
        key = "original_max_position_embeddings"
        length = settings.positive(key, int, group.positive(key, int, max_length))
        low, high = group.positive("low_freq_factor", float), group.positive("high_freq_factor", float)
        if low >= high:
            raise InputError(f'"low_freq_factor" ({low}) in {group.origin} must be below "high_freq_factor" ({high}).')
        rope = Rope(theta, "llama3", group.positive("factor", float), length, low, high)
    else:
        raise InputError(
            f'{settings.origin} asks for the RoPE scaling "{kind}", which is not implemented. '
            'Use a checkpoint with "linear", "llama3" or no scaling.'
        )
    group.warn_unread()
    return rope


def write_rope(rope: Rope) -> dict[str, Any]:
    """The keys of transformers 4, which 5 reads too. Given those of 5, 4 would use its defaults without a word."""
    scaling: dict[str, Any] = {"rope_type": rope.scaling, "factor": float(rope.factor)}
    if rope.scaling == "llama3":
        scaling["original_max_position_embeddings"] = rope.original_length
        scaling["low_freq_factor"] = float(rope.low_freq_factor)
        scaling["high_freq_factor"] = float(rope.high_freq_factor)
    return {"rope_theta": float(rope.theta), "rope_scaling": scaling if rope.scaling else None}
