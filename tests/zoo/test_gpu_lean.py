"""Lean state on a GPU: Triton's integer arithmetic, pinned memory and the second stream."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import parallel
import zoo
from tests.zoo.small import packed_batch
from tests.zoo.test_step_lean import BF16, EXACT, INT8, LEANEST, clipped, first_state, leaves, stepped
from zoo import optim
from zoo._training.step.memory import held_bytes

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("dtype", [BF16, INT8])
def test_compiled_rounding_has_the_cpus_bits(dtype):
    """Powers of two keep the arithmetic exact, however Inductor orders it."""
    optimizer = optim.sgd(2**-10, momentum=0.5, moment_dtype=dtype, compensate=True)

    def step(params, state, grads):
        updates, new = optimizer.update(grads, state, params)
        plain = optim.apply_updates(params, {"w": grads["w"].float() / 1024}, seed=state["step"])
        return optim.apply_updates(params, updates, seed=state["step"]), new, plain

    params, compiled = {"w": torch.randn(1001, 576).bfloat16()}, parallel.jit(step, donate=(0, 1))
    state = optimizer.init(params)
    for _ in range(3):
        grads = {"w": torch.randn(1001, 576).bfloat16()}
        got = compiled(*tree_map(torch.Tensor.cuda, (params, state, grads)))
        params, state, plain = step(params, state, grads)
        assert_close(got, (params, state, plain), check_device=False, **EXACT)


@pytest.mark.parametrize(("compile", "donate"), [(False, True), ("trace", False), ("trace", True), (True, True)])
def test_offloaded_state_is_pinned_skips_a_bad_step_and_resumes(compile, donate, tmp_path):
    optimizer, at_home = clipped("adamw", **LEANEST), clipped("adamw", **LEANEST | {"offload": False})
    options = {"compile": compile, "donate": donate}
    zoo.save_state(stepped(optimizer, first_state(optimizer, device="cuda"), 3, **options), tmp_path)
    state = zoo.load_state(tmp_path, first_state(optimizer, device="cuda"))
    assert all(x.is_pinned() for x in tree_leaves(state.opt_state) if x.dim())
    state = stepped(optimizer, state, 5, **options)
    assert all(x.is_pinned() for x in tree_leaves(state.opt_state) if x.dim())
    expected = stepped(at_home, first_state(at_home, device="cuda"), 5, **options)
    assert_close(leaves(state), leaves(expected), check_device=False, **EXACT)


def test_offloaded_moments_are_whole_as_soon_as_the_step_returns():
    """A copy of 64 MiB takes far longer than its launch, so a missing wait would show."""
    optimizer = optim.sgd(1.0, momentum=1.0, offload=True)

    def loss(model, params, batch, **_):
        return sum(x.sum() * (n + 1) for n, x in enumerate(params.values())), 1, {}

    state = zoo.TrainState.create({f"w{n}": torch.zeros(4096, 4096, device="cuda") for n in range(6)}, optimizer)
    step = zoo.train_step(torch.nn.Identity(), optimizer, loss=loss, donate=True, compile="trace")
    for done in range(1, 5):
        state, _ = step(state, {})
        assert state.opt_state["velocity"]["w5"][-1, -1] == 6 * done
        assert all((x == (int(name[1]) + 1) * done).all() for name, x in state.opt_state["velocity"].items())


@pytest.mark.parametrize("options", [{"moment_dtype": BF16}, {"moment_dtype": INT8}, LEANEST], ids=str)
def test_a_compiled_step_holds_no_float32_copy_and_the_estimate_is_near(options, monkeypatch):
    monkeypatch.setattr("parallel._jit.api.with_replay", lambda run, *_: run)  # a replay allocates nothing
    model = zoo.Model(zoo.preset("tiny", layers=16, dim=1024, mlp_dim=1024, heads=8, kv_heads=8, head_dim=128))
    optimizer, batch = clipped("adamw", **options), packed_batch([64, 64]).to("cuda")
    state = zoo.TrainState.create(model.init(dtype=BF16, device="cuda"), optimizer)
    step, count = zoo.train_step(model, optimizer, donate=True), sum(shape.numel() for shape in model.shapes.values())
    with torch.no_grad():
        estimate = step._step.trace(state, batch).peak_bytes()
    state, first = step(state, batch)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    state, second = step(state, batch)
    measured = torch.cuda.max_memory_allocated() - before
    assert measured < 3 * count and estimate == pytest.approx(measured, rel=0.1)
    assert second["loss"] < first["loss"] and step.compiles == 1
    assert held_bytes(state) == sum(x.nbytes for x in tree_leaves(state) if x.is_cuda)
