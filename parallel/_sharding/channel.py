"""Small messages between the hosts of a mesh, apart from the collectives of its steps."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from parallel._sharding.agreement import naming_lost_ranks
from parallel._sharding.mesh import Mesh


class Channel:
    """Every rank makes the same calls in the same order. Channels of different names may be used in different threads.

    They run on gloo, so they never wait for a GPU. Without real processes there is one rank.
    """

    def __init__(self, mesh: Mesh | None, name: str = "main") -> None:
        self.mesh, self.rank, self.size, self._group = mesh, 0, 1, None
        if mesh is not None and mesh._groups is not None and dist.get_backend(mesh._groups.process_group) != "fake":
            with naming_lost_ranks(mesh):
                self._group = _group(dist.group.WORLD, tuple(mesh._groups.members), name)
            self.rank, self.size = mesh.rank, mesh.size

    def exchange(self, value: Any) -> list[Any]:
        """Each rank's JSON value."""
        text = json.dumps(value).encode()
        if self._group is None:
            return [json.loads(text)]
        longest = torch.tensor(len(text))
        with naming_lost_ranks(self.mesh):
            dist.all_reduce(longest, dist.ReduceOp.MAX, self._group)
            own = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8)
            parts = [torch.empty_like(own) for _ in range(self.size)]
            dist.all_gather(parts, own, self._group)
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def largest(self, numbers: Sequence[int]) -> Callable[[], list[int]]:
        """Starts to find each number's maximum over the ranks, and returns at once. Call the result to read them."""
        if self._group is None:
            return lambda: list(numbers)
        x = torch.tensor(numbers)
        with naming_lost_ranks(self.mesh):
            work = dist.all_reduce(x, dist.ReduceOp.MAX, self._group, async_op=True)

        def read() -> list[int]:
            with naming_lost_ranks(self.mesh):
                work.wait()
            return x.tolist()

        return read


@functools.cache
def _group(world: Any, members: tuple[int, ...], name: str) -> Any:
    return dist.new_group(list(members), backend="gloo", use_local_synchronization=len(members) < world.size())
