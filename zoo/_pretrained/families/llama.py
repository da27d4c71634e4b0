"""Llama 1 to 3, and the models that share their layout, such as SmolLM2 and TinyLlama."""

from collections.abc import Iterator
from typing import Any

from zoo._errors import InputError
from zoo._models.config import Config
from zoo._pretrained.family import Family, Link, rename
from zoo._pretrained.rope import read_rope, write_rope
from zoo._pretrained.settings import Settings

# Field of Config: key in config.json, and its default in transformers.
_FIELDS: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", 32000),
    "dim": ("hidden_size", 4096),
    "layers": ("num_hidden_layers", 32),
    "heads": ("num_attention_heads", 32),
    "mlp_dim": ("intermediate_size", 11008),
    "max_length": ("max_position_embeddings", 2048),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "init_std": ("initializer_range", 0.02),
    "tie_embeddings": ("tie_word_embeddings", False),
    "attention_bias": ("attention_bias", False),
    "mlp_bias": ("mlp_bias", False),
}
_BLOCK = {
    "attention_norm": "input_layernorm",
    "attention.q": "self_attn.q_proj",
    "attention.k": "self_attn.k_proj",
    "attention.v": "self_attn.v_proj",
    "attention.out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
}


def _read_config(settings: Settings) -> dict[str, Any]:
    fields = settings.fields(_FIELDS)
    settings.only("hidden_act", "silu", "swish")
    settings.only("layer_types", ["full_attention"] * fields["layers"])
    if settings.get("use_sliding_window", bool, True):
        settings.only("sliding_window")
    settings.take(["sliding_window", "pretraining_tp", "is_llama_config"])
    return fields | {
        "kv_heads": settings.positive("num_key_value_heads", int, fields["heads"]),
        "head_dim": settings.positive("head_dim", int, fields["dim"] // fields["heads"]),
        "rope": read_rope(settings, 10_000.0, fields["max_length"]),
    }


def _write_config(config: Config) -> dict[str, Any]:
    if config.dim % config.heads:
        raise InputError(f"transformers needs a Llama's dim ({config.dim}) to be a multiple of heads ({config.heads}).")
    keys = {key: type(default)(getattr(config, field)) for field, (key, default) in _FIELDS.items()}
    keys |= {"num_key_value_heads": config.kv_heads, "head_dim": config.head_dim, "hidden_act": "silu"}
    return keys | write_rope(config.rope)


def _weights(config: Config) -> Iterator[Link]:
    yield from rename({"embed": "model.embed_tokens", "head": "lm_head", "norm": "model.norm"})
    for n in range(config.layers):
        yield from rename(_BLOCK, f"blocks.{n}.", f"model.layers.{n}.")


LLAMA = Family(
    architecture="LlamaForCausalLM",
    read_config=_read_config,
    write_config=_write_config,
    weights=_weights,
    token_ids={"bos_token_id": 1, "eos_token_id": 2},
    prefix="model.",
    buffers=r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)",
)
