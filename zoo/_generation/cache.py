"""Decoding through a model's ordinary forward pass: a context that remembers what earlier tokens contributed.

A cache is right-aligned, with the newest token last. That is where attention places a lone query, so windows, documents
and ALiBi need no special case. Each step returns a new cache and changes nothing.
"""

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from layers import Context, Mask
from layers._recurrent.recurrence import Recurrence
from layers._transforms.flat import setting
from layers._transforms.remat import run_region

Cache = list[Any]  # in the order of use: `_Keys` for an attend, a tensor for a shift or recur, a `Cache` for a block


class _Keys(NamedTuple):
    k: Tensor  # [B, S, kv_heads, d]
    v: Tensor


class _Tape(NamedTuple):
    past: Cache | None  # None while reading the prompt
    new: Cache

    def next(self) -> Any:
        return None if self.past is None else self.past[len(self.new)]


# Not a field of the context, which a compiled block would take whole, with every other block's keys.
_TAPE: contextvars.ContextVar[_Tape] = contextvars.ContextVar("tape")


def with_cache(f: Callable[..., Any], args: Any, kwargs: Any, past: Cache | None) -> tuple[Any, Cache]:
    """f(*args, **kwargs), which mixes tokens through a `CachedContext`, and the cache after it."""
    tape = _Tape(past, [])
    with setting(_TAPE, tape):
        return f(*args, **kwargs), tape.new


@dataclass(frozen=True, eq=False)
class CachedContext(Context):
    @staticmethod
    def of_last(count: int, whole: Context) -> "CachedContext":
        """The context of the last `count` tokens of `whole`, whose mask it keeps."""
        values = (getattr(whole, field.name) for field in fields(whole))
        return CachedContext(*(x[..., -count:] if isinstance(x, Tensor) else x for x in values))  # type: ignore[arg-type]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None = None, **scores: Any) -> Any:
        tape = _TAPE.get()
        if (past := tape.next()) is not None:
            k, v = (torch.cat([old[:, x.shape[1] :], x], 1) for old, x in zip(past, (k, v), strict=True))
        tape.new.append(_Keys(k, v))
        return super().attend(q, k, v, mask, **scores)

    def _earlier(self, x: Tensor, by: Sequence[int]) -> list[Tensor]:
        tape, reach = _TAPE.get(), max(by)
        past = tape.next()
        joined = torch.cat([x.new_zeros(len(x), reach, *x.shape[2:]) if past is None else past, x], 1)
        tape.new.append(joined[:, -reach:].clone(memory_format=torch.contiguous_format))  # a view would keep it all
        return [joined.narrow(1, reach - n, x.shape[1]) for n in by]

    def _recur(self, recurrence: Recurrence, starts: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        tape = _TAPE.get()
        past = tape.next()
        y, state = recurrence.over(starts, inputs) if past is None else recurrence.resume(starts, inputs, past)
        tape.new.append(state)
        return y

    def block(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        tape = _TAPE.get()
        result, cache = run_region(with_cache, (module, args, kwargs, tape.next()), {}, "none")
        tape.new.append(cache)
        return result


def with_room(cache: Any, length: int) -> Any:
    """The cache, with zeros before its keys up to `length`."""
    if isinstance(cache, _Keys):
        return _Keys(*(F.pad(x, (0, 0, 0, 0, length - x.shape[1], 0)).contiguous() for x in cache))
    return [with_room(entry, length) for entry in cache] if isinstance(cache, list) else cache
