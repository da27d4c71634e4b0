"""Experts that a checkpoint stores fused where their family has them one by one, or the other way round.

Fused, a layer has `experts.gate_up_proj` [experts, 2 × width, dim], with each expert's gate above its up, or else
`experts.up_proj`; and `experts.down_proj` [experts, dim, width]. Either form is only another order of the same rows.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from zoo._errors import InputError
from zoo._pretrained.spellings import in_memory
from zoo._pretrained.tensors import Weight

Shape = tuple[int, ...]
_SINGLE = re.compile(r"(.*\bexperts\.)0\.(\w+)\.weight")
_FUSED = re.compile(r"(.*\bexperts\.)(gate_up|up|down)_proj")
_PARTS = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down"}


@dataclass(frozen=True)
class _Slice(Weight):
    whole: Weight
    first: int  # row

    def rows(self, start: int, stop: int, device: torch.device) -> Tensor:
        return self.whole.rows(self.first + start, self.first + stop, device)


@dataclass(frozen=True)
class _Joined(Weight):
    parts: tuple[Weight, ...]  # matrices of one shape

    def rows(self, start: int, stop: int, device: torch.device) -> Tensor:
        height = self.parts[0].shape[0]
        spans = ((n, n * height) for n in range(start // height, -(-stop // height)))
        return torch.cat([self.parts[n].rows(max(start - at, 0), min(stop - at, height), device) for n, at in spans])


def regrouped(found: Mapping[str, Weight], wanted: Mapping[str, Shape], origin: str) -> dict[str, Weight]:
    """`found`, with its experts in the form that is `wanted`."""
    found, layers = dict(found), defaultdict[str, dict[str, str]](dict)
    for name, shape in wanted.items():
        if (single := _SINGLE.fullmatch(name)) and name not in found and single[2] in _PARTS:
            layers[single[1]][_PARTS[single[2]]] = single[2]
        elif (fused := _FUSED.fullmatch(name)) and name not in found:
            _join(found, name, shape, [f"{fused[1]}{{}}.{part}_proj.weight" for part in fused[2].split("_")])
    for module, parts in layers.items():
        for group in (["gate", "up"] if "gate" in parts else ["up"], ["down"]):
            if parts.keys() >= set(group):
                names = [f"{module}{{}}.{parts[part]}.weight" for part in group]
                _split(found, wanted, f"{module}{'_'.join(group)}_proj", names, origin)
    return found


def _split(found: dict[str, Weight], wanted: Mapping[str, Shape], fused: str, parts: list[str], origin: str) -> None:
    spellings = fused, in_memory(fused), in_memory(fused).removeprefix("model.")
    if (whole := next((found.pop(name) for name in spellings if name in found), None)) is None:
        return
    experts = next(n for n in range(len(wanted) + 1) if parts[0].format(n) not in wanted)
    rows, columns = shape = wanted[parts[0].format(0)]
    if whole.shape != (expected := (experts, len(parts) * rows, columns)):
        raise InputError(
            f"The tensors of {origin} do not fit its config.json. Wrong shape: {whole.name} is {list(whole.shape)} and "
            f"not {list(expected)}. Check that the files belong to one model."
        )
    names = [part.format(n) for n in range(experts) for part in parts]
    found |= {x: _Slice(whole.name, shape, whole.nbytes // len(names), whole, i * rows) for i, x in enumerate(names)}


def _join(found: dict[str, Weight], fused: str, shape: Shape, parts: list[str]) -> None:
    """If they are not all there and of the right shape, they stay, to be reported as surplus."""
    names, each = [part.format(n) for n in range(shape[0]) for part in parts], (shape[1] // len(parts), *shape[2:])
    if math.prod(shape) and all(name in found and found[name].shape == each for name in names):
        weights = tuple(map(found.pop, names))
        found[fused] = _Joined(fused, shape, sum(x.nbytes for x in weights), weights)
