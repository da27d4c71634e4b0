"""The way of keys round a ring: which blocks a rank needs, how they reach it, and which share a kernel call.

At hop h a rank meets the block of the rank h places before it. That rank sends it directly, so several can be on their
way at once, and the block's gradient goes straight back.

A kernel call passes over all the queries, however little the mask leaves of its keys. Which tiles are empty is known
only on the device, so no call can be left out. Instead, a call takes the blocks of several hops.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._core import Block, Dense, Queries, Tensors, gains_from_hints, stacked, unstacked, worth_asking
from parallel._sharding.exchange import Axis, start_shift, under_torch_compile
from parallel._sharding.layouts import Layout
from parallel._torch.fake_group import repeated

Arrival = Callable[[], Tensor]

_MOST_BLOCKS = 4  # in one call
# So many half-precision results are added to their float32 total in one pass, which reads a third as much.
PARTS_A_PASS = 4
# A trace on an abstract mesh never runs, and more calls than these would hold no more memory.
_CALLS_TO_MEASURE = 2 * PARTS_A_PASS


def blocks_a_call(queries: Queries, q: Tensor, k: Tensor, v: Tensor) -> int:
    """As many as are twice the size of the queries. With larger keys, sorting them would cost more than it saves."""
    if queries.form and gains_from_hints(q):  # a single block may be dense
        return 1
    return max(1, min(_MOST_BLOCKS, 2 * q.numel() // max(k.numel() + v.numel(), 1)))


def hops_needed(layout: Layout, reach: tuple[float, float]) -> int:
    """Counting a rank's own keys. In the contiguous layout, a short look back needs only the nearest ranks."""
    (ranks, length), (back, ahead) = layout.table.shape, reach
    if layout.name == "contiguous" and ahead == 0 and back < math.inf:
        return min(ranks, 1 + math.ceil(back / length))
    return ranks


class Call(NamedTuple):
    """The keys of some hops, and the queries from `first` on, which are all that can see them."""

    hops: range
    block: Block
    arrived: Tensors  # the keys, the values, and whatever travels with them; only the leading ones that can be seen
    first: int
    order: Tensor | None  # the hops' chunks, from the earliest in the sequence; None for one hop

    def cut(self, x: Any, dim: int = 1) -> Any:
        return x.narrow(dim, self.first, x.shape[dim] - self.first) if self.first and x is not None else x


