"""Small arrays inside a `mask_mod` or `score_mod`, unrolled into the single numbers that a program works on.

Dynamo traces this file, as it does `record.py`. So positions are worked out in NumPy, at trace time.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layers._core.torch.dynamo import at_trace_time

Shape = tuple[int, ...]

MOST = 256  # elements in an array; each adds instructions to the kernels' inner loops
REDUCTIONS = {"any": "bitwise_or", "all": "bitwise_and", "sum": "add", "mean": "add", "prod": "mul"}
REDUCTIONS |= {"amax": "maximum", "amin": "minimum", "max": "maximum", "min": "minimum"}
VIEWS = ("getitem", "unsqueeze", "squeeze", "view", "reshape", "flatten", "expand", "transpose", "permute")


@at_trace_time
def viewed(name: str, shape: Shape, args: tuple[Any, ...]) -> tuple[Shape, tuple[int, ...]]:
    """The shape of x.name(*args), and for each of its elements the number of x's element."""
    x = np.arange(math.prod(shape)).reshape(shape)
    sizes = tuple(args[0]) if args and isinstance(args[0], (tuple, list)) else args
    if name == "getitem":
        key = args[0] if isinstance(args[0], tuple) else args[:1]
        if len(key) > 1 and not all(i is None or i is Ellipsis or type(i) in (int, slice) for i in key):
            # NumPy would order the result's dimensions differently.
            raise TypeError("Index a computed array with a list or a tensor alone, one dimension at a time.")
        x = x[args[0]]
    elif name == "unsqueeze":
        x = np.expand_dims(x, args[0])
    elif name == "squeeze":
        x = x.squeeze(tuple(d for d in sizes or range(x.ndim) if shape and shape[d] == 1))
    elif name == "flatten":
        first, last = (d % max(x.ndim, 1) for d in (*args, *(0, -1)[len(args) :]))
        x = x.reshape(*shape[:first], -1, *shape[last + 1 :])
    elif name == "expand":
        x = np.broadcast_to(x, [shape[d - len(sizes)] if n == -1 else n for d, n in enumerate(sizes)])
    elif name == "transpose":
        x = x.swapaxes(*args)
    else:
        x = x.transpose(sizes) if name == "permute" else x.reshape(sizes)
    return x.shape, tuple(x.flatten().tolist())


@at_trace_time
def broadcast(shapes: tuple[Shape, ...]) -> Shape:
    return np.broadcast_shapes(*shapes)


@at_trace_time
def joined(name: str, shapes: tuple[Shape, ...], dim: int) -> tuple[Shape, tuple[int, ...]]:
    """As `viewed`, for "stack" or "cat". The arrays' elements are numbered in turn."""
    starts = np.cumsum([0, *map(math.prod, shapes)])
    parts = [start + np.arange(math.prod(shape)).reshape(shape) for start, shape in zip(starts, shapes, strict=False)]
    x = np.stack(parts, dim) if name == "stack" else np.concatenate(parts, dim)
    return x.shape, tuple(x.flatten().tolist())


@at_trace_time
def groups(shape: Shape, dim: Any, keepdim: bool) -> tuple[Shape, tuple[tuple[int, ...], ...]]:
    """The shape of a reduction, and the elements that make each of its results."""
    shape, scalar = shape or (1,), not shape
    dims = list(range(len(shape))) if dim is None else [d % len(shape) for d in np.atleast_1d(dim).tolist()]
    x = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), dims, range(-len(dims), 0))
    kept = tuple(1 if d in dims else n for d, n in enumerate(shape) if (keepdim and not scalar) or d not in dims)
    return kept, tuple(map(tuple, x.reshape(math.prod(kept), -1).tolist()))


def stand_in_for(shape: Any, dtype: torch.dtype) -> Tensor:
    """Dynamo hides `x.T` from the recorder. Whatever follows from that stays on "meta", and so is found out."""
    return torch.ones((), dtype=dtype, device="meta" if torch.compiler.is_dynamo_compiling() else "cpu").expand(shape)


