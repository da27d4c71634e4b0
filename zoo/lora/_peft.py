"""Adapters on disk, in the format of peft."""

import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from layers._core import Params, check_params, some
from parallel._internal import beside, is_dtensor
from zoo._atomic import staged
from zoo._data.tokenize.tokenizer import Tokenizer, tokenizer_files
from zoo._errors import InputError, warn
from zoo._models.model import Model
from zoo._patterns import Patterns, matching
from zoo._pretrained.config_file import GENERATION
from zoo._pretrained.families import find_family
from zoo._pretrained.family import Link
from zoo._pretrained.mistaken import ADAPTER_CONFIG
from zoo._pretrained.source import find
from zoo._pretrained.stops import as_ids, stops_of, with_stops
from zoo._pretrained.tensors import DTYPES, open_tensors
from zoo._pretrained.vocabulary import rebuilt
from zoo.lora._adapt import adapted, adapters_of, joined, linear_layers, refused_by_peft
from zoo.lora._changes import changed_weights, remember_base
from zoo.lora._layer import adapters, is_adapter
from zoo.lora._whole import EMBED, PREFIX, cannot_store, of_experts, plan_whole, take_whole

CONFIG, WEIGHTS = ADAPTER_CONFIG, "adapter_model.safetensors"
_FORMATS = "1", "2"  # adapters alone; with whole weights too

# Settings that the tensors' names and shapes repeat, or that matter only to training. Any other must be off.
_HARMLESS = {
    "auto_mapping", "base_model_name_or_path", "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern",
    "layers_to_transform", "lora_dropout", "megatron_core", "peft_version", "qalora_group_size", "r", "rank_pattern",
    "revision", "target_modules", "task_type", "eva_config",
}  # fmt: skip
_READ = {"peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"}
_READ |= {"modules_to_save", "modules_to_tie", "ensure_weight_tying", "bias"}
_KEEP_THE_BASE = True, False, "gaussian", "eva", "orthogonal"  # other ways to start also change the base's weights


class _PeftLayer(NamedTuple):
    """One of transformers' linear layers, which may be several of ours side by side."""

    link: Link
    ours: list[str]  # the names of our layers
    transposed: bool  # stored as [inputs, outputs]

    def fused(self, parts: list[Tensor]) -> Tensor:
        """Our layers' [outputs, n] as theirs."""
        (x,) = self.link.write(*parts)
        return x.T if self.transposed else x

    def split(self, x: Tensor) -> list[Tensor]:
        return list(self.link.read(x.T if self.transposed else x))


def _peft_layers(model: Model, names: list[str]) -> dict[str, _PeftLayer]:
    """By transformers' name, the layers that hold any of our layers `names`."""
    shapes = {name: shape for name, shape in model.shapes.items() if not is_adapter(name)}
    layers = {}
    for link in find_family(model.config.family, "The config").links(model.config, shapes):
        ours = [name.removesuffix(".weight") for name in link.params]
        if set(ours) & set(names) and len(link.stored) == 1 and all(len(shapes[n]) == 2 for n in link.params):
            blanks = [torch.empty(shapes[name][0], 1, device="meta") for name in link.params]
            layers[link.stored[0].removesuffix(".weight")] = _PeftLayer(link, ours, link.write(*blanks)[0].shape[1] > 1)
    return layers


def adapted_peft_layers(model: Model) -> dict[str, _PeftLayer]:
    found = list(adapters(model._module))
    layers = _peft_layers(model, found)
    mapped = {name for layer in layers.values() for name in layer.ours if not refused_by_peft(model, name)}
    if unmapped := sorted({*found} - mapped):
        raise InputError(f"peft has no layer for the adapters of {some(unmapped)}. Leave them out, or merge and save.")
    return layers


def _rope(model: Model) -> str:
    """The RoPE settings, to store with the adapters: they only fit the RoPE of their training, which peft omits."""
    ropes = dict.fromkeys(filter(None, model.config._ropes()))
    return json.dumps([{"theta": float(x.theta), "scaling": x.scaling, "factor": float(x.factor)} for x in ropes])


