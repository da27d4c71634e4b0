"""Attention's opaque operators for the output and its gradients, and the choice of back end."""

import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from layers._attention import tiles
from layers._attention.block import Block
from layers._attention.scores import GRADIENTS, Point, Scores
from layers._core.dtypes import at_least_float32
from layers._core.flat import autocast_as
from layers._core.kernels import register_kernel
from layers._core.torch import cudnn

_BACK_ENDS = {"cpu": "cpu", "cuda": "cuda"}  # device type -> module of this package


def _back_end(x: Tensor) -> Any:
    if x.device.type not in _BACK_ENDS:
        raise NotImplementedError(f"Attention has kernels for CPU and CUDA tensors, not for {x.device}.")
    return _module(_BACK_ENDS[x.device.type])


def triton_for(x: Tensor) -> Any:
    """The kernels in Triton, which alone go beyond `forward` and `backward`. None on a CPU."""
    return None if _back_end(x) is _module("cpu") else _module("triton_kernels")


@functools.cache
def _module(name: str) -> Any:
    return importlib.import_module(f"layers._attention.{name}")


def merge(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
    """Softmax over the union of two sets of keys, in at least float32. out is [..., T, H, D] and lse is [..., H, T]."""
    total = torch.logaddexp(lse, other_lse)
    finite, dtype = torch.where(total == -torch.inf, 0, total), at_least_float32(out.dtype)
    share, other_share = ((x - finite).exp().to(dtype).mT[..., None] for x in (lse, other_lse))
    return out * share + other_out * other_share, total


def _forward(
    q: Tensor, k: Tensor, v: Tensor, learned: Tensor | None, options: str, constants: Sequence[Tensor],
    to_merge: bool = False,
) -> Any:  # fmt: skip
    """`to_merge`: the block is one of several, so float32 gets its lse in float64. `rules.py` says why."""
    first, *rest = Block(options, constants).parts(learned, k.shape[1])
    kernels = triton_for(q) if q.dtype == torch.float32 and (rest or to_merge) else None

    def part(scores: Scores) -> tuple[Tensor, Tensor]:
        out, lse = _back_end(q).forward(q, k, v, scores)
        return out, kernels.unrounded_lse(q, k, lse, scores) if kernels else lse

    fused = triton_for(q) if _merges_in_place(q, constants) else None
    with autocast_as(()):
        out, lse = part(first)
        for scores in rest:
            out, lse = (fused.merge_ if fused else merge)(out, lse, *part(scores))
    if q.dtype == torch.float32 and not triton_for(q) and tiles.needs_float64(lse, first):
        out, lse = _forward(q.double(), k.double(), v.double(), learned, options, constants)
    return out.to(q.dtype).contiguous(), lse.to(_dtype_of_lse(q, to_merge)).contiguous()


def _intervals(constants: Sequence[Tensor]) -> int:
    return constants[0].shape[1]


def _merges_in_place(q: Tensor, constants: Sequence[Tensor]) -> bool:
    """On a GPU. With more intervals, that would round more than once."""
    return q.itemsize == 2 and _intervals(constants) == 2


def _scratch_of_forward(
    gpu: bool, q: Tensor, k: Tensor, v: Tensor, learned: Any, options: str, constants: Any, to_merge: bool = False
) -> int:
    """`unrounded_lse` runs a backward pass. `merge` holds a part's result and four tensors in float32."""
    values, several = q[..., 0].numel() * v.shape[3], _intervals(constants) > 1
    merging = values * (q.itemsize + (0 if _merges_in_place(q, constants) else 16)) * several
    return gpu * max(5 * q.nbytes * (q.dtype == torch.float32 and (to_merge or several)), merging)


def _scratch_of_backward(gpu: bool, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> int:
    """A float32 dq, and in cuDNN dk and dv for every query head. Gluon pads dq's width, and notes 32 bytes beside."""
    padded = 1 << (q.shape[3] - 1).bit_length()
    ours_alone = q.numel() > cudnn.MOST_ELEMENTS and _intervals(rest[-1]) == 1
    return gpu * (q[..., 0].numel() * (4 * padded + 32) if ours_alone else 4 * q.nbytes * _intervals(rest[-1]))


def _dtype_of_lse(q: Tensor, to_merge: bool) -> torch.dtype:
    return torch.float64 if to_merge and q.dtype == torch.float32 else at_least_float32(q.dtype)


def _backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None,
    learned: Any, options: str, constants: Sequence[Tensor], learned_too: bool = False,
) -> Any:  # fmt: skip
    block, like = Block(options, constants), (q, k, v, learned)[: 3 + learned_too]
    parts, inputs = list(block.parts(learned, k.shape[1])), (q, k, v, out, lse, dout, dlse)
    with autocast_as(()):
        if not (learned_too or block.modifies):
            if len(parts) > 1 and q.is_cuda and _module("hopper").supports_backward(q, v, parts[0]):
                return _module("hopper").backward(*inputs, *parts)
            found = (_back_end(q).backward(*inputs, scores) for scores in parts)
            # One addition rounds only once, so it needs no copy in float32.
            return sum_of_parts([list(map(torch.add, *found))] if len(parts) == 2 else found, like)
        if kernels := triton_for(q):
            return sum_of_parts((kernels.backward(*inputs, scores, learned_too) for scores in parts), like)
        at = Point(q, k, v, learned, lse, dout, dtotal_of(out, dout, dlse))
        return sum_of_parts([tiles.derivative(block, at, [], GRADIENTS, within_operator=True)[: len(like)]], like)


def dtotal_of(out: Tensor, dout: Tensor, dlse: Tensor | None) -> Tensor:
    """See `Point`."""
    minus_delta = -(dout.to(at_least_float32(out.dtype)) * out).sum(-1).transpose(1, 2)
    return minus_delta if dlse is None else minus_delta + dlse


def sum_of_parts(parts: Iterable[Sequence[Tensor]], like: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The results for a block's intervals, added in at least float32. They get the dtypes of `like`."""
    totals = functools.reduce(
        lambda totals, more: [a.to(at_least_float32(a.dtype)) + b for a, b in zip(totals, more, strict=True)], parts
    )
    return tuple(x.to(y.dtype).contiguous() for x, y in zip(totals, like, strict=True))


def _forward_shapes(
    q: Tensor, k: Tensor, v: Tensor, learned: Any, options: str, constants: Any, to_merge: bool = False
) -> tuple[Tensor, Tensor]:
    rows, length, heads, _size = q.shape
    out = q.new_empty(rows, length, heads, v.shape[3])
    return out, q.new_empty(rows, heads, length, dtype=_dtype_of_lse(q, to_merge))


def define(name: str, schema: str, run: Callable[..., Any], shapes: Callable[..., Any], scratch: int = 0) -> None:
    """An operator whose first argument is q. On a GPU its scratch is at most `scratch` times q for each interval."""
    torch.library.define(f"funczoo::{name}", schema)
    torch.library.impl(f"funczoo::{name}", "default", run)
    torch.library.register_fake(f"funczoo::{name}", shapes)

    def scratch_bytes(gpu: bool, q: Tensor, *rest: Any) -> int:
        return scratch * q.nbytes * gpu * _intervals(rest[-1]) if scratch else 0

    register_kernel(getattr(torch.ops.funczoo, name).default, scratch_bytes)


def empty_like(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in tensors)


_REST = "Tensor? learned, str options, Tensor[] constants"
_BACKWARD = f"(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor dout, Tensor? dlse, {_REST})"
_FORWARD = f"(Tensor q, Tensor k, Tensor v, {_REST}, bool to_merge=False)"
define("attention", f"{_FORWARD} -> (Tensor, Tensor)", _forward, _forward_shapes)
register_kernel(torch.ops.funczoo.attention.default, _scratch_of_forward)
define("attention_backward", f"{_BACKWARD} -> (Tensor, Tensor, Tensor)", _backward, lambda *x: empty_like(*x[:3]))
register_kernel(torch.ops.funczoo.attention_backward.default, _scratch_of_backward)
define(
    "attention_backward_learned",
    f"{_BACKWARD} -> (Tensor, Tensor, Tensor, Tensor)",
    functools.partial(_backward, learned_too=True),
    lambda *x: empty_like(*x[:3], x[7]),
    4,
)
