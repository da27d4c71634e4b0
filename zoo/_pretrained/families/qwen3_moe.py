"""Qwen3 with experts, which have a width of their own and may leave some layers dense."""

from collections.abc import Iterator, Mapping
from typing import Any

from zoo._errors import InputError
from zoo._models.config import Config
from zoo._pretrained import common
from zoo._pretrained.experts import expert_weights, read_experts, write_experts
from zoo._pretrained.family import Family, Link
from zoo._pretrained.rope import read_rope
from zoo._pretrained.settings import Settings
from zoo._pretrained.windows import first_window, pattern, read_window

_FIELDS: common.Table = {"normalize_routing": ("norm_topk_prob", bool), "expert_dim": ("moe_intermediate_size", int)}
DEFAULTS = common.DEFAULTS | {"vocab_size": 151936, "hidden_size": 2048, "max_position_embeddings": 32768}
_OWN: dict[str, Any] = {"intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4}
_OWN |= {"moe_intermediate_size": 768, "num_experts_per_tok": 8, "norm_topk_prob": False, "sliding_window": 4096}


def read_qwen_moe(settings: Settings, default_count: int) -> dict[str, Any]:
    """All but RoPE and windows."""
    fields: dict[str, Any] = common.read_common(settings, common.ATTENTION_BIAS) | {"qk_norm": "head"}
    experts = read_experts(settings, default_count) | settings.fields(_FIELDS)
    step, dense = settings.positive("decoder_sparse_step", int, 1), settings.get("mlp_only_layers", list, [])
    if not all(type(n) is int for n in dense):
        raise InputError(f'"mlp_only_layers" in {settings.origin} must list numbers of layers, got {dense}.')
    experts["expert_layers"] = pattern([(n + 1) % step == 0 and n not in dense for n in range(fields["layers"])])
    return fields | (experts if experts["experts"] else {})


def write_qwen_moe(config: Config) -> dict[str, Any]:
    dense = [n for n in range(config.layers) if not config._has_experts(n)]
    keys = {"moe_intermediate_size": config.expert_dim or config.mlp_dim, "mlp_only_layers": dense}
    experts = write_experts(config, "num_experts") | keys if config.experts else {"num_experts": 0}
    return common.write_common(config, common.ATTENTION_BIAS) | experts | {"norm_topk_prob": config.normalize_routing}


def _read_config(settings: Settings) -> dict[str, Any]:
    fields = read_qwen_moe(settings, 128)
    settings.take(["max_window_layers", "sliding_window"])  # transformers does not read the first
    if settings.get("use_sliding_window", bool, False):
        fields["windows"] = read_window(settings, fields["layers"])
    return fields | {"rope": read_rope(settings, 10_000.0, fields["max_length"])}


def _write_config(config: Config) -> dict[str, Any]:
    return write_qwen_moe(config) | {"use_sliding_window": any(config.windows), "sliding_window": first_window(config)}


def weights(config: Config, block: Mapping[str, str] = common.BLOCK) -> Iterator[Link]:
    yield from common.weights(config, block)
    yield from expert_weights(config, "mlp", ("gate_proj", "up_proj", "down_proj"))


QWEN3_MOE = Family(
    architecture="Qwen3MoeForCausalLM",
    read_config=_read_config,
    write_config=_write_config,
    weights=weights,
    defaults=DEFAULTS | _OWN,
)
