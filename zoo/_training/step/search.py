"""The least recomputation and offloading with which a step fits, from a few estimates of its memory.

From the fastest to the leanest: block after block keeps only its attention; then their inputs go to the host, as far as
it has room; then block after block keeps nothing. Memory falls nearly in a line along each of those three stretches, so
the secant method finds the place in two or three estimates. An estimate costs a trace. Last of all, inputs for which
the host has no room are made again.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from layers._core import Mix
from zoo._training.step.memory import GIB

ENDLESS = 1 << 60  # bytes, where there is no limit
_TRIES = 4  # within a stretch. After them the fastest mix that was seen to fit is taken.


class Estimate(NamedTuple):
    device: int  # bytes
    pinned: int
    blocks: int


def fastest(estimate: Callable[[Mix], Estimate], limit: float, host: int, margin: float = 0) -> tuple[Mix, Estimate]:
    """The fastest mix within `limit` bytes of the device and `host` bytes of the host; or else the leanest.

    A mix can fill the device to the brim, as one policy seldom does. So it must stay `margin` bytes further below.
    """
    estimate = functools.cache(estimate)
    ends = list(dict.fromkeys([Mix("none"), Mix("keep_attention"), Mix("keep_attention", host), Mix("full", host)]))
    for i, end in enumerate(ends):
        if estimate(end).device <= limit:
            mix = _between(estimate, ends[i - 1], end, limit - margin) if i else end
            return mix, estimate(mix)
    if 0 < host < ENDLESS:
        ends.append(Mix("full", host, rerun=True))
    return (leanest := min(ends, key=lambda end: estimate(end).device)), estimate(leanest)


def _between(estimate: Callable[[Mix], Estimate], start: Mix, end: Mix, limit: float) -> Mix:
    _, pinned, blocks = estimate(end)
    blocks -= start.policy == end.policy  # the last block's input is never offloaded

    def mix(n: int) -> Mix:
        if n == blocks:
            return end
        if start.policy == end.policy:
            return end._replace(host=-(-pinned * n // blocks))
        return end._replace(first=n, rest=start.policy)

    excess = {0: estimate(start).device - limit, blocks: estimate(end).device - limit}
    low, high = 0, blocks
    for _ in range(_TRIES if excess[high] <= 0 else 0):
        if high - low <= 1:
            break
        # Where the gradients make the peak, more recomputation gains nothing. Such points say nothing of the slope.
        is_level = excess[high] == excess[blocks] and high < blocks
        a = min(excess, key=lambda n: abs(excess[n]))
        b = min((n for n in excess if excess[n] != excess[a]), key=lambda n: abs(excess[n]))
        slope = (excess[b] - excess[a]) / (b - a)
        guess = math.ceil(a - excess[a] / slope) if slope < 0 and not is_level else None
        if guess == high < blocks:
            break
        n = min(max(guess, low + 1), high - 1) if guess is not None and low <= guess <= high else (low + high) // 2
        excess[n] = estimate(mix(n)).device - limit
        low, high = (low, n) if excess[n] <= 0 else (n, high)
    return mix(high)


def in_words(mix: Mix, estimate: Estimate) -> str:
    text = (
        f"{mix.policy} in {mix.first} of {estimate.blocks} blocks, {mix.rest} in the rest" if mix.rest else mix.policy
    )
    text += ", some inputs made again" * mix.rerun
    return text + f", and {estimate.pinned / GIB:.3g} GiB of inputs on the host" * bool(estimate.pinned)
