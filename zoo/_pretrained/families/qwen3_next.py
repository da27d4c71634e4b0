"""Qwen3-Next: gated DeltaNet in most layers, gated attention in the others, and experts with a shared one."""

from collections.abc import Iterator
from typing import Any

from zoo._models.config import Config
from zoo._pretrained import common
from zoo._pretrained.families import qwen3_moe
from zoo._pretrained.family import Family, Link, interleaved
from zoo._pretrained.rope import first_rope, read_rope
from zoo._pretrained.settings import Settings
from zoo._pretrained.windows import FULL, pattern

_LINEAR = "linear_attention"
SIZES = {"mixer_heads": "linear_num_value_heads", "mixer_groups": "linear_num_key_heads"}
SIZES |= {"mixer_head_dim": "linear_value_head_dim", "state_dim": "linear_key_head_dim"}
SIZES |= {"conv_width": "linear_conv_kernel_dim"}
_DEFAULTS = qwen3_moe.DEFAULTS | dict(zip(SIZES.values(), (32, 16, 128, 128, 4), strict=True))
_DEFAULTS |= {"intermediate_size": 5632, "num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 2}
_DEFAULTS |= {"head_dim": 256, "moe_intermediate_size": 512, "num_experts_per_tok": 10, "norm_topk_prob": True}
_DEFAULTS |= {"partial_rotary_factor": 0.25}
_BLOCK = {ours: theirs for ours, theirs in common.BLOCK.items() if ours != "attention.q"}
_BLOCK |= {f"mixer.{n}": f"linear_attn.{n}" for n in ("in_proj_qkvz", "in_proj_ba", "conv1d", "norm", "out_proj")}
_BLOCK |= {f"mlp.shared.{n}": f"mlp.shared_expert.{n}_proj" for n in ("gate", "up", "down")}
_BLOCK |= {"mixer_norm": "input_layernorm", "mlp.shared_gate": "mlp.shared_expert_gate"}


def read_kinds(settings: Settings, layers: int) -> list[str]:
    every = settings.positive("full_attention_interval", int, 4)
    implied = [_LINEAR if (n + 1) % every else FULL for n in range(layers)]
    return settings.each("layer_types", layers, (_LINEAR, FULL), implied)


def write_kinds(config: Config) -> dict[str, Any]:
    return {"layer_types": [FULL if config._attends(n) else _LINEAR for n in range(config.layers)]}


def _read_config(settings: Settings) -> dict[str, Any]:
    fields = qwen3_moe.read_qwen_moe(settings, 512)
    kinds = read_kinds(settings, fields["layers"])
    sizes = {field: settings.positive(key, int) for field, key in SIZES.items()}
    shared = settings.positive("shared_expert_intermediate_size", int, 512)
    settings.only("use_sliding_window", False)
    fields |= (sizes if _LINEAR in kinds else {}) | ({"shared_expert_dim": shared} if "experts" in fields else {})
    fields["mixers"] = pattern(["attention" if kind == FULL else "delta_net" for kind in kinds])
    fields["rope"] = read_rope(settings, 10_000.0, fields["max_length"], 1.0)
    return fields | {"norm": "offset_rms", "attention_gate": True}


def _write_config(config: Config) -> dict[str, Any]:
    keys = qwen3_moe.write_qwen_moe(config)
    keys |= zip(SIZES.values(), (*config._mixer_sizes(), config.conv_width), strict=True)
    keys |= {"shared_expert_intermediate_size": config.shared_expert_dim} if config.shared_expert_dim else {}
    return keys | write_kinds(config) | {"partial_rotary_factor": float(first_rope(config).fraction)}


def _weights(config: Config) -> Iterator[Link]:
    yield from qwen3_moe.weights(config, _BLOCK)
    for n in range(config.layers):
        for name in ("A_log", "dt_bias"):
            yield Link((f"blocks.{n}.mixer.{name}",), (f"model.layers.{n}.linear_attn.{name}",))
        for kind in ("weight", "bias"):  # each head's query and gate lie together
            names = [f"blocks.{n}.attention.{part}.{kind}" for part in ("q", "gate")]
            yield interleaved(names, f"model.layers.{n}.self_attn.q_proj.{kind}", config.heads)


QWEN3_NEXT = Family(
    architecture="Qwen3NextForCausalLM",
    read_config=_read_config,
    write_config=_write_config,
    weights=_weights,
    defaults=_DEFAULTS,
)
