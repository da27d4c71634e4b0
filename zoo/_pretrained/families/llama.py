"""Llama 1 to 3, and the models that share their layout, such as SmolLM2 and TinyLlama."""

from typing import Any

from zoo._models.config import Config
from zoo._pretrained import common
from zoo._pretrained.family import Family
from zoo._pretrained.rope import read_rope
from zoo._pretrained.settings import Settings
from zoo._pretrained.windows import refuse_windows


def _read_config(settings: Settings) -> dict[str, Any]:
    fields = common.read_common(settings, common.BIASES)
    refuse_windows(settings, fields["layers"])
    settings.take(["is_llama_config"])
    return fields | {"rope": read_rope(settings, 10_000.0, fields["max_length"])}


def _write_config(config: Config) -> dict[str, Any]:
    common.split_evenly(config.dim, config.heads, "Llama")
    return common.write_common(config, common.BIASES)


LLAMA = Family(
    architecture="LlamaForCausalLM",
    read_config=_read_config,
    write_config=_write_config,
    weights=common.weights,
    defaults=common.DEFAULTS | {"bos_token_id": 1, "eos_token_id": 2},
)
