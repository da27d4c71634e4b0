"""Masks, and the functions that make them."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from layers._core.torch.trees import AttributeKey, register_pytree_node
from layers._masks.dense import dense
from layers._masks.node import Node
from layers._masks.picture import svg
from layers._masks.record import record
from layers._masks.segments import check_integers, document_bounds

EVERYTHING: Node = ("everything", (), (), ())


class Mask:
    """Which keys each query sees. Made by `causal`, `documents` and the like, and combined with `&` and `|`.

    A mask is a pytree of tensors no longer than the sequence, so new values compile nothing. A notebook draws it.

    >>> (causal() & documents(torch.tensor([0, 0, 1]))).dense(3).int()
    tensor([[1, 0, 0],
            [1, 1, 0],
            [0, 0, 1]], dtype=torch.int32)
    """

    def __init__(self, node: Node) -> None:
        self._node = node

    def __and__(self, other: "Mask") -> "Mask":
        if "branches" in (self._node[0], _operand(other)[0]):
            return _in_each_branch(*((self, other) if self._node[0] == "branches" else (other, self)))
        return Mask(("&", (), (), (self._node, _operand(other))))

    def __or__(self, other: "Mask") -> "Mask":
        if "branches" in (self._node[0], _operand(other)[0]):
            raise ValueError("Completions that share a prompt must not see each other. Narrow their mask with &.")
        return Mask(("|", (), (), (self._node, _operand(other))))

    def __bool__(self) -> bool:
        raise TypeError("A mask has no truth value. Combine masks with & and |, and test for one with `is None`.")

    def dense(
        self, queries: int, keys: int | None = None, *, batch: int | None = None, heads: int | None = None
    ) -> Tensor:
        """The mask as booleans [..., queries, keys], for small checks and pictures.

        The leading dimensions are those of the mask's own tensors, or [batch]. With `heads`, the result is
        [..., heads, queries, keys]. A `mask_from_fn` that reads the row or the head needs `batch` or `heads`.
        """
        return dense(self._node, queries, queries if keys is None else keys, batch, heads)

    def __repr__(self) -> str:
        return _describe(self._node)

    def _repr_svg_(self) -> str | None:
        return svg(self._node, repr(self))


def _operand(other: Any) -> Node:
    if not isinstance(other, Mask):
        raise TypeError(f"A mask combines with another mask, such as layers.causal(), not with {type(other).__name__}.")
    return other._node


def _in_each_branch(branches: Mask, other: Mask) -> Mask:
    """`other` goes inside, where its distances leave out the skipped branches."""
    if not _is_relative(other._node):
        raise ValueError(
            f"{other!r} counts places in the row, which differ from positions where completions share a prompt. Use "
            "sliding_window, or give each completion its own row of a zoo.Batch."
        )
    kind, static, data, (inner,) = branches._node
    return Mask((kind, static, data, ((Mask(inner) & other)._node,)))


def _is_relative(node: Node) -> bool:
    kind, _, _, parts = node
    return kind in ("&", "|", "everything", "causal", "sliding_window", "documents") and all(map(_is_relative, parts))


def node_of(mask: Mask | None) -> Node:
    if mask is not None and not isinstance(mask, Mask):
        raise TypeError(
            f"mask must be None or a layers.Mask, such as layers.causal(), got {type(mask).__name__}. "
            "For a boolean tensor m, use layers.mask_from_fn(lambda b, h, q, k: m[q, k])."
        )
    return EVERYTHING if mask is None else mask._node


def _describe(node: Node, nested: bool = False) -> str:
    kind, static, data, parts = node
    if kind == "branches":
        return f"branches({_describe(parts[0])})"
    if parts:
        text = f" {kind} ".join(_describe(part, nested=part[0] != kind) for part in parts)
        return f"({text})" if nested else text
    shown = [str(x) for x in static if isinstance(x, int)] or [f"<{list(x.shape)}>" for x in data[:1]]
    return f"{kind}({'...' if kind == 'mask_from_fn' else ', '.join(shown)})"


def _flatten(mask: Mask) -> tuple[list[Any], Any]:
    kind, static, data, parts = mask._node
    return [data, tuple(Mask(part) for part in parts)], (kind, static)


def _flatten_with_keys(mask: Mask) -> tuple[list[Any], Any]:
    (data, parts), context = _flatten(mask)
    return [(AttributeKey("data"), data), (AttributeKey("parts"), parts)], context


def _unflatten(children: Any, context: Any) -> Mask:
    data, parts = children
    return Mask((context[0], context[1], tuple(data), tuple(part._node for part in parts)))


register_pytree_node(Mask, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys)


def _sized(kind: str, size: int | Tensor, least: int) -> Mask:
    if isinstance(size, Tensor):
        if size.is_floating_point() or size.is_complex() or size.dtype == torch.bool:
            raise TypeError(f"{kind} takes a whole number or an integer tensor, got {size.dtype}.")
        return Mask((kind, (), (size,), ()))
    if not isinstance(size, (int, Integral)) or isinstance(size, bool) or size < least:
        raise ValueError(f"{kind} takes a whole number of at least {least}, or an integer tensor, got {size!r}.")
    return Mask((kind, (size if isinstance(size, int) else int(size),), (), ()))


def causal() -> Mask:
    """A query sees its own key and earlier ones. With fewer queries than keys, the queries are the last positions.

    >>> causal().dense(1, 3)
    tensor([[True, True, True]])
    """
    return Mask(("causal", (), (), ()))


def sliding_window(size: int | Tensor) -> Mask:
    """Causal, and `size` keys wide, the query's own among them. A tensor [...] gives each row its own size.

    >>> sliding_window(2).dense(3)[-1]
    tensor([False,  True,  True])
    """
    return _sized("sliding_window", size, 1)


def chunked(size: int | Tensor) -> Mask:
    """Causal within chunks of `size` positions, counted from the start of the row.

    >>> chunked(2).dense(3)[-1]
    tensor([False, False,  True])
    """
    return _sized("chunked", size, 1)


def prefix_lm(length: int | Tensor) -> Mask:
    """Every query sees the first `length` keys, and the rest is causal. A tensor [...] gives each row its own length.

    >>> prefix_lm(2).dense(3)[0]
    tensor([ True,  True, False])
    """
    return _sized("prefix_lm", length, 0)


def documents(segments: Tensor) -> Mask:
    """A query sees its own document, in both directions. segments is [..., S], one integer for each key.

    A run of equal values is one document. A negative value is padding, which sees nothing and which nothing sees.

    >>> documents(torch.tensor([7, 7, -1])).dense(3)[0]
    tensor([ True,  True, False])
    """
    check_integers(segments, "segments")
    return Mask(("documents", (), document_bounds(segments), ()))


def padding(keep: Tensor) -> Mask:
    """No query sees a key where keep [..., S] is false or 0, as with transformers' `attention_mask`.

    >>> padding(torch.tensor([0, 1, 1])).dense(1, 3)
    tensor([[False,  True,  True]])
    """
    if not isinstance(keep, Tensor) or keep.is_floating_point() or keep.dim() == 0:
        raise TypeError("padding takes a boolean or integer tensor [..., S] that is true for the keys to keep.")
    return Mask(("padding", (), (keep != 0,), ()))


def mask_from_fn(mask_mod: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]) -> Mask:
    """A mask from a FlexAttention `mask_mod(b, h, q_idx, kv_idx)`, which may index tensors that it closes over.

    `b` counts the rows, with all leading dimensions flattened. As in FlexAttention, `q_idx` starts at 0 even where
    there are fewer queries than keys. The function is recorded here, once, so its tensors become the mask's data.

    >>> mask_from_fn(lambda b, h, q, k: (q - k) % 2 == 0).dense(3)[0]
    tensor([ True, False,  True])
    """
    program, tables = record(mask_mod)
    return Mask(("mask_from_fn", (program,), tables, ()))
