"""What works with torch's own attention: FlexAttention's wider functions, and torch's other transforms."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import hessian, jacobian
from torch.func import functionalize, grad, jacrev

import layers
from tests import reference as ref
from tests.layers.battery import assert_near, check

T, HEADS = 12, 2
SEEDED = torch.Generator().manual_seed(0)
PICKS, POINTS = torch.randint(3, (3, 2), generator=SEEDED), torch.randint(4, (T, 3), generator=SEEDED)


def changed_after_stacking(b, h, i, j):
    gap = i - j
    both = torch.stack([gap, j])
    gap += 3
    return both.sum() > 4


MASK_MODS = {
    "T": lambda b, h, i, j: (POINTS.view(6, 2, 3)[i // 2].T[0] == j % 4).any(),
    "mT": lambda b, h, i, j: (POINTS[i][:, None] + POINTS[j, :2]).mT[1].sum() > 9,
    "end_dim": lambda b, h, i, j: (PICKS[None] + j).flatten(end_dim=1)[0].sum() > i,
    "axis": lambda b, h, i, j: torch.stack([POINTS[i], POINTS[j]], axis=1)[0].sum() > 3,
    "stack promotes": lambda b, h, i, j: torch.stack([i, j / 2]).sum() > 6,
    "stack copies": changed_after_stacking,
    "picks": lambda b, h, i, j: (PICKS[i // 4] == (j // 4).unsqueeze(-1)).any(-1),
    "neighbours": lambda b, h, i, j: ((POINTS[i] - POINTS[j]).abs() <= 2).all(),
    "slices": lambda b, h, i, j: (
        (POINTS[i, :2] * POINTS.T[1:, j]).sum(dim=0) > POINTS[..., 0][j] + POINTS[None, i].amax()
    ),
    "all pairs": lambda b, h, i, j: (POINTS[i][:, None] == POINTS[j][None, :]).sum((0, 1)) > 2,
    "stacked": lambda b, h, i, j: torch.stack([i - j, j - i + 3, h]).clamp(max=2).min() >= 0,
    "array of indices": lambda b, h, i, j: (POINTS[PICKS[h] + i // 2, j % 3] > 1).float().mean() > 0.2,
    "dot": lambda b, h, i, j: POINTS[i].float() @ POINTS[j].float() > 6,
    "rows of an array": lambda b, h, i, j: POINTS[PICKS[h] + i // 2][1, 2] > j % 4,
    "computed index": lambda b, h, i, j: (POINTS[i][:, None] + POINTS[j, :2])[h - 2].sum() > 5,
    "unravel_index": lambda b, h, i, j: sum(torch.unravel_index(i, (2, 2, 3))) > torch.unravel_index(j, (3, 4))[1],
    "constant array": lambda b, h, i, j: (i - j == PICKS.flatten()).view(2, 3).transpose(0, 1)[1:].any(),
}


@pytest.mark.parametrize("name", MASK_MODS)
def test_mask_mods_with_small_arrays(name):
    expected = ref.from_fn(MASK_MODS[name], 1, HEADS, T)
    assert expected.any() and not expected.all()
    assert torch.equal(layers.mask_from_fn(MASK_MODS[name]).dense(T, batch=1, heads=HEADS), expected)


@pytest.mark.parametrize("name", ["T", "mT", "stack promotes", "slices"])
@pytest.mark.quick("T")
def test_arrays_under_torch_compile_are_right_or_refused(name):
    def f(q):
        return layers.attention(q, q, q, layers.mask_from_fn(MASK_MODS[name]))

    seen = ref.from_fn(MASK_MODS[name], 1, HEADS, T)
    try:
        check(f, lambda q: ref.attention(q, q, q, seen), [torch.randn(1, T, HEADS, 8)], "value", "compile")
    except torch._dynamo.exc.Unsupported as error:
        assert "T" in name and "torch.compile hid an operation" in str(error)


@pytest.mark.parametrize("mode", ["eager", "jit", "compile"])
@pytest.mark.quick("cpu-eager")
def test_attention_under_picked_blocks(place, mode):
    picks = PICKS.to(place["device"])

    def ours(q):
        mask = layers.mask_from_fn(lambda b, h, i, j: (picks[i // 4] == (j // 4).unsqueeze(-1)).any(-1))
        return layers.attention(q, q, q, mask)

    seen = ref.from_fn(MASK_MODS["picks"], 1, HEADS, T)
    check(ours, lambda q: ref.attention(q, q, q, seen), [torch.randn(1, T, HEADS, 8, **place)], "grad", mode)


def test_a_score_mod_with_a_small_network():
    def attend(attention):
        def f(q, w):
            def score_mod(s, b, h, i, j):
                x = F.gelu(w[0] * torch.log1p((i - j).abs().double()) + w[1]) @ w[2 + h]
                x = torch.add(x, F.softplus(s) + F.logsigmoid(s) + F.silu(s) + F.leaky_relu(s, 0.3), alpha=0.5)
                return (
                    x + torch.lerp(s.tanh().tan(), s.tanh().sinh(), 0.3) + torch.max(s.cosh().log10(), w[0, 0].expm1())
                )

            return attention(q, q, q, score_mod=score_mod)

        return f

    inputs = torch.randn(1, T, HEADS, 8).double(), torch.randn(4, 3).double()
    check(attend(layers.attention), attend(ref.attention), inputs, "grad", "eager")


# From a table w [T, HEADS].
BIASES = {
    "embedding": lambda w, h, i, j: F.embedding((i - j).abs(), w)[h],
    "padding": lambda w, h, i, j: F.embedding(torch.stack([i, j]), w, padding_idx=-9).prod(0)[h],
    "network": lambda w, h, i, j: F.linear(F.linear(w[i] - w[j], w[:3], w[3:6, 0]).tanh(), w[6:9].T)[h],
    "norms": lambda w, h, i, j: (w[i] - w[j]).norm() + w[j].norm(p=1) + torch.linalg.vector_norm(w[j], ord=3),
    "along": lambda w, h, i, j: torch.norm(w[i][:, None] * w[j], torch.inf, dim=1)[h] + (w[i] * w[j]).logsumexp(0),
}


@pytest.mark.parametrize("mode", ["eager", "jit", "compile"])
@pytest.mark.parametrize("name", BIASES)
@pytest.mark.quick("cpu-*-eager")
def test_biases_from_layers_and_norms(place, name, mode):
    def of(attention):
        return lambda q, w: attention(q, q, q, score_mod=lambda s, b, h, i, j: s + BIASES[name](w, h, i, j))

    inputs = torch.randn(1, T, HEADS, 8, **place), torch.randn(T, HEADS, **place)
    check(of(layers.attention), of(ref.attention), inputs, "grad", mode)


def test_large_arrays_and_changes_in_place_are_refused():
    wide = torch.zeros(T, 1000)
    with pytest.raises(ValueError, match="arrays of 1 to 256"):
        layers.mask_from_fn(lambda b, h, i, j: (wide[i] == j).any())
    with pytest.raises(NotImplementedError, match="in place"):
        layers.mask_from_fn(lambda b, h, i, j: (POINTS[i] + 1).add_(j).any())
    with pytest.raises(TypeError, match="one dimension at a time"):
        layers.mask_from_fn(lambda b, h, i, j: (PICKS[None] + j)[0, :, [0, 1]].any())
    with pytest.raises(NotImplementedError, match="cannot record data"):
        layers.mask_from_fn(lambda b, h, i, j: i.data > j)
    with pytest.raises(TypeError, match="True or False"):
        layers.mask_from_fn(lambda b, h, i, j: POINTS[i, True].any())


def batched_gradients(f, x):
    y = f(x := x.clone().requires_grad_())
    return torch.autograd.grad(y, x, torch.eye(y.numel()).to(y).view(-1, *y.shape), is_grads_batched=True)[0]


def through_a_vectorized_jacobian(f, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(jacobian(f, x, vectorize=True, create_graph=True).square().sum(), x)[0]


def total(f):
    return lambda x: f(x).sin().sum()


# name -> (the transform, the same from torch.func)
OTHERS = {
    "vectorize": (lambda f, x: jacobian(f, x, vectorize=True), jacrev),
    "forward": (lambda f, x: jacobian(f, x, vectorize=True, strategy="forward-mode"), jacrev),
    "is_grads_batched": (batched_gradients, lambda f: jacrev(lambda x: f(x).flatten())),
    "hessian": (lambda f, x: hessian(total(f), x, vectorize=True), lambda f: jacrev(grad(total(f)))),
    "create_graph": (through_a_vectorized_jacobian, lambda f: grad(lambda x: jacrev(f)(x).square().sum())),
    "functionalize": (lambda f, x: functionalize(f)(x), lambda f: f),
    "functionalize(jacrev)": (lambda f, x: functionalize(jacrev(f))(x), jacrev),
    "jacrev(functionalize)": (lambda f, x: jacrev(functionalize(f))(x), jacrev),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_transforms(name):
    (transform, same), x = OTHERS[name], torch.randn(3, 2, 2).double()

    def attend(attention, mask):
        return lambda x: attention(x, x.cos().mul_(2), x, mask, sinks=x[0, 0])

    expected = same(attend(ref.attention, ref.causal(3)))(x)
    assert_near(transform(attend(layers.attention, layers.causal()), x), expected)
