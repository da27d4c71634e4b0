"""Prompts with several completions each, laid out so that each prompt is computed once."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers import Mask
from layers._core import NO_TARGET, at_least_float32, branches, check_integers, require
from parallel import Buckets
from zoo._errors import InputError

Ids = Any  # a list, an array or a tensor of token ids
Group = tuple[Ids, Sequence[Ids]]

_SHORTEST, _FINE = 64, 1024  # default row lengths double from the first to the second, then take four steps to double


class Groups(NamedTuple):
    """Five int64 tensors [rows, T]: those of a `Batch`, and the number of each token's completion.

    It goes wherever a `Batch` does, and its targets are the completions' tokens. A completion sees its prompt and
    itself, and its positions continue from the prompt. Each begins with a copy of the prompt's last token, which
    predicts its first.

    Args:
        segments: a run of equal values is a prompt with its completions; a negative value is padding.
        completions: counted through all the groups, and -1 in a prompt or padding.

    >>> groups = Groups.from_ids([([1, 2, 3], [[4, 5], [6]])])
    >>> groups.tokens[0, :7], groups.positions[0, :7]
    (tensor([1, 2, 3, 4, 5, 3, 6]), tensor([0, 1, 2, 3, 4, 2, 3]))
    """

    tokens: Tensor
    targets: Tensor
    segments: Tensor
    positions: Tensor
    completions: Tensor

    @classmethod
    def from_ids(cls, groups: Iterable[Group], buckets: Buckets | None = None) -> "Groups":
        """From (prompt, completions) pairs of token ids.

        With `buckets` they are packed into the rows of one step, as short as will do. By default they share one row,
        whose length is rounded up: to a power of two, or beyond 1,024 by at most a quarter.
        """
        given = [_checked(group, n) for n, group in enumerate(groups)]
        if not given:
            raise InputError("Groups needs at least one (prompt, completions) pair.")
        sizes = [size_of(len(prompt), map(len, completions)) for prompt, completions in given]
        buckets = Buckets([_default_length(sum(sizes))]) if buckets is None else buckets
        if not isinstance(buckets, Buckets):
            raise TypeError(f"buckets must be a parallel.Buckets, such as Buckets([4096]), got {buckets!r}.")
        for length in buckets.lengths:
            if rows := _first_fit(sizes, buckets.rows(length), length):
                return _laid_out(given, rows, length)
        raise InputError(
            f"The groups have {sum(sizes):,} tokens, the longest {max(sizes):,}, and do not fit into "
            f"{buckets.rows(length)} × {length:,}. Pass fewer groups, or buckets with longer rows or more of them."
        )

    @property
    def mask(self) -> Mask:
        """For `model(params, groups.tokens, groups.segments, mask=groups.mask)`. It narrows by `&` with a window."""
        return branches(self.segments, self.completions)

    def sums(self, x: Tensor) -> Tensor:
        """A value for each token [rows, T] -> each completion's sum, in order, and then zeros: [rows × T].

        >>> groups = Groups.from_ids([([1, 2, 3], [[4, 5], [6]])])
        >>> groups.sums(groups.targets)[:3]
        tensor([9, 6, 0])
        """
        if x.shape != self.tokens.shape:
            raise ValueError(f"sums takes a value for each token, {tuple(self.tokens.shape)}, got {tuple(x.shape)}.")
        return sums_by(numbers_in(self), torch.where(self.targets == NO_TARGET, 0, x), x.numel())

    def spread(self, values: Tensor | Sequence[Any]) -> Tensor:
        """A number for each completion, or a list with one for each of its tokens -> [rows, T], and 0 elsewhere.

        Do it before the step, and pass the result beside the groups, so that `accumulate` can cut both into rows.

        >>> groups = Groups.from_ids([([1, 2, 3], [[4, 5], [6]])])
        >>> groups.spread([1.0, 2.0])[0, :6], groups.spread([[1.0, 2.0], [3.0]])[0, :6]
        (tensor([0., 0., 1., 1., 0., 2.]), tensor([0., 0., 1., 2., 0., 3.]))
        """
        numbers, kept = numbers_in(self).flatten(), self.targets.flatten() != NO_TARGET
        lengths = numbers[kept].bincount(minlength=int(numbers.max()) + 1).tolist()
        if len(values) != len(lengths):
            raise InputError(f"spread takes an item for each of the {len(lengths)} completions, got {len(values)}.")
        parts = [torch.as_tensor(x, device=numbers.device) for x in values]
        for n, (x, length) in enumerate(zip(parts, lengths, strict=True)):
            if x.shape not in ((), (length,)):
                raise InputError(f"Completion {n} has {length} tokens, but its values have the shape {tuple(x.shape)}.")
        if not parts:  # all is padding
            return torch.zeros(self.tokens.shape, device=numbers.device)
        flat = torch.cat([x.expand(length) for x, length in zip(parts, lengths, strict=True)])
        places = kept.nonzero()[:, 0][numbers[kept].argsort(stable=True)]
        return flat.new_zeros(len(kept)).index_put((places,), flat).view(self.tokens.shape)

    def rows(self, index: Any) -> "Groups":
        """The rows that `index` picks. Their completions keep their order."""
        if self.tokens.dim() < 2:
            raise ValueError("These groups are a single row, of shape [T]. Pick it by rows([n]) to keep its dimension.")
        return Groups(*(x[index] for x in self))

    def to(self, device: torch.device | str) -> "Groups":
        """The same groups on `device`."""
        return Groups(*(x.to(device) for x in self))


def size_of(prompt_length: int, completion_lengths: Iterable[int]) -> int:
    """The places that a group takes in a row."""
    return prompt_length - 1 + sum(n + 1 for n in completion_lengths)


def from_rows(rows: Sequence[Sequence[Group]], length: int) -> Groups:
    """For groups that are packed already."""
    given = [_checked(group, n) for n, group in enumerate(group for row in rows for group in row)]
    numbers = iter(range(len(given)))
    return _laid_out(given, [[next(numbers) for _ in row] for row in rows], length)


def first_tokens(groups: Groups) -> Tensor:
    """[rows, T], true where a completion begins."""
    ids = groups.completions
    return (ids >= 0) & (ids != torch.nn.functional.pad(ids[..., :-1], (1, 0), value=-1))


def numbers_in(groups: Groups) -> Tensor:
    """`completions`, counted from 0 without gaps, as some of a batch's rows would have."""
    ids, absent = groups.completions, torch.iinfo(groups.completions.dtype).max
    present = torch.where(first_tokens(groups), ids, absent).flatten().sort().values
    require(
        ((present[1:] != present[:-1]) | (present[1:] == absent)).all(),
        "Two completions have one number, as after joining Groups or picking a row twice. Make them all in one call "
        "of Groups.from_ids.",
    )
    return torch.where(ids < 0, -1, torch.searchsorted(present, ids.contiguous()))


