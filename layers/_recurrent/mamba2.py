"""Mamba-2 (Dao and Gu, arXiv:2405.21060): a state that decays at a rate that each token chooses."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers._core.dtypes import at_least_float32
from layers._nn.basic import Activation, Linear
from layers._nn.context import Context
from layers._nn.weights import weight
from layers._recurrent.conv import ShortConv, check_sizes
from layers._recurrent.decay import check_dt_range, draw_rates
from layers._recurrent.fused import SSD
from layers._recurrent.recurrence import zero_where


class Mamba2(nn.Module):
    """[..., T, dim] -> [..., T, dim], and zeros at padding. Weights are named and shaped as in transformers.

    Each head has a state [head_dim, state_dim]: `S = exp(-dt·A)·S + dt·x bᵀ`, read as `S c + D·x`.

    Args:
        groups: of heads that share `b` and `c`, and are normalised together.
        conv_width, conv_bias, activation: of the causal convolution over x, b and c.
        bias: on the two linear layers.
        dt_limit: every time step is clamped to this.
        dt_range: the time steps that `init` starts from.
        chunk_size: tokens in each matrix product. It changes speed and memory, not the result. A GPU's kernels use 64.

    >>> mixer = Mamba2(16, heads=4, head_dim=8, state_dim=4)
    >>> apply(mixer, init(mixer), torch.ones(2, 5, 16), Context.create(torch.zeros(2, 5, dtype=torch.int64))).shape
    torch.Size([2, 5, 16])
    """

    def __init__(
        self,
        dim: int,
        *,
        heads: int,
        head_dim: int = 64,
        state_dim: int = 128,
        groups: int = 1,
        conv_width: int = 4,
        conv_bias: bool = True,
        activation: Activation = "silu",
        bias: bool = False,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        dt_range: tuple[float, float] = (0.001, 0.1),
        eps: float = 1e-5,
        chunk_size: int = 128,
        std: float = 0.02,
    ) -> None:
        super().__init__()
        check_sizes(dim=dim, heads=heads, head_dim=head_dim, state_dim=state_dim, groups=groups)
        check_sizes(conv_width=conv_width, chunk_size=chunk_size)
        check_dt_range(dt_range)
        if heads % groups:
            raise ValueError(f"heads must be a multiple of groups, got {heads} and {groups}.")
        if len(dt_limit) != 2 or not 0 <= dt_limit[0] <= dt_limit[1]:
            raise ValueError(f"dt_limit must be (low, high) with 0 <= low <= high, got {dt_limit!r}.")
        self.heads, self.groups, self.chunk_size = heads, groups, chunk_size
        self.dt_limit = None if tuple(dt_limit) == (0, math.inf) else tuple(dt_limit)
        self.dt_range = dt_range[0], dt_range[1]
        self.inner, self.shared = heads * head_dim, groups * state_dim
        self.in_proj = Linear(dim, 2 * self.inner + 2 * self.shared + heads, bias=bias, std=std)
        self.conv1d = ShortConv(self.inner + 2 * self.shared, conv_width, bias=conv_bias, activation=activation)
        self.A_log, self.dt_bias = (nn.Parameter(torch.empty(heads, device="meta")) for _ in range(2))
        self.D = weight(heads, mean=1.0)
        self.norm = _GroupedNorm(self.inner, groups, eps)
        self.out_proj = Linear(self.inner, dim, bias=bias, std=std)

    def reset_parameters(self) -> None:
        draw_rates(self.A_log, self.dt_bias, self.dt_range)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """[..., T, dim] -> [..., T, dim]."""
        context._check_per_token(x, "x")
        dtype, wide, padding = x.dtype, at_least_float32(x.dtype), context.segments < 0
        gate, xbc, dt = self.in_proj(zero_where(padding, x)).split(
            [self.inner, self.inner + 2 * self.shared, self.heads], -1
        )
        x, b, c = self.conv1d(xbc, context).split([self.inner, self.shared, self.shared], -1)
        x, b, c = x.unflatten(-1, (self.heads, -1)), *(y.unflatten(-1, (self.groups, -1)) for y in (b, c))
        dt = F.softplus(dt.to(wide) + self.dt_bias.to(wide))
        dt = dt if self.dt_limit is None else dt.clamp(*self.dt_limit)
        log_decay = -dt * self.A_log.to(wide).exp()
        written = (x * dt[..., None]).to(dtype)
        y = context.recur(c, b, written, log_decay, summarize=SSD, chunk_size=self.chunk_size, step=_step)
        y = y.addcmul(x, self.D.to(wide)[:, None]).flatten(-2)
        return zero_where(padding, self.out_proj(self.norm(y * F.silu(gate.to(wide))).to(dtype)))


class _GroupedNorm(nn.Module):
    """RMSNorm of each of `groups` equal parts of the last dimension."""

    def __init__(self, dim: int, groups: int, eps: float) -> None:
        super().__init__()
        self.weight, self.groups, self.eps = weight(dim, mean=1.0), groups, eps

    def forward(self, x: Tensor) -> Tensor:
        x = x.unflatten(-1, (self.groups, -1))
        return (x * ((x * x).mean(-1, keepdim=True) + self.eps).rsqrt()).flatten(-2) * self.weight


def _step(state: Tensor, c: Tensor, b: Tensor, x: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    b, c = (y.to(state.dtype).repeat_interleave(x.shape[1] // y.shape[1], 1)[:, :, None] for y in (b, c))
    state = (state * log_decay.exp()[..., None, None]).addcmul(x[..., None], b)
    return state, (state * c).sum(-1).to(x.dtype)
