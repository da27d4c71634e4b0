"""The families, by the `model_type` in config.json."""

from zoo._errors import InputError
from zoo._pretrained.families.llama import LLAMA
from zoo._pretrained.family import Family

FAMILIES: dict[str, Family] = {"llama": LLAMA}


def find_family(name: str, origin: str) -> Family:
    if name not in FAMILIES:
        raise InputError(f'{origin} names the unknown family "{name}". Use one of: {", ".join(sorted(FAMILIES))}.')
    return FAMILIES[name]
