"""SIGTERM, a scheduler's notice and Ctrl-C as a request to stop, which the loop grants between two steps."""

import ctypes
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, Self

# What a scheduler sends before a job's time is up. Windows has neither.
_NOTICES = tuple(getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name))
STOPPING = signal.SIGINT, signal.SIGTERM, *_NOTICES
# None for the default action. Unlike `signal.getsignal`, it sees a handler in C, such as that of `faulthandler`.
_handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, after the run has saved and said so."""


@contextmanager
def signals_blocked() -> Iterator[None]:
    """Block the signals that stop a run in this thread, and so in the processes that it starts.

    A terminal or a scheduler signals every process of a job, and a killed compiler would fail the step before the run
    can save. Our own handler still runs, through another thread or at the end of the block.
    """
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Signals:
    """Only the main thread can take signals. Elsewhere this does nothing."""

    def __init__(self, silent: bool) -> None:
        self.received = 0
        self._silent = silent
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # A program that handles a notice itself may mean something else by it.
            ours = [n for n in STOPPING if n not in _NOTICES or _handler_of(n) is None]
            self._before = {number: signal.signal(number, self._note) for number in ours}
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: Any) -> None:
        # Only a second Ctrl-C quits at once. Two SIGTERMs are normal: a scheduler and torchrun may each send one.
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.received and not self._silent:
            hint = "; Ctrl-C again quits without saving" * (number == signal.SIGINT)
            with suppress(OSError):  # not `print`, which this handler may have interrupted
                os.write(2, f"\n{signal.Signals(number).name}: saving after this step{hint}\n".encode())
        self.received = number

    def deliver(self, number: int) -> NoReturn:
        """End as the signal would have, so that no caller mistakes a stopped run for a finished one."""
        handler = self._before.get(number)
        if callable(handler) and handler is not signal.default_int_handler:
            handler(number, None)
        raise Interrupted if number == signal.SIGINT else SystemExit(128 + number)
