"""The functions that come from CUDA's libdevice, as in FlexAttention's kernels, and their derivatives."""

from types import SimpleNamespace
from typing import Any

import torch
import triton.language as tl
from triton.language.extra import libdevice as _on_gpu

from layers._kernels.triton import INTERPRETED
from layers._masks.predicate import OPS

_HALF_ROOT_PI = 0.886226925452758

# As `score_mod._ADJOINTS`. libdevice has no digamma, so lgamma has none.
ADJOINTS = {
    "asin": ["{g} / tl.sqrt(1 - {a} * {a})"],
    "acos": ["-{g} / tl.sqrt(1 - {a} * {a})"],
    "atan": ["{g} / (1 + {a} * {a})"],
    "atan2": ["{g} * over({b}, {a} * {a} + {b} * {b})", "-{g} * over({a}, {a} * {a} + {b} * {b})"],
    "asinh": ["{g} / tl.sqrt({a} * {a} + 1)"],
    "acosh": ["{g} / tl.sqrt({a} * {a} - 1)"],
    "atanh": ["{g} / (1 - {a} * {a})"],
    "hypot": ["{g} * {a} / {y}", "{g} * {b} / {y}"],
    "copysign": ["{g} * over({y}, {a})", "0.0"],
    "log1p": ["{g} / (1 + {a})"],
    "expm1": ["{g} * tl.exp({a})"],
    "erfc": [f"-{{g}} * tl.exp(-{{a}} * {{a}}) / {_HALF_ROOT_PI}"],
    "erfcx": [f"{{g}} * (2 * {{a}} * {{y}} - 1 / {_HALF_ROOT_PI})"],
    "erfinv": [f"{{g}} * tl.exp({{y}} * {{y}}) * {_HALF_ROOT_PI}"],
    "i0": ["{g} * libdevice.cyl_bessel_i1({a})"],
    "i1": ["{g} * tl.where({a} == 0, 0.5, libdevice.cyl_bessel_i0({a}) - {y} / {a})"],
}
_NAMES = {op: f"cyl_bessel_{op}" if op in ("i0", "i1") else op for op in (*ADJOINTS, "lgamma")}
CALLS = {
    op: f"libdevice.{name}({'{0}, {1}' if len(ADJOINTS.get(op, ())) == 2 else '{0}'})" for op, name in _NAMES.items()
}


def _interpreted(op: str) -> Any:
    """The interpreter has no libdevice."""
    from triton.runtime.interpreter import TensorHandle

    def call(*args: Any) -> Any:
        args = tl.broadcast(*args) if len(args) == 2 else args
        data = OPS[op](*(torch.tensor(x.handle.data) for x in args)).numpy()
        return tl.tensor(TensorHandle(data, args[0].dtype.scalar), args[0].type)

    return call


libdevice = SimpleNamespace(**{name: _interpreted(op) for op, name in _NAMES.items()}) if INTERPRETED else _on_gpu
