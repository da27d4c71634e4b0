"""Lean state in the train step: its numbers, its memory, and what a mesh, a compiler and a resume do to it."""

import re

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

import parallel
import zoo
from layers import Logits
from layers._core import TensorSpec
from parallel._internal import abstract_mesh, is_from_to_host
from parallel._jit.ir.calls import traced as trace_flat
from parallel._jit.ir.listing import listing
from parallel._jit.passes import Options, run_passes
from tests.ranks import run_ranks
from tests.zoo.small import packed_batch, small_model
from tests.zoo.test_memory import allocated
from zoo import optim
from zoo._models.matrices import is_hidden_matrix
from zoo._training.step.lean import new_or_old
from zoo._training.step.memory import GIB, held_bytes

BF16, INT8 = torch.bfloat16, torch.int8
EXACT = {"rtol": 0, "atol": 0}
LEANEST = {"moment_dtype": INT8, "compensate": True, "offload": True}
BATCH, SGD = packed_batch([9, 7], [16]), optim.sgd(1.0)


def clipped(kind, lr=1e-3, **options):
    update = optim.sgd(lr, momentum=0.9, **options) if kind == "sgd" else optim.adamw(lr, **options)
    if kind == "muon":
        update = optim.partition(is_hidden_matrix, optim.muon(lr, **options), update)
    return optim.chain(optim.clip_by_global_norm(1.0), update)


def lean_model(dtype=BF16, **changes):
    model, params = small_model(**{"dim": 32, "head_dim": 8, "mlp_dim": 64, "layers": 1} | changes)
    return model.with_options(precision="float32"), {name: x.bfloat16().to(dtype) for name, x in params.items()}


def test_bfloat16_weights_learn_as_much_as_float32_ones():
    """They start on bfloat16 values, as a checkpoint's do, and most move by less than half the way to the next."""

    def fall(dtype, **options):
        (model, params), optimizer = lean_model(dtype, dim=64), optim.adamw(2e-5, **options)
        step, state = zoo.train_step(model, optimizer, compile=False), zoo.TrainState.create(params, optimizer)
        before = step.evaluate(state, [BATCH])
        for _ in range(15):
            state, _ = step(state, BATCH)
        assert {x.dtype for x in state.params.values()} == {dtype}
        return before - step.evaluate(state, [BATCH])

    falls = [fall(BF16), fall(BF16, compensate=True, moment_dtype=INT8)]
    assert falls == pytest.approx([fall(torch.float32)] * 2, rel=0.05)


# Its gradients are the batch's, so that no mesh and no compiler rounds them in its own way.
SHAPES = {"blocks.0.a.weight": (7, 64), "blocks.1.a.weight": (7, 64), "one row": (1, 32), "vector": (5,)}


def given_gradients(model, params, batch, *, mesh, seed):
    return sum((params[name].float() * batch[name]).sum() for name in sorted(params)), 1, {}


def drawn(seed, scale=1.0):
    """Eighths, whose squares add up exactly in any order."""
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randint(-8, 9, shape, generator=generator) / 8 * scale for name, shape in SHAPES.items()}


def first_state(optimizer, mesh=None, seed=0, device="cpu"):
    params = {name: x.to(device, BF16) for name, x in drawn(99).items()}
    return zoo.TrainState.create(params, optimizer, mesh=mesh, seed=seed)


def stepped(optimizer, state, until, mesh=None, **options):
    step = zoo.train_step(torch.nn.Identity(), optimizer, mesh, loss=given_gradients, **{"compile": False} | options)
    while (n := int(state.step)) < until:
        state, _ = step(state, drawn(n, torch.inf if n == 1 else 1))
    assert step.compiles <= 1
    return state


def leaves(state):
    return parallel.gather({"params": state.params, "opt_state": state.opt_state})


