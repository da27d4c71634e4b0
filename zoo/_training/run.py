"""All that the loop does in a run's folder."""

import os
import signal
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from parallel._sharding.channel import Channel
from zoo._errors import InputError
from zoo._training import folder
from zoo._training.checkpoints import Checkpoints
from zoo._training.differences import differences
from zoo._training.feed import Feed
from zoo._training.files import sweep
from zoo._training.manifest import CHECKPOINTS
from zoo._training.metrics import MetricsFile
from zoo._training.plot import can_plot, plot
from zoo._training.ranks import on_first
from zoo._training.signals import Signals
from zoo._training.state import TrainState


class Options(NamedTuple):
    save_every: int | None
    keep: int
    identity: Mapping[str, Any]
    settings: Mapping[str, Any] | None
    tensorboard: bool


@contextmanager
def opened(
    out: str | os.PathLike[str], channel: Channel, options: Options, say: Callable[[str], None]
) -> Iterator["Run"]:
    path = Path(out).expanduser()
    with ExitStack() as stack:
        stack.enter_context(folder.claimed(path, channel))
        on_first(channel, lambda: folder.check_same_run(path, options.identity))
        run = Run(path, channel, options, say, stack)
        try:
            yield run
        except RuntimeError as error:
            if run._signals.received == signal.SIGINT:  # a terminal sends Ctrl-C to the compiler too
                raise KeyboardInterrupt from error
            raise


class Run:
    """All ranks make the same calls, and get the same answers."""

    def __init__(
        self, out: Path, channel: Channel, options: Options, say: Callable[[str], None], stack: ExitStack
    ) -> None:
        self.out, self._channel, self._options, self._say, self._stack = out, channel, options, say, stack
        self.checkpoints = stack.enter_context(Checkpoints(out, channel, options.identity, options.keep))
        self._signals = Signals(silent=channel.rank > 0 or not options.keep)
        self._metrics: MetricsFile | None = None
        self._poll: Callable[[], list[int]] = lambda: [0, 0, 0]
        self.stopping = 0  # the signal on which the ranks have agreed to stop
        self.save_due = False

    def begin(self, done: int, resumed: bool) -> None:
        """Nothing in the folder changes before this."""
        self.checkpoints.begin(self._say)
        if resumed:
            self._say(f"resuming from the checkpoint of step {done} in {self.out}")
        on_first(self._channel, lambda: self._prepare(done))
        self._stack.enter_context(self._signals)

    def _prepare(self, done: int) -> None:
        out, options = self.out, self._options
        sweep(out, out / CHECKPOINTS, out / "final", out / "adapter")
        self._metrics = MetricsFile(out, done, options.tensorboard)
        self._stack.callback(self._metrics.close)
        if self._metrics.last_found > done:
            self._say(f"steps {done + 1} to {self._metrics.last_found} are in no good checkpoint, and are taken again")
        folder.write_record(out, identity=folder.as_json(options.identity), exported=None)
        if options.settings is not None:
            old = folder.read_settings(out)
            folder.write_settings(out, options.settings)
            if done and old and (found := differences(old, folder.read_settings(out))):
                self._say(f"changed since the last start: {found}")

    def record(self, line: dict[str, Any]) -> None:
        if self._metrics:
            self._metrics.write(line)

    def before_steps(self) -> None:
        """Sets `stopping`, so that a signal need not wait for the first step to compile."""
        self.stopping = max(self._channel.exchange(self._signals.received))

    def after_step(self, done: int) -> None:
        """Sets `stopping` and `save_due`. Several ranks vote now and count after the next step, so none waits."""
        every = self._options.save_every
        overdue = not every and self._channel.rank == 0 and self.checkpoints.overdue()
        votes = [self._signals.received, int(self.checkpoints.failed), int(overdue)]
        earlier, self._poll = self._poll, self._channel.largest(votes)
        self.stopping, failed, late = (earlier if self._channel.size > 1 else self._poll)()
        if failed:
            self.checkpoints.wait()
        self.save_due |= bool(self._options.keep and (done % every == 0 if every else late))

    def save(self, state: TrainState, feed: Feed) -> None:
        if self._metrics:
            self._metrics.sync()
        self.checkpoints.save(state, feed.position())
        self.save_due = False

    def finish(self, state: TrainState, feed: Feed) -> None:
        """Save, and pass on a signal that any rank has had."""
        done = int(state.step)
        self._poll()
        self.checkpoints.wait()
        if self._options.keep and done and self.checkpoints.newest != done:
            self.save(state, feed)
            self.checkpoints.wait()
        if self._channel.rank == 0 and not self.stopping and can_plot():
            try:
                plot([self.out], self.out / "loss.png")
            except (InputError, OSError) as error:
                warnings.warn(f"loss.png was not drawn: {error}", stacklevel=2)
        if number := max(self._channel.exchange(self._signals.received)):
            kept = self.checkpoints.newest == done
            saved = f"saved in {self.out}, from where the same command goes on" if kept else "nothing is saved"
            self._say(f"stopped by {signal.Signals(number).name} after step {done}; {saved}")
            self._signals.deliver(number)
