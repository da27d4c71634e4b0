"""Ring attention: queries stay, and blocks of keys travel round the ranks."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._core import (
    COMPILER,
    Block,
    Dense,
    Flat,
    Maybe,
    Queries,
    Tensors,
    inside_jvp_rule,
    lift,
    recomputed,
    stacked,
    unstacked,
    worth_asking,
)
from layers._core import attention_rules as rules
from parallel._sharding.exchange import Axis, start_shift, under_torch_compile
from parallel._sharding.layouts import Layout
from parallel._torch.fake_group import repeated

# Half-precision results of this many hops are added to the float32 total in one pass, which reads a third as much.
_HOPS_A_PASS = 4
# A trace on an abstract mesh never runs, and more hops than these would hold no more memory.
_HOPS_TO_MEASURE = 2 * _HOPS_A_PASS


class Hop(NamedTuple):
    """One block of keys, and the queries from `first` on, which are all that can see it."""

    block: Block
    arrived: Tensors  # the keys, the values, and whatever travels with them; only the leading ones that can be seen
    first: int

    def cut(self, x: Any, dim: int = 1) -> Any:
        return x.narrow(dim, self.first, x.shape[dim] - self.first) if self.first and x is not None else x


class Ring(NamedTuple):
    axis: Axis
    layout: Layout
    queries: Queries
    reach: tuple[float, float]  # how far back and ahead a query can see
    padded: bool

    @property
    def hops(self) -> int:
        """Counting a rank's own keys."""
        return min(self._needed, _HOPS_TO_MEASURE) if self.axis.number.device.type == "meta" else self._needed

    @property
    def _needed(self) -> int:
        """In the contiguous layout, a short look back needs only the nearest ranks."""
        (ranks, length), (back, ahead) = self.layout.table.shape, self.reach
        if self.layout.name == "contiguous" and ahead == 0 and back < math.inf:
            return min(ranks, 1 + math.ceil(back / length))
        return ranks

    def send(self, x: Tensor, by: int = 1) -> Callable[[], Tensor]:
        """As `start_shift`. The hops that a trace leaves out still count as traffic."""
        axis, times = self.axis, (self._needed - 1) / (self.hops - 1)
        axis = axis._replace(group=repeated(axis.group, times)) if axis.group and times > 1 else axis
        return start_shift(x, axis, by)

    def travel(self, *own: Tensor) -> Iterator[Hop]:
        """Each hop, while the next one's tensors are on their way."""
        table, queries, hops = self.layout.table, self.queries, self.hops
        # All hops' intervals at once, so that a hop is a kernel call and nothing else.
        keys = table.int()[(self.axis.number - torch.arange(hops, device=table.device)) % self.axis.size]
        bounds = torch.stack([torch.minimum(queries.lo, queries.hi), queries.hi]).int()
        found = torch.searchsorted(keys, bounds.flatten().repeat(hops, 1), out_int32=True).unflatten(1, bounds.shape)
        message = stacked(own) if hops > 1 else own[0]
        halved = self.layout.name == "zigzag" and self.reach[1] == 0 and not under_torch_compile(message)
        asking = worth_asking(queries, own[0])
        for hop in range(hops):
            arrival = self.send(message) if hop + 1 < hops else None
            arrived = unstacked(message, own) if hop else own
            dense, first, count = self._dense(hop) if asking else None, 0, table.shape[1]
            if hop and halved and self.axis.rank is not None:
                first, count, _ = self._zigzag_half(hop <= self.axis.rank)
                dense = dense and dense._replace(first_query=0)
            lo, hi = found[hop, ..., first:].unbind(0)
            block = queries._replace(positions=queries.positions[first:]).against(lo, hi, keys[hop, :count], dense)
            yield Hop(block, [x[:, :count] for x in arrived], first)
            message = arrival() if arrival else message

    def _zigzag_half(self, earlier: bool) -> Dense:
        """All that a causal mask leaves of the block of an earlier or a later rank."""
        length = self.layout.table.shape[1]
        return Dense(0, length // 2, False) if earlier else Dense(length // 2, length, False)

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
            return self._zigzag_half(earlier)
        return Dense(0, length, name == "striped") if earlier else None


def row_of(table: Tensor, number: Tensor) -> Tensor:
    """table[number], which would read the number on the host."""
    return table[number[None]][0]


def ring_attend(q: Tensor, k: Tensor, v: Tensor, slopes: Maybe, ring: Ring) -> tuple[Tensor, Tensor]:
    """Shapes as in `rules.forward`."""
    if ring.hops == 1:
        return rules.forward(q, k, v, slopes, next(ring.travel(k, v)).block)
    tensors, _, build = lift(ring)
    return _Ring.apply(build, q, k, v, slopes, *tensors)


class _Ring(torch.autograd.Function):
    """Its rules send the keys round again, so that no rank keeps more than its own."""

    generate_vmap_rule = True

    @staticmethod
    def forward(build: Any, q: Tensor, k: Tensor, v: Tensor, slopes: Maybe, *rest: Tensor) -> Any:
        ring, parts = build(rest), []
        for number, hop in enumerate(ring.travel(k, v)):
            keys, values = hop.arrived
            parts.append(rules.forward(hop.cut(q), keys, values, slopes, hop.block))
            if _time_to_add(number, ring, q):
                parts = [_merged(parts)]
        return parts[0][0].to(q.dtype).contiguous(), parts[0][1]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.build = inputs[0]
        rules.save(ctx, *inputs[1:5], *output, *inputs[5:])

    @staticmethod
    def backward(ctx: Any, dout: Maybe, dlse: Maybe) -> Any:
        q, k, v, slopes, out, lse, *rest = rules.restore(ctx, ctx.saved_tensors)
        if under_torch_compile(k):  # unless they seem to need the cotangent, it saves the keys of every hop instead
            k = k + (dlse if dout is None else dout).detach().flatten()[:0].sum().to(k.dtype)  # type: ignore[union-attr]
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
            tk, tv = (torch.zeros_like(x) if t is None else t for x, t in ((k, tk), (v, tv)))
            weighted = total = lse.new_zeros(())
            for hop in ctx.build(rest).travel(k, v, tk, tv):
                keys, values, *moved = hop.arrived
                given = hop.cut(tq), *moved, tslopes
                a, b = rules.tangent_sums(hop.cut(q), keys, values, slopes, hop.cut(lse, 2), given, hop.block)
                weighted, total = weighted + _to_length(a, q.shape[1]), total + _to_length(b, q.shape[1])
            return rules.tangents_from_sums(out, weighted, total)


def _backward(
    q: Tensor, k: Tensor, v: Tensor, slopes: Maybe, out: Tensor, lse: Tensor, dout: Maybe, dlse: Maybe,
    ring: Ring, slopes_too: bool,
) -> Tensors:  # fmt: skip
    """The gradients of a block of keys follow it round the ring, in lse's dtype, and then go home."""
    dqs: list[Tensor] = []
    dslopes: list[Tensor] = []
    arrival = None
    for number, hop in enumerate(ring.travel(k, v)):
        keys, values = hop.arrived
        merged = hop.cut(out), hop.cut(lse, 2), hop.cut(dout), hop.cut(dlse, 2)
        dq, dk, dv, more = rules.backward(hop.cut(q), keys, values, slopes, *merged, hop.block, slopes_too)
        if number == 0:  # this share is already at home, and stays there
            home = dk, dv
        else:
            before = unstacked(arrival(), (k, v)) if arrival else [lse.new_zeros(()).expand(x.shape) for x in (k, v)]
            arrival = ring.send(_added(before, (dk, dv)), 1 if number + 1 < ring.hops else -number)
        dqs.append(dq)
        dslopes = [] if more is None else [sum(dslopes, more)]
        if _time_to_add(number, ring, q):
            dqs = [sum((_to_length(x, q.shape[1]) for x in dqs[1:]), dqs[0].to(lse.dtype))]
    assert arrival is not None
    dq = dqs[0].to(q.dtype)
    returned = unstacked(arrival(), home)
    return dq, *((x + own).to(k.dtype) for x, own in zip(returned, home, strict=True)), *dslopes


def _time_to_add(hop: int, ring: Ring, q: Tensor) -> bool:
    return hop + 1 == ring.hops or (hop > 0 and (q.itemsize > 2 or (hop + 1) % _HOPS_A_PASS == 0))


def _to_length(x: Tensor, length: int, fill: float = 0) -> Tensor:
    """x [B, t, ...] of the last queries, as that of all."""
    return F.pad(x, (0, 0) * (x.dim() - 2) + (length - x.shape[1], 0), value=fill) if x.shape[1] < length else x


def _merged(parts: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The softmax over all the parts' keys, in lse's dtype. The first part has every query."""
    length = parts[0][0].shape[1]
    lses = torch.stack([_to_length(lse.mT, length, -math.inf) for _, lse in parts])
    total = lses.logsumexp(0)
    shares = (lses - torch.where(total == -math.inf, 0, total)).exp()[..., None]
    out = parts[0][0] * shares[0]
    for i, (part, _) in enumerate(parts[1:], 1):
        out = torch.addcmul(out, _to_length(part, length), shares[i])
    return out, total.mT.contiguous()


def _added(totals: Tensors, parts: Tensors) -> Tensor:
    """totals [B, S, ...] plus parts that cover their leading keys, `stacked`. Inductor makes this one pass."""
    unseen = totals[0].shape[1] - parts[0].shape[1]
    parts = [F.pad(part, (0, 0, 0, 0, 0, unseen)) if unseen else part for part in parts]
    return stacked([total + part for total, part in zip(totals, parts, strict=True)])
