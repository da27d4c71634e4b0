"""A classifier's scores: those of each token, and from these, those of each document."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo._errors import InputError
from zoo._models.groups import Groups, first_tokens, numbers_in
from zoo._models.losses import AnyBatch, checked, mask_of
from zoo._models.model import Model
from zoo._models.score_head import Scores


def scores(model: Model, params: Mapping[str, Tensor], batch: AnyBatch, mesh: Any = None) -> Tensor:
    """The scores [..., T, labels] of each row's documents in order, and then zeros, in at least float32.

    The model has `labels`. Each document is read at its last token, and as in transformers, at the last that is not
    the model's `pad_token_id`. The shape does not depend on the number of documents, so new batches compile nothing.
    `Groups` give [rows × T, labels], for each completion after its prompt, in the order of `completion_logprobs`.

    >>> model = Model(preset("tiny", labels=3))
    >>> batch = Batch.from_tokens(torch.tensor([[5, 6, 7, 8]]), torch.tensor([[0, 0, 0, 1]]))
    >>> scores(model, model.init(), batch).count_nonzero(-1)
    tensor([[3, 3, 0, 0]])
    """
    if not isinstance(model, Model):
        raise TypeError(f"scores needs a zoo.Model whose config has labels, got {type(model).__name__}.")
    tokens, _, segments, positions = checked(batch)[:4]
    each = model._run(token_scores, params, tokens, segments, mesh, mask_of(batch), positions)
    pad_id = model.config.extras.get("pad_token_id")
    if isinstance(batch, Groups):
        return at_places(each.flatten(0, -2), _last_of_completions(batch, pad_id))
    return at_places(each, last_tokens(tokens, segments, pad_id))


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


def _last_of_completions(groups: Groups, pad_id: int | None) -> Tensor:
    """`last_tokens` for completions, as places [rows × T] in the rows laid end to end."""
    tokens, ids, first = groups.tokens.flatten(), groups.completions.flatten(), first_tokens(groups).flatten()
    index, count = torch.arange(len(ids), device=ids.device), len(ids)
    readable = (tokens != (-1 if pad_id is None else pad_id)) | (groups.positions.flatten() == 0)
    start, own, in_prompt = (torch.where(x, index, 0).cummax(0).values for x in (first, readable, readable & (ids < 0)))
    read = torch.where(own >= start, own, in_prompt)
    numbers = numbers_in(groups).flatten()
    is_last = (ids >= 0) & (ids != F.pad(ids[1:], (0, 1), value=-1))
    places = index.new_full((count + 1,), count).scatter(0, torch.where(is_last, numbers, count), read)
    return places[:count]


def at_places(x: Tensor, places: Tensor) -> Tensor:
    """x [..., T, labels] at places [..., N] -> [..., N, labels], with zeros where a place is T."""
    index, length = places[..., None].expand(*places.shape, x.shape[-1]), x.shape[-2]
    return torch.where(index < length, x.gather(-2, index.clamp(max=length - 1)), 0)