@pytest.mark.parametrize("kind", ["adamw", "muon", "sgd"])
def test_offloading_tracing_and_donation_change_no_bit_and_a_bad_step_is_skipped(kind):
    optimizer, plain = clipped(kind, **LEANEST), clipped(kind, **LEANEST | {"offload": False})
    expected = [leaves(stepped(plain, first_state(plain), until)) for until in (1, 2, 4)]
    assert_close(expected[0], expected[1], **EXACT)
    for compile, donate in (False, True), ("trace", False), ("trace", True):
        got = stepped(optimizer, first := first_state(optimizer), 4, compile=compile, donate=donate)
        assert_close(leaves(got), expected[2], **EXACT)
        assert donate or int(first.step) == 0


def test_each_seed_rounds_in_its_own_way():
    optimizer, other = (clipped("adamw", moment_dtype=BF16, seed=seed) for seed in (0, 1))
    first, weights, moments = (
        stepped(each, first_state(each, seed=seed), 1) for each, seed in [(optimizer, 0), (optimizer, 1), (other, 0)]
    )
    name = min(SHAPES)
    assert not first.params[name].equal(weights.params[name])
    assert not first.opt_state[1]["mean"][name].equal(moments.opt_state[1]["mean"][name])


def resume_on_ranks(folder, kind):
    mesh, optimizer = parallel.Mesh(data=2), clipped(kind, **LEANEST)
    state = zoo.load_state(folder / "one", first_state(optimizer, mesh))
    zoo.save_state(stepped(optimizer, state, 5, mesh, compile="trace", donate=True), folder / "two")


@pytest.mark.quick("muon")
@pytest.mark.parametrize("kind", ["adamw", "muon", "sgd"])
def test_a_run_that_moves_between_meshes_has_the_bits_of_one_that_never_stopped(kind, tmp_path):
    optimizer, at_home = clipped(kind, **LEANEST), clipped(kind, **LEANEST | {"offload": False})
    zoo.save_state(stepped(at_home, first_state(at_home), 3), tmp_path / "one")
    run_ranks(resume_on_ranks, 2, tmp_path, kind, timeout=120)
    got = stepped(at_home, zoo.load_state(tmp_path / "two"), 7, parallel.Mesh.simulated(data=2))
    assert_close(leaves(got), leaves(stepped(optimizer, first_state(optimizer), 7)), **EXACT)


def follow_one_device(simulated, compile):
    """With SGD, since Adam would hide a wrong factor. The rate is large, so that rounding is a small part of a step."""
    mesh = (parallel.Mesh.simulated if simulated else parallel.Mesh)(seq=2)
    model, wide = lean_model(torch.float64, layers=2)
    exact = torch.func.grad(zoo.loss, 1)(model.with_options(precision=None), wide, BATCH)
    for dtype, options in (BF16, LEANEST), (torch.float32, {"moment_dtype": BF16}):
        optimizer = optim.sgd(50.0, momentum=0.9, **options)
        state = zoo.TrainState.create({name: x.to(dtype) for name, x in wide.items()}, optimizer, mesh=mesh)
        step = zoo.train_step(model, optimizer, mesh, compile=compile, donate=True, accumulate=2, grad_dtype=BF16)
        for name, x in parallel.gather(step(state, BATCH)[0].params).items():
            assert x.dtype == dtype and ((wide[name] - x) / 50 - exact[name]).norm() < 0.01 * exact[name].norm()


@pytest.mark.quick("simulated")
@pytest.mark.parametrize("how", ["simulated", "traced ranks", "compiled ranks"])
def test_a_model_on_a_mesh_has_float64s_gradient_up_to_rounding(how):
    if how == "simulated":
        return follow_one_device(True, False)
    run_ranks(follow_one_device, 2, False, how == "compiled ranks" or "trace", timeout=400)


def traced_on_meta(optimizer, dtype=BF16, mesh=None, layers=6, **options):
    """Weights dwarf the activations. Returns the trace, the state, and this rank's number of parameters."""
    model = zoo.Model(zoo.preset("tiny", layers=layers, dim=256, mlp_dim=256, heads=8, kv_heads=8, head_dim=32))
    params = {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in model.shapes.items()}
    state = zoo.TrainState.create(params, optimizer, mesh=mesh)
    step = zoo.train_step(model, optimizer, mesh, donate=True, **{"precision": "bfloat16", "remat": "full"} | options)
    with torch.no_grad():
        traced = step._step.trace(state, packed_batch([8], [8]).to("meta"))
    return traced, state, sum(x.numel() for x in params.values()) / (mesh.size if mesh else 1)


