"""Which prompts share a pass through the model. `lengths` are by row, and a row longer than a `chunk` is alone."""

from collections.abc import Iterator

import torch

_FREE_PADDING = {"cuda": 1024, "cpu": 32}  # tokens that take about as long as one more pass through the model


def packs(lengths: dict[int, int], chunk: int) -> list[list[int]]:
    """Rows that fit a chunk end to end: the longest first, each into the first pack that has room."""
    groups: list[list[int]] = []
    room: list[int] = []
    for row in sorted(lengths, key=lambda row: -lengths[row]):
        place = next((n for n, left in enumerate(room) if left >= lengths[row]), len(room))
        if place == len(room):
            groups.append([])
            room.append(chunk)
        groups[place].append(row)
        room[place] -= lengths[row]
    return groups


def padded_groups(lengths: dict[int, int], chunk: int, device: torch.device) -> Iterator[list[int]]:
    """Rows of about one length, which fill a chunk with little padding."""
    group: list[int] = []
    padding = 0
    for row in sorted(lengths, key=lambda row: -lengths[row]):
        longest = lengths[group[0] if group else row]
        size, padding = (len(group) + 1) * longest, padding + longest - lengths[row]
        if group and (size > chunk or padding > size // 8 + _FREE_PADDING[device.type]):
            yield group
            group, padding = [], 0
        group.append(row)
    yield group
