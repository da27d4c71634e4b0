"""config.json and generation_config.json, both ways: the part that all families share."""

import dataclasses
import json
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from zoo._errors import InputError, warn
from zoo._models.config import Config
from zoo._pretrained.classifiers import OF_LABELS, as_classifier
from zoo._pretrained.families import find_family
from zoo._pretrained.quantised import QUANTISED, block_sizes, unquantised
from zoo._pretrained.rope import simplest
from zoo._pretrained.settings import Settings
from zoo._pretrained.source import Source, find
from zoo._pretrained.wrappers import TOKEN_IDS, WRAPPERS, text_settings, wrapped, wrapper_of

CONFIG = "config.json"
GENERATION = "generation_config.json"
FORMAT = 2  # of a classifier; a language model has 1
CARRIED = "funczoo_carried"  # in `Config.extras`: where the weights are that were not loaded

_DROPOUT = ("attention_dropout", "attn_pdrop", "embd_pdrop", "hidden_dropout", "resid_pdrop", "router_jitter_noise")
_MAMBA2 = ("chunk_size", "residual_in_fp32", "time_step_floor", "time_step_max", "time_step_min", "time_step_rank")
# Keys that leave the logits alone and still hold after training. They go to `Config.extras`.
_KEPT = [*TOKEN_IDS, *_DROPOUT, "sep_token_id", "unk_token_id", "use_cache", "output_router_logits", *_MAMBA2]
_KEPT += "num_nextn_predict_layers", "num_mtp_layers", "mtp_layers_block_type", "mtp_hybrid_override_pattern"
_KEPT += ("mamba_ssm_cache_dtype",)
# Keys that transformers has written for any model: about itself, about other heads, and once about sampling.
_BOILERPLATE = """
    _attn_implementation_autoset _commit_hash _from_model_config _name_or_path architectures chunk_size_feed_forward
    cross_attention_hidden_size dtype finetuning_task gradient_checkpointing id2label label2id output_attentions
    output_hidden_states prefix problem_type return_dict task_specific_params tf_legacy_loss tie_encoder_decoder
    tokenizer_class torch_dtype torchscript transformers_version transformers.js_config use_bfloat16 num_labels
    bad_words_ids begin_suppress_tokens decoder_start_token_id diversity_penalty do_sample early_stopping
    encoder_no_repeat_ngram_size exponential_decay_length_penalty forced_bos_token_id forced_eos_token_id is_decoder
    length_penalty max_length min_length no_repeat_ngram_size num_beam_groups num_beams num_return_sequences
    output_scores remove_invalid_values repetition_penalty return_dict_in_generate suppress_tokens temperature top_k
    top_p typical_p
"""
# Keys that change the maths of any family, with the values that do not.
_FIXED: dict[str, tuple] = {
    "add_cross_attention": (False,),
    "attention_chunk_size": (),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "per_layer_config": ({},),
    "pruned_heads": ({},),
    "transformers_weights": (),
}


def find_config(name: str, revision: str | None) -> tuple[Source, str]:
    """Where a config is enough, `name` may be the JSON file itself. Gives its checkpoint and its name there."""
    path = Path(name).expanduser()
    name, file = (str(path.parent), path.name) if path.is_file() else (name, CONFIG)
    return find(name, revision, file), file


def read_config(source: Source, file: str = CONFIG, for_new_weights: bool = False) -> Config:
    """Of the text model, where the checkpoint has more."""
    keys = source.read_json(file)
    config = _parse(unquantised(keys) if for_new_weights else keys, f"{file} of {source.name}")
    if dropout := [f"{key}={config.extras[key]}" for key in _DROPOUT if config.extras.get(key)]:
        warn(f"{source.name} sets {', '.join(dropout)}, but there is no dropout unless training asks: see --dropout.")
    if GENERATION in source.files:
        config.extras["generation_config"] = source.read_json(GENERATION)
    return config


def config_of(keys: dict[str, Any]) -> Config:
    """For keys that were read before, and gave their warnings then."""
    with warnings.catch_warnings(action="ignore"):
        return _parse(keys, "the config to save")


