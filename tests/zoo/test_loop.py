"""zoo.train, as a notebook uses it."""

import dataclasses
import gzip
import json
import os
import signal
import subprocess
import threading
import time
from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

import layers
import parallel
import zoo
from tests.forked import Job, metrics
from tests.zoo.small import Mixer, packed_batch, small_model
from zoo._data.pack import windows
from zoo._data.tokenize import encoding, streams
from zoo._errors import InputError
from zoo._training.checkpoint import checkpoints, saving
from zoo._training.checkpoint.identity import model_identity
from zoo._training.checkpoint.manifest import checksum
from zoo._training.run import metrics_queue
from zoo._training.step.api import TrainStep

OPTIMIZER = zoo.optim.chain(zoo.optim.clip_by_global_norm(1.0), zoo.optim.adamw(zoo.optim.warmup_cosine(0.05, 2, 6)))
DOCUMENTS = [[(n * k) % 31 for k in range(n % 5 * 9 + 3)] for n in range(60)]  # most are cut across rows


@pytest.fixture(autouse=True)
def _no_picture(monkeypatch):
    monkeypatch.setattr("zoo._training.run.run.plot", lambda *args: None)


def data(documents=DOCUMENTS, tokens=32, **options):
    return zoo.batches(documents, zoo.Tokenizer.bytes(), parallel.Buckets([16], tokens), epochs=None, **options)


def train(batches=None, *, changes=None, freeze=(), seed=0, donate=True, **options):
    model, params = small_model(**{"layers": 1, "vocab_size": 257} | (changes or {}))
    state = zoo.TrainState.create(params, OPTIMIZER, freeze=freeze, seed=seed)
    step = zoo.train_step(model, OPTIMIZER, compile=False, donate=donate)
    return zoo.train(step, state, data() if batches is None else batches, **options)


def assert_same(state, expected):
    assert_close(*((x.params, x.opt_state, x.step) for x in (state, expected)), rtol=0, atol=0)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(
    "kind", [data, lambda: iter(data()), lambda: data(streaming=True)], ids=["batches", "iterator", "stream"]
)
def test_three_steps_and_three_more_are_six(kind, donate, tmp_path):
    assert any((data()[n].targets[:, -1] != -100).any() for n in range(3))  # a document's rest is still to come
    expected = train(kind(), steps=6, out=tmp_path / "six")
    train(kind(), steps=3, out=tmp_path / "twice", donate=donate)
    assert_same(train(kind(), steps=6, out=tmp_path / "twice", donate=donate), expected)
    assert [(x["step"], x["loss"]) for x in metrics(tmp_path / "twice")] == [
        (x["step"], x["loss"]) for x in metrics(tmp_path / "six")
    ]
    before = contents(tmp_path)
    assert_same(train(kind(), steps=6, out=tmp_path / "twice", donate=donate), expected)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"changes": {"norm_eps": 0.1}}, "the model's norm_eps was unset and is now 0.1"),
        (lambda: {"batches": data(DOCUMENTS[1:])}, "the data was 60 documents of .* is now 59 documents"),
        (lambda: {"batches": data(tokens=64)}, "tokens a step was 32 and is now 64"),
        (lambda: {"batches": data(seed=1)}, "the data's seed was 0 and is now 1"),
        (lambda: {"batches": data(pack=False)}, "packing was unset and is now off"),
        (lambda: {"batches": iter(data(seed=1)), "identity": data()._run_identity()}, "step 3 had another batch"),
        (lambda: {"identity": {"mine": 1}}, "another run: mine was unset and is now 1. Undo"),
        (lambda: {"seed": 1}, "the seed was 0 and is now 1"),
        (lambda: {"freeze": "norm.*"}, "another model or optimizer"),
        (lambda: {"steps": 1}, "at step 2, beyond the 1"),
    ],
)
def test_a_resume_of_something_else_is_refused_and_changes_nothing(change, message, tmp_path):
    train(steps=2, out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message):
        train(**{"steps": 4, "out": tmp_path} | change())
    assert contents(tmp_path) == before


