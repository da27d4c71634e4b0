"""The opaque operator for the divergence between two heads, or the entropy of one.

`heads` are hidden [G, N, D] and weight [G, V, D] of the first, and then those of the second, which has its own D.
"""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from layers._core.dtypes import at_least_float32
from layers._core.flat import Tensors, autocast_as
from layers._core.kernels import register_kernel
from layers._head.ops import add_product_, chunks, tokens_in_chunk


class Measure(NamedTuple):
    softcaps: Sequence[float | None]  # of each head
    temperature: float
    beta: float  # 0 is KL(first ‖ second). 1 never comes here, since it is that with the heads swapped.


def measure_dtype(heads: Tensors) -> torch.dtype:
    return at_least_float32(torch.promote_types(heads[0].dtype, heads[-2].dtype))


def _tokens_in_slice(vocab: int, gpu: bool) -> int:
    """A chunk is large for its products' sake, and is widened to float32 a slice at a time: 128 MiB, or 1 on a CPU."""
    return max(1, (1 << (25 if gpu else 18)) // vocab)


def _log_probabilities(
    logits: Tensor, softcap: float | None, temperature: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """And the softcap's tanh, for its slope."""
    x = logits.to(dtype)
    if softcap is None:
        return (x if temperature == 1 else x / temperature).log_softmax(1), None
    x = (x / softcap).tanh_()
    return (x * (softcap / temperature)).log_softmax(1), x


def _mean_and_gradient_(p: Tensor, x: Tensor, wanted: bool) -> tuple[Tensor, Tensor]:
    """The mean [N, 1] of x [N, V] under p. If `wanted`, x becomes p (x - mean), the gradient through p's softmax."""
    mean = x.mul_(p).sum(1, keepdim=True)
    return mean, x.addcmul_(p, mean, value=-1) if wanted else x


def _measure_(logits: Tensors, weights: Tensor | None, wanted: Sequence[bool], how: Measure, out: Tensor) -> None:
    """Fills `out` [N]. Each wanted head's logits [N, V] become the gradient of the sum with `weights` [N]."""
    pairs = zip(logits, how.softcaps, strict=True)
    logs, tanhs = zip(*(_log_probabilities(x, cap, how.temperature, out.dtype) for x, cap in pairs), strict=True)
    if len(logs) == 1:
        mean, gradient = _mean_and_gradient_(logs[0].exp(), logs[0], wanted[0])
        value, gradients, shares = -mean, [gradient], [-1.0]
    elif how.beta == 0:
        ratio, p = logs[0] - logs[1], logs[0].exp_()
        value, gradient = _mean_and_gradient_(p, ratio, wanted[0])
        gradients, shares = [gradient, logs[1].exp_().sub_(p) if wanted[1] else p], [1.0, 1.0]
    else:
        shares = [how.beta, 1 - how.beta]
        mixture = torch.logaddexp(logs[0] + math.log(shares[0]), logs[1] + math.log(shares[1]))
        # What reaches the logits through the mixture cancels between the two terms.
        terms = [_mean_and_gradient_(x.exp(), x.sub_(mixture), own) for x, own in zip(logs, wanted, strict=True)]
        value, gradients = shares[0] * terms[0][0] + shares[1] * terms[1][0], [gradient for _, gradient in terms]
    out.copy_(value[:, 0])
    for x, gradient, share, tanh, own in zip(logits, gradients, shares, tanhs, wanted, strict=True):
        if own and weights is not None:
            if tanh is not None:
                gradient.addcmul_(gradient, tanh.square_(), value=-1)
            torch.mul(gradient, weights[:, None] * (share / how.temperature), out=x)


def _empty(heads: Tensors, weights: Tensor | None, options: str, wanted: Sequence[int]) -> list[Tensor]:
    values = heads[0].new_empty(heads[0].shape[:2], dtype=measure_dtype(heads))
    return [values, *(heads[i].new_empty(heads[i].shape) for i in wanted)]


@autocast_as(())
def _run(heads: Tensors, weights: Tensor | None, options: str, wanted: Sequence[int]) -> list[Tensor]:
    """Each token's value [G, N], and the gradient of their sum with `weights` [G, N] for the `wanted` of `heads`."""
    how, (values,), vocab = Measure(*json.loads(options)), _empty(heads, None, options, ()), heads[1].shape[1]
    sides, size = range(0, len(heads), 2), _tokens_in_slice(vocab, values.is_cuda)
    # A weight's gradient is a sum over the chunks.
    dtypes = {i: at_least_float32(heads[i - 1].dtype) if i % 2 else heads[i].dtype for i in wanted}
    gradients = {i: heads[i].new_empty(heads[i].shape, dtype=dtype) for i, dtype in dtypes.items()}
    needed = [i in wanted or i + 1 in wanted for i in sides]
    for group, tokens in chunks(heads[0], len(sides) * vocab):
        if tokens.start == 0:
            matrices = [heads[i + 1][group].to(heads[i].dtype) for i in sides]
        logits = [heads[i][group, tokens] @ matrices[i // 2].T for i in sides]
        for start in range(0, len(logits[0]), size):
            part = slice(start, start + size)
            own = None if weights is None else weights[group, tokens][part]
            _measure_([x[part] for x in logits], own, needed, how, values[group, tokens][part])
        for i, gradient in gradients.items():
            if i % 2:
                add_product_(gradient[group], logits[i // 2].T, heads[i - 1][group, tokens], first=tokens.start == 0)
            else:
                torch.mm(logits[i // 2], matrices[i // 2], out=gradient[group, tokens])
        del logits
    return [values, *(gradients[i].to(heads[i].dtype) for i in wanted)]


def _scratch(gpu: bool, heads: Tensors, weights: Tensor | None, options: str, wanted: Sequence[int]) -> int:
    """Each head's chunk of logits and its weight in the products' dtype, a slice's copies, and 16-bit weights' sums."""
    hiddens, matrices, vocab = heads[::2], heads[1::2], heads[1].shape[1]
    tokens = min(heads[0].shape[1], tokens_in_chunk(len(hiddens) * vocab, gpu))
    how = Measure(*json.loads(options))
    copies = 2 * len(hiddens) + (how.beta > 0) + sum(cap is not None for cap in how.softcaps)  # in `_measure_`
    widened = copies * min(tokens, _tokens_in_slice(vocab, gpu)) * measure_dtype(heads).itemsize
    if not gpu and any(i % 2 and heads[i - 1].itemsize == 2 for i in wanted):  # as `add_product_` does
        widened = max(widened, 4 * tokens)
    logits = vocab * (widened + sum(tokens * x.itemsize for x in hiddens))
    casts = sum(w[0].numel() * x.itemsize for x, w in zip(hiddens, matrices, strict=True) if w.dtype != x.dtype)
    narrow = sum(heads[i].nbytes for i in wanted if i % 2 and heads[i].itemsize < 4)
    return casts + max(logits + narrow, 2 * narrow)


torch.library.define("funczoo::divergence", "(Tensor[] heads, Tensor? weights, str options, int[] wanted) -> Tensor[]")
torch.library.impl("funczoo::divergence", "default", _run)
torch.library.register_fake("funczoo::divergence", _empty)
register_kernel(torch.ops.funczoo.divergence.default, _scratch)
