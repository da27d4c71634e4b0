"""Small messages between the hosts of a mesh, apart from the collectives of its steps."""

import contextlib
import datetime
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

from parallel._sharding.agreement import Disagreement, naming_lost_ranks
from parallel._sharding.mesh import Mesh
from parallel._torch.groups import set_timeout, timeout_of

_BEAT = 1.0  # the most seconds between two heartbeats
_SECONDS_TO_ARRIVE = 10
_GROUPS: dict[Any, Any] = {}


class Channel:
    """Every rank makes the same calls in the same order. Channels of different names may be used in different threads.

    They run on gloo, so they never wait for a GPU. They have the mesh's timeout. Without real processes there is one
    rank.
    """

    def __init__(self, mesh: Mesh | None, name: str = "main") -> None:
        self.mesh, self.rank, self.size, self._group = mesh, 0, 1, None
        if mesh is not None and mesh._groups is not None and dist.get_backend(mesh._groups.process_group) != "fake":
            with naming_lost_ranks(mesh):
                self._group = _group(mesh._groups.members, name, timeout_of(mesh._groups.process_group))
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

    @contextlib.contextmanager
    def patiently(self) -> Iterator[None]:
        """For work that may take one rank far longer than the others. All leave the block together, however late.

        A thread trades heartbeats meanwhile, so the timeout still ends the wait for a rank that is dead or cut off.
        The block must not use this channel. If it raises on one rank, it raises on all.
        """
        if self._group is None:
            yield
            return
        ended, failed, outcome = threading.Event(), threading.Event(), Future[int]()
        thread = threading.Thread(target=self._beat, args=(ended, failed, outcome), name="heartbeat", daemon=True)
        thread.start()
        try:
            yield
        except BaseException:
            failed.set()
            ended.set()
            thread.join(3 * _BEAT)  # time for the others to hear of it
            raise
        ended.set()
        thread.join()
        if (culprit := outcome.result()) >= 0:
            raise Disagreement(f"Rank {culprit} has failed. Its own output says why.")

    def _beat(self, ended: threading.Event, failed: threading.Event, outcome: Future[int]) -> None:
        """Until no rank is busy or one has failed. The outcome is that rank, or -1."""
        try:
            busy, culprit, pause = 1, -1, min(_BEAT, timeout_of(self._group).total_seconds() / 4)
            while busy and culprit < 0:
                working = not ended.wait(pause)
                busy, culprit = self.largest([int(working), self.rank if failed.is_set() else -1])()
            outcome.set_result(culprit)
        except Exception as error:
            outcome.set_exception(error)


def arrive_together(mesh: Mesh | None, call: str) -> bool:
    """Whether all ranks are at this `call` within seconds, and so may communicate in it. All get the same answer.

    Programs often let rank 0 go first, and hold the others at a barrier. A collective would hang there, so this goes
    through the store. After one False, the ranks' counts of the call may differ, and it stays False.
    """
    if mesh is None or mesh._groups is None or dist.get_backend(mesh._groups.process_group) == "fake":
        return True
    with naming_lost_ranks(mesh):
        store = dist.PrefixStore(f"funczoo/{call}", mesh._groups.process_group.get_group_store())
        answer = f"answer/{store.add(f'calls/{mesh.rank}', 1)}"
        deadline = time.monotonic() + _SECONDS_TO_ARRIVE * (not store.check(["apart"]))
        everyone = store.add(f"{answer}/arrived", 1) == mesh.size
        while not (everyone or store.check([answer])) and time.monotonic() < deadline:
            time.sleep(0.01)
        if not (together := store.compare_set(answer, "", str(everyone)) == b"True"):  # the first to answer decides
            store.set("apart", "")
    return together


def _group(members: Sequence[int], name: str, timeout: datetime.timedelta) -> Any:
    key = dist.group.WORLD, tuple(members), name
    if key not in _GROUPS:
        partial = len(members) < dist.get_world_size()
        _GROUPS[key] = dist.new_group(list(members), timeout, "gloo", use_local_synchronization=partial)
    set_timeout(_GROUPS[key], timeout)
    return _GROUPS[key]