def write_config(
    config: Config, dtype: torch.dtype, eos_id: int | None, beside: dict[str, Any] | None = None
) -> dict[str, str]:
    """File name -> text.

    Args:
        eos_id: serves where the config records none.
        beside: the config.json of the checkpoint whose other weights are saved with this model's.
    """
    family, dtype_name = find_family(config.family, "The config"), str(dtype).removeprefix("torch.")
    about = {"dtype": dtype_name, "torch_dtype": dtype_name, "funczoo_format": FORMAT if config.labels else 1}
    keys = _own_keys(config, eos_id)
    about_family = {"architectures": [family.architecture], "model_type": config.family}
    if clash := sorted(config.extras.keys() & (family.write_config(config) | about | about_family).keys()):
        raise InputError(f"config.extras may not set {', '.join(clash)}, which the config decides. Remove that.")
    if beside and wrapper_of(beside):
        keys = wrapped(unquantised(beside), _own_keys(config_of(beside), None), keys, dtype_name) | about
    else:
        keys |= about | about_family | {key: x for key, x in (beside or {}).items() if re.search("mtp|nextn", key)}
    keys = as_classifier(keys, config) if config.labels else keys
    generation = config.extras.get("generation_config")
    files = {CONFIG: keys} | ({} if generation is None else {GENERATION: generation})
    try:
        texts = {name: json.dumps(content, indent=2, sort_keys=True) + "\n" for name, content in files.items()}
    except (TypeError, ValueError) as error:
        raise InputError(f"config.extras must hold only what JSON can store: {error}.") from None

    # Reading it back catches any option that the family cannot express, including options added after the family.
    written = json.loads(texts[CONFIG])
    stored = _effective(config_of(written) if beside else _parse(written, "the config to save"))
    wanted = _effective(dataclasses.replace(config, labels=None))  # the weights give that number
    if lost := [f"{name}={getattr(config, name)!r}" for name in wanted if wanted[name] != stored[name]]:
        raise InputError(
            f'A "{config.family}" checkpoint cannot express {", ".join(lost)}, so it would load as another model. '
            "Store `params` with safetensors.torch.save_file instead, and keep the config in your code."
        )
    return texts


def _own_keys(config: Config, eos_id: int | None) -> dict[str, Any]:
    # Null, not absent: transformers would fill in the family's ids, which mean nothing in another vocabulary.
    extras = dict.fromkeys(TOKEN_IDS) | config.extras
    if extras["eos_token_id"] is None:
        extras["eos_token_id"] = eos_id
    apart = "generation_config", CARRIED, *(OF_LABELS if config.labels else ())
    extras = {key: x for key, x in extras.items() if key not in apart}
    return find_family(config.family, "The config").write_config(config) | extras


def _parse(values: dict[str, Any], origin: str) -> Config:
    settings = Settings(values, origin)
    if (version := settings.positive("funczoo_format", int, FORMAT)) > FORMAT:
        raise InputError(f"{origin} has funczoo_format {version}, but this version reads {FORMAT}. Upgrade funczoo.")
    block_sizes(values, origin)  # refuses what cannot be dequantised
    settings.take(QUANTISED)
    if wrapper_of(values):
        for key, implemented in _FIXED.items():
            settings.only(key, *implemented)
        settings = text_settings(unquantised(values), origin)
    name = settings.get("model_type", str)
    try:
        family = find_family(name, origin)
    except InputError as error:
        raise InputError(f"{error} Of those with vision, the text models of {', '.join(WRAPPERS)} load.") from None
    settings.assume(family.defaults)
    fields = family.read_config(settings)
    for key, implemented in _FIXED.items():
        settings.only(key, *implemented)
    extras = settings.take(_KEPT)
    settings.take(_BOILERPLATE.split())
    try:
        config = Config(**fields, family=name, extras=extras)
    except InputError as error:
        raise InputError(f"In {origin}: {error}") from None
    settings.warn_unread()
    return config


def _effective(config: Config) -> dict[str, Any]:
    """The fields, with one spelling for those that have several."""
    fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(config) if field.compare}
    fields["windows"] = [config._window(n) for n in range(config.layers)]
    fields["expert_layers"] = [config._has_experts(n) for n in range(config.layers)]
    fields["expert_dim"] = config.experts and (config.expert_dim or config.mlp_dim)
    fields["mixers"] = [config._mixer(n) for n in range(config.layers)]
    fields["mlps"] = [config._mlp(n) for n in range(config.layers)]
    sizes = config._mixer_sizes() if {"mamba2", "delta_net"} & set(fields["mixers"]) else (None,) * 4
    fields |= zip(("mixer_heads", "mixer_groups", "mixer_head_dim", "state_dim"), sizes, strict=True)
    fields["rope"] = [rope and simplest(rope) for rope in config._ropes()]
    fields["attention_scale"] = f"{config.attention_scale or config.head_dim**-0.5:.12g}"  # stored as 1 / its square
    if not any(map(config._attends, range(config.layers))):  # then these only stand in for the sizes above
        fields |= dict.fromkeys(("heads", "kv_heads", "head_dim", "attention_scale"))
    return fields
