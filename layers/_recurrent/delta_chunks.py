"""Chunks of the gated delta rule on torch's operators, for any device, dtype and order of derivative.

They use its WY representation (Yang et al., arXiv:2406.06484), at one triangular solve each. Each chunk's transition,
[heads, K, K], passes through memory.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from layers._core.flat import Tensors
from layers._core.state import COMPILER
from layers._core.tiled import SUMS, Tile, TiledSum, tiled
from layers._recurrent.decay import Decays
from layers._recurrent.recurrence import Summary

_TILE = 1 << 18  # pairs of tokens, over all heads, that a CPU works on at once


def summarize(starts: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> Summary:
    """q and k are [N, C, G, K], v is [N, C, H, V], beta is [N, C, H], and the state is [N, H, K, V]."""
    if v.is_cpu and not torch.compiler.is_dynamo_compiling() and COMPILER.get() is not None:
        # One opaque operator. Inductor would compile a C++ kernel for each gap between some forty products.
        transition, update, reading, own = tiled("delta_net", "", "", [q, k, v, beta, log_decay], [starts])
    else:
        transition, update, reading, own = _chunks(starts, q, k, v, beta, log_decay)
    return transition, update, lambda state: (reading @ state.to(v.dtype) + own).transpose(1, 2)


def _chunks(starts: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> Tensors:
    """Each chunk's transition and update, and the parts of its outputs [N, H, C, V], which are `reading @ S + own`.

    Given the state S before the chunk, its tokens write the rows of `fresh + erasing @ S` under their keys.
    """
    dtype, size, groups = v.dtype, v.shape[1], k.shape[2]
    sees, *decays = Decays.of(starts, log_decay)
    # From here on, heads are [N, G, H / G].
    between, from_start, to_end, beta, v = (x.unflatten(1, (groups, -1)) for x in (*decays, beta.mT, v.transpose(1, 2)))
    q, k = q.transpose(1, 2), k.transpose(1, 2)

    # What a token writes depends on what earlier ones wrote, which is a triangular system. The decays factor out of it.
    overlaps = ((k @ k.mT) * sees.tril(-1)[:, None])[:, :, None] * beta[..., None]
    identity = torch.eye(size, dtype=beta.dtype, device=beta.device).expand(overlaps.shape)
    mixing = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True) * beta[..., None, :]
    fresh = (mixing * between).to(dtype) @ v
    erasing = ((mixing * -from_start[..., None]).to(dtype).flatten(2, 3) @ k).unflatten(2, (-1, size))
    # The state's two products stay in float32. Rounding would write under keys that no token holds and so none
    # erases, and over a long run of one token that error adds up to the size of the state.
    surviving = (k[:, :, None] * to_end[..., None]).mT
    transition, update = (surviving @ x.to(beta.dtype) for x in (erasing, fresh))
    kept = from_start[..., -1, None, None] * torch.eye(k.shape[-1], dtype=beta.dtype, device=beta.device)
    scores = ((q @ k.mT)[:, :, None] * between).to(dtype)
    reading = (q[:, :, None] * from_start[..., None] + scores @ erasing).to(dtype)
    return [x.flatten(1, 2) for x in (kept + transition, update, reading, scores @ fresh)]


def _like_chunks(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> Tensors:
    (n, size, heads, values), keys = v.shape, k.shape[-1]
    parts = (beta, keys, keys), (beta, keys, values), (v, size, keys), (v, size, values)
    return [like.new_empty(n, heads, *shape) for like, *shape in parts]


def _tiles(options: str, inputs: Tensors, constants: Tensors) -> Iterator[Tile]:
    (starts,), (n, size, heads, _) = constants, inputs[2].shape
    count = max(_TILE // (heads * size * size), 1)
    for first in range(0, n, count):
        some = slice(first, first + count)
        yield {"n": (some,)}, functools.partial(_chunks, starts[some])


SUMS["delta_net"] = TiledSum("nnnnn", "nnnn", _like_chunks, _tiles)
