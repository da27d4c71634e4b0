"""One battery over every optimizer, with torch.optim in float64 as the oracle."""

import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from zoo import optim
from zoo._errors import InputError

SHAPES = {"w": (7, 5), "bias": (5,), "gain": ()}
SCHEDULE = optim.warmup_cosine(0.1, 2, 8, end=0.01)
EXACT = {"rtol": 0, "atol": 0}


def matrices(name, p):
    return p.ndim > 1


OPTIMIZERS = {
    "adamw": optim.adamw(0.1),
    "sgd": optim.sgd(0.1),
    "nesterov": optim.sgd(SCHEDULE, momentum=0.9, nesterov=True, weight_decay=0.1),
    "clip": optim.clip_by_global_norm(1.0),
    "chain": optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(SCHEDULE, decay=matrices)),
}
every_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)


def tree(seed, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in SHAPES.items()}


def run(optimizer, params, all_grads):
    state = optimizer.init(params)
    for grads in all_grads:
        updates, state = optimizer.update(grads, state, params)
        params = optim.apply_updates(params, updates)
    return params, state


@pytest.mark.parametrize("lr", [0.05, SCHEDULE], ids=["constant", "schedule"])
@pytest.mark.parametrize("clip", [None, 6.0])  # some steps are above 6, some below
@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (optim.adamw, torch.optim.AdamW, {}),
        (optim.adamw, torch.optim.AdamW, {"betas": (0.0, 0.95), "eps": 0.1, "weight_decay": 0}),
        (optim.adamw, torch.optim.AdamW, {"weight_decay": 0.3, "decay": matrices}),
        (optim.sgd, torch.optim.SGD, {}),
        (optim.sgd, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        (optim.sgd, torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "decay": matrices}),
    ],
)
def test_matches_torch(ours, theirs, options, clip, lr):
    all_grads, expected = [tree(seed) for seed in range(1, 11)], tree(0)
    decay = options.get("decay", lambda name, p: True)
    groups = [{"params": [p], **({} if decay(name, p) else {"weight_decay": 0})} for name, p in expected.items()]
    oracle = theirs(groups, **{key: value for key, value in options.items() if key != "decay"})
    for step, grads in enumerate(all_grads):
        for group, (name, p) in zip(oracle.param_groups, expected.items(), strict=True):
            group["lr"], p.grad = lr(step).item() if callable(lr) else lr, grads[name].clone()
        if clip:
            torch.nn.utils.clip_grad_norm_(expected.values(), clip)
        oracle.step()
    optimizer = optim.chain(optim.clip_by_global_norm(clip), ours(lr, **options)) if clip else ours(lr, **options)
    assert_close(run(optimizer, tree(0), all_grads)[0], expected, rtol=1e-12, atol=1e-12)


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_narrow_parameters_get_float32_arithmetic(optimizer, dtype):
    params, grads = tree(0, dtype), tree(1, dtype)
    updates, state = optimizer.update(grads, optimizer.init(params), params)
    wide_params, wide_grads = tree_map(torch.Tensor.double, (params, grads))
    expected, _ = optimizer.update(wide_grads, optimizer.init(wide_params), wide_params)
    assert_close(updates, tree_map(torch.Tensor.float, expected), rtol=2e-6, atol=1e-8)
    assert {x.dtype for x in tree_leaves(state)} <= {torch.float32, torch.int64}
    assert {p.dtype for p in optim.apply_updates(params, updates, seed=0).values()} == {dtype}


@every_optimizer
def test_key_order_changes_no_bit(optimizer):
    params, grads = ({f"{n}{i}": x for i in range(20) for n, x in tree(s + i, torch.float32).items()} for s in (0, 50))
    expected = run(optimizer, params, [grads] * 2)
    actual = run(optimizer, dict(reversed(params.items())), [dict(sorted(grads.items()))] * 2)
    assert_close(actual, expected, **EXACT)
    assert_close(tree_leaves(actual[1]), tree_leaves(expected[1]), **EXACT)


