"""Ring attention: queries stay, and blocks of keys come from the other ranks in turn."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._core import (
    COMPILER,
    Flat,
    Maybe,
    Tensors,
    at_least_float32,
    forward_mode_active,
    inside_jvp_rule,
    lift,
    needs_gradient,
    recomputed,
    unstacked,
)
from layers._core import attention_rules as rules
from parallel._sharding.exchange import under_torch_compile
from parallel._sharding.route import PARTS_A_PASS, Arrival, Call, Ring


def row_of(table: Tensor, number: Tensor) -> Tensor:
    """table[number], which would read the number on the host."""
    return table[number[None]][0]


def ring_attend(q: Tensor, k: Tensor, v: Tensor, learned: Maybe, ring: Ring) -> tuple[Tensor, Tensor]:
    """Shapes as in `rules.forward`."""
    if ring.hops == 1:
        return rules.forward(q, k, v, learned, next(ring.travel(k, v)).block)
    tensors, _, build = lift(ring)
    return _Ring.apply(build, q, k, v, learned, *tensors)


class _Ring(torch.autograd.Function):
    """Its rules send the keys round again, so that no rank keeps more than its own."""

    generate_vmap_rule = True

    @staticmethod
    def forward(build: Any, q: Tensor, k: Tensor, v: Tensor, learned: Maybe, *rest: Tensor) -> Any:
        ring, parts = build(rest), []
        for number, call in enumerate(ring.travel(k, v)):
            keys, values = call.arrived
            parts.append(rules.forward_to_merge(call.cut(q), keys, values, learned, call.block))
            if _time_to_add(number, call, ring, q):
                parts = [_merged(parts)]
        return parts[0][0].to(q.dtype).contiguous(), parts[0][1].to(parts[0][0].dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.build = inputs[0]
        rules.save(ctx, *inputs[1:5], *output, *inputs[5:])

    @staticmethod
    def backward(ctx: Any, dout: Maybe, dlse: Maybe) -> Any:
        q, k, v, learned, out, lse, *rest = rules.restore(ctx, ctx.saved_tensors)
        if under_torch_compile(k):  # unless they seem to need the cotangent, it saves the keys of every hop instead
            k = k + (dlse if dout is None else dout).detach().flatten()[:0].sum().to(k.dtype)  # type: ignore[union-attr]
        ring, learned_too = ctx.build(rest), ctx.needs_input_grad[4]
        again = q.dtype == torch.float32 and needs_gradient(out)
        modifies = ring.queries.score_mod is not None
        in_tiles = again and not forward_mode_active() and rules.rounds_in_two_ways(q, v, modifies)
        if in_tiles:
            out, lse = out.detach(), lse.detach()
        elif again:
            out, lse = _Renormalised.apply(ctx.build, q, k, v, learned, out, lse, *rest)
        tensors, key, build = lift((q, k, v, learned, out, lse, dout, dlse, ring, learned_too))
        flat = Flat(None, lambda *tensors: _backward(*build(tensors)))
        if in_tiles:  # the kernels still give the gradient, and only its own derivatives pay for the tiles
            tiled = Flat((_backward_in_tiles, key), lambda *tensors: _backward_in_tiles(*build(tensors)))
            dq, dk, dv, *dlearned = recomputed(tiled, tensors, shortcut=flat.fn(*(x.detach() for x in tensors)))
        else:  # eagerly, torch.func.grad would record this pass and keep every hop's keys
            dq, dk, dv, *dlearned = flat.fn(*tensors) if COMPILER.get() else recomputed(flat, tensors)
        return None, dq, dk, dv, dlearned[0] if dlearned else None, *[None] * len(rest)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Maybe) -> Any:
        with inside_jvp_rule(*ctx.saved_tensors) as saved:
            q, k, v, learned, out, lse, *rest = rules.restore(ctx, saved)
            tq, tk, tv, tlearned = tangents[:4]
            tk, tv = (torch.zeros_like(x) if t is None else t for x, t in ((k, tk), (v, tv)))
            totals: Tensors = ()
            for call in ctx.build(rest).travel(k, v, tk, tv):
                keys, values, *moved = call.arrived
                given = call.cut(tq), *moved, tlearned
                sums = rules.tangent_sums(call.cut(q), keys, values, learned, call.cut(lse, 2), given, call.block)
                sums = [_to_length(x, q.shape[1]) for x in sums]
                totals = [a + b for a, b in zip(totals, sums, strict=True)] if totals else sums
            return rules.tangents_from_sums(out, *totals)


class _Renormalised(torch.autograd.Function):
    """out and lse as the backward pass reads them. Their cotangents are divided by the sum of the weights.

    `rules.py` says why. That sum takes the keys round once more, which only a gradient of a gradient pays for.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(build: Any, q: Tensor, k: Tensor, v: Tensor, learned: Maybe, out: Tensor, lse: Tensor, *_: Any) -> Any:
        return out.detach(), lse.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.build = inputs[0]
        rules.save(ctx, *inputs[1:])

    @staticmethod
    def backward(ctx: Any, gout: Maybe, glse: Maybe) -> Any:
        q, k, v, learned, _, lse, *rest = rules.restore(ctx, ctx.saved_tensors)
        total = torch.zeros_like(lse.mT)
        for call in ctx.build(rest).travel(k.detach(), v.detach()):
            keys, values = call.arrived
            part = rules.sum_of_weights(call.cut(q), keys, values, learned, call.cut(lse, 2), call.block)
            total = total + _to_length(part, q.shape[1])
        total = torch.where(total == 0, 1, total)
        gout, glse = (None if g is None else g / x for g, x in ((gout, total[..., None]), (glse, total.mT)))
        return *[None] * 5, gout, glse, *[None] * len(rest)

    @staticmethod
    def jvp(ctx: Any, *tangents: Maybe) -> Any:
        saved = rules.restore(ctx, ctx.saved_tensors)[4:6]
        return tuple(torch.zeros_like(x) if t is None else t for x, t in zip(saved, tangents[5:7], strict=True))


