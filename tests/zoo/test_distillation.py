"""The distillation loss and `map_logits`, against TRL and dense logits."""

import pytest
import torch
import transformers
from torch.func import grad
from torch.testing import assert_close

import parallel
import zoo
from layers import Rope, Routing
from tests.zoo.small import Mixer, packed_batch, raw_gradient, small_model

BATCH = packed_batch([5, 6, -2], [13], [1, 12], [2, -11])
BATCH = BATCH._replace(targets=torch.where(BATCH.positions < 2, -100, BATCH.targets))  # answers only
EXPERTS = {"experts": 4, "active_experts": 2, "balancing": 0.1}


def make_teacher(**changes):
    model, _ = small_model(**{"dim": 24, "layers": 3, "logit_softcap": 4.0, "tie_embeddings": False} | changes)
    return model, model.init(seed=1, dtype=torch.float64)


def dense_loss(teacher, weights, size=None):
    """Forward KL from all the logits, added to whatever `next_token_loss` has beside the cross-entropy."""

    def loss(model, params, batch, *, mesh=None, seed=None):
        logits = (m(w, batch.tokens, batch.segments) for m, w in ((teacher, weights), (model, params)))
        p, q = (x[..., :size].log_softmax(-1) for x in logits)
        divergence = ((p.exp() * (p - q)).sum(-1) * (batch.targets != -100)).sum()
        total, count, metrics = zoo.next_token_loss(model, params, batch)
        rest = total - metrics.pop("cross_entropy", total)
        return divergence + rest, count, metrics and metrics | {"divergence": divergence}

    return loss


def check_step(model, params, teacher, mesh=None, size=None, **options):
    expected = raw_gradient(model, params, BATCH, loss=dense_loss(*teacher, size), **options | {"compile": False})
    actual = raw_gradient(model, params, BATCH, mesh, loss=zoo.distillation_loss(*teacher, vocab_size=size), **options)
    assert_close(actual, expected)
    assert actual[1]["grad_norm"] > 0


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """A student and a teacher, each as ours and as transformers'."""
    found = []
    for seed, dim in enumerate([16, 24]):
        model, folder = small_model(dim=dim)[0], tmp_path_factory.mktemp("model")
        zoo.save(model, params := model.init(seed), folder)
        found.append((model, params, transformers.AutoModelForCausalLM.from_pretrained(folder)))
    return found


@pytest.mark.filterwarnings("ignore:.*trl.experimental")
@pytest.mark.parametrize("trainer", ["gkd", "distillation"])
@pytest.mark.parametrize(("beta", "temperature"), [(0.0, 1.0), (1.0, 2.0), (0.3, 0.7)])
@pytest.mark.quick("0.3-*-gkd")
def test_it_equals_trl(twins, trainer, beta, temperature, tmp_path):
    (model, params, student), (teacher, weights, taught) = twins
    # transformers reads each document alone.
    places = [(row, BATCH.segments[row] == n) for row in range(4) for n in BATCH.segments[row].unique() if n >= 0]
    labels = torch.cat([BATCH.targets[at] for at in places])[None]

    def each(module, field):
        return torch.cat([getattr(module(BATCH.tokens[at][None]), field) for at in places], 1)

    if trainer == "gkd":
        from trl.experimental.gkd import GKDTrainer

        logits = each(student, "logits"), each(taught, "logits").detach()
        expected = GKDTrainer.generalized_jsd_loss(*logits, labels, beta, temperature)
    else:
        from trl.trainer.distillation_trainer import _chunked_divergence_loss

        hidden = each(student.model, "last_hidden_state"), each(taught.model, "last_hidden_state").detach()
        heads = student.lm_head.weight, taught.lm_head.weight.detach()
        expected = _chunked_divergence_loss(*hidden, *heads, labels != -100, beta, temperature=temperature)[0]
    loss = zoo.distillation_loss(teacher, weights, beta=beta, temperature=temperature)
    gradients, metrics = raw_gradient(model, params, BATCH, loss=loss, compile=False)
    assert_close(metrics["loss"], expected.detach())
    zoo.save(model, gradients, tmp_path)  # for transformers' names
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(list(ours.parameters()), list(torch.autograd.grad(expected, list(student.parameters()))))


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="traced"),
        pytest.param({"accumulate": 2, "remat": "full"}, id="parts"),
        pytest.param({"dropout": 0.3, "compile": False}, id="dropout"),
        pytest.param({"dropout": 0.3, "accumulate": 2, "compile": True}, id="inductor"),
    ],
)
@pytest.mark.quick("parts", "dropout")
def test_a_step(options):
    check_step(*small_model(), make_teacher(), **options)


