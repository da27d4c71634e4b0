"""Turn a `mask_mod` or a `score_mod` into a program, by tracing it once on stand-in indices.

Dynamo traces this file when a mask is made under `torch.compile`, so it keeps to plain Python.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from layers._core.torch.dynamo import at_trace_time, is_symbolic, show_unary_operators_to_modes
from layers._masks.arrays import Arrays, stand_in_for
from layers._masks.composites import COMPOSITES, composes
from layers._masks.decompositions import DECOMPOSITIONS, decomposes
from layers._masks.predicate import OPS

_SYNONYMS = {
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not",
    "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
    "truediv": "true_divide", "floordiv": "floor_divide", "mod": "remainder", "divide": "div",
    "subtract": "sub", "multiply": "mul", "negative": "neg", "absolute": "abs",
    "greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne", "clip": "clamp",
    "pos": "positive", "concat": "cat", "expit": "sigmoid", "sgn": "sign", "fix": "trunc", "gammaln": "lgamma",
    "arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2",
    "arcsinh": "asinh", "arccosh": "acosh", "arctanh": "atanh",
}  # fmt: skip
_BINARY = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_CASTS = {
    "bool": torch.bool, "byte": torch.uint8, "short": torch.int16, "int": torch.int32, "long": torch.int64,
    "half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32, "double": torch.float64,
}  # fmt: skip
_FILLS = ("new_ones", "new_zeros", "new_full", "ones_like", "zeros_like", "full_like")
_METADATA = ("size", "dim", "numel", "is_floating_point")


Recorded = tuple[str, tuple[Tensor, ...]]  # the program, and the tensors that it loads from


def record(mask_mod: Callable[..., Any]) -> Recorded:
    recorder = _Recorder("mask_mod")
    result = recorder.run(mask_mod, [])
    if result.dtype != torch.bool:
        raise TypeError(f"A mask_mod must return a boolean, got {result.dtype}.")
    return recorder.finish(result, torch.bool)


def record_score(score_mod: Callable[..., Any], dtype: torch.dtype) -> Recorded:
    """For scores of this dtype. The tensors keep their gradients."""
    if not callable(score_mod):
        raise TypeError(f"score_mod is a function f(score, b, h, q_idx, kv_idx), got {type(score_mod).__name__}.")
    recorder = _Recorder("score_mod")
    result = recorder.run(score_mod, [recorder.emit("score", dtype)])
    if result.dtype == torch.bool:
        raise TypeError("A score_mod must return a score, got a boolean. For a mask, use layers.mask_from_fn.")
    return recorder.finish(result, dtype)


@at_trace_time
def _name(func: Any) -> str:
    return func.__name__


@at_trace_time
def _attribute_name(get: Any) -> str:
    return get.__self__.__name__


class _Recorder(TorchFunctionMode):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind, self.arrays = kind, Arrays(self)
        # Dynamo may bypass a TorchFunctionMode. A result made that way keeps this odd shape, which `untouched` refuses.
        self.shape = (1,) * 7 if torch.compiler.is_dynamo_compiling() else ()
        self.lines: list[str] = []
        self.values: list[Tensor] = []  # a stand-in for each line's result
        self.tables: list[Tensor] = []
        self.partial: list[tuple[Tensor, Tensor, list[Any]]] = []  # table[b], waiting for its other indices

    def run(self, f: Callable[..., Any], first: list[Tensor]) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            show_unary_operators_to_modes()
        indices = [self.emit(name, torch.int64) for name in "bhqk"]
        with self:
            result = f(*first, *indices)
        return self.value(result)

    def finish(self, result: Tensor, dtype: torch.dtype) -> Recorded:
        self.emit("cast", dtype, self.number(result))
        return "[" + ",".join(self.lines) + "]", tuple(self.tables)

    def emit(self, op: str, dtype: torch.dtype, *operands: Any) -> Tensor:
        fields = [f'"{op}"', '"' + str(dtype)[len("torch.") :] + '"'] + [str(x) for x in operands]
        self.lines.append("[" + ",".join(fields) + "]")
        self.values.append(torch.ones(self.shape, dtype=dtype, device="cpu"))
        return self.values[-1]

    def number(self, x: Any) -> int:
        for number, value in enumerate(self.values):
            if isinstance(x, Tensor) and x is value:
                return number
        return -1

    def pending(self, x: Any) -> tuple[Any, list[Any]]:
        for stand_in, table, indices in self.partial:
            if isinstance(x, Tensor) and x is stand_in:
                return table, indices
        return x, []

    def depends_on_indices(self, x: Any) -> bool:
        if isinstance(x, (tuple, list)):
            return any([self.depends_on_indices(item) for item in x])
        return self.number(x) >= 0 or len(self.pending(x)[1]) > 0 or self.arrays.find(x) is not None

    def constant(self, x: bool | int | float, dtype: torch.dtype) -> Tensor:
        if is_symbolic(x):
            return self.load(torch.full((1,), x, dtype=dtype), [0])
        x = bool(x) if dtype == torch.bool else float(x) if dtype.is_floating_point else int(x)
        spelt = {"True": "true", "False": "false", "inf": "Infinity", "-inf": "-Infinity", "nan": "NaN"}
        return self.emit("const", dtype, spelt.get(str(x), str(x)))

    def value(self, x: Any) -> Tensor:
        """x as the result of a line."""
        if self.number(x) >= 0:
            return x
        if self.depends_on_indices(x) and isinstance(x, Tensor) and x.numel() == 1:
            return self.arrays.elements(x)[0]
        if isinstance(x, (bool, int, float)):
            return self.constant(x, torch.full((), x).dtype)
        if isinstance(x, Tensor) and not self.depends_on_indices(x) and x.numel() == 1:
            return self.load(self.untouched(x).reshape(1), [0])
        got = f"a tensor of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        # Not a TypeError: torch would turn that into NotImplemented, and Python would then take `x == y` as False.
        raise ValueError(f"A {self.kind} works on single numbers, but met {got}. Index every dimension, as in x[b, q].")

    def untouched(self, x: Tensor) -> Tensor:
        if self.shape and (tuple(x.shape[: len(self.shape)]) == self.shape or x.is_meta):
            raise NotImplementedError(
                f"torch.compile hid an operation of this {self.kind}. Record it outside, or use parallel.jit."
            )
        return x

    def cast(self, x: Any, dtype: torch.dtype) -> int:
        x = self.constant(x, dtype) if isinstance(x, (bool, int, float)) else self.value(x)
        return self.number(x if x.dtype == dtype else self.emit("cast", dtype, self.number(x)))

    def load(self, table: Tensor, indices: list[Any]) -> Tensor:
        if len(indices) < table.dim():
            stand_in = stand_in_for(table.shape[len(indices) :], table.dtype)
            self.partial.append((stand_in, table, indices))
            return stand_in
        if len(indices) > table.dim():
            raise IndexError(f"A {self.kind} gave {len(indices)} indices to a tensor of shape {tuple(table.shape)}.")
        self.tables.append(self.untouched(table) if self.kind == "score_mod" else self.untouched(table).detach())
        return self.emit("load", table.dtype, len(self.tables) - 1, *[self.cast(i, torch.int64) for i in indices])

    def apply(self, op: str, *operands: Any) -> Tensor:
        values = [x if isinstance(x, (bool, int, float)) else self.value(x) for x in operands]
        # Let torch decide the types, on the stand-ins.
        samples = [x if isinstance(x, Tensor) else torch.full((), 1.0 if isinstance(x, float) else x) for x in values]
        condition = [self.cast(values[0], torch.bool)] if op == "where" else []
        values, samples = values[len(condition) :], samples[len(condition) :]
        shared = samples[0].dtype if len(samples) == 1 else (samples[0] * samples[1]).dtype
        if len(samples) == 2 and (shared.is_floating_point or op not in _COMPARISONS):
            # A Python number does not widen a tensor of its kind, and neither does a 0-d tensor beside a 1-d one.
            a, b = [x[None] if isinstance(y, Tensor) else x for x, y in zip(samples, values, strict=True)]
            shared = (a * b).dtype
        dtype = shared if condition else OPS[op](*[x.to(shared) for x in samples]).dtype
        return self.emit(
            op, dtype, *condition, *[self.cast(x, shared if op in _COMPARISONS else dtype) for x in values]
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        full_name = _name(func)
        if full_name in _METADATA or not self.depends_on_indices([*args, *kwargs.values()]):
            return func(*args, **kwargs)
        if full_name == "__get__":
            return self.attribute(func, args[0])
        if full_name in ("__bool__", "__index__", "__int__", "__float__", "item", "tolist"):
            raise TypeError(
                f"A {self.kind} cannot branch on an index or turn it into a Python number. Use & | ~ and torch.where "
                "in place of `and`, `or`, `not` and `if`, and index tensors rather than lists."
            )
        args = [x.item() if isinstance(x, np.generic) else x for x in args]
        name = full_name.strip("_").removeprefix("special_")
        in_place = full_name.endswith("_") and not full_name.endswith("__")
        if name[1:] in _BINARY and name[0] in "ri" and full_name != "rsub":  # __rsub__, __iand__
            name, args, in_place = name[1:], (args[::-1] if name[0] == "r" else args), name[0] == "i"
        elif name == "rmatmul":
            name, args = "matmul", args[::-1]
        result = self.call(_SYNONYMS.get(name, name), func, list(args), kwargs)
        if in_place and self.arrays.shape(result):
            raise NotImplementedError(f"A {self.kind} cannot change an array in place. Write x = x + y for x += y.")
        return self.assign(args[0], result) if in_place and self.number(args[0]) >= 0 else result

    def attribute(self, get: Any, x: Tensor) -> Any:
        """Such as x.shape or x.T. A tensor that is read off a stand-in would pass for a table of ones."""
        found = get(x)
        if not isinstance(found, Tensor) or found is x:
            return found
        return self.call(_attribute_name(get), get, [x], {})

    def assign(self, x: Tensor, result: Tensor) -> Tensor:
        """Make the stand-in x mean `result` from here on."""
        old, new = self.number(x), self.cast(result, x.dtype)
        self.values[old], self.values[new] = self.values[new], x
        return x

    def search(self, table: Tensor, x: Tensor, right: bool) -> Tensor:
        """searchsorted, as an unrolled binary search."""
        if self.depends_on_indices(table) or table.dim() != 1:
            raise TypeError(f"In a {self.kind}, searchsorted and bucketize take boundaries of one dimension.")
        count, size = self.constant(0, torch.int64), len(table)
        for bit in reversed(range(size.bit_length())):
            more = self.apply("add", count, 1 << bit)
            passed = self.apply("le" if right else "lt", self.load(table, [self.apply("sub", more, 1)]), x)
            count = self.apply("where", self.apply("bitwise_and", passed, self.apply("le", more, size)), more, count)
        return count

    def bounded(self, op: str, x: Tensor, bound: Any) -> Tensor:
        """One side of a clamp. At a tie its gradient all goes to x, where that of "maximum" is shared."""
        if self.kind == "mask_mod" or not x.is_floating_point():
            return self.apply(op, x, bound)
        return self.apply("where", self.apply("lt" if op == "maximum" else "gt", x, bound), bound, x)

    def by_name(self, name: str, *args: Any) -> Tensor:
        return self.call(name, torch.where, list(args), {})  # of these, only "where" looks at the function

    def call(self, name: str, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
        if composes(name, *kwargs):
            return COMPOSITES[name](self.by_name, *args, **kwargs)
        if name in ("T", "numpy_T", "mT"):  # Dynamo 2.14 turns the first into the second
            dims = list(range(len(self.arrays.shape(args[0]))))
            name, args = "permute", [args[0], tuple(dims[:-2] + dims[-2:][::-1] if name == "mT" else dims[::-1])]
        result = self.arrays.call(name, args, kwargs)
        if result is not None:
            return result
        if name in ("searchsorted", "bucketize", "new_tensor", "to", "type_as") or name.startswith("new_"):
            mapped = [name != "searchsorted" and not name.startswith("new_"), name == "searchsorted"]
        else:
            mapped = [name != "getitem"] * len(args)
        mapped += [False] * len(args)
        if not any([chosen and len(self.arrays.shape(x)) > 0 for chosen, x in zip(mapped, args, strict=False)]):
            return self.on_numbers(name, func, args, kwargs)

        def one(numbers: list[Any]) -> Tensor:
            return self.on_numbers(name, func, [x if mapped[i] else args[i] for i, x in enumerate(numbers)], kwargs)

        return self.arrays.each(one, [x if mapped[i] else 0 for i, x in enumerate(args)])

    def on_numbers(self, name: str, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
        kwargs = {key: x for key, x in kwargs.items() if not (key == "inplace" and x is False)}
        if name in ("add", "sub") and "alpha" in kwargs:
            args = [args[0], self.apply("mul", args[1], kwargs.pop("alpha"))]
        if name == "round" and "decimals" in kwargs:
            power = 10.0 ** kwargs["decimals"]
            return self.apply("true_divide", self.apply("round", self.apply("mul", args[0], power)), power)
        if decomposes(name, *kwargs) and (name not in ("max", "min") or isinstance(args[1], Tensor)):
            return DECOMPOSITIONS[name](self.apply, *args, **kwargs)
        if name in ("searchsorted", "bucketize") and "sorter" not in kwargs:
            table, x = args if name == "searchsorted" else args[::-1]
            return self.search(table, x, kwargs.get("right", False) or kwargs.get("side") == "right")
        if name == "new_tensor":
            return func(*args, **kwargs)
        if name in _FILLS:
            fill, sample = (
                kwargs.get("fill_value", args[-1]) if "full" in name else int("ones" in name),
                func(*args, **kwargs),
            )
            return sample if "new" in name and sample.dim() else self.constant(fill, sample.dtype)
        if name in _CASTS or name in ("to", "type", "type_as", "clone", "detach", "contiguous"):
            named = [x if isinstance(x, torch.dtype) else getattr(x, "dtype", None) for x in [*args, *kwargs.values()]]
            dtype = _CASTS.get(name, [x for x in named if x is not None][-1])
            op = "detach" if name == "detach" and self.kind == "score_mod" else "cast"
            return self.emit(op, dtype, self.number(self.value(args[0])))
        if name in ("clamp", "clamp_min", "clamp_max"):
            x, bounds = args[0], [None] * (name == "clamp_max") + args[1:] + [None, None]
            for op, bound in (("maximum", kwargs.get("min", bounds[0])), ("minimum", kwargs.get("max", bounds[1]))):
                x = x if bound is None else self.bounded(op, x, bound)
            return x
        if name == "div":
            mode = kwargs.get("rounding_mode")
            if mode == "trunc":
                args[0] = self.apply("sub", args[0], self.apply("fmod", *args))
            return self.apply("true_divide" if mode is None else "floor_divide", *args)
        if name.startswith("logical_"):
            name, args = name.replace("logical", "bitwise"), [self.apply("ne", x, 0) for x in args]
        elif name == "where" and func is not torch.where:  # x.where(condition, other)
            args = [args[1], args[0], args[2]]
        if name not in OPS or kwargs:
            raise NotImplementedError(
                f"Attention cannot record {name}({', '.join(kwargs)}). A {self.kind} may use arithmetic, comparisons, "
                "logic, the common elementwise functions, casts, searchsorted, indexing, embeddings, and the sums, "
                "extremes, norms and linear maps of small arrays. Compute anything else outside, as a table."
            )
        return self.apply(name, *args)
