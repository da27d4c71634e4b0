"""The norm of a whole tree, and clipping by it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from zoo._errors import InputError
from zoo.optim._base import Optimizer, Params, check_alike, untracked, widen


def global_norm(tree: Any) -> Tensor:
    """The Euclidean norm [] of all tensors in nested dicts, tuples and lists, in at least float32.

    The result is a plain tensor, equal on every rank. Leaves sharded over the same ranks share one all-reduce.

    >>> global_norm({"a": torch.tensor([3.0]), "b": torch.tensor([[4.0]])})
    tensor(5.)
    """
    groups: dict[tuple, list[Tensor]] = {}
    for x in map(widen, _leaves(tree)):
        # Not `vector_norm`, which loses digits over millions of float32 values on a CPU.
        square = (x * x).sum()
        # A DTensor's sum is still partial. Stacking those of one layout puts off the all-reduce until the end.
        layout = getattr(square, "device_mesh", None), getattr(square, "placements", None)
        groups.setdefault(layout, []).append(square)
    if not groups:
        return torch.zeros(())
    sums = [torch.stack(squares).sum() for squares in groups.values()]
    first, *rest = [s.full_tensor() if hasattr(s, "full_tensor") else s for s in sums]
    total = sum(rest, first)
    zero = total == 0  # where the slope of sqrt is infinite
    return total.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def clip_by_global_norm(max_norm: float) -> Optimizer:
    """Scale all gradients down together to a norm of at most `max_norm`, as `torch.nn.utils.clip_grad_norm_` does.

    >>> clip, params = clip_by_global_norm(1.0), {"w": torch.zeros(2)}
    >>> clip.update({"w": torch.tensor([3.0, 4.0])}, clip.init(params), params)
    ({'w': tensor([0.6000, 0.8000])}, {})
    """
    if not isinstance(max_norm, int | float) or not max_norm > 0:
        raise InputError(f"max_norm must be a positive number, got {max_norm!r}. For no clipping, leave it out.")

    def update(grads: Params, state: dict, params: Params) -> tuple[Params, dict]:
        check_alike(params, grads=grads)
        with untracked():
            scale = (max_norm / (global_norm(grads) + 1e-6)).clamp_max(1)
            return {name: widen(grads[name]) * scale for name in sorted(grads)}, state

    return Optimizer(lambda params: {}, update)


def _leaves(tree: Any) -> Iterator[Tensor]:
    """Dicts are read in sorted order, so that not even rounding depends on the order of their keys."""
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, Mapping | tuple | list):
        for child in [tree[key] for key in sorted(tree)] if isinstance(tree, Mapping) else tree:
            yield from _leaves(child)
    else:
        raise InputError(f"global_norm takes tensors in dicts, tuples and lists, but found {type(tree).__name__}.")
