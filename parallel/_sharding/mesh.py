"""Ranks arranged along named axes."""

import contextlib
import datetime
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from layers._core import COMMUNICATING
from parallel._sharding.launch import local_device, may_run_alone, srun_tasks, world_size
from parallel._sharding.picture import svg
from parallel._sharding.rendezvous import connect
from parallel._torch.fake_group import fake_process_group
from parallel._torch.groups import Groups

_LONGEST = 10**9  # seconds; a deadline must fit a clock that counts nanoseconds


class Mesh:
    """The processes that torchrun or srun started, along named axes; the last axis varies fastest.

    Models split rows over "data" and tokens over "seq" and "heads". `shard_map` takes any names.

    Args:
        device_mesh: a DeviceMesh with named dimensions, in place of the sizes.
        device: "cuda" or "cpu"; by default the GPU where there is one.
        timeout: seconds that a rank waits for the others before the job ends; 600 by default.
        shard_over: split parameters over so many consecutive ranks, such as a host's, and replicate them across those
            groups. By default they are split over all.

    >>> Mesh.simulated(data=2, seq=4)
    Mesh.simulated(data=2, seq=4)
    """

    _is_constant = True  # so `jit` need not watch its attributes
    _has_short_repr = True  # which `jit` shows in its reasons

    def __init__(
        self,
        device_mesh: Any = None,
        /,
        *,
        device: str | None = None,
        timeout: float | None = None,
        shard_over: int | None = None,
        **axes: int,
    ) -> None:
        self._groups: Groups | None = None
        self._simulated = False
        if device_mesh is not None:
            if axes or device or timeout or shard_over or not getattr(device_mesh, "mesh_dim_names", None):
                raise ValueError(
                    "Give Mesh either sizes by name, or a DeviceMesh with mesh_dim_names and nothing else."
                )
            self._axes = tuple(zip(device_mesh.mesh_dim_names, device_mesh.shape, strict=True))
            self._device = local_device(_kind(device_mesh.device_type))
            if self.size > 1:
                self._join(Groups.of(device_mesh))
            return
        self._axes = _checked(axes)
        check_shard_over(shard_over, self.size)
        if (processes := world_size()) != self.size and not (self.size == 1 and may_run_alone()):
            launcher = "srun --ntasks" if srun_tasks() > 1 else "torchrun --nproc-per-node"
            raise ValueError(
                f"The mesh {self._sizes()} needs {self.size} process{'es' * (self.size > 1)}, but {processes} "
                f"{'is' if processes == 1 else 'are'} running. Start it with `{launcher} {self.size}`, "
                "or change the mesh. In one process, use Mesh.simulated."
            )
        kind, duration = _kind(device or ("cuda" if torch.cuda.is_available() else "cpu")), _duration(timeout)
        if self.size > 1 and not dist.is_initialized():
            connect(self.size, kind, duration)
        self._device = local_device(kind)
        if self.size > 1:
            self._join(Groups.create(self._axes, kind, duration, None if shard_over == self.size else shard_over))

    def _join(self, groups: Groups) -> None:
        self._groups = groups
        COMMUNICATING.add(self._device)

    @classmethod
    def simulated(cls, **axes: int) -> "Mesh":
        """All ranks in this process, run together by `vmap`, on the device of their inputs."""
        mesh = object.__new__(cls)
        mesh._axes, mesh._groups, mesh._simulated, mesh._device = _checked(axes), None, True, torch.device("cpu")
        return mesh

    @property
    def shape(self) -> dict[str, int]:
        """The size of each axis."""
        return dict(self._axes)

    @property
    def size(self) -> int:
        """The number of ranks."""
        return math.prod([size for _, size in self._axes])

    @property
    def rank(self) -> int:
        """This process's place in the mesh; 0 on a simulated one."""
        return self._groups.everyone.rank if self._groups else 0

    @property
    def device(self) -> torch.device:
        """Where this process keeps its tensors."""
        return self._device

    def _sizes(self) -> str:
        return ", ".join(f"{name}={size}" for name, size in self._axes)

    @property
    def _shard_over(self) -> int | None:
        return self._groups.shards.size() if self._groups and self._groups.shards is not self._groups.flat else None

    def _identity(self) -> Any:
        return self._axes, self._simulated, self._shard_over, self._groups and self._groups.everyone

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        hybrid = f", shard_over={self._shard_over}" if self._shard_over else ""
        return f"Mesh{'.simulated' * self._simulated}({self._sizes()}{hybrid})"

    def _repr_svg_(self) -> str:
        return svg(self.shape, repr(self), None if self._simulated else self.rank)


@contextlib.contextmanager
def abstract_mesh(shard_over: int | None = None, /, **axes: int) -> Iterator[Mesh]:
    """Rank 0's view of a mesh that has no other processes and no device. Code can be traced on it, but not run."""
    size = math.prod(axes.values())
    with fake_process_group(0, size) if size > 1 else contextlib.nullcontext():
        mesh = Mesh(None, device="cpu", timeout=None, shard_over=shard_over, **axes)
        mesh._device = torch.device("meta")
        yield mesh


def as_mesh(mesh: Any) -> Mesh:
    if isinstance(mesh, Mesh):
        return mesh
    if not hasattr(mesh, "mesh_dim_names"):
        raise TypeError(f"mesh must be a parallel.Mesh or a DeviceMesh, got {type(mesh).__name__}.")
    return Mesh(mesh)


def check_shard_over(shard_over: int | None, size: int, name: str = "shard_over") -> None:
    if shard_over not in (None, size) and not (type(shard_over) is int and shard_over > 1 and size % shard_over == 0):
        raise ValueError(
            f"{name} must divide the mesh's {size} ranks and be 2 or more, got {shard_over!r}. Give it the number of "
            "GPUs in a host, or leave it out."
        )


def _checked(axes: dict[str, int]) -> tuple[tuple[str, int], ...]:
    if not axes or not all(isinstance(size, int) and size >= 1 for size in axes.values()):
        raise ValueError(f"A mesh needs one or more axes of positive whole size, such as seq=2, got {axes}.")
    return tuple(axes.items())


def _kind(device: str) -> str:
    if device not in ("cpu", "cuda"):
        raise ValueError(f'A mesh runs on "cpu" or "cuda", got {device!r}.')
    return device


def _duration(timeout: float | None) -> datetime.timedelta:
    if timeout and not 0 < timeout <= _LONGEST:
        raise ValueError(f"The timeout must be a positive number of seconds, up to {_LONGEST:,}, got {timeout}.")
    return datetime.timedelta(seconds=timeout or 600)
