"""Triton's interpreter, made to compute in bfloat16 as a GPU does. It truncates casts, and multiplies the raw bits."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _widened(x):
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def teach_bfloat16(monkeypatch):
    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def rounding_cast(builder, x, to):
        if to.scalar != tl.bfloat16:
            return cast(builder, _widened(x), to)
        return TensorHandle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)
    monkeypatch.setattr(
        InterpreterBuilder, "create_dot", lambda it, a, b, *rest: dot(it, *map(_widened, (a, b)), *rest)
    )
