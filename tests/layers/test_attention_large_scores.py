"""With scores in the thousands, as Pythia has, float32's derivatives are about as good as dense attention's."""

import functools
import itertools

import pytest
import torch
from torch.func import grad, jvp

import layers
import parallel
from layers._attention import ops, tiles
from tests import reference as ref
from tests.ranks import run_ranks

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


def compare(attention, seen, scores, transform, device="cpu", wrap=lambda f: f, width=12):
    q, k, v, *direction, dout = torch.randn(7, T, 2, width)

    def run(f, *to):
        inputs, moves = (tuple(x.to(*to) for x in xs) for xs in ((*scores(q, k), v), direction))
        find = functools.partial(derivatives, f, transform)
        return [x.cpu() for x in (wrap(find) if f is attention else find)(inputs, moves, dout.to(*to))]

    exact, plain = (run(lambda *x: dense(*x, seen), dtype) for dtype in (torch.float64, torch.float32))
    rounding = 2**-24 * torch.einsum("thd,shd->hts", *scores(q, k)).max() * width**-0.5  # of lse; it scales a whole row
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
        *itertools.product(["kernels"], [1, 3], ["grad", "jvp(grad)", "grad(grad)"]),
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


@pytest.mark.parametrize(
    ("kind", "scores", "how"),
    [
        ("score_mod", shared_offset, "eager"),
        ("score_mod", saturated, "eager"),
        ("score_mod", shared_offset, "jit"),
        ("wide", shared_offset, "eager"),
    ],
)
@pytest.mark.parametrize("place", ["kernels"], indirect=True)
@pytest.mark.quick("kernels-score_mod-shared_offset-eager")
def test_a_ring_whose_second_order_has_no_kernel(place, kind, scores, how, monkeypatch):
    monkeypatch.setattr(tiles, "needs_float64", lambda *_: False)  # as on a GPU
    options = {"score_mod": lambda s, *_: s / 2} if kind == "score_mod" else {}

    def ring(q, k, v):
        q, mesh = q * (2 if options else 1), parallel.Mesh.simulated(seq=2)
        return parallel.sharded_attention(q, k, v, layers.causal(), mesh=mesh, strategy="ring", **options)

    wrap = parallel.jit if how == "jit" else lambda f: f
    compare(ring, ref.causal(T).view(T, T), scores, "grad(grad)", place["device"], wrap, 12 if options else 160)


def check_learned_bias(real, device="cpu"):
    """With shared heads of keys, queries that see nothing, and cotangents that depend on the inputs."""
    if real:
        ops._BACK_ENDS["cpu"] = "triton_kernels"
    mesh, seen = (parallel.Mesh if real else parallel.Mesh.simulated)(seq=2), ref.causal(T) & ref.documents(IDS)
    torch.manual_seed(0)
    inputs, seen = [torch.randn(shape) for shape in [(T, 2, 12), (T, 1, 12), (T, 1, 12), (T,)]], seen.view(T, T)
    gap = (torch.arange(T)[:, None] - torch.arange(T)).abs()

    def ring(q, k, v, bias):
        options = {"strategy": "ring", "layout": "zigzag", "return_lse": True}
        options["score_mod"] = lambda s, b, h, i, j: s + bias[(i - j).abs()]
        mask = layers.causal() & layers.documents(IDS.to(device))
        return parallel.sharded_attention(q, k, v, mask, mesh=mesh, **options)

    def plain(q, k, v, bias):
        scores = (torch.einsum("thd,sd->hts", q, k[:, 0]) * 12**-0.5 + bias[gap]).masked_fill(~seen, -1e30)
        return torch.einsum("hts,sd->thd", scores.softmax(-1) * seen, v[:, 0]), scores.logsumexp(-1)

    def second(attention, *to):
        def loss(*x):
            out, lse = attention(*x)
            return out.sin().sum() + torch.where(lse > -1e9, lse, 0).square().sum()

        every = (0, 1, 2, 3)
        return grad(lambda *x: sum(g.square().sum() for g in grad(loss, every)(*x)), every)(
            *(x.to(*to) for x in inputs)
        )

    for got, want in zip(second(ring, device), second(plain, torch.float64), strict=True):
        assert (got.cpu() - want).norm() < 1e-5 * want.norm()


@pytest.mark.slow
@pytest.mark.parametrize("place", ["kernels"], indirect=True)
def test_that_ring_gives_a_learned_bias_its_second_order(place):
    check_learned_bias(False, place["device"])
    if place["device"] == "cpu":
        run_ranks(check_learned_bias, 2, True, timeout=200)


@pytest.mark.slow
@pytest.mark.parametrize("transform", ["grad", "grad(grad)"])
def test_a_ring_under_inductor(transform):
    def ring(*x):
        return parallel.sharded_attention(*x, layers.causal(), mesh=parallel.Mesh.simulated(seq=3), strategy="ring")

    compare(ring, ref.causal(T).view(T, T), shared_offset, transform, wrap=parallel.jit)
