"""Write a sharded checkpoint: each rank writes its rows of each tensor, and then rank 0 commits the manifest."""

import os
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from parallel._internal import Channel, as_mesh, mesh_of, share
from zoo._atomic import TEMPORARY, commit, finish_file, make_stage
from zoo._errors import InputError, reason
from zoo._training.checkpoint.manifest import MANIFEST, WEIGHTS, checksum, encode, named_leaves, outline
from zoo._training.checkpoint.ranks import on_all_ranks, on_rank_zero
from zoo._training.step.state import TrainState

_FILE_BYTES = 2**30  # without a snapshot, one file at a time is copied to the host
_SECONDS_TO_APPEAR = 60  # NFS caches the absence of a folder that another host has just made

# By file name: {"bytes": its size, "tensors": {name: {"rows": [first, end], "crc32": of those rows}}}
Files = dict[str, dict[str, Any]]
_Shares = dict[str, tuple[range, Tensor]]


def save_state(state: TrainState, folder: str | os.PathLike[str], *, mesh: Any = None) -> None:
    """Write the parameters, optimizer state, step and seed, for `load_state`. It replaces a state saved in `folder`.

    Whatever stops it, the folder holds all of the old state or all of the new one. If the state is sharded, or with
    `mesh`, every rank must call it, and each writes its share.

    >>> save_state(TrainState.create({"w": torch.ones(7, 5)}, optim.adamw(0.1)), "saved")
    >>> load_state("saved").params["w"].shape
    torch.Size([7, 5])
    """
    if not isinstance(state, TrainState):
        raise TypeError(f"save_state takes (state, folder), with a zoo.TrainState first, got {type(state).__name__}.")
    channel = channel_for(state, mesh)
    PendingSave(state, Path(folder).expanduser(), channel, snapshot=False).write(channel)


def channel_for(state: TrainState | None, mesh: Any) -> Channel:
    return Channel(mesh_of(list(named_leaves(state)[0].values())) if mesh is None else as_mesh(mesh))


class FrozenFiles(NamedTuple):
    """Where this rank has already written its share of the frozen parameters."""

    folder: Path
    files: Files


class PendingSave:
    """This rank's share of a state. With `snapshot` it is a copy on the host, so `write` may overlap later steps."""

    def __init__(
        self,
        state: TrainState,
        folder: Path,
        channel: Channel,
        *,
        snapshot: bool,
        run: Mapping[str, Any] | None = None,
        frozen: FrozenFiles | None = None,
    ) -> None:
        self._folder, self._rank = folder, channel.rank
        self._content = {"step": int(state.step), "run": run} | outline(state)
        self._stage = folder_for_all(channel, folder, self._begin)
        self._count = 0
        self._linked = self._link(frozen) if frozen else {}
        self._trained: _Shares = {}
        self._frozen: _Shares = {}
        frozen_names = {f"params/{name}" for name in state.frozen}
        for name, x in named_leaves(state)[0].items():
            if isinstance(x, Tensor):
                rows, own = share(x, channel.rank, channel.size)
                if rows and not (self._linked and name in frozen_names):
                    own = own.to("cpu", copy=True, memory_format=torch.contiguous_format) if snapshot else own
                    (self._frozen if name in frozen_names else self._trained)[name] = rows, own
        self._copied = snapshot

    def write(self, channel: Channel) -> FrozenFiles:
        frozen = dict(self._linked)

        def own_files() -> Files:
            wait_until_seen(self._stage, self._rank)
            frozen.update(self._write(self._frozen))
            return frozen | self._write(self._trained)

        try:
            files = {name: file for each in on_all_ranks(channel, own_files) for name, file in each.items()}
            on_rank_zero(channel, lambda: self._commit(files))
        finally:
            self._trained = self._frozen = {}
            if self._rank == 0:
                shutil.rmtree(self._stage, ignore_errors=True)
        return FrozenFiles(self._folder, frozen)

    def _failure(self, error: Exception) -> InputError:
        return InputError(f"Cannot save to {self._folder}: {reason(error)}.")

    def _begin(self) -> Path:
        folder = self._folder
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. Name a folder to save to.")
        if (folder / MANIFEST).exists() and not any(WEIGHTS.fullmatch(name) for name in os.listdir(folder)):
            raise InputError(f"{folder / MANIFEST} is not a saved state's, and would be overwritten. Save elsewhere.")
        try:
            return make_stage(folder)
        except OSError as error:
            raise self._failure(error) from error

    def _new_file(self) -> Path:
        """No two saves use the same name, so new files can lie beside old ones until the manifest is replaced."""
        self._count += 1
        return self._stage / f"rank{self._rank}-{self._count}-{self._stage.name.removeprefix(TEMPORARY)}.safetensors"

    def _link(self, frozen: FrozenFiles) -> Files:
        linked = {}
        try:
            for name, file in frozen.files.items():
                os.link(frozen.folder / name, path := self._new_file())
                linked[path.name] = file
        except OSError:  # that checkpoint is gone, or this file system has no hard links
            for name in linked:
                (self._stage / name).unlink()
            return {}
        return linked

    def _write(self, shares: _Shares) -> Files:
        from huggingface_hub import split_state_dict_into_shards_factory  # slow to import

        split = split_state_dict_into_shards_factory(
            shares,
            get_storage_size=lambda each: each[1].nbytes,
            filename_pattern="{suffix}",
            max_shard_size=_FILE_BYTES,
        )
        files: Files = {}
        for names in split.filename_to_tensors.values():
            tensors = {}  # frees the last file's copies
            for name in names:  # safetensors refuses tensors that are strided or share memory
                tensors[name] = shares[name][1].to("cpu", copy=not self._copied, memory_format=torch.contiguous_format)
            path = self._new_file()
            try:
                save_file(tensors, path)
                finish_file(path)
                written = path.stat().st_size
            except (OSError, SafetensorError) as error:
                raise self._failure(error) from error
            rows = {name: shares[name][0] for name in tensors}
            pieces = {n: {"rows": [rows[n].start, rows[n].stop], "crc32": checksum(x)} for n, x in tensors.items()}
            files[path.name] = {"bytes": written, "tensors": pieces}
        return files

    def _commit(self, files: Files) -> None:
        try:
            (self._stage / MANIFEST).write_bytes(encode(self._content | {"files": files}))
            finish_file(self._stage / MANIFEST)
            commit(self._stage, self._folder, MANIFEST, list(files))
        except OSError as error:
            raise self._failure(error) from error
        for name in os.listdir(self._folder):
            if WEIGHTS.fullmatch(name) and name not in files:
                (self._folder / name).unlink()


def folder_for_all(channel: Channel, near: Path, make: Callable[[], Path]) -> Path:
    """Rank 0 makes a folder in or beside `near`. Each rank gets its own path to it, as hosts may mount it anywhere."""
    inside, name = on_rank_zero(channel, lambda: ((made := make()).parent == near, made.name))
    return (near if inside else near.parent) / name


def wait_until_seen(path: Path, rank: int) -> None:
    """Wait until this rank sees `path`, which rank 0 may have just made."""
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not path.exists():
        if time.monotonic() > deadline:
            raise InputError(
                f"Rank {rank} does not see what rank 0 writes in {path.parent}. Checkpoints need a folder that all "
                "hosts share. Choose one, or train without checkpoints: --keep 0."
            )
        time.sleep(0.2)
