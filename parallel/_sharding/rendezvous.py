"""Rendezvous: the processes meet in a store, find their places on their hosts, and form the default process group."""

import atexit
import datetime
import json
import os
import secrets
import socket
import time
from typing import Any

import torch
import torch.distributed as dist

from parallel._sharding.launch import export_variables, local_device
from parallel._sharding.leaving import leave
from parallel._sharding.network import address_towards, choose_interface


def connect(size: int, kind: str, timeout: datetime.timedelta) -> None:
    """Afterwards all of torchrun's variables for a rank's place are set, whatever started the process."""
    export_variables(size)
    rank, host = int(os.environ["RANK"]), os.environ["MASTER_ADDR"]
    try:
        store = _fresh_store(timeout)
        places = _from_all(store, "place", rank, size, [socket.gethostname(), address_towards(host)])
        neighbours = [n for n, (name, _) in enumerate(places) if name == places[rank][0]]
        chosen = kind == "cuda" and torch.cuda.is_available() and torch.cuda.current_device()  # by the program
        os.environ.setdefault("LOCAL_RANK", str(chosen or neighbours.index(rank)))
        os.environ.setdefault("LOCAL_WORLD_SIZE", str(len(neighbours)))
        if kind == "cuda":
            _check_own_gpu(store, rank, size)
    except dist.DistError as error:
        raise ConnectionError(
            f"Rank {rank} cannot meet the others at {host}, port {os.environ['MASTER_PORT']} ({_reason(error)}). Check "
            f"that all {size} have started, that MASTER_ADDR names rank 0's host, and that MASTER_PORT is free there."
        ) from error
    choose_interface([address for _, address in places], rank)
    backend = "cpu:gloo,cuda:nccl" if kind == "cuda" else "gloo"
    try:
        dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=size)
    except RuntimeError as error:
        raise ConnectionError(
            f"Rank {rank} has met the others, but cannot connect to each of them ({_reason(error)}). On each host, set "
            "GLOO_SOCKET_IFNAME to the network interface that reaches the other hosts, such as eth0."
        ) from error
    atexit.register(leave)


def _check_own_gpu(store: Any, rank: int, size: int) -> None:
    """NCCL refuses two ranks on one GPU, unless NCCL_HOSTID makes it take them for two hosts."""
    gpu = str(torch.cuda.get_device_properties(local_device("cuda")).uuid)
    gpus = _from_all(store, "gpu", rank, size, [gpu, os.environ.get("NCCL_HOSTID", socket.gethostname())])
    for later, each in enumerate(gpus):
        if (first := gpus.index(each)) < later:
            raise ValueError(
                f"Each process needs a GPU of its own, but ranks {first} and {later} have the same one. Start fewer "
                "processes on a host, show them more GPUs, or run on the CPU."
            )


def _from_all(store: Any, topic: str, rank: int, size: int, value: Any) -> list[Any]:
    """Each rank's JSON value."""
    store.set(f"{topic}/{rank}", json.dumps(value))
    values = [json.loads(text) for text in store.multi_get([f"{topic}/{n}" for n in range(size)])]
    # The store may live in rank 0, which must not raise over these values before all have read them.
    store.set(f"{topic}/read/{rank}", "")
    if rank == 0:
        store.wait([f"{topic}/read/{n}" for n in range(size)])
    return values


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def _fresh_store(timeout: datetime.timedelta) -> Any:
    """The processes of one attempt agree on a new prefix for their keys.

    This works round torchrun, which keeps its store when it restarts the workers. They would find the addresses of
    their dead predecessors and hang. Its count of restarts cannot tell attempts apart, since each host keeps its own.
    """
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    shared = dist.PrefixStore("funczoo", store)
    return dist.PrefixStore(_join(shared, rank) if rank else _host(shared, size, timeout.total_seconds()), store)


def _join(shared: Any, rank: int) -> str:
    """Ask rank 0 for the prefix. Each request has a new ticket, so it cannot get an earlier attempt's answer."""
    name = shared.get(f"answer/{rank}/{shared.add(f'ticket/{rank}', 1)}").decode()
    shared.set(f"{name}/{rank}", "here")
    return name


def _host(shared: Any, size: int, seconds: float) -> str:
    """Choose the prefix, and answer each rank's latest ticket until all have confirmed it."""
    name, missing, deadline = secrets.token_hex(8), list(range(1, size)), time.monotonic() + seconds
    while missing := [rank for rank in missing if not shared.check([f"{name}/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Rank {missing[0]} has not arrived after {seconds:g} s. Its own output says why.")
        for rank in missing:
            shared.set(f"answer/{rank}/{shared.add(f'ticket/{rank}', 0)}", name)
        time.sleep(0.02)
    return name
