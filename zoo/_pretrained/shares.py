"""Read only a rank's rows of a parameter, where the files hold it in the same order."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from zoo._pretrained.family import Link
from zoo._pretrained.tensors import Weight


@dataclass(frozen=True)
class _Part(Weight):
    """A stretch of another's first dimension."""

    whole: Weight
    skipped: int  # rows, as `Weight` counts them

    def rows(self, start: int, stop: int, device: torch.device) -> Tensor:
        return self.whole.rows(self.skipped + start, self.skipped + stop, device)


def can_read_in_part(link: Link, stored: list[Weight]) -> bool:
    return link.stacked or (link.only_renames and len(stored) == 1 and len(stored[0].shape) > 1)


def part_of(link: Link, stored: list[Weight], wanted: range) -> list[Weight]:
    """What stands for `stored` in reading those of the parameter's first dimension."""
    if link.stacked:
        return stored[wanted.start : wanted.stop]
    (whole,), (count, *rest) = stored, stored[0].shape
    size, skipped = whole.nbytes * len(wanted) // count, wanted.start * math.prod(rest[:-1])
    return [_Part(whole.name, (len(wanted), *rest), size, whole, skipped)]