@pytest.mark.quick("adamw-bfloat16")
@pytest.mark.parametrize(
    ("options", "held"),
    [({"moment_dtype": BF16}, 2), ({"moment_dtype": INT8}, 33 / 32), (LEANEST, 0), ({"offload": True}, 0)],
    ids=["bfloat16", "int8", "offloaded", "offloaded float32"],
)
@pytest.mark.parametrize("kind", ["adamw", "muon", "sgd"])
def test_beside_the_gradients_a_step_holds_less_than_a_byte_a_parameter(kind, options, held):
    traced, state, count = traced_on_meta(clipped(kind, **options), layers=6 if kind == "adamw" else 12)
    assert 2 * count < traced.peak_bytes(device="cuda") < 3 * count
    assert held_bytes(state) / count == pytest.approx(2 + held * (2 if kind == "adamw" else 1), rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["adamw", "muon"])
@pytest.mark.parametrize("options", [{"moment_dtype": INT8}, LEANEST], ids=["int8", "offloaded"])
def test_nor_does_a_rank_hold_its_share_in_float32(kind, options):
    with abstract_mesh(data=2) as mesh:
        traced, _, count = traced_on_meta(clipped(kind, **options), mesh=mesh, layers=20)
    assert 2 * count < traced.peak_bytes(device="cuda") < 3 * count


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["adamw", "muon"])
@pytest.mark.parametrize("options", [{"moment_dtype": INT8}, LEANEST], ids=["int8", "offloaded"])
def test_a_ranks_peak_grows_with_depth_by_its_gradients_alone(kind, options):
    """The block whose gradients are being summed is in float32, at any depth. Each further one adds only bfloat16."""
    with abstract_mesh(data=2) as mesh:
        found = [traced_on_meta(clipped(kind, **options), mesh=mesh, layers=n) for n in (8, 16)]
    (low, few), (high, many) = ((traced.peak_bytes(device="cuda"), count) for traced, _, count in found)
    assert (high - low) / (many - few) == pytest.approx(2, abs=0.1)
    assert low < 2 * few + 8 * (many - few) / 2  # 8 bytes for each parameter of two whole blocks


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_gradients_of_float32_weights_wait_in_bfloat16(ranks):
    with abstract_mesh(data=ranks) as mesh:
        for grad_dtype, size in (None, 4), (BF16, 2):
            options = {"layers": 24, "precision": "float32", "grad_dtype": grad_dtype}
            traced, _, count = traced_on_meta(clipped("sgd"), torch.float32, mesh if ranks > 1 else None, **options)
            assert size * count < traced.peak_bytes(device="cuda") < (size + 1.5) * count


def test_parts_are_added_up_in_grad_dtype_and_too_many_are_warned_of():
    def summed(parts, **options):
        def loss(model, params, batch, **_):
            return (params["w"] * batch).sum(), 1 / parts, {}

        step = zoo.train_step(torch.nn.Identity(), SGD, loss=loss, accumulate=parts, compile=False, **options)
        batch = torch.tensor([1.0] + [2**-9] * (parts - 1))
        return float(step(zoo.TrainState.create({"w": torch.zeros(1)}, SGD), batch)[1]["grad_norm"])

    assert (summed(4), summed(4, grad_dtype=BF16)) == (1 + 3 * 2**-9, 1)
    with pytest.warns(UserWarning, match="128 parts are added up in bfloat16.*--grad-dtype float32"):
        summed(128, grad_dtype=BF16)
    with pytest.raises(ValueError, match=r"grad_dtype must be torch.float32 or torch.bfloat16"):
        summed(1, grad_dtype="bfloat16")