def test_what_identifies_a_run_never_changes():
    """Runs have stored these values. If one differs, none of them can be resumed."""
    ropes = layers.Rope(theta=5.0), None
    config = zoo.Config(vocab_size=9, dim=8, layers=2, heads=1, kv_heads=1, head_dim=8, mlp_dim=8, rope=ropes)
    found = model_identity(zoo.Model(dataclasses.replace(config, extras={"use_cache": False})))
    assert list(found.items())[7:] == [
        ("the model's rope[0]", "Rope"),
        ("the model's rope[0].theta", 5.0),
        ("the model's rope[1]", "None"),
    ]
    plain = data()
    mixed = data([DOCUMENTS, DOCUMENTS[:9]], weights=[3, 1], streaming=True, pack=False, schedule={0: 16, 5: 16})
    assert plain._identity() == {
        "the data": "60 documents of 1,320 tokens (hash d23ad30151532e1a)",
        "the data's seed": 0,
        "the number of tokens a step": 32,
        "the list of row lengths": [16],
    }
    assert mixed._identity() == plain._identity() | {
        "the data": "a stream in 1 part (hash bb7698c8788b43b7) with a stream in 1 part (hash 9088583cc573c8b9)",
        "the mixture": [0.75, 0.25],
        "the context's schedule": "0:16,5:16",
        "packing": "off",
    }
    assert [checksum(torch.stack([x[n].targets for n in range(0, 300, 7)])) for x in (plain, mixed)] == [
        3007092204,
        580649327,
    ]


def test_with_no_good_checkpoint_it_does_not_start_again_unasked(tmp_path):
    train(steps=2, out=tmp_path)
    (tmp_path / "checkpoints/step-00000002/state.json").write_text("")
    with pytest.raises(InputError, match="To start again, delete"):
        train(steps=4, out=tmp_path)
    assert len(metrics(tmp_path)) == 2


def test_a_save_runs_beside_later_steps_and_holds_its_own(tmp_path, monkeypatch):
    overtaken, save_file = threading.Event(), saving.save_file

    def batches():
        for n, batch in enumerate(data()):
            if n == 4:  # it is fetched once step 4 has overwritten the state
                overtaken.set()
            yield batch

    monkeypatch.setattr(saving, "save_file", lambda *args: save_file(*args) if overtaken.wait(60) else 1 / 0)
    train(batches(), steps=5, save_every=2, out=tmp_path)
    assert_same(zoo.load_state(tmp_path / "checkpoints/step-00000002"), train(steps=2))


def test_by_default_it_saves_by_the_clock(tmp_path, monkeypatch):
    train(steps=3, out=tmp_path / "short")
    monkeypatch.setattr(checkpoints, "_SECONDS_BETWEEN_SAVES", -1)
    train(steps=3, out=tmp_path / "long")
    assert [len(os.listdir(tmp_path / name / "checkpoints")) for name in ("short", "long")] == [1, 3]


def test_frozen_weights_are_written_twice_and_no_more(tmp_path):
    expected = train(steps=5, save_every=1, keep=5, freeze="embed.*", out=tmp_path)
    frozen = sorted(tmp_path.glob("checkpoints/*/rank0-1-*"))
    first, second, *rest = (path.stat().st_ino for path in frozen)
    assert first != second and rest == [first, second, first]
    assert_same(zoo.load_state(tmp_path), expected)
    frozen[-1].write_bytes(b"")
    with pytest.warns(UserWarning, match="Loaded step 4"):
        assert int(zoo.load_state(tmp_path).step) == 4


def test_the_place_in_the_data_comes_back(tmp_path):
    class Stream(type(data())):
        def _place(self, step):
            return {"offset": step * 10}

        def _from(self, step, place=None):
            asked.append((step, place))
            return super()._from(step)

    asked, stream = [], data()
    stream.__class__ = Stream
    train(stream, steps=2, out=tmp_path)
    train(stream, steps=3, out=tmp_path)
    assert asked == [(0, None), (2, {"offset": 20})]


def test_the_next_batch_is_made_while_a_step_runs(monkeypatch):
    batches, made = data(), [threading.Event() for _ in range(4)]
    make, call = type(batches).__getitem__, TrainStep.__call__

    def once_the_next_is_made(self, state, batch):
        assert made[int(state.step) + 1].wait(60)
        return call(self, state, batch)

    def noting(self, n):
        time.sleep(0.05)  # so that the step has begun
        made[n].set()
        return make(self, n)

    monkeypatch.setattr(type(batches), "__getitem__", noting)
    monkeypatch.setattr(TrainStep, "__call__", once_the_next_is_made)
    assert int(train(batches, steps=3).step) == 3


def test_an_iterator_is_not_read_beyond_the_last_step(tmp_path):
    batches = iter([data()[n] for n in range(4)])
    train(batches, steps=2, out=tmp_path)
    assert len(list(batches)) == 2