def _backward(
    q: Tensor, k: Tensor, v: Tensor, learned: Maybe, out: Tensor, lse: Tensor, dout: Maybe, dlse: Maybe,
    ring: Ring, learned_too: bool,
) -> Tensors:  # fmt: skip
    """The gradients of a call's keys go home during the next call. All sums are in lse's dtype."""
    dqs: list[Tensor] = []
    dkvs: list[Tensors] = []  # for this rank's own keys
    dlearned: list[Tensor] = []
    arrivals: list[Arrival] = []
    for number, call in enumerate(ring.travel(k, v)):
        keys, values = call.arrived
        merged = call.cut(out), call.cut(lse, 2), call.cut(dout), call.cut(dlse, 2)
        dq, dk, dv, more = rules.backward(call.cut(q), keys, values, learned, *merged, call.block, learned_too)
        dkvs += [unstacked(wait(), (k, v)) for wait in arrivals] if number else [(dk, dv)]
        # After the last call nothing hides a sum, so its gradients leave first.
        if len(dkvs) > (PARTS_A_PASS if k.itemsize == 2 else 1) and call.hops.stop < ring.hops:
            dkvs = [_totals(dkvs, lse.dtype)]
        arrivals = ring.send_home(call, (dk, dv)) if number else []
        dqs.append(dq)
        dlearned = [] if more is None else [sum(dlearned, more)]
        if _time_to_add(number, call, ring, q):
            dqs = [_total(dqs, lse.dtype)]
    dq = dqs[0].to(q.dtype)
    dkvs += [unstacked(wait(), (k, v)) for wait in arrivals]
    return dq, *(x.to(k.dtype) for x in _totals(dkvs, lse.dtype)), *dlearned


def _backward_in_tiles(
    q: Tensor, k: Tensor, v: Tensor, learned: Maybe, _: Tensor, lse: Tensor, dout: Maybe, dlse: Maybe,
    ring: Ring, learned_too: bool,
) -> Tensors:  # fmt: skip
    """`_backward`, with the softmax made again, so that the terms of its derivatives round alike and cancel.

    lse only keeps the exponentials in range: the result does not depend on it.
    """

    def attend(q: Tensor, k: Tensor, v: Tensor, learned: Maybe = learned) -> tuple[Tensor, Tensor]:
        parts = [
            rules.sums_in_tiles(call.cut(q), call.arrived[0], call.arrived[1], learned, call.cut(lse, 2), call.block)
            for call in ring.travel(k, v)
        ]
        weighted, total = (_total(each, lse.dtype) for each in zip(*parts, strict=True))
        total = torch.where(total == 0, 1, total)
        return weighted / total[..., None], total.log().mT

    (out, _), pull = torch.func.vjp(attend, *(q, k, v, learned)[: 3 + learned_too])[:2]
    dlse = torch.zeros_like(lse) if dlse is None else torch.where(lse == -math.inf, 0, dlse)
    return pull((torch.zeros_like(out) if dout is None else dout, dlse))


def _time_to_add(number: int, call: Call, ring: Ring, q: Tensor) -> bool:
    return call.hops.stop == ring.hops or (number > 0 and (q.itemsize > 2 or (number + 1) % PARTS_A_PASS == 0))


def _total(parts: Tensors, dtype: torch.dtype) -> Tensor:
    """Of [B, t, ...]. The first part has every token, and the others may have only the last ones."""
    return sum((_to_length(x, parts[0].shape[1]) for x in parts[1:]), parts[0].to(dtype))


def _totals(dkvs: Sequence[Tensors], dtype: torch.dtype) -> Tensors:
    """dk and dv. The latest arrival comes first, so that no wait lies within the sums."""
    return [_total(parts, dtype) for parts in zip(*reversed(dkvs), strict=True)]


def _to_length(x: Tensor, length: int, fill: float = 0) -> Tensor:
    """x [B, t, ...] of the last queries, as that of all."""
    return F.pad(x, (0, 0) * (x.dim() - 2) + (length - x.shape[1], 0), value=fill) if x.shape[1] < length else x


def _merged(parts: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The softmax over all the parts' keys, in at least float32. The first part has every query."""
    length = parts[0][0].shape[1]
    lses = torch.stack([_to_length(lse.mT, length, -math.inf) for _, lse in parts])
    total = lses.logsumexp(0)
    shares = (lses - torch.where(total == -math.inf, 0, total)).exp().to(at_least_float32(parts[0][0].dtype))[..., None]
    out = parts[0][0] * shares[0]
    for i, (part, _) in enumerate(parts[1:], 1):
        out = torch.addcmul(out, _to_length(part, length), shares[i])
    return out, total.mT.contiguous()
