"""The private torch interfaces that the optimizers use."""

import torch
from torch._C._functorch import TransformType, get_interpreter_stack


def differentiating() -> bool:
    """Whether the caller runs inside `torch.func.grad`, `vjp`, `jvp` or a transform made of them."""
    if not torch._C._are_functorch_transforms_active():
        return False
    if torch.compiler.is_dynamo_compiling():  # Dynamo cannot read the stack
        return True
    return any(level.key() in (TransformType.Grad, TransformType.Jvp) for level in get_interpreter_stack())
