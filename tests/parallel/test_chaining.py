"""A ring's backward kernels share their sums for dq under `jit`, against dense float64.

Gluon has no interpreter. So without a Hopper GPU, torch's operators stand in for the one kernel that is written in it.
"""

import collections
import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch.func import grad, jvp

pytest.importorskip("triton")

from triton.runtime import interpreter

import layers
import parallel
from layers._attention.hopper import launch, one_pass, staging
from layers._core import branches
from layers._kernels import hopper as devices
from parallel import Mesh
from tests import reference
from tests.layers.test_attention_hopper import deterministic
from tests.ranks import run_ranks

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
DEVICE, DTYPE = ("cuda", torch.bfloat16) if HOPPER else ("cpu", torch.float16)
pytestmark = pytest.mark.skipif(torch.cuda.is_available() and not HOPPER, reason="needs Hopper, or the interpreter")


def one_pass_in_torch(Sums, Q, K, V, DOut, Offsets, _notes, Spans, dk, dv, _walks, scale, *rest, **_):
    """It reads and writes what `staging.py` describes."""
    (_, B, T, S, H, _, group, splits, C), tile = rest, rest[-1].queries
    q, dout = Q.base.float(), DOut.base.float()
    k, v = (x.base.float().repeat_interleave(group * splits, 1) for x in (K, V))
    offsets = Offsets.base.float().view(B, H, -1, 2, 8)[:, :, :T].sum(-1)
    lo, count = Spans.base.view(B, -1, 2, tile).movedim(2, 0).flatten(2)[:, :, None, :T, None]
    keys = torch.arange(S)
    p = torch.where((keys >= lo) & (keys < lo + count), ((q @ k.mT + offsets[..., :1]) * scale).exp(), 0)
    ds = p * (dout @ v.mT + offsets[..., 1:])
    for home, x in (dk, ds.mT @ q * scale), (dv, p.mT @ dout):
        home[:B] = x.unflatten(1, (-1, group)).sum(2).transpose(1, 2)
    dq = torch.nn.functional.pad(ds @ k, (0, 0, 0, -T % tile)).unflatten(2, (-1, tile))
    halves = torch.stack(dq.split(64, 3 if C.queries == 128 else 4), 3)
    Sums.base.view(-1).add_(halves.reshape(-1, 4, 2, 8, 8, 4, 2).permute(0, 1, 4, 3, 5, 2, 6).flatten())


class Spy:
    def __init__(self, run):
        self.run, self.launches = run, 0

    def __getitem__(self, grid):
        self.launches += 1
        return self.run(grid)


@contextlib.contextmanager
def counting():
    """Gives the kernels `gradients` and `finish`, which small blocks now take too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "_FEWEST_SCORES", 0)
        patch.setattr(launch, "NARROW", 0)
        if not HOPPER:
            for module in devices, layers._attention.api:
                patch.setattr(module, "runs_gluon", lambda x: True)
            # The interpreter turns a mask of one value into integers, which it then refuses.
            store = interpreter.InterpreterBuilder.create_masked_store
            patch.setattr(
                interpreter.InterpreterBuilder,
                "create_masked_store",
                lambda self, at, x, mask, *rest: store(self, at, x, SimpleNamespace(data=mask.data != 0), *rest),
            )
            patch.setattr(launch, "programs_on", lambda device: 1)
            patch.setattr(one_pass, "gradients", collections.defaultdict(lambda: one_pass_in_torch))
        spies = Spy(one_pass.gradients.__getitem__), Spy(staging.finish.__getitem__)
        patch.setattr(one_pass, "gradients", spies[0])
        patch.setattr(staging, "finish", spies[1])
        yield spies


def documents(T):
    """In the second row, the last tokens are padding."""
    docs = torch.stack([reference.segments(T // 2, 3, T - T // 2 - 3), reference.segments(7, T - 27, -20)])
    return layers.causal() & layers.documents(docs.to(DEVICE)), reference.causal(T) & reference.documents(docs)


def forks(T):
    """Two intervals for each query."""
    at = torch.arange(T)
    ids = torch.stack([(at - T // 2) // 30, (at - 31) // (T // 3)]).clamp(min=-1)
    seen = (at[:, None] >= at) & ((ids[:, None] < 0) | (ids[:, None] == ids[..., None]))
    return branches((ids * 0).to(DEVICE), ids.to(DEVICE)), seen[:, None]


def check(mesh, T, size, mask=documents, transform=lambda f: f, compile="trace", lse=False):
    """Returns a function that checks the same executable again."""
    (mask, seen), inputs = mask(T), [torch.randn(2, T, heads, size).to(DTYPE) for heads in (4, 1, 1, 4)]

    def gradient(attend):
        def loss(q, k, v, dout):
            out, total = attend(q, k, v, return_lse=True)
            return (out * dout).sum() + (total.clamp(min=-9).sin().sum() if lse else 0)

        return transform(grad(loss, (0, 1, 2)))

    exact = gradient(lambda *qkv, **more: reference.attention(*qkv, seen, **more))(*(x.double() for x in inputs))
    ring = gradient(lambda *qkv, **more: parallel.sharded_attention(*qkv, mask, mesh=mesh, strategy="ring", **more))
    run = parallel.jit(ring, compile=compile)

    def again():
        for got, want in zip(run(*(x.to(DEVICE) for x in inputs)), exact, strict=True):
            assert got.dtype == DTYPE and (got.cpu() - want).norm() < torch.finfo(DTYPE).eps * 1.5 * want.norm()

    again()
    return again


@pytest.mark.quick("3-forks-64-True")
@pytest.mark.parametrize(
    ("ranks", "mask", "size", "lse"),
    [(3, forks, 64, True), (6, documents, 128, False)],
)
def test_the_calls_share_one_sum_unless_results_must_repeat(ranks, mask, size, lse):
    with counting() as (gradients, finish):
        again = check(Mesh.simulated(seq=ranks), ranks * (600 if HOPPER else 30), size, mask, lse=lse)
        gradients.launches = finish.launches = 0
        again()
        assert (gradients.launches, finish.launches) == (3 if mask is documents else 4, 1)
        with deterministic():
            again()
        assert finish.launches == 1


@pytest.mark.slow
@pytest.mark.skipif(HOPPER, reason="the graphs are the same on a CPU")
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda q, *rest: torch.vmap(lambda q: f(q, *rest))(torch.stack([q, -q])),
        lambda f: lambda *xs: sum(jvp(f, xs, xs), ()),
        lambda f: grad(lambda *xs: (f(*xs)[0] * xs[0].detach()).sum(), (0, 1, 2)),
    ],
    ids=["vmap", "jvp", "grad"],
)
def test_transforms_of_the_gradient(transform):
    with counting():
        check(Mesh.simulated(seq=3), 90, 64, transform=transform)


def on_real_ranks():
    with counting() as (gradients, finish):
        again = check(Mesh(seq=2, timeout=120), 1200 if HOPPER else 140, 128, compile=True)
        gradients.launches = finish.launches = 0
        again()
        assert (gradients.launches, finish.launches) == (2, 1)


@pytest.mark.slow
def test_on_real_ranks_with_inductor():
    run_ranks(on_real_ranks, 2, timeout=300, gpu=HOPPER, connected=False)
