"""A compiled run on a GPU, where saves copy from the device and metrics are read a step late, meets every fault."""

import contextlib
import functools
import itertools
import os
import signal
import time

import psutil
import pytest
import torch

import zoo
from parallel._jit.backend import executable
from tests import forked
from tests.forked import metrics
from tests.zoo.test_resume_faults import ROOT, before_step, saved
from zoo._cli.main import run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
STEPS, POISONED = 12, 8
Job = functools.partial(forked.Job, gpu=True)


def train(out, *more, fault=None):
    loss = zoo._training.step.api.next_token_loss

    def poisoned(*args, seed, **kwargs):
        total, *rest = loss(*args, **kwargs)
        bad = zoo._training.step.api._mix(torch.zeros_like(seed), torch.full_like(seed, POISONED - 1))
        return total * torch.where(seed == bad, torch.nan, 1), *rest

    zoo._training.step.api.next_token_loss = poisoned
    if fault:
        fault(out)
    flags = f"--max-length 256 --tokens-per-step 512 --buckets 1 --steps {STEPS} --held-out-tokens 0 --save-every 3"
    run(
        "train",
        [*flags.split(), "--device=cuda", "--precision=float32", f"--data={ROOT / 'LICENSE'}", f"--out={out}", *more],
    )


def signal_every_process_while_compiling(out):
    """As a scheduler does. The cache is empty, and by the third piece the compiler has its workers."""
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(out.parent / "cache"))
    torch._inductor.config.compile_threads = 2
    compiled, calls = executable._compiled, itertools.count(1)

    def disturbed(*args, **options):
        if next(calls) >= 3:
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()
        return compiled(*args, **options)

    executable._compiled = disturbed


def die_in_step_5(out):
    def die():
        while saved(out) != [1, 3]:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    before_step(5, die)


def first(out):
    train(out, fault=signal_every_process_while_compiling)


def second(out):
    train(out, fault=die_in_step_5)


def test_a_disturbed_run_ends_as_an_undisturbed_one(tmp_path):
    out, calm = tmp_path / "disturbed", tmp_path / "calm"
    with Job(train, calm) as undisturbed:
        assert "stopped by SIGTERM after step 1; saved" in Job(first, out).finish(143)
        undisturbed.finish()
    assert "resuming from the checkpoint of step 1" in Job(second, out).finish(-9)
    assert "resuming from the checkpoint of step 3" in Job(train, out).finish()
    assert [line["step"] for line in metrics(out)] == list(range(1, STEPS + 1))
    assert [line["step"] for line in metrics(out) if line.get("skipped")] == [POISONED]
    assert int(zoo.load_state(out).opt_state[1]["step"]) == STEPS - 1
    for line, wanted in zip(metrics(out), metrics(calm), strict=True):
        assert line["count"] == wanted["count"]
        assert line.get("skipped") or line["loss"] == pytest.approx(wanted["loss"], rel=1e-4)
    (_, got), (_, want) = zoo.load(out / "final"), zoo.load(calm / "final")
    assert all((got[name] - x).norm() < 1e-4 * x.norm() for name, x in want.items())

    assert f"not finite in 1 step in a row, up to step {POISONED}" in Job(train, calm / "b", "--max-skips=1").finish(1)
    assert saved(calm / "b") == [3, 6]
