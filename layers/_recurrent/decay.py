"""How fast each head forgets, and how much survives between the tokens of a chunk."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# Less than e⁻⁴⁰ is lost in rounding even in float64. It counts as 0, since subnormal numbers slow a CPU's products.
FORGOTTEN = -40.0


class Decays(NamedTuple):
    """For N chunks of C tokens and H heads. Nothing survives the start of a document."""

    sees: Tensor  # [N, C, C], whether the second token is the first, or before it in its document
    between: Tensor  # [N, H, C, C], from the second token to the first
    from_start: Tensor  # [N, H, C], from before the chunk to each token
    to_end: Tensor  # [N, H, C], from each token to the last

    @staticmethod
    def of(starts: Tensor, log_decay: Tensor) -> "Decays":
        """starts is [N, C], and log_decay [N, C, H] is at most 0."""
        document = starts.cumsum(1)
        sees = (document[:, :, None] == document[:, None]).tril()
        # A segmented cumulative sum, so that one document cannot change even the rounding of the next. It is written
        # as a small product, in float64, which neither autocast nor TF32 narrows.
        total = (log_decay.clamp(min=2 * FORGOTTEN).double().mT @ sees.double().mT).to(log_decay.dtype)
        return Decays(
            sees,
            _exp(total[..., None] - total[..., None, :], sees[:, None]),
            _exp(total, document[:, None] == 0),
            _exp(total[..., -1:] - total, sees[:, None, -1]),
        )


def _exp(x: Tensor, keep: Tensor) -> Tensor:
    # Masked before the exponential, whose overflow would make the gradient NaN.
    return x.masked_fill(~keep | (x < FORGOTTEN), -math.inf).exp()


def check_dt_range(dt_range: tuple[float, float]) -> None:
    if len(dt_range) != 2 or not 0 < dt_range[0] <= dt_range[1] < math.inf:
        raise ValueError(f"dt_range must be (low, high) with 0 < low <= high, got {dt_range!r}.")


@torch.no_grad()
def draw_rates(a_log: Tensor, dt_bias: Tensor, dt_range: tuple[float, float]) -> None:
    """Give the heads memories of many lengths: rates uniform in 1 to 16, and time steps log-uniform in `dt_range`."""
    a_log.uniform_(1, 16).log_()
    dt = torch.empty_like(dt_bias).uniform_(*map(math.log, dt_range)).exp()
    dt_bias.copy_(dt + (-(-dt).expm1()).log())  # the inverse of softplus
