"""Saving a Function's tensors where some may be None."""

from typing import Any

from torch import Tensor

from layers._core.flat import Tensors


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """Save for both modes. `restore` gives the tensors back with the Nones among them."""
    ctx.present = [x is not None for x in tensors]
    ctx.save_for_backward(*(x for x in tensors if x is not None))
    ctx.save_for_forward(*(x for x in tensors if x is not None))
    ctx.set_materialize_grads(False)


def restore(ctx: Any, saved: Tensors) -> list[Any]:
    rest = iter(saved)
    return [next(rest) if present else None for present in ctx.present]
