"""The head's tangent and second order against dense cross-entropy. test_head.py has the other transforms."""

import itertools

import pytest
import torch
from torch.func import grad, jvp
from torch.utils._pytree import tree_leaves

import layers
import parallel
from layers._head import hessian_op, ops, second_order
from tests.compiling import launched
from tests.layers.battery import TRANSFORMS, assert_near, in_mode

# The interpreter also computes on the rows' padding, which holds anything.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", "kernel"])
def device(request, monkeypatch):
    """The kernel runs in Triton's interpreter where there is no GPU."""
    if request.param == "cpu":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    pytest.importorskip("triton")
    from layers._head import triton_hessian
    from tests.layers.interpreter import teach_bfloat16

    teach_bfloat16(monkeypatch)
    monkeypatch.setattr(hessian_op, "_tangents_for", lambda _: triton_hessian.tangents_)
    return "cpu"


def ours(targets, softcap):
    return lambda hidden, weight, weights: (
        layers.Logits(hidden, weight, softcap).token_losses(targets) * weights
    ).sum()


def dense(targets, softcap):
    def f(hidden, weight, weights):
        logits = (hidden @ weight.to(hidden.dtype).T).to(weights.dtype)
        logits = logits if softcap is None else softcap * (logits / softcap).tanh()
        chosen = targets.to(hidden.device)[:, None] == torch.arange(len(weight), device=hidden.device)
        return -((logits.log_softmax(-1) * chosen).sum(-1) * weights).sum()

    return f


def problem(tokens, vocab, width, dtypes=(torch.float64,) * 3, device="cpu"):
    """Targets, a point (hidden, weight, each token's weight) and a direction."""
    targets = torch.where(torch.arange(tokens) % 4 == 1, -100, torch.randint(vocab, (tokens,)))
    targets[0], targets[-1] = 0, vocab - 1

    def draw():
        drawn = torch.randn(tokens, width), torch.randn(vocab, width) * 2 / width**0.5, torch.randn(tokens)
        return tuple(x.to(device, dtype) for x, dtype in zip(drawn, dtypes, strict=True))

    return targets.to(device), draw(), draw()


def exact(tensors):
    return tuple(x.cpu().double() for x in tensors)


def jvp_of_grad(f, at, along, moving=(0, 1, 2), wanted=(0, 1, 2)):
    def gradient(*moved):
        return grad(f, wanted)(*(dict(enumerate(at)) | dict(zip(moving, moved, strict=True))).values())

    return jvp(gradient, tuple(at[i] for i in moving), tuple(along[i] for i in moving))[1]


def grad_of_grad(f, at, along, moving=(0, 1, 2), wanted=(0, 1, 2)):
    def slope(*at):
        return sum((g * along[i]).sum() for i, g in zip(moving, grad(f, moving)(*at), strict=True))

    return grad(slope, wanted)(*at)


def grad_of_jvp(f, at, along, moving=(0, 1, 2), wanted=(0, 1, 2)):
    def slope(*at):
        def moved(*xs):
            return f(*(dict(enumerate(at)) | dict(zip(moving, xs, strict=True))).values())

        return jvp(moved, tuple(at[i] for i in moving), tuple(along[i] for i in moving))[1]

    return grad(slope, wanted)(*at)


PRODUCTS = jvp_of_grad, grad_of_grad, grad_of_jvp


@pytest.mark.parametrize("product", PRODUCTS)
def test_every_block_of_the_hessian_is_right_and_none_is_tiled(product, monkeypatch):
    monkeypatch.delattr(second_order, "tiled")
    targets, at, along = problem(7, 11, 4)
    subsets = [part for size in (1, 2, 3) for part in itertools.combinations(range(3), size)]
    for moving, wanted in itertools.product(subsets, subsets):
        assert_near(*(product(f(targets, 1.5), at, along, moving, wanted) for f in (ours, dense)))


@pytest.mark.parametrize(
    ("moving", "wanted", "products"), [((0, 1), (0, 1), 7), ((0,), (0,), 3), ((1,), (1,), 3), ((0,), (0, 1), 5)]
)
def test_a_missing_tangent_and_a_frozen_weight_cost_no_product(moving, wanted, products, monkeypatch):
    targets, at, along = problem(7, 11, 4)
    made = []
    monkeypatch.setattr(hessian_op, "add_product_", lambda *xs, first: made.append(ops.add_product_(*xs, first)))
    grad_of_grad(ours(targets, None), at, along, moving, wanted)
    assert len(made) == products


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize(("tokens", "vocab"), [(3, 1), (6, 37), (3, 9001)])
def test_float32(device, tokens, vocab, softcap):
    targets, at, along = problem(tokens, vocab, 8, (torch.float32,) * 3, device)
    expected = jvp_of_grad(dense(targets, softcap), exact(at), exact(along))
    assert_near(jvp_of_grad(ours(targets, softcap), at, along), expected)


