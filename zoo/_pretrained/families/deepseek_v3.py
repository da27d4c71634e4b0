"""DeepSeek-V3, and GLM-4.7-Flash, which has its layers: latent attention, and experts with a balancing bias."""

from dataclasses import replace
from typing import Any

from zoo._errors import InputError
from zoo._models.config import Config, check_limit
from zoo._models.latent_attention import Latent
from zoo._pretrained import common, routing
from zoo._pretrained.family import Family, Link
from zoo._pretrained.rope import first_rope, read_mscale, read_rope, write_mscale
from zoo._pretrained.settings import Settings
from zoo._pretrained.windows import pattern, refuse_windows

_SIZES = {"rank": "kv_lora_rank", "rotary_dim": "qk_rope_head_dim", "value_dim": "v_head_dim"}
_BLOCK = {"q_down": "q_a_proj", "q_norm": "q_a_layernorm", "kv_down": "kv_a_proj_with_mqa", "kv": "kv_b_proj"}
_BLOCK |= {"kv_norm": "kv_a_layernorm", "q": "q_b_proj"}
_BOTH = common.DEFAULTS | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "rope_interleave": True, "n_shared_experts": 1}
_BOTH |= {"norm_topk_prob": True, "bos_token_id": 0, "eos_token_id": 1}
_V3: dict[str, Any] = {"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61}
_V3 |= {"num_attention_heads": 128, "num_key_value_heads": 128, "max_position_embeddings": 4096, "q_lora_rank": 1536}
_V3 |= {"qk_nope_head_dim": 128, "v_head_dim": 128, "moe_intermediate_size": 2048, "first_k_dense_replace": 3}
_V3 |= {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
_GLM: dict[str, Any] = {"vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240, "num_hidden_layers": 47}
_GLM |= {"num_attention_heads": 20, "num_key_value_heads": 20, "max_position_embeddings": 202752, "q_lora_rank": 768}
_GLM |= {"qk_nope_head_dim": 192, "v_head_dim": 256, "moe_intermediate_size": 1536, "first_k_dense_replace": 1}
_GLM |= {"n_routed_experts": 64, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8}


def _read_config(settings: Settings) -> dict[str, Any]:
    fields = common.read_common(settings, common.ATTENTION_BIAS)
    refuse_windows(settings, fields["layers"])
    sizes = {field: settings.positive(key, int) for field, key in _SIZES.items()}
    sizes["query_rank"] = settings.positive("q_lora_rank", int, None)
    for field, key in (_SIZES | {"query_rank": "q_lora_rank"}).items():
        check_limit("head_dim", sizes[field], f'"{key}" in {settings.origin}')
    fields["head_dim"] = settings.positive("qk_nope_head_dim", int) + sizes["rotary_dim"]
    settings.only("qk_head_dim", fields["head_dim"])
    settings.only("head_dim", sizes["rotary_dim"])  # to transformers, the width that rotates
    settings.only("num_key_value_heads", fields["heads"])
    mscale, interleaved = read_mscale(settings), settings.get("rope_interleave", bool, False)
    fields["rope"] = read_rope(settings, 10_000.0, fields["max_length"])
    fields["mixers"] = (Latent(**sizes, interleaved=interleaved, mscale=mscale),)
    return fields | routing.read_deepseek_experts(settings, fields["layers"])


def _write_config(config: Config) -> dict[str, Any]:
    if not isinstance(latent := config.mixers[0], Latent):
        raise InputError(
            f'A "{config.family}" checkpoint must have latent attention. Start from the config of one, or choose '
            'the family "glm4_moe".'
        )
    keys = common.write_common(config, common.ATTENTION_BIAS) | routing.write_deepseek_experts(config)
    del keys["head_dim"]
    keys |= routing.MAKERS_KEYS
    keys |= {key: getattr(latent, field) for field, key in _SIZES.items()} | {"q_lora_rank": latent.query_rank}
    keys |= {"qk_nope_head_dim": config.head_dim - latent.rotary_dim, "rope_interleave": latent.interleaved}
    return keys | {"rope_scaling": write_mscale(keys["rope_scaling"], first_rope(config), latent.mscale)}


def _weights(config: Config) -> list[Link]:
    own = _BLOCK if getattr(config.mixers[0], "query_rank", None) else _BLOCK | {"q": "q_proj"}
    block = common.BLOCK | {f"attention.{ours}": f"self_attn.{theirs}" for ours, theirs in own.items()}
    return list(routing.deepseek_weights(config, block))


def _read_glm(settings: Settings) -> dict[str, Any]:
    fields = _read_config(settings)
    if settings.get("mlp_layer_types", list, None) is None:
        settings.only("first_k_dense_replace", 1)  # transformers assumes so, and does not read it
        return fields
    kinds = settings.each("mlp_layer_types", fields["layers"], ("dense", "sparse"), [])
    return fields | {"expert_layers": pattern([kind == "sparse" for kind in kinds])}


def _write_glm(config: Config) -> dict[str, Any]:
    kinds = ["sparse" if config._has_experts(n) else "dense" for n in range(config.layers)]
    return _write_config(config) | {"mlp_layer_types": kinds}


DEEPSEEK_V3 = Family(
    architecture="DeepseekV3ForCausalLM",
    read_config=_read_config,
    write_config=_write_config,
    weights=_weights,
    defaults=_BOTH | _V3,
    unused=routing.later_layers,
)
GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    architecture="Glm4MoeLiteForCausalLM",
    read_config=_read_glm,
    write_config=_write_glm,
    defaults=_BOTH | _GLM | {"rms_norm_eps": 1e-5},
)
