"""Each collective under each transform, against plain maths on whole tensors. test_mesh.py runs it on real ranks."""

import functools

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import layers
import parallel
from parallel import Mesh, P, shard_map


def _moved(x, pairs):
    senders = {to: sender for sender, to in pairs}
    return torch.stack([x[senders[i]] if i in senders else torch.zeros_like(x[i]) for i in range(len(x))])


def _ring(n):
    return [(i, (i + 1) % n) for i in range(n)]


def _each(x, n):
    return x.expand(n, *x.shape)


# name: (on one rank's x [n, 2n], the same on all ranks' x [n, n, 2n])
COLLECTIVES = {
    "psum": (lambda x, axis, n: parallel.psum(x, axis), lambda x, n: _each(x.sum(0), n)),
    "pmean": (lambda x, axis, n: parallel.pmean({"x": x}, axis)["x"], lambda x, n: _each(x.mean(0), n)),
    "all_gather": (lambda x, axis, n: parallel.all_gather(x, axis, dim=-1), lambda x, n: _each(x.permute(1, 2, 0), n)),
    "all_gather tiled": (
        lambda x, axis, n: parallel.all_gather(x, axis, dim=1, tiled=True),
        lambda x, n: _each(torch.cat(x.unbind(0), 1), n),
    ),
    "psum_scatter": (lambda x, axis, n: parallel.psum_scatter(x, axis), lambda x, n: x.sum(0)),
    "psum_scatter tiled": (
        lambda x, axis, n: parallel.psum_scatter(x, axis, dim=-1, tiled=True),
        lambda x, n: torch.stack(x.sum(0).chunk(n, 1)),
    ),
    "all_to_all": (lambda x, axis, n: parallel.all_to_all(x, axis, 0, 1), lambda x, n: x.permute(1, 2, 0)),
    "all_to_all tiled": (
        lambda x, axis, n: parallel.all_to_all(x, axis, 1, 0, tiled=True),
        lambda x, n: torch.stack(x.flatten(0, 1).chunk(n, 1)),
    ),
    "ppermute": (lambda x, axis, n: parallel.ppermute(x, axis, _ring(n)), lambda x, n: x.roll(1, 0)),
    "ppermute of one pair": (
        lambda x, axis, n: parallel.ppermute(x, axis, [(n - 1, 0)]),
        lambda x, n: _moved(x, [(n - 1, 0)]),
    ),
    "axis_index and axis_size": (
        lambda x, axis, n: x * parallel.axis_index(axis) + parallel.axis_size(axis) + parallel.psum(1, axis),
        lambda x, n: x * torch.arange(n, device=x.device)[:, None, None] + 2 * n,
    ),
}


def _loss(f):
    return lambda *xs: (y := f(*xs)).flatten().sin() @ torch.arange(y.numel(), dtype=y.dtype, device=y.device).cos()


def _grad(f):
    return grad(_loss(f), (0, 1))


def _backward(f):
    def run(*xs):
        xs = [x.clone().requires_grad_() for x in xs]
        return torch.autograd.grad(_loss(f)(*xs), xs)

    return run


def _jvp(f):
    return lambda *xs: jvp(f, xs, tuple(x.cos() for x in xs))


def _vmap(f):
    return lambda x, w: vmap(f, (-1, None))(torch.stack([x, x.cos()], -1), w)


def _compile(f):
    torch.compiler.reset()
    return torch.compile(f, fullgraph=True, backend="aot_eager")


def _same(f):
    return f


_jit = functools.partial(parallel.jit, compile="trace")

# name: (the transform of f, given the mode; the mode, which must change nothing)
OUTSIDE = {
    "value": (lambda f, _: f, None),
    "grad": (lambda f, _: _grad(f), None),
    "backward": (lambda f, _: _backward(f), None),
    "vmap": (lambda f, _: _vmap(f), None),
    "vmap of grad": (lambda f, _: _vmap(_grad(f)), None),
    "grad of vmap": (lambda f, _: _grad(_vmap(f)), None),
    "jvp": (lambda f, _: _jvp(f), None),
    "jvp of jvp": (lambda f, _: _jvp(_jvp(f)), None),
    "jvp of grad": (lambda f, _: _jvp(_grad(f)), None),
    "grad of grad": (lambda f, _: _grad(lambda x, w: sum(g.square().sum() for g in _grad(f)(x, w))), None),
    "jacrev": (lambda f, _: torch.func.jacrev(lambda x, w: f(x, w).flatten()[-3:], (0, 1)), None),
    "grad of remat": (lambda f, mode: _grad(mode(f)), layers.remat),
    "jit of grad": (lambda f, mode: mode(_grad(f)), _jit),
}
SLOW = {
    "jit of jvp": (lambda f, mode: mode(_jvp(f)), _jit),
    "jit of vmap of grad of remat": (lambda f, mode: mode(_vmap(_grad(layers.remat(f)))), _jit),
    "backward of compile": (lambda f, mode: _backward(mode(f)), _compile),
    "compile of grad": (lambda f, mode: mode(_grad(f)), _compile),
}
INDUCTOR = {"Inductor": (lambda f, mode: mode(_grad(f)), parallel.jit)}


