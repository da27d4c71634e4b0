"""Prompts that are read as the documents of one row, against each prompt alone."""

import random

import pytest
from torch.testing import assert_close

import layers
import zoo
from tests.zoo.small import small_model
from tests.zoo.test_generate_rows import KINDS, checked, chunks, prompts_of  # noqa: F401 (a fixture)
from zoo._generation import passes, session

DYNAMIC = layers.Rope(scaling="dynamic", factor=4.0, original_length=8)
CONFIGS = {name: changes for name, changes in KINDS.items() if isinstance(changes, dict)} | {
    "dynamic": {"rope": DYNAMIC, "windows": (1, 2)},
    "learned": {"learned_positions": True, "rope": None, "max_length": 50},
    "experts": {"experts": 3},
}


@pytest.mark.parametrize("rows", [None, 4])
@pytest.mark.parametrize("kind", CONFIGS)
def test_each_prompt_gives_what_it_would_alone_and_no_other_token_is_read(kind, rows, chunks, monkeypatch):  # noqa: F811
    monkeypatch.setattr(session, "_CHUNK", 64)
    (model, params), prompts = small_model(**CONFIGS[kind]), prompts_of(1, 44, 3, 12, 33, 2, 4, 7, 20)
    limit = rows and rows * session.Session(model, params, False).pools.bytes_of_row(128)
    options = {"stop": range(6), "repetition_penalty": 1.3, "return_logprobs": True, "compile": False}
    given = [prompts[1], *prompts]
    got = zoo.generate(model, params, given, 4, cache_bytes=limit, **options)
    assert sum(count * size for count, size in chunks) == sum(map(len, prompts))
    assert rows or chunks == [(1, 64), (1, 62)]
    alone = [zoo.generate(model, params, [prompt], 4, **options) for prompt in given]
    assert_close(got, tuple([each[n][0] for each in alone] for n in (0, 1)))


def test_rows_that_outgrow_longropes_context_together_are_read_again_together(chunks):  # noqa: F811
    checked(*small_model(**KINDS["longrope"]), prompts_of(29, 5, 29), 4)
    assert chunks == [(1, 63), (1, 62)]


def test_an_adapters_prompts_are_packed_and_a_patchs_are_not(chunks):  # noqa: F811
    model, params = small_model()
    checked(zoo.patch(model, {"blocks.0": lambda x, context: x * 2}), params, prompts_of(5, 2), 2)
    model, params = zoo.lora.add(model, params, rank=2)
    checked(model, {name: x + 0.1 for name, x in params.items()}, prompts_of(5, 2), 2)
    assert chunks == [(2, 5), (1, 7)]


@pytest.mark.parametrize(
    "options",
    [{"mask": layers.chunked(3)}, {"score_mod": lambda score, b, h, i, j: score * (j % 3)}],
    ids=["mask", "score_mod"],
)
def test_attention_that_counts_places_in_the_row_is_not_packed(options, chunks, monkeypatch):  # noqa: F811
    monkeypatch.setattr(layers.SelfAttention, "_mix", lambda _, q, k, v, context: context.attend(q, k, v, **options))
    checked(*small_model(), prompts_of(5, 4), 2)
    assert chunks == [(2, 5)]


@pytest.mark.parametrize(("count", "shortest", "longest"), [(64, 260, 400), (64, 8, 2048), (1000, 8, 8192)])
def test_packing_takes_the_fewest_passes(count, shortest, longest):
    draw = random.Random(0).random
    lengths = {row: round(shortest * (longest / shortest) ** draw()) for row in range(count)}
    groups = passes.packs(lengths, 8192)
    assert sorted(row for group in groups for row in group) == list(lengths)
    assert max(sum(map(lengths.get, group)) for group in groups) <= 8192
    assert len(groups) == -(-sum(lengths.values()) // 8192)
