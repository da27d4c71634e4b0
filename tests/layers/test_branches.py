"""The kernels where a document forks into branches, against each branch alone after the trunk, in float64.

Without a GPU, Triton's interpreter runs them.
"""

import pytest
import torch
from torch.func import vjp

import layers
from layers._core import branches
from tests.layers.test_recurrent_fused import DEVICE, GPU, WIDER, assert_near, kernels  # noqa: F401

TRUNK, *BRANCHES = (300, 150, 1, 70) if GPU else (21, 9, 1, 6)
IDS = torch.repeat_interleave(torch.arange(-1, 3), torch.tensor([TRUNK, *BRANCHES]))
SEGMENTS = torch.zeros_like(IDS)


def each_alone(f, *xs):
    """f on [T, ...], run on the trunk with one branch at a time."""
    results = [f(*(x[(IDS < 0) | (n == IDS)] for x in xs)) for n in range(len(BRANCHES))]
    return torch.cat([results[0][:TRUNK], *(y[TRUNK:] for y in results)])


def with_gradients(f, *xs):
    y, pull = vjp(f, *xs)
    return y, *pull(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y))


@pytest.mark.parametrize("window", [TRUNK // 3, 1000])
def test_attention(place, window):
    dtype = torch.bfloat16 if place["device"] == "cuda" else place["dtype"]
    qkv = [torch.randn(len(IDS), heads, 64).to(dtype) for heads in (2, 1, 1)]
    mask = branches(SEGMENTS.to(place["device"]), IDS.to(place["device"])) & layers.sliding_window(window)

    def dense(q, k, v):
        back = torch.arange(len(q))[:, None] - torch.arange(len(q))
        scores = torch.einsum("thd,sd->hts", q, k[:, 0]).masked_fill((back < 0) | (back >= window), -torch.inf)
        return ((scores / 8).softmax(-1) @ v[:, 0]).transpose(0, 1)

    got = with_gradients(lambda *qkv: layers.attention(*qkv, mask), *(x.to(place["device"]) for x in qkv))
    wanted = with_gradients(lambda *qkv: each_alone(dense, *qkv), *(x.double() for x in qkv))
    for a, b in zip(got, wanted, strict=True):
        assert (a.cpu() - b).norm() / b.norm() < (2**-7 if dtype == torch.bfloat16 else 2e-6)


@pytest.mark.parametrize("name", WIDER)
@pytest.mark.quick("delta_net")
def test_recurrent_mixers_in_bfloat16(kernels, name):  # noqa: F811
    mixer = WIDER[name]()
    params, x = layers.init(mixer, dtype=torch.bfloat16), torch.randn(len(IDS), 32).bfloat16()
    params["A_log"] = params["A_log"] - 3  # so that the trunk's state outlasts a branch
    segments, ids = SEGMENTS.to(DEVICE), IDS.to(DEVICE)
    context = layers.Context.create(segments, segments, mask=branches(segments, ids))

    def alone(params, x):
        return each_alone(lambda x: layers.apply(mixer, params, x, layers.Context.create(SEGMENTS[: len(x)])), x)

    there = {key: w.to(DEVICE) for key, w in params.items()}, x.to(DEVICE)
    got = with_gradients(lambda params, x: layers.apply(mixer, params, x, context), *there)
    wanted = with_gradients(alone, {key: w.double() for key, w in params.items()}, x.double())
    for a, b in zip(got, wanted, strict=True):
        assert_near(a, b)
