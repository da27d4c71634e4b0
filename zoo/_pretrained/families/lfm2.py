"""LFM2: gated short convolutions in most layers, and attention in the others."""

from collections.abc import Iterator
from typing import Any

from zoo._errors import InputError
from zoo._models.config import Config, check_limit
from zoo._models.parts.gated_conv import GatedConv
from zoo._pretrained import common
from zoo._pretrained.family import Family, Link, rename
from zoo._pretrained.rope import first_rope, read_rope, write_rope
from zoo._pretrained.settings import Settings
from zoo._pretrained.windows import FULL, pattern

_FIELDS = {**common.SIZES, "norm_eps": ("norm_eps", float)}
_DEFAULTS = common.DEFAULTS | {"vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "norm_eps": 1e-5}
_DEFAULTS |= {"num_key_value_heads": 8, "max_position_embeddings": 128000, "tie_word_embeddings": True}
_DEFAULTS |= {"block_ffn_dim_multiplier": 1.0, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_OLD_NAMES = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}  # which win
_UNUSED = """
    block_dim block_mlp_init_scale block_norm_eps block_out_init_scale block_use_xavier_init conv_dim conv_dim_out
    conv_use_xavier_init num_heads theta
"""
_BLOCK = {f"attention.{n}": f"self_attn.{n}_proj" for n in ("q", "k", "v", "out")}
_BLOCK |= {f"attention.{n}_norm": f"self_attn.{n}_layernorm" for n in "qk"}
_BLOCK |= {f"mixer.{n}": f"conv.{n}" for n in ("in_proj", "conv", "out_proj")}
_BLOCK |= {"mlp.gate": "feed_forward.w1", "mlp.up": "feed_forward.w3", "mlp.down": "feed_forward.w2"}
_BLOCK |= {"attention_norm": "operator_norm", "mixer_norm": "operator_norm", "mlp_norm": "ffn_norm"}


def _read_config(settings: Settings) -> dict[str, Any]:
    settings.values = settings.values | {_OLD_NAMES[key]: x for key, x in settings.take(_OLD_NAMES).items()}
    fields = settings.fields(_FIELDS)
    settings.take(_UNUSED.split())
    for key in ("block_use_swiglu", "use_pos_enc"):
        settings.only(key, True)
    attending = settings.get("full_attn_idxs", list, range(layers := fields["layers"]))
    kinds = settings.each(
        "layer_types", layers, (FULL, "conv"), [FULL if n in attending else "conv" for n in range(layers)]
    )
    conv = GatedConv(conv_width=settings.positive("conv_L_cache", int, 3), bias=settings.get("conv_bias", bool, False))
    return fields | {
        "mlp_dim": _mlp_dim(settings, fields["mlp_dim"]),
        "kv_heads": settings.positive("num_key_value_heads", int, fields["heads"]),
        "head_dim": settings.positive("head_dim", int, fields["dim"] // fields["heads"]),
        "mixers": pattern(["attention" if kind == FULL else conv for kind in kinds]),
        "rope": read_rope(settings, 1_000_000.0, fields["max_length"]),
        "qk_norm": "head",
    }


def _mlp_dim(settings: Settings, stated: int) -> int:
    """As in the first Llama, the file may state the width of an MLP without a gate that has as many weights."""
    factor = settings.positive("block_ffn_dim_multiplier", float, None)
    unit = settings.positive("block_multiple_of", int, 256)
    if not settings.get("block_auto_adjust_ff_dim", bool, True):
        return stated
    width = 2 * stated // 3 if factor is None else -(-int(factor * (2 * stated // 3)) // unit) * unit
    if not width:
        raise InputError(f'"block_auto_adjust_ff_dim" in {settings.origin} leaves the MLP no width. Correct its sizes.')
    check_limit("mlp_dim", width, f"The MLP's width in {settings.origin}")
    return width


def _write_config(config: Config) -> dict[str, Any]:
    keys = common.write_fields(config, _FIELDS) | write_rope(first_rope(config), config.max_length)
    keys |= {"num_key_value_heads": config.kv_heads, "head_dim": config.head_dim, "block_auto_adjust_ff_dim": False}
    if conv := next((mixer for mixer in config.mixers if isinstance(mixer, GatedConv)), None):
        keys |= {"conv_L_cache": conv.conv_width, "conv_bias": conv.bias}
    keys["layer_types"] = [FULL if config._attends(n) else "conv" for n in range(config.layers)]
    return keys | _published_keys(config)


def _published_keys(config: Config) -> dict[str, Any]:
    """The same sizes again. transformers does without these, but programs that serve or convert LFM2 need them."""
    keys: dict[str, Any] = {"block_dim": config.dim, "conv_dim": config.dim, "block_norm_eps": float(config.norm_eps)}
    keys |= {"block_ff_dim": config.mlp_dim, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 1}
    return keys | {"full_attn_idxs": list(filter(config._attends, range(config.layers)))}


def _weights(config: Config) -> Iterator[Link]:
    yield from rename({"embed": "model.embed_tokens", "head": "lm_head", "norm": "model.embedding_norm"})
    for n in range(config.layers):
        yield from rename(_BLOCK, f"blocks.{n}.", f"model.layers.{n}.")


LFM2 = Family(
    architecture="Lfm2ForCausalLM",
    read_config=_read_config,
    write_config=_write_config,
    weights=_weights,
    defaults=_DEFAULTS,
)
