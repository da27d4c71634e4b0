"""Looking into the operations of a traced graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from layers._core import TensorSpec, isolated

_fake_mode = functools.cache(FakeTensorMode)  # making one takes longer than most operations
_RESULTS: dict[Any, Any] = {}  # a pass asks the same for every layer


def run_on_fakes(op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """op's result for the fake values of a graph's nodes, which may belong to different fake modes."""
    key = op, repr((fx.node.map_aggregate(args, _described), kwargs))
    if (found := _RESULTS.get(key)) is None:
        with isolated(), _fake_mode():
            found = op(*tree_map_only(Tensor, lambda x: TensorSpec.of(x).empty(), args), **kwargs)
        if isinstance(op, torch._ops.OpOverload):
            _RESULTS[key] = found
    return found


@functools.cache
def fake_of(spec: TensorSpec) -> Tensor:
    return run_on_fakes(spec.empty, (), {})


def _described(x: Any) -> Any:
    return repr(TensorSpec.of(x)) if isinstance(x, Tensor) else x


def is_view(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and (
        node.target.is_view or node.target is torch.ops.aten._unsafe_view.default
    )


def returns_nothing(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and not node.target._schema.returns


def tags(node: fx.Node) -> Sequence[torch.Tag]:
    return node.target.tags if isinstance(node.target, torch._ops.OpOverload) else ()


def namespace(node: fx.Node) -> str:
    return node.target.namespace if isinstance(node.target, torch._ops.OpOverload) else ""


def has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except Exception:
        return False
    return True
