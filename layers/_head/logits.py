"""Lazy logits, for fused losses: the head's product and the loss run a chunk of tokens at a time."""

import json
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from layers._core.dtypes import at_least_float32
from layers._core.softcap import capped, check_softcap
from layers._core.torch.dynamo import in_graph
from layers._core.torch.functorch import forward_mode_active, needs_gradient
from layers._core.torch.trees import AttributeKey, register_pytree_node
from layers._head import divergence_rules
from layers._head.divergence_op import Measure, measure_dtype
from layers._head.rules import Gradients, KnownGradients, Losses
from layers._masks.segments import check_integers


@dataclass(frozen=True, eq=False)
class Logits:
    """`hidden @ weight.T`, left unevaluated. hidden is [..., D]; weight is [vocab, D] and is cast to hidden's dtype.

    A model returns this in place of a tensor, so that its loss never holds all the logits.

    >>> logits = Logits(torch.randn(2, 5, 8), torch.randn(100, 8))
    >>> logits.token_losses(torch.randint(100, (2, 5))).shape, logits.dense().shape
    (torch.Size([2, 5]), torch.Size([2, 5, 100]))
    """

    hidden: Tensor
    weight: Tensor
    softcap: float | None = None

    def __post_init__(self) -> None:
        check_softcap(self.softcap)

    def dense(self) -> Tensor:
        """All the logits, [..., vocab], in at least float32."""
        logits = (self.hidden @ self.weight.to(self.hidden.dtype).T).to(at_least_float32(self.hidden.dtype))
        return capped(logits, self.softcap)

    def token_losses(self, targets: Tensor) -> Tensor:
        """The cross-entropy of targets [...], and 0 where a target is -100."""
        return _losses(self.hidden, self.weight, targets, self.softcap, False)

    def total_loss(self, targets: Tensor) -> Tensor:
        """`token_losses(targets).sum()`. Its gradients cost one matrix product less."""
        return _losses(self.hidden, self.weight, targets, self.softcap, True)

    def token_entropies(self, *, temperature: float = 1.0) -> Tensor:
        """The entropy [...] of softmax(logits / temperature), in nats."""
        check_divergence(0.0, temperature)
        return _measure((self.hidden, self.weight), (self.softcap,), temperature, 0.0, None)

    def token_divergences(self, other: "Logits", *, beta: float = 0.0, temperature: float = 1.0) -> Tensor:
        """KL(p ‖ q) [...] in nats, where p is softmax(logits / temperature), and q the same of `other`.

        The two share a vocabulary, and may differ in width, dtype and softcap. `beta=1` gives KL(q ‖ p). Between the
        two it is the generalized Jensen-Shannon divergence, β KL(p ‖ m) + (1 - β) KL(q ‖ m) with m = β p + (1 - β) q.
        """
        return self._divergence(other, beta, temperature, None)

    def total_divergence(
        self, other: "Logits", where: Tensor, *, beta: float = 0.0, temperature: float = 1.0
    ) -> Tensor:
        """The sum of `token_divergences` where the boolean `where` [...] holds. Its gradients need no second logits."""
        if not isinstance(where, Tensor) or where.dtype != torch.bool:
            raise TypeError("where must be a boolean tensor of the tokens that count, such as targets != -100.")
        return self._divergence(other, beta, temperature, where)

    def _divergence(self, other: "Logits", beta: float, temperature: float, where: Tensor | None) -> Tensor:
        if not isinstance(other, Logits):
            raise TypeError(f"other must be layers.Logits(hidden, weight), got {type(other).__name__}.")
        check_divergence(beta, temperature)
        p, q, beta = (other, self, 0.0) if beta == 1 else (self, other, beta)
        return _measure((p.hidden, p.weight, q.hidden, q.weight), (p.softcap, q.softcap), temperature, beta, where)


def check_divergence(beta: float, temperature: float) -> None:
    if isinstance(beta, Tensor) or isinstance(temperature, Tensor):
        raise TypeError("beta and temperature are Python numbers, not tensors.")
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be from 0 (forward KL) to 1 (reverse KL), got {beta}.")
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, got {temperature}.")


register_pytree_node(
    Logits,
    lambda x: ([x.hidden, x.weight], x.softcap),
    lambda children, softcap: Logits(*children, softcap=softcap),  # type: ignore[misc]
    flatten_with_keys_fn=lambda x: ([(AttributeKey(n), getattr(x, n)) for n in ("hidden", "weight")], x.softcap),
)


