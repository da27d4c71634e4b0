"""Checkpoints with vision or audio: the config of their text model, out of the outer config and back into it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from zoo._errors import InputError, warn
from zoo._pretrained.families import find_family
from zoo._pretrained.rope import ORIGINAL
from zoo._pretrained.rope_sets import MULTIMODAL, take_from_rope
from zoo._pretrained.settings import Settings

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]
_TIE, _TEXT = "tie_word_embeddings", "text_config"


class Wrapper(NamedTuple):
    architecture: str  # the class in transformers
    families: Mapping[str, str]  # by the `model_type` of the text model; the first is assumed
    towers: str  # a regular expression for the modules beside the text model
    tied: bool  # what transformers assumes
    old_names: bool = False  # whether it is published with "language_model.model." for "model.language_model."
    defaults: Mapping[str, Any] = {}  # where they differ from the family's
    ignored: Mapping[str, Any] = {}  # keys that the family honours and this class does not, with their neutral value


_LLAVA = "vision_tower|multi_modal_projector"
_GEMMA4 = "vision_tower|audio_tower|embed_vision|embed_audio|vision_embedder"
WRAPPERS = {
    "gemma3": Wrapper(
        "Gemma3ForConditionalGeneration",
        {"gemma3_text": "gemma3_text"},
        _LLAVA,
        tied=True,
        old_names=True,
        ignored={"final_logit_softcapping": None},
    ),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", {"gemma4_text": "gemma4_text"}, _GEMMA4, tied=True),
    "gemma4_unified": Wrapper(
        "Gemma4UnifiedForConditionalGeneration", {"gemma4_unified_text": "gemma4_unified_text"}, _GEMMA4, tied=True
    ),
    "mistral3": Wrapper(
        "Mistral3ForConditionalGeneration",
        {"mistral": "mistral", "ministral3": "ministral3"},
        _LLAVA,
        tied=True,
        old_names=True,
    ),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", {"qwen3_5_text": "qwen3_5_text"}, "visual", tied=False),
    "qwen3_5_moe": Wrapper(
        "Qwen3_5MoeForConditionalGeneration", {"qwen3_5_moe_text": "qwen3_5_moe_text"}, "visual", tied=False
    ),
    "qwen3_vl": Wrapper(
        "Qwen3VLForConditionalGeneration",
        {"qwen3_vl_text": "qwen3"},
        "visual",
        tied=False,
        defaults={"max_position_embeddings": 128000, "rope_theta": 500000.0},
        ignored={"use_sliding_window": False},
    ),
}


def wrapper_of(keys: Mapping[str, Any]) -> Wrapper | None:
    return WRAPPERS.get(kind) if isinstance(kind := keys.get("model_type"), str) else None


def text_settings(keys: dict[str, Any], origin: str) -> Settings:
    """The config.json that the text model would have alone. The outer token ids count, as in generation."""
    wrapper, outer = WRAPPERS[keys["model_type"]], Settings(keys, origin)
    text = Settings(outer.get(_TEXT, dict), f'"{_TEXT}" in {origin}')
    if (kind := text.get("model_type", str, next(iter(wrapper.families)))) not in wrapper.families:
        raise InputError(
            f'{text.origin} names the family "{kind}", but the text model of a "{keys["model_type"]}" must be '
            f"{' or '.join(wrapper.families)}. Save the text model alone in transformers, and load that."
        )
    for key, neutral in wrapper.ignored.items():
        text.only(key, neutral)
    if "auto_map" in keys:
        warn(f"Ignoring auto_map in {origin}: no code from a checkpoint is run or saved.")
    groups = [text.get(name, dict, {}) for name in ("rope_parameters", "rope_scaling")]
    text.assume({key: x for key, x in wrapper.defaults.items() if not any(key in group for group in groups)})
    if wrapper.towers == "visual":
        take_from_rope(text, MULTIMODAL)
    given = {key: x for key, x in outer.take((*TOKEN_IDS, _TIE)).items() if x is not None}
    text.values = text.values | given | {"model_type": wrapper.families[kind]}
    return text


def tie_is_in_doubt(keys: dict[str, Any], family: str) -> bool:
    """transformers 4 goes by the text model's key, and 5 by the outer one, unless the two weights differ."""
    if not (wrapper := wrapper_of(keys)) or keys.get(_TIE) is False:
        return False
    assumed = keys.get(_TIE, find_family(family, "The config").defaults[_TIE])
    return bool(keys.get(_TIE, wrapper.tied)) != bool(keys[_TEXT].get(_TIE, assumed))


def wrapped(keys: dict[str, Any], before: dict[str, Any], now: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The config.json `keys`, with what has changed from `before` to `now`, which are the text model's own keys."""
    wrapper, text = WRAPPERS[keys["model_type"]], dict(keys[_TEXT])
    outer = {key: x for key, x in keys.items() if key != "auto_map"} | {"architectures": [wrapper.architecture]}
    changed = {key: now.get(key) for key in before | now if before.get(key) != now.get(key)}
    if any(map(_is_about_rope, changed)):  # the two styles of these keys must not be mixed
        multimodal = take_from_rope(Settings(text, "the config"), MULTIMODAL).values
        text = {key: x for key, x in text.items() if not _is_about_rope(key)}
        changed |= {key: x for key, x in now.items() if _is_about_rope(key)}
        if multimodal:
            group = "rope_parameters" if "rope_parameters" in now else "rope_scaling"
            changed[group] = (now[group] or {"rope_type": "default"}) | multimodal
    text = {key: x for key, x in (text | changed).items() if key in now or key not in changed}
    text |= {key: dtype for key in ("dtype", "torch_dtype") if key in text}
    outer |= {key: changed[key] for key in TOKEN_IDS if key in changed and outer.get(key) is not None}
    outer |= {} if outer.get(_TIE, wrapper.tied) == now[_TIE] else {_TIE: now[_TIE]}
    return outer | {_TEXT: text}


def _is_about_rope(key: str) -> bool:
    return key.startswith("rope_") or key == ORIGINAL