class Arrays:
    """The arrays of one recording. Each is a stand-in of its own shape, and has its elements in a flat list."""

    def __init__(self, recorder: Any) -> None:
        self.recorder = recorder
        self.known: list[tuple[Tensor, list[Any]]] = []

    def find(self, x: Any) -> list[Any] | None:
        for stand_in, elements in self.known:
            if isinstance(x, Tensor) and x is stand_in:
                return elements
        return None

    def shape(self, x: Any) -> Shape:
        return tuple([int(n) for n in x.shape]) if isinstance(x, Tensor) and self.recorder.number(x) < 0 else ()

    def check(self, shape: Shape) -> Shape:
        if not 0 < math.prod(shape) <= MOST:
            raise ValueError(
                f"A {self.recorder.kind} works on single numbers, or arrays of 1 to {MOST}, but met a tensor of shape "
                f"{shape}. Index every dimension, as in x[b, q]."
            )
        return shape

    def make(self, shape: Shape, elements: list[Any]) -> Tensor:
        if not shape:
            return elements[0]
        self.known.append((stand_in_for(self.check(shape), elements[0].dtype), elements))
        return self.known[-1][0]

    def elements(self, x: Any) -> list[Any]:
        shape, found = self.shape(x), self.find(x)
        if found is not None or not shape:
            return [x] if found is None else found
        table, indices = self.recorder.pending(x)
        return [self.recorder.load(table, indices + at) for at in _positions(self.check(shape))]

    def pick(self, elements: list[Any], result: tuple[Shape, tuple[int, ...]]) -> Tensor:
        return self.make(result[0], [self.recorder.value(elements[i]) for i in result[1]])

    def each(self, f: Any, args: list[Any]) -> Tensor:
        """f(single numbers) for each element of the arguments, which broadcast."""
        shape = self.check(broadcast(tuple([self.shape(x) for x in args])))
        columns = [(self.elements(x), viewed("expand", self.shape(x), (shape,))[1]) for x in args]
        return self.make(shape, [f([xs[at[n]] for xs, at in columns]) for n in range(math.prod(shape))])

    def index(self, x: Tensor, key: tuple[Any, ...]) -> Tensor:
        """x[key], for a table x or a part of one. The key holds single numbers with slices, or with arrays."""
        table, earlier = self.recorder.pending(x)
        spans = [i is None or i is Ellipsis or isinstance(i, slice) for i in key]
        arrays = any([len(self.shape(i)) > 0 for i in key])
        if any([isinstance(i, bool) for i in key]):
            raise TypeError(f"A {self.recorder.kind} cannot index with True or False. Use None for a new dimension.")
        if not arrays and not any(spans):
            return self.recorder.load(table, earlier + list(key))
        if arrays and (any(spans) or any([_is_boolean(i) for i in key])):
            raise TypeError(f"A {self.recorder.kind} that indexes with an array gives integers, and no slices.")
        if arrays:
            shape, rest = broadcast(tuple([self.shape(i) for i in key])), self.shape(x)[len(key) :]
            self.check(shape + rest)
            columns = [(self.elements(i), viewed("expand", self.shape(i), (shape,))[1]) for i in key]
            starts = [earlier + [xs[at[n]] for xs, at in columns] for n in range(math.prod(shape))]
            return self.make(shape + rest, [self.recorder.load(table, a + b) for a in starts for b in _positions(rest)])
        # The slices act on the table itself. The dimensions that the numbers index then go first.
        sliced = table[tuple([slice(None)] * len(earlier) + [i if s else slice(None) for i, s in zip(key, spans)])]  # noqa: B905
        dims, numbers, after = list(range(len(earlier))), list(earlier), False
        for n, i in enumerate(key):
            after = after or i is Ellipsis
            if not spans[n]:
                dims.append(sliced.dim() - len(key) + n if after else len(earlier) + n)
                numbers.append(i)
        return self.recorder.load(sliced.permute(dims + [d for d in range(sliced.dim()) if d not in dims]), numbers)

    def select(self, x: Tensor, at: Tensor) -> Tensor:
        """x[at] for a computed array, as in `network(distance)[h]`. `at` is treated as by "load"."""
        apply, (size, *rest) = self.recorder.apply, self.shape(x)
        elements, step = self.elements(x), math.prod(rest)
        at, chosen = apply("where", apply("lt", at, 0), apply("add", at, size), at), elements[:step]
        for n in range(1, size):
            reached = apply("ge", at, n)
            chosen = [apply("where", reached, elements[n * step + i], y) for i, y in enumerate(chosen)]
        return self.make(tuple(rest), [self.recorder.emit("cast", x.dtype, self.recorder.number(y)) for y in chosen])

    def join(self, name: str, tensors: list[Tensor], dim: int = 0) -> Tensor:
        """The result has one dtype, and its elements are copies, which `x += 1` on a part leaves alone."""
        recorder, dtype = self.recorder, tensors[0].dtype
        for x in tensors:
            dtype = torch.promote_types(dtype, x.dtype)
        numbers = [recorder.number(recorder.value(y)) for x in tensors for y in self.elements(x)]
        shapes = tuple([self.shape(x) for x in tensors])
        return self.pick([recorder.emit("cast", dtype, n) for n in numbers], joined(name, shapes, dim))

    def reduce(self, name: str, x: Any, dim: Any = None, keepdim: bool = False) -> Tensor:
        apply, elements = self.recorder.apply, [self.recorder.value(y) for y in self.elements(x)]
        if name in ("any", "all"):
            elements = [apply("ne", y, 0) for y in elements]
        elif name in ("sum", "prod") and not x.is_floating_point():
            elements = [self.recorder.values[self.recorder.cast(y, torch.int64)] for y in elements]
        (shape, members), results = groups(self.shape(x), dim, keepdim), []
        for group in members:
            total = elements[group[0]]
            for i in group[1:]:
                total = apply(REDUCTIONS[name], total, elements[i])
            results.append(apply("true_divide", total, len(group)) if name == "mean" else total)
        return self.make(shape, results)

    def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """The result of an operation that is not elementwise; None for any other."""
        x = args[0] if args else None
        if name == "getitem" and self.recorder.number(x) < 0 and self.find(x) is None:
            return self.index(args[0], args[1] if isinstance(args[1], tuple) else (args[1],))
        if name == "getitem" and self.shape(x) and self.recorder.number(args[1]) >= 0 and _is_index(args[1]):
            return self.select(args[0], args[1])
        if name in VIEWS and not self.recorder.depends_on_indices(args[1:]):
            if name == "flatten" and "end_dim" in kwargs:
                args, kwargs = [x, args[1] if args[1:] else kwargs.get("start_dim", 0), kwargs["end_dim"]], {}
            return self.pick(self.elements(x), viewed(name, self.shape(x), (*args[1:], *kwargs.values())))
        if name in ("stack", "cat"):
            return self.join(name, *args, **{"dim" if key == "axis" else key: y for key, y in kwargs.items()})
        if name in REDUCTIONS and (name not in ("max", "min") or (len(args) == 1 and not kwargs)):
            return self.reduce(name, *args, **kwargs) if "dtype" not in kwargs else None
        if name in ("dot", "matmul") and len(self.shape(args[1])) == 1:
            return self.reduce("sum", self.each(lambda xs: self.recorder.apply("mul", *xs), args), -1)
        if name == "isin" and not kwargs and not self.shape(x):
            return self.reduce("any", self.each(lambda xs: self.recorder.apply("eq", *xs), args))
        return None


def _is_boolean(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.bool


def _is_index(x: Tensor) -> bool:
    return x.dtype in (torch.int32, torch.int64)


def _positions(shape: Shape) -> list[list[int]]:
    return [[i, *rest] for i in range(shape[0]) for rest in _positions(shape[1:])] if shape else [[]]
