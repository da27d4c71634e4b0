"""`shard_map` in one process: a `vmap` over the ranks of each axis."""

from typing import Any

import torch
from torch import Tensor

from layers._core import point_to_seeded_draws
from parallel._sharding.blocks import blocks_first, check_equal, device_of, joined
from parallel._sharding.collectives import in_scope
from parallel._sharding.exchange import Axis
from parallel._sharding.mesh import Mesh
from parallel._sharding.sharded import gather
from parallel._sharding.specs import P


def run_simulated(
    body: Any, f: Any, mesh: Mesh, leaves: list[Any], specs: list[P], check: bool
) -> tuple[list[Any], Any]:
    sizes, device = mesh.shape, device_of(leaves, mesh)
    leaves = leaves if torch.compiler.is_dynamo_compiling() else gather(leaves)
    mapped = [i for i, spec in enumerate(specs) if spec._names and leaves[i] is not None]
    found: list[Any] = []

    def one_rank(numbers: list[Tensor], blocks: list[Tensor]) -> list[Tensor]:
        given = dict(zip(mapped, blocks, strict=True))
        with in_scope({name: Axis(sizes[name], n, None, None) for name, n in zip(sizes, numbers, strict=True)}):
            results, result_specs, structure = body(f, [given.get(i, x) for i, x in enumerate(leaves)])
        found.extend(([None if isinstance(y, Tensor) else (y,) for y in results], result_specs, structure))
        return [numbers[0], *[y for y in results if isinstance(y, Tensor)]]

    all_ranks: Any = one_rank
    for name in list(sizes)[::-1]:
        dims = (
            [0 if name == other else None for other in sizes],
            [0 if name in specs[i]._names else None for i in mapped],
        )
        all_ranks = torch.vmap(all_ranks, in_dims=dims)
    numbers = [torch.arange(size, device=device) for size in sizes.values()]
    try:
        stacked = all_ranks(numbers, [blocks_first(leaves[i], specs[i], sizes) for i in mapped])[1:]
    except RuntimeError as error:
        point_to_seeded_draws(error, "A simulated mesh")
        raise

    def whole(y: Tensor, spec: P) -> Tensor:
        for dim, name in list(enumerate(sizes))[::-1]:
            if name not in spec._names:
                if check:
                    check_equal(y.movedim(dim, 0), name)
                y = y.select(dim, 0)
        return joined(y, spec, sizes)

    others, result_specs, structure = found
    return [o[0] if o else whole(stacked.pop(0), spec) for o, spec in zip(others, result_specs, strict=True)], structure