@pytest.mark.parametrize("fault", ["data", "ctrl-c"])
def test_a_fault_in_the_data_or_ctrl_c_saves_and_then_raises(fault, tmp_path):
    def batches():
        yield from (data()[n] for n in range(3))
        signal.raise_signal(signal.SIGINT) if fault == "ctrl-c" else 1 / 0
        yield from data()._from(3)

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt if fault == "ctrl-c" else ZeroDivisionError):
        train(batches(), steps=9, out=tmp_path)
    assert_same(zoo.load_state(tmp_path), train(steps=4 if fault == "ctrl-c" else 3))
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.fixture
def streamed(tmp_path, monkeypatch):
    """A file of which a run has read little more than it has trained on."""
    monkeypatch.setattr(windows, "_MOST_STEPS", 2)
    monkeypatch.setattr(streams, "_FEWEST_SAMPLED", 16)
    monkeypatch.setattr(encoding, "GROUP_RECORDS", 2)
    monkeypatch.setattr("zoo._data.read.columns._SAMPLE_ROWS", 2)
    (path := tmp_path / "a.jsonl").write_text("".join(f'{{"text": "record number {n}"}}\n' for n in range(40)))
    return path


def test_a_stream_goes_on_once_its_broken_record_is_mended(streamed, tmp_path):
    good, out = streamed.read_text(), tmp_path / "run"
    streamed.write_text(good.replace('15"}', "15"))
    with pytest.raises(InputError, match=r"line 16 is not valid JSON.*the same command goes on"):
        train(data(streamed, streaming=True), steps=12, out=out)
    assert 0 < int(zoo.load_state(out).step) == len(metrics(out)) < 12
    streamed.write_text(good)
    assert_same(*(train(data(streamed, streaming=True), steps=12, out=folder) for folder in (out, None)))
    streamed.write_text(good + good)  # nobody was told to do that
    with pytest.raises(InputError, match="other sizes than at step 12"):
        train(data(streamed, streaming=True), steps=13, out=out)


@pytest.mark.parametrize("end", [300, 310], ids=["between records", "within one"])
def test_a_file_that_changes_under_a_run_stops_it(end, streamed, tmp_path):
    batches, good = data(streamed, streaming=True), streamed.read_text()
    streamed.write_text(good[:end])
    with pytest.raises(InputError, match=f"bytes at the start, and now has {end}"):
        train(batches, steps=30, out=tmp_path / "run")


def data_that_fails_on_one_rank(out):
    mesh = parallel.Mesh(device="cpu", data=2)
    model, params = small_model(layers=1, vocab_size=257)
    step, state = zoo.train_step(model, OPTIMIZER, mesh, compile=False), zoo.TrainState.create(params, OPTIMIZER)
    for good, saved in [(1, 0), (2, 2), (5, 5)]:
        batches = (data()[n] if n < good or mesh.rank == 0 else 1 / 0 for n in range(9))
        with pytest.raises(ZeroDivisionError if mesh.rank else InputError, match="division by zero"):
            zoo.train(step, state, batches, out=out)
        assert len(metrics(out)) == saved and (not saved or int(zoo.load_state(out).step) == saved)
    with pytest.raises(RuntimeError, match="the data's seed is 0 on rank 0 and 1 on rank 1"):
        zoo.train(step, state, data(seed=mesh.rank), steps=1)


def test_all_ranks_save_and_stop_when_one_lacks_its_data(tmp_path):
    Job(data_that_fails_on_one_rank, tmp_path, world=2).finish()


def test_a_compiler_outlives_the_signal_that_stops_the_run(tmp_path, monkeypatch):
    call = TrainStep.__call__

    def compiling(self, state, batch):
        with monkeypatch.context() as patch, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as compiler:
            compiler.terminate(), os.kill(os.getpid(), signal.SIGTERM)
            compiler.communicate()
            assert compiler.returncode == 0
            patch.setattr(self, "_compile", False)
            return call(self, state, batch)

    model, params = small_model(layers=1, vocab_size=257)
    step = zoo.train_step(model, OPTIMIZER, compile=False)
    monkeypatch.setattr(TrainStep, "__call__", compiling)
    monkeypatch.setattr(TrainStep, "compiles", 0)
    step._compile = True
    with pytest.raises(SystemExit):
        zoo.train(step, zoo.TrainState.create(params, OPTIMIZER), data(), steps=3, out=tmp_path)
    assert int(zoo.load_state(tmp_path).step) == 1


def test_batches_that_end_early_are_reported(capsys):
    assert int(train([data()[0]], steps=3).step) == 1
    assert "ended after step 1 of 3" in capsys.readouterr().err


def scaled(model, params, batch, *, mesh, seed):
    """`root` of 0 leaves the loss finite and its gradient not. `offset` of inf does the opposite."""
    losses = zoo.token_losses(model, params, batch["text"], mesh) * batch["rows"][:, None]
    root = (params["norm.weight"][0].square() * batch["root"]).sqrt()
    return losses.sum() + root + batch["offset"], losses.numel(), {"by_row": losses.sum(-1)}


def with_faults(rows=(1.0, 1.0), root=1.0, offset=0.0):
    numbers = {name: torch.tensor(x) for name, x in {"rows": rows, "root": root, "offset": offset}.items()}
    return {"text": packed_batch([5, 3], [8])} | numbers


