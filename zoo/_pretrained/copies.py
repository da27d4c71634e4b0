"""Each host may have its own copy of a checkpoint. If two differed, the ranks would splice a model from both."""

import hashlib
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import torch

from layers._core import some
from parallel import Mesh
from parallel._internal import Channel, Disagreement, arrive_together
from zoo._errors import warn
from zoo._pretrained.source import Source, find
from zoo._pretrained.tensors import CPU, Weight

_SAMPLES, _SAMPLE_BYTES = 8, 512  # of each file


def readers_of(name: str | os.PathLike[str], mesh: Mesh | None, call: str) -> Channel:
    """The mesh's ranks, or this one alone if they take turns."""
    if arrive_together(mesh, call):
        return Channel(mesh)
    warn(
        f"The ranks do not call {call} at the same time, so their copies of {name} are not compared. For that, "
        "call it on all of them at once, as after a barrier."
    )
    return Channel(None)


def agreed_revision(name: str | os.PathLike[str], revision: str | None, needed: str, channel: Channel) -> str | None:
    """One commit for all ranks, even if a branch has just moved or a host has only its cache. A folder has none."""
    if channel.size == 1:
        return revision
    from_hub = from_cache = None
    with channel.patiently():
        if not (re.fullmatch("[0-9a-f]{40}", revision or "") or os.path.isdir(os.path.expanduser(name))):
            source = find(name, revision, needed)
            from_hub, from_cache = source.commit, source.folder.name
    told, cached = zip(*channel.exchange([from_hub, from_cache]), strict=True)
    return next(filter(None, told + cached)) if from_cache else revision


def check_same_weights(source: Source, weights: Iterable[Weight], channel: Channel) -> None:
    """Raise on every rank unless all have these values. The ranks that read the same copy share the work."""
    if channel.size == 1:
        return
    copies = channel.exchange(_which_copy(source))
    if len(set(copies)) == 1:
        return
    readers = [rank for rank, copy in enumerate(copies) if copy == copies[channel.rank]]
    with channel.patiently():
        own = {x.name: _checksum(x) for x in list(weights)[readers.index(channel.rank) :: len(readers)]}
    sums: dict[str, dict[str, int]] = {copy: {} for copy in copies}
    for copy, each in zip(copies, channel.exchange(own), strict=True):
        sums[copy] |= each
    first = sums[copies[0]]
    for copy, other in sums.items():
        if names := sorted(name for name in first | other if first.get(name) != other.get(name)):
            raise Disagreement(
                f"{source.name} holds other weights for rank {copies.index(copy)} than for rank 0: {some(names)}. "
                "Copy the same checkpoint to every host."
            )


def _which_copy(source: Source) -> str:
    if source.commit:
        return source.commit
    files = [_which_file(path) for path in sorted(source.folder.glob("*.safetensors")) if path.exists()]
    return hashlib.sha256(repr(files).encode()).hexdigest()


def _which_file(path: Path) -> tuple[int, ...]:
    """The same on every host that mounts this file. A copy has another inode and another time of its last change.

    Hosts that are set up alike might agree in those by chance, so a little of the contents counts too.
    """
    status, crc = path.stat(), 0
    with path.open("rb", buffering=0) as file:
        for n in range(1, _SAMPLES + 1):
            file.seek(max(0, status.st_size * n // _SAMPLES - _SAMPLE_BYTES))
            crc = zlib.crc32(file.read(_SAMPLE_BYTES), crc)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, crc


def _checksum(weight: Weight) -> int:
    crc = zlib.crc32(repr(weight.shape).encode())
    for start, stop in weight.ranges():
        crc = zlib.crc32(weight.rows(start, stop, CPU).contiguous().view(torch.uint8).numpy().data, crc)
    return crc
