"""`attention`: its checks and score options, which the sharded forms share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._attention import flash, rules
from layers._attention.block import Queries
from layers._attention.scores import Dense, widest_on_gpu
from layers._core.dtypes import at_least_float32
from layers._core.regions import keep
from layers._core.softcap import check_softcap
from layers._core.torch.dynamo import in_graph
from layers._kernels.hopper import fits_gluon, runs_gluon
from layers._masks.mask import Mask, Node, node_of
from layers._masks.record import record_score
from layers._masks.resolve import Grid

# (q [B, T, H, D], k, v, slopes [B, H] or None, scale, softcap) -> (out [B, T, H, D], lse [B, H, T])
Core = Callable[[Tensor, Tensor, Tensor, Tensor | None, float, float | None], tuple[Tensor, Tensor]]


class Options(NamedTuple):
    scale: float | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    alibi: Tensor | bool | None = None
    return_lse: bool = False
    score_mod: Any = None  # a function, or what `recorded` made of it

    def recorded(self, q: Tensor) -> "Options":
        """With the score_mod as a program and its tensors, which can enter Dynamo's graph and `shard_map`."""
        if self.score_mod is None or isinstance(self.score_mod, tuple) or not hasattr(q, "dtype"):
            return self
        scale, softcap, sinks, alibi, return_lse, f = self
        return Options(scale, softcap, sinks, alibi, return_lse, record_score(f, at_least_float32(q.dtype)))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi: Tensor | bool | None = None,
    return_lse: bool = False,
    score_mod: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor] | None = None,
) -> Any:
    """Softmax attention in linear memory: q [..., T, heads, d], k and v [..., S, kv_heads, d] -> [..., T, heads, d].

    v may have a d of its own, which the result then has.
    A score is `softcap * tanh(scale * q.k / softcap) - slope * distance`. A query that sees no key gives zeros.

    Args:
        mask: which keys each query sees; None for all.
        scale: 1 / sqrt(d) by default.
        sinks: [heads], the score of one more key, whose value is zero.
        alibi: slopes [heads], or True for those of the ALiBi paper.
        return_lse: also return the scores' log-sum-exp [..., T, heads], in at least float32; -inf for no key.
        score_mod: FlexAttention's `f(score, b, h, q_idx, kv_idx)`, applied to that score. Tensors that it closes over
            get gradients.

    >>> import layers
    >>> q, kv = torch.randn(2, 10, 8, 16), torch.randn(2, 10, 2, 16)
    >>> attention(q, kv, kv, layers.causal()).shape
    torch.Size([2, 10, 8, 16])
    """
    options = Options(scale, softcap, sinks, alibi, return_lse, score_mod).recorded(q)
    return _attention(q, k, v, node_of(mask), tuple(options))


@in_graph
def _attention(q: Tensor, k: Tensor, v: Tensor, node: Node, options: tuple[Any, ...]) -> Any:
    check_inputs(q, k, v)
    grid = Grid.whole(tuple(q.shape[:-3]), q.shape[-3], k.shape[-3], q.device)._replace(heads=q.shape[-2])

    def core(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, scale: float, softcap: float | None) -> Any:
        queries = Queries.resolve(node, grid, scale, softcap, slopes is not None)
        queries, learned = queries.modified(Options(*options).score_mod, grid, slopes)
        dense = None
        if queries.form == "full" or (queries.form == "causal" and grid.queries in (1, grid.keys)):
            dense = Dense(0, grid.keys, queries.form == "causal" and grid.queries > 1)
        dense = dense if worth_asking(queries, q) else None
        block = queries.against(queries.lo, queries.hi, torch.arange(grid.keys, device=q.device), dense)
        return rules.forward(q, k, v, learned, block)

    return with_options(core, q, k, v, Options(*options), modifies=True)


def worth_asking(queries: Queries, q: Tensor) -> bool:
    """Whether to find out if a block is dense. Flags make the host wait, and serve only other libraries' kernels."""
    return not queries.flags or gains_from_hints(q)


def gains_from_hints(q: Tensor) -> bool:
    """On Hopper our kernels keep up with cuDNN for the heads that Gluon takes, and it takes none above 128."""
    return not runs_gluon(q) or (q.shape[3] <= 128 and not fits_gluon(q.shape[3], q.shape[3])) or flash.is_wanted(q)