class Ring(NamedTuple):
    axis: Axis
    layout: Layout
    queries: Queries
    reach: tuple[float, float]  # how far back and ahead a query can see
    padded: bool
    together: int  # blocks in a call

    @property
    def hops(self) -> int:
        """On an abstract mesh, whole rounds of adding up are left out."""
        needed, enough = hops_needed(self.layout, self.reach), 1 + (_CALLS_TO_MEASURE - 1) * self.together
        if not self.axis.number.is_meta or needed <= enough:
            return needed
        return enough + (needed - enough) % (PARTS_A_PASS * self.together)

    def travel(self, *own: Tensor) -> Iterator[Call]:
        """Each call, while the next one's tensors are on their way. The first is on the rank's own keys."""
        hops = self.hops
        calls = [range(1), *(range(i, min(i + self.together, hops)) for i in range(1, hops, self.together))]
        # All the calls' intervals first, so that little but a kernel lies between two sends.
        plans = [plan for _, alike in itertools.groupby(calls, len) for plan in self._plans(list(alike))]
        message, arrived = stacked(own) if hops > 1 else own[0], list(own)
        halved = self.layout.name == "zigzag" and self.reach[1] == 0 and not under_torch_compile(message)
        asking = worth_asking(self.queries, own[0])
        for number, (now, (keys, found, order)) in enumerate(zip(calls, plans, strict=True)):
            arrivals = [self._send(message, hop) for later in calls[number + 1 : number + 2] for hop in later]
            dense, first, count = self._dense(now[0]) if asking and len(now) == 1 else None, 0, len(keys)
            if number and len(now) == 1 and halved and self.axis.rank is not None:
                first, count, _ = self._zigzag_half(now[0] <= self.axis.rank)
                dense = dense and dense._replace(first_query=0)
            lo, hi = found[..., first:].unbind(0)
            block = self.queries._replace(positions=self.queries.positions[first:]).against(lo, hi, keys[:count], dense)
            yield Call(now, block, [x[:, :count] for x in arrived], first, order)
            if arrivals:
                arrived = list(unstacked(self._sorted([wait() for wait in arrivals], plans[number + 1][2]), own))

    def send_home(self, call: Call, gradients: Tensors) -> list[Arrival]:
        """Send the gradients for a call's keys to their owners. What arrives are `stacked` ones for this rank's."""
        unseen = len(call.hops) * self.layout.table.shape[1] - gradients[0].shape[1]
        message = stacked([F.pad(x, (0, 0, 0, 0, 0, unseen)) if unseen else x for x in gradients])
        if call.order is None:
            return [self._send(message, -call.hops[0])]
        blocks = [self._chunks(message, own) for own in call.order.argsort().chunk(len(call.hops))]
        return [self._send(block, -hop) for block, hop in zip(blocks, call.hops, strict=True)]

    def _send(self, x: Tensor, by: int) -> Arrival:
        if not (self.axis.number.is_meta and self.axis.group):
            return start_shift(x, self.axis, by)
        # The hops that are left out still count as traffic. A send among two ranks is as large, and quicker to trace.
        times = (hops_needed(self.layout, self.reach) - 1) / (self.hops - 1)
        return start_shift(x, self.axis._replace(size=2, rank=0, group=repeated(self.axis.group, times)))

    def _plans(self, calls: list[range]) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """For calls with as many hops: the keys' positions [S], the intervals in them [2, B, K, T], and `order`."""
        (_, table, chunk), queries = self.layout, self.queries
        hops = torch.arange(calls[0].start, calls[-1].stop, device=table.device)
        keys, orders = table.int()[(self.axis.number - hops) % self.axis.size].reshape(len(calls), -1), None
        if len(calls[0]) > 1:
            starts, orders = keys[:, ::chunk].sort(-1)
            keys = (starts[..., None] + torch.arange(chunk, dtype=torch.int32, device=table.device)).flatten(1)
        bounds = torch.stack([torch.minimum(queries.lo, queries.hi), queries.hi]).int()
        found = torch.searchsorted(keys, bounds.flatten().repeat(len(calls), 1), out_int32=True)
        for i in range(len(calls)):
            yield keys[i], found[i].unflatten(0, bounds.shape), None if orders is None else orders[i]

    def _sorted(self, messages: list[Tensor], order: Tensor | None) -> Tensor:
        return messages[0] if order is None else self._chunks(torch.cat(messages, 2), order)

    def _chunks(self, message: Tensor, which: Tensor) -> Tensor:
        """message [n, B, S, ...] -> those of its chunks of tokens."""
        return message.unflatten(2, (-1, self.layout.chunk))[:, :, which].flatten(2, 3)

    def _zigzag_half(self, earlier: bool) -> Dense:
        """All that a causal mask leaves of the block of an earlier or a later rank."""
        length = self.layout.table.shape[1]
        return Dense(0, length // 2, False) if earlier else Dense(length // 2, length, False)

    def _dense(self, hop: int) -> Dense | None:
        """What the block is if every row is one document, where that is known without the device."""
        length, name = self.layout.table.shape[1], self.layout.name
        if self.padded or self.queries.form is None:
            return None
        if self.queries.form == "full" or hop == 0:
            return Dense(0, length, self.queries.form == "causal")
        if self.axis.rank is None:
            return None
        earlier = hop <= self.axis.rank
        if name in ("zigzag", "balanced"):
            return self._zigzag_half(earlier)
        return Dense(0, length, name == "striped") if earlier else None
