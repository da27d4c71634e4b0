"""Declaring a module's weights, making them from a seed, and running the module on them."""

import functools
import hashlib
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from layers._experts.routing import dtype_for
from layers._nn.nf4 import is_packed, packed_shape
from layers._nn.replace import replace_in

Params = dict[str, Tensor]

_GLOBAL_GENERATOR = threading.Lock()


def weight(*shape: int, std: float = 0.0, mean: float = 0.0) -> nn.Parameter:
    """Declare a weight that `init` draws from a normal distribution. It lives on the meta device and takes no memory.

    >>> weight(4, 8, std=0.02).shape
    torch.Size([4, 8])
    """
    declared = nn.Parameter(torch.empty(shape, device="meta"))
    # A deep copy of a plain parameter drops its attributes.
    vars(declared).update(normal=(mean, std), __deepcopy__=functools.partial(_declare_again, shape, std, mean))
    return declared


def _declare_again(shape: tuple[int, ...], std: float, mean: float, memo: Any) -> nn.Parameter:
    return weight(*shape, std=std, mean=mean)


def init(module: nn.Module, seed: int = 0, *, dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Params:
    """New weights for `module`, as a flat dict. Each depends on the seed and on its name alone, on any device.

    Weights declared with `weight` are drawn as declared, and those of torch's own modules by their
    `reset_parameters`. Any other parameter is copied from the module.

    >>> {name: tuple(w.shape) for name, w in init(torch.nn.Linear(4, 8, bias=False), seed=0).items()}
    {'weight': (8, 4)}
    """
    check_dtype(dtype)
    names = {name for name, _ in module.named_parameters()}
    return {
        name: x.to(device, dtype_for(name, names, dtype) if x.is_floating_point() else x.dtype)
        for name, x in initial_weights(module, seed)
    }


def check_dtype(dtype: torch.dtype) -> None:
    if not isinstance(dtype, torch.dtype) or not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"dtype must be one of torch's floating types, such as torch.bfloat16, got {dtype!r}.")


def initial_weights(module: nn.Module, seed: int) -> Iterator[tuple[str, Tensor]]:
    """`init` on the host, one weight at a time, with the next few drawn meanwhile in other threads."""
    _refuse_buffers(module)
    ahead: deque[tuple[str, Future[Tensor] | Tensor]] = deque()
    with ThreadPoolExecutor(threads := min(torch.get_num_threads(), 8)) as pool:
        names = [name for name, _ in module.named_parameters()]
        for at, name in enumerate(names):
            declared = module.get_parameter(name)
            if hasattr(declared, "normal"):
                ahead.append((name, pool.submit(_draw, declared, _seed_for(seed, name))))
            else:
                ahead.append((name, _reset(module, name, seed)))
            while ahead and (len(ahead) >= threads or at == len(names) - 1):
                ready, value = ahead.popleft()
                yield ready, value.result() if isinstance(value, Future) else value


def _seed_for(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:7])


def _draw(declared: Any, seed: int) -> Tensor:
    mean, std = declared.normal
    value = torch.empty(declared.shape, dtype=torch.float32, device="cpu")
    return value.normal_(mean, std, generator=torch.Generator().manual_seed(seed)) if std else value.fill_(mean)


def _reset(module: nn.Module, name: str, seed: int) -> Tensor:
    path, _, leaf = name.rpartition(".")
    owner, declared = module.get_submodule(path), module.get_parameter(name)
    reset = next((n for n in ("reset_parameters", "_reset_parameters") if hasattr(owner, n)), None)
    if reset and declared.is_floating_point():
        # NaN shows whether the method, which may be inherited, sets this parameter at all.
        blank = {id(p): nn.Parameter(torch.full(p.shape, torch.nan, device="cpu")) for p in owner.parameters()}
        fresh = replace_in(owner, blank)
        with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(_seed_for(seed, path))
            getattr(fresh, reset)()
        if not (value := fresh.get_parameter(leaf).detach()).isnan().any():
            return value
    if declared.is_meta:
        raise ValueError(
            f"Nothing says how to initialise {name}. Declare it with layers.weight(...), or set it in "
            f"{type(owner).__name__}.reset_parameters."
        )
    return declared.detach().clone()


def _refuse_buffers(module: nn.Module) -> None:
    if names := [name for name, _ in module.named_buffers()]:
        raise ValueError(
            f"{type(module).__name__} has buffers ({some(names)}), but a stateless module holds nothing beside its "
            "weights. Compute them in forward, or make them parameters."
        )


def some(names: Sequence[str]) -> str:
    """A list that is short enough for a message."""
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def check_params(module: nn.Module, params: Mapping[str, Tensor]) -> None:
    """functional_call would run on uninitialised memory for a missing name, and accepts any shape."""
    if not isinstance(params, Mapping):
        raise TypeError(
            f"params must be a dict of tensors, as `init` or `zoo.load` gives, got {type(params).__name__}."
        )
    declared = dict(module.named_parameters())
    packed = [name for name, p in declared.items() if _is_nf4(params.get(name), p)]
    shapes = {name: p.shape for name, p in declared.items()} | {name: params[name].shape for name in packed}
    problems = {
        "missing": [name for name in shapes if name not in params],
        "unknown": [name for name in params if name not in shapes],
        "not tensors": [name for name, x in params.items() if not isinstance(x, Tensor)],
        "in 4 bits, which only the zoo's linear layers take, and not in float8": [
            name for name in packed if not getattr(module.get_submodule(name.rpartition(".")[0]), "_takes_nf4", False)
        ],
        "wrong shape": [
            f"{name} is {tuple(params[name].shape)}, not {tuple(shape)}"
            for name, shape in shapes.items()
            if isinstance(params.get(name), Tensor) and params[name].shape != shape
        ],
    }
    if any(problems.values()):
        found = "; ".join(f"{kind}: {some(names)}" for kind, names in problems.items() if names)
        raise ValueError(f"params do not fit {type(module).__name__}: {found}.")


def _is_nf4(x: Any, declared: Tensor) -> bool:
    if not (isinstance(x, Tensor) and is_packed(x) and declared.is_floating_point() and declared.dim() > 1):
        return False
    return x.shape == packed_shape(declared.shape)


def apply(module: nn.Module, params: Mapping[str, Tensor], *args: Any, **kwargs: Any) -> Any:
    """module(*args, **kwargs) with `params` as its weights. The module is not changed, so threads may share it.

    >>> linear = torch.nn.Linear(4, 8, device="meta")
    >>> apply(linear, init(linear), torch.ones(3, 4)).shape
    torch.Size([3, 8])
    """
    check_params(module, params)
    _refuse_buffers(module)
    if not torch.compiler.is_dynamo_compiling():
        # What functional_call does, but to a copy: it swaps weights in place, under the feet of other threads.
        return replace_in(module, {id(p): params[name] for name, p in module.named_parameters()})(*args, **kwargs)
    return torch.func.functional_call(module, dict(params), args, kwargs, strict=True)
