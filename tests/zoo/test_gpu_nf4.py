"""NF4 on bitsandbytes' GPU kernels, against the CPU."""

import pytest
import torch

import zoo
from layers._core import nf4
from tests.zoo.test_nf4 import BATCH, rounded, small, stepped


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("changes", [{}, {"experts": 3, "active_experts": 3}], ids=["dense", "experts"])
def test_on_a_gpu(changes):
    weight = torch.randn(300, 512)
    got = nf4.as_dense(nf4.quantize(weight.cuda()), 512, torch.float32).cpu()
    assert (got != rounded(weight)).float().mean() < 1e-4  # a weight midway between two levels may go either way

    model, dense, lean, adapters = small(dim=64, head_dim=16, mlp_dim=128, init_std=0.05, **changes)
    there = {
        name: x.to("cuda", torch.float32 if x.is_floating_point() else x.dtype) for name, x in (lean | adapters).items()
    }
    want = stepped(model, dense | adapters, compile=False)
    for name, x in stepped(model, there).items():
        assert (x.cpu() - want[name]).norm() < 0.05 * (adapters[name] - want[name]).norm()
    prompts = BATCH.tokens[:, :4]
    assert zoo.generate(model, there, prompts, 8).equal(
        zoo.generate(model, dense | adapters, prompts, 8, compile=False)
    )
