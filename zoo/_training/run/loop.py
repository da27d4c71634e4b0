"""The training loop."""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from parallel._internal import agree
from zoo._data.pack.base import Batches
from zoo._errors import InputError
from zoo._training.checkpoint.best import describe
from zoo._training.checkpoint.ranks import on_rank_zero
from zoo._training.checkpoint.saving import channel_for
from zoo._training.run.collector import Collector
from zoo._training.run.divergence import DivergenceCheck
from zoo._training.run.metrics_queue import MetricsQueue
from zoo._training.run.prefetch import Prefetcher, to_device
from zoo._training.run.profile import Profile
from zoo._training.run.report import Report
from zoo._training.run.run import Options, Run
from zoo._training.run.signals import signals_blocked
from zoo._training.run.steps import Evaluate, Step, Stepper, as_tensor
from zoo._training.run.trackers import chosen_trackers
from zoo._training.run.upgrade import has_old_reading, reading_notice
from zoo._training.step.api import Metrics
from zoo._training.step.state import TrainState

KEEP, MAX_SKIPS = 3, 5

Callback = Callable[[TrainState, Metrics], Any]


class _Watch(NamedTuple):
    """What looks at the state between steps."""

    held_out: Iterable[Any] | None
    eval_every: int | None
    divergence: DivergenceCheck
    callbacks: Sequence[Callback]
    collector: Collector


