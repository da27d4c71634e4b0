"""`jit`: one executable for each signature of a function's inputs."""

import contextlib
import functools
import inspect
import itertools
import traceback
import types
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor, fx

from layers._core import (
    AMBIENT,
    COMPILER,
    Build,
    DependsOnValues,
    ForeignTensor,
    Guard,
    Named,
    Place,
    Survey,
    Tensors,
    TensorSpec,
    Traits,
    Write,
    adopt_caches,
    autocast_as,
    autocast_state,
    collecting_rarely,
    forward_mode_active,
    lift,
    lift_result,
    moved,
    parts_by_name,
    prepare_for_gpu,
    replay,
    select,
    setting,
    stored_in,
    transforms_active,
    without_dead_wrappers,
)
from parallel._jit.backend.check import refuse_idle_check
from parallel._jit.backend.executable import Executable, build
from parallel._jit.backend.replay import release_graphs, with_replay
from parallel._jit.inputs import Inputs, settings_by_name
from parallel._jit.ir.calls import traced
from parallel._jit.ir.digest import digest
from parallel._jit.ir.regions import Compiler
from parallel._jit.passes import Options, run_passes
from parallel._jit.passes.donation import check_unshared, span
from parallel._jit.reasons import Facts, History, describe_call, with_state
from parallel._jit.stages import Traced
from parallel._torch.dtensor import Placed, from_local, to_local

P = ParamSpec("P")
R = TypeVar("R")

_LIBRARIES = tuple(
    str(Path(p).parent) for p in (torch.__file__, Path(__file__).parent, Path(inspect.getfile(lift)).parent)
)
_NUMBERS = itertools.count()
_AS_IT_IS = contextlib.nullcontext()


def jit(
    f: Callable[P, R], *, donate: int | Sequence[int] = (), compile: bool | Literal["trace"] = True, check: bool = False
) -> "Jitted[P, R]":
    """`f`, traced into one graph and compiled, once for each structure, shape, stride, dtype and device of its inputs.

    Inputs are the arguments and the tensors that `f` closes over. All other Python state that it reads is static:
    another value traces it again, and compiles if the graph differs. Under a torch.func transform, under another
    `jit`, or on inputs that require grad, `f` simply runs.

    Args:
        donate: the positions of the arguments whose tensors are overwritten with the results.
        compile: "trace" runs the traced graph on torch's own kernels, which needs no compiler. False only calls `f`,
            for debugging.
        check: in each new executable's first call, compare every compiled piece with torch's own kernels, and raise
            if one differs by more than rounding.

    >>> double = jit(lambda x: x * 2, compile="trace")
    >>> double(torch.ones(2)), double(torch.zeros(2)), double.compiles
    (tensor([2., 2.]), tensor([0., 0.]), 1)
    >>> _ = double(torch.ones(3))
    >>> double.reasons
    ('first call', 'x: shape [2] -> [3]')
    """
    if not callable(f):
        raise TypeError(f"jit takes a function, got {type(f).__name__}.")
    if compile not in (True, False, "trace"):
        raise ValueError(f'compile must be True, False or "trace", got {compile!r}.')
    donated = (donate,) if isinstance(donate, int) else tuple(donate)
    if donated and not compile:
        raise ValueError('donate needs a graph. Leave it out, or use compile=True or "trace".')
    refuse_idle_check(check, compile)
    return Jitted(f, donated, compile, check)


class _Hidden(RuntimeError):
    """The function used a tensor that is none of its inputs."""


class _Trace(NamedTuple):
    """What tracing gives beside the graph."""

    digest: int
    build: Build  # the result and the function's writes, from their tensors
    placed: list[Placed | None]
    checks: list[Callable[[], None]]
    spans: list[tuple[int, bool]]  # for `check_unshared`; empty if nothing is donated
    writes: list[Write]  # without their values
    unwatchable: dict[str, str]  # if there is any, the trace serves one call
    blocks: int  # that followed a `Mix`
    number: int = -1  # of its entry, once that is built


class _Entry(NamedTuple):
    """Traces share an executable if they differ only in state or an order that left the graph as it was."""

    run: Executable
    identity: Hashable


class _Recent(NamedTuple):
    """A trace, and how to tell without a survey that it still serves."""

    trace: _Trace
    guard: Guard
    names: Named
    traits: Hashable
    stored: Sequence[Write]
    tallies: list[tuple[Place, Write]]  # all of the trace's writes

    def serves(self, inputs: Inputs) -> bool:
        if self.tallies and not all(place.is_a_tally(write.key) for place, write in self.tallies):
            return False
        return self.guard.holds() and Traits.of(inputs.given, self.names).key() == self.traits


