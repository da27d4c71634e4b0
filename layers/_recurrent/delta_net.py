"""Gated DeltaNet (Yang et al., arXiv:2412.06464): a decaying table in which each token overwrites its key."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers._core.dtypes import at_least_float32
from layers._nn.basic import Activation, Linear, RMSNorm
from layers._nn.context import Context
from layers._recurrent.conv import ShortConv, check_sizes
from layers._recurrent.decay import check_dt_range, draw_rates
from layers._recurrent.fused import DELTA_RULE
from layers._recurrent.recurrence import zero_where


class GatedDeltaNet(nn.Module):
    """[..., T, dim] -> [..., T, dim], and zeros at padding. Weights are named and shaped as in Qwen3-Next.

    Each head has a state [key_dim, head_dim]: `S = exp(-dt·A)·S`, then `S = S + β·k (v − Sᵀk)ᵀ`, read as `Sᵀq`.

    Args:
        heads, head_dim: of the values.
        key_heads, key_dim: of the queries and keys; by default the same. Each serves consecutive value heads.
        conv_width, activation: of the causal convolution over q, k and v.
        dt_range: the time steps that `init` starts from.
        chunk_size: tokens in each matrix product. It changes speed and memory, not the result. A GPU's kernels use 64.

    >>> mixer = GatedDeltaNet(16, heads=4, head_dim=8, key_heads=2)
    >>> apply(mixer, init(mixer), torch.ones(2, 5, 16), Context.create(torch.zeros(2, 5, dtype=torch.int64))).shape
    torch.Size([2, 5, 16])
    """

    def __init__(
        self,
        dim: int,
        *,
        heads: int,
        head_dim: int = 128,
        key_heads: int | None = None,
        key_dim: int | None = None,
        conv_width: int = 4,
        activation: Activation = "silu",
        dt_range: tuple[float, float] = (0.001, 0.1),
        eps: float = 1e-6,
        chunk_size: int = 64,
        std: float = 0.02,
    ) -> None:
        super().__init__()
        key_heads, key_dim = heads if key_heads is None else key_heads, head_dim if key_dim is None else key_dim
        check_sizes(dim=dim, heads=heads, head_dim=head_dim, key_heads=key_heads, key_dim=key_dim)
        check_sizes(conv_width=conv_width, chunk_size=chunk_size)
        check_dt_range(dt_range)
        if heads % key_heads:
            raise ValueError(f"heads must be a multiple of key_heads, got {heads} and {key_heads}.")
        self.heads, self.key_heads, self.chunk_size = heads, key_heads, chunk_size
        self.dt_range = dt_range[0], dt_range[1]
        self.key_width, self.value_width = keys, values = key_heads * key_dim, heads * head_dim
        self._add_projections(dim, std)
        self.conv1d = ShortConv(2 * keys + values, conv_width, bias=False, activation=activation)
        self.A_log, self.dt_bias = (nn.Parameter(torch.empty(heads, device="meta")) for _ in range(2))
        self.norm = RMSNorm(head_dim, eps=eps)
        self.out_proj = Linear(values, dim, std=std)

    def _add_projections(self, dim: int, std: float) -> None:
        """The rows of both are ordered by key head first."""
        self.in_proj_qkvz = Linear(dim, 2 * self.key_width + 2 * self.value_width, std=std)
        self.in_proj_ba = Linear(dim, 2 * self.heads, std=std)

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """x [..., dim] -> q, k and v side by side; the gate; and β and dt [..., heads], before their activations."""
        *qkv, gate = self._parts(self.in_proj_qkvz(x), *[self.key_width] * 2, *[self.value_width] * 2)
        beta, dt = (y.flatten(-2) for y in self._parts(self.in_proj_ba(x), self.heads, self.heads))
        return torch.cat([y.flatten(-2) for y in qkv], -1), gate, beta, dt

    def reset_parameters(self) -> None:
        draw_rates(self.A_log, self.dt_bias, self.dt_range)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """[..., T, dim] -> [..., T, dim]."""
        context._check_per_token(x, "x")
        dtype, wide, padding = x.dtype, at_least_float32(x.dtype), context.segments < 0
        qkv, gate, beta, dt = self._project(zero_where(padding, x))
        q, k, v = self.conv1d(qkv, context).split([self.key_width, self.key_width, self.value_width], -1)
        q, k = (_unit_length(y.unflatten(-1, (self.key_heads, -1)).to(wide)) for y in (q, k))
        q, k, v = (q * q.shape[-1] ** -0.5).to(v.dtype), k.to(v.dtype), v.unflatten(-1, (self.heads, -1))
        log_decay = -F.softplus(dt.to(wide) + self.dt_bias.to(wide)) * self.A_log.to(wide).exp()
        y = context.recur(
            q, k, v, beta.to(wide).sigmoid(), log_decay,
            summarize=DELTA_RULE, chunk_size=self.chunk_size, matrix=True, step=_step,
        )  # fmt: skip
        y = self.norm(y, wide) * F.silu(gate.to(wide)).reshape(y.shape)
        return zero_where(padding, self.out_proj(y.flatten(-2).to(dtype)))

    def _parts(self, x: Tensor, *widths: int) -> tuple[Tensor, ...]:
        """Each is [..., key_heads, width / key_heads]."""
        return x.unflatten(-1, (self.key_heads, -1)).split([width // self.key_heads for width in widths], -1)


def _unit_length(x: Tensor) -> Tensor:
    return x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt()


def _step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    q, k = (x.to(state.dtype).repeat_interleave(v.shape[1] // x.shape[1], 1)[..., None] for x in (q, k))
    state = state * log_decay.exp()[..., None, None]
    state = state.addcmul(k, (beta[..., None] * (v - (state * k).sum(-2)))[..., None, :])
    return state, (state * q).sum(-2).to(v.dtype)
