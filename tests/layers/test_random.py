"""Random numbers from a seed, against Random123's known answers, Triton's Philox and the distributions themselves."""

import pytest
import torch
from scipy import stats
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import layers
import parallel
from layers import random
from layers._core import normal_rows
from layers._random import ops
from tests.compiling import launched

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SEEDS = torch.tensor([0, 1, -1, 2**63 - 1, -(2**63), 0x299F31D0A4093822])


def joined(low, high):
    return (high << 32 | low) - (high >> 31 << 64)


@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [
        ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_the_known_answers_of_philox(counter, key, answer):
    counter, key, answer = ([int(word, 16) for word in text.split()] for text in (counter, key, answer))
    words = ops.philox(torch.tensor(joined(*key)), torch.tensor(joined(*counter[:2])), joined(*counter[2:]), 4)
    assert (words.long() & 0xFFFFFFFF).tolist() == answer


def test_what_a_seed_gives_never_changes():
    """Runs with dropout or noise resume by it."""
    assert (random.uniform(0, 2, dtype=torch.float64) * 2**32).tolist() == [0x6627E8D5, 0xE169C58D]
    assert [int(random.fold_in(7, 3)), int(random.split(7)[1])] == [8737455922157495799, 4176973160120551570]
    assert_close(random.normal(0, 2), torch.tensor([0.991138, -0.924663]))


@pytest.mark.parametrize(("count", "below"), [(2, None), (259, None), (37, 3 << 30), (8, 1 << 32), (0, None)])
def test_the_gpus_kernel_gives_the_same_words(count, below):
    from layers._random.triton_philox import fill_

    first = torch.tensor([0, 2**32 - 2, -3, 5, 2**63 - 1, 9])
    want = ops.philox(SEEDS, first, 1, count, below)
    got = fill_(torch.empty_like(want, device=DEVICE), SEEDS.to(DEVICE), first.to(DEVICE), 1, below)
    assert torch.equal(got.cpu(), want)


COMPILE = """
from layers._random.triton_philox import fill_

seeds = torch.zeros(3, dtype=torch.int64)
for count, below in (64, None), (1, None), (64, 3 << 30), (5, 1 << 32):
    fill_(torch.empty(3, count, dtype=torch.bool if below else torch.int32), seeds, seeds, 1, below)
"""


@pytest.mark.slow
def test_the_kernel_compiles_for_hopper():
    assert launched(COMPILE, shown="kernel.name") == ["_philox"] * 4


def test_the_distributions():
    normal, uniform = random.normal(3, 200_001), random.uniform(3, (100, 1000)).flatten()
    assert stats.kstest(normal, "norm").pvalue > 0.01 and stats.kstest(uniform, "uniform").pvalue > 0.01
    pairs = normal[:-1].view(-1, 2).T
    assert torch.corrcoef(torch.cat([pairs, pairs**2])).triu(1).abs().max() < 0.012
    assert stats.binomtest(int(random.bernoulli(4, 0.3, 100_000).sum()), 100_000, 0.3).pvalue > 0.01
    assert random.bernoulli(4, 1, 999).all() and not random.bernoulli(4, 0, 999).any()
    assert torch.equal(random.bernoulli(4, torch.tensor(0.25), 999), random.bernoulli(4, 0.25, 999))
    for dtype in torch.bfloat16, torch.float16:
        assert 0.99 < random.uniform(5, 50_000, dtype=dtype).max() < 1
    assert_close(random.normal(3, 999, dtype=torch.float64).float(), normal[:999], atol=1e-4, rtol=0)
    new = torch.cat([random.split(SEEDS, 50), random.fold_in(SEEDS[:, None], torch.arange(-25, 25))])
    assert new.unique().numel() == 600
    whole = normal_rows(SEEDS[1], 0, (400, 3, 7), torch.float32)
    assert torch.equal(whole[150:], normal_rows(SEEDS[1], 150, (250, 3, 7), torch.float32))
    assert stats.kstest(whole.flatten(), "norm").pvalue > 0.01 and whole.unique().numel() > 8390


def draws(seed, x):
    a, b = random.split(random.fold_in(seed, 3))
    exact = [a, random.uniform(a, (3, 5)), random.bernoulli(b, 0.4, 7), layers.dropout(x, 0.25, b)]
    return exact, random.normal(b, (3, 3))


@pytest.mark.parametrize("how", ["trace", "inductor", "dynamo"])
@pytest.mark.quick("trace")
def test_the_same_draws_compiled_mapped_and_on_any_device(how):
    x, mapped = torch.randn(4, 9), vmap(draws, (0, None))
    f = (
        torch.compile(mapped, fullgraph=True)
        if how == "dynamo"
        else parallel.jit(mapped, compile=how != "trace" or how)
    )
    exact, normal = f(SEEDS.to(DEVICE), x.to(DEVICE))
    for n, seed in enumerate(SEEDS.tolist()):
        assert_close([y[n].cpu() for y in exact], draws(seed, x)[0], rtol=0, atol=0)
        assert_close(normal[n].cpu(), draws(seed, x)[1])
    assert torch.equal(random.uniform(SEEDS, 5), vmap(lambda seed: random.uniform(seed, 5))(SEEDS))
    table = vmap(vmap(random.fold_in, (None, 0)), (0, None))(SEEDS, torch.arange(3, dtype=torch.int32))
    assert torch.equal(table, random.fold_in(SEEDS[:, None], torch.arange(3)))


def test_dropout_and_its_derivatives_under_remat_and_scan():
    x, seed = torch.randn(50, 40, dtype=torch.float64), torch.tensor(9)
    factor = random.bernoulli(seed, 0.8, x.shape).double() / 0.8
    f = layers.remat(lambda x: layers.dropout(x, 0.2, seed).sin().sum())
    for g in grad(f), parallel.jit(grad(f), compile="trace"):
        assert_close(g(x), factor * (x * factor).cos())
    assert_close(jvp(grad(f), (x,), (x,))[1], -x * factor**2 * (x * factor).sin())

    def scanned(x):
        return layers.scan(lambda x, seed: (layers.dropout(x, 0.2, seed), None), x, SEEDS[:2])[0].sum()

    both = random.bernoulli(SEEDS[:2], 0.8, x.shape).all(0).double() / 0.64
    assert_close(parallel.jit(grad(scanned), compile="trace")(x), both)
    assert layers.dropout(x, 0, seed) is x and layers.dropout(x.bfloat16(), 0.1, 0).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random.normal(0.5), "int64 tensor"),
        (lambda: random.normal(torch.Generator()), "int64 tensor"),
        (lambda: random.fold_in(0, torch.ones(2)), "n must be"),
        (lambda: random.split(2**63), "fits one"),
        (lambda: random.uniform(0, (2, -1)), "0 or more"),
        (lambda: random.uniform(0, 2, dtype=torch.int32), "floating"),
        (lambda: random.bernoulli(0, 1.5), "from 0 to 1"),
        (lambda: layers.dropout(torch.ones(3), 1.0, 0), "less than 1"),
        (lambda: layers.dropout(torch.ones(3), 0.5, SEEDS), "first dimensions"),
        (lambda: parallel.jit(lambda: torch.rand(2, generator=torch.Generator()), compile="trace")(), "layers.random"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()
