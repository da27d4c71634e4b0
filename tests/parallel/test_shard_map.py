"""Specs, replication and closures. Each check takes a mesh with axes "a" and "b"; test_mesh.py gives it real ones."""

import collections
import dataclasses
import functools

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import parallel
from parallel import Mesh, P, psum, shard_map

Pair = collections.namedtuple("Pair", "left right")
jit = functools.partial(parallel.jit, compile="trace")


def compiled(f):
    torch.compiler.reset()
    return torch.compile(f, fullgraph=True, backend="aot_eager")


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def same_derivatives(f, whole, *args, modes=()):
    def derivatives(f):
        gradients = grad(lambda args: f(*args).sin().sum())
        return lambda *args: (f(*args), gradients(args))

    for mode in (lambda f: f, *modes):
        assert_close(mode(derivatives(f))(*args), derivatives(whole)(*args))
    assert_close(jvp(f, args, args), jvp(whole, args, args))


def check_blocks_follow_the_spec(mesh):
    a, b = mesh.shape.values()
    x = torch.arange((a * b) ** 2 * 2.0).view(a * b, -1)
    for spec in (P(), P("a"), P(None, "b"), P("b", "a"), P(("a", "b")), P(None, ("b", "a"))):
        seen = shard_map(lambda x: x[None, None], mesh, spec, P("a", "b"))(x)
        for i in range(a):
            for j in range(b):
                block, place = x, {"a": i, "b": j}
                for dim, names in enumerate(spec._dims):
                    for name in names:
                        block = block.chunk(mesh.shape[name], dim)[place[name]]
                assert_close(seen[i, j], block)
        same_derivatives(shard_map(torch.sin, mesh, spec, spec), torch.sin, x.double())


def check_matrix_product(mesh):
    f = shard_map(lambda x, w: psum(x @ w, "b"), mesh, (P("a", "b"), P("b")), P("a"), check_replicated=True)
    same_derivatives(f, torch.matmul, randn(12, 12), randn(12, 5), modes=[jit])


def check_replicated_inputs_and_outputs(mesh):
    a, b = mesh.shape.values()
    same_derivatives(shard_map(torch.sin, mesh, P(), P()), torch.sin, randn(3))
    same_derivatives(shard_map(torch.sin, mesh, P(), P("b")), lambda x: x.sin().repeat(b), randn(3))
    same_derivatives(shard_map(lambda x: psum(x, ("a", "b")), mesh, P(), P()), lambda x: x * a * b, randn(3))
    same_derivatives(shard_map(lambda x: x, mesh, P("a"), P("a")), lambda x: x, randn(12))


def check_gradient_scheme(mesh):
    """Inside the map psum transposes to psum, so differentiate the local loss and sum the gradients."""
    x, w, both = randn(12, 3), randn(3), ("a", "b")

    def loss(w, x):
        return (x @ w).sin().sum()

    step = shard_map(lambda w, x: psum(grad(loss)(w, x), both), mesh, (P(), P(both)), P())
    same_derivatives(step, grad(loss), w, x, modes=[jit])
    ones = shard_map(grad(lambda x: psum(x.sum(), both)), mesh, P(both), P(both))(x)
    assert_close(ones, torch.full_like(x, mesh.size))


def pytree_functions(mesh):
    def local(tree, power, nothing):
        total = psum((tree["rows"].left * tree["w"][0]).sum(), "a")
        return {"total": total, "rest": [tree["rows"].right ** power, nothing], "name": "text", "count": 3}

    out_specs = {"rest": P(None, "b"), "name": None, "count": None, "total": P()}
    mapped = shard_map(local, mesh, ({"w": None, "rows": Pair(P("a"), P(None, "b"))}, None, P("a")), out_specs)

    def f(x, w):
        result = mapped({"rows": Pair(x, x), "w": [w]}, 2, None)
        assert (result["name"], result["count"], result["rest"][1]) == ("text", 3, None)
        return result["total"] * result["rest"][0] / 100

    return f, lambda x, w: (x * w).sum() * x**2 / 100


def check_pytrees(mesh):
    same_derivatives(*pytree_functions(mesh), randn(12, 12), randn(12), modes=[jit])


def check_pytrees_compiled(mesh):
    same_derivatives(*pytree_functions(mesh), randn(12, 12), randn(12), modes=[compiled])


@dataclasses.dataclass
class Holder:
    w: torch.Tensor


def check_closures(mesh):
    linear, holder, x = torch.nn.Linear(3, 3).double(), Holder(randn(3).requires_grad_()), randn(12, 3)
    derived = holder.w.exp()

    def f(x, other):
        return (linear(x) * derived + other.w).sin()

    wanted = linear.weight, linear.bias, holder.w
    for form in (f, jit(f)):
        got = shard_map(form, mesh, (P(("a", "b")), P()), P(("a", "b")))(x, holder)
        gradients = [torch.autograd.grad(y.square().sum(), wanted, retain_graph=True) for y in (got, f(x, holder))]
        assert_close(*gradients)


def check_closures_compiled(mesh):
    linear, x = torch.nn.Linear(3, 3).double(), randn(12, 3)
    got = compiled(shard_map(linear, mesh, P("a"), P("a")))(x)
    assert_close(*(torch.autograd.grad(y.sin().sum(), list(linear.parameters())) for y in (got, linear(x))))


