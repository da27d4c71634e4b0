"""Frozen weights in 4-bit NormalFloat (NF4), from QLoRA (Dettmers et al., arXiv:2305.14314).

Each block of 64 weights has one scale, and each weight is one of 16 levels of it. The kernels are bitsandbytes'. A
weight [..., outputs, inputs] becomes one uint8 tensor [..., outputs, 36 bytes a block], so that it keeps its name and
shards by rows. A row holds its codes, two to a byte, and then its float32 scales.

A product dequantises its whole matrix, which is cheap beside many tokens, but makes decoding slower than in bfloat16.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._core.kernels import register_kernel
from layers._core.torch.dynamo import in_graph
from layers._core.torch.functorch import inside_jvp_rule
from layers._experts.rules import grouped_product

_BLOCK, _CODE_BYTES, _BYTES = 64, 32, 36  # the weights in a block, the bytes of their codes, and those with the scale
_CHUNK = 1 << 24  # weights that are quantised at a time


def is_packed(weight: Tensor) -> bool:
    return weight.dtype == torch.uint8 and weight.dim() > 1 and weight.shape[-1] % _BYTES == 0 < weight.shape[-1]


def packed_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-1], -(-shape[-1] // _BLOCK) * _BYTES


def scales_of(packed: Tensor) -> Tensor:
    """float32 [..., outputs, blocks]: the largest magnitude in each block."""
    return packed[..., packed.shape[-1] // _BYTES * _CODE_BYTES :].contiguous().view(torch.float32)


def kernels() -> Any:
    try:
        import bitsandbytes  # noqa: F401 (it defines the operators, and is slow to import)
    except ImportError as error:
        raise ImportError("Weights in 4 bits need bitsandbytes. Install it: pip install 'funczoo[nf4]'") from error
    return torch.ops.bitsandbytes


def quantize(weight: Tensor) -> Tensor:
    """[..., outputs, inputs] -> its packed form. Zeros fill a row's last block."""
    packed = weight.new_empty(packed_shape(weight.shape), dtype=torch.uint8)
    if weight.is_meta:
        return packed
    rows = max(_CHUNK // weight.shape[-1], 1)
    for part, out in zip(weight.flatten(0, -2).split(rows), packed.flatten(0, -2).split(rows), strict=True):
        whole_blocks = F.pad(part.detach().float(), (0, -part.shape[1] % _BLOCK)).contiguous()
        codes, scales = kernels().quantize_4bit(whole_blocks, _BLOCK, "nf4", torch.uint8)
        torch.cat([codes.view(len(part), -1), scales.view(len(part), -1).view(torch.uint8)], 1, out=out)
    return packed


def as_dense(weight: Tensor, inputs: int, dtype: torch.dtype) -> Tensor:
    """A weight, packed or not, as [..., outputs, inputs] in `dtype`."""
    return _DEQUANTIZE(weight, inputs, dtype, None) if is_packed(weight) else weight.to(dtype)


@in_graph
def packed_product(x: Tensor, packed: Tensor, ends: Tensor | None = None) -> Tensor:
    """x [..., inputs] @ weight.T, or with `ends` as `grouped_product`. Only the packed form waits for the gradient."""
    return _Product.apply(x, packed, ends, x.shape[-1], False)


class _Product(torch.autograd.Function):
    """x times the weight's transpose, or with `back` the weight. It is linear, so its derivatives are itself."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, packed: Tensor, ends: Tensor | None, inputs: int, back: bool) -> Tensor:
        weight = _DEQUANTIZE(packed, inputs, x.dtype, x)
        weight = weight.mT if back else weight
        return F.linear(x, weight) if ends is None else grouped_product(x, weight, ends)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, packed, ends, ctx.inputs, ctx.back = inputs
        ctx.save_for_backward(packed, ends)
        ctx.save_for_forward(packed, ends)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return _Product.apply(cotangent, *ctx.saved_tensors, ctx.inputs, not ctx.back), None, None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        with inside_jvp_rule():
            return _Product.apply(tangent, *ctx.saved_tensors, ctx.inputs, ctx.back)


def _dequantize(packed: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None) -> Tensor:
    """`after` is not read. It keeps a compiler from making the result early, or once for two products."""
    blocks = packed.shape[-1] // _BYTES
    codes = packed[..., : blocks * _CODE_BYTES].contiguous().view(-1, 1)
    shape, made = (packed.shape[:-1].numel(), blocks * _BLOCK), torch.float32 if dtype == torch.float64 else dtype
    weight = kernels().dequantize_4bit(codes, scales_of(packed).flatten(), _BLOCK, "nf4", shape, made)
    return weight.view(*packed.shape[:-1], -1)[..., :inputs].to(dtype).contiguous()


def _dequantize_mapped(info: Any, dims: Any, packed: Tensor, inputs: int, dtype: torch.dtype, after: Any) -> Any:
    if dims[0] is None:
        return _DEQUANTIZE(packed, inputs, dtype, after), None
    return _DEQUANTIZE(packed.movedim(dims[0], 0), inputs, dtype, after), 0


_NAME = "funczoo::dequantize_nf4"
torch.library.define(_NAME, "(Tensor packed, int inputs, ScalarType dtype, Tensor? after) -> Tensor")
torch.library.impl(_NAME, "default", _dequantize)
torch.library.register_fake(_NAME, lambda x, inputs, dtype, _: x.new_empty(*x.shape[:-1], inputs, dtype=dtype))
torch.library.register_vmap(_NAME, _dequantize_mapped)
_DEQUANTIZE = torch.ops.funczoo.dequantize_nf4.default
register_kernel(_DEQUANTIZE, lambda _, packed, *rest: packed.numel())