class Jitted(Generic[P, R]):
    """What `jit` returns."""

    _lifted_as: Any = None  # `lift` looks for this on the class

    def __init__(self, f: Callable[P, R], donated: tuple[int, ...], compile: bool | str, check: bool = False) -> None:
        if any(isinstance(i, bool) or not isinstance(i, int) or i < 0 for i in donated):
            raise ValueError(f"donate takes the positions of arguments, such as 0 or (0, 2), got {donated}.")
        functools.update_wrapper(self, f, updated=())
        self._lifted_as, self._check = f, check
        self._donated, self._eager, self._inductor = donated, not compile, compile != "trace"
        self._entries: dict[int, _Entry] = {}
        self._not_yet_run: set[int] = set()
        self._traces: dict[Hashable, _Trace] = {}  # by signature
        self._recent: dict[Hashable, _Recent] = {}  # the same, by the exact strides of each one's last call
        self._was_bare = False
        self._history = History()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """As a decorator of a method, it takes `self` as one more argument."""
        return self if instance is None else types.MethodType(self, instance)

    @property
    def compiles(self) -> int:
        """How many executables have been made."""
        return len(self._history.reasons)

    @property
    def reasons(self) -> tuple[str, ...]:
        """Why each executable was made: how its call differed from the most similar one before it."""
        return tuple(self._history.reasons)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """The result of the function, which compiles first if these arguments need it."""
        f = self._lifted_as
        if _steps_aside():
            return f(*args, **kwargs)
        self._check_donated(args)
        if self._eager or (inputs := Inputs.of(f, args, kwargs, self._was_bare)) is None:
            return f(*args, **kwargs)
        recent = self._recent.get(inputs.quick_key())
        if recent is not None and recent.serves(inputs) and (whole := inputs.with_stored(recent.stored)) is not None:
            self._history.reused()
            result, written = self._run(recent.trace, whole)
            for (place, _), write in zip(recent.tallies, written, strict=True) if written else ():
                place.apply(write)
            return result
        return self._call_with_survey(args, kwargs, Inputs.of(f, args, kwargs) if self._was_bare else inputs)

    def _call_with_survey(self, args: Any, kwargs: Any, inputs: Inputs | None) -> Any:
        state = self._survey(args, kwargs, inputs) if inputs else None
        if not (inputs and state and (whole := inputs.with_stored(stored_in(state)))):
            return self._lifted_as(*args, **kwargs)
        self._was_bare = inputs.is_bare
        try:
            trace = self._find(args, kwargs, whole, state, inputs.layouts())
        except _Hidden:
            if adopt_caches(state):
                return self._call_with_survey(args, kwargs, Inputs.of(self._lifted_as, args, kwargs))
            raise
        tallies = [(state.by_path.get(write.path), write) for write in trace.writes if write.is_tally]
        pinned = [(place, write) for place, write in tallies if place and write.key in place.pinned_tallies]
        if not trace.unwatchable and len(pinned) == len(trace.writes):  # other writes need a survey on every call
            traits = Traits.of(inputs.given, state.names).key()
            others = {quick: other for quick, other in self._recent.items() if other.trace is not trace}
            recent = _Recent(trace, Guard(state), state.names, traits, whole.stored, pinned)
            self._recent = others | {inputs.quick_key(): recent}
        result, written = self._run(trace, whole)
        replay(written, state)
        return result

    def trace(self, *args: P.args, **kwargs: P.kwargs) -> "Traced[Jitted[P, R]]":
        """The graph for these arguments, to read, measure or compile. The function's writes are not made.

        >>> print(jit(lambda x: x.sin() * 2).trace(torch.ones(3)).graph)
        function:
            x0: float32 [3] = an input
            x1: float32 [3] = sin(x0)
            x2: float32 [3] = mul(x1, 2)
            return x2
        """
        self._check_donated(args)
        if self._eager:
            raise ValueError('With compile=False there is no graph. Use compile=True or "trace".')
        given = None if _steps_aside() else Inputs.of(self._lifted_as, args, kwargs)
        state = self._survey(args, kwargs, given) if given else None
        if not (given and state and (inputs := given.with_stored(stored_in(state)))):
            raise ValueError(
                "There is no graph for this call: under a transform, or on inputs that require grad, jit only calls "
                "its function. Put the transform inside jit, or trace under torch.no_grad()."
            )
        key, facts = _signature(inputs, state), describe_call(self._lifted_as, args, kwargs, settings_by_name())
        with collecting_rarely():
            try:
                graph, trace = self._draft(inputs, state)
            except _Hidden:
                if adopt_caches(state):
                    return self.trace(*args, **kwargs)
                raise
        described, layouts = with_state(facts, state), given.layouts()  # so that the result keeps no input alive

        def compile() -> "Jitted[P, R]":
            if key not in self._traces:
                self._add(key, graph, trace, facts, described, layouts)
            return self

        return Traced(graph, self._inductor, compile, trace.blocks)

    def _check_donated(self, args: Sequence[Any]) -> None:
        if self._donated and max(self._donated) >= len(args):
            raise TypeError(f"Argument {max(self._donated)} is donated, but only {len(args)} were passed by position.")

    def _run(self, trace: _Trace, inputs: Inputs) -> Any:
        if trace.spans:
            check_unshared(inputs.local, trace.spans)
        for check in trace.checks:
            check()
        if trace.number in self._not_yet_run:  # others may have been captured since it was compiled
            self._not_yet_run.discard(trace.number)
            release_graphs()
        with torch.set_grad_enabled(False), autocast_as(()) if autocast_state() else _AS_IT_IS:
            results = self._entries[trace.number].run(*inputs.local)
        return trace.build(from_local(results, trace.placed))

    def _survey(self, args: Sequence[Any], kwargs: dict[str, Any], inputs: Inputs) -> Survey:
        return Survey(parts_by_name(self._lifted_as, args, kwargs, AMBIENT.get()), inputs.opaque, libraries=True)

    def _find(
        self, args: Sequence[Any], kwargs: dict[str, Any], inputs: Inputs, state: Survey, layouts: Hashable
    ) -> _Trace:
        """The trace for this call, which is made and compiled if need be. `layouts` are of the caller's tensors."""
        key = _signature(inputs, state)
        if (trace := self._traces.get(key)) is None:
            facts = describe_call(self._lifted_as, args, kwargs, settings_by_name())
            with collecting_rarely():
                graph, trace = self._draft(inputs, state)
            trace = self._add(key, graph, trace, facts, with_state(facts, state), layouts)
        else:
            self._history.reused()
        return trace

    def _add(
        self, key: Hashable, graph: fx.Graph, trace: _Trace, facts: Facts, described: Facts, layouts: Hashable
    ) -> _Trace:
        with collecting_rarely():
            identity = trace.digest, frozenset((path, fact.key) for path, fact in facts.items())
            number = next((number for number, entry in self._entries.items() if entry.identity == identity), None)
            is_new = number is None
            if number is None:
                release_graphs()
                run, number = build(graph, self._inductor, self._check), next(_NUMBERS)
                self._not_yet_run.add(number)
                donated = {i for i, (_, is_donated) in enumerate(trace.spans) if is_donated}
                self._entries[number] = _Entry(with_replay(run, graph, donated) if self._inductor else run, identity)
        trace = trace._replace(number=number)
        if trace.unwatchable:  # of the graphs that served one call, only the last is worth keeping
            wanted = {number, *(each.number for each in self._traces.values())}
            self._entries = {number: entry for number, entry in self._entries.items() if number in wanted}
        else:
            self._traces[key] = trace
        self._history.traced(described, layouts, is_new, trace.unwatchable)
        return trace

    def _draft(self, inputs: Inputs, state: Survey) -> tuple[fx.Graph, _Trace]:
        if self._inductor and any(x.is_cuda for x in inputs.local):
            prepare_for_gpu()
        layouts, found = list(inputs.layouts()), list[Any]()

        def flat(*local: Tensor) -> Tensors:
            result, written = inputs.run(local, state, Traits.of(inputs.given, state.names))
            lifted = lift_result((result, written), state.reached)
            results, results_placed = to_local(list(map(without_dead_wrappers, lifted.tensors)))
            found.append((lifted.build, results_placed, [write._replace(value=None) for write in written]))
            found.append(len(lift(written).tensors))
            return results

        graph, compiler = _traced(flat, layouts)
        (result, results_placed, writes), stored = found
        given = [i in self._donated for i, part in enumerate(inputs.parts) for _ in part.tensors]
        spans = list(zip(map(span, layouts), given, strict=True)) if any(given) else []
        donated = select(range(len(given)), given)
        graph = run_passes("whole", graph, Options(donated, compiler.offloads, stored, reruns=compiler.reruns))
        known_by = digest(graph)  # before the order of the operations has a say in that of the collectives
        graph = run_passes("order", graph)
        checks = list(compiler.checks.values())
        return graph, _Trace(known_by, result, results_placed, checks, spans, writes, moved(state), compiler.blocks)


