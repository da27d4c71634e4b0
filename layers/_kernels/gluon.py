"""What our kernels in Gluon share. Gluon is Triton with its layouts and waits written out, and has no interpreter."""

import functools

from torch import Tensor
from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

REGISTERS = gl.constexpr(168)  # for each thread, when 12 warps fill a multiprocessor


@builtin
def _add_async(descriptor, at, source, _semantic=None):
    """Triton 3.6 has the instruction, but no function for it."""
    at = _semantic._convert_to_ir_values(at, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, at, source.handle)


# Their names differ between versions.
add_async = getattr(tma, "async_atomic_add", _add_async)
load_async = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
barrier = getattr(gl, "barrier", None) or gl.thread_barrier


class _Descriptor(TensorDescriptor):
    """Without the checks, which cost as much as a short launch. The driver refuses a misaligned tensor too."""

    def __post_init__(self) -> None:
        pass


_shared_layout = functools.cache(gl.NVMMASharedLayout)


def described(x: Tensor, block: list[int], swizzle: int = 128) -> TensorDescriptor:
    return _Descriptor(x, x.shape, x.stride(), block, _shared_layout(swizzle, 8 * x.itemsize, len(block)))


@gluon.jit
def buffers_for(source, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_shape, source.layout)  # noqa: RUF005


@gluon.jit
def barriers(COUNT: gl.constexpr, PARTIES: gl.constexpr):
    """Steps use them in turn, and each opens when so many parties have arrived."""
    ring = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for n in gl.static_range(COUNT):
        mbarrier.init(ring.index(n), PARTIES)
    return ring


@gluon.jit
def slot_of(ring, step):
    return (step.to(gl.uint32) % ring.shape[0]).to(gl.int32)


@gluon.jit
def of_step(ring, step):
    return ring.index(slot_of(ring, step))


@gluon.jit
def wait(ring, step):
    """The round of steps before the first counts as done."""
    later = (step + 2 * ring.shape[0]).to(gl.uint32)
    mbarrier.wait(of_step(ring, later), (later // ring.shape[0] & 1).to(gl.int32))
