"""The DPO loss, against TRL's trainer and against separate runs."""

import copy
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap
from torch.testing import assert_close

import layers
import parallel
import zoo
from tests.ranks import run_ranks
from tests.zoo.small import raw_gradient, small_model
from tests.zoo.test_families import case, cases, gradient_of  # noqa: F401
from tests.zoo.test_groups import drawn, hybrid, sums_separately
from zoo._errors import InputError

PAIRS = drawn((11, 6, 3), (1, 3, 2), (2, 1, 5), (7, 2, 2), (4, 4, 1))
GROUPS = zoo.Groups.from_ids(PAIRS, parallel.Buckets([32], 64))
ADAPTERS = "*", "!*.lora_?"


def nudged(params, only=""):
    generator = torch.Generator().manual_seed(1)
    return {
        name: x + (only in name) * 0.02 * torch.randn(x.shape, generator=generator, dtype=x.dtype)
        for name, x in params.items()
    }


def expected_gradient(model, params, before, beta=0.1):
    def loss(params):
        chosen, rejected = (sums_separately(model, params, PAIRS) - before).view(-1, 2).T
        return -F.logsigmoid(beta * (chosen - rejected)).mean()

    return grad(loss)(params)


@pytest.mark.parametrize("name", ["mistral", "qwen3_next", "mixtral"])
@pytest.mark.quick("mistral")
def test_loss_metrics_and_gradient_equal_those_of_trl(case, name, tmp_path):  # noqa: F811
    import datasets
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(11)}, "10"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="9", pad_token="10")
    pairs = [(prompt, [[*answer, 9] for answer in answers]) for prompt, answers in PAIRS]
    texts = [["".join(f" {n}" for n in ids) for ids in (prompt, *answers)] for prompt, answers in PAIRS]
    data = datasets.Dataset.from_list([dict(zip(["prompt", "chosen", "rejected"], x, strict=True)) for x in texts])
    reference = copy.deepcopy(case.oracle)
    for key, x in nudged(dict(reference.named_parameters())).items():
        reference.get_parameter(key).data = x.detach()
    reference.save_pretrained(tmp_path / "reference")
    # TRL counts a prompt twice in the experts' load, so its balancing loss is another number.
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "router_aux_loss_coef": 0.0}
    args, logged = trl.DPOConfig(tmp_path, beta=0.3, report_to=[], **options), {}

    def their_loss(oracle):
        trainer = trl.DPOTrainer(oracle, reference, args, train_dataset=data, processing_class=tokenizer)
        loss = trainer.compute_loss(oracle.train(), trainer.data_collator(list(trainer.train_dataset)))
        logged.update({key: x[0] for key, x in trainer._metrics["train"].items()}, loss=loss.item())
        return loss

    theirs = gradient_of(case.oracle, their_loss, tmp_path / "gradient")
    model = zoo.Model(dataclasses.replace(case.model.config, balancing=0.0)) if name != "mistral" else case.model
    loss = zoo.dpo_loss(zoo.load(tmp_path / "reference")[1], beta=0.3)
    ours, metrics = raw_gradient(model, case.params, zoo.Groups.from_ids(pairs), loss=loss, compile=False)
    assert_close(ours, theirs, rtol=1e-3, atol=2e-5)
    names = {"margin": "margins", "accuracy": "accuracies", "chosen_reward": "chosen", "rejected_reward": "rejected"}
    for our_name, their_name in {"loss": "loss", **{a: f"rewards/{b}" for a, b in names.items()}}.items():
        assert metrics[our_name].item() == pytest.approx(logged[their_name], abs=1e-4)
    assert metrics["count"] == 5 and 0 < metrics["accuracy"] < 1


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 2, "remat": "auto"},
        {"mesh": parallel.Mesh.simulated(data=2, seq=2), "compile": False},
        {"compile": True, "remat": "full"},
    ],
    ids=["accumulate", "mesh", "inductor"],
)
@pytest.mark.quick("accumulate", "mesh")
def test_a_step_has_the_gradient_of_separate_runs(options):
    model, params = small_model(windows=(5, None))
    reference = nudged(params)
    found, _ = raw_gradient(model, params, GROUPS, loss=zoo.dpo_loss(reference), **options)
    assert_close(found, expected_gradient(model, params, sums_separately(model, reference, PAIRS)))


def sharded_reference(make):
    mesh, (model, params) = parallel.Mesh(seq=2), make()
    reference = nudged(params)
    loss = zoo.dpo_loss(parallel.shard(reference, mesh))
    found, _ = raw_gradient(model, params, GROUPS, mesh, shard=True, loss=loss)
    assert_close(found, expected_gradient(model, params, sums_separately(model, reference, PAIRS)))


@pytest.mark.slow
@pytest.mark.parametrize("make", [small_model, hybrid])
def test_a_sharded_reference_on_real_ranks(make):
    run_ranks(sharded_reference, 2, make)


def test_with_lora_the_base_is_the_reference():
    plain, base = small_model()
    model, params = zoo.lora.add(plain, base)
    params = nudged(params, only="lora_b")
    expected = expected_gradient(model, params, sums_separately(plain, base, PAIRS))
    for loss in zoo.dpo_loss(), zoo.dpo_loss(base):
        found, _ = raw_gradient(model, params, GROUPS, loss=loss, freeze=ADAPTERS, compile=False)
        assert_close(found, {name: x * ("lora" in name) for name, x in expected.items()})
    with pytest.raises(InputError, match="reference has no copy of"):
        raw_gradient(model, params, GROUPS, loss=zoo.dpo_loss(), freeze=["blocks.*", "!*.lora_?"])
    with pytest.raises(InputError, match="needs a reference"):
        raw_gradient(plain, base, GROUPS, loss=zoo.dpo_loss())


