"""`shard_map` on real processes."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from layers._core import gradient_escapes, is_inexact, lift, with_closed_function, writing_through
from parallel._sharding.agreement import agree
from parallel._sharding.blocks import blocks_first, check_equal, device_of, joined
from parallel._sharding.collectives import axes_in_scope, in_scope
from parallel._sharding.exchange import Axis, exchange, under_torch_compile
from parallel._sharding.mesh import Mesh
from parallel._sharding.sharded import gather, local_block
from parallel._sharding.specs import P
from parallel._torch.dtensor import is_dtensor
from parallel._torch.groups import overlap


def _real_axes(mesh: Mesh, device: torch.device) -> tuple[dict[str, Axis], Axis]:
    """The mesh's axes, and all of them as one."""
    assert mesh._groups is not None
    for name, outer in axes_in_scope().items():
        if outer.group and overlap(outer.group, mesh._groups.everyone.name):
            raise ValueError(
                f"shard_map needs whole tensors, but it was called inside another whose axis {name!r} already splits "
                "the same processes. Inside a map, leave out `mesh=`, and use the collectives and ring_attention."
            )

    def axis(size: int, group: Any) -> Axis:
        return Axis(size, torch.full((), group.rank, device=device), group.name, group.rank)

    return {n: axis(size, mesh._groups.along[n]) for n, size in mesh._axes}, axis(mesh.size, mesh._groups.everyone)


def as_own_rank(mesh: Mesh) -> AbstractContextManager[None]:
    """Within it, collectives act on this process's own tensors, which need never have been parts of whole ones."""
    return in_scope(_real_axes(mesh, mesh.device)[0])


def run_real(body: Any, f: Any, mesh: Mesh, leaves: list[Any], specs: list[P], check: bool) -> tuple[list[Any], Any]:
    axes, everyone = _real_axes(mesh, device_of(leaves, mesh))
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    if not any(map(under_torch_compile, tensors)):
        agree(mesh, {f"shard_map's input {i}": [x.dtype, list(x.shape)] for i, x in enumerate(tensors)})

    def block(x: Any, spec: P) -> Any:
        if not isinstance(x, Tensor):
            return x
        own = local_block(x, spec, mesh) if is_dtensor(x) else None
        if own is None:
            own = blocks_first(gather(x), spec, mesh.shape)
            for name in [name for name in axes if name in spec._names]:
                own = exchange(own, axes[name], "take") if axes[name].size > 1 else own[0]
        for axis in [axes[n] for n in axes if n not in spec._names] if spec._names else [everyone]:
            own = exchange(own, axis, "enter") if is_inexact(own) else own
        return own

    # What f closes over, and any tensor inside an argument that is no pytree, is a replicated input too.
    captured = lift(given := (f, [None if isinstance(x, Tensor) else x for x in leaves]))
    f, others = captured.build(entered := [block(x, P()) for x in captured.tensors])
    blocks = [block(x, spec) if isinstance(x, Tensor) else o for x, spec, o in zip(leaves, specs, others, strict=True)]
    with in_scope(axes):
        run = functools.partial(body, f, blocks)
        results, result_specs, structure = writing_through(run, (f, others), given) if entered else run()
    _refuse_escaped(results, [x for x in (*blocks, *entered) if isinstance(x, Tensor)])
    return [_whole(y, spec, axes, check) for y, spec in zip(results, result_specs, strict=True)], structure


def _refuse_escaped(results: list[Any], inputs: list[Tensor]) -> None:
    """Raise if a gradient can leave the map other than through its inputs, where it would be summed over ranks."""
    outputs = [y.view_as(y) for y in results if isinstance(y, Tensor)]  # a leaf has no node to start from
    if gradient_escapes(outputs, inputs):
        raise RuntimeError(
            "A function under shard_map reads a tensor that is being differentiated, but that is neither an argument "
            "nor found in its closure, so its gradient would not be summed over the ranks. Pass it as an argument."
        )


def _whole(y: Any, spec: P, axes: Mapping[str, Axis], check: bool) -> Any:
    if not isinstance(y, Tensor):
        return y
    for name, axis in list(axes.items())[::-1]:
        if name in spec._names:
            y = exchange(y, axis, "collect") if axis.size > 1 else y[None]
        elif axis.size > 1:
            if check:
                check_equal(exchange(y.detach(), axis, "collect"), name)
            y = exchange(y, axis, "leave") if is_inexact(y) else y
    return joined(y, spec, {name: axis.size for name, axis in axes.items()})


@with_closed_function
def _entering(closed: Callable[..., Any], *tensors: Tensor, size: int, group: str, rank: int) -> Any:
    everyone = Axis(size, torch.full((), rank), group, rank)
    return tuple(closed(*(exchange(x, everyone, "enter") if is_inexact(x) else x for x in tensors)))


def run_real_under_dynamo(body: Any, f: Any, mesh: Mesh, leaves: list[Any], specs: list[P], check: bool) -> Any:
    """Dynamo does not tell f's closure from its arguments. So all tensors enter replicated, and are sliced inside."""
    axes, everyone = _real_axes(mesh, device_of(leaves, mesh))
    leaves = [x.full_tensor() if is_dtensor(x) else x for x in leaves]
    found: list[Any] = []

    def block(x: Any, spec: P) -> Any:
        own = tuple([axis.rank for name, axis in axes.items() if name in spec._names])
        return blocks_first(x, spec, mesh.shape)[own] if own and x is not None else x

    def one_rank() -> Any:
        results, *rest = body(f, [block(x, spec) for x, spec in zip(leaves, specs, strict=True)])
        found.extend(([None if isinstance(y, Tensor) else (y,) for y in results], *rest))
        return tuple([y.clone() for y in results if isinstance(y, Tensor)])

    with in_scope(axes):
        tensors = list(_entering(one_rank, size=everyone.size, group=everyone.group, rank=everyone.rank))
    others, result_specs, structure = found
    pairs = zip(others, result_specs, strict=True)
    return [o[0] if o else _whole(tensors.pop(0), spec, axes, check) for o, spec in pairs], structure
