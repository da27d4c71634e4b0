"""Python state and side effects: a jitted function gives what the plain one gives, or says why it cannot."""

import collections
import contextvars
import copy
import dataclasses
import enum  # noqa: F401 (the programs use it)
import functools
import gc
import itertools
import math
import os
import random
import re
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, vmap
from torch.testing import assert_close

import layers
import parallel
import zoo
from layers._core.python_state.origin import origin
from parallel._jit.ir import calls
from tests.ranks import run_ranks

jit = functools.partial(parallel.jit, compile="trace")
X = torch.arange(1.0, 4.0)
pytestmark = pytest.mark.filterwarnings("error:A function under")


@pytest.fixture
def traces(monkeypatch):
    seen, trace = [], calls.trace
    monkeypatch.setattr(calls, "trace", lambda *args: seen.append(None) or trace(*args))
    return seen


def notebook(source):
    """The globals of a fresh program. A cell that is run later is `exec(cell, scope)`."""
    scope = {**globals(), "__name__": "__main__", "held": torch.ones(3)}
    exec("import argparse\n" + source, scope)
    return scope


CLASS = "class C:\n    s = 2\n    def m(self): return self.s\nc = C()"
NET = "class N(nn.Module):\n    def forward(self, x): return {}\nn = N()"
# (the program, an expression in x, and a later cell that changes its value)
READS = {
    "dict": ("d = {'s': 2}", "x * d['s']", "d['s'] = 3"),
    "dict, by a variable": ("d, k = {'s': 2}, 's'", "x * d[k]", "d['s'] = 3"),
    "dict, a new key": ("d = {}", "x * d.get('s', 2)", "d['s'] = 3"),
    "dict, a renamed key": ("d = {'s': 2}", "x * d.get('s', 3)", "d['t'] = d.pop('s')"),
    "dict's order": ("d = collections.OrderedDict(a=1, b=2)", "x * [*d.values()][0]", "d.move_to_end('a')"),
    "an equal number": ("d = [1]", "x.long() * d[0]", "d[0] = 1.0"),
    "signed zero": ("d = [0.0]", "x / d[0]", "d[0] = -0.0"),
    "nested": ("d = {'a': ([{'s': 2}],)}", "x * d['a'][0][0]['s']", "d['a'][0][0]['s'] = 3"),
    "list": ("d = [2]", "x * sum(d)", "d.append(1)"),
    "length": ("d = [0] * 20_000", "x * len(d)", "d.append(0)"),
    "long list": ("d = [1] * 20_000", "x * d[7]", "d[7] = 2"),
    "set": ("d = {1}", "x * (2 in d)", "d.add(2)"),
    "deque": ("d = collections.deque([2], 1)", "x * d[0]", "d.append(3)"),
    "array": ("d = np.ones(3)", "x * d[0]", "d[0] = 2"),
    "long array": ("d = np.ones(20_000)", "x * d[0]", "d[0] = 2"),
    "namespace": ("d = argparse.Namespace(s=2)", "x * d.s", "d.s = 3"),
    "dataclass": ("D = dataclasses.make_dataclass('D', ['s']); d = D(2)", "x * dataclasses.astuple(d)[0]", "d.s = 3"),
    "slots": ("class C: __slots__ = ('s',)\nc = C(); c.s = 2", "x * c.s", "c.s = 3"),
    "class attribute": (CLASS, "x * C.s", "C.s = 3"),
    "class attribute, in a method": (CLASS, "x * c.m()", "C.s = 3"),
    "shadowed class attribute": (CLASS, "x * c.m()", "c.s = 3"),
    "method": (CLASS, "x * c.m()", "C.m = lambda self: 3"),
    "bound method": (CLASS + "; m = c.m", "x * m()", "c.s = 3"),
    "class": (CLASS + "\nclass D(C): s = 3", "x * c.m()", "c.__class__ = D"),
    "property": ("S = 2\nclass C: s = property(lambda self: S)\nc = C()", "x * c.s", "S = 3"),
    "constructor": ("S = 2\nclass C:\n    def __init__(self): self.s = S", "x * C().s", "S = 3"),
    "computed name": (CLASS + "; c.s1 = 2; i = 1", "x * getattr(c, f's{i}')", "c.s1 = 3"),
    "hasattr": (CLASS, "x * hasattr(c, 't')", "c.t = 0"),
    "global of forward": ("S = 2\n" + NET.format("x * S"), "n(x)", "S = 3"),
    "helper of forward": ("h = lambda x: x * 2\n" + NET.format("h(x)"), "n(x)", "h = lambda x: x * 3"),
    "forward": (NET.format("x * 2"), "n(x)", "N.forward = lambda self, x: x * 3"),
    "hook": (NET.format("x"), "n(x)", "n.register_forward_hook(lambda m, i, y: y * 3)"),
    "submodule": ("n = nn.Sequential(nn.Tanh())", "n(x)", "n[0] = nn.Sigmoid()"),
    "stock module": ("n = nn.Sequential(nn.Threshold(1, 0))", "n(x)", "n[0].threshold = 2"),
    "function attribute": ("def h(): return h.s\nh.s = 2", "x * h()", "h.s = 3"),
    "defaults": ("def h(s=2): return s", "x * h()", "h.__defaults__ = (3,)"),
    "reloaded code": ("h = lambda: 2\n" + NET.format("x * h()"), "n(x)", "h.__code__ = (lambda: 3).__code__"),
    "assigned global": ("S = 2\ndef h(s=None):\n    global S\n    S = s or S\n    return S", "x * h()", "h(3)"),
    "shadowed builtin": ("", "x * abs(-2)", "abs = lambda s: s"),
    "globals()": ("g = {'S': 2}; h = eval('lambda: globals()[\"S\"]', g)", "x * h()", "g['S'] = 3"),
    "Python module": ("m = types.ModuleType('mine'); m.S = 2", "x * m.S", "m.S = 3"),
    "partial": ("h = functools.partial(torch.mul, other=2)", "h(x)", "h.keywords['other'] = 3"),
    "context variable": ("v = contextvars.ContextVar('v', default=2)", "x * v.get()", "v.set(3)"),
    "thread local": ("v = threading.local(); v.s = 2", "x * v.s", "v.s = 3"),
    "a library's object": ("o = torch.optim.SGD([X], 2.0)", "x * o.defaults['lr']", "o.defaults['lr'] = 3.0"),
    "dict with attributes": ("class D(dict): __getattr__ = dict.get\nd = D(s=2)", "x * d.s", "d['s'] = 3"),
    "dict's view": ("d = {'s': 2}; v = d.values()", "x * sum(v)", "d['s'] = 3"),
    "read-only dict": ("d = {'s': 2}; v = types.MappingProxyType(d)", "x * v['s']", "d['s'] = 3"),
    "cached object": (CLASS + "; h = functools.lru_cache(lambda: C()); h()", "x * h().m()", "h().s = 3"),
    "object that is no array": (CLASS + "\nC.__array__ = lambda self: 1 / 0", "x * c.m()", "c.s = 3"),
    "weak reference": (CLASS + "; r = weakref.ref(c)", "x * r().s", "c.s = 3"),
    "weak proxy": (CLASS + "; r = weakref.proxy(c)", "x * r.s", "c.s = 3"),
    "enum's method": (
        "S = 2\nclass E(enum.Enum):\n    A = 1\n    def m(self): return S\ne = E.A",
        "x * e.m()",
        "S = 3",
    ),
    "__post_init__": (
        "S = 2\nD = dataclasses.make_dataclass('D', ['s'], namespace={'__post_init__': lambda d: setattr(d, 's', S)})\n"
        "D.__module__ = __name__; d = D(0)",
        "x * dataclasses.replace(d).s",
        "S = 3",
    ),
    "tensor's attribute": ("t = torch.ones(3)", "x * t * getattr(t, 's', 2)", "t.s = 3"),
    "tensor's class": ("t = torch.ones(3)", "x * isinstance(t, nn.Parameter)", "t = nn.Parameter(t, False)"),
    "tensor's identity": ("t = u = torch.ones(3)", "x * (t is u)", "u = t.clone()"),
    "a hidden tensor's shape": ("class C: t = torch.ones(2)", "x * len(C.t)", "C.t = torch.ones(3)"),
}


