"""A predicate (see `layers._masks.predicate`) as Triton functions.

What depends on the query alone, or the key alone, is split off and computed once for each token. That takes most table
look-ups out of the kernels' inner loops, where their chains of dependent loads would stall the tensor cores.

Integers mean int64, which a GPU emulates slowly. So each carries bounds, and is held in int32 where those prove that
nothing changes. Floats are held in float32 or float64 and rounded to their own dtype after each operation.
"""

import functools
import hashlib
import itertools
import linecache
import operator
from collections.abc import Container
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from layers._attention.triton_kernels import arithmetic, special
from layers._masks.predicate import instructions

# Rows, heads and positions count things that are in memory: 2**29 tokens is far more than any mesh holds.
_INDEX_BOUNDS = (-(2**29), 2**29)

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_BITWISE = {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_COMMON = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in {"add": "+", "sub": "-", "mul": "*", **_COMPARISONS}.items()},
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "sign": "({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
}
_INTEGER = {
    **_COMMON,
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _BITWISE.items()},
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), "{0}"),
    "minimum": "tl.minimum({0}, {1})",
    "maximum": "tl.maximum({0}, {1})",
    "floor_divide": "floor_divide({0}, {1})",
    "remainder": "remainder({0}, {1})",
    "fmod": "{0} % {1}",
    "bitwise_not": "{0} ^ -1",
    "bitwise_left_shift": "shift_left({0}, {1})",
    "bitwise_right_shift": "shift_right({0}, {1})",
}
_FLOAT = {
    **_COMMON,
    **{name: f"tl.{name}({{0}})" for name in ("floor", "ceil", "log", "log2", "sin", "cos", "erf")},
    "trunc": "tl.where({0} < 0, tl.ceil({0}), tl.floor({0}))",
    "round": "round_to_even({0})",
    "true_divide": "tl.div_rn({0}, {1})",
    "sqrt": "tl.sqrt_rn({0})",
    **{name: special.CALLS[name] for name in ("log1p", "expm1")},
}
# Triton's float32 forms of these are approximate, and a mask would differ from torch's where a comparison is close.
_FLOAT64 = {
    **_FLOAT,
    **{name: f"tl.{name}({{0}})" for name in ("sqrt", "exp", "exp2")},
    "true_divide": "{0} / {1}",
    "floor_divide": "float_floor_divide({0}, {1})",
    "remainder": "remainder({0}, {1})",
    "fmod": "{0} % {1}",
    "pow": "float_power({0}, {1})",
    "tanh": "tanh({0})",
    "sigmoid": "1 / (1 + tl.exp(-{0}))",
    **special.CALLS,
}
# For what a score flows through, where no last bit decides anything.
_QUICK = {**{name: _FLOAT64[name] for name in ("exp", "exp2", "true_divide", "sigmoid")}, "tanh": "tanh32({0})"}
_QUICK |= special.CALLS

Bounds = tuple[int, int]


class _Value(NamedTuple):
    name: str
    dtype: torch.dtype  # what it means
    held: str  # the Triton type that holds it
    bounds: Bounds = (0, 1)  # of an integer
    constant: float | None = None

    def to(self, held: str) -> str:
        return self.name if held == self.held else f"{self.name}.to(tl.{held})"


def _limits(dtype: torch.dtype) -> Bounds:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _within(inner: Bounds, outer: Bounds) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _integer_type(*bounds: Bounds) -> str:
    return "int32" if all(_within(each, _limits(torch.int32)) for each in bounds) else "int64"


