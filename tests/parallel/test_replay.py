"""Executables that are replayed as CUDA graphs give what the same calls give when each kernel is launched."""

import contextlib
import gc
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import layers
import parallel
import zoo
from layers._core import TensorSpec
from parallel._jit.backend import replay
from tests.zoo.small import packed_batch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def replays(monkeypatch):
    seen, usual = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(replay, "_BRIEF", 1e6)  # other tests share the GPU
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(1) or usual(graph))
    return seen


def descend(w, x, large):
    return w - 0.1 * (w @ x + large[: len(w)]).tanh() @ x.T, (w * w).sum(), x


@needs_gpu
def test_new_batches_moved_inputs_and_kept_results(replays):
    step, (w, large), kept = parallel.jit(descend, donate=0), (torch.randn(n, 8).double() for n in (8, 1 << 15)), []
    there, large_there = w.cuda(), large.cuda()
    for n in range(18):
        if n == 6:
            there = there.clone()
        if n == 12:
            large_there = (large := large + 1).cuda()
        if n == 16:
            large_there.mul_(2), large.mul_(2)
        x = torch.randn(8, 8).double()
        version, (there, *got), (w, *want) = there._version, step(there, x.cuda(), large_there), descend(w, x, large)
        kept.append((got, want))
        assert_close(there.cpu(), w)
        assert there._version > version
    assert_close(*zip(*kept, strict=True), check_device=False)
    assert len(replays) == 5 + 5 + 5 and step.compiles == 1


@needs_gpu
def test_a_graph_gives_its_memory_back(replays):
    step, w = parallel.jit(lambda w: (w @ w).tanh() @ w * 0.01, donate=0), torch.randn(4096, 4096, device="cuda")
    for _ in range(4):
        step(w).sum().item()
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    del step
    gc.collect()
    torch.cuda.empty_cache()
    assert replays and torch.cuda.memory_reserved() <= held - w.nbytes


@needs_gpu
def test_a_call_that_keeps_the_gpu_busy_is_replayed_only_once(replays, monkeypatch):
    monkeypatch.setattr(replay, "_BRIEF", 1e-6)
    step, w = parallel.jit(lambda w: w * 2 + 1, donate=0), torch.zeros(4, device="cuda")
    assert [step(w)[0].item() for _ in range(4)] == [1, 3, 7, 15] and len(replays) == 1


@needs_gpu
@pytest.mark.parametrize(
    "other", [lambda w: w + torch.rand_like(w), lambda w: torch.linalg.inv(w + 1), lambda w: (w * 2).cpu().cuda() + 1]
)
def test_what_draws_or_waits_is_launched(replays, other):
    step, w = parallel.jit(other, donate=0), torch.eye(4, device="cuda")
    for _ in range(4):
        step(w).sum().item()
    assert not replays


@needs_gpu
@pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9, reason="needs Hopper")
def test_two_buckets_train_as_they_do_when_launched(replays, monkeypatch):
    model, optimizer = zoo.Model(zoo.preset("tiny", layers=1, head_dim=64)), zoo.optim.sgd(0.1)
    step = zoo.train_step(model, optimizer, donate=True)
    batches = [packed_batch(*[[40 + n, 88 - n]] * (1 + n % 2), seed=n) for n in range(10)]

    def trained():
        state, losses = zoo.TrainState.create(model.init(device="cuda"), optimizer), []
        for batch in batches:
            state, metrics = step(state, batch)
            losses.append(metrics["loss"])
            torch.cuda.synchronize()
        return state.params, losses

    got = trained()
    assert len(replays) == 8
    monkeypatch.setattr(replay.Replayed, "_captured", lambda *_: None)
    replay.release_graphs()
    assert_close(got, trained(), rtol=0, atol=0)
    assert len(replays) == 8


