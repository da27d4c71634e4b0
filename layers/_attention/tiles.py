"""Attention in plain torch, one tile at a time: for what the fused kernels lack, and for higher derivatives."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from layers._attention.block import Block
from layers._attention.scores import LARGE, Point, Scores
from layers._core.flat import Choice, Tensors
from layers._core.softcap import capped
from layers._core.tiled import SUMS, Tile, TiledSum, tiled, zeros_for_none
from layers._masks.dense import inside
from layers._masks.predicate import evaluate


def visible(scores: Scores, row: int, queries: slice, keys: slice, heads: int) -> Tensor:
    """Booleans [1 or H, t, s]."""
    device = scores.lo.device
    seen = inside(scores.lo[row, queries], scores.hi[row, queries], torch.arange(keys.start, keys.stop, device=device))
    if scores.predicate is None:
        return seen[None]
    return seen[None] & _run(scores.predicate, scores, row, queries, keys, heads)


def _run(program: str, scores: Scores, row: int, queries: slice, keys: slice, heads: int, *more: Any) -> Tensor:
    assert scores.rows is not None and scores.q_pos is not None and scores.k_pos is not None
    tables = [table[row // (len(scores.lo) // len(table))] for table in scores.tables]
    h = torch.arange(heads, device=scores.lo.device)[:, None, None]
    q, k = scores.q_pos[row, queries, None], scores.k_pos[row, keys]
    return evaluate(program, tables, scores.rows[row], h, q, k, *more)


def modified(
    scores: Scores, row: int, queries: slice, keys: slice, s: Tensor, learned: Any, seen: Tensor | None = None
) -> Tensor:
    """The score_mod of s [H, t, s], with this row's learned [N]. Only pairs that are `seen` pass derivatives on."""

    def guarded(x: Tensor) -> Tensor:  # a masked pair's derivative may be infinite, and zero times that is NaN
        return x if seen is None else torch.where(seen, x, x.detach())

    assert scores.score_mod is not None
    inputs = guarded(s), lambda at: guarded(learned.index_select(0, at.flatten()).view(at.shape))
    return _run(scores.score_mod, scores, row, queries, keys, len(s), *inputs).expand(s.shape)


def distance(scores: Scores, row: int, queries: slice, keys: slice) -> Tensor | None:
    """What ALiBi's slopes multiply, [t, s]; None without them."""
    if scores.slopes is None:
        return None
    assert scores.q_pos is not None and scores.k_pos is not None
    return (scores.q_pos[row, queries, None] - scores.k_pos[row, keys]).abs()


def products(q: Tensor, k: Tensor) -> Tensor:
    """q [t, H, D], k [s, KV, D] -> [H, t, s]."""
    return torch.einsum("tkgd,skd->kgts", q.unflatten(1, (k.shape[1], -1)), k).flatten(0, 1)


def weigh(p: Tensor, v: Tensor) -> Tensor:
    """p [H, t, s], v [s, KV, D] -> [t, H, D]."""
    return torch.einsum("kgts,skd->tkgd", p.unflatten(0, (v.shape[1], -1)), v).flatten(1, 2)


def needs_float64(lse: Tensor, scores: Scores) -> bool:
    """Whether float32 would round these scores so coarsely that two passes disagree on the weights.

    The derivatives of a softmax are sums that cancel only if all passes agree. A score_mod is recorded for one dtype.
    """
    if lse.dtype != torch.float32 or not lse.is_cpu or scores.score_mod is not None:
        return False
    return bool((lse.detach().nan_to_num(0, 0, 0).abs() > LARGE).any())


def _tile(
    scores: Scores, seen: Tensor, where: tuple[int, slice, slice],
    q: Tensor, k: Tensor, v: Tensor, learned: Tensor, lse: Tensor,
) -> Tensors:  # fmt: skip
    """With p = exp(score - lse) and lse held fixed: this tile's share of p @ v and of the sum of p."""
    if needs_float64(lse, scores):
        q, k, learned = q.double(), k.double(), learned.double()
    s = capped(products(q[0] * scores.scale, k[0]), scores.softcap)
    if scores.score_mod is not None:
        s = modified(scores, *where, s, learned[0], seen)
    elif (gap := distance(scores, *where)) is not None:
        s = s - learned[0, :, None, None] * gap
    p = torch.where(seen, s - lse[0].T[..., None], -torch.inf).to(v.dtype).exp()
    return weigh(p, v[0])[None], p.sum(-1).T[None]


