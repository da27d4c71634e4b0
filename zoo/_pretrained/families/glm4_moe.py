"""GLM-4.5 to 4.7: ordinary attention with partial rotation, and the experts of DeepSeek-V3."""

from typing import Any

from zoo._models.config import Config
from zoo._pretrained import common, routing
from zoo._pretrained.family import Family
from zoo._pretrained.rope import first_rope, read_rope
from zoo._pretrained.settings import Settings
from zoo._pretrained.windows import refuse_windows

_OWN: dict[str, Any] = {"vocab_size": 151552, "intermediate_size": 10944, "num_hidden_layers": 46, "rms_norm_eps": 1e-5}
_OWN |= {"num_attention_heads": 96, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_OWN |= {"partial_rotary_factor": 0.5}
_OWN |= {"n_routed_experts": 128, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
_OWN |= {"moe_intermediate_size": 1408, "n_shared_experts": 1, "first_k_dense_replace": 1, "norm_topk_prob": True}


def _read_config(settings: Settings) -> dict[str, Any]:
    fields = common.read_common(settings)
    refuse_windows(settings, fields["layers"])
    fields["attention_bias"] = settings.get("attention_bias", bool) and "qkv"
    fields["qk_norm"] = "head" if settings.get("use_qk_norm", bool, False) else None
    fields["rope"] = read_rope(settings, 10_000.0, fields["max_length"], 1.0)
    return fields | routing.read_deepseek_experts(settings, fields["layers"])


def _write_config(config: Config) -> dict[str, Any]:
    keys = common.write_common(config, common.ATTENTION_BIAS) | routing.write_deepseek_experts(config)
    return keys | {"use_qk_norm": bool(config.qk_norm), "partial_rotary_factor": float(first_rope(config).fraction)}


GLM4_MOE = Family(
    architecture="Glm4MoeForCausalLM",
    read_config=_read_config,
    write_config=_write_config,
    weights=routing.deepseek_weights,
    defaults=common.DEFAULTS | _OWN,
    unused=routing.later_layers,
)