# `jit` walks a closure that holds tensors on every call, and only guards one that holds none.
@pytest.mark.parametrize("beside", ["", "held * "])
@pytest.mark.parametrize("name", READS)
def test_a_change_of_state_is_seen(name, beside, traces):
    program, expression, change = READS[name]
    scope = notebook(f"{program}\nf = lambda x: {beside}({expression})")
    f, jitted = scope["f"], jit(scope["f"])
    before = f(X)
    assert_close([jitted(X), jitted(X)], [before] * 2)
    assert len(traces) == 1
    exec(change, scope)
    after = f(X)
    assert after.dtype != before.dtype or not after.equal(before) or beside
    assert_close([jitted(X), jitted(X)], [after] * 2)
    assert len(traces) == 2


@pytest.mark.parametrize("name", [name for name in READS if "tensor's" not in name and name != "signed zero"])
@pytest.mark.quick("dict", "list", "*array", "class attribute", "hook", "global of forward", "thread local")
def test_two_blocks_with_a_change_between_them_and_their_recomputation(name):
    program, expression, change = READS[name]

    def gradient(wrap, transform):
        scope = notebook(source := f"{program}\nf = lambda x: x.sin() * ({expression})")
        # The cell holds the whole scope, and jit would look through all of this file's tests in it.
        for unused in globals().keys() - {"__name__", "__builtins__", *re.findall(r"\w+", f"{source} {change}")}:
            del scope[unused]
        f, cell = wrap(scope["f"]), type("Cell", (), {"run": functools.partial(exec, change, scope)})
        return transform(grad(lambda x: (f(x) + (cell.run() or 0) + f(x + 1)).sum()))(X)

    expected = contextvars.copy_context().run(gradient, lambda f: f, lambda f: f)
    for transform in (lambda f: f, jit):
        if name in ("long array", "array", "context variable", "thread local"):  # there is no copy to go back to
            with pytest.raises(RuntimeError, match="which has changed since"):
                contextvars.copy_context().run(gradient, layers.remat, transform)
        else:
            assert_close(gradient(layers.remat, transform), expected)


