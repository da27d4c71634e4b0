"""Prefill and decoding on the GPU's kernels."""

import pytest
import torch
from torch.testing import assert_close

import parallel
import zoo
from layers._attention import decoding, ops
from tests.forked import Job
from tests.zoo.test_generate_rows import make, prompts_of
from zoo._generation import session
from zoo._generation.sampling import Sampling


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["windows", "masked", "biased", "latent"])
def test_the_gpus_kernels_read_short_prompts_together_and_the_cache(kind, monkeypatch):
    """Without a GPU, in Triton's interpreter."""
    monkeypatch.setattr(session, "_CHUNK", 16)
    (model, params), prompts = make(kind), prompts_of(7, 37, 3)
    options = {"return_logprobs": True, "compile": False}
    rows, logprobs = zoo.generate(model, params, prompts, 2, **options)
    monkeypatch.setitem(ops._BACK_ENDS, "cpu", "triton_kernels")
    monkeypatch.setattr(decoding, "takes_kernel", lambda q: True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    got = zoo.generate(model, {name: x.to(device, torch.float32) for name, x in params.items()}, prompts, 2, **options)
    assert_close(got, (rows, logprobs), rtol=1e-4, atol=1e-4, check_dtype=False)


def through_the_decoding_kernel(ranks, kind, compile):
    (model, params), prompts = make(kind), prompts_of(7, 1, 12, 3)
    options = {"return_logprobs": True, "stop": range(5), "compile": False}
    want = zoo.generate(model, params, prompts, 4, **options)
    decoding.takes_kernel, params = lambda q: True, {name: x.float() for name, x in params.items()}
    options |= {"compile": compile, "mesh": parallel.Mesh(device="cpu", timeout=100, seq=ranks)}
    limit = 2 * session.Session(model, params, False, mesh=options["mesh"]).pools.bytes_of_row(128)
    got = zoo.generate(model, params, prompts, 4, cache_bytes=limit, **options)
    assert_close(got, want, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.parametrize(("ranks", "kind", "compile"), [(1, "latent", True), (2, "windows", False)])
def test_the_decoding_kernel_serves_refilled_rows_under_inductor_and_on_a_mesh(ranks, kind, compile):
    Job(through_the_decoding_kernel, ranks, kind, compile, world=ranks).finish()


@pytest.mark.parametrize("vocabulary", [1, 512, 513, 50_257])
def test_greedy_takes_the_first_of_the_largest_logits_or_a_nan(vocabulary):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    logits = torch.randint(-300, 0, (5, vocabulary), generator=torch.Generator().manual_seed(0)).float()
    logits[0], logits[1, -1], logits[2:4, 0], logits[3, -1] = -torch.inf, 0, torch.inf, torch.nan
    assert_close(Sampling().choose(logits.to(device), torch.empty(5, 0)).cpu(), logits.argmax(-1))
