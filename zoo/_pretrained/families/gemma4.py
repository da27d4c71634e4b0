"""Gemma 4's text models. The unified ones have no embeddings for each layer, and no experts."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from layers import Rope
from zoo._errors import InputError
from zoo._models.config import Config
from zoo._models.parts.gemma4 import Gemma4
from zoo._models.parts.gemma4_attention import Gemma4Attention
from zoo._pretrained import common
from zoo._pretrained.families import gemma2
from zoo._pretrained.family import Family, Link, rename
from zoo._pretrained.rope import read_rope
from zoo._pretrained.rope_sets import as_parameters, by_layer_type, ropes_by_type
from zoo._pretrained.settings import Settings
from zoo._pretrained.windows import FULL, SLIDING, first_window, pattern, read_windows, write_windows

_FRACTION = "partial_rotary_factor"
_ROPES = {FULL: Rope(1_000_000.0, turning=0.25), SLIDING: Rope()}
_EXPERTS = {"experts": "num_experts", "active_experts": "top_k_experts", "expert_dim": "moe_intermediate_size"}
_EMBEDDINGS = {"embedding_dim": "hidden_size_per_layer_input", "embedding_rows": "vocab_size_per_layer_input"}
_DEFAULTS = gemma2.DEFAULTS | {"vocab_size": 262144, "num_hidden_layers": 30}
_BLOCK = common.BLOCK_WITH_OUT_NORMS | {f"mlp.dense.{n}": f"mlp.{n}_proj" for n in ("gate", "up", "down")}
_BLOCK |= {"mlp.dense_norm": "pre_feedforward_layernorm", "mlp.dense_out_norm": "post_feedforward_layernorm_1"}
_BLOCK |= {"mlp.experts_norm": "pre_feedforward_layernorm_2", "mlp.experts_out_norm": "post_feedforward_layernorm_2"}
_BLOCK |= {"mlp.router": "router.proj", "layer_input.norm": "post_per_layer_input_norm"}
_BLOCK |= {"layer_input.gate": "per_layer_input_gate", "layer_input.out": "per_layer_projection"}
_TENSORS = {"constant_gain": "layer_scalar", "mlp.experts.down.weight": "experts.down_proj"}
_TENSORS |= {"mlp.router_gain": "router.scale", "mlp.expert_gain": "router.per_expert_scale"}
_OUTSIDE = {"table": "embed_tokens_per_layer", "projection": "per_layer_model_projection"}
_OUTSIDE |= {"norm": "per_layer_projection_norm"}


def _read_config(settings: Settings, unified: bool) -> dict[str, Any]:
    fields = common.read_common(settings, common.ATTENTION_BIAS, "hidden_activation")
    settings.only("use_bidirectional_attention", "vision")  # between the tokens of one image
    layers = fields["layers"]
    windows = read_windows(settings, [(n + 1) % 6 != 0 for n in range(layers)])
    each = [windows[n % len(windows)] for n in range(layers - 1)] + [None]  # transformers overrules the last
    ropes = _read_ropes(settings, fields["max_length"])
    fields |= {"windows": pattern(each), "rope": pattern([ropes[SLIDING if window else FULL] for window in each])}
    fields |= {"mixers": _read_mixers(settings, fields, each), "wiring": _read_wiring(settings, unified)}
    fields["logit_softcap"] = settings.positive("final_logit_softcapping", float, None)
    if unified:
        settings.only("enable_moe_block", False)
    elif settings.get("enable_moe_block", bool, False):
        fields |= {field: settings.positive(key, int) for field, key in _EXPERTS.items()}
        fields["balancing"] = settings.get("router_aux_loss_coef", float, 0.0)  # ours: transformers has no such loss
    settings.take(_EXPERTS.values())
    settings.only("expert_intermediate_size", fields.get("expert_dim"))  # an older name
    return fields | {"norm_placement": "both", "scale_embeddings": True, "qk_norm": "head", "attention_scale": 1.0}


def _read_ropes(settings: Settings, max_length: int) -> dict[str, Rope]:
    ropes = dict(_ROPES)
    for kind, keys in by_layer_type(settings).items():
        if not keys:
            continue
        origin, turning = f"{settings.origin} ({kind})", 1.0
        if keys.get("rope_type") == "proportional":
            turning = Settings(keys, origin).positive(_FRACTION, float, 1.0)
            scaling = {"rope_type": "default" if keys.get("factor", 1) == 1 else "linear"}
            keys = {key: x for key, x in keys.items() if key != _FRACTION and (key, x) != ("factor", 1)} | scaling
        rope = read_rope(Settings({"rope_parameters": keys}, origin), _ROPES[kind].theta, max_length)
        ropes[kind] = dataclasses.replace(rope, turning=min(turning, 1.0))
    return ropes


def _read_mixers(settings: Settings, fields: dict[str, Any], windows: list[int | None]) -> tuple[Gemma4Attention, ...]:
    """The layers without a window have sizes of their own, under two keys, or else listed for each layer."""
    values_are_keys = settings.get("attention_k_eq_v", bool, False)
    kv_heads = settings.positive("num_global_key_value_heads", int, None)
    wide = {"head_dim": settings.positive("global_head_dim", int, 512), "num_key_value_heads": kv_heads}
    wide |= {} if values_are_keys else {"num_key_value_heads": None}
    listed = settings.get("per_layer_config", dict, None)
    settings.values = settings.values | {"per_layer_config": None}  # in any other family it is refused
    by_layer = Settings({str(n).lstrip("0") or "0": x for n, x in (listed or {}).items()}, settings.origin)
    mixers = []
    for n, window in enumerate(windows):
        given = by_layer.get(str(n), dict, {}) if listed is not None else {} if window else wide
        own = Settings(given, f'"per_layer_config" in {settings.origin}')
        for key in given.keys() - wide.keys():
            own.only(key)
        sizes = {
            "head_dim": own.positive("head_dim", int, None),
            "kv_heads": own.positive("num_key_value_heads", int, None),
        }
        sizes = {field: size for field, size in sizes.items() if size != fields[field]}
        mixers.append(Gemma4Attention(**sizes, values_are_keys=values_are_keys and not window))
    return pattern(mixers)


def _read_wiring(settings: Settings, unified: bool) -> Gemma4:
    width = 0 if unified else settings.get(_EMBEDDINGS["embedding_dim"], int, 0)
    rows = settings.positive(_EMBEDDINGS["embedding_rows"], int, 262144)
    if unified:
        settings.only(_EMBEDDINGS["embedding_dim"], 0)
    if min(width, sharing := settings.get("num_kv_shared_layers", int, 0)) < 0:
        raise InputError(f'{settings.origin} has a negative "num_kv_shared_layers" or width of embeddings. Correct it.')
    double = settings.get("use_double_wide_mlp", bool, False) and sharing > 0
    return Gemma4(sharing_layers=sharing, double_mlp=double, embedding_dim=width, embedding_rows=rows if width else 0)


def _write_config(config: Config, unified: bool) -> dict[str, Any]:
    keys = common.write_common(config, common.ATTENTION_BIAS, "hidden_activation") | write_windows(config)
    keys = {key: x for key, x in keys.items() if not key.startswith("rope_")}
    keys["sliding_window"] = first_window(config) or config.max_length  # transformers needs one even if it is unused
    keys["final_logit_softcapping"] = config.logit_softcap and float(config.logit_softcap)
    ropes = ropes_by_type(config, _ROPES[FULL], _ROPES[SLIDING])
    keys["rope_parameters"] = {kind: _write_rope(rope, config.max_length) for kind, rope in ropes.items()}
    last = mixer if isinstance(mixer := config._mixer(config.layers - 1), Gemma4Attention) else Gemma4Attention()
    keys |= {"global_head_dim": last.rope_dim(config), "num_global_key_value_heads": last.kv_heads}
    wiring = config.wiring if isinstance(config.wiring, Gemma4) else Gemma4()
    keys |= {"num_kv_shared_layers": wiring.sharing_layers, "use_double_wide_mlp": wiring.double_mlp}
    keys["attention_k_eq_v"] = last.values_are_keys
    if unified:
        return keys
    sizes = wiring.embedding_dim, wiring.embedding_rows or config.vocab_size
    keys |= dict(zip(_EMBEDDINGS.values(), sizes, strict=True)) | {"enable_moe_block": bool(config.experts)}
    if config.experts:
        keys |= {key: getattr(config, field) or config.mlp_dim for field, key in _EXPERTS.items()}
        keys |= {"router_aux_loss_coef": float(config.balancing)} if config.balancing else {}
    return keys


def _write_rope(rope: Rope, max_length: int) -> dict[str, Any]:
    keys = as_parameters(rope, max_length)
    if rope.turning == 1:
        return keys
    if rope.scaling not in (None, "linear"):
        raise InputError(
            f'A Gemma 4 checkpoint cannot express rope scaling "{rope.scaling}" in its layers without a window, where '
            'only some pairs turn. Use "linear".'
        )
    return keys | {"rope_type": "proportional", _FRACTION: float(rope.turning)}


def _weights(config: Config) -> Iterator[Link]:
    yield from common.weights(config, _BLOCK)
    yield from rename(_OUTSIDE, "layer_embed.", "model.")
    for n in range(config.layers):
        ours, theirs = f"blocks.{n}.", f"model.layers.{n}."
        yield from (Link((ours + name,), (theirs + stored,)) for name, stored in _TENSORS.items())
        halves = tuple(f"{ours}mlp.experts.{part}.weight" for part in ("gate", "up"))
        yield Link(halves, (f"{theirs}experts.gate_up_proj",), lambda x: x.chunk(2, 1), lambda *x: [torch.cat(x, 1)])


def _unused(config: Config) -> str:
    """Published checkpoints hold keys and values for the layers that share others'. Some programs insist on them."""
    sharing = config.wiring.sharing_layers if isinstance(config.wiring, Gemma4) else 0
    numbers = "|".join(map(str, range(max(config.layers - sharing, 0), config.layers)))
    return rf"(model\.)?layers\.({numbers})\.self_attn\.[kv]_(proj|norm)\..*"


def _family(architecture: str, unified: bool, **defaults: Any) -> Family:
    return Family(
        architecture=architecture,
        read_config=partial(_read_config, unified=unified),
        write_config=partial(_write_config, unified=unified),
        weights=_weights,
        unused=_unused,
        defaults=_DEFAULTS | defaults,
    )


GEMMA4 = _family(
    "Gemma4ForCausalLM", False, max_position_embeddings=131072, sliding_window=512, hidden_size_per_layer_input=256
)
GEMMA4_UNIFIED = _family("Gemma4UnifiedForCausalLM", True, max_position_embeddings=262144, sliding_window=1024)
