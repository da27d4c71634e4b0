"""The train step on real processes, with sharded parameters."""

import functools
import itertools
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.func import grad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import parallel
import zoo
from tests.ranks import run_ranks
from tests.zoo.small import packed_batch, raw_gradient, small_model

BATCH = packed_batch([5, 6, -2], [13], [1, 12], [2, -11])


class Watch(TorchDispatchMode):
    """The names of the operations that run, and the most bytes that their results held at once."""

    def __init__(self):
        super().__init__()
        self.names, self.alive, self.peak = [], {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.names.append(op.name().split("::")[1])
        known = {x.untyped_storage().data_ptr() for x in tree_leaves(args) if isinstance(x, torch.Tensor)}
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and (at := (storage := x.untyped_storage()).data_ptr()) not in known:
                self.alive[at] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, at, None)
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def penalised(model, params, batch, *, mesh, seed):
    count = (batch.targets != -100).sum()
    return (
        zoo.token_losses(model, params, batch, mesh).sum() + count * params["embed.weight"].square().mean(),
        count,
        {},
    )


def orthogonalising():
    """An optimizer that needs whole matrices."""

    def update(grads, state, params):
        return {name: -(g @ g.T @ g) / (1 + g.norm()) if g.ndim == 2 else -g for name, g in grads.items()}, state

    return zoo.optim.Optimizer(lambda params: {}, update)


def check_gradient(mesh, model, params, **options):
    expected = grad(lambda p: zoo.loss(model, p, BATCH))(params)
    assert_close(raw_gradient(model, params, BATCH, mesh, **options)[0], expected)


def check_a_loss_that_reads_a_weight(mesh, model, params):
    expected = raw_gradient(model, params, BATCH, loss=penalised, compile=False)
    assert_close(raw_gradient(model, params, BATCH, mesh, shard=True, loss=penalised), expected)


def check_optimizers(mesh, model, params):
    optimizer = zoo.optim.chain(zoo.optim.clip_by_global_norm(0.5), zoo.optim.adamw(0.01), orthogonalising())
    whole = zoo.TrainState.create(params, optimizer)
    state = zoo.TrainState.create(model.init(dtype=torch.float64, mesh=mesh), optimizer)
    step = zoo.train_step(model, optimizer, mesh, donate=True, compile="trace")
    for _ in range(2):
        (state, metrics), (whole, expected) = (
            step(state, BATCH),
            zoo.train_step(model, optimizer, compile=False)(whole, BATCH),
        )
        assert_close(metrics, expected)
    assert_close(parallel.gather(state.params), whole.params)
    assert step.compiles == 1
    assert_close(zoo.loss(model, state.params, BATCH, mesh), zoo.loss(model, whole.params, BATCH))
    with pytest.raises(TypeError, match="DTensor"):
        grad(lambda p: zoo.loss(model, p, BATCH, mesh))(state.params)


CHECKS = {
    "whole weights": check_gradient,
    "accumulated": functools.partial(check_gradient, shard=True, accumulate=2, remat="keep_attention"),
    "not compiled": functools.partial(check_gradient, shard=True, compile=False),
    "own loss": check_a_loss_that_reads_a_weight,
    "optimizers": check_optimizers,
}


def run_checks(axes, names):
    mesh, (model, params) = parallel.Mesh(**axes), small_model()  # 31 rows of embedding divide among no mesh
    for name in names:
        CHECKS[name](mesh, model, params)


@pytest.mark.parametrize(
    ("axes", "names"),
    [
        pytest.param({"data": 2, "seq": 2}, ["accumulated"], id="two axes"),
        pytest.param({"data": 2}, ["own loss", "optimizers"], id="two ranks"),
        pytest.param({"data": 2, "seq": 2}, list(CHECKS), id="all on two axes", marks=pytest.mark.slow),
        pytest.param({"seq": 3}, list(CHECKS), id="all on three ranks", marks=pytest.mark.slow),
    ],
)
def test_sharding_never_changes_the_numbers(axes, names):
    run_ranks(run_checks, torch.Size(axes.values()).numel(), axes, names, timeout=400)


def holds_a_share():
    mesh = parallel.Mesh(data=4)
    model, params = small_model(dim=128, mlp_dim=512, layers=12)
    whole = sum(x.nbytes for x in params.values())
    optimizer = zoo.optim.chain(zoo.optim.clip_by_global_norm(1.0), zoo.optim.adamw(0.01))
    state = zoo.TrainState.create(model.init(dtype=torch.float64, mesh=mesh), optimizer)
    at_rest = sum(x.to_local().untyped_storage().nbytes() for x in tree_leaves(state) if x.ndim)
    assert at_rest <= 0.26 * 3 * whole

    step = zoo.train_step(model, zoo.optim.sgd(0.1), mesh, compile="trace", donate=True, remat="full")
    state, _ = step(zoo.TrainState.create(state.params, zoo.optim.sgd(0.1)), BATCH)
    (entry,) = step._step._entries.values()
    run, watch = entry.run, Watch()

    def watched(*tensors):
        with watch:
            return run(*tensors)

    step._step._entries[next(iter(step._step._entries))] = entry._replace(run=watched)
    step(state, BATCH)
    assert watch.peak < 0.8 * whole  # a quarter for the gradients, and a few blocks in flight
    assert watch.names.count("reduce_scatter_tensor_out") == 12  # a bucket for each block, summed in place
    assert watch.names.count("reduce_scatter_tensor") == 1  # the last norm
    assert watch.names.count("all_reduce") <= 4  # scalars only
    # By the time a block's attention runs, the next block's bucket has been asked for. On gloo a gather is an
    # all-to-all.
    gathers = itertools.accumulate(name == "all_to_all_single" for name in watch.names)
    before_attention = [n for n, name in zip(gathers, watch.names, strict=True) if name == "attention"]
    assert before_attention[:11] == [block + 2 for block in range(11)]


@pytest.mark.slow
def test_no_rank_holds_the_whole_model():
    run_ranks(holds_a_share, 4, timeout=400)


def growing_lengths():
    mesh, buckets = parallel.Mesh(data=2), parallel.Buckets([32, 64, 128, 256, 512])
    (model, params), optimizer = small_model(layers=1), zoo.optim.sgd(0.01)
    state, step = zoo.TrainState.create(params, optimizer), zoo.train_step(model, optimizer, mesh, compile="trace")
    for i in range(100):
        tokens = torch.randint(31, (2, 16 + 2 * i))
        state, _ = step(state, zoo.Batch.from_tokens(buckets.pad(tokens, 0), buckets.pad(torch.zeros_like(tokens), -1)))
    assert step.compiles == 4

    # Each rank already has an executable for its shape, so nothing but the check stands between them and a hang.
    with pytest.raises(RuntimeError, match=r"ranks disagree.*\[2, 32\].* on rank 0 and .*\[2, 64\].* on rank 1"):
        step(state, zoo.Batch.from_tokens(torch.ones(2, 32 << dist.get_rank(), dtype=torch.long)))


def compiled_step():
    (model, params), mesh = small_model(layers=1), parallel.Mesh(seq=2)
    gradient, _ = raw_gradient(model, params, BATCH, mesh, shard=True, compile=True)
    assert_close(gradient, grad(lambda p: zoo.loss(model, p, BATCH))(params))


def test_a_step_compiled_by_inductor_on_two_ranks():
    run_ranks(compiled_step, 2, timeout=400)


def test_one_compilation_a_bucket_and_no_hang_on_other_shapes():
    run_ranks(growing_lengths, 2)
