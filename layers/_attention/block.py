"""Describe one block of queries and keys to the kernels, in the form that crosses into an operator."""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._attention.score_mod import lower
from layers._attention.scores import NARROW, Dense, Scores
from layers._masks.mask import Node
from layers._masks.record import Recorded
from layers._masks.resolve import Grid, intervals, predicate
from layers._masks.structure import dense_form, reach


class Block(NamedTuple):
    """`Scores` but for `learned`, as a string and tensors. lo and hi are [B, K, T]: K disjoint intervals each."""

    options: str
    constants: Sequence[Tensor]

    @property
    def modifies(self) -> bool:
        """Whether it has a score_mod."""
        return _parse(self.options, 0)[0]["score_mod"] is not None

    def parts(self, learned: Tensor | None, keys: int) -> Iterator[Scores]:
        """One `Scores` for each of the K intervals."""
        options, names = _parse(self.options, keys)
        lo, hi, *rest = self.constants
        named: dict[str, Any] = dict(zip(names, rest, strict=False))
        named["learned" if options["score_mod"] else "slopes"] = learned
        for i in range(lo.shape[1]):
            yield Scores(lo[:, i], hi[:, i], tables=tuple(rest[len(names) :]), **options, **named)


@functools.lru_cache(maxsize=1024)
def _parse(text: str, keys: int) -> tuple[dict[str, Any], list[str]]:
    scale, softcap, program, narrow, dense, names, *score_mod = json.loads(text)
    dense = dense and Dense(dense[0], keys - dense[1], dense[2])
    options = {"scale": scale, "softcap": softcap, "predicate": program, "narrow": narrow, "dense": dense}
    return options | {"score_mod": score_mod[0] if score_mod else None}, names


class Queries(NamedTuple):
    """A mask resolved for some queries, ready to meet any block of keys."""

    lo: Tensor  # [B, K, T], in global positions
    hi: Tensor
    rows: Tensor  # [B]
    positions: Tensor  # [T]
    tables: Sequence[Tensor]
    flags: Sequence[Tensor]  # on the host; `form` holds if all are true
    program: str | None
    form: str | None  # "full", "causal" or None
    narrow: bool
    scale: float
    softcap: float | None
    alibi: bool
    score_mod: str | None = None

    @classmethod
    def resolve(cls, node: Node, grid: Grid, scale: float, softcap: float | None, alibi: bool) -> "Queries":
        program, tables = predicate(node, grid)
        form, flags = dense_form(node, grid.keys)
        (lo, hi), narrow = intervals(node, grid), bool(sum(reach(node)) < NARROW)
        return cls(lo, hi, grid.rows, grid.positions, tables, flags, program, form, narrow, scale, softcap, alibi)

    def modified(
        self, score_mod: Recorded | None, grid: Grid, slopes: Tensor | None
    ) -> tuple["Queries", Tensor | None]:
        """These queries with the score_mod, if any, and `Point.learned`."""
        if score_mod is None:
            return self, slopes
        program, tables, learned = lower(score_mod, grid, self.softcap, slopes, list(self.tables))
        return self._replace(score_mod=program, tables=tables, softcap=None, alibi=False, form=None), learned

    def against(self, lo: Tensor, hi: Tensor, key_positions: Tensor, dense: Dense | None) -> Block:
        """The block for keys at `key_positions` [S], given the intervals as indices into those keys."""
        named: dict[str, Tensor] = {}
        if self.program or self.score_mod or self.alibi:
            rows = self.rows.shape[0]
            named |= {"q_pos": self.positions.int().expand(rows, -1), "k_pos": key_positions.int().expand(rows, -1)}
        if self.program or self.score_mod:
            named["rows"] = self.rows.int()
        if dense and self.flags:
            named["dense_if"] = (
                torch.cat([flag.reshape(-1) for flag in self.flags])
                if len(self.flags) > 1
                else self.flags[0].reshape(-1)
            )
        # The text counts the keys left out, since torch.compile may keep their total symbolic.
        shape = dense and [int(dense.first_query), int(key_positions.shape[0] - dense.keys), bool(dense.causal)]
        fields = [self.scale, self.softcap, self.program, self.narrow, shape, list(named)]
        options = json.dumps([*fields, self.score_mod] if self.score_mod else fields)
        return Block(options, [lo.int(), hi.int(), *named.values(), *(table[None] for table in self.tables)])
