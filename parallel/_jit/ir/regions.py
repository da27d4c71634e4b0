"""What `jit` offers `layers` while it traces: blocks and loops that compile once, with their backward passes."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from layers._core import (
    Batched,
    BatchedLoop,
    Build,
    Choice,
    Flat,
    Loop,
    Mix,
    Remat,
    Shortcut,
    Tensors,
    TensorSpec,
    cut,
    is_inexact,
    outside_transforms,
    replace,
    select,
    versions,
)
from parallel._jit.ir import graphs
from parallel._jit.ir.calls import Region, traced
from parallel._jit.ir.partition import Halves, partition, prune_cotangents
from parallel._jit.loops.gradient import LoopGradient
from parallel._jit.loops.step import Step
from parallel._jit.passes.cse import eliminate_common_subexpressions


class Compiler:
    """The regions of one trace. `layers` reaches it through `COMPILER`."""

    def __init__(self) -> None:
        self.cache: dict[Hashable, Any] = {}
        self.checks: dict[Hashable, Callable[[], None]] = {}  # to run on the host before every call
        self.offloads: float = 0
        self.reruns = False
        self.blocks = 0  # how many have followed the latest mix
        self._mix: Mix | None = None

    def follow(self, mix: Mix) -> None:
        self._mix, self.blocks, self.offloads = mix, 0, max(self.offloads, mix.host)
        self.reruns |= mix.rerun

    def policy_of_block(self, policy: Remat) -> Remat:
        if self._mix is None or policy != self._mix.policy:
            return policy
        self.blocks += 1
        return self._mix.rest if self._mix.rest and self.blocks > self._mix.first else policy

    def cached(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self.cache:
            mix, self._mix = self._mix, None  # a block within a region has the policy of its own context
            try:
                self.cache[key] = make()
            finally:
                self._mix = mix
        return self.cache[key]

    def result_builder(self, flat: Flat, tensors: Tensors, built: list[Build]) -> Build:
        return self.cached(("result", flat.key, tuple((x.shape, x.dtype) for x in tensors)), lambda: built[0])

    def call(self, flat: Flat, tensors: Tensors) -> Tensors:
        batched = Batched(flat, tensors, (False,) * len(tensors))

        def make() -> tuple[Region, Choice]:
            graph, read = _after_cse(traced(batched.fn, inputs)), (True,) * len(inputs)
            if len(flat.derivatives) > 1:  # `pushforward` runs a backward pass on zeros, which this leaves unread
                graph, read = _without_unread_inputs(graph)
            return Region(graph, derivatives=flat.derivatives), read

        with outside_transforms(), torch.no_grad():
            plain = [x.detach() for x in batched.tensors]
            inputs = tuple(map(TensorSpec.of, plain))
            region, read = self.cached((batched.key, inputs), make)
            results = region(select(plain, read))
        return batched.wrap(results)

    def call_for_backward(self, flat: Flat, tensors: Tensors, wanted: Choice, remat: Remat) -> tuple[Tensors, Shortcut]:
        batched = Batched(flat, tensors, wanted)

        def make() -> tuple[Region, Halves, int, dict[Choice, tuple[Region, list[int]]]]:
            joint, count = _joint(batched.fn, inputs, wanted)
            halves = partition(_after_cse(joint), len(inputs), count, remat)
            return Region(halves.forward, halves.saved, keeps=remat == "none"), halves, count, {}

        with outside_transforms(), torch.no_grad():
            inputs = tuple(map(TensorSpec.of, batched.tensors))
            forward, halves, count, backwards = self.cached((batched.key, inputs, wanted, remat), make)
            results = forward(batched.tensors)
        untouched = versions(results)

        def shortcut(cotangents: Tensors, live: Choice) -> Tensors | None:
            now = Batched(flat, cotangents, (True,) * len(cotangents))
            # The saved values do not serve if jacrev has mapped over the cotangents alone, or if the caller has
            # overwritten a result. None makes the caller recompute.
            if now.sizes != batched.sizes or versions(results) != untouched:
                return None
            with outside_transforms(), torch.no_grad():
                if live not in backwards:
                    backwards[live] = _backward(halves, live, forward.keeps)
                backward, reads = backwards[live]
                given = replace([None] * len(live), live, [x.contiguous() for x in now.tensors])
                available = [*batched.tensors, *given, *results]
                gradients = backward([available[i] for i in reads])
            return now.wrap(gradients)

        return batched.wrap(results[:count]), shortcut

    def loop(self, loop: Loop, tensors: Tensors) -> Tensors:
        batched = BatchedLoop(loop, tensors, (False,) * len(tensors))

        def make() -> Step:
            graph = traced(batched.fn, batched.inputs)
            new, ys = cut(graphs.outputs(graph), loop.carries)
            carry, rows, constants = cut(graphs.placeholders(graph), loop.carries, loop.xs)
            return Step(graph, carry, rows, constants, new, [(y, graphs.layout(y).dense()) for y in ys], [])

        with outside_transforms(), torch.no_grad():
            step = self.cached(("loop", batched.key, batched.inputs), make)
            results = step.looped(loop.length, loop.reverse, batched.tensors)
        return batched.wrap_results(results)

    def loop_for_backward(self, loop: Loop, tensors: Tensors, wanted: Choice) -> tuple[Tensors, Shortcut]:
        # A carry that needs no gradient at the start may pass one on between later steps.
        floating = tuple(map(is_inexact, tensors[: loop.carries]))
        each = *floating, *wanted[loop.carries :]
        batched = BatchedLoop(loop, tensors, each)
        with outside_transforms(), torch.no_grad():
            gradient = self.cached(
                ("loop", batched.key, batched.inputs, each),
                lambda: LoopGradient(*_joint(batched.fn, batched.inputs, each), each, loop.carries, loop.xs),
            )
            results = gradient.forward.looped(loop.length, loop.reverse, batched.tensors)
        untouched = versions(results)

        def shortcut(cotangents: Tensors, live: Choice) -> Tensors | None:
            now = Batched(loop.step, cotangents, (True,) * len(cotangents))
            if now.sizes != batched.sizes or versions(results) != untouched:
                return None
            with outside_transforms(), torch.no_grad():
                dcarry, dys = cut(now.tensors, sum(live[: sum(floating)]))
                given = [x.contiguous() for x in (*dcarry, *(dy.movedim(len(now.levels), 0) for dy in dys))]
                dcarry, dxs, dconstants = gradient.backward(loop, batched.tensors, results, given, live)
            dcarry = select(dcarry, select(wanted[: loop.carries], floating))
            return [*now.wrap(dcarry), *now.wrap_rows(dxs), *now.wrap(dconstants)]

        return batched.wrap_results(results[: gradient.count]), shortcut


def _after_cse(graph: fx.Graph) -> fx.Graph:
    eliminate_common_subexpressions(graph)
    return graph


def _backward(halves: Halves, live: Choice, keeps: bool) -> tuple[Region, list[int]]:
    """The backward pass for the live cotangents, and what it reads."""
    graph, read = _without_unread_inputs(prune_cotangents(halves.backward, live))
    return Region(graph, keeps=keeps), select(halves.reads, read)


def _without_unread_inputs(graph: fx.Graph) -> tuple[fx.Graph, Choice]:
    """A copy, and which of the inputs it takes."""
    graphs.eliminate_dead_code(graph)
    read = tuple(bool(node.users) for node in graphs.placeholders(graph))
    return graphs.rewired(graph, select(graphs.placeholders(graph), read), graphs.outputs(graph)), read


def _joint(fn: Callable[..., Tensors], inputs: Sequence[TensorSpec], wanted: tuple[bool, ...]) -> tuple[fx.Graph, int]:
    """The graph that `partition` takes, and how many outputs fn has."""
    count = 0

    def both(*tensors: Tensor) -> Tensors:
        nonlocal count
        leaves = [x.detach().requires_grad_() for x in select(tensors, wanted)]
        with torch.enable_grad():
            outputs = fn(*replace(tensors, wanted, leaves))
        count, floating = len(outputs), list(filter(is_inexact, outputs))
        cotangents = [torch.empty(y.shape, dtype=y.dtype, device=y.device) for y in floating]
        live = [y.requires_grad for y in floating]
        if any(live):
            gradients = torch.autograd.grad(
                select(floating, live), leaves, select(cotangents, live), materialize_grads=True
            )
        else:
            gradients = tuple(map(torch.zeros_like, leaves))
        return *outputs, *cotangents, *gradients

    return traced(both, inputs), count
