"""DP-SGD, against clipping each document's own gradient, and the Gaussian mechanism's exact epsilon."""

import json
import math

import pytest
import torch
from scipy import optimize, stats
from torch.func import grad
from torch.testing import assert_close

import parallel
import zoo
from tests.ranks import run_ranks
from tests.zoo.small import Mixer, packed_batch, small_model
from tests.zoo.test_dropout import adapted
from zoo._privacy.sampling import PoissonSampler

DOCUMENTS = [[1 + (n * n + 3 * t) % 30 for t in range(2 + n)] for n in range(7)]
END = zoo.Tokenizer.bytes().vocab_size - 1


def documents(texts=DOCUMENTS, buckets=(9,), **options):
    return zoo.batches(texts, zoo.Tokenizer.bytes(), parallel.Buckets(buckets, 36), **{"pack": False} | options)


def tiny():
    return small_model(layers=1, vocab_size=END + 1, tie_embeddings=True)


def private(model, data=None, mesh=None, optimizer=None, **options):
    options = {"batch_size": 3, "clip": 1.0, "noise_multiplier": 1.0, "compile": False} | options
    return zoo.private_step(model, optimizer or zoo.optim.sgd(1.0), data or documents(), mesh, **options)


def known(state):
    state.opt_state[0]["secret"].fill_(1234)
    return state


def applied(step, params, **options):
    """The gradient that one step applied, and its metrics."""
    state, metrics = step(known(step.init(params, **options)))
    return {name: params[name] - x for name, x in parallel.gather(state.params).items()}, metrics


def flat(tensors):
    return torch.cat([x.flatten() for x in tensors.values()])


@pytest.mark.parametrize("compile", [False, "trace", True])
@pytest.mark.quick("False")
def test_it_applies_the_mean_of_the_clipped_gradients(compile):
    (model, params), rows = tiny(), [zoo.Batch.from_tokens(torch.tensor([*ids, END])) for ids in DOCUMENTS]
    each = torch.stack([flat(grad(zoo.loss, 1)(model, params, row)) for row in rows])
    clip, data = each.norm(dim=1).median().item(), documents(buckets=(6, 9) if not compile else (9,))
    step = private(model, data, batch_size=7, clip=clip, noise_multiplier=1e-12, compile=compile)
    got, metrics = applied(step, params)
    assert_close(flat(got), (each * (clip / each.norm(dim=1, keepdim=True)).clamp(max=1)).mean(0))
    assert metrics["loss"].item() == pytest.approx(sum(zoo.loss(model, params, row) for row in rows) / 7)
    assert step.compiles == (2 if compile else 0)


def test_the_noise_its_divisor_and_that_each_step_has_its_own():
    (model, params), texts = tiny(), [[5]] * 6
    step = private(model, documents(texts), batch_size=2, clip=1e-3, noise_multiplier=1e4)
    first = known(step.init(params))
    second, metrics = step(first)
    noise = flat(first.params) - flat(second.params), flat(second.params) - flat(step(second)[0].params)
    assert all(stats.kstest(x / (10 / 2), "norm").pvalue > 0.01 for x in noise)
    assert torch.corrcoef(torch.stack(noise))[0, 1].abs() < 0.05 and torch.cat(noise).unique().numel() == 2 * len(
        noise[0]
    )
    assert metrics.keys() == {"loss", "grad_norm"} and metrics["loss"].abs() > 100
    assert_close(metrics["grad_norm"], noise[0].norm())
    assert len({int(step.init(params).opt_state[0]["secret"]) for _ in range(3)}) == 3


def test_each_document_is_drawn_by_its_own_coin():
    sampler, drawn = PoissonSampler(documents(), 2), torch.zeros(600, 7)
    for seed, row in enumerate(drawn):
        for part in sampler.parts(torch.tensor(seed)):
            lengths = (part.segments == 0).sum(1)
            row[lengths[lengths > 0] - 3] += 1
    assert drawn.max() == 1 and (drawn.mean(0) - 2 / 7).abs().max() < 0.06
    assert torch.corrcoef(drawn.T).triu(1).abs().max() < 0.15
    assert drawn.sum(1).min() == 0 and drawn.sum(1).max() > 4  # no document at all, and more than one part


