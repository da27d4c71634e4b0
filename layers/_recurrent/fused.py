"""Where the mixers' recurrences run on kernels, and how those take the place of `Recurrence.over`."""

import warnings
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._core.torch.dynamo import at_trace_time
from layers._recurrent import delta_chunks, ssd_chunks
from layers._recurrent.forks import forked_delta_rule, forked_ssd
from layers._recurrent.recurrence import Enter, WithKernels
from layers._recurrent.rules import recur
from layers._recurrent.sizes import LONGEST_KEY


@at_trace_time
def runs_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """The convolution's too. A plan of memory in 16 bits is one for a GPU."""
    recent = device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 8
    return (recent or device.type == "meta") and dtype in (torch.bfloat16, torch.float16)


@at_trace_time
def _has_kernels(device: torch.device, dtype: torch.dtype, fits: bool) -> bool:
    if fits and runs_kernels(device, dtype):
        return True
    if device.type != "cuda":
        return False
    warnings.warn(
        "A recurrent mixer runs on torch's operators here, which take more time and memory than its kernels. Those "
        f"need an NVIDIA GPU from Ampere on, products in bfloat16 or float16 (these are in {dtype}), and for DeltaNet "
        f"a key_dim of at most {LONGEST_KEY}.",
        stacklevel=1,
    )
    return False


def _delta_rule(starts: Tensor, inputs: Sequence[Tensor], enter: Enter) -> tuple[Tensor, Tensor] | None:
    """The state is [B, H, K, V] to the caller, and its transpose to the kernels."""
    q, k, v, beta, log_decay = inputs
    (rows, _, heads, values), keys = v.shape, k.shape[3]
    if not _has_kernels(v.device, v.dtype, bool(keys <= LONGEST_KEY)):
        return None
    if enter is None:
        enter = log_decay.new_zeros(()).expand(rows, heads, keys, values)
    if not isinstance(enter, Tensor):
        # All the tokens as one chunk. Their update is what they leave of a state of zeros. Their transition is what
        # they leave of the identity, if their values are zeros. One pass finds both, side by side.
        identity = F.pad(torch.eye(keys, dtype=log_decay.dtype, device=v.device), (0, 0, values, 0))
        (both,) = recur(
            True, False, starts, identity.expand(rows, heads, -1, -1), k, F.pad(v, (0, keys)), log_decay, beta
        )
        update, transition = both.mT[:, None].split([values, keys], -1)
        enter = enter(transition, update)
    final, y = recur(True, True, starts, enter.mT, k, v, log_decay, beta, q)
    return y, final.mT.contiguous()


def _ssd(starts: Tensor, inputs: Sequence[Tensor], enter: Enter) -> tuple[Tensor, Tensor] | None:
    c, b, x, log_decay = inputs
    if not _has_kernels(b.device, b.dtype, True):
        return None
    written = x.to(b.dtype)  # under autocast, x may be wider
    zeros = log_decay.new_zeros(()).expand(len(x), *x.shape[2:], b.shape[3])
    if enter is None:
        enter = zeros
    if not isinstance(enter, Tensor):  # all the tokens as one chunk
        (update,) = recur(False, False, starts, zeros, b, written, log_decay)
        transition = log_decay.sum(1).exp().masked_fill(starts.any(1, keepdim=True), 0)
        enter = enter(transition[:, None, :, None, None], update[:, None])
    final, y = recur(False, True, starts, enter, b, written, log_decay, c)
    return y.to(x.dtype), final


DELTA_RULE = WithKernels(delta_chunks.summarize, _delta_rule, forked_delta_rule)
SSD = WithKernels(ssd_chunks.summarize, _ssd, forked_ssd)
