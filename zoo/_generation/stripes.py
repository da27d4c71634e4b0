"""A cache that is split over ranks: of n, rank r keeps the keys at positions r, r + n, r + 2n and so on.

Every rank runs every token through the model and attends to its own keys, and the results are merged by their
log-sum-exp. Stripes stay even however long a row grows. A window's cache has a fixed size, and is not split.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import parallel
from layers._core import Node, Options, decoding, dense_form, with_options

WHOLE = 1 << 62  # slots for a layer that keeps every key, and whose cache cannot be split


def slots_needed(node: Node, options: Options) -> float:
    """Infinite only for plain causal attention, since a stripe's slots are not the keys' positions."""
    reads_positions = options.score_mod is not None or not (options.alibi is None or options.alibi is False)
    is_plain = dense_form(node, WHOLE)[0] == "causal" and not reads_positions
    return decoding.slots_needed(node) if is_plain else min(decoding.slots_needed(node), WHOLE)


class Stripe(NamedTuple):
    axes: tuple[str, ...] = ()
    ranks: int = 1
    rank: int = 0

    def of_ring(self, most: float) -> "Stripe":
        return self if most == math.inf else Stripe()

    def before(self, position: Any) -> Any:
        """How many earlier keys we have, and so the slot of our next. Till then, another rank's may sit there."""
        return position if self.ranks == 1 else (position + self.ranks - 1 - self.rank) // self.ranks

    def slots(self, capacity: int) -> int:
        return capacity if self.ranks == 1 else -(-capacity // self.ranks) + 1

    def own(self, new: Tensor, first: Tensor) -> Tensor:
        """This rank's share of new [n, B, KV, T, D], whose rows start at positions `first` [B]."""
        if self.ranks == 1:
            return new
        length = new.shape[3]
        columns = ((self.rank - first) % self.ranks)[:, None] + torch.arange(0, length, self.ranks, device=new.device)
        return new.take_along_dim(columns.clamp(max=length - 1)[None, :, None, :, None], 3)

    def merged(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """out [B, T, H, D] and lse [B, H, T] of this rank's keys -> those of all keys."""
        if self.ranks == 1:
            return out, lse
        total = parallel.all_gather(lse, self.axes).logsumexp(0)
        return parallel.psum(out * (lse - total).exp().mT[..., None], self.axes), total

    def attend_next(
        self, q: Tensor, k: Tensor, v: Tensor, ring: Tensor, positions: Tensor, node: Node, options: Options
    ) -> Any:
        """As `decoding.attend_next`. That always takes a new key, so where it is another's, our last stands in."""
        if self.ranks == 1:
            return decoding.attend_next(q, k, v, ring, positions, node, options)
        last = self.before(positions + 1) - 1
        at, is_ours = last.clamp(min=0), (positions % self.ranks == self.rank).view(-1, 1, 1, 1)
        stored = ring.take_along_dim(at.view(1, -1, 1, 1, 1), 3).transpose(2, 3)
        k, v = (
            torch.where(is_ours, *pair) for pair in zip((k, v), decoding.keys_and_values(stored, k, v), strict=True)
        )

        def core(q: Tensor, k: Tensor, v: Tensor, slopes: None, scale: float, softcap: float | None) -> Any:
            out, lse = decoding.attend_next(q, k, v, ring, at, node, Options(scale, softcap, return_lse=True))
            out, lse = self.merged(out, torch.where(last[:, None, None] < 0, -math.inf, lse.mT))
            return out.to(q.dtype), lse

        return with_options(core, q, k, v, options)  # type: ignore[arg-type]