def _float_type(dtype: torch.dtype) -> str:
    return "float64" if dtype == torch.float64 else "float32"


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _bounds(op: str, *operands: Bounds) -> Bounds:
    """Of the exact result of an integer operation, before it wraps."""
    if op in ("add", "sub", "mul", "neg", "minimum", "maximum"):  # these take their extremes at the corners
        function: Any = {"minimum": min, "maximum": max}.get(op) or getattr(operator, op)
        corners = [function(*corner) for corner in itertools.product(*operands)]
        return min(corners), max(corners)
    a, b = operands[0], operands[-1]
    size_a, size_b = max(map(abs, a)), max(map(abs, b))
    if op in _COMPARISONS or op == "sign":
        return -1, 1
    if op in ("remainder", "fmod"):
        return -size_b, size_b
    if op in _BITWISE or op == "bitwise_not":
        power = 1 << max((x if x >= 0 else ~x).bit_length() for x in (*a, *b))
        return -power, power - 1
    if op == "bitwise_left_shift":
        size_a <<= min(size_b, 64)
    elif op == "pow":
        size_a = max(size_a, 1) ** min(size_b, 64)
    return -size_a, size_a  # the rest move towards zero


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def assign(self, expression: str) -> str:
        self.lines.append(f"x{len(self.lines)} = {expression}")
        return f"x{len(self.lines) - 1}"

    def result(self, expression: str, dtype: torch.dtype, bounds: Bounds | None = None) -> _Value:
        """Convert to `dtype`, rounding or wrapping as torch would."""
        if dtype == torch.bool:
            return _Value(self.assign(f"({expression}) != 0"), dtype, "int1")
        if dtype.is_floating_point:
            held = _float_type(dtype)
            return _Value(self.assign(f"({expression}).to(tl.{_type_name(dtype)}).to(tl.{held})"), dtype, held)
        if bounds is None or not _within(bounds, _limits(dtype)):
            expression, bounds = f"({expression}).to(tl.{_type_name(dtype)})", _limits(dtype)
        held = _integer_type(bounds)
        return _Value(self.assign(f"({expression}).to(tl.{held})"), dtype, held, bounds)

    def constant(self, value: float, dtype: torch.dtype) -> _Value:
        value = torch.full((), value, dtype=dtype, device="cpu").item()
        if dtype.is_floating_point:
            held = _float_type(dtype)
            return _Value(self.assign(f"tl.full([], float('{value}'), tl.{held})"), dtype, held, constant=value)
        bounds = int(value), int(value)
        held = "int1" if dtype == torch.bool else _integer_type(bounds)
        return _Value(self.assign(f"tl.full([], {int(value)}, tl.{held})"), dtype, held, bounds, value)

    def load(self, number: int, indices: list[_Value], dtype: torch.dtype) -> _Value:
        def field(n: int) -> str:
            return f"((tables[{number}][{n}] - 3) // 2)"  # see `table_argument`

        terms = [f"tables[{number}][0] + (m // {field(1)}).to(tl.int64) * {field(2)}"]
        for n, at in enumerate(indices):
            terms.append(f"index({at.to(_integer_type(at.bounds))}, {field(3 + 2 * n)}) * {field(4 + 2 * n)}")
        return self.result(f"tl.load({' + '.join(terms)})", dtype)

    def where(self, condition: _Value, a: _Value, b: _Value) -> _Value:
        bounds = min(a.bounds[0], b.bounds[0]), max(a.bounds[1], b.bounds[1])
        held = a.held if a.held == b.held else "int64"
        return self.result(f"tl.where({condition.name}, {a.to(held)}, {b.to(held)})", a.dtype, bounds)

    def on_floats(self, op: str, operands: list[_Value], dtype: torch.dtype) -> _Value:
        if op == "pow" and operands[1].constant in (1, 2, 3):  # torch multiplies these out, exactly
            return self.result(" * ".join([operands[0].name] * int(operands[1].constant or 0)), dtype)
        held = _float_type(operands[0].dtype) if op in _FLOAT else "float64"
        template = _FLOAT[op] if held == "float32" else _FLOAT64[op]
        return self.result(template.format(*(x.to(held) for x in operands)), dtype)

    def on_integers(self, op: str, operands: list[_Value], dtype: torch.dtype) -> _Value:
        if dtype == torch.bool and op in _BITWISE:
            return _Value(self.assign(_INTEGER[op].format(*(x.name for x in operands))), dtype, "int1")
        if dtype == torch.bool and op == "bitwise_not":
            return _Value(self.assign(f"{operands[0].name} == 0"), dtype, "int1")
        bounds = _bounds(op, *(x.bounds for x in operands))
        held = _integer_type(bounds, *(x.bounds for x in operands))
        template, (least, most) = _INTEGER.get(op, ""), operands[-1].bounds
        if op == "pow":
            template = f"integer_power({{0}}, {{1}}, {max(most.bit_length(), 1)})"
        elif op in ("floor_divide", "remainder") and least == most > 0 and most.bit_count() == 1:
            template = f"{{0}} >> {most.bit_length() - 1}" if op == "floor_divide" else f"{{0}} & {most - 1}"
        return self.result(template.format(*(x.to(held) for x in operands)), dtype, bounds)

    def operation(self, op: str, operands: list[_Value], dtype: torch.dtype) -> _Value:
        if op == "where":
            return self.where(*operands)
        if op in ("cast", "detach"):
            (x,) = operands
            return self.result(x.name, dtype, None if x.dtype.is_floating_point else x.bounds)
        if dtype.is_floating_point:
            operands = [x if x.dtype == dtype else self.result(x.name, dtype) for x in operands]
        apply = self.on_floats if operands[0].dtype.is_floating_point else self.on_integers
        return apply(op, operands, dtype)


class Predicate(NamedTuple):
    """Triton functions. The first two give tuples of int32 words, which the third turns into the mask."""

    of_query: Any  # (b, h, q, m, tables)
    of_key: Any  # (b, h, k, m, tables)
    of_pair: Any  # (b, h, query words, key words, m, tables)
    query_words: int
    key_words: int
    gathers: bool  # whether `of_pair` reads a table at indices that come from the words


