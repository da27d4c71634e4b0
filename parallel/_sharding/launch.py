"""What a launcher tells a process. torchrun's variables are the common language, and SLURM's are translated to them."""

import os
import re
import warnings

import torch
import torch.distributed as dist

_PORTS = range(20000, 30000)  # below those that Linux gives to outgoing connections


def world_size() -> int:
    """The number of processes that were started together."""
    if dist.is_initialized():
        return dist.get_world_size()
    return _number("WORLD_SIZE", srun_tasks() or 1)


def srun_tasks() -> int:
    """0 outside srun. A batch script, and the one shell of `srun --pty`, have the job's variables but no peers."""
    return 0 if "SLURM_PTY_PORT" in os.environ else _number("SLURM_STEP_NUM_TASKS", 0)


def processes_on_host() -> int:
    """Of those that were started together, whether or not they form one run."""
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "") if srun_tasks() else ""  # such as "8(x3),4"
    counts = [int(n) for n, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed) for _ in range(int(times or 1))]
    return _number("LOCAL_WORLD_SIZE", dict(enumerate(counts)).get(_number("SLURM_NODEID", 0), 1))


def may_run_alone() -> bool:
    """srun also starts tasks that have nothing to do with each other, such as those of a sweep."""
    return not dist.is_initialized() and "WORLD_SIZE" not in os.environ


def srun_meeting() -> tuple[int, str, int, str]:
    """This task's number, the host and the port at which the tasks meet, and the id of their step."""
    job, step = _number("SLURM_JOB_ID", 0), _number("SLURM_STEP_ID", 0)
    host = os.environ.get("MASTER_ADDR") or first_host(os.environ.get("SLURM_STEP_NODELIST", ""))
    port = _number("MASTER_PORT", _PORTS[(job * 31 + step) % len(_PORTS)])  # steps that share a host get different ones
    if port > 65535:
        raise ValueError(f"The variable MASTER_PORT must be at most 65535, got {port}.")
    return _number("SLURM_PROCID", 0), host, port, f"{job}.{step}"


def warn_of_idle_tasks() -> None:
    if may_run_alone() and "SLURM_STEP_ID" not in os.environ and (tasks := _number("SLURM_NTASKS", 1)) > 1:
        warnings.warn(f"This job has {tasks} tasks, but this process runs alone. Start it with srun.", stacklevel=2)


def export_variables(size: int) -> None:
    """Set those that the ranks need in order to meet. What is set already stays."""
    task = os.environ.get("SLURM_PROCID")
    if srun_tasks() == size and os.environ.get("RANK", task) == task:  # else the task has started ranks of its own
        _, host, port, _ = srun_meeting()
        found = {
            "RANK": task,
            "LOCAL_RANK": os.environ.get("SLURM_LOCALID"),
            "WORLD_SIZE": str(size),
            "MASTER_ADDR": host,
            "MASTER_PORT": str(port),
        }
        os.environ.update({name: x for name, x in found.items() if x and name not in os.environ})
    if missing := [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise ValueError(
            f"This is one of {size} processes, but it lacks {' and '.join(missing)}. Set each, or start the "
            "processes with torchrun or srun."
        )
    if (rank := _number("RANK", 0)) >= size:
        raise ValueError(f"RANK is {rank}, but the ranks of {size} processes go from 0 to {size - 1}.")


def first_host(hosts: str) -> str:
    """Of a list in SLURM's short form, such as "gpu[07-09,12],big1"."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]


def local_device(kind: str) -> torch.device:
    """This process's own device, which becomes the current one."""
    if kind == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    task = 0 if may_run_alone() else _number("SLURM_LOCALID", 0)  # a lone program may have tensors on the first GPU
    unnamed = count and (torch.cuda.current_device() or task % count)
    index = 0 if count == 1 else _number("LOCAL_RANK", unnamed)  # a scheduler may show each task only its own GPU
    if index >= count:
        raise ValueError(
            f"Process {index} on this host needs a GPU of its own, but there are {count}. "
            "Start fewer processes, or run on the CPU."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _number(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"The variable {name} must be a whole number, 0 or more, got {text!r}.")
    return int(text) if text else default
