"""Functions of small arrays, in terms of the few that `arrays.py` unrolls. Dynamo may trace these too.

Each takes `f`, which records one of torch's functions by name, and then torch's arguments under torch's names.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layers._core.torch.dynamo import at_trace_time

Record = Callable[..., Tensor]


def _embedding(
    f: Record, ids: Tensor, weight: Tensor, padding_idx: int | None = None, max_norm: float | None = None,
    norm_type: float = 2.0, scale_grad_by_freq: bool = False, sparse: bool = False,
) -> Tensor:  # fmt: skip
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise NotImplementedError("Attention cannot record an embedding with max_norm, scale_grad_by_freq or sparse.")
    if padding_idx is not None:
        is_padding = torch.arange(len(weight), device=weight.device) == padding_idx % len(weight)
        weight = torch.where(is_padding[:, None], weight.detach(), weight)
    return f("getitem", weight, ids)


def _linear(f: Record, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = f("stack", [f("matmul", x, f("getitem", weight, n)) for n in range(len(weight))], -1)
    return y if bias is None else f("add", y, bias)


def _norm(
    f: Record, x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, out: Any = None, dtype: Any = None
) -> Tensor:
    p = 2 if p in ("fro", None) else p
    if isinstance(p, str) or p <= 0 or out is not None or dtype is not None:
        raise NotImplementedError("Attention records a norm only of a positive order, and without `dtype` or `out`.")
    if p in (1, math.inf):
        return f("sum" if p == 1 else "amax", f("abs", x), dim, keepdim)
    total = f("sum", f("pow", f("abs", x), p), dim, keepdim)
    vanishes = f("eq", total, 0)  # as between a token and itself, where torch's gradient is zero
    total = f("where", vanishes, 1, total)
    return f("where", vanishes, 0, f("sqrt", total) if p == 2 else f("pow", total, 1 / p))


def _logsumexp(f: Record, x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    top = f("detach", f("amax", x, dim, True))
    top = f("where", f("isinf", top), 0, top)
    return f("add", f("log", f("sum", f("exp", f("sub", x, top)), dim, keepdim)), f("sum", top, dim, keepdim))


def _isclose(f: Record, x: Any, y: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Tensor:
    gap = f("abs", f("sub", x, y))
    near = f("le", gap, f("add", f("mul", f("abs", y), rtol), atol))
    return f("bitwise_or", f("eq", x, y), f("bitwise_and", f("isfinite", gap), near))


def _unravel_index(f: Record, indices: Tensor, shape: Any) -> Any:
    sizes = [shape] if isinstance(shape, int) else list(shape)
    return tuple(
        [f("remainder", f("floor_divide", indices, math.prod(sizes[d + 1 :])), n) for d, n in enumerate(sizes)]
    )


COMPOSITES: dict[str, Record] = {
    "embedding": _embedding,
    "linear": _linear,
    "norm": _norm,
    "linalg_vector_norm": lambda f, x, ord=2, dim=None, keepdim=False: _norm(f, x, ord, dim, keepdim),
    "logsumexp": _logsumexp,
    "isclose": _isclose,
    "unravel_index": _unravel_index,
}


@at_trace_time
def composes(name: str, *keywords: str) -> bool:
    return name in COMPOSITES and set(keywords) <= inspect.signature(COMPOSITES[name]).parameters.keys()
