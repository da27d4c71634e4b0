"""Rotary position embedding (Su et al., arXiv:2104.09864)."""

import math
from dataclasses import KW_ONLY, dataclass, fields

import torch
from torch import Tensor

from layers._core.dtypes import at_least_float32

# What each scaling reads besides `theta`, `fraction` and `turning`.
_OPTIONS = {
    None: "",
    "linear": "factor",
    "dynamic": "factor original_length",
    "llama3": "factor original_length low_freq_factor high_freq_factor",
    "yarn": "factor original_length beta_slow beta_fast truncate attention_factor",
    "longrope": "factor original_length short_factor long_factor attention_factor",
}


@dataclass(frozen=True)
class Rope:
    """How positions become angles. `scaling` is None, "linear", "dynamic", "llama3", "yarn" or "longrope".

    Each pair of a head's elements turns at its own frequency. A scaling lowers frequencies to reach a longer context.
    An option that the scaling does not use is refused.

    Args:
        theta: of n pairs, pair i turns by theta ** (-i / n) radians a token.
        scaling: "linear" divides every frequency by `factor`. "llama3" and "yarn" divide only the low ones. "dynamic"
            raises theta as a document outgrows `original_length`. "longrope" has a divisor for each pair.
        factor: how many times longer the context is made. "longrope" uses it only for the default `attention_factor`.
        original_length: the context before scaling, in tokens. Not for "linear".
        low_freq_factor: "llama3" divides by `factor` where a pair makes fewer turns than this in `original_length`.
        high_freq_factor: "llama3" leaves a pair alone that makes more turns than this, and blends those between.
        beta_slow: as `low_freq_factor`, for "yarn".
        beta_fast: as `high_freq_factor`, for "yarn".
        truncate: whether "yarn" rounds the range that it blends outwards to whole pairs.
        short_factor: the divisors of "longrope", one for each pair, in documents of up to `original_length`.
        long_factor: the same in longer documents.
        attention_factor: "yarn" and "longrope" multiply cosines and sines by it.
            By default 1 + 0.1 ln(factor) for "yarn", and √(1 + ln(factor) / ln(original_length)) for "longrope".
        fraction: the leading part of each head that rotates. The rest passes unchanged.
        turning: the share of those pairs, the fastest, that turn at all (p-RoPE: Barbero et al., arXiv:2410.06205).
            Unlike `fraction`, it leaves them their frequencies.

    >>> cos, sin = Rope(theta=500_000.0).angles(torch.arange(8), head_dim=64)
    >>> Rope.rotate(torch.randn(8, 4, 64), cos, sin).shape
    torch.Size([8, 4, 64])
    """

    theta: float = 10_000.0
    scaling: str | None = None
    factor: float = 1.0
    _: KW_ONLY
    original_length: int = 8192
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_slow: float = 1.0
    beta_fast: float = 32.0
    truncate: bool = True
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    attention_factor: float | None = None
    fraction: float = 1.0
    turning: float = 1.0

    def __post_init__(self) -> None:
        if self.scaling not in _OPTIONS:
            raise ValueError(f"RoPE scaling must be {' or '.join(map(repr, _OPTIONS))}, got {self.scaling!r}.")
        for name in ("short_factor", "long_factor"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        for option in fields(self):
            value, users = getattr(self, option.name), [s for s in _OPTIONS if option.name in _OPTIONS[s].split()]
            if users and self.scaling not in users and value != option.default:
                raise ValueError(f'{option.name}={value} needs a scaling that uses it, such as scaling="{users[0]}".')
        if min(self.theta, self.factor) <= 0 or self.high_freq_factor <= self.low_freq_factor:
            raise ValueError(f"RoPE needs theta > 0, factor > 0 and high_freq_factor > low_freq_factor, got {self}.")
        if not (0 < self.fraction <= 1 and 0 < self.beta_slow <= self.beta_fast and self.original_length > 1):
            raise ValueError(
                f"RoPE needs 0 < fraction <= 1, 0 < beta_slow <= beta_fast and original_length > 1, got {self}."
            )
        if not 0 < self.turning <= 1:
            raise ValueError(f"RoPE needs 0 < turning <= 1, got {self.turning}.")
        if min((self._amplitude(), *self.short_factor, *self.long_factor)) <= 0:
            raise ValueError(f"RoPE needs attention_factor, short_factor and long_factor above 0, got {self}.")

    def angles(
        self, positions: Tensor, head_dim: int, dtype: torch.dtype = torch.float32, *, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """positions [..., T] -> cosines and sines, each [..., T, pairs], in `dtype` but at least float32.

        "dynamic" and "longrope" also need the `lengths` [..., T] of the tokens' documents, as a `Context` has them.
        """
        dtype, width = at_least_float32(dtype), self._width(head_dim)
        index = torch.arange(0, width, 2, device=positions.device).to(dtype)  # of each pair, times two
        frequency = 1 / self.theta ** (index / width)
        if self.scaling == "linear":
            frequency = frequency / self.factor
        elif self.scaling in ("llama3", "yarn"):
            kept = self._kept(frequency, index, width)
            frequency = (1 - kept) * frequency / self.factor + kept * frequency
        elif self.scaling is not None:
            if lengths is None:
                raise ValueError(f'"{self.scaling}" RoPE depends on the documents. Pass lengths=context.lengths.')
            frequency = frequency / self._stretch(lengths[..., None], index, width)
        if self.turning < 1:
            frequency = frequency * (index < 2 * int(self.turning * width // 2))
        angle, amplitude = positions[..., None].to(dtype) * frequency, self._amplitude()
        return (angle.cos(), angle.sin()) if amplitude == 1 else (angle.cos() * amplitude, angle.sin() * amplitude)

    @staticmethod
    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate x [..., T, heads, d] by angles [..., T, n]. Element i pairs with i + n; those from 2n on stay."""
        if (width := 2 * cos.shape[-1]) < x.shape[-1]:
            turning, still = x.split([width, x.shape[-1] - width], -1)
            return torch.cat([Rope.rotate(turning, cos, sin), still], -1)
        # A flip, unlike two slices and a concatenation, compiles to one kernel in both directions.
        # With the casts inside the reshapes, that kernel's indices are simple enough for wide loads on a GPU.
        pairs = x.unflatten(-1, (2, -1)).to(cos.dtype)
        sign = torch.arange(-1, 2, 2, device=x.device)[:, None]
        turned = pairs * cos[..., None, None, :] + pairs.flip(-2) * (sin[..., None, None, :] * sign)
        return turned.to(x.dtype).flatten(-2)

    def _width(self, head_dim: int) -> int:
        """How many elements of a head rotate."""
        width = int(head_dim * self.fraction)
        if width % 2 or not width:
            what = "head_dim" if self.fraction == 1 else f"head_dim × fraction ({head_dim} × {self.fraction})"
            raise ValueError(f"RoPE rotates pairs, so {what} must be even and positive, got {width}.")
        if self.scaling == "longrope" and not len(self.short_factor) == len(self.long_factor) == width // 2:
            raise ValueError(
                f"short_factor and long_factor need an entry for each of the {width // 2} rotated pairs, "
                f"got {len(self.short_factor)} and {len(self.long_factor)}."
            )
        return width

    def _kept(self, frequency: Tensor, index: Tensor, width: int) -> Tensor:
        """[pairs], from 0 for a wave that is stretched to 1 for one that is left alone."""
        if self.scaling == "llama3":
            turns = frequency * self.original_length / (2 * math.pi)
            return ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        first, last = (  # the pairs that make so many turns in the original context
            width / 2 * math.log(self.original_length / (2 * math.pi * beta)) / math.log(self.theta)
            for beta in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, width - 1)
        return 1 - ((index / 2 - first) / (last - first or 0.001)).clamp(0, 1)

    def _stretch(self, lengths: Tensor, index: Tensor, width: int) -> Tensor:
        """lengths [..., T, 1] -> what divides each frequency, [..., T, pairs]."""
        if self.scaling == "longrope":
            table = torch.tensor([self.short_factor, self.long_factor], dtype=index.dtype, device=index.device)
            return torch.where(lengths > self.original_length, table[1], table[0])
        excess = (lengths - self.original_length).clamp(min=0).to(index.dtype) / self.original_length
        return (1 + self.factor * excess) ** (index / max(width - 2, 1))

    def _amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        growth = math.log(max(self.factor, 1))
        if self.scaling == "longrope":
            return math.sqrt(1 + growth / math.log(self.original_length))
        return 1 + 0.1 * growth if self.scaling == "yarn" else 1.0
