"""Weights that a loss captures: how they are gathered, counted, and left out of the state."""

import re

import pytest
import torch
from torch.testing import assert_close

import parallel
import zoo
from layers._core import Mix
from parallel._internal import abstract_mesh
from tests.ranks import run_ranks
from tests.zoo.small import raw_gradient, small_model
from tests.zoo.test_distillation import BATCH, EXPERTS, dense_loss, make_teacher
from tests.zoo.test_remat_auto import BATCH as LONG
from tests.zoo.test_remat_auto import SGD, auto, cache, needs, traces  # noqa: F401 (fixtures)
from tests.zoo.test_step_sharded import Watch
from zoo._errors import InputError
from zoo._training.step.memory import GIB, held_bytes


def with_a_reference(reference, weights):
    """A loss of a user's own, which captures a second model."""

    def loss(model, params, batch, *, mesh, seed):
        theirs = zoo.token_losses(reference, weights, batch, mesh)
        return (zoo.token_losses(model, params, batch, mesh) - theirs).square().sum(), batch.tokens.numel(), {}

    return loss


LOSSES = {"teacher": zoo.distillation_loss, "reference": with_a_reference}


def equals_one_process(axes, options, folder):
    mesh, (model, params) = parallel.Mesh(**axes), small_model(**EXPERTS)
    teacher, whole = zoo.load(folder, dtype=torch.bfloat16)
    teacher, shares = zoo.load(folder, mesh=mesh, dtype=torch.bfloat16)
    teacher = teacher.with_options(precision="float32")  # so that the order of sums hardly shows
    assert held_bytes(shares) < 0.6 * held_bytes(whole)
    for ours, theirs in (zoo.distillation_loss, dense_loss), (with_a_reference, with_a_reference):
        expected = raw_gradient(model, params, BATCH, loss=theirs(teacher, whole), **options | {"compile": False})
        actual = raw_gradient(model, params, BATCH, mesh, shard=True, loss=ours(teacher, shares), **options)
        assert_close(actual, expected, rtol=1.3e-6, atol=1e-5)  # torch's own for float32
        if "compile" in options:  # the other cases cover the second loss
            break


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        pytest.param({"seq": 2}, {"compile": False}, id="eager"),
        pytest.param({"data": 2, "seq": 2}, {"accumulate": 2, "remat": "full", "dropout": 0.2}, id="parts"),
        pytest.param({"heads": 2}, {"remat": "keep_attention"}, id="heads"),
        pytest.param({"data": 4, "shard_over": 2}, {}, id="replicas"),
        pytest.param({"seq": 2}, {"compile": True}, id="inductor"),
    ],
)
@pytest.mark.slow
def test_a_sharded_teacher_in_bfloat16_gives_the_numbers_of_one_process(axes, options, tmp_path):
    teacher = small_model(dim=24, layers=3)[0]
    zoo.save(teacher, teacher.init(1), tmp_path)
    world = torch.Size(size for name, size in axes.items() if name != "shard_over").numel()
    run_ranks(equals_one_process, world, axes, options, tmp_path, timeout=500)


def holds_a_few_blocks(kind, folder):
    mesh, (model, params) = parallel.Mesh(data=2), small_model(layers=1)
    teacher = small_model(dim=128, mlp_dim=512, layers=16)[0]
    shares = teacher.init(1, dtype=torch.bfloat16, mesh=mesh)
    before = parallel.gather(shares)
    step = zoo.train_step(model, SGD, mesh, loss=LOSSES[kind](teacher, shares), compile="trace", donate=True)
    state, _ = step(zoo.TrainState.create(params, SGD, mesh=mesh), BATCH)
    ((number, entry),), watch = step._step._entries.items(), Watch()

    def watched(*tensors):
        with watch:
            return entry.run(*tensors)

    step._step._entries[number] = entry._replace(run=watched)
    state, _ = step(state, BATCH)
    assert 0 < watch.peak < 5 / 16 * held_bytes(before) and step.compiles == 1
    assert_close(parallel.gather(shares), before, rtol=0, atol=0)  # not donated
    zoo.save_state(state, folder)
    assert 0 < sum(path.stat().st_size for path in folder.rglob("*")) < held_bytes(before) / 16


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOSSES)
def test_no_rank_holds_the_whole_teacher_and_no_checkpoint_holds_any(kind, tmp_path):
    run_ranks(holds_a_few_blocks, 2, kind, tmp_path / "state", timeout=400)


