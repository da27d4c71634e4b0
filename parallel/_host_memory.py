"""Tensors that wait in the host's pinned memory between two steps, such as an optimizer's moments.

Both moves are operators that are correct wherever they stand. `jit` then orders them and overlaps them, in
`_jit/passes/updates.py`. Without a GPU they are plain copies, so that the same graph can be run and measured.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from parallel._torch.dtensor import from_local, to_local

_MARK = "_funczoo_on_host"  # on a CPU or the meta device, nothing else tells such a tensor apart


def to_host(x: Tensor) -> Tensor:
    """A copy on the host; of a DTensor, of this rank's share. A scalar stays where it is."""
    if not x.dim():
        return x
    setattr(moved := _on_share(TO_HOST, x), _MARK, True)
    return moved


def to_device(x: Tensor, device: torch.device) -> Tensor:
    return _on_share(lambda share: TO_DEVICE(share, device), x) if x.dim() else x


def is_from_to_host(x: Tensor) -> bool:
    """Whether `to_host` returned this very object."""
    return hasattr(x, _MARK)


def on_accelerator(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Without those that wait on the host, unless all do. The meta device stands in for a GPU."""
    all_on_host = all(x.is_cpu for x in tensors)
    return [x for x in tensors if all_on_host or not (x.is_cpu or is_from_to_host(x))]


def pinned_size(size: int) -> int:
    """The bytes that torch takes for so many of pinned memory: the next power of two."""
    return 1 << (size - 1).bit_length()


def bytes_on_host(x: Tensor) -> int:
    """Of this rank's share."""
    (share,), _ = to_local([x])
    if share.nbytes and (is_from_to_host(x) if x.is_meta else share.is_cpu and share.is_pinned()):
        return pinned_size(share.nbytes)
    return share.nbytes * share.is_cpu


def _on_share(move: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    (share,), placed = to_local([x])
    return from_local([move(share)], placed)[0]


def _empty_on_host(x: Tensor, pinned: bool) -> Tensor:
    device = "meta" if x.device.type == "meta" else "cpu"
    return torch.empty(x.shape, dtype=x.dtype, device=device, pin_memory=pinned)


def _to_device(x: Tensor, device: torch.device) -> Tensor:
    # On the current stream, so that whatever reads it comes after it.
    return torch.empty(x.shape, dtype=x.dtype, device=device).copy_(x, non_blocking=True)


torch.library.define("funczoo::to_host", "(Tensor x) -> Tensor")
torch.library.impl("funczoo::to_host", "default", lambda x: _empty_on_host(x, x.is_cuda).copy_(x))
torch.library.register_fake("funczoo::to_host", lambda x: _empty_on_host(x, False))
torch.library.define("funczoo::to_device", "(Tensor x, Device device) -> Tensor")
torch.library.impl("funczoo::to_device", "default", _to_device)
torch.library.register_fake("funczoo::to_device", lambda x, device: x.new_empty(x.shape, device=device))
TO_HOST, TO_DEVICE = torch.ops.funczoo.to_host.default, torch.ops.funczoo.to_device.default
