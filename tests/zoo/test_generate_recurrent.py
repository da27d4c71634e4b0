"""Decoding a user's module of recurrent mixers."""

import pytest
import torch
from torch.testing import assert_close

import layers
import zoo
from tests.layers.test_recurrent import DIM, Operations, context_of, delta_net, mamba2, weights
from tests.parallel.test_recurrent_sharded import Hybrid
from tests.zoo.small import watch_logits
from zoo._generation.context import CachedContext, with_cache


@pytest.mark.parametrize("compile", [False, "trace"])
def test_decoding_equals_the_full_forward(compile, monkeypatch):
    seen = watch_logits(monkeypatch)
    model, prompts = zoo.Model(Hybrid()), [[3, 1, 4, 1, 5, 8, 2, 6, 5], [7], [2, 6]]
    params = model.init(dtype=torch.float64)
    rows = zoo.generate(model, params, prompts, 6, temperature=3.0, compile=compile)
    for row, logits in zip(rows, torch.stack(seen, 1), strict=True):
        assert_close(logits, model(params, row)[-7:-1])


@pytest.mark.parametrize("make", [mamba2, delta_net])
def test_the_cache_has_one_size_and_a_step_is_cheap(make):
    mixer, docs = make(), torch.zeros(1, 12, dtype=torch.int64)
    p, x = weights(mixer), torch.randn(1, 12, DIM, dtype=torch.float64)
    whole, cache, start = layers.apply(mixer, p, x, context_of(docs)), None, 0
    for end in (9, 10, 11, 12):
        context = CachedContext.of(docs[:, start:end], torch.tensor([start]) if start else None, torch.float64)
        with Operations() as log:
            y, cache = with_cache(layers.apply, (mixer, p, x[:, start:end], context), {}, cache)
        assert_close(y, whole[:, start:end])
        assert [entry.untyped_storage().nbytes() // 8 for entry in cache] == [3 * 32, 4 * 3 * 5]
        assert any(name == "bmm" for name, *_ in log.seen) == (end - start > 1)
        start = end
