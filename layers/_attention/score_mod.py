"""From a recorded `score_mod` to what kernels read: one program that makes a score from scale * q.k.

The cap and ALiBi become the program's first instructions. All the tensors that are differentiated are joined into one,
`learned` [1, N], so that the rules and the ring handle them just as they do ALiBi's slopes.
"""

import json
from typing import Any

import torch
from torch import Tensor

from layers._core.torch.functorch import forward_mode_active, needs_gradient
from layers._masks.predicate import instructions
from layers._masks.record import Recorded
from layers._masks.resolve import Grid, Program


def lower(
    score_mod: Recorded, grid: Grid, softcap: float | None, slopes: Tensor | None, tables: list[Tensor]
) -> tuple[str, list[Tensor], Tensor | None]:
    """The program, its tables after those given, and `learned`. slopes [B, H] are those of the kernel's own heads."""
    lines = instructions(score_mod[0])
    program = _ScoreProgram(grid, tables, lines[-1][1], softcap, slopes)
    program.inline(lines, score_mod[1])
    return json.dumps(program.lines), program.tables, torch.cat(program.learned)[None] if program.learned else None


class _ScoreProgram(Program):
    def __init__(
        self, grid: Grid, tables: list[Tensor], dtype: str, softcap: float | None, slopes: Tensor | None
    ) -> None:
        super().__init__(grid)
        self.tables, self.dtype = list(tables), dtype
        self.learned: list[Tensor] = []
        self.score = self.emit("score", dtype)
        if softcap is not None:
            cap = self.emit("const", dtype, softcap)
            self.score = self.real("mul", self.real("tanh", self.real("true_divide", self.score, cap)), cap)
        if slopes is not None:  # these indices are the kernel's own, with no offsets
            h, q, k = (self.emit(name, "int64") for name in "hqk")
            distance = self.real("cast", self.integer("abs", self.integer("sub", q, k)))
            self.score = self.real("sub", self.score, self.real("mul", self.element(slopes[0], dtype, [h]), distance))

    def real(self, op: str, *operands: int) -> int:
        return self.emit(op, self.dtype, *operands)

    def integer(self, op: str, *operands: Any) -> int:
        return self.emit(op, "int64", *operands)

    def index(self, name: str) -> int:
        return self.score if name == "score" else super().index(name)

    def element(self, table: Tensor, dtype: str, indices: list[int]) -> int:
        if not (table.is_floating_point() and table.numel() and (needs_gradient(table) or forward_mode_active())):
            return super().element(table.detach(), dtype, indices)
        at, stride, zero = self.integer("const", self.place(table)), 1, self.integer("const", 0)
        for i, size in zip(indices[::-1], map(int, table.shape[::-1]), strict=True):  # as "load" treats an index
            i = self.integer("where", self.emit("lt", "bool", i, zero), self.plus(i, size), i)
            i = self.integer("maximum", self.integer("minimum", i, self.integer("const", size - 1)), zero)
            at, stride = self.integer("add", at, self.integer("mul", i, self.integer("const", stride))), stride * size
        value = self.real("learned", at)
        return value if dtype == self.dtype else self.emit("cast", dtype, value)

    def plus(self, i: int, n: int) -> int:
        return self.integer("add", i, self.integer("const", n))

    def place(self, table: Tensor) -> int:
        """Where the table starts in `learned`."""
        start = sum(int(x.numel()) for x in self.learned)
        self.learned.append(table.to(self.grid.rows.device, getattr(torch, self.dtype)).flatten())
        return start