def estimate(loss, teacher, length, mesh=None, **options):
    """Of a step's bytes on a GPU, beside its inputs."""

    def abstract(model, dtype):
        params = {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in model.shapes.items()}
        return params if mesh is None else parallel.shard(params, mesh)

    model = zoo.Model(zoo.preset("small", layers=1), precision="bfloat16")
    batch = zoo.Batch.from_tokens(torch.zeros(4, length // 4, dtype=torch.int64)).to("meta")
    step = zoo.train_step(model, SGD, mesh, loss=loss(teacher, abstract(teacher, torch.bfloat16)), **options)
    with torch.no_grad():
        return step._step.trace(zoo.TrainState.create(abstract(model, torch.float32), SGD), batch).peak_bytes(
            device="cuda"
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("options", [{}, {"remat": "offload"}, {"remat": "full", "accumulate": 2}])
def test_the_teachers_depth_costs_a_step_no_memory(kind, options):
    with abstract_mesh(data=2, seq=2) as mesh:
        teachers = (zoo.Model(zoo.preset("small", dim=2048, mlp_dim=8192, layers=n)) for n in (4, 8))
        shallow, deep = (estimate(LOSSES[kind], teacher, 8192, mesh, **options) for teacher in teachers)
    assert deep == shallow


@pytest.mark.slow
def test_a_teacher_takes_long_rows_in_tiles_if_the_student_does():
    teacher = zoo.Model(zoo.preset("small", mlp_dim=32768, layers=1))
    activation = 131072 * 32768 * 2
    lean, plain = (estimate(zoo.distillation_loss, teacher, 131072, remat=remat) for remat in ("full", "none"))
    assert lean < activation < plain


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.slow
def test_auto_counts_the_teacher_and_recomputes_only_the_students_blocks(kind):
    (model, params), (teacher, weights) = small_model(layers=4), make_teacher()
    state, loss = zoo.TrainState.create(params, SGD), LOSSES[kind](teacher, weights)
    need = needs(model, state, Mix("none"), loss=loss) + held_bytes(weights)
    for limit, words in (need + 1, "none"), (need - 100, "keep_attention in 1 of 4 blocks, none in the rest"):
        step = auto(model, limit, loss=loss)
        step(state, LONG)
        assert step._step.latest == words
    with pytest.raises(InputError, match="The step needs about") as error:
        auto(model, held_bytes(weights), loss=loss)(state, LONG)
    assert float(re.search(r"about (\S+) GiB", str(error.value))[1]) * GIB > held_bytes((weights, state))


@pytest.mark.slow
def test_what_auto_remembers_of_one_teacher_does_not_decide_for_another(cache):  # noqa: F811
    """The two have the same weights, and differ in the size of their activations."""
    (model, params), teacher = small_model(layers=4), small_model(mlp_dim=4096, layers=1)[0]
    state, weights = zoo.TrainState.create(params, SGD), teacher.init(1)
    lean, wide = (zoo.distillation_loss(teacher.with_options(precision=x), weights) for x in ("bfloat16", "float32"))
    limit = needs(model, state, Mix("none"), loss=lean) + held_bytes(weights) + 1
    for _ in range(2):
        with pytest.raises(InputError, match="The step needs about"):
            auto(model, limit, loss=wide)(state, LONG)
        (step := auto(model, limit, loss=lean))(state, LONG)
        assert step._step.latest == "none" and list(cache.iterdir())


@pytest.mark.parametrize("compile", [False, "trace"])
@pytest.mark.quick("False")
def test_a_teacher_that_is_the_students_own_tensors_is_not_donated(compile):
    model, params = small_model()
    state, before = zoo.TrainState.create(params, SGD), {name: x.clone() for name, x in params.items()}
    step = zoo.train_step(model, SGD, loss=zoo.distillation_loss(model, state.params), donate=True, compile=compile)
    with pytest.raises(ValueError, match="donate"):
        step(state, BATCH)
    assert_close(state.params, before)
