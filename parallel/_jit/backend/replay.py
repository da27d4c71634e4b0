"""Replaying an executable as a CUDA graph, where the host could not launch its kernels as fast as the GPU runs them.

A graph holds addresses. Donated inputs keep theirs from call to call, so only a function that donates is replayed.
Small inputs, such as a batch, are copied to a fixed place, and results are copied out. Any other input that has moved
sends the call the usual way.
"""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx
from torch.autograd.graph import increment_version
from torch.fx import Node

from layers._core import KERNELS, Tensors, TensorSpec, expert_ops
from parallel._jit.backend.executable import Executable
from parallel._jit.backend.memory import Target, peak_bytes
from parallel._jit.ir import graphs
from parallel._jit.ir.calls import REGION, Region
from parallel._jit.ir.graphs import aten
from parallel._jit.loops.summation import Summation
from parallel._jit.passes.donation import span
from parallel._torch.tracing import namespace

_BRIEF = 0.04  # milliseconds for each traced operation, below which a call may be bound by the host
_FLOPS = 1e12  # in a millisecond: about the most that a GPU does
_SMALL = 1 << 20  # bytes of an input that is copied
# Parts of the names of torch's operators that wait for the GPU, although their shapes are known.
_WAITING = (
    "linalg", "cholesky", "inverse", "triangular_solve", "ctc_loss", "hist", "bincount", "repeat_interleave",
    "embedding_bag", ".isin.", ".mode.", "masked_scatter_backward", "masked_fill.Tensor", "index_fill.int_Tensor",
)  # fmt: skip
_HEAD = tuple(getattr(torch.ops.funczoo, name).default for name in ("head", "head_gradients", "head_norms"))

_ALL: weakref.WeakSet["Replayed"] = weakref.WeakSet()
# For `captured`. A pool of memory lasts as long as a graph in it, and torch would not reuse that of a dead pool.
_LATEST: dict[torch.cuda.Stream, torch.cuda.CUDAGraph] = {}
_TURN = threading.RLock()  # graphs share memory, so one's results must be copied out before the next one runs


def with_replay(run: Executable, graph: fx.Graph, donated: Container[int]) -> Executable:
    """`run`, which was built from `graph`. If that can be captured, later calls may be replayed."""
    inputs, stored = graphs.placeholders(graph), {graphs.source(node) for node in graph.nodes if graphs.is_store(node)}
    if not stored or (device := graphs.layout(next(iter(stored))).device).type != "cuda":
        return run
    operations = list(_operations(graph))
    if _is_surely_long(operations) or not all(_can_capture(node, device) for node in {*inputs, *operations}):
        return run
    copied = [i for i, node in enumerate(inputs) if i not in donated and _is_small(graphs.layout(node))]
    stores = [i for i, node in enumerate(inputs) if node in stored]
    return Replayed(run, device, copied, stores, len(operations) * _BRIEF, peak_bytes(graph, Target(True, gpu=True)))


def release_graphs() -> None:
    """Give back their memory, which a new executable may need. Each is captured again if there is still room."""
    for each in list(_ALL):
        each.capture = None


def _operations(graph: fx.Graph) -> Iterator[Node]:
    """Those of each block too, as often as it is called."""
    for node in graph.nodes:
        if isinstance(called := node.meta.get("region"), Region | Summation) and node.target is REGION:
            yield from list(_operations(called.graph)) * (called.length if isinstance(called, Summation) else 1)
        elif node.op in ("call_function", "get_attr") and not (graphs.is_alias(node) or graphs.is_item(node)):
            yield node


def _is_surely_long(operations: Sequence[Node]) -> bool:
    """By its matrix products alone. A capture that is dropped would cost time, and a second copy of its memory."""
    return sum(map(_flops, operations)) / _FLOPS > len(operations) * _BRIEF


def _flops(node: Node) -> int:
    if node.target is torch.ops.funczoo.divergence.default:  # a product for each head, and for each wanted gradient
        heads, _, _, wanted = cast(Any, fx.map_arg(node.args, lambda x: x.meta["val"]))
        return sum(2 * heads[i - i % 2].numel() * heads[1].shape[1] for i in (*range(0, len(heads), 2), *wanted))
    if node.target not in (aten.mm.default, *_HEAD):
        return 0
    left, right = (x.meta["val"] for x in node.args[:2])  # type: ignore[union-attr]
    columns = (
        right.shape[1] if node.target is aten.mm.default else right.shape[-2] * (1 + 2 * (node.target is _HEAD[1]))
    )
    return int(2 * left.numel() * columns)


def _can_capture(node: Node, device: torch.device) -> bool:
    """A replay runs no Python, so a user's own operator would be left out, and a wait would end the capture."""
    if any(x.device != device for x in graphs.values(node)):
        return False
    if node.target in _HEAD:  # in float64 it has no kernel, and checks its targets on the host
        return graphs.layout(graphs.source(node)).dtype != torch.float64
    if node.op != "call_function" or node.target in (*KERNELS, *expert_ops.OPERATORS, aten.linalg_vector_norm.default):
        return True
    if node.target is aten._assert_async.msg:  # the one check that does not wait
        return True
    if node.target in (aten.index_put.default, aten.index.Tensor):
        indices: Any = node.args[1]
        return all(x is None or graphs.layout(x).dtype not in (torch.bool, torch.uint8) for x in indices)
    return namespace(node) == "aten" and not (graphs.has_effect(node) or any(x in str(node.target) for x in _WAITING))


