"""The options of the decoder."""

from dataclasses import dataclass, field
from typing import Any

from layers._nn.rope import Rope
from zoo._errors import InputError


@dataclass(frozen=True, kw_only=True)
class Config:
    """The shape of a decoder. Change one with `dataclasses.replace`.

    >>> Config(vocab_size=257, dim=64, layers=2, heads=4, kv_heads=2, head_dim=16, mlp_dim=128).layers
    2
    """

    vocab_size: int
    dim: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_dim: int
    rope: Rope = field(default_factory=Rope)
    norm_eps: float = 1e-5
    tie_embeddings: bool = True
    attention_bias: bool = False
    mlp_bias: bool = False
    windows: tuple[int | None, ...] = (None,)  # a sliding window or None for each layer; the pattern repeats
    init_std: float = 0.02
    max_length: int = 8192  # the context that the weights were trained for; longer rows still run
    family: str = "llama"  # the `model_type` that `zoo.save` writes
    # What a checkpoint recorded beside the maths, such as its special token ids. `zoo.save` writes it back.
    extras: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("vocab_size", "dim", "layers", "heads", "kv_heads", "head_dim", "mlp_dim", "max_length"):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise InputError(f"{name} must be a positive whole number, got {value!r}.")
        if self.heads % self.kv_heads:
            raise InputError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads}).")
        if self.head_dim % 2:
            raise InputError(f"RoPE rotates pairs, so head_dim must be even, got {self.head_dim}.")
        object.__setattr__(self, "windows", tuple(self.windows))
        if not self.windows or any(w is not None and w < 1 for w in self.windows):
            raise InputError(f"windows needs one or more entries, each positive or None, got {self.windows}.")

    def window(self, layer: int) -> int | None:
        return self.windows[layer % len(self.windows)]
