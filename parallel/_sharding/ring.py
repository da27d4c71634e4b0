"""Ring attention: queries stay, and blocks of keys travel round the ranks."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._attention import rules
from layers._attention.block import Block, Queries
from layers._attention.ops import merge
from layers._attention.rules import Maybe
from layers._attention.scores import Dense
from layers._torch.functorch import inside_jvp_rule
from layers._transforms.flat import Flat, Tensors
from layers._transforms.lift import lift
from layers._transforms.regions import COMPILER
from layers._transforms.remat import recomputed
from parallel._sharding.exchange import Axis, start_shift
from parallel._sharding.layouts import Layout


class Ring(NamedTuple):
    axis: Axis
    layout: Layout
    queries: Queries
    hops: int  # counting a rank's own keys as the first
    padded: bool

    def blocks(self, *travelling: Tensor) -> Iterator[tuple[Block, Tensors]]:
        """Each hop's block with its keys and values, while the next hop's are on their way."""
        # One message, stacked so that each tensor in it stays contiguous.
        here = torch.stack(travelling) if self.hops > 1 else None
        for hop in range(self.hops):
            arrival = start_shift(here, self.axis) if here is not None and hop + 1 < self.hops else None
            keys = row_of(self.layout.table, (self.axis.number - hop) % self.axis.size)
            lo, hi = (torch.searchsorted(keys, x.contiguous()) for x in (self.queries.lo, self.queries.hi))
            yield (
                self.queries.against(lo, hi, keys, self._dense(hop)),
                here.unbind(0) if hop and here is not None else travelling,
            )
            here = arrival() if arrival else None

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
            return Dense(0, length // 2, False) if earlier else Dense(length // 2, length, False)
        return Dense(0, length, name == "striped") if earlier else None


def row_of(table: Tensor, number: Tensor) -> Tensor:
    """table[number], which would read the number on the host."""
    return table[number[None]][0]


def hops_needed(layout: Layout, back: float, forward: float) -> int:
    """In the contiguous layout, a mask that looks only a little way back needs only the nearest ranks."""
    ranks, length = layout.table.shape
    if layout.name == "contiguous" and forward == 0 and back < math.inf:
        return min(ranks, 1 + math.ceil(back / length))
    return ranks


def ring_attend(q: Tensor, k: Tensor, v: Tensor, slopes: Maybe, ring: Ring) -> tuple[Tensor, Tensor]:
    """Shapes as in `rules.forward`."""
    if ring.hops == 1:
        return rules.forward(q, k, v, slopes, next(ring.blocks(k, v))[0])
    tensors, _, build = lift(ring)
    return _Ring.apply(build, q, k, v, slopes, *tensors)


class _Ring(torch.autograd.Function):
    """Its rules send the keys round again, so that no rank keeps more than its own."""

    generate_vmap_rule = True

    @staticmethod
    def forward(build: Any, q: Tensor, k: Tensor, v: Tensor, slopes: Maybe, *rest: Tensor) -> Any:
        total = None
        for block, (keys, values) in build(rest).blocks(k, v):
            part = rules.forward(q, keys, values, slopes, block)
            total = part if total is None else merge(*total, *part)
        assert total is not None
        return total[0].to(q.dtype).contiguous(), total[1]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.build = inputs[0]
        rules.save(ctx, *inputs[1:5], *output, *inputs[5:])

    @staticmethod
    def backward(ctx: Any, dout: Maybe, dlse: Maybe) -> Any:
        q, k, v, slopes, out, lse, *rest = rules.restore(ctx, ctx.saved_tensors)
        tensors, _, build = lift((q, k, v, slopes, out, lse, dout, dlse, ctx.build(rest), ctx.needs_input_grad[4]))
        flat = Flat(None, lambda *tensors: _backward(*build(tensors)))
        # Eagerly, torch.func.grad would record this pass and keep every hop's keys.
        dq, dk, dv, *dslopes = flat.fn(*tensors) if COMPILER.get() else recomputed(flat, tensors)
        return None, dq, dk, dv, dslopes[0] if dslopes else None, *[None] * len(rest)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Maybe) -> Any:
        with inside_jvp_rule(*ctx.saved_tensors) as saved:
            q, k, v, slopes, out, lse, *rest = rules.restore(ctx, saved)
            tq, tk, tv, tslopes = tangents[:4]
            tk, tv = (torch.zeros_like(k) if t is None else t for t in (tk, tv))
            weighted = total = lse.new_zeros(())
            for block, (keys, values, tkeys, tvalues) in ctx.build(rest).blocks(k, v, tk, tv):
                a, b = rules.tangent_sums(q, keys, values, slopes, lse, (tq, tkeys, tvalues, tslopes), block)
                weighted, total = weighted + a, total + b
            return rules.tangents_from_sums(out, weighted, total)


def _backward(
    q: Tensor, k: Tensor, v: Tensor, slopes: Maybe, out: Tensor, lse: Tensor, dout: Maybe, dlse: Maybe,
    ring: Ring, slopes_too: bool,
) -> Tensors:  # fmt: skip
    """The gradients of a block of keys follow it round the ring, in lse's dtype, and then go home."""
    own: list[Tensor] = []
    arrival = None
    for hop, (block, (keys, values)) in enumerate(ring.blocks(k, v)):
        dq, dk, dv, dslopes = rules.backward(q, keys, values, slopes, out, lse, dout, dlse, block, slopes_too)
        parts = [dq] if dslopes is None else [dq, dslopes]
        own = [a.to(lse.dtype) + b for a, b in zip(own, parts, strict=True)] if own else parts
        dkv = torch.stack([dk, dv])
        # The first hop's share is already at home, and stays there.
        if hop == 0:
            home = dkv
        else:
            dkv = arrival() + dkv if arrival else dkv.to(lse.dtype)
            arrival = start_shift(dkv, ring.axis, 1 if hop + 1 < ring.hops else -hop)
    assert arrival is not None
    return own[0].to(q.dtype), *(arrival() + home).to(k.dtype).unbind(0), *own[1:]