def train(
    step: Step,
    state: TrainState,
    batches: Iterable[Any] | None,
    *,
    steps: int | None = None,
    held_out: Iterable[Any] | None = None,
    eval_every: int | None = None,
    max_skips: int = MAX_SKIPS,
    out: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    keep: int = KEEP,
    identity: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    tensorboard: bool = False,
    profile: bool = False,
    keep_best: bool = False,
    wandb: bool = False,
    mlflow: bool = False,
    callbacks: Sequence[Callback] = (),
    evaluate: Evaluate | None = None,
    mesh: Any = None,
) -> TrainState:
    """Run `step` on the batches, with progress, until `state.step` is `steps` or the batches end.

    Step n trains on batch n of `zoo.batches`, so a state that has taken some steps goes on where it was. With `out`
    the same call again resumes, from the newest good checkpoint that is further on than `state`. SIGTERM and SIGUSR1
    then save before they raise SystemExit, and Ctrl-C before KeyboardInterrupt. It is an error if weights cease to be
    finite, or if a new run skips all its steps.

    Args:
        step: from `train_step`, or any function `(state, batch) -> (state, metrics)` whose metrics have a "loss".
        batches: None for a `private_step`, which draws its own.
        held_out: batches whose loss is measured before the first step, after the last, and every `eval_every`.
        max_skips: the run stops at this many steps in a row whose loss or gradient is not finite.
        out: a folder for the checkpoints and for `metrics.jsonl`, which gets one line a step.
        save_every: steps between checkpoints; by default, ten minutes. The last step is saved too.
        keep: how many checkpoints stay. With 0 none is written.
        identity: JSON values, by name, that must not change on a resume, beside the model and the data.
        settings: values to record in `settings.toml`. A resume shows those that changed.
        tensorboard: also write the metrics to `tensorboard/`.
        profile: write a trace of three steps to `profile/`.
        keep_best: also keep the state with the lowest held-out loss, in `checkpoints/best`.
        wandb, mlflow: also send the metrics to Weights & Biases, or to MLflow.
        callbacks: each is called as `f(state, metrics)` after each step, on every rank. The metrics are tensors.
        evaluate: `(state, batches) -> loss` or `(loss, metrics)`, for `held_out`. By default `step.evaluate`.
        mesh: the ranks that run a step of your own together, if the state is not sharded over them.

    >>> model, optimizer = Model(preset("tiny")), optim.adamw(1e-3)
    >>> data = batches(["some text"], Tokenizer.bytes(), parallel.Buckets([16]), epochs=None)
    >>> state = TrainState.create(model.init(), optimizer)
    >>> int(train(train_step(model, optimizer, compile=False), state, data, steps=2).step)
    2
    """
    stepper = Stepper(step, evaluate, mesh)
    if not isinstance(state, TrainState):
        raise TypeError(f"state must be a zoo.TrainState, as from TrainState.create, got {type(state).__name__}.")
    if stepper.draws_its_batches and (batches is not None or steps is None):
        raise InputError(
            "A private step draws its own documents, since its epsilon holds for no other order. Call "
            "zoo.train(step, state, None, steps=...)."
        )
    if batches is None:
        if not stepper.draws_its_batches:
            raise TypeError("batches must be an iterable, such as from zoo.batches. Only a private step takes None.")
        batches = itertools.repeat(None)
    if not isinstance(callbacks, Iterable) or not all(map(callable, callbacks := list(callbacks))):
        raise TypeError("callbacks must be a list of functions, each f(state, metrics).")
    for name, wanted in dict(eval_every=eval_every is not None, keep_best=keep_best, evaluate=evaluate).items():
        if wanted and held_out is None:
            raise InputError(f"{name} needs held_out batches.")
    if held_out is not None and not stepper.evaluates:
        raise InputError("held_out needs a way to measure the loss. Pass evaluate=, such as a train_step's `evaluate`.")
    _check_counts(1, eval_every=eval_every, save_every=save_every, max_skips=max_skips)
    _check_counts(0, steps=steps, keep=keep)
    trackers = chosen_trackers(tensorboard=tensorboard, wandb=wandb, mlflow=mlflow)
    of_folder = dict(save_every=save_every, keep=keep not in (0, KEEP), keep_best=keep_best, profile=profile)
    of_folder |= dict(identity=bool(identity), settings=bool(settings)) | dict.fromkeys(trackers, True)
    if out is None and (homeless := [name for name, x in of_folder.items() if x]):
        raise InputError(f"{homeless[0]} needs a folder. Pass out=.")
    if save_every and not keep:
        raise InputError("save_every asks for checkpoints, and keep=0 for none. Leave one of them out.")
    if held_out is not None and iter(held_out) is held_out:
        held_out = list(held_out)  # it is read more than once
    given, channel, notice = int(state.step), channel_for(state, stepper.mesh), None
    if out is not None and isinstance(today := batches, Batches) and today._as_released:
        folder = Path(out).expanduser()
        if on_rank_zero(channel, lambda: has_old_reading(folder)):
            with channel.patiently():
                batches = today._as_released()
                notice = reading_notice(folder, batches, lambda: today)
    steps = _last_step(batches, given) if steps is None else steps
    of_data = batches._run_identity() if isinstance(batches, Batches) else {}
    if channel.mesh is not None and isinstance(batches, Batches):
        agree(channel.mesh, of_data | {"the hash of the streams' sizes": batches._versions})
    report, divergence = Report(channel.rank > 0, stepper.is_ours), DivergenceCheck(state, channel, max_skips)
    with ExitStack() as stack:
        run = trace = None
        position: dict[str, Any] = {}
        if out is not None:
            identity = stepper.identity() | of_data | dict(identity or {})
            chosen_on = describe(held_out) if keep_best and held_out is not None else None
            options = Options(save_every, keep, identity, settings, trackers, keep_best, chosen_on)
            run = Run(Path(out).expanduser(), channel, options, report.say, stack)
            state, position = run.checkpoints.restore(state, overwrite=stepper.donates)
        done = int(state.step)
        if done > given and steps is not None and done > steps:
            raise InputError(f"The run in {out} is at step {done}, beyond the {steps} asked for. Ask for more steps.")
        data = Prefetcher(batches, done, steps, done - given, position.get("place"))
        stack.callback(data.close)
        if run and position:
            run.check_streams(position["versions"], data, done)
        _check_data(data, run, done)
        if done > given or isinstance(batches, Batches):
            _check_next_batch(position.get("next_batch"), data, done, out)
        if run:
            run.begin(done, resumed=done > given)
        for text in filter(None, [notice, batches._example if isinstance(batches, Batches) else None]):
            report.say(text)
        if keep_best and (eval_every is None or (steps is not None and eval_every >= steps)):
            report.say(
                "warning: the held-out loss is measured only after the last step, so that will be the best. "
                "Measure it more often with --eval-every (eval_every=)."
            )
        if run and profile:
            stack.callback((trace := Profile(run.out, channel.rank, done, steps)).close)
        first: dict[str, Any] = {}  # for the first line of the metrics
        if held_out is not None and done == given:
            with _compiling(run):
                before = stepper.held_out(state, held_out)
            first = {f"{name}_before": x for name, x in before.items()}
            report.held_out(done, before)
        report.start(done, steps, stepper.compiles)
        stack.callback(report.close)
        watch = _Watch(held_out, eval_every, divergence, callbacks, Collector(stepper.compiles))
        stack.callback(watch.collector.close)
        state, raised = _take_steps(stepper, state, data, report, run, trace, watch, first)
        _stop_for(
            divergence.check_weights(state) or (divergence.check_progress() if data.ended and not data.error else None),
            run,
        )
        if run:
            run.finish(state, data)
        if raised:
            if run:
                raised.add_note(run.checkpoints.resume_hint())
            raise raised
        _check_data(data, run, done := int(state.step))
        if steps is not None and done < steps:
            report.say(f"warning: the batches ended after step {done} of {steps}. epochs=None repeats them.")
    return state


