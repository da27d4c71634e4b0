"""A linear layer, or one for each expert, with a low-rank addition."""

import torch.nn.functional as F
from torch import Tensor, nn

import layers
from layers._core import GroupedLinear, TokenDropout, at_least_float32, grouped_linear, linear, nf4
from zoo._errors import InputError


class Adapted(nn.Module):
    """`x @ (weight + alpha / rank * lora_b @ lora_a).T + bias`, without forming that sum or its gradient."""

    _takes_nf4 = True
    _dropout: TokenDropout | None = None  # of the adapter's input

    def __init__(self, base: nn.Module, rank: int, alpha: float) -> None:
        super().__init__()
        *experts, outputs, inputs = base.get_parameter("weight").shape
        self.rank, self.alpha = rank, alpha
        for name, old in base._parameters.items():
            self._parameters[name] = old if old is None or old.is_meta else layers.weight(*old.shape, std=0.02)
        self._parameters.setdefault("bias", None)
        self.lora_a = layers.weight(*experts, rank, inputs, std=(3 * inputs) ** -0.5)  # as torch draws a Linear's
        self.lora_b = layers.weight(*experts, outputs, rank)

    @property
    def weight(self) -> Tensor:
        """With the addition, for a module that reads this layer's weight and never calls it, as a head does."""
        own = self._own_weight()
        if self._dropout is not None:
            raise InputError(
                "lora_dropout acts on a layer's input, but this model reads an adapted layer's weight and never calls "
                "it, as it does with the head. Leave that layer out of the targets, or leave out lora_dropout."
            )
        return own if own.is_meta else merged(own, self.lora_a, self.lora_b, self.alpha)

    def _own_weight(self) -> Tensor:
        return self._parameters["weight"]  # type: ignore[return-value]

    def forward(self, x: Tensor) -> Tensor:
        out = self._tap("weight", x, linear(x, self._own_weight(), self._parameters["bias"]))
        x = x if self._dropout is None else self._dropout(x)
        inner = self._tap("lora_a", x, F.linear(x, self.lora_a.to(x.dtype))) * (self.alpha / self.rank)
        return out + self._tap("lora_b", inner, F.linear(inner, self.lora_b.to(x.dtype)))

    def _tap(self, name: str, x: Tensor, y: Tensor, *groups: Tensor) -> Tensor:
        """y is x times the matrix of that name. `per_example_norms` listens here."""
        return y

    def plain(self) -> nn.Module:
        """The layer without its adapter."""
        (*experts, outputs, inputs), bias = self._own_weight().shape, self._parameters["bias"] is not None
        new = (
            GroupedLinear(experts[0], inputs, outputs, bias, 0)
            if experts
            else layers.Linear(inputs, outputs, bias=bias)
        )
        new._parameters.update({key: self._parameters[key] for key in new._parameters})
        return new

    def extra_repr(self) -> str:
        return f"{self.lora_a.shape[-1]}, {self.lora_b.shape[-2]}, rank={self.rank}, alpha={self.alpha}"


class AdaptedExperts(Adapted):
    """The same for each of the experts, whose rows [N, inputs] are sorted by their `groups` [N] and end at `ends`."""

    def forward(self, x: Tensor, groups: Tensor, ends: Tensor) -> Tensor:  # type: ignore[override]
        extra = -self.rank % 8  # a GPU's grouped product takes only widths that are multiples of 8
        a, b = F.pad(self.lora_a, (0, 0, 0, extra)), F.pad(self.lora_b, (0, extra))
        kept = x if self._dropout is None else self._dropout(x)
        inner = self._tap("lora_a", kept, grouped_linear(kept, a, None, groups, ends), groups, ends)
        inner = inner * (self.alpha / self.rank)
        out = grouped_linear(x, self._own_weight(), self._parameters["bias"], groups, ends)
        out = self._tap("weight", x, out, groups, ends)
        return out + self._tap("lora_b", inner, grouped_linear(inner, b, None, groups, ends), groups, ends)


def with_adapter(base: nn.Module, rank: int, alpha: float) -> Adapted:
    return (AdaptedExperts if isinstance(base, GroupedLinear) else Adapted)(base, rank, alpha)


def merged(weight: Tensor, a: Tensor, b: Tensor, alpha: float) -> Tensor:
    """weight [..., outputs, inputs], a [..., rank, inputs], b [..., outputs, rank]; rounded once, as weight is.

    A weight in NF4 gives float32.
    """
    wide = at_least_float32(weight.dtype)
    weight = nf4.as_dense(weight, a.shape[-1], wide) if nf4.is_packed(weight) else weight
    return (weight + alpha / a.shape[-2] * (b.to(wide) @ a.to(wide))).to(weight.dtype)


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))


def adapters(module: nn.Module) -> dict[str, Adapted]:
    return {name: each for name, each in module.named_modules() if isinstance(each, Adapted)}
