"""A run's checkpoint manager: it resumes from the newest good one, saves in the background, and keeps the last few."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Self

from parallel._internal import Channel
from zoo._atomic import make_stage, remove_folder
from zoo._errors import InputError
from zoo._training.checkpoint.best import Best
from zoo._training.checkpoint.identity import as_json, check_identity
from zoo._training.checkpoint.loading import first_good, read_state
from zoo._training.checkpoint.manifest import CHECKPOINTS, best_in, checkpoint_in, read_manifest, saved_steps
from zoo._training.checkpoint.ranks import Damaged, on_all_ranks, on_rank_zero
from zoo._training.checkpoint.saving import FrozenFiles, PendingSave, folder_for_all, wait_until_seen
from zoo._training.step.state import TrainState

_SECONDS_BETWEEN_SAVES = 600  # unless a number of steps is given


class Checkpoints:
    """All ranks make the same calls, while rank 0 holds the folder's lock."""

    def __init__(self, out: Path, channel: Channel, identity: Mapping[str, Any], keep: int) -> None:
        self._out, self._channel, self._identity, self._keep = out, channel, as_json(identity), keep
        self._background, self._thread = Channel(channel.mesh, "saving"), ThreadPoolExecutor(1, "zoo-save")
        self._writing: Future[None] | None = None
        self._damaged: dict[Path, str] = {}
        # Frozen weights are hard-linked from the save before the last, so one bad file cannot spoil two in a row.
        self._frozen: deque[FrozenFiles] = deque(maxlen=2)
        self._frozen_of_best: FrozenFiles | None = None
        self._due = time.monotonic() + _SECONDS_BETWEEN_SAVES
        self.newest: int | None = None  # the step of the newest good checkpoint

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._thread.shutdown()  # a save in flight is worth finishing, whatever else went wrong

    def restore(self, state: TrainState, overwrite: bool) -> tuple[TrainState, dict[str, Any]]:
        """The newest good state that is further on than `state`, or else `state`; and its place in the data."""
        done, seed = int(state.step), int(state.seed)
        steps = {checkpoint_in(self._out, n): n for n in on_rank_zero(self._channel, lambda: saved_steps(self._out))}
        self.newest = max(steps.values(), default=None)
        later = [path for path, n in steps.items() if n > done]

        def manifest_of(path: Path) -> dict[str, Any]:
            manifest = on_rank_zero(self._channel, lambda: read_manifest(path))
            if manifest["step"] != steps[path]:
                raise Damaged(f"{path} holds step {manifest['step']}.")
            if run := manifest["run"]:  # `save_state` writes none
                check_identity(
                    self._out, run["identity"] | {"the seed": run["seed"]}, self._identity | {"the seed": seed}
                )
            return manifest

        def load(path: Path) -> tuple[TrainState, dict[str, Any]]:
            manifest = manifest_of(path)
            return read_state(path, manifest, state, self._channel, overwrite), manifest["run"] or {}

        if not later:
            here = checkpoint_in(self._out, done)
            return state, (manifest_of(here)["run"] or {}) if here in steps else {}
        # A host that cannot see the checkpoint would report it as damaged.
        on_all_ranks(self._channel, lambda: wait_until_seen(later[0], self._channel.rank))
        try:
            (restored, run), self._damaged = first_good(later, load)
        except Damaged as error:
            if overwrite:
                state._give_up()
            raise InputError(f"{error} To start again, delete {self._out / CHECKPOINTS}.") from None
        self.newest = int(restored.step)
        return restored, run

    def begin(self, say: Callable[[str], None]) -> None:
        """Set damaged checkpoints aside. Call it after all checks, as a run that is refused must change nothing."""

        for path, fault in self._damaged.items():
            moved = on_rank_zero(self._channel, partial(_set_aside, path))
            say(f"warning: {fault} It is now {moved}, which you may delete.")
        if self._keep and self._channel.size > 1:  # find out now, not at the first save, if hosts share the folder
            made = folder_for_all(self._channel, self._out, lambda: make_stage(self._out))
            on_all_ranks(self._channel, lambda: wait_until_seen(made, self._channel.rank))
            on_rank_zero(self._channel, made.rmdir)

    def overdue(self) -> bool:
        """True once for each period without a save."""
        if late := time.monotonic() > self._due:
            self._due = time.monotonic() + _SECONDS_BETWEEN_SAVES
        return late

    @property
    def failed(self) -> bool:
        return self._writing is not None and self._writing.done() and self._writing.exception() is not None

    def save(self, state: TrainState, position: Mapping[str, Any]) -> None:
        """Returns once it has a copy of this rank's share."""
        self.wait()
        step, frozen = int(state.step), self._frozen[0] if len(self._frozen) == 2 else None
        save = self._snapshot(state, checkpoint_in(self._out, step), position, frozen)
        self._writing = self._thread.submit(self._write, save, step)

    def save_best(self, state: TrainState, position: Mapping[str, Any], best: Best) -> None:
        """Likewise, in place of the best so far. It has a folder of its own, which `keep` does not count."""
        self.wait()
        record = {"held_out_loss": best.held_out_loss, "held_out": best.held_out}
        save = self._snapshot(state, best_in(self._out), {**position, **record}, self._frozen_of_best)
        self._writing = self._thread.submit(self._write_best, save)

    def _snapshot(
        self, state: TrainState, folder: Path, record: Mapping[str, Any], frozen: FrozenFiles | None
    ) -> PendingSave:
        run = {"identity": self._identity, "seed": int(state.seed), **record}
        try:
            return PendingSave(state, folder, self._channel, snapshot=True, run=run, frozen=frozen)
        except InputError as error:
            raise self._failure(error) from error

    def wait(self) -> None:
        """Until the save in flight is on the disk. Raises on every rank if it failed."""
        writing, self._writing = self._writing, None
        try:
            if writing is not None:
                writing.result()
        except (InputError, OSError) as error:
            raise self._failure(error) from error

    def resume_hint(self) -> str:
        if self.newest is None:
            return "There is no checkpoint yet."
        return f"The last good checkpoint is of step {self.newest}, and the same command goes on from there."

    def _failure(self, error: Exception) -> InputError:
        return InputError(f"{error} {self.resume_hint()}")

    def _write(self, save: PendingSave, step: int) -> None:
        self._frozen.append(save.write(self._background))
        self.newest = step
        on_rank_zero(self._background, self._prune)

    def _write_best(self, save: PendingSave) -> None:
        self._frozen_of_best = save.write(self._background)

    def _prune(self) -> None:
        for step in saved_steps(self._out)[self._keep :]:
            remove_folder(checkpoint_in(self._out, step))


def _set_aside(path: Path) -> str:
    names = (path.with_name(f"damaged-{n}-{path.name}") for n in itertools.count(1))
    return str(path.rename(next(name for name in names if not name.exists())))
