"""The families, by the `model_type` in config.json."""

from zoo._errors import InputError
from zoo._pretrained.families import (
    deepseek_v3,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mamba2,
    ministral3,
    mistral,
    mixtral,
    nemotron_h,
    olmo2,
    olmo3,
    phi3,
    qwen,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    smollm3,
)
from zoo._pretrained.family import Family

FAMILIES: dict[str, Family] = {
    "deepseek_v3": deepseek_v3.DEEPSEEK_V3,
    "gemma2": gemma2.GEMMA2,
    "gemma3_text": gemma3.GEMMA3,
    "gemma4_text": gemma4.GEMMA4,
    "gemma4_unified_text": gemma4.GEMMA4_UNIFIED,
    "glm4_moe": glm4_moe.GLM4_MOE,
    "glm4_moe_lite": deepseek_v3.GLM4_MOE_LITE,
    "gpt2": gpt2.GPT2,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "gpt_oss": gpt_oss.GPT_OSS,
    "granite": granite.GRANITE,
    "lfm2": lfm2.LFM2,
    "llama": llama.LLAMA,
    "mamba2": mamba2.MAMBA2,
    "ministral3": ministral3.MINISTRAL3,
    "mistral": mistral.MISTRAL,
    "mixtral": mixtral.MIXTRAL,
    "nemotron_h": nemotron_h.NEMOTRON_H,
    "olmo2": olmo2.OLMO2,
    "olmo3": olmo3.OLMO3,
    "phi3": phi3.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_moe": qwen3_moe.QWEN3_MOE,
    "qwen3_next": qwen3_next.QWEN3_NEXT,
    "smollm3": smollm3.SMOLLM3,
}
ADDED: dict[str, Family] = {}  # by `add_family`


def find_family(name: str, origin: str) -> Family:
    known = FAMILIES | ADDED
    if name not in known:
        raise InputError(
            f'{origin} names the unknown family "{name}". Use one of {", ".join(sorted(known))}, or describe it with '
            "zoo.add_family."
        )
    return known[name]
