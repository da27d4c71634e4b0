"""What sets a sequence classifier's checkpoint apart from a language model's: its class, labels and padding token."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from zoo._data.tokenize.tokenizer import Tokenizer
from zoo._errors import InputError, warn
from zoo._models.config import Config
from zoo._models.score_head import SCORE
from zoo._parsing import parse_json
from zoo._pretrained.families import find_family
from zoo._pretrained.source import Source
from zoo._pretrained.stops import as_ids
from zoo._pretrained.tensors import Weight
from zoo._pretrained.wrappers import WRAPPERS, wrapper_of

PAD = "pad_token_id"
OF_LABELS = "id2label", "label2id", "problem_type"  # in `Config.extras`
_SUFFIX = "ForSequenceClassification"
_IRREGULAR = {"gemma3_text": "Gemma3Text", "qwen3_5_text": "Qwen3_5Text"}
# The values of `model_type` for which transformers 5.27 has no such class.
_WITHOUT_CLASS = {
    "gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text", "glm4_moe", "glm4_moe_lite", "granite", "lfm2",
    "mamba2", "mistral3", "nemotron_h", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_vl",
}  # fmt: skip


def is_classifier(keys: Mapping[str, Any], found: Mapping[str, Weight]) -> bool:
    """By its class and its weights. A token classifier has that weight too, and a config may name the wrong class."""
    classes = keys.get("architectures")
    named = isinstance(classes, list) and any(str(name).endswith(_SUFFIX) for name in classes)
    return named and SCORE in found and len(found[SCORE].shape) == 2


def with_stored_head(config: Config, keys: Mapping[str, Any], rows: int, labels: int | None, origin: str) -> Config:
    """`labels` is what the user asked for, and `rows` what the head has."""
    if labels not in (None, rows):
        raise InputError(
            f"{origin} is a classifier already, with labels={rows}, not {labels}. Leave out labels= to keep its head. "
            "For a new head, load the language model that it was made from."
        )
    extras = config.extras | {key: keys[key] for key in OF_LABELS if keys.get(key) is not None}
    if wrapper_of(keys) and PAD in keys["text_config"]:  # transformers' classifier ignores the outer one
        extras[PAD] = keys["text_config"][PAD]
    config = dataclasses.replace(config, labels=rows, extras=extras)
    check_extras(config, origin)
    return config


def with_new_head(config: Config, labels: int, source: Source) -> Config:
    """Its padding token is chosen now, since training must read each document where transformers later will."""
    extras = {key: x for key, x in config.extras.items() if key != "generation_config"}
    pad = eos = None
    if "tokenizer.json" in source.files:
        tokenizer = source.read_tokenizer()
        pad, eos = _pad_of(tokenizer), tokenizer.eos_id
    ids = [x for each in (pad, extras.get(PAD), eos, extras.get("eos_token_id")) for x in as_ids(each)]
    extras[PAD] = next((x for x in ids if 0 <= x < config.vocab_size), None)
    return dataclasses.replace(config, labels=labels, extras=extras)


def as_classifier(keys: dict[str, Any], config: Config) -> dict[str, Any]:
    """The config.json of a classifier, from that of its language model."""
    assert config.labels
    check_extras(config, "config.extras")
    names = config.extras.get("id2label") or {n: f"LABEL_{n}" for n in range(config.labels)}
    kind = keys["model_type"]
    usual = (WRAPPERS.get(kind) or find_family(kind, "The config")).architecture
    own = {
        "architectures": [_IRREGULAR.get(kind, re.sub(r"(For[A-Z]\w*|LMHeadModel)$", "", usual)) + _SUFFIX],
        "id2label": {str(n): name for n, name in names.items()},
        "label2id": {name: int(n) for n, name in names.items()},
        "problem_type": config.extras.get("problem_type"),
    }
    if wrapper_of(keys):
        own["text_config"] = keys["text_config"] | {PAD: config.extras.get(PAD)}
    return keys | own


def warn_of_transformers(config: Config, beside: Mapping[str, Any] | None) -> None:
    """Say what transformers cannot do with a saved classifier. `beside` is the config.json that it came from."""
    kind = beside["model_type"] if beside and wrapper_of(beside) else config.family
    if kind in _WITHOUT_CLASS:
        alone = " It has one for the text model, which zoo.save writes with carry=False."
        warn(
            f'transformers 5.27 has no sequence classifier for "{kind}", so only funczoo opens what is saved.'
            + alone * (config.family not in _WITHOUT_CLASS)
        )
    elif config.extras.get(PAD) is None:
        warn(
            f"This classifier has no {PAD}, so transformers will score only one document at a time. For padded "
            f'batches, set model.config.extras["{PAD}"] to an id that ends no document, and save again.'
        )


def padding_as(config: Config, tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer, with a classifier's padding token. After any other, transformers would score the padding."""
    pad = config.extras.get(PAD)
    if not config.labels or pad in (None, _pad_of(tokenizer)):
        return tokenizer
    if pad not in range(tokenizer.vocab_size) or (token := tokenizer._backend.id_to_token(pad)) is None:
        warn(f"The classifier's {PAD} is {pad}, which is no id of {tokenizer}. In transformers, pad on the left.")
        return tokenizer
    files = {"tokenizer_config.json": b"{}"} | tokenizer._files
    for name in files.keys() & {"tokenizer_config.json", "special_tokens_map.json"}:
        files[name] = json.dumps(dict(parse_json(files[name])) | {"pad_token": token}, indent=2).encode()
    return Tokenizer(files, tokenizer._origin)


def _pad_of(tokenizer: Tokenizer) -> int | None:
    token = tokenizer._named_tokens().get("pad_token")
    return None if token is None else tokenizer._backend.token_to_id(token)


def check_extras(config: Config, origin: str) -> None:
    assert config.labels
    names, pad = config.extras.get("id2label"), config.extras.get(PAD)
    numbered = isinstance(names, dict) and sorted(map(str, names)) == sorted(map(str, range(config.labels)))
    if names is not None and not (numbered and all(isinstance(name, str | int) for name in names.values())):
        raise InputError(
            f'"id2label" in {origin} must give a name to each id from 0 to {config.labels - 1}, as the head has, '
            f"got {names!r}."
        )
    if pad is not None and type(pad) is not int:
        raise InputError(f'"{PAD}" in {origin} must be one id, got {pad!r}.')
