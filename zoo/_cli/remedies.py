"""For a step that does not fit: the flags with which it would, each confirmed by an estimate."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from zoo._cli.data import longest_buckets
from zoo._cli.flags import flag
from zoo._cli.forks import side_by_side
from zoo._cli.settings import Settings
from zoo._training.step.memory import ADVICE, GIB

Changes = dict[str, Any]
Needs = Callable[[Settings], tuple[int, int]]  # bytes of the device and of the host, with the leanest recomputation

_SHORTEST, _MOST_RANKS, _MOST_PARTS = 128, 64, 4096


class _Remedy(NamedTuple):
    options: list[tuple[float, Changes]]  # from the mildest, each with the share that is left of what it divides
    cost: str


def advice(settings: Settings, least: float, needs: Needs) -> str:
    """`settings` have the limits, and need `least` GiB. `needs` raises ValueError for flags that do not go together."""
    assert settings.memory_limit is not None
    limit = 0.99 * settings.memory_limit * GIB  # a few layers give the estimate of all within 1%
    host_limit = math.inf if settings.host_memory_limit is None else settings.host_memory_limit * GIB

    def excess(changes: Changes) -> float:
        try:
            device, host = needs(dataclasses.replace(settings, **changes))
        except ValueError:
            return math.inf
        return device - limit if host <= host_limit else math.inf

    remedies = [remedy for remedy in _remedies(settings) if remedy.options]
    found = side_by_side(lambda remedy: _mildest(remedy, excess, least * GIB - limit), remedies)
    lines = [_line(remedy.options[i][1], remedy.cost) for remedy, at in zip(remedies, found, strict=True) for i in at]
    if settings.host_memory_limit is not None:
        device, host = needs(dataclasses.replace(settings, host_memory_limit=None))
        if device <= limit:
            lines.insert(
                0, _line({"host_memory_limit": math.ceil(100 * host / GIB) / 100}, "if the host has that much")
            )
    if lines:
        return "\n".join(["Each of these would make it fit:", *lines])
    together: Changes = {}
    for remedy in remedies:  # each in full, until what is left of the next one is enough
        options = [(share, together | changes) for share, changes in remedy.options]
        for i in _mildest(_Remedy(options, ""), excess, excess(together)) if together else ():
            return f"No flag alone would make it fit, but these would:\n{_line(options[i][1], 'together')}"
        together = options[-1][1]
    return f"No flags were found that would make it fit. {ADVICE}"


def _remedies(settings: Settings) -> Iterator[_Remedy]:
    buckets = longest_buckets(settings, settings.accumulate)
    length, axes, parts = buckets.lengths[-1], settings._axes() or {}, settings.accumulate
    rows, across = buckets.rows(length), axes.get("data", 1)
    more = [n for n in range(parts + 1, min(rows, _MOST_PARTS) + 1) if rows % (n * across) == 0]
    yield _Remedy([(parts / n, {"accumulate": n}) for n in more], "the same batch, in parts")
    if settings.shard_over and settings.shard_over < (ranks := math.prod(axes.values())):
        yield _Remedy([(0, {"shard_over": ranks})], "weights then cross between hosts")
    lean = {"weight_dtype": "bfloat16", "moment_dtype": "int8"}
    if settings.lora_rank is None and not settings.freeze and any(getattr(settings, k) != x for k, x in lean.items()):
        yield _Remedy([(0, lean)], "changes the rounding")
    if not (settings.has_new_weights or settings.freeze or settings.precision == "float8"):
        if settings.lora_rank is None:
            yield _Remedy([(0, {"lora_rank": 16})], "trains only adapters")
        if settings.frozen_dtype != "nf4":  # without adapters it fails alone, but may help together with them
            yield _Remedy([(0, {"frozen_dtype": "nf4"})], "rounds the base to 4 bits")
    cuts = [2**n for n in range(1, length.bit_length()) if length % 2**n == 0 and length >> n >= _SHORTEST]
    shorter = [(1 / n, {"max_length": length // n, "tokens_per_step": rows * length // n}) for n in cuts]
    yield _Remedy(shorter, "shorter rows" + ", which may leave out pairs" * settings.dpo)
    times = [2**n for n in range(1, 7) if 2**n * math.prod(axes.values()) <= _MOST_RANKS]
    meshes = [(1 / n, axes | {"seq": n * axes.get("seq", 1)}) for n in times]
    named = [(share, {"mesh": ",".join(f"{axis}={size}" for axis, size in mesh.items())}) for share, mesh in meshes]
    yield _Remedy(named, "needs as many processes")


def _mildest(remedy: _Remedy, excess: Callable[[Changes], float], now: float) -> list[int]:
    """The place of an option that fits, or nothing. Memory is nearly linear in the share, so a secant leads on."""
    at, before = 0, (1.0, now)
    while (left := excess(remedy.options[at][1])) > 0:
        share = remedy.options[at][0]
        slope = (before[1] - left) / (before[0] - share)
        later = (i for i, (less, _) in enumerate(remedy.options) if i > at and left <= slope * (share - less))
        if not math.isfinite(left) or (following := next(later, None)) is None:
            return []
        at, before = following, (share, left)
    return [at]


def _line(changes: Changes, cost: str) -> str:
    return f"  {' '.join(f'{flag(name)} {value}' for name, value in changes.items())}  ({cost})"
