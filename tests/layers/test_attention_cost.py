"""Work and memory, counted rather than timed."""

import pytest
import torch
from torch.func import grad, vmap

import layers
from layers._attention import cpu, tiles
from layers._core.torch import cpu_flash
from tests import reference as ref
from tests.layers.battery import MODES, in_mode, peak_bytes, run


@pytest.fixture
def spy(monkeypatch):
    """spy(module, name) -> a list that gains the arguments of each call."""

    def start(module, name):
        calls, f = [], getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: calls.append(args) or f(*args))
        return calls

    return start


@pytest.mark.parametrize("mode", MODES)
def test_vmap_is_one_kernel_call(spy, mode):
    forward, backward = spy(cpu, "forward"), spy(cpu, "backward")

    def loss(q, ids):
        return layers.attention(q, q, q, layers.documents(ids)).sum()

    f = in_mode(lambda *xs: vmap(vmap(grad(loss)))(*xs), mode)
    f(torch.randn(3, 5, 2, 9, 2, 8), torch.randint(2, (3, 5, 2, 9)))
    assert [len(args[0]) for args in forward] == [len(args[0]) for args in backward] == [30]


T = 4096
IDS = ref.segments(*[100, 412] * 8)


@pytest.mark.parametrize(
    ("mask", "options", "share"),
    [
        (layers.documents(IDS), {}, 0.09),
        (layers.documents(IDS) & layers.causal(), {"softcap": 5.0}, 0.15),
        (layers.sliding_window(128), {}, 0.1),
        (layers.chunked(256), {"alibi": True}, 0.07),
        (layers.sliding_window(64) | layers.prefix_lm(4) & layers.padding(torch.arange(T) < 4), {}, 0.1),
        (layers.padding(torch.arange(T) % 2048 < 256), {}, 0.125),
        (layers.mask_from_fn(lambda b, h, q, k: (q // 256 + k // 256) % 16 == 0), {}, 0.07),
    ],
    ids=repr,
)
def test_work_follows_the_tiles_left(spy, mask, options, share):
    kernels = [(cpu, "_capped_forward"), (cpu, "_capped_backward"), (cpu_flash, "forward"), (cpu_flash, "backward")]
    calls, higher = [spy(*kernel) for kernel in kernels], spy(tiles, "_tile")
    run(lambda q: layers.attention(q, q, q, mask, **options), [torch.randn(T, 1, 8)], "jvp(grad)")
    pairs = sum(q.shape[1] * k.shape[1] for args in calls for q, k, *_ in args)
    assert 0 < pairs <= 2 * share * T * T  # forward and backward
    assert 0 < sum(seen.numel() for _, seen, *_ in higher) <= 3 * 2 * share * T * T  # U, its jvp, the Hessian


def test_documents_need_one_call_each_and_no_mask(spy):
    calls, q = spy(cpu_flash, "forward"), torch.randn(T, 1, 8)
    layers.attention(q, q, q, layers.causal() & layers.documents(IDS))
    assert [(q.shape[1], bias, causal) for q, _, _, bias, causal, _ in calls] == [
        (100, None, True),
        (412, None, True),
    ] * 8


@pytest.fixture(scope="module")
def long_rows():
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(2048, n, 4, dtype=torch.float64, generator=generator) for n in (6, 3, 3)]
    return inputs, run(lambda *xs: ref.attention(*xs, ref.causal(2048)), inputs, "grad")


@pytest.mark.parametrize(("threads", "key_heads"), [(1, 3), (2, 6), (3, 3), (16, 6)])
def test_long_rows_repeat_key_heads_only_to_occupy_threads(spy, monkeypatch, long_rows, threads, key_heads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    calls, (inputs, expected) = spy(cpu_flash, "backward"), long_rows
    ours = run(lambda *xs: layers.attention(*xs, layers.causal()), inputs, "grad")
    assert calls[-1][1].shape[2] == key_heads
    torch.testing.assert_close(ours, expected)


def test_131072_tokens_in_100_documents_take_linear_memory():
    ids, q = torch.arange(131_072) // 1311, torch.randn(131_072, 1, 8)
    peak = peak_bytes(lambda: run(lambda q: layers.attention(q, q, q, layers.documents(ids)), [q], "backward"))
    assert peak < 16 * q.nbytes


@pytest.mark.parametrize("transform", ["backward", "jvp", "jvp(grad)", "grad(grad)"])
@pytest.mark.quick("backward", "jvp", "grad(grad)")
def test_memory_is_linear_at_every_order(transform):
    def peak(length):
        q = torch.randn(length, 1, 8)
        return peak_bytes(lambda: run(lambda q: layers.attention(q, q, q, softcap=5.0), [q], transform))

    # Doubling the length adds three quarters of the larger matrix of scores, if one is held.
    assert peak(2048) - peak(1024) < 2048 * 2048 * 4 / 8
