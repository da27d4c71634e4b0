"""Tracing with make_fx on fake tensors, and compiling the graph with Inductor."""

import contextlib
import copy
import functools
import gc
import importlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from layers._core.torch.accessors import RefusingAccessors
from layers._core.torch.code_cache import checked_cache
from layers._core.torch.randomness import refusing_seeds

_ONE_AT_A_TIME = threading.RLock()  # fx patches nn.Module while it traces, and Inductor has global state
_CPU = torch.device("cpu")
_RARELY = 100_000  # new objects between collections

_NEEDED_A_VALUE = (
    "_local_scalar_dense",
    ".numpy() is not",
    "FakeTensor.__format__",
    # vmap, and so a simulated mesh, refuses first
    "data-dependent control flow",
    "calling .item() on a Tensor",
    "can output dynamic shape",
    "can support dynamic shape",
)
_GENERATOR = "A traced function cannot draw from a torch.Generator. Use layers.random, or pass the numbers in."


class TensorSpec(NamedTuple):
    """All that a compiled graph assumes of an input."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: Tensor) -> "TensorSpec":
        shape, strides = tuple(x.shape), x.stride()
        if 0 in shape:  # it counts as contiguous with any strides, so `contiguous` would leave them
            strides = tuple(_dense_strides(shape))
        elif 1 in shape:  # such a dimension's stride means nothing, and must not cause a compilation
            strides = tuple(_dense_strides(shape)[i] if n == 1 else strides[i] for i, n in enumerate(shape))
        return cls(shape, strides, x.dtype, x.device)

    def dense(self) -> "TensorSpec":
        shape = tuple(map(int, self.shape))  # a size that torch.compile left open is fixed here
        return TensorSpec(shape, tuple(_dense_strides(shape)), self.dtype, self.device)

    def row(self) -> "TensorSpec":
        return self._replace(shape=self.shape[1:]).dense()

    def stacked(self, length: int) -> "TensorSpec":
        span = max((max(n, 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)), default=1)
        return TensorSpec((length, *self.shape), (span, *self.strides), self.dtype, self.device)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


def _dense_strides(shape: tuple[int, ...]) -> list[int]:
    strides = [1] * len(shape)
    for i in range(len(shape) - 1, 0, -1):
        strides[i - 1] = strides[i] * max(shape[i], 1)
    return strides


class DependsOnValues(Exception):
    """The traced function needed a tensor's value."""


class ForeignTensor(Exception):
    """The traced function used a tensor that is not derived from its inputs."""


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Tracing and compiling make so many small objects that Python's collector would take an eighth of their time."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _RARELY), *older)
    try:
        yield
    finally:
        if young < _RARELY:  # otherwise another thread may have raised it, and will restore it
            gc.set_threshold(young, *older)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Step out of any enclosing trace."""
    with _ONE_AT_A_TIME, _disable_current_modes(), torch._C.DisableTorchFunction(), torch._guards.tracing(None):
        modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
        try:
            with torch._C._EnableTorchFunction():
                yield
        finally:
            for mode in reversed(modes):
                torch._C._push_on_torch_function_stack(mode)


def trace(
    fn: Callable[..., Sequence[Tensor]],
    inputs: Sequence[TensorSpec],
    inspect: Callable[[fx.Graph], None] = lambda _: None,
) -> fx.GraphModule:
    """The graph of fn, with no in-place operation but `copy_` into an input. Each input is a fresh placeholder.

    `inspect` sees a graph that has other in-place operations, before they are rewritten.
    """
    graph = _make_fx(fn, inputs)
    if any(is_in_place(node) for node in graph.graph.nodes):
        inspect(graph.graph)
        graph = _make_fx(torch.func.functionalize(graph), inputs)
    return graph


def _make_fx(fn: Callable[..., Sequence[Tensor]], inputs: Sequence[TensorSpec]) -> fx.GraphModule:
    from torch.fx._lazy_graph_module import _use_lazy_graph_module
    from torch.fx.experimental.proxy_tensor import make_fx

    from layers._core.torch.repeats import Repeats

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        with refusing_seeds({x.device for x in inputs}) as on_draw, Repeats(mode, on_draw), RefusingAccessors(tensors):
            return tuple(fn(*tensors))

    device, grad_enabled = default_device(), torch.is_grad_enabled()
    with (
        isolated(),
        collecting_rarely(),
        _use_lazy_graph_module(True),  # most graphs are only read, so they need no Python code
        torch.inference_mode(False),  # in which a region's backward pass would come out as zeros
        # So that a GPU's backward pass sees our context variables. The line above turns the threads on again.
        torch.autograd.set_multithreading_enabled(False),
        torch.set_grad_enabled(grad_enabled),
        contextlib.nullcontext() if device == _CPU else device,
    ):
        with (mode := FakeTensorMode(allow_fallback_kernels=True)):
            placeholders = [layout.empty() for layout in inputs]
        try:
            with mode:
                graph = make_fx(run)(*placeholders)
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise DependsOnValues from error
        except (AssertionError, RuntimeError, TypeError) as error:
            if any(sign in str(error) for sign in _NEEDED_A_VALUE):
                raise DependsOnValues from error
            if "convert all Tensors to FakeTensors" in str(error) or "Mixing fake modes" in str(error):
                raise ForeignTensor from error
            if "== nullptr INTERNAL ASSERT" in str(error):  # a tensor of an enclosing torch.func transform
                raise ForeignTensor from error
            if "torch._C.Generator" in str(error):  # older versions cannot put one in a graph
                raise RuntimeError(_GENERATOR) from error
            raise
    if any(node.kwargs.get("generator") is not None for node in graph.graph.nodes):
        raise RuntimeError(_GENERATOR)
    for node in graph.graph.find_nodes(op="get_attr"):
        # Only a constant made inside the function, such as torch.tensor([1, 2]), may stay.
        if any(user.target is not torch.ops.aten.lift_fresh_copy.default for user in node.users):
            raise ForeignTensor
        with isolated():  # torch.from_numpy shares the memory of an array that may change
            setattr(graph, str(node.target), getattr(graph, str(node.target)).clone())
    return graph


def is_in_place(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def inductor(graph: fx.GraphModule, inputs: Sequence[TensorSpec]) -> Callable[..., Sequence[Tensor]]:
    """Compile, or load from Inductor's cache on disk. No input needs to exist."""
    from torch._inductor import standalone_compile

    from layers._core.torch.direct_call import directly, noting_code
    from layers._core.torch.inductor_settings import configured

    written = {node.args[0] for node in graph.graph.nodes if is_in_place(node)}
    stores = [i for i, node in enumerate(graph.graph.find_nodes(op="placeholder")) if node in written]
    # To time a kernel that overwrites its inputs, Inductor first copies them to the host: ten seconds for an optimizer.
    patches = {"triton.autotune_pointwise": False} if written else {}
    with _examples(inputs) as examples, configured(graph.graph) as settings, noting_code() as found:
        options = {"config_patches": settings | patches}
        wrapped = standalone_compile(graph, examples, dynamic_shapes="from_tracing_context", options=options)
    return directly(wrapped, found[0], stores) if len(found) == 1 and len(stores) == len(written) else wrapped