def _take_steps(
    step: Stepper,
    state: TrainState,
    data: Prefetcher,
    report: Report,
    run: Run | None,
    trace: Profile | None,
    watch: _Watch,
    first: dict[str, Any],
) -> tuple[TrainState, BaseException | None]:
    """The last state, and what a callback raised.

    The host waits for the device only to evaluate, to save, to write a trace and at the end.
    """
    held_out, eval_every, divergence, callbacks, collector = watch
    device, done = state.step.device, int(state.step)
    if run:
        run.before_steps(data)
    queue, last = MetricsQueue(device), data.ended or bool(run and run.must_stop)
    raised, begun = None, done
    while not last:
        done += 1
        if trace:
            trace.before(done)
        batch, compiles, started = data.take(), step.compiles, time.perf_counter()
        with _compiling(run):
            state, metrics = step.take(state, to_device(batch, device), done)
        collector.after_step(step.compiles)
        queue.add(done, batch, metrics, step.compiles)
        if step.compiles > compiles:
            report.compiled(batch, time.perf_counter() - started, step.remat)
        if run:
            run.after_step(done, data)
        last = data.ended or bool(run and run.must_stop)
        # A run that is told to stop may have little time left, and saves without measuring.
        measure = (data.ended and not data.error) or bool(eval_every and done % eval_every == 0 and not last)
        pause = last or measure or bool(run and run.save_due) or bool(trace and trace.ends_with(done))
        if pause or done == begun + 1:
            step.check_count(state, done)
        if trace and (last or trace.ends_with(done)) and trace.close():
            report.say(f"wrote a trace of steps {trace.first} to {done} in {trace.path.parent}")
        measured: dict[str, Any] = {}
        if measure and held_out is not None:
            with _compiling(run):
                measured = step.held_out(state, held_out)
            if not last:
                collector.after_evaluation()
        if callbacks:
            raised = _call(callbacks, state, {name: as_tensor(x) for name, x in measured.items()} | metrics, run)
            last, pause = last or bool(raised), pause or bool(raised)
        for line in queue.lines(catch_up=pause):
            line |= {name: x for name, x in measured.items() if line["step"] == done and name not in line}
            if run:
                run.record(line | first)
                first = {}
            report.step(line)
            _stop_for(divergence.check_step(line), run)
        # The best comes first: a resume from the other checkpoint would not measure this step again.
        if run and measured and (best := run.new_best(done, measured["held_out_loss"])):
            _stop_for(divergence.check_weights(state), run)
            run.save_best(state, data, best)
        # No save while steps are being skipped: it could evict the last checkpoint from before the divergence.
        if run and run.save_due and not last and not divergence.skips:
            _stop_for(divergence.check_weights(state), run)
            run.save(state, data)
        if pause or callbacks:
            queue.restart_clock()
    if raised:
        step.check_count(state, done)
    return state, raised


def _call(callbacks: Sequence[Callback], state: TrainState, metrics: Metrics, run: Run | None) -> BaseException | None:
    """An error waits until the run is saved. Not on a mesh, where the other ranks may be in a callback's collective."""
    try:
        for callback in callbacks:
            result = callback(state, dict(metrics))
            if isinstance(result, TrainState) and result is not state:
                raise TypeError("A callback returned a new state, which would be lost. To change it, wrap the step.")
    except (Exception, SystemExit) as error:
        if run is None or run.ranks > 1:
            raise
        return error
    return None


def _compiling(run: Run | None) -> AbstractContextManager[None]:
    """Keeps signals from any compiler that the call starts. On a GPU, even eager attention starts one."""
    return signals_blocked() if run else nullcontext()


def _stop_for(fault: str | None, run: Run | None) -> None:
    if fault and run:
        run.checkpoints.wait()
        raise InputError(f"{fault} {run.checkpoints.resume_hint()}")
    if fault:
        raise InputError(fault)


def _check_data(data: Prefetcher, run: Run | None, done: int) -> None:
    if run:
        run.check_data(data, done)
    elif error := data.error:
        raise error


def _check_next_batch(expected: list[int] | None, data: Prefetcher, done: int, out: Any) -> None:
    if expected and data.next_checksums() not in (None, expected):  # version 0.1 has none for a batch without tensors
        raise InputError(
            f"{out} holds another run: its step {done + 1} had another batch. The data, its seed or the size of a "
            "batch has changed. Undo that, or take the state with zoo.load_state and train it in another folder."
        )


def _check_counts(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < least):
            raise InputError(f"{name} must be a whole number, {least} or more, got {count!r}.")


def _last_step(batches: Iterable[Any], done: int) -> int | None:
    if isinstance(batches, Batches):
        try:
            return len(batches)
        except TypeError:
            raise InputError("These batches have no known end, so train needs steps=.") from None
    return done + len(batches) if isinstance(batches, Sized) else None
