"""A mesh for so many GPUs and hosts. It follows rules of thumb, and `zoo plan` then shows what that mesh needs."""

import math
from typing import NamedTuple

from zoo._cli.settings import Settings
from zoo._models.config import Config
from zoo._training.step.memory import GIB

_USUAL_GIB = 80  # of a GPU, where no limit is given
_FOR_THE_STATE = 1 / 3  # of its memory. The rest is for activations, as recomputing costs more than hidden traffic.


class Suggestion(NamedTuple):
    mesh: str
    shard_over: int | None
    ring: bool
    reasons: list[str]


def suggest(gpus: int, hosts: int, rows: int, config: Config, state: int, given: Settings) -> Suggestion:
    """For a step's part of so many `rows`, and `state` bytes with the gradients. What is `given` is left as it is."""
    on_host, data, heads = gpus // hosts, math.gcd(gpus, rows), config.heads
    trading = math.gcd(gpus // data, heads, on_host)
    sizes = {"data": data, "seq": gpus // data // trading, "heads": trading}  # the last varies fastest
    why = {
        "data": f"rows are split first, since attention then sends nothing; a step has {rows:,} at once",
        "seq": "the remaining ranks share each row's tokens",
        "heads": f"ranks of one host trade tokens for the {heads} query heads",
    }
    axes = {axis: size for axis, size in sizes.items() if size > 1} or {"data": 1}
    reasons = [f"{axis}={size}: {why[axis]}" for axis, size in axes.items() if size > 1]
    within_host = False
    if given.shard_params and hosts > 1 < on_host:
        limit = given.memory_limit or _USUAL_GIB
        within_host = state / on_host <= _FOR_THE_STATE * limit * GIB
        takes = f"{state / on_host / GIB:.1f} of {limit:g} GiB a rank"
        reasons.append(
            f"--shard-over {on_host}: each host holds the whole state, at {takes}, and only gradients leave it"
            if within_host
            else f"the state is split over all ranks, since within one host it would take {takes}"
        )
    # With one key head left, an all-to-all gives it to every rank, and sends more than the ring. `auto` serves windows.
    would_trade = sizes["seq"] > 1 and heads // trading % sizes["seq"] == 0 and not any(config.windows)
    ring = given.strategy == "auto" and would_trade and gpus // data > on_host and config.kv_heads <= trading
    if ring:
        reasons.append("--strategy ring: between hosts it sends less than the all-to-all, and overlaps that with work")
    mesh = ",".join(f"{axis}={size}" for axis, size in axes.items())
    return Suggestion(mesh, on_host if within_host else None, ring, reasons)