@every_optimizer
def test_pure_with_a_state_that_can_be_donated(optimizer):
    params, grads = tree(0), tree(1)
    state = optimizer.init(params)
    updates, new = optimizer.update(grads, state, params)
    assert_close((params, grads, state), (tree(0), tree(1), optimizer.init(params)), **EXACT)
    tree_map(lambda a, b: assert_close(torch.zeros_like(a), torch.zeros_like(b)), state, new)
    leaves = tree_leaves((params, grads, state, updates, new))
    assert len({x.untyped_storage().data_ptr() for x in leaves}) == len(leaves)


@every_optimizer
def test_state_lies_on_the_device_of_the_parameters(optimizer):
    params = {name: p.to("meta") for name, p in tree(0).items()}
    assert all(x.is_meta for x in tree_leaves(run(optimizer, params, [params])))


@every_optimizer
@pytest.mark.parametrize("transform", [lambda f: f, torch.func.vmap], ids=["plain", "vmap"])
def test_parameters_that_require_grad_leave_no_graph(optimizer, transform):
    params = {"w": torch.ones(2, 3, requires_grad=True)}
    result = transform(lambda p: run(optimizer, p, [{"w": p["w"].sin()}] * 2))(params)
    assert not any(x.requires_grad for x in tree_leaves(result))
    assert torch.is_grad_enabled()


