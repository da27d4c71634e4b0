"""Settings from a TOML file, which become flags, so that one parser checks both."""

import dataclasses
import difflib
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from zoo._cli.flags import flag
from zoo._errors import InputError
from zoo._training.folder import FORMAT

# What other trainers call these settings.
_OTHER_NAMES = {
    "learning_rate": "lr",
    "batch_size": "tokens_per_step",
    "seq_len": "max_length",
    "max_steps": "steps",
    "output_dir": "out",
    "save_steps": "save_every",
    "resume": "out",
}


def with_file(settings: type, flags: Sequence[str]) -> list[str]:
    """The flags, after those that the file named by --config adds."""
    hints = get_type_hints(settings)
    names = [field.name for field in dataclasses.fields(settings)]
    given = {text.partition("=")[0].replace("_", "-"): i for i, text in enumerate(flags) if text.startswith("--")}
    known = [*map(flag, names), *(flag(f"no_{name}") for name in names if hints[name] is bool), "--help"]
    for name in given:
        if name not in known and re.fullmatch(r"--(?!tyro)[\w-]+", name):
            raise InputError(f"There is no flag {name}.{_suggestion(name, known)} --help lists them all.")
    if "--config" not in given:
        return list(flags)
    at = given["--config"]
    path = flags[at].partition("=")[2] or (flags[at + 1] if at + 1 < len(flags) else "")
    added: list[str] = []
    names.remove("config")
    seen = set()
    for key, value in _read(Path(path).expanduser()).items():
        name = key.replace("-", "_")
        if isinstance(value, dict):
            raise InputError(f'{path} has a table, {key}. Settings stand at the top, as in mesh = "data=2,seq=2".')
        if name not in names:
            raise InputError(f"{path} has no setting {key!r} to give.{_suggestion(name, names)}")
        if name in seen:
            raise InputError(f"{path} gives {name} twice. Remove one.")
        seen.add(name)
        if not {flag(name), flag(f"no_{name}")} & given.keys():
            added += _as_flags(name, value, hints[name], path)
    return [*added, *flags]


def _read(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        values = tomllib.loads(content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise InputError(f"--config takes a TOML file, but {path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not TOML: {error}.") from None
    if (version := values.pop("format", FORMAT)) != FORMAT:
        raise InputError(f"{path} has format {version!r}, and this funczoo reads {FORMAT}.")
    return values


def _as_flags(name: str, value: Any, hint: Any, path: str) -> list[str]:
    kinds = hint, *get_args(hint)
    several = any(get_origin(kind) is tuple for kind in kinds)
    if isinstance(value, bool) != (bool in kinds) or (isinstance(value, list) and not several):
        wanted = "true or false" if bool in kinds else "a list" if several else "one number or string"
        raise InputError(f"{name} in {path} must be {wanted}, got {value!r}.")
    if hint is bool:
        return [flag(name if value else f"no_{name}")]
    return [flag(name), *map(str, value)] if isinstance(value, list) else [f"{flag(name)}={value}"]


def _suggestion(name: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    meant = _OTHER_NAMES.get(name.lstrip("-").replace("-", "_"), "")
    close = [each for each in known if each in (meant, flag(meant))] or close
    return f" Did you mean {close[0]}?" if close else ""
