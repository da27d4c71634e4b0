"""What a folder holds, where it was taken for a language model, and the command to use instead."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import Any

from zoo._errors import warn
from zoo._parsing import load_json

ADAPTER_CONFIG = "adapter_config.json"
_OTHER_HEAD = re.compile(r"For((?!Sequence)\w*Classification|QuestionAnswering|MultipleChoice)$|RewardModel$")


def what_it_holds(name: str, files: Collection[str], folder: Path | None, needed: str) -> str | None:
    """For a folder, or else a repository on the Hub, that lacks the file `needed`. None if it is nothing known."""
    for_adapter = needed == ADAPTER_CONFIG
    how = " --adapter" * for_adapter + " --out DIR"
    if ADAPTER_CONFIG in files:
        return _adapter(name, folder)
    if folder and "state.json" in files and any(file.startswith("rank") for file in files):
        if (parent := folder.resolve().parent).name != "checkpoints":
            return f"{name} holds a training state, which has no config. Read it with zoo.load_state, then zoo.save it."
        step = folder.resolve().name.removeprefix("step-").lstrip("0")
        return (
            f"{name} is a checkpoint of a run, for resuming it. To use its weights, export them first: "
            f"zoo export {quote(str(parent.parent))} --step {step}{how}"
        )
    if folder and any(re.fullmatch(r"(step-\d+|best)/state\.json", file) for file in files):
        return f"{name} holds a run's checkpoints. Export one first: zoo export {quote(str(folder / '..'))}{how}"
    if folder and "run.json" in files and {"checkpoints", "metrics.jsonl"} & set(files):
        part = "adapter" if for_adapter else "final"
        found = f"{part}/{needed}" in files
        ready = f" Its trained {'adapter' if for_adapter else 'model'} is {Path(name, part)}." * found
        return f"{name} is the folder of a run.{ready} To use one of its checkpoints: zoo export {quote(name)}{how}"
    if for_adapter and "config.json" in files:
        return f"{name} holds a whole model, and no adapter. Give it as --model, or to zoo.load."
    if "config.json" in files and not any(file.endswith((".safetensors", ".bin", ".pt", ".pth")) for file in files):
        return f"{name} has a config.json, but no weights and no {needed}. {from_scratch(name, files)}"
    return None


def from_scratch(name: str, files: Collection[str]) -> str:
    tokenizer = " --tokenizer NAME" * ("tokenizer.json" not in files)
    return f"To train a new model of this shape: zoo train --model {quote(name)} --from-scratch{tokenizer}"


def other_head(name: str, config: Mapping[str, Any]) -> str | None:
    """For a checkpoint that does not load, if it says that its head is of a kind that funczoo lacks."""
    classes = config.get("architectures")
    if not (found := [x for x in (classes if isinstance(classes, list) else ()) if _OTHER_HEAD.search(str(x))]):
        return None
    return (
        f"{name} is a classifier ({found[0]}), whose head is neither for the next token nor that of a sequence "
        "classifier. Give --model (or zoo.load) the causal language model that it was made from."
    )


def adapter_base(folder: Path | None) -> str | None:
    with suppress(OSError, ValueError, AttributeError):
        if folder and isinstance(base := load_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path"), str):
            return base
    return None


def base_name(model: str) -> str:
    """As an adapter records it, so that peft finds the model from any folder."""
    folder = Path(model).expanduser()
    return str(folder.resolve()) if folder.is_dir() else model


def warn_of_another_base(model: str, adapter: str, folder: Path | None) -> None:
    """Any model of the same shape takes the adapter in `folder`, even the one into which it is merged."""
    base, given = adapter_base(folder), base_name(model)
    if not base or base_name(base) == given:
        return
    # One that has moved, or was downloaded, has most likely kept its name.
    if Path(base).name != Path(given).name or (Path(base).is_dir() and Path(given).is_dir()):
        warn(
            f"{adapter} was trained on {base}, and --model is {model}. Unless that is a copy, the results are not "
            "those of the trained model. A merged model, such as a run's final/, needs no --adapter."
        )


def _adapter(name: str, folder: Path | None) -> str:
    merged = folder and folder.resolve().parent / "final"
    ours = merged and (merged.parent / "run.json").exists() and (merged / "config.json").exists()
    return (
        f"{name} holds a LoRA adapter, and not the model that it adapts. Give zoo generate or zoo eval both: "
        f"--model {quote(adapter_base(folder) or 'BASE')} --adapter {quote(name)}. In Python, use zoo.lora.load."
        + f" The merged model, which can be trained further, is {merged}."
        * bool(ours)
    )
