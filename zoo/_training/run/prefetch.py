"""Prefetch the batches of a run."""

import itertools
import zlib
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layers._core import tree_leaves, tree_map_only
from zoo._data.pack.base import Batches
from zoo._training.checkpoint.manifest import checksum

_AHEAD = 4
_END = object()


class Prefetcher:
    """A thread makes the next few batches of `zoo.batches`.

    Any other iterable is read in the caller's thread while the device is busy with a step, and never beyond `last`:
    it may be an iterator that the caller goes on to use. Its first `skip` batches are passed over.
    """

    def __init__(self, batches: Iterable[Any], done: int, last: int | None, skip: int, place: Any) -> None:
        self._batches, self._done, self._last = batches, done, last
        self._thread: ThreadPoolExecutor | None = None
        self._ahead: deque[Future[Any]] = deque()
        self.versions = list(batches._versions) if isinstance(batches, Batches) else []
        if isinstance(batches, Batches):
            self._source, self._thread = batches._from(done, place), ThreadPoolExecutor(1, "zoo-batches")
        else:
            self._source = itertools.islice(batches, skip, None if last is None else skip + max(last - done, 0))

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(wait=False, cancel_futures=True)

    @property
    def error(self) -> BaseException | None:
        """Why a batch that is needed cannot be made."""
        return self.error_within(1)

    def error_within(self, count: int) -> BaseException | None:
        """The same for any of the next `count`."""
        count = count if self._last is None else min(count, self._last - self._done)
        return next((error for n in range(count) if (error := self._next(n).exception())), None)

    @property
    def ended(self) -> bool:
        reached_last = self._last is not None and self._done >= self._last
        return reached_last or self.error is not None or self._next().result() is _END

    def take(self) -> Any:
        batch = self._next().result()
        self._ahead.popleft()
        self._done += 1
        return batch

    def next_checksums(self) -> list[int] | None:
        """What a resumed run's first batch must match; None if there is no next batch."""
        if self._next().exception() or (batch := self._next().result()) is _END:
            return None
        leaves = tree_leaves(batch)
        if tensors := [x for x in leaves if isinstance(x, Tensor)]:
            return sorted(checksum(x.detach().cpu()) for x in tensors)
        # A step of the user's own may take arrays, texts or numbers. Other objects have no bytes that stay the same.
        arrays = (np.asarray(x) for x in leaves if isinstance(x, np.ndarray | str | bytes | int | float))
        return sorted(zlib.crc32(x.tobytes()) for x in arrays if not x.dtype.hasobject)

    def position(self) -> dict[str, Any]:
        """What a checkpoint stores about the data."""
        place = None
        if isinstance(self._batches, Batches) and self._thread:
            place = self._thread.submit(self._batches._place, self._done).result()  # the batches are not thread-safe
        return {"place": place, "next_batch": self.next_checksums(), "versions": self.versions}

    def _next(self, later: int = 0) -> Future[Any]:
        if self._thread:
            wanted = _AHEAD if self._last is None else max(min(_AHEAD, self._last - self._done + 1), 1)
            while len(self._ahead) < wanted:
                self._ahead.append(self._thread.submit(next, self._source, _END))
        while len(self._ahead) <= later:
            future: Future[Any] = Future()
            self._ahead.append(future)
            try:
                future.set_result(next(self._source, _END))
            except Exception as error:
                future.set_exception(error)
        return self._ahead[later]


def to_device(batch: Any, device: torch.device) -> Any:
    """Through pinned memory, as a copy from pageable memory would wait for all the GPU's queued work."""
    if device.type != "cuda":
        return batch
    return tree_map_only(Tensor, lambda x: x.pin_memory().to(device, non_blocking=True) if x.is_cpu else x, batch)
