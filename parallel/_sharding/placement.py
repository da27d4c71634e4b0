"""Where a rank's tokens lie in the whole batch, and attention from there.

Trading tokens for heads by an all-to-all is DeepSpeed-Ulysses (arXiv:2309.14509). Doing that on one axis, with a ring
on another, is unified sequence parallelism (Fang and Zhao, arXiv:2405.07719). The all-to-all overlaps with no
arithmetic, and its number of ranks must divide the query heads.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._core import (
    Dense,
    Grid,
    Node,
    Options,
    Queries,
    check_inputs,
    in_graph,
    keep,
    permuted,
    reach,
    with_options,
    worth_asking,
)
from layers._core import attention_rules as rules
from parallel._sharding.collectives import join, split
from parallel._sharding.exchange import Axis, exchange
from parallel._sharding.layouts import Layout
from parallel._sharding.ring import ring_attend, row_of
from parallel._sharding.route import Ring, blocks_a_call
from parallel._sharding.strategies import IndivisibleHeads, choose


class Placement(NamedTuple):
    """The layout deals the sequence to the ranks of `seq`, and those of `heads` cut each share into equal parts."""

    batch: tuple[int, ...]  # of the whole problem
    length: int
    rows: Tensor  # [B], this rank's rows of the flattened batch
    layout: Layout
    seq: Axis
    heads: Axis | None
    strategy: str

    def attend(self, q: Tensor, k: Tensor, v: Tensor, node: Node, options: Options) -> Any:
        parts = tuple(self.layout), tuple(self.seq), None if self.heads is None else tuple(self.heads)
        fields = self.batch, self.length, self.rows, *parts, self.strategy
        return _attend(q, k, v, node, tuple(options.recorded(q)), fields)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, node: Node, options: Options) -> Any:
        check_inputs(q, k, v)
        expected = len(self.rows), self.layout.table.shape[1] // (self.heads.size if self.heads else 1)
        if (math.prod(q.shape[:-3]), q.shape[-3]) != expected or k.shape[-3] != q.shape[-3]:
            raise ValueError(
                f"Sharded attention needs a query and a key for each of this rank's {expected[0]} × {expected[1]} "
                f"tokens, got q {tuple(q.shape)} and k {tuple(k.shape)}."
            )

        def core(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, scale: float, softcap: float | None) -> Any:
            axes, first_head, strategy, heads = [], None, self.strategy, q.shape[2]
            if self.heads:
                q, k, v, slopes = _trade_heads_for_tokens(q, k, v, slopes, self.heads)
                axes, first_head = [self.heads], self.heads.number * q.shape[2]
            if strategy == "auto" and self.seq.size > 1:
                strategy = choose(q, k, v, node, self.layout)
            if strategy == "all_to_all" and self.seq.size > 1:
                q, k, v, slopes = _trade_heads_for_tokens(q, k, v, slopes, self.seq)
                axes, first_head = [*axes, self.seq], self.seq.number * q.shape[2] + (first_head if axes else 0)
            keep("none", q, k, v)
            scoring = scale, softcap, options.score_mod
            out, lse = self._replace(strategy=strategy)._over_seq(q, k, v, slopes, node, first_head, heads, *scoring)
            keep("keep_attention", out, lse)
            for axis in axes[::-1]:
                (out,), (lse,) = _swap([out], axis, 1, 2), _swap([lse], axis, 2, 1)
            return out, lse

        return with_options(core, q, k, v, options, modifies=True)

    def _over_seq(
        self, q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None,
        node: Node, first_head: Tensor | None, heads: int, scale: float, softcap: float | None, score_mod: Any,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        table, everything = self.layout.table, self.strategy == "all_to_all"
        keys = torch.arange(table.numel(), device=q.device)
        positions = keys if everything else row_of(table, self.seq.number)
        grid = Grid(self.batch, self.length, self.length, self.rows, positions, first_head, heads)
        queries, padded = Queries.resolve(node, grid, scale, softcap, slopes is not None), len(keys) != self.length
        queries, learned = queries.modified(score_mod, grid, slopes)
        if self.strategy == "ring" or self.seq.size == 1:
            ring = Ring(self.seq, self.layout, queries, reach(node), padded, blocks_a_call(queries, q, k, v))
            return ring_attend(q, k, v, learned, ring)
        if not everything:
            k, v = (join(exchange(x, self.seq, "gather"), 1) for x in (k, v))
        shuffled = self.layout.name != "contiguous"
        if shuffled:
            order, inverse = table.flatten(), self.layout.inverse()
            k, v = (permuted(x, inverse, order) for x in (k, v))
            q = permuted(q, inverse, order) if everything else q
        dense = Dense(0, len(keys), queries.form == "causal") if everything and queries.form and not padded else None
        dense = dense if worth_asking(queries, q) else None
        out, lse = rules.forward(q, k, v, learned, queries.against(queries.lo, queries.hi, keys, dense))
        if everything and shuffled:
            return permuted(out, order, inverse), permuted(lse.mT, order, inverse).mT
        return out, lse


@in_graph
def _attend(q: Tensor, k: Tensor, v: Tensor, node: Node, options: Any, fields: Any) -> Any:
    """Only plain tuples can be arguments in Dynamo's graph."""
    batch, length, rows, layout, seq, heads, strategy = fields
    placement = Placement(batch, length, rows, Layout(*layout), Axis(*seq), heads and Axis(*heads), strategy)
    return placement._attend(q, k, v, node, Options(*options))


def _swap(tensors: list[Tensor], axis: Axis, split_dim: int, join_dim: int) -> list[Tensor]:
    """Each stage is done for all before the next. Nothing fuses across a collective, so no copy may lie between two."""
    messages = [split(x, split_dim, axis.size).contiguous() for x in tensors]
    arrived = [exchange(x, axis, "swap") for x in messages]
    return [join(x, join_dim) for x in arrived]


def _trade_heads_for_tokens(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, axis: Axis) -> Any:
    heads, kv_heads = q.shape[2], k.shape[2]
    if heads % axis.size:
        raise IndivisibleHeads(
            f"An all-to-all over {axis.size} ranks gives each some of the heads, but there are {heads} to share. "
            'Use fewer ranks on that axis, or the "ring" strategy on the "seq" axis.'
        )
    if (copies := axis.size // math.gcd(kv_heads, axis.size)) > 1:  # ranks that share a key head each get it
        k, v = (x[:, :, :, None].expand(-1, -1, -1, copies, -1).flatten(2, 3) for x in (k, v))
    slopes = None if slopes is None else row_of(split(slopes, 1, axis.size), axis.number)
    v, k, q = _swap([v, k, q], axis, 2, 1)  # so that the largest gradient, q's, is the first to go back
    return q, k, v, slopes
