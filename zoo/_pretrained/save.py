"""Write a checkpoint in the format of transformers."""

import functools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from layers._core import is_balancing_bias, nf4, some
from zoo._atomic import staged
from zoo._data.tokenize.tokenizer import Tokenizer, tokenizer_files
from zoo._errors import InputError
from zoo._models.frozen import Dtypes
from zoo._models.model import Model
from zoo._pretrained.carried import Carried, follow_save, to_carry
from zoo._pretrained.classifiers import padding_as, warn_of_transformers
from zoo._pretrained.config_file import CONFIG, GENERATION, write_config
from zoo._pretrained.families import find_family
from zoo._pretrained.family import Link
from zoo._pretrained.progress import progress
from zoo._pretrained.source import read_json
from zoo._pretrained.tensors import DTYPES, INDEX, SINGLE, StoredTensor, Weight, is_shard_name
from zoo._pretrained.wrappers import PROCESSOR_FILES, wrapper_of

_SHARD_BYTES = 2_000_000_000  # one shard at a time is copied to the host


class Piece(NamedTuple):
    """Tensors that go into one shard together, and are only made when it is written."""

    names: tuple[str, ...]
    nbytes: int
    make: Callable[[], Iterable[Tensor]]  # on the CPU, contiguous, and sharing no memory


def save(
    model: Model,
    params: Mapping[str, Tensor],
    folder: str | os.PathLike[str],
    *,
    tokenizer: Tokenizer | None = None,
    carry: bool | str | os.PathLike[str] = True,
) -> None:
    """Write a checkpoint that `zoo.load` and transformers load. It replaces one in `folder`; other files stay.

    What `load` left in the model's checkpoint, such as a vision tower, is copied from there. `carry` names another
    checkpoint to take it from, and False saves the text model alone. A model with `labels` is saved as a sequence
    classifier.

    >>> import os, tempfile
    >>> model = zoo.Model(zoo.preset("tiny"))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(model, model.init(seed=0), folder)
    ...     sorted(os.listdir(folder))
    ['config.json', 'model.safetensors']
    """
    folder = Path(os.path.expanduser(folder))
    carried = _checked(model, folder, tokenizer, carry)
    _check_plain(model)
    _check_params(model, params)
    dtypes = {name: p.dtype for name, p in params.items()}
    _write(model, dtypes, params.__getitem__, folder, tokenizer, carried)
    if carried and carry is True:
        follow_save(model.config, folder)


def save_lazily(
    model: Model, dtypes: Dtypes, make: Callable[[str], Tensor], folder: Path, tokenizer: Tokenizer | None
) -> None:
    """`save` for parameters that are made by name as each is written, so that no second model is ever in memory."""
    _write(model, dtypes, make, folder, tokenizer, _checked(model, folder, tokenizer, carry=True))


def widest_dtype(dtypes: Dtypes) -> torch.dtype:
    """Of the floating parameters. A balancing bias is float32 in any model, so it does not count."""
    floats = {x for name, x in dtypes.items() if x.is_floating_point and not is_balancing_bias(name, dtypes)}
    return functools.reduce(torch.promote_types, floats)


def _write(
    model: Model,
    dtypes: Dtypes,
    make: Callable[[str], Tensor],
    folder: Path,
    tokenizer: Tokenizer | None,
    carried: Carried | None,
) -> None:
    dtype = widest_dtype(dtypes)
    sizes = {name: shape.numel() * dtypes[name].itemsize for name, shape in model.shapes.items()}
    texts = write_config(model.config, dtype, tokenizer.eos_id if tokenizer else None, carried and carried.keys)
    links = find_family(model.config.family, "The config").links(model.config, model.shapes)
    pieces, stale = [_of_link(link, make, sizes, carried) for link in links], _stale(folder, tokenizer is not None)
    if carried:
        pieces += [of_weight(name, weight, dtype) for name, weight in carried.weights().items()]
        stale += PROCESSOR_FILES * bool(wrapper_of(carried.keys))
    try:
        with staged(folder, CONFIG, stale) as new:
            for name, text in texts.items():
                (new / name).write_text(text)
            if tokenizer:
                padding_as(model.config, tokenizer).save(new)
            if carried:
                carried.copy_files(new)
            write_weights(pieces, new, f"Saving {folder}")
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot save to {folder} ({error}). Choose a writable folder with enough space.") from error
    if model.config.labels:
        warn_of_transformers(model.config, carried and carried.keys)


def check_savable(model: Model, folder: Path, tokenizer: Tokenizer | None = None) -> None:
    """Raise now what `save` would raise about these arguments, such as before a long run of training."""
    _checked(model, folder, tokenizer, carry=True)


def _checked(
    model: Model, folder: Path, tokenizer: Tokenizer | None, carry: bool | str | os.PathLike[str]
) -> Carried | None:
    if not isinstance(model, Model):
        raise InputError(f"Only a zoo.Model has a checkpoint format, got {type(model).__name__}. Use safetensors.")
    if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
        raise InputError(f"tokenizer must come from zoo.load_tokenizer, got {type(tokenizer).__name__}.")
    carried = to_carry(model.config, carry, folder)
    write_config(model.config, torch.float32, None, carried and carried.keys)
    _check_folder(folder)
    return carried


