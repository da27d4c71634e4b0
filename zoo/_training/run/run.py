"""The loop's work in a run's folder: resuming, recording metrics, saving, and stopping on a signal."""

import math
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from parallel._internal import Channel
from zoo._atomic import sweep
from zoo._data.read.sources import Changed
from zoo._errors import InputError, warn
from zoo._training.checkpoint.best import Best, check_comparable, read_best
from zoo._training.checkpoint.checkpoints import Checkpoints
from zoo._training.checkpoint.identity import as_json, differences
from zoo._training.checkpoint.manifest import CHECKPOINTS, best_in
from zoo._training.checkpoint.ranks import on_rank_zero
from zoo._training.run import folder
from zoo._training.run.metrics import METRICS, MetricsFile
from zoo._training.run.plot import plot
from zoo._training.run.prefetch import Prefetcher
from zoo._training.run.settings_file import SETTINGS, read_settings, write_settings
from zoo._training.run.signals import Signals
from zoo._training.run.trackers import Trackers
from zoo._training.step.state import TrainState


class Options(NamedTuple):
    save_every: int | None
    keep: int
    identity: Mapping[str, Any]
    settings: Mapping[str, Any] | None
    trackers: Sequence[str]
    keep_best: bool
    held_out: str | None  # what the best checkpoint is chosen on


