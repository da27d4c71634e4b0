"""GPT-NeoX and Pythia: attention and the MLP side by side, LayerNorm, and partial rotation."""

from collections.abc import Iterator
from typing import Any

from zoo._models.config import Config
from zoo._pretrained import common
from zoo._pretrained.family import Family, Link, interleaved, rename
from zoo._pretrained.rope import first_rope, read_rope, write_rope
from zoo._pretrained.settings import Settings

_FIELDS = {**common.SIZES, **common.ATTENTION_BIAS, "norm_eps": ("layer_norm_eps", float)}
_FIELDS["parallel_residual"] = ("use_parallel_residual", bool)
_DEFAULTS = common.DEFAULTS | {"vocab_size": 50432, "hidden_size": 6144, "num_hidden_layers": 44, "hidden_act": "gelu"}
_DEFAULTS |= {"num_attention_heads": 64, "intermediate_size": 24576, "layer_norm_eps": 1e-5, "attention_bias": True}
_BLOCK = {"attention_norm": "input_layernorm", "attention.out": "attention.dense", "mlp.up": "mlp.dense_h_to_4h"}
_BLOCK |= {"mlp_norm": "post_attention_layernorm", "mlp.down": "mlp.dense_4h_to_h"}


def _read_config(settings: Settings) -> dict[str, Any]:
    fields = settings.fields(_FIELDS)
    fields["activation"] = common.read_activation(settings, "hidden_act")
    settings.take(["classifier_dropout"])
    theta, fraction = settings.positive("rotary_emb_base", float, 1e4), settings.positive("rotary_pct", float, 0.25)
    settings.only("rope_theta", theta)  # transformers 4 writes these two as copies, and 5 does not read them
    settings.only("partial_rotary_factor", fraction)
    fields["rope"] = read_rope(settings, theta, fields["max_length"], fraction)
    fields |= {"kv_heads": fields["heads"], "head_dim": common.split_evenly(fields["dim"], fields["heads"], "GPT-NeoX")}
    return fields | {"norm": "layer", "mlp_gated": False, "mlp_bias": True}


def _write_config(config: Config) -> dict[str, Any]:
    rope = first_rope(config)
    keys = common.write_fields(config, _FIELDS) | write_rope(rope, config.max_length)
    theta, activation = keys.pop("rope_theta"), common.write_activation(config)
    return keys | {"rotary_emb_base": theta, "rotary_pct": float(rope.fraction), "hidden_act": activation}


def _weights(config: Config) -> Iterator[Link]:
    yield from rename({"embed": "gpt_neox.embed_in", "head": "embed_out", "norm": "gpt_neox.final_layer_norm"})
    for n in range(config.layers):
        yield from rename(_BLOCK, f"blocks.{n}.", f"gpt_neox.layers.{n}.")
        for kind in ("weight", "bias"):  # each head's query, key and value lie together
            names = [f"blocks.{n}.attention.{part}.{kind}" for part in "qkv"]
            yield interleaved(names, f"gpt_neox.layers.{n}.attention.query_key_value.{kind}", config.heads)


GPT_NEOX = Family(
    architecture="GPTNeoXForCausalLM",
    read_config=_read_config,
    write_config=_write_config,
    weights=_weights,
    defaults=_DEFAULTS | {"use_parallel_residual": True, "bos_token_id": 0, "eos_token_id": 2},
    prefix="gpt_neox.",
    buffers=r".*\.attention\.(masked_)?bias|.*rotary_emb\.inv_freq",
)
