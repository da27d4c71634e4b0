"""Seeds from seeds, and distributions from Philox's words."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from layers._core.dtypes import at_least_float32
from layers._random.ops import philox

Seed = Tensor | int
Shape = Sequence[int] | int

_DRAWS, _FOLDS, _SPLITS = range(3)  # streams, so that no new seed shares bits with another or with a draw


def fold_in(seed: Seed, n: Tensor | int) -> Tensor:
    """A new seed for each whole number `n`, such as a step or a layer. Tensors broadcast.

    >>> random.fold_in(0, torch.arange(3)).unique().shape
    torch.Size([3])
    """
    device = next((x.device for x in (seed, n) if isinstance(x, Tensor) and x.dim()), None)
    seed = as_seed(seed, device or (n.device if isinstance(n, Tensor) and not isinstance(seed, Tensor) else None))
    narrow = isinstance(n, Tensor) and n.dtype in (torch.int32, torch.int16, torch.int8, torch.uint8)
    return _joined(philox(seed, as_seed(n.long() if narrow else n, seed.device, "n"), _FOLDS, 2))  # type: ignore[union-attr]


def split(seed: Seed, n: int = 2) -> Tensor:
    """New seeds [n].

    >>> first, second = random.split(0)
    >>> bool(first == second)
    False
    """
    return _joined(_words(seed, _SPLITS, (*_sizes(n), 2)))


def uniform(seed: Seed, shape: Shape = (), *, dtype: torch.dtype = torch.float32) -> Tensor:
    """Uniform in [0, 1), on the seed's device, with as many of 32 random bits as `dtype` holds.

    >>> random.uniform(0, 3)
    tensor([0.3990, 0.8805, 0.7357])
    """
    bits = min(1 - round(math.log2(torch.finfo(_floating(dtype)).eps)), 32)
    whole = _unsigned(_words(seed, _DRAWS, _sizes(shape))) >> 32 - bits
    return (whole.to(at_least_float32(dtype)) / 2**bits).to(dtype)


def normal(seed: Seed, shape: Shape = (), *, dtype: torch.dtype = torch.float32) -> Tensor:
    """Standard normal, on the seed's device, by the Box–Muller transform. Devices may round it differently.

    >>> random.normal(torch.tensor([0, 1]), (3, 4)).shape
    torch.Size([2, 3, 4])
    """
    sizes = _sizes(shape)
    return _box_muller(_words(seed, _DRAWS, ((math.prod(sizes) + 1) // 2, 2)), sizes, _floating(dtype))


def normal_rows(seed: Tensor, first_row: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The rows from `first_row` on, which have this shape, of a larger normal tensor. A rank draws only its own."""
    counters = -(-math.prod(shape[1:]) // 4)  # of one row
    first = (torch.arange(shape[0], device=seed.device) + first_row) * counters
    return _box_muller(philox(seed, first, _DRAWS, 4 * counters).unflatten(-1, (-1, 2)), tuple(shape[1:]), dtype)


def _box_muller(words: Tensor, sizes: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """[..., pairs, 2] -> [..., *sizes]."""
    wide = at_least_float32(dtype)
    # Floats are dense near 0, where the tail comes from, so it reaches 6.7 in float32 too.
    radius = (-2 * ((_unsigned(words[..., :1]).to(wide) + 0.5) / 2**32).log()).sqrt()
    to_sine = torch.arange(2, dtype=wide, device=words.device) * (math.pi / 2)
    both = radius * (words[..., 1:].to(wide) * (math.tau / 2**32) - to_sine).cos()
    return both.flatten(-2)[..., : math.prod(sizes)].reshape((*words.shape[:-2], *sizes)).to(dtype)


def bernoulli(seed: Seed, p: Tensor | float, shape: Shape | None = None) -> Tensor:
    """True with probability `p`, which may be a tensor that broadcasts to `shape`, and is its default.

    >>> random.bernoulli(0, 0.5, 3)
    tensor([ True, False, False])
    """
    if not isinstance(p, Tensor):
        if not 0 <= p <= 1:
            raise ValueError(f"p is a probability, so it must be from 0 to 1, got {p!r}.")
        return _words(seed, _DRAWS, _sizes(() if shape is None else shape), round(p * 2**32))
    sizes = _sizes(p.shape if shape is None else shape)
    return _unsigned(_words(as_seed(seed, p.device), _DRAWS, sizes)) < (p.expand(sizes).double() * 2**32).round()


def as_seed(seed: Seed, device: torch.device | None = None, name: str = "seed") -> Tensor:
    if isinstance(seed, Tensor) and seed.dtype == torch.int64:
        return seed if device is None else seed.to(device)
    if isinstance(seed, int) and not isinstance(seed, bool) and -(2**63) <= seed < 2**63:
        return torch.full((), seed, dtype=torch.int64, device=device)
    got = seed.dtype if isinstance(seed, Tensor) else repr(seed)
    raise TypeError(f"{name} must be an int64 tensor or a whole number that fits one, got {got}.")


def _words(seed: Seed, stream: int, sizes: tuple[int, ...], below: int | None = None) -> Tensor:
    """[*seed's shape, *sizes]."""
    seed = as_seed(seed)
    return philox(seed, torch.zeros_like(seed), stream, math.prod(sizes), below).reshape((*seed.shape, *sizes))


def _unsigned(words: Tensor) -> Tensor:
    return words.long() & 0xFFFFFFFF


def _joined(words: Tensor) -> Tensor:
    """[..., 2] -> [...] in int64."""
    return words[..., 1].long() * 2**32 + _unsigned(words[..., 0])


def _sizes(shape: Shape) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not all(isinstance(n, int | torch.SymInt) and n >= 0 for n in sizes):
        raise ValueError(f"Sizes are whole numbers, 0 or more, got {shape!r}.")
    return sizes


def _floating(dtype: torch.dtype) -> torch.dtype:
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TypeError(f"dtype must be one of torch's floating types, got {dtype!r}.")
    return dtype
