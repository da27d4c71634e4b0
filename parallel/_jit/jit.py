"""`jit`: one executable for each signature of a function's inputs."""

import functools
import inspect
import traceback
import types
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from layers._torch.functorch import forward_mode_active, needs_gradient, transforms_active
from layers._torch.tracing import DependsOnValues, ForeignTensor, Layout, is_fake
from layers._transforms.flat import AMBIENT, Tensors, autocast_as, autocast_state, setting
from layers._transforms.lift import Build, lift
from layers._transforms.regions import COMPILER
from parallel._jit import graphs
from parallel._jit.calls import traced
from parallel._jit.donation import check_unshared, donate
from parallel._jit.executable import Executable, build
from parallel._jit.regions import Compiler
from parallel._torch.dtensor import Placed, from_local, to_local

P = ParamSpec("P")
R = TypeVar("R")

_LIBRARIES = tuple(
    str(Path(p).parent) for p in (torch.__file__, Path(__file__).parent, Path(inspect.getfile(lift)).parent)
)


def jit(f: Callable[P, R], *, donate: int | Sequence[int] = (), inductor: bool = True) -> "Jitted[P, R]":
    """`f`, traced into one graph and compiled, once for each structure, shape, stride, dtype and device of its inputs.

    Inputs are the arguments and the tensors that `f` closes over. Anything else among them is static: another
    value compiles again. `f` sees the dicts in its arguments sorted by key. Under a torch.func transform, under
    another `jit`, or on inputs that require grad, `f` simply runs.

    Args:
        donate: the positions of the arguments whose tensors are overwritten with the results.
        inductor: False runs the traced graph on torch's own kernels, which needs no compiler.

    >>> double = jit(lambda x: x * 2, inductor=False)
    >>> double(torch.ones(2)), double(torch.zeros(2)), double.compiles
    (tensor([2., 2.]), tensor([0., 0.]), 1)
    """
    return Jitted(f, (donate,) if isinstance(donate, int) else tuple(donate), inductor)


class _Entry(NamedTuple):
    run: Executable
    build: Build  # the result, from its tensors
    placed: list[Placed | None]
    checks: list[Callable[[], None]]


class Jitted(Generic[P, R]):
    _lifted_as: Any = None  # `lift` looks for this on the class

    def __init__(self, f: Callable[P, R], donated: tuple[int, ...], inductor: bool) -> None:
        if any(isinstance(i, bool) or not isinstance(i, int) or i < 0 for i in donated):
            raise ValueError(f"donate takes the positions of arguments, such as 0 or (0, 2), got {donated}.")
        functools.update_wrapper(self, f, updated=())
        self._lifted_as = f
        self._donated, self._inductor = donated, inductor
        self._entries: dict[Hashable, _Entry] = {}

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """As a decorator of a method, it takes `self` as one more argument."""
        return self if instance is None else types.MethodType(self, instance)

    @property
    def compiles(self) -> int:
        """How many executables have been made."""
        return len(self._entries)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        f = self._lifted_as
        if torch.compiler.is_dynamo_compiling() or COMPILER.get() or transforms_active() or forward_mode_active():
            return f(*args, **kwargs)
        if self._donated and max(self._donated) >= len(args):
            raise TypeError(f"Argument {max(self._donated)} is donated, but only {len(args)} were passed by position.")
        # Each argument alone, so that passing one object twice is no other signature.
        parts = [lift(x, sort_dicts=True) for x in (*args, kwargs)] + [lift((f, AMBIENT.get()), freeze_captured=True)]
        tensors = [x for part in parts for x in part.tensors]
        if needs_gradient(*tensors) or any(map(is_fake, tensors)):
            return f(*args, **kwargs)
        local, placed = to_local(tensors)
        layouts = tuple(map(Layout.of, local))
        key = tuple(part.key for part in parts), layouts, tuple(placed), autocast_state(), torch.get_default_dtype()
        owners = [i for i, part in enumerate(parts) for _ in part.tensors]
        donated = [n for n, owner in enumerate(owners) if owner in self._donated]
        if donated:
            check_unshared(local, donated)
        if key not in self._entries:

            def call(tensors: Tensors) -> Any:
                rest = iter(tensors)
                *args, kwargs, (f, ambient) = (part.build([next(rest) for _ in part.tensors]) for part in parts)
                with setting(AMBIENT, ambient):
                    return f(*args, **kwargs)

            self._entries[key] = self._compile(call, layouts, placed, donated)
        entry = self._entries[key]
        for check in entry.checks:
            check()
        with torch.no_grad(), autocast_as(()):
            results = entry.run(*(x.detach() if x.requires_grad else x for x in local))
        return entry.build(from_local(results, entry.placed))

    def _compile(
        self, call: Callable[[Tensors], Any], layouts: Sequence[Layout], placed: list[Placed | None], donated: list[int]
    ) -> _Entry:
        found = []

        def flat(*local: Tensor) -> Tensors:
            result = lift(call(from_local(local, placed)))
            results, results_placed = to_local(result.tensors)
            found.append((result.build, results_placed))
            return results

        try:
            with setting(COMPILER, (compiler := Compiler())):
                graph = traced(flat, layouts)
        except DependsOnValues as error:
            raise RuntimeError(
                f"Under jit a tensor has no value yet, but the code needed one{_where(error)}\nUse torch.where in "
                "place of a branch, keep shapes fixed, or pass the value as a Python number, which is static."
            ) from error.__cause__
        except ForeignTensor as error:
            raise RuntimeError(
                f"Code under jit used a tensor that is neither an argument nor found in a closure{_where(error)}\n"
                "It would be frozen into the graph. Pass it as an argument."
            ) from error.__cause__
        graphs.drop_dead(graph)
        if donated:
            donate(graph, donated)
        ((result, results_placed),) = found
        return _Entry(build(graph, self._inductor), result, results_placed, list(compiler.checks.values()))


def _where(error: Exception) -> str:
    """The last line of the user's code on the way to the error."""
    frames = traceback.extract_tb(error.__cause__.__traceback__) if error.__cause__ else []
    own = [frame for frame in frames if not frame.filename.startswith((*_LIBRARIES, "<"))]
    return f" at {own[-1].filename}:{own[-1].lineno}:\n    {own[-1].line}" if own else "."
