"""Stochastic rounding, compensation and narrow moments, against float64 maths and torch.optim."""

import functools
import itertools
import math

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import parallel
from tests.ranks import run_ranks
from tests.zoo.test_optim_sharded import gather, layouts
from zoo import optim
from zoo._errors import InputError
from zoo.optim._blocks import dequantised, quantised
from zoo.optim._rounding import hashed, noise_for, random_bits

BF16, INT8 = torch.bfloat16, torch.int8
EXACT = {"rtol": 0, "atol": 0, "equal_nan": True}
MAKERS = {
    "adamw": (optim.adamw, torch.optim.AdamW, {}),
    "quick adamw": (optim.adamw, torch.optim.AdamW, {"betas": (0.9, 0.95)}),
    "sgd": (optim.sgd, torch.optim.SGD, {"momentum": 0.99}),
    "muon": (optim.muon, torch.optim.Muon, {}),
}


def draw(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def run(optimizer, params, gradients):
    state = optimizer.init(params)
    for step, grads in enumerate(gradients):
        updates, state = optimizer.update(grads, state, params)
        params = optim.apply_updates(params, updates, seed=step)
    return params, state


def noise(shape, step=0, seed=0, name="w", use="weight"):
    return noise_for(use, random_bits(hashed(seed, torch.tensor(step)), name, torch.Size(shape), 0))


@pytest.mark.parametrize("shape", [(1 << 18,), (512, 512), (64, 64, 64)])
def test_noise_is_uniform_and_independent_along_everything(shape):
    def standard(x):
        return (x.double() / 65536 - 0.5) * math.sqrt(12)

    x = noise(shape)
    for byte in x >> 8, x & 255:
        counts = byte.flatten().bincount(minlength=256).double()
        assert ((counts - 1024) ** 2 / 1024).sum() < 255 + 5 * math.sqrt(2 * 255)  # chi-squared
    others = [noise(shape, **change) for change in ({"step": 1}, {"seed": 1}, {"seed": 1 << 40}, {"name": "v"})]
    others += [noise(shape, use=use) for use in ("mean", "square", "remainder")]
    others += [x.roll(n, dim) for dim in range(len(shape)) for n in (1, 2, 31)]
    others += [x.mT.roll(1, -1)] if len(shape) > 1 else []
    for other in others:
        assert abs((standard(x) * standard(other)).mean()) < 5 / 512


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("start", [1.0, -1.0, 0.3, -300.0, 2.0**-20, 0.0])
def test_rounding_takes_a_neighbour_with_the_odds_that_keep_the_sum(dtype, start):
    p = torch.full((256, 256), start, dtype=dtype)
    for toward, share in itertools.product((math.inf, -math.inf), (0.01, 0.3)):
        neighbour = torch.nextafter(p, torch.full_like(p, toward))
        update = (neighbour.double() - p.double()) * share
        new = optim.apply_updates({"w": p}, {"w": update.float()}, seed=3)["w"]
        assert new.dtype == dtype and ((new == p) | (new == neighbour)).all()
        assert (new == neighbour).double().mean() == pytest.approx(share, abs=4 * math.sqrt(share) / 256)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_rounding_leaves_every_value_of_the_dtype_as_it_is(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    assert_close(optim.apply_updates({"w": every}, {"w": torch.zeros(2**16)}, seed=1)["w"], every, **EXACT)
    nan = torch.full((99,), 0x7FFFFFFF, dtype=torch.int32).view(torch.float32)  # as a GPU makes them
    assert optim.apply_updates({"w": torch.ones(99, dtype=dtype)}, {"w": nan}, seed=1)["w"].isnan().all()


def test_without_a_seed_it_rounds_to_nearest_and_says_so():
    params, updates = (
        {"w": torch.ones(3, dtype=BF16), "v": torch.ones(())},
        {"w": torch.full((3,), 1e-3), "v": torch.ones(())},
    )
    with pytest.warns(UserWarning, match="'w' is torch.bfloat16.*loses its small updates.*seed="):
        new = optim.apply_updates(params, updates)
    assert_close(new, {"w": params["w"], "v": torch.tensor(2.0)}, **EXACT)
    with pytest.warns(UserWarning, match="loses its small updates"):
        assert_close(torch.compile(optim.apply_updates, backend="eager", fullgraph=True)(params, updates), new)


@pytest.mark.parametrize(("compensate", "spread"), [(False, 0.007), (True, 0.007 / 128**0.5)])
def test_updates_far_below_the_last_digit_add_up(compensate, spread):
    """300 steps of 1/400 of the spacing. Stochastic rounding spreads them by √(steps × update × spacing)."""
    first = {"w": torch.tensor([1.0, -1.0, 1.5, 2.0], dtype=BF16).repeat(1024), "s": torch.ones((), dtype=BF16)}
    params, state = run(optim.sgd(2e-5, compensate=compensate), first, [tree_map(torch.ones_like, first)] * 300)
    exact = params["w"].double()
    if compensate:  # as docs/formats.md has it
        bits = params["w"].float().view(torch.int32) + state["remainder"]["w"].int() * 512
        exact = bits.view(torch.float32).double()
        assert (params["w"].double() - exact).abs().max() < 2**-7
        assert (params["w"].double() - exact).view(-1, 4).mean(0).abs().max() < 4 * 2**-8 / 32
    error = (exact - (first["w"].double() - 300 * 2e-5)).view(-1, 4)
    assert error.mean(0).abs().max() < 4 * spread / 32 and error.std(0).max() < 1.1 * spread


def test_a_remainder_beside_a_weight_that_was_set_to_zero_is_dropped():
    optimizer, params = optim.sgd(1.0, compensate=True), {"w": torch.ones(8, dtype=BF16)}
    _, state = run(optimizer, params, [{"w": torch.full((8,), 1e-3)}])
    zeros = {"w": torch.zeros(8, dtype=BF16)}
    assert (state["remainder"]["w"] < 0).any() and not optimizer.update(zeros, state, zeros)[0]["w"].any()


@pytest.mark.parametrize(("dtype", "binades"), [(INT8, 8), (torch.uint8, 16)])
def test_codes_are_as_documented_and_right_on_average(dtype, binades):
    x = draw(0, 8, 64) * draw(1, 8, 64).mul(2).exp() * 10.0 ** torch.arange(-20, 20, 5)[:, None]
    x = x.abs() if dtype == torch.uint8 else x
    x[0, :32], x[1, 3] = 0, 0
    codes, exponents = quantised(x.expand(4096, 8, 64), dtype, noise((4096, 8, 64)))
    assert (codes.dtype, exponents.dtype, exponents.shape) == (dtype, torch.uint8, (4096, 8, 2))
    size, scale = codes.double().abs(), 2.0 ** (exponents.double().repeat_interleave(32, -1) - 126 - binades)
    values = codes.double().sign() * ((1 + size % 16 / 16) * 2 ** (size // 16) - 1) * scale
    assert_close(dequantised(codes, exponents).double(), values, **EXACT)
    spacing, floor = (x.abs() + scale[0]) / 16, (x.abs() < scale[0] / 16) & (dtype == torch.uint8)
    assert ((values - x).abs() <= spacing).all() and (values[:, x == 0] == 0).all()
    assert ((values.mean(0) - x).abs() < 5 * spacing / 2 / 64)[~floor].all()
    assert (values[:, floor & (x > 0)] > 0).all()


@pytest.mark.parametrize(("dtype", "most"), [(BF16, 0.02), (INT8, 0.1)])
@pytest.mark.parametrize("kind", MAKERS)
def test_narrow_moments_follow_torch(kind, dtype, most):
    """Columns differ a hundredfold in size. The error is against the distance that the weights have moved."""
    make, oracle, options = MAKERS[kind]
    sizes = 10 ** torch.linspace(-2, 0, 32).repeat(2)
    gradients = [{"w": (draw(n, 16, 64) + draw(999, 16, 64) / 2) * sizes} for n in range(100)]
    params, state = run(make(1e-3, moment_dtype=dtype, **options), {"w": torch.zeros(16, 64)}, gradients)
    wanted = torch.zeros(16, 64, dtype=torch.float64)
    theirs = oracle([wanted], 1e-3, **options)
    for grads in gradients:
        wanted.grad = grads["w"].double()
        theirs.step()
    assert (params["w"] - wanted).norm() < most * wanted.norm()
    moments = len(state) - 1
    assert sum(x.nbytes for x in tree_leaves(state)) == 8 + moments * 1024 * (2 if dtype == BF16 else 33 / 32)


@pytest.mark.parametrize("dtype", [BF16, INT8])
def test_a_slow_average_keeps_moving(dtype):
    """A step changes it by a thousandth, which rounding to nearest would undo."""
    optimizer, params = optim.adamw(0.0, moment_dtype=dtype), {"w": torch.zeros(64, 64)}
    _, state = run(optimizer, params, [{"w": torch.full((64, 64), g)} for g in [10.0] + [0.0] * 300])
    square = state["square"]["w"]
    square = dequantised(**square) if dtype == INT8 else square.float()
    assert square.mean() == pytest.approx(0.1 * 0.999**300, rel=0.01)


def test_an_outlier_gives_its_neighbours_no_huge_step():
    optimizer, params = optim.adamw(1.0, eps=1e-20, moment_dtype=INT8), {"w": torch.zeros(256, 32)}
    state, sizes = optimizer.init(params), 10 ** torch.linspace(-8, 0, 32)
    for n in range(30):
        updates, state = optimizer.update({"w": draw(n, 256, 32) * sizes}, state, params)
        assert updates["w"].abs().max() < 2


def test_what_does_not_fit_blocks_is_in_bfloat16():
    params = {
        "vector": torch.ones(64),
        "odd": torch.ones(4, 24),
        "scalar": torch.ones(()),
        "stack": torch.ones(2, 3, 32),
    }
    mean = run(optim.adamw(0.1, moment_dtype=INT8, offload=True), params, [params])[1]["mean"]
    dtypes = dict.fromkeys(params, BF16) | {"stack": {"codes": INT8, "exponents": torch.uint8}}
    assert tree_map(lambda x: x.dtype, mean) == dtypes


def test_vmap_and_grad_go_through_the_rounding():
    first, gradients = draw(0, 4, 32), [{"w": draw(n, 4, 32)} for n in (1, 2)]

    def last(lr, dtype=BF16, **options):
        return run(optim.adamw(lr, **options), {"w": first.to(dtype)}, gradients)[0]["w"]

    rates, lean = torch.tensor([1e-3, 0.1]), functools.partial(last, moment_dtype=INT8, compensate=True)
    assert_close(torch.vmap(lean)(rates), torch.stack(list(map(lean, rates))), **EXACT)
    slope = torch.func.jacfwd(functools.partial(last, moment_dtype=BF16))(rates[0])
    assert_close(slope.double(), torch.func.jacrev(last)(rates[0].double(), torch.float64), rtol=0, atol=0.03)
    with pytest.raises(InputError, match="integers, which have no derivative"):
        torch.func.jacfwd(lean)(rates[0])
    with pytest.raises(InputError, match="Offloaded state cannot go through vmap"):
        torch.vmap(functools.partial(last, offload=True))(rates)


def test_bad_options_and_states_are_named():
    params = {"w": torch.ones(2, 32)}
    for call, message in [
        (lambda: optim.adamw(0.1, moment_dtype="int8"), "moment_dtype must be torch.float32, torch.bfloat16 or"),
        (
            lambda: optim.chain(optim.chain(optim.adamw(0.1, compensate=True)), optim.clip_by_global_norm(1.0)).init(
                {"w": torch.ones(2, dtype=BF16)}
            ),
            "must be the last of its chain",
        ),
        (lambda: optim.muon(0.1, offload="cpu"), "offload must be True or False"),
        (lambda: optim.adamw(0.1, seed=0.5), "seed must be a whole number"),
        (lambda: optim.sgd(0.1, moment_dtype=BF16), "keeps no moments. Leave out moment_dtype"),
        (lambda: optim.sgd(0.1, offload=True), "keeps no moments. Leave out offload"),
        (lambda: optim.adamw(0.1, compensate=True).init(params), "is for bfloat16 parameters"),
        (lambda: optim.apply_updates(params, params, seed=torch.ones(())), "seed must be an int64 tensor"),
        (lambda: optim.apply_updates(params, params, seed=2**63), "seed must be an int64 tensor"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    for made, used in (None, BF16), (INT8, None), (BF16, INT8):
        with pytest.raises(InputError, match=r"keeps the mean of 'w' in .* but the state has"):
            optim.adamw(0.1, moment_dtype=used).update(params, optim.adamw(0.1, moment_dtype=made).init(params), params)


SHARDED = {"uneven": (7, 64), "stack": (4, 2, 32), "vector": (5,), "empty on one rank": (1, 32)}


def compare_with_whole_tensors():
    mesh = init_device_mesh("cpu", (2,))
    first, *gradients = ({name: draw(n, *shape).bfloat16() for name, shape in SHARDED.items()} for n in range(4))
    cases = [
        (optim.adamw(1e-3, moment_dtype=INT8, compensate=True, offload=True), Shard(0)),
        (optim.sgd(1e-3, momentum=0.9, moment_dtype=BF16), Shard(0)),
        (optim.adamw(1e-3, moment_dtype=INT8, compensate=True), Replicate()),
        (optim.adamw(1e-3, moment_dtype=INT8), Shard(-1)),
    ]
    for optimizer, how in cases:
        params, *grads = tree_map(lambda x, how=how: distribute_tensor(x, mesh, [how]), [first, *gradients])
        with CommDebugMode() as calls:
            sharded = run(optimizer, params, grads)
        assert calls.get_total_counts() == 0 or how == Shard(-1)
        assert layouts(sharded) == layouts((params, optimizer.init(params)))
        assert_close(gather(sharded), run(optimizer, first, gradients), **EXACT)


def test_sharded_rounding_has_the_bits_of_whole_tensors():
    run_ranks(compare_with_whole_tensors, 2, timeout=120)


@pytest.mark.slow
def test_compiled_rounding_has_the_bits_of_eager_code():
    """Powers of two keep the arithmetic exact, however Inductor orders it."""
    optimizer = optim.sgd(2**-10, momentum=0.5, moment_dtype=INT8, compensate=True, seed=5)
    params = {"w": draw(0, 40, 64).bfloat16()}

    def step(params, state, grads):
        updates, new = optimizer.update(grads, state, params)
        plain = optim.apply_updates(params, {"w": grads["w"].float() / 1024}, seed=state["step"])
        return optim.apply_updates(params, updates, seed=state["step"]), new, plain

    compiled, state = parallel.jit(step), optimizer.init(params)
    for n in 1, 2, 3:
        got = compiled(params, state, grads := {"w": draw(n, 40, 64).bfloat16()})
        params, state, plain = step(params, state, grads)
        assert_close(got, (params, state, plain), **EXACT)
    assert compiled.compiles == 1
