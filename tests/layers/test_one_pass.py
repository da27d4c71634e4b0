"""Attention's backward pass in Gluon, against dense float64. Gluon has no interpreter, so a CPU can only compile it."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

import triton

from layers._attention import cuda, one_pass, triton_kernels
from layers._attention.one_pass import launch
from layers._hopper import GLUON_VERSIONS
from tests.layers.test_kernels import MASKS, arange, assert_close, causal, check, documents, inputs, intervals, randn

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
needs_hopper = pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")
BACK_END = SimpleNamespace(forward=triton_kernels.forward, backward=one_pass.backward)

COMPILE = """
import types, torch, triton
from layers._attention.one_pass import backward
from layers._attention.scores import Scores
from layers._gated import kernels

target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
triton.runtime.driver.set_active(types.SimpleNamespace(
    get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
))
run = triton.JITFunction.run
triton.JITFunction.run = lambda *args, warmup, **options: print(run(*args, warmup=True, **options).metadata.shared)
x, bounds = torch.empty(1, 256, 2, 64, dtype=torch.bfloat16), torch.empty(1, 256, dtype=torch.int32)
backward(x, x, x, x, torch.empty(1, 2, 256), x, None, Scores(bounds, bounds, 0.125))
kernels.programs_on, w = lambda device: 132, x.new_empty(256, 256)
kernels.forward_(*[w] * 5), kernels.backward_(*[w] * 6)
"""


@pytest.mark.skipif(not triton.__version__.startswith(GLUON_VERSIONS), reason="they are not used with this Triton")
def test_the_kernels_in_gluon_compile_for_hopper_and_fit_its_shared_memory():
    env = os.environ | {"TRITON_INTERPRET": "0"}
    sizes = subprocess.check_output([sys.executable, "-c", COMPILE], env=env, text=True, timeout=300).split()
    large = [size for size in map(int, sizes) if size > 100 << 10]
    assert len(large) == 3 and max(large) <= 227 << 10


MORE_MASKS = {
    "long documents": lambda: (3000, documents(700, 1, 1290, -200, 809)),
    "long window": lambda: (2100, ((arange(2100) - 600).clamp(min=0), arange(2100) + 1)),
    "more runs than walks": lambda: (200, (0, ([200] * 128 + [0] * 128) * 40)),
}


@needs_hopper
@pytest.mark.parametrize("name", MASKS | MORE_MASKS)
def test_intervals(name):
    S, (lo, hi) = (MASKS | MORE_MASKS)[name]()
    scores = intervals(lo, hi, scale=0.125)
    qkv = inputs(scores.lo.shape[1], S, batch=2, heads=6, key_heads=2, size=64, dtype=torch.bfloat16)
    check(*qkv, scores, backend=BACK_END)


@needs_hopper
def test_float16_strided_inputs_and_a_gradient_through_the_log_sum_exp():
    q = randn(2, 2, 400, 64, dtype=torch.float16).transpose(1, 2)
    k = randn(1, 400, 2, 65, dtype=torch.float16)[..., 1:].expand(2, -1, -1, -1)
    v = randn(2, 400, 3, 128, dtype=torch.float16)[:, :, 1:, 64:]
    scores = intervals(*map(torch.stack, zip(documents(300, 100), documents(5, 295, -100), strict=True)), scale=0.125)
    check(q, k, v, scores, dout=randn(1, dtype=torch.float16).expand(q.shape), with_dlse=True, backend=BACK_END)


@needs_hopper
def test_blocks_of_one_softmax_in_many_programs_agree_with_the_other_kernels():
    """A race would show here. The second half of the keys is one block of a ring."""
    q, k, v = inputs(8192, 8192, batch=2, heads=32, key_heads=8, size=64, dtype=torch.bfloat16)
    whole, dout = intervals(*documents(5000, 92, 3000, -100), scale=0.125), randn(*q.shape, dtype=q.dtype)
    out, lse = triton_kernels.forward(q, k, v, whole)
    part = replace(whole, lo=(whole.lo - 4096).clamp(min=0), hi=(whole.hi - 4096).clamp(min=0))
    for first, scores in [(0, whole), (4096, part)] * 5:
        arguments = q, k[:, first:], v[:, first:], out, lse, dout, None, scores
        for got, want in zip(one_pass.backward(*arguments), triton_kernels.backward(*arguments), strict=True):
            assert_close(got, want, torch.float16, "only the order of the sums differs")


@needs_hopper
def test_it_is_used_unless_results_must_repeat(monkeypatch):
    monkeypatch.setattr(launch, "_FEWEST_SCORES", 0)
    qkv = inputs(300, 300, size=64, dtype=torch.bfloat16)
    with monkeypatch.context() as patch:
        patch.setattr(triton_kernels, "backward", None)
        check(*qkv, causal(300), backend=cuda)
    torch.use_deterministic_algorithms(True)
    try:
        assert not one_pass.supports(*qkv[:2], causal(300))
    finally:
        torch.use_deterministic_algorithms(False)
