"""The names of flags, and the ranges of those that are numbers."""

import dataclasses
import math
from typing import Any

from zoo._errors import InputError

# Every number is finite and not negative. These are not 0 either.
_POSITIVE = """
    steps decay_steps clip eval_every save_every max_skips accumulate memory_limit max_length tokens_per_step buckets
    epochs cooldown_steps context_length lora_rank lora_alpha top_k top_p timeout repetition_penalty trials beta
"""
_LARGEST_INT = 2**63 - 1
_MOST = {"buckets": 1000, "accumulate": 4096, "lora_rank": 1 << 16, "trials": 10_000}  # docs/training.md lists them
_LEAST = dict.fromkeys(("temperature", "top_p", "repetition_penalty"), 1e-30)  # other than 0; float32 needs as much


def flag(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def check_numbers(settings: Any, but: str = "") -> None:
    for name, value in dataclasses.asdict(settings).items():
        if type(value) not in (int, float) or name == but:
            continue
        positive = name in _POSITIVE.split()
        if not 0 <= value < math.inf or (positive and not value):
            raise InputError(f"{flag(name)} must be {'positive' if positive else '0 or more'} and finite, got {value}.")
        if 0 < value < _LEAST.get(name, 0):
            raise InputError(f"{flag(name)} is {value}, under the limit of {_LEAST[name]}. Raise it.")
        if isinstance(value, int) and value > (most := _MOST.get(name, _LARGEST_INT)):
            raise InputError(f"{flag(name)} is {value}, over the limit of {most:,}. Lower it.")
