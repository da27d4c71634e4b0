"""Noticing that code draws random numbers or seeds torch's generators, whether it runs or is traced."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from layers._core.torch.functorch import outside_transforms

_KEYS = torch._C._TorchDispatchModeKey
_DREW = (
    "A function under remat or scan drew from torch's global random generator, so the backward pass would see other "
    "numbers. Draw them outside and pass them in, or from a seed, with layers.random or layers.dropout."
)
_SEEDED = (
    "A function under jit seeds torch's global generator or sets its state, as `manual_seed`, `fork_rng` and "
    "torch.utils.checkpoint do, which would happen only when it is traced. Seed it before the call. To draw the same "
    "numbers twice, use layers.random."
)


@contextlib.contextmanager
def refusing_random(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Raise if the block draws numbers on the host or on a device of these tensors."""
    if _is_traced():
        with _Refuse():  # a trace moves no generator
            yield
        return
    devices = {x.device for x in tensors if x.is_cuda}
    before = _states(devices)
    yield
    if before != _states(devices):
        raise RuntimeError(_DREW)


@contextlib.contextmanager
def refusing_seeds(devices: set[torch.device]) -> Iterator[Callable[[], None]]:
    """Raise if a traced block sets a global generator. It gives a function to call at each draw.

    A trace moves no generator, so going back to an earlier state would not show. Here they move at the start and at
    each draw. Other threads may draw meanwhile, which only ever leads to new states.
    """
    generators = _generators(devices)
    first, seeds = _states(devices), [generator.initial_seed() for generator in generators]
    left: set[bytes] = set()
    latest = first

    def check() -> None:
        if [g.initial_seed() for g in generators] != seeds or not left.isdisjoint(_states(devices)):
            raise RuntimeError(_SEEDED)

    def advance() -> None:
        nonlocal latest
        check()
        left.update(_states(devices))
        with _untraced():
            for generator in generators:
                if generator.device.type == "cpu":
                    torch.empty(1, device="cpu").uniform_(generator=generator)
                else:
                    generator.set_offset(generator.get_offset() + 4)  # it moves in fours
        latest = _states(devices)

    with _untraced():
        left.update(generator_state(torch.Generator(g.device).manual_seed(g.initial_seed())) for g in generators)
    left.difference_update(first)
    advance()
    try:
        yield advance
        check()
    finally:
        for generator, state, ours, now in zip(generators, first, latest, _states(devices), strict=True):
            if now == ours:
                set_generator_state(generator, state)


def point_to_seeded_draws(error: RuntimeError, where: str) -> None:
    """torch's own advice on a draw under `vmap` is to set a flag, which our users cannot reach."""
    if "called random operation while in randomness error mode" in str(error):
        raise RuntimeError(
            f"{where} runs under vmap, so it cannot draw from torch's global random generator. Draw from a seed, with "
            "layers.random or layers.dropout, and use layers.Dropout in place of nn.Dropout."
        ) from error


def generator_state(generator: torch.Generator) -> bytes:
    with _untraced():
        return generator.get_state().numpy().tobytes()


def set_generator_state(generator: torch.Generator, state: bytes) -> None:
    with _untraced():
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    with outside_transforms(), _disable_current_modes() if _is_traced() else contextlib.nullcontext():
        yield


def _is_traced() -> bool:
    return any(torch._C._get_dispatch_mode(key) for key in (_KEYS.FAKE, _KEYS.PROXY, _KEYS.FUNCTIONAL))


def _generators(devices: set[torch.device]) -> list[torch.Generator]:
    gpus = sorted(d.index for d in devices if d.type == "cuda") if torch.cuda.is_initialized() else []
    return [torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)]


def _states(devices: set[torch.device]) -> list[bytes]:
    return list(map(generator_state, _generators(devices)))


class _Refuse(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_draw(func, args, kwargs or {}):
            raise RuntimeError(_DREW)
        return func(*args, **kwargs or {})


def is_draw(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call of an operator takes numbers from a generator."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    # Fused attention and its like carry the tag even with their dropout switched off.
    values = {a.name: args[i] if i < len(args) else a.default_value for i, a in enumerate(op._schema.arguments)}
    return all({**values, **kwargs}.get(name) != 0 for name in ("dropout_p", "dropout", "train", "training"))
