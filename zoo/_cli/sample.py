"""A few of a model's layers that stand for all of them, so that `zoo plan` takes no longer for a deep one."""

import copy
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

from torch import nn

import zoo
from zoo._models.specs import layer_spec

_ENDS = 2  # layers at each end, which `peak_with_repeats` cannot repeat


class Sample(NamedTuple):
    model: zoo.Model
    frozen: list[str]  # of its parameters
    repeats: dict[int | None, int]  # for those of its layers that stand for several

    def before(self, layer: int) -> int:
        """How many of its layers stand for those of the whole model before a `layer` that was among the cuts."""
        sizes = (self.repeats.get(n, 1) for n in itertools.count())
        return next(n for n, start in enumerate(itertools.accumulate(sizes, initial=0)) if start >= layer)


def layer_of(name: str) -> int | None:
    """Of a parameter, or of a path that has a parameter's name in it."""
    return int(found[1]) if (found := re.search(r"\bblocks\.(\d+)\.", name)) else None


def sample(model: zoo.Model, frozen: Collection[str], cuts: Collection[int] = ()) -> Sample:
    """The ends of the model and of each kind of layer, where memory peaks, and one of each kind for all between.

    The layers before one of `cuts` are of another kind than those from it on.
    """
    count, stands_for = model.config.layers, dict[int, int]()
    for layers in _by_kind(model, frozen, cuts):
        between = [n for n in layers[1:-1] if _ENDS <= n < count - _ENDS]
        stands_for |= dict.fromkeys(set(layers) - set(between), 1)
        stands_for |= {between[len(between) // 2]: len(between)} if between else {}
    short = model._with_module(_only(model._module, kept := sorted(stands_for)))

    def in_the_whole(name: str) -> str:
        return name if (n := layer_of(name)) is None else name.replace(f".{n}.", f".{kept[n]}.", 1)

    repeats: dict[int | None, int] = {i: stands_for[n] for i, n in enumerate(kept) if stands_for[n] > 1}
    return Sample(short, [name for name in short.shapes if in_the_whole(name) in frozen], repeats)


def _by_kind(model: zoo.Model, frozen: Collection[str], cuts: Collection[int]) -> list[list[int]]:
    decoder: Any = model._module
    sources, kinds = getattr(decoder, "sources", None), defaultdict[Hashable, list[int]](list)
    for n, block in enumerate(decoder.blocks):
        weights = tuple((name, x.shape, f"blocks.{n}.{name}" in frozen) for name, x in block.named_parameters())
        shares_keys = sources and sources.count(sources[n]) > 1 and (sources[n], sources[n] == n)
        side = sum(n >= cut for cut in cuts)
        kinds[repr(layer_spec(model.config, n)), decoder.rope_of_block[n], weights, shares_keys, side].append(n)
    return list(kinds.values())


def _only(decoder: Any, layers: list[int]) -> nn.Module:
    short = copy.copy(decoder)
    short._modules = decoder._modules | {"blocks": nn.ModuleList(decoder.blocks[n] for n in layers)}
    short.rope_of_block = tuple(decoder.rope_of_block[n] for n in layers)
    if hasattr(decoder, "sources"):  # of Gemma 4's shared keys and values
        short.sources = tuple(layers.index(decoder.sources[n]) for n in layers)
    return short
