"""Qwen3.5's text models, dense and with experts: Qwen3-Next with other projections in its recurrent layers."""

from collections.abc import Iterator
from typing import Any

from zoo._models.config import Config
from zoo._models.parts.delta_net import SplitDeltaNet
from zoo._pretrained import common
from zoo._pretrained.experts import read_experts, write_experts
from zoo._pretrained.families import qwen3_next
from zoo._pretrained.family import Family, Link, rename
from zoo._pretrained.rope import first_rope, read_rope
from zoo._pretrained.rope_sets import MULTIMODAL, as_parameters, take_from_rope
from zoo._pretrained.settings import Settings
from zoo._pretrained.windows import FULL, pattern

_SIZES = dict(zip(("heads", "key_heads", "head_dim", "key_dim", "conv_width"), qwen3_next.SIZES.values(), strict=True))
_WIDTHS = {"expert_dim": ("moe_intermediate_size", int), "shared_expert_dim": ("shared_expert_intermediate_size", int)}
_DENSE = {**qwen3_next.QWEN3_NEXT.defaults, "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288}
_DENSE |= {"num_hidden_layers": 32, "num_key_value_heads": 4}
_ROUTED = _DENSE | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts_per_tok": 8}
_ROUTED |= {"shared_expert_intermediate_size": 512}
_PROJECTIONS = {f"mixer.in_proj_{n}": f"linear_attn.in_proj_{n}" for n in ("qkv", "z", "b", "a")}


def _read_dense(settings: Settings) -> dict[str, Any]:
    fields = common.read_common(settings, common.ATTENTION_BIAS)
    settings.only("attn_output_gate", True)
    settings.only("mlp_only_layers", [])
    settings.take(["mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"])
    take_from_rope(settings, MULTIMODAL)
    recurrent = SplitDeltaNet(**{field: settings.positive(key, int) for field, key in _SIZES.items()})
    kinds = qwen3_next.read_kinds(settings, fields["layers"])
    fields["mixers"] = pattern(["attention" if kind == FULL else recurrent for kind in kinds])
    fields["rope"] = read_rope(settings, 10_000.0, fields["max_length"], 1.0)
    return fields | {"norm": "offset_rms", "qk_norm": "head", "attention_gate": True}


def _read_routed(settings: Settings) -> dict[str, Any]:
    settings.only("norm_topk_prob", True)
    return _read_dense(settings) | read_experts(settings, 256) | settings.fields(_WIDTHS) | {"mlp_dim": 0}


def _write_dense(config: Config) -> dict[str, Any]:
    keys = {key: x for key, x in common.write_common(config, common.ATTENTION_BIAS).items() if "rope_" not in key}
    rope = first_rope(config)
    keys["rope_parameters"] = as_parameters(rope, config.max_length) | {"partial_rotary_factor": float(rope.fraction)}
    if recurrent := next((mixer for mixer in config.mixers if isinstance(mixer, SplitDeltaNet)), None):
        keys |= {key: getattr(recurrent, field) for field, key in _SIZES.items()}
    return keys | qwen3_next.write_kinds(config)


def _write_routed(config: Config) -> dict[str, Any]:
    keys = _write_dense(config) | write_experts(config, "num_experts")
    del keys["intermediate_size"]
    return keys | {key: width for field, (key, _) in _WIDTHS.items() if (width := getattr(config, field))}


def _weights(config: Config) -> Iterator[Link]:
    yield from qwen3_next.QWEN3_NEXT.weights(config)
    for n in range(config.layers):
        yield from rename(_PROJECTIONS, f"blocks.{n}.", f"model.layers.{n}.")


QWEN3_5 = Family(
    architecture="Qwen3_5ForCausalLM",
    read_config=_read_dense,
    write_config=_write_dense,
    weights=_weights,
    defaults=_DENSE,
)
QWEN3_5_MOE = Family(
    architecture="Qwen3_5MoeForCausalLM",
    read_config=_read_routed,
    write_config=_write_routed,
    weights=_weights,
    defaults=_ROUTED,
)
