"""Mixtral: a Mistral with experts in every layer."""

from typing import Any

from zoo._pretrained import common
from zoo._pretrained.experts import expert_weights, read_experts, write_experts
from zoo._pretrained.families.mistral import MISTRAL
from zoo._pretrained.family import Family
from zoo._pretrained.rope import read_rope
from zoo._pretrained.settings import Settings
from zoo._pretrained.windows import read_window


def _read_config(settings: Settings) -> dict[str, Any]:
    fields = common.read_common(settings) | read_experts(settings, 8)
    return fields | {
        "rope": read_rope(settings, 1_000_000.0, fields["max_length"]),
        "windows": read_window(settings, fields["layers"]),
    }


MIXTRAL = Family(
    architecture="MixtralForCausalLM",
    read_config=_read_config,
    write_config=lambda config: MISTRAL.write_config(config) | write_experts(config),
    weights=lambda config: [*common.weights(config), *expert_weights(config, "block_sparse_moe", ("w1", "w3", "w2"))],
    defaults={**MISTRAL.defaults, "sliding_window": None, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2},
)
