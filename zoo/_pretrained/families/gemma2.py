"""Gemma 2: norms on both sides, scaled embeddings, soft caps, and a window in every other layer."""

from typing import Any

from zoo._models.config import Config
from zoo._pretrained import common
from zoo._pretrained.family import Family
from zoo._pretrained.rope import read_rope
from zoo._pretrained.settings import Settings
from zoo._pretrained.windows import first_window, read_windows, write_windows

DEFAULTS = common.DEFAULTS | {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
DEFAULTS |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
DEFAULTS |= {"hidden_activation": "gelu_pytorch_tanh", "sliding_window": 4096, "tie_word_embeddings": True}
DEFAULTS |= {"bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}
_OWN = {"vocab_size": 256000, "max_position_embeddings": 8192}
_CAPS = {"attention_softcap": "attn_logit_softcapping", "logit_softcap": "final_logit_softcapping"}


def read_gemma(settings: Settings, period: int) -> dict[str, Any]:
    """All but RoPE. Unless the file lists them, the last of every `period` layers has no window."""
    fields = common.read_common(settings, common.ATTENTION_BIAS, "hidden_activation")
    settings.only("use_bidirectional_attention", False)
    settings.take(["hidden_act", "sliding_window_size"])  # transformers reads neither
    scalar = settings.positive("query_pre_attn_scalar", float)
    fields["attention_scale"] = None if scalar == fields["head_dim"] else scalar**-0.5
    fields["windows"] = read_windows(settings, [(n + 1) % period != 0 for n in range(fields["layers"])])
    fields |= {field: settings.positive(key, float, None) for field, key in _CAPS.items()}
    return fields | {"norm": "offset_rms", "norm_placement": "both", "scale_embeddings": True}


def write_gemma(config: Config) -> dict[str, Any]:
    common.split_evenly(config.dim, config.heads, "Gemma")
    keys = common.write_common(config, common.ATTENTION_BIAS, "hidden_activation") | write_windows(config)
    keys["sliding_window"] = first_window(config) or config.max_length  # transformers needs one even if it is unused
    keys["query_pre_attn_scalar"] = round(config.attention_scale**-2) if config.attention_scale else config.head_dim
    return keys | {key: (cap := getattr(config, field)) and float(cap) for field, key in _CAPS.items()}


def _read_config(settings: Settings) -> dict[str, Any]:
    fields = read_gemma(settings, period=2)
    return fields | {"rope": read_rope(settings, 10_000.0, fields["max_length"])}


GEMMA2 = Family(
    architecture="Gemma2ForCausalLM",
    read_config=_read_config,
    write_config=write_gemma,
    weights=lambda config: common.weights(config, common.BLOCK_WITH_OUT_NORMS),
    defaults=DEFAULTS | _OWN | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
)
