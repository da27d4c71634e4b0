"""The settings of a command, from its flags and from a TOML file."""

import contextlib
import dataclasses
import difflib
import io
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from zoo._cli.flags import flag
from zoo._errors import InputError, printable
from zoo._training.run.settings_file import load_settings

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string", Path: "a path"}
# What other trainers call these settings.
_OTHER_NAMES = {
    "learning_rate": "lr",
    "batch_size": "tokens_per_step",
    "seq_len": "max_length",
    "max_steps": "steps",
    "output_dir": "out",
    "save_steps": "save_every",
    "resume": "out",
    "num_train_epochs": "epochs",
    "num_epochs": "epochs",
    "lr_scheduler_type": "lr_schedule",
    "modules_to_save": "unfreeze",
    "special_tokens": "add_tokens",
    "ref_model": "reference",
    "teacher_model": "teacher",
}
_LISTS = "--stop", "--add-tokens", "--unfreeze", "--lengths", "--depths", "--keys"  # other programs have them repeated
_LENGTHS = {"steps", "epochs"}  # two ways to say one thing
_ONE_LENGTH = "both say how long to train. Leave one of them out."


def parse(settings: type, flags: Sequence[str], program: str) -> Any:
    """The dataclass `settings`, from the flags and, for what they leave out, the file that --config names."""
    import tyro

    hints = get_type_hints(settings)
    given = [text.partition("=")[0].replace("_", "-") for text in flags if text.startswith("--")]
    known = [*map(flag, hints), *(flag(f"no_{name}") for name in hints if hints[name] is bool), "--help"]
    for name in given:
        if name not in known and re.fullmatch(r"--(?!tyro)[\w-]+", name):
            raise InputError(f"There is no flag {name}.{_suggestion(name, known)} --help lists them all.")
    for name in _LISTS:
        if given.count(name) > 1:
            raise InputError(f"{name} is given twice, and only the last would count. Write {name} A B.")
    try:
        with contextlib.redirect_stderr(complaint := io.StringIO()):  # tyro would print control characters raw
            parsed: Any = tyro.cli(settings, args=flags, prog=program)
    finally:
        sys.stderr.write(printable(complaint.getvalue()))
    if {*map(flag, _LENGTHS)} <= {*given}:
        raise InputError(f"--steps and --epochs {_ONE_LENGTH}")
    if getattr(parsed, "config", None) is None:
        return parsed
    values = _from_file(parsed.config.expanduser(), {name: hints[name] for name in hints if name != "config"})
    overridden = [name for name in values if flag(name) in given or flag(f"no_{name}") in given]
    if {*map(flag, _LENGTHS)} & {*given}:
        overridden += _LENGTHS
    elif values.keys() >= _LENGTHS:
        raise InputError(f"steps and epochs in {parsed.config} {_ONE_LENGTH}")
    return dataclasses.replace(parsed, **{name: x for name, x in values.items() if name not in overridden})


def _from_file(path: Path, hints: dict[str, Any]) -> dict[str, Any]:
    try:
        written = load_settings(path)
    except OSError as error:
        raise InputError(f"--config takes a TOML file, but {path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not TOML that funczoo can read: {error}.") from None
    values = {}
    for key, value in written.items():
        name = key.replace("-", "_")
        if isinstance(value, dict):
            raise InputError(f'{path} has a table, {key}. Settings stand at the top, as in mesh = "data=2,seq=2".')
        if name not in hints:
            raise InputError(f"{path} has no setting {key!r} to give.{_suggestion(name, list(hints))}")
        if name in values:
            raise InputError(f"{path} gives {name} twice. Remove one.")
        values[name] = typed(value, hints[name], f"{name} in {path}")
    return values


def typed(value: Any, hint: Any, where: str) -> Any:
    """A value of TOML, as the flag of the type `hint` takes it."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is tuple:
        return tuple(typed(x, parts[0], f"Each of {where}") for x in (value if isinstance(value, list) else [value]))
    if type(None) in parts:
        return None if value == "None" else typed(value, parts[0], where)
    if origin is Literal:
        if value in parts:
            return value
    elif isinstance(value, bool) == (hint is bool) and not isinstance(value, list | dict) and "\0" not in str(value):
        with contextlib.suppress(ValueError):
            return value if hint is bool else hint(str(value))
    raise InputError(f"{where} must be {_KINDS.get(hint) or ' or '.join(map(repr, parts))}, got {value!r:.60}.")


def _suggestion(name: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    meant = _OTHER_NAMES.get(name.lstrip("-").replace("-", "_"), "")
    close = [each for each in known if each in (meant, flag(meant))] or close
    return f" Did you mean {close[0]}?" if close else ""
