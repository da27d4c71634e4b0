"""The flags that say where and how a model runs. They are no part of a run's identity."""

import dataclasses
import math
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import parallel
from parallel._internal import (
    AXES,
    LayoutName,
    Strategy,
    agree,
    check_compiler,
    check_shard_over,
    ranks_by_default,
    warn_of_idle_tasks,
)
from zoo._cli.flags import flag
from zoo._errors import InputError, printable
from zoo._models.model import Precision

_MOST_RANKS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class MachineSettings:
    mesh: str | None = None
    """How the processes share the work, such as data=2,seq=2. By default all on data, unless srun's tasks differ."""
    layout: LayoutName | None = None
    """Which tokens each rank holds. By default contiguous where the ranks divide the heads, and else balanced."""
    strategy: Strategy = "auto"
    """How ranks reach each other's keys. auto chooses by the heads and the length, and says what it chose."""
    shard_params: bool = True
    """Split the parameters, and any gradients and optimizer state, over the mesh."""
    shard_over: int | None = None
    """Split them over only so many consecutive ranks, such as a host's, and keep a replica on each such group."""
    timeout: float | None = None
    """Seconds that a rank waits for one that is dead, stuck or cut off, before the job ends. By default 600."""
    precision: Precision | None = None
    """Of matrix products. By default bfloat16 on a GPU and float32 on a CPU."""
    device: Literal["cpu", "cuda"] | None = None
    """By default the GPU where there is one."""
    compile: bool = True
    """Compile the step, once for each row length."""

    def connect(self) -> parallel.Mesh:
        """The mesh, once all its ranks are known to have the same settings. Paths may differ between hosts."""
        flags = {flag(name): x for name, x in dataclasses.asdict(self).items()}
        try:
            axes = self._axes() or {"data": ranks_by_default(flags | {"the working folder": Path.cwd()}, self.timeout)}
            self.check_shard_over(axes)
            warn_of_idle_tasks()
            mesh = parallel.Mesh(device=self.device, timeout=self.timeout, shard_over=self.shard_over, **axes)
        except ValueError as error:
            raise InputError(str(error).removesuffix(" In one process, use Mesh.simulated.")) from None
        paths = "--data", "--eval-data", "--out", "--config", "--plot"
        agree(mesh, {name: x for name, x in flags.items() if name not in paths})
        return mesh

    def check_shard_over(self, axes: dict[str, int]) -> None:
        if self.shard_over is not None and not self.shard_params:
            raise InputError("--shard-over says how to split what --no-shard-params keeps whole. Leave one out.")
        try:
            check_shard_over(self.shard_over, math.prod(axes.values()), flag("shard_over"))
        except ValueError as error:
            raise InputError(str(error)) from None

    def check_compiler(self, mesh: parallel.Mesh) -> None:
        if self.compile and mesh.device.type == "cpu":
            check_compiler()

    def where(self, mesh: parallel.Mesh) -> dict[str, Any]:
        """The keyword that tells `choose_model` where to put the weights."""
        return {"mesh": mesh} if self.shard_params and mesh.size > 1 else {"device": mesh.device}

    def compile_mode(self, mesh: parallel.Mesh) -> bool | Literal["trace"]:
        # Sharded weights need at least a trace: an eager step would hold all of them, gathered, at once.
        return self.compile or (mesh.size > 1 and self.shard_params and "trace")

    def _axes(self) -> dict[str, int] | None:
        if self.mesh is None:
            return None
        pattern = rf"\s*({'|'.join(AXES)})\s*=\s*([1-9]\d{{0,17}})\s*"
        pairs = [re.fullmatch(pattern, part) for part in self.mesh.split(",")]
        axes = {pair[1]: int(pair[2]) for pair in pairs if pair}
        if len(axes) != len(pairs):
            raise InputError(
                f"--mesh takes sizes for {', '.join(AXES)}, each once, as in data=2,seq=2; got {self.mesh!r}."
            )
        if (ranks := math.prod(axes.values())) > _MOST_RANKS:
            raise InputError(f"--mesh has {ranks:,} ranks, over the limit of {_MOST_RANKS:,}. Lower its sizes.")
        return axes


def say(mesh: parallel.Mesh, text: str) -> None:
    if mesh.rank == 0:
        with suppress(OSError):
            print(printable(text), file=sys.stderr, flush=True)
