"""Estimates of a step's memory against the allocator's own record, and what is done with them."""

import itertools
import math
import os
import re
import resource
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import parallel
import zoo
from parallel._jit.passes.offload import _chunk_bytes
from tests.ranks import ROOT, run_ranks
from tests.zoo.small import packed_batch, raw_gradient, small_model
from zoo._cli.main import run
from zoo._errors import InputError
from zoo._training.step import host
from zoo._training.step.memory import GIB, held_bytes

SGD = zoo.optim.sgd(1.0)


def allocated(f):
    with torch.profiler.profile(profile_memory=True) as profiler:
        f()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def test_auto_recomputes_as_few_blocks_as_really_fit():
    model, params = small_model(layers=6, dim=32, head_dim=8, mlp_dim=96)
    state, long, short = zoo.TrainState.create(params, SGD), packed_batch([128] * 8), packed_batch([32])
    held, measured = held_bytes((state, long)), {}
    for policy in ("none", "keep_attention", "full"):
        step = zoo.train_step(model, SGD, remat=policy, compile="trace")
        with torch.no_grad():
            estimate = step._step.trace(state, long).peak_bytes()
        expected = step(state, long)[0].params
        measured[policy] = allocated(lambda step=step: step(state, long))
        assert estimate == pytest.approx(measured[policy], rel=0.15)
    limit = held + (measured["none"] + measured["keep_attention"]) / 2
    step = zoo.train_step(model, SGD, remat="auto", memory_limit=limit / GIB, compile="trace")
    for batch, policy in [(short, "none"), (long, "keep_attention in 3 of 6 blocks, none in the rest")] * 2:
        new, _ = step(state, batch)
        assert step._step.latest == policy
    assert_close(new.params, expected)
    assert step.compiles == 2 and held + allocated(lambda: step(state, long)) < limit
    with pytest.raises(InputError, match=r"needs about .* and the limit is 1e-06\. Use fewer tokens"):
        zoo.train_step(model, SGD, remat="auto", memory_limit=1e-6, compile="trace")(state, short)


def limits_that_differ():
    mesh, (model, params), batch = parallel.Mesh(seq=2), small_model(layers=4), packed_batch([200, 312])
    model = model.with_options(strategy="ring")
    state = zoo.TrainState.create(params, SGD, mesh=mesh)
    with torch.no_grad():
        whole = zoo.train_step(model, SGD, mesh, compile="trace")._step.trace(state, batch).peak_bytes()
    limit = 1.0 if mesh.rank == 0 else whole * 0.9 / GIB
    step = zoo.train_step(model, SGD, mesh, remat="auto", memory_limit=limit, compile="trace")
    new = parallel.gather(step(state, batch)[0].params)
    assert step._step.latest == "keep_attention in 1 of 4 blocks, none in the rest"
    expected, _ = raw_gradient(model, params, batch, compile=False)
    assert_close({name: params[name] - x for name, x in new.items()}, expected)
    assert_close(raw_gradient(model, params, batch, mesh, shard=True, remat="offload")[0], expected)


@pytest.mark.slow
def test_ranks_choose_together():
    run_ranks(limits_that_differ, 2)


@pytest.mark.parametrize(("policy", "attentions"), [("offload", 10), ("keep_attention_offload", 5)])
def test_offloading_moves_each_early_input_out_and_back(policy, attentions):
    (model, params), batch = small_model(layers=5), packed_batch([9, 3], [12])
    got = raw_gradient(model, params, batch, remat=policy)
    assert_close(got, raw_gradient(model, params, batch, compile=False))
    step, state = zoo.train_step(model, SGD, remat=policy, compile="trace"), zoo.TrainState.create(params, SGD)
    step(state, batch)
    with torch.profiler.profile(record_shapes=True) as profiler:
        step(state, batch)
    seen = [(e.name, e.input_shapes[0]) for e in profiler.events() if e.name.endswith("_move")]
    # The last block's input is needed again at once. Each copy is awaited before the next one starts.
    assert seen == [("funczoo::start_move", [2, 12, 16]), ("funczoo::await_move", [2, 12, 16])] * 8
    assert sum(e.name == "funczoo::attention" for e in profiler.events()) == attentions
    with pytest.raises(ValueError, match="only under parallel"):
        raw_gradient(model, params, batch, remat=policy, compile=False)


