"""A classifier's scores, and training on them."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import layers
import parallel
import zoo
import zoo.harness
from tests.ranks import run_ranks
from tests.zoo.small import packed_batch, raw_gradient, small_model
from zoo._errors import InputError

BATCH = packed_batch([5, 1, 6, -2], [14], [-3, 4, -1, 6], [-14])
CLASSES = torch.tensor([[2, 0, 1], [1, -100, -100], [0, 2, -100], [-100] * 3])
KINDS = {
    "dense": dict(tie_embeddings=False, logit_softcap=0.1, windows=(3, None)),
    "experts": dict(experts=4),
    "recurrent": dict(mixers=("delta_net", "mamba2")),
}


def classify(model, params, batch, *, mesh, seed):
    documents, classes = batch
    scores = zoo.scores(model, params, documents, mesh)[:, : classes.shape[1]]
    return F.cross_entropy(scores.mT, classes, reduction="sum"), (classes >= 0).sum(), {}


def one_by_one(model, params, batch=BATCH):
    """From a language model with the same body, run on each document alone."""
    plain = zoo.Model(zoo.Config(**vars(model.config) | {"labels": None, "tie_embeddings": True}))
    body = {name: params[name] for name in plain.shapes}
    rows = []
    for tokens, segments in zip(batch.tokens, batch.segments, strict=True):
        documents = [tokens[segments == n] for n in segments[segments >= 0].unique()]
        found = [params["score.weight"] @ plain.hidden(body, each)[-1] for each in documents]
        rows.append(torch.stack(found + [params["score.weight"][:, 0] * 0] * (len(tokens) - len(found))))
    return torch.stack(rows)


def expected_gradient(model, params):
    return grad(lambda params: F.cross_entropy(one_by_one(model, params)[:, :3].mT, CLASSES))(params)


@pytest.mark.quick("dense")
@pytest.mark.parametrize("kind", KINDS)
def test_packed_documents_score_as_they_do_alone_on_any_mesh(kind):
    model, params = small_model(labels=3, **KINDS[kind])
    assert "head.weight" not in params
    want, gradient = one_by_one(model, params), expected_gradient(model, params)
    for sizes in ({}, {"seq": 3}, {"data": 2, "heads": 2}):
        mesh = parallel.Mesh.simulated(**sizes) if sizes else None
        assert_close(zoo.scores(model, params, BATCH, mesh), want)
        found, _ = raw_gradient(model, params, (BATCH, CLASSES), mesh, loss=classify, compile=False, remat="full")
        assert_close(found, gradient)


def test_a_document_is_read_before_the_padding_tokens_at_its_end():
    model, params = small_model(labels=2, extras={"pad_token_id": 0})
    tokens = torch.tensor([4, 0, 5, 0, 0, 0, 0, 6, 7, 8, 0])
    segments = torch.tensor([3, 3, 3, 3, 3, 1, 1, 3, -1, 0, 0])
    each = zoo.activations(model, params, tokens, segments, names="score")["score"]
    found = zoo.scores(model, params, zoo.Batch.from_tokens(tokens, segments))
    assert_close(found, F.pad(each[[2, 5, 7, 9]], (0, 0, 0, 7)))


def test_every_token_may_be_a_document_and_rows_may_have_any_shape():
    model, params = small_model(labels=1)
    tokens = BATCH.tokens.view(2, 2, 14)
    found = zoo.scores(model, params, zoo.Batch.from_tokens(tokens, torch.arange(14).expand(2, 2, 14)))
    assert_close(found, zoo.scores(model, params, zoo.Batch.from_tokens(tokens[..., None]))[..., 0, :])


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_transforms():
    model, params = small_model(labels=3, layers=1, extras={"pad_token_id": 31})
    assert_close(vmap(lambda row: zoo.scores(model, params, row))(BATCH), one_by_one(model, params))
    tangent = model.init(1, dtype=torch.float64)
    found = jvp(lambda params: zoo.scores(model, params, BATCH), (params,), (tangent,))
    assert_close(found, jvp(lambda params: one_by_one(model, params), (params,), (tangent,)))
    each = vmap(grad(lambda params, row: zoo.scores(model, params, row).sin().sum()), (None, 0))(params, BATCH)
    assert_close({n: x[2] for n, x in each.items()}, grad(lambda p: one_by_one(model, p)[2].sin().sum())(params))


@pytest.mark.quick("dense-trace-none")
@pytest.mark.parametrize(
    ("kind", "compile", "remat"),
    [
        ("dense", "trace", "none"),
        ("experts", "trace", "auto"),
        ("recurrent", "trace", "full"),
        ("dense", True, "keep_attention"),
    ],
)
def test_a_step_in_parts_compiles_once_for_any_documents(kind, compile, remat):
    model, params = small_model(labels=3, layers=1, extras={"pad_token_id": 31}, **KINDS[kind])
    optimizer = zoo.optim.sgd(1.0)
    step = zoo.train_step(model, optimizer, loss=classify, accumulate=2, compile=compile, remat=remat)
    first = zoo.TrainState.create(params, optimizer)
    step(first, (packed_batch(*[[2, 2, 10]] * 4), CLASSES.clamp(min=0)))
    state, metrics = step(first, (BATCH, CLASSES))
    assert_close({name: x - state.params[name] for name, x in params.items()}, expected_gradient(model, params))
    assert (step.compiles, metrics["count"]) == (1, 6)


@pytest.mark.slow
def test_torch_compile():
    model, params = small_model(labels=3, layers=1, experts=4, extras={"pad_token_id": 31})
    compiled = torch.compile(lambda params: zoo.scores(model, params, BATCH), fullgraph=True, backend="aot_eager")
    assert_close(compiled(params), one_by_one(model, params))


def test_scores_have_float32_precision_after_a_body_in_bfloat16():
    model, params = small_model(labels=1)
    found = zoo.scores(model, {name: x.bfloat16() for name, x in params.items()}, BATCH)
    assert found.dtype == torch.float32 and not torch.equal(found, found.bfloat16().float())
    assert_close(found.double(), one_by_one(model, params), rtol=0, atol=0.15)
    with torch.autocast("cpu", torch.bfloat16):
        found = zoo.scores(model, {name: x.float() for name, x in params.items()}, BATCH)
    assert found.dtype == torch.float32 and not torch.equal(found, found.bfloat16().float())


def test_experts_have_their_balancing_loss_and_a_bias_that_must_be_frozen():
    model, params = small_model(labels=3, experts=4, routing=layers.Routing(bias_rate=0.1))
    plain, body = small_model(experts=4, routing=model.config.routing)
    assert_close(zoo.balancing_loss(model, params, BATCH), zoo.balancing_loss(plain, body, BATCH))
    how = dict(loss=classify, compile=False)
    with pytest.raises(InputError, match=r'freeze="\*balancing_bias"'):
        raw_gradient(model, params, (BATCH, CLASSES), **how)
    found, _ = raw_gradient(model, params, (BATCH, CLASSES), freeze="*balancing_bias", **how)
    assert_close(found, expected_gradient(model, params))


def test_a_run_resumes_but_not_with_another_head(tmp_path):
    def run(steps, out, labels=3):
        model, params = small_model(labels=labels, layers=1)
        optimizer = zoo.optim.adamw(0.01)
        step = zoo.train_step(model, optimizer, loss=classify, compile=False, dropout=0.1)
        return zoo.train(step, zoo.TrainState.create(params, optimizer), [(BATCH, CLASSES)] * 4, steps=steps, out=out)

    run(2, tmp_path)
    assert_close(run(4, tmp_path).params, run(4, None).params, rtol=0, atol=0)
    assert json.loads((tmp_path / "run.json").read_text())["identity"]["the model's labels"] == 3
    with pytest.raises(InputError, match="labels was 3 and is now 4"):
        run(4, tmp_path, labels=4)


def _on_real_ranks(folder):
    whole_model, whole = zoo.load(folder, labels=1, dtype=torch.float64)

    def reward(model, params, batch, *, mesh, seed):
        return zoo.scores(model, params, batch, mesh).sin().sum(), 1, {}

    want = grad(lambda params: one_by_one(whole_model, params).sin().sum())(whole)
    for sizes in ({"data": 2}, {"seq": 2}):
        model, params = zoo.load(folder, labels=1, dtype=torch.float64, mesh=(mesh := parallel.Mesh(**sizes)))
        assert_close(parallel.gather(params), whole, rtol=0, atol=0)
        assert_close(raw_gradient(model, whole, BATCH, mesh, shard=True, loss=reward)[0], want)
        optimizer = zoo.optim.adamw(0.01)
        model, params = zoo.lora.add(model, params)
        state = zoo.TrainState.create(params, optimizer, mesh=mesh, freeze=["*", "!*.lora_?", "!score.*"])
        state, _ = zoo.train_step(model, optimizer, mesh, loss=reward, compile="trace")(state, BATCH)
        moved = whole["score.weight"] - parallel.gather(state.params["score.weight"])
        assert torch.equal(moved.sign(), want["score.weight"].sign())


@pytest.mark.slow
def test_a_head_of_one_row_loads_and_trains_on_real_ranks(tmp_path):
    zoo.save(*small_model(), tmp_path)
    run_ranks(_on_real_ranks, 2, tmp_path)


NEED_A_LANGUAGE_HEAD = {
    "call": lambda model, params: model(params, BATCH.tokens),
    "loss": lambda model, params: zoo.loss(model, params, BATCH),
    "token_losses": lambda model, params: zoo.token_losses(model, params, BATCH),
    "step": lambda model, params: raw_gradient(model, params, BATCH),
    "generate": lambda model, params: zoo.generate(model, params, [[1, 2]], compile=False),
    "norms": lambda model, params: zoo.per_example_norms(model, params, BATCH),
    "harness": lambda model, params: zoo.harness.LM(model, params, zoo.Tokenizer.bytes()),
}


@pytest.mark.quick("call", "step", "generate")
@pytest.mark.parametrize("use", NEED_A_LANGUAGE_HEAD)
def test_what_needs_the_next_token_refuses_a_classifier(use):
    with pytest.raises(InputError, match=r"is a classifier \(labels=31\).*zoo.scores"):
        NEED_A_LANGUAGE_HEAD[use](*small_model(labels=31, layers=1, experts=4))


def test_bad_input():
    with pytest.raises(InputError, match=r"no head for scores.*labels=1"):
        zoo.scores(*small_model(), BATCH)
    with pytest.raises(TypeError, match=r"must be a zoo\.Batch"):
        zoo.scores(*small_model(labels=1), BATCH.tokens)
    for labels in (0, True, 2.0, ["no", "yes"], 1 << 40):
        with pytest.raises(InputError, match=r"^labels (must|is)"):
            zoo.preset("tiny", labels=labels)


def test_freezing_all_but_adapters_warns_that_the_head_would_not_learn():
    model = zoo.Model(zoo.preset("tiny", layers=1, labels=1))
    params, optimizer = zoo.lora.add(model, model.init())[1], zoo.optim.sgd(0.1)
    with pytest.warns(UserWarning, match='add "!score'):
        zoo.TrainState.create(params, optimizer, freeze=["*", "!*.lora_?"])
