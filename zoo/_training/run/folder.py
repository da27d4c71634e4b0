"""Which run a folder belongs to: its lock, and run.json."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from parallel._internal import Channel, world_size
from zoo._atomic import write_file
from zoo._errors import InputError, warn
from zoo._parsing import load_json
from zoo._training.checkpoint.identity import check_identity
from zoo._training.checkpoint.manifest import saved_steps
from zoo._training.checkpoint.ranks import on_rank_zero
from zoo._training.run.metrics import METRICS

RECORD, LOCK, FORMAT = "run.json", ".lock", 1
MODEL_FILES = "model-files"  # the config and the tokenizer, which the command line writes


@contextmanager
def locked(out: Path, channel: Channel) -> Iterator[None]:
    """Rank 0 holds a lock that ends with its process, however that ends. One thread may take it twice."""
    import filelock

    def claim() -> None:
        try:
            out.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(out.resolve() / LOCK, timeout=0, is_singleton=True))
        except filelock.Timeout:
            alone = channel.size == 1 and world_size() > 1
            hint = " If it is another rank of this run, pass mesh= to zoo.train, or --mesh under srun." * alone
            raise InputError(
                f"{out} is in use by another run. Stop that one, or choose another folder.{hint}"
            ) from None
        except NotImplementedError:
            warn(f"The file system of {out} has no locks, so nothing keeps a second run out.")
        except OSError as error:
            raise InputError(f"Cannot write in {out}: {error.strerror}. Choose another folder.") from error

    with ExitStack() as stack:
        on_rank_zero(channel, claim)
        yield


def read_record(out: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged. Each checkpoint has a copy of what a resume needs."""
    try:
        record = load_json(out / RECORD)
    except (OSError, ValueError):
        return {}
    if not isinstance(record, dict) or not isinstance(record.get("identity"), dict):
        return {}
    if record.get("format") != FORMAT:
        raise InputError(f"{out / RECORD} has format {record.get('format')}, not {FORMAT}. Upgrade funczoo.")
    return record


def write_record(out: Path, **fields: Any) -> None:
    record = {"format": FORMAT} | read_record(out) | fields
    write_file(out / RECORD, json.dumps(record, indent=2).encode() + b"\n")


def has_begun(out: Path) -> bool:
    return bool(saved_steps(out) or ((out / METRICS).is_file() and (out / METRICS).stat().st_size))


def check_same_run(out: Path, identity: Mapping[str, Any]) -> None:
    """A folder in which no step has been taken is free for any run."""
    record = read_record(out)
    if not has_begun(out):
        return
    if record:
        check_identity(out, record["identity"], identity)
    elif not saved_steps(out):
        raise InputError(f"{out} already holds a run, which has no {RECORD} and no checkpoint. Choose another folder.")
