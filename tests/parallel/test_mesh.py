"""Meshes, and the batteries of the other files on real processes. A launch costs seconds, so each runs many checks."""

import traceback

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import layers
import parallel
from parallel import Mesh, P, psum, shard_map
from tests import reference
from tests.parallel import test_collectives as collectives
from tests.parallel import test_context as context
from tests.parallel import test_ring as ring
from tests.parallel import test_ring_costs as costs
from tests.parallel import test_shard_map as maps
from tests.parallel.test_shard_map import compiled, jit, randn
from tests.ranks import run_ranks


def test_a_mesh_describes_itself():
    mesh = Mesh.simulated(data=2, seq=3)
    assert (mesh.shape, mesh.size, mesh.rank) == ({"data": 2, "seq": 3}, 6, 0)
    assert {mesh: 1}[Mesh.simulated(data=2, seq=3)] and mesh != Mesh.simulated(seq=3, data=2)


def test_a_mesh_of_one_process_needs_no_launcher():
    assert shard_map(lambda x: psum(x, "a"), Mesh(a=1, device="cpu"), P("a"), P())(torch.ones(2)).tolist() == [1, 1]
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mesh(seq=2), "needs 2 processes, but 1 is running.*torchrun --nproc-per-node 2"),
        (lambda: Mesh(), "one or more axes"),
        (lambda: Mesh.simulated(seq=0), "positive whole size"),
        (lambda: Mesh(seq=1, device="tpu"), '"cpu" or "cuda"'),
        (lambda: Mesh((2, 2)), "sizes by name"),
    ],
)
def test_errors(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def check_device_mesh(sizes):
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    own = init_device_mesh("cpu", sizes, mesh_dim_names=("a", "b"))
    maps.same_derivatives(shard_map(lambda x: psum(x.sum(), "b"), own["b"], P("b"), P()), torch.sum, randn(12))
    inner = shard_map(lambda x: x * psum(x.sum(), ("a", "b")), own["b"], P(None, "b"), P(None, "b"))
    maps.same_derivatives(shard_map(inner, own["a"], P("a"), P("a")), lambda x: x * x.sum(), randn(12, 12))
    with pytest.raises(ValueError, match="already splits the same processes"):
        shard_map(inner, own, P("a"), P("a"))(randn(12, 12))

    x, w = randn(12, 12).requires_grad_(), randn(12, 5).requires_grad_()
    expected = torch.autograd.grad((x @ w).sin().sum(), (x, w))
    product = shard_map(lambda x, w: psum(x @ w, "b"), own, (P("a", "b"), P("b")), P("a"))
    for placements in ([Shard(0), Shard(1)], [Replicate(), Shard(0)], [Replicate(), Replicate()]):
        dx, dw = (distribute_tensor(y.detach(), own, placements).requires_grad_() for y in (x, w))
        closed = shard_map(lambda x, dw=dw: x @ dw, own, P(("b", "a")), P(("b", "a")))
        for result in (product(dx, dw), closed(dx)):
            assert_close(result, x @ w)
            assert_close([g.full_tensor() for g in torch.autograd.grad(result.sin().sum(), (dx, dw))], expected)
    assert_close(jit(product)(dx.detach(), dw.detach()), x @ w)
    with pytest.raises(TypeError, match="DTensor"):
        torch.func.grad(lambda x: product(x, w).sum())(dx.detach())

    # A mesh may lay its ranks out by columns, but not backwards.
    by_columns = torch.arange(own.size()).view(sizes[::-1]).T.contiguous()
    transposed = Mesh(DeviceMesh("cpu", by_columns, mesh_dim_names=("a", "b")))
    collectives.check_outside(transposed, ("a", "b"), list(collectives.COLLECTIVES), "grad")
    with pytest.raises(ValueError, match="must increase"):
        Mesh(DeviceMesh("cpu", torch.arange(own.size()).flip(0), mesh_dim_names=("a",)))

    seq = init_device_mesh("cpu", (own.size(),), mesh_dim_names=("seq",))
    q = randn(12, 2, 4)
    got = parallel.sharded_attention(*[distribute_tensor(q, seq, [Shard(0)])] * 3, layers.causal(), mesh=seq)
    assert_close(got, reference.attention(q, q, q, reference.causal(12)))


def check_dtensors_under_compile(mesh):
    x = randn(12)
    total = shard_map(lambda x: psum(x.sum(), "b"), mesh, P("b"), P())
    assert_close(compiled(total)(parallel.shard(x, mesh)), x.sum())


def check_compiled_inside_the_map(mesh):
    x = randn(12).requires_grad_()
    got = shard_map(compiled(lambda x: x * psum(x.sum(), "b") + parallel.axis_index("b")), mesh, P("b"), P("b"))(x)
    expected = x * x.sum() + torch.arange(12) // (12 // mesh.shape["b"])
    assert_close(*((y, torch.autograd.grad(y.sin().sum(), x)) for y in (got, expected)))


# Ring attention's strategy, layout, mask, scores, transform, mode and shape, by the number of ranks that trace it.
TRACED = {
    2: [
        ("ring", "striped", "function", "alibi, sinks", "backward", "compile", (3, 19)),
        ("all_to_all", "zigzag", "function", "scale, softcap", "grad", "compile", (2, 24)),
        ("ring", "zigzag", "causal", "plain", "grad", "compile", (2, 24)),
    ],
    3: [("ring", "zigzag", "documents", "plain", "grad", "jit", (2, 24))],
    4: [],
}


def main_checks(world):
    """(check, *arguments): each thing that only real ranks do, on the fewest that show it."""
    grid = Mesh(a=2, b=2, timeout=60) if world == 4 else Mesh(a=1, b=world, timeout=60)
    seq, names = Mesh(seq=world, timeout=60), list(collectives.COLLECTIVES)
    if world == 2:
        for transform in ("backward", "vmap of grad", "jvp of grad", "grad of remat", "jit of grad"):
            yield collectives.check_outside, grid, "b", names, transform
        yield collectives.check_inside, grid, "b", names, "grad", "grad"
        yield from ((check, grid) for check in maps.CHECKS if "compiled" not in check.__name__)
        yield check_compiled_inside_the_map, grid
        yield check_dtensors_under_compile, grid
        yield costs.check_torch_compile_sends_the_keys_again, seq
        yield costs.check_dense_hints, seq
        yield ring.check_bfloat16, seq, "ring"
    if world == 3:
        yield collectives.check_outside, grid, "b", names, "grad"
        yield ring.check_in_own_map, grid, "striped", "eager"
        yield ring.check_case, seq, "ring", "zigzag", "padding", "learned alibi, lse", "jvp of grad", "eager", (3, 19)
        yield ring.check_case, seq, "ring", "zigzag", "documents", "alibi, sinks", "vmap of grad", "eager", (3, 19)
        yield ring.check_case, seq, "ring", "contiguous", "window", "scale, softcap", "backward", "remat", (2, 24)
        yield ring.check_case, seq, "all_gather", "striped", "function", "plain", "grad", "eager", (2, 24)
        yield ring.check_case, seq, "all_to_all", "balanced", "union", "alibi, sinks", "grad", "eager", (3, 19)
        yield context.check_own_module, seq, "ring", "zigzag", "full", "eager", 19
    if world == 4:
        yield collectives.check_outside, grid, ("b", "a"), names, "grad"
        yield collectives.check_other_dtypes, grid
        yield maps.check_blocks_follow_the_spec, grid
        yield check_device_mesh, (2, 2)
        yield from ((check, seq) for check in costs.ON_FOUR_RANKS)
        for mesh in (Mesh(data=2, seq=2), Mesh(heads=2, seq=2)):
            yield ring.check_case, mesh, "ring", "balanced", "documents", "plain", "grad", "eager", (3, 19)


def wide_checks(world):
    """The whole batteries. What is slow to trace is shared out among the launches."""
    grid = Mesh(a=2, b=2, timeout=60) if world == 4 else Mesh(a=1, b=world, timeout=60)
    seq = Mesh(seq=world, timeout=60)
    for check, *args in collectives.battery(("b", "a") if world == 4 else "b", slow=world == 2):
        yield check, grid, *args
    yield collectives.check_other_dtypes, grid
    yield from ((check, grid) for check in maps.CHECKS if world == 2 or "compiled" not in check.__name__)
    yield from ((fault, seq) for fault in ring.FAULTS.get(world, []))
    for strategy in ("ring", "all_gather"):
        yield ring.check_bfloat16, seq, strategy
    yield (
        ring.check_in_own_map,
        grid,
        *{2: ("zigzag", "compile"), 3: ("striped", "eager"), 4: ("contiguous", "eager")}[world],
    )

    meshes = {"seq=3": (3, seq)}
    if world == 4:
        meshes = {"data=2,seq=2": (4, Mesh(data=2, seq=2)), "heads=2,seq=3": (4, Mesh(heads=2, seq=2))}
    for check, cases in (
        (ring.check_case, ring.EAGER),
        (context.check_own_module, context.CASES),
    ):
        yield from ((check, meshes[name][1], *case) for name, *case in cases if meshes.get(name, [0])[0] == world)
    # Only real ranks know their place while tracing, and cut the empty half off a zigzag block.
    for transform, scores in (("jvp of grad", "learned alibi, lse"), ("vmap of grad", "alibi, sinks")):
        yield ring.check_case, seq, "ring", "zigzag", "padding", scores, transform, "eager", (3, 19)
    yield from ((ring.check_case, seq, *case) for case in TRACED[world])
    yield costs.check_dense_hints, seq
    if world == 2:
        yield collectives.check_outside, grid, "b", ["ppermute of one pair", "psum_scatter"], "Inductor"
        yield context.check_own_module, seq, "ring", "zigzag", "full", "compile", 19
    if world == 4:
        yield costs.check_dense_hints, Mesh(seq=2, heads=2)
        yield collectives.check_outside, grid, ("a", "b"), ["ppermute"], "backward of compile"


def run_checks(checks, world):
    failed = []
    for check, *args in checks(world):
        try:
            check(*args)
        except (Exception, pytest.fail.Exception):
            failed.append(f"{check.__name__}{tuple(args)}")
            print(failed[-1], traceback.format_exc(), flush=True)
    assert not failed, failed


@pytest.mark.parametrize("checks", [main_checks, pytest.param(wide_checks, marks=pytest.mark.slow)])
@pytest.mark.parametrize("world", [pytest.param(2, marks=pytest.mark.slow), 3, 4])
def test_on_real_ranks(world, checks):
    run_ranks(run_checks, world, checks, world, timeout=400)