def _check_folder(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file. Name a folder to save to.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{nearest} is not writable. Choose another folder to save to.")
    if (folder / CONFIG).exists():
        with suppress(InputError):
            if "model_type" in read_json(folder / CONFIG):
                return
        raise InputError(f"{folder / CONFIG} is not a model's and would be overwritten. Move it or save elsewhere.")


def _check_plain(model: Model) -> None:
    if hasattr(model._module, "_needed"):
        raise InputError("This model is patched, and a checkpoint cannot hold patches. Save the plain one.")
    if any(name.endswith(".lora_a") for name in model.shapes):
        raise InputError(
            "This model has adapters, which a checkpoint has no place for. Merge them first, with "
            "zoo.save(*zoo.lora.merge(model, params), folder), or write only them with zoo.lora.save."
        )


def _check_params(model: Model, params: Mapping[str, Tensor]) -> None:
    if not isinstance(params, Mapping):
        raise InputError(f"params must be a dict from names to tensors, got {type(params).__name__}.")
    faults = {"Missing": model.shapes.keys() - params.keys(), "Surplus": params.keys() - model.shapes.keys()}
    if report := "".join(f" {kind}: {some(sorted(names))}." for kind, names in faults.items() if names):
        raise InputError(f"params must have the names in `model.shapes`.{report}")
    for name, p in params.items():
        if isinstance(p, Tensor) and nf4.is_packed(p) and p.shape == nf4.packed_shape(model.shapes[name]):
            raise InputError(
                f"{name} is in 4 bits, which a checkpoint has no place for. Write the adapters with zoo.lora.save, and "
                "merge them into the model as it loads without quantize."
            )
        if not isinstance(p, Tensor) or p.dtype not in DTYPES.values() or p.is_meta:
            found = f"{p.dtype} on {p.device}" if isinstance(p, Tensor) else type(p).__name__
            raise InputError(f"{name} must be a tensor with floating-point data of 16 bits or more, got {found}.")
        if hasattr(p, "placements"):
            raise InputError(f"{name} is a DTensor. Call parallel.gather(params) on every rank, then save on one.")
        if p.shape != model.shapes[name]:
            raise InputError(f"{name} has shape {list(p.shape)}, but the model needs {list(model.shapes[name])}.")


def _stale(folder: Path, with_tokenizer: bool) -> list[str]:
    """The files that belong to the checkpoint now in `folder`."""
    names = [GENERATION, SINGLE, INDEX]
    names += [path.name for path in folder.glob("*") if re.fullmatch(r"model-\d{5}-of-\d{5,}\.safetensors", path.name)]
    with suppress(InputError, KeyError, AttributeError):  # no index, or a damaged one
        names += [file for file in read_json(folder / INDEX)["weight_map"].values() if is_shard_name(file)]
    if with_tokenizer:
        names += [path.relative_to(folder).as_posix() for path in tokenizer_files(folder)]
    return names


def _of_link(link: Link, param: Callable[[str], Tensor], sizes: Mapping[str, int], carried: Carried | None) -> Piece:
    def make() -> Iterable[Tensor]:  # always a copy: safetensors refuses tensors that are strided or share memory
        tensors = link.store({name: param(name) for name in link.params}).values()
        return (x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for x in tensors)

    names = tuple(map(carried.spelt, link.stored)) if carried else link.stored
    return Piece(names, sum(sizes[name] for name in link.params), make)


def of_weight(name: str, weight: Weight, dtype: torch.dtype) -> Piece:
    """`dtype` is for a weight that was quantised. Any other stays as it is stored."""
    if isinstance(weight, StoredTensor):
        return Piece((name,), weight.nbytes, lambda: [weight.read()])
    return Piece((name,), math.prod(weight.shape) * dtype.itemsize, lambda: [weight.read_as(dtype).contiguous()])


def write_weights(pieces: list[Piece], folder: Path, title: str) -> None:
    from huggingface_hub import split_state_dict_into_shards_factory  # slow to import

    by_name = {piece.names[0]: piece for piece in pieces}
    split = split_state_dict_into_shards_factory(
        by_name,
        get_storage_size=lambda piece: piece.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_SHARD_BYTES,
    )
    with progress(title, split.metadata["total_size"]) as advance:
        for file, names in split.filename_to_tensors.items():
            _write_shard(shard := [by_name[name] for name in names], folder / file)
            advance(sum(piece.nbytes for piece in shard))
    if split.is_sharded:
        files = {name: split.tensor_to_filename[piece.names[0]] for piece in pieces for name in piece.names}
        index = {"metadata": split.metadata, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _write_shard(pieces: list[Piece], path: Path) -> None:
    tensors = {name: x for piece in pieces for name, x in zip(piece.names, piece.make(), strict=True)}
    save_file(tensors, path, metadata={"format": "pt"})
