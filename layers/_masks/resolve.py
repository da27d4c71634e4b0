"""From a mask to what kernels read: key intervals for each query, and a predicate for whatever is no interval."""

import json
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._masks.node import Node
from layers._masks.predicate import instructions, needed

Interval = tuple[Tensor, Tensor]


class Grid(NamedTuple):
    """The whole attention problem, and the rows and queries of it that are asked about."""

    batch: tuple[int, ...]
    queries: int
    keys: int
    rows: Tensor  # [B], into the flattened batch
    positions: Tensor  # [T] or [B, T], of the queries, counted as keys are: the last query is at keys - 1
    first_head: Tensor | None = None  # [], where the kernel is given only some of the heads
    heads: int | None = None  # of the whole problem, where known

    @classmethod
    def whole(cls, batch: tuple[int, ...], queries: int, keys: int, device: torch.device) -> "Grid":
        rows = torch.arange(math.prod(batch), device=device)
        return cls(batch, queries, keys, rows, torch.arange(keys - queries, keys, device=device))

    def by_row(self, x: Tensor, kind: str, per_key: bool) -> Tensor:
        """A mask's tensor [...] or [..., keys] as [all rows, 1] or [all rows, keys]."""
        x = x if per_key else x[..., None]
        lead = x.shape[:-1]
        fits = len(lead) <= len(self.batch) and all(
            a in (1, b) for a, b in zip(lead[::-1], self.batch[::-1], strict=False)
        )
        if not fits or (per_key and x.shape[-1] != self.keys):
            got, needed = (x.shape, (*self.batch, self.keys)) if per_key else (lead, self.batch)
            raise ValueError(
                f"The tensor given to {kind}() has shape {tuple(got)}, but attention needs {needed}: "
                f"one value for each {'key of each ' if per_key else ''}row. Leading dimensions may be 1 or left out."
            )
        return x.to(self.rows.device).expand(*self.batch, -1).reshape(-1, x.shape[-1])


def intervals(node: Node, grid: Grid) -> Interval:
    """lo and hi [B, K, T]: K disjoint ranges of key positions for each query, outside which it sees nothing."""
    shape, sides = (grid.rows.shape[0], grid.positions.shape[-1]), zip(*_ranges(node, grid), strict=True)
    # Not `stack`: on a GPU, Inductor 2.11 lowers that to a join along T, then fails to simplify a clamped position.
    lo, hi = (torch.cat([x.expand(shape)[:, None] for x in side], 1) for side in sides)
    # Sharding pads the sequence with positions past its end.
    return lo.clamp(0, grid.keys), torch.where(grid.positions[..., None, :] < grid.keys, hi.clamp(0, grid.keys), 0)


def _ranges(node: Node, grid: Grid) -> list[Interval]:
    kind, static, data, parts = node
    q = grid.positions
    zero = torch.zeros_like(q)
    if kind in ("sliding_window", "chunked", "prefix_lm"):
        size = min(static[0], grid.keys) if static else grid.by_row(data[0], kind, per_key=False)[grid.rows]
    match kind:
        case "causal":
            return [(zero, q + 1)]
        case "sliding_window":
            return [(q + 1 - size, q + 1)]
        case "chunked":
            return [(q - q % (size.clamp(min=1) if isinstance(size, Tensor) else size), q + 1)]
        case "prefix_lm":
            return [(zero, (q + 1).clamp(min=size))]
        case "documents":
            if grid.queries > grid.keys:
                raise ValueError(
                    f"documents() needs a key for each query, got {grid.queries} queries and {grid.keys} keys."
                )
            start, end = (
                grid.by_row(x, kind, per_key=True)[grid.rows[:, None], q.clamp(max=grid.keys - 1)] for x in data[:2]
            )
            return [(start.long(), end.long())]
        case "branches":
            fork, skipped = (
                grid.by_row(x, kind, per_key=True)[grid.rows[:, None], q.clamp(max=grid.keys - 1)] for x in data
            )
            ranges = _ranges(parts[0], grid._replace(positions=q - skipped))
            in_trunk = [(lo, torch.minimum(hi, fork)) for lo, hi in ranges]
            return in_trunk + [(torch.maximum(lo, fork) + skipped, hi + skipped) for lo, hi in ranges]
        case "&":
            left, right = (_ranges(part, grid) for part in parts)
            return [(torch.maximum(a, c), torch.minimum(b, d)) for a, b in left for c, d in right]
        case "|":
            return _disjoint([r for part in parts for r in _ranges(part, grid)])
    return [(zero, zero + grid.keys)]


def _disjoint(ranges: list[Interval]) -> list[Interval]:
    """The same union with no overlap: each range loses what those that start before it already cover."""
    result = []
    for i, (lo, hi) in enumerate(ranges):
        start = lo
        for j, (other_lo, other_hi) in enumerate(ranges):
            if i != j:
                earlier = other_lo <= lo if j < i else other_lo < lo
                start = torch.where(earlier, torch.maximum(start, other_hi), start)
        result.append((start, hi))
    return result