def check_hidden_tensor(mesh):
    """A tensor that no walk of the closure finds gets its true gradient, or the call raises."""

    def loss(w, x, hide):
        hidden = hide(w)
        return shard_map(lambda x: psum((x * next(hidden)).sum(), ("a", "b")), mesh, P(("a", "b")), P())(x)

    def hidden_in_result(w):
        hidden = iter([w])
        return shard_map(lambda x: next(hidden), mesh, P(), P("a", "b"))(x).sum()

    x, w = randn(12, 1), randn(1, 1)
    calls = [
        (lambda: grad(loss)(w, x, lambda w: iter([w])), x.sum()),
        (lambda: jit(grad(lambda w, x: loss(w, x, lambda w: iter([w * 2]))))(w, x), 2 * x.sum()),
        (lambda: torch.autograd.grad(loss(v := w.clone().requires_grad_(), x, lambda w: iter([w])), v)[0], x.sum()),
        (lambda: grad(hidden_in_result)(w), torch.tensor(mesh.size).double()),
    ]
    for call, expected in calls:
        if mesh._groups is None:
            assert_close(call(), expected.expand(1, 1))
        else:
            with pytest.raises(RuntimeError, match="Pass it as an argument"):
                call()


def _check_switch(mesh, modes):
    both, x = ("a", "b"), randn(12)
    x[0] = torch.nan
    wrong = shard_map(torch.sin, mesh, P(both), P(), check_replicated=True)
    right = shard_map(lambda x: parallel.all_gather(x, both, tiled=True), mesh, P(both), P(), check_replicated=True)
    for mode in modes:
        assert_close(mode(right)(x), mode(lambda x: x * 1)(x), equal_nan=True)
        with pytest.raises(RuntimeError, match=r"replicated over '[ab]', but the ranks hold different values"):
            mode(wrong)(x)


def check_replication_switch(mesh):
    modes = [lambda f: f, jit, lambda f: grad(lambda x: f(x).sum()), lambda f: lambda x: vmap(f)(x[None])]
    _check_switch(mesh, modes)


def check_replication_switch_compiled(mesh):
    _check_switch(mesh, [compiled])


def check_inputs_stay_as_they_were(mesh):
    x = randn(12)
    before = x.clone()
    for spec in (P(), P("a"), P(("a", "b"))):
        shard_map(lambda x: psum(x, ("a", "b")), mesh, spec, spec)(x).add_(1)
        shard_map(lambda x: parallel.all_gather(x, "b", tiled=True), mesh, spec, spec)(x).add_(1)
        shard_map(lambda x: psum(x, "a").add_(1) + psum(x, "b").add_(1), mesh, spec, spec)(x)
    assert_close(x, before)


def check_no_arguments(mesh):
    numbers = shard_map(lambda: parallel.axis_index(("a", "b"))[None], mesh, (), P(("a", "b")))()
    assert numbers.tolist() == list(range(mesh.size))


def check_errors(mesh):
    x, both = torch.zeros(12), ("a", "b")
    for in_specs, out_specs, args, message in [
        (P("c"), P(), [x], "no axis 'c', only a, b"),
        (P(), P("c"), [x], "out_specs has P\\('c'\\)"),
        (P(None, "a"), P(), [x], "too few dimensions"),
        (P(both), P(), [torch.zeros(13)], r"in_specs has P\(\('a', 'b'\)\).* shape \(13,\).* multiple of"),
        ((P(), P()), P(), [x], "matches the values"),
        (("a",), P(), [x], "must be a P"),
        (P("a"), P(), [3], "only a tensor can be split"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            shard_map(lambda x: x, mesh, in_specs, out_specs)(*args)


CHECKS = [f for name, f in list(globals().items()) if name.startswith("check_")]


@pytest.mark.parametrize("check", CHECKS)
def test_simulated(check):
    check(Mesh.simulated(a=2, b=3))


def test_maps_nest():
    inner = shard_map(lambda x: x * psum(x.sum(), ("a", "b")), Mesh.simulated(b=3), P(None, "b"), P(None, "b"))
    same_derivatives(shard_map(inner, Mesh.simulated(a=2), P("a"), P("a")), lambda x: x * x.sum(), randn(4, 6))


def test_an_error_under_compile_leaves_no_axis_behind():
    mapped = shard_map(lambda x: psum(x, "b"), Mesh.simulated(a=2), P("a"), P())
    with pytest.raises(Exception, match="no axis 'b'"):
        compiled(mapped)(torch.zeros(2))
    with pytest.raises(Exception, match="inside shard_map"):
        compiled(lambda x: psum(x, "a"))(torch.zeros(2))


def test_bad_specs_and_meshes():
    with pytest.raises(ValueError, match="only one dimension"):
        P("a", ("b", "a"))
    with pytest.raises(TypeError, match="None, the name of an axis"):
        P(0)
    with pytest.raises(TypeError, match=r"parallel\.Mesh or a DeviceMesh"):
        shard_map(torch.sin, {"a": 2}, P(), P())