@every_optimizer
def test_one_trace_serves_every_step(optimizer):
    params = tree(0)
    state = optimizer.init(params)
    traced = make_fx(lambda *args: optimizer.update(*args), tracing_mode="fake")(tree(1), state, params)
    ops = [node.target for node in traced.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    assert not [op for op in ops if op._schema.is_mutable or "foreach" in op.name()]
    for seed in range(1, 5):
        expected = optimizer.update(tree(seed), state, params)
        assert_close(traced(tree(seed), state, params), expected, **EXACT)
        state = expected[1]


def test_operations_per_parameter():
    def count(n):
        params, optimizer = {str(i): torch.ones(2, 2) for i in range(n)}, OPTIMIZERS["chain"]
        return len(make_fx(lambda p: run(optimizer, p, [p]))(params).graph.nodes)

    assert count(3) - count(2) <= 15  # a placeholder, 2 for init, 3 for clipping, 8 for AdamW, 1 to apply


def test_torch_compile_takes_it_whole():
    optimizer, params = OPTIMIZERS["chain"], tree(0)
    args = tree(1), optimizer.init(params), params
    assert_close(torch.compile(optimizer.update, fullgraph=True, backend="eager")(*args), optimizer.update(*args))


@every_optimizer
def test_vmap_equals_a_loop(optimizer):
    def stack(trees):
        return tree_map(lambda *xs: torch.stack(xs), *trees)

    def train(params, grads):
        return run(optimizer, params, [grads, params])

    actual = torch.func.vmap(train)(stack([tree(0), tree(1)]), stack([tree(2), tree(3)]))
    assert_close(actual, stack([train(tree(0), tree(2)), train(tree(1), tree(3))]))


@every_optimizer
def test_grad_and_jvp_see_through_several_steps(optimizer):
    def outcome(x):
        grads = [{name: (g * x).sin() for name, g in tree(seed).items()} for seed in (1, 2, 3)]
        grads = [tree_map(lambda g: g * 0, grads[0]), *grads]  # zeros, where sqrt has no finite slope
        return sum(p.sin().sum() for p in run(optimizer, tree_map(lambda p: p * x, tree(0)), grads)[0].values())

    x = torch.tensor(0.7, dtype=torch.float64)
    expected = (outcome(x + 1e-6) - outcome(x - 1e-6)) / 2e-6
    assert_close(torch.func.grad(outcome)(x), expected)
    assert_close(torch.func.jvp(outcome, (x,), (torch.ones_like(x),))[1], expected)


@pytest.mark.parametrize("make", [optim.adamw, optim.sgd])
def test_vmap_and_grad_over_the_learning_rate(make):
    params, *all_grads = map(tree, range(3))

    def outcome(lr):
        return run(make(lr), params, all_grads)[0]["w"].square().sum()

    rates = [0.1, 0.3]
    expected = torch.stack([(outcome(lr + 1e-6) - outcome(lr - 1e-6)) / 2e-6 for lr in rates])
    assert_close(torch.func.vmap(torch.func.grad(outcome))(torch.tensor(rates, dtype=torch.float64)), expected)


@pytest.mark.parametrize(("warmup", "total"), [(10, 1000), (0, 5), (3, 3)])
def test_warmup_cosine(warmup, total):
    def expected(step):
        if step < warmup:
            return 3e-4 * (step + 1) / (warmup + 1)
        return 3e-4 * (1 + math.cos(math.pi * min((step - warmup) / max(total - warmup, 1), 1))) / 2

    actual = optim.warmup_cosine(3e-4, warmup, total)(torch.arange(total + 5))
    assert_close(actual, torch.tensor([expected(step) for step in range(total + 5)]), rtol=1e-6, atol=0)


def test_global_norm():
    big = torch.full((4_000_000,), 0.1)
    assert_close(optim.global_norm({"big": big}), big.double().norm().float(), rtol=1e-6, atol=0)
    assert optim.global_norm(({"a": torch.tensor([300.0]).half()}, [torch.tensor(400.0)])) == 500
    assert optim.global_norm({"a": torch.zeros(3)}) == 0 == optim.global_norm({})
    assert optim.global_norm({"a": torch.tensor(math.nan)}).isnan()


@every_optimizer
def test_mismatched_gradients_are_named(optimizer):
    params = tree(0)
    state = optimizer.init(params)
    with pytest.raises(InputError, match=r"Missing: \['bias', 'gain'\]. Not in params: \['x'\]"):
        optimizer.update({"w": params["w"], "x": params["w"]}, state, params)
    with pytest.raises(InputError, match=r"grads\['w'\] has shape \[5\]"):
        optimizer.update({**params, "w": params["bias"]}, state, params)
    with pytest.raises(InputError, match=r"grads\['w'\] is NoneType"):
        optimizer.update({**params, "w": None}, state, params)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.adamw(-1.0), "lr"),
        (lambda: optim.sgd(math.nan), "lr"),
        (lambda: optim.adamw(0.1, betas=(0.9, 1.0)), r"betas\[1\]"),
        (lambda: optim.adamw(0.1, decay=0.1), "weight_decay"),
        (lambda: optim.sgd(0.1, nesterov=True), "momentum"),
        (lambda: optim.clip_by_global_norm(0), "max_norm"),
        (lambda: optim.warmup_cosine(0.1, 10, 5), "total_steps"),
        (lambda: optim.chain([optim.sgd(0.1)]), "separate arguments"),
        (lambda: optim.global_norm({"a": None}), "NoneType"),
        (lambda: optim.apply_updates(tree(0), {}), "updates must have the names"),
        (lambda: optim.sgd(0.1).init({"a": {"b": torch.ones(1)}}), "flat dict"),
        (lambda: optim.sgd(0.1).init({"a": torch.arange(2)}), "int64"),
        (lambda: run(optim.sgd(torch.ones(5)), tree(0), [tree(1)]), "one number"),
        (lambda: optim.sgd(0.1).update(tree(1), optim.adamw(0.1).init(tree(0)), tree(0)), "init"),
        (lambda: OPTIMIZERS["chain"].update(tree(1), optim.adamw(0.1).init(tree(0)), tree(0)), "init"),
        (lambda: optim.adamw(0.1).update(tree(1), optim.adamw(0.1).init({"a": torch.ones(1)}), tree(0)), "state must"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call()
