"""Optimizers over DTensors, on two real processes."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import parallel
from tests.ranks import run_ranks
from zoo import optim

LAYOUTS = {
    "uneven": ((7, 5), Shard(0)),
    "even": ((4, 3), Shard(0)),
    "vector": ((5,), Shard(0)),
    "empty on one rank": ((1, 3), Shard(0)),
    "replicated": ((3, 2), Replicate()),
    "plain": ((2,), None),
}
SCHEDULE = optim.warmup_cosine(0.1, 1, 5)
# Each optimizer with the number of collectives in one step.
CASES = [
    (optim.adamw(SCHEDULE), 0),
    (optim.sgd(0.1, momentum=0.9, nesterov=True, weight_decay=0.1), 0),
    (optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(SCHEDULE, decay=lambda name, p: p.ndim > 1)), 1),
]
TIGHT = {"rtol": 1e-12, "atol": 1e-12}


def tree(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator).double() for name, (shape, _) in LAYOUTS.items()}


def shard(whole, mesh):
    return {name: distribute_tensor(x, mesh, [how]) if (how := LAYOUTS[name][1]) else x for name, x in whole.items()}


def gather(sharded):
    return tree_map(lambda x: x.full_tensor() if isinstance(x, DTensor) else x, sharded)


def layouts(sharded):
    return [getattr(x, "placements", None) for x in tree_leaves(sharded)]


def step(optimizer, grads, params, state):
    updates, state = optimizer.update(grads, state, params)
    return optim.apply_updates(params, updates), state


def compare_with_whole_tensors():
    mesh = init_device_mesh("cpu", (2,))
    grads = shard(tree(0), mesh)
    with CommDebugMode() as calls:
        norm = optim.global_norm(grads)
    assert type(norm) is torch.Tensor and calls.get_total_counts() == 1
    assert_close(norm, torch.cat([g.flatten() for g in tree(0).values()]).norm(), **TIGHT)
    unreduced = DTensor.from_local(torch.tensor([1.5, 2.0]), mesh, [Partial()])
    assert optim.global_norm({"g": unreduced}) == 5

    for optimizer, collectives in CASES:
        params = shard(tree(0), mesh)
        whole, sharded = (tree(0), optimizer.init(tree(0))), (params, optimizer.init(params))
        at_rest = layouts(sharded)
        assert at_rest.count((Shard(0),)) >= 8  # the moments too
        for seed in (1, 2, 3):
            whole, grads = step(optimizer, tree(seed), *whole), shard(tree(seed), mesh)
            with CommDebugMode() as calls:
                sharded = step(optimizer, grads, *sharded)
            assert calls.get_total_counts() == collectives
            assert layouts(sharded) == at_rest
        assert_close(gather(sharded), whole, **TIGHT)

    # Muon needs each matrix whole, here inside a traced step.
    optimizer = optim.partition(lambda name, p: p.ndim == 2, optim.muon(SCHEDULE), optim.adamw(0.1))
    params, traced = shard(tree(0), mesh), parallel.jit(step, compile="trace")
    sharded = traced(optimizer, shard(tree(1), mesh), params, optimizer.init(params))
    assert all(layouts(sharded[0][name]) == layouts(params[name]) for name in params)
    assert_close(gather(sharded), step(optimizer, tree(1), tree(0), optimizer.init(tree(0))), **TIGHT)


def test_sharded_steps_equal_whole_ones():
    run_ranks(compare_with_whole_tensors, 2, timeout=120)
