"""Decoding through a model's ordinary forward pass: a context that remembers what earlier tokens contributed.

A step is pure: it reads the cache and returns what its token adds. The loop owns the cache and stores that in place.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers import Context, Mask
from layers._core import CACHE_TAPE, Options, Recurrence, decoding, node_of, run_region, setting

Cache = list[Any]  # in the order of use: `_Keys` for an attend, a tensor for a shift or recur, a `Cache` for a block


class _Keys(NamedTuple):
    ring: Tensor  # keys and values [B, kv_heads, slots, d], `stacked`; from a step, the one slot to store
    most: float  # the slots that the mask can ever need


class _Tape(NamedTuple):
    """No field of the context, which a compiled block would take whole, with every other block's keys."""

    past: Cache | None  # None while reading the prompt
    new: Cache

    def next(self) -> Any:
        return None if self.past is None else self.past[len(self.new)]


def with_cache(f: Callable[..., Any], args: Any, kwargs: Any, past: Cache | None) -> tuple[Any, Cache]:
    """f(*args, **kwargs), which mixes tokens through a `CachedContext`, and the cache after it."""
    tape = _Tape(past, [])
    with setting(CACHE_TAPE, tape):
        return f(*args, **kwargs), tape.new


@dataclass(frozen=True, eq=False)
class CachedContext(Context):
    @staticmethod
    def of(tokens: Tensor, positions: Tensor | None, dtype: torch.dtype) -> "CachedContext":
        """Of whole prompts [B, T], or of one token for each row at positions [B]."""
        fields = vars(Context.create(tokens, positions=None if positions is None else positions[:, None], dtype=dtype))
        return CachedContext(**fields | {"_depth": fields["positions"]})

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None = None, **scores: Any) -> Any:
        return self._attend_storing((k, v), q, k, v, mask, **scores)

    def _attend_latent(
        self, latent: Tensor, expanded: Callable[..., Tensor], absorbed: Callable[..., Tensor]
    ) -> Tensor:
        form = expanded if CACHE_TAPE.get().past is None else absorbed
        return form(functools.partial(self._attend_storing, (latent, None)))

    def _attend_storing(
        self, stored: tuple[Tensor, Tensor | None], q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, **scores: Any
    ) -> Any:
        tape, node = CACHE_TAPE.get(), node_of(self.mask if mask is None else self.mask & mask)
        past, most = tape.next(), decoding.slots_needed(node)
        tape.new.append(_Keys(decoding.ring_of(*stored, most), most))
        if past is None:
            return super().attend(q, k, v, mask, **scores)
        return decoding.attend_next(q, k, v, past.ring, self.positions[:, 0], node, Options(**scores))

    def _earlier(self, x: Tensor, by: Sequence[int]) -> list[Tensor]:
        tape, reach = CACHE_TAPE.get(), max(by)
        past = tape.next()
        joined = torch.cat([x.new_zeros(len(x), reach, *x.shape[2:]) if past is None else past, x], 1)
        tape.new.append(joined[:, -reach:].clone(memory_format=torch.contiguous_format))  # a view would keep it all
        return [joined.narrow(1, reach - n, x.shape[1]) for n in by]

    def _recur(self, recurrence: Recurrence, starts: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        tape = CACHE_TAPE.get()
        past = tape.next()
        y, state = recurrence.over(starts, inputs) if past is None else recurrence.resume(starts, inputs, past)
        tape.new.append(state)
        return y

    def _run_block(self, module: Any, args: Any, kwargs: Any) -> Any:
        tape = CACHE_TAPE.get()
        result, cache = run_region(with_cache, (module, args, kwargs, tape.next()), {}, "none")
        tape.new.append(cache)
        return result


def _map(keys: Callable[..., Any], state: Callable[..., Any], *caches: Any) -> Any:
    if isinstance(caches[0], list):
        return [_map(keys, state, *entries) for entries in zip(*caches, strict=True)]
    return (keys if isinstance(caches[0], _Keys) else state)(*caches)


def with_room(cache: Cache, length: int) -> Cache:
    """A cache that serves positions below `length`."""
    return _map(lambda x: x._replace(ring=decoding.with_slots(x.ring, int(min(length, x.most)))), lambda x: x, cache)


def joined(caches: Sequence[Cache], rows: Tensor) -> Cache:
    """These rows of all those in caches that have the same room, in memory of their own."""

    def keys(*entries: _Keys) -> _Keys:
        return entries[0]._replace(ring=torch.cat([entry.ring for entry in entries], 1).index_select(1, rows))

    return _map(keys, lambda *states: torch.cat(states).index_select(0, rows), *caches)


def store_(cache: Cache, new: Cache, positions: Tensor) -> None:
    _map(lambda old, x: decoding.store_(old.ring, x.ring, positions), Tensor.copy_, cache, new)
