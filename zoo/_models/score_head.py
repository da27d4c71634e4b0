"""The head of a classifier, which takes the place of the language head, and what a decoder with one returns."""

from typing import NoReturn

import torch.nn.functional as F
from torch import Tensor, nn

import layers
from layers import Logits
from layers._core import RoutedLogits, at_least_float32, autocast_as
from zoo._errors import InputError

SCORE = "score.weight"  # in transformers too


class ScoreHead(nn.Module):
    """[..., dim] -> [..., labels], in at least float32: in bfloat16, close rewards would be equal.

    It is no `layers.Linear`, so adapters, float8 and NF4 pass it by.
    """

    def __init__(self, dim: int, labels: int, std: float) -> None:
        super().__init__()
        self.weight = layers.weight(labels, dim, std=std)

    def forward(self, x: Tensor) -> Tensor:
        dtype = at_least_float32(x.dtype)
        with autocast_as(()):
            return F.linear(x.to(dtype), self.weight.to(dtype))


class Scores(Logits):
    """`hidden` [..., T, dim], and each token's scores as `values` [..., T, labels].

    Whatever needs the next token reads `weight`, and so is refused in this one place.
    """

    values: Tensor

    def __init__(self, **fields: Tensor | float) -> None:
        for name, x in fields.items():
            object.__setattr__(self, name, x)

    @property
    def weight(self) -> NoReturn:  # type: ignore[override]
        raise no_language_head(f"This model is a classifier (labels={self.values.shape[-1]})")


class RoutedScores(Scores, RoutedLogits):
    """Of a model with experts."""


def no_language_head(what: str) -> InputError:
    return InputError(
        f"{what}, which has no head for the next token. Read it with zoo.scores, and train it by giving "
        "zoo.train_step a loss= that calls that. To predict or generate text, use a language model, such as the one "
        "that it was made from."
    )
