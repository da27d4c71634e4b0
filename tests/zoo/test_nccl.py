"""Real ranks on GPUs over NCCL, against float64 on a CPU. The same cases run over gloo, so any machine can try them.

Each rank has a GPU where there are enough. Otherwise they share, which still checks order, streams and lifetimes.
A start and a kernel's compilation each cost seconds, so a few launches run many checks, on few shapes.
"""

import functools
import os
import signal
import time

import pytest
import torch
from torch.testing import assert_close

import layers
import parallel
import zoo
from parallel import Mesh
from tests import reference
from tests.forked import LIMIT, Job, Programs, metrics
from tests.parallel import test_collectives as collectives
from tests.parallel import test_ring as ring
from tests.parallel.test_mesh import run_checks
from tests.parallel.test_recurrent_sharded import Hybrid
from tests.ranks import run_ranks
from tests.zoo import test_step_lean as lean
from tests.zoo.small import packed_batch, raw_gradient, small_model
from tests.zoo.test_model_experts import ROUTED
from tests.zoo.test_resume_faults import STEPS, before_step, command, saved, train, undisturbed  # noqa: F401 (fixtures)

BATCH = packed_batch([15, 14, -3], [32], [1, 31], [9, -23])
mesh_of = functools.partial(Mesh, timeout=120)


@pytest.fixture(params=["nccl", pytest.param("gloo", marks=pytest.mark.slow)])
def gpu(request):
    if request.param == "nccl" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if request.param == "gloo" and torch.cuda.is_available():
        pytest.skip("the same case runs over NCCL")
    return request.param == "nccl"


def assert_near(got, want, most):
    errors = {name: (got[name].cpu().double() - x).norm() / (x.norm() + 1e-3) for name, x in want.items()}
    assert all(x < most for x in errors.values()), errors


def check_backend(mesh, gpu):
    assert torch.empty(0, device=mesh.device).device in layers._core.COMMUNICATING
    assert mesh.device.type == ("cuda" if gpu else "cpu")
    assert ("nccl" in torch.distributed.get_backend(mesh._groups.process_group)) == gpu


def check_gradient(mesh, model, params, most=1e-3, batch=BATCH, freeze=(), **options):
    """The raw gradient of a train step, by default on sharded parameters."""
    want, expected = raw_gradient(model, params, batch, compile=False, freeze=freeze)
    narrow = {name: x.to(mesh.device, torch.float32) for name, x in params.items()}
    options = {"shard": True, "precision": "float32"} | options
    got, found = raw_gradient(model, narrow, batch, mesh, freeze=freeze, **options)
    assert_near(got | {"loss": found["loss"]}, want | {"loss": expected["loss"]}, most)


def check_decoder(mesh, strategy, options):
    model, params = small_model(layers=3)  # 31 rows of embedding divide among no mesh
    check_gradient(mesh, model.with_options(strategy=strategy), params, **options)


def check_experts(mesh):
    check_gradient(mesh, *small_model(layers=1, **ROUTED | {"attention_sinks": False}))


def check_recurrent_layers(mesh):
    model = zoo.Model(Hybrid("mamba2", "delta_net"))
    batch = zoo.Batch.from_tokens(BATCH.tokens % 9, BATCH.segments)
    check_gradient(mesh, model, model.init(dtype=torch.float64), batch=batch)


def check_adapters(mesh):
    model, params = zoo.lora.add(*small_model())
    params = {name: torch.randn_like(x) / 10 if "lora_b" in name else x for name, x in params.items()}  # they were 0
    check_gradient(mesh, model, params, freeze=["*", "!*.lora_?"])


def check_offloaded_optimizer(mesh):
    away, at_home = (lean.clipped("sgd", 0.125, offload=offload) for offload in (True, False))
    got = lean.stepped(away, lean.first_state(away, mesh, device=mesh.device), 4, mesh, compile="trace", donate=True)
    want = lean.stepped(at_home, lean.first_state(at_home, device=mesh.device), 4, compile="trace")
    assert_close(parallel.gather(got.params), want.params, **lean.EXACT)


def check_bfloat16_attention(mesh, strategy):
    """Large enough for the kernels that real models use, and for a transfer to outlast its launch."""
    docs, (q, k, v, dout) = reference.segments(700, 324), (torch.randn(1, 1024, n, 64).bfloat16() for n in (4, 2, 2, 4))

    def run(attend, *to):
        out, pull = torch.func.vjp(attend, *(x.to(*to) for x in (q, k, v)))
        return dict(enumerate((out, *pull(dout.to(*to)))))

    mask, seen = layers.causal() & layers.documents(docs), reference.causal(1024) & reference.documents(docs)
    got = run(lambda *xs: parallel.sharded_attention(*xs, mask, mesh=mesh, strategy=strategy), mesh.device)
    assert_near(got, run(lambda *xs: reference.attention(*xs, seen), torch.float64), 0.01)


def check_compiled_step(mesh):
    model = zoo.Model(zoo.preset("tiny"))
    params, batch = model.init(dtype=torch.float64), packed_batch([170, 86], [250, -6])
    check_gradient(mesh, model, params, 0.05, batch, compile=True, precision="bfloat16")


