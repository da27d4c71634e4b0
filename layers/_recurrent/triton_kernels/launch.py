"""Allocate, and start the kernels.

starts is [B, T], q and k are [B, T, G, K], v is [B, T, H, V], log_decay and beta are [B, T, H], and states are
[B, H, V, K]. The last three are float32. Without beta nothing is erased, and without q there is only the final state.
"""

from typing import Any

import torch
from torch import Tensor

from layers._kernels.triton import ceil_div, launching_on
from layers._recurrent.sizes import CHUNK, GATES
from layers._recurrent.triton_kernels import gates, gradients, read, solve, states, tuning

Maybe = Tensor | None


def forward(
    starts: Tensor, initial: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Maybe, q: Maybe
) -> tuple[Tensor, Maybe]:
    """The final state, and y [B, T, H, V]."""
    q, k, v = q if q is None else _by_token(q), _by_token(k), _by_token(v)
    with launching_on(v.device):
        chunks = _Chunks(starts, k, v, log_decay, beta, None)
        before, final, z = chunks.states(initial, k, v)
        return final, None if q is None else chunks.read(q, k, z, before)


def backward(
    starts: Tensor, initial: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Maybe, q: Maybe,
    d_final: Tensor, dy: Maybe,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Maybe, Maybe]:  # fmt: skip
    """The gradients of initial, k, v, log_decay, beta and q."""
    q, dy = (x if x is None else _by_token(x) for x in (q, dy))
    k, v = _by_token(k), _by_token(v)
    with launching_on(v.device):
        chunks = _Chunks(starts, k, v, log_decay, beta, q)
        before, _, z = chunks.states(initial, k, v)
        after, d_initial, d_written = chunks.states_back(d_final, q, k, dy)
        parts = _DecayParts(chunks, q is not None)
        d_scores = None if q is None or dy is None else chunks.pairs(q, k, dy, z, parts)
        dv, d_beta, d_overlaps, dq = d_written, None, None, None
        if beta is not None:
            dv, d_beta = v.new_empty(v.shape), beta.new_empty(beta.shape)
            d_overlaps = chunks.pairs(k, k, d_written, z, parts, dv, d_beta)
        del d_written
        erased = None if beta is None else dv
        dk = chunks.gradient("keys", k, q, erased, z, before, after, d_scores, d_overlaps, parts)
        del z, after
        if q is not None:
            dq = chunks.gradient("queries", q, k, dy, None, before, None, d_scores, None, parts)
        return d_initial, dk, dv, chunks.decay_gradient(parts), d_beta, dq


def _by_token(x: Tensor) -> Tensor:
    """[B, T, heads, width] with one stride from token to token, through all rows. A slice of wider tokens has that."""
    rows, length, heads, width = x.shape
    row, token, head, feature = x.stride()
    even = (rows == 1 or row == length * token) and (heads == 1 or head == width) and (width == 1 or feature == 1)
    # Offsets within a chunk are 32-bit.
    return x if even and heads * width <= token < (1 << 31) // CHUNK else x.new_empty(x.shape).copy_(x)


def _strides(**tensors: Maybe) -> dict[str, int]:
    return {f"{name}_STRIDE": 0 if x is None else x.stride(1) for name, x in tensors.items()}


