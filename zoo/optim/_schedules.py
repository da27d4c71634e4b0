"""Learning rates as functions of the step count."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from zoo._errors import InputError
from zoo.optim._base import check_range

Schedule = Callable[[Tensor], Tensor]
LearningRate = float | Tensor | Schedule


def warmup_cosine(peak: float, warmup_steps: int, total_steps: int, *, end: float = 0.0) -> Schedule:
    """Rise in a line to `peak` at step `warmup_steps`, fall along a cosine to `end` at `total_steps`, and stay there.

    Steps count from 0. Step 0 has the rate `peak / (warmup_steps + 1)`, so that no batch is wasted.

    >>> warmup_cosine(1.0, warmup_steps=1, total_steps=3, end=0.1)(torch.arange(5))
    tensor([0.5000, 1.0000, 0.5500, 0.1000, 0.1000])
    """
    for name, value in dict(peak=peak, warmup_steps=warmup_steps, total_steps=total_steps, end=end).items():
        check_range(name, value)
    if warmup_steps > total_steps:
        raise InputError(
            f"warmup_steps ({warmup_steps}) must not exceed total_steps ({total_steps}), which counts them."
        )
    falling_steps = max(total_steps - warmup_steps, 1)

    def schedule(step: Tensor) -> Tensor:
        step = torch.as_tensor(step)
        rising = (step + 1).float() * (peak / (warmup_steps + 1))
        left = (warmup_steps + falling_steps - step).clamp_min(0).float()
        # sin² is (1 + cos) / 2 without its cancellation in the last steps.
        falling = end + (peak - end) * torch.sin(left * (math.pi / 2 / falling_steps)).square()
        return torch.where(step < warmup_steps, rising, falling)

    return schedule


def warmup_stable_decay(
    peak: float, warmup_steps: int, total_steps: int, *, cooldown_steps: int, end: float = 0.0
) -> Schedule:
    """Warm up as `warmup_cosine` does, stay at `peak`, and fall in a line to `end` over the last `cooldown_steps`.

    Until the cooldown the rate does not depend on `total_steps`, so a run can be lengthened without a jump.

    >>> warmup_stable_decay(1.0, warmup_steps=1, total_steps=5, cooldown_steps=2)(torch.arange(6))
    tensor([0.5000, 1.0000, 1.0000, 1.0000, 0.5000, 0.0000])
    """
    counts = dict(warmup_steps=warmup_steps, total_steps=total_steps, cooldown_steps=cooldown_steps)
    for name, value in (counts | dict(peak=peak, end=end)).items():
        check_range(name, value)
    if warmup_steps + cooldown_steps > total_steps:
        raise InputError(
            f"warmup_steps ({warmup_steps}) and cooldown_steps ({cooldown_steps}) together must not exceed total_steps "
            f"({total_steps}), which counts them."
        )

    def schedule(step: Tensor) -> Tensor:
        step = torch.as_tensor(step)
        rising = (step + 1).float() * (peak / (warmup_steps + 1))
        left = (total_steps - step).clamp_min(0).float()
        falling = end + left * ((peak - end) / (cooldown_steps or 1))
        return torch.where(step < warmup_steps, rising, torch.where(left >= max(cooldown_steps, 1), peak, falling))

    return schedule


def check_rate(lr: LearningRate) -> None:
    if not callable(lr) and not isinstance(lr, Tensor):
        check_range("lr", lr)


def rate_at(lr: LearningRate, step: Tensor, dtype: torch.dtype) -> Tensor:
    """The learning rate [] at step []."""
    rate = lr(step) if callable(lr) else lr
    if not isinstance(rate, Tensor):
        return torch.full((), rate, dtype=dtype, device=step.device)
    if rate.ndim:
        raise InputError(f"A learning rate is one number, got shape {list(rate.shape)}. Use vmap to try several.")
    return rate.to(step.device, dtype)
