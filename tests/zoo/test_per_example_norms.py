"""`per_example_norms`, against each row's own gradient. test_families.py tries every family."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, vmap
from torch.testing import assert_close

import layers
import parallel
import zoo
from layers._head import ops
from tests.ranks import run_ranks
from tests.zoo.small import Mixer, norms_row_by_row, packed_batch, small_model
from tests.zoo.test_dropout import adapted
from zoo._privacy import norms
from zoo._privacy.uses import uses_in

BATCH = packed_batch([5, 3, -2], [10], [-10], [2, 8], [7, -3])
MODELS = {
    "tied": lambda: small_model(tie_embeddings=True, layers=1),  # so narrow that each layer makes its rows' gradients
    "ghost": lambda: small_model(tie_embeddings=False, dim=48, mlp_dim=64, layers=1, logit_softcap=2.0),
    "experts": lambda: adapted(experts=4, active_experts=2, layers=1),
}
MESHES = {"alone": None, "data": {"data": 2}, "all": {"data": 2, "seq": 2, "heads": 2}}


@pytest.mark.parametrize("how", ["eager", "remat", "trace"])
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.quick("*-alone-eager", "*-all-remat", "tied-data-trace")
def test_the_norm_of_each_rows_gradient(name, mesh, how):
    (model, params), mesh = MODELS[name](), MESHES[mesh] and parallel.Mesh.simulated(**MESHES[mesh])
    f = parallel.jit(zoo.per_example_norms, compile="trace") if how == "trace" else zoo.per_example_norms
    got = f(model.with_options(remat="full" if how == "remat" else "none"), params, BATCH, mesh)
    assert_close(got, norms_row_by_row(model, params, BATCH))


@pytest.mark.parametrize("chunk", [4, 16])
def test_chunks_of_logits_that_end_inside_rows(chunk, monkeypatch):
    model, params = MODELS["tied"]()
    want = norms_row_by_row(model, params, BATCH)
    monkeypatch.setattr(ops, "tokens_in_chunk", lambda *_: chunk)
    assert_close(zoo.per_example_norms(model, params, BATCH), want)


def test_frozen_weights_any_leading_dimensions_and_an_ensemble():
    model, params = zoo.lora.add(*small_model(layers=1, tie_embeddings=False), targets=["head", "*.mlp.up"])
    params, batch = {name: x + 0.1 * torch.randn_like(x) for name, x in params.items()}, BATCH.rows(slice(4))
    want = norms_row_by_row(model, params, batch, [name for name in params if "lora" in name])
    square = zoo.Batch(*(x.unflatten(0, (2, 2)) for x in batch))
    assert_close(zoo.per_example_norms(model, params, square, freeze=["*", "!*.lora_?"]), want.view(2, 2))
    model, params = MODELS["tied"]()
    want = norms_row_by_row(model, params, batch, params.keys() - {"embed.weight"})
    assert_close(zoo.per_example_norms(model, params, batch.rows(1), freeze="embed.*"), want[1])
    both = vmap(lambda k: zoo.per_example_norms(model, {n: k * x for n, x in params.items()}, batch))(
        torch.arange(1, 3)
    )
    assert_close(both[1], norms_row_by_row(model, {n: 2 * x for n, x in params.items()}, batch))


class Awkward(nn.Module):
    """Each way in which a matrix's gradient is not that of one call of its layer."""

    def __init__(self, head):
        super().__init__()
        self.embed, self.places = layers.Embedding(31, 8, std=1), nn.Embedding(10, 8, padding_idx=1)
        self.twice, self.read, self.scanned, self.plain, self.twin, self.other, self.constant, self.unused = (
            nn.Linear(8, 8) for _ in range(8)
        )
        self.other.weight, self.vector, self.head = self.twin.weight, layers.weight(8, std=1), head

    def forward(self, tokens, context):
        x = self.embed(tokens if self.head != "other ids" else 30 - tokens) + self.places(context.positions)
        for _ in range(2):
            x = context.block(self.twice, x).tanh()
        x = self.read(x) + F.linear(x.sin(), self.read.weight) + self.constant(self.vector)
        x = layers.scan(lambda x, _: (self.scanned(x).tanh(), None), x, tokens.new_zeros(2))[0]
        x = layers.remat(self.plain)(context.shift(x).flatten(0, -2)).view_as(x) + self.twin(x) * self.other(x.cos())
        return layers.Logits(x, 2 * self.embed.weight if self.head == "derived" else self.embed.weight)


@pytest.mark.parametrize("how", ["eager", "trace"])
@pytest.mark.parametrize("kind", ["tied", "other ids", "derived", "torch's", "patched"])
@pytest.mark.quick("*-eager")
def test_modules_of_ones_own(kind, how):
    model = zoo.Model(Mixer() if kind == "torch's" else Awkward(kind))
    if kind == "patched":
        vector = torch.randn(16, dtype=torch.float64)
        model = zoo.patch(small_model(layers=1)[0], {"blocks.0.mlp.down": lambda x, context: x * vector})
    params = model.init(dtype=torch.float64)
    f = parallel.jit(zoo.per_example_norms, compile="trace") if how == "trace" else zoo.per_example_norms
    assert_close(f(model, params, BATCH), norms_row_by_row(model, params, BATCH))


