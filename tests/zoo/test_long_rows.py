"""The longest rows: tiles around attention, inputs that are made again, and the host's size."""

import pytest
import torch
from torch.testing import assert_close

import parallel
import zoo
from layers._core import Mix
from tests.ranks import run_ranks
from tests.zoo.small import packed_batch, raw_gradient, small_model
from tests.zoo.test_remat_auto import SGD, auto, cache  # noqa: F401 (a fixture)
from tests.zoo.test_step import attention_calls  # noqa: F401 (a fixture)
from zoo._errors import InputError
from zoo._training.step.memory import GIB, held_bytes

slow = pytest.mark.slow
RAGGED = packed_batch([9, 3, -2], [7, 7])  # 28 tokens: three tiles of 8, of which one spans both rows, and one of 4
BATCH = packed_batch(*[[200, 56]] * 4)  # so long that an input outweighs the gradients of all blocks
INPUT = 4 * 256 * 16 * 8  # bytes, of a block


@torch.no_grad()
def needs(model, state, mix, **options):
    traced = auto(model, **options)._step.jitted(mix).trace(state, BATCH)
    return held_bytes((state, BATCH)) + traced.peak_bytes(device="cuda")


def tile(monkeypatch, changes=()):
    monkeypatch.setattr("zoo._models.block._TILE", 24 * 8 * dict(changes).get("active_experts", 1))
    monkeypatch.setattr("zoo._models.block._LONG", 0)
    monkeypatch.setattr("parallel._jit.backend.pieces._FEW_PARTS", 2)
    monkeypatch.setattr("parallel._jit.backend.pieces._LARGE", 0)


def adapted(**changes):
    model, params = zoo.lora.add(*small_model(**changes), rank=2)
    draw = torch.Generator().manual_seed(0)
    return model, {name: x + 0.1 * torch.randn(x.shape, generator=draw) for name, x in params.items()}


@pytest.mark.parametrize(
    ("build", "changes", "options"),
    [
        (adapted, {}, {"remat": "keep_attention"}),
        (small_model, {"attention_gate": True, "qk_norm": "head"}, {"remat": "full", "compile": False}),
        pytest.param(adapted, {}, {"remat": "offload", "compile": True}, marks=slow),
        pytest.param(small_model, {}, {"remat": "full", "mesh": parallel.Mesh.simulated(data=2, seq=2)}, marks=slow),
        pytest.param(small_model, {"parallel_residual": True, "windows": (3, None)}, {"remat": "full"}, marks=slow),
        pytest.param(small_model, {"norm_placement": "after", "qk_norm": "full"}, {"remat": "full"}, marks=slow),
        pytest.param(small_model, {"norm_placement": "both", "rope": None}, {"remat": "full"}, marks=slow),
        pytest.param(small_model, {"experts": 4, "active_experts": 2}, {"remat": "keep_attention"}, marks=slow),
    ],
)
def test_tiles_around_attention_give_the_same_gradient(build, changes, options, monkeypatch):
    expected, sizes = raw_gradient(*build(**changes), RAGGED, compile=False), []
    tile(monkeypatch, changes)
    model, params = build(**changes)
    for name in ("q", "out"):
        layer = model._module.blocks[0].attention.get_submodule(name)
        layer.register_forward_pre_hook(lambda _, args: sizes.append(args[0].shape[:-1].numel()))
    assert_close(raw_gradient(model, params, RAGGED, **options), expected)
    assert 0 < max(sizes) <= 8


@slow
def test_a_million_tokens_of_the_1b_preset_fit_one_card():
    model = zoo.Model(zoo.preset("1b", layers=4), precision="bfloat16")
    params = {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in model.shapes.items()}
    batch = zoo.Batch(*(torch.empty(1, 1 << 20, dtype=torch.int64, device="meta") for _ in range(4)))
    with torch.no_grad():
        traced = zoo.train_step(model, SGD, remat="offload")._step.trace(zoo.TrainState.create(params, SGD), batch)
    # In units of the stream's 4 GiB: 3 outside the block, and 10 in it while attention's backward pass runs.
    assert traced.peak_bytes(device="cuda") < 13.5 * 4 * GIB


