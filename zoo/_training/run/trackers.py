"""Copies of a run's metrics for TensorBoard, Weights & Biases and MLflow. Only rank 0 makes them."""

import importlib.util
import json
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from zoo._atomic import write_file
from zoo._errors import InputError, warn
from zoo._parsing import load_json

IDS, FORMAT = "trackers.json", 1

Log = Callable[[int, dict[str, float]], None]  # a step and its scalar metrics


class Start(NamedTuple):
    out: Path
    done: int  # steps
    settings: Mapping[str, Any]
    run_id: str | None  # the tracker's name for this run, if an earlier start made one


class Tracker(NamedTuple):
    log: Log
    run_id: str | None = None
    flush: Callable[[], None] = lambda: None


@contextmanager
def _tensorboard(start: Start) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    def log(step: int, scalars: dict[str, float]) -> None:
        for name, x in scalars.items():
            writer.add_scalar(name, x, step)

    with SummaryWriter(str(start.out / "tensorboard"), purge_step=start.done + 1, flush_secs=10) as writer:
        yield Tracker(log, flush=writer.flush)


@contextmanager
def _wandb(start: Start) -> Iterator[Tracker]:
    import wandb

    own = wandb.run is None  # else the caller has begun one, and will finish it
    run = wandb.run or wandb.init(
        dir=os.environ.get("WANDB_DIR") or start.out,
        project=os.environ.get("WANDB_PROJECT", "funczoo"),
        name=os.environ.get("WANDB_NAME", start.out.resolve().name),
        id=start.run_id,
        resume="allow" if start.run_id else None,
        settings=wandb.Settings(console="off"),  # it would record each frame of the progress bar
    )
    status = 1
    try:
        run.config.update(dict(start.settings), allow_val_change=True)
        # An axis of our own: W&B's may never go back, and would drop the steps that a resume takes again.
        run.define_metric("*", step_metric="step")
        yield Tracker(lambda step, scalars: run.log({"step": step, **scalars}), run.id if own else None)
        status = 0
    finally:
        if own:
            run.finish(status)


