"""GPT-2: learned positions, LayerNorm, an MLP with no gate, and matrices stored as [in, out]."""

from collections.abc import Iterator
from typing import Any

from zoo._models.config import Config
from zoo._models.parts.scaled_attention import ScaledByLayer
from zoo._pretrained import common
from zoo._pretrained.family import Family, Link, rename, transposed
from zoo._pretrained.settings import Settings

_KEYS = {"dim": "n_embd", "layers": "n_layer", "heads": "n_head", "max_length": "n_positions"}
_FIELDS = {field: (_KEYS.get(field, key), kind) for field, (key, kind) in common.SIZES.items() if field != "mlp_dim"}
_FIELDS["norm_eps"] = ("layer_norm_epsilon", float)
_DEFAULTS: dict[str, Any] = {"vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024}
_DEFAULTS |= {"layer_norm_epsilon": 1e-5, "activation_function": "gelu_new", "tie_word_embeddings": True}
_BY_LAYER = "scale_attn_by_inverse_layer_idx"
_UNUSED = "n_ctx _num_labels summary_activation summary_first_dropout summary_proj_to_labels summary_type"
_LINEAR = {"attn.c_attn": "attention.q attention.k attention.v", "attn.c_proj": "attention.out"}
_LINEAR |= {"mlp.c_fc": "mlp.up", "mlp.c_proj": "mlp.down"}


def _read_config(settings: Settings) -> dict[str, Any]:
    fields = settings.fields(_FIELDS)
    for field in _KEYS:  # transformers takes the usual keys as other names for these
        settings.only(common.SIZES[field][0], fields[field])
    fields["mixers"] = (ScaledByLayer() if settings.get(_BY_LAYER, bool, False) else "attention",)
    settings.take([*_UNUSED.split(), "summary_use_proj", "reorder_and_upcast_attn"])  # softmax is always in float32
    fields |= {"kv_heads": fields["heads"], "head_dim": common.split_evenly(fields["dim"], fields["heads"], "GPT-2")}
    fields["mlp_dim"] = settings.positive("n_inner", int, 4 * fields["dim"])
    fields["activation"] = common.read_activation(settings, "activation_function")
    fields["attention_scale"] = None if settings.get("scale_attn_weights", bool, True) else 1.0
    fields |= {"rope": None, "learned_positions": True, "norm": "layer"}
    return fields | {"mlp_gated": False, "attention_bias": True, "mlp_bias": True}


def _write_config(config: Config) -> dict[str, Any]:
    keys = {"n_inner": config.mlp_dim, "activation_function": common.write_activation(config)}
    keys |= {_BY_LAYER: True} if ScaledByLayer() in config.mixers else {}
    return common.write_fields(config, _FIELDS) | keys | {"scale_attn_weights": config.attention_scale != 1}


def _weights(config: Config) -> Iterator[Link]:
    yield from rename({"embed": "wte", "position_embed": "wpe", "norm": "ln_f"}, theirs="transformer.")
    yield from rename({"head": "lm_head"})
    for n in range(config.layers):
        yield from rename({"attention_norm": "ln_1", "mlp_norm": "ln_2"}, f"blocks.{n}.", f"transformer.h.{n}.")
        for stored, parts in _LINEAR.items():
            for kind in ("weight", "bias"):
                names = [f"blocks.{n}.{part}.{kind}" for part in parts.split()]
                yield transposed(names, f"transformer.h.{n}.{stored}.{kind}")


GPT2 = Family(
    architecture="GPT2LMHeadModel",
    read_config=_read_config,
    write_config=_write_config,
    weights=_weights,
    defaults=_DEFAULTS | {"initializer_range": 0.02, "bos_token_id": 50256, "eos_token_id": 50256},
    prefix="transformer.",
    buffers=r"(transformer\.)?h\.\d+\.attn\.(masked_)?bias",
)
