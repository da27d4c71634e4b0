"""`init`, `apply`, `Context`, and the layers against their formulas."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vmap

import layers
from tests import reference as ref
from tests.layers.battery import MODES, assert_near, check, in_mode


def test_init_draws_as_declared_from_the_seed_and_the_name_alone():
    state = torch.get_rng_state()
    small, large = nn.ModuleDict({"a": layers.Linear(200, 200, bias=True, std=0.5)}), nn.ModuleDict()
    large.update({"b": layers.Linear(200, 200, std=0.5), "a": copy.deepcopy(small["a"]), "c": layers.RMSNorm(3)})
    few, many = layers.init(small, 1), layers.init(large, 1)
    assert abs(few["a.weight"].std() - 0.5) < 0.01 and (few["a.bias"] == 0).all() and (many["c.weight"] == 1).all()
    assert torch.equal(few["a.weight"], many["a.weight"]) and not torch.equal(many["a.weight"], many["b.weight"])
    assert not torch.equal(few["a.weight"], layers.init(small, 2)["a.weight"])
    assert torch.equal(few["a.weight"].bfloat16(), layers.init(small, 1, dtype=torch.bfloat16)["a.weight"])
    assert torch.equal(state, torch.get_rng_state()) and not any(x.requires_grad for x in many.values())


STOCK = {
    "sequential": lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Conv1d(3, 3, 1)),
    "lstm": lambda: nn.LSTM(4, 4),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
}


@pytest.mark.parametrize("name", STOCK)
def test_stock_modules(name):
    real, x = STOCK[name](), torch.randn(3, 4)
    with torch.device("meta"):
        skeleton = STOCK[name]()
    state = torch.get_rng_state()
    params = layers.init(skeleton)
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(params, layers.init(real), rtol=0, atol=0)
    real.load_state_dict(params)
    assert_near(layers.apply(skeleton, params, x), real(x))
    assert all(p.is_meta for p in skeleton.parameters())


def test_a_parameter_that_reset_parameters_does_not_set():
    module = nn.Linear(2, 2)
    module.gain = nn.Parameter(torch.full((2,), 3.0))
    assert layers.init(module)["gain"].tolist() == [3, 3]
    with pytest.raises(ValueError, match="Nothing says how to initialise gain"):
        layers.init(module.to("meta"))


def test_a_tied_weight_is_one_entry_whose_gradient_sums_both_uses():
    module, x = nn.Sequential(layers.Linear(3, 3), layers.Linear(3, 3)), torch.randn(3).double()
    module[1].weight = module[0].weight
    assert list(layers.init(module)) == ["0.weight"]
    for mode in MODES:
        w = torch.randn(3, 3).double()
        check(lambda w: layers.apply(module, {"0.weight": w}, x), lambda w: w @ w @ x, [w], "grad", mode)


@pytest.mark.parametrize("remat", [False, True])
def test_references_back_into_the_module_see_the_given_weights(remat):
    class Tangled(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(2, 2, bias=False)
            self.steps = [self.linear, self.linear.forward, lambda x: self.linear(x)]
            self.matrices = (self.linear.weight,)
            self.register_forward_hook(lambda _, __, y: self.linear(y))

        def body(self, x):
            for step in self.steps:
                x = step(x)
            return self.matrices[0] @ x

        def forward(self, x):
            return (layers.remat(self.body) if remat else self.body)(x)

    module, x, w = Tangled(), torch.randn(2).double(), torch.randn(2, 2).double()
    check(
        lambda w: layers.apply(module, {"linear.weight": w}, x), lambda w: w.matrix_power(5) @ x, [w], "grad", "eager"
    )


def test_threads_share_a_module():
    inside = threading.Barrier(2, timeout=30)

    class Waits(layers.Linear):
        def forward(self):
            inside.wait()
            seen = self.weight.item()
            inside.wait()
            return seen

    module = Waits(1, 1)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda i: layers.apply(module, {"weight": torch.full((1, 1), i)}), [1, 2])) == [1, 2]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda p: {"weight": p["weight"]}, ValueError, "missing: bias"),
        (lambda p: p | {"other": p["bias"]}, ValueError, "unknown: other"),
        (lambda p: p | {"bias": torch.ones(1)}, ValueError, r"bias is \(1,\), not \(3,\)"),
        (lambda p: p | {"bias": None}, ValueError, "not tensors: bias"),
        (lambda p: p["bias"], TypeError, "dict of tensors"),
    ],
)
def test_params_that_do_not_fit(change, error, message):
    module = layers.Linear(2, 3, bias=True)
    with pytest.raises(error, match=message):
        layers.apply(module, change(layers.init(module)), torch.ones(2))


def test_buffers_are_refused():
    module = nn.BatchNorm1d(2)
    for call in (lambda: layers.init(module), lambda: layers.apply(module, dict(module.named_parameters()))):
        with pytest.raises(ValueError, match=r"has buffers \(running_mean"):
            call()


def random_params(module):
    return {name: torch.randn_like(x) for name, x in layers.init(module, dtype=torch.float64).items()}


def test_mlp_and_embedding_by_apply_and_by_functional_call():
    mlp, embedding, x = layers.MLP(3, 5), layers.Embedding(4, 3), torch.randn(2, 3).double()
    p, table = random_params(mlp), random_params(embedding)
    expected = (F.silu(x @ p["gate.weight"].T) * (x @ p["up.weight"].T)) @ p["down.weight"].T
    assert_near([layers.apply(mlp, p, x), functional_call(mlp, p, x)], [expected, expected])
    assert layers.apply(mlp, p, x.bfloat16()).dtype == torch.bfloat16
    assert torch.equal(layers.apply(embedding, table, torch.tensor([3, 0])), table["weight"][[3, 0]])


def test_rms_norm_is_computed_wide():
    norm, x = layers.RMSNorm(8, eps=0.1), torch.randn(3, 8).double()
    params = random_params(norm)
    assert_near(layers.apply(norm, params, x), F.rms_norm(x, (8,), params["weight"], 0.1))
    overflowing = torch.full((8,), 1000, dtype=torch.float16)
    assert torch.equal(layers.apply(norm, layers.init(norm), overflowing), torch.ones(8, dtype=torch.float16))
    assert layers.apply(norm, params, x, torch.bfloat16).dtype == torch.bfloat16


def rotated(x, positions, theta=10_000.0):
    size = x.shape[-1]
    angle = positions[..., None, None] * theta ** -(torch.arange(0, size, 2).double() / size)
    z = torch.complex(*x.double().chunk(2, -1)) * torch.exp(1j * angle)
    return torch.cat([z.real, z.imag], -1)


def test_rope_is_a_complex_rotation():
    x, positions = torch.randn(2, 5, 3, 8).double(), torch.randint(1000, (2, 5))
    assert_near(layers.Rope.rotate(x, *layers.Rope(500.0).angles(positions, 8, x.dtype)), rotated(x, positions, 500.0))
    linear = layers.Rope(scaling="linear", factor=4.0).angles(positions, 8, x.dtype)
    assert_near(layers.Rope.rotate(x, *linear), rotated(x, positions / 4))
    assert layers.Rope().angles(positions, 8, torch.bfloat16)[0].dtype == torch.float32


def test_llama3_scaling_keeps_fast_waves_and_stretches_slow_ones():
    def frequencies(**options):
        cos, sin = layers.Rope(**options).angles(torch.tensor(1), 64, torch.float64)
        return torch.atan2(sin, cos)

    plain = frequencies()
    stretch, wavelength = plain / frequencies(scaling="llama3", factor=8.0), 2 * torch.pi / plain
    smooth = ((8192 / wavelength - 1) / 3).clamp(0, 1)
    assert_near(stretch, 1 / ((1 - smooth) / 8 + smooth))
    assert stretch[0].round() == 1 and stretch[-1].round() == 8


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.Rope(scaling="cubic"), "must be None"),
        (lambda: layers.Rope(scaling="linear", beta_fast=8.0), "beta_fast=8.0 needs a scaling.*yarn"),
        (lambda: layers.Rope(fraction=1.5), "fraction <= 1"),
        (lambda: layers.Rope(scaling="dynamic").angles(torch.arange(2), 8), "lengths=context.lengths"),
        (lambda: layers.Rope(factor=2.0), "needs a scaling"),
        (lambda: layers.Rope(theta=0.0), "theta > 0"),
        (lambda: layers.Rope().angles(torch.arange(2), 7), "must be even"),
    ],
)
def test_rope_errors(make, message):
    with pytest.raises(ValueError, match=message):
        make()


IDS = torch.stack([ref.segments(3, 1, 4), ref.segments(5, -3)])
TOKENS = torch.arange(1, 17).reshape(2, 8)


def test_self_attention():
    layer = layers.SelfAttention(6, heads=4, kv_heads=2, head_dim=8, window=3)
    p, x, context = random_params(layer), torch.randn(2, 8, 6).double(), layers.Context.create(TOKENS, IDS)
    q, k, v = ((x @ p[f"{name}.weight"].T).unflatten(-1, (-1, 8)) for name in "qkv")
    q, k = (rotated(y, context.positions) for y in (q, k))
    expected = ref.attention(q, k, v, ref.sliding_window(3, 8) & ref.documents(IDS)).flatten(-2) @ p["out.weight"].T
    assert_near(layers.apply(layer, p, x, context, layers.Rope().angles(context.positions, 8, x.dtype)), expected)


@pytest.mark.parametrize("mode", MODES)
def test_positions_and_shift_stop_at_documents(mode):
    def f(tokens, ids):
        # Positions that are given must not move the boundaries.
        context = layers.Context.create(tokens, ids, positions=tokens)
        return layers.Context.create(tokens, ids).positions, [context.shift(tokens, by) for by in (0, 1, 2, 20)]

    positions, shifted = in_mode(lambda *xs: vmap(f)(*xs), mode)(TOKENS, IDS)
    assert positions.tolist() == [[0, 1, 2, 0, 0, 1, 2, 3], [0, 1, 2, 3, 4, 0, 0, 0]]
    assert torch.equal(shifted[0], TOKENS) and not shifted[3].any()
    assert shifted[1].tolist() == [[0, 1, 2, 0, 0, 5, 6, 7], [0, 9, 10, 11, 12, 0, 0, 0]]
    assert shifted[2].tolist() == [[0, 0, 1, 0, 0, 0, 5, 6], [0, 0, 9, 10, 11, 0, 0, 0]]


def test_shift_with_features_and_no_segments():
    x = torch.randn(2, 8, 3, 2)
    assert torch.equal(layers.Context.create(TOKENS).shift(x), torch.cat([0 * x[:, :1], x[:, :-1]], 1))


def test_attend_joins_the_contexts_mask_the_documents_and_its_own():
    q = torch.randn(2, 8, 2, 4).double()
    context = layers.Context.create(TOKENS, IDS, mask=layers.prefix_lm(2))
    dense = ref.prefix_lm(2, 8) & ref.documents(IDS) & ref.padding(TOKENS != 6)
    actual = context.attend(q, q, q, layers.padding(TOKENS != 6), softcap=2.0)
    assert_near(actual, ref.attention(q, q, q, dense, softcap=2.0))


@pytest.mark.parametrize(("remat", "runs"), [("none", 1), ("keep_attention", 2), ("full", 2)])
def test_an_eager_block_is_recomputed_as_the_context_says(remat, runs):
    calls, x = [], torch.randn(3)
    context = layers.Context.create(TOKENS, remat=remat)
    assert_near(grad(lambda x: context.block(lambda x: calls.append(1) or x.sin(), x).sum())(x), x.cos())
    assert len(calls) == runs


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: layers.Context.create(TOKENS.float()), TypeError, "tokens must be an integer tensor"),
        (lambda: layers.Context.create(TOKENS, IDS[:, :5]), ValueError, r"is \(2, 5\) for tokens \(2, 8\)"),
        (lambda: layers.Context.create(TOKENS, remat=True), ValueError, "remat must be one of"),
        (lambda: layers.Context.create(TOKENS).shift(TOKENS, -1), ValueError, "shift looks back"),
        (lambda: layers.Context.create(TOKENS).shift(TOKENS.T), ValueError, "must begin with the tokens' shape"),
    ],
)
def test_context_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_embedding_gets_the_whole_gradient_of_a_frequent_token(dtype):
    def total(weight):
        y = layers.apply(layers.Embedding(2, 1), {"weight": weight}, torch.zeros(4096, dtype=torch.int64))
        assert y.dtype == dtype
        return y.sum()

    assert torch.func.grad(total)(torch.ones(2, 1, dtype=dtype)).tolist() == [[4096], [0]]
