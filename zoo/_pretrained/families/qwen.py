"""Qwen2 and 2.5, with biases on queries, keys and values; and Qwen3, which normalises queries and keys instead."""

from typing import Any

from zoo._models.config import Config
from zoo._pretrained import common
from zoo._pretrained.family import Family
from zoo._pretrained.rope import read_rope
from zoo._pretrained.settings import Settings
from zoo._pretrained.windows import read_windows, write_windows

_DEFAULTS = common.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


def _read_config(settings: Settings, more: common.Table | None = None) -> dict[str, Any]:
    fields = common.read_common(settings, more)
    settings.only("use_mrope", False)
    first = settings.get("max_window_layers", int, 28)
    slides = [n >= first for n in range(fields["layers"])]
    return fields | {
        "rope": read_rope(settings, 10_000.0, fields["max_length"]),
        "windows": read_windows(settings, slides, settings.get("use_sliding_window", bool, False)),
    }


def _write_config(config: Config, more: common.Table | None = None) -> dict[str, Any]:
    first = next((n for n in range(config.layers) if config._window(n)), config.layers)
    keys = {"use_sliding_window": first < config.layers, "max_window_layers": first}
    return common.write_common(config, more) | write_windows(config) | keys


QWEN2 = Family(
    architecture="Qwen2ForCausalLM",
    read_config=lambda settings: _read_config(settings) | {"attention_bias": "qkv"},
    write_config=_write_config,
    weights=common.weights,
    defaults=_DEFAULTS,
)
QWEN3 = Family(
    architecture="Qwen3ForCausalLM",
    read_config=lambda settings: _read_config(settings, common.ATTENTION_BIAS) | {"qk_norm": "head"},
    write_config=lambda config: _write_config(config, common.ATTENTION_BIAS),
    weights=common.weights,
    defaults=_DEFAULTS | {"head_dim": 128},
)
