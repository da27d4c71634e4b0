"""A check of a tensor's value that a traced graph keeps."""

import torch
from torch import Tensor
from torch._C import _functorch

from layers._core.torch.dynamo import in_graph


@in_graph
def require(condition: Tensor, message: str) -> None:
    """Raise a RuntimeError unless `condition` [] holds. A GPU is not waited for: it prints the message, and stops."""
    while _functorch.is_functorch_wrapped_tensor(condition):
        condition = _functorch.get_unwrapped(condition)  # the operator has no rule for vmap
    torch._assert_async(condition.all(), message)
