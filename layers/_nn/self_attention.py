"""The attention layer of a transformer."""

from einops import rearrange
from torch import Tensor, nn

from layers._masks.mask import sliding_window
from layers._nn.basic import Linear
from layers._nn.context import Context
from layers._nn.rope import Rope


class SelfAttention(nn.Module):
    """[..., T, dim] -> [..., T, dim], with grouped keys, an optional sliding window, and RoPE if given its angles.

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
        bias: bool = False,
        std: float = 0.02,
    ) -> None:
        super().__init__()
        self.head_dim, self.window = head_dim, window
        self.q = Linear(dim, heads * head_dim, bias=bias, std=std)
        self.k = Linear(dim, kv_heads * head_dim, bias=bias, std=std)
        self.v = Linear(dim, kv_heads * head_dim, bias=bias, std=std)
        self.out = Linear(heads * head_dim, dim, bias=bias, std=std)

    def forward(self, x: Tensor, context: Context, angles: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """`angles` is `Rope.angles(context.positions, head_dim)`, computed once for all layers."""
        q, k, v = (rearrange(f(x), "... (h d) -> ... h d", d=self.head_dim) for f in (self.q, self.k, self.v))
        if angles is not None:
            q, k = Rope.rotate(q, *angles), Rope.rotate(k, *angles)
        out = context.attend(q, k, v, None if self.window is None else sliding_window(self.window))
        return self.out(rearrange(out, "... h d -> ... (h d)"))