def _is_small(layout: TensorSpec) -> bool:
    """And dense, so that it can be copied into."""
    if any(size > 1 and stride == 0 for size, stride in zip(layout.shape, layout.strides, strict=True)):
        return False
    return span(layout) == torch.Size(layout.shape).numel() * layout.dtype.itemsize <= _SMALL


@functools.cache
def _stream(device: torch.device, user: str) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream, in a graph's pool. So users with separate pools share no stream."""
    return torch.cuda.Stream(device)


def _capture(
    f: Callable[[], Any], stream: torch.cuda.Stream, beside: torch.cuda.CUDAGraph | None
) -> tuple[torch.cuda.CUDAGraph, Any]:
    """f's kernels, none of which runs, and its result. They work in the memory of the graph `beside`."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        with torch.inference_mode(False):  # or no later call outside that mode could write to the generator's state
            # With "thread_local", other threads may use the GPU meanwhile, as for loading or saving.
            graph.capture_begin(beside.pool() if beside else None, capture_error_mode="thread_local")
        try:
            return graph, f()
        finally:
            graph.capture_end()


def captured(f: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """The kernels of f, which leaves its results in tensors that it did not make, as one launch."""
    with torch.cuda.device(device), _TURN:
        stream = torch.cuda.current_stream()
        _LATEST[stream] = graph = _capture(f, _stream(device, "captured"), _LATEST.get(stream))[0]
    return graph.replay


def kernel_settings() -> Hashable:
    """Those of torch that choose kernels, and so are fixed in a graph."""
    products = torch.backends.cuda.matmul
    wide = products.fp32_precision, torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    narrow = products.allow_bf16_reduced_precision_reduction, products.allow_fp16_reduced_precision_reduction
    return wide, narrow, products.allow_fp16_accumulation, torch.are_deterministic_algorithms_enabled()


class _Call(NamedTuple):
    """All that a graph fixes, beside the shapes."""

    addresses: list[int]
    stream: torch.cuda.Stream
    settings: Hashable


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    call: _Call
    copies: list[Tensor]  # of the small inputs
    results: list[Tensor | int]  # or the place of the input that a result is


class Replayed:
    """An executable that is captured after its first call, and stays so if its first replay was brief."""

    def __init__(
        self, run: Executable, device: torch.device, copied: list[int], stores: list[int], brief: float, needs: int
    ) -> None:
        self._run, self._device, self._copied, self._stores = run, device, copied, stores
        self._brief, self._needs = brief, needs  # milliseconds, and bytes
        self._timer: Sequence[torch.cuda.Event] = ()
        self._last: _Call | None = None
        self._never = False
        self.capture: _Capture | None = None
        _ALL.add(self)

    def __call__(self, *tensors: Tensor) -> Tensors:
        with torch.cuda.device(self._device):
            if self._timer and self._timer[1].query() and self._timer[0].elapsed_time(self._timer[1]) > self._brief:
                self._never, self.capture, self._timer = True, None, ()
            if self._never or torch.cuda.is_current_stream_capturing():
                return self._run(*tensors)
            if self._last is None:
                return self._first(tensors)
            with _TURN:
                last, self._last = self._last, self._call_with(tensors)
                if last != self._last:
                    self.capture = None
                elif capture := self.capture or self._captured(tensors, last):
                    return self._replay(capture, tensors)
            return self._run(*tensors)

    def _first(self, tensors: Tensors) -> Tensors:
        """It compiles kernels, which a capture cannot. Capturing straight after spares a later call the pause."""
        loops, results = expert_ops.loops, self._run(*tensors)
        self._last, self._never = self._call_with(tensors), expert_ops.loops != loops  # those wait for the GPU
        if not self._never:
            with _TURN:
                self._captured(tensors, self._last)
        return results

    def _call_with(self, tensors: Tensors) -> _Call:
        addresses = list(map(Tensor.data_ptr, tensors))
        for i in self._copied:
            addresses[i] = 0
        return _Call(addresses, torch.cuda.current_stream(), kernel_settings())

    def _captured(self, tensors: Tensors, call: _Call) -> _Capture | None:
        """Capturing runs no kernel, and so changes no input. A graph keeps its memory, so it must leave as much."""
        if 2 * self._needs > torch.cuda.mem_get_info()[0]:
            return None
        inputs = list(tensors)
        with torch.inference_mode(False):  # or no later call outside that mode could write to them
            for i in self._copied:
                inputs[i] = TensorSpec.of(tensors[i]).empty()
        others = [each.capture.graph for each in _ALL if each.capture and each.capture.call.stream == call.stream]
        try:
            stream = _stream(self._device, "jit")
            graph, results = _capture(lambda: self._run(*inputs), stream, others[0] if others else None)
        except RuntimeError as error:
            self._never = True
            warnings.warn(f"This function is not replayed as a CUDA graph, which may slow it: {error}", stacklevel=5)
            return None
        places = {(x.data_ptr(), TensorSpec.of(x)): i for i, x in enumerate(inputs)}
        known = [places.get((x.data_ptr(), TensorSpec.of(x)), x) for x in results]
        self.capture = _Capture(graph, call, [inputs[i] for i in self._copied], known)
        return self.capture

    def _replay(self, capture: _Capture, tensors: Tensors) -> Tensors:
        for copy, i in zip(capture.copies, self._copied, strict=True):
            copy.copy_(tensors[i])
        if self._timer:
            capture.graph.replay()
        else:
            self._timer = start, end = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            start.record()
            capture.graph.replay()
            end.record()
        increment_version([tensors[i] for i in self._stores])
        return [tensors[x] if isinstance(x, int) else x.clone() for x in capture.results]
