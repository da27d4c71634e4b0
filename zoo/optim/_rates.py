"""The learning rates that an optimizer is about to use, for a run's metrics."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Update = TypeVar("Update", bound=Callable[..., Any])
# Each learning rate as it was given (a number, a tensor or a schedule), with the step count [] that it is read at.
Rates = list[tuple[Any, Tensor]]


def with_rates(update: Update, rates: Callable[[Any], Rates]) -> Update:
    """`rates(state)` is kept on the function, since an `Optimizer` must stay a pair."""
    vars(update)["_rates"] = rates
    return update


def rates_of(optimizer: Any, state: Any) -> Rates:
    """Empty for an optimizer of the user's own, even one that copies the attributes of ours."""
    update = optimizer.update
    return update._rates(state) if hasattr(update, "_rates") and not hasattr(update, "__wrapped__") else []


def learning_rates(optimizer: Any, state: Any) -> dict[str, Tensor]:
    """The next update's as "lr", and any others as "lr_2" and so on. They stay on their device, so nothing waits."""
    found: dict[Any, Tensor] = {}
    for lr, step in rates_of(optimizer, state):
        if (key := lr if isinstance(lr, int | float) else (id(lr),)) not in found:
            rate = lr(step) if callable(lr) else lr
            found[key] = rate.detach().clone() if isinstance(rate, Tensor) else torch.tensor(rate, dtype=torch.float64)
    return {f"lr_{n}" if n > 1 else "lr": rate for n, rate in enumerate(found.values(), 1)}
