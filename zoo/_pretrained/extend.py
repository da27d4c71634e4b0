"""Extend a model's context by scaling its RoPE."""

from dataclasses import replace

from layers import Rope
from zoo._errors import InputError
from zoo._models.config import Config
from zoo._pretrained.rope import SCALINGS


def extended(config: Config, max_length: int | None, rope_scaling: str | Rope | None) -> Config:
    """The config for documents of `max_length` tokens. No weight changes its shape.

    Without `rope_scaling`, the angles stay and only a longer length is recorded. With dynamic scaling, the config's
    `max_length` is where the scaling starts, since a checkpoint has one key for both.
    """
    if not (rope_scaling is None or isinstance(rope_scaling, Rope) or rope_scaling in SCALINGS):
        raise InputError(f"The RoPE scaling must be {', '.join(SCALINGS)} or a layers.Rope, got {rope_scaling!r}.")
    if max_length is None and rope_scaling is None:
        return config
    if not isinstance(max_length, int) or max_length < 1:
        raise InputError(f"max_length must be the number of tokens to extend the context to, got {max_length!r}.")
    if config.learned_positions and max_length > config.max_length:
        raise InputError(
            f"This model has learned positions for {config.max_length} tokens, so it cannot be extended to "
            f"{max_length}. Cut documents to {config.max_length} tokens, or choose a model with RoPE."
        )
    ropes, length = config._ropes(), max(max_length, config.max_length)
    scaled: dict[Rope | None, Rope] = {}
    if rope_scaling is not None:
        if not any(ropes):
            raise InputError("This model has no RoPE to scale. Leave the scaling out.")
        # A RoPE that only sliding-window layers use, as in Gemma 3, sees no longer distances and stays as it is.
        far = {rope for n, rope in enumerate(ropes) if rope and (config._window(n) or length + 1) > config.max_length}
        scaled = {rope: _scaled(rope, rope_scaling, config, max_length) for rope in far or filter(None, ropes)}
    new = tuple(scaled.get(rope, rope) for rope in (config.rope if isinstance(config.rope, tuple) else [config.rope]))
    length = next((rope.original_length for rope in new if rope and rope.scaling == "dynamic"), length)
    return replace(config, rope=new, max_length=length)


def _scaled(rope: Rope, scaling: str | Rope, config: Config, max_length: int) -> Rope:
    if isinstance(scaling, Rope):
        # A larger theta is a way to extend. Rope's default theta, though, means that the caller forgot the model's.
        if scaling.fraction != rope.fraction or scaling.theta == Rope.theta != rope.theta:
            raise InputError(
                f"A layers.Rope replaces all of the model's, which has theta={rope.theta} and "
                f"fraction={rope.fraction}. Give it that fraction, and that theta or a larger one."
            )
        return replace(scaling, turning=min(scaling.turning, rope.turning))  # pairs that never turned must not start
    if rope.scaling not in (None, scaling):
        raise InputError(
            f'This model was trained with the RoPE scaling "{rope.scaling}", which "{scaling}" would undo. '
            f'Use "{rope.scaling}" to stretch it further, or replace it with a layers.Rope.'
        )
    ratio, pairs = max_length / config.max_length, rope._width(config._rope_dim(config._ropes().index(rope))) // 2
    if ratio <= 1:
        if rope.scaling:
            return rope
        raise InputError(
            f"This model covers {config.max_length} tokens already, so {max_length} need no RoPE scaling. "
            "Leave the scaling out, or ask for a longer length."
        )
    if rope.scaling is None:
        original = {} if scaling == "linear" else {"original_length": config.max_length}
        ones = dict.fromkeys(("short_factor", "long_factor"), (1.0,) * pairs) if scaling == "longrope" else {}
        rope = replace(rope, scaling=scaling, **original, **ones)  # type: ignore[arg-type]
    # LongRoPE finds its factors by a search, which is not done here: they grow geometrically from 1 to the ratio.
    long_factor = tuple(x * ratio ** (i / max(pairs - 1, 1)) for i, x in enumerate(rope.long_factor))
    factor = max(rope.factor, ratio) if scaling == "dynamic" else rope.factor * ratio
    return replace(rope, factor=factor, long_factor=long_factor)