def test_patches_of_libraries_and_the_environment_are_seen(monkeypatch):
    gelu, module = nn.GELU(), types.ModuleType("my_settings")
    module.SCALE = 1
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def plain(x):
        from my_settings import SCALE

        return gelu(x) * math.tau * SCALE + float(os.getenv("A", "0")) + float(os.environ.get("B", "0"))

    f = jit(plain)
    changes = [
        lambda: None,
        lambda: monkeypatch.setattr(math, "tau", 3),
        lambda: monkeypatch.setattr(module, "SCALE", 2),
        lambda: monkeypatch.setenv("A", "1"),
        lambda: monkeypatch.setenv("B", "1"),
        lambda: monkeypatch.setattr(F, "gelu", lambda x, approximate: x),
        lambda: monkeypatch.setattr(nn.GELU, "forward", lambda self, x: -x),
    ]
    for change in changes:
        change()
        assert_close([f(X), f(X)], [plain(X)] * 2)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: y * 2):
        assert_close(f(X), plain(X))
    assert f.compiles == len(changes) + 1


def test_a_tied_weight_counts_once():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).requires_grad_(False)
    net[1].weight = net[0].weight
    penalty = lambda: sum(p.square().sum() for p in net.parameters())  # noqa: E731
    assert_close(jit(penalty)(), penalty())


def test_requires_grad_is_seen_without_grad_mode():
    net = nn.Linear(3, 3)
    trained = lambda: sum(p.sum() for p in net.parameters() if p.requires_grad)  # noqa: E731
    f = jit(trained)
    with torch.no_grad():
        assert_close(f(), trained())
        net.bias.requires_grad_(False)
        assert_close(f(), net.weight.sum())


class Trainer:
    def __init__(self):
        self.scale, self.steps, self.history, self.batches = 2, 0, [], iter(range(99))
        self.options = {"shift": 1, "seen": 0}

    def loss(self, x):
        return x * self.scale + self.options["shift"]

    def fit(self, f):
        self.steps += 1
        self.history.append((time.time(), f(X), next(self.batches), random.random()))
        self.options["seen"] = self.steps


def test_state_that_the_function_does_not_read_traces_nothing(traces):
    trainer, stats = Trainer(), types.SimpleNamespace(scale=2, step=0)
    trainer.history = collections.deque(maxlen=0)
    for f in jit(trainer.loss), jit(lambda x: trainer.loss(x) * stats.scale):
        for stats.step in range(10):
            trainer.fit(f)
    assert len(traces) == 2


def test_going_back_to_an_earlier_state_traces_nothing_and_the_reason_is_named(traces):
    table = {"scale": 2}
    f = jit(lambda x: x * table["scale"])
    for table["scale"] in (2, 3, 2, 3):
        assert_close(f(X), X * table["scale"])
    assert len(traces) == 2 and f.reasons[1] == "table (captured by <lambda>)['scale']: 2 -> 3"


@pytest.mark.parametrize("compile", ["trace", True])
@pytest.mark.quick("trace")
def test_a_train_step_follows_the_users_module(compile):
    scope = notebook("""
SHIFT = 0.0
def helper(x): return x + SHIFT
class Inner(nn.Module):
    scale = 1.0
    def __init__(self):
        super().__init__()
        self.w = layers.weight(4, std=1.0)
    def forward(self, x):
        return helper(x * self.w).tanh() * self.scale * (1 if self.training else 2)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.inner = layers.Embedding(4, 4, std=1.0), Inner()
    def forward(self, tokens, context):
        return context.block(self.inner, self.embed(tokens))
net = Net()
""")
    optimizer, batch = zoo.optim.sgd(0.1), zoo.Batch.from_tokens(torch.tensor([[0, 1, 3, 2]]))
    state = zoo.TrainState.create(layers.init(scope["net"]), optimizer)
    step, eager = (zoo.train_step(scope["net"], optimizer, compile=how) for how in (compile, False))
    cells = ["", "net.eval()", "net.inner.scale = 3.0", "SHIFT = 1.0", "def helper(x): return -x"]
    losses = set()
    for cell in cells if compile == "trace" else cells[:2]:
        exec(cell, scope)
        (new, metrics), (expected, _) = step(state, batch), eager(state, batch)
        assert_close(new.params, expected.params)
        losses.add(float(metrics["loss"]))
        assert step.evaluate(state, [batch]) == pytest.approx(float(metrics["loss"])) if compile == "trace" else True
    assert len(losses) == step.compiles > 1


def test_a_float8_step_follows_the_users_module():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.out = layers.Embedding(16, 16, std=1.0), layers.Linear(16, 16)

        def forward(self, tokens, context):
            return self.out(self.embed(tokens)) * self.training

    net, optimizer, batch = Net(), zoo.optim.sgd(0.1), zoo.Batch.from_tokens(torch.arange(8))
    step = zoo.train_step(net, optimizer, precision="float8", compile="trace")
    state = zoo.TrainState.create(layers.init(net), optimizer)
    assert step(state, batch)[1]["grad_norm"] > 0
    net.eval()
    assert step(state, batch)[1]["grad_norm"] == 0


def test_a_patched_model_follows_its_patch():
    model, table, tokens = zoo.Model(dataclasses.replace(zoo.preset("tiny"), layers=1)), {"s": 1}, torch.arange(4)
    patched, params = zoo.patch(model, {"embed": lambda x, context: x + table["s"]}), model.init()
    f = jit(lambda params: patched(params, tokens))
    for table["s"] in (1, 0):
        assert_close(f(params), patched(params, tokens))


