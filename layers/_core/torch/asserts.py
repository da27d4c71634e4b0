"""A check of a tensor's value that a traced graph keeps."""

import torch
from torch import Tensor


def require(condition: Tensor, message: str) -> None:
    """Raise a RuntimeError unless `condition` [] holds. A GPU is not waited for: it prints the message, and stops."""
    torch._assert_async(condition, message)