class Run:
    """All ranks make the same calls, and get the same answers. The folder is locked until `stack` closes."""

    def __init__(
        self, out: Path, channel: Channel, options: Options, say: Callable[[str], None], stack: ExitStack
    ) -> None:
        self.out, self._channel, self._options, self._say, self._stack = out, channel, options, say, stack
        stack.enter_context(folder.locked(out, channel))
        on_rank_zero(channel, lambda: folder.check_same_run(out, options.identity))
        self.checkpoints = stack.enter_context(Checkpoints(out, channel, options.identity, options.keep))
        self._signals = Signals(silent=channel.rank > 0 or not options.keep)
        self._metrics: MetricsFile | None = None
        self._trackers: Trackers | None = None
        stored = on_rank_zero(channel, lambda: read_best(out, options.identity)) if options.keep_best else None
        self._best = Best(*stored) if stored else None
        if self._best:
            check_comparable(out, self._best, options.held_out)
        self._poll: Callable[[], list[int]] = lambda: [0, 0, 0, 0]
        self.stopping = 0  # the signal on which the ranks have agreed to stop
        self.save_due = False
        self._data_fails = 0  # 1 once the ranks have agreed that one of them cannot make a batch

    def check_streams(self, saved: list[str], data: Prefetcher, done: int) -> None:
        """Refuse streamed data that has changed, unless the run stopped at a broken record and asked for a change."""
        if saved != data.versions:
            change = f"The streamed files have other sizes than at step {done}, or the data set has new commits"
            if not isinstance(broken := folder.read_record(self.out).get("broken_after"), int) or done > broken:
                raise InputError(f"{change}. Restore them or name the old @revision, or choose another folder.")
            self._say(f"warning: {change}. The run stopped at a broken record, so it goes on with them as they are.")

    def check_data(self, data: Prefetcher, done: int) -> None:
        """Raises on every rank if one cannot make its batch."""
        with self._channel.patiently():  # after a resume, a stream is read up to its place
            error = data.error_within(1 + self._data_fails)
        if done and self._channel.rank == 0 and isinstance(error, InputError) and not isinstance(error, Changed):
            folder.write_record(self.out, identity=as_json(self._options.identity), broken_after=done)
        found = self._channel.exchange(error and f"Rank {self._channel.rank} cannot read its data: {error}")
        if done and isinstance(error, InputError):
            raise InputError(f"{error} {self.checkpoints.resume_hint()}") from error
        if error or any(found):
            raise error or InputError(next(filter(None, found)))

    def begin(self, done: int, resumed: bool) -> None:
        """Take over the folder. Call it after all checks, as a run that is refused must change nothing."""
        self.checkpoints.begin(self._say)
        if resumed:
            self._say(f"resuming from the checkpoint of step {done} in {self.out}")
        if self._best and self._best.step > done:
            self._say(f"the best checkpoint, of step {self._best.step}, stays until a lower held-out loss replaces it")
        on_rank_zero(self._channel, lambda: self._prepare(done, resumed))
        self._stack.enter_context(self._signals)

    def _prepare(self, done: int, resumed: bool) -> None:
        out, options = self.out, self._options
        sweep(out, out / CHECKPOINTS, best_in(out), out / "final", out / "adapter", out / folder.MODEL_FILES)
        self._metrics = MetricsFile(out, done)
        self._stack.callback(self._metrics.close)
        if self._metrics.last_found > done:
            self._say(f"steps {done + 1} to {self._metrics.last_found} are in no good checkpoint, and are taken again")
        if resumed and self._metrics.last_found < done:
            self._say(f"warning: {out / METRICS} lacks steps {self._metrics.last_found + 1} to {done}")
        folder.write_record(out, identity=as_json(options.identity), exported=None)
        if options.settings is not None:
            old = read_settings(out)
            write_settings(out, options.settings)
            if resumed and not old:
                self._say(f"warning: {out / SETTINGS} was missing or damaged, so a changed setting is not noticed")
            # A setting that is off and was not recorded is most likely one that an upgrade has added.
            new = {name: x for name, x in read_settings(out).items() if name in old or (x is not False and x != [])}
            if done and old and (found := differences(old, new)):
                self._say(f"changed since the last start: {found}")
        self._trackers = Trackers(options.trackers, out, done, as_json(options.settings or {}), self._stack)

    def record(self, line: dict[str, Any]) -> None:
        if self._metrics and self._trackers:
            self._metrics.write(line)
            self._trackers.log(line)

    @property
    def ranks(self) -> int:
        return self._channel.size

    @property
    def must_stop(self) -> bool:
        return bool(self.stopping or self._data_fails)

    def before_steps(self, data: Prefetcher) -> None:
        """Sets `must_stop`, so that a signal need not wait for the first step to compile."""
        self.stopping, self._data_fails = self._channel.largest([self._signals.received, self._error_ahead(data)])()

    def _error_ahead(self, data: Prefetcher) -> int:
        """Looks two batches ahead, because the other ranks only learn the answer a step later."""
        return int(self._channel.size > 1 and data.error_within(2) is not None)

    def after_step(self, done: int, data: Prefetcher) -> None:
        """Sets `must_stop` and `save_due`. Ranks exchange flags now and read them a step later, so none waits."""
        every = self._options.save_every
        overdue = not every and self._channel.rank == 0 and self.checkpoints.overdue()
        flags = [self._signals.received, int(self.checkpoints.failed), int(overdue), self._error_ahead(data)]
        earlier, self._poll = self._poll, self._channel.largest(flags)
        self.stopping, failed, late, self._data_fails = (earlier if self._channel.size > 1 else self._poll)()
        if failed:
            self.checkpoints.wait()
        self.save_due |= bool(self._options.keep and (done % every == 0 if every else late))

    def save(self, state: TrainState, data: Prefetcher) -> None:
        if self._metrics and self._trackers:
            self._metrics.sync()
            self._trackers.flush()
        self.checkpoints.save(state, data.position())
        self.save_due = False

    def new_best(self, done: int, held_out_loss: float) -> Best | None:
        """The record for `save_best`, if this is the lowest loss yet. Rank 0's decides, as ranks may round apart."""
        if not self._options.keep_best:
            return None
        loss = self._channel.exchange(held_out_loss)[0]
        lower = math.isfinite(loss) and (self._best is None or loss < self._best.held_out_loss)
        return Best(done, loss, self._options.held_out) if lower else None

    def save_best(self, state: TrainState, data: Prefetcher, best: Best) -> None:
        self.checkpoints.save_best(state, data.position(), best)
        self._best = best

    def finish(self, state: TrainState, data: Prefetcher) -> None:
        """Save, and pass on a signal that any rank has had."""
        done = int(state.step)
        self._poll()
        self.checkpoints.wait()
        if self._options.keep and done and self.checkpoints.newest != done:
            self.save(state, data)
            self.checkpoints.wait()
        if best := self._best:
            self._say(f"the best held-out loss is {best.held_out_loss:.4f}, at step {best.step}: {best_in(self.out)}")
        if not self.stopping:
            on_rank_zero(self._channel, self._plot)
        if number := max(self._channel.exchange(self._signals.received)):
            kept = self.checkpoints.newest == done
            saved = f"saved in {self.out}, from where the same command goes on" if kept else "nothing is saved"
            self._say(f"stopped by {signal.Signals(number).name} after step {done}; {saved}")
            self._signals.deliver(number)

    def _plot(self) -> None:
        try:
            plot([self.out], self.out / "loss.png")
        except (InputError, OSError) as error:
            warn(f"loss.png was not drawn: {error}")
