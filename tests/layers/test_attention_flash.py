"""FlashAttention-4 as a back end, against dense float64. Without it or a Hopper GPU, a stand-in checks our side."""

import contextlib
import functools
import sys
import types

import pytest
import torch

pytest.importorskip("triton")

import layers
import parallel
from layers._attention import cuda, flash, hopper, ops, triton_kernels
from layers._attention.scores import Dense
from layers._kernels import hopper as devices
from tests.layers.test_kernels import DEVICE, assert_close, check, dense_scores, inputs, intervals, randn, reference

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
T = 1100


def weights_of(q, k, scale, is_causal, lse=None):
    scores = torch.einsum("bthd,bshd->bhts", q.float(), k.float()) * scale
    if is_causal:  # as in FlashAttention, the last query sees the last key
        scores += torch.full_like(scores[0, 0], -torch.inf).triu(1 + k.shape[1] - q.shape[1])
    lse = scores.logsumexp(-1) if lse is None else lse
    return (scores - lse[..., None]).exp(), lse


def dense_forward(q, k, v, *, softmax_scale, causal, return_lse):
    weights, lse = weights_of(q, k, softmax_scale, causal)
    return torch.einsum("bhts,bshd->bthd", weights, v.float()).to(q.dtype).contiguous(), lse, None


def dense_backward(q, k, v, out, dout, lse, softmax_scale, causal):
    weights, dout = weights_of(q, k, softmax_scale, causal, lse)[0], dout.float()
    dscores = weights * (torch.einsum("bthd,bshd->bhts", dout, v.float()) - (dout * out).sum(-1).mT[..., None])
    dq = torch.einsum("bhts,bshd->bthd", dscores, k.float()) * softmax_scale
    dk = torch.einsum("bhts,bthd->bshd", dscores, q.float()) * softmax_scale
    return [x.to(q.dtype) for x in (dq, dk, torch.einsum("bhts,bthd->bshd", weights, dout))]


@pytest.fixture
def asked(monkeypatch):
    monkeypatch.setenv("FUNCZOO_FLASH", "1")
    monkeypatch.setattr(devices, "_is_hopper", lambda device: True)
    monkeypatch.setitem(ops._BACK_ENDS, "cpu", "cuda")


@pytest.fixture(params=["stand-in", "real"])
def alone(request, asked, monkeypatch):
    """With no other kernel to fall back on."""
    if request.param == "stand-in":
        stand_in = types.SimpleNamespace(_flash_attn_fwd=dense_forward, _flash_attn_bwd=dense_backward)
        monkeypatch.setattr(flash, "_interface", lambda: stand_in)
    elif not HOPPER:
        pytest.skip("needs a Hopper GPU")
    else:
        pytest.importorskip("flash_attn.cute")
    for module in hopper, triton_kernels:
        monkeypatch.setattr(module, "forward", None)
        monkeypatch.setattr(module, "backward", None)


def operands(length=T, **options):
    return inputs(length, length, **{"key_heads": 2, "size": 192, "value_size": 128, "dtype": torch.bfloat16} | options)


@pytest.mark.parametrize("dense", [Dense(0, T, True), Dense(70, T, False), Dense(0, 1030, False)], ids=str)
def test_dense_blocks_with_any_strides(dense, alone):
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in operands(batch=2))
    check(q, k, v, dense_scores(dense, T), dout=randn(2, 2, T, 128, dtype=q.dtype).transpose(1, 2), backend=cuda)


def test_a_ring_gives_it_the_log_sum_exp_of_all_blocks(alone, monkeypatch):
    monkeypatch.setattr(cuda, "_SHORTEST_PLANNED", 1)
    mesh, qkv, dout = parallel.Mesh.simulated(seq=2), operands(256), randn(1, 256, 2, 128, dtype=torch.bfloat16)
    ring = functools.partial(parallel.sharded_attention, mesh=mesh, strategy="ring", scale=0.125)
    (out, pull_back), everything = torch.func.vjp(ring, *qkv), intervals(0, [256] * 256, scale=0.125)
    exact, exactly = torch.func.vjp(lambda *x: reference(*x, everything)[0], *(x.double() for x in qkv))
    for name, got, want in zip("oqkv", (out, *pull_back(dout)), (exact, *exactly(dout.double())), strict=True):
        assert_close(got.contiguous(), want, torch.bfloat16, name)


def flagged(segments):
    """The mask that `Context` makes on a GPU, where it notes on the host whether a row is one document."""
    kind, static, data, parts = layers.documents(segments.to(DEVICE))._node
    return layers.causal() & layers.Mask((kind, static, (*data, (segments == 0).all(-1)), parts))


@pytest.mark.parametrize(
    ("setting", "shape", "options", "kernel"),
    [
        ("1", {}, {}, "flash"),
        ("0", {}, {}, "ours"),
        ("", {}, {}, "ours"),
        ("1", {"key_heads": 1}, {}, "ours"),
        ("1", {"value_size": 192}, {}, "ours"),
        ("1", {"dtype": torch.float32}, {}, "ours"),
        ("1", {}, {"softcap": 30.0}, "ours"),
        ("1", {}, {"mask": layers.sliding_window(512)}, "ours"),
        ("1", {}, {"mask": flagged(torch.arange(T)[None] // T)}, "flash"),
        ("1", {}, {"mask": flagged(torch.arange(T)[None] // 600)}, "ours"),
    ],
)
def test_which_calls_it_takes(setting, shape, options, kernel, asked, monkeypatch):
    monkeypatch.setenv("FUNCZOO_FLASH", setting)
    ran = []
    for name, module in ("flash", flash), ("ours", hopper), ("ours", triton_kernels):
        monkeypatch.setattr(
            module, "forward", lambda q, k, v, *_, name=name: ran.append(name) or (q[..., : v.shape[3]], q[..., 0].mT)
        )
    layers.attention(*operands(**shape), **{"mask": layers.causal()} | options)
    assert ran == [kernel]


def test_a_missing_package_and_a_bad_setting_are_named(asked, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn.cute", None)
    with pytest.raises(ImportError, match=r"pip install 'funczoo\[flash\]'"):
        layers.attention(*operands(), layers.causal())
    monkeypatch.setenv("FUNCZOO_FLASH", "yes")
    with pytest.raises(ValueError, match="must be 0 or 1, got 'yes'"):
        layers.attention(*operands(), layers.causal())


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run it")
@pytest.mark.parametrize("is_causal", [True, False])
def test_the_real_one_compiles_for_hopper_with_our_arguments(is_causal, monkeypatch):
    for name, value in (
        ("FLASH_ATTENTION_ARCH", "sm_90a"),
        ("CUTE_DSL_ARCH", "sm_90a"),
        ("FLASH_ATTENTION_NUM_SMS", "132"),
    ):
        monkeypatch.setenv(name, value)
    pytest.importorskip("flash_attn.cute")
    monkeypatch.setattr(torch.cuda, "device_of", lambda x: contextlib.nullcontext())
    with torch._subclasses.FakeTensorMode():
        q, k, v = (torch.empty(2, T, 4, size, dtype=torch.bfloat16, device="cuda") for size in (192, 192, 128))
        out, lse = flash.forward(q, k, v, is_causal, 0.1)
        gradients = flash.backward(q, k, v, out, lse, out, is_causal, 0.1)
    assert [x.shape for x in (out, lse, *gradients)] == [v.shape, (2, 4, T), q.shape, k.shape, v.shape]
    assert out.is_contiguous() and lse.is_contiguous()
