"""Notice that a run has diverged. Each check gives a message or None, the same on all ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from layers._core import nf4, some
from parallel._internal import Channel, to_local
from zoo._training.step.state import TrainState

ADVICE = "Lower the learning rate, or look at the data."


def not_finite(params: Mapping[str, Tensor], channel: Channel) -> list[str]:
    """The names of those that hold an infinity or a NaN on any rank, or values whose squares overflow.

    The latter make the next norm layer output zeros, so the loss is finite although the model is useless.
    """
    local = (nf4.scales_of(x) if nf4.is_packed(x) else x for x in to_local(list(params.values()))[0])
    shares = zip(params, local, strict=True)
    own = [name for name, x in shares if not torch.linalg.vector_norm(x if x.is_complex() else x.float()).isfinite()]
    return sorted({name for names in channel.exchange(own) for name in names})


class DivergenceCheck:
    def __init__(self, state: TrainState, channel: Channel, max_skips: int) -> None:
        self._channel, self._max_skips = channel, max_skips
        self._exempt = not_finite(state.params, channel)  # a module may mask with a weight of -inf
        self._step = self.skips = 0  # the latest step, and how many in a row up to it were skipped

    def check_step(self, line: Mapping[str, Any]) -> str | None:
        self._step, self.skips = line["step"], self.skips + 1 if line.get("skipped") else 0
        if self.skips < self._max_skips:
            return None
        return (
            f"The loss or the gradient was not finite in {self.skips} step{'s' * (self.skips > 1)} in a row, up to "
            f"step {self._step}. Lower the learning rate, look at the data, or allow more with --max-skips "
            "(max_skips=)."
        )

    def check_weights(self, state: TrainState) -> str | None:
        """Before they are saved or returned. A finite gradient can still make an update overflow."""
        found = [name for name in not_finite(state.params, self._channel) if name not in self._exempt]
        if not found:
            return None
        return f"After step {int(state.step)}, the norm of some weights is not finite: {some(found)}. {ADVICE}"

    def check_progress(self) -> str | None:
        if not 0 < self.skips == self._step:
            return None
        return "The run never took a step: the loss or the gradient was not finite in any. Check the model and data."