def translate(program: str, quick: Container[int] = ()) -> tuple[list[_Value], list[list[str]]]:
    """Each instruction's value, and the lines that compute it."""
    values: list[_Value] = []
    writer, code = _Writer(), []
    for number, (op, dtype_name, *operands) in enumerate(instructions(program)):
        dtype, start = getattr(torch, dtype_name), len(writer.lines)
        if op in ("b", "h", "q", "k"):
            values.append(writer.result(op, dtype, _INDEX_BOUNDS))
        elif op == "score":
            values.append(writer.result(op, dtype))
        elif op == "learned":
            values.append(writer.result(f"tl.load(Learned + {values[operands[0]].name})", dtype))
        elif op in _QUICK and number in quick and dtype != torch.float64:
            values.append(writer.result(_QUICK[op].format(*(values[i].name for i in operands)), dtype))
        elif op == "const":
            values.append(writer.constant(operands[0], dtype))
        elif op == "load":
            values.append(writer.load(operands[0], [values[i] for i in operands[1:]], dtype))
        else:
            values.append(writer.operation(op, [values[i] for i in operands], dtype))
        code.append(writer.lines[start:])
    return values, code


def _sides(program: str) -> tuple[list[set[str]], list[int]]:
    """Which of "q" and "k" each instruction depends on, and the instructions that the pair's function reads."""
    sides: list[set[str]] = []
    read = {len(instructions(program)) - 1}
    for op, _, *operands in instructions(program):
        operands = [] if op == "const" else operands[1:] if op == "load" else operands
        sides.append(({op} & {"q", "k"}).union(*(sides[i] for i in operands)))
        if len(sides[-1]) == 2:
            read.update(operands)
    return sides, sorted(read)


def _as_words(x: _Value, tuple_name: str, first: int) -> tuple[list[str], str]:
    """Expressions for the words of `x`, and one that puts it back together from a tuple."""
    low, high = f"{tuple_name}[{first}]", f"{tuple_name}[{first + 1}]"
    if x.held == "int1":
        return [x.to("int32")], f"{low} != 0"
    if x.held.endswith("32"):
        return [f"{x.name}.to(tl.int32, bitcast=True)"], f"{low}.to(tl.{x.held}, bitcast=True)"
    bits = f"{x.name}.to(tl.int64, bitcast=True)"
    joined = f"({low}.to(tl.uint32, bitcast=True).to(tl.int64) | ({high}.to(tl.int64) << 32))"
    return [f"{bits}.to(tl.int32)", f"({bits} >> 32).to(tl.int32)"], f"{joined}.to(tl.{x.held}, bitcast=True)"


def define(parameters: str, body: list[str]) -> Any:
    text = f"({parameters}):\n" + "".join(f"    {line}\n" for line in body)
    name = f"predicate_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    text, path = f"def {name}{text}", f"<funczoo {name}>"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)  # Triton reads the source back
    scope = {key: value for key, value in vars(arithmetic).items() if not key.startswith("__")}
    scope |= {"tl": tl, "libdevice": special.libdevice, "__name__": __name__}
    exec(compile(text, path, "exec"), scope)
    return triton.jit(scope[name])


@functools.cache
def generate(program: str) -> Predicate:
    (values, code), (sides, read) = translate(program), _sides(program)

    def lines(*wanted: set[str]) -> list[str]:
        return [line for each, side in zip(code, sides, strict=True) if side in wanted for line in each]

    functions, counts, unpacking = [], [], []
    for side in "qk":
        words: list[str] = []
        for x in (values[i] for i in read if sides[i] == {side}):
            more, joined = _as_words(x, f"{side}_words", len(words))
            words += more
            unpacking.append(f"{x.name} = {joined}")
        words = words or [side]
        functions.append(define(f"b, h, {side}, m, tables", [*lines(set(), {side}), f"return ({', '.join(words)},)"]))
        counts.append(len(words))
    body = [*unpacking, *lines(set(), {"q", "k"}), f"return {values[-1].name} != 0"]
    of_pair = define("b, h, q_words, k_words, m, tables", body)
    gathers = any(op == "load" and len(side) == 2 for (op, *_), side in zip(instructions(program), sides, strict=True))
    return Predicate(functions[0], functions[1], of_pair, counts[0], counts[1], gathers)


def table_argument(table: Tensor, share: int) -> tuple[Any, ...]:
    """(table, share, row stride, size, stride, size, stride ...), where `share` rows of the mask read each of its rows.

    Triton compiles anew when an integer in a tuple becomes 1 or a multiple of 16, so each n travels as 2n + 3.
    """
    if table.numel() == 0:
        raise ValueError(
            f"A mask_mod or score_mod reads a tensor of shape {list(table.shape[1:])}, which has no elements."
        )
    layout = itertools.chain.from_iterable(zip((share, *table.shape[1:]), table.stride(), strict=True))
    return table, *(2 * n + 3 for n in layout)
