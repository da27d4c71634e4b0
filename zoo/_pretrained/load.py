"""Load a checkpoint in the format of transformers."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

import layers
from layers import Rope
from layers._core import dtype_for
from parallel._internal import Channel, agree, as_mesh, from_own_rows
from zoo._data.tokenize.tokenizer import Tokenizer
from zoo._errors import InputError
from zoo._head_start import head_start
from zoo._models.frozen import Dtypes, check_nf4, narrow_dtypes, stored_as
from zoo._models.model import Model, place, sharding_mesh
from zoo._models.score_head import SCORE, no_language_head
from zoo._pretrained.config_file import CONFIG, read_config
from zoo._pretrained.copies import agreed_revision, check_same_weights, readers_of
from zoo._pretrained.extend import extended
from zoo._pretrained.family import Link
from zoo._pretrained.matching import match
from zoo._pretrained.mistaken import other_head
from zoo._pretrained.progress import progress
from zoo._pretrained.shares import can_read_in_part, part_of
from zoo._pretrained.source import find
from zoo._pretrained.tensors import DTYPES, Weight


def load(
    name: str | os.PathLike[str],
    *,
    dtype: torch.dtype = torch.float32,
    device: str | torch.device | None = None,
    revision: str | None = None,
    mesh: Any = None,
    max_length: int | None = None,
    rope_scaling: str | Rope | None = None,
    quantize: Literal["nf4"] | None = None,
    labels: int | None = None,
) -> tuple[Model, dict[str, Tensor]]:
    """The model and the parameters in a folder, or on the Hugging Face Hub at the branch, tag or commit `revision`.

    They go to `device`, by default the CPU. With `mesh`, each rank keeps only its share, on the mesh's device.
    `max_length` extends the context, by the `rope_scaling` "linear", "dynamic", "yarn", "llama3" or "longrope", or with
    a `layers.Rope` of your own. No weight changes, and `save` records it.

    A checkpoint with vision gives its text model, and weights in FP8 or MXFP4 are dequantised. With
    `quantize="nf4"`, the blocks' matrices are packed into 4 bits as they are read. They can take adapters, but cannot
    be trained themselves.

    With `labels`, a language model becomes a classifier for `zoo.scores`: a new head for so many scores, as `init`
    draws it, takes the place of its own. A sequence classifier's checkpoint loads with the head that it has.

    >>> model, params = load("HuggingFaceTB/SmolLM2-135M", dtype=torch.bfloat16)
    >>> params["embed.weight"].shape
    torch.Size([49152, 576])
    """
    if dtype not in DTYPES.values():
        raise InputError(f"dtype must be one of {', '.join(map(str, DTYPES.values()))}; got {dtype!r}.")
    if quantize not in (None, "nf4"):
        raise InputError(f'quantize must be "nf4" or None; got {quantize!r}.')

    def packed(model: Model) -> Dtypes:
        narrow = narrow_dtypes(model._module, model.shapes, quantize) if quantize else {}
        return {key: x for key, x in narrow.items() if x == torch.uint8}

    return load_as(packed, name, dtype, device, revision, mesh, max_length, rope_scaling, labels=labels, any_head=True)


def load_as(
    choose: Callable[[Model], Dtypes],
    name: str | os.PathLike[str],
    dtype: torch.dtype = torch.float32,
    device: str | torch.device | None = None,
    revision: str | None = None,
    mesh: Any = None,
    max_length: int | None = None,
    rope_scaling: str | Rope | None = None,
    channel: Channel | None = None,
    *,
    labels: int | None = None,
    any_head: bool = False,
) -> tuple[Model, dict[str, Tensor]]:
    """`load`, with other dtypes for some parameters. `channel` has the ranks that load it, by default the mesh's.

    Without `any_head`, the caller needs a language model, and a classifier is refused before any weight is read.
    """
    try:
        first_stop = torch.empty(0, device=device or "cpu").device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f'The device {device!r} cannot be used ({reason}). Choose another, such as "cpu".') from None

    first_stop = first_stop if mesh is None else torch.device("cpu")
    channel = channel or readers_of(name, None if mesh is None else as_mesh(mesh), "zoo.load")
    revision = agreed_revision(name, revision, CONFIG, channel)
    with channel.patiently():
        source = find(name, revision, CONFIG)
        try:
            model, plan = match(extended(read_config(source), max_length, rope_scaling), source, labels)
        except InputError as error:
            if found := other_head(source.name, source.read_json(CONFIG)):
                raise InputError(f"{found} {error}") from None
            raise
    if model.config.labels and not any_head:
        raise no_language_head(f"{source.name} is a classifier ({source.read_json(CONFIG)['architectures'][0]})")
    if channel.mesh is not None:
        agree(channel.mesh, {f"the model's {field}": repr(x) for field, x in vars(model.config).items()})
    check_same_weights(source, (each for _, stored in plan for each in stored), channel)
    params: dict[str, Tensor] = {}
    size = sum(each.nbytes for _, stored in plan for each in stored)
    shapes = model.shapes
    dtypes = {key: dtype_for(key, shapes, dtype) for key in shapes} | choose(model)
    if torch.uint8 in dtypes.values():
        check_nf4()

    def read(link: Link, stored: list[Weight]) -> Iterator[Tensor]:
        wanted = {dtypes[key] for key in link.params}
        exact = len(wanted) > 1 or torch.uint8 in wanted
        tensors = _read(link, stored, torch.float32 if exact else wanted.pop(), first_stop)
        for key, x in zip(link.params, tensors, strict=True):
            if dtypes[key] == torch.uint8 and mesh is not None:  # a GPU quantises far faster than the host
                x = x.to(as_mesh(mesh).device)
            yield _dense(stored_as(x, dtypes[key]))

    def placed(link: Link, stored: list[Weight]) -> list[Tensor]:
        if (over := sharding_mesh(device, mesh)) is None or not can_read_in_part(link, stored):
            return [place(x, device, mesh) for x in read(link, stored)]
        count = shapes[link.params[0]][0]
        return [from_own_rows(lambda rows: next(read(link, part_of(link, stored, rows))), count, over)]

    with head_start(shapes, device, mesh), progress(f"Loading {source.name}", size) as advance, channel.patiently():
        for link, stored in plan:
            params |= zip(link.params, placed(link, stored), strict=True)
            advance(sum(each.nbytes for each in stored))
    if model.config.labels and SCORE not in params:
        new = layers.init(nn.ModuleDict({"score": model._module.get_submodule("score")}), dtype=dtypes[SCORE])
        params[SCORE] = place(new[SCORE], device, mesh)
    return model, {key: params[key] for key in model.shapes}


def load_tokenizer(
    name: str | os.PathLike[str], *, revision: str | None = None, chat_template: str | os.PathLike[str] | None = None
) -> Tokenizer:
    """The tokenizer of a checkpoint in a folder or on the Hugging Face Hub. No weights are downloaded.

    `chat_template` takes the place of its own: "chatml", which has tools and reasoning, or the path of a Jinja file.

    >>> load_tokenizer("HuggingFaceTB/SmolLM2-135M").encode("Hello world")
    [19556, 905]
    """
    tokenizer = find(name, revision, "tokenizer.json").read_tokenizer()
    return tokenizer if chat_template is None else tokenizer._with_template(chat_template)


def _read(link: Link, stored: list[Weight], dtype: torch.dtype, device: torch.device) -> Sequence[Tensor]:
    if not link.stacked:
        return link.read(*(each.read_as(dtype, device) for each in stored))
    whole = torch.empty(len(stored), *stored[0].shape, dtype=dtype, device=device)
    for row, each in zip(whole, stored, strict=True):
        each.read_into(row)
    return [whole]


def _dense(tensor: Tensor) -> Tensor:
    """The tensor, with dense memory of its own."""
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
