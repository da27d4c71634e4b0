"""Reading and patching activations, against hooks on transformers' model."""

import pytest
import torch
from torch import nn
from torch.func import grad, vmap
from torch.testing import assert_close

import layers
import parallel
import zoo
from tests.zoo.small import packed_batch, raw_gradient, small_model
from tests.zoo.test_pretrained import TOKENS, write
from zoo._errors import InputError

BATCH = packed_batch([9, 3, -3], [7, 8])
SEQ = parallel.Mesh.simulated(seq=2)


def steered(model, vector):
    def add(x, context):
        return torch.where(context.positions[..., None] % 3 == 2, x + vector, x)

    return zoo.patch(model, {"blocks.*.mlp": add, "blocks.1.attention.out:input": lambda x, _: x.flip(-1)})


def test_reading_and_patching_equal_hooks_in_transformers(tmp_path):
    oracle, (model, params), vector = write(tmp_path), zoo.load(tmp_path), torch.randn(32)
    blocks, expected = oracle.model.layers, {}
    for block in blocks:
        block.mlp.register_forward_hook(lambda _, __, y: y + vector * (torch.arange(24)[:, None] % 3 == 2))
    blocks[1].self_attn.o_proj.register_forward_pre_hook(lambda _, x: x[0].flip(-1))
    blocks[0].register_forward_hook(lambda _, __, y: expected.update({"blocks.0": y}))
    blocks[1].mlp.register_forward_hook(
        lambda _, x, y: expected.update({"blocks.1.mlp": y, "blocks.1.mlp:input": x[0]})
    )
    plain, logits = model(params, TOKENS), oracle(TOKENS).logits
    assert_close(steered(model, vector)(params, TOKENS), logits, atol=1e-4, rtol=0)
    found = zoo.activations(steered(model, vector), params, TOKENS, names=list(expected))
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(model(params, TOKENS), plain) and not torch.allclose(plain, logits, atol=0.1)


@pytest.mark.parametrize(
    ("remat", "mesh", "traced"), [("full", None, False), ("none", None, True), ("full", SEQ, True)]
)
def test_both_compose_with_remat_jit_and_a_mesh(remat, mesh, traced):
    (model, params), vector = small_model(), torch.randn(16, dtype=torch.float64)

    def probe(model, mesh, params, vector):
        names = ["blocks.*.attention", "norm"]
        found = zoo.activations(steered(model, vector), params, BATCH.tokens, BATCH.segments, mesh, names=names)
        return sum(x.sin().sum() for x in found.values()), found

    f = grad(probe, (2, 3), has_aux=True)
    got = (parallel.jit(f, compile="trace") if traced else f)(model.with_options(remat=remat), mesh, params, vector)
    assert_close(got, f(model, None, params, vector))
    assert got[0][1].abs().min() > 0 and len(got[1]) == 3


def test_a_patched_model_maps_trains_and_decodes():
    (model, params), vectors = small_model(), torch.randn(2, 16, dtype=torch.float64)
    each = vmap(lambda v: zoo.loss(steered(model, v), params, BATCH))(vectors)
    assert_close(each, torch.stack([zoo.loss(steered(model, v), params, BATCH) for v in vectors]))
    patched = steered(model, vectors[0])
    assert_close(raw_gradient(patched, params, BATCH)[0], grad(lambda p: zoo.loss(patched, p, BATCH))(params))
    for vector in vectors * 3:
        ids = zoo.generate(steered(model, vector), params, BATCH.tokens[:, :2], 6, compile="trace")
        assert torch.equal(steered(model, vector)(params, ids).argmax(-1)[:, 1:-1], ids[:, 2:])


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.twice, self.inner = nn.Embedding(31, 31), nn.Tanh(), nn.Linear(31, 31)

    def forward(self, tokens, context):
        return layers.remat(self.inner)(self.twice(self.twice(self.embed(tokens))))


