"""The digits that a large lse loses in float32. `rules.py` says why a merge needs them.

They are the log of the sum of p = exp(score - lse), with the scores rounded just as the kernels round them. No kernel
gives that sum. But lse's gradient for q is scale * p @ k, and attention with k for its values is p @ k over that sum.
"""

import dataclasses
import functools
import json
import math

import torch
from torch import Tensor

from layers._attention.scores import LARGE, Scores
from layers._attention.triton_kernels.launch import backward, forward
from layers._attention.triton_kernels.scoring import LOG2_E
from layers._masks.predicate import instructions


def unrounded_lse(q: Tensor, k: Tensor, lse: Tensor, scores: Scores) -> Tensor:
    """lse [B, H, T] in float64."""
    if scores.softcap is not None:  # which keeps scores small
        return lse.double()
    large = lse.isfinite() & (lse.abs() > LARGE)
    # The other queries are given no keys. So with ordinary scores the kernels visit no tile, and the host never waits.
    scores = dataclasses.replace(scores, hi=torch.where(large.any(1), scores.hi, 0))
    mean = forward(q, k, k, scores)[0]
    scores = dataclasses.replace(scores, score_mod=scores.score_mod and _with_slope_one(scores.score_mod))
    dq = backward(q, k, k, mean, lse, torch.zeros_like(mean), torch.ones_like(lse), scores)[0]
    total = torch.linalg.vecdot(dq, mean) / (torch.linalg.vecdot(mean, mean) * scores.scale)
    subtracted = (lse * LOG2_E.value).double() * math.log(2)  # the kernels round lse again, in base 2
    exact = subtracted + total.mT.log()
    # Where the keys' mean vanishes the ratio says nothing, and is further off than rounding explains.
    return torch.where(large & ((exact - lse).abs() < lse.abs() * 2**-21), exact, lse)


@functools.cache
def _with_slope_one(program: str) -> str:
    """f(score) -> detach(f(score)) + (score - detach(score))."""
    lines = instructions(program)
    end, dtype, score = len(lines), lines[-1][1], [op for op, *_ in lines].index("score")
    more = ("detach", end - 1), ("detach", score), ("sub", score, end + 1), ("add", end, end + 2)
    return json.dumps(lines + [[op, dtype, *operands] for op, *operands in more])
