"""`state.json`, which lists all that a checkpoint holds. docs/formats.md describes the format."""

import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from layers._core import tree_flatten_with_path
from zoo._errors import InputError
from zoo._parsing import parse_json
from zoo._training.checkpoint.ranks import Damaged
from zoo._training.step.state import TrainState

MANIFEST = "state.json"
FORMAT, OF_BEST = 1, 2  # the best checkpoint also records why it is that
WEIGHTS = re.compile(r"rank\d+-\d+-[0-9a-f]+\.safetensors")
CHECKPOINTS = "checkpoints"


def checkpoint_in(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:08}"


def best_in(run: Path) -> Path:
    return run / CHECKPOINTS / "best"


def saved_steps(run: Path) -> list[int]:
    """Newest first."""
    names = [re.fullmatch(r"step-(\d{8}|[1-9]\d{8,})", path.name) for path in run.glob(f"{CHECKPOINTS}/step-*")]
    return sorted((int(name[1]) for name in names if name), reverse=True)


def named_leaves(tree: Any) -> tuple[dict[str, Any], Any]:
    """The leaves by names such as "opt_state/1/mean/norm.weight", and the tree's structure."""
    leaves, structure = tree_flatten_with_path(tree)
    named = {"/".join(map(_key_name, path)): leaf for path, leaf in leaves}
    if len(named) < len(leaves):
        raise InputError('Two leaves of the state get the same name when their keys are joined by "/". Rename one.')
    return named, structure


def _key_name(key: Any) -> str:
    return str(next(getattr(key, field) for field in ("key", "idx", "name") if hasattr(key, field)))


def outline(state: TrainState) -> dict[str, Any]:
    """The part of a manifest that does not depend on the values of the tensors."""
    leaves, _ = named_leaves(state)
    values = {name: x for name, x in leaves.items() if not isinstance(x, Tensor)}
    for name, x in values.items():
        if not isinstance(x, int | float | str | None):
            raise InputError(f"A state may hold tensors, numbers, strings and None, but {name} is {type(x).__name__}.")
    tensors = {
        name: {"shape": list(x.shape), "dtype": str(x.dtype).removeprefix("torch.")}
        for name, x in leaves.items()
        if name not in values
    }
    return {"frozen": list(state.frozen), "opt_state": _nesting(state.opt_state), "values": values, "tensors": tensors}


def _nesting(tree: Any) -> Any:
    if type(tree) is dict and all(isinstance(key, str) for key in tree):
        return {"dict": {key: _nesting(child) for key, child in tree.items()}}
    if type(tree) in (tuple, list):
        return {type(tree).__name__: list(map(_nesting, tree))}
    return "leaf" if isinstance(tree, Tensor | int | float | str | None) else type(tree).__name__


def empty_state(manifest: Mapping[str, Any], place: Any) -> TrainState:
    """A state of the stored structure. `place` puts each uninitialised tensor where it will live."""

    def build(nesting: Any, name: str) -> Any:
        if nesting == "leaf":
            if name in manifest["values"]:
                return manifest["values"][name]
            stored = manifest["tensors"][name]
            return place(torch.empty(stored["shape"], dtype=getattr(torch, stored["dtype"])))
        if isinstance(nesting, str):
            raise InputError(f"{name} was a {nesting}, which a file cannot describe. Pass a fresh state as `like`.")
        ((kind, children),) = nesting.items()
        if kind == "dict":
            return {key: build(child, f"{name}/{key}") for key, child in children.items()}
        return (tuple if kind == "tuple" else list)(build(child, f"{name}/{i}") for i, child in enumerate(children))

    names = [name.removeprefix("params/") for name in manifest["tensors"] if name.startswith("params/")]
    params = build({"dict": dict.fromkeys(names, "leaf")}, "params")
    opt_state = build(manifest["opt_state"], "opt_state")
    return TrainState(params, opt_state, build("leaf", "step"), build("leaf", "seed"), tuple(manifest["frozen"]))


def checksum(x: Tensor) -> int:
    """CRC-32 of the bytes of a tensor on the host."""
    return zlib.crc32(x.contiguous().view(-1).view(torch.uint8).numpy().data) if x.numel() else 0


def encode(content: Mapping[str, Any]) -> bytes:
    version = OF_BEST if "held_out_loss" in (content.get("run") or {}) else FORMAT
    manifest = json.loads(json.dumps({"format": version, **content}))
    return json.dumps(manifest | {"crc32": _own_checksum(manifest)}).encode() + b"\n"


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = parse_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Damaged(f"{path} cannot be read ({getattr(error, 'strerror', 'it is not JSON')}).") from None
    manifest = manifest if isinstance(manifest, dict) else {}
    crc32, version = manifest.pop("crc32", None), manifest.get("format")
    # A later format may use another checksum. If the checksum fits the file as our format, only the version is damaged.
    as_ours = (_own_checksum(manifest | {"format": each}) for each in (FORMAT, OF_BEST))
    if isinstance(version, int) and version > OF_BEST and crc32 not in as_ours:
        raise InputError(f"{path} has format {version}, and this funczoo reads up to {OF_BEST}. Upgrade funczoo.")
    if crc32 != _own_checksum(manifest) or not all(WEIGHTS.fullmatch(name) for name in manifest["files"]):
        raise Damaged(f"{path} does not match its checksum.")
    return manifest


def _own_checksum(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
