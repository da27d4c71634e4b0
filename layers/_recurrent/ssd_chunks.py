"""Chunks of Mamba-2 on torch's operators, for any device, dtype and order of derivative.

This is the state space duality (SSD) algorithm of Dao and Gu, arXiv:2405.21060. Each chunk's decays, [heads, C, C],
pass through memory.
"""

from einops import rearrange
from torch import Tensor

from layers._recurrent.decay import Decays
from layers._recurrent.recurrence import Summary


def summarize(starts: Tensor, c: Tensor, b: Tensor, x: Tensor, log_decay: Tensor) -> Summary:
    """c and b are [N, C, G, S], x is [N, C, H, P], and the state is [N, H, P, S]."""
    dtype, heads, groups = x.dtype, x.shape[2], b.shape[2]
    decays = Decays.of(starts, log_decay)
    b, c = b.transpose(1, 2), c.transpose(1, 2)
    # The heads of a group stand side by side in one product, so b and c are never repeated.
    surviving = rearrange((x * decays.to_end.mT[..., None]).to(dtype), "n c (g r) p -> n g (r p) c", g=groups)
    update = (surviving @ b).reshape(len(x), heads, x.shape[3], b.shape[3])

    def read(state: Tensor) -> Tensor:
        scores = (c @ b.mT)[:, :, None] * decays.between.unflatten(1, (groups, -1))
        within = scores.flatten(1, 2).to(dtype) @ x.transpose(1, 2)
        before = c @ rearrange(state.to(dtype), "n (g r) p s -> n g s (r p)", g=groups)
        before = rearrange(before, "n g c (r p) -> n c (g r) p", p=x.shape[3])
        return (before * decays.from_start.mT[..., None] + within.transpose(1, 2)).to(dtype)

    return decays.from_start[..., -1, None, None], update, read