BAD = [with_faults(rows=(1.0, torch.nan)), with_faults(root=0.0), with_faults(offset=torch.inf)]


def steps_that_are_not_finite(compile, ranks=1):
    mesh = parallel.Mesh(device="cpu", data=ranks) if ranks > 1 else None
    model, params = small_model(layers=1)
    step = zoo.train_step(model, OPTIMIZER, mesh, loss=scaled, donate=True, compile=compile)
    disturbed, clean = (
        zoo.TrainState.create({name: x.clone() for name, x in params.items()}, OPTIMIZER, mesh=mesh) for _ in range(2)
    )
    for batch in (with_faults(), *BAD, with_faults()):
        disturbed, _ = step(disturbed, batch)
    for _ in range(2):
        clean, _ = step(clean, with_faults())
    assert_close(*(parallel.gather((x.params, x.opt_state)) for x in (disturbed, clean)), rtol=0, atol=0)
    assert int(disturbed.step) == 5 and not parallel.gather(clean.params)["norm.weight"].equal(params["norm.weight"])


@pytest.mark.parametrize("compile", [False, "trace"])
def test_a_step_that_is_not_finite_changes_nothing(compile):
    steps_that_are_not_finite(compile)


def test_nor_on_any_rank_when_only_one_has_the_bad_row():
    Job(steps_that_are_not_finite, "trace", 2, world=2).finish()


@pytest.mark.parametrize("behind", [0, 1], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("max_skips", [3, 4])
def test_skipped_steps_are_logged_and_several_stop_the_run(behind, max_skips, tmp_path, monkeypatch):
    monkeypatch.setattr(metrics_queue, "steps_behind", lambda device: behind)
    model, params = small_model(layers=1)
    step, good = zoo.train_step(model, OPTIMIZER, loss=scaled, compile=False), with_faults()
    options = {"out": tmp_path, "save_every": 3, "max_skips": max_skips, "held_out": [good], "eval_every": 2}
    with pytest.raises(InputError, match="3 steps in a row, up to step 7") if max_skips == 3 else nullcontext():
        zoo.train(step, zoo.TrainState.create(params, OPTIMIZER), [good, BAD[0], good, good, *BAD, good], **options)
    lines, last = metrics(tmp_path), 7 if max_skips == 3 else 8
    assert [line["step"] for line in lines] == list(range(1, last + 1))
    assert [line["step"] for line in lines if line.get("skipped")] == [2, 5, 6, 7]
    assert [line["step"] for line in lines if "held_out_loss" in line] == list(range(2, last + 1, 2))
    assert [line["step"] for line in lines if "held_out_loss_before" in line] == [1]
    assert lines[1]["loss"] is None and lines[1]["by_row"][0] > 0 and lines[1]["by_row"][1] is None
    assert int(zoo.load_state(tmp_path).step) == (3 if max_skips == 3 else 8)


def test_a_run_that_skips_every_step_is_an_error_and_a_weight_may_be_infinite_by_design():
    model, params = small_model(layers=1)
    step = zoo.train_step(model, OPTIMIZER, loss=scaled, compile=False)
    with pytest.raises(InputError, match="never took a step"):
        zoo.train(step, zoo.TrainState.create(params, OPTIMIZER), BAD[:2])
    masked = zoo.Model(Mixer())
    params = masked.init()
    params["head.bias"][30] = -torch.inf
    step, batch = zoo.train_step(masked, zoo.optim.sgd(0.1), compile=False), zoo.Batch.from_tokens(torch.arange(9))
    assert int(zoo.train(step, zoo.TrainState.create(params, zoo.optim.sgd(0.1)), [batch]).step) == 1


def test_tensorboard_has_each_step_once_and_the_profile_has_three(tmp_path):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    train(steps=4, out=tmp_path, tensorboard=True, profile=True)
    (file,) = (tmp_path / "tensorboard").iterdir()
    events = LegacyEventFileLoader(str(file)).Load()
    losses = [(event.step, x.simple_value) for event in events for x in event.summary.value if x.tag == "loss"]
    assert losses == [(line["step"], pytest.approx(line["loss"])) for line in metrics(tmp_path)]
    trace = json.loads(gzip.decompress((tmp_path / "profile/rank0.json.gz").read_bytes()))
    assert sum(event.get("name") == "EmbeddingBackward0" for event in trace["traceEvents"]) == 3


@pytest.mark.parametrize("options", [{"save_every": 2}, {"profile": True}, {"keep": 1}, {"max_skips": 0}], ids=str)
def test_no_argument_is_ignored(options):
    with pytest.raises(InputError, match=next(iter(options))):
        train(steps=1, **options)
