"""Linear layers whose products take float8 operands, forward and backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._core.torch.dynamo import in_graph
from layers._core.torch.functorch import inside_jvp_rule, vmap_levels
from layers._core.torch.scaled_mm import scaled_mm
from layers._nn.basic import Linear

_VALUES, _GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2  # gradients need the range more than the precision
MULTIPLE = 16  # of the sizes that the hardware takes


class Float8Linear(Linear):
    _takes_nf4 = False

    def forward(self, x: Tensor) -> Tensor:
        y = _linear(x.reshape(-1, x.shape[-1]), self.weight).reshape(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias.to(y.dtype)


@in_graph
def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return _Product.apply(x, weight, _largest(x), _largest(weight), _VALUES, x.dtype)


def _largest(x: Tensor) -> Tensor:
    """By rows first, which fuses into whatever makes x."""
    return x.detach().abs().amax(-1).amax().float()


def _quantized(x: Tensor, largest: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """x in `dtype`, and the factor [] that restores it.

    The factor is a power of two, so each value rounds alike whatever else is in the tensor, unless it underflows.
    """
    scale = (largest.clamp(min=1e-30) / torch.finfo(dtype).max).log2().ceil().exp2()
    return (x.float() * scale.reciprocal()).to(dtype), scale


class _Product(torch.autograd.Function):
    """a [M, K] @ b [N, K].T, given their largest magnitudes.

    Its derivatives are such products too, and pass straight through the rounding.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor, a_top: Tensor, b_top: Tensor, a_dtype: torch.dtype, dtype: torch.dtype) -> Tensor:
        if extra := -a.shape[1] % MULTIPLE:
            a, b = F.pad(a, (0, extra)), F.pad(b, (0, extra))
        (a, a_scale), (b, b_scale) = _quantized(a, a_top, a_dtype), _quantized(b, b_top, _VALUES)
        if a.is_cuda and not vmap_levels():
            if torch.cuda.get_device_capability(a.device) < (8, 9):
                raise RuntimeError('float8 products need an Ada or Hopper GPU, or newer. Use the precision "bfloat16".')
            return scaled_mm(a, b, a_scale, b_scale, dtype, fast=a_dtype == _VALUES)
        return (a.float() @ b.float().T * (a_scale * b_scale)).to(dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[:4])
        ctx.save_for_forward(*inputs[:4])
        ctx.dtypes = inputs[4:]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        (a, b, a_top, b_top), top, needs = ctx.saved_tensors, _largest(cotangent), ctx.needs_input_grad
        da = _Product.apply(cotangent, b.T, top, b_top, _GRADIENTS, a.dtype) if needs[0] else None
        db = _Product.apply(cotangent.T, a.T, top, a_top, _GRADIENTS, b.dtype) if needs[1] else None
        return da, db, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, a_tangent: Tensor, b_tangent: Tensor, *_: None) -> Tensor:
        with inside_jvp_rule(*ctx.saved_tensors) as (a, b, a_top, b_top):
            along_a = _Product.apply(a_tangent, b, _largest(a_tangent), b_top, *ctx.dtypes)
            return along_a + _Product.apply(a, b_tangent, a_top, _largest(b_tangent), *ctx.dtypes)
