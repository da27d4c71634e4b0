import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap
from torch.testing import assert_close

import layers
import zoo
from parallel import Mesh
from tests.zoo.small import Mixer, packed_batch, raw_gradient, small_model
from zoo._models import block

MESHES = [None, Mesh.simulated(seq=2), Mesh.simulated(data=2, seq=3)]


def test_targets_stop_at_document_ends():
    batch = zoo.Batch.from_tokens(torch.tensor([1, 2, 3, 4, 5, 0, 0]), torch.tensor([0, 0, 0, 1, 1, -1, -1]))
    assert batch.targets.tolist() == [2, 3, -100, 5, -100, -100, -100]
    assert batch.positions.tolist() == [0, 1, 2, 0, 1, 0, 0]


@pytest.mark.parametrize("mesh", MESHES[:2], ids=str)
def test_packed_documents_have_the_logits_of_separate_runs(mesh):
    model, params = small_model(windows=(2, None))
    documents = [torch.tensor(ids) for ids in ([5, 6, 7], [8], [9, 0, 3, 4])]  # 0 also ends texts and pads
    tokens, segments = torch.cat([*documents, torch.tensor([0, 0])]), torch.tensor([4, 4, 4, 1, 4, 4, 4, 4, -1, -1])
    assert_close(model(params, tokens, segments, mesh)[:8], torch.cat([model(params, ids) for ids in documents]))


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_losses_are_the_cross_entropy_of_the_logits(mesh):
    (model, params), batch = small_model(tie_embeddings=False), packed_batch([5, 6, -2], [13])

    def reference(params, reduction="mean"):
        logits = model(params, batch.tokens, batch.segments)
        return F.cross_entropy(logits.mT, batch.targets, reduction=reduction)

    assert_close(zoo.loss(model, params, batch, mesh), reference(params))
    assert_close(zoo.token_losses(model, params, batch, mesh), reference(params, "none"))
    assert_close(grad(lambda p: zoo.loss(model, p, batch, mesh))(params), grad(reference)(params))
    weights = torch.rand(2, 13)
    actual = grad(lambda p: (zoo.token_losses(model, p, batch, mesh) * weights).sum())(params)
    assert_close(actual, grad(lambda p: (reference(p, "none") * weights).sum())(params))
    hidden = model.hidden(params, batch.tokens, batch.segments, mesh)
    assert_close(hidden @ params["head.weight"].T, model(params, batch.tokens, batch.segments))


@pytest.mark.parametrize("mesh", MESHES[:2], ids=str)
def test_per_example_gradients_equal_a_loop(mesh):
    (model, params), batch = small_model(), packed_batch([5, 6, -2], [13], [1, 2, 3, -7])
    each = vmap(grad(lambda p, row: zoo.loss(model, p, row, mesh)), (None, 0))(params, batch)
    for i in range(3):
        leaves = {name: x.clone().requires_grad_() for name, x in params.items()}
        zoo.loss(model, leaves, zoo.Batch(*(x[i] for x in batch))).backward()
        assert_close({name: x[i] for name, x in each.items()}, {name: x.grad for name, x in leaves.items()})


def test_zigzag_keeps_every_target():
    (model, params), batch = small_model(), zoo.Batch.from_tokens(torch.arange(8))
    losses = zoo.token_losses(model.with_options(layout="zigzag"), params, batch, Mesh.simulated(seq=2))
    assert (losses > 0).tolist() == [True] * 7 + [False]
    assert_close(losses, zoo.token_losses(model, params, batch))


@pytest.mark.parametrize("kept", [2, 0])
def test_targets_on_one_shard_or_on_none(kept):
    (model, params), batch = small_model(), packed_batch([8])
    batch = batch._replace(targets=torch.where(torch.arange(8) < kept, batch.targets, -100))
    gradient, metrics = raw_gradient(model, params, batch, Mesh.simulated(seq=2))
    assert_close(metrics["loss"], zoo.loss(model, params, batch))
    assert_close(gradient, grad(lambda p: zoo.loss(model, p, batch))(params))
    assert (metrics["loss"] == 0) == (metrics["grad_norm"] == 0) == (kept == 0)


def test_too_few_rows_are_padded_with_a_warning():
    (model, params), batch = small_model(), packed_batch([5, 6])
    with pytest.warns(UserWarning, match="rows of padding"):
        assert_close(zoo.loss(model, params, batch, Mesh.simulated(data=2)), zoo.loss(model, params, batch))


def test_a_mask_replaces_causal_and_positions_are_used():
    (model, params), tokens = small_model(), torch.arange(6)
    changed = torch.tensor([0, 1, 9, 3, 4, 5])
    assert_close(model(params, tokens)[:2], model(params, changed)[:2])
    before, after = (model(params, x, mask=layers.prefix_lm(3))[0] for x in (tokens, changed))
    assert not torch.allclose(before, after)
    assert_close(model(params, tokens, positions=tokens + 7), model(params, tokens))  # RoPE is relative
    assert not torch.allclose(model(params, tokens, positions=tokens * 2), model(params, tokens))


def test_a_users_module_trains_at_seq_2():
    module, batch = Mixer(), packed_batch([5, 6, -2], [13])
    params = layers.init(module, dtype=torch.float64)
    expected = grad(lambda p: zoo.loss(module, p, batch))(params)
    assert_close(raw_gradient(module, params, batch, Mesh.simulated(seq=2))[0], expected)


def test_the_1b_preset_has_llamas_size():
    assert sum(shape.numel() for shape in zoo.Model(zoo.preset("1b")).shapes.values()) == 1_235_814_400


def test_bad_input_is_named():
    model, params = small_model()
    with pytest.raises(ValueError, match="Did you mean 'tiny'"):
        zoo.preset("tniy")
    with pytest.raises(ValueError, match=r"missing: norm\.weight"):
        model({name: x for name, x in params.items() if name != "norm.weight"}, torch.arange(4))
    with pytest.raises(TypeError, match="integer tensor"):
        model(params, torch.ones(4))
    with pytest.raises(TypeError, match=r"Batch\.from_tokens"):
        zoo.loss(model, params, torch.arange(4))
    with pytest.raises(IndexError, match="id is outside the vocabulary of 31"):
        model(params, torch.tensor([1, 31]))
    with pytest.raises(ValueError, match="'model' would idle"):
        model(params, torch.arange(4), mesh=Mesh.simulated(model=2))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        pytest.param({"parallel_residual": True}, marks=pytest.mark.slow),
        pytest.param({"experts": 4, "active_experts": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_recomputed_mlp_runs_in_tiles_with_the_same_gradient(changes, monkeypatch):
    batch, sizes = packed_batch([9, 3, -2], [7, 7]), []
    expected = raw_gradient(*small_model(**changes), batch)
    monkeypatch.setattr(block, "_TILE", 24 * 8 * changes.get("active_experts", 1))
    model, params = small_model(**changes)
    model._module.blocks[0].mlp.register_forward_pre_hook(lambda _, args: sizes.append(args[0].shape[:-1].numel()))
    for mesh, remat in ((None, "keep_attention"), (MESHES[1], "full")):
        assert_close(raw_gradient(model, params, batch, mesh, remat=remat), expected)
    assert max(sizes) == 8
    found = zoo.activations(model.with_options(remat="full"), params, batch.tokens, names="blocks.0.*")
    assert found["blocks.0.mlp"].shape == (2, 14, 16)
