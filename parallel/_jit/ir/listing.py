"""Graphs as text for people."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch.fx import Node

from parallel._jit.ir import graphs
from parallel._jit.ir.calls import REGION, Opaque
from parallel._jit.loops.step import LoopCall
from parallel._jit.loops.summation import Summation


class Text(str):
    """It shows without quotes, in a notebook and among a call's arguments."""

    __repr__ = str.__str__


def lines(nodes: Sequence[Node], name_of: Callable[[Opaque], str] = lambda _: "region") -> list[str]:
    """One for each node, in the form `x2: float32 [4, 4] = mm(x0, x1)`."""
    names = {node: Text(f"x{number}") for number, node in enumerate(nodes)}

    def line(node: Node) -> str:
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), names.__getitem__)
        if node.op == "output":
            return f"    return {', '.join(args[0])}"
        name = getattr(node.target, "__name__", "").partition(".")[0]
        if node.target is REGION:
            name, args = name_of(node.meta["region"]), args[0]
        operands = ", ".join([*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())])
        value = {"placeholder": "an input", "get_attr": "a constant"}.get(node.op, f"{name}({operands})")
        types = ", ".join(f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)}" for x in graphs.values(node))
        return f"    {names[node]}: {types} = {value}" if types else f"    {value}"

    return list(map(line, nodes))


def listing(graph: fx.Graph) -> Text:
    return Text("\n\n".join("\n".join([f"{title}:", *text]) for title, _, text in sections(graph)))


def sections(graph: fx.Graph) -> list[tuple[str, fx.Graph, list[str]]]:
    """The graph, and then each kind of block and loop that it calls, once. Each has a title and its lines."""
    parts, names = [("function", graph)], dict[int, str]()

    def name_of(called: Opaque) -> str:
        if called.number not in names:
            kind = "loop" if isinstance(called, LoopCall | Summation) else "block"
            name = names[called.number] = f"{kind}{len(names)}"
            if isinstance(called, Summation):
                parts.append((f"{name}, each of its {called.length} parts", called.graph))
            elif isinstance(called, LoopCall):
                parts.append((f"{name}, once before its {called.length} steps", called.step.before))
                parts.append((f"{name}, each step", called.step.graph))
            else:
                parts.append((name, called.graph))  # type: ignore[attr-defined]
        return names[called.number]

    # `parts` grows as it is read.
    return [(title, part, lines(list(part.nodes), name_of)) for title, part in parts]
