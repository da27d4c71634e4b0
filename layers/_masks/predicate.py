"""A mask that is no key interval, as a small program over (b, h, q, k).

The program is a JSON string, so it can be an operator's argument and part of a compilation's key. It is a list of
`[op, dtype, *operands]`; an operand is the number of an earlier instruction, and the last instruction is the result.

    ["b" | "h" | "q" | "k", "int64"]     row, head, and the global positions of query and key
    ["const", dtype, value]
    ["load", dtype, table, *indices]     one element; a negative index counts from the end, and the rest are clamped
    ["cast", dtype, x]
    [a name in OPS, dtype, *operands]    the operands already share one dtype (but for the condition of "where")

A `score_mod` is such a program too, with three more instructions:

    ["score", dtype]
    ["learned", dtype, index]            one element of the tensor that holds all that is differentiated
    ["detach", dtype, x]
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

OPS: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name)
    for group in (
        ("add", "sub", "mul", "true_divide", "floor_divide", "remainder", "fmod", "pow", "neg", "abs", "sign"),
        ("minimum", "maximum", "where", "eq", "ne", "lt", "le", "gt", "ge"),
        ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "bitwise_left_shift", "bitwise_right_shift"),
        ("floor", "ceil", "trunc", "round", "sqrt", "exp", "exp2", "log", "log2", "sin", "cos", "tanh", "sigmoid"),
        ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh", "hypot", "copysign", "log1p", "expm1"),
        ("erf", "erfc", "erfinv", "lgamma", "i0"),
    )
    for name in group
} | {"erfcx": torch.special.erfcx, "i1": torch.special.i1}


@functools.lru_cache(maxsize=256)
def instructions(program: str) -> list[list[Any]]:
    return json.loads(program)


def operands_of(line: list[Any]) -> list[int]:
    """The earlier instructions that this one reads."""
    return [] if line[0] == "const" else line[3:] if line[0] == "load" else line[2:]


def needed(lines: list[list[Any]]) -> list[int]:
    """The numbers of the instructions that the result depends on, in order."""
    live = {len(lines) - 1}
    for number, line in reversed(list(enumerate(lines))):
        if number in live:
            live.update(operands_of(line))
    return sorted(live)


def reads(program: str, index: str) -> bool:
    """Whether the result can depend on "b", "h", "q" or "k"."""
    return any(op == index for op, *_ in instructions(program))


def result_reads(program: str, index: str) -> bool:
    """`reads`, for a program as it was recorded, which lists all four."""
    lines = instructions(program)
    return any(lines[number][0] == index for number in needed(lines))


def indexed_by(program: str, tables: Sequence[Tensor], indices: str) -> list[int]:
    """The sizes of the tables' dimensions that are read at one of these indices itself, such as "qk"."""
    lines = instructions(program)
    loads = [lines[number][2:] for number in needed(lines) if lines[number][0] == "load"]
    return [tables[n].shape[dim] for n, *at in loads for dim, i in enumerate(at) if lines[i][0] in list(indices)]


def evaluate(
    program: str, tables: Sequence[Tensor], b: Tensor, h: Tensor, q: Tensor, k: Tensor,
    score: Any = None, learned: Any = None,
) -> Tensor:  # fmt: skip
    """Run the program on index tensors that broadcast against each other. The result broadcasts against them too.

    A score's program also takes the scores, and a function from indices to the elements of `learned`.
    """
    indices = {"b": b, "h": h, "q": q, "k": k}
    values: list[Tensor] = []
    for op, dtype_name, *operands in instructions(program):
        dtype = getattr(torch, dtype_name)
        if op in indices:
            value = indices[op].long()
        elif op == "const":
            value = torch.full((), operands[0], dtype=dtype, device=q.device)
        elif op == "load":
            table = tables[operands[0]]
            at = [values[i].long().clamp(-n, n - 1) for i, n in zip(operands[1:], table.shape, strict=True)]
            value = table[tuple(at)]
        elif op == "score":
            value = score
        elif op == "learned":
            value = learned(values[operands[0]])
        elif op == "detach":
            value = values[operands[0]].detach()
        elif op == "cast":
            value = values[operands[0]].to(dtype)
        else:
            value = OPS[op](*(values[i] for i in operands))
        values.append(value)
    return values[-1]
