"""Shifts and linear recurrences where a document forks into branches, each of which goes on from the trunk's end.

A branch's state is the sum of two parts: what its own tokens leave of zeros, and what they leave of the trunk's last
state. Each is an ordinary recurrence. The first restarts at each branch. In the second the branches' tokens change
nothing, so the trunk's last state reaches them all. So forks run on any mesh, and on the kernels, at any token.
"""

import functools
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from layers._core.torch.dynamo import at_trace_time
from layers._recurrent.decay import Decays
from layers._recurrent.recurrence import Forks, Recurrence, Summary, WithKernels, zero_where

_CHUNK = 64


def forked(recurrence: Recurrence, forks: Forks, inputs: Sequence[Tensor]) -> Tensor:
    """inputs [B, T, ...] -> outputs [B, T, ...]."""
    if isinstance(recurrence.summarize, WithKernels):
        return recurrence.summarize.forked(recurrence, forks, *inputs)
    if recurrence.chunk_size > 1:
        _warn_of_states()
    shape, matrix = forks.starts.shape, recurrence.matrix
    *step, read = recurrence._summary([x.flatten(0, 1)[:, None] for x in (forks.starts, *inputs)])
    transition, update = (x.unflatten(0, shape) for x in step)
    before = Recurrence(_state_before, 1, matrix, None)
    same = torch.eye(transition.shape[-1], dtype=update.dtype, device=update.device) if matrix else 1
    inside, first = forks.offsets >= 0, forks.offsets == 0
    trunk = forks.run(before, forks.starts, [_where(inside, same, transition), zero_where(inside, update)])
    update = update + zero_where(~first, transition @ trunk if matrix else transition * trunk)
    states = _where(first, trunk, forks.run(before, forks.starts, [zero_where(first, transition), update]))
    return read(states.flatten(0, 1))[:, 0].unflatten(0, shape)


def forked_ssd(recurrence: Recurrence, forks: Forks, c: Tensor, b: Tensor, x: Tensor, log_decay: Tensor) -> Tensor:
    """A branch only decays the trunk's state."""
    inside = forks.offsets >= 0
    own = forks.run(recurrence, forks.restarts, [c, b, x, log_decay])
    trunk = forks.run(recurrence, forks.starts, [c, b, zero_where(inside, x), zero_where(inside, log_decay)])
    return own.addcmul(trunk, _kept(forks, log_decay)[..., None]).to(own.dtype)


def forked_delta_rule(
    recurrence: Recurrence, forks: Forks, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor
) -> Tensor:
    """A branch also erases from the trunk's state, which is the same as reading that with a changed query.

    What it erases of a query is what that query finds if each token has written its own decayed key as its value.
    """
    inside, kept = forks.offsets >= 0, _kept(forks, log_decay)[..., None]
    each_q, each_k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    values = torch.cat([v, (each_k * kept).to(v.dtype)], -1)
    own, erased = forks.run(recurrence, forks.restarts, [q, k, values, beta, log_decay]).split(
        [v.shape[3], k.shape[3]], -1
    )
    unchanging = zero_where(inside, beta), zero_where(inside, log_decay)
    return own + forks.run(recurrence, forks.starts, [(each_q * kept - erased).to(q.dtype), each_k, v, *unchanging])


def forked_shifts(forks: Forks, x: Tensor, earlier: Sequence[Tensor], by: Sequence[int]) -> list[Tensor]:
    """`earlier` has x [B, T, ...] of the row's tokens 1, 2, ... places back. The result is `by` back in the branch."""
    window = torch.stack([x, *earlier[:-1]], 2)
    flat = window.flatten(2) if window.is_floating_point() else window.flatten(2).double()
    held = forks.run(Recurrence(_latest, _CHUNK, False, None), forks.offsets < 0, [flat])
    last = held.to(x.dtype).view_as(window).unbind(2)  # the trunk's last token, and those before it
    results = []
    for n in by:
        y = earlier[n - 1]
        for offset in range(n):
            y = _where(forks.offsets == offset, last[n - 1 - offset], y)
        results.append(y)
    return results


def _kept(forks: Forks, log_decay: Tensor) -> Tensor:
    """[B, T, H]: the decay from the fork up to and with each token of a branch, and 0 in the trunk."""
    since_start = Recurrence(_decay_since_start, _CHUNK, False, None)
    return zero_where(forks.offsets < 0, forks.run(since_start, forks.restarts, [log_decay]))


def _decay_since_start(starts: Tensor, log_decay: Tensor) -> Summary:
    """The state [N, H] is the decay since the last start."""
    decays = Decays.of(starts, log_decay)
    fresh = (decays.between * (starts[..., None] * log_decay.exp()).mT[:, :, None]).sum(-1)
    return decays.from_start[..., -1], fresh[..., -1], lambda state: (decays.from_start * state[..., None] + fresh).mT


def _latest(starts: Tensor, x: Tensor) -> Summary:
    """The state [N, F] is x [N, C, F] at the last start."""
    count = starts.cumsum(1)
    # A product, unlike a gather, has a gradient that is the same on every run.
    picked = ((count[:, :, None] == count[:, None]) & starts[:, None]).to(x.dtype) @ zero_where(~starts, x)
    unseen = (count == 0)[..., None]
    return unseen[:, -1], picked[:, -1], functools.partial(_or_state, unseen, picked)


def _or_state(unseen: Tensor, picked: Tensor, state: Tensor) -> Tensor:
    return torch.where(unseen, state[:, None].to(picked.dtype), picked)


def _state_before(starts: Tensor, transition: Tensor, update: Tensor) -> Summary:
    return transition[:, 0], update[:, 0], lambda state: state[:, None]


def _where(flags: Tensor, x: Tensor | int, y: Tensor) -> Tensor:
    """`flags` has the leading dimensions of y."""
    return torch.where(flags.reshape(*flags.shape, *[1] * (y.dim() - flags.dim())), x, y)


@at_trace_time
def _warn_of_states() -> None:
    warnings.warn(
        "Where completions share a prompt, a recurrence with your own `summarize` runs on chunks of one token, and "
        "keeps a state for each. If that takes too much memory, give each completion its own row of a zoo.Batch.",
        stacklevel=1,
    )
