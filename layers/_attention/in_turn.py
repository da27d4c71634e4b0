"""The backward passes of one softmax's blocks of keys, one after another, with one running sum for dq.

That sum is changed in place, so this is no operator and has no derivatives. `jit` calls it in place of
`attention_backward`, once a graph is final.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layers._attention.block import Block
from layers._core.flat import autocast_as
from layers._kernels import hopper as devices


def gains_in_turn(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None,
    learned: Tensor | None, options: str, constants: Sequence[Tensor],
) -> bool:  # fmt: skip
    """Whether `attention_backward` would take Hopper's one pass, which has such a sum. No values are read."""
    block = Block(options, constants)
    if not devices.runs_gluon(q) or block.modifies:
        return False
    from layers._attention import hopper

    scores = next(block.parts(learned, k.shape[1]))
    return hopper.supports_backward(q, v, scores) and hopper.fits_one_pass(q.shape[3], v.shape[3])


def backward_in_turn(earlier: Any, last: bool, *arguments: Any) -> tuple[Any, Tensor, Tensor]:
    """`attention_backward`, for arguments that `gains_in_turn`. Only the `last` block gives dq, for all the blocks.

    The others give the next one's `earlier` in its place, which that uses up. The first takes None.
    """
    from layers._attention import hopper

    q, k, *inputs, learned, options, constants = arguments
    # This setting may change after compiling, and rules out the one pass.
    if isinstance(earlier, Tensor) or (earlier is None and torch.are_deterministic_algorithms_enabled()):
        dq, dk, dv = torch.ops.funczoo.attention_backward(*arguments)
        total = dq.float() if earlier is None else earlier.add_(dq)
        return total.to(q.dtype) if last else total, dk, dv
    with autocast_as(()):
        parts = Block(options, constants).parts(learned, k.shape[1])
        return hopper.backward(q, k, *inputs, *parts, earlier=earlier, last=last)
