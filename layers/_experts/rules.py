"""The rules for grad, jvp and vmap. Each operator is bilinear, and its derivatives are the two operators again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import layers._experts.ops  # noqa: F401 (it defines the operators)
from layers._core.torch.dynamo import in_graph
from layers._core.torch.functorch import inside_jvp_rule


@in_graph
def grouped_product(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Each row of x [N, I] times the transpose of its group's weight [G, O, I]: [N, O], in x's dtype."""
    return _Product.apply(x, weight, ends)


def grouped_outer_square(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """The squared norm [] of the weight's gradient in `grouped_product`, for the cotangent dy. It has no derivative."""
    return torch.ops.funczoo.grouped_outer_square(dy.detach(), x.detach(), ends)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs)
    ctx.save_for_forward(*inputs)
    ctx.set_materialize_grads(False)


def _by_broadcasting(apply: Callable[..., Tensor]) -> Callable[..., Any]:
    """A vmap rule that copies no shared weight, as folding it into a batch would."""

    def rule(info: Any, in_dims: tuple[int | None, ...], *args: Tensor) -> Any:
        return apply(*(x[None] if dim is None else x.movedim(dim, 0) for x, dim in zip(args, in_dims, strict=True))), 0

    return rule


torch.library.register_vmap("funczoo::grouped_outer_square", _by_broadcasting(grouped_outer_square))


def _pull(ctx: Any, cotangent: Tensor | None, *rules: Callable[[], Tensor]) -> Any:
    gradients = (
        rule().to(x.dtype).sum_to_size(x.shape) if wanted and cotangent is not None else None
        for rule, x, wanted in zip(rules, ctx.saved_tensors, ctx.needs_input_grad, strict=False)
    )
    return *gradients, None


def _push(apply: Callable[..., Tensor], ctx: Any, ta: Tensor | None, tb: Tensor | None) -> Tensor:
    with inside_jvp_rule(*ctx.saved_tensors) as (a, b, ends):
        first, *rest = (apply(*pair, ends) for pair in ((ta, b), (a, tb)) if all(x is not None for x in pair))
        return sum(rest, first)


class _Product(torch.autograd.Function):
    setup_context = staticmethod(_save)
    vmap = staticmethod(_by_broadcasting(lambda *args: _Product.apply(*args)))

    @staticmethod
    def forward(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        return torch.ops.funczoo.grouped_product(x, weight, ends)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight, ends = ctx.saved_tensors
        return _pull(ctx, dy, lambda: _Product.apply(dy, weight.mT, ends), lambda: _Outer.apply(dy, x, ends))

    @staticmethod
    def jvp(ctx: Any, tx: Tensor | None, tweight: Tensor | None, _: None) -> Tensor:
        return _push(_Product.apply, ctx, tx, tweight)


class _Outer(torch.autograd.Function):
    setup_context = staticmethod(_save)
    vmap = staticmethod(_by_broadcasting(lambda *args: _Outer.apply(*args)))

    @staticmethod
    def forward(y: Tensor, x: Tensor, ends: Tensor) -> Tensor:
        return torch.ops.funczoo.grouped_outer(y, x, ends)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        y, x, ends = ctx.saved_tensors
        return _pull(ctx, dout, lambda: _Product.apply(x, dout, ends), lambda: _Product.apply(y, dout.mT, ends))

    @staticmethod
    def jvp(ctx: Any, ty: Tensor | None, tx: Tensor | None, _: None) -> Tensor:
        return _push(_Outer.apply, ctx, ty, tx)
