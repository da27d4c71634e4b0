"""The layer: route each token, sort the tokens by expert, multiply in groups, and put them back."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers._core.dtypes import at_least_float32
from layers._core.permute import permuted
from layers._experts.routing import Routing
from layers._experts.rules import grouped_product
from layers._head.logits import Logits
from layers._nn.basic import MLP, Activation, Linear, activate, check_activation
from layers._nn.nf4 import is_packed, packed_product
from layers._nn.weights import weight
from layers._random.dropout import moving_places

SWIGLU_ALPHA = 1.702  # with it, x * sigmoid(alpha * x) is close to GELU


class Experts(nn.Module):
    """x [..., dim] -> (y [..., dim], load [2, experts]): MLPs, of which a router picks `active` for each token.

    No token is dropped, and no shape depends on the routing. `load` has two sums over the tokens for each expert: how
    many chose it, and the probability that they gave it. Add up the loads of all layers for `balanced`.

    Args:
        hidden: the width of one expert.
        normalize: weigh the chosen experts by probabilities that sum to 1 among them, not among all.
        limit: clamp gate from above and up from both sides, and use `gate * sigmoid(1.702 * gate) * (up + 1)`.
        shared: the width of one more MLP, which takes every token. Without a `routing`, it has a sigmoid gate.
        gated: as in `MLP`, for the experts and the shared one.
        routing: a `Routing`, for sigmoid scores, groups, a scale and a balancing bias. None takes a plain softmax.
        latent: the experts work at this width, between two linear layers that they share.

    >>> experts = Experts(8, 16, experts=4, active=2)
    >>> y, load = apply(experts, init(experts), torch.randn(5, 8))
    >>> y.shape, load[0].sum(), Experts.balancing_loss(load).round()
    (torch.Size([5, 8]), tensor(10.), tensor(2.))
    """

    def __init__(
        self,
        dim: int,
        hidden: int,
        *,
        experts: int,
        active: int,
        normalize: bool = True,
        activation: Activation = "silu",
        limit: float | None = None,
        bias: bool = False,
        shared: int | None = None,
        std: float = 0.02,
        gated: bool = True,
        routing: Routing | None = None,
        latent: int | None = None,
    ) -> None:
        super().__init__()
        if not 1 <= active <= experts:
            raise ValueError(f"active must be from 1 to the number of experts ({experts}), got {active}.")
        check_activation(activation)
        if limit is not None and (limit <= 0 or activation != "silu"):
            raise ValueError(f'limit must be positive and needs activation="silu", got {limit} and {activation!r}.')
        if limit is not None and not gated:
            raise ValueError("limit clamps a gate, so it needs gated=True.")
        if not isinstance(routing, Routing | None):
            raise TypeError(f"routing must be a layers.Routing or None, got {routing!r}.")
        if routing is not None:
            routing._check(experts, active, shared)
        if latent is not None and latent < 1:
            raise ValueError(f"latent must be a positive width or None, got {latent}.")
        self.active, self.normalize, self.routing = active, normalize, routing
        self.balancing_bias = None if routing is None or routing.bias_rate is None else weight(experts)
        self.router = Linear(dim, experts, bias=bias, std=std)
        self.experts = _GroupedMLP(experts, latent or dim, hidden, activation, limit, bias, std, gated)
        self.shared = MLP(dim, shared, activation=activation, gated=gated, bias=bias, std=std) if shared else None
        self.shared_gate = Linear(dim, 1, std=std) if shared and (routing is None or routing.shared_gate) else None
        self.to_latent = Linear(dim, latent, bias=bias, std=std) if latent else None
        self.from_latent = Linear(latent, dim, bias=bias, std=std) if latent else None

    def forward(self, x: Tensor, counted: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`counted` [...] is false for the tokens that `load` leaves out, such as padding."""
        if counted is not None and (counted.shape != x.shape[:-1] or counted.dtype != torch.bool):
            raise ValueError(
                f"counted must be a boolean for each token, {tuple(x.shape[:-1])}, such as context.segments >= 0; "
                f"got {counted.dtype} {tuple(counted.shape)}."
            )
        weights, chosen, probabilities = self._route(x)
        y, load = self._mix(x if self.to_latent is None else self.to_latent(x), weights, chosen, probabilities, counted)
        y = y if self.from_latent is None else self.from_latent(y)
        if self.shared is None:
            return y, load
        shared = self.shared(x)
        return y + (shared if self.shared_gate is None else shared * self.shared_gate(x).sigmoid()), load

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For all N tokens: the weights and numbers [N, active] of their experts, and probabilities [N, experts]."""
        # In bfloat16, scores would often tie.
        logits = self.router(x.to(at_least_float32(x.dtype))).reshape(x.shape[:-1].numel(), -1)
        if self.routing is not None:
            return self.routing._route(logits, self.balancing_bias, self.active, self.normalize)
        probabilities = logits.softmax(-1)
        weights, chosen = probabilities.topk(self.active)
        return weights / weights.sum(-1, keepdim=True) if self.normalize else weights, chosen, probabilities

    def _mix(
        self, x: Tensor, weights: Tensor, chosen: Tensor, probabilities: Tensor, counted: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The weighted sum of what the chosen experts make of x [..., dim], and the load."""
        picked = torch.zeros_like(probabilities, dtype=torch.int64).scatter(1, chosen, 1)
        groups, order = chosen.flatten().sort(stable=True)
        inverse = order.argsort()
        copies = x.reshape(-1, 1, x.shape[-1]).expand(-1, self.active, -1).flatten(0, 1)
        with moving_places(lambda places: places[order // self.active]):
            results = self.experts(permuted(copies[None], order, inverse)[0], groups, picked.sum(0).cumsum(0))
        results = permuted(results[None], inverse, order)[0].unflatten(0, (-1, self.active))
        y = (results * weights[..., None]).sum(1).to(x.dtype).reshape(x.shape)
        each = torch.stack([picked.to(probabilities.dtype), probabilities])
        return y, (each if counted is None else torch.where(counted.reshape(-1, 1), each, 0)).sum(1)

    @staticmethod
    def balancing_loss(load: Tensor) -> Tensor:
        """experts × the sum over them of (the share of tokens that chose it × its mean probability).

        It is `active` when the load is even, and 0 if no token was counted.
        """
        tokens = load[1].detach().sum().clamp(min=0.5)  # each token's probabilities sum to 1
        return load.shape[1] * (load[0] / tokens * load[1] / tokens).sum()

    @staticmethod
    def balanced(logits: Logits, load: Tensor, balancing: float = 0.001) -> Logits:
        """The logits for your module to return, so that `zoo.train_step` adds `balancing` × the balancing loss.

        `load` [2, experts] is summed over the layers. On a mesh, the zoo sums it over the ranks too.
        """
        if not isinstance(logits, Logits):
            raise TypeError(f"logits must be layers.Logits(hidden, weight), got {type(logits).__name__}.")
        if not isinstance(load, Tensor) or load.dim() != 2 or len(load) != 2:
            got = tuple(load.shape) if isinstance(load, Tensor) else type(load).__name__
            raise ValueError(f"load must be the sum of the layers' loads, [2, experts], got {got}.")
        if not (isinstance(balancing, int | float) and 0 <= balancing < math.inf):
            raise ValueError(f"balancing must be a number of at least 0, got {balancing!r}.")
        return RoutedLogits(logits.hidden, logits.weight, logits.softcap, load=load, balancing=balancing)


@dataclass(frozen=True, eq=False)
class RoutedLogits(Logits):
    """What a model with experts returns."""

    load: Tensor = field(kw_only=True)  # [2, experts], summed over the layers
    balancing: float = field(kw_only=True)


class _GroupedMLP(nn.Module):
    """Rows [N, dim] that are sorted by their `groups` [N], which end at `ends` [G] -> [N, dim]."""

    def __init__(
        self,
        count: int,
        dim: int,
        hidden: int,
        activation: Activation,
        limit: float | None,
        bias: bool,
        std: float,
        gated: bool = True,
    ) -> None:
        super().__init__()
        self.activation, self.limit = activation, limit
        self.gate = GroupedLinear(count, dim, hidden, bias, std) if gated else None
        self.up = GroupedLinear(count, dim, hidden, bias, std)
        self.down = GroupedLinear(count, hidden, dim, bias, std)

    def forward(self, x: Tensor, groups: Tensor, ends: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(activate(self.up(x, groups, ends), self.activation), groups, ends)
        gate, up = self.gate(x, groups, ends), self.up(x, groups, ends)
        if self.limit is None:
            return self.down(activate(gate, self.activation) * up, groups, ends)
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return self.down(gate * (SWIGLU_ALPHA * gate).sigmoid() * (up + 1), groups, ends)


class GroupedLinear(nn.Module):
    """A `Linear` for each of `count` groups: `weight` is [count, outputs, inputs]."""

    _takes_nf4 = True

    def __init__(self, count: int, inputs: int, outputs: int, bias: bool, std: float) -> None:
        super().__init__()
        self.weight = weight(count, outputs, inputs, std=std)
        self.bias = weight(count, outputs) if bias else None

    def forward(self, x: Tensor, groups: Tensor, ends: Tensor) -> Tensor:
        return grouped_linear(x, self.weight, self.bias, groups, ends)


def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor | None, groups: Tensor, ends: Tensor) -> Tensor:
    """x [N, inputs] -> [N, outputs], with weight [G, outputs, inputs], perhaps in NF4, and bias [G, outputs]."""
    y = (packed_product if is_packed(weight) else grouped_product)(x, weight, ends)
    if bias is None:
        return y
    # Unlike indexing, an embedding adds up its gradient in a fixed order.
    return (y + F.embedding(groups, bias.to(at_least_float32(y.dtype)))).to(y.dtype)
