"""Ministral 3: a Mistral whose queries grow with their position, beyond the context of its first training."""

from typing import Any

from zoo._models.config import Config
from zoo._models.parts.scaled_attention import ScaledByPosition
from zoo._pretrained import common
from zoo._pretrained.families.mistral import MISTRAL, read_mistral
from zoo._pretrained.family import Family
from zoo._pretrained.rope import ORIGINAL, first_rope
from zoo._pretrained.rope_sets import as_parameters, take_from_rope
from zoo._pretrained.settings import Settings

_BETA = "llama_4_scaling_beta"
_ROPE = {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, ORIGINAL: 16384, "attention_factor": 1.0, _BETA: 0.1}
_DEFAULTS: dict[str, Any] = {"vocab_size": 131072, "num_hidden_layers": 34, "head_dim": 128, "rms_norm_eps": 1e-5}
_DEFAULTS |= {"max_position_embeddings": 262144, "sliding_window": None, "pad_token_id": 11}


def _read_config(settings: Settings) -> dict[str, Any]:
    if not (group := settings.get("rope_scaling", dict, {}) or settings.get("rope_parameters", dict, {})):
        settings.values = settings.values | {"rope_parameters": (group := _ROPE)}
    beta = take_from_rope(settings, [_BETA, "max_position_embeddings"]).get(_BETA, float, 0.0)
    fields = read_mistral(settings)
    if beta and fields["rope"].scaling in ("llama3", "yarn", "longrope"):  # theirs may come from an outer key
        fields["mixers"] = (ScaledByPosition(beta, fields["rope"].original_length),)
    elif beta:
        length = Settings(group, f"the RoPE settings of {settings.origin}").positive(ORIGINAL, int)
        fields["mixers"] = (ScaledByPosition(beta, length),)
    return fields


def _write_config(config: Config) -> dict[str, Any]:
    keys = {key: x for key, x in MISTRAL.write_config(config).items() if not key.startswith("rope_")}
    own = mixer if isinstance(mixer := config._mixer(0), ScaledByPosition) else ScaledByPosition(0, config.max_length)
    rope = {_BETA: float(own.beta), ORIGINAL: own.length} | as_parameters(first_rope(config), config.max_length)
    return keys | {"rope_parameters": rope}


MINISTRAL3 = Family(
    architecture="Ministral3ForCausalLM",
    read_config=_read_config,
    write_config=_write_config,
    weights=common.weights,
    defaults={**MISTRAL.defaults, **_DEFAULTS},
)
