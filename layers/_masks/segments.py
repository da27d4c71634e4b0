"""Segments: one integer a token. A run of equal values is a document, and a negative value is padding."""

import torch
import torch.nn.functional as F
from torch import Tensor


def check_integers(x: Tensor, name: str) -> None:
    if not isinstance(x, Tensor) or x.is_floating_point() or x.is_complex() or x.dtype == torch.bool or x.dim() == 0:
        got = f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be an integer tensor of shape [..., T], got {got}.")


def document_bounds(segments: Tensor) -> tuple[Tensor, Tensor]:
    """[..., T] -> where each token's document starts and ends, both int32 [..., T]. Padding gets an empty range."""
    run = F.pad(segments[..., 1:] != segments[..., :-1], (1, 0)).cumsum(-1).contiguous()
    start = torch.searchsorted(run, run, out_int32=True)
    end = torch.searchsorted(run, run, out_int32=True, right=True)
    return start, torch.where(segments < 0, start, end)


def positions_in_documents(segments: Tensor) -> Tensor:
    """[..., T] -> int64 [..., T]: each token's position in its document, and 0 for padding."""
    index = torch.arange(segments.shape[-1], device=segments.device)
    return torch.where(segments < 0, 0, index - document_bounds(segments)[0])


def last_in_documents(x: Tensor, segments: Tensor) -> Tensor:
    """For each token, x [..., T] of the last token of its document. Padding gets any of the values."""
    return x.gather(-1, (document_bounds(segments)[1].long() - 1).clamp(min=0))


def segments_from_cu_seqlens(cu_seqlens: Tensor, length: int) -> Tensor:
    """FlashAttention's cumulative lengths [..., documents + 1] -> segments [..., length].

    Tokens outside the first and last boundary are padding. Repeating the last boundary keeps the shape of
    `cu_seqlens` fixed, so that another number of documents compiles nothing.

    >>> segments_from_cu_seqlens(torch.tensor([0, 2, 5]), 6)
    tensor([ 0,  0,  1,  1,  1, -1])
    """
    check_integers(cu_seqlens, "cu_seqlens")
    index = torch.arange(length, device=cu_seqlens.device).expand(*cu_seqlens.shape[:-1], length)
    document = torch.searchsorted(cu_seqlens.long().contiguous(), index.contiguous(), right=True) - 1
    return torch.where(index < cu_seqlens[..., -1:], document, -1)
