"""Writing results into the memory of donated arguments."""

import warnings
from collections import defaultdict, deque
from collections.abc import Sequence

from torch import Tensor, fx

from parallel._jit import graphs


def donate(graph: fx.Graph, donated: Sequence[int]) -> None:
    """Store each result, in turn, into the next donated input of its shape and dtype, and return that input."""
    inputs, results = graphs.placeholders(graph), graphs.outputs(graph)
    free = defaultdict(deque)  # type: ignore[var-annotated]
    for i in donated:
        layout = graphs.layout(inputs[i])
        if 0 not in layout.strides:  # an expanded tensor has too little memory
            free[layout._replace(strides=())].append(inputs[i])
    homes = [queue.popleft() if (queue := free[graphs.layout(node)._replace(strides=())]) else None for node in results]
    overwritten = {home for home, node in zip(homes, results, strict=True) if home is not node}
    # A result that is an overwritten input, or a view of one, needs the old values.
    results = [graphs.dense_copy(graph, node) if graphs.base(node) in overwritten else node for node in results]
    for home, node in zip(homes, results, strict=True):
        if home is not None and home is not node:
            graphs.append(graph, graphs.aten.copy_.default, home, node)
    graph.output_node().args = (tuple(home or node for home, node in zip(homes, results, strict=True)),)
    if unused := len(donated) - sum(home is not None for home in homes):
        warnings.warn(f"{unused} donated tensors are not reused: no result has their shape and dtype.", stacklevel=4)


def check_unshared(tensors: Sequence[Tensor], donated: Sequence[int]) -> None:
    spans = defaultdict(list)
    for i, x in enumerate(tensors):
        if x.numel():
            spans[x.untyped_storage().data_ptr()].append(i)
    given = set(donated)
    for sharers in spans.values():
        if len(sharers) > 1 and given.intersection(sharers):
            ranges = sorted((*_extent(tensors[i]), i in given) for i in sharers)
            for n, (_, end, mine) in enumerate(ranges):
                if any(start < end and (mine or other) for start, _, other in ranges[n + 1 :]):
                    raise ValueError(
                        "A donated tensor shares its memory with another input, which the result would overwrite. "
                        "Clone one of them first."
                    )


def _extent(x: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()
