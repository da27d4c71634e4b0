"""zoo.train with a step and callbacks of the user's own, its learning rates, and its best checkpoint."""

import shutil
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import parallel
import zoo
from tests.forked import Job, metrics
from tests.zoo.small import packed_batch, small_model
from tests.zoo.test_loop import OPTIMIZER, _no_picture, assert_same, contents, data, train  # noqa: F401
from zoo import optim
from zoo._errors import InputError
from zoo._training.run import metrics_queue

BATCH = packed_batch([5, 3], [8])


def setup(optimizer=OPTIMIZER, mesh=None, freeze=(), **options):
    model, params = small_model(layers=1, vocab_size=257)
    step = zoo.train_step(model, optimizer, mesh, compile=False, **options)
    return step, zoo.TrainState.create(params, optimizer, freeze=freeze)


def column(out, name):
    return [line.get(name) for line in metrics(out)]


@pytest.mark.parametrize("donate", [False, True])
def test_a_wrapped_step_gives_the_same_run_and_either_resumes_the_other(donate, tmp_path):
    for steps, wrapped in [(2, True), (4, False), (6, True)]:
        step, state = setup(donate=donate)
        own = (lambda s, b, step=step: step(s, b)) if wrapped else step
        state = zoo.train(own, state, data(), steps=steps, out=tmp_path, held_out=[BATCH], evaluate=step.evaluate)
    assert_same(state, train(steps=6))
    assert column(tmp_path, "held_out_loss")[-1] == step.evaluate(state, [BATCH])


def descend(state, batch):
    """Least squares, by hand: no model, no gradient norm, plain numbers, and no count of the steps."""
    error = batch["x"] @ state.params["w"] - batch["y"]
    new = {"w": state.params["w"] - 0.1 * 2 * batch["x"].T @ error / len(error)}
    return state.replace(params=new), {"loss": float(error.square().mean()), "rows": len(error)}


def line_fit():
    batches = [{"x": x, "y": x.sum(1)} for x in torch.randn(6, 4, 2, generator=torch.Generator().manual_seed(0))]
    return zoo.TrainState.create({"w": torch.zeros(2)}, optim.sgd(0.1)), batches


