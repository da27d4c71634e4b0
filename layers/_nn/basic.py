"""Layers that treat each token alone. Products run in the dtype of their input, whatever that of the weights."""

from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers._core.dtypes import at_least_float32
from layers._core.torch.functorch import needs_gradient
from layers._nn.nf4 import is_packed, packed_product
from layers._nn.weights import weight

Activation = Literal["silu", "gelu", "gelu_tanh", "relu2"]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x [..., inputs] -> [..., outputs], with weight [outputs, inputs], which may be in NF4."""
    if is_packed(weight):
        y = packed_product(x, weight)
        return y if bias is None else y + bias.to(y.dtype)
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


class Linear(nn.Module):
    """[..., inputs] -> [..., outputs]. `weight` is [outputs, inputs], as in torch.

    >>> Linear(4, 8, bias=True)
    Linear(4, 8, bias=True)
    """

    _takes_nf4 = True

    def __init__(self, inputs: int, outputs: int, *, bias: bool = False, std: float = 0.02) -> None:
        super().__init__()
        self.weight = weight(outputs, inputs, std=std)
        self.bias = weight(outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        """[..., inputs] -> [..., outputs], in the dtype of `x`."""
        return linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]}, {self.weight.shape[0]}" + (", bias=True" if self.bias is not None else "")


class Embedding(nn.Module):
    """Token ids [...] -> [..., dim]. `weight` is [vocab_size, dim].

    >>> Embedding(257, 8)
    Embedding(257, 8)
    """

    def __init__(self, vocab_size: int, dim: int, *, std: float = 0.02) -> None:
        super().__init__()
        self.weight = weight(vocab_size, dim, std=std)

    def forward(self, tokens: Tensor) -> Tensor:
        """Ids [...] -> [..., dim]."""
        table: Tensor = self.weight
        # torch's CPU kernel adds up the gradient in the table's dtype, and in bfloat16 a sum of ones stops at 256.
        if (
            table.is_cpu
            and table.dtype.itemsize < 4
            and (torch.compiler.is_dynamo_compiling() or needs_gradient(table))
        ):
            table = table.float()
        try:
            return F.embedding(tokens, table).to(self.weight.dtype)
        except IndexError:
            raise IndexError(
                f"A token id is outside the vocabulary of {len(self.weight)}. Use the model's own tokenizer, and pad "
                "with a real id: a negative segment marks padding."
            ) from None

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, {self.weight.shape[1]}"


class RMSNorm(nn.Module):
    """[..., dim] -> [..., dim], computed in at least float32 and returned in `dtype` (by default, the input's).

    With `offset`, the gain is 1 + `weight`, and `weight` starts at 0.

    >>> RMSNorm(8)
    RMSNorm(8)
    """

    def __init__(self, dim: int, *, eps: float = 1e-5, offset: bool = False) -> None:
        super().__init__()
        self.weight = weight(dim, mean=0.0 if offset else 1.0)
        self.eps, self.offset = eps, offset

    def forward(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """[..., dim] -> [..., dim], in `dtype` or else that of `x`."""
        gain = 1 + self.weight.to(at_least_float32(self.weight.dtype)) if self.offset else self.weight
        return (unit_rms(x, self.eps) * gain).to(dtype or x.dtype)

    def extra_repr(self) -> str:
        return str(self.weight.shape[0]) + (", offset=True" if self.offset else "")


class LayerNorm(nn.Module):
    """As `RMSNorm`, but it subtracts the mean first and adds a bias last."""

    def __init__(self, dim: int, *, eps: float = 1e-5) -> None:
        super().__init__()
        self.weight, self.bias = weight(dim, mean=1.0), weight(dim)
        self.eps = eps

    def forward(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        wide = x.to(at_least_float32(x.dtype))
        return (unit_rms(wide - wide.mean(-1, keepdim=True), self.eps) * self.weight + self.bias).to(dtype or x.dtype)

    def extra_repr(self) -> str:
        return str(self.weight.shape[0])


def unit_rms(x: Tensor, eps: float) -> Tensor:
    """[..., dim] -> the same with a root mean square of 1, in at least float32."""
    x = x.to(at_least_float32(x.dtype))
    return x * ((x * x).mean(-1, keepdim=True) + eps).rsqrt()


class MLP(nn.Module):
    """[..., dim] -> [..., dim]: `down(activation(gate(x)) * up(x))`, or if not `gated`, `down(activation(up(x)))`.

    >>> [name for name, _ in MLP(8, 32).named_parameters()]
    ['gate.weight', 'up.weight', 'down.weight']
    """

    def __init__(
        self,
        dim: int,
        hidden: int,
        *,
        activation: Activation = "silu",
        gated: bool = True,
        bias: bool = False,
        std: float = 0.02,
    ) -> None:
        super().__init__()
        check_activation(activation)
        self.activation = activation
        self.gate = Linear(dim, hidden, bias=bias, std=std) if gated else None
        self.up = Linear(dim, hidden, bias=bias, std=std)
        self.down = Linear(hidden, dim, bias=bias, std=std)

    def forward(self, x: Tensor) -> Tensor:
        """[..., dim] -> [..., dim]."""
        if self.gate is None:
            return self.down(activate(self.up(x), self.activation))
        return self.down(activate(self.gate(x), self.activation) * self.up(x))


def check_activation(name: str) -> None:
    if name not in get_args(Activation):
        raise ValueError(f"activation must be {' or '.join(map(repr, get_args(Activation)))}, got {name!r}.")


def activate(x: Tensor, name: Activation) -> Tensor:
    if name == "relu2":
        return F.relu(x).square()
    return F.silu(x) if name == "silu" else F.gelu(x, approximate="tanh" if name == "gelu_tanh" else "none")
