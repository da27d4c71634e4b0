"""The recurrent mixers and `Context.recur`, against token-by-token loops in float64 and against transformers."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jvp, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import layers
from layers import Context
from layers._recurrent.delta_net import GatedDeltaNet
from layers._recurrent.mamba2 import Mamba2
from tests.parallel.test_shard_map import compiled, jit, randn
from tests.reference import segments

DIM = 6


def mamba2(**options):
    return Mamba2(DIM, **{"heads": 4, "head_dim": 3, "state_dim": 5, "groups": 2, "chunk_size": 4} | options)


def delta_net(**options):
    return GatedDeltaNet(DIM, **{"heads": 4, "head_dim": 3, "key_heads": 2, "key_dim": 5, "chunk_size": 4} | options)


each_mixer = pytest.mark.parametrize("make", [mamba2, delta_net])


def weights(mixer):
    """None is 0 or 1, and the state lasts for tens of tokens."""
    return {name: w + 0.4 * torch.randn_like(w) for name, w in layers.init(mixer, dtype=torch.float64).items()}


def context_of(docs, **options):
    return Context.create(torch.zeros_like(docs), docs, **options)


def _convolved(p, x):
    taps = p["conv1d.weight"]
    return F.silu(F.conv1d(F.pad(x.T, (taps.shape[-1] - 1, 0)), taps, p.get("conv1d.bias"), groups=len(taps))).T


def _mamba2_by_token(p, x):
    gate, xbc, dt = (x @ p["in_proj.weight"].T).split([12, 32, 4], -1)
    x, b, c = _convolved(p, xbc).split([12, 10, 10], -1)
    x, b, c = x.reshape(-1, 4, 3), *(y.reshape(-1, 2, 5)[:, [0, 0, 1, 1]] for y in (b, c))
    dt = F.softplus(dt + p["dt_bias"])
    state, ys = 0, []
    for t in range(len(x)):
        decay = (-dt[t] * p["A_log"].exp()).exp()
        state = decay[:, None, None] * state + (dt[t, :, None] * x[t])[:, :, None] * b[t, :, None]
        ys.append((state * c[t, :, None]).sum(-1) + p["D"][:, None] * x[t])
    y = (torch.stack(ys).flatten(1) * F.silu(gate)).reshape(-1, 2, 6)
    y = y / (y.square().mean(-1, keepdim=True) + 1e-5).sqrt()
    return (y.flatten(1) * p["norm.weight"]) @ p["out_proj.weight"].T


def _delta_net_by_token(p, x):
    *qkv, gate = (x @ p["in_proj_qkvz.weight"].T).reshape(-1, 2, 22).split([5, 5, 6, 6], -1)
    beta, dt = (y.flatten(1) for y in (x @ p["in_proj_ba.weight"].T).reshape(-1, 2, 4).split(2, -1))
    q, k, v = _convolved(p, torch.cat([y.flatten(1) for y in qkv], 1)).split([10, 10, 12], -1)
    q, k = (y.reshape(-1, 2, 5, 1)[:, [0, 0, 1, 1]] for y in (q, k))
    q, k = (y / (y.square().sum(2, keepdim=True) + 1e-6).sqrt() for y in (q, k))
    decay, beta = (-F.softplus(dt + p["dt_bias"]) * p["A_log"].exp()).exp(), beta.sigmoid()
    state, ys = x.new_zeros(4, 5, 3), []
    for t in range(len(x)):
        state = decay[t, :, None, None] * state
        state = state + beta[t, :, None, None] * k[t] * (v[t].reshape(4, 1, 3) - k[t].mT @ state)
        ys.append((q[t] * state).sum(1) / 5**0.5)
    y = torch.stack(ys)
    y = y / (y.square().mean(-1, keepdim=True) + 1e-6).sqrt() * p["norm.weight"]
    return (y.flatten(1) * F.silu(gate.flatten(1))) @ p["out_proj.weight"].T


def by_token(p, x, docs):
    """Each document of each row on its own."""
    one = _mamba2_by_token if "D" in p else _delta_net_by_token
    rows = []
    for row, ids in zip(x, docs, strict=True):
        values, counts = (y.tolist() for y in ids.unique_consecutive(return_counts=True))
        parts = zip(row.split(counts), values, strict=True)
        rows.append(torch.cat([one(p, part) if value >= 0 else torch.zeros_like(part) for part, value in parts]))
    return torch.stack(rows)


def _loss(f):
    return lambda *args: f(*args).sin().sum()


def _grad(f):
    return torch.func.grad_and_value(_loss(f), (0, 1))


def _jvp(f):
    return lambda p, x: jvp(f, (p, x), ({name: w.cos() for name, w in p.items()}, x.cos()))


def _backward(f):
    def run(p, x):
        p, x = {name: w.clone().requires_grad_() for name, w in p.items()}, x.clone().requires_grad_()
        return torch.autograd.grad(_loss(f)(p, x), [x, *p.values()])

    return run


TRANSFORMS = {
    "grad": _grad,
    "backward": _backward,
    "vmap of grad": lambda f: lambda p, x: vmap(_grad(f), (None, 0))(p, torch.stack([x, x.cos()])),
    "jvp": _jvp,
    "jvp of jvp": lambda f: _jvp(lambda p, x: _jvp(f)(p, x)[1]),
    "jvp of grad": lambda f: _jvp(_grad(f)),
    "grad of grad": lambda f: grad(lambda p, x: grad(_loss(f), 1)(p, x).square().sum(), (0, 1)),
}
MODES = {
    "eager": lambda transform, f: transform(f),
    "remat": lambda transform, f: transform(layers.remat(f)),
    "jit": lambda transform, f: jit(transform(f)),
    "compile": lambda transform, f: transform(compiled(f)) if transform is _backward else compiled(transform(f)),
}


def check(mixer, docs, transform="grad", mode="eager", change=lambda p: p):
    p, x, transform = change(weights(mixer)), randn(*docs.shape, DIM), TRANSFORMS[transform]
    got = MODES[mode](transform, lambda p, x: layers.apply(mixer, p, x, context_of(docs)))(p, x)
    assert_close(got, transform(lambda p, x: by_token(p, x, docs))(p, x))


@each_mixer
@pytest.mark.parametrize(("length", "chunk_size"), [(1, 4), (2, 4), (5, 4), (8, 4), (9, 1), (9, 64), (39, 2)])
def test_any_length_and_chunk(make, length, chunk_size):
    check(make(chunk_size=chunk_size), segments(length)[None])


@each_mixer
def test_documents_and_padding_fall_anywhere(make):
    rows = [segments(n, 10 - n) for n in range(1, 10)]
    rows += [segments(-5, 5), segments(3, -7), segments(2, -3, 1, 1, 3), segments(-10), torch.tensor([0, 1] * 5)]
    check(make(), torch.stack(rows))


@each_mixer
@pytest.mark.parametrize(
    ("transform", "mode"),
    [(name, "eager") for name in TRANSFORMS]
    + [("grad of grad", "remat"), ("jvp", "remat"), ("grad", "jit"), ("backward", "compile")],
)
@pytest.mark.quick("*-eager-*", "*-remat-*", "*-jit-*", "backward-compile-mamba2")
def test_transforms(make, transform, mode):
    check(make(), torch.stack([segments(8), segments(-1, 2, 5)]), transform, mode)


@pytest.mark.parametrize("transform", ["vmap of grad", "jvp", "grad of grad"])
@pytest.mark.quick("vmap of grad", "jvp")
def test_delta_net_under_jit_is_one_operator_over_tiles(transform, monkeypatch):
    monkeypatch.setattr("layers._recurrent.delta_chunks._TILE", 3 * 4 * 4 * 4)  # three of the four chunks
    check(delta_net(), torch.stack([segments(8), segments(-1, 2, 5)]), transform, "jit")


@pytest.mark.parametrize("autocast", [False, True])
def test_delta_net_under_jit_in_bfloat16(autocast):
    mixer, docs = delta_net(std=0.4), segments(8)[None]
    p, x = layers.init(mixer), torch.randn(1, 8, DIM).bfloat16()
    with torch.autocast("cpu", enabled=autocast):
        y = jit(lambda p, x: layers.apply(mixer, p, x, context_of(docs)))(p, x.float() if autocast else x)
    wanted = by_token({name: w.double() for name, w in p.items()}, x.double(), docs)
    assert (y - wanted).norm() < 4 * torch.finfo(x.dtype).eps * wanted.norm()


@each_mixer
def test_vmap_over_documents(make):
    mixer, docs = make(), torch.stack([segments(7), segments(-2, 5), segments(3, 3, -1)])
    p, x = weights(mixer), randn(7, DIM)
    got = vmap(lambda docs: layers.apply(mixer, p, x, context_of(docs)))(docs)
    assert_close(got, by_token(p, x.expand(3, -1, -1), docs))


@each_mixer
def test_decays_that_underflow_have_finite_gradients(make):
    rates = torch.tensor([-30.0, 2.0, 6.0, 12.0], dtype=torch.float64)
    mixer, docs = make(chunk_size=8), segments(5, 9, -2)[None]
    check(mixer, docs, change=lambda p: p | {"A_log": rates})
    p = {name: w.float() for name, w in (weights(mixer) | {"A_log": rates}).items()}
    second = TRANSFORMS["grad of grad"](lambda p, x: layers.apply(mixer, p, x, context_of(docs)))
    assert all(g.isfinite().all() for g in second(p, torch.randn(1, 16, DIM))[0].values())


@each_mixer
def test_other_documents_and_padding_change_no_bit(make):
    mixer, docs = make(chunk_size=8), segments(-2, 3, 9, -2)
    p, x = {name: w.float() for name, w in weights(mixer).items()}, torch.randn(16, DIM)
    other = torch.cat([torch.full((2, DIM), torch.nan), 9 * x[2:5], x[5:14], torch.full((2, DIM), torch.inf)])
    outputs = _grad(lambda p, x: layers.apply(mixer, p, x, context_of(docs))[5:])
    assert_close(outputs(p, other), outputs(p, x), rtol=0, atol=0)


def check_against(theirs, ours):
    p = {name: w.float() for name, w in weights(ours).items()}
    theirs.load_state_dict(p)
    x, docs = torch.randn(2, 21, DIM), torch.stack([segments(21), segments(-6, 15)])
    keep = (docs >= 0)[..., None]
    got = _backward(lambda p, x: layers.apply(ours, p, x, context_of(docs)))(p, x)
    masked = {"attention_mask": docs >= 0}
    wanted = _backward(lambda p, x: torch.func.functional_call(theirs, p, x, masked) * keep)(p, x)
    assert_close(got, wanted, rtol=1e-4, atol=1e-4)  # sums of float32 gradients
    assert_close(layers.apply(ours, p, x[:1], context_of(docs[:1])), theirs(x[:1]), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"n_groups": 2}, {}),
        (
            {"n_groups": 1, "conv_kernel": 2, "use_conv_bias": False, "hidden_act": "gelu", "layer_norm_epsilon": 0.1},
            {"groups": 1, "conv_width": 2, "conv_bias": False, "activation": "gelu", "eps": 0.1},
        ),
        (
            {"n_groups": 4, "conv_kernel": 1, "use_bias": True, "time_step_limit": (0.01, 0.03)},
            {"groups": 4, "conv_width": 1, "bias": True, "dt_limit": (0.01, 0.03)},
        ),
    ],
)
def test_mamba2_equals_transformers(theirs, ours):
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    config = Mamba2Config(hidden_size=DIM, num_heads=4, head_dim=3, state_size=5, chunk_size=8, **theirs)
    check_against(Mamba2Mixer(config, 0), mamba2(**ours))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"linear_num_key_heads": 2}, {}),
        (
            {"linear_num_key_heads": 4, "linear_conv_kernel_dim": 3, "hidden_act": "gelu_new", "rms_norm_eps": 0.1},
            {"key_heads": None, "conv_width": 3, "activation": "gelu_tanh", "eps": 0.1},
        ),
    ],
)
def test_delta_net_equals_transformers(theirs, ours):
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextConfig, Qwen3NextGatedDeltaNet

    sizes = {"linear_num_value_heads": 4, "linear_value_head_dim": 3, "linear_key_head_dim": 5}
    check_against(Qwen3NextGatedDeltaNet(Qwen3NextConfig(hidden_size=DIM, **sizes, **theirs), 0), delta_net(**ours))


class Operations(TorchDispatchMode):
    """Each operator that runs, with its arguments' dtypes and the size of its largest result."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        results = [y for y in (result if isinstance(result, tuple | list) else [result]) if torch.is_tensor(y)]
        dtypes = {x.dtype for x in args if torch.is_tensor(x)}
        self.seen.append((op.name().split("::")[1], dtypes, max((y.numel() for y in results), default=0)))
        return result


