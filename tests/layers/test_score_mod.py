"""`score_mod` against dense float64, in which the function runs under `vmap` as FlexAttention runs it."""

import functools
import math

import pytest
import torch
from torch.func import grad, vmap

import layers
import parallel
from tests import reference as ref
from tests.layers.battery import TRANSFORMS, assert_near, check
from tests.layers.test_attention_second_order import shared_memory
from tests.ranks import run_ranks

ROWS, T, HEADS = 2, 21, 4
IDS = torch.stack([ref.segments(15, 1, -5), ref.segments(3, 18)])


def t5(w):
    def score_mod(score, b, h, q, k):
        far = 3 + (torch.log((q - k).float() / 3) / math.log(6.5) * 4).long()
        return score + w[h, torch.where(q - k < 3, q - k, far).clamp(0, 6)]

    return score_mod


def smooth(w):
    def score_mod(score, b, h, q, k):
        x = (score * w[h, 0]).tanh() + (score + w[b, q]).sigmoid() / (2 + w[0, k].cos()) - score.sin().abs()
        x = x + (2 + score**2).log().sqrt() * w[1, 1].exp() + torch.maximum(score, w[h, -1]).erf()
        return (
            x
            + score.relu()
            + score.clamp(min=-1).clamp(max=w[0, 2].abs())
            + score.detach() * w[2, 2]
            + 1.5 ** w[h, q - k]
        )

    return score_mod


# name -> a learned table [HEADS, T] -> score_mod
MODS = {
    "relative": lambda w: lambda score, b, h, q, k: score + w[h, q - k],
    "t5": t5,
    "smooth": smooth,
    "one bucket": lambda w: lambda score, b, h, q, k: score * w[h, (q - k).clamp(max=-T)],
    "no score": lambda w: lambda score, b, h, q, k: w[h, k],
    "fixed": lambda w: lambda score, b, h, q, k: torch.where((q + k) % 3 == 1, -math.inf, score - (q - k) / (h + 2)),
    # Its value and its derivatives are not finite at pairs that the mask hides.
    "singular": lambda w: lambda score, b, h, q, k: (score + w[h, 0]) / (q - k + 1).to(score.dtype).sqrt(),
}


def compare(place, name, transform, mode="eager", attention=layers.attention, queries=T, **options):
    inputs = [torch.randn(ROWS, n, heads, 8, **place) for n, heads in ((queries, HEADS), (T, 2), (T, 2))]
    inputs.append(torch.randn(HEADS, T, **place) / 2)
    ids, seen = IDS.to(place["device"]), ref.causal(queries, T) & ref.documents(IDS, queries)

    def ours(q, k, v, w):
        return attention(q, k, v, layers.causal() & layers.documents(ids), score_mod=MODS[name](w), **options)

    def dense(q, k, v, w):
        return ref.attention(q, k, v, seen, score_mod=MODS[name](w), **options)

    check(ours, dense, inputs, transform, mode)


@pytest.mark.parametrize("name", MODS)
@pytest.mark.quick("cpu-*", "kernels-t5")
def test_gradients(place, name):
    compare(place, name, "grad")


@pytest.mark.parametrize("place", ["cpu"], indirect=True)
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", ["smooth", "singular"])
@pytest.mark.quick("singular-*")
def test_transforms(place, name, transform):
    compare(place, name, transform)


@pytest.mark.parametrize("transform", ["vmap(grad)", "jvp(grad)"])
@pytest.mark.quick("cpu-vmap(grad)")
def test_it_follows_the_other_options_and_counts_queries_from_zero(place, transform):
    compare(place, "relative", transform, queries=5, softcap=1.5, alibi=True, scale=0.5)


@pytest.mark.parametrize(
    ("transform", "mode"),
    [("grad", "jit"), ("jvp(grad)", "jit"), ("backward", "compile"), ("vmap(grad)", "jit+inductor")],
)
@pytest.mark.quick("grad-jit")
def test_compiled(transform, mode):
    compare({"device": "cuda" if torch.cuda.is_available() else "cpu", "dtype": torch.float32}, "t5", transform, mode)


