"""The head's two opaque operators. hidden is [G, N, D], weight [G, V, D], targets and weights [G, N]."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from layers._core.dtypes import at_least_float32
from layers._core.flat import autocast_as
from layers._core.kernels import register_kernel
from layers._head.targets import NO_TARGET
from layers._kernels.hopper import takes_fused_products

_SMALLEST_VOCAB = 8192  # for a GPU to skip tokens. With less, the weight's gradient has too few tiles to fill it.


def tokens_in_chunk(vocab: int, gpu: bool) -> int:
    """How many tokens' logits are held at once: up to 2 GiB in bfloat16 on a GPU, 64 MiB in float32 on a CPU."""
    return 1 << (max(64, (1 << (30 if gpu else 24)) // vocab).bit_length() - 1)


def chunks(hidden: Tensor, vocab: int) -> Iterator[tuple[int, slice]]:
    """Each chunk's (group, tokens)."""
    size = tokens_in_chunk(vocab, hidden.is_cuda)
    for group in range(hidden.shape[0]):
        yield from ((group, slice(start, start + size)) for start in range(0, hidden.shape[1], size))


def _losses_and_gradient_(logits: Tensor, targets: Tensor, weights: Tensor | None, softcap: float | None) -> Tensor:
    """Cross-entropy [N]. With `weights`, logits [N, V] become the gradient of the weighted sum."""
    if logits.is_cuda and logits.dtype != torch.float64:
        from layers._head.triton_softmax import losses_and_gradient_

        return losses_and_gradient_(
            logits, targets.contiguous(), None if weights is None else weights.contiguous(), softcap
        )
    counted = targets != NO_TARGET
    wrong = targets[counted & ((targets < 0) | (targets >= logits.shape[1]))]
    if len(wrong):
        raise IndexError(
            f"Target {int(wrong[0])} is outside the vocabulary of {logits.shape[1]}. For no target, use -100."
        )
    x, at = logits.to(at_least_float32(logits.dtype)), targets.clamp(min=0)[:, None]
    slope = None if softcap is None else 1 - x.div_(softcap).tanh_().square()
    x = x if softcap is None else x.mul_(softcap)
    chosen = x.sub_(x.amax(1, keepdim=True)).gather(1, at)
    total = x.exp_().sum(1, keepdim=True)
    if weights is not None:
        weights = torch.where(counted, weights, 0)[:, None]
        x.mul_(weights / total).scatter_add_(1, at, -weights)
        logits.copy_(x if slope is None else x.mul_(slope))
    return torch.where(counted, (total.log() - chosen)[:, 0], 0)


def add_product_(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """total += a @ b, accumulated in total's dtype. On the first call total is uninitialised."""
    beta = 0 if first else 1
    if a.dtype == total.dtype:
        total.addmm_(a, b, beta=beta)
    elif a.is_cuda:
        torch.addmm(total, a, b, total.dtype, beta=beta, out=total)  # type: ignore[call-overload]
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=beta)


def _takes_odds(hidden: Tensor, softcap: float | None) -> bool:
    return softcap is None and takes_fused_products(hidden) and hidden.shape[1] % 16 == 0


def chunk_gradients_(
    rows: Tensor, matrix: Tensor, targets: Tensor, weights: Tensor, drows: Tensor, softcap: float | None, whole: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Fills drows, for `rows` [N, D] of the `whole` hidden state, whose size chooses the kernel.

    It gives the losses [N], a [N, V] and b [N, D], where a.T @ b is the gradient for the matrix.
    """
    if _takes_odds(whole, softcap):
        from layers._head.triton_odds import losses_and_gradients_

        return losses_and_gradients_(rows, matrix, targets, weights, drows)
    logits = rows @ matrix.T
    losses = _losses_and_gradient_(logits, targets, weights, softcap)
    torch.mm(logits, matrix, out=drows)
    return losses, logits, rows


@autocast_as(())
def _run(
    hidden: Tensor, weight: Tensor, targets: Tensor, weights: Tensor | None, softcap: float | None,
    summed: bool = False, frozen: bool = False,
) -> Any:  # fmt: skip
    """The gradient of a `frozen` weight has no rows.

    A `summed` loss is mostly of plain text, so on a GPU it keeps cuBLAS's products, which cannot skip tokens.
    """
    skips = not summed and weight.shape[1] >= _SMALLEST_VOCAB and _takes_odds(hidden[0], softcap)
    if not skips and hidden.is_cpu:
        kept = (targets != NO_TARGET).any(0).nonzero()[:, 0]
        if 0 < len(kept) < 0.9 * targets.shape[1]:
            return _on_some(kept, hidden, weight, targets, weights, softcap, summed, frozen)
    dtype, parts = at_least_float32(hidden.dtype), [tokens for _, tokens in chunks(hidden[:1], weight.shape[1])]
    losses = hidden.new_empty(targets.shape, dtype=dtype)
    if weights is not None:
        dhidden = hidden.new_empty(hidden.shape)
        dweight = weight.new_empty(_gradient_shape(weight, frozen), dtype=dtype)
    if skips:
        from layers._head.triton_scored import on_scored_
    fill_ = on_scored_ if skips else functools.partial(_on_all_, softcap)
    for group in range(len(hidden)):
        gradients = () if weights is None else (weights[group], dhidden[group], dweight[group])
        fill_(losses[group], hidden[group], weight[group].to(hidden.dtype), targets[group], parts, *gradients)
    return losses if weights is None else (losses, dhidden, dweight.to(weight.dtype))


def _on_all_(
    softcap: float | None, losses: Tensor, hidden: Tensor, matrix: Tensor, targets: Tensor, parts: list[slice],
    *gradients: Tensor,
) -> None:  # fmt: skip
    """As `on_scored_`, with the logits of every token."""
    for tokens in parts:
        if not gradients:
            losses[tokens] = _losses_and_gradient_(hidden[tokens] @ matrix.T, targets[tokens], None, softcap)
            continue
        weights, dhidden, dweight = gradients
        losses[tokens], dlogits, rows = chunk_gradients_(
            hidden[tokens], matrix, targets[tokens], weights[tokens], dhidden[tokens], softcap, hidden
        )
        if len(dweight):
            add_product_(dweight, dlogits.T, rows, first=tokens.start == 0)
        del dlogits, rows


def _on_some(kept: Tensor, hidden: Tensor, weight: Tensor, targets: Tensor, weights: Tensor | None, *rest: Any) -> Any:
    """`_run` on the tokens `kept` [n], and zeros for the others, such as those of a long prompt."""

    def among_all(x: Tensor) -> Tensor:
        return x.new_zeros(*targets.shape, *x.shape[2:]).index_copy_(1, kept, x)

    found = _run(hidden[:, kept], weight, targets[:, kept], None if weights is None else weights[:, kept], *rest)
    return among_all(found) if weights is None else (among_all(found[0]), among_all(found[1]), found[2])


def _gradient_shape(weight: Tensor, frozen: bool) -> tuple[int, ...]:
    return weight.shape[0], 0 if frozen else weight.shape[1], weight.shape[2]


def head_scratch(gpu: bool, hidden: Tensor, weight: Tensor, *_: Any) -> int:
    """A chunk's logits, which a CPU also widens to float32, and the weight in the dtype of the products."""
    logits = min(hidden.shape[1], tokens_in_chunk(weight.shape[1], gpu)) * weight.shape[1]
    widened = 0 if gpu or hidden.itemsize > 2 else 4
    return logits * (hidden.itemsize + widened) + (weight.dtype != hidden.dtype) * weight[0].numel() * hidden.itemsize


def _scratch_of_gradients(gpu: bool, hidden: Tensor, weight: Tensor, *rest: Any) -> int:
    """A 16-bit weight's gradient is added up in float32. The result is made from that once the logits are gone."""
    result = weight.nbytes * (weight.itemsize < 4 and not rest[-1])
    return max(head_scratch(gpu, hidden, weight) + result, 2 * result)


def _losses_shape(hidden: Tensor, weight: Tensor, targets: Tensor, *_: Any) -> Tensor:
    return hidden.new_empty(targets.shape, dtype=at_least_float32(hidden.dtype))


torch.library.define("funczoo::head", "(Tensor hidden, Tensor weight, Tensor targets, float? softcap) -> Tensor")
torch.library.impl("funczoo::head", "default", lambda h, w, targets, softcap: _run(h, w, targets, None, softcap))
torch.library.register_fake("funczoo::head", _losses_shape)
torch.library.define(
    "funczoo::head_gradients",
    "(Tensor hidden, Tensor weight, Tensor targets, Tensor weights, float? softcap, bool summed, bool frozen)"
    " -> (Tensor, Tensor, Tensor)",
)
torch.library.impl("funczoo::head_gradients", "default", _run)
torch.library.register_fake(
    "funczoo::head_gradients",
    lambda h, w, *rest: (_losses_shape(h, w, *rest), h.new_empty(h.shape), w.new_empty(_gradient_shape(w, rest[-1]))),
)
register_kernel(torch.ops.funczoo.head.default, head_scratch)
register_kernel(torch.ops.funczoo.head_gradients.default, _scratch_of_gradients)
