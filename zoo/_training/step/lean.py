"""What a step does for lean state: gradients in a dtype of their own, and moments that wait on the host."""

import warnings

import torch
from torch import Tensor

from layers._core import Params
from parallel._internal import is_from_to_host, to_device, to_host

_MOST_PARTS = 64  # in a 16-bit sum. From 256 on, a part can be less than half of its last digit.


def check_grad_dtype(dtype: torch.dtype | None) -> None:
    if dtype not in (None, torch.float32, torch.bfloat16):
        raise ValueError(f"grad_dtype must be torch.float32 or torch.bfloat16, got {dtype!r}.")


def kept_in(dtype: torch.dtype | None, grads: Params, parts: int) -> Params:
    """One part's gradients, in the dtype in which they wait and are added up."""
    grads = grads if dtype is None else {name: g.to(dtype) for name, g in grads.items()}
    if parts > _MOST_PARTS and any(g.dtype == torch.bfloat16 for g in grads.values()):
        warnings.warn(
            f"The gradients of {parts} parts are added up in bfloat16, which loses much of the later ones. Use "
            f"--grad-dtype float32 (grad_dtype=), or at most {_MOST_PARTS} parts.",
            stacklevel=1,
        )
    return grads


def new_or_old(condition: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """`torch.where` for a condition []. Offloaded state is chosen on the device, and `jit` drops the round trip."""
    if not is_from_to_host(new):
        return torch.where(condition, new, old.to(new.dtype))
    new, old = (to_device(x, condition.device) for x in (new, old))
    return to_host(torch.where(condition, new, old.to(new.dtype)))