def functions(mesh, axis, names, inside=_same):
    """f(x, w) by shard_map and by plain maths, and its arguments. w is closed over, so it is replicated."""
    n = torch.Size(mesh.shape[name] for name in ([axis] if isinstance(axis, str) else axis)).numel()
    local_forms, whole_forms = zip(*(COLLECTIVES[name] for name in names), strict=True)

    def sharded(x, w):
        def local(x):
            return torch.cat([(f((x * w).sin(), axis, n) * w[0]).tanh().flatten() for f in local_forms])

        return shard_map(inside(local), mesh, P(axis), P(axis))(x)

    def whole(x, w):
        blocks = (x.unflatten(0, (n, n)) * w).sin()
        return torch.cat([(f(blocks, n) * w[0]).tanh().flatten(1) for f in whole_forms], 1).flatten()

    return sharded, whole, tuple(torch.randn(shape).double().to(mesh.device) for shape in [(n * n, 2 * n), (2 * n,)])


def check_outside(mesh, axis, names, transform):
    sharded, whole, args = functions(mesh, axis, names)
    apply, mode = (OUTSIDE | SLOW | INDUCTOR)[transform]
    assert_close(apply(sharded, mode)(*args), apply(whole, _same)(*args))


# name: (the transform of a rank's function, the same of the whole one)
INSIDE = {
    # psum transposes to psum, so each rank gets its block of the gradient of the sum of all the ranks' losses.
    "grad": (lambda f: grad(lambda x: f(x).sin().sum()),) * 2,
    "jvp": (lambda f: lambda x: jvp(f, (x,), (x.cos(),))[1],) * 2,
    "vmap": (lambda f: lambda x: vmap(f, 1, 1)(torch.stack([x, x.cos()], 1)),) * 2,
    "remat": (layers.remat, _same),
    "grad of remat": (
        lambda f: grad(lambda x: layers.remat(f)(x).sin().sum()),
        lambda f: grad(lambda x: f(x).sin().sum()),
    ),
    "jit": (_jit, _same),
}


def check_inside(mesh, axis, names, transform, outer):
    local_form, whole_form = INSIDE[transform]
    sharded, whole, args = functions(mesh, axis, names, local_form)
    apply, mode = (OUTSIDE | SLOW)[outer]
    assert_close(apply(sharded, mode)(*args), apply(lambda x, w: whole_form(lambda x: whole(x, w))(x), _same)(*args))


def battery(axis, slow):
    """(check, its arguments after the mesh). All the collectives go into one function, which keeps it quick."""
    names = list(COLLECTIVES)
    yield from ((check_outside, axis, names, transform) for transform in (OUTSIDE | SLOW if slow else OUTSIDE))
    yield from ((check_inside, axis, names, inner, outer) for inner in INSIDE for outer in ("value", "grad"))
    if slow:
        yield check_inside, axis, names, "grad", "jit of grad"
        yield check_inside, axis, names, "remat", "backward of compile"


@pytest.mark.parametrize("name", COLLECTIVES)
def test_each_collective_alone(name):
    for transform in ("value", "grad", "jvp"):
        check_outside(Mesh.simulated(a=3), "a", [name], transform)


@pytest.mark.parametrize(
    ("sizes", "axis", "slow"),
    [
        ({"a": 1}, "a", False),
        ({"a": 2, "b": 3}, "b", False),
        ({"a": 2, "b": 2}, ("b", "a"), False),
        pytest.param({"a": 2, "b": 2}, ("b", "a"), True, marks=pytest.mark.slow),
    ],
    ids=["one rank", "one of two axes", "two axes", "two axes, traced"],
)
def test_battery(sizes, axis, slow):
    for check, *args in battery(axis, slow):
        print(args[2:])
        check(Mesh.simulated(**sizes), *args)


def check_other_dtypes(mesh):
    n, names = mesh.size, tuple(mesh.shape)

    def local(x):
        odd = x % 2 == 1
        moved = parallel.ppermute((x, odd, None), names, [(0, n - 1)])
        return parallel.psum(odd, names), parallel.all_gather(x[0], names), moved, parallel.psum(x.bfloat16(), names)

    x = torch.arange(1, n + 1, device=mesh.device)
    count, gathered, moved, total = shard_map(local, mesh, P(names), (P(), P(), P(names), P()))(x)
    assert_close((count, gathered), (x.new_tensor([(n + 1) // 2]), x))
    assert_close(moved, ((x == n).long(), x == n, None))
    assert_close(total, x.sum(0, keepdim=True).bfloat16())


def test_other_dtypes():
    check_other_dtypes(Mesh.simulated(a=2, b=2))


@pytest.mark.parametrize(
    ("local", "message"),
    [
        (lambda x: parallel.psum(x, "b"), "no axis 'b' here. The mesh has 'a'"),
        (lambda x: parallel.psum(x, ("a", "a")), "each once"),
        (lambda x: parallel.axis_index(()), "one or more axes"),
        (lambda x: parallel.ppermute(x, "a", [(0, 1), (1, 1)]), "once at most"),
        (lambda x: parallel.ppermute(x, "a", [(0, 2)]), "ranks below 2"),
        (lambda x: parallel.psum_scatter(x, "a"), "tiled=True"),
        (lambda x: parallel.psum_scatter(x, "a", dim=1), "Dimension 1 is out of range"),
        (lambda x: parallel.all_to_all(x, "a", 0, 0, tiled=True), "multiple of the number of ranks, 2"),
        (lambda x: parallel.all_gather(x, "a", dim=1, tiled=True), "Dimension 1 is out of range"),
    ],
)
def test_errors(local, message):
    with pytest.raises(ValueError, match=message):
        shard_map(local, Mesh.simulated(a=2), P("a"), P("a"))(torch.zeros(6))


def test_a_collective_outside_a_map_says_so():
    with pytest.raises(ValueError, match="inside shard_map"):
        parallel.psum(torch.zeros(1), "a")
