"""SmolLM3: a Llama in which some layers have no RoPE."""

from typing import Any

from zoo._models.config import Config
from zoo._pretrained import common
from zoo._pretrained.family import Family
from zoo._pretrained.rope import read_rope
from zoo._pretrained.settings import Settings
from zoo._pretrained.windows import pattern, read_windows, write_windows

_DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "bos_token_id": 128000,
    "eos_token_id": 128001,
    "pad_token_id": 128004,
}


def _read_config(settings: Settings) -> dict[str, Any]:
    fields = common.read_common(settings, common.BIASES)
    settings.take(["max_window_layers"])
    rope, layers = read_rope(settings, 2_000_000.0, fields["max_length"]), fields["layers"]
    every = settings.positive("no_rope_layer_interval", int, 4)
    # Despite the key's name, 1 marks a layer with RoPE.
    rotates = settings.each("no_rope_layers", layers, (0, 1), [(n + 1) % every != 0 for n in range(layers)])
    return fields | {
        "rope": pattern([rope if flag else None for flag in rotates]),
        "windows": read_windows(settings, [not r for r in rotates], settings.get("use_sliding_window", bool, False)),
    }


def _write_config(config: Config) -> dict[str, Any]:
    keys = {
        "no_rope_layers": [int(rope is not None) for rope in config._ropes()],
        "use_sliding_window": any(config.windows),
    }
    return common.write_common(config, common.BIASES) | write_windows(config) | keys


SMOLLM3 = Family(
    architecture="SmolLM3ForCausalLM",
    read_config=_read_config,
    write_config=_write_config,
    weights=common.weights,
    defaults=common.DEFAULTS | _DEFAULTS,
)
