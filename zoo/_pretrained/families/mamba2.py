"""Mamba-2: recurrent layers alone, with no attention, positions or MLP."""

import math
from collections.abc import Iterator
from typing import Any

from zoo._errors import InputError
from zoo._models.config import Config
from zoo._pretrained import common
from zoo._pretrained.family import Family, Link, rename
from zoo._pretrained.settings import Settings

_SIZES = {"heads": "num_heads", "kv_heads": "n_groups", "head_dim": "head_dim", "state_dim": "state_size"}
# transformers does not use "max_position_embeddings" here, but keeps it.
_FIELDS = {field: entry for field, entry in common.SIZES.items() if field not in ("heads", "mlp_dim")}
_FIELDS |= {"norm_eps": ("layer_norm_epsilon", float), "conv_width": ("conv_kernel", int)}
_FIELDS |= {"conv_bias": ("use_conv_bias", bool), "mixer_bias": ("use_bias", bool)}
_DEFAULTS = common.DEFAULTS | {"vocab_size": 32768, "num_hidden_layers": 64, "max_position_embeddings": 8192}
_DEFAULTS |= {"num_heads": 128, "n_groups": 8, "head_dim": 64, "state_size": 128, "conv_kernel": 4}
_DEFAULTS |= {"layer_norm_epsilon": 1e-5, "use_conv_bias": True, "use_bias": False, "initializer_range": 0.1}
_BLOCK = {"mixer_norm": "norm"} | {f"mixer.{n}": f"mixer.{n}" for n in ("in_proj", "conv1d", "norm", "out_proj")}


def _read_config(settings: Settings) -> dict[str, Any]:
    fields = settings.fields(_FIELDS) | {field: settings.positive(key, int) for field, key in _SIZES.items()}
    if settings.positive("expand", int, 2) * fields["dim"] != fields["heads"] * fields["head_dim"]:
        raise InputError(f'In {settings.origin}, "expand" × "hidden_size" must equal "num_heads" × "head_dim".')
    settings.only("rms_norm", True)
    settings.take(["intermediate_size", "norm_before_gate", "rescale_prenorm_residual"])  # no part of the forward pass
    fields["activation"] = common.read_activation(settings, "hidden_act")
    return fields | {"mixers": ("mamba2",), "mlp_dim": 0, "rope": None, "dt_limit": read_dt_limit(settings)}


def read_dt_limit(settings: Settings) -> tuple[float, ...]:
    # transformers 5 spells infinity in a way that is valid JSON.
    limit = [
        math.inf if x == {"__float__": "Infinity"} else x for x in settings.get("time_step_limit", list, [0, math.inf])
    ]
    if not all(type(x) in (int, float) for x in limit):
        raise InputError(f'"time_step_limit" in {settings.origin} must be two numbers, got {limit}.')
    return tuple(map(float, limit))


def _write_config(config: Config) -> dict[str, Any]:
    keys: dict[str, Any] = dict(zip(_SIZES.values(), config._mixer_sizes(), strict=True))
    keys["expand"], rest = divmod(width := keys["num_heads"] * keys["head_dim"], config.dim)
    if rest:
        raise InputError(
            f"transformers needs a Mamba-2's heads × head_dim ({width}) to be a multiple of dim ({config.dim})."
        )
    keys |= {} if config.dt_limit == (0, math.inf) else {"time_step_limit": [float(x) for x in config.dt_limit]}
    return common.write_fields(config, _FIELDS) | keys | {"hidden_act": common.write_activation(config)}


def _weights(config: Config) -> Iterator[Link]:
    yield from rename({"embed": "backbone.embeddings", "head": "lm_head", "norm": "backbone.norm_f"})
    for n in range(config.layers):
        yield from rename(_BLOCK, f"blocks.{n}.", f"backbone.layers.{n}.")
        for name in ("A_log", "dt_bias", "D"):
            yield Link((f"blocks.{n}.mixer.{name}",), (f"backbone.layers.{n}.mixer.{name}",))


MAMBA2 = Family(
    architecture="Mamba2ForCausalLM",
    read_config=_read_config,
    write_config=_write_config,
    weights=_weights,
    defaults=_DEFAULTS | {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1},
    prefix="backbone.",
)