@each_mixer
def test_operations_do_not_grow_with_length_and_memory_grows_in_proportion(make):
    mixer, counts, sizes = make(), [], []
    for length in (32, 512):
        context, p = context_of(segments(length)), weights(mixer)
        with Operations() as log:
            _backward(lambda p, x: layers.apply(mixer, p, x, context))(p, randn(length, DIM))  # noqa: B023
        counts.append(len(log.seen))
        sizes.append(max(size for *_, size in log.seen))
    assert counts[0] == counts[1] and sizes[1] <= 16 * sizes[0]


@each_mixer
def test_bfloat16_products_with_float32_state(make):
    mixer, docs = make(chunk_size=16, std=0.4), segments(256)[None]
    p, x = layers.init(mixer), torch.randn(1, 256, DIM).bfloat16()
    p["A_log"] -= 3  # a bfloat16 decay would round to 1
    with Operations() as log:
        y = layers.apply(mixer, p, x, context_of(docs))
    wanted = by_token({name: w.double() for name, w in p.items()}, x.double(), docs)
    assert y.dtype == torch.bfloat16 and (y - wanted).norm() < 4 * torch.finfo(y.dtype).eps * wanted.norm()
    assert [dtypes for name, dtypes, _ in log.seen if name == "pass_state"] == [{torch.float32}]
    wide = sum(torch.float32 in dtypes for name, dtypes, _ in log.seen if name in ("mm", "bmm"))
    assert wide == (2 if make is delta_net else 0)  # the two that make a chunk's transition and update


