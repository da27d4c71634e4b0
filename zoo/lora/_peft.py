"""Adapters on disk, in the format of peft."""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from layers._core import Params, check_params, nf4, some
from parallel._internal import Channel, beside, is_dtensor, mesh_of
from zoo._atomic import staged
from zoo._data.tokenize.tokenizer import Tokenizer, tokenizer_files
from zoo._errors import InputError, warn
from zoo._models.model import Model, narrowest_matrix
from zoo._models.score_head import SCORE
from zoo._patterns import Patterns, matching
from zoo._pretrained.adapter_names import for_its_class, for_text_model
from zoo._pretrained.classifiers import padding_as, warn_of_transformers
from zoo._pretrained.config_file import CARRIED, GENERATION
from zoo._pretrained.copies import agreed_revision, check_same_weights, readers_of
from zoo._pretrained.mistaken import ADAPTER_CONFIG
from zoo._pretrained.source import Source, find
from zoo._pretrained.stops import as_ids, stops_of, with_stops
from zoo._pretrained.tensors import StoredTensor, open_tensors
from zoo._pretrained.vocabulary import rebuilt
from zoo.lora._adapt import adapted, adapters_of, joined, linear_layers
from zoo.lora._changes import changed_weights, remember_base
from zoo.lora._head import check_head, recorded, restored, warn_of_idle_head
from zoo.lora._layer import is_adapter
from zoo.lora._matrices import Reader, as_one, flattened
from zoo.lora._theirs import adapted_peft_layers, in_memory, keys_of
from zoo.lora._whole import EMBED, cannot_store, of_experts, plan_whole, take_whole

CONFIG, WEIGHTS = ADAPTER_CONFIG, "adapter_model.safetensors"
_FORMATS = "1", "2", "3"  # adapters of linear layers alone; also whole weights or those of experts; a classifier's

