"""Branches: the ends of a document that share its beginning, the trunk, and do not see each other.

A row holds the trunk once, and then each branch in turn. A mask is applied as if each branch came right after the
trunk: the tokens of the branches before it are skipped.
"""

import torch
from torch import Tensor

from layers._masks.mask import Mask, causal, documents
from layers._masks.node import Node
from layers._masks.segments import document_bounds


def branches(segments: Tensor, ids: Tensor) -> Mask:
    """Causal attention for segments and ids [..., T]. A run of equal ids is a branch, and a negative id is trunk."""
    in_trunk, start = ids < 0, document_bounds(segments)[0].long()
    so_far = in_trunk.cumsum(-1)
    fork = start + so_far - (so_far - in_trunk.long()).gather(-1, start)  # where the trunk ends, as far as it is seen
    skipped = torch.where(in_trunk, 0, document_bounds(ids)[0] - fork)
    return Mask(("branches", (), (fork, skipped), ((causal() & documents(segments))._node,)))


def places_in_branches(node: Node) -> tuple[Tensor, Tensor]:
    """For each token [..., T], how many are skipped before it, and its place in its branch: -1 in the trunk."""
    fork, skipped = node[2]
    return skipped, torch.arange(fork.shape[-1], device=fork.device) - skipped - fork
