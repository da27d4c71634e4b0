"""Where the processes of one attempt meet.

torchrun keeps its store when it restarts the workers, so they would find the addresses of their dead predecessors and
hang. Its count of restarts cannot tell attempts apart, since each host keeps its own.
"""

import datetime
import os
import secrets
import time
from typing import Any

import torch.distributed as dist


def meeting(timeout: datetime.timedelta) -> dict[str, Any]:
    """Arguments for `init_process_group`."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return {}
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    hall = dist.PrefixStore("funczoo", store)
    name = _join(hall, rank) if rank else _host(hall, size, timeout.total_seconds())
    return {"store": dist.PrefixStore(name, store), "rank": rank, "world_size": size}


def _join(hall: Any, rank: int) -> str:
    """Each arrival draws a new ticket, so no answer to an earlier one can reach it."""
    name = hall.get(f"answer/{rank}/{hall.add(f'ticket/{rank}', 1)}").decode()
    hall.set(f"{name}/{rank}", "here")
    return name


def _host(hall: Any, size: int, seconds: float) -> str:
    name, missing, deadline = secrets.token_hex(8), list(range(1, size)), time.monotonic() + seconds
    while missing := [rank for rank in missing if not hall.check([f"{name}/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Rank {missing[0]} has not arrived after {seconds:g} s. Its own output says why.")
        for rank in missing:
            hall.set(f"answer/{rank}/{hall.add(f'ticket/{rank}', 0)}", name)
        time.sleep(0.02)
    return name
