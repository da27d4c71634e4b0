"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention without positions, an MLP or experts, and only that."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from layers._core import BIAS, Activation
from zoo._errors import InputError
from zoo._models.config import Config, Part, Spec, check_limit
from zoo._models.experts import experts_spec
from zoo._models.specs import mlp_spec
from zoo._pretrained import common, routing
from zoo._pretrained.families.mamba2 import read_dt_limit
from zoo._pretrained.family import Family, Link, rename, stacked
from zoo._pretrained.settings import Settings
from zoo._pretrained.windows import pattern

_PATTERN, _SHARED = "hybrid_override_pattern", "moe_shared_expert_intermediate_size"
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
_FIELDS = {field: entry for field, entry in common.SIZES.items() if field != "layers"}
_FIELDS |= {"head_dim": ("head_dim", int), "norm_eps": ("layer_norm_epsilon", float), "mlp_bias": ("mlp_bias", bool)}
_SIZES = {"mixer_heads": "mamba_num_heads", "mixer_groups": "n_groups", "mixer_head_dim": "mamba_head_dim"}
_SIZES |= {"state_dim": "ssm_state_size"}
_MAMBA2: common.Table = {
    "conv_width": ("conv_kernel", int),
    "conv_bias": ("use_conv_bias", bool),
    "mixer_bias": ("use_bias", bool),
}
_OLDER = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}
_OLDER |= {"mamba_dt_limit": "time_step_limit", "layer_types": "layers_block_type"}
# About kernels or new weights, or copied from other families. The forward pass reads none of them.
_IDLE = """
    expand mamba_chunk_size mamba_dt_init_floor mamba_dt_max mamba_dt_min mamba_expand mamba_proj_bias norm_eps
    moe_shared_expert_overlap num_hidden_layers num_logits_to_keep partial_rotary_factor rescale_prenorm_residual
    rms_norm_eps rope_theta use_mamba_kernels
"""
_OWN: dict[str, Any] = {"vocab_size": 131072, "intermediate_size": 21504, "num_key_value_heads": 8, "head_dim": 128}
_OWN |= {"max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5, "mlp_hidden_act": "relu2", _PATTERN: "ME*-"}
_OWN |= {"mamba_num_heads": 128, "n_groups": 8, "mamba_head_dim": 64, "ssm_state_size": 128, "conv_kernel": 4}
_OWN |= {"use_conv_bias": True, "use_bias": False, "mamba_hidden_act": "silu", "norm_topk_prob": True, _SHARED: 7688}
_OWN |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
_OWN |= {"moe_intermediate_size": 7688, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_BLOCK = dict.fromkeys(("attention_norm", "mixer_norm", "mlp_norm"), "norm") | {"attention.out": "mixer.o_proj"}
_BLOCK |= {f"attention.{n}": f"mixer.{n}_proj" for n in "qkv"} | {f"mlp.{n}": f"mixer.{n}_proj" for n in ("up", "down")}
_BLOCK |= {f"mixer.{n}": f"mixer.{n}" for n in ("in_proj", "conv1d", "norm", "out_proj")}
_BLOCK |= {f"mlp.shared.{n}": f"mixer.shared_experts.{n}_proj" for n in ("up", "down")} | {"mlp.router": "mixer.gate"}
_BLOCK |= {"mlp.to_latent": "mixer.fc1_latent_proj", "mlp.from_latent": "mixer.fc2_latent_proj"}


@dataclass(frozen=True)
class NemotronMLP(Part):
    """The config's MLP or experts. Its `activation` is that of Mamba-2's convolution, so they have their own."""

    activation: Activation
    latent: int | None = None  # as in `layers.Experts`

    def resolved(self, config: Config, layer: int) -> Spec:
        if config._has_experts(layer):
            return replace(experts_spec(config), activation=self.activation, latent=self.latent)
        return replace(mlp_spec(config), activation=self.activation)


def _read_letters(settings: Settings) -> str:
    """One for each layer. As in transformers, a list counts before the pattern."""
    letters, kinds = settings.get(_PATTERN, str, ""), settings.get("layers_block_type", list, None)
    if kinds is not None:
        letters = "".join(_LETTERS[x] for x in settings.each("layers_block_type", len(kinds), list(_LETTERS), []))
    if not letters or set(letters) - set(_LETTERS.values()):
        raise InputError(f'"{_PATTERN}" in {settings.origin} must have M, *, - or E for each layer, got {letters!r}.')
    check_limit("layers", len(letters), f"The number of layers in {settings.origin}")
    return letters


def _read_config(settings: Settings) -> dict[str, Any]:
    settings.values |= {_OLDER[key]: x for key, x in settings.take(_OLDER).items()}
    settings.take(_IDLE.split())
    letters, fields = _read_letters(settings), settings.fields(_FIELDS)
    # The code that came with the first checkpoints honours these, and transformers does not.
    fixed = {"attention_bias": False, "tie_word_embeddings": False, "attention_head_dim": fields["head_dim"]}
    for key, implemented in (fixed | {"sliding_window": None, "n_shared_experts": 1}).items():
        settings.only(key, implemented)
    mamba2 = {field: settings.positive(key, int) for field, key in _SIZES.items()} | settings.fields(_MAMBA2)
    mamba2["dt_limit"] = read_dt_limit(settings)
    experts = routing.read_routing(settings) | {"shared_expert_dim": settings.positive(_SHARED, int)}
    experts["expert_layers"] = pattern([x == "E" for x in letters])
    latent = settings.positive("moe_latent_size", int, None)
    check_limit("dim", latent, f'"moe_latent_size" in {settings.origin}')
    if "E" in letters:
        settings.only("mlp_bias", False)  # transformers would give the shared expert biases, and the others none
    conv, own = (common.read_activation(settings, f"{part}_hidden_act") for part in ("mamba", "mlp"))
    mlp: Any = NemotronMLP(own, latent if "E" in letters else None)  # type: ignore[arg-type]
    mlp = None if mlp == NemotronMLP(conv) else mlp  # type: ignore[arg-type]
    fields |= (mamba2 if "M" in letters else {}) | (experts if "E" in letters else {})
    fields["kv_heads"] = settings.positive("num_key_value_heads", int, fields["heads"])
    fields["mixers"] = pattern([{"M": "mamba2", "*": "attention"}.get(x) for x in letters])
    fields["mlps"] = pattern([mlp if x in "-E" else False for x in letters])
    return fields | {"layers": len(letters), "activation": conv, "mlp_gated": False, "rope": None}


def _write_config(config: Config) -> dict[str, Any]:
    def letter(n: int) -> str:
        return "M" if config._mixer(n) == "mamba2" else "*" if config._mixer(n) else "-E"[config._has_experts(n)]

    mlp = next((x for x in config.mlps if isinstance(x, NemotronMLP)), NemotronMLP(config.activation))
    keys = common.write_fields(config, {**_FIELDS, **_MAMBA2}) | {"num_key_value_heads": config.kv_heads}
    keys |= zip(_SIZES.values(), config._mixer_sizes(), strict=True)
    keys |= {_PATTERN: "".join(map(letter, range(config.layers))), "num_hidden_layers": config.layers}
    keys["mamba_hidden_act"] = common.write_activation(config)
    keys["mlp_hidden_act"] = common.write_activation(replace(config, activation=mlp.activation))
    keys |= {} if config.dt_limit == (0, math.inf) else {"time_step_limit": [float(x) for x in config.dt_limit]}
    # As published: transformers does without these, but programs that serve or convert Nemotron read them.
    keys |= dict.fromkeys(("norm_eps", "rms_norm_eps"), float(config.norm_eps))
    keys |= {"attention_bias": False, "mamba_proj_bias": config.mixer_bias}
    if config.experts:
        keys |= routing.write_routing(config) | {_SHARED: config.shared_expert_dim or 1, "moe_latent_size": mlp.latent}
        keys["n_shared_experts"] = 1
    return keys


def _weights(config: Config) -> Iterator[Link]:
    yield from rename({"embed": "backbone.embeddings", "head": "lm_head", "norm": "backbone.norm_f"})
    for n in range(config.layers):
        ours, theirs = f"blocks.{n}.", f"backbone.layers.{n}."
        yield from rename(_BLOCK, ours, theirs)
        yield from (Link((f"{ours}mixer.{x}",), (f"{theirs}mixer.{x}",)) for x in ("A_log", "dt_bias", "D"))
        yield Link((f"{ours}mlp.{BIAS}",), (f"{theirs}mixer.{routing.STORED_BIAS}",))
        for part in ("up", "down") if config._has_experts(n) else ():
            names = (f"{theirs}mixer.experts.{expert}.{part}_proj.weight" for expert in range(config.experts))
            yield stacked(f"{ours}mlp.experts.{part}.weight", names)


NEMOTRON_H = Family(
    architecture="NemotronHForCausalLM",
    read_config=_read_config,
    write_config=_write_config,
    weights=_weights,
    defaults=common.DEFAULTS | _OWN,
    prefix="backbone.",
)
