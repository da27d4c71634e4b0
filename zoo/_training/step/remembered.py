"""Estimates of a step's memory on disk, so that a restart need not trace each mix again. See docs/formats.md.

No key can hold all that shapes a step, such as the code of a loss. So the key only finds an entry, and the caller
checks the one estimate that it acts on against a new trace.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import torch

from layers._core import Mix
from zoo._atomic import write_file
from zoo._cache import cache_root
from zoo._errors import reason, warn
from zoo._parsing import load_json
from zoo._training.step.search import ENDLESS, Estimate

FORMAT = 1


def place_for(facts: str) -> Path:
    key = hashlib.sha256(repr((FORMAT, torch.__version__, facts)).encode()).hexdigest()[:32]
    return cache_root() / "remat" / f"{key}.json"


def recall(path: Path) -> dict[Mix, Estimate]:
    """Empty for an entry that is absent, damaged or of another format."""
    try:
        entry = load_json(path)
        known = {Mix(**each["mix"]): Estimate(**each["estimate"]) for each in entry["estimates"]}
        numbers = [n for estimate in known.values() for n in estimate]
        return known if entry["format"] == FORMAT and all(type(n) is int and 0 <= n < ENDLESS for n in numbers) else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def remember(path: Path, known: Mapping[Mix, Estimate]) -> None:
    estimates = [{"mix": mix._asdict(), "estimate": estimate._asdict()} for mix, estimate in known.items()]
    try:
        write_file(path, json.dumps({"format": FORMAT, "estimates": estimates}).encode())
    except OSError as error:
        warn(
            f"Cannot write to {path.parent}: {reason(error)}. Each start will search for what to recompute again. "
            "Set FUNCZOO_CACHE to another folder."
        )
