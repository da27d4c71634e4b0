"""The kernels for attention's tangent and second order, against dense float64. Without a GPU they are interpreted."""

from dataclasses import replace

import pytest
import torch
from torch.func import grad, jvp, vjp

pytest.importorskip("triton")

import layers
import parallel
import zoo
from layers._attention import ops, tiles, triton_kernels
from layers._attention.ops import dtotal_of
from layers._attention.scores import Point
from layers._attention.triton_kernels import tuning
from tests import reference as ref
from tests.compiling import launched
from tests.layers import battery
from tests.layers.test_kernels import (
    DEVICE,
    MASKS,
    NEAR_OR_FIRST,
    assert_close,
    causal,
    documents,
    inputs,
    intervals,
    ints,
    randn,
    reference,
    with_predicate,
)


def check(q, k, v, scores):
    """The tangents of out, lse and the gradients, from the exact out and lse, so that each kernel is judged alone."""
    primals = (q, k, v) if scores.slopes is None else (q, k, v, scores.slopes)
    tangents = [randn(*x.shape, dtype=x.dtype) / (1 if x.dim() == 4 else 16) for x in primals]
    dout, tdout = randn(2, *q.shape[:3], v.shape[3], dtype=q.dtype)
    dlse, tdlse = randn(2, *q.shape[:3]).mT

    def attend(q, k, v, slopes=None):
        return reference(q, k, v, replace(scores, slopes=slopes))

    def everything(primals, cotangents):
        results, pull_back = vjp(attend, *primals)
        return results, pull_back(cotangents)

    wide = [tuple(x.double() for x in xs) for xs in (primals, (dout, dlse), tangents, (tdout, tdlse))]
    ((out, lse), gradients), ((tout, tlse), products) = jvp(everything, tuple(wide[:2]), tuple(wide[2:]))
    dtotal, tdtotal = dtotal_of(out, dout, dlse), dtotal_of(tout, dout, tdlse) + dtotal_of(out, tdout, None)
    at = Point(*primals)._replace(lse=lse.float(), dout=dout, dtotal=dtotal.float())
    along = Point(*tangents)._replace(lse=tlse.float(), dout=tdout, dtotal=tdtotal.float())

    weighted, total = triton_kernels.tangent(at, along, scores)
    assert_close(total, tlse, q.dtype, "tlse")
    assert_close(weighted, tout + tlse.mT[..., None] * out, q.dtype, "tout")
    found = triton_kernels.hessian_product(at, along, scores, scores.slopes is not None)
    for name, got, want, x in zip(("q", "k", "v", "slopes"), found, products, primals, strict=False):
        assert got.dtype == x.dtype
        assert_close(got, want, q.dtype, name)
    if scores.slopes is not None:
        # The kernel reads out and dlse only as dtotal. This way that is exact, with no rounding of out in it.
        dslopes = triton_kernels.backward(q, k, v, torch.zeros_like(dout), at.lse, dout, at.dtotal, scores, True)[3]
        assert_close(dslopes, gradients[3], q.dtype, "dslopes")


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.quick("one key", "nothing")
def test_intervals(name):
    S, (lo, hi) = MASKS[name]()
    scores = intervals(lo, hi)
    check(*inputs(scores.lo.shape[1], S), scores)


@pytest.mark.parametrize(
    ("size", "value_size", "dtype", "heads", "key_heads", "hopper"),
    [
        (20, 36, torch.float32, 2, 2, True),
        (64, 64, torch.bfloat16, 9, 3, True),
        (128, 128, torch.bfloat16, 4, 1, True),
        (192, 128, torch.float16, 1, 1, True),
        (48, 48, torch.float16, 2, 1, False),
    ],
    ids=str,
)
@pytest.mark.quick("20-*")
def test_heads_and_dtypes(size, value_size, dtype, heads, key_heads, hopper, monkeypatch):
    if not hopper:
        monkeypatch.setattr(tuning, "is_hopper", lambda device: False)
    T = 70 if DEVICE.type == "cpu" else 700
    shape = {"heads": heads, "key_heads": key_heads, "size": size, "value_size": value_size}
    check(*inputs(T, T, dtype=dtype, **shape), causal(T, scale=size**-0.5))


@pytest.mark.parametrize(("scale", "softcap", "alibi"), [(0.25, 1.5, True), (-0.25, None, False)])
@pytest.mark.quick("0.25-1.5-True")
def test_scores(scale, softcap, alibi):
    scores = intervals(*documents(50, -4, 16), scale=scale, softcap=softcap)
    if alibi:
        positions = ints(torch.randperm(70))[None] + 10**6
        scores = replace(scores, slopes=randn(2, 2).abs() / 16, q_pos=positions, k_pos=positions + 3)
    check(*inputs(70, 70, batch=2), scores)


@pytest.mark.slow
def test_a_predicate():
    check(*inputs(400, 400), with_predicate(causal(400), NEAR_OR_FIRST, 400))


