"""Recomputation in the backward pass, to any order of derivative."""

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, get_args

import torch
from torch import Tensor

from layers._core.call import FlatCall
from layers._core.flat import (
    Choice,
    Flat,
    Tensors,
    is_inexact,
    pullback,
    pushforward,
    replace,
    select,
)
from layers._core.lift import lift
from layers._core.python_state.effects import describe, replay
from layers._core.python_state.places import Write
from layers._core.regions import OFFLOADING, Remat, Shortcut
from layers._core.state import COMPILER
from layers._core.torch.dynamo import with_closed_function
from layers._core.torch.functorch import (
    forward_mode_active,
    inside_jvp_rule,
    mapped_like,
    needs_gradient,
    unwrap,
    without_dead_wrappers,
)

P = ParamSpec("P")
R = TypeVar("R")

_ESCAPED = (
    "A function under remat or scan reads a tensor that is being differentiated, but that is neither an argument "
    "nor found in its closure, so that tensor's gradient would be lost. Pass it as an argument."
)


def remat(f: Callable[P, R]) -> Callable[P, R]:
    """`f`, keeping only its inputs for the backward pass, which runs it again.

    Arguments and results are any pytrees. Tensors that `f` closes over, such as a module's weights, get their
    gradients. Draw with `layers.random` inside it, not from torch's global generator.

    >>> w = torch.randn(4, 4, requires_grad=True)
    >>> remat(lambda x: (x @ w).tanh())(torch.randn(2, 4)).sum().backward()
    >>> w.grad.shape
    torch.Size([4, 4])
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return run_region(f, args, kwargs, "full")

    return call if torch.compiler.is_dynamo_compiling() else functools.wraps(f, updated=())(call)


def check_remat(policy: str) -> None:
    if policy not in get_args(Remat):
        raise ValueError(f"remat must be one of {', '.join(map(repr, get_args(Remat)))}, got {policy!r}.")


def run_region(f: Callable[..., R], args: Any, kwargs: Any, policy: Remat) -> R:
    """f(*args, **kwargs). Under `jit`, calls of the same structure share one compiled forward and backward."""
    if policy in OFFLOADING:
        if not torch.compiler.is_dynamo_compiling() and (tracing := COMPILER.get()):
            tracing.offloads = math.inf
        elif torch.is_grad_enabled():
            raise ValueError(
                f'remat="{policy}" works only under parallel.jit, as in a compiled or traced step. Use "full".'
            )
        policy = OFFLOADING[policy]
    if torch.compiler.is_dynamo_compiling():
        return f(*args, **kwargs) if policy == "none" else _under_dynamo(lambda: f(*args, **kwargs))
    compiler = COMPILER.get()
    if compiler is None and (policy == "none" or not torch.is_grad_enabled()):
        return f(*args, **kwargs)
    call = FlatCall(f, args, kwargs)
    result, written = call.result(recomputed(call.flat, call.tensors, policy))
    if compiler is None and any(needs_gradient(*lift(write.value).tensors) for write in written):
        result, written = _storing_eagerly(call, result, written)
    replay(written, call.state)
    return result


def _storing_eagerly(call: FlatCall, result: Any, written: list[Write]) -> tuple[Any, list[Write]]:
    """A stored tensor's backward rule would hold the object that holds the tensor, and autograd never frees a cycle.

    So it is stored without one, if a plain run shows that it has no gradient. Otherwise that run stands.
    """
    plain = call.result(call.flat.fn(*call.tensors))
    for write in plain[1]:
        if needs_gradient(*lift(write.value).tensors):
            warnings.warn(
                f"A function under remat, or a block, stores a tensor as {describe(write)}. Outside jit it then keeps "
                "its activations, and recomputes nothing. Return the tensor instead, or detach it.",
                stacklevel=4,
            )
            return plain
    stored = lift(written)
    return result, stored.build([x.detach() for x in stored.tensors])


@with_closed_function
def _under_dynamo(closed: Callable[..., Tensors], *tensors: Tensor) -> Tensors:
    return tuple(recomputed(Flat(closed, lambda *xs: tuple(closed(*xs))), tensors))


def recomputed(flat: Flat, tensors: Tensors, policy: Remat = "full", shortcut: Tensors | None = None) -> Tensors:
    """flat.fn(*tensors), run on detached inputs and then given derivative rules that run it again.

    `shortcut` is the result, where the caller already has it.
    """
    compiler, tensors = COMPILER.get(), [without_dead_wrappers(x) for x in tensors]
    wanted = tuple(needs_gradient(x) for x in tensors)
    # Forward mode cannot follow a compiled call, a known result, or torch's backward kernels such as SiLU's.
    opaque = compiler or shortcut is not None or flat.derivatives.endswith("v")
    if not any(wanted) and not (opaque and forward_mode_active()):
        if shortcut is not None:
            return shortcut
        return compiler.call(flat, tensors) if compiler else flat.fn(*tensors)
    detached = [x.detach() for x in tensors]
    backward = None
    if shortcut is not None:
        outputs = shortcut
    elif compiler is None:
        outputs = flat.fn(*detached)
        if needs_gradient(*outputs):
            raise RuntimeError(_ESCAPED)
    elif any(wanted) and policy != "full":
        outputs, backward = compiler.call_for_backward(flat, detached, wanted, policy)
    else:
        outputs = compiler.call(flat, detached)
    rules = Rules(functools.partial(pullback, flat), functools.partial(pushforward, flat), wanted, backward)
    return attach(rules, tensors, outputs)


@dataclass(frozen=True)
class Rules:
    """The derivatives of one call. The first two are `pullback` and `pushforward` for its function."""

    pullback: Callable[[Choice, Choice], Flat]
    pushforward: Callable[[Choice], Flat]
    wanted: Choice  # for each input, whether any enclosing transform wants its gradient
    backward: Shortcut | None


def attach(rules: Rules, inputs: Tensors, outputs: Tensors) -> Tensors:
    """The outputs, which came from detached inputs, as differentiable functions of the inputs."""
    floating = tuple(map(is_inexact, outputs))
    if not any(floating):
        return outputs
    if forward_mode_active():  # torch copies a tangent into its result's layout, which fails for an expanded one
        outputs = [y.clone() if 0 in unwrap(y)[0].stride() else y for y in outputs]
    # torch's generated vmap rule would count the cotangent of an unmapped output once for each example.
    attached = _Attach.apply(rules, *inputs, *mapped_like(select(outputs, floating), inputs))
    return replace(outputs, floating, attached)


class _Attach(torch.autograd.Function):
    """(rules, *inputs, *outputs) -> outputs, as if they had been computed from the inputs here.

    Its rules go through `recomputed` again: torch.func.grad always records the backward pass, which would otherwise
    keep every recomputed activation alive.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(rules: Rules, *tensors: Tensor) -> Tensors:
        return tuple(y.detach() for y in tensors[len(rules.wanted) :])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.rules, *tensors = inputs
        ctx.save_for_backward(*tensors[: len(ctx.rules.wanted)])
        ctx.save_for_forward(*tensors[: len(ctx.rules.wanted)])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        rules = ctx.rules
        # An unused output is left out. Zeros in its place would meet any infinite derivative, and make NaN.
        live = tuple(g is not None for g in given)
        if not any(live):
            return (None,) * (1 + len(rules.wanted) + len(given))
        inputs, cotangents = ctx.saved_tensors, [g for g in given if g is not None]
        known = rules.backward([g.detach() for g in cotangents], live) if rules.backward else None
        gradients = recomputed(rules.pullback(rules.wanted, live), [*inputs, *cotangents], shortcut=known)
        return None, *replace([None] * len(rules.wanted), rules.wanted, gradients), *[None] * len(given)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensors:
        count = len(ctx.rules.wanted)
        if any(t is not None for t in tangents[count:]):
            raise RuntimeError(_ESCAPED)
        moving = tuple(t is not None for t in tangents[:count])
        with inside_jvp_rule(*ctx.saved_tensors) as inputs:
            given = [t for t in tangents if t is not None]
            return tuple(recomputed(ctx.rules.pushforward(moving), [*inputs, *given]))
