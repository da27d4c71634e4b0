"""Find and read the tensors in a checkpoint's safetensors files."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from layers._core import some
from zoo._errors import InputError
from zoo._parsing import JSON_BYTES, parse_json
from zoo._pretrained.mistaken import from_scratch
from zoo._pretrained.source import Source

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

_AGAIN = "Copy or download the file again."


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is still on disk."""

    name: str
    path: Path
    file: safe_open
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def read(self) -> Tensor:
        """On the CPU, in the dtype of the file."""
        try:
            return self.file.get_tensor(self.name)
        except SafetensorError as error:
            raise InputError(f"{self.path} cannot be read ({error}). Load it when it is complete.") from None

    def read_into(self, tensor: Tensor) -> Tensor:
        tensor.copy_(self.read())
        may_overflow = tensor.dtype == torch.float16 and self.dtype != "F16" and not tensor.is_meta
        if may_overflow and any(bound.isinf() for bound in tensor.aminmax()):
            raise InputError(f"{self.name} has values too large for float16. Load it as bfloat16 or float32.")
        return tensor


def open_tensors(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """The tensors of one file by name, and its metadata. Only the header is read."""
    try:
        # Not mmap: the file's pages would count as memory beside the converted tensors, until it is closed.
        file = safe_open(path, "pt", backend="pread")
    except (OSError, SafetensorError) as error:
        fault = _diagnose(path) or f"is truncated or not a safetensors file ({error})"
        raise InputError(f"{path} {fault}. {_AGAIN}") from None
    entries = {name: file.get_slice(name) for name in file.offset_keys()}
    tensors = {name: StoredTensor(name, path, file, x.get_dtype(), tuple(x.get_shape())) for name, x in entries.items()}
    return tensors, file.metadata() or {}


def find_tensors(source: Source) -> dict[str, StoredTensor]:
    """Every tensor of a checkpoint by name. Only headers are read."""
    if SINGLE in source.files:  # it wins over an index, as in transformers
        return open_tensors(source.fetch(SINGLE))[0]
    if INDEX not in source.files:
        raise InputError(_no_weights(source))
    index = source.read_json(INDEX).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
        raise InputError(f'{INDEX} of {source.name} needs a "weight_map" from tensor names to file names. {_AGAIN}')
    files = sorted(set(index.values()))
    # Judged by name, not by where links lead: in the Hub's cache every file is a link to another folder.
    if outside := [file for file in files if not is_shard_name(file)]:
        raise InputError(
            f"{INDEX} of {source.name} points to {some(outside)}. It may only name .safetensors files in its own "
            "folder, and nothing outside."
        )
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        for name, stored in open_tensors(source.fetch(file))[0].items():
            if name in tensors:
                raise InputError(f"{name} is in both {tensors[name].path} and {file}: the shards are of two saves.")
            tensors[name] = stored
    return tensors


def is_shard_name(file: str) -> bool:
    return file.endswith(".safetensors") and not set(file) & set("/\\:")


def _no_weights(source: Source) -> str:
    if pickles := sorted(file for file in source.files if file.endswith((".bin", ".pt", ".pth", ".ckpt"))):
        return (
            f"{source.name} has no {SINGLE}, only pickle files ({some(pickles)}), which can run code when read. If you "
            "trust them, load the model in transformers and write safetensors with `save_pretrained`."
        )
    missing = f"{source.name} has a config.json but no weights: neither {SINGLE} nor {INDEX}. {source.advice}"
    return f"{missing} {from_scratch(source.name, source.files)}"


def _diagnose(path: Path) -> str | None:
    """Why safetensors refused a file. Its own errors name no tensor, and do not tell a short file from a long one."""
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError), path.open("rb") as file:
        if (first := file.read(8)) == b"version ":
            return "is a Git LFS pointer; `git lfs pull` fetches the data"
        header = parse_json(file.read(min(int.from_bytes(first, "little"), JSON_BYTES)))
        header.pop("__metadata__", None)
        size, end = path.stat().st_size - file.tell(), 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            (start, end), dtype = entry["data_offsets"], DTYPES.get(entry["dtype"])
            if dtype and end - start != math.prod(map(int, entry["shape"])) * dtype.itemsize:
                return f"is damaged: the bytes of {name} do not fit its header"
            if end > size:
                return f"is truncated: it ends inside {name}"
        if end < size:
            return f"is damaged: {size - end:,} bytes follow its last tensor"
    return None
