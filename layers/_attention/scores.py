"""What an attention kernel is told about one block of queries and keys.

Every back end has the same two functions:

    forward(q, k, v, scores) -> out, lse
    backward(q, k, v, out, lse, dout, dlse, scores) -> dq, dk, dv

q is [B, T, H, D] and k is [B, S, KV, D]. v, out and dout have a width of their own in place of D. All may have any
strides. lse and dlse are [B, H, T] in float32 (float64 for float64 inputs); dlse may be None. Results are new
contiguous tensors. With a score_mod, a CPU gives float32's lse in float64.
A query that sees no key has out 0 and lse -inf. `backward` takes the out and lse of the *whole*
softmax, of which this block may be one part, and returns this block's share of the gradients.

The kernels in Triton also give what `second_order.py` describes. `learned_too` adds a result for `Point.learned`.

    unrounded_lse(q, k, lse, scores) -> lse in float64
    tangent(at, along, scores) -> weighted, total
    hessian_product(at, along, scores, learned_too) -> for q, k, v
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

NARROW = 320  # keys
LARGE = 128  # an lse beyond this is rounded too coarsely in float32; see `rules.py`


def widest_on_gpu(dtype: torch.dtype) -> int:
    """Of a head. The tensor cores truncate their sums, so over 512 terms they fall short of float32's precision."""
    return 256 if dtype == torch.float32 else 512


class Dense(NamedTuple):
    """Queries from `first_query` on see the first `keys` keys: all of them, or as a square causal triangle."""

    first_query: int
    keys: int
    causal: bool


class Point(NamedTuple):
    """What the backward pass depends on; or a direction in which that moves, with None for zeros."""

    q: Any = None
    k: Any = None
    v: Any = None
    learned: Any = None  # ALiBi's slopes [B, H], or with a score_mod `Scores.learned`
    lse: Any = None  # [B, H, T]
    dout: Any = None
    dtotal: Any = None  # [B, H, T]: dlse - dout.out, the cotangent of the sum of a query's weights


GRADIENTS = (True,) * 4 + (False,) * 3  # the parts of a `Point` for which the backward pass gives one


@dataclass(frozen=True)
class Scores:
    """score = softcap(scale * q.k) - slope * |q_pos - k_pos|, kept where lo <= key < hi and the predicate holds.

    Every tensor's first dimension is B or divides it, so that `vmap` can fold its own dimension into that one.
    """

    lo: Tensor  # int32 [B, T], an index into this block's keys; 0 <= lo, hi <= S, and hi <= lo means no key
    hi: Tensor
    scale: float
    softcap: float | None = None
    slopes: Tensor | None = None  # [B, H], in the dtype of lse
    q_pos: Tensor | None = None  # int32 [B, T], global positions; present with slopes or a program
    k_pos: Tensor | None = None  # int32 [B, S]
    predicate: str | None = None  # see layers._masks.predicate
    rows: Tensor | None = None  # int32 [B], the predicate's `b`
    tables: tuple[Tensor, ...] = ()  # each [G, ...]; row r reads table[r // (B // G)]
    narrow: bool = False  # no query sees more than NARROW keys; only the choice of kernel depends on it
    dense: Dense | None = None  # what lo and hi amount to, known without reading the device
    dense_if: Tensor | None = None  # bool, on the host: `dense` holds only if all of it is true
    score_mod: str | None = None  # see layers._attention.score_mod; it stands in for softcap and slopes
    learned: Tensor | None = None  # [G, N], in the dtype of lse

    @property
    def plain(self) -> bool:
        """Whether the scores are just a positive multiple of q.k."""
        return self.scale > 0 and self.softcap is None and self.slopes is None and self.score_mod is None