def test_dicts_keep_the_callers_order():
    def product(params, x):
        for w in params.values():
            x = (x @ w).tanh()
        return x, list(params)

    params, f = {f"layer{i}": torch.randn(3, 3) for i in range(12)}, jit(product)
    for given in (params, dict(reversed(params.items())), params):
        assert_close(f(given, X)[0], product(given, X)[0])
        assert f(given, X)[1] == list(given)
    assert f.compiles == 2
    assert jit(lambda **named: list(named))(b=X, a=X) == ["b", "a"]


def test_an_order_that_gives_the_same_graph_compiles_nothing():
    def update(params):
        each = {name: layers.scan(lambda c, _: (c * 2, None), w, length=2)[0] for name, w in params.items()}
        return {name: layers.remat(torch.sin)(w) + params["a"] for name, w in each.items()}

    f = jit(update, donate=0)
    for names in ("ab", "ba"):
        params = {name: torch.randn(2) for name in names}
        expected, homes = update(params), [w.data_ptr() for w in params.values()]
        new = f(params)
        assert_close(new, expected)
        assert list(new) == list(names) and [w.data_ptr() for w in new.values()] == homes
    assert f.compiles == 1


def test_a_train_steps_loss_sees_the_callers_order_and_any_order_shares_the_step():
    def loss(model, params, batch, *, mesh, seed):
        return sum(w.sum() * i for i, w in enumerate(params.values())), 1, {}

    optimizer = zoo.optim.adamw(0.1)
    state = zoo.TrainState.create({name: torch.ones(2) for name in "cab"}, optimizer, freeze="c")
    assert zoo.train_step(nn.Identity(), optimizer, loss=loss, compile="trace")(state, X)[1]["loss"] == 6
    model = zoo.Model(dataclasses.replace(zoo.preset("tiny"), layers=1))
    step, params = zoo.train_step(model, optimizer, compile="trace"), model.init()
    for given in (params, dict(reversed(params.items()))):
        step(zoo.TrainState.create(given, optimizer), zoo.Batch.from_tokens(torch.arange(8)))
    assert step.compiles == 1


# (the program, what f(x) does, and an expression for what it leaves behind)
WRITES = {
    "a dict's tensor": ("d = {'h': torch.zeros(3)}", "d['h'] = d['h'] + x; return d['h'] * 2", "d"),
    "a new key": ("d = {}", "d['y'] = x * 2; return x", "d"),
    "a deleted key": ("d = {'a': X, 'b': X}", "return x * d.pop('a', 2)", "d"),
    "a log": ("d = []", "d.append((x * 2, 1)); return x", "d"),
    "a stack": ("d = [X]", "d.append(d.pop() * x); return d[0] + 1", "d"),
    "an attribute": ("d = types.SimpleNamespace()", "d.y = x * 2; return x", "vars(d)"),
    "a module's attribute": (
        "n = nn.Linear(3, 3).requires_grad_(False)",
        "n.last = n(x); return n.last * 2",
        "n.last",
    ),
    "a hook": (
        "d = {}; n = nn.Tanh(); n.register_forward_hook(lambda m, i, y: d.update(y=y))",
        "n(x * 2); return x * d['y']",
        "d",
    ),
    "a hook's list": (
        "d = []; n = nn.Tanh(); n.register_forward_hook(lambda m, i, y: d.append(y))",
        "d.clear(); n(x * 2); return x * d[0]",
        "d",
    ),
    "a global": ("Y = None", "global Y; Y = x * held; return x", "Y"),
    "a counter that is read": ("d = {'n': 0}", "d['n'] += 1; return x * d['n']", "d"),
    "a counter beside a tensor": ("d = {'n': 0, 'w': X}", "d['n'] += 1; return x * d['w'] * d['n']", "d"),
    "a length that is read": ("d = []", "d.append(0); return x * len(d)", "d"),
    "a first call": ("first = True", "global first; s = 2 if first else 3; first = False; return x * s", "first"),
    "a class's counter": ("class C: n = 0", "C.n += 1; return x * C.n", "C.n"),
    "a memo": ("d = {}", "d.setdefault(3, torch.arange(3.0)); return x * d[3]", "d"),
    "a method's memo": (
        "d = {}\n" + NET.format("x * (d[3] if 3 in d else d.setdefault(3, torch.arange(3.0)))"),
        "return n(x)",
        "d",
    ),
    "a cache with its length": (
        "class C: size, tables = 0, None",
        "\n    if C.size < 3: C.size, C.tables = 3, (torch.arange(3.0), x.cos())"
        "\n    return x * C.tables[0] + C.tables[1]",
        "C.tables",
    ),
    "a list that a module fills": (
        "d = []\n" + NET.format("d.append(x.sin()) or x * 2"),
        "d.clear(); return n(n(x)) + sum(d)",
        "d",
    ),
    "a running sum in a global": ("Y = torch.zeros(3)", "global Y; Y = Y + x; return Y * 2", "Y"),
    "a tally": ("calls = 0", "global calls; calls += 1; return x * held", "calls"),
    "a tally in an object": ("class C: pass\nc = C(); c.n = 0", "c.n += 2; return x", "c.n"),
    "a tally in a list": ("d = [0]", "d[0] += 1; return x", "d"),
    "a tally of floats": ("d = {'t': 0.0}", "d['t'] += 0.1; return x", "d"),
    "a log of numbers": ("d = []", "d.append(len(x)); return x", "d"),
    "a tensor from inside grad": (
        "d = {}",
        "return grad(lambda x: d.update(y=x * 2) or x.sin().sum())(x)",
        "d['y'].detach()",
    ),
}


