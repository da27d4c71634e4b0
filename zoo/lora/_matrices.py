"""The adapters' matrices, to and from the tensors that peft stores."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from zoo._errors import InputError
from zoo._models.model import Model
from zoo._pretrained.tensors import DTYPES, StoredTensor
from zoo.lora._adapt import linear_layers, routed_layers
from zoo.lora._layer import Adapted
from zoo.lora._theirs import PREFIX, PeftLayer, in_memory, keys_of, links_in_memory, peft_layers


class Matrices(NamedTuple):
    a: Tensor  # [..., rank, inputs]
    b: Tensor  # [..., outputs, rank]
    alpha: float

    @property
    def rank(self) -> int:
        return self.a.shape[-2]


def as_one(layer: PeftLayer, found: Mapping[str, Adapted], params: Mapping[str, Tensor]) -> Matrices:
    """The adapters of layers that transformers holds as one become one adapter, whose rank is the sum of theirs."""
    own = [name for name in layer.ours if name in found]
    a = torch.cat([params[f"{name}.lora_a"] for name in own], -2)
    rank, scale, start, blocks = a.shape[-2], found[own[0]].alpha / found[own[0]].rank, 0, []
    for name in layer.ours:
        if name in found:
            b = params[f"{name}.lora_b"] * (found[name].alpha / found[name].rank / scale)
        else:
            b = a.new_zeros(*params[f"{name}.weight"].shape[:-1], 0)
        blocks.append(F.pad(b, (start, rank - start - b.shape[-1])))
        start += b.shape[-1]
    return Matrices(a, layer.fused(blocks), scale * rank)


def flattened(matrices: Matrices) -> tuple[Tensor, Tensor]:
    """As peft stores them, in two dimensions."""
    a, b, _ = matrices
    return (a, b) if a.dim() == 2 else (rearrange(a, "e r i -> (e r) i"), rearrange(b, "e o r -> o (r e)"))


class Reader:
    """It takes the adapters that it finds out of `stored`, whose names are those `in_memory`."""

    def __init__(self, model: Model, stored: dict[str, StoredTensor], config: Mapping[str, Any], origin: str) -> None:
        self.model, self.shapes, self.stored, self.config, self.origin = model, model.shapes, stored, config, origin

    def adapters(self) -> dict[str, Matrices]:
        """By the names of our layers."""
        return dict(self._of_layers()) | dict(self._of_single_experts())

    def _of_layers(self) -> Iterator[tuple[str, Matrices]]:
        layers = peft_layers(self.model, [*linear_layers(self.model), *routed_layers(self.model)])
        ends = tuple(f".{in_memory(self.model, name)}" for name in self.config.get("target_parameters") or ())
        targeted = {theirs for theirs, x in layers.items() if f".{x.link.stored[0]}".endswith(ends)}
        for theirs, layer in layers.items():
            if (theirs in targeted or not layer.experts) and (pair := self._take(keys_of(theirs, layer, targeted))):
                shapes = [self.shapes[name] for name in layer.link.params]
                inputs, outputs = shapes[0][-1], sum(shape[-2] for shape in shapes)
                a, b = self._unflattened(theirs, layer, *pair, inputs, outputs)
                alpha = self._alpha(layer.link.stored[0] if theirs in targeted else theirs, a.shape[-2])
                for ours, part in zip(layer.ours, layer.split(b), strict=True):
                    yield ours, Matrices(a.clone(), part, alpha)

    def _unflattened(
        self, theirs: str, layer: PeftLayer, a: Tensor, b: Tensor, inputs: int, outputs: int
    ) -> tuple[Tensor, Tensor]:
        flipped = layer.experts > 0 and (a.shape[1:], b.shape[:1]) == ((outputs,), (inputs,))
        flipped = flipped and (inputs != outputs or self._is_from_flipping_peft(layer))
        self._check(theirs, a, b, *((outputs, inputs) if flipped else (inputs, outputs)), layer.experts or 1)
        if layer.experts:
            a, b = a.unflatten(0, (layer.experts, -1)), rearrange(b, "o (r e) -> e o r", e=layer.experts)
        return (b.mT, a.mT) if flipped else (a, b)

    def _is_from_flipping_peft(self, layer: PeftLayer) -> bool:
        """Before 0.19, peft took all experts for [inputs, outputs]. 0.19.0 had both kinds the wrong way round."""
        if self.config.get("peft_version") is None:  # it is written from 0.18 on
            return not layer.transposed and not self.config.get("funczoo_format")
        version = tuple(map(int, re.findall(r"\d+", str(self.config["peft_version"]))[:3]))
        return version == (0, 19, 0) or (version < (0, 19) and not layer.transposed)

    def _of_single_experts(self) -> Iterator[tuple[str, Matrices]]:
        """In transformers 4 each expert has linear layers of its own, any of which may have an adapter of any rank."""
        for link in (link for link in links_in_memory(self.model) if link.stacked):
            (count, outputs, inputs), each = self.shapes[link.params[0]], {}
            for n, theirs in enumerate(name.removesuffix(".weight") for name in link.stored):
                if pair := self._take([f"{PREFIX}{theirs}.lora_{key}.weight" for key in "AB"]):
                    self._check(theirs, *pair, inputs, outputs, 1)
                    each[n] = Matrices(*pair, self._alpha(theirs, len(pair[0])))
            if each:
                widest = max(each.values(), key=lambda x: x.rank)
                a, b = widest.a.new_zeros(count, widest.rank, inputs), widest.b.new_zeros(count, outputs, widest.rank)
                for n, x in each.items():
                    a[n, : x.rank], b[n, :, : x.rank] = x.a, x.b * (x.alpha / x.rank) / (widest.alpha / widest.rank)
                yield link.params[0].removesuffix(".weight"), Matrices(a, b, widest.alpha)

    def _take(self, keys: list[str]) -> tuple[Tensor, Tensor] | None:
        if not all(key in self.stored and self.stored[key].dtype in DTYPES for key in keys):
            return None
        a, b = (self.stored.pop(key).read().double() for key in keys)
        return a, b

    def _check(self, theirs: str, a: Tensor, b: Tensor, inputs: int, outputs: int, experts: int) -> None:
        if a.shape[1:] != (inputs,) or b.shape != (outputs, len(a)) or len(a) % experts:
            raise InputError(
                f"The adapter of {theirs} in {self.origin} is {list(b.shape)} by {list(a.shape)}, which does not fit "
                f"this model. It was made for {self.config.get('base_model_name_or_path') or 'another'}."
            )

    def _alpha(self, theirs: str, rank: int) -> float:
        patterns = (self.config.get("alpha_pattern") or {}).items()
        fitting = (x for key, x in patterns if re.fullmatch(rf"(.*\.)?({in_memory(self.model, key)})", theirs))
        return next(fitting, self.config.get("lora_alpha", 8)) * (rank**0.5 if self.config.get("use_rslora") else 1)