class Leaky(Mixer):
    """It mixes its rows, reads their length, and one token makes it overflow."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(END + 1, 8), torch.nn.Linear(8, END + 1)

    def forward(self, tokens, context):
        logits = super().forward(tokens, context)
        return (logits + 9 * logits.mean(0)) * tokens.shape[-1] / 9 / (tokens != 99)[..., None]


@pytest.mark.parametrize("kind", ["leaky", "longer", "not finite", "dropout"])
def test_one_document_moves_the_sum_by_no_more_than_the_clip(kind):
    model = zoo.Model(Leaky())
    params, options = model.init(dtype=torch.float64), {}
    extra = {"not finite": [99, 4], "longer": [7] * 8}.get(kind, [7])
    if kind == "dropout":
        model, params = adapted(layers=1, vocab_size=END + 1, experts=3, active_experts=2, balancing=0.0)
        options = {"dropout": 0.5, "lora_dropout": 0.5}
    sums = []
    for texts in DOCUMENTS[1:4], [*DOCUMENTS[1:4], extra]:
        data = documents(texts, buckets=(6, 9))
        step = private(model, data, batch_size=len(texts), clip=0.01, noise_multiplier=1e-12, **options)
        sums.append(flat(applied(step, params)[0]) * len(texts))
    assert sums[0].norm() > 0.005
    assert (sums[1] - sums[0]).norm().item() == pytest.approx(0 if kind == "not finite" else 0.01, abs=1e-9)


@pytest.mark.parametrize("compile", [False, "trace"])
@pytest.mark.quick("False")
def test_a_run_resumes_exactly_and_logs_nothing_without_noise(compile, tmp_path):
    (model, params), held_out = tiny(), [zoo.Batch.from_tokens(torch.arange(9))]

    def run(out, steps, is_new=False, **options):
        step = private(model, optimizer=zoo.optim.adamw(0.01), donate=True, compile=compile, **options)
        state = step.init({name: x.clone() for name, x in params.items()}, freeze="norm.*")
        state = known(state) if is_new else state
        return zoo.train(step, state, None, steps=steps, out=tmp_path / out, held_out=held_out * bool(compile) or None)

    whole, _ = run("whole", 3, True), run("cut", 2, True)
    assert_close(run("cut", 3).params, whole.params, rtol=0, atol=0)
    assert torch.equal(whole.params["norm.weight"], params["norm.weight"])
    line = json.loads((tmp_path / "cut/metrics.jsonl").read_text().splitlines()[1])
    assert line.keys() - {"held_out_loss", "format"} == {"step", "loss", "grad_norm", "lr", "compiles", "seconds"}
    with pytest.raises(ValueError, match=r"noise_multiplier was 1\.0 and is now 2\.0"):
        run("cut", 4, noise_multiplier=2.0)


def test_what_would_make_epsilon_wrong_is_refused():
    model, params = tiny()
    state = (step := private(model)).init(params)
    refused = {
        "pack=False": lambda: private(model, documents(pack=True)),
        "one whole corpus": lambda: private(model, documents(streaming=True)),
        "count several times": lambda: private(model, documents([[1] * 9] * 3)),
        "from 1 to the 7": lambda: private(model, batch_size=8),
        "must be a positive": lambda: private(model, noise_multiplier=0),
        "float8": lambda: private(zoo.Model(zoo.preset("tiny"), precision="float8")),
        r"step\.init": lambda: step(zoo.TrainState.create(params, zoo.optim.sgd(1.0))),
        "repeat noise": lambda: step(state.replace(step=state.step + 1)),
        "would be wrong": lambda: private(model, batch_size=2)(state),
        r"Call step\(state\)": lambda: step(state, documents()[0]),
        "no other order": lambda: zoo.train(step, state, documents(), steps=1),
        "0 < delta < 1": lambda: step.epsilon(10, 0),
    }
    for message, call in refused.items():
        with pytest.raises(ValueError, match=message):
            call()


def exact_epsilon(noise_multiplier, steps, delta):
    """With every document in every step, all are one Gaussian mechanism (Balle and Wang, arXiv:1805.06530)."""
    mu = steps**0.5 * math.hypot(1, 1 / 10) / noise_multiplier  # the gradient's noise, and the loss's
    return optimize.brentq(
        lambda e: stats.norm.cdf(mu / 2 - e / mu) - math.exp(e) * stats.norm.cdf(-mu / 2 - e / mu) - delta, 0, 50
    )


@pytest.mark.slow
@pytest.mark.parametrize("delta", [1e-9, 1e-12, 1e-13, 1e-20])
def test_epsilon_is_a_bound_for_many_steps_and_a_tiny_delta(delta):
    step, exact = private(tiny()[0], batch_size=7, noise_multiplier=500.0), exact_epsilon(500, 30_000, delta)
    assert exact <= step.epsilon(30_000, delta) < 1.06 * exact


@pytest.mark.slow
def test_epsilon_bounds_the_exact_one_and_falls_with_the_sampling_rate():
    exact = exact_epsilon(2, 9, 1e-5)
    every, some = (private(tiny()[0], batch_size=n, noise_multiplier=2.0) for n in (7, 1))
    assert exact <= every.epsilon(torch.tensor(9), 1e-5) <= exact + 0.03
    assert some.epsilon(0, 1e-5) == some.epsilon(1, 0.5) == 0 < some.epsilon(9, 1e-5) < exact / 4


def on_ranks(axes):
    (model, params), mesh = tiny(), parallel.Mesh(**axes)
    step = private(model, mesh=mesh, compile="trace", dropout=0.2, donate=True, batch_size=5)
    seeds = [None, None]
    torch.distributed.all_gather_object(seeds, int(step.init(params).opt_state[0]["secret"]))
    assert seeds[0] == seeds[1]
    want = applied(private(model, dropout=0.2, batch_size=5), params)
    assert_close(applied(step, params), want)
    assert_close(applied(private(model, mesh=mesh, dropout=0.2, batch_size=5), params), want)


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["data", "seq"])
def test_the_same_step_on_two_processes(axis):
    run_ranks(on_ranks, 2, {axis: 2})


class Pooling(Leaky):
    """It averages over a row's tokens, which is 0 / 0 where there are none."""

    def forward(self, tokens, context):
        real = (context.segments >= 0)[..., None]
        x = self.embed(tokens) / (tokens != 99)[..., None]
        return self.head(x * (x * real).sum(-2, keepdim=True) / real.sum(-2, keepdim=True))


