"""Granite: a Llama with constant factors on the embeddings, the scores, the residual branches and the logits."""

from typing import Any

from zoo._models.config import Config
from zoo._models.parts.multipliers import Multipliers
from zoo._pretrained import common
from zoo._pretrained.families.llama import LLAMA
from zoo._pretrained.family import Family
from zoo._pretrained.settings import Settings

_FACTORS = {"embedding": "embedding_multiplier", "residual": "residual_multiplier", "logit_divisor": "logits_scaling"}


def _read_config(settings: Settings) -> dict[str, Any]:
    factors = Multipliers(**{field: settings.positive(key, float, 1.0) for field, key in _FACTORS.items()})
    scale = settings.positive("attention_multiplier", float, 1.0)
    return LLAMA.read_config(settings) | {
        "attention_scale": scale,
        "wiring": None if factors == Multipliers() else factors,
    }


def _write_config(config: Config) -> dict[str, Any]:
    factors = config.wiring if isinstance(config.wiring, Multipliers) else Multipliers()
    keys = {key: float(getattr(factors, field)) for field, key in _FACTORS.items()}
    return LLAMA.write_config(config) | keys | {"attention_multiplier": config.attention_scale or config.head_dim**-0.5}


GRANITE = Family(
    architecture="GraniteForCausalLM",
    read_config=_read_config,
    write_config=_write_config,
    weights=common.weights,
    defaults=LLAMA.defaults,
)
