"""What a checkpoint holds beside its text model: towers for vision and audio, and heads for multi-token prediction.

They stay on disk. `load` notes in `Config.extras` where they are, and `save` copies them from there.
"""

import dataclasses
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from zoo._errors import InputError, warn
from zoo._models.config import Config
from zoo._pretrained.config_file import CARRIED, CONFIG, config_of
from zoo._pretrained.families import find_family
from zoo._pretrained.quantised import dequantised
from zoo._pretrained.source import Source, find
from zoo._pretrained.spellings import as_text_model, renamed, unwrapped, with_vision
from zoo._pretrained.tensors import INDEX, SINGLE, StoredTensor, Weight, find_tensors
from zoo._pretrained.wrappers import PROCESSOR_FILES, wrapper_of

_MTP = r"mtp\..*"
_SAMPLE = 4096  # bytes
_OPTIONAL = ("qwen3_next",)  # version 0.1 saved these without their head, and such a program must go on working


class Carried(NamedTuple):
    source: Source
    keys: dict[str, Any]  # its config.json
    tensors: dict[str, StoredTensor]  # as stored, so perhaps quantised

    def weights(self) -> dict[str, Weight]:
        """Dequantised, as the text model beside them is."""
        return dequantised(self.tensors, self.keys, self.source.name, buffers=True)

    def spelt(self, name: str) -> str:
        """A name of the text model, in the spelling of the towers."""
        if not (wrapper := wrapper_of(self.keys)):
            return name
        return with_vision(name, wrapper.old_names and not any(x.startswith("model.") for x in self.tensors))

    def files(self) -> list[str]:
        return [file for file in PROCESSOR_FILES if file in self.source.files and wrapper_of(self.keys)]

    def fetch_files(self) -> dict[str, Path]:
        return {file: self.source.fetch(file) for file in self.files()}

    def copy_files(self, folder: Path) -> None:
        for file, path in self.fetch_files().items():
            shutil.copyfile(path, folder / file)

    def digest(self) -> str:
        """Of names, shapes and the start, middle and end of each tensor. Training changes those, and they read fast."""
        digest = hashlib.sha256()
        for name, x in sorted(self.tensors.items()):
            digest.update(ascii((name, x.dtype, x.shape)).encode())
            for start in (0, (x.nbytes - _SAMPLE) // 2, x.nbytes - _SAMPLE) if x.nbytes > _SAMPLE else (0,):
                digest.update(x.raw(start, min(start + _SAMPLE, x.nbytes)).numpy().data)
        return digest.hexdigest()

    def note(self) -> dict[str, Any]:
        """All that finds them again, as JSON."""
        return place_of(self.source) | {"config": self.keys, "files": self.files(), "digest": self.digest()}


def place_of(source: Source) -> dict[str, Any]:
    return {"folder": str(source.folder.resolve()), "name": source.name, "commit": source.commit}


def is_carried(keys: dict[str, Any], config: Config) -> Callable[[str], object]:
    """For a stored name, in the checkpoint with that config.json."""
    wrapper, unused = wrapper_of(keys), find_family(config.family, "The config").unused(config)
    pattern = re.compile("|".join([_MTP, unused, *([rf"(model\.)?({wrapper.towers})\..*"] if wrapper else [])]))
    return lambda name: pattern.fullmatch(as_text_model(unwrapped(name)))


def carried_in(source: Source, keys: dict[str, Any], config: Config, found: Mapping[str, StoredTensor]) -> Carried:
    chosen = is_carried(keys, config)
    return Carried(
        source, keys, renamed({name: x for name, x in found.items() if chosen(name)}, unwrapped, source.name)
    )


def noting(config: Config, carried: Carried) -> Config:
    """The config, from which `save` will find them."""
    if not (carried.tensors or wrapper_of(carried.keys)):
        return config
    carried.weights()  # refuses now what could not be saved
    carried.fetch_files()  # so that saving needs no network
    return dataclasses.replace(config, extras=config.extras | {CARRIED: carried.note()})


def find_carried(source: Source, keys: dict[str, Any] | None = None) -> Carried:
    """Without the text model. From the Hub, it downloads only the shards that it needs."""
    keys = keys or source.read_json(CONFIG)
    config = config_of(keys)
    return carried_in(source, keys, config, find_tensors(source, is_carried(keys, config)))


def has_weights(source: Source) -> bool:
    return SINGLE in source.files or INDEX in source.files


def to_carry(config: Config, carry: bool | str | os.PathLike[str], target: Path) -> Carried | None:
    """What `save` writes beside the text model. It raises if that has gone, has changed or does not fit."""
    if not isinstance(carry, bool | str | os.PathLike):
        raise InputError(f"carry must be True, False or the name of a checkpoint, got {carry!r}.")
    if not isinstance(carry, bool):
        carried = find_carried(find(carry, None, CONFIG))
        if not (carried.tensors or wrapper_of(carried.keys)):
            raise InputError(f"{carry} holds nothing beside its text model. Name another, or pass carry=False.")
        return _fitting(carried, config)
    if not carry or CARRIED not in config.extras:
        return None
    try:
        return _fitting(reopen(config.extras[CARRIED], target), config)
    except InputError as error:
        if config.family not in _OPTIONAL:
            raise
        warn(f"Saving without the head for multi-token prediction. {error}")
        return None


def reopen(note: dict[str, Any], target: Path | None = None) -> Carried:
    """From where they were, or else from the Hub, or from an earlier save to `target`."""
    places = [(Path(note["folder"]), None), *[(note["name"], note["commit"])] * bool(note["commit"])]
    faults = []
    for name, revision in places + [(target, None)] * bool(target):
        try:
            source = find(name, revision, CONFIG)
            has_none = note["digest"] == hashlib.sha256().hexdigest()
            carried = Carried(source, note["config"], {}) if has_none else find_carried(source, note["config"])
            if carried.digest() != note["digest"]:
                faults.append("they have changed since")
            elif missing := [file for file in note["files"] if file not in source.files]:
                faults.append(f"its {missing[0]} has gone")
            else:
                carried.fetch_files()
                return carried
        except InputError as error:
            faults.append(f"it has gone or cannot be read ({str(error).partition('. ')[0]})")
    what = "vision or audio" if wrapper_of(note["config"]) else "multi-token prediction or other programs"
    raise InputError(
        f"The model's weights for {what} were left in {note['name']}, to be copied on saving, but "
        f"{faults[len(places) - 1]}. Put that checkpoint back, or name a copy of it: with --model for zoo export, or "
        "with carry=NAME for zoo.save. There, carry=False saves the text model alone."
    )


def follow_save(config: Config, folder: Path) -> None:
    """A save over their own checkpoint dequantises them, which is no change to refuse at the next save."""
    note = config.extras[CARRIED]
    with suppress(OSError):
        if folder.samefile(note["folder"]):
            note["digest"] = find_carried(find(folder, None, CONFIG), note["config"]).digest()


def _fitting(carried: Carried, config: Config) -> Carried:
    theirs = config_of(carried.keys)
    # A projector ends in the text model's width, and some weights are numbered by its layers.
    numbered = any(re.match(r"(model\.)?layers\.", as_text_model(name)) for name in carried.tensors)
    for field in ("family", "dim", *["layers", "wiring"] * numbered):
        if getattr(config, field) != getattr(theirs, field):
            raise InputError(
                f"The other weights of {carried.source.name} are for a model with {field}={getattr(theirs, field)!r}, "
                f"and this one has {getattr(config, field)!r}. To save the text model alone, pass carry=False."
            )
    return carried