@pytest.mark.parametrize("place", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("axes", "strategy", "transform", "mode"),
    [
        ({"seq": 2, "heads": 2}, "ring", "grad", "eager"),
        ({"data": 2, "seq": 3}, "ring", "jvp(grad)", "eager"),
        ({"seq": 2}, "ring", "backward", "compile"),
        ({"seq": 4}, "all_to_all", "grad(grad)", "eager"),
        ({"data": 2, "seq": 2}, "all_gather", "vmap(grad)", "jit"),
    ],
)
@pytest.mark.quick("*-ring-grad-eager-cpu")
def test_meshes(place, axes, strategy, transform, mode):
    mesh = parallel.Mesh.simulated(**axes)

    def sharded(*args, **options):
        return parallel.sharded_attention(*args, mesh=mesh, strategy=strategy, **options)

    compare(place, "smooth", transform, mode, sharded, alibi=True)


def on_two_ranks():
    mesh = parallel.Mesh(seq=2, device="cpu")
    for strategy, transform, dtype in [
        ("ring", "grad", torch.float64),
        ("ring", "jvp(grad)", torch.float32),
        ("ring", "grad(jvp)", torch.float32),
        ("ring", "grad(grad)", torch.float64),
        ("all_to_all", "backward", torch.float64),
        ("all_gather", "vmap(grad)", torch.float64),
    ]:
        sharded = functools.partial(parallel.sharded_attention, mesh=mesh, strategy=strategy)
        compare({"device": "cpu", "dtype": dtype}, "relative", transform, attention=sharded, alibi=True)


@pytest.mark.slow
def test_real_processes():
    run_ranks(on_two_ranks, 2)


@pytest.mark.slow
def test_many_tiles_and_a_mask_mod_with_tables_of_its_own(place):
    inputs = [*(torch.randn(1, 300, n, 16, **place) for n in (2, 1, 1)), torch.randn(2, 9, **place)]
    keep, fixed = torch.rand(300) < 0.8, torch.randn(300)

    def attend(attention, mask):
        def f(q, k, v, w):
            bias = fixed.to(q.device)
            return attention(q, k, v, mask, score_mod=lambda s, b, h, i, j: s + w[h, (i - j).clamp(0, 8)] + bias[j])

        return f

    mask, seen = layers.causal() & layers.padding(keep), ref.causal(300) & ref.padding(keep)
    check(attend(layers.attention, mask), attend(ref.attention, seen), inputs, "grad", "eager")


def test_each_example_has_its_own_gradient_for_a_shared_table():
    q, w = torch.randn(3, 1, T, HEADS, 8).double(), torch.randn(HEADS, T).double()

    def per_example(attention):
        return vmap(grad(lambda w, q: attention(q, q, q, score_mod=MODS["relative"](w)).sin().sum()), (None, 0))(w, q)

    assert_near(per_example(layers.attention), per_example(ref.attention))


def test_bad_functions_say_why():
    q, short = torch.randn(T, HEADS, 8), torch.randn(2, requires_grad=True)
    with pytest.raises(TypeError, match="is a function"):
        layers.attention(q, q, q, score_mod=q)
    with pytest.raises(TypeError, match="mask_from_fn"):
        layers.attention(q, q, q, score_mod=lambda s, b, h, i, j: i >= j)
    with pytest.raises(TypeError, match="score_mod cannot branch"):
        layers.attention(q, q, q, score_mod=lambda s, b, h, i, j: s if i > j else -s)
    with pytest.raises(IndexError, match="each of 4 heads"):
        layers.attention(q, q, q, score_mod=lambda s, b, h, i, j: s + short[h])


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run them")
@pytest.mark.parametrize("name", ["t5", "smooth", "no score"])
def test_the_kernels_compile_for_hopper(name):
    calls = f"""
import layers
from layers._attention import ops
from tests.layers.test_score_mod import MODS
ops._BACK_ENDS["cpu"], w = "triton_kernels", torch.empty(4, 256, requires_grad=True)
layers.attention(q, q, q, layers.causal(), score_mod=MODS[{name!r}](w)).sum().backward()
"""
    large = [used for used in shared_memory(calls, 128, 90) if used > 1024]
    assert len(large) == 3 and max(large) <= 227 << 10
