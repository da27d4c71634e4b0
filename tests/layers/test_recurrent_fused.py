"""The mixers on their kernels: under transforms, on meshes and in decoding.

On a CPU most cases put a loop in float64 in the kernels' place, which checks all that is around them exactly.
"""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

pytest.importorskip("triton")

import layers
import parallel
import zoo
from layers._core import KERNELS
from layers._recurrent import conv, fused, triton_kernels
from parallel import Mesh
from tests.layers import recurrence
from tests.layers.interpreter import teach_bfloat16
from tests.layers.test_recurrent import (
    DIM,
    TRANSFORMS,
    Operations,
    by_token,
    check,
    context_of,
    each_mixer,
    weights,
)
from tests.parallel.test_recurrent_sharded import Hybrid, check_hybrid
from tests.reference import segments
from zoo._generation.context import CachedContext, with_cache

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


@pytest.fixture
def loop(monkeypatch):
    calls = []
    monkeypatch.setattr(fused, "_has_kernels", lambda *_: True)
    monkeypatch.setattr(triton_kernels, "forward", lambda *args: calls.append(1) or recurrence.forward(*args))
    monkeypatch.setattr(triton_kernels, "backward", recurrence.backward)
    yield
    assert calls


@pytest.fixture
def kernels(monkeypatch):
    if not GPU:
        monkeypatch.setattr(fused, "_has_kernels", lambda device, dtype, fits: dtype == torch.bfloat16)
        monkeypatch.setattr(conv, "_has_kernel", lambda x: x.dtype == torch.bfloat16)
        monkeypatch.setattr("layers._recurrent.triton_kernels.conv.CONV_SPAN", 8)
        teach_bfloat16(monkeypatch)


def assert_near(got, wanted):
    got, wanted = (torch.cat([x.flatten().cpu() for x in torch.utils._pytree.tree_leaves(y)]) for y in (got, wanted))
    assert (got - wanted).norm() / wanted.norm() < 4 * torch.finfo(torch.bfloat16).eps


@each_mixer
@pytest.mark.parametrize("mode", ["eager", "remat", "jit"])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.quick("*-eager-delta_net", "jvp of grad-eager-mamba2", "grad-jit-*", "vmap of grad-remat-mamba2")
def test_transforms(loop, make, transform, mode):
    if (transform, mode) == ("backward", "jit"):
        mode = "compile"
    check(make(), torch.stack([segments(8), segments(-1, 2, 5)]), transform, mode)


@each_mixer
def test_vmap_over_documents(loop, make):
    mixer, docs = make(), torch.stack([segments(7), segments(-2, 5), segments(3, 3, -1)])
    p, x = weights(mixer), torch.randn(7, DIM, dtype=torch.float64)
    got = torch.vmap(lambda docs: layers.apply(mixer, p, x, context_of(docs)))(docs)
    assert_close(got, by_token(p, x.expand(3, -1, -1), docs))


@pytest.mark.parametrize(
    ("axes", "layout", "transform"),
    [
        ({"seq": 2}, "zigzag", "grad"),
        ({"seq": 3}, "contiguous", "jvp of grad"),
        ({"seq": 2, "heads": 2}, "balanced", "vmap of grad"),
        ({"seq": 2}, "striped", "grad"),
    ],
    ids=lambda x: x if isinstance(x, str) else "×".join(x),
)
@pytest.mark.quick("*-zigzag-*")
def test_meshes(loop, axes, layout, transform):
    check_hybrid(Mesh.simulated(**axes), "ring", layout, 14, transform=transform, kinds=("mamba2", "delta_net"))


@each_mixer
def test_decoding_goes_on_from_the_kernels_state(loop, make):
    mixer, docs = make(), torch.zeros(1, 12, dtype=torch.int64)
    p, x = weights(mixer), torch.randn(1, 12, DIM, dtype=torch.float64)
    whole, cache, start = by_token(p, x, docs), None, 0
    for end in (10, 11, 12):
        context = CachedContext.of(docs[:, start:end], torch.tensor([start]) if start else None, torch.float64)
        y, cache = with_cache(layers.apply, (mixer, p, x[:, start:end], context), {}, cache)
        assert_close(y, whole[:, start:end])
        assert all(entry.is_contiguous() for entry in cache)
        start = end


