"""The layers of transformers that hold ours, under the names that they have in memory, by which peft knows them."""

import dataclasses
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from layers._core import some
from zoo._errors import InputError
from zoo._models.model import Model
from zoo._pretrained.families import find_family
from zoo._pretrained.family import Link
from zoo.lora._adapt import refused_by_peft
from zoo.lora._layer import adapters, is_adapter

PREFIX = "base_model.model."


class PeftLayer(NamedTuple):
    """One of transformers' linear layers or stacks of experts, which may be several of ours side by side."""

    link: Link
    ours: list[str]  # the names of our layers
    transposed: bool  # stored as [..., inputs, outputs]
    experts: int  # 0 for a linear layer

    @property
    def parameter(self) -> str | None:
        """Its name in `target_parameters`. Experts and routers are no linear layers in transformers 5."""
        return self.link.stored[0] if self.experts or self.ours[0].endswith(".router") else None

    def fused(self, parts: list[Tensor]) -> Tensor:
        """Our layers' [..., outputs, n] as theirs."""
        (x,) = self.link.write(*parts)
        return x.mT if self.transposed else x

    def split(self, x: Tensor) -> list[Tensor]:
        return list(self.link.read(x.mT if self.transposed else x))


def in_memory(model: Model, name: str) -> str:
    """transformers 5 renames these two as it loads."""
    name = re.sub(r"\bblock_sparse_moe\b", "mlp", name)
    return re.sub(r"\bbackbone\b", "model", name) if model.config.family == "nemotron_h" else name


def links_in_memory(model: Model) -> list[Link]:
    shapes = {name: shape for name, shape in model.shapes.items() if not is_adapter(name)}
    links = find_family(model.config.family, "The config").links(model.config, shapes)
    return [dataclasses.replace(x, stored=tuple(in_memory(model, name) for name in x.stored)) for x in links]


def peft_layers(model: Model, names: Collection[str]) -> dict[str, PeftLayer]:
    """By transformers' name, the layers that hold any of our layers `names`."""
    shapes, names, layers = model.shapes, set(names), {}
    for link in with_fused_experts(links_in_memory(model)):
        ours = [name.removesuffix(".weight") for name in link.params]
        if not names.isdisjoint(ours) and len(link.stored) == 1:
            blanks = [torch.empty(*shapes[name][:-1], 1, device="meta") for name in link.params]
            experts = len(blanks[0]) if blanks[0].dim() == 3 else 0
            transposed = link.write(*blanks)[0].shape[-1] > 1
            layers[link.stored[0].removesuffix(".weight")] = PeftLayer(link, ours, transposed, experts)
    return layers


def with_fused_experts(links: list[Link]) -> Iterator[Link]:
    """Experts that are stored one by one are stacked in memory, with the rows of gate above those of up."""
    stacks = {link.params[0] for link in links if link.stacked}
    for link in links:
        if not link.stacked:
            yield link
            continue
        ours, part, _ = link.params[0].rsplit(".", 2)
        theirs, gate = link.stored[0].rsplit(".", 3)[0], f"{ours}.gate.weight"
        if part == "up" and gate in stacks:
            both = gate, link.params[0]
            yield Link(both, (f"{theirs}.gate_up_proj",), lambda x: x.chunk(2, 1), lambda *x: [torch.cat(x, 1)])
        elif part != "gate":
            yield Link(link.params, (f"{theirs}.{part}_proj",))


def adapted_peft_layers(model: Model) -> dict[str, PeftLayer]:
    found = list(adapters(model._module))
    layers = peft_layers(model, found)
    mapped = {name for layer in layers.values() for name in layer.ours if not refused_by_peft(model, name)}
    if unmapped := sorted({*found} - mapped):
        raise InputError(f"peft has no layer for the adapters of {some(unmapped)}. Leave them out, or merge and save.")
    return layers


def keys_of(theirs: str, layer: PeftLayer, adapted: Collection[str]) -> list[str]:
    """The stored names of an adapter's two matrices. `adapted` are transformers' names of all layers that have one."""
    module = theirs
    if layer.experts:  # peft wraps their module once for each parameter, and down_proj comes last
        module, _, own = theirs.rpartition(".")
        module += ".base_layer" * (own != "down_proj" and f"{module}.down_proj" in adapted)
    return [f"{PREFIX}{module}.lora_{key}.weight" for key in "AB"]
