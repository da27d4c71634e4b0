"""The options of the decoder."""

import math
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, ClassVar, Literal, Protocol, get_args

import numpy as np
from torch import nn

from layers import Rope, Routing
from layers._core import Activation
from zoo._errors import InputError

Norm = Literal["rms", "offset_rms", "layer"]
NormPlacement = Literal["before", "after", "both"]
Mixer = Literal["attention", "mamba2", "delta_net"]

_CHOICES = {
    "norm": get_args(Norm),
    "norm_placement": get_args(NormPlacement),
    "qk_norm": (None, "head", "full"),
    "attention_bias": (False, True, "qkv"),
    "activation": get_args(Activation),
}
LARGEST = 3.4e38  # float32's
# Far above any model's sizes, and low enough that no weight's size overflows. docs/models.md lists them.
_MOST = {
    **dict.fromkeys(("heads", "kv_heads", "head_dim", "experts", "conv_width"), 1 << 16),
    **dict.fromkeys(("mixer_heads", "mixer_groups", "mixer_head_dim", "state_dim"), 1 << 16),
    **dict.fromkeys(("dim", "mlp_dim", "expert_dim", "shared_expert_dim", "labels"), 1 << 20),
    **dict.fromkeys(("vocab_size", "learned positions"), 1 << 28),
    **dict.fromkeys(("max_length", "windows"), 2**63 - 1),
    "layers": 4096,
    "layers × experts": 1 << 17,
}
_OF_EXPERTS = "active_experts expert_dim expert_layers shared_expert_dim normalize_routing swiglu_limit balancing"
_OF_EXPERTS += " routing"
_OF_RECURRENT = "mixer_heads mixer_groups mixer_head_dim state_dim conv_width"
_SPECS = "frozen dataclasses with a method build(dim)"
_OF_MAMBA2 = "conv_bias mixer_bias dt_limit"


class Spec(Protocol):
    """A frozen dataclass that describes a mixer or an MLP."""

    def build(self, dim: int) -> nn.Module:
        """A module whose `forward(x, context)` is [..., T, dim] -> [..., T, dim]."""


class Part:
    """The base of the zoo's own specs. One may hold only what is special to it, and take the rest from the `Config`."""

    attends: ClassVar[bool] = False  # a mixer that is called with RoPE's angles, and is named `attention`

    def resolved(self, config: "Config", layer: int) -> Spec:
        return self  # type: ignore[return-value]

    def rope_dim(self, config: "Config") -> int:
        """The width of a head, as RoPE sees it."""
        return config.head_dim


class Wiring:
    """The base of frozen dataclasses that describe a decoder whose blocks are joined in another way."""

    def decoder(self, config: "Config") -> nn.Module:
        raise NotImplementedError


def _is_spec(x: Any) -> bool:
    frozen = is_dataclass(x) and not isinstance(x, type) and x.__dataclass_params__.frozen  # type: ignore[attr-defined]
    return frozen and (isinstance(x, Part) or callable(getattr(x, "build", None)))


def check_limit(name: str, value: Any, called: str = "") -> None:
    if name in _MOST and value is not None and value > _MOST[name]:
        raise InputError(f"{called or name} is {value:,}, over the limit of {_MOST[name]:,}. Correct it.")


