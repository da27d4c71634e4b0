"""A run's own copy of the weights that its model left on disk, so that an export never depends on --model."""

import dataclasses
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

import zoo
from zoo._atomic import remove_folder, staged, write_file
from zoo._errors import InputError, warn
from zoo._pretrained.carried import find_carried, has_weights, noting, place_of, reopen
from zoo._pretrained.config_file import CARRIED, CONFIG, find_config
from zoo._pretrained.save import of_weight, write_weights
from zoo._pretrained.source import find, read_json
from zoo._pretrained.tensors import SINGLE
from zoo._pretrained.wrappers import wrapper_of
from zoo._training.checkpoint.manifest import saved_steps
from zoo._training.run.folder import MODEL_FILES

_FOLDER, _NOTE = Path(MODEL_FILES, "carried"), Path(MODEL_FILES, "carried.json")
_FORMAT, _KEYS = 1, {"config": dict, "files": list, "digest": str}


def keep_copy(config: zoo.Config, run: Path) -> None:
    """Before the first step. A run that has checkpoints keeps the copy that belongs to them."""
    note, old = config.extras.get(CARRIED), _note_in(run)
    if old and note and old["digest"] == note["digest"]:
        with suppress(InputError):  # a damaged copy is made again
            reopen(old)
            return
    elif old and saved_steps(run):
        reopen(old)
        warn(f"--model has changed since {run} began. Exports take the weights beside its text model as they were.")
        return
    carried = note and reopen(note)
    (run / _NOTE).unlink(missing_ok=True)
    if (run / _FOLDER).exists():
        remove_folder(run / _FOLDER)
    if not (note and carried):
        return
    try:
        with staged(run / _FOLDER, CONFIG) as new:
            (new / CONFIG).write_text(json.dumps(carried.keys, indent=2) + "\n")
            carried.copy_files(new)
            if pieces := [of_weight(name, x, torch.float32) for name, x in carried.tensors.items()]:
                write_weights(pieces, new, f"Copying from {note['name']}")
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot write {run / _FOLDER} ({error}). Free some space, or choose another --out.") from None
    kept = {key: note[key] for key in _KEYS} | {"format": _FORMAT}
    write_file(run / _NOTE, json.dumps(kept, indent=2).encode() + b"\n")


def with_copy(config: zoo.Config, run: Path, model: str | None = None) -> zoo.Config:
    """The config, from which `zoo.save` finds the run's copy, or the same weights in the checkpoint `model`."""
    if not (note := _note_in(run)):
        return config
    if model is not None:
        note |= place_of(find(model, None, CONFIG))
    return dataclasses.replace(config, extras=config.extras | {CARRIED: note})


def lacks_copy(run: Path) -> bool:
    """Whether the run should have one, and that has gone or is damaged."""
    try:
        if note := _note_in(run):
            reopen(note)
    except InputError:
        return True
    return False


def with_those_of(config: zoo.Config, model: str, revision: str | None) -> zoo.Config:
    """For a run that has no copy, as `zoo.train` makes none: from the checkpoint that it began with."""
    source, file = find_config(model, revision)
    keys = source.read_json(file)
    says_so = wrapper_of(keys) or any(re.search("mtp|nextn", key) for key in keys)
    if not has_weights(source):
        if wrapper_of(keys):
            warn(f"{model} has no weights for vision to carry along, so this is its text model alone.")
        return config
    if source.commit and SINGLE in source.files and not says_so:  # not worth a download of the whole model
        return config
    return noting(config, find_carried(source, keys))


def _note_in(run: Path) -> dict[str, Any] | None:
    if not (run / _NOTE).exists():
        return None
    note = read_json(run / _NOTE)
    if note.get("format") != _FORMAT or not all(isinstance(note.get(key), kind) for key, kind in _KEYS.items()):
        raise InputError(f"{run / _NOTE} is damaged, or of a later version. Restore it, or upgrade funczoo.")
    return note | {"folder": str((run / _FOLDER).resolve()), "name": str(run / _FOLDER), "commit": None}
