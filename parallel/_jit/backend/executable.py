"""Turn a traced graph into one callable: compiled pieces, regions and collectives, called in a fixed order."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

from torch import fx

from layers._core import Tensors, inductor, lean_inductor
from parallel._jit.backend.chaining import chain_attention_gradients
from parallel._jit.backend.check import Checker
from parallel._jit.backend.pieces import Piece, extract, pieces
from parallel._jit.backend.strides import keeping_layouts, may_change_strides, restrider
from parallel._jit.backend.warm_up import warming_up
from parallel._jit.ir import graphs
from parallel._jit.ir.calls import REGION
from parallel._jit.ir.graphs import Copier
from parallel._jit.loops.step import LoopCall
from parallel._jit.loops.summation import Summation
from parallel._jit.passes import run_passes
from parallel._jit.passes.bucketing import sums_in_place
from parallel._torch.collectives import ALL_GATHER, all_gather, reduce_scatter_in_place
from parallel._torch.tracing import has_cpp_compiler

Executable = Callable[..., Tensors]
_WarmUp = Callable[[fx.Graph], None]

_OUTSIDE, _IN_REGION, _IN_LOOP = "outside all blocks", "in a block or a remat", "in the body of a scan"

# By signature, for as long as an executable uses them. The buckets of a run share the optimizer's pieces.
_COMPILED: weakref.WeakValueDictionary[tuple[str, bool], Executable] = weakref.WeakValueDictionary()


class NoCompiler(RuntimeError):
    """Inductor needs a C++ compiler for code that runs on a CPU."""


def build(graph: fx.Graph, use_inductor: bool, check: bool = False) -> Executable:
    """`graph` is scheduled. Without Inductor the same operations run in the same order, on torch's own kernels."""
    checker = Checker() if check else None
    with warming_up() as warm_up:
        run = _build(graph, warm_up if use_inductor else None, checker, {}, _OUTSIDE, lean=False)
    return checker.whole(run) if checker else run


def _build(
    graph: fx.Graph,
    warm_up: _WarmUp | None,
    checker: Checker | None,
    built: dict[int, Executable],
    place: str,
    lean: bool,
) -> Executable:
    """Without `warm_up`, nothing goes to Inductor."""

    def part(inner: fx.Graph, lean: bool = lean) -> Executable:
        return _build(run_passes("order", inner), warm_up, checker, built, _IN_LOOP if lean else _IN_REGION, lean)

    graph = chain_attention_gradients(graph)
    compile = functools.partial(_compiled, lean=lean, warm_up=warm_up)
    outer = Copier(lambda _: False, graphs.placeholders(graph))
    work = [node for node in graph.nodes if node.op == "call_function"]
    for piece in pieces(graph, place != _OUTSIDE) if warm_up else [Piece(work, compiled=False)]:
        if piece.compiled:
            fused, reads, given = extract(piece.nodes)
            run = checker.piece(fused, compile, place) if checker else compile(fused)
            result = outer.graph.call_function(run, tuple(map(outer.copy, reads)))
            for i, node in enumerate(given):
                outer.copies[node] = outer.graph.call_function(operator.getitem, (result, i))
            continue
        for node in piece.nodes:
            copied = outer.copy(node)
            if node.target is ALL_GATHER:
                copied.target = all_gather
            elif sums_in_place(node):
                copied.target = reduce_scatter_in_place
            elif node.target is REGION:
                region = node.meta["region"]
                if region.number not in built:
                    if isinstance(region, Summation):  # its body is scheduled, and is cut as the function is
                        run = region.link(_build(region.graph, warm_up, checker, built, place, lean))
                    else:
                        run = region.link(part) if isinstance(region, LoopCall) else part(region.graph)
                    built[region.number] = _named(run, "region")
                copied.target, copied.args = built[region.number], tuple(copied.args[0])  # type: ignore[arg-type]
            elif may_change_strides(node):
                outer.copies[node] = outer.graph.call_function(restrider(graphs.layout(node)), (copied,))
    return graphs.as_module(outer.finish(graphs.outputs(graph))).forward


def _named(run: Executable, name: str) -> Executable:
    """fx calls a plain function by its name."""

    def call(*tensors: Any) -> Tensors:
        return run(*tensors)

    call.__name__ = call.__qualname__ = name
    return call


def _compiled(graph: fx.Graph, lean: bool, warm_up: Any) -> Executable:
    key = graphs.signature(graph), lean
    if (found := _COMPILED.get(key)) is None:
        inputs = [graphs.layout(node) for node in graphs.placeholders(graph)]
        if all(x.device.type == "cpu" for node in graph.nodes for x in graphs.values(node)):
            check_compiler()
        promised = [graphs.layout(node) for node in graphs.outputs(graph)]
        graph = run_passes("piece", graph)
        warm_up(graph)
        module = graphs.as_module(graph)
        found = _COMPILED[key] = keeping_layouts((lean_inductor if lean else inductor)(module, inputs), promised)
    return found


@functools.cache
def check_compiler() -> None:
    if not has_cpp_compiler():
        raise NoCompiler(
            "Compiling for the CPU needs a C++ compiler, and none was found. Install g++ or clang++ (or name one in "
            "$CXX), or run without compiling: --no-compile on the command line, or compile=False."
        )
