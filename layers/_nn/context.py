"""All that a layer knows of the sequence beyond its own tokens."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._attention.api import attention
from layers._masks.mask import Mask, causal, node_of
from layers._masks.segments import check_integers, last_in_documents, positions_in_documents
from layers._masks.structure import documents_or_dense
from layers._transforms.regions import Remat
from layers._transforms.remat import check_remat, run_region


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
        packed = segments is not None
        if segments is None:
            segments = torch.zeros_like(tokens)
            depth = torch.arange(tokens.shape[-1], device=tokens.device).expand(tokens.shape)
        else:
            segments = _per_token(segments, "segments", tokens)
            mask, depth = mask & documents_or_dense(segments), positions_in_documents(segments)
        positions = depth if positions is None else _per_token(positions, "positions", tokens)
        last = last_in_documents(positions, segments) if packed else positions[..., -1:].expand(tokens.shape)
        return Context(positions, segments, last + 1, mask, dtype, remat, depth)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None = None, **scores: Any) -> Any:
        """`layers.attention` over the whole sequence, under this context's mask and, if given, `mask` too."""
        return attention(q, k, v, self.mask if mask is None else self.mask & mask, **scores)

    def shift(self, x: Tensor, by: int = 1) -> Tensor:
        """For each token, x [..., T, *features] of the token `by` places earlier in its document, or zeros."""
        if not isinstance(by, int) or by < 0:
            raise ValueError(f"shift looks back, so `by` must be a whole number of at least 0, got {by!r}.")
        dims = self.positions.dim()
        if x.shape[:dims] != self.positions.shape:
            raise ValueError(
                f"x must begin with the tokens' shape {tuple(self.positions.shape)}, got {tuple(x.shape)}."
            )
        inside = (self._depth >= by).reshape(*self.positions.shape, *[1] * (x.dim() - dims))
        return torch.where(inside, self._earlier(x, by), torch.zeros((), dtype=x.dtype, device=x.device)) if by else x

    def _earlier(self, x: Tensor, by: int) -> Tensor:
        """`shift`, with any values where there is no such token."""
        dim = self.positions.dim() - 1
        return F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (by, 0)).narrow(dim, 0, x.shape[dim])

    def block(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        """module(*args, **kwargs), recomputed as `remat` says. Under `jit`, blocks of one kind compile once."""
        return run_region(module, args, kwargs, self.remat)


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
