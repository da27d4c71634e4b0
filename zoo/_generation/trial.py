"""A trial pass on one token, which shows what a model keeps, and whether a cache can serve it."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers import Mask
from layers._core import Options, Params, indexed_by, node_of, reads_rows, result_reads, tree_map_only
from zoo._errors import InputError
from zoo._generation.context import CachedContext, Entries, forward
from zoo._models.model import Model


class Trial(NamedTuple):
    logits: Tensor  # on the meta device, as are the entries
    entries: Entries
    longest: float  # the tokens in a row that the tensors of its score_mods have room for
    is_relative: bool  # whether attention goes by distances alone, so that a prompt may start anywhere in a row


@dataclass(frozen=True, eq=False)
class _TrialContext(CachedContext):
    _met: list[tuple[Mask | None, Any]] = field(default_factory=list, kw_only=True)  # each mask and score_mod

    def _storing(self, stored: Any, mask: Mask | None, options: Options) -> Any:
        self._met.append((mask, options.score_mod))
        return super()._storing(stored, mask, options)


def trial(model: Model, params: Params, together: int) -> Trial:
    """`together` is the number of rows if each prompt keeps the row of its number, and otherwise 0."""

    def run(length: int) -> tuple[Any, list[Mask], list[Any]]:
        tokens = torch.zeros(together or 1, length, dtype=torch.int64, device=next(iter(params.values())).device)
        context = _TrialContext.of(tokens, None, model._dtype(params))
        found = forward(model, params, tokens, context, None)
        return found, *([x[n] for x in context._met if x[n] is not None] for n in (0, 1))  # type: ignore[return-value]

    def forms(score_mods: list[Any]) -> list[Any]:
        return [(program, [x.shape for x in tables]) for program, tables in score_mods]

    found, masks, score_mods = run(1)
    by_row = any(reads_rows(node_of(x)) for x in masks) or any(result_reads(x[0], "b") for x in score_mods)
    longest = min((size for x in score_mods for size in indexed_by(x[0], x[1], "qk")), default=math.inf)
    if score_mods and forms(score_mods) != forms(run(2)[2]):
        raise InputError(
            "This model has a score_mod that depends on the number of tokens at hand, as with a tensor that holds a "
            "value for each. A step of generation has only the newest token. Let it read the indices and tensors of a "
            "fixed size, or call the model on the whole row."
        )
    if by_row and not together:
        raise InputError(
            "This model has a mask or score_mod that reads the row's index, which these prompts would not keep. Pass "
            'one at a time, or prompts of one length without samples=, cache_bytes= or a "data" axis.'
        )
    logits, entries = tree_map_only(Tensor, lambda x: torch.empty_like(x, device="meta"), found)
    is_relative = not score_mods and all(node_of(x)[0] == "sliding_window" for x in masks)
    return Trial(logits, entries, longest, is_relative)
