"""The loop's view of a step, which is a `TrainStep` or any function of the user's."""

import functools
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

import parallel
from zoo._errors import InputError, warn
from zoo._training.run.metrics import BEFORE
from zoo._training.step.api import Metrics, TrainStep
from zoo._training.step.state import TrainState
from zoo.optim._rates import learning_rates

Step = Callable[[TrainState, Any], tuple[TrainState, Mapping[str, Any]]]
Evaluate = Callable[[TrainState, Iterable[Any]], Any]


class Stepper:
    def __init__(self, step: Step, evaluate: Evaluate | None, mesh: Any) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function of (state, batch), got {type(step).__name__}.")
        self._step, self._ours = step, step if isinstance(step, TrainStep) else None
        self.is_ours = self._ours is not None
        self.draws_its_batches = self._ours is not None and self._ours._draws_its_batches
        self.donates = self._ours is not None and self._ours._donate
        self.mesh = mesh if self._ours is None else self._ours._mesh
        if self.is_ours and mesh is not None and mesh is not self.mesh:
            raise InputError("mesh= is for a step of your own. Give the mesh to zoo.train_step alone.")
        self._evaluate = _with_metrics(evaluate or getattr(step, "evaluate", None))

    @property
    def evaluates(self) -> bool:
        return callable(self._evaluate)

    @property
    def compiles(self) -> int:
        count = getattr(self._step, "compiles", 0)  # as `parallel.jit` counts them too
        return count if isinstance(count, int) else 0

    @property
    def remat(self) -> str | None:
        """The policy that remat="auto" chose last."""
        return None if self._ours is None else getattr(self._ours._step, "latest", None)

    def identity(self) -> dict[str, Any]:
        return {} if self._ours is None else self._ours._identity()

    def take(self, state: TrainState, batch: Any, number: int) -> tuple[TrainState, Metrics]:
        """Step `number`, counted from 1. It does not wait for the device."""
        if self._ours is None:
            return _checked(self._step(state, batch), number)
        try:
            rates = learning_rates(self._ours._optimizer, state.opt_state)  # before the state is donated
        except (LookupError, TypeError, ValueError):  # the state of another optimizer, which the step will name
            rates = {}
        state, metrics = self._ours(state, batch)
        return state, metrics | {name: x for name, x in rates.items() if name not in metrics}

    def check_count(self, state: TrainState, done: int) -> None:
        """It waits for the device. Checkpoints and the order of the data go by `state.step`."""
        if not self.is_ours and int(state.step) != done:
            raise InputError(
                f"After {done} batch{'es' * (done > 1)} state.step is {int(state.step)}. A step must add 1 to it, or "
                "leave it to the loop."
            )

    def held_out(self, state: TrainState, batches: Iterable[Any]) -> dict[str, Any]:
        """The loss and its own metrics, under their names in `metrics.jsonl`."""
        result = self._evaluate(state, batches)
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not _is_number(loss) or not isinstance(metrics, Mapping):
            raise TypeError(f"evaluate must return the loss, or the loss and a dict of metrics, got {result!r:.200}.")
        found = {f"held_out_{name}": x.tolist() for name, x in _tensors({**metrics, "loss": loss}).items()}
        if found.pop(BEFORE, None) is not None:
            warn(f"A run records {BEFORE!r} itself, so 'loss_before' is left out for the held-out data. Rename it.")
        return found


def _with_metrics(evaluate: Any) -> Any:
    is_ours = getattr(evaluate, "__func__", None) is TrainStep.evaluate
    return functools.partial(evaluate, return_metrics=True) if is_ours else evaluate


def _checked(result: Any, number: int) -> tuple[TrainState, Metrics]:
    pair = result if isinstance(result, tuple) and len(result) == 2 else (None, None)
    state, metrics = pair
    if not isinstance(state, TrainState) or not isinstance(metrics, Mapping):
        found = tuple(type(x).__name__ for x in result) if isinstance(result, tuple) else type(result).__name__
        raise TypeError(f"A step must return (state, metrics), a zoo.TrainState and a dict, got {found}.")
    if not _is_number(metrics.get("loss")):
        raise TypeError(f'A step\'s metrics need a "loss" that is one number. They have {list(metrics)}.')
    if not isinstance(state.step, Tensor) or state.step.dim() or state.step.dtype != torch.int64:
        raise TypeError(f"state.step must stay an int64 tensor, as `state.step + 1` is, got {state.step!r:.100}.")
    return state.replace(step=state.step.clamp(min=number)), _tensors(metrics)


def _is_number(x: Any) -> bool:
    return isinstance(x, numbers.Real) or (isinstance(x, Tensor) and not x.dim())


def _tensors(metrics: Mapping[str, Any]) -> Metrics:
    for name, x in metrics.items():
        if not isinstance(name, str) or not isinstance(x, Tensor | numbers.Real):
            raise TypeError(f"Metrics are tensors or numbers with names, but {name!r} is {type(x).__name__}.")
        if isinstance(x, Tensor) and x.is_complex():
            raise TypeError(f"Metrics are real, but {name!r} is {x.dtype}.")
    return parallel.gather({name: as_tensor(x) for name, x in metrics.items()})


def as_tensor(x: Any) -> Tensor:
    """A number keeps all its digits."""
    if isinstance(x, Tensor):
        return x.detach()
    return torch.tensor(x, dtype=None if isinstance(x, numbers.Integral) else torch.float64)
