"""Keep Python's garbage collector from pausing a run.

A full collection visits every object, and torch and a compiled step hold a million or more. `gc.freeze` hides those
from it while the run lasts. The collector stays on for all newer objects, such as a callback's.
"""

import gc
import math
import sys
import time

_SECONDS_BETWEEN_SWEEPS = 60  # so that many short runs neither pay for one each, nor put it off for ever


class Collector:
    _swept = -math.inf

    def __init__(self, compiles: int) -> None:
        self._compiles, self._stepped, self._evaluated = compiles, False, False
        self._witness: list[None] | None = None  # an object made just after this run's freeze

    def after_step(self, compiles: int) -> None:
        """The first step leaves many objects that last, and so does each that compiles."""
        if compiles > self._compiles or not self._stepped:
            self._freeze(sweep=compiles > self._compiles)
        self._compiles, self._stepped = compiles, True

    def after_evaluation(self) -> None:
        """In a resumed run, the first one compiles."""
        if not self._evaluated:
            self._freeze(sweep=False)
        self._evaluated = True

    def _freeze(self, sweep: bool) -> None:
        if not gc.isenabled():
            return
        self.close()
        if sweep or time.monotonic() - Collector._swept > _SECONDS_BETWEEN_SWEEPS:
            gc.collect()  # garbage would otherwise stay frozen until the end, with any tensors that it holds
            Collector._swept = time.monotonic()
        else:
            gc.collect(1)
        if not _is_frozen(sys.modules):  # else the program has frozen objects, and `unfreeze` would release those too
            gc.freeze()
            gc.collect()  # it finds nothing, but Python spaces full collections by how much the last one saw
            self._witness = []

    def close(self) -> None:
        if self._witness is not None and not _is_frozen(self._witness):  # likewise, if it has since
            gc.unfreeze()
        self._witness = None


def _is_frozen(obj: object) -> bool:
    return gc.get_freeze_count() > 0 and not any(x is obj for x in gc.get_objects())
