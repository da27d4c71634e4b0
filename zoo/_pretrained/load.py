"""Load a checkpoint in the format of transformers."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from layers import Rope
from layers._core import dtype_for, some
from zoo._data.tokenize.tokenizer import TOKENIZER_FILES, Tokenizer
from zoo._errors import InputError
from zoo._head_start import head_start
from zoo._models.model import Model, place
from zoo._pretrained.config_file import CONFIG, read_config
from zoo._pretrained.extend import extended
from zoo._pretrained.families import find_family
from zoo._pretrained.family import Family, Link
from zoo._pretrained.mistaken import other_head
from zoo._pretrained.progress import progress
from zoo._pretrained.source import find
from zoo._pretrained.tensors import DTYPES, StoredTensor, find_tensors


def load(
    name: str | os.PathLike[str],
    *,
    dtype: torch.dtype = torch.float32,
    device: str | torch.device | None = None,
    revision: str | None = None,
    mesh: Any = None,
    max_length: int | None = None,
    rope_scaling: str | Rope | None = None,
) -> tuple[Model, dict[str, Tensor]]:
    """The model and the parameters in a folder, or on the Hugging Face Hub at the branch, tag or commit `revision`.

    They go to `device`, by default the CPU. With `mesh`, each rank keeps only its share, on the mesh's device.
    `max_length` extends the context, by the `rope_scaling` "linear", "dynamic", "yarn", "llama3" or "longrope", or with
    a `layers.Rope` of your own. No weight changes, and `save` records it.

    >>> model, params = load("HuggingFaceTB/SmolLM2-135M", dtype=torch.bfloat16)
    >>> params["embed.weight"].shape
    torch.Size([49152, 576])
    """
    if dtype not in DTYPES.values():
        raise InputError(f"dtype must be one of {', '.join(map(str, DTYPES.values()))}; got {dtype!r}.")
    try:
        first_stop = torch.empty(0, device=device or "cpu").device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f'The device {device!r} cannot be used ({reason}). Choose another, such as "cpu".') from None

    first_stop = first_stop if mesh is None else torch.device("cpu")
    source = find(name, revision, CONFIG)
    try:
        model = Model(extended(read_config(source), max_length, rope_scaling))
        plan = _match(model, find_family(model.config.family, source.name), find_tensors(source), source.name)
    except InputError as error:
        if found := other_head(source.name, source.read_json(CONFIG)):
            raise InputError(f"{found} {error}") from None
        raise
    params: dict[str, Tensor] = {}
    size = sum(each.nbytes for _, stored in plan for each in stored)
    with head_start(shapes := model.shapes, device, mesh), progress(f"Loading {source.name}", size) as advance:
        for link, stored in plan:
            tensors = _read(link, stored, dtype_for(link.params[0], shapes, dtype), first_stop)
            params |= {key: place(_dense(x), device, mesh) for key, x in zip(link.params, tensors, strict=True)}
            del tensors  # free the unsharded copies before the next read
            advance(sum(each.nbytes for each in stored))
    return model, {key: params[key] for key in model.shapes}


def load_tokenizer(
    name: str | os.PathLike[str], *, revision: str | None = None, chat_template: str | os.PathLike[str] | None = None
) -> Tokenizer:
    """The tokenizer of a checkpoint in a folder or on the Hugging Face Hub. No weights are downloaded.

    `chat_template` takes the place of its own: "chatml", which has tools and reasoning, or the path of a Jinja file.

    >>> load_tokenizer("HuggingFaceTB/SmolLM2-135M").encode("Hello world")
    [19556, 905]
    """
    source = find(name, revision, "tokenizer.json")
    for file in sorted(source.files):
        if any(fnmatchcase(file, pattern) for pattern in TOKENIZER_FILES):
            source.fetch(file)
    tokenizer = Tokenizer._from_folder(source.folder, source.name)
    return tokenizer if chat_template is None else tokenizer._with_template(chat_template)


def _read(link: Link, stored: list[StoredTensor], dtype: torch.dtype, device: torch.device) -> Sequence[Tensor]:
    if not link.stacked:
        return link.read(*(each.read_into(torch.empty(each.shape, dtype=dtype, device=device)) for each in stored))
    whole = torch.empty(len(stored), *stored[0].shape, dtype=dtype, device=device)
    for row, each in zip(whole, stored, strict=True):
        each.read_into(row)
    return [whole]


def _dense(tensor: Tensor) -> Tensor:
    """The tensor, with dense memory of its own."""
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _match(
    model: Model, family: Family, found: dict[str, StoredTensor], origin: str
) -> list[tuple[Link, list[StoredTensor]]]:
    """Pair the parameters with stored tensors, or refuse, before any is loaded."""
    skipped = f"{family.buffers}|{family.unused(model.config)}"
    found = {name: stored for name, stored in found.items() if not re.fullmatch(skipped, name)}
    if odd := [f"{name} ({stored.dtype})" for name, stored in found.items() if stored.dtype not in DTYPES]:
        raise InputError(f"{origin} holds quantised or integer tensors: {some(odd)}. Load the unquantised model.")
    links = family.links(model.config, model.shapes)
    blanks = {name: torch.empty(shape, device="meta") for name, shape in model.shapes.items()}
    wanted = {name: tuple(blank.shape) for link in links for name, blank in link.store(blanks).items()}
    if not any(name.startswith(family.prefix) for name in found.keys() & wanted.keys()):
        found = {family.prefix + name if family.prefix + name in wanted else name: s for name, s in found.items()}

    if model.config.tie_embeddings:  # files hold a tied weight under either name, or both
        names = {link.params[0]: link.stored[0] for link in family.weights(model.config)}
        if head := found.pop(names["head.weight"], None):
            embed = found.setdefault(names["embed.weight"], head)
            if embed is not head and not torch.equal(embed.read(), head.read()):
                raise InputError(
                    f"{origin} ties its embeddings, but {head.name} differs from {embed.name}. "
                    f'To use both, set "tie_word_embeddings" to false in its {CONFIG}.'
                )

    faults = {
        "Missing": [name for name in wanted if name not in found],
        "Surplus": sorted(name for name in found if name not in wanted),
        "Wrong shape": [
            f"{name} is {list(found[name].shape)} and not {list(shape)}"
            for name, shape in wanted.items()
            if name in found and found[name].shape != shape
        ],
    }
    if report := "".join(f"{kind}: {some(names)}. " for kind, names in faults.items() if names):
        raise InputError(
            f"The tensors of {origin} do not fit its {CONFIG}. {report}"
            f"Check that the files are complete and belong to one {family.architecture}."
        )
    return [(link, [found[name] for name in link.stored]) for link in links]