def check_bfloat16_weights(mesh):
    """Their gradients are widened for the sum, and narrowed after. The rate lifts them above the weights' rounding."""
    model, optimizer = zoo.Model(zoo.preset("tiny")), zoo.optim.sgd(2.0**16)
    params, batch = model.init(dtype=torch.bfloat16), packed_batch([170, 86], [250, -6])
    want, _ = raw_gradient(model, {name: x.double() for name, x in params.items()}, batch, compile=False)
    state = zoo.TrainState.create({name: x.to(mesh.device) for name, x in params.items()}, optimizer, mesh=mesh)
    after = parallel.gather(zoo.train_step(model, optimizer, mesh, compile="trace")(state, batch)[0].params)
    assert_near({name: (x.double() - after[name].cpu()) / 2**16 for name, x in params.items()}, want, 0.05)


def each_collective(world):
    grid, names = mesh_of(a=2, b=2), list(collectives.COLLECTIVES)
    for axis, transform in ("b", "backward"), ("a", "vmap of grad"), (("b", "a"), "grad"), ("b", "jit of grad"):
        yield collectives.check_outside, grid, axis, names, transform
    yield collectives.check_inside, grid, "a", names, "grad", "grad"
    yield collectives.check_other_dtypes, grid
    seq, case = mesh_of(seq=4), ("documents", "plain", "grad")
    for strategy in ring.STRATEGIES:
        for layout in ring.LAYOUTS:
            yield ring.check_case, seq, strategy, layout, *case, "eager", (2, 24), torch.float32
    yield ring.check_case, mesh_of(seq=2, heads=2), "ring", "balanced", *case, "jit", (2, 24), torch.float32


def each_kind_of_step(world):
    data, both = mesh_of(data=4), mesh_of(data=2, seq=2)
    yield check_decoder, data, "ring", {"remat": "full"}
    yield check_decoder, both, "ring", {"remat": "offload", "accumulate": 2}
    yield check_decoder, both, "all_gather", {"shard": False}
    yield check_experts, both
    yield check_recurrent_layers, both
    yield check_adapters, both
    yield check_offloaded_optimizer, data


def as_users_run_it(world):
    seq = mesh_of(seq=2)
    yield from ((check_bfloat16_attention, seq, strategy) for strategy in ring.STRATEGIES)
    yield check_compiled_step, seq
    yield check_bfloat16_weights, seq


def on_each_rank(checks, world, gpu):
    check_backend(mesh_of(data=world), gpu)
    run_checks(checks, world)


@pytest.mark.parametrize(
    ("checks", "world"),
    [
        pytest.param(*case, id=case[0].__name__)
        for case in [(as_users_run_it, 2), (each_kind_of_step, 4), (each_collective, 4)]
    ],
)
def test_ranks_give_the_numbers_of_one_cpu(checks, world, gpu):
    run_ranks(on_each_rank, world, checks, world, gpu, timeout=500, gpu=gpu, connected=False)


def die_once_saved(out):
    if os.environ["RANK"] == "3":
        while saved(out) != [3]:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_run_resumes_on_another_mesh_from_its_background_save(gpu, command, undisturbed, tmp_path):  # noqa: F811
    flags = command(tmp_path, f"--device={'cuda' if gpu else 'cpu'}", "--precision=float32")
    first = [*flags, "--mesh=data=2,seq=2", "--offload-optimizer"]
    with Job(train, first, before_step, 5, die_once_saved, tmp_path, world=4, gpu=gpu) as job:
        job.ranks[3].join(LIMIT)  # its peers may end first, while the driver still frees its memory
        assert job.ranks[3].exitcode == -signal.SIGKILL, job.output
    output = Job(train, [*flags, "--mesh=seq=2"], world=2, gpu=gpu).finish()
    assert "resuming from the checkpoint of step 3" in output and saved(tmp_path) == [6, 9, STEPS]
    for line, wanted in zip(metrics(tmp_path), metrics(undisturbed), strict=True):
        for name in "step", "count", "loss", "grad_norm":
            assert line[name] == pytest.approx(wanted[name], rel=1e-3)
    assert_near(zoo.load(tmp_path / "final")[1], zoo.load(undisturbed / "final")[1], 1e-3)


ONE_RAISES = """
import time, torch
from parallel import Mesh, P, psum, shard_map

def local(x):
    if step == 1 and mesh.rank == 2:
        time.sleep(1)  # until the others are in the collective
        raise ArithmeticError("only here")
    return psum(x, "a")

for step, timeout in enumerate([120, 20, 20]):  # the first allows for a slow start
    mesh = Mesh(a=4, timeout=timeout)
    assert shard_map(local, mesh, P("a"), P())(torch.ones(4, device=mesh.device)).item() == 4
"""


def test_one_rank_of_four_raises_and_all_end(gpu):
    with Programs.python(ONE_RAISES, world=4, gpu=gpu) as job:
        job.until(lambda: "ArithmeticError: only here" in job.output)
        job.ranks[2].join(15)  # before any timeout could free it
        assert job.ranks[2].exitcode == 1, job.output
        job.finish((1, -signal.SIGABRT))  # NCCL's watchdog aborts
