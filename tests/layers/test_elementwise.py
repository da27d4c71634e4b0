"""The elementwise functions of a `score_mod` or `mask_mod`, against torch's own, with their gradients."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import special

import layers
from layers._masks.predicate import evaluate
from layers._masks.record import record_score
from tests import reference as ref
from tests.layers.battery import check, in_mode
from tests.layers.test_attention_second_order import shared_memory

# Each takes two numbers between -1 and 1.
FROM_LIBDEVICE = {
    "inverse": lambda x, y: x.atan() * y.asin() + torch.arccos(x) + torch.atan2(x, y) + torch.atan2(y, x.new_ones(())),
    "hyperbolic": lambda x, y: x.asinh() + (y + 3).acosh() * torch.arctanh(x / 2),
    "lengths": lambda x, y: torch.hypot(x, y + 2) + torch.copysign(x, y) + x.signbit() * y,
    "errors": lambda x, y: x.erfc() + special.erfcx(y) * (x / 2).erfinv() + (y.detach() + 2).lgamma(),
    "near one": lambda x, y: x.log1p() * y.expm1() + (y.detach() / 2).log1p() + y.detach().expm1(),
    "bessel": lambda x, y: torch.i0(x) * special.i1(y),
}
DECOMPOSED = {
    "rsub": lambda x, y: torch.rsub(x, y) + (2 - x),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=3) + torch.addcdiv(y, x, y + 2),
    "fmax": lambda x, y: torch.fmax(x, torch.where(y < 0, math.nan, y)) + 2 * torch.fmin(x, y),
    "nan_to_num": lambda x, y: torch.where(x < 0, math.nan, torch.where(y < 0, math.inf, x)).nan_to_num(1.0, posinf=2),
    "infinities": lambda x, y: x * (y / 0).isposinf() + y * (x / 0).isneginf() + x.sgn() + (3 * y).fix(),
    "heaviside": lambda x, y: x * torch.heaviside(x.detach().round(), y.detach()),
    "logs": lambda x, y: torch.logaddexp2(x, y) + x.logit(eps=0.1) + torch.xlogy(x.relu(), y + 2) + special.log1p(y),
    "rounding": lambda x, y: x * y.detach().round(decimals=1) + y * torch.isclose(x, y, rtol=0.5, atol=0.1),
    "angles": lambda x, y: x.sinc() + (0 * y).sinc() + x.deg2rad() + y.rad2deg() + special.ndtr(x) + torch.ldexp(x, y),
    "elu": lambda x, y: F.elu(x, 0.5) + F.celu(y, alpha=2.0) + F.selu(x) + F.elu(800 * y) + F.leaky_relu(x, 0.2),
    "gelu": lambda x, y: F.gelu(x, approximate="tanh") + F.gelu(y) + F.mish(x) + F.softsign(y) + F.tanhshrink(x),
    "softplus": lambda x, y: F.softplus(x, beta=3, threshold=1) + F.softplus(y, 2),
    "hard": lambda x, y: F.relu6(9 * x) + F.hardtanh(y, -0.2, 0.4) + F.hardswish(5 * x) + F.threshold(y, 0.1, 2.0),
    "shrink": lambda x, y: F.hardshrink(x) + F.softshrink(y, 0.2) + F.hardsigmoid(5 * x.detach()),
}
FUNCTIONS = FROM_LIBDEVICE | DECOMPOSED


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_recorded_program(name):
    f, zero, at = FUNCTIONS[name], torch.tensor(0), torch.arange(200)

    def recorded(x, y):
        return evaluate(*record_score(lambda score, b, h, i, j: f(score, y[j]), x.dtype), zero, zero, zero, at, x)

    for transform in "value", "grad":
        check(recorded, f, torch.rand(2, 200, dtype=torch.float64) * 2 - 1, transform, "eager")


# In each, the textbook formula would cancel in float32, or give NaN.
AT_THE_EDGES = {
    "log1p": lambda x, y: (1e-9 * x).log1p() * 1e9 + (1e-9 * y.detach()).log1p() * 1e9,
    "expm1": lambda x, y: (1e-9 * x).expm1() * 1e9 + (1e-9 * y.detach()).expm1() * 1e9,
    "sinh": lambda x, y: (1e-9 * x).sinh() * 1e9 + F.elu(1e-9 * y) * 1e9,
    "softplus": lambda x, y: F.softplus(x - 20).log() + (-F.logsigmoid(y + 20)).log() + F.mish(x - 20) * 1e7,
    "infinities": lambda x, y: x + F.logsigmoid(hidden(y)) + torch.logaddexp(hidden(y), hidden(y)),
}


def hidden(y):
    return torch.where(y > 0.5, -math.inf, y.detach())


@pytest.mark.parametrize("name", AT_THE_EDGES)
@pytest.mark.quick("cpu-*", "kernels-softplus")
def test_tiny_and_infinite_arguments(place, name):
    def step(attention, mask, q):
        def modify(score, b, h, i, j):
            return AT_THE_EDGES[name](score.tanh(), w[j])

        w = torch.linspace(-0.9, 0.8, 9).to(q)
        out, pull = torch.func.vjp(lambda q: attention(q, q, q, mask, score_mod=modify), q)
        return out, *pull(torch.ones_like(out))

    q = torch.randn(1, 9, 1, 8)
    want = step(ref.attention, ref.causal(9), q.double())
    got = step(layers.attention, layers.causal(), q.to(place["device"]))
    torch.testing.assert_close(got, want, check_device=False, check_dtype=False, atol=2e-5, rtol=2e-5)


def test_the_second_derivative_of_logaddexp_at_a_tie():
    def recorded(x):
        return evaluate(*record_score(lambda score, *_: F.softplus(score), x.dtype), *torch.zeros(4), x)

    assert torch.func.hessian(recorded)(torch.zeros(())) == 0.25


def score_mod(w, functions):
    return lambda score, b, h, i, j: sum([f(score.tanh() * 0.9, w[j]) for f in functions]) / len(functions)


@pytest.mark.parametrize("place", ["kernels"], indirect=True)
@pytest.mark.parametrize("name", FROM_LIBDEVICE)
@pytest.mark.quick("inverse-*")
def test_the_kernels(place, name):
    def of(attention, mask):
        return lambda q, k, v, w: attention(q, k, v, mask, score_mod=score_mod(w, [FUNCTIONS[name]]))

    inputs = [*torch.randn(3, 1, 9, 1, 8, **place), torch.linspace(-0.9, 0.8, 9, **place)]
    check(of(layers.attention, layers.causal()), of(ref.attention, ref.causal(9)), inputs, "grad", "eager")


def sector(b, h, i, j):
    return (torch.atan2(j + 1, i + 1) < 0.8) & (torch.hypot(i.float(), j.float()) > 2.5) | (torch.lgamma(j + 1) > 9)


def test_a_mask(place):
    (q, k, v), at = torch.randn(3, 12, 1, 8, **place), torch.arange(12)
    want = ref.attention(q.cpu(), k.cpu(), v.cpu(), sector(0, 0, at[:, None], at))
    torch.testing.assert_close(layers.attention(q, k, v, layers.mask_from_fn(sector)).cpu(), want.to(q.dtype))


@pytest.mark.slow
def test_they_are_recorded_under_torch_compile():
    def modify(score, *_):
        return score.atan() + special.erfcx(score) + F.gelu(score, approximate="tanh")

    q = torch.randn(1, 5, 1, 8).double() / 2
    got = in_mode(lambda q: layers.attention(q, q, q, score_mod=modify), "compile")(q)
    torch.testing.assert_close(got, ref.attention(q, q, q, score_mod=modify))


@pytest.mark.parametrize("place", ["kernels"], indirect=True)
def test_the_kernels_refuse_a_derivative_that_they_lack(place):
    q = torch.randn(4, 1, 8, **place)
    with pytest.raises(NotImplementedError, match="no derivative for lgamma"):
        layers.attention(q, q, q, score_mod=lambda score, *_: score.lgamma())


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run them")
def test_libdevices_functions_compile_for_hopper():
    calls = """
import layers
from layers._attention import ops
from tests.layers.test_elementwise import FROM_LIBDEVICE, score_mod
ops._BACK_ENDS["cpu"], w = "triton_kernels", torch.empty(256, requires_grad=True)
with torch.no_grad():
    layers.attention(q, q, q, layers.causal(), score_mod=score_mod(w, FROM_LIBDEVICE.values()))
layers.attention(q, q, q, layers.causal(), score_mod=lambda s, b, h, i, j: torch.atan2(s, w[j]).i0()).sum().backward()
"""
    assert len([used for used in shared_memory(calls, 64, 90) if used > 1024]) == 4