def test_an_input_goes_to_the_host_in_powers_of_two(monkeypatch):
    for size in (5120 * 4 * 131072, 3584 * 2 * 100000, 2**33 + 4, 2**33):
        chunks = _chunk_bytes(size)
        assert sum(chunks) == size and sum(2 ** math.ceil(math.log2(n)) for n in chunks) < 1.01 * size
    monkeypatch.setitem(_chunk_bytes.__globals__, "_FEW_BYTES", 0)
    (model, params), batch = small_model(layers=3), packed_batch([9, 2], [11])  # 352 values: 256 + 64 + 32
    step, state = zoo.train_step(model, SGD, remat="offload", compile="trace"), zoo.TrainState.create(params, SGD)
    with torch.no_grad():
        traced = step._step.trace(state, batch)
    assert traced.host_bytes() == 2 * 352 * 8 and traced.graph.count("start_move(") == 2 * 3
    traced.compile()
    assert_close(step(state, batch)[0].params, zoo.train_step(model, SGD, compile=False)(state, batch)[0].params)


def test_the_hosts_memory_is_the_least_that_any_limit_allows(tmp_path, monkeypatch):
    def limit(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return host.share_of_host()

    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(host, "_GROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    machine = limit("own", "7:cpu,cpuacct:/other\n4:memory:/slurm/job/step\n0::/jobs/1\n")
    assert machine == limit("memory.max", "max") == limit("memory/other/memory.limit_in_bytes", "10") > 2**29
    assert limit("jobs/memory.max", f"{2**29}\n") == 2**28
    assert limit("memory/slurm/job/memory.limit_in_bytes", str(2**28)) == 2**27
    monkeypatch.setattr("resource.getrlimit", lambda which: {resource.RLIMIT_RSS: (2**27, 2**27)}[which])
    assert host.share_of_host() == 2**27  # Linux itself ignores `ulimit -m`
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    assert host.share_of_host() == 2**26
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "16")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    assert host.share_of_host() == 2**25
    monkeypatch.setenv("SLURM_MEM_PER_GPU", "16")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "2")
    assert host.share_of_host() == 2**24
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "8")
    assert host.share_of_host() == 2**22
    monkeypatch.delenv("LOCAL_WORLD_SIZE")  # as in a sweep, whose tasks never meet
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "21")
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "1,8(x2),4")
    for node, tasks in enumerate([1, 8, 8, 4]):
        monkeypatch.setenv("SLURM_NODEID", str(node))
        assert host.share_of_host() == 2**23 / tasks


def test_plan_shards_the_state_and_needs_no_memory():
    flags = "--model 135m --max-length 1048576 --mesh seq=2 --remat full --lr 1"
    script = "import zoo._models.presets as p; p.PRESETS['135m'] = p.preset('135m', layers=2); import zoo.__main__"
    done = subprocess.run(
        [sys.executable, "-c", script, "plan", *flags.split()], cwd=ROOT, capture_output=True, text=True, timeout=200
    )
    state, step, total = map(float, re.search(r"^full +(\S+) +(\S+) +(\S+)$", done.stdout, re.M).groups())
    count = sum(shape.numel() for shape in zoo.Model(zoo.preset("135m", layers=2)).shapes.values())
    assert state == pytest.approx((12 * count / 2 + 32 * 2**20) / GIB, abs=0.01)
    assert step > 2 * 2**19 * 576 * 4 / GIB and total == pytest.approx(state + step, abs=0.02)


def test_running_out_of_memory_says_what_to_change(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        "zoo._training.step.api.next_token_loss", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)
    )
    (tmp_path / "text.txt").write_text("text")
    with pytest.raises(SystemExit):
        run("train", f"--data {tmp_path}/text.txt --out {tmp_path}/run --no-compile --device cpu".split())
    assert re.search("error: Out of memory .*--accumulate", capsys.readouterr().err)
