"""A process group with no other processes, for tracing what one rank of a mesh would do."""

import contextlib
from collections.abc import Iterator

import torch.distributed as dist


@contextlib.contextmanager
def fake_process_group(rank: int, size: int) -> Iterator[None]:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def repeated(group: str, times: float) -> str:
    """For a trace that never runs: a name for the group under which each collective stands for `times` as many."""
    return f"{group}*{times}"


def repeats_of(name: str) -> tuple[str, float]:
    """The inverse of `repeated`."""
    group, _, times = name.partition("*")
    return group, float(times or 1)
