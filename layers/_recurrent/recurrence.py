"""The chunkwise form of a linear recurrence: summarise each chunk, scan the summaries, and read out each chunk."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from layers._recurrent.state import advance, pass_state

# What a chunk does to the state, as a transition and an update, and its outputs given the state before it.
Summary = tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]
Summarize = Callable[..., Summary]
Step = Callable[..., tuple[Tensor, Tensor]]

# The state [B, ...] before the first chunk, None for zeros, or a function that finds it from the transitions and
# updates of the chunks, both [B, chunks, ...].
Enter = Tensor | Callable[[Tensor, Tensor], Tensor] | None


class Forks(NamedTuple):
    """Rows whose documents fork into branches; see `forks.py`."""

    starts: Tensor  # [B, T], true at a document's first token
    offsets: Tensor  # [B, T], each token's place in its branch, and -1 in the trunk
    run: Callable[["Recurrence", Tensor, Sequence[Tensor]], Tensor]  # a recurrence along the rows, from these starts

    @property
    def restarts(self) -> Tensor:
        return self.starts | (self.offsets == 0)


@dataclass(frozen=True)
class WithKernels:
    """A `summarize` whose whole recurrence also has kernels."""

    summarize: Summarize
    over: Callable[..., tuple[Tensor, Tensor] | None]  # as `Recurrence.over`, or None where they do not run
    forked: Callable[..., Tensor]  # (recurrence, forks, *inputs) -> outputs

    def __call__(self, *chunks: Tensor) -> Summary:
        return self.summarize(*chunks)


@dataclass(frozen=True)
class Recurrence:
    """The options of `Context.recur`."""

    summarize: Summarize
    chunk_size: int
    matrix: bool
    step: Step | None

    def over(self, starts: Tensor, inputs: Sequence[Tensor], enter: Enter = None) -> tuple[Tensor, Tensor]:
        """starts [B, T] and inputs [B, T, ...] -> outputs [B, T, ...], and the state [B, ...] after the last token."""
        if isinstance(self.summarize, WithKernels) and (results := self.summarize.over(starts, inputs, enter)):
            return results
        rows, length = starts.shape
        # What is left over is a shorter chunk. Filling it up would need inputs that leave any state as it is.
        whole = length - length % self.chunk_size
        parts = [(a, b, min(b - a, self.chunk_size)) for a, b in ((0, whole), (whole, length)) if b > a]
        counts = [(b - a) // size for a, b, size in parts]
        summaries = [
            self._summary([x[:, a:b].reshape(rows * count, size, *x.shape[2:]) for x in (starts, *inputs)])
            for (a, b, size), count in zip(parts, counts, strict=True)
        ]
        *steps, reads = zip(*summaries, strict=True)
        transitions, updates = (
            _join([x.unflatten(0, (rows, count)) for x, count in zip(xs, counts, strict=True)]) for xs in steps
        )
        if enter is None:
            enter = updates.new_zeros(()).expand(updates[:, 0].shape)
        initial = enter if isinstance(enter, Tensor) else enter(transitions, updates)
        states, final = pass_state(transitions, updates, initial, self.matrix)
        outputs = []
        befores = states.split(counts, 1) if len(parts) > 1 else [states]
        for read, (a, b, size), before in zip(reads, parts, befores, strict=True):
            y = read(before.flatten(0, 1))
            if y.shape[:2] != (expected := (rows * before.shape[1], size)):
                raise ValueError(f"`read` must give [chunks, tokens, ...] = {expected}, got {tuple(y.shape)}.")
            outputs.append(y.reshape(rows, b - a, *y.shape[2:]))
        return _join(outputs), final

    def resume(self, starts: Tensor, inputs: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        """`over`, from the state that earlier tokens left."""
        if self.step is None or starts.shape[1] > 1:
            return self.over(starts, inputs, state)
        after, y = self.step(zero_where(starts[:, 0], state), *(x[:, 0] for x in inputs))
        if after.shape != state.shape:
            raise ValueError(f"`step` must give the state first, {tuple(state.shape)}, got {tuple(after.shape)}.")
        return y[:, None], after.to(state.dtype).contiguous()

    def _summary(self, chunks: Sequence[Tensor]) -> Summary:
        transition, update, read = self.summarize(*chunks)
        _check_step(transition, update, self.matrix, len(chunks[0]))
        dtype = torch.promote_types(torch.promote_types(transition.dtype, update.dtype), torch.float32)
        return transition.to(dtype), update.to(dtype), read


def each_token(matrix: bool) -> Summarize:
    """For chunks of one token, whose inputs are its transition and update, and whose output is the state after it."""
    return functools.partial(_one_token, matrix)


def _one_token(matrix: bool, starts: Tensor, transition: Tensor, update: Tensor) -> Summary:
    transition, update = zero_where(starts, transition)[:, 0], update[:, 0]

    def read(state: Tensor) -> Tensor:
        return (advance(transition.to(state.dtype), state, matrix) + update)[:, None]

    return transition, update, read


def zero_where(flags: Tensor, x: Tensor) -> Tensor:
    """`flags` has the leading dimensions of x."""
    return x.masked_fill(flags.reshape(*flags.shape, *[1] * (x.dim() - flags.dim())), 0)


def _join(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts), 1) if len(parts) > 1 else parts[0]


def _check_step(transition: Tensor, update: Tensor, matrix: bool, chunks: int) -> None:
    a, b = tuple(transition.shape), tuple(update.shape)
    if a[:1] != (chunks,) or b[:1] != (chunks,):
        raise ValueError(f"`summarize` must give a transition and an update for each of {chunks} chunks: {a}, {b}.")
    free = len(b) - 2 * matrix
    if (
        len(a) != len(b)
        or free < 1
        or any(m != 1 and m != n for m, n in zip(a[:free], b[:free], strict=True))
        or (matrix and a[-2:] != (b[-2], b[-2]))
    ):
        rule = "[..., K, K] for a state [..., K, V]" if matrix else "of the state's shape"
        raise ValueError(
            f"A transition is {rule}, with 1 where it broadcasts, but is {a[1:]} for an update of {b[1:]}."
        )