def test_a_step_written_from_nothing_resumes_and_follows_torch(tmp_path):
    state, batches = line_fit()
    zoo.train(descend, state, batches, steps=3, out=tmp_path)
    state = zoo.train(descend, state, batches, out=tmp_path)
    w, losses = torch.zeros(2, requires_grad=True), []
    for batch in batches:
        (loss := torch.nn.functional.mse_loss(batch["x"] @ w, batch["y"])).backward()
        torch.optim.SGD([w], 0.1).step()
        w.grad, losses = None, [*losses, loss.item()]
    assert_close(state.params["w"], w.detach())
    assert column(tmp_path, "loss") == pytest.approx(losses, rel=1e-5) and column(tmp_path, "rows") == [4] * 6
    assert int(zoo.load_state(tmp_path).step) == 6


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (None, {}, "step must be a function"),
        (lambda s, b: s, {}, r"must return \(state, metrics\)"),
        (lambda s, b: (s.params, {"loss": 1.0}), {}, r"got \('dict', 'dict'\)"),
        (lambda s, b: (s, {"error": 1.0}), {}, 'need a "loss"'),
        (lambda s, b: (s, {"loss": 1.0, "note": "x"}), {}, "'note' is str"),
        (lambda s, b: (s, {"loss": 1.0, "seconds": 1}), {}, "records 'seconds' itself"),
        (lambda s, b: (s.replace(step=s.step + 2), {"loss": 1.0}), {}, "After 1 batch state.step is 2"),
        (lambda s, b: (s.replace(step=1), {"loss": 1.0}), {}, "must stay an int64 tensor"),
        (lambda s, b: (s, {"loss": 1.0, "z": torch.tensor(1j)}), {}, "'z' is torch.complex64"),
        (lambda s, b: (s, {"loss": float("nan")}), {}, "5 steps in a row"),
        (descend, {"held_out": [1]}, "Pass evaluate="),
        (descend, {"held_out": [1], "evaluate": lambda s, b: None}, "evaluate must return"),
        (descend, {"evaluate": print}, "evaluate needs held_out"),
        (descend, {"keep_best": True}, "keep_best needs held_out"),
        (descend, {"keep_best": True, "held_out": [1], "evaluate": print}, "keep_best needs a folder"),
        (descend, {"callbacks": print}, "a list of functions"),
        (descend, {"callbacks": [lambda s, m: s.replace(params={})]}, "returned a new state"),
    ],
)
def test_misuse_is_named(step, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        zoo.train(step, *line_fit(), **options)


@pytest.mark.parametrize("kind", [str, int, lambda n: {"x": np.full(2, n), "other": object()}])
def test_a_resume_notices_other_batches_that_are_no_tensors(kind, tmp_path):
    def go(numbers, **options):
        return zoo.train(lambda s, b: (s, {"loss": 1}), line_fit()[0], map(kind, numbers), out=tmp_path, **options)

    with pytest.raises(ZeroDivisionError):
        go(range(4), callbacks=[lambda state, _: 1 / (2 - int(state.step))])
    with pytest.raises(InputError, match="step 3 had another batch"):
        go(range(1, 5))
    assert int(go(range(4)).step) == 4


@pytest.mark.parametrize("behind", [0, 1], ids=["as on a CPU", "as on a GPU"])
def test_callbacks_get_each_state_with_its_own_metrics(behind, tmp_path, monkeypatch):
    monkeypatch.setattr(metrics_queue, "steps_behind", lambda device: behind)
    seen = []

    def note(state, found):
        held = found.get("held_out_loss")
        seen.append((int(state.step), found["loss"].item(), found["lr"].item(), held and held.item()))
        if int(state.step) == 3:
            assert_same(state, train(steps=3))

    for steps in (2, 5):
        train(steps=steps, out=tmp_path, callbacks=[lambda s, m: m.clear(), note], held_out=[BATCH], eval_every=4)
    assert seen == [(x["step"], x["loss"], x["lr"], x.get("held_out_loss")) for x in metrics(tmp_path)]
    assert [each[0] for each in seen if each[3]] == [2, 4, 5]


@pytest.mark.parametrize(("stop", "error"), [(lambda: 1 / 0, ZeroDivisionError), (sys.exit, SystemExit)])
def test_the_run_is_saved_before_a_callbacks_error_is_raised(stop, error, tmp_path):
    with pytest.raises(error, match="checkpoint is of step 3"):
        train(steps=6, out=tmp_path, callbacks=[lambda state, _: state.step == 3 and stop()])
    assert column(tmp_path, "step") == [1, 2, 3]
    assert_same(train(steps=6, out=tmp_path), train(steps=6))


def test_the_recorded_rate_is_the_one_that_was_applied(tmp_path):
    def linear(model, params, batch, *, mesh, seed):
        return params["norm.weight"].sum() * batch, 1, {}

    step, state = setup(optim.sgd(optim.warmup_stable_decay(0.5, 1, 5, cooldown_steps=3)), loss=linear)
    weights, batches = [1.0], torch.tensor([1, 1, torch.nan, 1, 1, 1]).unbind()
    for steps in (2, 6):
        note = [lambda state, _: weights.append(state.params["norm.weight"][0].item())]
        zoo.train(step, state, batches, steps=steps, out=tmp_path, callbacks=note)
    applied = (-torch.tensor(weights).diff()).tolist()
    assert applied[2] == 0  # a skipped step does not move the schedule on
    assert column(tmp_path, "lr") == pytest.approx([*applied[:2], applied[3], *applied[3:]], rel=1e-5)


def sign_descent():
    return optim.Optimizer(lambda params: {}, lambda g, state, p: ({n: -x.sign() / 99 for n, x in g.items()}, state))


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (optim.partition(lambda n, p: p.ndim == 2, optim.muon(0.02), optim.adamw(0.01)), {"lr": 0.02, "lr_2": 0.01}),
        (optim.partition(lambda n, p: p.ndim == 2, optim.muon(0.02), optim.adamw(0.02)), {"lr": 0.02}),
        (optim.chain(sign_descent(), optim.sgd(torch.tensor(0.5))), {"lr": 0.5}),
        (sign_descent(), {}),
    ],
)
def test_the_rates_of_other_optimizers(optimizer, expected, tmp_path):
    zoo.train(*setup(optimizer), [BATCH], out=tmp_path)
    assert {name: x for name, x in metrics(tmp_path)[0].items() if name.startswith("lr")} == expected


def test_a_losss_own_metrics_on_held_out_data(tmp_path):
    def loss(model, params, batch, *, mesh, seed):
        total, count, _ = zoo.next_token_loss(model, params, batch)
        even = (batch.targets % 2 == 0) & (batch.targets >= 0)
        return total, count, {"even": even.sum(), "by_row": even.sum(-1), "lr": 7 * count}

    held_out = [BATCH, packed_batch([3, -5], seed=1)]
    with pytest.warns(UserWarning, match="'by_row' differs between batches"):
        zoo.train(*setup(loss=loss), [BATCH], held_out=held_out, out=tmp_path)
    targets = torch.cat([batch.targets[batch.targets >= 0] for batch in held_out])
    (line,) = metrics(tmp_path)
    assert line["held_out_even"] == line["held_out_even_before"] == pytest.approx((targets % 2 == 0).double().mean())
    assert line["lr"] == 7 and "held_out_by_row" not in line and "held_out_count" not in line


