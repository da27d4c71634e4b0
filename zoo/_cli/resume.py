"""Whether `zoo train` starts a new run, resumes one or finds it finished, and with which settings."""

import dataclasses
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_type_hints

import zoo
from zoo._cli.data import TrainingDataSettings
from zoo._cli.flags import flag
from zoo._cli.model import TrainingModelSettings
from zoo._cli.parse import typed
from zoo._cli.settings import Settings
from zoo._errors import InputError
from zoo._training.checkpoint.identity import as_json, differences
from zoo._training.checkpoint.manifest import saved_steps
from zoo._training.run.folder import RECORD, check_same_run, has_begun, read_record
from zoo._training.run.settings_file import SETTINGS, read_settings
from zoo._training.run.upgrade import has_old_reading
from zoo.optim._schedules import Schedule

# The hyperparameters. With the run's identity they decide what it learns; other settings only change how it runs.
_HYPERPARAMETERS = "steps", "lr", "warmup_steps", "decay_steps", "weight_decay", "clip", "lr_schedule", "cooldown_steps"
_DROPOUT = "dropout", "lora_dropout"  # hyperparameters too, whose absence means 0


def resolved(settings: Settings, default_lr: float, identity: Mapping[str, Any], old: Mapping[str, Any]) -> Settings:
    """With the defaults filled in, apart from those that depend on the machine or follow --steps."""
    end = settings.decay_steps or settings.steps
    defaults = {
        "lr": default_lr,
        "warmup_steps": min(old.get("warmup_steps", end // 10), end - (settings.cooldown_steps or 0)),
    }
    defaults["tokens_per_step"] = identity["the number of tokens a step"]
    defaults["max_length"] = max(identity["the list of row lengths"])
    return dataclasses.replace(settings, **{k: v for k, v in defaults.items() if getattr(settings, k) is None})


def recorded(settings: Settings) -> dict[str, Any]:
    """The cosine goes unsaid, as in the runs from before there was a choice."""
    unsaid = ["config", "check", *["lr_schedule"] * (settings.lr_schedule == "cosine")]
    return as_json(dataclasses.asdict(settings) | dict.fromkeys(unsaid))


def schedule(settings: Mapping[str, Any]) -> Schedule:
    peak, end = settings["lr"], settings.get("decay_steps") or settings["steps"]
    warmup = settings["warmup_steps"]
    if settings.get("lr_schedule") != "wsd":
        return zoo.optim.warmup_cosine(peak, warmup, end, end=peak / 10)
    cooldown = settings.get("cooldown_steps") or min(-(-end // 5), end - warmup)
    return zoo.optim.warmup_stable_decay(peak, warmup, end, cooldown_steps=cooldown)


def _numbered(settings: Settings) -> dict[int, Path]:
    """This model's folders under runs/, newest first."""
    name = Path(settings.model).name
    numbers = [re.fullmatch(rf"{re.escape(name)}-([1-9]\d*)", path.name) for path in Path("runs").glob("*")]
    return {n: Path("runs", f"{name}-{n}") for n in sorted((int(each[1]) for each in numbers if each), reverse=True)}


def unfinished(settings: Settings, identity: Mapping[str, Any]) -> Path | None:
    """The newest unfinished run of this command under runs/."""
    for out in _numbered(settings).values():
        record = read_record(out)
        same = record and not differences(record["identity"], as_json(identity)) and not _changes(out, settings)
        if same and not record.get("exported"):
            return out
    return None


def new_folder(settings: Settings) -> Path:
    """A folder under runs/, which no other run can take."""
    n = max(_numbered(settings), default=0)
    while True:
        n += 1
        with suppress(FileExistsError):
            (out := Path("runs", f"{Path(settings.model).name}-{n}")).mkdir(parents=True)
            return out


def may_have_old_reading(settings: Settings) -> bool:
    """Whether the run to resume was begun by version 0.1. Without --out, whether one under runs/ could be this one."""
    if settings.dpo:  # which that version did not have
        return False
    if settings.out:
        return has_old_reading(settings.out.expanduser())
    waiting = (out for out in _numbered(settings).values() if not read_record(out).get("exported"))
    data = list(map(str, settings.data))
    return any(has_old_reading(out) and read_settings(out).get("data", data) == data for out in waiting)


def earlier_frozen_dtype(settings: Settings) -> str | None:
    """Of the run that this command resumes, which keeps it on any machine. Version 0.1 had only float32."""
    own = (out for out in _numbered(settings).values() if _is_unfinished_run_of(settings, out))
    out = settings.out.expanduser() if settings.out else next(own, None)
    if out is None or not has_begun(out) or not (record := read_record(out)):
        return None
    identity = record["identity"]
    # The nf4 of another run must not be refused first, in place of what the user has changed.
    was = identity.get("--lora-rank"), tuple(identity.get("--freeze") or ()), "--temperature" in identity
    is_other = was != (settings.lora_rank, settings.freeze, settings.teacher is not None)
    return None if is_other and identity.get("--frozen-dtype") == "nf4" else identity.get("--frozen-dtype", "float32")


def _is_unfinished_run_of(settings: Settings, out: Path) -> bool:
    """By the flags alone, as a run's identity is not known until the weights have been read."""
    if not (record := read_record(out)) or record.get("exported"):
        return False
    stored, given = read_settings(out), recorded(settings)
    names = {field.name for kind in (TrainingDataSettings, TrainingModelSettings) for field in dataclasses.fields(kind)}
    names |= {*_HYPERPARAMETERS, "seed", "optimizer"} - ({"steps"} if settings.epochs else set())
    differ = (given[name] is not None and stored.get(name, given[name]) != given[name] for name in names)
    is_same = all(stored.get(name) == given[name] for name in ("lora_rank", "teacher", "reference"))
    is_same = is_same and stored.get("dpo", False) == settings.dpo and _rates(stored) == _rates(given)
    return "frozen_dtype" not in stored and is_same and not any(differ)


def earlier_settings(out: Path, identity: Mapping[str, Any]) -> dict[str, Any]:
    """The hyperparameters of the last start, if that left a checkpoint or a model."""
    check_same_run(out, identity)
    if saved_steps(out) or read_record(out).get("exported"):
        return _stored(out)
    if (out / SETTINGS).exists() and not (out / RECORD).exists():
        raise InputError(f"{out / SETTINGS} is not a run's, and would be overwritten. Rename it, or change --out.")
    return {}


def is_finished(out: Path, settings: Settings) -> bool:
    if read_record(out).get("exported") == settings.steps and (out / "final" / "config.json").exists():
        if found := _changes(out, settings):
            raise InputError(
                f"{out} holds a finished run: {found}. Choose another --out, or extend it with --steps or --epochs."
            )
        return True
    if (out / "final").exists() and not saved_steps(out):
        raise InputError(f"{out} already holds a run's model, and no checkpoint to go on from. Choose another --out.")
    return False


def schedule_notice(out: Path, old: Mapping[str, Any], settings: Settings) -> str | None:
    if not ({"lr", "warmup_steps", "steps"} <= old.keys() and (saved := saved_steps(out))):
        return None
    was, now = old.get("decay_steps") or old["steps"], settings.decay_steps or settings.steps
    if was == now or saved[0] >= settings.steps:
        return None
    before, after = (float(schedule(each)(saved[0])) for each in (old, recorded(settings)))  # type: ignore[arg-type]
    cosine = settings.lr_schedule == old.get("lr_schedule", "cosine") == "cosine"
    change = f"has the learning rate {after:.3g}" + f" in place of {before:.3g}" * (cosine or before != after)
    return (
        f"the {'cosine' if cosine else 'schedule'} now ends at step {now} in place of {was}, so step {saved[0] + 1} "
        + change
        + f"; --decay-steps {was} keeps the old schedule" * cosine
    )


def _stored(out: Path) -> dict[str, Any]:
    """From settings.toml. They are checked again, as the user may have edited the file."""
    hints, stored = get_type_hints(Settings), read_settings(out)
    try:
        values = {name: typed(stored[name], hints[name], name) for name in _HYPERPARAMETERS if name in stored}
        Settings(**values).validate()
    except InputError as error:
        raise InputError(f"In {out / SETTINGS}: {error} Mend the file, or delete it.") from None
    return {name: value for name, value in values.items() if value not in (None, "cosine")}


def _changes(out: Path, settings: Settings) -> str:
    old, new = ({flag(k): each.get(k) for k in _HYPERPARAMETERS} for each in (_stored(out), recorded(settings)))
    return differences(old | _rates(read_settings(out)), new | _rates(recorded(settings)))


def _rates(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {flag(name): settings.get(name) or 0.0 for name in _DROPOUT}
