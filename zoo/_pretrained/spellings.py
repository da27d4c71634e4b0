"""The several names under which one weight may be stored."""

import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from zoo._errors import InputError
from zoo._models.score_head import SCORE

T = TypeVar("T")

# DDP's prefix, and the modules that torch.compile, activation checkpointing and FSDP put at any depth.
_WRAPPING = re.compile(
    r"^((module|_orig_mod)\.)+|(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)
_TEXT_MODEL = re.compile(r"(model\.)?language_model\.(model\.)?(?P<head>(?=lm_head\.))?")


def unwrapped(name: str) -> str:
    """Without what the wrappers of a training script added."""
    return _WRAPPING.sub("", name)


def as_text_model(name: str) -> str:
    """A name from a checkpoint with vision, in the old or the new spelling, as the text model alone has it."""
    if not (found := _TEXT_MODEL.match(name)):
        return name
    return "model." * (found["head"] is None) + name[found.end() :]


def with_vision(name: str, old: bool = False) -> str:
    """The reverse. The new spelling is also that of transformers' modules."""
    return f"language_model.{name}" if old and name != SCORE else re.sub(r"^model\.", "model.language_model.", name)


def in_memory(name: str) -> str:
    """A family's stored name as transformers 5 calls the parameter, and saves it with `save_original_format=False`."""
    name = re.sub(r"^embed_out\.", "lm_head.", re.sub(r"^backbone\.", "model.", name))
    return name.replace(".block_sparse_moe.", ".mlp.")


def renamed(tensors: Mapping[str, T], rename: Callable[[str], str], origin: str) -> dict[str, T]:
    old: dict[str, str] = {}
    for name in tensors:
        if (other := old.setdefault(rename(name), name)) != name:
            raise InputError(f"{origin} holds both {other} and {name}, which name one weight. Save the model again.")
    return {new: tensors[name] for new, name in old.items()}