def test_a_metric_cannot_take_the_place_of_the_first_held_out_loss(tmp_path, capsys):
    options = {"held_out": [1], "evaluate": lambda s, b: (1.0, {"loss_before": 9.0}), "keep_best": True}
    with pytest.warns(UserWarning, match="'loss_before' is left out"):
        zoo.train(descend, *line_fit(), steps=2, out=tmp_path, **options)
    assert column(tmp_path, "held_out_loss_before") == [1, None]
    assert "measured only after the last step" in capsys.readouterr().err


HELD_OUT = [9.0, 5.0, 2.0, float("nan"), 3.0, 2.0, 4.0, 1.0, 6.0]  # by step


def keeping_the_best(out, steps, mesh=None, **options):
    step, state = setup(mesh=mesh, freeze="embed.*", donate=True)
    defaults = {"held_out": [BATCH], "eval_every": 1, "save_every": 1, "keep": 1, "keep_best": True, "mesh": mesh}
    options = defaults | {"evaluate": lambda state, _: HELD_OUT[int(state.step)]} | options
    return zoo.train(lambda s, b: step(s, b), state, data(), steps=steps, out=out, **options)


def test_the_best_checkpoint_outlives_keep_and_resumes(tmp_path):
    best = tmp_path / "checkpoints/best"
    for steps, keep_best, expected in [(3, True, 2), (5, True, 2), (6, False, 2), (8, True, 7)]:
        keeping_the_best(tmp_path, steps, keep_best=keep_best)
        assert_same(zoo.load_state(best), train(steps=expected, freeze="embed.*"))
        assert sorted(path.name for path in best.parent.iterdir()) == ["best", f"step-{steps:08}"]
    assert len(list(best.iterdir())) == 3  # the manifest, the frozen weights and the rest
    before = contents(tmp_path)
    with pytest.raises(InputError, match="chosen on other held-out data"):
        keeping_the_best(tmp_path, 9, held_out=[packed_batch([8])])
    assert contents(tmp_path) == before


def test_a_best_checkpoint_from_after_the_last_save_stays_and_a_damaged_one_is_replaced(tmp_path, capsys):
    keeping_the_best(tmp_path, 7, keep=9)
    for step in (5, 6, 7):  # as a kill leaves it
        shutil.rmtree(tmp_path / f"checkpoints/step-{step:08}")
    keeping_the_best(tmp_path, 5)
    assert "the best checkpoint, of step 7, stays" in capsys.readouterr().err
    (tmp_path / "checkpoints/best/state.json").write_text("{")
    with pytest.warns(UserWarning, match="best checkpoint is damaged"):
        keeping_the_best(tmp_path, 6)
    assert int(zoo.load_state(tmp_path / "checkpoints/best").step) == 6


def own_step_on_two_ranks(out):
    mesh, seen = parallel.Mesh(device="cpu", data=2), []
    for steps in (3, 5):
        keeping_the_best(out, steps, mesh, callbacks=[lambda state, _: seen.append(int(state.step))])
    assert seen == [1, 2, 3, 4, 5]


def test_on_a_mesh(tmp_path):
    Job(own_step_on_two_ranks, tmp_path, world=2).finish()
    assert column(tmp_path, "step") == [1, 2, 3, 4, 5]
    assert_close(zoo.load_state(tmp_path / "checkpoints/best").params, train(steps=2, freeze="embed.*").params)


@pytest.mark.parametrize(("warmup", "cooldown"), [(3, 4), (0, 10), (9, 1)])
def test_warmup_stable_decay_is_that_of_transformers(warmup, cooldown):
    from transformers import get_wsd_schedule

    optimizer = torch.optim.SGD([torch.zeros(1)], 0.3)
    # Ours is a step ahead in the warm-up, as it wastes none at the rate 0.
    theirs = get_wsd_schedule(optimizer, warmup + 1, cooldown, 11, decay_type="linear").lr_lambdas[0]
    ours = optim.warmup_stable_decay(0.3, warmup, 10, cooldown_steps=cooldown)(torch.arange(13))
    assert ours.tolist() == pytest.approx([0.3 * theirs(step + 1) for step in range(13)], rel=1e-6)
    assert optim.warmup_stable_decay(1, 0, 2, cooldown_steps=0, end=0.5)(torch.arange(3)).tolist() == [1, 1, 0.5]
    with pytest.raises(InputError, match="together must not exceed"):
        optim.warmup_stable_decay(0.3, warmup + 4, 10, cooldown_steps=cooldown)
