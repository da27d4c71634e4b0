"""The attention layer of a transformer."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from einops import rearrange
from torch import Tensor, nn

from layers._masks.mask import sliding_window
from layers._nn.basic import Linear, RMSNorm
from layers._nn.context import Context
from layers._nn.rope import Rope
from layers._nn.weights import weight


class SelfAttention(nn.Module):
    """[..., T, dim] -> [..., T, dim], with grouped keys, an optional sliding window, and RoPE if given its angles.

    Args:
        bias: on all four linear layers, or with "qkv" on all but `out`.
        qk_norm: normalise queries and keys before RoPE, each "head" alone or their "full" width, by `norm(size)`.
        scale, softcap: as in `attention`.
        sinks: learn a sink for each head.
        gated: multiply what the heads found by `sigmoid(gate(x))`, before `out`.

    >>> [name for name, _ in SelfAttention(32, heads=4, kv_heads=2, head_dim=8).named_parameters()]
    ['q.weight', 'k.weight', 'v.weight', 'out.weight']
    """

    def __init__(
        self,
        dim: int,
        *,
        heads: int,
        kv_heads: int,
        head_dim: int,
        window: int | None = None,
        bias: bool | Literal["qkv"] = False,
        qk_norm: Literal["head", "full"] | None = None,
        norm: Callable[[int], nn.Module] = RMSNorm,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: bool = False,
        gated: bool = False,
        std: float = 0.02,
    ) -> None:
        super().__init__()
        if bias not in (False, True, "qkv"):
            raise ValueError(f'bias must be False, True or "qkv", got {bias!r}.')
        if qk_norm not in (None, "head", "full"):
            raise ValueError(f'qk_norm must be None, "head" or "full", got {qk_norm!r}.')
        self.head_dim, self.window, self.qk_norm, self.scale, self.softcap = head_dim, window, qk_norm, scale, softcap
        self.q = Linear(dim, heads * head_dim, bias=bool(bias), std=std)
        self.k = Linear(dim, kv_heads * head_dim, bias=bool(bias), std=std)
        self.v = Linear(dim, kv_heads * head_dim, bias=bool(bias), std=std)
        self.out = Linear(heads * head_dim, dim, bias=bias not in (False, "qkv"), std=std)
        self.sinks = weight(heads, std=std) if sinks else None
        self.gate = Linear(dim, heads * head_dim, bias=bool(bias), std=std) if gated else None
        if qk_norm:
            self.q_norm, self.k_norm = (norm(head_dim * (n if qk_norm == "full" else 1)) for n in (heads, kv_heads))

    def forward(self, x: Tensor, context: Context, angles: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """`angles` is `Rope.angles(context.positions, head_dim)`, computed once for all layers."""
        q, k, v = self._inward()(x, angles)
        return self._attend(q, k, v, x, context)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, x: Tensor, context: Context) -> Tensor:
        """The finished heads [..., T, heads, head_dim] of the layer's input x -> [..., T, dim]."""
        return self._outward()(self._mix(q, k, v, context), x)

    def _inward(self) -> "_Inward":
        q_norm, k_norm = (self.q_norm, self.k_norm) if self.qk_norm else (None, None)
        return _Inward(self.q, self.k, self.v, q_norm, k_norm, self.qk_norm, self.head_dim)

    def _mix(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """The only part in which tokens meet. It gives [..., T, heads, head_dim]."""
        mask = None if self.window is None else sliding_window(self.window)
        return context.attend(q, k, v, mask, scale=self.scale, softcap=self.softcap, sinks=self.sinks)

    def _outward(self) -> "_Outward":
        return _Outward(self.out, self.gate)


# Each holds only its own weights, so that a block can run it on a tile of tokens without the others' gradients.
class _Inward(NamedTuple):
    """x [..., dim] -> q, k and v [..., heads, head_dim]."""

    q: Any
    k: Any
    v: Any
    q_norm: Any
    k_norm: Any
    qk_norm: str | None
    head_dim: int

    def __call__(self, x: Tensor, angles: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (rearrange(f(x), "... (h d) -> ... h d", d=self.head_dim) for f in (self.q, self.k, self.v))
        if self.qk_norm == "head":
            q, k = self.q_norm(q), self.k_norm(k)
        elif self.qk_norm == "full":
            q, k = self.q_norm(q.flatten(-2)).reshape(q.shape), self.k_norm(k.flatten(-2)).reshape(k.shape)
        if angles is not None:
            q, k = Rope.rotate(q, *angles), Rope.rotate(k, *angles)
        return q, k, v


class _Outward(NamedTuple):
    """What the heads found [..., heads, head_dim], and the layer's input x -> [..., dim]."""

    out: Any
    gate: Any

    def __call__(self, found: Tensor, x: Tensor) -> Tensor:
        found = rearrange(found, "... h d -> ... (h d)")
        return self.out(found if self.gate is None else found * self.gate(x).sigmoid())