def test_a_patch_works_inside_remat():
    params, patched = layers.init(Awkward()), zoo.patch(Awkward(), {"inner": lambda x, _: 2 * x})
    expected = grad(lambda p: zoo.loss(Awkward(), {n: x * (1 + ("inner" in n)) for n, x in p.items()}, BATCH))(params)
    assert_close(grad(lambda p: zoo.loss(patched, p, BATCH))(params), expected)


def test_what_cannot_be_done_is_named():
    (model, params), tokens, own = small_model(tie_embeddings=False), BATCH.tokens, layers.init(Awkward())
    for call, message in [
        (lambda: zoo.activations(model, params, tokens, names="block.0"), "nearest are blocks.0"),
        (lambda: zoo.activations(model, params, tokens, names=["norm", "head"]), "like 'head' is called"),
        (lambda: zoo.patch(model, {"blocks": lambda x, _: x})(params, tokens), "like 'blocks' is called"),
        (lambda: zoo.patch(model, {"norm": lambda x, _: x[0]})(params, tokens), "its input's shape"),
        (lambda: zoo.patch(model, {"norm": torch.zeros(16)}), "from names to functions"),
        (lambda: zoo.activations(Awkward(), own, tokens, names="twice"), "more than once"),
        (lambda: grad(lambda p: zoo.activations(Awkward(), p, tokens, names="inner"))(own), "inside layers.remat"),
        (lambda: zoo.lora.add(zoo.patch(model, {"norm": lambda x, _: x}), params), "patch it last"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_attention_weights_equal_those_of_transformers(tmp_path):
    oracle, (model, params), queries = write(tmp_path), zoo.load(tmp_path), [23, 0, 5] * 22
    oracle.set_attn_implementation("eager")
    expected = oracle(TOKENS, output_attentions=True).attentions
    with torch.inference_mode():
        found = zoo.activations(model, params, TOKENS, names="*.attention:weights", heads=[3, 0], queries=queries)
    for number, weights in enumerate(expected):
        assert_close(found[f"blocks.{number}.attention:weights"], weights[:, [3, 0]][:, :, queries], atol=1e-5, rtol=0)


@pytest.mark.parametrize("strategy", ["ring", "all_gather", "all_to_all"])
@pytest.mark.quick("ring")
def test_attention_weights_of_packed_documents_on_a_mesh(strategy):
    (model, params), name = small_model(), "blocks.1.attention:weights"

    def read(model, params, tokens, segments=None, mesh=None):
        return zoo.activations(model, params, tokens, segments, mesh, names=name, queries=[2, 6])[name]

    sharded = model.with_options(strategy=strategy, remat="full")
    found = parallel.jit(lambda p: read(sharded, p, BATCH.tokens, BATCH.segments, SEQ), compile="trace")(params)
    assert_close(found[1], torch.cat([read(model, params, x) for x in BATCH.tokens[1].split([7, 8])], -1))
    assert_close(found[0].sum(-1), torch.tensor([2.0, 1.0]).double().expand(found.shape[1], 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": "blocks.0.attention:weights"}, "need `queries`"),
        ({"names": "blocks.0", "queries": [1]}, "no name ends"),
        ({"names": "blocks.0.attention:weights", "queries": [-1]}, "from 0 to 14"),
        ({"names": "blocks.0.attention:weights", "queries": [1], "heads": [99]}, "`heads` is a list"),
        ({"names": "blocks.0.mlp:weights", "queries": [1]}, "No module named like"),
    ],
)
def test_attention_weights_that_cannot_be_read(options, message):
    with pytest.raises(InputError, match=message):
        zoo.activations(*small_model(), BATCH.tokens, **options)


def test_attention_weights_are_refused_where_completions_share_a_prompt():
    groups, name = zoo.Groups.from_ids([([1, 2, 3], [[4, 5], [6, 7]])]), "blocks.0.attention:weights"
    with pytest.raises(InputError, match="completions share a prompt"):
        zoo.activations(*small_model(), groups.tokens, groups.segments, mask=groups.mask, names=name, queries=[3])
