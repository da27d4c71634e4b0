"""Weights that are stored whole beside the adapters, as peft stores its `modules_to_save`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._core import Params, is_balancing_bias, some
from zoo._errors import InputError
from zoo._models.matrices import routing_layers
from zoo._models.model import Model
from zoo._pretrained.families import find_family
from zoo._pretrained.family import Link
from zoo._pretrained.tensors import DTYPES, StoredTensor
from zoo._pretrained.vocabulary import TABLES
from zoo.lora._theirs import PREFIX, links_in_memory, with_fused_experts

EMBED, HEAD = TABLES


class Whole(NamedTuple):
    links: list[Link]  # with peft's keys as their stored names
    modules: list[str]  # `modules_to_save`
    tied: bool  # whether the head is among them as a copy of the embedding

    def tensors(self, params: Mapping[str, Tensor]) -> Params:
        return {key: x for link in self.links for key, x in link.store(params).items()}


def of_experts(model: Model, names: Collection[str]) -> list[str]:
    """Those of `names` that peft cannot store."""
    routing = routing_layers(model._module)
    owners = {name: model._module.get_submodule(name.rpartition(".")[0]) for name in names}
    shapes = model.shapes
    return [name for name in names if ".experts." in name or owners[name] in routing or is_balancing_bias(name, shapes)]


def cannot_store(experts: list[str]) -> str:
    return (
        f"{some(experts)} cannot be saved beside adapters: the names of experts and their routers differ between "
        "versions of transformers, and peft would pass over them. Freeze them, or merge and save the whole model."
    )


def plan_whole(model: Model, names: Collection[str], adapted: Collection[str]) -> Whole:
    """How to store the parameters `names`. `adapted` are transformers' names of the layers with adapters."""
    if experts := of_experts(model, names):
        raise InputError(cannot_store(experts))
    links = _links(model)
    stored = [key for link in links for key in link.stored]
    modules = set()
    for key in (key for link in links if not set(link.params).isdisjoint(names) for key in link.stored):
        # peft saves modules whole, and none that has an adapter in it. It loads such a one's weights by their keys.
        module = key.rpartition(".")[0]
        if not any(f"{layer}.".startswith(f"{module}.") for layer in adapted):
            modules.add(module)
    outermost = sorted(module for module in modules if not any(module.startswith(f"{x}.") for x in modules))
    inside = {key for key in stored if key.startswith(tuple(f"{module}." for module in outermost))}

    def renamed(key: str) -> str:
        module, _, leaf = key.rpartition(".")
        return PREFIX + (f"{module}.base_layer.{leaf}" if module in adapted else key)

    chosen = [link for link in links if not set(link.params).isdisjoint(names) or inside & set(link.stored)]
    chosen = [Link(x.params, tuple(map(renamed, x.stored)), x.read, x.write) for x in chosen]
    return Whole(chosen, outermost, _has_tied_head(model) and EMBED in names)


def take_whole(
    model: Model, stored: dict[str, StoredTensor], config: Mapping[str, Any], origin: str
) -> tuple[dict[str, Any], Params]:
    """The fields of the model's config that must change, and the weights. They are taken out of `stored`."""
    keys = {key.removeprefix(PREFIX).replace(".base_layer.", "."): key for key in stored if key.startswith(PREFIX)}
    found: Params = {}
    saved_apart = False  # whether peft made a copy of the embedding or the head, which cuts a tie between them
    experts = with_fused_experts([link for link in links_in_memory(model) if link.stacked])
    for link, ours in [*_by_table(model), *((link, link.params) for link in experts)]:
        if link.stacked or not all(name in keys and stored[keys[name]].dtype in DTYPES for name in link.stored):
            continue
        blanks = link.store({name: torch.empty(model.shapes[name], device="meta") for name in link.params})
        tensors = [stored.pop(keys[name]).read() for name in link.stored]
        for (name, blank), x in zip(blanks.items(), tensors, strict=True):
            if x.shape != blank.shape and not (ours[0] in TABLES and x.shape[1:] == blank.shape[1:]):
                raise InputError(
                    f"{name} in {origin} is {list(x.shape)}, and this model has {list(blank.shape)}. It was made for "
                    f"{config.get('base_model_name_or_path') or 'another'}."
                )
        found |= zip(ours, link.read(*tensors), strict=True)
        saved_apart |= ours[0] in TABLES and _listed(link.stored[0], config.get("modules_to_save") or ())

    changes: dict[str, Any] = {}
    if _has_tied_head(model) and (tables := [found[name] for name in TABLES if name in found]):
        one = len(tables) == 1 and (config.get("ensure_weight_tying") or not saved_apart)
        if one or (len(tables) == 2 and torch.equal(*tables)):
            found = {name: x for name, x in found.items() if name != HEAD} | {EMBED: tables[0]}
        else:
            changes["tie_embeddings"] = False
    tied = changes.get("tie_embeddings", model.config.tie_embeddings) or bool(model.config.labels)  # one table
    rows = {len(found[name]) if name in found else model.config.vocab_size for name in TABLES[: 2 - tied]}
    if len(rows) > 1:
        raise InputError(f"{origin} gives the embedding and the head {min(rows)} and {max(rows)} rows. Save both.")
    return changes | ({} if model.config.vocab_size in rows else {"vocab_size": rows.pop()}), found


def _has_tied_head(model: Model) -> bool:
    return model.config.tie_embeddings and not model.config.labels


def _listed(key: str, modules: Sequence[str]) -> bool:
    return any(f".{module}." in f".{key}" for module in modules)


def _by_table(model: Model) -> list[tuple[Link, tuple[str, ...]]]:
    """Each link, and the names for what it reads. A tied head is read apart from the embedding."""
    family = find_family(model.config.family, "The config")
    links = [(link, link.params) for link in links_in_memory(model)]
    if _has_tied_head(model):
        (head,) = (link for link in family.weights(model.config) if link.params == (HEAD,))
        links.append((Link((EMBED,), head.stored), (HEAD,)))
    # peft goes by the module's name. GPT-NeoX's head is embed_out in files, but lm_head in newer transformers.
    return links + [
        (Link(x.params, ("lm_head.weight",)), ours) for x, ours in links if x.stored == ("embed_out.weight",)
    ]


def _links(model: Model) -> list[Link]:
    return [link for link, _ in _by_table(model)]