@pytest.mark.parametrize("changes", [{}, {"experts": 4, "active_experts": 2}, {"mixers": ("delta_net", "mamba2")}])
def test_a_train_step_has_only_operations_that_can_be_captured(changes):
    model, optimizer = (
        zoo.Model(zoo.preset("hybrid" if "mixers" in changes else "tiny", **changes)),
        zoo.optim.adamw(1e-3),
    )
    state = zoo.TrainState.create({n: torch.empty(x, device="meta") for n, x in model.shapes.items()}, optimizer)
    step = zoo.train_step(model, optimizer, precision="bfloat16", donate=True, accumulate=3)
    with torch.no_grad():
        graph = step._step.trace(state, packed_batch(*[[40, 88]] * 3).to("meta"))._graph
    assert {
        str(x.target) for x in replay._operations(graph) if not replay._can_capture(x, torch.device("meta"))
    } == set()


@pytest.mark.parametrize(
    ("f", "captured"),
    [
        (lambda x, at: x.isinf(), True),
        (lambda x, at: x / x.norm(), True),
        (lambda x, at: torch._assert_async(at.any(), "None is set.") or x + 1, True),
        (lambda x, at: (x > 0)[:, at], True),
        (lambda x, at: layers.Logits(x, x).total_loss(at), True),
        (lambda x, at: layers.Logits(x.double(), x).total_loss(at), False),
        (lambda x, at: x.index_put((at > 0,), x[0]), False),
        (lambda x, at: torch.isin(at, at), False),
        (lambda x, at: x.mode(), False),
        (lambda x, at: x.masked_fill(x > 0, x.sum()), False),
    ],
)
def test_only_what_waits_for_the_gpu_rules_out_a_capture(f, captured):
    graph = parallel.jit(f).trace(torch.ones(4, 4), torch.arange(4))._graph
    assert all(replay._can_capture(x, torch.device("cpu")) for x in replay._operations(graph)) == captured


def test_large_products_rule_out_a_capture():
    def is_long(size):
        graph = parallel.jit(lambda x: x @ x).trace(torch.empty(size, size, device="meta"))._graph
        return replay._is_surely_long(list(replay._operations(graph)))

    assert [is_long(1024), is_long(8192)] == [False, True]


def test_a_function_that_was_compiled_ahead_takes_back_the_memory_of_graphs_once(replayed):
    ahead = parallel.jit(torch.sin, compile="trace").trace(torch.ones(2)).compile()
    kept = []
    for _ in range(2):
        replayed._first([torch.zeros(2)])
        ahead(torch.ones(2))
        kept.append(replayed.capture is not None)
    assert kept == [False, True]


def test_an_expanded_input_is_not_copied_although_it_spans_its_own_size():
    x = torch.ones(2, 3)
    assert [replay._is_small(TensorSpec.of(y)) for y in (x, x.T, x[:, :1].expand(2, 2))] == [True, True, False]


@pytest.fixture
def replayed(monkeypatch):
    """On a CPU, with a graph that records nothing. It returns its input, which is small."""
    for name in ("CUDAGraph", "Event", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1, 1))
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(replay, "_stream", lambda *_: None)
    monkeypatch.setattr(replay, "_ALL", set())
    return replay.Replayed(lambda x: [x], torch.device("cpu"), [0], [], 1.0, 0)


def test_a_capture_in_inference_mode_serves_calls_outside_it(replayed):
    with torch.inference_mode():
        replayed._first([torch.zeros(2)])
    replayed._replay(replayed.capture, [torch.ones(2)])
    assert replayed.capture.copies[0].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        (torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False),
        (torch.backends.cuda.matmul, "allow_fp16_accumulation", True),
    ],
)
def test_a_graph_serves_only_the_precision_that_it_was_captured_with(replayed, owner, name, value):
    before, usual = replayed._call_with([torch.ones(2)]), getattr(owner, name)
    setattr(owner, name, value)
    try:
        assert replayed._call_with([torch.ones(2)]) != before
    finally:
        setattr(owner, name, usual)
    assert replayed._call_with([torch.ones(2)]) == before
