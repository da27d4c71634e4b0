"""torch's pytrees, which torch.func understands but which have no public home."""

from torch.utils._pytree import (
    SUPPORTED_NODES,
    keystr,
    register_pytree_node,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)
from torch.utils._pytree import GetAttrKey as AttributeKey

__all__ = [
    "SUPPORTED_NODES",
    "AttributeKey",
    "keystr",
    "register_pytree_node",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]