# Settings that the tensors' names and shapes repeat, or that matter only to training. Any other must be off.
_HARMLESS = {
    "auto_mapping", "base_model_name_or_path", "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern",
    "layers_to_transform", "lora_dropout", "megatron_core", "peft_version", "qalora_group_size", "r", "rank_pattern",
    "revision", "target_modules", "task_type", "eva_config",
}  # fmt: skip
_READ = {"peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"}
_READ |= {"modules_to_save", "modules_to_tie", "ensure_weight_tying", "bias", "target_parameters"}
_KEEP_THE_BASE = True, False, "gaussian", "eva", "orthogonal"  # other ways to start also change the base's weights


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
            `add` or `load`. A classifier's head is always saved.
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
    if labels := model.config.labels:
        if also is None and SCORE not in names:
            warn_of_idle_head(params)
        names = [*names, SCORE]
    whole = plan_whole(model, names, layers)
    if sharded := [name for link in whole.links for name in link.params if is_dtensor(params[name])]:
        raise InputError(f"{sharded[0]} is a DTensor. Call parallel.gather(params) on every rank, then save on one.")
    packed = [name for link in whole.links for name in link.params if nf4.is_packed(params[name])]
    dense = {name: nf4.as_dense(params[name], model.shapes[name][-1], torch.float32) for name in packed}
    tensors, sizes = whole.tensors({**params, **dense}), {}
    for theirs, layer in layers.items():
        matrices = as_one(layer, found, params)
        sizes[layer.parameter or theirs] = matrices.rank, matrices.alpha
        tensors |= zip(keys_of(theirs, layer, layers), flattened(matrices), strict=True)
    tensors = {
        key: x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for key, x in tensors.items()
    }
    rank, alpha = min(sizes.values())
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if labels else "CAUSAL_LM",
        "base_model_name_or_path": None if base is None else str(base),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: size[0] for name, size in sizes.items() if size[0] != rank},
        "alpha_pattern": {name: size[1] for name, size in sizes.items() if size[1] != alpha},
        "target_modules": [theirs for theirs, layer in layers.items() if not layer.parameter],
        "fan_in_fan_out": any(layer.transposed and not layer.parameter for layer in layers.values()),
    }
    parameters = [layer.parameter for layer in layers.values() if layer.parameter]
    config |= {"target_parameters": parameters} if parameters else {}
    config |= {"revision": revision} if revision else {}
    config |= {"modules_to_save": whole.modules} if whole.modules else {}
    config |= {"ensure_weight_tying": True} if whole.tied else {}
    tensors, config = for_its_class(model.config, tensors, config)
    metadata = {"format": "pt", "funczoo_format": _FORMATS[bool(names or parameters)], "rope": _rope(model)}
    metadata |= {"funczoo_format": _FORMATS[2], "classifier": recorded(model.config)} if labels else {}
    path = Path(folder).expanduser()
    stale = [file.relative_to(path).as_posix() for file in tokenizer_files(path)] if tokenizer else []
    try:
        with staged(path, CONFIG, stale) as new:
            (new / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
            save_file(tensors, new / WEIGHTS, metadata)
            if tokenizer:
                padding_as(model.config, tokenizer).save(new)
            if tokenizer and not labels:
                stops = {"eos_token_id": list(dict.fromkeys([*stops_of(model.config), tokenizer.eos_id]))}
                generation = model.config.extras.get("generation_config", {}) | stops
                (new / GENERATION).write_text(json.dumps(generation, indent=2) + "\n")
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot save to {folder} ({error}). Choose a writable folder with enough space.") from error
    if labels:
        warn_of_transformers(model.config, model.config.extras.get(CARRIED, {}).get("config"))


def load(
    model: Model, params: Mapping[str, Tensor], name: str | os.PathLike[str], *, revision: str | None = None
) -> tuple[Model, Params]:
    """As `add`, with the adapters that `save` or peft wrote to a folder or to the Hugging Face Hub.

    Weights that were saved whole take the place of those in `params`. The model grows if they have new tokens.
    A classifier's adapters need a model that was loaded with as many `labels`.

    >>> model = Model(preset("tiny", layers=1))
    >>> save(*zoo.lora.add(model, model.init(), rank=2), "adapter")
    >>> load(model, model.init(), "adapter")[1]["blocks.0.mlp.up.lora_a"].shape
    torch.Size([2, 128])
    """
    check_params(model._module, params)
    channel = readers_of(name, mesh_of(list(params.values())), "zoo.lora.load")
    source, config, stored, metadata = open_adapter(name, revision, channel)
    _check_metadata(metadata, model, source.name)
    stored, config = for_text_model(model.config, stored, config, source.name)
    linear_layers(model)  # refuses a model that can take no adapters
    stored = {in_memory(model, key): x for key, x in stored.items()}
    check_head(model.config, stored, source.name)
    changes, whole = take_whole(model, stored, config, source.name)
    if model.config.labels:
        extras = restored(model.config, metadata.get("classifier", "{}"), source.name)
        changes |= {} if extras == model.config.extras else {"extras": extras}
    elif GENERATION in source.files:
        stopping = with_stops(model.config, as_ids(source.read_json(GENERATION).get("eos_token_id")))
        changes |= {} if stopping.extras == model.config.extras else {"extras": stopping.extras}
    model, base = rebuilt(model, **changes) if changes else model, dict(params)
    like = {name: base.get(name, base[EMBED]) for name in model.shapes}  # a head that is no longer tied is new
    dense = narrowest_matrix(base)
    dtypes = {name: dense if nf4.is_packed(like[name]) else like[name].dtype for name in whole}
    params = like | {name: beside(x.to(dtypes[name]).contiguous(), like[name]) for name, x in whole.items()}
    if changes.get("tie_embeddings") is False:  # a step that donates needs two tensors
        params |= {name: x.clone() for name, x in params.items() if x is base[EMBED]}
    ours = {"funczoo_format": metadata.get("funczoo_format")}
    found = Reader(model, stored, config | ours, source.name).adapters()
    sizes = {name: (x.rank, x.alpha) for name, x in found.items()}
    new = {f"{name}.lora_{key}": getattr(x, key) for name, x in found.items() for key in "ab"}
    if stored or not sizes:
        raise InputError(
            f"{source.name} holds tensors that are not this model's weights, nor adapters of its linear layers: "
            f"{some(sorted(stored)) or 'it is empty'}. Merge it in peft, and load the result with zoo.load."
        )
    model = adapted(model, sizes)
    remember_base(model, like)
    return model, joined(model, params, new)


def open_adapter(
    name: str | os.PathLike[str], revision: str | None, channel: Channel
) -> tuple[Source, dict[str, Any], dict[str, StoredTensor], dict[str, str]]:
    """Its source, config, tensors and their metadata, once all the ranks are known to have the same."""
    revision = agreed_revision(name, revision, CONFIG, channel)
    with channel.patiently():
        source = find(name, revision, CONFIG)
        config = source.read_json(CONFIG)
        _check_config(config, source.name)
        stored, metadata = open_tensors(source.fetch(WEIGHTS))
    check_same_weights(source, stored.values(), channel)
    return source, config, stored, metadata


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
    for key in ("modules_to_save", "target_parameters"):
        names = config.get(key) or []
        odd += [key] * (not isinstance(names, list) or not all(isinstance(name, str) for name in names))
    if odd:
        raise InputError(
            f"{origin} sets {odd[0]} to {config.get(odd[0])!r}, and only plain LoRA is implemented. "
            "Merge it in peft, and load the result with zoo.load."
        )