def block(f):
    return lambda x: layers.Context.create(torch.zeros(1, dtype=torch.long)).block(f, x)


WAYS = {
    "jit": lambda f: jit(lambda x: f(x) + f(x + 1)),
    "blocks": lambda f: jit(lambda x: block(f)(x) + block(f)(x + 1)),
    "remat": lambda f: lambda x: layers.remat(f)(x) + layers.remat(f)(x + 1),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", WRITES)
def test_writes_are_made_once_for_each_call(name, way):
    program, body, left = WRITES[name]

    def history(wrap):
        torch.manual_seed(0)
        scope = notebook(f"{program}\ndef f(x): {body}")
        f = wrap(scope["f"])
        return [(f(X * i), copy.deepcopy(eval(left, scope))) for i in range(3)]

    assert_close(history(WAYS[way]), history(lambda f: lambda x: f(x) + f(x + 1)))


def test_tallies_count_calls_and_steps_with_one_trace(traces):
    counts, log = {"steps": 0}, []

    def step(c, _):
        counts["steps"] += 1
        return layers.remat(lambda c: log.append("block") or c.sin())(c), None

    f = jit(grad(lambda x: layers.scan(step, x, length=5)[0].sum()))
    f(X)
    first = len(traces)
    f(X), f(X)
    assert (counts["steps"], log, len(traces)) == (15, ["block"] * 15, first)
    counts["steps"] = X
    with pytest.raises(RuntimeError, match="in place"):
        f(X)


def test_each_call_stores_an_object_of_its_own():
    holder, options = types.SimpleNamespace(), {"a": 1}

    def f(x):
        holder.stats, holder.names, holder.options = types.SimpleNamespace(n=0), {"a"}, options

    f = jit(f)
    for _ in range(2):
        f(X)
        assert holder.stats.n == 0 and holder.names == {"a"} and holder.options is options
        holder.stats.n = 1
        holder.names.add("b")


def test_writes_before_an_error_are_kept():
    table = {"failed": False}

    def f(x):
        table["failed"] = True
        raise KeyError

    with pytest.raises(KeyError):
        jit(f)(X)
    assert table["failed"]


def test_a_cached_function_keeps_no_stand_in():
    table = functools.cache(lambda n: torch.arange(float(n)))
    f = jit(lambda x: x * table(3) + block(lambda x: x * table(3))(x))
    for x in (X, X[None]):
        assert_close(f(x), 2 * x * table(3))
        table.cache_clear()


@pytest.mark.parametrize("eager_first", [False, True])
@pytest.mark.parametrize(
    "table",
    [
        "table = functools.lru_cache(lambda n: torch.arange(float(n)))",
        "d = {}\ndef table(n): return d[n] if n in d else d.setdefault(n, torch.arange(float(n)))",
    ],
)
def test_eager_and_traced_code_share_a_cache(table, eager_first):
    f = grad(notebook(f"{table}\n{NET.format('(x * table(3)).sin().sum()')}")["n"])
    runs = [f, jit(f), jit(block(f)), f][not eager_first :]
    assert_close([run(X) for run in runs], [(X * (X - 1)).cos() * (X - 1)] * len(runs))


@pytest.mark.parametrize("append", ["logs[name].append(x * 2)", "logs.setdefault(name, []).append(x * 2)"])
def test_a_log_for_each_name_may_grow(append, traces):
    scope = notebook(f"logs = collections.defaultdict(list)\ndef f(x):\n    for name in 'ab': {append}")
    f = jit(scope["f"])
    for i in range(5):
        f(X * i)
    assert_close(dict(scope["logs"]), {name: [X * i * 2 for i in range(5)] for name in "ab"})
    assert len(traces) == 2


def test_a_growing_list_that_is_read_is_warned_of():
    history = []
    f = jit(lambda x: history.append(x + sum(history)))
    with pytest.warns(UserWarning, match="traced again on every call"):
        for _ in range(9):
            f(X)


def test_a_stored_tensor_is_not_donated_to_and_may_come_to_require_grad():
    last, spare = {}, torch.zeros(3)
    with pytest.warns(UserWarning, match="not reused"):
        jit(lambda x, spare: last.update(y=x * 2), donate=1)(X, spare)
    f = jit(lambda: (last["y"] * 2).sum())
    f(), f(), last["y"].requires_grad_()
    assert f().requires_grad and not spare.any()


def test_each_call_shows_whether_what_it_stores_has_a_gradient():
    def layer(x, aux):
        aux["loss"] = x.square().sum() if x.max() > 3 else x.new_zeros(())
        return x.sin()

    f = grad(lambda x: layers.remat(layer)(x, aux := {}).sum() + aux["loss"])
    assert_close(f(X), X.cos())
    with pytest.warns(UserWarning, match="recomputes nothing"):
        assert_close(f(X + 1), (X + 1).cos() + 2 * (X + 1))


def test_a_module_in_a_train_step_may_keep_a_cache():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.cache = layers.Embedding(4, 4, std=1.0), {"size": 0}

        def forward(self, tokens, context):
            if self.cache["size"] < (size := tokens.shape[1]):
                self.cache.update(size=size, table=torch.arange(float(size)).cos())
            self.cache["last"] = hidden = self.embed(tokens) * self.cache["table"][:size, None]
            return hidden

    def losses(compile):
        net, optimizer = Net(), zoo.optim.sgd(0.1)
        step, state = (
            zoo.train_step(net, optimizer, compile=compile),
            zoo.TrainState.create(layers.init(net), optimizer),
        )
        batches = [zoo.Batch.from_tokens(torch.arange(n)[None] % 4) for n in (4, 4, 4, 8, 4)]
        return [(step(state, batch)[1]["loss"], net.cache["last"].detach()) for batch in batches]

    assert_close(losses("trace"), losses(False))


@pytest.mark.parametrize(
    "program",
    [
        "S = 1\ndef h(x): return x * S\ndef f(x):\n    global S\n    S = 2; y = h(x * held); S = 1\n    return y",
        "n = nn.Sequential(nn.Linear(3, 3), nn.Dropout()).requires_grad_(False)\nclass C: m = n\n"
        "def f(x): n.eval(); y = C.m[1](x); n.train(); return y",
    ],
)
def test_a_passing_change_that_the_function_would_miss_is_refused(program):
    with pytest.raises(RuntimeError, match="which it also reaches in another way"):
        jit(notebook(program)["f"])(X)


def test_a_detached_tensor_is_stored_and_the_rest_recomputed():
    log, runs, w = [], [], torch.ones(3, requires_grad=True)
    f = layers.remat(lambda x: runs.append(None) or log.append((x * w).detach()) or (x * w).sin())
    f(X).sum().backward()
    assert len(runs) == 3 and len(log) == 1 and not log[0].requires_grad
    assert_close((w.grad, log[0]), (X * X.cos(), X))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_loops_first_step_may_fill_a_cache(reverse):
    def loss(x):
        memo = {}
        step = lambda c, row: (c.sin() * memo.setdefault("scale", 2) + row, c)  # noqa: E731
        carry, ys = layers.scan(step, x, x[:, None] * x, reverse=reverse)
        return carry.sum() + (ys * X[:, None]).sum()

    assert_close(jit(grad(loss))(X), grad(loss)(X))


def test_what_is_named_but_not_read_traces_nothing(traces):
    options, stats = {"scale": 2, "step": 0, "name": "gelu", "timed": False}, Trainer()

    def f(x):
        if options["timed"]:
            print(time.time(), file=open("times", "a"))  # noqa: SIM115
        activation = options["name"]
        return getattr(F, activation)(stats.loss(x)) * options.get("scale", 1)

    f = jit(f)
    for options["step"] in range(3):
        stats.steps += 1
        f(X)
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("folder", "beside", "expected"),
    [("site-packages", "a", "LIBRARY"), ("target", "a-1.dist-info", "LIBRARY"), ("project", "a.egg-info", "USER")],
)
def test_a_library_is_known_wherever_it_is_installed(folder, beside, expected, tmp_path, monkeypatch):
    (tmp_path / folder / beside).mkdir(parents=True)
    module = types.SimpleNamespace(__file__=str(tmp_path / folder / "package" / "__init__.py"))
    monkeypatch.setitem(sys.modules, "package", module)
    assert origin.__wrapped__("package").name == expected