def _tiles(options: str, inputs: Tensors, constants: Tensors) -> Iterator[Tile]:
    q, k, _, learned, _ = inputs[:5]
    rows, length, heads, _ = q.shape
    size = 1024 if q.is_cuda else 256
    for scores in Block(options, constants).parts(learned if learned.shape[1] else None, k.shape[1]):
        lo, hi = scores.lo.cpu(), scores.hi.cpu()
        for row in range(rows):
            for start in range(0, length, size):
                queries = slice(start, start + size)
                live = hi[row, queries] > lo[row, queries]
                if not live.any():
                    continue
                first, end = int(lo[row, queries][live].min()), int(hi[row, queries][live].max())
                for keys in (slice(j, min(j + size, end)) for j in range(first, end, size)):
                    with torch.inference_mode(False):
                        seen = visible(scores, row, queries, keys, heads)
                    if seen.any():
                        one, shared = slice(row, row + 1), row // (rows // len(learned))
                        parts = {"q": (one, queries), "k": (one, keys), "r": (slice(shared, shared + 1),)}
                        yield parts, functools.partial(_tile, scores, seen, (row, queries, keys))


def _outputs_like(q: Tensor, k: Tensor, v: Tensor, learned: Tensor, lse: Tensor) -> Tensors:
    return q[..., :1].expand(*q.shape[:3], v.shape[3]), lse


# (q, k, v, learned or [B, 0], lse [B, T, H]) -> (p @ v, sum of p)
SUMS["attention"] = TiledSum("qkkrq", "qq", _outputs_like, _tiles)


def derivative(
    block: Block, at: Point, directions: Sequence[Point], wanted: Choice, within_operator: bool = False
) -> Point:
    """The gradient of Φ (see `second_order.py`), differentiated along each direction. What is not wanted is None."""

    def inputs_from(x: Point) -> list[Any]:
        return [None if y is None else y.to(at.lse.dtype) for y in _transposed(x)]

    nothing = at.lse.new_zeros(at.lse.shape[0], 0)
    finite = at._replace(
        learned=nothing if at.learned is None else at.learned, lse=torch.where(at.lse == -torch.inf, 0, at.lse)
    )
    point = inputs_from(finite)
    point[5:] = zeros_for_none(point[5:], _outputs_like(*point[:5]))
    run = torch.ops.funczoo.tiled if within_operator else tiled

    def along_all(first: str, count: int) -> Tensors:
        """Each "j" takes a tangent for all the inputs so far, of which only the point moves."""
        inputs = point[:count]
        for direction in directions:
            inputs += zeros_for_none(inputs_from(direction)[:count] + [None] * (len(inputs) - count), inputs)
        return run("attention", block.options, first + "j" * len(directions), inputs, block.constants)

    if len(directions) == 1 and any(wanted[:5]) and directions[0].dout is None and directions[0].dtotal is None:
        given = zeros_for_none(inputs_from(directions[0])[:5], point[:5])
        found = run("attention", block.options, "vv", [*point, *given], block.constants)  # one pass less than "vj"
    else:
        found = [*(along_all("v", 7) if any(wanted[:5]) else [None] * 5)]
        found += along_all("", 5) if any(wanted[5:]) else [None] * 2
    found = _transposed(Point(*(x if chosen else None for x, chosen in zip(found, wanted, strict=True))))
    return Point(*(None if x is None else x.to(at.q.dtype) for x in found[:3]), *found[3:])


def _transposed(x: Point) -> Point:
    """Between the kernels' [B, H, T] and a tile's [B, T, H]."""
    return x._replace(lse=None if x.lse is None else x.lse.mT, dtotal=None if x.dtotal is None else x.dtotal.mT)