def _steps_aside() -> bool:
    return bool(torch.compiler.is_dynamo_compiling() or COMPILER.get() or transforms_active() or forward_mode_active())


def _signature(inputs: Inputs, state: Survey) -> Hashable:
    return inputs.static, inputs.layouts(), state.key(), Traits.of(inputs.given, state.names).key()


def _traced(flat: Callable[..., Tensors], layouts: list[TensorSpec]) -> tuple[fx.Graph, Compiler]:
    try:
        with setting(COMPILER, (compiler := Compiler())):
            graph = traced(flat, layouts)
    except DependsOnValues as error:
        raise RuntimeError(
            f"Under jit a tensor has no value yet, but the code needed one{_where(error)}\nUse torch.where in "
            "place of a branch, x[i[None]][0] in place of x[i], keep shapes fixed, or pass the value as a Python "
            "number, which is static."
        ) from error.__cause__
    except ForeignTensor as error:
        raise _Hidden(
            f"Code under jit used a tensor that is neither an argument nor found in a closure{_where(error)}\n"
            "It would be frozen into the graph. Pass it as an argument."
        ) from error.__cause__
    return graph, compiler


def _where(error: Exception) -> str:
    """The last line of the user's code on the way to the error."""
    frames = traceback.extract_tb(error.__cause__.__traceback__) if error.__cause__ else []
    own = [frame for frame in frames if not frame.filename.startswith((*_LIBRARIES, "<"))]
    return f" at {own[-1].filename}:{own[-1].lineno}:\n    {own[-1].line}" if own else "."
