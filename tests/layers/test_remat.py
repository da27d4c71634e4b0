"""`remat` gives the plain function's numbers in less memory, and so does a whole model built on it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, jvp, vmap

import layers
import zoo
from tests import reference as ref
from tests.layers.battery import MODES, TRANSFORMS, assert_near, check, in_mode, peak_bytes, run


def model(wrap):
    """A closed-over weight, nesting, keywords, and results that are integers, inputs, unused or no tensors."""

    def f(x, w):
        def layer(inputs, *, times):
            y = wrap(lambda x: (x @ w).tanh())(inputs["x"]) * times
            return {"y": y, "same": inputs["x"], "order": y.argmax(-1), "unused": y.exp(), "none": None}

        result = wrap(layer)({"x": x}, times=2.0)
        return result["y"] * result["same"] + result["order"][..., None]

    return f


def inputs():
    return [torch.randn(3, 4, dtype=torch.float64), torch.randn(4, 4, dtype=torch.float64) / 2]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.quick("*-eager", "*-jit", "backward-compile", "vmap(grad)-compile", "jvp-compile")
def test_transforms(transform, mode):
    check(model(layers.remat), model(lambda f: f), inputs(), transform, mode)


@pytest.mark.parametrize(
    ("transform", "mode"),
    [
        ("jvp(grad)", "eager"),
        ("grad(grad)", "eager"),
        ("jvp(jvp)", "eager"),
        ("vmap(grad)", "jit"),
        ("grad", "compile"),
    ],
)
def test_attention_and_the_head_inside(transform, mode):
    ids, targets = ref.segments(4, 2), torch.tensor([0, 3, -100, 1, 2, 2])

    def f(q, w):
        out = layers.attention(q, q, q, layers.documents(ids) & layers.mask_from_fn(lambda b, h, q, k: q >= k))
        return layers.Logits(out[:, 0], w).total_loss(targets)

    check(lambda *xs: layers.remat(f)(*xs), f, [torch.randn(6, 2, 4).double(), inputs()[1]], transform, mode)


def test_vmap_inside_under_torch_compile():
    def f(wrap):
        return lambda x, w: wrap(vmap(lambda row: (row @ w).sin()))(x)

    check(f(layers.remat), f(lambda g: g), inputs(), "backward", "compile")


def test_a_pullback_that_outlives_its_vjp():
    x, w = inputs()
    ours, theirs = (torch.func.vjp(vmap(model(wrap), (0, None)), x, w)[1] for wrap in (layers.remat, lambda f: f))
    assert_near(
        [ours(x), grad(lambda c: ours(c)[1].sin().sum())(x)], [theirs(x), grad(lambda c: theirs(c)[1].sin().sum())(x)]
    )


def test_the_hessian_where_a_gradient_is_an_expanded_tensor():
    def f(x, y, remat):
        return remat(lambda x, y: x.sin().sum() + y.sum())(x, y)

    inputs, hessian = torch.randn(2, 3, dtype=torch.float64), torch.func.hessian(f, (0, 1))
    assert_near(hessian(*inputs, layers.remat), hessian(*inputs, lambda g: g))


def test_eager_remat_saves_memory_under_func_grad():
    x, w = torch.randn(4096, 16), torch.randn(16, 16)

    def peak(wrap):
        def block(x, w):
            for _ in range(8):
                x = (x @ w).tanh()
            return x

        def loss(w):
            y = x
            for _ in range(8):
                y = wrap(block)(y, w)
            return y.sum()

        return peak_bytes(lambda: grad(loss)(w))

    assert peak(layers.remat) < peak(lambda f: f) / 4


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("transform", ["backward", "grad"])
def test_drawing_random_numbers_inside_is_refused(transform, mode):
    def f(x, w):
        return layers.remat(lambda x: x * torch.rand(()))(x @ w)

    with pytest.raises(RuntimeError) as caught:
        run(f, inputs(), transform, mode)
    # torch 2.11 fails again while it cleans up after an error in a compiled `grad`.
    assert "Draw them outside" in f"{caught.value} {caught.value.__context__}"


@pytest.mark.parametrize("mode", MODES)
def test_dropout_that_is_switched_off_is_not_random(mode):
    def f(x):
        return F.dropout(F.scaled_dot_product_attention(x, x, x), training=False)

    check(lambda x: layers.remat(f)(x), f, [torch.randn(1, 2, 3, 4).double()], "grad", mode)


def test_changing_an_input_before_the_backward_pass_is_refused():
    x = torch.randn(3, requires_grad=True).clone()
    y = layers.remat(torch.sin)(x)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_result_may_be_changed_in_place():
    x = torch.randn(3, requires_grad=True)
    layers.remat(torch.sin)(x).mul_(2).sum().backward()
    assert_near(x.grad, 2 * x.cos())


def test_the_backward_pass_runs_under_the_forward_passs_autocast():
    linear, x = nn.Linear(4, 4), torch.randn(3, 4)
    with torch.autocast("cpu"):
        outputs = linear(x), layers.remat(linear)(x)
    assert outputs[1].dtype == torch.bfloat16
    assert torch.equal(*(torch.autograd.grad(y.sum(), linear.weight)[0] for y in outputs))


def test_a_remat_function_keeps_its_name():
    assert layers.remat(inputs).__name__ == "inputs"


@pytest.mark.parametrize(
    ("remat", "mode"),
    [
        ("none", "eager"),
        ("full", "eager"),
        pytest.param("keep_attention", "jit", marks=pytest.mark.slow),
        pytest.param("none", "jit", marks=pytest.mark.slow),
        pytest.param("full", "compile", marks=pytest.mark.slow),
    ],
)
def test_hessian_vector_product_of_a_whole_model(remat, mode):
    config = zoo.preset(
        "tiny", layers=2 - (mode == "compile"), dim=8, head_dim=4, mlp_dim=8, vocab_size=9, init_std=0.3
    )
    plain = zoo.Model(config)
    model = zoo.Model(config, remat=remat)
    params, direction = (plain.init(seed, dtype=torch.float64) for seed in (0, 1))
    batch = zoo.Batch.from_tokens(torch.randint(9, (2, 7)), torch.stack([ref.segments(4, 3), ref.segments(5, -2)]))

    def gradient(step):
        return grad(lambda p: zoo.loss(plain, p, batch))({n: params[n] + step * direction[n] for n in params})

    hvp = in_mode(lambda p, t: jvp(grad(lambda p: zoo.loss(model, p, batch)), (p,), (t,))[1], mode)
    after, before = gradient(1e-6), gradient(-1e-6)
    expected = {name: (after[name] - before[name]) / 2e-6 for name in params}
    torch.testing.assert_close(hvp(params, direction), expected, rtol=1e-6, atol=1e-7)


def test_vmap_over_a_closed_over_integer_tensor():
    w, rows = torch.randn(5, 3, dtype=torch.float64), torch.tensor([[0, 1], [4, 4]])

    def f(wrap):
        return grad(lambda w: vmap(lambda i: wrap(lambda: w[i].sin())())(rows).sum())(w)

    assert_near(f(layers.remat), f(lambda g: g))
