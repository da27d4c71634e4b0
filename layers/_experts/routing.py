"""How a router's scores choose and weigh experts, as in DeepSeek-V3 (arXiv:2412.19437).

The bias is that of loss-free balancing (Wang et al., arXiv:2408.15664).
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from layers._core.dtypes import at_least_float32

BIAS = "balancing_bias"  # its name in `Experts`
_TINY = 1e-20  # all of a token's sigmoids can underflow


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How `Experts` choose and weigh, in place of the plain softmax. The defaults give sigmoids and a balancing bias.

    Args:
        scores: the "sigmoid" of each of the router's outputs, or their "softmax".
        groups: the experts form so many equal groups, each rated by the sum of its two best scores.
        active_groups: a token's experts all come from its best so many groups.
        scale: multiplies the weights of the chosen experts.
        bias_rate: each expert has a `balancing_bias`, which is added to its score for the choice but not for the
            weight. `zoo.train_step` moves it by this much towards an even load. 0 keeps it fixed; None leaves it out.
        shared_gate: the shared expert has a sigmoid gate, as it has without a `Routing`.

    >>> experts = Experts(8, 16, experts=8, active=2, routing=Routing(groups=4, active_groups=2, scale=2.5))
    >>> init(experts, dtype=torch.bfloat16)["balancing_bias"]
    tensor([0., 0., 0., 0., 0., 0., 0., 0.])
    """

    scores: Literal["sigmoid", "softmax"] = "sigmoid"
    groups: int = 1
    active_groups: int = 1
    scale: float = 1.0
    bias_rate: float | None = 0.001
    shared_gate: bool = False

    def __post_init__(self) -> None:
        if self.scores not in ("sigmoid", "softmax"):
            raise ValueError(f'scores must be "sigmoid" or "softmax", got {self.scores!r}.')
        if not (type(self.groups) is type(self.active_groups) is int and 1 <= self.active_groups <= self.groups):
            raise ValueError(
                f"active_groups must be a whole number from 1 to groups, got {self.active_groups!r} of {self.groups!r}."
            )
        if not (isinstance(self.scale, int | float) and 0 < self.scale < math.inf):
            raise ValueError(f"scale must be a positive number, got {self.scale!r}.")
        if not (self.bias_rate is None or (isinstance(self.bias_rate, int | float) and 0 <= self.bias_rate < math.inf)):
            raise ValueError(f"bias_rate must be a number of at least 0, or None for no bias; got {self.bias_rate!r}.")

    def _check(self, experts: int, active: int, shared: int | None) -> None:
        size, rest = divmod(experts, self.groups)
        if rest or (size < 2 and self.active_groups < self.groups):
            raise ValueError(f"groups must cut the {experts} experts into equal parts of 2 or more, got {self.groups}.")
        if active > size * self.active_groups:
            raise ValueError(
                f"A token takes {active} experts, but its {self.active_groups} active_groups hold only "
                f"{size * self.active_groups}. Allow more groups, or take fewer experts."
            )
        if self.shared_gate and not shared:
            raise ValueError("shared_gate needs a shared expert. Give one a width, or leave the gate out.")

    def _route(
        self, logits: Tensor, bias: Tensor | None, active: int, normalize: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """logits [N, experts] -> weights and experts' numbers [N, active], and probabilities [N, experts]."""
        scores = logits.sigmoid() if self.scores == "sigmoid" else logits.softmax(-1)
        rated = (scores if bias is None else scores + bias).detach()
        if self.active_groups < self.groups:
            rated = rated.unflatten(1, (self.groups, -1))
            groups = rated.topk(2).values.sum(-1)
            allowed = torch.zeros_like(groups, dtype=torch.int64).scatter(1, groups.topk(self.active_groups).indices, 1)
            rated = torch.where(allowed[..., None] > 0, rated, -math.inf).flatten(1)
        chosen = rated.topk(active).indices
        weights = scores.gather(1, chosen)
        return (_shares(weights) if normalize else weights) * self.scale, chosen, _shares(scores)


def _shares(x: Tensor) -> Tensor:
    return x / (x.sum(-1, keepdim=True) + _TINY)


def is_balancing_bias(name: str, names: Collection[str]) -> bool:
    """It goes by the names of the parameters alone, since a train state knows no module."""
    return name.rpartition(".")[2] == BIAS and f"{name.removesuffix(BIAS)}experts.up.weight" in names


def dtype_for(name: str, names: Collection[str], dtype: torch.dtype) -> torch.dtype:
    """Of a parameter among others in `dtype`. In 16 bits, a balancing bias would lose its small steps."""
    return at_least_float32(dtype) if is_balancing_bias(name, names) else dtype
