"""A check of a tensor's value that a traced graph keeps."""

import torch
from torch import Tensor

from layers._core.torch.dynamo import in_graph
from layers._core.torch.functorch import unwrap


@in_graph
def require(condition: Tensor, message: str) -> None:
    """Raise a RuntimeError unless `condition` [] holds. A GPU is not waited for: it prints the message, and stops."""
    torch._assert_async(unwrap(condition)[0].all(), message)  # the operator has no rule for vmap
