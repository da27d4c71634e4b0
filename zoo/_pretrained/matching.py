"""Pair a model's parameters with a checkpoint's tensors, or refuse, before any is loaded."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import torch

from layers._core import some
from zoo._errors import InputError
from zoo._models.config import Config
from zoo._models.model import Model
from zoo._models.score_head import SCORE
from zoo._pretrained.carried import carried_in, is_carried, noting
from zoo._pretrained.classifiers import is_classifier, with_new_head, with_stored_head
from zoo._pretrained.config_file import CONFIG
from zoo._pretrained.families import find_family
from zoo._pretrained.family import Family, Link
from zoo._pretrained.quantised import dequantised
from zoo._pretrained.regroup import regrouped
from zoo._pretrained.source import Source
from zoo._pretrained.spellings import as_text_model, in_memory, renamed, unwrapped
from zoo._pretrained.tensors import StoredTensor, Weight, find_tensors
from zoo._pretrained.wrappers import tie_is_in_doubt, wrapper_of

Plan = list[tuple[Link, list[Weight]]]


def match(config: Config, source: Source, labels: int | None = None) -> tuple[Model, Plan]:
    """The model, whose config notes what stays on disk, and what to read for each of its links.

    With `labels`, a language model gets a new head for scores, which has no link.
    """
    family, keys, stored = find_family(config.family, source.name), source.read_json(CONFIG), find_tensors(source)
    found = _of_text_model(stored, family, config, keys, source.name)
    tables = {link.params[0]: link.stored[0] for link in family.weights(config)}
    embed, head = tables["embed.weight"], tables["head.weight"]
    config = noting(config, carried_in(source, keys, config, stored))
    if tie_is_in_doubt(keys, config.family) and embed in found:
        tied = head not in found or (config.tie_embeddings and found[embed].equals(found[head]))
        config = dataclasses.replace(config, tie_embeddings=tied)
    if has_head := is_classifier(keys, found):
        config = with_stored_head(config, keys, found[SCORE].shape[0], labels, source.name)
    elif labels is not None:
        config = with_new_head(config, labels, source)

    model = Model(config)
    links = [link for link in family.links(config, model.shapes) if has_head or SCORE not in link.params]
    blanks = {name: torch.empty(shape, device="meta") for name, shape in model.shapes.items()}
    wanted = {name: tuple(blank.shape) for link in links for name, blank in link.store(blanks).items()}
    spellings = {in_memory(name): name for name in wanted}
    if not any(name.startswith(family.prefix) for name in found.keys() & wanted.keys()):
        spellings |= {x.removeprefix(family.prefix): name for name in wanted for x in (name, in_memory(name))}
    found = renamed(found, lambda name: name if name in wanted else spellings.get(name, name), source.name)
    found = regrouped(found, wanted, source.name)

    # Files hold a tied weight under either name, or both.
    twin = found.pop(head, None) if config.tie_embeddings else None
    if twin and (first := found.setdefault(embed, twin)) is not twin and not first.equals(twin):
        raise InputError(
            f"{source.name} ties its embeddings, but {twin.name} differs from {first.name}. "
            f'To use both, set "tie_word_embeddings" to false in its {CONFIG}.'
        )
    if config.labels:
        found = {name: x for name, x in found.items() if name not in (head, in_memory(head))}
    kind = keys["architectures"][0] if has_head else (wrapper_of(keys) or family).architecture
    _check(found, wanted, kind, source.name)
    return model, [(link, [found[name] for name in link.stored]) for link in links]


def _of_text_model(
    stored: Mapping[str, StoredTensor], family: Family, config: Config, keys: dict[str, Any], origin: str
) -> dict[str, Weight]:
    # A family that a user added may have any names, even those that would be taken for a wrapper's.
    own, carried = {name for link in family.weights(config) for name in link.stored}, is_carried(keys, config)
    unused = re.compile(family.unused(config))
    own = {name for name in own if not unused.fullmatch(name)}
    text = {name: x for name, x in stored.items() if name in own or not carried(name)}
    text = renamed(text, lambda name: name if name in own else as_text_model(unwrapped(name)), origin)
    return dequantised({name: x for name, x in text.items() if not re.fullmatch(family.buffers, name)}, keys, origin)


def _check(found: Mapping[str, Weight], wanted: Mapping[str, tuple[int, ...]], kind: str, origin: str) -> None:
    faults = {
        "Missing": [name for name in wanted if name not in found],
        "Surplus": sorted(name for name in found if name not in wanted),
        "Wrong shape": [
            f"{name} is {list(found[name].shape)} and not {list(shape)}"
            for name, shape in wanted.items()
            if name in found and found[name].shape != shape
        ],
    }
    if report := "".join(f"{kind}: {some(names)}. " for kind, names in faults.items() if names):
        raise InputError(
            f"The tensors of {origin} do not fit its {CONFIG}. {report}"
            f"Check that the files are complete and belong to one {kind}."
        )
