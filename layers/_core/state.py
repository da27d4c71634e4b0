"""Every context variable of the three packages: what a function can read without being passed it.

Set one with `setting`. A new thread starts with none of them set, and Dynamo cannot read any.
"""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

# While `jit` traces, its `RegionCompiler`. Blocks, `remat` and `scan` hand it their functions, and a `jit` inside
# steps aside.
COMPILER: ContextVar[Any] = ContextVar("compiler", default=None)

# The axes of the enclosing `shard_map`, which collectives read, the context that patches are given, and the places of
# the tokens, for dropout. Unlike the others, it is lifted with a function's own tensors, because a backward pass runs
# after whatever set it has ended.
AMBIENT: ContextVar[Mapping[str, Any] | None] = ContextVar("ambient", default=None)

# While a model runs with dropout, how often each layer has drawn, by the id of its seed. See `draws.py`.
DRAWS: ContextVar[Mapping[int, Any] | None] = ContextVar("draws", default=None)

# While a model generates, the running block's cache, which its context reads and extends.
CACHE_TAPE: ContextVar[Any] = ContextVar("cache")

# While a model's activations are read or patched, those that the running block has met.
ACTIVATION_TAPE: ContextVar[Any] = ContextVar("activations", default=None)

# While a chat template is rendered, how many more steps its sandbox allows, as a list of one.
TEMPLATE_STEPS: ContextVar[list[int]] = ContextVar("template steps")


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