class _Chunks:
    """What the kernels of one pass share: sizes, gates, and for the delta rule G and, given q, the scores."""

    def __init__(self, starts: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Maybe, q: Maybe) -> None:
        self.like, (self.rows, self.length, self.heads, self.values) = v, v.shape
        (self.key_heads, self.keys), self.count = k.shape[2:], self.rows * ceil_div(self.length, CHUNK)
        self.tuning, self.erases = tuning.choose(v.device, self.keys), beta is not None
        self.gates = log_decay.new_empty(self.count, self.heads, GATES, CHUNK)
        inputs = starts.contiguous(), log_decay.contiguous(), beta if beta is None else beta.contiguous()
        self._run("gates", gates.find_gates, self.count * self.heads, *inputs, self.gates)
        self.solved = self.scores = None
        if self.erases:
            self.solved = v.new_empty(self.count, self.heads, CHUNK, CHUNK)
            self.scores = None if q is None else torch.empty_like(self.solved)
            tensors = k, q, self.gates, self.solved, self.scores
            self._run("solve", solve.solve, self.count * self.heads, *tensors, **_strides(K=k, Q=q))

    def states(self, initial: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The state before each chunk, the final one, and Z."""
        if self.erases:
            return self._pass("erase", initial, v, None, k, reverse=False)
        before, final, _ = self._pass("add", initial, v, k, None, reverse=False)
        return before, final, v

    def states_back(self, d_final: Tensor, q: Maybe, k: Tensor, dy: Maybe) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the state after each chunk, of the initial one, and of β Z."""
        if self.erases:
            results = self._pass("erase back", d_final, dy, q, k, reverse=True)
            self.solved = self.scores = None  # their last use
            return results
        after, d_initial, _ = self._pass("add", d_final, dy, q, None, reverse=True)
        return after, d_initial, self.read(k, q, dy, after, reverse=True)

    def _pass(self, name: str, first: Tensor, v: Maybe, under: Maybe, k: Maybe, reverse: bool) -> Any:
        each, last = self.like.new_empty(self.count, self.heads, self.values, self.keys), first.new_empty(first.shape)
        errors = self.like.new_empty(self.like.shape) if self.erases else None
        self._run(
            name, states.pass_states, self.rows * self.heads * self.key_parts(name) * self._value_parts(name),
            first.contiguous(), self.gates, v, under, k, self.solved, self.scores if reverse else None,
            each, last, errors, **_strides(V=v, UNDER=under, K=k), REVERSE=reverse,
        )  # fmt: skip
        return each, last, errors

    def read(self, q: Tensor, k: Maybe, v: Maybe, each: Tensor, reverse: bool = False) -> Tensor:
        out = self.like.new_empty(self.like.shape)
        self._run(
            "read", read.read, self.count * self.heads * self._value_parts("read"), q, k, v, each, self.gates, out,
            **_strides(Q=q, K=k, V=v), SCALED=self.erases, REVERSE=reverse,
        )  # fmt: skip
        return out

    def pairs(
        self,
        q: Tensor,
        k: Tensor,
        d_out: Tensor,
        z: Tensor,
        parts: "_DecayParts",
        dv: Maybe = None,
        d_beta: Maybe = None,
    ) -> Tensor:
        name, d_pairs = "scores" if dv is None else "overlaps", k.new_empty(self.count, self.key_heads, CHUNK, CHUNK)
        self._run(
            name, gradients.pair_gradients, self.count * self.key_heads,
            q, k, d_out, z, self.gates, d_pairs, parts.totals, dv, d_beta,
            **_strides(Q=q, K=k, DOUT=d_out, Z=z), SCALED=self.erases, **parts.of(name),
        )  # fmt: skip
        return d_pairs

    def gradient(
        self, name: str, x: Tensor, other: Maybe, d_out: Maybe, z: Maybe, before: Tensor, after: Maybe,
        d_scores: Maybe, d_overlaps: Maybe, parts: "_DecayParts",
    ) -> Tensor:  # fmt: skip
        dx = x.new_empty(x.shape)
        self._run(
            name, gradients.state_gradients, self.count * self.key_heads * self.key_parts(name),
            x, other, d_out, z, before, after, self.gates, d_scores, d_overlaps, dx, parts.totals, parts.ends,
            **_strides(X=x, OTHER=other, DOUT=d_out, Z=z), **parts.of(name),
        )  # fmt: skip
        return dx

    def decay_gradient(self, parts: "_DecayParts") -> Tensor:
        out = self.gates.new_empty(self.rows, self.length, self.heads)
        self._run(
            "decays", gates.decay_gradient, self.count * self.heads, self.gates, parts.totals, parts.ends, out,
            TOTALS=parts.totals.shape[2], ENDS=parts.ends.shape[2],
        )  # fmt: skip
        return out

    def key_parts(self, name: str) -> int:
        return ceil_div(self.keys, self.tuning[name].keys)

    def _value_parts(self, name: str) -> int:
        return ceil_div(self.values, self.tuning[name].values)

    def _run(self, name: str, kernel: Any, programs: int, *tensors: Maybe, **constants: Any) -> None:
        tiling = self.tuning[name]
        sizes = {
            "HEADS": self.heads,
            "SHARE": self.heads // self.key_heads,
            "KEYS": self.keys,
            "VALUES": self.values,
            "KEY_BLOCK": _block(self.keys, tiling.keys),
            "STAGES": tiling.stages,
            "VALUE_BLOCK": _block(self.values, tiling.values),
        }
        constants |= {size: n for size, n in sizes.items() if size in kernel.arg_names}
        options = {"num_warps": tiling.warps, "num_stages": tiling.stages, "maxnreg": tiling.registers}
        kernel[(programs,)](*tensors, self.length, **constants, **options)


def _block(width: int, most: int) -> int:
    """Narrow heads are padded to 64, so that they compile to the same instructions as the usual ones."""
    return min(max(1 << (width - 1).bit_length(), 64), most)


class _DecayParts:
    """Four kernels find parts of the decays' gradient. Each part has its own line, so none is added with atomics."""

    def __init__(self, chunks: _Chunks, reads: bool) -> None:
        keys, queries = chunks.key_parts("keys"), chunks.key_parts("queries") * reads
        self.first = {"keys": 0, "queries": keys, "scores": keys + queries, "overlaps": keys + queries + reads}
        self.totals = chunks.gates.new_empty(chunks.count, chunks.heads, self.first["overlaps"] + chunks.erases, CHUNK)
        self.ends = chunks.gates.new_empty(chunks.count, chunks.heads, keys, CHUNK)

    def of(self, name: str) -> dict[str, int]:
        return {"TOTALS": self.totals.shape[2], "PART": self.first[name]}
