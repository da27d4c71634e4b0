"""Loops: a step's graph, with all work taken out that need not be done at every step, and the code that runs it."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, fx
from torch.fx import Node

from layers._torch.tracing import Layout
from layers._transforms.flat import Tensors, cut
from layers._transforms.loop import accumulator
from parallel._jit import graphs
from parallel._jit.calls import Opaque
from parallel._jit.graphs import Copier, aten, source
from parallel._torch.tracing import tags

Run = Callable[..., Tensors]

_LONGEST_BLOCK = 128  # steps
_PRODUCT_ROWS = 512  # a matrix product over this many rows runs at full speed, and its operands still fit a cache


def varying(graph: fx.Graph, inputs: Iterable[Node]) -> set[Node]:
    """The nodes that may differ between steps, if these inputs do."""
    return graphs.depending_on(graph, [*inputs, *filter(_draws, graph.nodes)])


def _draws(node: Node) -> bool:
    called = node.meta.get("region")
    return torch.Tag.nondeterministic_seeded in tags(node) or (
        called is not None and any(map(_draws, (called.step if isinstance(called, LoopCall) else called).graph.nodes))
    )


class Step:
    """A step, given as nodes of a graph. Its loop takes (*carry, *rows, *constants) and gives (*carry, *stacks, *sums).

    Args:
        stacks: the values to keep of every step, each with the layout of its row.
        sums: the values to add up over the steps.
    """

    def __init__(
        self,
        graph: fx.Graph,
        carry: list[Node],
        rows: list[Node],
        constants: list[Node],
        new_carry: list[Node],
        stacks: Sequence[tuple[Node, Layout]],
        sums: list[Node],
    ) -> None:
        self.carry, self.rows = [graphs.layout(node) for node in carry], len(rows)
        self.stacks, self.sums = [layout for _, layout in stacks], [graphs.layout(node).dense() for node in sums]
        changing = varying(graph, [*carry, *rows])

        # A weight's gradient is a sum of products over few rows each. A block of steps makes them one product.
        slots = [*rows, *(node for node, _ in stacks)]
        self.buffers: list[Layout] = []  # hold the products' operands for one block
        self.products: list[tuple[int, int, int]] = []  # sums[i] += slots[j].T @ slots[k]
        self.block = _LONGEST_BLOCK
        terms: list[tuple[int, Node]] = []

        def slot(node: Node) -> int:
            layout = graphs.layout(node).dense()
            for i, (other, held) in enumerate(zip(slots, self._slot_layouts(rows), strict=True)):
                if other is node and held == layout:
                    return i
            slots.append(node)
            self.buffers.append(layout)
            return len(slots) - 1

        for i, total in enumerate(sums):
            for term in _terms(total):
                factors = _factors(graph, term, changing)
                if factors is None:
                    terms.append((i, term))
                else:
                    self.products.append((i, slot(factors[0]), slot(factors[1])))
                    self.block = min(self.block, _PRODUCT_ROWS // max(1, graphs.layout(factors[0]).shape[0]))
        self.added = sorted({i for i, _ in terms})  # these sums ride along with the carry

        # What depends on the constants alone is computed before the loop.
        stored = slots[len(rows) :]
        changing = varying(graph, [*carry, *rows])  # again, with the transposes that were added
        fixed = {
            node
            for node in graphs.depending_on(graph, constants) - changing
            if node.op == "call_function" and isinstance(node.meta.get("val"), Tensor) and not graphs.is_alias(node)
        }
        step = Copier({*fixed, *constants}.__contains__, carry)
        totals = {i: step.add_input(self._total(i)) for i in self.added}
        for node in rows:
            step.placeholder(node)
        homes = [step.add_input(layout) for layout in (*self.stacks, *self.buffers)]
        first = len(step.inputs)
        results = [*new_carry, *stored, *(term for _, term in terms)]
        for node in graphs.needed(graphs.operations(graph), results, fixed):
            step.copy(node)
        self.graph = step.finish(results)
        self.before = graphs.rewired(graph, constants, step.inputs[first:], checks=False)

        new, values, parts = cut(graphs.outputs(self.graph), len(carry), len(stored))
        for (i, _), part in zip(terms, parts, strict=True):
            totals[i] = graphs.append(self.graph, aten.add.Tensor, totals[i], part)
        for home, value in zip(homes, values, strict=True):
            graphs.append(self.graph, aten.copy_.default, home, value)
        self.graph.output_node().args = ((*new, *totals.values()),)
        graphs.own_results(self.graph, len(new) + len(totals))  # the next step expects them dense
        self.calls: dict[tuple[int, bool], LoopCall] = {}
        self.linked: tuple[Run, Run] | None = None

    def looped(self, length: int, reverse: bool, tensors: Tensors) -> list[Tensor]:
        """Record the loop in the graph that is being traced."""
        if (length, reverse) not in self.calls:
            self.calls[length, reverse] = LoopCall(self, length, reverse)
        return self.calls[length, reverse](tensors)

    def _slot_layouts(self, rows: list[Node]) -> list[Layout]:
        return [*map(graphs.layout, rows), *self.stacks, *self.buffers]

    def _total(self, i: int) -> Layout:
        return self.sums[i]._replace(dtype=accumulator(self.sums[i].dtype))

    def run(self, length: int, reverse: bool, *tensors: Tensor) -> Tensors:
        assert self.linked is not None
        before, step = self.linked
        carry, rows, constants = cut(tensors, len(self.carry), self.rows)
        constants = before(*constants)
        stacks = [layout.stacked(length).empty() for layout in self.stacks]
        buffers = [layout.stacked(min(self.block, length)).empty() for layout in self.buffers]
        totals = [self._total(i).empty().zero_() for i in range(len(self.sums))]
        state: Tensors = [*carry, *(torch.zeros_like(totals[i]) for i in self.added)]
        count, order = len(carry), -1 if reverse else 1
        for start in range(0, length, self.block)[::order]:
            size = min(self.block, length - start)
            slots = [*(x[start : start + size] for x in (*rows, *stacks)), *(x[:size] for x in buffers)]
            for row in list(zip(*(x.unbind() for x in slots), strict=True))[::order] if slots else [()] * size:
                state = step(*state, *row, *constants)
            for i, j, k in self.products:
                totals[i] += slots[j].flatten(0, 1).T @ slots[k].flatten(0, 1)
        for i, added in zip(self.added, state[count:], strict=True):
            totals[i] += added
        return [*state[:count], *stacks, *(x.to(layout.dtype) for x, layout in zip(totals, self.sums, strict=True))]


def _terms(node: Node) -> Iterator[Node]:
    """What a node is the sum of."""
    is_sum = node.target is aten.add.Tensor and not node.kwargs and len(node.users) == 1
    terms = [x for x in node.args if isinstance(x, Node)] if is_sum else []
    if [graphs.layout(x).shape for x in terms] == [graphs.layout(node).shape] * 2:
        for term in terms:
            yield from _terms(term)
    else:
        yield node


def _is_transpose(node: Node) -> bool:
    swaps = (aten.t.default, ()), (aten.permute.default, ([1, 0],)), (aten.transpose.int, (0, 1))
    return (node.target, node.args[1:]) in swaps and len(graphs.layout(node).shape) == 2


def _factors(graph: fx.Graph, node: Node, changing: set[Node]) -> tuple[Node, Node] | None:
    """a and b, if the node is a.T @ b over few rows."""
    flipped, device = False, graphs.layout(node).device
    while len(node.users) == 1 and (_is_transpose(node) or node.target is aten._to_copy.default):
        node, flipped = source(node), flipped != _is_transpose(node)
    if node.target is not aten.mm.default or len(node.users) > 1 or graphs.layout(node).device != device:
        return None
    left, right = node.args
    assert isinstance(left, Node) and isinstance(right, Node)
    if not {left, right} <= changing or 2 * graphs.layout(right).shape[0] > _PRODUCT_ROWS:
        return None
    left = source(left) if _is_transpose(left) else graphs.append(graph, aten.t.default, left)
    return (right, left) if flipped else (left, right)


class LoopCall(Opaque):
    def __init__(self, step: Step, length: int, reverse: bool) -> None:
        super().__init__([*step.carry, *(layout.stacked(length) for layout in step.stacks), *step.sums])
        self.step, self.length, self.reverse = step, length, reverse

    def link(self, build: Callable[[fx.Graph], Run]) -> Run:
        """Loops of any length share their step's executable."""
        if self.step.linked is None:
            self.step.linked = build(self.step.before), build(self.step.graph)
        return functools.partial(self.step.run, self.length, self.reverse)