@each_mixer
def test_rounding_does_not_add_up_over_a_long_run_of_one_token(make):
    mixer, context = make(chunk_size=8, head_dim=16, std=0.4), context_of(segments(4096))
    p, x = layers.init(mixer), torch.randn(DIM).bfloat16().expand(4096, DIM)
    p["A_log"] -= 20
    y, wanted = (layers.apply(mixer, p, x.to(dtype), context)[-1] for dtype in (torch.bfloat16, torch.float64))
    assert (y - wanted).norm() < 4 * torch.finfo(y.dtype).eps * wanted.norm()


@each_mixer
def test_init(make):
    mixer = make(heads=64, dt_range=(0.01, 0.02))
    p = layers.init(mixer)
    rates, dt = p["A_log"].exp(), F.softplus(p["dt_bias"])
    assert 1 <= rates.min() < 3 < 14 < rates.max() <= 16 and 0.01 <= dt.min() < dt.max() <= 0.02
    assert_close(layers.init(mixer), p, rtol=0, atol=0)
    assert not torch.equal(layers.init(mixer, seed=1)["A_log"], p["A_log"])


@pytest.mark.parametrize("length", [5, 41])  # the second passes in two levels, with steps left over
@pytest.mark.parametrize(
    ("shapes", "matrix", "dtype"),
    [
        (((), ()), False, torch.float64),
        (((2, 1), (2, 3)), False, torch.float64),
        (((3,), (3,)), False, torch.complex128),
        (((1, 3, 3), (2, 3, 4)), True, torch.float64),
    ],
)
def test_recur_by_token(length, shapes, matrix, dtype):
    docs = segments(-1, length - 3, 2)
    a, b = (0.6 * torch.randn(length, *shape, dtype=dtype) for shape in shapes)

    def loop(a, b):
        states = [torch.zeros_like(b[0])]
        for t in range(1, length):
            carried = a[t] @ states[-1] if matrix else a[t] * states[-1]
            states.append(b[t] + carried * (docs[t] == docs[t - 1]))
        return torch.stack(states)

    def derivatives(f):
        return grad(lambda *xs: f(*xs).sin().sum().real, (0, 1))(a, b), jvp(f, (a, b), (a.cos(), b.cos()))

    assert_close(derivatives(lambda a, b: context_of(docs).recur(a, b, matrix=matrix)), derivatives(loop))


