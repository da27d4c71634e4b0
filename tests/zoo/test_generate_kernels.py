"""Prefill on the GPU's attention kernels."""

import pytest
import torch
from torch.testing import assert_close

import zoo
from layers._attention import ops
from tests.zoo.test_generate_rows import make, prompts_of
from zoo._generation import session


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["windows", "masked", "latent"])
def test_the_gpus_kernels_read_padded_rows_and_the_cache(kind, monkeypatch):
    """Without a GPU, in Triton's interpreter."""
    monkeypatch.setattr(session, "_CHUNK", 16)
    (model, params), prompts = make(kind), prompts_of(7, 37, 3)
    options = {"return_logprobs": True, "compile": False}
    rows, logprobs = zoo.generate(model, params, prompts, 2, **options)
    monkeypatch.setitem(ops._BACK_ENDS, "cpu", "triton_kernels")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    got = zoo.generate(model, {name: x.to(device, torch.float32) for name, x in params.items()}, prompts, 2, **options)
    assert_close(got, (rows, logprobs), rtol=1e-4, atol=1e-4, check_dtype=False)
