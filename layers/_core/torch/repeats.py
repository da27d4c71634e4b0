"""A short cut through make_fx for an elementwise operation that it has already met with the same layouts.

An optimizer does the same twenty to every weight, and they would take most of a train step's trace.
"""

from collections.abc import Callable, Hashable
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._subclasses.fake_impls import fast_detach
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import _ProxyTensor, get_proxy_mode, get_proxy_slot, set_proxy_slot
from torch.utils._python_dispatch import TorchDispatchMode

from layers._core.torch.randomness import is_draw
from layers._core.torch.zeros import MAKE_ZEROS, Zeros

_DETACH, _SUM = torch.ops.aten.detach.default, torch.ops.aten.sum.default
_TANGENT_LIKE = torch.ops.aten._new_zeros_with_same_feature_meta.default
_VALUES = bool, int, float, str, type(None)


class Repeats(TorchDispatchMode):
    """Enter it inside the traced function."""

    supports_higher_order_operators = True  # it passes them on

    def __init__(self, fakes: FakeTensorMode, on_draw: Callable[[], None]) -> None:
        super().__init__()
        self._fakes, self._proxies = fakes, get_proxy_mode()
        self._tracer: Any = self._proxies and self._proxies.tracer
        self._results: dict[Hashable, FakeTensor] = {}
        self._zeros, self._on_draw = Zeros(), on_draw  # a mode of their own would slow every operation

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_draw(op, args, kwargs or {}):
            self._on_draw()
        if (op is MAKE_ZEROS or self._zeros.known) and (zeros := self._zeros.call(op, args, kwargs or {})) is not None:
            return zeros
        if op is _TANGENT_LIKE:  # a result from the fakes' cache would lose its offset and the size of its storage
            with mock.patch.object(self._fakes, "cache_enabled", False):
                return op(*args, **kwargs or {})
        if kwargs or not (op is _DETACH or op is _SUM or _is_elementwise(op)) or get_proxy_mode() is not self._proxies:
            return op(*args, **kwargs or {})
        nodes = tuple(x if type(x) in _VALUES else self._node(x) for x in args)
        if NotImplemented in nodes:
            return op(*args)
        key = op, torch.get_default_dtype(), *map(_facts, args)
        if (like := self._results.get(key)) is None:
            result = op(*args)
            made = self._node(result)
            if made is not NotImplemented and made.target is op:  # and not the last of several in its place
                self._results[key] = made.meta["val"]
            return result
        node = self._tracer.graph.call_function(op, nodes)
        node.meta["val"] = like
        result = fast_detach(self._fakes, args[0]) if op is _DETACH else self._new(like)
        set_proxy_slot(result, self._tracer, _ProxyTensor(fx.Proxy(node, self._tracer), None))
        return result

    def _node(self, x: Any) -> Any:
        """NotImplemented for all but a plain traced tensor. make_fx works out the values of constants."""
        plain = type(x) is FakeTensor and x.layout == torch.strided and x.constant is None
        slot = get_proxy_slot(x, self._tracer, None) if plain else None
        return NotImplemented if slot is None or slot.constant is not None else slot.proxy.node

    def _new(self, like: FakeTensor) -> FakeTensor:
        with torch._C._DisableTorchDispatch():
            meta = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
        return FakeTensor(self._fakes, meta, like.fake_device)


def _is_elementwise(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload) and torch.Tag.pointwise in op.tags and not op._schema.is_mutable


def _facts(x: Any) -> Hashable:
    if not isinstance(x, FakeTensor):
        return repr(x)  # 1, 1.0 and True are equal as keys
    return x.shape, x.stride(), x.dtype, x.fake_device, x.is_conj(), x.is_neg()
