"""Philox-4×32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011), as one opaque operator.

In torch's operators it would be a hundred nodes of every trace, and its products would overflow int64, which C++ leaves
undefined. The price is that nothing fuses with it, so dropout asks for its comparison to be made inside.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from layers._core.kernels import register_kernel

_FACTORS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)
_WORD, _HALF = np.uint64(0xFFFFFFFF), np.uint64(32)
_CHUNK = 1 << 14  # counters at once, so that their words stay in the cache


def philox(seeds: Tensor, first: Tensor, stream: int, count: int, below: int | None = None) -> Tensor:
    """For each of the seeds [...], `count` words in int32, or whether each, unsigned, is less than `below`.

    The seed is the key. Words 4i to 4i + 3 have `first` [...] + i in the counter's low half, and `stream` in its high.
    """
    return torch.ops.funczoo.philox(*torch.broadcast_tensors(seeds, first), stream, count, below)


def _block(key: np.ndarray, counter: np.ndarray, stream: int) -> np.ndarray:
    """Keys and counters [N] in uint64 -> words [N, 4]."""
    high = np.uint64(stream % 2**64)
    a, b, c, d, k, m = counter & _WORD, counter >> _HALF, high & _WORD, high >> _HALF, key & _WORD, key >> _HALF
    for _ in range(10):
        p, q = a * _FACTORS[0], c * _FACTORS[1]
        a, b, c, d = q >> _HALF ^ b ^ k, q & _WORD, p >> _HALF ^ d ^ m, p & _WORD
        k, m = k + _KEY_STEPS[0] & _WORD, m + _KEY_STEPS[1] & _WORD
    return np.stack([a, b, c, d], 1).astype(np.uint32)


def _on_cpu(seeds: Tensor, first: Tensor, stream: int, count: int, below: int | None) -> Tensor:
    keys, starts = (x.reshape(-1).numpy().astype(np.uint64) for x in (seeds, first))
    blocks = -(-count // 4)
    words: np.ndarray = np.empty((len(keys) * blocks, 4), np.uint32 if below is None else np.bool_)
    for at in range(0, len(words), _CHUNK):
        row, block = np.divmod(np.arange(at, min(at + _CHUNK, len(words))), blocks)
        found = _block(keys[row], starts[row] + block.astype(np.uint64), stream)
        words[at : at + _CHUNK] = found if below is None else found < np.uint64(below)
    rows = (words.view(np.int32) if below is None else words).reshape(*seeds.shape, 4 * blocks)
    return _empty(seeds, first, stream, count, below).copy_(torch.from_numpy(rows)[..., :count])


def _on_gpu(seeds: Tensor, first: Tensor, stream: int, count: int, below: int | None) -> Tensor:
    from layers._random.triton_philox import fill_

    return fill_(_empty(seeds, first, stream, count, below), seeds, first, stream, below)


def _empty(seeds: Tensor, first: Tensor, stream: int, count: int, below: int | None) -> Tensor:
    return seeds.new_empty(*seeds.shape, count, dtype=torch.int32 if below is None else torch.bool)


def _mapped(info: Any, dims: Any, seeds: Tensor, first: Tensor, *options: Any) -> tuple[Tensor, int]:
    seeds, first = (x[None] if dim is None else x.movedim(dim, 0) for x, dim in zip((seeds, first), dims, strict=False))
    return philox(seeds, first, *options), 0


torch.library.define("funczoo::philox", "(Tensor seeds, Tensor first, int stream, int count, int? below) -> Tensor")
torch.library.impl("funczoo::philox", "cpu", _on_cpu)
torch.library.impl("funczoo::philox", "cuda", _on_gpu)
torch.library.register_fake("funczoo::philox", _empty)
torch.library.register_vmap("funczoo::philox", _mapped)
register_kernel(torch.ops.funczoo.philox.default)
