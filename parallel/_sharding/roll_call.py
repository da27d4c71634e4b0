"""Whether the tasks of srun are one run. It also starts sweeps, whose tasks need not start together, or at all.

Each task tells task 0 its settings, and task 0 alone decides, so that all get the same answer. This uses plain sockets:
a client of torch's store can wait for ever on a port that belongs to another program.
"""

import hashlib
import json
import socket
import sys
import threading
import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from parallel._sharding.launch import may_run_alone, srun_meeting, world_size

_SECONDS = 60  # for the tasks to arrive
_QUIET = 5  # seconds of waiting that go unsaid
_REPLY = 5  # seconds for a message from a task that is there
_LONGEST = 1 << 16  # bytes of a message
_TOGETHER = ""  # any other verdict is the reason to run alone


def ranks_by_default(settings: Mapping[str, Any], timeout: float | None = None) -> int:
    """Of a command that is given no mesh: all of torchrun's, and all of srun's if they have the same settings."""
    if (size := world_size()) == 1 or not may_run_alone():
        return size
    task, host, port, step = srun_meeting()
    hashes = {name: hashlib.sha256(ascii(x).encode()).hexdigest()[:16] for name, x in settings.items()}
    greeting, seconds = f"funczoo {step}", min(timeout or _SECONDS, threading.TIMEOUT_MAX / 4)
    text = f"Task {task} waits up to {seconds:g} s to learn if srun's {size} tasks are one run. --mesh says so at once."
    (notice := threading.Timer(_QUIET, print, [text], {"file": sys.stderr, "flush": True})).start()
    try:
        if task:
            verdict = _answer(host, port, greeting, [task, hashes], seconds)
        else:
            verdict = _call(port, greeting, hashes, size, seconds)
    finally:
        notice.cancel()
    if verdict == _TOGETHER:
        return size
    warnings.warn(
        f"srun has started {size} tasks, and each runs alone, since {verdict}. --mesh data={size} makes them one run. "
        "With --mesh data=1 they run alone at once, and without this warning.",
        stacklevel=2,
    )
    return 1


def _call(port: int, greeting: str, own: dict[str, str], size: int, seconds: float) -> str:
    """Task 0's part. The first difference decides."""
    try:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        listener = socket.create_server(("", port), family=family, backlog=size, dualstack_ipv6=both)
    except OSError:
        return f"task 0 cannot listen on port {port} (MASTER_PORT names another)"
    missing, verdict, deadline = set(range(1, size)), _TOGETHER, time.monotonic() + seconds
    with ExitStack() as waiting:
        present = []
        while missing and verdict == _TOGETHER:
            if (left := deadline - time.monotonic()) <= 0:
                verdict = f"task {min(missing)} did not arrive within {seconds:g} s"
                break
            listener.settimeout(left)
            with suppress(OSError, ValueError, TypeError):  # nobody came, or a stranger did
                peer = waiting.enter_context(listener.accept()[0])
                task, theirs = _greet(peer, greeting)
                present.append(peer)
                missing.discard(task)
                if names := [name for name in own | theirs if own.get(name) != theirs.get(name)]:
                    verdict = f"tasks 0 and {task} differ in {', '.join(names[:4])}"
        if verdict == _TOGETHER:
            listener.close()  # before anyone is told, since the ranks meet on this port next
        else:
            threading.Thread(target=_tell_latecomers, args=(listener, greeting, verdict), daemon=True).start()
        for peer in present:
            with suppress(OSError):
                _send(peer, verdict)
    return verdict


def _tell_latecomers(listener: socket.socket, greeting: str, verdict: str) -> None:
    listener.settimeout(None)
    while True:
        with listener.accept()[0] as peer, suppress(OSError, ValueError):
            _greet(peer, greeting)
            _send(peer, verdict)


def _answer(host: str, port: int, greeting: str, own: Any, seconds: float) -> str:
    """Any other task's part. It sends nothing until it is greeted, since the port may be another program's."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError, ValueError), socket.create_connection((host, port), _REPLY) as peer:
            if _receive(peer) == greeting:
                _send(peer, own)
                peer.settimeout(2 * seconds + _REPLY)  # task 0 now counts on this one, and decides before that
                return str(_receive(peer))
        time.sleep(0.1)
    return f"task 0 did not answer at {host}, port {port}, within {seconds:g} s"


def _greet(peer: socket.socket, greeting: str) -> Any:
    peer.settimeout(_REPLY)
    _send(peer, greeting)
    return _receive(peer)


def _send(peer: socket.socket, value: Any) -> None:
    peer.sendall(json.dumps(value).encode() + b"\n")


def _receive(peer: socket.socket) -> Any:
    with peer.makefile("rb") as stream:  # the two sides take turns, so it buffers no later message
        return json.loads(stream.readline(_LONGEST))
