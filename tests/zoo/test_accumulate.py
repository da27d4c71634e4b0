"""Accumulation as a loop that is traced once, against plain Python loops over the parts."""

import random

import pytest
import torch
from torch.func import grad
from torch.testing import assert_close

import parallel
import zoo
from parallel._jit.backend import executable
from parallel._jit.ir import calls
from tests.ranks import run_ranks
from tests.zoo.small import Mixer, packed_batch, raw_gradient, small_model
from tests.zoo.test_balancing_bias import routed
from tests.zoo.test_memory import allocated
from tests.zoo.test_step import weighted_loss

SGD = zoo.optim.sgd(1.0)
BATCH = packed_batch([2, -10], [12], [5, 7], [1, 8, -3], [-12], [6, 6])

pytestmark = pytest.mark.filterwarnings("error:The loss")


def by_hand(model, params, batch, parts, loss=zoo.next_token_loss, trained=None):
    """The gradient and the metrics, from autograd's own accumulation."""
    leaves = {name: x.clone().requires_grad_(trained is None or trained in name) for name, x in params.items()}
    count, sums = 0, {}
    for rows in torch.arange(len(BATCH.tokens)).chunk(parts):
        part = torch.utils._pytree.tree_map(lambda x, rows=rows: x[rows], batch)
        total, more, metrics = loss(model, leaves, part, mesh=None, seed=None)
        total.backward()
        count += more
        sums = {name: sums.get(name, 0) + x.detach() for name, x in (metrics | {"loss": total}).items()}
    gradient = {name: torch.zeros_like(x) if x.grad is None else x.grad / count for name, x in leaves.items()}
    return gradient, {name: x / count for name, x in sums.items()} | {"count": count}


def check(model, params, mesh=None, batch=BATCH, loss=zoo.next_token_loss, **options):
    gradient, metrics = raw_gradient(model, params, batch, mesh, loss=loss, accumulate=3, **options)
    expected, sums = by_hand(model, params, batch, 3, loss)
    assert_close(gradient, expected)
    assert_close({name: metrics[name] for name in sums}, sums)


@pytest.mark.quick("eager", "offload", "mesh")
@pytest.mark.parametrize(
    "options",
    [
        {"compile": False},
        {"remat": "offload"},
        {"mesh": parallel.Mesh.simulated(data=2, seq=2)},
        {"remat": "keep_attention_offload"},
        {"compile": True, "check": True},
        {"compile": True, "remat": "full"},
    ],
    ids=["eager", "offload", "mesh", "keep_attention", "checked", "inductor"],
)
def test_a_users_loss_and_metrics(options):
    batch = {"text": BATCH, "weight": torch.rand(6, dtype=torch.float64)}
    check(*small_model(layers=3), batch=batch, loss=weighted_loss, **options)


def test_a_module_without_blocks():
    model = zoo.Model(Mixer())
    check(model, model.init(dtype=torch.float64))


@pytest.mark.parametrize("compile", ["trace", pytest.param(True, marks=pytest.mark.slow)])
def test_experts_balance_each_part_and_their_bias_follows_all(compile):
    model, params = routed(balancing=0.1)
    gradient, metrics = raw_gradient(model, params, BATCH, accumulate=3, compile=compile)
    expected, sums = by_hand(model, params, BATCH, 3)
    for name in [name for name in params if name.endswith("balancing_bias")]:
        load = (sums.pop(name) * sums["count"]).round().double()
        expected[name] = -0.25 * (load.mean() - load).sign()
    assert_close(gradient, expected)
    assert_close({name: metrics[name] for name in sums}, sums)


