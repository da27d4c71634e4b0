"""Replace a checkpoint in a folder so that no failure leaves a mixture of old and new."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staged(folder: Path, stale: Sequence[str], marker: str) -> Iterator[Path]:
    """Gives an empty folder to write in. On success its files move into `folder`, and those in `stale` go.

    A new `folder` appears in one rename. An existing one may hold other files or be a mount point, so its files are
    swapped one by one. It lacks the file `marker` for that moment, and so cannot be taken for a checkpoint.
    """
    exists = folder.exists()
    folder.parent.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder if exists else folder.parent))
    new, old = work / "new", work / "old"
    moves: list[tuple[Path, Path]] = []
    try:
        new.mkdir()
        yield new
        names = [path.relative_to(new).as_posix() for path in new.rglob("*") if path.is_file()]
        for name in names:
            with (new / name).open("r+b") as file:
                os.fsync(file.fileno())  # or a power cut could keep the renames and lose the data
        if exists:
            replaced = {name for name in (*stale, *names) if (folder / name).is_file() or (folder / name).is_symlink()}
            plan = [(folder / name, old / name) for name in sorted(replaced, key=lambda name: name != marker)]
            plan += [(new / name, folder / name) for name in sorted(names, key=lambda name: name == marker)]
        else:
            plan = [(new, folder)]
        for origin, target in plan:
            target.parent.mkdir(parents=True, exist_ok=True)
            moves.append((origin, target))
            os.replace(origin, target)
    except BaseException:
        for origin, target in reversed(moves):
            if not os.path.lexists(origin):
                os.replace(target, origin)
        shutil.rmtree(work)  # not reached if undoing fails: then it holds the only copy of the old files
        raise
    shutil.rmtree(work, ignore_errors=True)  # NFS keeps an old file for as long as a reader has it open
