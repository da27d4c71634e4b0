"""Functions from tensors to tensors, and their derivatives."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from layers._core.torch.functorch import needs_gradient
from layers._core.torch.randomness import refusing_random

T = TypeVar("T")
Tensors = Sequence[Tensor]
Choice = tuple[bool, ...]


class Flat(NamedTuple):
    """A function that reads no tensor but its arguments. Two with equal keys compute the same."""

    key: Hashable
    fn: Callable[..., Tensors]
    derivatives: str = ""  # those that made it from the user's function, in turn: "v" for a vjp, "j" for a jvp


def autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    return tuple((d, torch.get_autocast_dtype(d)) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d))


@contextlib.contextmanager
def autocast_as(state: tuple[tuple[str, torch.dtype], ...]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if state != autocast_state():
            for device, dtype in (dict(autocast_state()) | dict(state)).items():
                stack.enter_context(torch.autocast(device, dtype, enabled=device in dict(state), cache_enabled=False))
        yield


def select(values: Sequence[T], which: Sequence[bool]) -> list[T]:
    return [value for value, chosen in zip(values, which, strict=True) if chosen]


def replace(values: Sequence[Any], which: Sequence[bool], others: Sequence[Any]) -> list[Any]:
    """`values`, with the chosen ones replaced by `others` in turn."""
    rest = iter(others)
    return [next(rest) if chosen else value for value, chosen in zip(values, which, strict=True)]


def cut(values: Sequence[T], *sizes: int) -> list[list[T]]:
    """Consecutive parts of these sizes, and the rest."""
    ends = list(itertools.accumulate(sizes))
    return [list(values[start:end]) for start, end in zip([0, *ends], [*ends, None], strict=True)]


def is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _again(flat: Flat, inputs: Tensors, which: Choice) -> Callable[..., Tensors]:
    """The floating outputs as a function of the chosen inputs. They must be what the first run gave."""

    def fn(*chosen: Tensor) -> Tensors:
        with refusing_random(inputs):
            return tuple(filter(is_inexact, flat.fn(*replace(inputs, which, chosen))))

    return fn


def _vjp(f: Callable[..., Tensors], primals: Tensors, cotangents: Tensors, keep_graph: bool) -> Tensors:
    pull = torch.func.vjp(f, *primals)[1]
    return pull(tuple(cotangents), retain_graph=keep_graph, create_graph=keep_graph)


def pullback(flat: Flat, wanted: Choice, live: Choice) -> Flat:
    """(inputs, a cotangent for each live one of the floating outputs) -> the gradients of the wanted inputs."""

    def fn(*tensors: Tensor) -> Tensors:
        inputs, cotangents = tensors[: len(wanted)], tensors[len(wanted) :]
        again, keep_graph = _again(flat, inputs, wanted), needs_gradient(*tensors)
        return _vjp(lambda *xs: tuple(select(again(*xs), live)), select(inputs, wanted), cotangents, keep_graph)

    return Flat(("pullback", flat.key, wanted, live), fn, flat.derivatives + "v")


def pushforward(flat: Flat, moving: Choice) -> Flat:
    """(inputs, a tangent for each moving input) -> the tangents of the floating outputs.

    The double-vjp trick: the pullback is linear in its cotangents, so its own pullback is the jvp. It costs more than
    torch.func.jvp, which fails when it is traced inside a Function's jvp rule.
    """

    def fn(*tensors: Tensor) -> Tensors:
        inputs, tangents = tensors[: len(moving)], tensors[len(moving) :]
        keep_graph = needs_gradient(*tensors)
        outputs, pull = torch.func.vjp(_again(flat, inputs, moving), *select(inputs, moving))[:2]
        zeros = [torch.zeros_like(y) for y in outputs]
        return _vjp(lambda *cotangents: pull(cotangents, create_graph=True), zeros, tangents, keep_graph)

    return Flat(("pushforward", flat.key, moving), fn, flat.derivatives + "j")