@dataclass(frozen=True, kw_only=True)
class Config:
    """The shape of a decoder, by default a Llama. Change one with `dataclasses.replace`.

    A *pattern* is a tuple with an entry for each layer, which repeats if it is shorter. A *spec* is a frozen dataclass
    of your own, whose `build(dim)` gives a module with `forward(x, context)`.

    Args:
        vocab_size: the number of token ids.
        dim: the width of the residual stream.
        layers: the number of blocks.
        heads: attention's query heads.
        kv_heads: its key and value heads, each shared by `heads / kv_heads` query heads.
        head_dim: the width of a head.
        mlp_dim: the MLP's hidden width; 0 for blocks without an MLP.
        rope: a `layers.Rope` or None for all layers, or a pattern of those.
        learned_positions: add a learned vector for each of `max_length` positions to the embeddings.
        norm: "rms"; "offset_rms", whose gain is 1 + weight; or "layer".
        norm_placement: "before" the mixer and the MLP, "after" them (before the residual sum), or "both".
        norm_eps: added to each norm's variance.
        qk_norm: normalise queries and keys, by "head" or over their "full" width.
        tie_embeddings: the output head uses the embedding's weight.
        scale_embeddings: multiply the embeddings by sqrt(dim), at the input only.
        attention_bias: on attention's linear layers; "qkv" leaves the output projection without one.
        attention_scale: multiplies the scores; None is 1 / sqrt(head_dim).
        attention_softcap: scores become cap * tanh(score / cap).
        attention_sinks: a learned score for each head, of one more key whose value is zero.
        attention_gate: a sigmoid gate on the heads' outputs.
        logit_softcap: as `attention_softcap`, for the logits.
        activation: "silu", "gelu", "gelu_tanh" or "relu2", the square of ReLU.
        mlp_gated: MLPs and experts are down(activation(gate(x)) * up(x)), and otherwise down(activation(up(x))).
        mlp_bias: on the linear layers of MLPs, experts and routers.
        experts: how many MLPs a router chooses among; 0 for a dense model.
        active_experts: how many it chooses for each token.
        expert_dim: the hidden width of each; None is `mlp_dim`.
        expert_layers: a pattern of which layers have experts in place of the MLP.
        shared_expert_dim: the hidden width of one more expert, which takes every token.
        normalize_routing: the weights of a token's experts sum to 1.
        routing: a `layers.Routing`, for sigmoid scores, groups and a balancing bias; None is a plain softmax.
        swiglu_limit: gives experts the clamped activation of gpt-oss.
        balancing: the weight of the experts' balancing loss in training.
        parallel_residual: the MLP reads the block's input, not what the mixer made of it.
        windows: a pattern of sliding windows, with None for full attention.
        mixers: a pattern of what mixes the tokens: "attention", "mamba2", "delta_net", a spec, or None for nothing.
        mlps: a pattern of specs that take the place of the MLP or the experts, with None for those and False for none.
        wiring: what some families add around the blocks, such as Granite's multipliers. `zoo.load` sets it.
        mixer_heads: the heads of recurrent layers; None is `heads`.
        mixer_groups: the groups of those heads, which share keys; None is `kv_heads`.
        mixer_head_dim: their width; None is `head_dim`.
        state_dim: the width of their keys, and so of a head's state; None is `head_dim`.
        conv_width: the tokens that a recurrent layer's convolution sees.
        conv_bias: on Mamba-2's convolution.
        mixer_bias: on Mamba-2's linear layers.
        dt_limit: Mamba-2's time steps are clamped to (low, high).
        init_std: of the normal distribution that new weights are drawn from.
        max_length: the context that the weights were trained for; only `learned_positions` makes it a limit.
        labels: makes it a classifier, with a head for so many scores in place of the language head; 1 for a reward
            model. `tie_embeddings` and `logit_softcap` belong to the language head, and are then only recorded.
        family: the `model_type` that `zoo.save` writes.
        extras: what a checkpoint recorded beside the maths, such as special token ids. `zoo.save` writes it back.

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
    rope: Rope | tuple[Rope | None, ...] | None = field(default_factory=Rope)
    learned_positions: bool = False
    norm: Norm = "rms"
    norm_placement: NormPlacement = "before"
    norm_eps: float = 1e-5
    qk_norm: Literal["head", "full"] | None = None
    tie_embeddings: bool = True
    scale_embeddings: bool = False
    attention_bias: bool | Literal["qkv"] = False
    attention_scale: float | None = None
    attention_softcap: float | None = None
    attention_sinks: bool = False
    attention_gate: bool = False
    logit_softcap: float | None = None
    activation: Activation = "silu"
    mlp_gated: bool = True
    mlp_bias: bool = False
    experts: int = 0
    active_experts: int = 2
    expert_dim: int | None = None
    expert_layers: tuple[bool, ...] = (True,)
    shared_expert_dim: int | None = None
    normalize_routing: bool = True
    routing: Routing | None = None
    swiglu_limit: float | None = None
    balancing: float = 0.001
    parallel_residual: bool = False
    windows: tuple[int | None, ...] = (None,)
    mixers: tuple[Mixer | Spec | Part | None, ...] = ("attention",)
    mlps: tuple[Spec | Part | Literal[False] | None, ...] = (None,)
    wiring: Wiring | None = None
    mixer_heads: int | None = None
    mixer_groups: int | None = None
    mixer_head_dim: int | None = None
    state_dim: int | None = None
    conv_width: int = 4
    conv_bias: bool = True
    mixer_bias: bool = False
    dt_limit: tuple[float, float] = (0.0, math.inf)
    init_std: float = 0.02
    max_length: int = 8192
    labels: int | None = None
    family: str = "llama"
    extras: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("vocab_size", "dim", "layers", "heads", "kv_heads", "head_dim", "conv_width", "max_length"):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise InputError(f"{name} must be a positive whole number, got {value!r}.")
        for name in ("mlp_dim", "experts"):
            if not isinstance(value := getattr(self, name), int) or value < 0:
                raise InputError(f"{name} must be a whole number of at least 0, got {value!r}.")
        for name in ("expert_dim", "shared_expert_dim", "mixer_heads", "mixer_groups", "mixer_head_dim", "state_dim"):
            if (value := getattr(self, name)) is not None and (not isinstance(value, int) or value < 1):
                raise InputError(f"{name} must be a positive whole number or None, got {value!r}.")
        if self.labels is not None and (type(self.labels) is not int or self.labels < 1):
            raise InputError(f"labels must be the number of scores, such as 1, or None, got {self.labels!r}.")
        for name in ("attention_scale", "attention_softcap", "logit_softcap", "swiglu_limit"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 < value <= LARGEST):
                raise InputError(f"{name} must be a positive number or None, got {value!r}.")
        for name in ("norm_eps", "init_std", "balancing"):
            if not (isinstance(value := getattr(self, name), int | float | np.floating) and 0 <= value <= LARGEST):
                raise InputError(f"{name} must be a finite number of at least 0, got {value!r}.")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, got {getattr(self, name)!r}.")
        if self.heads % self.kv_heads:
            raise InputError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads}).")
        object.__setattr__(self, "windows", tuple(self.windows))
        if not self.windows or any(w is not None and w < 1 for w in self.windows):
            raise InputError(f"windows needs one or more entries, each positive or None, got {self.windows}.")
        sizes = vars(self) | {"windows": max(w or 0 for w in self.windows)}
        sizes["layers × experts"] = self.layers * self.experts
        sizes["learned positions"] = self.max_length * self.learned_positions
        for name, size in sizes.items():
            check_limit(name, size)
        self._check_experts()
        self._check_mixers()
        self._check_rope()

    def _refuse_unused(self, names: str, needed: str) -> None:
        for option in fields(self):
            if option.name in names.split() and getattr(self, option.name) != option.default:
                raise InputError(f"{option.name} must be left out of a model without {needed}.")

    def _check_mixers(self) -> None:
        if not self.mixers or not all(_is_spec(mixer) or mixer in (*get_args(Mixer), None) for mixer in self.mixers):
            kinds = " or ".join(map(repr, get_args(Mixer)))
            raise InputError(f"mixers must be a tuple of {kinds}, or of {_SPECS}, got {self.mixers!r}.")
        mlps = self.mlps if isinstance(self.mlps, tuple | list) else ()
        if not mlps or not all(x is None or x is False or _is_spec(x) for x in mlps):
            raise InputError(f"mlps must be a tuple of None, of False or of {_SPECS}, got {self.mlps!r}.")
        if not isinstance(self.wiring, Wiring | None):
            raise InputError(f"wiring must be None, or that of a loaded config, got {self.wiring!r}.")
        for name in ("mixers", "mlps", "dt_limit"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if "mamba2" not in self.mixers:
            self._refuse_unused(_OF_MAMBA2, '"mamba2" in `mixers`')
        if "mamba2" not in self.mixers and "delta_net" not in self.mixers:
            self._refuse_unused(_OF_RECURRENT, "recurrent layers in `mixers`")
        heads, groups, _, _ = self._mixer_sizes()
        if heads % groups:
            raise InputError(f"mixer_heads must be a multiple of mixer_groups, got {heads} and {groups}.")
        if len(self.dt_limit) != 2 or not 0 <= self.dt_limit[0] <= self.dt_limit[1]:
            raise InputError(f"dt_limit must be (low, high) with 0 <= low <= high, got {self.dt_limit}.")

    def _check_experts(self) -> None:
        object.__setattr__(self, "expert_layers", tuple(self.expert_layers))
        if not self.experts:
            self._refuse_unused(_OF_EXPERTS, "`experts`")
            return
        if not (self.expert_dim or self.mlp_dim):
            raise InputError("expert_dim must be given where mlp_dim is 0.")
        if not isinstance(self.active_experts, int) or not 1 <= self.active_experts <= self.experts:
            raise InputError(f"active_experts must be from 1 to experts ({self.experts}), got {self.active_experts!r}.")
        if not self.expert_layers or not all(isinstance(flag, bool) for flag in self.expert_layers):
            raise InputError(f"expert_layers must be True or False for each layer, got {self.expert_layers}.")
        if not isinstance(self.routing, Routing | None):
            raise InputError(f"routing must be a layers.Routing or None, got {self.routing!r}.")
        if self.routing is not None:
            try:
                self.routing._check(self.experts, self.active_experts, self.shared_expert_dim)
            except ValueError as error:
                raise InputError(f"routing must be one that fits the experts: {error}") from None
        if self.swiglu_limit and not self.mlp_gated:
            raise InputError("mlp_gated must be True with a swiglu_limit, which clamps the gate.")
        if self.swiglu_limit and self.activation != "silu":
            raise InputError(f'activation must be "silu" with a swiglu_limit, got {self.activation!r}.')

    def _check_rope(self) -> None:
        ropes = tuple(self.rope) if isinstance(self.rope, tuple | list) else (self.rope,)
        if not ropes or not all(isinstance(rope, Rope | None) for rope in ropes):
            raise InputError(f"rope must be a layers.Rope, None, or a tuple of one or more of them, got {self.rope!r}.")
        object.__setattr__(self, "rope", ropes if len(ropes) > 1 else ropes[0])
        try:
            for rope, width in {(rope, self._rope_dim(n)) for n, rope in enumerate(self._ropes()) if rope}:
                rope._width(width)
            for rope in filter(None, ropes):
                if not math.isfinite(rope.theta * rope.factor) or (rope.scaling == "yarn" and rope.theta == 1):
                    raise ValueError(
                        f"RoPE needs a finite theta and factor, and YaRN a theta other than 1, got {rope}."
                    )
        except ValueError as error:
            raise InputError(str(error)) from None

    def _window(self, layer: int) -> int | None:
        return self.windows[layer % len(self.windows)]

    def _mixer(self, layer: int) -> Mixer | Spec | Part | None:
        return self.mixers[layer % len(self.mixers)]

    def _mlp(self, layer: int) -> Spec | Part | Literal[False] | None:
        return self.mlps[layer % len(self.mlps)]

    def _attends(self, layer: int) -> bool:
        return mixer.attends if isinstance(mixer := self._mixer(layer), Part) else mixer == "attention"

    def _rope_dim(self, layer: int) -> int:
        return mixer.rope_dim(self) if isinstance(mixer := self._mixer(layer), Part) else self.head_dim

    def _mixer_sizes(self) -> tuple[int, int, int, int]:
        """The heads, groups, head_dim and state_dim of recurrent layers."""
        heads, groups = self.mixer_heads or self.heads, self.mixer_groups or self.kv_heads
        return heads, groups, self.mixer_head_dim or self.head_dim, self.state_dim or self.head_dim

    def _has_experts(self, layer: int) -> bool:
        return (
            self.experts > 0 and self.expert_layers[layer % len(self.expert_layers)] and self._mlp(layer) is not False
        )

    def _ropes(self) -> list[Rope | None]:
        """One for each layer. A recurrent layer has none."""
        pattern = self.rope if isinstance(self.rope, tuple) else (self.rope,)
        return [pattern[n % len(pattern)] if self._attends(n) else None for n in range(self.layers)]
