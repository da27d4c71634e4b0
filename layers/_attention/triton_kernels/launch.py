"""The functions that `scores.py` describes: allocate the results and start the kernels."""

import math
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from layers._attention.scores import Point, Scores, widest_on_gpu
from layers._attention.triton_kernels import (
    codegen,
    kernels,
    programs,
    schedule,
    score_mod,
    second_order,
    tile_table,
    tuning,
    words,
)
from layers._attention.triton_kernels.scoring import make_rule
from layers._attention.triton_kernels.tiles import aligned, described, strided, width
from layers._kernels.products import programs_on
from layers._kernels.triton import INTERPRETED, ceil_div, launching_on
from layers._masks.predicate import reads

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_MOST_PACKED = 8  # heads in one tile of queries; a power of two that divides every tile's height


class _Block:
    """What the launches for one block of (aligned) queries and keys have in common."""

    def __init__(self, q: Tensor, v: Tensor, scores: Scores) -> None:
        self.batch, self.T, self.heads, self.size = q.shape
        self.S, self.key_heads, self.value_size = v.shape[1:]
        self.widest = width(max(self.size, self.value_size))
        self.rule = make_rule(scores, self.batch)
        self.plain = scores.plain
        self.tuning = tuning.choose(q.device, q.dtype, self.widest, self.plain and scores.predicate is None)
        # Three TF32 products on the tensor cores carry float32's precision.
        self.precision = "tf32x3" if q.dtype == torch.float32 else "tf32"
        self.predicate, self.by_head, self.table, self.words_tma = None, False, None, False
        self.learned = self.modify = None
        if scores.score_mod is not None:
            self.modify = score_mod.generate(scores.score_mod)
        if scores.learned is not None:
            self.learned = codegen.table_argument(scores.learned.contiguous(), self.batch // len(scores.learned))
        if scores.predicate is not None:
            predicate, self.by_head = codegen.generate(scores.predicate), reads(scores.predicate, "h")
            self.predicate = predicate.of_pair
            # Triton's pipeliner fails on an address that comes from the copy engine.
            self.words_tma = self.tuning.tma and not predicate.gathers
            self.table = tile_table.classify(self.rule, self.S, self.heads if self.by_head else 1, predicate)

    def streamed(self, x: Tensor, rows: int) -> Any:
        return described(x, rows) if self.tuning.tma else strided(x)

    def over_queries(self, kernel: Any, tiling: tuning.Tiling, *arguments: Any) -> None:
        pack = 1 if self.by_head or self.modify else math.gcd(self.heads // self.key_heads, _MOST_PACKED)
        count = self.heads // pack * ceil_div(self.T, tiling.queries // pack)
        if self.table is None:
            self._launch(kernel, count, tiling, pack, arguments)
        else:
            kinds, of_queries, of_keys = self.table
            other = words.streamed(of_keys, self.S, tiling.keys, self.words_tma)
            self._launch(kernel, count, tiling, pack, arguments, tile_table.lists(kinds), of_queries, other)

    def split_heads(self, tiling: tuning.Tiling, device: torch.device) -> int:
        """From here on each key head counts as so many, if `over_keys` would otherwise leave much of the GPU idle."""
        count, room = self.batch * self.key_heads * ceil_div(self.S, tiling.keys), 8 // tiling.warps
        splits = tuning.splits_for(self.heads // self.key_heads, count, room * programs_on(device))
        self.key_heads *= splits
        return splits

    def over_keys(self, kernel: Any, tiling: tuning.Tiling, *arguments: Any) -> None:
        count = self.key_heads * ceil_div(self.S, tiling.keys)
        if self.table is None:
            walks = schedule.query_walks(self.rule, self.S, tiling.queries, tiling.keys)
            self._launch(kernel, count, tiling, 1, arguments, walks)
        else:
            kinds, of_queries, of_keys = self.table
            other = words.streamed(of_queries, self.T, tiling.queries, self.words_tma)
            self._launch(kernel, count, tiling, 1, arguments, tile_table.lists(kinds.mT), of_keys, other)

    def _launch(
        self,
        kernel: Any,
        programs_per_row: int,
        tiling: tuning.Tiling,
        pack: int,
        arguments: tuple[Any, ...],
        plan: Tensor | None = None,
        own_words: Tensor | None = None,
        other_words: Any = None,
    ) -> None:
        constants = programs.Constants(
            queries=tiling.queries,
            keys=tiling.keys,
            size=self.size,
            value_size=self.value_size,
            group=self.heads // self.key_heads,
            pack=pack,
            precision=self.precision,
            tma=self.tuning.tma,
            words_tma=self.words_tma,
            plain=self.plain,
            by_head=self.by_head,
            own_words=0 if own_words is None else own_words.shape[2],
            other_words=0 if other_words is None else other_words.shape[2],
        )
        sizes = self.T, self.S, self.heads, self.batch // self.rule.Lo.shape[0]
        arguments = *arguments, self.rule, plan, own_words, other_words, *sizes, self.predicate, constants
        start = kernel[(self.batch * programs_per_row,)]
        # A fused multiply-add skips a score's rounding in some kernels only, and in float32 all must agree on it.
        fuses = self.modify is None or self.precision != "tf32x3"
        options = {"num_warps": tiling.warps, "maxnreg": tiling.registers, "enable_fp_fusion": fuses}
        for stages in range(tiling.stages, 0, -1):
            try:
                start(*arguments, num_stages=stages, **options)
                return
            except OutOfResources:  # what a predicate reads from its tables is staged in shared memory too
                if stages == 1:
                    raise


def _check(q: Tensor, v: Tensor) -> None:
    if q.dtype not in _DTYPES:
        raise TypeError(f"Attention on a GPU takes bfloat16, float16 or float32, not {q.dtype}. Cast, or use the CPU.")
    if (size := max(q.shape[3], v.shape[3])) > (most := widest_on_gpu(q.dtype)):
        raise ValueError(f"Attention on a GPU takes heads of size up to {most} in {q.dtype}, not {size}.")


def _prepared(x: Tensor) -> Tensor:
    # The interpreter multiplies the bits of bfloat16 as integers.
    return aligned(x.float() if INTERPRETED and x.dtype == torch.bfloat16 else x)


def _restored(x: Tensor, like: Tensor) -> Tensor:
    """Undo `_prepared`."""
    return (
        x
        if (x.shape[3], x.dtype) == (like.shape[3], like.dtype)
        else x[..., : like.shape[3]].to(like.dtype).contiguous()
    )


def forward(q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> tuple[Tensor, Tensor]:
    _check(q, v)
    lse = q.new_empty(q.shape[0], q.shape[2], q.shape[1], dtype=torch.float32)
    if q.numel() == 0 or k.numel() == 0:
        return q.new_zeros(*q.shape[:3], v.shape[3]), lse.fill_(-math.inf)

    given = v
    q, k, v = map(_prepared, (q, k, v))
    out = q.new_empty(*q.shape[:3], v.shape[3])
    with launching_on(q.device):
        block = _Block(q, v, scores)
        tiling = block.tuning.attend
        inputs = strided(q), block.streamed(k, tiling.keys), block.streamed(v, tiling.keys)
        block.over_queries(kernels.attend, tiling, *inputs, out, lse, block.learned, block.modify)
    return _restored(out, given), lse


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, scores: Scores,
    learned_too: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    _check(q, v)
    if q.numel() == 0 or k.numel() == 0:
        return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)

    given_q, given_v = q, v
    q, k, v, out, dout = map(_prepared, (q, k, v, out, dout))
    lse, dlse = lse.contiguous(), None if dlse is None else dlse.contiguous()
    dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    notes = words.empty(q.shape[0], q.shape[2], kernels.NOTES.value, q.shape[1], q.device)
    dlearned = None
    if learned_too:
        dlearned = torch.empty_like(lse) if scores.learned is None else lse.new_zeros(scores.learned.shape)
    with launching_on(q.device):
        block = _Block(q, v, scores)
        tiling = block.tuning.query_gradient
        inputs = strided(q), block.streamed(k, tiling.keys), block.streamed(v, tiling.keys), strided(out), strided(dout)
        modifying = block.learned, block.modify
        block.over_queries(kernels.query_gradient, tiling, *inputs, lse, dlse, dq, dlearned, notes, *modifying)

        tiling = block.tuning.key_gradients
        queries, douts = block.streamed(q, tiling.queries), block.streamed(dout, tiling.queries)
        noted = words.streamed(notes, block.T, tiling.queries, block.tuning.tma)
        block.over_keys(
            kernels.key_gradients, tiling, queries, strided(k), strided(v), douts, noted, dk, dv, *modifying
        )
    gradients = _restored(dq, given_q), _restored(dk, given_q), _restored(dv, given_v)
    return gradients if dlearned is None else (*gradients, dlearned.sum(2) if scores.learned is None else dlearned)


def _contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if x is None else x.contiguous() for x in tensors]


def tangent(at: Point, along: Point, scores: Scores) -> tuple[Tensor, Tensor]:
    _check(at.q, at.v)
    q, k, v, tq, tk, tv = map(_prepared, (*at[:3], *along[:3]))
    lse, tslopes = _contiguous(at.lse, along.learned)
    weighted, total = lse.new_empty(*q.shape[:3], v.shape[3]), torch.empty_like(lse)
    with launching_on(q.device):
        block = _Block(q, v, scores)
        tiling = tuning.choose_second(q.device, q.dtype, block.widest).tangent
        inputs = strided(q), strided(tq), *(block.streamed(x, tiling.keys) for x in (k, tk, v, tv))
        block.over_queries(second_order.tangent, tiling, *inputs, tslopes, lse, weighted, total)
    return weighted[..., : at.v.shape[3]].contiguous(), total


def hessian_product(at: Point, along: Point, scores: Scores, learned_too: bool) -> tuple[Tensor, ...]:
    _check(at.q, at.v)
    q, k, v, dout, tq, tk, tv = map(_prepared, (*at[:3], at.dout, *along[:3]))
    tdout = None if along.dout is None else _prepared(along.dout)
    tslopes, *statistics = _contiguous(along.learned, at.lse, along.lse, at.dtotal, along.dtotal)
    dq, dslopes = q.new_empty(q.shape), at.lse.new_empty(at.lse.shape) if learned_too else None
    notes = words.empty(q.shape[0], q.shape[2], second_order.NOTES.value, q.shape[1], q.device)
    with launching_on(q.device):
        block = _Block(q, v, scores)
        tilings = tuning.choose_second(q.device, q.dtype, block.widest)
        tiling = tilings.queries
        own = (None if x is None else strided(x) for x in (q, tq, dout, tdout))
        other = (block.streamed(x, tiling.keys) for x in (k, tk, v, tv))
        block.over_queries(second_order.for_queries, tiling, *own, *other, tslopes, *statistics, dq, dslopes, notes)

        tiling = tilings.keys
        queries = (None if x is None else block.streamed(x, tiling.queries) for x in (q, tq, dout, tdout))
        noted = words.streamed(notes, block.T, tiling.queries, block.tuning.tma)
        splits = block.split_heads(tiling, q.device)
        keys = [x.repeat_interleave(splits, 2) if splits > 1 else x for x in (k, tk, v, tv)]
        dk, dv = (x.new_empty(x.shape) for x in keys[::2])
        block.over_keys(second_order.for_keys, tiling, *queries, *map(strided, keys), tslopes, noted, dk, dv)
    if splits > 1:
        dk, dv = (x.unflatten(2, (-1, splits)).sum(3) for x in (dk, dv))
    products = _restored(dq, at.q), _restored(dk, at.q), _restored(dv, at.v)
    return products if dslopes is None else (*products, dslopes.sum(2))
