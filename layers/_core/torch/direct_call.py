"""Calling Inductor's generated code without torch's wrappers round it, which take longer than a small piece does.

They switch off Dynamo, grad mode and autocast, as `jit` already has. They may also rearrange arguments and results,
and the first call ends the work on Inductor's caches. So that call goes through them, and shows whether they do more.
Importing this module imports Inductor.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from torch import Tensor
from torch._inductor.output_code import CompiledFxGraph
from torch.autograd.graph import increment_version

Run = Callable[..., Sequence[Tensor]]


@contextlib.contextmanager
def noting_code() -> Iterator[list[Any]]:
    """Collects what Inductor compiles or loads meanwhile."""
    found, post_compile = list[Any](), CompiledFxGraph.post_compile

    def noting(code: Any, *args: Any, **kwargs: Any) -> Any:
        found.append(code)
        return post_compile(code, *args, **kwargs)

    with mock.patch.object(CompiledFxGraph, "post_compile", noting):
        yield found


def directly(wrapped: Run, code: Any, stores: Sequence[int]) -> Run:
    """`wrapped`, which calls `code`, and overwrites the inputs at `stores`."""
    generated, is_direct, is_first = code.current_callable, False, True

    def first(*tensors: Tensor) -> Sequence[Tensor]:
        nonlocal is_direct
        calls = []

        def watched(inputs: list[Tensor]) -> Any:
            same = _same(inputs, tensors)  # before the code empties the list
            calls.append((same, results := generated(inputs)))
            return results

        with mock.patch.object(code, "current_callable", watched):
            results = wrapped(*tensors)
        is_direct = len(calls) == 1 and calls[0][0] and _same(calls[0][1], results)
        return results

    def run(*tensors: Tensor) -> Sequence[Tensor]:
        nonlocal is_first
        if not is_direct:
            call, is_first = first if is_first else wrapped, False
            return call(*tensors)
        if stores:  # so that autograd notices, if it has saved one of them
            increment_version([tensors[i] for i in stores])
        return generated([*tensors])  # type: ignore[no-any-return]

    return run


def _same(a: Sequence[Tensor], b: Sequence[Tensor]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