def test_large_logits_and_a_target_outside_the_vocabulary(device):
    targets, (hidden, *rest), along = problem(6, 37, 8, (torch.float32,) * 3, device)
    at = hidden * 40, *rest
    assert_near(jvp(ours(targets, None), at, along)[1], jvp(dense(targets, None), exact(at), exact(along))[1])
    targets[2], targets[3] = 37, -1
    point, direction = ([x[None] for x in xs] for xs in (at, along))
    found = torch.ops.funczoo.head_hessian(*point[:2], targets[None], point[2], *direction, None, True, False)
    assert found[2][0].isnan().tolist() == found[0][0].isnan().all(1).tolist() == [i in (2, 3) for i in range(6)]


def assert_as_accurate_as_dense(product, targets, softcap, at, along, mode="eager"):
    found = in_mode(lambda at, along: product(ours(targets, softcap), at, along), mode)(at, along)
    rounded = product(dense(targets, softcap), at, along)
    true = product(dense(targets, softcap), *(tuple(x.double() for x in xs) for xs in (at, along)))
    for a, b, e in zip(found, rounded, true, strict=True):
        assert a.dtype == b.dtype and (a - e).norm() <= 1.5 * (b - e).norm()


@pytest.mark.parametrize(
    ("product", "softcap", "weight_dtype"), [(jvp_of_grad, None, torch.float32), (grad_of_grad, 3.0, torch.bfloat16)]
)
def test_bfloat16_is_as_accurate_as_dense(device, product, softcap, weight_dtype):
    targets, at, along = problem(40, 301, 32, (torch.bfloat16, weight_dtype, torch.float32), device)
    assert_as_accurate_as_dense(product, targets, softcap, at, along)


@pytest.mark.slow
@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("mode", ["jit+inductor", "compile+inductor"])
def test_under_inductor(product, mode):
    targets, at, along = problem(40, 301, 32, (torch.bfloat16, torch.float32, torch.float32))
    assert_as_accurate_as_dense(product, targets, 3.0, at, along, mode)


@pytest.mark.parametrize("orders", ["-".join(each) for each in itertools.product(["grad", "jvp"], repeat=3)])
@pytest.mark.parametrize("outermost", ["vmap", "jvp"])
@pytest.mark.quick("vmap-grad-grad-grad", "vmap-jvp-grad-jvp", "jvp-grad-jvp-grad")
def test_the_third_order_and_the_fourth(orders, outermost):
    targets, at, _ = problem(5, 7, 3)
    found = [ours(targets, 1.5), dense(targets, 1.5)]
    for name in (*orders.split("-"), outermost):
        found = [TRANSFORMS[name](f) for f in found]
    assert_near(*(tree_leaves(f(*(x / 2 for x in at))) for f in found))


@needs_gpu
@pytest.mark.parametrize("vocab", [49152, 50257])
def test_several_chunks_on_a_gpu_never_wait_for_it(vocab, monkeypatch):
    monkeypatch.setattr(hessian_op, "chunks", lambda hidden, _: ops.chunks(hidden, 1 << 22))
    targets, at, along = problem(600, vocab, 64, (torch.bfloat16, torch.float32, torch.float32), "cuda")
    assert_as_accurate_as_dense(jvp_of_grad, targets, None, at, along)
    product = parallel.jit(lambda at, along: jvp_of_grad(ours(targets, None), at, along), compile="trace")
    product(at, along)
    torch.cuda.set_sync_debug_mode("error")
    try:
        product(at, along)
    finally:
        torch.cuda.set_sync_debug_mode("default")


COMPILE = """
import itertools
from layers._head.triton_hessian import tangents_

for weights, softcap in itertools.product([None, torch.empty(4)], [None, 30.0]):
    tangents_(torch.empty(2, 4, 50272).bfloat16(), 50257, torch.empty(4).long(), weights, torch.empty(4), softcap)
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run it")
def test_the_kernel_compiles_to_wide_loads_for_an_odd_vocabulary():
    assert launched(COMPILE, shown="'ld.global.v4' in kernel.asm['ptx']") == ["True"] * 4