def is_intervals(node: Node) -> bool:
    return node[0] not in ("mask_from_fn", "padding") and all(map(is_intervals, node[3]))


def predicate(node: Node, grid: Grid) -> tuple[str | None, list[Tensor]]:
    """The program and tables that decide inside the intervals, or None if every key there is seen."""
    if is_intervals(node):
        return None, []
    program = Program(grid)
    program.within_intervals(node)
    return json.dumps(program.lines), program.tables


class Program:
    """Lowers a mask to a predicate. `within_intervals` may assume that the key is in them; `anywhere` may not."""

    def __init__(self, grid: Grid) -> None:
        whole = Grid.whole(grid.batch, grid.queries, grid.keys, grid.rows.device)
        self.grid = grid._replace(rows=whole.rows, positions=whole.positions)
        self.lines: list[list[Any]] = []
        self.tables: list[Tensor] = []

    def emit(self, *line: Any) -> int:
        self.lines.append(list(line))
        return len(self.lines) - 1

    def index(self, name: str) -> int:
        index, grid = self.emit(name, "int64"), self.grid
        # Offsets are data, so that one kernel serves every step of decoding.
        if name == "h" and grid.first_head is not None:
            self.tables.append(grid.first_head[None])
        elif name == "q" and grid.queries != grid.keys:
            self.tables.append(-grid.positions[:1])
        else:
            return index
        offset = self.emit("load", "int64", len(self.tables) - 1, self.emit("const", "int64", 0))
        return self.emit("add", "int64", index, offset)

    def load(self, table: Tensor, *indices: str) -> int:
        self.tables.append(table)
        return self.emit(
            "load", str(table.dtype).removeprefix("torch."), len(self.tables) - 1, *map(self.index, indices)
        )

    def join(self, op: str, results: list[int]) -> int:
        return results[0] if len(results) == 1 else self.emit(op, "bool", results[0], self.join(op, results[1:]))

    def within_intervals(self, node: Node) -> int:
        kind, static, data, parts = node
        if kind == "&":
            return self.join("bitwise_and", [self.within_intervals(p) for p in parts if not is_intervals(p)])
        if kind == "|":
            return self.join("bitwise_or", [self.anywhere(part) for part in parts])
        if kind == "padding":
            return self.load(self.grid.by_row(data[0], kind, per_key=True), "b", "k")
        return self.inline(instructions(static[0]), data)

    def anywhere(self, node: Node) -> int:
        terms = [] if is_intervals(node) else [self.within_intervals(node)]
        if node[0] not in ("mask_from_fn", "padding"):
            k, inside = self.index("k"), []
            for lo, hi in zip(*(x.unbind(1) for x in intervals(node, self.grid)), strict=True):
                bounds = [self.emit(op, "bool", k, self.load(x, "b", "q")) for op, x in (("ge", lo), ("lt", hi))]
                inside.append(self.join("bitwise_and", bounds))
            terms.append(self.join("bitwise_or", inside))
        return self.join("bitwise_and", terms)

    def inline(self, lines: list[list[Any]], tables: tuple[Tensor, ...]) -> int:
        """Copy what the last line needs. Kernels do less for a program that reads no row or head."""
        done: dict[int, int] = {}
        for number in needed(lines):
            op, dtype, *operands = lines[number]
            if op == "load":
                self.check_covers(tables[operands[0]], [lines[i][0] for i in operands[1:]])
                done[number] = self.element(tables[operands[0]], dtype, [done[i] for i in operands[1:]])
            elif operands:
                done[number] = self.emit(op, dtype, *(operands if op == "const" else [done[i] for i in operands]))
            else:
                done[number] = self.index(op)
        return done[len(lines) - 1]

    def element(self, table: Tensor, dtype: str, indices: list[int]) -> int:
        self.tables.append(table.to(self.grid.rows.device))
        return self.emit("load", dtype, len(self.tables) - 1, *indices)

    def check_covers(self, table: Tensor, indices: list[str]) -> None:
        """Kernels clamp an index, which would hide a table that is too short."""
        grid = self.grid
        counts = {"b": grid.rows.shape[0], "h": grid.heads or 0, "q": grid.queries, "k": grid.keys}
        for dim, index in enumerate(indices):
            if table.shape[dim] < counts.get(index, 0):
                name = {"b": "rows", "h": "heads", "q": "queries", "k": "keys"}[index]
                raise IndexError(
                    f"A mask_mod or score_mod reads dimension {dim} of a tensor of shape {tuple(table.shape)} at "
                    f"each of {counts[index]} {name}, which is more than it holds."
                )