def save(
    model: Model,
    params: Mapping[str, Tensor],
    folder: str | os.PathLike[str],
    *,
    base: str | None = None,
    also: Patterns | None = None,
    tokenizer: Tokenizer | None = None,
    revision: str | None = None,
) -> None:
    """Write the adapters and any other trained weights, for `zoo.lora.load` and peft.

    Args:
        base, revision: name the checkpoint that they were added to.
        also: the parameters to save whole, as peft's `modules_to_save`. By default, those that have changed since
            `add` or `load`.
        tokenizer: is saved too, as new tokens need, with the ids at which the model stops.

    >>> model = Model(preset("tiny", layers=1))
    >>> save(*zoo.lora.add(model, model.init()), "adapter")
    >>> import os
    >>> sorted(os.listdir("adapter"))
    ['adapter_config.json', 'adapter_model.safetensors']
    """
    found, layers = adapters_of(model, params), adapted_peft_layers(model)
    if any(is_dtensor(params[f"{name}.lora_a"]) for name in found):
        raise InputError("The adapters are DTensors. Gather the whole tensors on every rank, then save on one.")
    if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
        raise InputError(f"tokenizer must come from zoo.load_tokenizer, got {type(tokenizer).__name__}.")
    others = [name for name in model.shapes if not is_adapter(name)]
    names = changed_weights(model, params) if also is None else matching(also, others, "parameter")
    if also is None and (experts := of_experts(model, names)):  # an error here would lose the adapters too
        warn(f"Some trained weights are left out. {cannot_store(experts)}")
        names = [name for name in names if name not in experts]
    whole = plan_whole(model, names, layers)
    if sharded := [name for link in whole.links for name in link.params if is_dtensor(params[name])]:
        raise InputError(f"{sharded[0]} is a DTensor. Call parallel.gather(params) on every rank, then save on one.")
    tensors, sizes = whole.tensors(params), {}
    for theirs, layer in layers.items():
        # The adapters of layers that are stored as one become one adapter, whose rank is the sum of theirs.
        own = [name for name in layer.ours if name in found]
        a = torch.cat([params[f"{name}.lora_a"] for name in own])
        scale = found[own[0]].alpha / found[own[0]].rank
        blocks = [
            params[f"{name}.lora_b"] * (found[name].alpha / found[name].rank / scale)
            if name in found
            else a.new_zeros(model.shapes[f"{name}.weight"][0], 0)
            for name in layer.ours
        ]
        b = layer.fused(list(torch.block_diag(*blocks).split([len(block) for block in blocks])))
        sizes[theirs] = len(a), scale * len(a)
        tensors |= {f"{PREFIX}{theirs}.lora_A.weight": a, f"{PREFIX}{theirs}.lora_B.weight": b}
    tensors = {
        key: x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for key, x in tensors.items()
    }
    rank, alpha = min(sizes.values())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": None if base is None else str(base),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: size[0] for name, size in sizes.items() if size[0] != rank},
        "alpha_pattern": {name: size[1] for name, size in sizes.items() if size[1] != alpha},
        "target_modules": list(layers),
        "fan_in_fan_out": any(layer.transposed for layer in layers.values()),
    }
    config |= {"revision": revision} if revision else {}
    config |= {"modules_to_save": whole.modules} if whole.modules else {}
    config |= {"ensure_weight_tying": True} if whole.tied else {}
    metadata = {"format": "pt", "funczoo_format": _FORMATS[bool(names)], "rope": _rope(model)}
    path = Path(folder).expanduser()
    stale = [file.relative_to(path).as_posix() for file in tokenizer_files(path)] if tokenizer else []
    try:
        with staged(path, CONFIG, stale) as new:
            (new / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
            save_file(tensors, new / WEIGHTS, metadata)
            if tokenizer:
                tokenizer.save(new)
                stops = {"eos_token_id": list(dict.fromkeys([*stops_of(model.config), tokenizer.eos_id]))}
                generation = model.config.extras.get("generation_config", {}) | stops
                (new / GENERATION).write_text(json.dumps(generation, indent=2) + "\n")
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot save to {folder} ({error}). Choose a writable folder with enough space.") from error


def load(
    model: Model, params: Mapping[str, Tensor], name: str | os.PathLike[str], *, revision: str | None = None
) -> tuple[Model, Params]:
    """As `add`, with the adapters that `save` or peft wrote to a folder or to the Hugging Face Hub.

    Weights that were saved whole take the place of those in `params`. The model grows if they have new tokens.

    >>> model = Model(preset("tiny", layers=1))
    >>> save(*zoo.lora.add(model, model.init(), rank=2), "adapter")
    >>> load(model, model.init(), "adapter")[1]["blocks.0.mlp.up.lora_a"].shape
    torch.Size([2, 128])
    """
    check_params(model._module, params)
    source = find(name, revision, CONFIG)
    config = source.read_json(CONFIG)
    _check_config(config, source.name)
    stored, metadata = open_tensors(source.fetch(WEIGHTS))
    _check_metadata(metadata, model, source.name)
    linear_layers(model)  # refuses a model that can take no adapters
    changes, whole = take_whole(model, stored, config, source.name)
    if GENERATION in source.files:
        stopping = with_stops(model.config, as_ids(source.read_json(GENERATION).get("eos_token_id")))
        changes |= {} if stopping.extras == model.config.extras else {"extras": stopping.extras}
    model, base = rebuilt(model, **changes) if changes else model, dict(params)
    like = {name: base.get(name, base[EMBED]) for name in model.shapes}  # a head that is no longer tied is new
    params = like | {name: beside(x.to(like[name].dtype).contiguous(), like[name]) for name, x in whole.items()}
    if changes.get("tie_embeddings") is False:  # a step that donates needs two tensors
        params |= {name: x.clone() for name, x in params.items() if x is base[EMBED]}
    sizes, new = {}, {}
    for theirs, layer in _peft_layers(model, linear_layers(model)).items():
        keys = [f"{PREFIX}{theirs}.lora_{key}.weight" for key in "AB"]
        if not all(key in stored and stored[key].dtype in DTYPES for key in keys):
            continue
        a, b = (stored.pop(key).read().double() for key in keys)
        shapes = [model.shapes[name] for name in layer.link.params]
        if a.shape[1:] != shapes[0][1:] or b.shape != (sum(shape[0] for shape in shapes), len(a)):
            raise InputError(
                f"The adapter of {theirs} in {source.name} is {list(b.shape)} by {list(a.shape)}, which does not fit "
                f"this model. It was made for {config.get('base_model_name_or_path') or 'another'}."
            )
        patterns = (config.get("alpha_pattern") or {}).items()
        fitting = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", theirs))
        alpha = next(fitting, config.get("lora_alpha", 8)) * (len(a) ** 0.5 if config.get("use_rslora") else 1)
        for ours, part in zip(layer.ours, layer.split(b), strict=True):
            sizes[ours], new[f"{ours}.lora_a"], new[f"{ours}.lora_b"] = (len(a), alpha), a.clone(), part
    if stored or not sizes:
        raise InputError(
            f"{source.name} holds tensors that are not this model's weights, nor adapters of its linear layers: "
            f"{some(sorted(stored)) or 'it is empty'}. Merge it in peft, and load the result with zoo.load."
        )
    model = adapted(model, sizes)
    remember_base(model, like)
    return model, joined(model, params, new)


def _check_metadata(metadata: dict[str, str], model: Model, origin: str) -> None:
    if (version := metadata.get("funczoo_format", _FORMATS[0])) not in _FORMATS:
        raise InputError(
            f"{origin} has format {version}, and this version reads up to {_FORMATS[-1]}. Upgrade funczoo."
        )
    if (trained := metadata.get("rope", _rope(model))) != _rope(model):
        warnings.warn(
            f"The adapters in {origin} were trained with the RoPE {trained}, but this model has {_rope(model)}. For "
            "the model that was trained, give zoo.load the same max_length and rope_scaling.",
            stacklevel=3,
        )


def _check_config(config: dict[str, Any], origin: str) -> None:
    odd = [key for key, value in config.items() if key not in _HARMLESS | _READ and value and value != "none"]
    odd += ["peft_type"] * (config.get("peft_type") != "LORA")
    odd += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _KEEP_THE_BASE)
    saved = config.get("modules_to_save") or []
    odd += ["modules_to_save"] * (not isinstance(saved, list) or not all(isinstance(name, str) for name in saved))
    if odd:
        raise InputError(
            f"{origin} sets {odd[0]} to {config.get(odd[0])!r}, and only plain LoRA is implemented. "
            "Merge it in peft, and load the result with zoo.load."
        )