@in_graph
def _losses(hidden: Tensor, weight: Tensor, targets: Tensor, softcap: float | None, summed: bool) -> Any:
    check_integers(targets[..., None] if isinstance(targets, Tensor) else targets, "targets")
    if (
        weight.dim() != 2
        or hidden.shape[-1] != weight.shape[1]
        or hidden.shape[:-1] != targets.shape
        or not targets.numel()
    ):
        raise ValueError(
            "The head needs hidden [..., D], weight [vocab, D] and at least one target [...], got hidden "
            f"{tuple(hidden.shape)}, weight {tuple(weight.shape)} and targets {tuple(targets.shape)}."
        )
    if not hidden.device == weight.device == targets.device:
        raise ValueError(
            f"hidden, weight and targets must be on one device, got {hidden.device}, {weight.device} and "
            f"{targets.device}."
        )
    softcap = None if softcap is None else float(softcap)
    hidden, weight, flat = hidden.reshape(1, -1, hidden.shape[-1]), weight[None], targets.reshape(1, -1).long()
    if summed and needs_gradient(hidden, weight):
        # A sum's cotangent is one scalar, so the gradients can be made now, while the logits exist, and scaled later.
        ones = torch.ones(flat.shape, dtype=at_least_float32(hidden.dtype), device=flat.device)
        frozen = not (needs_gradient(weight) or forward_mode_active())
        losses, dhidden, dweight = Gradients.apply(hidden, weight, flat, ones, softcap, True, frozen)
        return KnownGradients.apply(losses.detach().sum(), hidden, weight, dhidden, dweight)
    (losses,) = Losses.apply(hidden, weight, flat, softcap)
    return losses.sum() if summed else losses.reshape(targets.shape)


@in_graph
def _measure(
    heads: tuple[Tensor, ...], softcaps: tuple[float | None, ...], temperature: float, beta: float, where: Tensor | None
) -> Any:
    """Each token's entropy under one head (hidden, weight) or divergence between two; with `where`, their sum."""
    _check_heads(heads, where)
    caps = [None if cap is None else float(cap) for cap in softcaps]
    options = json.dumps(Measure(caps, float(temperature), float(beta)))
    flat = [x[None] if i % 2 else x.reshape(1, -1, x.shape[-1]) for i, x in enumerate(heads)]
    wanted = [i for i, x in enumerate(flat) if needs_gradient(x)]
    if where is not None and wanted and not forward_mode_active():
        where = where.reshape(1, -1)  # as in `_losses`, the gradients are made now
        weights = where.to(measure_dtype(flat))
        values, *gradients = divergence_rules.Gradients.apply(options, frozenset(wanted), weights, *flat)
        return KnownGradients.apply(
            torch.where(where, values.detach(), 0).sum(), *(flat[i] for i in wanted), *gradients
        )
    values = divergence_rules.Values.apply(options, *flat)[0].reshape(heads[0].shape[:-1])
    return values if where is None else torch.where(where, values, 0).sum()


def _check_heads(heads: tuple[Tensor, ...], where: Tensor | None) -> None:
    tokens = heads[0].shape[:-1]
    for hidden, weight in zip(heads[::2], heads[1::2], strict=True):
        if weight.dim() != 2 or hidden.shape != (*tokens, weight.shape[1]) or not tokens.numel():
            raise ValueError(
                "Each head needs hidden [..., D] for the same tokens, at least one, and weight [vocab, D], got "
                f"{', '.join(str(tuple(x.shape)) for x in heads)}."
            )
    if len(heads[1]) != len(heads[-1]):
        raise ValueError(
            f"The heads must share a vocabulary, got {len(heads[1])} and {len(heads[-1])} tokens. If the rest of one "
            "is padding, leave it out: Logits(hidden, weight[:size], softcap)."
        )
    if where is not None and where.shape != tokens:
        raise ValueError(f"where must have the tokens' shape, {tuple(tokens)}, got {tuple(where.shape)}.")
    if len(devices := {str(x.device) for x in (*heads, where) if x is not None}) > 1:
        raise ValueError(f"The heads' tensors must be on one device, got {' and '.join(sorted(devices))}.")