def test_a_module_that_is_imported_late_is_watched(tmp_path, monkeypatch):
    (tmp_path / "late_settings.py").write_text("SCALE = 2")
    monkeypatch.syspath_prepend(tmp_path)

    def f(x):
        import late_settings

        return x * late_settings.SCALE

    f = jit(f)
    f(X)
    sys.modules["late_settings"].SCALE = 3
    assert_close(f(X), X * 3)
    del sys.modules["late_settings"]


def test_a_write_is_repeated_without_a_trace(traces):
    table, log = {"done": False}, []

    def f(x, out):
        table["done"], out["y"] = True, x * 2
        log.append(x + 1)

    f = jit(f)
    for i in range(3):
        table["done"], out = False, {}
        f(X * i, out)
        assert table["done"] and out["y"].equal(X * i * 2) and log[i].equal(X * i + 1)
    assert len(traces) == 1


@pytest.mark.parametrize("policy", ["none", "full"])
@pytest.mark.parametrize("compile", [False, "trace", True])
@pytest.mark.quick("False-*", "trace-*")
def test_a_blocks_write_keeps_its_gradient(policy, compile):
    def layer(x, w, aux):
        aux["loss"] = aux.get("loss", 0) + (x * w).square().sum()
        return (x * w).sin()

    def loss(w, call):
        aux, x = {}, X
        for _ in range(3):
            x = call(layer, x, w, aux)
        return x.sum() + aux["loss"]

    ours = lambda w: loss(w, layers.Context.create(torch.zeros(1, dtype=torch.long), remat=policy).block)  # noqa: E731
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        found = parallel.jit(grad(ours), compile=compile)(X / 3)
    assert_close(found, grad(loss)(X / 3, lambda f, *args: f(*args)))
    assert any("'loss' in aux" in str(each.message) for each in told) == (policy == "full" and not compile)


