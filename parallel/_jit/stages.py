"""A function between its trace and its executable."""

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import torch
from torch import fx

from layers._core import collecting_rarely
from parallel._jit.backend.memory import Target, peak_bytes
from parallel._jit.backend.pieces import extract, pieces
from parallel._jit.ir import graphs
from parallel._jit.ir.listing import listing, sections
from parallel._jit.loops.summation import summations
from parallel._jit.passes.adapted_gates import fuse_adapted_gates
from parallel._jit.passes.fusions import explain_fusions
from parallel._jit.passes.offload import pinned_bytes

F = TypeVar("F")


class Traced(Generic[F]):
    """What `jit(f).trace(...)` returns. Nothing has been compiled, and no tensor's values have been read."""

    def __init__(self, graph: fx.Graph, inductor: bool, compile: Callable[[], F], blocks: int = 0) -> None:
        self._graph, self._inductor, self._compile, self._blocks = graph, inductor, compile, blocks

    @property
    def graph(self) -> str:
        """The operations in the order in which they run, as text, and then each kind of block and loop."""
        return listing(self._graph)

    @collecting_rarely()
    def peak_bytes(self, *, device: str | torch.device | None = None, fused: bool | None = None) -> int:
        """An estimate of the most memory that a call holds beside its inputs.

        Args:
            device: the kind to estimate for; by default that of the inputs, which may be "meta" if this is given.
            fused: whether Inductor fuses operations; by default, as `jit` was told. False is a quick upper bound.
        """
        inputs = [graphs.layout(node).device for node in graphs.placeholders(self._graph)]
        gpu = any(each.type == "cuda" for each in (inputs if device is None else [torch.device(device)]))
        return peak_bytes(self._graph, Target(self._inductor if fused is None else fused, gpu))

    def host_bytes(self) -> int:
        """The pinned memory that a call takes on the host, where its blocks offload."""
        return pinned_bytes(self._graph)

    def fusions(self) -> list[str]:
        """For each gated MLP's activation, whether compiling fuses it into its matrix products, or why not."""
        whole = [self._graph, *(loop.graph for loop in summations(self._graph))]
        return [
            f"{title}, {line}"
            for title, graph, _ in sections(self._graph)
            for piece in pieces(graph, region=graph not in whole)
            for line in _fusions(extract(piece.nodes)[0])
        ]

    def compile(self) -> F:
        """The jitted function, which now has the executable for these inputs."""
        return self._compile()


def _fusions(piece: fx.Graph) -> Iterator[str]:
    fuse_adapted_gates(piece)
    return explain_fusions(piece)
