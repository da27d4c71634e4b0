"""What a model family is: a translation of its config and a two-way table of its weights."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from layers._core import some
from zoo._errors import InputError
from zoo._models.config import Config
from zoo._models.score_head import SCORE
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
    stacked: bool = False  # each stored tensor is a row of the one parameter, and is read straight into it

    @property
    def only_renames(self) -> bool:
        return self.read is _unchanged

    def store(self, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.stored, self.write(*(params[name] for name in self.params)), strict=True))


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str  # the class in transformers
    read_config: Callable[[Settings], dict[str, Any]]  # config.json -> fields of Config
    write_config: Callable[[Config], dict[str, Any]]
    weights: Callable[[Config], Iterable[Link]]  # may list parameters that a model lacks, such as biases
    defaults: Mapping[str, Any]  # what transformers assumes for keys that config.json leaves out
    prefix: str = "model."  # checkpoints saved without a head leave it out of their names
    # A regular expression for the whole names of stored tensors that are not weights.
    buffers: str = r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)"
    # Likewise for weights that are not loaded, but that `save` carries along, as it does those named "mtp.*".
    unused: Callable[[Config], str] = lambda config: ""

    def links(self, config: Config, shapes: Mapping[str, torch.Size]) -> list[Link]:
        """The links that cover the parameters `shapes`."""
        links = [*self.weights(config), Link((SCORE,), (SCORE,))]
        links = [link for link in links if all(name in shapes for name in link.params)]
        if unmapped := sorted(shapes.keys() - {name for link in links for name in link.params}):
            raise InputError(f'The family "{config.family}" has no place for {some(unmapped)}. Choose one that has.')
        return links


def rename(modules: Mapping[str, str], ours: str = "", theirs: str = "") -> list[Link]:
    """Links for the weight and the bias of each module, after the two prefixes."""
    return [
        Link((f"{ours}{module}.{kind}",), (f"{theirs}{stored}.{kind}",))
        for module, stored in modules.items()
        for kind in ("weight", "bias")
    ]


def fuse(params: Sequence[str], stored: str, rows: Sequence[int]) -> Link:
    """A link for parameters of so many rows each, stored one below the other."""
    return Link(tuple(params), (stored,), lambda x: x.split(list(rows)), lambda *parts: [torch.cat(parts)])


def stacked(param: str, stored: Iterable[str]) -> Link:
    """A link for a parameter whose rows are stored apart, as those of experts are."""
    return Link((param,), tuple(stored), write=torch.unbind, stacked=True)


def transposed(params: Sequence[str], stored: str) -> Link:
    """A link for parameters of one shape, stored as [in, out] side by side."""
    return Link(tuple(params), (stored,), lambda x: x.t().chunk(len(params)), lambda *parts: [torch.cat(parts).t()])


def interleaved(params: Sequence[str], stored: str, heads: int) -> Link:
    """A link for parameters of one shape, stored one head of each at a time."""
    return Link(
        tuple(params),
        (stored,),
        lambda x: rearrange(x, "(h part d) ... -> part (h d) ...", h=heads, part=len(params)).unbind(),
        lambda *parts: [rearrange(list(parts), "part (h d) ... -> (h part d) ...", h=heads)],
    )
