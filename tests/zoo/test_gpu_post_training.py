"""DPO and distillation on a GPU, against the CPU."""

import pytest
import torch
from torch.testing import assert_close

import zoo
from tests.forked import metrics as metrics_of
from tests.zoo.small import raw_gradient
from tests.zoo.test_cli_losses import DPO, TAUGHT, _folder, save, train  # noqa: F401 (a fixture)
from tests.zoo.test_distillation import dense_loss
from tests.zoo.test_dpo import nudged
from tests.zoo.test_groups import drawn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_replayed_steps_of_dpo_equal_a_cpus():
    model = zoo.Model(zoo.preset("tiny", layers=2, heads=2, head_dim=64, windows=(100, None), init_std=0.05))
    params, optimizer = model.init(), zoo.optim.sgd(0.0)
    reference, found = nudged(params), []
    batches = [zoo.Groups.from_ids(drawn((600 - n, 150, 30 + n), (40, 9, 70), seed=n)) for n in range(4)]
    for device in "cpu", "cuda":
        state = zoo.TrainState.create({name: x.to(device, copy=True) for name, x in params.items()}, optimizer)
        loss = zoo.dpo_loss({name: x.to(device) for name, x in reference.items()}, beta=0.01)
        step = zoo.train_step(model, optimizer, loss=loss, donate=True, compile=device == "cuda")
        for groups in batches:
            state, metrics = step(state, groups)
            found.append([metrics["loss"].item(), metrics["grad_norm"].item()])
    assert_close(found[4:], found[:4], rtol=0.03, atol=0)


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9,
    reason="only on Hopper, with heads of 48 or more, does no step ask whether the rows are dense",
)
def test_a_compiled_step_of_distillation_never_waits_and_is_near_the_cpus():
    model, optimizer = zoo.Model(zoo.preset("tiny", layers=1, head_dim=64, init_std=0.1)), zoo.optim.sgd(0.0)
    batch, weights = zoo.Batch.from_tokens(torch.randint(257, (2, 256))), model.init(1, dtype=torch.bfloat16)
    loss = dense_loss(model.with_options(precision="float32"), weights)
    expected = raw_gradient(model, model.init(), batch, loss=loss, compile=False)[1]
    loss = zoo.distillation_loss(model, {name: x.cuda() for name, x in weights.items()})
    step, batch = zoo.train_step(model, optimizer, loss=loss), batch.to("cuda")
    state = zoo.TrainState.create(model.init(device="cuda"), optimizer)
    for _ in range(5):  # compiling, and capturing a CUDA graph, do wait
        state, _ = step(state, batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        _, metrics = step(state, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(metrics, expected, rtol=0.03, atol=0, check_device=False)


@pytest.mark.parametrize("flags", [DPO, TAUGHT], ids=["dpo", "teacher"])
def test_from_the_command_line_the_frozen_model_is_in_bfloat16_and_the_losses_are_the_cpus(flags, capsys):
    save("model", head_dim=32)
    save("teacher", seed=1, dim=64, head_dim=32, vocab_size=264)
    flags += " --lr 1e-4 --steps 3 --buckets 1"
    train(f"{flags} --out cpu")
    train(flags.replace("cpu --no-compile", "cuda"))
    assert "the frozen ones in bfloat16" in capsys.readouterr().err
    found, expected = ([line["loss"] for line in metrics_of(out)] for out in ("run", "cpu"))
    assert found == pytest.approx(expected, rel=0.05, abs=0.02)