def test_a_balancing_bias_that_moves_needs_a_copy_in_the_reference():
    plain, base = small_model(experts=4, active_experts=2, routing=layers.Routing(bias_rate=0.3))
    (model, params), optimizer = zoo.lora.add(plain, base), zoo.optim.sgd(0.0)
    state = zoo.TrainState.create(params, optimizer, freeze="*.weight")
    with pytest.raises(InputError, match=r"no copy of .*balancing_bias"):
        zoo.train_step(model, optimizer, loss=zoo.dpo_loss(), compile=False)(state, GROUPS)
    step = zoo.train_step(model, optimizer, loss=zoo.dpo_loss(base, beta=1), compile=False)
    state = step(state, GROUPS)[0]
    rewards = sums_separately(model, state.params, PAIRS) - sums_separately(plain, base, PAIRS)
    assert rewards.any()
    assert_close(step(state, GROUPS)[1]["chosen_reward"], rewards[::2].mean())
    frozen = raw_gradient(model, params, GROUPS, loss=zoo.dpo_loss(), freeze=ADAPTERS, compile=False)
    assert frozen[1]["loss"].isfinite()


def test_a_reference_or_teacher_that_does_not_fit_is_named():
    model, params = small_model(layers=1)
    elsewhere = {name: x.to("meta") for name, x in params.items()}
    for weights, message in (elsewhere, "are on meta, and the model's on cpu"), (params | {"x": GROUPS.tokens}, "do n"):
        for make in zoo.dpo_loss, lambda weights: zoo.distillation_loss(model, weights):
            with pytest.raises(ValueError, match=f"(reference|teacher)'s params {message}"):
                raw_gradient(model, params, GROUPS, loss=make(weights))


@pytest.mark.parametrize("compile", [False, "trace"])
@pytest.mark.quick("False")
def test_vmap_over_stacked_groups(compile):
    model, params = small_model(layers=1)
    loss, wrap = zoo.dpo_loss(nudged(params)), (lambda f: parallel.jit(f, compile=compile)) if compile else lambda f: f
    each = [zoo.Groups.from_ids(ids) for ids in (PAIRS[:2], PAIRS[2:], drawn((3, 1, 2, 3)))]
    gradient = grad(lambda params, groups: loss(model, params, groups)[0])
    mapped = wrap(
        lambda *some: vmap(gradient, (None, 0))(params, zoo.Groups(*map(torch.stack, zip(*some, strict=True))))
    )
    for n in range(2):
        assert_close({name: x[n] for name, x in mapped(*each[:2]).items()}, gradient(params, each[n]))
    with pytest.raises(RuntimeError, match="odd number"):
        mapped(*each[1:])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "distillation"])
def test_torch_compile_with_adapters(name):
    plain, base = small_model(layers=1)
    model, params = zoo.lora.add(plain, base)
    adapters = {name: x for name, x in nudged(params).items() if "lora" in name}
    loss = zoo.dpo_loss() if name == "dpo" else zoo.distillation_loss(plain, base)
    f = grad(lambda adapters, groups: loss(model, params | adapters, groups)[0])
    assert_close(torch.compile(f, fullgraph=True, backend="aot_eager")(adapters, GROUPS), f(adapters, GROUPS))
    if name == "dpo":
        with pytest.raises(Exception, match="no copy of embed"):
            torch.compile(f, fullgraph=True, backend="aot_eager")(params, GROUPS)


def test_the_reference_has_no_dropout():
    model, params = small_model()
    dropping = model.with_dropout(0, 0.3)
    rewards = zoo.completion_logprobs(dropping, params, GROUPS)[:10] - sums_separately(model, params, PAIRS)
    assert_close(zoo.dpo_loss(params, beta=1)(dropping, params, GROUPS)[2]["chosen_reward"], rewards[::2].sum())


def test_experts_keep_their_balancing_loss():
    model, params = small_model(experts=4, active_experts=2, balancing=0.5)
    total, count, metrics = zoo.dpo_loss(params)(model, params, GROUPS)
    balance = zoo.balancing_loss(model, params, GROUPS)
    assert_close((total / count, metrics["balancing_loss"] / count), (math.log(2) + 0.5 * balance, balance))
    state = zoo.TrainState.create(params, optimizer := zoo.optim.sgd(0.1))
    for loss, held_out in (zoo.dpo_loss(params), math.log(2)), (zoo.distillation_loss(model, params), 0):
        step = zoo.train_step(model, optimizer, loss=loss, compile=False)
        assert step.evaluate(state, [GROUPS]) == pytest.approx(held_out)


@pytest.mark.parametrize("compile", [False, "trace", True])
@pytest.mark.quick("trace")
def test_an_odd_number_of_completions_is_refused(compile):
    model, params = small_model(layers=1)
    groups = zoo.Groups.from_ids(drawn((3, 1, 2, 3), (2, 2)))
    with pytest.raises(RuntimeError, match=r"\[chosen, rejected\]"):
        raw_gradient(model, params, groups, loss=zoo.dpo_loss(params), compile=compile)
    with pytest.raises(RuntimeError, match=r"\[chosen, rejected\]"):  # inside a loss of one's own, the graph checks
        raw_gradient(model, params, groups, loss=lambda *x, **how: zoo.dpo_loss(params)(*x, **how), compile=compile)


def test_a_reference_that_shares_memory_with_a_donated_state_is_refused():
    (model, params), optimizer = small_model(layers=1), zoo.optim.sgd(0.1)
    step = zoo.train_step(model, optimizer, loss=zoo.dpo_loss(params), donate=True, compile="trace")
    with pytest.raises(ValueError, match="donat"):
        step(zoo.TrainState.create(params, optimizer), GROUPS)
