"""Dropout, and how a model's dropout stays the same however its tokens are dealt to ranks, tiles and experts.

A token's mask depends on the seed of the layer, on how often the layer has been called (`layers/_core/draws.py`), and
on the token's place in the whole batch. The layer's seed is a tensor, so blocks that differ only in it compile once.
The places are an ambient value, since a linear layer is handed no context. Whatever moves tokens moves their places.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from layers._core.draws import counting, next_seed, uncounted
from layers._core.dtypes import at_least_float32
from layers._core.state import AMBIENT, setting
from layers._random.draws import Seed, as_seed, bernoulli, fold_in


def dropout(x: Tensor, rate: float, seed: Seed) -> Tensor:
    """x with each element zero with probability `rate`, and the others divided by `1 - rate`.

    `seed` may also have x's first dimensions, such as [..., T], which gives each token its own.

    >>> dropout(torch.ones(6), 0.5, seed=0)
    tensor([2., 0., 0., 0., 0., 2.])
    """
    check_rate(rate, "rate")
    if not x.is_floating_point():
        raise TypeError(f"dropout scales what it keeps, so x must be floating, got {x.dtype}.")
    seed = as_seed(seed, x.device)
    if x.shape[: seed.dim()] != seed.shape:
        raise ValueError(f"The seeds {tuple(seed.shape)} must have the first dimensions of x, {tuple(x.shape)}.")
    if not rate:
        return x
    kept = bernoulli(seed, 1 - rate, x.shape[seed.dim() :])
    return torch.where(kept, (x.to(at_least_float32(x.dtype)) * (1 / (1 - rate))).to(x.dtype), 0)


def check_rate(rate: float, name: str) -> None:
    if not isinstance(rate, int | float) or not 0 <= rate < 1:
        raise ValueError(f"{name} must be a number from 0 to less than 1, got {rate!r}.")


class TokenDropout(NamedTuple):
    """The dropout of one layer in one step, for x [..., T, *features]."""

    rate: float
    seed: Tensor  # []

    def __call__(self, x: Tensor) -> Tensor:
        seed, places = next_seed(self.seed), (AMBIENT.get() or {})["places"]
        if x.shape[: places.dim()] != places.shape:
            if x.dim() != 2 or len(x) != places.numel():
                raise ValueError(
                    f"Dropout draws for each token, so its input must begin with the tokens' shape "
                    f"{tuple(places.shape)}, got {tuple(x.shape)}. Keep that shape, or leave this layer without."
                )
            places = places.flatten()
        return dropout(x, self.rate, fold_in(seed, places))


class Dropout(nn.Module):
    """[..., T, *features] -> the same: where `zoo.train_step(dropout=...)` acts in a module of your own.

    Anywhere else it does nothing. Each call draws a mask of its own, which is the same on any mesh.

    >>> Dropout()(torch.ones(2))
    tensor([1., 1.])
    """

    _dropout: TokenDropout | None = None

    def forward(self, x: Tensor) -> Tensor:
        """x, with dropout if the model runs with it."""
        return x if self._dropout is None else self._dropout(x)


@contextlib.contextmanager
def dropping(module: nn.Module, places: Tensor) -> Iterator[None]:
    """For one forward pass of a module whose layers hold their `TokenDropout`."""
    seeds = (x.seed for layer in module.modules() for x in vars(layer).values() if isinstance(x, TokenDropout))
    with counting(seeds), _with_places(places):
        yield


def _with_places(places: Tensor) -> contextlib.AbstractContextManager[None]:
    """`places` [..., T] number the tokens at hand within the whole batch."""
    return setting(AMBIENT, {**(AMBIENT.get() or {}), "places": places})


def moving_places(move: Callable[[Tensor], Tensor]) -> contextlib.AbstractContextManager[None]:
    """For layers that get other tokens than their caller. `move` takes the flattened places, if there are any."""
    places = None if torch.compiler.is_dynamo_compiling() else (AMBIENT.get() or {}).get("places")
    return contextlib.nullcontext() if places is None else _with_places(move(places.flatten()))


@contextlib.contextmanager
def tile_of_places(part: slice, is_last: bool) -> Iterator[None]:
    """For layers that get their caller's tokens a part at a time. All the parts together count as one call."""
    with moving_places(lambda places: places[part]), contextlib.nullcontext() if is_last else uncounted():
        yield