@pytest.mark.parametrize(
    ("room", "again", "options"),
    [
        (3, 3, {}),
        pytest.param(4, 2, {}, marks=slow),
        pytest.param(1, 3, {}, marks=slow),
        pytest.param(6, 0, {}, marks=slow),
        pytest.param(3, 3, {"compile": True}, marks=slow),
        pytest.param(4, 2, {"accumulate": 2}, marks=slow),
        pytest.param(3, 3, {"accumulate": 4}, marks=slow),
        pytest.param(3, 3, {"mesh": parallel.Mesh.simulated(data=2)}, marks=slow),
    ],
)
@torch.no_grad()
def test_inputs_without_room_on_the_host_are_made_again(room, again, options, attention_calls):  # noqa: F811
    (model, params), parts = small_model(layers=7), options.get("accumulate", 1)
    state, size = zoo.TrainState.create(params, SGD), INPUT // parts
    expected = zoo.train_step(model, SGD, compile=False)(state, BATCH)[0].params
    step = auto(model, **options)._step.jitted(Mix("full", room * size, rerun=True))
    traced = step.trace(state, BATCH)
    traced.compile(), attention_calls.clear()
    assert_close(step(state, BATCH)[0].params, expected)
    assert len(attention_calls) == (2 * 7 + again) * parts
    assert traced.host_bytes() == room * size
    stay = 6 - room - again  # of the six inputs that wait
    all_offloaded = needs(model, state, Mix("full", 6 * size), **options)
    assert held_bytes((state, BATCH)) + traced.peak_bytes(device="cuda") <= all_offloaded + stay * size


def sharded_and_made_again():
    mesh, (model, params) = parallel.Mesh(seq=2), small_model(layers=5)
    expected = zoo.train_step(model, SGD, compile=False)(zoo.TrainState.create(params, SGD), BATCH)[0].params
    state = zoo.TrainState.create(params, SGD, mesh=mesh)
    with torch.no_grad():
        new = auto(model, mesh=mesh)._step.jitted(Mix("full", INPUT, rerun=True))(state, BATCH)[0]
    assert_close(parallel.gather(new.params), expected)


@slow
def test_a_block_that_runs_again_gathers_its_weights_and_passes_its_keys():
    run_ranks(sharded_and_made_again, 2)


@slow
def test_auto_makes_inputs_again_when_nothing_else_fits(monkeypatch):
    monkeypatch.setattr("zoo._training.step.fitted.can_offload", lambda device: True)
    model, params = small_model(layers=7)
    state = zoo.TrainState.create(params, SGD)
    step = auto(model, needs(model, state, Mix("full", 6 * INPUT)), 3.5 * INPUT)
    assert_close(step(state, BATCH)[0].params, zoo.train_step(model, SGD, compile=False)(state, BATCH)[0].params)
    assert step._step.latest.startswith("full, some inputs made again, and ")


def test_a_named_policy_is_refused_if_the_host_is_too_small(monkeypatch):
    model, params = small_model(layers=3)
    state, on_host = zoo.TrainState.create(params, SGD), 2 * INPUT
    with pytest.raises(InputError, match="is for a GPU's step"):
        zoo.train_step(model, SGD, remat="offload", host_memory_limit=1, compile="trace")(state, BATCH)
    monkeypatch.setattr("zoo._training.step.fitted.can_offload", lambda device: True)
    monkeypatch.setattr("zoo._training.step.memory.share_of_host", lambda: on_host / 0.93)
    step = zoo.train_step(model.with_options(remat="offload"), SGD, compile="trace")
    with pytest.raises(InputError, match=f"would keep {on_host / GIB:.3g} GiB on the host.*--remat auto"):
        step(state, BATCH)
    assert step.compiles == 0
    monkeypatch.setattr("zoo._training.step.memory.share_of_host", lambda: on_host / 0.85)
    with pytest.warns(UserWarning, match="would keep"):
        step(state, BATCH)
    step(state, BATCH)
    assert step.compiles == 1
    with pytest.raises(InputError, match="would keep"):
        zoo.train_step(model, SGD, remat="offload", host_memory_limit=INPUT / GIB, compile="trace")(state, BATCH)