def test_a_stored_tensor_does_not_keep_an_eager_graph_alive():
    def run():
        holder = nn.Linear(3, 3)
        with pytest.warns(UserWarning, match="recomputes nothing"):
            layers.remat(lambda x: setattr(holder, "last", holder(x).sin()) or holder.last.cos())(X).sum()
        return weakref.ref(holder)

    alive = run()
    gc.collect()
    assert alive() is None


def test_a_failed_trace_leaves_no_stand_in_behind():
    table = {"y": None}
    with pytest.raises(RuntimeError, match="no value yet"):
        jit(lambda x: table.update(y=x, z=x) or x.sum().item())(X)
    assert table == {"y": None}


def test_a_write_that_the_function_would_miss_is_refused():
    def f(a, b):
        a["w"] = a["w"] * 2
        return b["w"]

    table = {"w": X}
    with pytest.raises(RuntimeError, match="changes 'w' in a, which it also reaches in another way"):
        jit(f)(table, table)
    assert table["w"] is X


def test_a_tensor_stored_under_vmap_is_not_kept():
    log = []
    with pytest.warns(UserWarning, match=r"stores a tensor as log \(captured by <lambda>\)"):
        jit(vmap(lambda x: log.append(x) or x))(X)
    assert log == []


@pytest.mark.parametrize("body", ["d.append(c)", "d.append(1); c = c * len(d)", "c = c * random.random()"])
@pytest.mark.parametrize("how", ["jit", "checkpoint"])
def test_a_loop_refuses_state_that_changes_from_step_to_step(body, how):
    step = notebook(f"d = []\ndef step(c, _): {body}; return c.sin(), None")["step"]
    f = lambda x: layers.scan(step, x, length=4, checkpoint=how == "checkpoint")[0].sum()  # noqa: E731
    f(X)  # where it runs once for each step, it may
    with pytest.raises(RuntimeError, match=r"scan's body (changes d |reads a random generator)"):
        (jit if how == "jit" else grad)(f)(X)


SOURCES = {
    "random": ("random.seed(0)", "random.random()"),
    "Random": ("r = random.Random(0)", "r.choice([1, 1, 1, 2])"),
    "numpy": ("np.random.seed(0)", "np.random.rand()"),
    "numpy's Generator": ("r = np.random.default_rng(0)", "r.random()"),
    "iterator": ("r = itertools.chain([1, 1], itertools.count(2))", "next(r)"),
    "array": ("r = np.ones(1)", "np.add(r, 1, out=r)[0]"),
}


@pytest.mark.parametrize("name", SOURCES)
def test_what_changes_on_every_call_is_followed_with_a_warning(name):
    def results(wrap):
        f = wrap(notebook("{}\nf = lambda x: x * {}".format(*SOURCES[name]))["f"])
        return [f(X) for _ in range(4)]

    with pytest.warns(UserWarning, match="traced again on every call.*it reads (a random generator|an it|an array)"):
        assert_close(results(jit), results(lambda f: f))


def test_the_clock_and_files_are_read_on_every_call(tmp_path):
    path = tmp_path / "scale"
    clock, file = jit(lambda: time.perf_counter_ns()), jit(lambda x: x * int(path.read_text()))
    with pytest.warns(UserWarning, match="it reads the clock, time"):
        assert clock() < clock()
    with pytest.warns(UserWarning, match="it reads a file, path"):
        for scale in (2, 3):
            path.write_text(str(scale))
            assert_close(file(X), X * scale)


@pytest.mark.parametrize("source", ["random.Random().random()", "np.random.default_rng().random()"])
def test_a_generator_without_a_seed_is_made_on_every_call(source):
    f = jit(notebook(f"f = lambda: {source}")["f"])
    with pytest.warns(UserWarning, match="it reads the system's randomness"):
        assert f() != f()


def test_a_number_that_keeps_changing_is_named():
    f, table = jit(lambda x: x * table["step"]), {}
    with pytest.warns(
        UserWarning, match=r"every call, which is slow: table \(captured by <lambda>\)\['step'\]: 6 -> 7"
    ):
        for table["step"] in range(8):
            f(X)


@pytest.mark.parametrize(
    "source", ["torch.rand(3, generator=g)", "random.random()", "np.random.rand()", "n(torch.ones(3))"]
)
def test_recomputation_draws_the_same_numbers_from_a_generator(source):
    program = "g = torch.Generator().manual_seed(0); random.seed(0); np.random.seed(0)\n"
    program += NET.format("torch.rand(3, generator=g)") + f"\nf = lambda x: x.sin() * {source}"

    def run(wrap):
        f = wrap(notebook(program)["f"])
        return grad(lambda x: f(f(x)).sum())(X), f(X)

    assert_close(run(layers.remat), run(lambda f: f))


def test_recomputation_refuses_an_iterator():
    numbers = itertools.count(2)
    with pytest.raises(RuntimeError, match="takes values from the iterator numbers"):
        grad(lambda x: layers.remat(lambda x: x.sin() * next(numbers))(x).sum())(X)


def twice_the_same(x):
    with torch.random.fork_rng(devices=[]):
        first = torch.rand(3)
    return first - torch.rand(3)