def import_compiler() -> None:
    """What the first compilation for a GPU imports, which takes seconds. It will report whatever is missing."""
    with collecting_rarely(), contextlib.suppress(ImportError):
        for name in "torch._dynamo", "torch._inductor.compile_fx", "triton.experimental.gluon":
            importlib.import_module(name)
        importlib.import_module("sympy.physics.units")  # SymPy's `simplify` does, when Inductor first calls it


@functools.cache
def prepare_for_gpu() -> None:
    """Start what compiling for a GPU would otherwise wait seconds for."""
    from torch._inductor.async_compile import AsyncCompile, get_compile_threads
    from torch._inductor.runtime.triton_compat import triton, triton_key

    AsyncCompile.use_process_pool()  # asking is what starts the workers
    if (workers := get_compile_threads()) > 1:
        for _ in range(workers):
            AsyncCompile.process_pool().submit(_import_in_worker)
    if triton is not None:  # it hashes its own library for the caches' keys, and builds a module in C
        threading.Thread(target=lambda: (triton_key(), triton.runtime.driver.active)).start()


def _import_in_worker() -> None:
    """What each kernel's source imports. Pieces compile in turn, and each would wait for a new worker to do this."""
    for name in "layers._core.torch.ptxas", "torch._inductor.runtime.triton_heuristics":
        importlib.import_module(name)


@contextlib.contextmanager
def _examples(inputs: Sequence[TensorSpec]) -> Iterator[list[Any]]:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with isolated(), collecting_rarely(), checked_cache(), torch.no_grad():
        with (mode := FakeTensorMode(shape_env=ShapeEnv())):
            examples = [layout.empty() for layout in inputs]
        with torch._guards.tracing(torch._guards.TracingContext(mode)):
            yield examples


def lean_inductor(graph: fx.GraphModule, inputs: Sequence[TensorSpec]) -> Callable[..., Sequence[Tensor]]:
    """`inductor` for a loop's step: the generated code without its wrappers, where it takes and gives the same."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    from layers._core.torch.inductor_settings import configured

    def arity(module: fx.GraphModule) -> tuple[int, int]:
        return len(module.graph.find_nodes(op="placeholder")), len(module.graph.output_node().all_input_nodes)

    found, expected, graph = [], arity(graph), copy.deepcopy(graph)

    def inner(module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        unchanged = arity(module) == expected
        compiled = compile_fx_inner(module, *args, **kwargs)
        found.append(getattr(compiled, "current_callable", None) if unchanged else None)
        return compiled

    # A hit in this outer cache would not call `inner`. Inductor's own cache still serves.
    uncached = torch._functorch.config.patch(enable_autograd_cache=False)
    with _examples(inputs) as examples, uncached, configured(graph.graph) as settings:
        wrapped: Any = compile_fx(
            graph, examples, inner_compile=inner, config_patches=settings | {"size_asserts": False}
        )
    code = found[0] if len(found) == 1 else None
    return wrapped if code is None else lambda *tensors: code([*tensors])


def is_tracing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def default_device() -> torch.device:
    """`torch.get_default_device`, quickly where none is set."""
    return torch.get_default_device() if torch._C._len_torch_function_stack() else _CPU


def is_fake(x: Tensor) -> bool:
    """Whether someone else is tracing with this tensor."""
    return type(x) is not Tensor and torch._subclasses.fake_tensor.is_fake(x)
