"""A classifier's scores: those of each token, and from these, those of each document."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo._errors import InputError
from zoo._models.batch import Batch
from zoo._models.losses import checked
from zoo._models.model import Model
from zoo._models.score_head import Scores


def scores(model: Model, params: Mapping[str, Tensor], batch: Batch, mesh: Any = None) -> Tensor:
    """The scores [..., T, labels] of each row's documents in order, and then zeros, in at least float32.

    The model has `labels`. Each document is read at its last token, and as in transformers, at the last that is not
    the model's `pad_token_id`. The shape does not depend on the number of documents, so new batches compile nothing.

    >>> model = Model(preset("tiny", labels=3))
    >>> batch = Batch.from_tokens(torch.tensor([[5, 6, 7, 8]]), torch.tensor([[0, 0, 0, 1]]))
    >>> scores(model, model.init(), batch).count_nonzero(-1)
    tensor([[3, 3, 0, 0]])
    """
    if not isinstance(model, Model):
        raise TypeError(f"scores needs a zoo.Model whose config has labels, got {type(model).__name__}.")
    tokens, _, segments, positions = checked(batch)
    each = model._run(token_scores, params, tokens, segments, mesh, None, positions)
    return at_places(each, last_tokens(tokens, segments, model.config.extras.get("pad_token_id")))


def token_scores(output: Any) -> Tensor:
    """From what a decoder returned, the scores [..., T, labels] of each token."""
    if not isinstance(output, Scores):
        raise InputError(
            "This model has no head for scores. Give it one with zoo.load(name, labels=1) or "
            "zoo.preset(name, labels=1), or with as many labels as there are classes."
        )
    return output.values


def last_tokens(tokens: Tensor, segments: Tensor, pad_id: int | None) -> Tensor:
    """[..., T] -> the places [..., T] at which a row's documents are read, in order, and then T."""
    changes = segments[..., 1:] != segments[..., :-1]
    ended = (F.pad(changes, (0, 1), value=True) & (segments >= 0)).cumsum(-1)
    length = segments.shape[-1]
    numbers = torch.ones_like(ended).cumsum(-1)
    ends = torch.searchsorted(ended.contiguous(), numbers.contiguous())
    if pad_id is None:
        return ends
    # A document that is nothing but that id is read at its first token, as in transformers.
    readable = ((tokens != pad_id) | F.pad(changes, (1, 0), value=True)).cumsum(-1).contiguous()
    places = torch.searchsorted(readable, readable.gather(-1, ends.clamp(max=length - 1)).contiguous())
    return torch.where(ends < length, places, length)


def at_places(x: Tensor, places: Tensor) -> Tensor:
    """x [..., T, labels] at places [..., N] -> [..., N, labels], with zeros where a place is T."""
    index, length = places[..., None].expand(*places.shape, x.shape[-1]), x.shape[-2]
    return torch.where(index < length, x.gather(-2, index.clamp(max=length - 1)), 0)