def sums_by(numbers: Tensor, x: Tensor, count: int) -> Tensor:
    """[count]: the sums of x by numbers, both [..., T]. x is 0 where the number is negative."""
    # In float64 the order in which a GPU adds does not show in the result.
    wide = x.flatten().to(torch.float64 if x.is_floating_point() else torch.int64)
    sums = wide.new_zeros(count).scatter_add(0, numbers.flatten().clamp(min=0), wide)
    return sums.to(at_least_float32(x.dtype)) if x.is_floating_point() else sums


def _checked(group: Any, n: int) -> tuple[Tensor, list[Tensor]]:
    try:
        prompt, completions = group
        parts = [torch.as_tensor(ids, device="cpu") for ids in (prompt, *completions)]
        for ids in filter(len, parts):
            check_integers(ids, "ids")
        parts = [ids.long() for ids in parts]  # torch cannot compare a token file's uint16
    except (TypeError, ValueError, RuntimeError):
        parts = None
    if parts is None or any(ids.dim() != 1 or (ids < 0).any() for ids in parts):
        raise InputError(f"Group {n} is not (prompt, [completion, ...]), with a list of token ids for each.")
    if not len(parts[0]) or len(parts) == 1:
        raise InputError(f"Group {n} needs a completion, and a prompt of at least one token, such as the start token.")
    return parts[0], parts[1:]


def _default_length(tokens: int) -> int:
    power = max(1 << (tokens - 1).bit_length(), _SHORTEST)
    return power if power <= _FINE else -(-tokens // (power // 8)) * (power // 8)


def _first_fit(sizes: Sequence[int], count: int, length: int) -> list[list[int]] | None:
    """The groups in each row, or None. The emptiest row is tried first, so that ranks and parts get equal work."""
    for prefer in max, min:
        rows: list[list[int]] = [[] for _ in range(count)]
        room = [length] * count
        for n in sorted(range(len(sizes)), key=lambda n: -sizes[n]):
            row = prefer((r for r in range(count) if room[r] >= sizes[n]), key=room.__getitem__, default=None)
            if row is None:
                break
            rows[row].append(n)
            room[row] -= sizes[n]
        else:
            return [sorted(row) for row in rows]
    return None


def _laid_out(given: Sequence[tuple[Tensor, list[Tensor]]], rows: Sequence[Sequence[int]], length: int) -> Groups:
    fields = torch.tensor([0, NO_TARGET, -1, 0, -1], device="cpu")[:, None, None].repeat(1, len(rows), length)
    counted = [0]
    for _, completions in given:
        counted.append(counted[-1] + len(completions))
    for row, members in enumerate(rows):
        tokens, targets, segments, positions, numbers = fields[:, row]
        at = 0
        for segment, n in enumerate(members):
            prompt, completions = given[n]
            start, shared = at, len(prompt) - 1
            tokens[at : at + shared], positions[at : at + shared] = prompt[:-1], torch.arange(shared, device="cpu")
            at += shared
            for number, ids in enumerate(completions, counted[n]):
                end = at + 1 + len(ids)
                tokens[at], tokens[at + 1 : end], targets[at : end - 1] = prompt[-1], ids, ids
                positions[at:end], numbers[at:end] = torch.arange(shared, shared + end - at, device="cpu"), number
                at = end
            segments[start:at] = segment
    return Groups(*(x.clone() for x in fields))
