"""Every optimizer with every option under Inductor, against torch.optim. All of them share one compilation."""

import functools
import inspect
import itertools

import pytest
import torch
from torch.testing import assert_close

import parallel
import zoo
from zoo import optim

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCHEDULE = optim.warmup_cosine(0.2, 1, 4, end=0.02)
STEPS = 4
SHAPES = {"w": (6, 4), "bias": (4,)}


def matrices(name, p):
    return p.ndim > 1


# For each option, a value that is not its default.
OPTIONS = {
    optim.sgd: {"momentum": 0.9, "nesterov": True, "weight_decay": 0.3, "decay": matrices},
    optim.adamw: {"betas": (0.6, 0.8), "eps": 0.1, "weight_decay": 0, "decay": matrices},
    optim.muon: {"momentum": 0.6, "nesterov": False, "weight_decay": 0.5, "iterations": 2, "match_adamw": True},
}
# (optimizer, options, learning rate, the norm to clip to). Muon gets the matrix, and leaves the rest to plain SGD.
SOME = [
    (optim.sgd, {}, 0.1, None),
    (optim.sgd, {"momentum": 0.9}, "tensor", 2.0),
    (optim.sgd, OPTIONS[optim.sgd], SCHEDULE, None),
    (optim.adamw, {"weight_decay": 0.3, "decay": matrices}, SCHEDULE, 2.0),
    (optim.adamw, OPTIONS[optim.adamw], 0.1, None),
    (optim.muon, {"iterations": 1}, 0.1, None),
    (optim.muon, OPTIONS[optim.muon], SCHEDULE, None),
]
EVERY = [
    (make, dict(chosen), (0.1, SCHEDULE, "tensor")[count % 3], (None, 2.0)[count % 2])
    for make, options in OPTIONS.items()
    for count in range(len(options) + 1)
    for chosen in itertools.combinations(options.items(), count)
    if make is not optim.sgd or "momentum" in dict(chosen) or "nesterov" not in dict(chosen)
]


def test_no_option_is_left_out():
    makers = {f for f in map(vars(optim).get, optim.__all__) if "lr" in inspect.signature(f).parameters}
    others = {"lr", "moment_dtype", "compensate", "offload", "seed"}  # test_step_lean.py compiles those of the state
    assert {f: set(inspect.signature(f).parameters) - others for f in makers} == {f: set(o) for f, o in OPTIONS.items()}


def ours(make, options, lr, clip):
    optimizer = make(torch.tensor(0.1, device=DEVICE) if lr == "tensor" else lr, **options)
    if make is optim.muon:
        optimizer = optim.partition(matrices, optimizer, optim.sgd(0.1))
    return optim.chain(optim.clip_by_global_norm(clip), optimizer) if clip else optimizer


def theirs(make, options, lr, clip, params):
    """A function that takes a step."""
    options, rest = dict(options), []
    decay = options.pop("decay", lambda name, p: True)
    groups = [{"params": [p], **({} if decay(name, p) else {"weight_decay": 0})} for name, p in params.items()]
    if make is optim.muon:
        scale = "match_rms_adamw" if options.pop("match_adamw", False) else None
        oracle = torch.optim.Muon(groups[:1], ns_steps=options.pop("iterations", 5), adjust_lr_fn=scale, **options)
        rest = [torch.optim.SGD(groups[1:], 0.1)]
    else:
        oracle = {optim.sgd: torch.optim.SGD, optim.adamw: torch.optim.AdamW}[make](groups, **options)

    def step(number):
        for group in oracle.param_groups:
            group["lr"] = lr(number).item() if callable(lr) else 0.1
        if clip:
            torch.nn.utils.clip_grad_norm_(params.values(), clip)
        for each in oracle, *rest:
            each.step()

    return step


def loss(params, x):
    """Its gradient for w is a bare product, which Inductor merges with what the optimizer adds to it."""
    return ((x @ params["w"] + params["bias"]).sin()).sum()


