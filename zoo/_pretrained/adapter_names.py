"""An adapter's names in peft, which are those of the whole model's modules where it has vision."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from layers._core import some
from zoo._errors import warn
from zoo._models.config import Config
from zoo._pretrained.carried import is_carried
from zoo._pretrained.config_file import CARRIED
from zoo._pretrained.spellings import as_text_model, renamed, unwrapped, with_vision
from zoo._pretrained.tensors import StoredTensor
from zoo._pretrained.wrappers import WRAPPERS, wrapper_of

_PREFIX = "base_model.model."
_LISTS = "target_modules", "target_parameters", "modules_to_save"
_TOWERS = re.compile(rf"(model\.)?({'|'.join(wrapper.towers for wrapper in WRAPPERS.values())})\..*")


def for_its_class(
    config: Config, tensors: dict[str, Tensor], settings: dict[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A text model's adapter and its adapter_config.json, for the class of the checkpoint that the model came from."""
    if not wrapper_of(config.extras.get(CARRIED, {}).get("config", {})):
        return tensors, settings
    lists = {key: list(map(with_vision, settings[key])) for key in _LISTS if settings.get(key)}
    patterns = {key: renamed(settings[key], with_vision, "The adapter") for key in ("rank_pattern", "alpha_pattern")}
    return renamed(tensors, _inside(with_vision), "The adapter"), settings | lists | patterns


def for_text_model(
    config: Config, stored: Mapping[str, StoredTensor], settings: dict[str, Any], origin: str
) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    """The reverse, from either spelling."""
    if towers := {name for name in stored if _TOWERS.fullmatch(name.removeprefix(_PREFIX))}:
        warn(f"Leaving out what {origin} holds for vision or audio, which text does not reach: {some(sorted(towers))}.")
    is_unused = is_carried({}, config)
    if unused := {name for name in stored if is_unused(name.removeprefix(_PREFIX))}:
        warn(f"Leaving out what {origin} holds for layers that the model does not run: {some(sorted(unused))}.")
    text = {name: x for name, x in stored.items() if name not in towers and name not in unused}
    # A pattern is a regular expression over the names that the file has, so it is applied before they change.
    modules = {name.removeprefix(_PREFIX).partition(".lora_")[0] for name in text}
    patterns = (settings.get("alpha_pattern") or {}).items()
    alphas = {
        re.escape(_plain(module)): alpha
        for module in modules
        for key, alpha in reversed(patterns)
        if _plain(module) != module and re.fullmatch(rf"(.*\.)?({key})", module)
    }
    changes = {"alpha_pattern": alphas | {_plain(key): alpha for key, alpha in patterns}}
    lists = {key: list(map(_plain, settings[key])) for key in _LISTS[1:] if isinstance(settings.get(key), list)}
    return renamed(text, _inside(_plain), origin), settings | changes | lists


def _plain(name: str) -> str:
    return as_text_model(unwrapped(name))


def _inside(rename: Callable[[str], str]) -> Callable[[str], str]:
    return lambda name: _PREFIX + rename(name.removeprefix(_PREFIX)) if name.startswith(_PREFIX) else name