def seeded_in_a_fork(x):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return torch.rand(3)


@pytest.mark.parametrize(
    "f", [lambda x: (torch.manual_seed(0), torch.rand(3))[1], lambda x: torch.seed(), twice_the_same, seeded_in_a_fork]
)
@pytest.mark.parametrize("wrap", [lambda f: f, block])
def test_seeding_is_refused_every_time(f, wrap):
    jitted = jit(wrap(f))
    for _ in range(3):
        with pytest.raises(RuntimeError, match="Seed it before the call"):
            jitted(X)


@pytest.mark.parametrize("compile", ["trace", True])
def test_the_global_generator_gives_eagers_numbers(compile):
    def f(x):
        torch.rand(2)
        return F.dropout(x + torch.randn(3), 0.5) * block(lambda x: x + torch.rand_like(x))(x), torch.randint(9, (2,))

    def results(f):
        torch.manual_seed(0)
        return f(X), f(X), torch.rand(1)

    assert_close(results(parallel.jit(f, compile=compile)), results(f))


def test_another_thread_may_draw_during_a_trace():
    def f(x):
        thread = threading.Thread(target=torch.rand, args=(3,))
        thread.start(), thread.join()
        return x + torch.rand(3)

    assert (jit(f)(X) > X).all()


def assign_data(x):
    y = x * 0.7
    y.data = y.data.round()
    return y


def through_backward(x):
    x.requires_grad_().square().sum().backward()


def test_what_reaches_no_operator_is_refused():
    weight = nn.Parameter(torch.ones(3))
    weight.grad = torch.full((3,), 5.0)
    with pytest.raises(RuntimeError, match=r"assigns to a tensor's \.data"):
        jit(assign_data)(X)
    with pytest.raises(RuntimeError, match=r"uses the \.grad of"), torch.no_grad():
        jit(lambda: nn.utils.clip_grad_norm_([weight], 1.0))()
    with pytest.raises(RuntimeError, match=r"uses the \.grad of"):
        jit(through_backward)(X.clone())
    with pytest.raises(RuntimeError, match="in place"):
        jit(lambda x: x.data.mul_(2))(X.clone())


def test_data_and_grad_of_a_tensor_made_inside_work():
    def f(x):
        leaf = x.detach().requires_grad_()
        y = leaf * 0.7
        y.data.round_()
        y.square().sum().backward()
        return y.detach(), leaf.grad

    assert_close(jit(f)(X), f(X))


def test_an_eager_step_refuses_to_overwrite_what_its_loss_closes_over():
    params = {"w": torch.ones(3)}

    def loss(model, own, batch, *, mesh, seed):
        return (own["w"] - params["w"] - batch).square().sum(), 1, {}

    optimizer = zoo.optim.sgd(0.1)
    for compile in (False, "trace"):
        step = zoo.train_step(nn.Identity(), optimizer, loss=loss, donate=True, compile=compile)
        with pytest.raises(ValueError, match="shares its memory"):
            step(zoo.TrainState.create(params, optimizer), X)
        assert params["w"].tolist() == [1] * 3


def test_recomputation_refuses_a_result_whose_gradient_would_be_lost():
    def normal(x):
        return torch.distributions.Normal(x, 1.0, validate_args=False)

    with pytest.raises(TypeError, match="inside a Normal"):
        grad(lambda x: layers.remat(normal)(x).mean.sum() + x.sum())(X)
    prior = normal(X)
    assert_close(grad(lambda x: layers.remat(lambda x, p: (x.sin(), p))(x, prior)[0].sum())(X), X.cos())


def store_on_each_rank():
    table, mesh = {"w": X}, parallel.Mesh(data=2, device="cpu")
    store = lambda x: table.update(y=x * table["w"].sum()) or x  # noqa: E731
    parallel.shard_map(store, mesh, parallel.P("data"), parallel.P("data"))(torch.arange(2.0))
    assert table["y"].tolist() == [6 * mesh.rank]


def train_with_each_ranks_own_order():
    model, optimizer = zoo.Model(dataclasses.replace(zoo.preset("tiny"), layers=1)), zoo.optim.sgd(0.1)
    mesh, batch = parallel.Mesh(data=2, device="cpu"), zoo.Batch.from_tokens(torch.arange(16).view(2, 8))
    params = dict(sorted(model.init().items(), reverse=bool(mesh.rank)))
    new, _ = zoo.train_step(model, optimizer, mesh, compile="trace")(
        zoo.TrainState.create(params, optimizer, mesh=mesh), batch
    )
    expected, _ = zoo.train_step(model, optimizer, compile=False)(zoo.TrainState.create(params, optimizer), batch)
    assert_close(parallel.gather(new.params), expected.params)


def on_two_ranks():
    store_on_each_rank()
    train_with_each_ranks_own_order()


def test_writes_and_orders_on_real_processes():
    run_ranks(on_two_ranks, 2)


def test_a_large_table_is_watched_with_a_warning_unless_it_cannot_change():
    table = np.zeros(1_000_000)
    with pytest.warns(UserWarning, match=r"reads table \(captured by <lambda>\), which is so large"):
        jit(lambda x: x + table[3])(X)
    table.flags.writeable = False
    assert_close(jit(lambda x: x + table[3])(X), X)
