"""Weights that are stored in FP8 or MXFP4, and are dequantised as they are read."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from layers._core import some
from zoo._errors import InputError
from zoo._pretrained.settings import Settings
from zoo._pretrained.tensors import CPU, DTYPES, FLOAT8, INDICES, StoredTensor, Weight

QUANTISED = ("quantization_config", "quantization", "compression_config")
Block = tuple[int, int]  # the rows and columns that share a scale

_USUAL_BLOCK = 128, 128
_ADVICE = "Only FP8 and gpt-oss's MXFP4 are dequantised. Load the unquantised model."
# In every format a weight is its stored value times its scale, whether or not the name says "inv".
_SCALES = "{name}_scale_inv", "{name}_scale", "{module}.scale", "{module}.qscale_weight"
_SCALE_DTYPES = {*DTYPES, "U8", "F8_E8M0"}  # the last two hold exponents
# For kernels that quantise activations or the cache, as ours do not.
_ACTIVATION_SCALES = re.compile(r".*[._]((input|output|activation|q|k|v|kv|prob)_scale(_ub)?|qscale_act)")
# Tensors that give a format away where config.json does not name it, as when that is in a file of its own.
_MARKS = {"weight_scale_2": "NVFP4", "weight_global_scale": "NVFP4", "qweight": "GPTQ or AWQ"}
_MARKS |= dict.fromkeys(("absmax", "SCB"), "bitsandbytes")
_E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0  # FP4's magnitudes; its top bit is the sign
_GROUP = 32  # MXFP4 values that share an exponent


def unquantised(keys: dict[str, Any]) -> dict[str, Any]:
    """A config.json without its keys about quantisation."""
    kept = {key: x for key, x in keys.items() if key not in QUANTISED}
    return kept | ({"text_config": unquantised(text)} if isinstance(text := keys.get("text_config"), dict) else {})


def block_sizes(keys: dict[str, Any], origin: str) -> list[Block]:
    """Those that a config.json allows for FP8 scales. It refuses the quantisations that cannot be read."""
    places = [keys, *([text] if isinstance(text := keys.get("text_config"), dict) else [])]
    found = [(key, place[key]) for place in places for key in QUANTISED if place.get(key)]
    return [block for key, about in found for block in _blocks(key, about, origin)] or [_USUAL_BLOCK]


def _blocks(key: str, about: Any, origin: str) -> list[Block]:
    settings = Settings(about if isinstance(about, dict) else {}, f'"{key}" in {origin}')
    method = settings.get("quant_method", str, "").lower()
    if method in ("fp8", "fbgemm_fp8", "mxfp8"):
        return [_block(settings, "weight_block_size", (1, _GROUP) if method == "mxfp8" else _USUAL_BLOCK)]
    if method == "mxfp4":
        return []
    if method == "compressed-tensors":
        return _compressed_blocks(settings, origin)
    if method.startswith("modelopt") and (algorithm := settings.get("quant_algo", str, "")).startswith("FP8"):
        return []
    if method.startswith("modelopt"):
        method = f"{method} ({algorithm})"
    elif not method and (settings.values.get("load_in_4bit") or settings.values.get("load_in_8bit")):
        method = "bitsandbytes"
    elif not method:
        method = "MLX" if settings.values.keys() >= {"bits", "group_size"} else f"{json.dumps(about):.100}"
    raise InputError(f'{origin} has a "{key}": the weights are quantised with {method}. {_ADVICE}')


def _compressed_blocks(settings: Settings, origin: str) -> list[Block]:
    def refuse(what: str) -> InputError:
        return InputError(f"{origin} says that the weights are quantised with compressed-tensors ({what}). {_ADVICE}")

    if settings.get("transform_config", dict, {}):
        raise refuse("with rotations")
    if (sparse := settings.get("sparsity_config", dict, {}).get("format", "dense")) != "dense":
        raise refuse(str(sparse))
    groups, blocks = Settings(settings.get("config_groups", dict, {}), settings.origin), []
    for name in groups.values:
        weights = Settings(Settings(groups.get(name, dict), groups.origin).get("weights", dict, {}), groups.origin)
        kind = f"{weights.get('type', str, 'int')}{weights.get('num_bits', int, 8)}"
        if weights.values and (kind != "float8" or not weights.get("symmetric", bool, True)):
            raise refuse(f"{settings.values.get('format')}, {kind}")
        group = weights.get("group_size", int, 0)
        blocks.append((1, group) if group > 0 else _block(weights, "block_structure", _USUAL_BLOCK))
    return blocks


def _block(settings: Settings, key: str, default: Block) -> Block:
    sizes = settings.get(key, list, list(default))
    if len(sizes) != 2 or not all(type(n) is int and 0 < n < 2**31 for n in sizes):
        raise InputError(f'"{key}" of {settings.origin} must be two positive whole numbers, got {json.dumps(sizes)}.')
    return sizes[0], sizes[1]


def dequantised(
    tensors: Mapping[str, StoredTensor], keys: dict[str, Any], origin: str, buffers: bool = False
) -> dict[str, Weight]:
    """The weights that `tensors` hold, each joined with its scales. `buffers` lets indices and masks pass too."""
    blocks, found = block_sizes(keys, origin), dict[str, Weight](tensors)
    for name, x in tensors.items():
        scales = (spelling.format(name=name, module=name.removesuffix(".weight")) for spelling in _SCALES)
        if x.dtype in FLOAT8 and (scale := next((each for each in scales if each in found), None)):
            found[name] = _float8(x, tensors[scale], blocks, origin)
            del found[scale]
        elif x.dtype == "U8" and name.endswith("_proj_blocks"):
            weight = name.removesuffix("_blocks")
            if (scale := f"{weight}_scales") in found and weight not in found:
                found[weight] = _mxfp4(x, tensors[scale], origin)
                del found[name], found[scale]
    if len(found) < len(tensors) or unquantised(keys) != keys:
        found = {name: x for name, x in found.items() if not _ACTIVATION_SCALES.fullmatch(name)}
    if method := next((_MARKS[end] for name in found if (end := name.rpartition(".")[2]) in _MARKS), None):
        raise InputError(f"{origin} holds weights that are quantised with {method}. {_ADVICE}")
    plain = DTYPES.keys() | (INDICES.keys() if buffers else set())
    if odd := [
        f"{name} ({x.dtype})" for name, x in found.items() if isinstance(x, StoredTensor) and x.dtype not in plain
    ]:
        raise InputError(
            f"{origin} holds quantised or integer tensors that cannot be read, or that lack their scales: {some(odd)}. "
            f"{_ADVICE}"
        )
    return found


@dataclass(frozen=True)
class _Float8(Weight):
    """Matrices [..., rows, columns], with a scale for each block. Those at the edges may be cut short."""

    values: StoredTensor
    scales: StoredTensor  # [..., blocks down, blocks across]
    block: Block

    def rows(self, start: int, stop: int, device: torch.device) -> Tensor:
        height, down, row = self.shape[-2], self.scales.shape[-2], torch.arange(start, stop, device=CPU)
        band = row // height * down + row % height // self.block[0]
        band = band.clamp(max=math.prod(self.scales.shape[:-1]) - 1)  # one scale may serve all the matrices
        first = int(band[0])
        scales = _as_factors(self.scales.rows(first, int(band[-1]) + 1, CPU))[band - first].to(device)
        if scales.shape[1] > 1:
            scales = scales.repeat_interleave(self.block[1], 1)[:, : self.width]
        return _as_float32(self.values.rows(start, stop, device)).mul_(scales)


def _float8(values: StoredTensor, scales: StoredTensor, blocks: list[Block], origin: str) -> Weight:
    def of(block: Block, shape: tuple[int, ...]) -> Weight:
        grid = replace(scales, shape=shape)
        return _Float8(values.name, values.shape, values.nbytes + scales.nbytes, values, grid, block)

    if len(values.shape) > 1 and scales.dtype in _SCALE_DTYPES:
        lead, (rows, columns) = values.shape[:-2], values.shape[-2:]
        if math.prod(scales.shape) == 1:
            return of((rows, columns), (1, 1))
        if scales.shape in (lead, (*lead, 1)):
            return of((rows, columns), (*lead, 1, 1))
        if scales.shape == (*lead, rows):
            return of((1, columns), (*lead, rows, 1))
        # The config's size comes first: 192 rows with two scales are a block of 128 and one of 64, not two of 96.
        for block in (*blocks, (1, columns), (rows, columns)):
            if scales.shape == (*lead, -(-rows // block[0]), -(-columns // block[1])):
                return of(block, scales.shape)
    raise InputError(
        f"{scales.name} of {origin} is {scales.dtype} {list(scales.shape)}, which are not the scales of "
        f"{list(values.shape)} by tensor, by row or by blocks of {blocks[0][0]} × {blocks[0][1]}. Check the size of "
        "blocks in its config.json, or load the unquantised model."
    )


@dataclass(frozen=True)
class _Fp4(Weight):
    """Two values in each byte, the first in the low bits, and a power of two for each 32."""

    values: StoredTensor  # [..., rows, columns / 2]
    exponents: StoredTensor  # [..., rows, columns / 32]

    def rows(self, start: int, stop: int, device: torch.device) -> Tensor:
        signed = torch.tensor([*_E2M1, *(-x for x in _E2M1)], dtype=torch.float32, device=device)
        pairs = torch.cartesian_prod(signed, signed).flip(1).contiguous().view(torch.int64).flatten()  # by byte
        values = pairs.index_select(0, self.values.rows(start, stop, device).flatten().int()).view(torch.float32)
        scales = _as_factors(self.exponents.rows(start, stop, CPU)).to(device)
        return values.view(-1, _GROUP).mul_(scales.view(-1, 1)).view(-1, self.width)


@dataclass(frozen=True)
class _Transposed(Weight):
    """It is read whole and in the order of the file, which is that of our parameters."""

    stored: Weight

    def rows(self, start: int, stop: int, device: torch.device) -> Tensor:
        raise InputError(f"{self.name} is in gpt-oss's MXFP4, which does not fit this family. {_ADVICE}")

    def read_as(self, dtype: torch.dtype, device: torch.device = CPU) -> Tensor:
        return self.stored.read_as(dtype, device).mT


def _mxfp4(blocks: StoredTensor, exponents: StoredTensor, origin: str) -> Weight:
    if len(blocks.shape) != 4 or blocks.shape != (*exponents.shape, _GROUP // 2) or exponents.dtype != "U8":
        raise InputError(
            f"{blocks.name} of {origin} is {list(blocks.shape)}, and its scales are {exponents.dtype} "
            f"{list(exponents.shape)}. MXFP4 has a byte of scale for each 16 of values. Load the unquantised model."
        )
    (experts, rows, groups), size = exponents.shape, blocks.nbytes + exponents.nbytes
    values = replace(blocks, shape=(experts, rows, groups * _GROUP // 2))
    stored = _Fp4(blocks.name, (experts, rows, groups * _GROUP), size, values, exponents)
    return _Transposed(blocks.name, (experts, groups * _GROUP, rows), size, stored)


def _as_factors(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e8m0fnu).float() if scales.dtype == torch.uint8 else scales.float()


def _as_float32(x: Tensor) -> Tensor:
    """On a CPU, a table of FP8's 256 values is several times quicker than the cast."""
    table = torch.arange(256, dtype=torch.uint8, device=CPU).view(x.dtype).float().to(x.device)
    return table.index_select(0, x.view(torch.uint8).flatten().int()).view(x.shape)
