"""Read a checkpoint, from any mesh, into a TrainState. Each rank reads only the pieces that hold its rows."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from layers._core import tree_unflatten
from parallel._internal import Channel, from_rows, rows_held
from zoo._errors import InputError, reason, warn
from zoo._models.model import place
from zoo._training.checkpoint.identity import differences
from zoo._training.checkpoint.manifest import (
    MANIFEST,
    WEIGHTS,
    checkpoint_in,
    checksum,
    empty_state,
    named_leaves,
    outline,
    read_manifest,
    saved_steps,
)
from zoo._training.checkpoint.ranks import Damaged, on_all_ranks, on_rank_zero
from zoo._training.checkpoint.saving import channel_for
from zoo._training.step.state import TrainState

T = TypeVar("T")


def load_state(folder: str | os.PathLike[str], like: TrainState | None = None, *, mesh: Any = None) -> TrainState:
    """The state that `save_state` wrote in `folder`, or the newest good checkpoint of the run in `folder`.

    It may have been saved on any mesh. Every byte that is read is checked.

    Args:
        like: a state, such as a fresh one, whose names, shapes and dtypes the saved one must have. The result gets
            its device and sharding, and `like` stays as it is. Without it, the result is on the CPU.
        mesh: every rank makes the call. Without `like`, the result is sharded over the mesh.

    >>> fresh = TrainState.create({"w": torch.zeros(2)}, optim.adamw(0.1))
    >>> save_state(fresh.replace(params={"w": torch.ones(2)}), "saved")
    >>> load_state("saved", fresh).params
    {'w': tensor([1., 1.])}
    """
    if not isinstance(like, TrainState | None):
        raise TypeError(f"like must be a zoo.TrainState, as from TrainState.create, got {type(like).__name__}.")
    path, channel = Path(folder).expanduser(), channel_for(like, mesh)

    def load(checkpoint: Path) -> TrainState:
        manifest = on_rank_zero(channel, lambda: read_manifest(checkpoint))
        target = like or empty_state(manifest, lambda x: place(x, None, mesh))
        return read_state(checkpoint, manifest, target, channel, overwrite=like is None)

    def candidates() -> list[str]:
        if (path / MANIFEST).exists() or any(WEIGHTS.fullmatch(file.name) for file in path.glob("rank*")):
            return [str(path)]
        if found := [str(checkpoint_in(path, step)) for step in saved_steps(path)]:
            return found
        hint = " It holds a model, which zoo.load reads." * (path / "config.json").exists()
        raise InputError(f"There is no saved state in {path}.{hint}")

    state, damaged = first_good(list(map(Path, on_rank_zero(channel, candidates))), load)
    for error in damaged.values():
        warn(f"{error} Loaded step {int(state.step)} in its place.")
    return state


def read_params(folder: Path) -> tuple[TrainState, dict[str, Any]]:
    """A checkpoint on the CPU, without the optimizer's state, which is most of it; and what it records of its run."""
    manifest = read_manifest(folder)
    tensors = {name: x for name, x in manifest["tensors"].items() if name.partition("/")[0] != "opt_state"}
    manifest |= {"tensors": tensors, "values": {}, "opt_state": {"dict": {}}}
    state = read_state(folder, manifest, empty_state(manifest, lambda x: x), Channel(None), overwrite=True)
    return state, manifest["run"] or {}


def first_good(checkpoints: Sequence[Path], load: Callable[[Path], T]) -> tuple[T, dict[Path, str]]:
    """The first that loads, and what is wrong with those before it."""
    damaged: dict[Path, str] = {}
    for checkpoint in checkpoints:
        try:
            return load(checkpoint), damaged
        except Damaged as error:
            damaged[checkpoint] = f"The checkpoint is damaged: {error}"
    raise Damaged(" ".join(damaged.values()) + " There is no other to load.")


@torch.no_grad()
def read_state(
    folder: Path, manifest: Mapping[str, Any], like: TrainState, channel: Channel, overwrite: bool
) -> TrainState:
    """With `overwrite` the values go into the tensors of `like`, so that memory never holds two states."""
    if found := differences(_shapes(manifest), _shapes(outline(like))):
        raise InputError(f"{folder} was saved with another model or optimizer: {found}.")
    pieces = defaultdict(list)
    for file, content in manifest["files"].items():
        for name, piece in content["tensors"].items():
            pieces[name].append((file, range(*piece["rows"]), piece["crc32"]))
    leaves, structure = named_leaves(like)
    loaded = dict(manifest["values"])

    @functools.lru_cache(maxsize=8)
    def opened(file: str) -> safe_open:
        size, expected = (folder / file).stat().st_size, manifest["files"][file]["bytes"]
        if size != expected:
            raise Damaged(f"{folder / file} has {size:,} bytes in place of {expected:,}.")
        return safe_open(folder / file, "pt", backend="pread")

    def read(name: str, x: Tensor) -> Tensor:
        wanted, filled = rows_held(x), 0
        result = torch.empty((len(wanted), *x.shape[1:]), dtype=x.dtype)
        for file, rows, crc32 in pieces[name]:
            first, end = max(rows.start, wanted.start), min(rows.stop, wanted.stop)
            if first >= end:
                continue
            try:
                piece = opened(file).get_tensor(name)
            except (OSError, SafetensorError) as error:
                raise Damaged(f"{folder / file} cannot be read ({reason(error)}).") from None
            if (piece.shape, piece.dtype, checksum(piece)) != ((len(rows), *x.shape[1:]), x.dtype, crc32):
                raise Damaged(f"{name} in {folder / file} does not match its checksum.")
            result[first - wanted.start : end - wanted.start] = piece[first - rows.start : end - rows.start]
            filled += end - first
        if filled != len(wanted):
            raise Damaged(f"{folder} lacks rows of {name}.")
        return from_rows(result, x)

    def read_all() -> None:
        for name in manifest["tensors"]:
            value = read(name, leaves[name])
            loaded[name] = leaves[name].copy_(value) if overwrite else value

    on_all_ranks(channel, read_all)
    return tree_unflatten([loaded[name] for name in leaves], structure)


def _shapes(manifest: Mapping[str, Any]) -> dict[str, Any]:
    tensors = {name: f"{x['dtype']}{x['shape']}" for name, x in manifest["tensors"].items()}
    frozen = {f"params/{name}": f"{tensors[f'params/{name}']} (frozen)" for name in manifest["frozen"]}
    return tensors | frozen | dict.fromkeys(manifest["values"], "a Python value")