def test_a_row_of_padding_has_the_norm_zero_whatever_the_module_makes_of_it():
    model, batch = zoo.Model(Pooling()), packed_batch([4, -2], [-6])
    params = model.init(dtype=torch.float64)
    want = flat(grad(zoo.loss, 1)(model, params, batch.rows(0))).norm()
    assert_close(zoo.per_example_norms(model, params, batch), torch.stack([want, 0 * want]))


@pytest.mark.parametrize("how", ["eager", "mesh", "trace", "inductor"])
@pytest.mark.quick("eager", "mesh")
def test_rows_of_padding_add_nothing_to_a_step(how):
    """The short bucket's only document is not finite, so that part has no row to learn from."""
    model, texts = zoo.Model(Pooling()), [[99, 4], *DOCUMENTS[4:]]
    params, rows = model.init(dtype=torch.float64), [torch.tensor([*ids, END]) for ids in texts[1:]]
    each = torch.stack([flat(grad(zoo.loss, 1)(model, params, zoo.Batch.from_tokens(row))) for row in rows])
    mesh, compile = parallel.Mesh.simulated(data=3) if how == "mesh" else None, {"trace": "trace", "inductor": True}
    options = {"batch_size": 4, "clip": 0.1, "noise_multiplier": 1e-12, "compile": compile.get(how, False)}
    got, _ = applied(private(model, documents(texts, buckets=(6, 9)), mesh, **options), params)
    assert_close(flat(got), (each * (0.1 / each.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0) / 4)
