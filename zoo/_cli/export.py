"""`zoo export`: a checkpoint of a run, as a model for transformers or an adapter for peft."""

import dataclasses
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_type_hints

import torch
import tyro

import zoo
from layers._core import some
from zoo._cli.carrying import lacks_copy, with_copy, with_those_of
from zoo._cli.flags import flag
from zoo._cli.model import TrainingModelSettings, choose_model
from zoo._cli.parse import typed
from zoo._cli.trained import BASE, REVISION, Trained
from zoo._errors import InputError, printable, warn
from zoo._models.score_head import SCORE
from zoo._pretrained.config_file import CONFIG, read_config
from zoo._pretrained.mistaken import ADAPTER_CONFIG, adapter_base, base_name
from zoo._pretrained.source import find
from zoo._pretrained.vocabulary import TABLES
from zoo._training.checkpoint.best import read_best
from zoo._training.checkpoint.identity import as_json, differences, model_identity, of_model
from zoo._training.checkpoint.loading import first_good, read_params
from zoo._training.checkpoint.manifest import CHECKPOINTS, MANIFEST, best_in, checkpoint_in, saved_steps
from zoo._training.run.folder import MODEL_FILES, RECORD
from zoo._training.run.settings_file import SETTINGS, read_settings
from zoo.lora._layer import is_adapter


@dataclass(frozen=True)
class Settings:
    """Write a checkpoint of a run as a model that transformers loads, or as an adapter that peft loads."""

    run: tyro.conf.Positional[Path]
    """The run's folder, or one of its checkpoints. The run may be going on."""
    out: Path
    """The folder to write."""
    step: str | None = None
    """A step that has a checkpoint, or best. By default the newest."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """Of the weights. By default that of the trained ones."""
    adapter: bool = False
    """For a run with --lora-rank: write what was trained, as peft does. By default it is merged into the model."""
    model: str | None = None
    """The model that the run began with, if it has moved, or if zoo.train made the run. Its text model is not read."""


def run(settings: Settings) -> None:
    folder, checkpoints = _checkpoints(settings.run.expanduser(), settings.step)
    _check_out(out := settings.out.expanduser(), folder)
    (state, record), damaged = first_good(checkpoints, read_params)
    for error in damaged.values():
        warn(f"{error} Exporting step {int(state.step)} in its place.")
    identity, has_adapters = record.get("identity", {}), any(map(is_adapter, state.params))
    if settings.adapter and not has_adapters:
        raise InputError(f"{folder} trained no adapters, as it had no --lora-rank. Leave out --adapter.")
    if has_adapters and "--lora-rank" not in identity:
        raise InputError(
            f"zoo.train made {folder}, and its checkpoints do not hold the adapters' alpha. Read one with "
            "zoo.load_state, and write it with zoo.lora.save."
        )
    if SCORE in state.params:
        raise InputError(
            f"{folder} trained a classifier, whose checkpoints hold neither its labels' names nor its padding token. "
            "Read one with zoo.load_state, and write it with zoo.save."
        )
    trained = dataclasses.replace(_trained(folder, settings, identity), alpha=identity.get("--lora-alpha"))
    dtype = settings.dtype and getattr(torch, settings.dtype)
    if settings.adapter:
        trained.save_adapter(state.params, state.frozen, out, dtype)
    else:
        trained.save_model(state.params, out, dtype)
    what = "the adapter" if settings.adapter else "the merged model" if has_adapters else "the model"
    print(printable(f"wrote {what} of step {int(state.step)} in {out}"), file=sys.stderr)


def _checkpoints(path: Path, step: str | None) -> tuple[Path, list[Path]]:
    """The run's folder, and the checkpoints to try in turn."""
    if step is not None and not re.fullmatch(r"best|[0-9]{1,19}", step):
        raise InputError(f"--step takes the number of a step, or best; got {step!r}.")
    path = path.parent if path.name == CHECKPOINTS and not (path / CHECKPOINTS).exists() else path
    if (path / MANIFEST).exists():
        if step is not None:
            raise InputError(f"{path} is one checkpoint. Leave out --step, or name the run's folder.")
        return path.resolve().parent.parent if path.resolve().parent.name == CHECKPOINTS else path, [path]
    saved, best = saved_steps(path), read_best(path) if step is not None or not saved_steps(path) else None
    if step is None and saved:
        return path, [checkpoint_in(path, n) for n in saved]
    if step and step != "best" and int(step) in saved:
        return path, [checkpoint_in(path, int(step))]
    if best and step is not None and (step == "best" or int(step) == best.step):
        return path, [best_in(path)]
    if not (saved or best or (path / RECORD).exists()):
        hint = " It holds a model already." * (path / CONFIG).exists()
        raise InputError(f"There is no run in {path}.{hint} Name the --out of zoo train.")
    choices = [*map(str, reversed(saved)), *([f"best (step {best.step})"] if best else [])]
    missing = "no best checkpoint, which needs --keep-best" if step == "best" else f"no checkpoint of step {step}"
    final = f" Its trained model is {path / 'final'}." * (path / "final" / CONFIG).exists()
    advice = f"--step may be {', '.join(choices)}." if choices else f"It has saved none, or had --keep 0.{final}"
    raise InputError(f"{path} has {'no checkpoint to resume from' if step is None else missing}. {advice}")