@pytest.mark.parametrize("compile", [False, "trace"])
@pytest.mark.quick("False")
def test_the_students_experts_are_balanced_and_the_teachers_are_not(compile):
    model, params = small_model(**EXPERTS, routing=Routing(bias_rate=0.25))
    assert any(name.endswith("balancing_bias") for name in params)
    check_step(model, params, make_teacher(**EXPERTS), compile=compile)
    check_step(*small_model(), make_teacher(**EXPERTS), compile=False)


@pytest.mark.parametrize("compile", [False, "trace"])
@pytest.mark.quick("False")
def test_a_student_with_adapters(compile):
    model, params = zoo.lora.add(*small_model(), rank=2)
    params = {name: x + 0.1 * ("lora_b" in name) for name, x in params.items()}
    check_step(model, params, make_teacher(), freeze=["*", "!*.lora_?"], lora_dropout=0.3, compile=compile)


@pytest.mark.parametrize(
    ("axes", "strategy"), [({"data": 2, "seq": 2}, "auto"), ({"seq": 3}, "ring"), ({"heads": 2, "seq": 2}, "auto")]
)
@pytest.mark.quick("axes0-*")
def test_simulated_meshes(axes, strategy):
    model, params = small_model(**EXPERTS)
    teacher = make_teacher(heads=6, kv_heads=3, windows=(4, None))
    mesh = parallel.Mesh.simulated(**axes)
    check_step(model.with_options(strategy=strategy), params, teacher, mesh, dropout=0.2, compile=False)


@pytest.mark.parametrize("axes", [None, {"seq": 2}])
@pytest.mark.quick("None")
def test_groups_equal_separate_rows(axes):
    (model, params), prompt, completions = small_model(), [3, 1, 4, 1, 5], [[9, 2, 6], [5, 3, 5]]
    rows = zoo.Batch.from_tokens(torch.tensor([prompt + each for each in completions]))
    rows = rows._replace(targets=torch.where(rows.positions < len(prompt) - 1, -100, rows.targets))
    groups, teacher = zoo.Groups.from_ids([(prompt, completions)]), make_teacher(windows=(4, None))
    mesh = axes and parallel.Mesh.simulated(**axes)
    actual = raw_gradient(model, params, groups, mesh, loss=zoo.distillation_loss(*teacher), compile=False)
    assert_close(actual, raw_gradient(model, params, rows, loss=dense_loss(*teacher), compile=False))
    stretched = make_teacher(rope=Rope(scaling="dynamic", factor=2.0, original_length=4))
    with pytest.raises(ValueError, match="cannot share"):
        zoo.distillation_loss(*stretched)(model, params, groups, mesh=mesh)


def test_adapters_have_their_base_as_the_reference_in_a_step_that_donates():
    base, weights = small_model()
    model, params = zoo.lora.add(base, weights, rank=2)
    params = {name: x + 0.1 * ("lora_b" in name) for name, x in params.items()}

    def loss(model, params, batch, *, mesh, seed):
        reference = base, {name: params[name] for name in base.shapes}
        kl = zoo.map_logits(lambda p, q, _: q.token_divergences(p), model, params, batch, mesh, reference=reference)
        return (kl * (batch.targets != -100)).sum(), (batch.targets != -100).sum(), {}

    options, optimizer = {"freeze": ["*", "!*.lora_?"]}, zoo.optim.sgd(1.0)
    expected = raw_gradient(model, params, BATCH, loss=dense_loss(base, weights), compile=False, **options)[1]
    step = zoo.train_step(model, optimizer, loss=loss, donate=True, compile=False)
    assert_close(step(zoo.TrainState.create(params, optimizer, **options), BATCH)[1], expected)


