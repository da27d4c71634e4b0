"""The keys and the names of weights that most families took over from Llama."""

from collections.abc import Iterator, Mapping
from typing import Any

from zoo._errors import InputError
from zoo._models.config import Config
from zoo._pretrained.family import Link, rename
from zoo._pretrained.rope import first_rope, write_rope
from zoo._pretrained.settings import Settings

Table = Mapping[str, tuple[str, type]]  # field of Config: its key in config.json, and its type

SIZES: Table = {
    "vocab_size": ("vocab_size", int),
    "dim": ("hidden_size", int),
    "layers": ("num_hidden_layers", int),
    "heads": ("num_attention_heads", int),
    "mlp_dim": ("intermediate_size", int),
    "max_length": ("max_position_embeddings", int),
    "init_std": ("initializer_range", float),
    "tie_embeddings": ("tie_word_embeddings", bool),
}
ATTENTION_BIAS: Table = {"attention_bias": ("attention_bias", bool)}
BIASES: Table = {**ATTENTION_BIAS, "mlp_bias": ("mlp_bias", bool)}
DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.02,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
    "hidden_act": "silu",
}
BLOCK = {
    "attention_norm": "input_layernorm",
    "attention.q": "self_attn.q_proj",
    "attention.k": "self_attn.k_proj",
    "attention.v": "self_attn.v_proj",
    "attention.out": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
}
# Where there are norms on the outputs, "post_attention_layernorm" is one of those.
BLOCK_WITH_OUT_NORMS = BLOCK | {
    "attention_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu2": "relu2",
}
_RMS: Table = {**SIZES, "norm_eps": ("rms_norm_eps", float)}


def read_activation(settings: Settings, key: str) -> str:
    settings.only(key, *_ACTIVATIONS)
    return _ACTIVATIONS[settings.get(key, str)]


def write_activation(config: Config) -> str:
    return next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == config.activation)


def write_fields(config: Config, table: Table) -> dict[str, Any]:
    return {key: kind(getattr(config, field)) for field, (key, kind) in table.items()}


def split_evenly(dim: int, heads: int, family: str) -> int:
    if dim % heads:
        raise InputError(f"transformers needs the dim ({dim}) of a {family} to be a multiple of heads ({heads}).")
    return dim // heads


def read_common(settings: Settings, more: Table | None = None, activation: str = "hidden_act") -> dict[str, Any]:
    """All but RoPE and windows."""
    fields = settings.fields({**_RMS, **(more or {})})
    settings.take(["pretraining_tp", "cache_implementation"])
    return fields | {
        "kv_heads": settings.positive("num_key_value_heads", int, fields["heads"]),
        "head_dim": settings.positive("head_dim", int, fields["dim"] // fields["heads"]),
        "activation": read_activation(settings, activation),
    }


def write_common(config: Config, more: Table | None = None, activation: str = "hidden_act") -> dict[str, Any]:
    """All but windows."""
    keys = {"num_key_value_heads": config.kv_heads, "head_dim": config.head_dim, activation: write_activation(config)}
    return write_fields(config, {**_RMS, **(more or {})}) | keys | write_rope(first_rope(config), config.max_length)


def weights(config: Config, block: Mapping[str, str] = BLOCK) -> Iterator[Link]:
    yield from rename({"embed": "model.embed_tokens", "head": "lm_head", "norm": "model.norm"})
    for n in range(config.layers):
        yield from rename(block, f"blocks.{n}.", f"model.layers.{n}.")
