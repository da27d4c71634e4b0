"""Weights & Biases and MLflow, through their real clients, in local folders."""

import json
import os
import struct
import sys
from pathlib import Path

import pytest

from tests.forked import Job, metrics
from tests.zoo.test_cli_runs import SETTINGS, TEXT, save_model
from tests.zoo.test_loop import _no_picture, train  # noqa: F401
from zoo._cli.main import run
from zoo._errors import InputError


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    local = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    local |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true", "DO_NOT_TRACK": "true"}
    local |= {"MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in (local | {"MLFLOW_DISABLE_TELEMETRY": "true"}).items():
        monkeypatch.setenv(name, value)
    yield
    if sys.modules.get("wandb"):
        sys.modules["wandb"].teardown()


def wandb_records(out):
    """Of each start. The file is a LevelDB log, in blocks of 32 KiB, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(out.glob("wandb/offline-run-*/*.wandb")):
        content, at, parts = path.read_bytes(), 7, b""
        while (at := at + (-at % 32768) * (-at % 32768 < 7)) < len(content):
            _, size, kind = struct.unpack_from("<IHB", content, at)
            at, parts = at + 7 + size, parts + content[at + 7 : at + 7 + size]
            if kind in (1, 4):  # whole, or the last part
                yield Record.FromString(parts)
                parts = b""


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_wandb_gets_each_step_of_a_resumed_run_under_one_id(tmp_path):
    for steps in (2, 4):
        train(steps=steps, out=tmp_path / "a", wandb=True, settings={"steps": steps})
    records = list(wandb_records(tmp_path / "a"))
    rows = [values(record.history.item) for record in records if record.HasField("history")]
    assert [(x["step"], x["loss"], x["lr"]) for x in rows] == [(x["step"], x["loss"], x["lr"]) for x in metrics("a")]
    ((_, name, project),) = {(x.run.run_id, x.run.display_name, x.run.project) for x in records if x.HasField("run")}
    assert (name, project) == ("a", "funczoo")
    configs = [values(record.config.update) for record in records if record.HasField("config")]
    assert [config["steps"] for config in configs if "steps" in config] == [2, 4]
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0, 0]


def mlflow_runs():
    import mlflow

    client = mlflow.MlflowClient()
    runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
    return [
        (each, sorted((x.step, x.value) for x in client.get_metric_history(each.info.run_id, "loss"))) for each in runs
    ]


def test_mlflow_gets_each_step_of_a_resumed_run_in_one_run():
    for steps in (2, 4):
        train(steps=steps, out="a", mlflow=True, settings={"steps": steps, "data (x)": ["a"]})
    ((found, losses),) = mlflow_runs()
    assert losses == [(line["step"], line["loss"]) for line in metrics("a")]
    assert (found.info.run_name, found.info.status) == ("a", "FINISHED")
    assert (found.data.params, found.data.tags["steps"]) == ({"steps": "2", "data _x_": "['a']"}, "4")
    with pytest.raises(ZeroDivisionError):
        train(steps=6, out="a", mlflow=True, callbacks=[lambda *_: 1 / 0])
    ((found, losses),) = mlflow_runs()
    assert (found.info.status, len(losses)) == ("FAILED", 5)


def test_a_run_that_the_caller_began_is_used_and_left_open(monkeypatch):
    import mlflow

    with mlflow.start_run() as own:
        train(steps=2, out="a", mlflow=True)
        ((found, losses),) = mlflow_runs()
        assert (found.info.run_id, found.info.status, len(losses)) == (own.info.run_id, "RUNNING", 2)
    monkeypatch.setenv("MLFLOW_RUN_ID", own.info.run_id)
    train(steps=3, out="a", mlflow=True)
    ((found, losses),) = mlflow_runs()
    assert (found.info.status, len(losses)) == ("FINISHED", 3)


def test_a_tracker_that_cannot_start_stops_the_run_and_one_that_fails_later_does_not(monkeypatch):
    import mlflow

    def failing(self, run_id, metrics=(), **_):
        if metrics:
            raise ConnectionError("gone")

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", failing)
    with pytest.warns(UserWarning, match=r"MLflow failed \(gone\)") as caught:
        assert int(train(steps=3, out="a", mlflow=True).step) == 3
    assert len(caught) == 1
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-scheme:store")
    with pytest.raises(InputError, match=r"(?s)MLflow cannot start.*MLFLOW_TRACKING_URI"):
        train(steps=3, out="b", mlflow=True)
    assert not metrics("b")


@pytest.mark.parametrize("name", ["tensorboard", "wandb", "mlflow"])
def test_a_missing_extra_is_named(name, monkeypatch):
    with pytest.raises(InputError, match=f"{name} needs a folder"):
        train(steps=1, **{name: True})
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=f"pip install {name}"):
        train(steps=1, out="a", **{name: True})


@pytest.mark.slow
def test_two_ranks_make_one_run_in_each_and_mlflow_has_a_default_store(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    save_model("model"), Path("text.txt").write_text(TEXT), Path("run.toml").write_text(SETTINGS)
    flags = "--config run.toml --out a --steps 3 --wandb --mlflow --no-shard-params"
    Job(run, "train", flags.split(), world=2).finish()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('mlflow.db').resolve()}")
    ((found, losses),) = mlflow_runs()
    assert losses == [(line["step"], line["loss"]) for line in metrics("a")] and found.data.params["lr"] == "5e-05"
    assert sum(record.HasField("history") for record in wandb_records(Path("a"))) == 3
