"""The families, by the `model_type` in config.json."""

from zoo._errors import InputError
from zoo._pretrained.families import gemma2, gemma3, gpt2, gpt_neox, llama, mistral, olmo2, phi3, qwen, smollm3
from zoo._pretrained.family import Family

FAMILIES: dict[str, Family] = {
    "gemma2": gemma2.GEMMA2,
    "gemma3_text": gemma3.GEMMA3,
    "gpt2": gpt2.GPT2,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "olmo2": olmo2.OLMO2,
    "phi3": phi3.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "smollm3": smollm3.SMOLLM3,
}


def find_family(name: str, origin: str) -> Family:
    if name not in FAMILIES:
        raise InputError(f'{origin} names the unknown family "{name}". Use one of: {", ".join(sorted(FAMILIES))}.')
    return FAMILIES[name]