@pytest.mark.parametrize(("student", "teacher"), [(32, 40), (40, 32)])
def test_padded_vocabularies(student, teacher):
    (model, params), teacher = small_model(vocab_size=student), make_teacher(vocab_size=teacher)
    for size in (31, 32):
        check_step(model, params, teacher, size=size, compile=False)
    for size, message in (None, "only by padding, pass vocab_size=32"), (33, "at most 32"):
        with pytest.raises(ValueError, match=message):
            zoo.distillation_loss(*teacher, vocab_size=size)(model, params, BATCH)


def test_evaluate_gives_the_loss_without_dropout_or_balancing():
    (model, params), teacher, optimizer = small_model(**EXPERTS), make_teacher(), zoo.optim.sgd(1.0)
    step = zoo.train_step(model, optimizer, loss=zoo.distillation_loss(*teacher), dropout=0.5, compile=False)
    loss, metrics = step.evaluate(zoo.TrainState.create(params, optimizer), [BATCH], return_metrics=True)
    _, count, expected = dense_loss(*teacher)(model, params, BATCH)
    assert loss == pytest.approx(expected["divergence"] / count)
    assert_close(metrics, {name: x / count for name, x in expected.items()})


def test_a_teacher_without_a_precision_follows_a_student_in_bfloat16():
    def dtypes(teacher, student):
        seen, params = [], teacher.init()
        f = lambda *given: seen.extend(x.hidden.dtype for x in given[:2]) or given[2]  # noqa: E731
        zoo.map_logits(f, student, params, BATCH, reference=(teacher, params))
        return seen

    model = small_model()[0]
    narrow, wide = (model.with_options(precision=name) for name in ("bfloat16", "float32"))
    assert dtypes(model, narrow) == [torch.bfloat16, torch.bfloat16]
    assert dtypes(wide, narrow) == [torch.bfloat16, torch.float32]
    assert dtypes(narrow, model) == [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("axes", [None, {"data": 2, "seq": 2}])
def test_map_logits_equals_dense_logits_in_value_and_both_gradients(axes):
    (model, params), (other, weights) = small_model(), make_teacher()
    mesh, kept = axes and parallel.Mesh.simulated(**axes), BATCH.segments >= 0

    def measures(logits, reference, targets):
        return logits.token_losses(targets), logits.token_entropies(), logits.token_divergences(reference)

    def ours(params, weights):
        return zoo.map_logits(measures, model, params, BATCH, mesh, reference=(other, weights))

    def dense(params, weights):
        p, q = (m(w, BATCH.tokens, BATCH.segments).log_softmax(-1) for m, w in ((model, params), (other, weights)))
        losses = torch.nn.functional.nll_loss(p.mT, BATCH.targets, reduction="none")
        return losses, -(p.exp() * p).sum(-1), (p.exp() * (p - q)).sum(-1)

    def with_gradients(f):
        def total(*both):
            values = torch.stack(f(*both)) * kept
            return values.sin().sum(), values

        return grad(total, (0, 1), has_aux=True)(params, weights)

    assert_close(with_gradients(ours), expected := with_gradients(dense))
    alone = zoo.map_logits(lambda logits, targets: logits.token_entropies(), model, params, BATCH, mesh)
    assert_close(alone * kept, expected[1][1])


def test_errors():
    (model, params), (teacher, weights), mixer = small_model(), make_teacher(), zoo.Model(Mixer())
    for options, message in [({"beta": 2}, "beta"), ({"temperature": 0}, "temperature"), ({"vocab_size": 0}, "whole")]:
        with pytest.raises(ValueError, match=message):
            zoo.distillation_loss(teacher, weights, **options)
    with pytest.raises((KeyError, ValueError), match="blocks"):
        zoo.distillation_loss(teacher, params)
    with pytest.raises(TypeError, match="not the logits themselves"):
        zoo.distillation_loss(mixer, mixer.init())(model, params, BATCH)
    with pytest.raises(ValueError, match="runs with the model's layout"):
        zoo.distillation_loss(teacher.with_options(layout="contiguous"), weights)(model, params, BATCH)
    with pytest.raises(TypeError, match=r"a pair \(model, params\)"):
        zoo.map_logits(print, model, params, BATCH, reference=weights)
