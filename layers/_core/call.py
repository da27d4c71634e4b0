"""Any call as a function from tensors to tensors: the form in which it can be traced, shared and run again."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from layers._core.draws import SeedsOfCall
from layers._core.flat import Flat, Tensors, autocast_as, autocast_state, is_inexact
from layers._core.lift import Build, lift, lift_result
from layers._core.python_state.effects import as_it_was, describe, moved, recording, replay, standing_in
from layers._core.python_state.findings import spoken
from layers._core.python_state.places import Write
from layers._core.python_state.stored import stored_in
from layers._core.python_state.survey import Survey
from layers._core.python_state.traits import Traits
from layers._core.state import AMBIENT, COMPILER, setting
from layers._core.torch.functorch import needs_gradient, without_dead_wrappers
from layers._core.torch.tracing import is_tracing


def parts_by_name(f: Any, args: Sequence[Any], kwargs: Mapping[str, Any], ambient: Any) -> dict[str, Any]:
    """All that a call is given, under the names that the caller knows."""
    code = getattr(inspect.unwrap(f), "__code__", None) if inspect.isfunction(f) else None
    if code is not None:
        names: Sequence[str] = code.co_varnames[: code.co_argcount]
    else:
        names = _positional_names(getattr(f, "forward", f))
    parts = {"f": f, "the enclosing shard_map": ambient} | {f"{name}=": x for name, x in kwargs.items()}
    for i, x in enumerate(args):
        parts[names[i] if i < len(names) and names[i] != "f" else f"argument {i}"] = x
    return parts


def _positional_names(f: Any) -> list[str]:
    try:
        parameters = inspect.signature(f).parameters.values()
    except (ValueError, TypeError):  # a built-in function
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


class ChangesState(RuntimeError):
    """Raised by a loop's step."""


class FlatCall:
    """f(*args, **kwargs) as a `flat` function of `tensors`. However often that runs, f's writes are given once.

    Args:
        looped: f is a loop's step, whose every run is another step. It may write nothing but tallies.
    """

    def __init__(self, f: Callable[..., Any], args: Any, kwargs: Any, looped: bool = False) -> None:
        opaque: set[int] = set()
        given, key, build = lift((f, args, kwargs, AMBIENT.get()), opaque=opaque)
        self.state = state = Survey(parts_by_name(f, args, kwargs, AMBIENT.get()), opaque)
        hidden, _, build_hidden = lift(stored := stored_in(state))
        self.tensors, count = given + hidden, len(given)
        traits, autocast = Traits.of(self.tensors, state.names), autocast_state()
        self.seeds = seeds = SeedsOfCall(self.tensors)
        self.tensors = seeds.placed(self.tensors, seeds.current)
        if looped:  # a carry is a closed-over tensor only in the first step
            traits = traits._replace(repeats=())
        self._built = built = list[Build]()
        self._finished = finished = list[bool]()
        differentiated = needs_gradient(*self.tensors)
        writes = True  # until a run has shown otherwise

        def fn(*tensors: Tensor) -> Tensors:
            nonlocal writes
            again = finished or (built and not looped)
            inputs = traits.given_to(tensors)
            with (
                as_it_was(state) if again else contextlib.nullcontext(),
                standing_in(build_hidden(inputs[count:]), stored, state),
            ):
                f, args, kwargs, ambient = build(inputs)
                with setting(AMBIENT, ambient), autocast_as(autocast), seeds.counting(inputs) as counters:
                    if writes or state.caches:
                        live = Survey(parts_by_name(f, args, kwargs, ambient), opaque)
                        result, written = recording(lambda: f(*args, **kwargs), live, state)
                    else:
                        result, written = f(*args, **kwargs), []
                if looped and not built:
                    _check_step(written, state)
            writes, draws = bool(written), tuple(counter.draws for counter in counters)
            if is_tracing():
                lifted = lift_result((result, written, draws), state.reached)
            else:
                if differentiated and not built:
                    lift_result(result, state.reached, is_inexact)
                lifted = lift((result, written, draws))
            if not built:
                built.append(lifted.build)
            return tuple(map(without_dead_wrappers, lifted.tensors) if written else lifted.tensors)

        # Two calls that draw from a generator start from different states, and must not share a trace.
        drawn = *(each.saved for each in state.polled), object() if state.unwatchable else None
        paths = tuple(w.path for w in stored)
        self.flat = Flat((key, autocast, state.key(), traits.key(), paths, drawn, seeds.places), fn)

    def result(self, outputs: Tensors, steps: int = 1) -> tuple[Any, list[Write]]:
        """f's result and its writes, from what `flat` gave."""
        self._finished.append(True)
        compiler = COMPILER.get()
        build = compiler.result_builder(self.flat, self.tensors, self._built) if compiler else self._built[0]
        result, written, draws = build(outputs)
        self.seeds.settle(draws, steps)
        return result, written

    def finish(self, outputs: Tensors, steps: int) -> Any:
        """The result of a loop, whose tallies count each step."""
        result, written = self.result(outputs, steps)
        replay([write._replace(value=write.value * steps) for write in written], self.state)
        return result

    def iterator(self) -> str | None:
        """Says so if f takes values from an iterator, for then no run of it can be taken back."""
        paths = [path for path, what in self.state.unwatchable.items() if what == "an iterator"]
        return f"takes values from the iterator {spoken(paths[0])}" if paths else None

    def unrepeatable(self, outputs: Tensors) -> str | None:
        """After a run of `flat`: what f does that keeps this run from standing for several."""
        if changed := _changes(self._built[0](outputs)[1]):
            return f"changes {describe(changed[0])}"
        return next((f"reads {what}, {path}" for path, what in moved(self.state).items()), None)

    def rewind(self) -> None:
        """Take back what a run has drawn from random generators."""
        for each in self.state.polled:
            if each.restore:
                each.restore(each.saved)


def _changes(written: list[Write]) -> list[Write]:
    return [write for write in written if not write.is_tally or lift(write.value).tensors]


def _check_step(written: list[Write], state: Survey) -> None:
    """One run stands for all the steps, or for those that the backward pass repeats."""
    if changed := _changes(written):
        raise ChangesState(
            f"scan's body changes {describe(changed[0])}, but under jit or with `checkpoint` it does not run once for "
            "each step. Keep state in the carry, and return what you collect as y."
        )
    for path, what in moved(state).items():
        raise RuntimeError(
            f"scan's body reads {what}, {path}, but under jit or with `checkpoint` it does not run once for each step. "
            "Get the values outside, and pass them in xs."
        )