def test_gradients_are_kept_only_for_the_awkward_matrices():
    module = Awkward("tied")
    params = zoo.Model(module).init()
    uses = uses_in(module, params, BATCH.tokens[:1], torch.float32, list(params))
    assert (set(uses.once), uses.head) == ({"plain.weight", "constant.weight"}, "embed.weight")


class Feedback(torch.autograd.Function):
    """It gives the weight a gradient without reading it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, weight):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx, dy):
        return dy, dy.flatten(0, -2).T @ ctx.saved_tensors[0].flatten(0, -2)


class Around(nn.Module):
    def __init__(self, f):
        super().__init__()
        self.embed, self.linear, self.f = layers.Embedding(31, 8, std=1), nn.Linear(8, 8), f

    def forward(self, tokens, context):
        return layers.Logits(self.f(self.linear, self.embed(tokens)).tanh(), self.embed.weight)


CALLS = {
    "by keyword": lambda linear, x: linear(input=x),
    "again with gradients on": lambda linear, x: linear(linear(x).sin() if torch.is_grad_enabled() else x),
    "again if differentiated": lambda linear, x: linear(linear(x).sin() if x.requires_grad else x),
    "a backward pass of its own": lambda linear, x: linear(Feedback.apply(x, linear.weight)),
}


@pytest.mark.parametrize("name", CALLS)
def test_unusual_calls_of_a_layer(name):
    model = zoo.Model(Around(CALLS[name]))
    params = model.init(dtype=torch.float64)
    assert_close(zoo.per_example_norms(model, params, BATCH), norms_row_by_row(model, params, BATCH))


@pytest.mark.parametrize("f", [zoo.per_example_norms, lambda *args: zoo.loss(*args, parallel.Mesh.simulated(data=2))])
def test_torchs_dropout_under_our_vmap_points_to_ours(f):
    model = zoo.Model(Around(lambda linear, x: F.dropout(linear(x))))
    with pytest.raises(RuntimeError, match=r"runs under vmap.*layers\.dropout"):
        f(model, model.init(), BATCH.rows(slice(4)))


def test_a_row_has_the_dropout_that_it_has_in_its_batch():
    model, params = MODELS["experts"]()
    model, counts = model.with_dropout(1, 0.2, lora_dropout=0.2), (BATCH.targets >= 0).sum(1).clamp(min=1)
    rows = (grad(lambda p, n=n: zoo.token_losses(model, p, BATCH)[n].sum())(params) for n in range(5))
    want = torch.stack([zoo.optim.global_norm(each) for each in rows]) / counts
    assert_close(zoo.per_example_norms(model, params, BATCH, parallel.Mesh.simulated(data=2)), want)


def test_it_warns_of_gradients_that_it_keeps_and_has_no_derivative(monkeypatch):
    monkeypatch.setattr(norms, "_NEGLIGIBLE", 0)
    model = zoo.Model(Awkward("derived"))
    with pytest.warns(UserWarning, match=r"own gradient for embed\.weight"):
        zoo.per_example_norms(model, model.init(), BATCH)
    with pytest.raises(RuntimeError, match="no derivative"):
        grad(lambda p: zoo.per_example_norms(model, p, BATCH).sum())(model.init())


@pytest.mark.slow
def test_the_135m_shape_takes_the_memory_of_its_gradient():
    model = zoo.Model(zoo.preset("135m"), precision="bfloat16")
    params = {name: torch.empty(shape, device="meta") for name, shape in model.shapes.items()}
    batch = zoo.Batch(*torch.zeros(4, 32, 512, dtype=torch.int64, device="meta"))
    ours, plain = (
        parallel.jit(f).trace(model, params, batch).peak_bytes(device="cuda")
        for f in (zoo.per_example_norms, grad(zoo.loss, 1))
    )
    assert ours < 1.05 * plain


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tied", "experts"])
def test_under_inductor(name):
    model, params = MODELS[name]()
    assert_close(parallel.jit(zoo.per_example_norms)(model, params, BATCH), norms_row_by_row(model, params, BATCH))


def on_ranks(axes):
    mesh = parallel.Mesh(**axes)
    for name in "tied", "experts":
        model, params = MODELS[name]()
        for f in zoo.per_example_norms, parallel.jit(zoo.per_example_norms, compile="trace"):
            assert_close(f(model, parallel.shard(params, mesh), BATCH, mesh), norms_row_by_row(model, params, BATCH))


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["data", "seq"])
def test_on_two_processes(axis):
    run_ranks(on_ranks, 2, {axis: 2})
