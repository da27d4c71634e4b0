"""What a model family is: a translation of its config and a two-way table of its weights."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zoo._errors import InputError
from zoo._models.config import Config
from zoo._pretrained.settings import Settings


def _unchanged(*tensors: Tensor) -> Sequence[Tensor]:
    return tensors


@dataclass(frozen=True)
class Link:
    """Parameters and the stored tensors that hold them.

    Most links only rename. For a fused, split or transposed layout, `read` takes the stored tensors to the parameters
    and `write` takes them back.
    """

    params: tuple[str, ...]
    stored: tuple[str, ...]
    read: Callable[..., Sequence[Tensor]] = _unchanged
    write: Callable[..., Sequence[Tensor]] = _unchanged

    def store(self, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.stored, self.write(*(params[name] for name in self.params)), strict=True))


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str  # the class in transformers
    read_config: Callable[[Settings], dict[str, Any]]  # config.json -> fields of Config
    write_config: Callable[[Config], dict[str, Any]]
    weights: Callable[[Config], Iterable[Link]]  # may list parameters that a model lacks, such as biases
    token_ids: Mapping[str, int]  # what transformers assumes where config.json is silent
    prefix: str  # checkpoints saved without a head leave it out of their names
    buffers: str  # a regular expression for the whole names of stored tensors that are not weights

    def links(self, config: Config, shapes: Mapping[str, torch.Size]) -> list[Link]:
        """The links that cover the parameters `shapes`."""
        links = [link for link in self.weights(config) if all(name in shapes for name in link.params)]
        if homeless := sorted(shapes.keys() - {name for link in links for name in link.params}):
            raise InputError(f'The family "{config.family}" has no place for {some(homeless)}. Choose one that has.')
        return links


def rename(modules: Mapping[str, str], ours: str = "", theirs: str = "") -> list[Link]:
    """Links for the weight and the bias of each module, after the two prefixes."""
    return [
        Link((f"{ours}{module}.{kind}",), (f"{theirs}{stored}.{kind}",))
        for module, stored in modules.items()
        for kind in ("weight", "bias")
    ]


def some(names: Sequence[str]) -> str:
    """A list that is short enough for a message."""
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