def draw(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def first_params():
    return {name: draw(9, *shape) for name, shape in SHAPES.items()}


@pytest.mark.parametrize("cases", [SOME, pytest.param(EVERY, marks=pytest.mark.slow)], ids=["some", "every"])
def test_matches_torch_with_and_without_donation(cases):
    half, cases = len(cases), cases * 2
    optimizers = [ours(*case) for case in cases]

    @functools.partial(parallel.jit, donate=0)
    def step(donated, kept, x):
        new = []
        for optimizer, (params, state) in zip(optimizers, donated + kept, strict=True):
            updates, state = optimizer.update(torch.func.grad(loss)(params, x), state, params)
            new.append((optim.apply_updates(params, updates), state))
        return new

    states = [(first_params(), optimizer.init(first_params())) for optimizer in optimizers]
    expected = [first_params() for _ in cases]
    oracles = [theirs(*case, params) for case, params in zip(cases, expected, strict=True)]
    for number in range(STEPS):
        x = draw(number, 8, 6)
        for (params, _), wanted, oracle in zip(states, expected, oracles, strict=True):
            for name, grad in torch.func.grad(loss)(params, x).items():  # from our weights, so that no error builds up
                wanted[name].copy_(params[name]).grad = grad
            oracle(number)
        old, states = states, step(states[:half], states[half:], x)
        assert [a[0]["w"] is b[0]["w"] for a, b in zip(old, states, strict=True)] == [True] * half + [False] * half
        for case, (params, _), wanted in zip(cases, states, expected, strict=True):
            # Muon's iteration is in bfloat16, and each round of it magnifies the rounding. Its steps are about 0.1.
            atol = 0.01 if case[0] is optim.muon else 1e-5
            assert_close(params, wanted, rtol=0, atol=atol, msg=lambda text, case=case: f"{case}: {text}")
    assert step.compiles == 1


def lagging(lr):
    """Heavy-ball momentum, from the weights of the last two steps."""

    def init(params):
        return {age: {name: p.clone() for name, p in params.items()} for age in ("last", "older")}

    def update(grads, state, params):
        updates = {
            n: 0.5 * (p - state["last"][n]) + 0.25 * (p - state["older"][n]) - lr * grads[n] for n, p in params.items()
        }
        return updates, {"last": params, "older": state["last"]}

    return optim.Optimizer(init, update)


@pytest.mark.parametrize(
    ("through", "donate"),
    [
        ("jit", True),
        ("train_step", False),
        *(pytest.param(*rest, marks=pytest.mark.slow) for rest in [("jit", False), ("train_step", True)]),
    ],
)
def test_an_optimizer_that_keeps_lagging_copies_of_the_weights(through, donate):
    optimizer, module = lagging(0.1), torch.nn.Linear(6, 4, device="meta")
    params = {"weight": draw(9, 4, 6), "bias": draw(8, 4)}

    def objective(params, x):
        return torch.nn.functional.linear(x, params["weight"], params["bias"]).sin().sum()

    def plain_step(state, x):
        updates, opt_state = optimizer.update(
            torch.func.grad(objective)(state.params, x), state.opt_state, state.params
        )
        return state.replace(params=optim.apply_updates(state.params, updates), opt_state=opt_state), {}

    if through == "jit":
        step = parallel.jit(plain_step, donate=0 if donate else ())
    else:
        step = zoo.train_step(module, optimizer, loss=lambda _, p, x, **__: (objective(p, x), 1, {}), donate=donate)
    history = [{name: p.clone() for name, p in params.items()}] * 3
    state = zoo.TrainState.create(params, optimizer)
    for number in range(STEPS):
        x, (older, last, now) = draw(number, 8, 6), history[-3:]
        grads = torch.func.grad(objective)(now, x)
        history.append({n: 1.75 * now[n] - 0.5 * last[n] - 0.25 * older[n] - 0.1 * grads[n] for n in now})
        state, _ = step(state, x)
        assert_close((state.params, state.opt_state), (history[-1], {"last": now, "older": last}), rtol=0, atol=1e-5)
