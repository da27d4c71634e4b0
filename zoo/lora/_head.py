"""A classifier's head beside its adapters. It is trained and stored whole."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from zoo._errors import InputError, warn
from zoo._models.config import Config
from zoo._models.score_head import SCORE
from zoo._parsing import parse_json
from zoo._pretrained.classifiers import OF_LABELS, PAD, check_extras
from zoo._pretrained.tensors import StoredTensor
from zoo.lora._theirs import PREFIX

_KEYS = *OF_LABELS, PAD  # peft stores none of them


def recorded(config: Config) -> str:
    """What the head's scores mean and where they are read, as JSON."""
    check_extras(config, "config.extras")
    return json.dumps({key: config.extras.get(key) for key in _KEYS})


def restored(config: Config, record: str, origin: str) -> dict[str, Any]:
    """The config's `extras`, with what was `recorded`."""
    try:
        found = {key: x for key, x in dict(parse_json(record.encode())).items() if key in _KEYS}
    except (ValueError, TypeError) as error:
        raise InputError(f"The metadata of {origin} is damaged ({error}). Fetch it again.") from None
    extras = {key: x for key, x in (config.extras | found).items() if x is not None or key not in OF_LABELS}
    check_extras(dataclasses.replace(config, extras=extras), origin)
    return extras


def check_head(config: Config, stored: Mapping[str, StoredTensor], origin: str) -> None:
    """A language model's adapters fit a classifier, but a classifier's need one with their number of labels."""
    if (head := stored.get(PREFIX + SCORE)) is not None and head.shape and head.shape[0] != config.labels:
        own = f"has labels={config.labels}" if config.labels else "is a language model"
        raise InputError(
            f"{origin} is the adapter of a classifier, and this model {own}. Load its base with "
            f"zoo.load(name, labels={head.shape[0]}), add it with zoo.lora.load, and read it with zoo.scores."
        )


def warn_of_idle_head(params: Mapping[str, Tensor]) -> None:
    """For a head that has not changed. The usual patterns for training adapters freeze it."""
    if any(x.any() for name, x in params.items() if name.endswith(".lora_b")):
        warn(
            "The adapters were trained, but the classifier's head was not. To train it too, create the state with "
            'freeze=["*", "!*.lora_?", "!score.*"]. If it was meant to stay, pass also="score.*".'
        )
