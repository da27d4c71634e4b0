"""Giving each layer of a model that has dropout its rate and a seed of its own."""

from typing import Any

import torch
from torch import Tensor, nn

from layers import Dropout, random
from layers._core import TokenDropout, check_rate, replace_in
from zoo._errors import InputError
from zoo._models.block import Block


def check_dropout(module: nn.Module, residual: float, lora: float) -> None:
    check_rate(residual, "dropout")
    check_rate(lora, "lora_dropout")
    if residual and not any(isinstance(each, Block | Dropout) for each in module.modules()):
        raise InputError(f"{type(module).__name__} has no place for dropout. Add a layers.Dropout() for each.")
    if lora and not any(map(_is_adapted, module.modules())):
        raise InputError("lora_dropout is for a model with adapters. Add them with zoo.lora.add, or leave it out.")


def with_seeds(module: nn.Module, seed: Tensor, residual: float, lora: float) -> nn.Module:
    """A copy whose layers drop. They need the places of their tokens."""
    new = replace_in(module, {})
    sites: list[tuple[Any, str, float]] = []
    for each in new.modules():
        if isinstance(each, Block):
            sites += [(each, "_mixer_dropout", residual), (each, "_mlp_dropout", residual)]
        elif isinstance(each, Dropout) or _is_adapted(each):
            sites.append((each, "_dropout", residual if isinstance(each, Dropout) else lora))
    seeds = random.split(seed, len(sites))
    for n, (layer, name, rate) in enumerate(sites):
        if rate:
            setattr(layer, name, TokenDropout(rate, seeds[n]))
    return new


def places_of(tokens: Tensor) -> Tensor:
    return torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape)


def _is_adapted(module: nn.Module) -> bool:
    """By its class too, since a user's own layer may have a parameter of that name, and would not drop."""
    return "lora_a" in module._parameters and hasattr(type(module), "_dropout")
