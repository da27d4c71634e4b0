"""Lazy logits, for a fused linear cross-entropy: the head's product and the loss run a chunk of tokens at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from layers._core.dtypes import at_least_float32
from layers._core.softcap import capped, check_softcap
from layers._core.torch.dynamo import in_graph
from layers._core.torch.functorch import forward_mode_active, needs_gradient
from layers._core.torch.trees import AttributeKey, register_pytree_node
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
        losses, dhidden, dweight = Gradients.apply(hidden, weight, flat, ones, softcap, frozen)
        return KnownGradients.apply(losses.detach().sum(), hidden, weight, dhidden, dweight)
    (losses,) = Losses.apply(hidden, weight, flat, softcap)
    return losses.sum() if summed else losses.reshape(targets.shape)
