"""Elementwise functions in terms of a program's own operations. Dynamo may trace these, as it does `record.py`.

Each takes `f`, which applies one of `predicate.OPS`, and then torch's arguments under torch's names.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layers._core.torch.dynamo import at_trace_time

Apply = Callable[..., Tensor]


def _logaddexp(f: Apply, x: Any, y: Any) -> Tensor:
    first = f("ge", x, y)  # `maximum` and `abs` would give a wrong second derivative at a tie
    top, other = f("where", first, x, y), f("where", first, y, x)
    gap = f("where", f("bitwise_and", f("eq", x, y), f("eq", f("abs", top), math.inf)), 0, f("sub", other, top))
    return f("add", top, f("log1p", f("exp", gap)))


def _softplus(f: Apply, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    scaled = f("mul", x, beta)
    return f("where", f("gt", scaled, threshold), x, f("true_divide", _logaddexp(f, scaled, 0), beta))


def _normal_cdf(f: Apply, x: Tensor) -> Tensor:
    return f("mul", f("add", f("erf", f("mul", x, 0.5**0.5)), 1), 0.5)


def _gelu(f: Apply, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return f("mul", x, _normal_cdf(f, x))
    cubic = f("add", x, f("mul", f("pow", x, 3), 0.044715))
    return f("mul", x, f("sigmoid", f("mul", cubic, (8 / math.pi) ** 0.5)))


def _elu(f: Apply, x: Tensor, alpha: float = 1.0, width: float = 1.0) -> Tensor:
    positive = f("gt", x, 0)
    negative = f("true_divide", f("where", positive, 0, x), width)  # an overflow would give a NaN gradient
    return f("where", positive, x, f("mul", f("expm1", negative), alpha))


def _hardtanh(f: Apply, x: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    return f("where", f("le", x, min_val), min_val, f("where", f("ge", x, max_val), max_val, x))


def _hardsigmoid(f: Apply, x: Tensor) -> Tensor:
    return f("true_divide", _hardtanh(f, f("add", x, 3.0), 0, 6), 6)


def _logit(f: Apply, x: Tensor, eps: float | None = None) -> Tensor:
    x = x if eps is None else _hardtanh(f, x, eps, 1 - eps)
    return f("log", f("true_divide", x, f("sub", 1, x)))


def _sinc(f: Apply, x: Tensor) -> Tensor:
    angle = f("mul", f("where", f("eq", x, 0), 1, x), math.pi)
    return f("where", f("eq", x, 0), 1, f("true_divide", f("sin", angle), angle))


def _xlogy(f: Apply, x: Any, y: Any) -> Tensor:
    vanishes = f("bitwise_and", f("eq", x, 0), f("bitwise_or", f("le", y, 0), f("eq", y, math.inf)))
    return f("mul", x, f("log", f("where", vanishes, 1, y)))


def _nan_to_num(f: Apply, x: Tensor, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    if not x.is_floating_point():
        return f("mul", x, 1)
    most = torch.finfo(x.dtype).max
    y = f("where", f("eq", x, math.inf), most if posinf is None else posinf, x)
    y = f("where", f("eq", x, -math.inf), -most if neginf is None else neginf, y)
    return f("where", f("ne", x, x), nan, y)


DECOMPOSITIONS: dict[str, Apply] = {
    "square": lambda f, x: f("mul", x, x),
    "positive": lambda f, x: f("mul", x, 1),
    "rsub": lambda f, x, y: f("sub", y, x),
    "reciprocal": lambda f, x: f("true_divide", 1, x),
    "rsqrt": lambda f, x: f("true_divide", 1, f("sqrt", x)),
    "isnan": lambda f, x: f("ne", x, x),
    "isinf": lambda f, x: f("eq", f("abs", x), math.inf),
    "isposinf": lambda f, x: f("eq", x, math.inf),
    "isneginf": lambda f, x: f("eq", x, -math.inf),
    "isfinite": lambda f, x: f("lt", f("abs", x), math.inf),
    "signbit": lambda f, x: f("lt", f("copysign", 1.0, x), 0),
    "nan_to_num": _nan_to_num,
    "min": lambda f, x, y: f("minimum", x, y),
    "max": lambda f, x, y: f("maximum", x, y),
    "fmin": lambda f, x, y: f("where", f("bitwise_or", f("le", x, y), f("ne", y, y)), x, y),
    "fmax": lambda f, x, y: f("where", f("bitwise_or", f("ge", x, y), f("ne", y, y)), x, y),
    "heaviside": lambda f, x, values: f("where", f("eq", x, 0), values, f("gt", x, 0)),
    "frac": lambda f, x: f("sub", x, f("trunc", x)),
    "lerp": lambda f, x, y, weight: f("add", x, f("mul", f("sub", y, x), weight)),
    "addcmul": lambda f, x, y, z, value=1: f("add", x, f("mul", f("mul", y, value), z)),
    "addcdiv": lambda f, x, y, z, value=1: f("add", x, f("true_divide", f("mul", y, value), z)),
    "masked_fill": lambda f, x, mask, value: f("where", mask, value, x),
    "log10": lambda f, x: f("true_divide", f("log", x), math.log(10)),
    "ldexp": lambda f, x, y: f("mul", x, f("exp2", y)),
    "logaddexp": _logaddexp,
    "logaddexp2": lambda f, x, y: f(
        "true_divide", _logaddexp(f, f("mul", x, math.log(2)), f("mul", y, math.log(2))), math.log(2)
    ),
    "logit": _logit,
    "xlogy": _xlogy,
    "ndtr": _normal_cdf,
    "tan": lambda f, x: f("true_divide", f("sin", x), f("cos", x)),
    "sinh": lambda f, x: f("mul", f("sub", f("expm1", x), f("expm1", f("neg", x))), 0.5),
    "cosh": lambda f, x: f("mul", f("add", f("exp", x), f("exp", f("neg", x))), 0.5),
    "sinc": _sinc,
    "deg2rad": lambda f, x: f("mul", x, math.pi / 180),
    "rad2deg": lambda f, x: f("mul", x, 180 / math.pi),
    "relu": lambda f, x: f("where", f("le", x, 0), 0, x),
    "relu6": lambda f, x: _hardtanh(f, x, 0, 6),
    "leaky_relu": lambda f, x, negative_slope=0.01: f("where", f("gt", x, 0), x, f("mul", x, negative_slope)),
    "threshold": lambda f, x, threshold, value: f("where", f("le", x, threshold), value, x),
    "elu": lambda f, x, alpha=1.0: _elu(f, x, alpha),
    "celu": lambda f, x, alpha=1.0: _elu(f, x, alpha, alpha),
    "selu": lambda f, x: f("mul", _elu(f, x, 1.6732632423543772), 1.0507009873554805),
    "gelu": _gelu,
    "silu": lambda f, x: f("mul", x, f("sigmoid", x)),
    "mish": lambda f, x: f("mul", x, f("tanh", _logaddexp(f, x, 0))),
    "softplus": _softplus,
    "softsign": lambda f, x: f("true_divide", x, f("add", f("abs", x), 1)),
    "log_sigmoid": lambda f, x: f("neg", _logaddexp(f, f("neg", x), 0)),
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda f, x: f("mul", x, _hardsigmoid(f, x)),
    "hardshrink": lambda f, x, lambd=0.5: f("where", f("le", f("abs", x), lambd), 0, x),
    "softshrink": lambda f, x, lambd=0.5: f("sub", x, _hardtanh(f, x, -lambd, lambd)),
    "tanhshrink": lambda f, x: f("sub", x, f("tanh", x)),
}


@at_trace_time
def decomposes(name: str, *keywords: str) -> bool:
    return name in DECOMPOSITIONS and set(keywords) <= inspect.signature(DECOMPOSITIONS[name]).parameters.keys()
