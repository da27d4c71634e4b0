"""Find and read the tensors in a checkpoint's safetensors files."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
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
FLOAT8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
INDICES = {"I64": torch.int64, "I32": torch.int32, "BOOL": torch.bool}  # of buffers
CPU = torch.device("cpu")

_READABLE = DTYPES | FLOAT8 | INDICES | {"U8": torch.uint8, "F8_E8M0": torch.float8_e8m0fnu}
_CHUNK = 1 << 20  # elements that are read and converted at once
_AGAIN = "Copy or download the file again."


@dataclass(frozen=True)
class Weight(ABC):
    """A tensor that is still on disk, in some form. It is read by rows, which are its last dimension."""

    name: str
    shape: tuple[int, ...]
    nbytes: int  # on disk

    @abstractmethod
    def rows(self, start: int, stop: int, device: torch.device) -> Tensor:
        """[stop - start, width], with exact values. The work is done on `device`, or on the CPU."""

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    def ranges(self) -> Iterator[tuple[int, int]]:
        count, step = math.prod(self.shape[:-1]), max(_CHUNK // max(self.width, 1), 1)
        return ((start, min(start + step, count)) for start in range(0, count * bool(self.width), step))

    def read_as(self, dtype: torch.dtype, device: torch.device = CPU) -> Tensor:
        return self.read_into(torch.empty(self.shape, dtype=dtype, device=device))

    def read_into(self, tensor: Tensor) -> Tensor:
        """`tensor` must be contiguous."""
        for start, stop in self.ranges():
            values = self.rows(start, stop, tensor.device if tensor.is_cuda else CPU)
            part = tensor.view(-1, self.width)[start:stop].copy_(values)
            may_overflow = part.dtype == torch.float16 != values.dtype and not part.is_meta
            if may_overflow and any(bound.isinf() for bound in part.aminmax()):
                raise InputError(f"{self.name} has values too large for float16. Load it as bfloat16 or float32.")
        return tensor

    def equals(self, other: "Weight") -> bool:
        pairs = ((self.rows(*each, CPU), other.rows(*each, CPU)) for each in self.ranges())
        return self.shape == other.shape and all(torch.equal(*pair) for pair in pairs)


class _File:
    """It stays open while a tensor of it is known, so a save over it changes nothing that is read."""

    def __init__(self, path: Path) -> None:
        self.handle = path.open("rb")
        weakref.finalize(self, self.handle.close)


@dataclass(frozen=True)
class StoredTensor(Weight):
    """One entry of a file."""

    dtype: str
    path: Path
    file: _File
    offset: int

    def read(self) -> Tensor:
        """On the CPU, in the dtype of the file."""
        return self.elements(0, math.prod(self.shape)).view(self.shape)

    def rows(self, start: int, stop: int, device: torch.device) -> Tensor:
        return self.elements(start * self.width, stop * self.width).view(-1, self.width).to(device)

    def elements(self, start: int, stop: int) -> Tensor:
        dtype = _READABLE[self.dtype]
        return self.raw(start * dtype.itemsize, stop * dtype.itemsize).view(dtype)

    def raw(self, start: int, stop: int) -> Tensor:
        """Some of its bytes. Not by mmap, as the file's pages would count as memory until it is closed."""
        data = torch.empty(stop - start, dtype=torch.uint8, device=CPU)
        self.file.handle.seek(self.offset + start)
        if self.file.handle.readinto(data.numpy().data) != len(data):
            raise InputError(f"{self.path} cannot be read: it ends inside {self.name}. Load it when it is complete.")
        return data


def open_tensors(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """The tensors of one file by name, and its metadata. Only the header is read."""
    try:
        # safetensors checks the header, but gives no offsets and cannot read a range of bytes.
        metadata, file = safe_open(path, "pt", backend="pread").metadata() or {}, _File(path)
        length = int.from_bytes(file.handle.read(8), "little")
        header = parse_json(file.handle.read(length))
    except (OSError, ValueError, SafetensorError) as error:
        fault = _diagnose(path) or f"is truncated or not a safetensors file ({error})"
        raise InputError(f"{path} {fault}. {_AGAIN}") from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        (start, end), shape = entry["data_offsets"], tuple(entry["shape"])
        tensors[name] = StoredTensor(name, shape, end - start, entry["dtype"], path, file, 8 + length + start)
    return tensors, metadata


def find_tensors(source: Source, wanted: Callable[[str], object] = bool) -> dict[str, StoredTensor]:
    """The tensors of a checkpoint by name, but for shards with none that is `wanted`. Only headers are read."""
    if SINGLE in source.files:  # it wins over an index, as in transformers
        return open_tensors(source.fetch(SINGLE))[0]
    if INDEX not in source.files:
        raise InputError(_no_weights(source))
    index = source.read_json(INDEX).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
        raise InputError(f'{INDEX} of {source.name} needs a "weight_map" from tensor names to file names. {_AGAIN}')
    files = sorted({file for name, file in index.items() if wanted(name)})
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