# Narrow heads would magnify rounding in their norms.
WIDER = {
    "mamba2": lambda: layers.Mamba2(32, heads=2, head_dim=32, state_dim=32, std=0.2),
    "delta_net": lambda: layers.GatedDeltaNet(32, heads=2, head_dim=32, key_heads=1, std=0.2),
}


def check_on_kernels(name, transform, wrap=lambda f: f, dtype=torch.bfloat16):
    """`transform(f)(p, x, dy)` against the same on torch's operators in float64, which other tests hold to a loop."""
    mixer, docs = WIDER[name](), segments(-2, *([90, 1, 70] if GPU else [20, 1, 7]), -3)[None]
    p, (x, dy) = layers.init(mixer, dtype=torch.bfloat16), torch.randn(2, *docs.shape, 32).bfloat16()

    def on(device, dtype, wrap):
        placed = docs.to(device)
        f = wrap(transform(lambda p, x: layers.apply(mixer, p, x, context_of(placed))))
        return f({name: w.to(device, dtype) for name, w in p.items()}, x.to(device, dtype), dy.to(device, dtype))

    for got, wanted in zip(on(DEVICE, dtype, wrap), on("cpu", torch.float64, lambda f: f), strict=True):
        assert_near(got, wanted)


def _with_gradients(f):
    def run(p, x, dy):
        y, pull = torch.func.vjp(f, p, x)
        return y, *pull(dy.to(y.dtype))

    return run


