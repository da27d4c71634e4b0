"""How ranks reach each other's keys, and the automatic choice among the ways."""

import logging
from typing import Literal, get_args

from torch import Tensor

from layers._core import Node, dense_form, reach
from parallel._sharding.layouts import Layout
from parallel._sharding.route import hops_needed

Strategy = Literal["auto", "ring", "all_gather", "all_to_all"]

CHOICES = logging.getLogger("parallel.strategy")
_MOST_GATHERED = 256 << 20  # bytes of keys and values. With their copies and gradients they take four times as much.


class IndivisibleHeads(ValueError):
    """The ranks of an all-to-all cannot share the heads equally."""


def check_strategy(name: str) -> None:
    if name not in get_args(Strategy):
        raise ValueError(f"strategy must be one of {', '.join(map(repr, get_args(Strategy)))}, got {name!r}.")


def default_layout(strategy: str, query_heads: int | None, ranks: int) -> str:
    """`ranks` share each row. Any layout serves any strategy, but an all-to-all must undo all but one."""
    trades = strategy == "all_to_all" or (strategy == "auto" and query_heads is not None and query_heads % ranks == 0)
    return "contiguous" if trades else "balanced"


def choose(q: Tensor, k: Tensor, v: Tensor, node: Node, layout: Layout) -> str:
    """For a rank's tensors [B, t, heads, d]. Only shapes decide, so all ranks agree and nothing compiles again."""
    ranks, heads = len(layout.table), q.shape[2]
    indivisible = f"they do not divide a rank's {heads} query heads"
    if hops_needed(layout, reach(node)) <= min(2, ranks - 1):
        name, reason = "ring", "the window reaches no further than a neighbour"
    elif heads % ranks == 0:
        name, reason = "all_to_all", f"they divide a rank's {heads} query heads"
    elif dense_form(node, layout.table.numel()) in (("full", []), ("causal", [])):
        name, reason = "ring", f"{indivisible}, and the mask leaves work to hide the traffic"
    elif ranks * (k.numel() + v.numel()) * k.itemsize <= _MOST_GATHERED:
        name, reason = "all_gather", f"{indivisible}, and all the keys take little memory"
    else:
        name, reason = "ring", f"{indivisible}, and all the keys would take much memory"
    CHOICES.info("attention over seq=%s ranks uses %s, as %s", ranks, name, reason)
    return name