def test_only_adapters_are_trained():
    model, params = zoo.lora.add(*small_model(), rank=2)
    params = {name: torch.randn_like(x) / 8 if "lora_b" in name else x for name, x in params.items()}
    state = zoo.TrainState.create(params, SGD, freeze=["*", "!*.lora_?"])
    new = zoo.train_step(model, SGD, accumulate=6, compile="trace")(state, BATCH)[0].params
    assert_close({n: x - new[n] for n, x in params.items()}, by_hand(model, params, BATCH, 6, trained="lora")[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_parts_are_added_in_order_and_in_the_gradients_dtype(dtype):
    def loss(model, params, rows, *, mesh, seed):
        return (params["w"] * rows).sum(), 0.25, {}

    rows, params = torch.randn(4, 64).to(dtype), {"w": torch.zeros(64, dtype=dtype)}
    gradient = raw_gradient(torch.nn.Linear(1, 1), params, rows, loss=loss, accumulate=4)[0]["w"]
    assert gradient.equal(rows[0] + rows[1] + rows[2] + rows[3])


def test_each_part_has_its_own_seed_and_random_numbers():
    def loss(model, params, rows, *, mesh, seed):
        return params["w"].sum(), 0.25, {"seeds": rows[0] * seed, "draws": rows[0] * torch.rand(())}

    def run(compile):
        torch.manual_seed(0)
        batch, params = torch.eye(4, dtype=torch.float64), {"w": torch.zeros(2)}
        return raw_gradient(torch.nn.Linear(1, 1), params, batch, loss=loss, accumulate=4, compile=compile)[1]

    assert_close(metrics := run("trace"), run(False), rtol=0, atol=0)
    assert len(metrics["seeds"].unique()) == len(metrics["draws"].unique()) == 4


def test_the_work_of_tracing_and_compiling_does_not_grow(monkeypatch):
    sizes, compiled, trace, (model, params) = [], [], calls.trace, small_model()
    monkeypatch.setattr(executable, "inductor", lambda graph, *_: compiled.append(None) or graph.forward)
    monkeypatch.setattr(calls, "trace", lambda *args: sizes.append(len((x := trace(*args)).graph.nodes)) or x)
    work = []
    for parts in (3, 32):
        monkeypatch.setattr(executable, "_COMPILED", {})
        raw_gradient(model, params, packed_batch(*[[8]] * parts), accumulate=parts, compile=True)
        work.append((sizes.copy(), len(compiled)))
        sizes.clear(), compiled.clear()
    assert work[0] == work[1]


@pytest.mark.parametrize("compile", ["trace", pytest.param(True, marks=pytest.mark.slow)])
def test_a_parts_gradient_is_never_held_beside_the_total(compile):
    model, params = small_model(layers=12, dim=64, mlp_dim=256)
    whole, batch = sum(x.nbytes for x in params.values()), packed_batch(*[[4]] * 3)
    # An optimizer that makes no tensors of its own leaves the gradients as the peak.
    step = zoo.train_step(model, idle := zoo.optim.Optimizer(lambda _: {}, idle_update), accumulate=3, compile=compile)
    step(state := zoo.TrainState.create(params, idle), batch)
    with torch.no_grad():
        estimate = step._step.trace(state, batch).peak_bytes()
    assert (measured := allocated(lambda: step(state, batch))) < 1.35 * whole
    assert estimate == pytest.approx(measured, rel=0.1)


def idle_update(grads, state, params):
    return {name: g.new_zeros(()).expand(g.shape) for name, g in grads.items()}, state


def test_a_loss_with_effects_on_python_still_runs_for_each_part():
    (model, params), counts, calls = small_model(layers=1), [], 0

    def counting(model, params, batch, *, mesh, seed):
        nonlocal calls
        calls += 1
        return zoo.next_token_loss(model, params, batch)

    def logging(model, params, batch, *, mesh, seed):
        counts.append((result := zoo.next_token_loss(model, params, batch))[1])
        return result

    def drawing(model, params, batch, *, mesh, seed):
        return params["norm.weight"].sum() * random.random(), 1, {}

    raw_gradient(model, params, BATCH, loss=counting, accumulate=3)
    assert calls == 3
    with pytest.warns(UserWarning, match="The loss changes .*counts.* each of the 3 parts"):
        raw_gradient(model, params, BATCH, loss=logging, accumulate=3)
    assert list(map(int, counts)) == [12, 17, 10]
    random.seed(0)
    with pytest.warns(UserWarning, match="The loss reads a random generator"):
        gradient = raw_gradient(model, params, BATCH, loss=drawing, accumulate=3)[0]
    random.seed(0)
    assert gradient["norm.weight"][0].item() == pytest.approx(sum(random.random() for _ in range(3)) / 3)


def on_two_ranks(compile):
    mesh, (model, params) = parallel.Mesh(data=2), small_model(layers=3)
    check(model, params, mesh, shard=True, remat="offload", compile=compile)
    with torch.no_grad():
        step = zoo.train_step(model, SGD, mesh, accumulate=3, compile="trace")._step
        function, body = step.trace(zoo.TrainState.create(params, SGD, mesh=mesh), BATCH).graph.split("\n\n")[:2]
    assert "all_gather" not in function and body.count("= reduce_scatter_tensor") == 3 + 1  # and the last norm

    # A loss that closes over a sharded reference.
    def distance(model, params, batch, *, mesh, seed):
        ours, theirs = (zoo.token_losses(model, each, batch, mesh) for each in (params, reference))
        return (ours - theirs).square().sum(), 1 / 3, {}

    reference = whole = {name: x * 0.9 for name, x in params.items()}
    expected = grad(lambda p: distance(model, p, BATCH, mesh=None, seed=None)[0])(params)
    reference = parallel.shard(whole, mesh)
    assert_close(raw_gradient(model, params, BATCH, mesh, shard=True, loss=distance, accumulate=3)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("compile", ["trace", True])
def test_sharded_weights_are_gathered_and_reduced_within_each_part(compile):
    run_ranks(on_two_ranks, 2, compile, timeout=400)