def with_options(core: Core, q: Tensor, k: Tensor, v: Tensor, options: Options, modifies: bool = False) -> Any:
    """Run `core` on flattened rows, and apply what is the same however the keys are reached.

    `modifies` says that `core` applies the score_mod.
    """
    scale, softcap, sinks, alibi, return_lse, score_mod = options
    if score_mod is not None and not modifies:
        raise NotImplementedError("Attention to a cache that is split over ranks takes no score_mod.")
    *batch, length, heads, size = q.shape
    rows, dtype = math.prod(batch), at_least_float32(q.dtype)
    if isinstance(scale, Tensor):
        raise TypeError("scale is a Python number. For a learned scale, multiply q by it.")
    check_softcap(softcap)
    slopes = None
    if alibi is not None and alibi is not False:
        slopes = _alibi_slopes(heads, dtype, q.device) if alibi is True else _per_head(alibi, "alibi", q)
        slopes = slopes.expand(rows, heads)
    q, k, v = (x.reshape(rows, *x.shape[-3:]) for x in (q, k, v))
    out, lse = core(q, k, v, slopes, float(size**-0.5 if scale is None else scale), softcap and float(softcap))
    keep("none", q, k, v)
    keep("keep_attention", out, lse)
    lse = lse.mT
    if sinks is not None:
        sinks = _per_head(sinks, "sinks", q)
        top = torch.maximum(lse, sinks).detach()
        finite = top.clamp(min=torch.finfo(dtype).min)
        keys = (lse - finite).exp()
        total = (keys + (sinks - finite).exp()).clamp(min=0.5)  # at least 1, unless there is neither key nor sink
        out, lse = (out * (keys / total)[..., None]).to(out.dtype), top + total.log()
    out = out.reshape(*batch, length, heads, v.shape[-1])
    return (out, lse.reshape(*batch, length, heads)) if return_lse else out


def _per_head(x: Any, name: str, q: Tensor) -> Tensor:
    heads = q.shape[-2]
    if not isinstance(x, Tensor) or x.shape != (heads,):
        got = f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else repr(x)
        raise ValueError(f"{name} must be a tensor with one value for each query head, shape ({heads},), got {got}.")
    return x.to(q.device, at_least_float32(q.dtype))


def _alibi_slopes(heads: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A geometric series for the largest power of two of heads; the rest fall halfway between its terms."""
    base = 1 << (int(heads).bit_length() - 1)
    head = torch.arange(heads, dtype=dtype, device=device)
    return torch.exp2(-8 / base * torch.where(head < base, head + 1, head - base + 0.5))


def check_inputs(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not all(isinstance(x, Tensor) for x in (q, k, v)):
        raise TypeError(f"q, k and v must be tensors, got {', '.join(type(x).__name__ for x in (q, k, v))}.")
    rule = None
    if min(q.dim(), k.dim()) < 3 or q.shape[:-3] != k.shape[:-3] or q.shape[-1] != k.shape[-1]:
        rule = "q must be [..., T, heads, d] and k [..., S, kv_heads, d], with the same ... and d"
    elif k.shape[:-1] != v.shape[:-1]:
        rule = "Attention needs k and v both [..., S, kv_heads, d], alike in all but d"
    elif 0 in q.shape or 0 in k.shape or 0 in v.shape:
        rule = "No dimension may be empty"
    elif q.shape[-2] % k.shape[-2]:
        rule = f"heads ({q.shape[-2]}) must be a multiple of kv_heads ({k.shape[-2]}); the layout is [..., T, heads, d]"
    elif not q.device == k.device == v.device:
        rule = "q, k and v must be on one device"
    elif not q.dtype == k.dtype == v.dtype:
        rule = "q, k and v must have one dtype"
    elif q.dtype not in (torch.float32, torch.bfloat16, torch.float16, *([] if q.is_cuda else [torch.float64])):
        rule = "The dtype must be float32, bfloat16 or float16, or float64 on a CPU"
    elif q.is_cuda and max(q.shape[-1], v.shape[-1]) > widest_on_gpu(q.dtype):
        rule = "On a GPU, d is at most 512 in bfloat16 or float16, and 256 in float32"
    if rule:
        got = ", ".join(f"{n} {tuple(x.shape)} {x.dtype} on {x.device}" for n, x in zip("qkv", (q, k, v), strict=True))
        raise ValueError(f"{rule}. Got {got}.")