@contextmanager
def _mlflow(start: Start) -> Iterator[Tracker]:
    import mlflow
    from mlflow.entities import Metric, Param, RunTag

    client, active = mlflow.MlflowClient(), mlflow.active_run()
    run = active or _mlflow_run(client, start)
    run_id, known = run.info.run_id, client.get_run(run.info.run_id).data.params
    # A parameter cannot change, so a setting that has is a tag.
    settings = {_mlflow_name(name): str(x)[:6000] for name, x in start.settings.items() if x is not None}
    params = [Param(name, x) for name, x in settings.items() if name not in known]
    tags = [RunTag(name, x) for name, x in settings.items() if known.get(name, x) != x]
    client.log_batch(run_id, params=params, tags=tags)

    def log(step: int, scalars: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        send([Metric(_mlflow_name(name), float(x), now, step) for name, x in scalars.items()])

    status = "FAILED"
    try:
        with _in_background(lambda metrics: client.log_batch(run_id, metrics=metrics)) as send:
            yield Tracker(log, None if active else run_id)
        status = "FINISHED"
    except (KeyboardInterrupt, SystemExit):
        status = "KILLED"
        raise
    finally:
        if not active:
            client.set_terminated(run_id, status)


def _mlflow_run(client: Any, start: Start) -> Any:
    from mlflow.exceptions import MlflowException

    if given := os.environ.get("MLFLOW_RUN_ID"):  # as `mlflow run` sets it
        client.update_run(given, status="RUNNING")
        return client.get_run(given)
    if start.run_id:
        try:
            if (run := client.get_run(start.run_id)).info.lifecycle_stage == "active":
                client.update_run(start.run_id, status="RUNNING")
                return run
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        warn(f"MLflow no longer has the run {start.run_id}, so the further steps go to a new one.")
    if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
        found = client.get_experiment_by_name(name := os.environ.get("MLFLOW_EXPERIMENT_NAME", "funczoo"))
        experiment = found.experiment_id if found else client.create_experiment(name)
    return client.create_run(experiment, run_name=start.out.resolve().name)


def _mlflow_name(name: str) -> str:
    return re.sub(r"[^\w. /-]", "_", name)


@contextmanager
def _in_background(send: Callable[[list[Any]], Any]) -> Iterator[Callable[[list[Any]], None]]:
    """No step waits for a server: a thread sends all that has gathered. Its failure is raised by the next call."""
    waiting: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
    errors: list[Exception] = []

    def work() -> None:
        parts: list[list[Any] | None] = []
        while None not in parts:
            parts = [waiting.get(), *(waiting.get() for _ in range(waiting.qsize()))]
            try:
                if items := [item for part in parts for item in part or ()]:
                    send(items)
            except Exception as error:
                return errors.append(error)

    def put(items: list[Any] | None) -> None:
        if errors:
            raise errors.pop()
        waiting.put(items)

    (thread := threading.Thread(target=work, name="zoo-tracker", daemon=True)).start()
    try:
        yield put
    finally:
        waiting.put(None)
        thread.join()
        put(None)


# By the name of the flag, the extra and the module: its title, how to start it, and what to try if that fails.
_TRACKERS = {
    "tensorboard": ("TensorBoard", _tensorboard, "Choose another folder"),
    "wandb": ("Weights & Biases", _wandb, "Run `wandb login`, or set WANDB_MODE=offline"),
    "mlflow": ("MLflow", _mlflow, "Check MLFLOW_TRACKING_URI; a database needs: pip install sqlalchemy alembic"),
}


def chosen_trackers(**wanted: bool) -> list[str]:
    names = [name for name in wanted if wanted[name]]
    for name in names:
        # A folder of that name, as these tools leave in the working directory, is found too, but has no origin.
        if not getattr(importlib.util.find_spec(name), "origin", None):
            raise InputError(f"{_TRACKERS[name][0]} is not installed. Run: pip install {name}")
    return names


class Trackers:
    """One that cannot start stops the run. One that fails later is dropped, as `metrics.jsonl` has all its numbers."""

    def __init__(
        self, names: Iterable[str], out: Path, done: int, settings: Mapping[str, Any], stack: ExitStack
    ) -> None:
        self._open: dict[str, Tracker] = {}
        for name in names:
            (title, begin, advice), ids = _TRACKERS[name], _read_ids(out)
            try:
                context = begin(Start(out, done, settings, ids.get(name) if done else None))
                self._open[name] = tracker = context.__enter__()
            except UnicodeEncodeError:
                raise
            except Exception as error:  # each library has classes of its own
                raise InputError(f"{title} cannot start ({error}). {advice}.") from error
            stack.push(self._closing(name, context))
            if tracker.run_id:
                write_file(out / IDS, json.dumps(ids | {"format": FORMAT, name: tracker.run_id}).encode() + b"\n")

    def log(self, line: Mapping[str, Any]) -> None:
        scalars = {name: x for name, x in line.items() if name != "step" and isinstance(x, int | float)}
        for name, tracker in list(self._open.items()):
            with self._surviving(name):
                tracker.log(line["step"], scalars)

    def flush(self) -> None:
        for name, tracker in list(self._open.items()):
            with self._surviving(name):
                tracker.flush()

    def _closing(self, name: str, context: Any) -> Callable[..., None]:
        def close(*raised: Any) -> None:
            with self._surviving(name):
                context.__exit__(*raised)

        return close

    @contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._open.pop(name, None):
                warn(f"{_TRACKERS[name][0]} failed ({error}), and lacks some steps. metrics.jsonl has them all.")


def _read_ids(out: Path) -> dict[str, Any]:
    ids = None
    with suppress(OSError, ValueError):
        ids = load_json(out / IDS)
    if isinstance(ids, dict) and ids.get("format") == FORMAT:
        return ids
    if (out / IDS).exists():
        warn(f"{out / IDS} is damaged or of a later format, so the further steps go to a new run of the tracker.")
    return {}
