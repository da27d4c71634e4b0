"""Noticing that code draws random numbers, whether it runs or is traced."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from layers._torch.functorch import outside_transforms

_KEYS = torch._C._TorchDispatchModeKey
_DREW = (
    "A function under remat or scan drew from torch's global random generator, so the backward pass would see other "
    "numbers. Draw them outside and pass them in."
)


@contextlib.contextmanager
def refusing_random(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Raise if the block draws numbers on the host or on a device of these tensors."""
    if any(torch._C._get_dispatch_mode(key) for key in (_KEYS.FAKE, _KEYS.PROXY, _KEYS.FUNCTIONAL)):
        with _Refuse():  # a trace moves no generator
            yield
        return
    devices = {x.device for x in tensors if x.is_cuda}
    before = _states(devices)
    yield
    if before != _states(devices):
        raise RuntimeError(_DREW)


def _states(devices: set[torch.device]) -> list[bytes]:
    with outside_transforms():
        return [state.numpy().tobytes() for state in (torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices))]


class _Refuse(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags:
            # Fused attention and its like carry the tag even with their dropout switched off.
            values = {
                a.name: args[i] if i < len(args) else a.default_value for i, a in enumerate(func._schema.arguments)
            }
            if all((values | kwargs).get(name) != 0 for name in ("dropout_p", "dropout", "train", "training")):
                raise RuntimeError(_DREW)
        return func(*args, **kwargs)
