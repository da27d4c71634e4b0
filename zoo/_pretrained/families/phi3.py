"""Phi-3 and Phi-4: fused projections, partial rotation and LongRoPE."""

from collections.abc import Iterator
from typing import Any

from zoo._errors import InputError
from zoo._models.config import Config
from zoo._pretrained import common
from zoo._pretrained.family import Family, Link, fuse
from zoo._pretrained.rope import ORIGINAL, first_rope, read_rope
from zoo._pretrained.settings import Settings
from zoo._pretrained.windows import first_window, read_window

_DEFAULTS = {"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5}
_DEFAULTS |= {"max_position_embeddings": 4096, ORIGINAL: 4096}
_DEFAULTS |= {"bos_token_id": 1, "eos_token_id": 32000, "pad_token_id": 32000}
_UNFUSED = {ours: common.BLOCK[ours] for ours in ("attention_norm", "attention.out", "mlp_norm", "mlp.down")}


def _read_config(settings: Settings) -> dict[str, Any]:
    fields = common.read_common(settings)
    for key in ("attention_bias", "mlp_bias", "lm_head_bias"):
        settings.only(key, False)
    rope = read_rope(settings, 10_000.0, fields["max_length"], 1.0, aliases={"su": "longrope", "yarn": "longrope"})
    return fields | {"rope": rope, "windows": read_window(settings, fields["layers"])}


def _write_config(config: Config) -> dict[str, Any]:
    rope, keys = first_rope(config), common.write_common(config)
    if rope.scaling not in (None, "longrope"):
        raise InputError(f'transformers loads no Phi-3 with "{rope.scaling}" RoPE scaling. Use "longrope" or none.')
    if (scaling := keys["rope_scaling"]) and "attention_factor" not in scaling:  # transformers 4 takes just these
        keys["rope_scaling"] = {"type": "longrope"} | {key: scaling[key] for key in ("short_factor", "long_factor")}
    keys |= {"sliding_window": first_window(config), "partial_rotary_factor": float(rope.fraction)}
    return {ORIGINAL: config.max_length} | keys


def _weights(config: Config) -> Iterator[Link]:
    yield from common.weights(config, _UNFUSED)
    rows = [heads * config.head_dim for heads in (config.heads, config.kv_heads, config.kv_heads)]
    for n in range(config.layers):
        qkv = [f"blocks.{n}.attention.{part}.weight" for part in "qkv"]
        yield fuse(qkv, f"model.layers.{n}.self_attn.qkv_proj.weight", rows)
        gate_up = [f"blocks.{n}.mlp.{part}.weight" for part in ("gate", "up")]
        yield fuse(gate_up, f"model.layers.{n}.mlp.gate_up_proj.weight", [config.mlp_dim] * 2)


PHI3 = Family(
    architecture="Phi3ForCausalLM",
    read_config=_read_config,
    write_config=_write_config,
    weights=_weights,
    defaults=common.DEFAULTS | _DEFAULTS,
)
