"""Gemma 3, text only: Gemma 2 with normalised queries and keys, and another RoPE in the layers with a window."""

from typing import Any

from layers import Rope
from zoo._models.config import Config
from zoo._pretrained.families.gemma2 import DEFAULTS, GEMMA2, read_gemma, write_gemma
from zoo._pretrained.family import Family
from zoo._pretrained.rope import ORIGINAL, read_rope, write_rope
from zoo._pretrained.rope_sets import by_layer_type, ropes_by_type
from zoo._pretrained.settings import Settings
from zoo._pretrained.windows import FULL, SLIDING, pattern


def _read_config(settings: Settings) -> dict[str, Any]:
    fields = read_gemma(settings, settings.positive("sliding_window_pattern", int, 6))
    settings.only("attn_logit_softcapping")  # transformers stores it but does not apply it
    settings.only("partial_rotary_factor", 1)
    settings.take(["_sliding_window_pattern", ORIGINAL])
    sets = by_layer_type(settings)

    def rope(kind: str, key: str, theta: float, scaling: dict[str, Any]) -> Rope:
        own = {"rope_parameters": sets[kind] | scaling, "rope_theta": settings.get(key, float, None)}
        return read_rope(Settings(own, f"{settings.origin} ({kind})"), theta, fields["max_length"])

    full = rope(FULL, "rope_theta", 1_000_000.0, settings.get("rope_scaling", dict, {}))
    sliding = rope(SLIDING, "rope_local_base_freq", 10_000.0, {})
    return fields | {"rope": pattern([sliding if w else full for w in fields["windows"]]), "qk_norm": "head"}


def _write_config(config: Config) -> dict[str, Any]:
    full, sliding = ropes_by_type(config, Rope(1_000_000.0), Rope()).values()
    keys = write_gemma(config) | write_rope(full, config.max_length) | {"attn_logit_softcapping": None}
    if sliding.scaling:  # only transformers 5 has a place for it
        own = write_rope(sliding, config.max_length)["rope_scaling"]
        keys["rope_parameters"] = {FULL: keys["rope_scaling"] or {"rope_type": "default"}, SLIDING: own}
    period = 1 + next((n for n in range(config.layers) if not config._window(n)), config.layers)
    return keys | {"rope_local_base_freq": float(sliding.theta), "sliding_window_pattern": period}


GEMMA3 = Family(
    architecture="Gemma3ForCausalLM",
    read_config=_read_config,
    write_config=_write_config,
    weights=GEMMA2.weights,
    defaults=DEFAULTS | {"vocab_size": 262208, "max_position_embeddings": 131072},
)
