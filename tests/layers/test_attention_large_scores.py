"""With scores in the thousands, as Pythia has, float32's derivatives are about as good as dense attention's."""

import functools
import itertools

import pytest
import torch
from torch.func import grad, jvp

import layers
import parallel
from tests import reference as ref

T = 24
IDS = ref.segments(21, -3)


def shared_offset(q, k):
    """Large scores that differ little, as from biases."""
    return q / 4 + 30, k / 100 + 30


def saturated(q, k):
    return q * 20, k * 20


def dense(q, k, v, seen):
    """In the inputs' dtype."""
    scores = torch.einsum("thd,shd->hts", q, k) * q.shape[-1] ** -0.5
    return torch.einsum("hts,shd->thd", scores.masked_fill(~seen, -1e30).softmax(-1) * seen, v)


def derivatives(attention, transform, inputs, direction, dout):
    def dot(xs, ys):
        return sum((x * y).sum() for x, y in zip(xs, ys, strict=True))

    every = (0, 1, 2)
    gradient = grad(lambda *x: (attention(*x) * dout).sum(), every)
    return {
        "grad": lambda: gradient(*inputs),
        "jvp": lambda: jvp(attention, inputs, direction)[1:],
        "jvp(grad)": lambda: jvp(gradient, inputs, direction)[1],
        "grad(grad)": lambda: grad(lambda *x: dot(gradient(*x), direction), every)(*inputs),
        "grad(jvp)": lambda: grad(lambda *x: (jvp(attention, x, direction)[1] * dout).sum(), every)(*inputs),
    }[transform]()


def compare(attention, seen, scores, transform, device="cpu", wrap=lambda f: f):
    q, k, v, *direction, dout = torch.randn(7, T, 2, 12)

    def run(f, *to):
        inputs, moves = (tuple(x.to(*to) for x in xs) for xs in ((*scores(q, k), v), direction))
        find = functools.partial(derivatives, f, transform)
        return [x.cpu() for x in (wrap(find) if f is attention else find)(inputs, moves, dout.to(*to))]

    exact, plain = (run(lambda *x: dense(*x, seen), dtype) for dtype in (torch.float64, torch.float32))
    rounding = 2**-24 * torch.einsum("thd,shd->hts", *scores(q, k)).max() * 12**-0.5  # of lse; it scales a whole row
    factor = 10 if device == "cpu" else 40  # three TF32 products round a score four times as coarsely
    for got, rounded, want in zip(run(attention, device), plain, exact, strict=True):
        assert (got - want).norm() <= factor * (rounded - want).norm() + rounding * want.norm()


@pytest.mark.parametrize("transform", ["grad", "jvp", "jvp(grad)", "grad(grad)", "grad(jvp)"])
@pytest.mark.parametrize("scores", [shared_offset, saturated])
@pytest.mark.quick("cpu-*")
def test_one_device(place, scores, transform):
    mask = layers.causal() & layers.documents(IDS.to(place["device"]))
    seen = (ref.causal(T) & ref.documents(IDS)).view(T, T)
    compare(lambda *x: layers.attention(*x, mask), seen, scores, transform, place["device"])


@pytest.mark.parametrize("transform", ["grad", "jvp", "jvp(grad)", "grad(grad)", "grad(jvp)"])
@pytest.mark.parametrize("scores", [shared_offset, saturated])
@pytest.mark.quick("cpu-*")
def test_a_union(place, scores, transform):
    def mask(device):
        return layers.sliding_window(3) | layers.chunked(8) | layers.padding(torch.arange(T, device=device) < 2)

    device = place["device"]
    compare(lambda *x: layers.attention(*x, mask(device)), mask("cpu").dense(T).view(T, T), scores, transform, device)


@pytest.mark.parametrize("transform", ["grad", "jvp", "jvp(grad)", "grad(grad)", "grad(jvp)"])
@pytest.mark.parametrize("scores", [shared_offset, saturated])
@pytest.mark.quick("cpu-shared_offset-*grad)", "cpu-shared_offset-grad")
def test_a_ring(place, scores, transform):
    def ring(*x):
        return parallel.sharded_attention(*x, layers.causal(), mesh=parallel.Mesh.simulated(seq=2), strategy="ring")

    compare(ring, ref.causal(T).view(T, T), scores, transform, place["device"])


@pytest.mark.parametrize(
    ("place", "seq", "transform"),
    [
        *itertools.product(["cpu"], [1, 3], ["grad", "grad(grad)"]),
        *itertools.product(["kernels"], [1, 3], ["grad", "jvp(grad)"]),
        ("kernels", 1, "grad(grad)"),
    ],
    indirect=["place"],
)
@pytest.mark.quick("cpu-1-grad")
def test_a_score_mod_under_a_union_and_in_a_ring(place, seq, transform):
    mask = layers.sliding_window(3) | layers.documents(torch.arange(T, device=place["device"]) // 6)
    mesh = parallel.Mesh.simulated(seq=seq)

    def attention(q, k, v):
        return parallel.sharded_attention(2 * q, k, v, mask, mesh=mesh, strategy="ring", score_mod=lambda s, *_: s / 2)

    compare(attention, mask.dense(T).view(T, T).cpu(), shared_offset, transform, place["device"])


@pytest.mark.slow
@pytest.mark.parametrize("transform", ["grad", "grad(grad)"])
def test_a_ring_under_inductor(transform):
    def ring(*x):
        return parallel.sharded_attention(*x, layers.causal(), mesh=parallel.Mesh.simulated(seq=3), strategy="ring")

    compare(ring, ref.causal(T).view(T, T), shared_offset, transform, wrap=parallel.jit)
