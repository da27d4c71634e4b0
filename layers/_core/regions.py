"""What `layers` knows of `parallel.jit`: while it traces, it offers to compile a function once and call it often."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from layers._core.flat import Choice, Flat, Tensors
from layers._core.lift import Build
from layers._core.state import COMPILER
from layers._core.torch.functorch import outside_transforms, unwrap

# What the backward pass recomputes. "none": only cheap elementwise work; "keep_attention": all but attention's
# output and log-sum-exp; "full": everything. They go from the fastest to the leanest.
Remat = Literal["none", "keep_attention", "keep_attention_offload", "full", "offload"]
# With these, the inputs wait in the host's memory. Each recomputes what another policy does.
OFFLOADING: dict[str, Remat] = {"keep_attention_offload": "keep_attention", "offload": "full"}


class Mix(NamedTuple):
    """Recomputation chosen for each block. The early blocks hold their values longest, so they get the leaner policy.

    Blocks of one kind and policy still compile once. Offloading is a pass over the graph, and adds no kind.
    """

    policy: Remat  # of the model, and one that does not offload
    host: int = 0  # bytes of the host's memory for blocks' inputs, the earliest first
    first: int = 0  # with `rest`: how many of the outermost blocks keep `policy`
    rest: Remat | None = None  # for those after them
    rerun: bool = False  # where `host` is too little: make up to every second input again, from the one before it


# (cotangents, which floating outputs they are for) -> gradients, from what the forward pass kept; None if it cannot
# serve these cotangents.
Shortcut = Callable[[Tensors, Choice], Tensors | None]


class Loop(NamedTuple):
    """A function (*carry, *xs, *constants) -> (*carry, *ys), in which xs and ys hold a row for each step."""

    step: Flat  # the same, for one row
    carries: int
    xs: int
    length: int  # at least 1
    reverse: bool
    backend: str | None = None  # of the enclosing torch.compile


class RegionCompiler(Protocol):
    offloads: float  # bytes of the host's memory that regions' inputs may take

    def follow(self, mix: Mix) -> None:
        """Apply it to the blocks that the function being traced calls from now on."""

    def policy_of_block(self, policy: Remat) -> Remat:
        """For the next block, whose context has this policy."""

    def call(self, flat: Flat, tensors: Tensors) -> Tensors:
        """flat.fn(*tensors) as one opaque call, with no derivatives."""

    def call_for_backward(
        self, flat: Flat, tensors: Tensors, wanted: tuple[bool, ...], remat: Remat
    ) -> tuple[Tensors, Shortcut]:
        """The same, keeping what `remat` allows for the gradients of the wanted tensors."""

    def loop(self, loop: Loop, tensors: Tensors) -> Tensors:
        """The loop as one opaque call, with no derivatives."""

    def loop_for_backward(self, loop: Loop, tensors: Tensors, wanted: Choice) -> tuple[Tensors, Shortcut]:
        """The same, keeping what the gradients of the wanted tensors need of each step."""

    def result_builder(self, flat: Flat, tensors: Tensors, built: list[Build]) -> Build:
        """How to rebuild the result. A function that was found in the cache has not run, so `built` is empty."""


torch.library.define("funczoo::keep", "(Tensor x, str up_to) -> ()")
torch.library.impl("funczoo::keep", "default", lambda x, up_to: None)
torch.library.register_fake("funczoo::keep", lambda x, up_to: None)
KEEP = torch.ops.funczoo.keep.default


def keep(up_to: Remat, *tensors: Tensor) -> None:
    """Ask the enclosing region to save these for the backward pass, unless it recomputes more than `up_to`."""
    if COMPILER.get() is not None:
        with outside_transforms(), torch.no_grad():
            for x in tensors:
                KEEP(unwrap(x)[0], up_to)
