"""The record of a run's best checkpoint. It is part of that checkpoint, so the two cannot disagree."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from layers._core import tree_leaves
from zoo._data.pack.base import Batches
from zoo._errors import InputError, warn
from zoo._training.checkpoint.identity import check_identity
from zoo._training.checkpoint.manifest import best_in, checksum, read_manifest
from zoo._training.checkpoint.ranks import Damaged


class Best(NamedTuple):
    step: int
    held_out_loss: float
    held_out: str | None  # what the loss was measured on


def describe(held_out: Iterable[Any]) -> str | None:
    """What decides the held-out loss, beside the model. None for an iterable that may shuffle or take long to read."""
    if isinstance(held_out, Batches):
        found = held_out._identity()
        return f"{found['the data']} in rows of {max(found['the list of row lengths']):,}"
    if isinstance(held_out, list | tuple):
        total = sum(checksum(x.detach().cpu()) for x in tree_leaves(list(held_out)) if isinstance(x, Tensor))
        return f"{len(held_out):,} batches (checksum {total:x})"
    return None


def read_best(out: Path, identity: Mapping[str, Any] | None = None) -> Best | None:
    """With `identity`, it must be of that run."""
    if not best_in(out).exists():
        return None
    try:
        manifest = read_manifest(best_in(out))
    except Damaged as error:
        warn(f"The best checkpoint is damaged, and does not count: {error}")
        return None
    if "held_out_loss" not in (run := manifest["run"] or {}):
        raise InputError(f"{best_in(out)} holds a state that no run chose as its best. Move it elsewhere.")
    if identity is not None:
        check_identity(best_in(out), run["identity"], identity)
    return Best(manifest["step"], run["held_out_loss"], run["held_out"])


def check_comparable(out: Path, best: Best, held_out: str | None) -> None:
    if best.held_out != held_out:
        raise InputError(
            f"The best checkpoint was chosen on other held-out data, so the losses do not compare: it was "
            f"{best.held_out or 'an iterable'} and is now {held_out or 'an iterable'}. Undo that, or move "
            f"{best_in(out)} elsewhere to choose anew."
        )