def test_on_a_gpu_the_state_is_fetched_once_and_stored_while_the_next_weight_is_fetched():
    """Traced for a GPU that need not be there. An operation that mixed its tensors with the host's would raise."""
    optimizer, params = clipped("adamw", offload=True), drawn(0)
    given, structure = tree_flatten((params, optimizer.init(params), drawn(1)))

    def step(*tensors):
        params, state, grads = tree_unflatten(tensors, structure)
        updates, new = optimizer.update(grads, state, params)
        finite, new = optim.global_norm(grads).isfinite(), (optim.apply_updates(params, updates), new)
        return tree_leaves(tree_map(lambda *pair: new_or_old(finite, *pair), new, (params, state)))

    devices = [torch.device("cpu" if is_from_to_host(x) else "cuda:0") for x in given]
    graph = trace_flat(step, [TensorSpec.of(x)._replace(device=at) for x, at in zip(given, devices, strict=True)])
    graph = run_passes("whole", graph, Options(donated=range(len(given) - len(params))))
    order = "".join(x[0] for x in re.findall(r"to_device|to_host|start_store|await_store", listing(graph)))
    assert order == "ttss" + "ttaass" * 3 + "aa"
    waits = [node.args[1] for node in graph.nodes if "await_store" in str(node.target)]
    assert waits == [False] * 6 + [True] * 2  # only the last makes the host wait


def test_the_estimate_has_the_float32_sum_of_a_bfloat16_heads_gradient():
    hidden, weight, targets = torch.ones(8, 64), torch.ones(4096, 64, dtype=BF16), torch.arange(8)
    gradient = parallel.jit(torch.func.grad(lambda w: Logits(hidden, w).total_loss(targets)), compile="trace")
    gradient(weight)
    assert gradient.trace(weight).peak_bytes() == pytest.approx(allocated(lambda: gradient(weight)), rel=0.2)


@pytest.mark.slow
def test_auto_counts_the_lean_state():
    model, params = lean_model(layers=8, dim=128, head_dim=32, mlp_dim=256)
    count = sum(x.numel() for x in params.values())
    for options, fits in ({}, False), ({"moment_dtype": BF16}, True):
        optimizer = clipped("adamw", **options)
        step = zoo.train_step(model, optimizer, remat="auto", memory_limit=10.5 * count / GIB, donate=True)
        if fits:
            step(zoo.TrainState.create(params, optimizer), BATCH)
            assert step._step.latest == "none"
        else:
            with pytest.raises(ValueError, match="The step needs about"):
                step(zoo.TrainState.create(params, optimizer), BATCH)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [("adamw", {"moment_dtype": BF16}), ("adamw", {"moment_dtype": INT8}), ("adamw", LEANEST), ("muon", LEANEST)],
    ids=["bfloat16", "int8", "offloaded", "muon"],
)
def test_under_inductor_it_is_one_step_that_never_holds_a_float32_copy(kind, options):
    model, params = lean_model(layers=16, dim=128, head_dim=32, mlp_dim=128, kv_heads=4)
    count, optimizer = sum(x.numel() for x in params.values()), clipped(kind, 0.1, **options)
    state = zoo.TrainState.create(params, optimizer)
    expected, _ = zoo.train_step(model, optimizer, compile=False)(state, BATCH)
    first = tree_map(torch.clone, params)
    step = zoo.train_step(model, optimizer, remat="full", donate=True, check=True)
    with torch.no_grad():
        estimate = step._step.trace(state, BATCH).peak_bytes()
    state, _ = step(state, BATCH)
    # With so few tokens a gradient has a low rank, and Muon fills the rest with rounding noise. The next test has Muon.
    names = [name for name, x in first.items() if kind != "muon" or not is_hidden_matrix(name, x)]
    moved, off = (optim.global_norm([expected.params[n] - x[n] for n in names]) for x in (first, state.params))
    assert off < 0.1 * moved
    measured = allocated(lambda: step(state, BATCH))
    assert measured < 3 * count and estimate == pytest.approx(measured, rel=0.15) and step.compiles == 1


@pytest.mark.slow
def test_lean_muon_under_inductor_follows_eager_code():
    optimizer = clipped("muon", 0.1, **LEANEST)
    got, expected = (stepped(optimizer, first_state(optimizer), 4, compile=c, donate=True) for c in (True, False))
    for name, first in first_state(optimizer).params.items():
        assert (got.params[name] - expected.params[name]).norm() < 0.1 * (expected.params[name] - first).norm()
