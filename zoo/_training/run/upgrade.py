"""Runs that version 0.1 began. It read some chats wrongly, and such a run keeps that reading, so that it resumes."""

import warnings
from collections.abc import Callable
from pathlib import Path

from zoo._data.pack.base import READING, Batches
from zoo._errors import InputError
from zoo._training.checkpoint.manifest import checkpoint_in, read_manifest, saved_steps
from zoo._training.checkpoint.ranks import Damaged
from zoo._training.run.folder import read_record


def has_old_reading(out: Path) -> bool:
    """Whether `out` holds such a run. One that saved nothing starts again, with today's reading."""
    record, saved = read_record(out), saved_steps(out)
    identity = record["identity"] if record and (saved or record.get("exported")) else {}
    for step in saved if not record else ():
        try:
            identity = (read_manifest(checkpoint_in(out, step))["run"] or {}).get("identity", {})
        except Damaged:
            continue
        break
    return "the data" in identity and READING not in identity


def reading_notice(out: Path, old: Batches, today: Callable[[], Batches]) -> str | None:
    """How today's reading differs from the one with which the run goes on, or None if it does not."""
    try:
        with warnings.catch_warnings(action="ignore"):  # they are about tokens that this run does not use
            new = today()
    except InputError as error:
        change = f"Today's reading refuses this data: {error}"
    else:
        was, now = (each._identity()["the data"] for each in (old, new))
        if was != now:
            change = f"Today's corrected reading changes its tokens, from {was} to {now}."
        elif old._versions and old._has_answers:
            change = "Today's corrected reading gives the same start of the stream, and may change later tokens."
        else:
            return None
    return (
        f"warning: version 0.1 began {out}, so it goes on reading its data as that did. {change} "
        "For today's reading, start a run in another folder."
    )