@pytest.mark.parametrize("where", ["one device", "remat", "ring"])
@pytest.mark.parametrize("transform", ["jvp", "jvp(grad)", "grad(grad)", "grad(jvp)"])
@pytest.mark.quick("jvp(grad)-remat")
def test_two_orders_need_no_tile_and_never_wait_for_the_device(transform, where, monkeypatch):
    monkeypatch.setitem(ops._BACK_ENDS, "cpu", "triton_kernels")
    monkeypatch.setattr(tiles, "derivative", None)
    ids = ref.segments(9, 12, -3)
    mask = layers.causal() & layers.documents(ids.to(DEVICE))
    arguments = [*(x[0] for x in inputs(24, 24, dtype=torch.float32)), randn(2).abs() / 8]

    def attend(q, k, v, slopes):
        if where == "ring":
            mesh = parallel.Mesh.simulated(seq=2)
            return parallel.sharded_attention(q, k, v, mask, mesh=mesh, strategy="ring", layout="zigzag", alibi=slopes)
        return layers.attention(q, k, v, mask, alibi=slopes)

    def dense(q, k, v, slopes):
        return ref.attention(q, k, v, ref.causal(24) & ref.documents(ids), alibi=slopes)

    battery.check(layers.remat(attend) if where == "remat" else attend, dense, arguments, transform, "eager")
    if torch.cuda.is_available() and where == "one device":
        torch.cuda.set_sync_debug_mode("error")
        try:
            battery.run(attend, arguments, transform)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("order", ["jvp jvp grad", "grad grad grad", "grad jvp grad", "jvp grad jvp", "grad jvp jvp"])
@pytest.mark.quick("grad jvp grad")
def test_the_third_order(order):
    def thrice(attention, mask):
        def f(q, k, v, slopes):
            return attention(q, k, v, mask, alibi=slopes, softcap=2.0, return_lse=True)

        for name in order.split()[::-1]:
            f = battery.TRANSFORMS[name](f)
        return f(*arguments)

    arguments = [*(torch.randn(9, n, 3).double() / 2 for n in (2, 1, 1)), torch.rand(2).double() / 8]
    battery.assert_near(thrice(layers.attention, layers.causal()), thrice(ref.attention, ref.causal(9)))


@pytest.mark.parametrize("transform", ["jvp(grad)", "grad(grad)"])
def test_heads_too_wide_for_the_kernels(transform):
    arguments = [x[0] for x in inputs(5, 5, size=144, dtype=torch.float32)]
    battery.check(layers.attention, ref.attention, arguments, transform, "eager")


@pytest.mark.parametrize("place", ["kernels"], indirect=True)
@pytest.mark.parametrize(
    ("size", "score_mod", "cause"), [(144, None, "heads above 128"), (8, lambda score, *_: 2 * score, "a score_mod")]
)
def test_a_tangent_without_a_kernel_warns(place, size, score_mod, cause):
    q = torch.randn(5, 1, size, **place)
    with pytest.warns(UserWarning, match=f"With {cause}.*much slower"):
        jvp(lambda q: layers.attention(q, q, q, score_mod=score_mod), (q,), (q,))


@pytest.mark.slow
def test_the_graph_of_a_models_hessian_product_does_not_grow_with_the_length():
    model = zoo.Model(zoo.preset("135m", layers=2), precision="bfloat16")
    params, direction = ({n: torch.empty(s, device="meta") for n, s in model.shapes.items()} for _ in range(2))

    def product(params, direction, tokens):
        return jvp(grad(lambda p: zoo.loss(model, p, zoo.Batch.from_tokens(tokens))), (params,), (direction,))[1]

    rows = (torch.empty(1, length, dtype=torch.long, device="meta") for length in (1024, 8192))
    short, long = (parallel.jit(product).trace(params, direction, tokens).graph for tokens in rows)
    assert len(short.splitlines()) == len(long.splitlines())
    assert "attention_hessian(" in long and "tiled(" not in long


COMPILE = """
from layers._attention.scores import Point, Scores
from layers._attention.triton_kernels import launch, tuning

tuning.is_hopper, launch.programs_on = lambda device: target.arch == 90, lambda device: 132
bounds, q = torch.empty(1, 256, dtype=torch.int32), torch.empty(1, 256, 2, {size}, dtype=torch.bfloat16)
lse, slopes = torch.empty(1, 2, 256), torch.empty(1, 2)
"""


def shared_memory(calls, size, capability):
    """Of each kernel that the calls would launch."""
    return list(map(int, launched(COMPILE.format(size=size) + calls, capability)))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run them")
@pytest.mark.parametrize(("capability", "kib"), [(90, 227), (86, 99)])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_the_kernels_compile_and_fit_in_shared_memory(size, capability, kib):
    calls = """
at, scores = Point(q, q, q, slopes, lse, q, lse), Scores(bounds, bounds, 0.125, 30.0, slopes, bounds, bounds)
launch.tangent(at, at, scores), launch.hessian_product(at, at, scores, True)
"""
    large = [used for used in shared_memory(calls, size, capability) if used > 1024]
    assert len(large) == 3 and max(large) <= kib << 10