@each_mixer
@pytest.mark.parametrize("packed", [False, True])
def test_masks_that_a_recurrence_cannot_honour(make, packed):
    mixer, docs = make(), segments(2, 4)
    p, x, causal = weights(mixer), randn(6, DIM), layers.causal()

    def run(mask):
        return layers.apply(mixer, p, x, Context.create(docs, docs if packed else None, mask=mask))

    assert_close(run(causal), run(None))
    for mask in (
        layers.prefix_lm(3), layers.sliding_window(3), causal & layers.documents(docs), causal & layers.padding(docs),
        causal | layers.documents(docs), layers.mask_from_fn(lambda b, h, q, k: q >= k),
    ):  # fmt: skip
        with pytest.raises(ValueError, match="cannot honour the mask"):
            run(mask)


def test_bad_input():
    context, x = context_of(segments(4)), torch.ones(4, 3)
    for message, call in {
        "multiple of groups": lambda: mamba2(groups=3),
        "multiple of key_heads": lambda: delta_net(key_heads=3),
        "chunk_size must be": lambda: delta_net(chunk_size=0),
        "dt_limit must be": lambda: mamba2(dt_limit=(1, 0)),
        "dt_range must be": lambda: mamba2(dt_range=(0, 1)),
        "activation must be": lambda: mamba2(activation="tanh"),
        "x must begin with the tokens' shape": lambda: mamba2()(x[:3], context),
        "input of recur must begin": lambda: context.recur(x[:3], x),
        "takes a transition and an update": lambda: context.recur(x, x, chunk_size=2),
        "of the state's shape": lambda: context.recur(x[:, 0], x),
        r"\[..., K, K\]": lambda: context.recur(x, x, matrix=True),
        "for each of 2 chunks": lambda: context.recur(x, summarize=lambda s, x: (x[:1], x[:1], None), chunk_size=2),
        "`read` must give": lambda: context.recur(x, summarize=lambda s, x: (x[:, 0], x[:, 0], abs), chunk_size=2),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
