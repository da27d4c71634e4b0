"""Two transforms that have no rule for an autograd.Function: `functionalize`, and the vmap from before torch.func.

The old vmap still serves `is_grads_batched=True` and `torch.autograd.functional`'s `vectorize=True`.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.autograd_function import custom_function_call
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI


def apply_batched(function: Any, *args: Any) -> Any:
    """function.apply(*args), by its own vmap rule if the old vmap maps an argument."""
    dims = [0 if isinstance(x, Tensor) and _functorch.is_legacy_batchedtensor(x) else None for x in args]
    if 0 not in dims:
        return function.apply(*args)
    level = torch._C._vmapmode_increment_nesting() - 1  # the only way to read it
    torch._C._vmapmode_decrement_nesting()
    plain = [x if dim is None else torch._remove_batch_dim(x, level, 1, 0) for x, dim in zip(args, dims, strict=True)]
    results, _ = function.vmap(SimpleNamespace(batch_size=len(plain[dims.index(0)])), dims, *plain)
    return tuple(torch._add_batch_dim(y, 0, level) for y in results)


_PURE: set[type] = set()
_refuse = custom_function_call.functorch_table[_functorch.TransformType.Functionalize]


def pure(function: Any) -> Any:
    """Marks a Function that changes no tensor and returns no view, so that `functionalize` may pass it by."""
    _PURE.add(function)
    return function


def _functionalize(interpreter: Any, function: Any, *args: Any) -> Any:
    if function not in _PURE:
        return _refuse(interpreter, function, *args)
    api = FunctorchFunctionalizeAPI(interpreter)
    plain = api.unwrap_tensors(args)
    with api.redispatch_to_next():
        results = function.apply(*plain)
    return api.wrap_tensors(results)


custom_function_call.functorch_table[_functorch.TransformType.Functionalize] = _functionalize
