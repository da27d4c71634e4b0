"""OLMo 2: norms on the outputs of attention and the MLP, and over the full width of queries and keys."""

from typing import Any

from zoo._pretrained import common
from zoo._pretrained.family import Family
from zoo._pretrained.rope import read_rope
from zoo._pretrained.settings import Settings
from zoo._pretrained.windows import refuse_windows

_DEFAULTS = {"vocab_size": 50304, "rms_norm_eps": 1e-5, "eos_token_id": 50279, "pad_token_id": 1}


def _read_config(settings: Settings) -> dict[str, Any]:
    fields = common.read_common(settings, common.ATTENTION_BIAS)
    refuse_windows(settings, fields["layers"])
    settings.only("clip_qkv")
    rope = read_rope(settings, 10_000.0, fields["max_length"])
    return fields | {"rope": rope, "norm_placement": "after", "qk_norm": "full"}


OLMO2 = Family(
    architecture="Olmo2ForCausalLM",
    read_config=_read_config,
    write_config=lambda config: common.write_common(config, common.ATTENTION_BIAS),
    weights=lambda config: common.weights(config, common.BLOCK_WITH_OUT_NORMS),
    defaults=common.DEFAULTS | _DEFAULTS,
)
