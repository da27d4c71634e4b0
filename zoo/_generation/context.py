"""Generating through a model's ordinary forward pass: contexts that remember what earlier tokens contributed.

A pass is pure: it reads the cache and returns what its tokens add. The session owns the cache and stores that in place.
"""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

import layers
from layers import Context, Logits, Mask
from layers._core import (
    CACHE_TAPE,
    Options,
    Params,
    Recurrence,
    decoding,
    node_of,
    prefill,
    run_region,
    setting,
)
from zoo._generation.stripes import WHOLE, Stripe, slots_needed
from zoo._models.model import Model

Entries = list[Any]  # in the order of use: `Keys` for an attend, a tensor for a shift or recur, `Entries` for a block
_Stored = tuple[Tensor, Tensor | None]  # as `decoding.ring_of` takes them

_EXPANDED = 8192  # latents whose keys and values exist at a time


class Keys(NamedTuple):
    ring: Tensor  # keys and values [B, kv_heads, slots, d], `stacked`; from a pass, a slot for each of its tokens
    most: float  # the slots that the mask can ever need


class _Tape(NamedTuple):
    """No field of the context, which a compiled block would take whole, with every other block's keys."""

    past: Entries | None  # None at the start of a row
    new: Entries

    def next(self) -> Any:
        return None if self.past is None else self.past[len(self.new)]


def with_cache(f: Callable[..., Any], args: Any, kwargs: Any, past: Entries | None) -> tuple[Any, Entries]:
    """f(*args, **kwargs), which mixes tokens through a `CachedContext`, and what it adds to the cache."""
    tape = _Tape(past, [])
    with setting(CACHE_TAPE, tape):
        return f(*args, **kwargs), tape.new


def forward(
    model: Model, params: Params, tokens: Tensor, context: "CachedContext", past: Entries | None
) -> tuple[Tensor, Entries]:
    """The logits [prompts, vocab] after tokens [B, T], and what they add to the cache."""
    output, new = with_cache(layers.apply, (model._current(), params, tokens, context), {}, past)
    if isinstance(output, Logits):
        return replace(output, hidden=context._last(output.hidden)).dense(), new
    return context._last(output), new


@dataclass(frozen=True, eq=False)
class CachedContext(Context):
    _stripe: Stripe = field(default=Stripe(), kw_only=True)

    @classmethod
    def of(cls, tokens: Tensor, positions: Tensor | None, dtype: torch.dtype, stripe: Stripe = Stripe()) -> Self:  # noqa: B008
        """Of whole rows [B, T], or of one token for each row at positions [B]."""
        fields = vars(Context.create(tokens, positions=None if positions is None else positions[:, None], dtype=dtype))
        return cls(**fields | {"_depth": fields["positions"]}, _stripe=stripe)

    def _last(self, x: Tensor) -> Tensor:
        """x [B, T, ...] at each prompt's last token."""
        return x[:, -1]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None = None, **scores: Any) -> Any:
        return self._attend_storing((k, v), q, k, v, mask, **scores)

    def _attend_latent(
        self, latent: Tensor, expanded: Callable[..., Tensor], absorbed: Callable[..., Tensor], expand: Any
    ) -> Tensor:
        form = expanded if CACHE_TAPE.get().past is None else absorbed
        return form(functools.partial(self._attend_storing, (latent, None)))

    def _attend_storing(
        self, stored: _Stored, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, **scores: Any
    ) -> Any:
        options = Options(**scores).recorded(q)
        node, ring, stripe = self._storing(stored, mask, options)
        if ring is None:
            return super().attend(q, k, v, mask, **scores)
        return stripe.attend_next(q, k, v, ring, self.positions[:, 0], node, options)

    def _storing(self, stored: _Stored, mask: Mask | None, options: Options) -> tuple[Any, Tensor | None, Stripe]:
        """Note what a layer adds, each [B, T, KV, d]. Returns its whole mask, its ring, and our share of that."""
        tape, node = CACHE_TAPE.get(), node_of(self.mask if mask is None else self.mask & mask)
        past, most = tape.next(), slots_needed(node, options)
        tape.new.append(Keys(decoding.ring_of(*stored, math.inf), most))
        return node, past and past.ring, self._stripe.of_ring(most)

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


@dataclass(frozen=True, eq=False)
class PackedContext(CachedContext):
    """Of whole prompts, as the documents of one row."""

    _ends: Tensor  # [prompts], the place of each one's last token

    @staticmethod
    def over(segments: Tensor, positions: Tensor, lengths: Tensor, ends: Tensor, dtype: torch.dtype) -> "PackedContext":
        """The first three are [1, T]. Unlike `create`, this does not wait for the device."""
        mask = layers.causal() & layers.documents(segments)
        return PackedContext(positions, segments, lengths, mask, dtype, "none", positions, True, ends)

    def _last(self, x: Tensor) -> Tensor:
        return x[0, self._ends]


@dataclass(frozen=True, eq=False)
class ChunkContext(CachedContext):
    """Of some tokens of several prompts. Shorter ones are padded in front, so that every row ends in its own state."""

    _first: Tensor  # [B, 1], the position of each row's first token; below 0 by as much as it is padded
    _start: int  # the largest of those. If it is above 0 no row is padded, and the cache holds the tokens before

    @staticmethod
    def at(first: Tensor, start: int, size: int, lengths: Tensor, dtype: torch.dtype, stripe: Stripe) -> "ChunkContext":
        """Of `size` tokens of each row. `lengths` [B, 1] are those of the whole prompts, which some RoPEs depend on."""
        index = first + torch.arange(size, device=first.device)
        positions, segments = index.clamp(min=0), index.clamp(-1, 0)
        fields = positions, segments, lengths.expand_as(index), layers.causal(), dtype, "none", positions, False
        return ChunkContext(*fields, first, start, _stripe=stripe)  # type: ignore[arg-type]

    def _attend_latent(
        self, latent: Tensor, expanded: Callable[..., Tensor], absorbed: Callable[..., Tensor], expand: Any
    ) -> Tensor:
        return expanded(functools.partial(self._attend_storing, (latent, None), expand=expand))

    def _attend_storing(
        self, stored: _Stored, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, **scores: Any
    ) -> Any:
        expand, options = scores.pop("expand", None), Options(**scores).recorded(q)
        node, ring, stripe = self._storing(stored, mask, options)
        _, ranks, rank = stripe
        if self._stripe.ranks > 1 and slots_needed(node, options) == WHOLE:
            message = "Every rank keeps the whole cache of a layer with ALiBi, a score_mod or your own mask."
            warnings.warn(message, stacklevel=1)

        def earlier(ring: Tensor) -> Iterator[prefill.Span]:
            for slot, part in prefill.in_order(ring, stripe.before(self._start), _EXPANDED if expand else self._start):
                keys, values = expand(part[0]) if expand else decoding.keys_and_values(part, k, v)
                yield prefill.Span(keys, values, rank + slot * ranks, ranks)

        size = q.shape[1]
        own = [prefill.Span(k[:, rank::ranks], v[:, rank::ranks], self._first + rank, ranks)] if rank < size else []
        spans, end = itertools.chain(own, () if ring is None else earlier(ring)), self._start + size
        return prefill.attend_chunk(q, k, v, spans, self.positions, end, node, options, stripe.merged)
