"""The host's memory that this process may use: the machine's, or less under a container's or a scheduler's limit."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from parallel._internal import processes_on_host

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_MIB = 1 << 20


def share_of_host() -> float:
    """In bytes, for each of the host's ranks. All of it, not what is free now, so that a restart chooses alike."""
    try:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):  # as on Windows
        warnings.warn("The size of the host's memory is unknown. If it runs out, set --remat (remat=).", stacklevel=1)
        return math.inf
    return min(total, *_of_control_groups(), _of_slurm()) / processes_on_host()


def _of_control_groups() -> Iterator[int]:
    """The limits of the process's group and of each above it, in versions 2 and 1."""
    lines = ["0::/", "0:memory:/"]  # a container sees its own group as the root
    with suppress(OSError, ValueError):
        lines += _MEMBERSHIP.read_text().splitlines()
    for controllers, _, path in (line.partition(":")[2].partition(":") for line in lines):
        if not controllers or "memory" in controllers.split(","):
            root, name = (_GROUPS / "memory", "memory.limit_in_bytes") if controllers else (_GROUPS, "memory.max")
            group = PurePosixPath(path.lstrip("/"))
            for each in (group, *group.parents):
                with suppress(OSError, ValueError):  # no such group, or "max"
                    yield int((root / each / name).read_text())


def _of_slurm() -> float:
    """A cluster may enforce it without control groups. 0 asks for all of the node."""

    def number(name: str) -> int:
        return int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0

    by_gpus, by_cpus = (number(f"MEM_PER_{unit}") * number(f"{unit}S_ON_NODE") for unit in ("GPU", "CPU"))
    return _MIB * (number("MEM_PER_NODE") or by_gpus or by_cpus) or _of_slurm_step()


def _of_slurm_step() -> float:
    """Without sbatch or salloc, srun exports no limit. It sets `ulimit -m` to the step's memory on this host."""
    import resource  # Windows has none

    limit, _ = resource.getrlimit(resource.RLIMIT_RSS)
    return limit if "SLURM_STEP_ID" in os.environ and limit > 0 else math.inf