@pytest.mark.parametrize("name", WIDER)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.quick("False-delta_net", "True-mamba2")
def test_a_mixer_on_the_real_kernels(kernels, name, autocast):
    def logged(f):
        def run(*arguments):
            with Operations() as log, torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
                results = f(*arguments)
            ours = [op for op, *_ in log.seen if op.startswith(("recur", "pass", "convolve"))]
            assert ours == ["convolve", "recur", "recur_gradients", "convolve_gradients"]
            return results

        return run

    check_on_kernels(name, _with_gradients, logged, torch.float32 if autocast else torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("name", WIDER)
@pytest.mark.parametrize("compile", [True, "trace"])
def test_the_real_kernels_under_jit_and_remat(kernels, name, compile):
    check_on_kernels(name, lambda f: _with_gradients(layers.remat(f)), lambda f: parallel.jit(f, compile=compile))


@pytest.mark.slow
@pytest.mark.parametrize("name", WIDER)
def test_a_tangent_beside_the_real_kernels(kernels, name):
    check_on_kernels(name, lambda f: lambda p, x, dx: torch.func.jvp(lambda x: f(p, x), (x,), (dx,)))


def _second_order(f):
    def run(p, x, dx):
        return torch.func.vjp(torch.func.grad(lambda p, x: (f(p, x) * dx).sum(), 1), p, x)[1](dx)

    return run


CONV_TRANSFORMS = {
    "grad": _with_gradients,
    "vmap": lambda f: lambda p, *xs: torch.vmap(_with_gradients(f), (None, 0, 0))(p, *map(torch.stack, (xs, xs[::-1]))),
    "jvp": lambda f: lambda p, x, dx: torch.func.jvp(f, (p, x), (p, dx)),
    "second order": _second_order,
}


@pytest.mark.parametrize("transform", CONV_TRANSFORMS)
@pytest.mark.parametrize(
    ("channels", "width", "bias", "activation"), [(24, 4, True, "silu"), (520, 3, False, None), (7, 2, True, "silu")]
)
@pytest.mark.quick("24-*-grad", "520-*-grad", "7-*-jvp", "7-*-second order")
def test_the_convolutions_kernel_against_torchs_on_each_document(kernels, channels, width, bias, activation, transform):
    rows = [[127, 1, 2, 130, 41], [301]] if GPU else [[7, 1, 2, 8, 1], [19]]
    docs, module = (
        torch.stack([segments(*row) for row in rows]),
        conv.ShortConv(channels, width, bias=bias, activation=activation),
    )
    p = {name: torch.randn_like(w).bfloat16() for name, w in layers.init(module).items()}
    x, dy = torch.randn(2, *docs.shape, channels + 8).bfloat16()

    def ours(p, x):
        return layers.apply(module, p, x, context_of(docs.to(DEVICE)))

    def torchs(p, x):
        parts = [part.T for row, sizes in zip(x, rows, strict=True) for part in row.split(sizes)]
        ys = [F.conv1d(F.pad(part, (width - 1, 0)), p["weight"], p.get("bias"), groups=channels).T for part in parts]
        return (F.silu if activation else torch.clone)(torch.cat(ys).view_as(x))

    def on(f, device, dtype):
        weights, (a, b) = {n: w.to(device, dtype) for n, w in p.items()}, (y.to(device, dtype) for y in (x, dy))
        return torch.utils._pytree.tree_leaves(CONV_TRANSFORMS[transform](f)(weights, a[..., 8:], b[..., 8:]))

    for got, wanted in zip(on(ours, DEVICE, torch.bfloat16), on(torchs, "cpu", torch.float64), strict=True):
        assert (got.cpu() - wanted).norm() <= torch.finfo(torch.bfloat16).eps * wanted.norm()


class _Wider(Hybrid):
    def __init__(self):
        super().__init__()
        self.embed = layers.Embedding(9, 32, std=0.3)
        self.mixers = torch.nn.ModuleList(make() for make in WIDER.values())


@pytest.mark.slow
def test_the_real_kernels_on_a_mesh(kernels):
    model, tokens = zoo.Model(_Wider(), layout="contiguous"), torch.randint(9, (1, 300 if GPU else 20))
    params = model.init(dtype=torch.bfloat16)

    def gradients(device, dtype, mesh):
        def loss(params):
            return zoo.token_losses(model, params, zoo.Batch.from_tokens(tokens.to(device)), mesh).sum()

        return torch.func.grad(loss)({name: w.to(device, dtype) for name, w in params.items()})

    assert_near(gradients(DEVICE, torch.bfloat16, Mesh.simulated(seq=2)), gradients("cpu", torch.float64, None))


@pytest.mark.parametrize(
    ("dtype", "fits", "capability"), [(torch.float32, True, 9), (torch.bfloat16, False, 9), (torch.float16, True, 7)]
)
def test_a_gpu_that_does_without_the_kernels_warns(dtype, fits, capability, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    with pytest.warns(UserWarning, match="runs on torch's operators here"):
        assert not fused._has_kernels(torch.device("cuda"), dtype, fits)


@pytest.mark.parametrize(("capability", "hip", "runs"), [(8, None, True), (7, None, False), (9, "6.4", False)])
def test_the_convolutions_kernel_runs_only_where_the_recurrences_do(capability, hip, runs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    monkeypatch.setattr(torch.version, "hip", hip)
    x = SimpleNamespace(device=torch.device("cuda"), dtype=torch.bfloat16, numel=lambda: 1)
    assert conv._has_kernel(x) == runs


@needs_gpu
@pytest.mark.parametrize("erases", [True, False])
@pytest.mark.parametrize("gradients", [True, False])
def test_the_estimate_of_scratch_memory(erases, gradients):
    starts = torch.zeros(1, 4096, dtype=torch.bool, device="cuda")
    _, *tensors = recurrence.problem(starts, (16, 32, 128, 128), torch.bfloat16, erases)
    inputs = [x for x in tensors[:6] if x is not None]
    op = (torch.ops.funczoo.recur_gradients if gradients else torch.ops.funczoo.recur).default
    arguments = starts, inputs, *[tensors[6:]] * gradients, erases, True
    torch.cuda.reset_peak_memory_stats()
    results = op(*arguments)
    used = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert results and KERNELS[op](True, *arguments) == pytest.approx(used, rel=0.1)
