"""The options of the decoder."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from layers._nn.basic import Activation
from layers._nn.rope import Rope
from zoo._errors import InputError

Norm = Literal["rms", "offset_rms", "layer"]
NormPlacement = Literal["before", "after", "both"]

_CHOICES = {
    "norm": get_args(Norm),
    "norm_placement": get_args(NormPlacement),
    "qk_norm": (None, "head", "full"),
    "attention_bias": (False, True, "qkv"),
    "activation": get_args(Activation),
}
_OF_EXPERTS = "active_experts expert_dim expert_layers shared_expert_dim normalize_routing swiglu_limit balancing"


@dataclass(frozen=True, kw_only=True)
class Config:
    """The shape of a decoder, by default a Llama. Change one with `dataclasses.replace`.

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
    rope: Rope | tuple[Rope | None, ...] | None = field(default_factory=Rope)  # for all layers, or a repeating pattern
    learned_positions: bool = False  # add a learned vector for each of `max_length` positions to the embeddings
    norm: Norm = "rms"  # "offset_rms" has the gain 1 + weight
    norm_placement: NormPlacement = "before"  # on the input of attention and the MLP, on their output, or on both
    norm_eps: float = 1e-5
    qk_norm: Literal["head", "full"] | None = None  # normalise queries and keys, by head or over their full width
    tie_embeddings: bool = True
    scale_embeddings: bool = False  # by sqrt(dim), at the input only
    attention_bias: bool | Literal["qkv"] = False  # "qkv" leaves the output projection without one
    attention_scale: float | None = None  # of the scores; None is 1 / sqrt(head_dim)
    attention_softcap: float | None = None
    attention_sinks: bool = False  # a learned score for each head, of one more key whose value is zero
    attention_gate: bool = False  # a sigmoid gate on what the heads found
    logit_softcap: float | None = None
    activation: Activation = "silu"
    mlp_gated: bool = True
    mlp_bias: bool = False
    experts: int = 0  # how many MLPs a router chooses among; 0 for a dense model
    active_experts: int = 2  # for each token
    expert_dim: int | None = None  # the width of each; None is `mlp_dim`
    expert_layers: tuple[bool, ...] = (True,)  # which layers have experts in place of the MLP; the pattern repeats
    shared_expert_dim: int | None = None  # the width of one more expert, which takes every token
    normalize_routing: bool = True  # the weights of a token's experts sum to 1
    swiglu_limit: float | None = None  # gives experts the clamped activation of gpt-oss
    balancing: float = 0.001  # the weight of the balancing loss in training
    parallel_residual: bool = False  # the MLP reads the block's input, not what attention made of it
    windows: tuple[int | None, ...] = (None,)  # a sliding window or None for each layer; the pattern repeats
    init_std: float = 0.02
    max_length: int = 8192  # the context that the weights were trained for; only `learned_positions` makes it a limit
    family: str = "llama"  # the `model_type` that `zoo.save` writes
    # What a checkpoint recorded beside the maths, such as its special token ids. `zoo.save` writes it back.
    extras: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("vocab_size", "dim", "layers", "heads", "kv_heads", "head_dim", "mlp_dim", "max_length"):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise InputError(f"{name} must be a positive whole number, got {value!r}.")
        for name in ("attention_scale", "attention_softcap", "logit_softcap", "swiglu_limit"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise InputError(f"{name} must be a positive number or None, got {value!r}.")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, got {getattr(self, name)!r}.")
        if self.heads % self.kv_heads:
            raise InputError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads}).")
        object.__setattr__(self, "windows", tuple(self.windows))
        if not self.windows or any(w is not None and w < 1 for w in self.windows):
            raise InputError(f"windows needs one or more entries, each positive or None, got {self.windows}.")
        self._check_rope()
        self._check_experts()

    def _check_experts(self) -> None:
        object.__setattr__(self, "expert_layers", tuple(self.expert_layers))
        if not isinstance(self.experts, int) or self.experts < 0:
            raise InputError(f"experts must be a whole number of at least 0, got {self.experts!r}.")
        if not self.experts:
            for option in fields(self):
                if option.name in _OF_EXPERTS.split() and getattr(self, option.name) != option.default:
                    raise InputError(f"{option.name} must be left out of a model with no experts. Set `experts` too.")
            return
        for name in ("expert_dim", "shared_expert_dim"):
            if (value := getattr(self, name)) is not None and (not isinstance(value, int) or value < 1):
                raise InputError(f"{name} must be a positive whole number or None, got {value!r}.")
        if not isinstance(self.active_experts, int) or not 1 <= self.active_experts <= self.experts:
            raise InputError(f"active_experts must be from 1 to experts ({self.experts}), got {self.active_experts!r}.")
        if not self.expert_layers or not all(isinstance(flag, bool) for flag in self.expert_layers):
            raise InputError(f"expert_layers must be True or False for each layer, got {self.expert_layers}.")
        if not (isinstance(self.balancing, int | float) and 0 <= self.balancing < math.inf):
            raise InputError(f"balancing must be a number of at least 0, got {self.balancing!r}.")
        if not self.mlp_gated:
            raise InputError("mlp_gated must be True in a model with experts, which are always gated.")
        if self.swiglu_limit and self.activation != "silu":
            raise InputError(f'activation must be "silu" with a swiglu_limit, got {self.activation!r}.')

    def _check_rope(self) -> None:
        ropes = tuple(self.rope) if isinstance(self.rope, tuple | list) else (self.rope,)
        if not ropes or not all(isinstance(rope, Rope | None) for rope in ropes):
            raise InputError(f"rope must be a layers.Rope, None, or a tuple of one or more of them, got {self.rope!r}.")
        object.__setattr__(self, "rope", ropes if len(ropes) > 1 else ropes[0])
        try:
            for rope in filter(None, ropes):
                rope._width(self.head_dim)
        except ValueError as error:
            raise InputError(str(error)) from None

    def window(self, layer: int) -> int | None:
        return self.windows[layer % len(self.windows)]

    def _has_experts(self, layer: int) -> bool:
        return self.experts > 0 and self.expert_layers[layer % len(self.expert_layers)]

    def _ropes(self) -> list[Rope | None]:
        """One for each layer."""
        pattern = self.rope if isinstance(self.rope, tuple) else (self.rope,)
        return [pattern[layer % len(pattern)] for layer in range(self.layers)]