def _check_out(out: Path, run: Path) -> None:
    own = [run.resolve() / name for name in (CHECKPOINTS, MODEL_FILES, "final", "adapter")]
    if out.resolve() == run.resolve() or any(map(out.resolve().is_relative_to, own)):
        raise InputError(f"{out} belongs to the run, which writes there itself. Choose another --out.")
    if out.is_file():
        raise InputError(f"--out names the folder to write, but {out} is a file.")
    if held := [name for name in (CONFIG, ADAPTER_CONFIG) if (out / name).exists()]:
        raise InputError(f"{out} already holds {held[0]}. Delete that folder, or choose another --out.")


def _trained(run: Path, settings: Settings, identity: dict[str, Any]) -> Trained:
    """From the run's own files. One of the first release has none until it has finished, but it names its model."""
    if (run / MODEL_FILES / CONFIG).exists():
        source = find(run / MODEL_FILES, None, CONFIG)
        keys, tokenizer = source.read_json(CONFIG), zoo.load_tokenizer(source.folder)
        stands_in = settings.model if lacks_copy(run) and not settings.adapter else None
        config = with_copy(read_config(source), run, stands_in)
        found = Trained(config, tokenizer, keys.get(BASE), revision=keys.get(REVISION))
        if settings.model is not None and settings.adapter and found.base:
            return _with_base(found, settings.model, run)
        if settings.model is not None and stands_in is None:
            warn(f"{run} holds its model's config and tokenizer, so --model is not used.")
        return found
    if settings.model is None and (run / "final" / CONFIG).exists():
        config, tokenizer = read_config(find(run / "final", None, CONFIG)), zoo.load_tokenizer(run / "final")
        config = with_those_of(config, str(run / "final"), None)
        revision = read_settings(run).get("revision")
        return Trained(config, tokenizer, adapter_base(run / "adapter"), revision=revision).stopping(after_turns=True)
    return _from_flags(run, settings.model, identity).stopping(after_turns=True)


def _with_base(trained: Trained, model: str, run: Path) -> Trained:
    """For adapters whose base has moved. The run may have added tokens, so the tables may differ."""
    theirs, ours = (zoo.Model(each).shapes for each in (read_config(find(model, None, CONFIG)), trained.config))
    if odd := [name for name in theirs | ours if name not in TABLES and theirs.get(name) != ours.get(name)]:
        raise InputError(f"{model} is not the model that {run} trained: it differs in {some(odd)}. Name that one.")
    return dataclasses.replace(
        trained, base=base_name(model), revision=trained.revision if model == trained.base else None
    )


def _from_flags(run: Path, model: str | None, identity: dict[str, Any]) -> Trained:
    by_command = "--seed" in identity
    hints, stored = get_type_hints(TrainingModelSettings), read_settings(run) if by_command else {}
    # A checkpoint that was taken out of its run still has the flags that a resume must match.
    given = {name: x for name in hints if (x := identity.get(flag(name)))} | stored
    values = {name: typed(given[name], hints[name], f"{name} in {run / SETTINGS}") for name in hints.keys() & given}
    values.pop("frozen_dtype", None)  # no weight is read, and it may have been a reference's or a teacher's
    if model is not None:
        values |= {"model": model} | ({"revision": None} if Path(model).expanduser().exists() else {})
    if "model" not in values:
        raise InputError(f"{run} does not record its model's config and tokenizer. Name a --model that has them.")
    if values.get("rope_scaling"):
        values.setdefault("context_length", stored.get("max_length"))
    try:
        chosen = choose_model(TrainingModelSettings(**values), 0, device="meta")
    except InputError as error:
        raise InputError(
            f"{error} The run's config and tokenizer come from there. --model names another place."
        ) from None
    if of_model(identity) and (changes := differences(of_model(identity), as_json(model_identity(chosen.model)))):
        raise InputError(f"{values['model']} is not the model that {run} trained: {changes}. Name that with --model.")
    if by_command and not stored:
        warn(
            f"{run} has no {SETTINGS}, so the tokenizer is that of {model}. If the run had --tokenizer or "
            "--chat-template, export from its whole folder."
        )
    if TrainingModelSettings(**values).has_new_weights:
        return chosen.trained
    config = with_those_of(chosen.model.config, values["model"], values.get("revision"))
    return dataclasses.replace(chosen.trained, config=config)
