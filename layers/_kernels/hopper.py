"""Where our kernels for Hopper are used. Asking about any other device needs no Triton."""

import functools
import warnings

import torch
from torch import Tensor

FEWEST_ROWS = 8192  # an estimate of where a fused product saves more than preparing its operands costs
FEWEST_ADAPTED_ROWS = 4096  # with adapters it saves more, and the weights are read where they lie
# Attention in Gluon takes the host 0.2 ms longer to launch. These many scores make up for that, with heads of up to 128
# and with wider ones, where it gains more.
_FEWEST_SCORES, _FEWEST_WIDE_SCORES = 1 << 29, 1 << 27
_FEWEST_CAST = 1 << 22  # elements, from which our cast saves the GPU about what its launch costs the host
# Gluon's interface is not settled, so only the versions for which the kernels are known to compile.
GLUON_VERSIONS = "3.6.", "3.7.", "3.8.", "3.9."


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9


def takes_fused_products(x: Tensor) -> bool:
    """For a matrix that is a product's first operand, or its result."""
    return x.dtype == torch.bfloat16 and len(x) >= FEWEST_ROWS and _is_hopper(x.device)


def takes_adapted_products(x: Tensor) -> bool:
    """The same, where an adapter's product is added."""
    return x.dtype == torch.bfloat16 and len(x) >= FEWEST_ADAPTED_ROWS and runs_gluon(x)


def copy_rows(home: Tensor, x: Tensor) -> None:
    """home.copy_(x), for matrices of one shape, where each row of `home` is contiguous."""
    if (x.dtype, home.dtype) == (torch.bfloat16, torch.float32) and x.numel() >= _FEWEST_CAST and _is_hopper(x.device):
        from layers._kernels.casting import cast_into

        cast_into(home, x)
    else:
        home.copy_(x)


def fits_gluon(size: int, value_size: int) -> bool:
    """For the sizes of a head of keys and of values."""
    return 32 < max(size, value_size) <= 256 and size % 16 == value_size % 16 == 0


def takes_gluon_attention(q: Tensor, keys: int, value_size: int) -> bool:
    """For q [B, T, H, D], going by the sizes alone."""
    batch, length, heads, size = q.shape
    fewest = _FEWEST_SCORES if max(size, value_size) <= 128 else _FEWEST_WIDE_SCORES
    return runs_gluon(q) and fits_gluon(size, value_size) and batch * length * heads * keys >= fewest


def runs_gluon(x: Tensor) -> bool:
    return _is_hopper(x.device) and _has_gluon()


@functools.cache
def _has_gluon() -> bool:
    import triton

    if not (known := triton.__version__.startswith(GLUON_VERSIONS)):
        warnings.warn(
            f"The fastest kernels for this GPU need Triton {GLUON_VERSIONS[0]}x to {GLUON_VERSIONS[-1]}x, and this is "
            f"{triton.__version__}, so slower ones run. Install a torch that comes with one of those versions.",
            stacklevel=2,
        )
    return known
