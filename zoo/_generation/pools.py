"""A cache's memory. Layers' entries of one shape lie in one tensor, so that one kernel stores a step's keys in all."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._core import decoding, prefill
from zoo._generation.context import Entries, Keys
from zoo._generation.stripes import Stripe


class _Kind(NamedTuple):
    shape: tuple[int, ...]  # of one row, with one slot: [n, 1, KV, 1, d] for keys, [1, 1, ...] for a state
    dtype: torch.dtype
    most: float | None  # None for a state


def _flat(entries: Entries) -> Iterator[Any]:
    for entry in entries:
        yield from _flat(entry) if isinstance(entry, list) else [entry]


def _nested(like: Entries, flat: Iterator[Any]) -> Entries:
    return [_nested(entry, flat) if isinstance(entry, list) else next(flat) for entry in like]


class Pools:
    """Each is [entries, n, rows, ...]. `example` is what one token adds. There is no memory until `allocate`."""

    def __init__(self, example: Entries, stripe: Stripe) -> None:
        self._nesting, self._stripe = _nested(example, itertools.repeat(None)), stripe
        self._places: dict[_Kind, list[int]] = defaultdict(list)  # among all entries
        for place, entry in enumerate(_flat(example)):
            x, most = entry if isinstance(entry, Keys) else (entry[None], None)
            self._places[_Kind((len(x), 1, *x.shape[2:]), x.dtype, most)].append(place)
        self._pools: dict[_Kind, Tensor] = {}

    def _shape(self, kind: _Kind, rows: int, capacity: int) -> list[int]:
        shape = [len(self._places[kind]), kind.shape[0], rows, *kind.shape[2:]]
        if kind.most is not None:
            shape[4] = int(min(kind.most, self._stripe.of_ring(kind.most).slots(capacity)))
        return shape

    def bytes_of_row(self, capacity: int) -> int:
        return sum(torch.Size(self._shape(kind, 1, capacity)).numel() * kind.dtype.itemsize for kind in self._places)

    def allocate(self, rows: int, capacity: int, device: torch.device) -> None:
        self._pools = {}
        for kind in self._places:
            self._pools[kind] = torch.zeros(self._shape(kind, rows, capacity), dtype=kind.dtype, device=device)

    def grow(self, capacity: int) -> None:
        """A ring that can still grow has not wrapped round."""
        for kind, pool in self._pools.items():
            if kind.most is not None and (more := self._shape(kind, 1, capacity)[4] - pool.shape[4]):
                self._pools[kind] = F.pad(pool, (0, 0, 0, more))

    def entries(self, rows: slice = slice(None)) -> Entries:
        """Views, as a context reads them."""
        found = {}
        for kind, pool in self._pools.items():
            for place, x in zip(self._places[kind], pool[:, :, rows], strict=True):
                found[place] = x[0] if kind.most is None else Keys(x, kind.most)
        return _nested(self._nesting, (found[place] for place in sorted(found)))

    def _beside(self, new: Entries) -> Iterator[tuple[Tensor, list[Any], Stripe | None]]:
        flat = list(_flat(new))
        for kind, pool in self._pools.items():
            stripe = None if kind.most is None else self._stripe.of_ring(kind.most)
            yield pool, [flat[place] for place in self._places[kind]], stripe

    def store_step(self, new: Entries, positions: Tensor) -> None:
        """One token of every row, at positions [B]."""
        for pool, added, stripe in self._beside(new):
            if stripe is not None:
                # Flat, since with five dimensions `cat` launches a copy for each part.
                joined = torch.cat([x.ring.flatten() for x in added]).view(-1, *added[0].ring.shape[1:])
                decoding.store_(pool.flatten(0, 1), joined, stripe.before(positions))
                continue
            for old, state in zip(pool, added, strict=True):
                old[0].copy_(state)

    def store_chunk(self, new: Entries, rows: Tensor, first: Tensor) -> None:
        """Several tokens of `rows` [B], from positions `first` [B] on."""
        for pool, added, stripe in self._beside(new):
            for old, x in zip(pool, added, strict=True):
                if stripe is None:
                    old[0].index_copy_(0, rows, x.to(old.dtype))
                else:
                    prefill.store_several_(old, stripe.own(x.ring, first), rows, stripe.before(first))

    def store_packed(self, new: Entries, rows: Tensor, positions: Tensor, lengths: Tensor) -> None:
        """Whole prompts, from one row. Each token has its row in the cache, position and prompt's length, all [T]."""
        places = torch.arange(len(rows), device=rows.device)
        for pool, added, _ in self._beside(new):
            # Writes to one slot of a ring land in any order, so each brings the key that is to stay: the last.
            size = pool.shape[4]
            slots, staying = positions % size, places + (lengths - 1 - positions) // size * size
            for old, x in zip(pool, added, strict=True):
                old[:, rows, :, slots] = x.ring[:, 0].movedim(2, 0)[staying]

    @property
    def has_states(self) -> bool:
        return any(kind.most is None for kind in self._places)

    def copy_row(self, source: int, rows: Sequence[int]) -> None:
        for pool, row in itertools.product(self._pools.values(), rows):
            pool[:, :, row] = pool[:, :, source]

    def forget(self, length: int) -> list[_Kind]:
        """The kinds in which, within so many tokens, later ones overwrite earlier ones."""
        return [kind for kind in self._places if kind.most is None or kind.most < length]

    def snapshot(self, length: int) -> dict[_Kind, Tensor]:
        return {kind: self._pools[kind].clone() for kind in self.forget(length)}

    def restore(self, snapshot: dict[_Kind, Tensor]) -> None:
        for kind, old in snapshot.items():
            self._pools[kind][tuple(map(slice, old.shape))] = old  # a ring may have grown since
