"""The end of a rank. One that has failed must not wait for the others, which may be waiting for it in a collective."""

import atexit
import faulthandler
import os
import sys
from contextlib import suppress

import torch.distributed as dist

_GRACE = 5  # seconds
_failed = _left = False


def note_failure() -> None:
    """For a program that reports an error itself, and then exits."""
    global _failed
    _failed = True


def leave() -> None:
    """At exit. A group closes only once its collectives have finished, which after a failure they never may."""
    global _left
    if not dist.is_initialized():
        return
    _left = True
    limited = _limit_the_exit()
    dist.destroy_process_group()
    if limited:
        faulthandler.cancel_dump_traceback_later()  # the program's own exit handlers take as long as they need


@atexit.register  # on import, so that it runs after those handlers
def _limit_the_exit() -> bool:
    # Python keeps an exception that nothing caught. At a prompt, that did not end the program.
    uncaught = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    if not (_left and (_failed or uncaught)):
        return False
    # A timer that needs no GIL, and outlives Python's threads. It exits with status 1.
    faulthandler.dump_traceback_later(_GRACE, exit=True, file=os.open(os.devnull, os.O_WRONLY))
    with suppress(OSError, ValueError):  # it is closed
        sys.stdout.flush()
    return True
