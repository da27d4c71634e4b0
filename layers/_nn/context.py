"""All that a layer knows of the sequence beyond its own tokens."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._attention.api import attention
from layers._core.dtypes import at_least_float32
from layers._core.regions import Remat
from layers._core.remat import check_remat, run_region
from layers._core.state import COMPILER
from layers._masks.branches import places_in_branches
from layers._masks.mask import Mask, Node, causal, node_of
from layers._masks.segments import check_integers, last_in_documents, positions_in_documents
from layers._masks.structure import documents_or_dense
from layers._recurrent.forks import forked, forked_shifts
from layers._recurrent.recurrence import Forks, Recurrence, Step, Summarize, each_token, zero_where


@dataclass(frozen=True, eq=False)
class Context:
    """Positions, documents, and the ways to mix along the sequence.

    A module that mixes tokens only through its context runs on any mesh unchanged: there it is handed a sharded
    context, and its tokens are some of the sequence, in any order.

    >>> context = Context.create(torch.tensor([5, 6, 7, 8]), segments=torch.tensor([0, 0, 1, 1]))
    >>> context.positions, context.shift(torch.tensor([5, 6, 7, 8]))
    (tensor([0, 1, 0, 1]), tensor([0, 5, 0, 7]))
    """

    positions: Tensor  # [..., T], for RoPE
    segments: Tensor  # [..., T]
    lengths: Tensor  # [..., T], of each token's whole document: the position of its last token, plus one
    mask: Mask  # over the whole sequence
    dtype: torch.dtype  # of matrix products
    remat: Remat
    _depth: Tensor  # [..., T], how many tokens of its own document come before each token
    _packed: bool  # whether `mask` ends in the documents of `segments`
    aux: dict[str, Tensor] = field(default_factory=dict, kw_only=True)  # the sums of what `sow` was given
    _offsets: Tensor | None = field(default=None, kw_only=True)  # [..., T], where documents fork: as in `Forks`

    @staticmethod
    def create(
        tokens: Tensor,
        segments: Tensor | None = None,
        *,
        mask: Mask | None = None,
        positions: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
        remat: Remat = "none",
    ) -> "Context":
        """The context of whole rows of tokens [..., T]. `mask` replaces `causal()`; documents never see each other."""
        check_integers(tokens, "tokens")
        check_remat(remat)
        mask = causal() if mask is None else Mask(node_of(mask))
        if mask._node[0] == "branches":
            return _with_branches(tokens, segments, mask, positions, dtype, remat)
        packed = segments is not None
        if segments is None:
            segments = torch.zeros_like(tokens)
            depth = torch.arange(tokens.shape[-1], device=tokens.device).expand(tokens.shape)
        else:
            segments = _per_token(segments, "segments", tokens)
            mask, depth = mask & documents_or_dense(segments), positions_in_documents(segments)
        positions = depth if positions is None else _per_token(positions, "positions", tokens)
        last = last_in_documents(positions, segments) if packed else positions[..., -1:].expand(tokens.shape)
        return Context(positions, segments, last + 1, mask, dtype, remat, depth, packed, aux={})

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None = None, **scores: Any) -> Any:
        """`layers.attention` over the whole sequence, under this context's mask and, if given, `mask` too."""
        return attention(q, k, v, self._mask_for(mask, scores), **scores)

    def _mask_for(self, mask: Mask | None, scores: dict[str, Any]) -> Mask:
        for name in ("alibi", "score_mod") if self._offsets is not None else ():
            if scores.get(name) is not None and scores[name] is not False:
                raise ValueError(
                    f"{name} counts places in the row, which differ from positions where completions share a prompt. "
                    "Give each completion its own row of a zoo.Batch."
                )
        return self.mask if mask is None else self.mask & mask

    def _attend_latent(
        self, latent: Tensor, expanded: Callable[..., Tensor], absorbed: Callable[..., Tensor], expand: Any
    ) -> Tensor:
        """Attention whose keys and values are all linear in a `latent` [..., T, 1, width], which is all a cache needs.

        The two functions give one result. `expanded(attend)` makes the keys and values. `absorbed(attend)` passes the
        latent itself as the keys, and its first elements as the values, which only pays for a single query.
        `expand(latent)` gives the keys and values of other tokens.
        """
        return expanded(self.attend)

    def shift(self, x: Tensor, by: int = 1) -> Tensor:
        """For each token, x [..., T, *features] of the token `by` places earlier in its document, or zeros."""
        if not isinstance(by, int) or by < 0:
            raise ValueError(f"shift looks back, so `by` must be a whole number of at least 0, got {by!r}.")
        self._check_per_token(x, "x")
        return self._shifts(x, (by,))[0] if by else x

    def _shifts(self, x: Tensor, by: Sequence[int]) -> list[Tensor]:
        """`shift` by several positive distances, for the price of the longest."""
        if self._offsets is None:
            earlier = self._earlier(x, by)
        else:
            each = [self._as_rows(y) for y in self._earlier(x, range(1, max(by) + 1))]
            each = forked_shifts(self._forks(self._offsets), self._as_rows(x), each, by)
            earlier = [y.reshape(x.shape) for y in each]
        return [zero_where(self._depth < n, y) for n, y in zip(by, earlier, strict=True)]

    def _as_rows(self, x: Tensor) -> Tensor:
        """[..., T, *features] -> [B, T, *features]."""
        shape = self.positions.shape
        return x.reshape(shape[:-1].numel(), *x.shape[len(shape) - 1 :])

    def _forks(self, offsets: Tensor) -> Forks:
        return Forks(self._as_rows(self._depth == 0), self._as_rows(offsets), self._recur)

    @property
    def _has_whole_rows(self) -> bool:
        """Whether a token's predecessors are those before it in the same tensor: not so in a shard, or with a cache."""
        return type(self)._earlier is Context._earlier

    def _earlier(self, x: Tensor, by: Sequence[int]) -> list[Tensor]:
        """`_shifts`, with any values where there is no such token."""
        dim, reach = self.positions.dim() - 1, max(by)
        padded = F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (reach, 0))
        return [padded.narrow(dim, reach - n, x.shape[dim]) for n in by]

    def recur(
        self,
        *inputs: Tensor,
        matrix: bool = False,
        summarize: Summarize | None = None,
        chunk_size: int = 1,
        step: Step | None = None,
    ) -> Tensor:
        """A linear recurrence along each document: `state = transition * state + update`, from zeros.

        `recur(transition, update)`, both [..., T, *state], gives the state after each token, in at least float32. The
        transition may have 1 for any of the state's dimensions. With `summarize`, there is one state for each chunk
        of tokens instead, the inputs [..., T, *features] are yours to choose, and the result is your outputs.

        Args:
            matrix: the transition is [..., K, K], and multiplies a state [..., K, V] from the left.
            summarize: `(starts, *inputs) -> (transition, update, read)` for N chunks of C consecutive tokens, where
                C is at most `chunk_size`. Inputs are [N, C, *features]. starts [N, C] is true where the state must be
                dropped before the token. The transition and update [N, *state] are those of the whole chunk, and
                `read(state before the chunk)` gives its outputs [N, C, ...].
            step: `(state, *inputs) -> (state, output)` for one token of each row, where that is cheaper than a chunk
                of one. Decoding uses it.

        >>> context = Context.create(torch.tensor([5, 6, 7, 8]), segments=torch.tensor([0, 0, 0, 1]))
        >>> context.recur(torch.full((4,), 0.5), torch.ones(4))
        tensor([1.0000, 1.5000, 1.7500, 1.0000])
        """
        self._check_causal()
        if not isinstance(chunk_size, int) or chunk_size < 1:
            raise ValueError(f"chunk_size must be a whole number of at least 1, got {chunk_size!r}.")
        for x in inputs:
            self._check_per_token(x, "Each input of recur")
        if summarize is None:
            if len(inputs) != 2 or chunk_size != 1 or step is not None:
                raise ValueError("Without `summarize`, recur takes a transition and an update, and only `matrix`.")
            summarize, inputs = each_token(matrix), (inputs[0], zero_where(self.segments < 0, inputs[1]))
        recurrence, rows = Recurrence(summarize, chunk_size, matrix, step), [self._as_rows(x) for x in inputs]
        if self._offsets is None:
            y = self._recur(recurrence, self._as_rows(self._depth == 0), rows)
        else:
            y = forked(recurrence, self._forks(self._offsets), rows)
        return y.reshape(*self.positions.shape, *y.shape[2:])

    def _recur(self, recurrence: Recurrence, starts: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """All are [B, T, ...]."""
        return recurrence.over(starts, inputs)[0]

    def _check_causal(self) -> None:
        kind, _, _, parts = node = node_of(self.mask)
        if kind == "branches":
            kind, _, _, parts = node = parts[0]
        given = parts[0] if self._packed and kind == "&" and parts[1][0] == "documents" else node
        if not _is_causal(given):
            raise ValueError(
                f"A recurrence sees all the earlier tokens of a document and no others, so it cannot honour the mask "
                f"{Mask(given)!r}. Leave `mask` out, and mark documents and padding with `segments`."
            )

    def _check_per_token(self, x: Tensor, name: str) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}.")
        if x.shape[: self.positions.dim()] != self.positions.shape:
            raise ValueError(
                f"{name} must begin with the tokens' shape {tuple(self.positions.shape)}, got {tuple(x.shape)}."
            )

    def block(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        """module(*args, **kwargs), recomputed as `remat` says. Under `jit`, blocks of one kind compile once."""
        compiler = None if torch.compiler.is_dynamo_compiling() else COMPILER.get()
        if compiler and (policy := compiler.policy_of_block(self.remat)) != self.remat:
            self, (args, kwargs) = replace(self, remat=policy), _with_contexts(args, kwargs, remat=policy)
        if not any(isinstance(x, Context) for x in (*args, *kwargs.values())):
            return self._run_block(module, args, kwargs)
        # What was sown so far is no input of the block, and what it sows is one of its results.
        result, aux = self._run_block(functools.partial(_reaping, module), *_with_contexts(args, kwargs, aux={}))
        for name, value in aux.items():
            self._add_aux(name, value)
        return result

    def _run_block(self, module: Any, args: Any, kwargs: Any) -> Any:
        return run_region(module, args, kwargs, self.remat)

    def sow(self, name: str, value: Tensor) -> None:
        """Add the sum of value [..., T, *features] over all tokens but padding to `aux[name]`, from inside any block.

        It serves an extra loss, a statistic, or, detached, other state. `zoo.next_token_loss`, the default of
        `zoo.train_step`, trains on "loss", and reports each other name that has no features as a metric.

        >>> context = Context.create(torch.tensor([5, 6, 0]), segments=torch.tensor([0, 0, -1]))
        >>> for x in torch.ones(3), torch.ones(3):
        ...     context.block(lambda x, context: context.sow("size", x), x, context)
        >>> context.aux
        {'size': tensor(4.)}
        """
        self._check_per_token(value, f"What is sown as {name!r} has a value for each token, so it")
        kept = zero_where(self.segments < 0, value.to(at_least_float32(value.dtype)))
        self._add_aux(name, kept.sum(tuple(range(self.segments.dim()))))

    def _add_aux(self, name: str, total: Tensor) -> None:
        if name in self.aux and self.aux[name].shape != total.shape:
            raise ValueError(f"{name!r} had the features {tuple(self.aux[name].shape)}, and now {tuple(total.shape)}.")
        self.aux[name] = self.aux[name] + total if name in self.aux else total

    def _of_tile(self, segments: Tensor) -> "Context":
        """For some of the tokens, with these segments [N], and for a module that treats each token alone."""
        unknown: Any = None
        return Context(unknown, segments, unknown, unknown, self.dtype, self.remat, unknown, False, aux={})


def _with_branches(
    tokens: Tensor, segments: Tensor | None, mask: Mask, positions: Tensor | None, dtype: torch.dtype, remat: Remat
) -> Context:
    """`create` for a mask that has the documents already. A shared prompt has no one length, so it has the row's."""
    if segments is None:
        raise ValueError("groups.mask goes with segments=groups.segments.")
    segments = _per_token(segments, "segments", tokens)
    skipped, offsets = (_per_token(x, "The mask", tokens) for x in places_in_branches(mask._node))
    depth = positions_in_documents(segments) - skipped
    positions = depth if positions is None else _per_token(positions, "positions", tokens)
    lengths = torch.where(offsets < 0, tokens.shape[-1], last_in_documents(positions, (offsets <= 0).cumsum(-1)) + 1)
    return Context(positions, segments, lengths, mask, dtype, remat, depth, True, aux={}, _offsets=offsets)


def _with_contexts(args: Any, kwargs: Any, **fields: Any) -> tuple[Any, Any]:
    def changed(x: Any) -> Any:
        return replace(x, **fields) if isinstance(x, Context) else x

    return tuple([changed(x) for x in args]), {name: changed(x) for name, x in kwargs.items()}


def _reaping(module: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Tensor]]:
    aux: dict[str, Tensor] = {}
    args, kwargs = _with_contexts(args, kwargs, aux=aux)
    return module(*args, **kwargs), aux


def _is_causal(node: Node) -> bool:
    kind, _, _, parts = node
    return all(_is_causal(part) for part in parts) if parts else kind == "causal"


def _per_token(x: Tensor, name: str, tokens: Tensor) -> Tensor:
    check_integers(x, name)
    if (
        x.shape[-1] != tokens.shape[-1]
        or x.dim() > tokens.dim()
        or any(a not in (1, b) for a, b in zip(x.shape[::-1], tokens.shape[::-1], strict=False))
    ):
        raise ValueError(
            f"{name} holds one integer per token, but is {tuple(x.shape)} for tokens {tuple(tokens.shape)}."
        )
    return x.to(tokens.device).expand(tokens.shape)
