"""save_state and load_state."""

import itertools
import json
import os
import shutil
import zlib
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import parallel
import zoo
from tests.forked import Job
from tests.zoo.test_step_sharded import Watch
from zoo._errors import InputError

OPTIMIZER = zoo.optim.chain(zoo.optim.clip_by_global_norm(1.0), zoo.optim.adamw(0.1))
FORMAT_1 = Path(__file__).parent / "stored" / "state-format-1"


def state_at(step, mesh=None):
    """Every value is exact and follows from the step. `stored/` holds step 3, from two ranks: keep it for good."""
    params = {
        "w": torch.arange(35.0).view(7, 5) + step,
        "one row": torch.tensor([[0.5, step]], dtype=torch.bfloat16),
        "scalar": torch.tensor(step / 4, dtype=torch.float64),
        "frozen": -torch.arange(6.0).view(2, 3).T,
    }
    state = zoo.TrainState.create(params, OPTIMIZER, seed=7, freeze="frozen", mesh=mesh)
    adam = state.opt_state[1]
    moments = {kind: {name: x + state.params[name] * n for name, x in adam[kind].items()} for kind, n in MOMENTS}
    return state.replace(opt_state=({}, {"step": adam["step"] + step, **moments}), step=state.step + step)


MOMENTS = ("mean", 2), ("square", 4)


def assert_same(state, expected):
    fields = [parallel.gather((each.params, each.opt_state, each.step, each.seed)) for each in (state, expected)]
    assert_close(*fields, rtol=0, atol=0)
    assert state.frozen == expected.frozen and type(state.opt_state) is type(expected.opt_state)


def test_a_state_comes_back_with_or_without_one_like_it(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    zoo.save_state(state_at(1), tmp_path)
    zoo.save_state(state_at(2), tmp_path)
    assert_same(zoo.load_state(tmp_path), state_at(2))
    assert_same(zoo.load_state(tmp_path, like := state_at(0)), state_at(2))
    assert_same(like, state_at(0))
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors", ".safetensors", ".txt"]


def test_format_1_stays_readable():
    assert_same(zoo.load_state(FORMAT_1), state_at(3))
    assert_same(zoo.load_state(FORMAT_1, state_at(0)), state_at(3))


def test_the_files_are_as_the_manual_says(tmp_path):
    zoo.save_state(state_at(3), tmp_path / "new")
    for folder in (tmp_path / "new", FORMAT_1):
        manifest, w = json.loads((folder / "state.json").read_text()), torch.zeros(7, 5)
        for name, file in manifest["files"].items():
            assert (folder / name).stat().st_size == file["bytes"]
            if piece := file["tensors"].get("params/w"):
                w[slice(*piece["rows"])] = rows = load_file(folder / name)["params/w"]
                assert zlib.crc32(rows.numpy().tobytes()) == piece["crc32"]
        assert (manifest["format"], manifest["step"]) == (1, 3) and w.equal(state_at(3).params["w"])


def test_no_changed_byte_gives_a_wrong_state(tmp_path):
    shutil.copytree(FORMAT_1, folder := tmp_path / "copy")
    refused = 0
    for path in sorted(folder.iterdir()):
        good = path.read_bytes()
        for at in range(0, len(good), 13):
            path.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
            with pytest.raises(InputError, match="damaged"):
                zoo.load_state(folder)
            refused += 1
        path.unlink()
        with pytest.raises(InputError, match="cannot be read"):
            zoo.load_state(folder)
        path.write_bytes(good)
    assert refused > 300


@pytest.mark.parametrize(("failing", "after"), [("replace", 0), ("replace", 1), ("replace", 2), ("fsync", 0)])
def test_a_failed_save_leaves_the_old_state(failing, after, tmp_path, monkeypatch):
    real, calls = getattr(os, failing), itertools.count()

    def full(*args):  # two files of tensors move, and then the manifest
        if next(calls) == after:
            raise OSError(28, "No space left on device")
        real(*args)

    zoo.save_state(state_at(1), tmp_path)
    monkeypatch.setattr(os, failing, full)
    with pytest.raises(InputError, match="No space left"):
        zoo.save_state(state_at(2), tmp_path)
    assert_same(zoo.load_state(tmp_path), state_at(1))


def test_ctrl_c_just_after_the_manifest_moves_leaves_the_new_state(tmp_path, monkeypatch):
    def interrupt(origin, target, replace=os.replace):
        replace(origin, target)
        if target.name == "state.json":
            raise KeyboardInterrupt

    zoo.save_state(state_at(1), tmp_path)
    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        zoo.save_state(state_at(2), tmp_path)
    assert_same(zoo.load_state(tmp_path), state_at(2))


def test_what_does_not_fit_is_refused(tmp_path):
    params = state_at(0).params
    for like, message in [
        (zoo.TrainState.create(params | {"w": torch.ones(5, 7)}, OPTIMIZER, freeze="frozen"), r"\[7, 5\] and is now"),
        (zoo.TrainState.create(params, zoo.optim.sgd(0.1), freeze="frozen"), "opt_state/step was unset"),
        (zoo.TrainState.create(params, OPTIMIZER), r"\(frozen\) and is now"),
    ]:
        with pytest.raises(InputError, match=message):
            zoo.load_state(FORMAT_1, like)
    with pytest.raises(InputError, match="no saved state"):
        zoo.load_state(tmp_path)
    (tmp_path / "state.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match="Upgrade"):
        zoo.load_state(tmp_path)
    with pytest.raises(InputError, match="would be overwritten"):
        zoo.save_state(state_at(0), tmp_path)


def test_a_users_optimizer_state(tmp_path):
    own = namedtuple("Own", "count flags")
    state = state_at(0).replace(opt_state=own(3, [torch.tensor([True, False]), torch.zeros(0, 2), None]))
    zoo.save_state(state, tmp_path)
    count, (flags, empty, nothing) = zoo.load_state(
        tmp_path, state.replace(opt_state=state.opt_state._replace(count=0))
    ).opt_state
    assert (count, flags.tolist(), empty.shape, nothing) == (3, [True, False], (0, 2), None)
    with pytest.raises(InputError, match="Pass a fresh state"):
        zoo.load_state(tmp_path)
    with pytest.raises(InputError, match="opt_state is function"):
        zoo.save_state(state.replace(opt_state=lambda: 0), tmp_path)


def sharded(folder):
    mesh = parallel.Mesh(device="cpu", data=int(os.environ["WORLD_SIZE"]))
    for step in (1, 2):
        zoo.save_state(state_at(step, mesh), folder / "twice")
    for loaded in (zoo.load_state(folder / "twice", state_at(0, mesh)), zoo.load_state(folder / "twice", mesh=mesh)):
        assert loaded.params["w"].to_local().shape == state_at(2, mesh).params["w"].to_local().shape != (7, 5)
        assert_same(loaded, state_at(2))
    assert_same(zoo.load_state(FORMAT_1, state_at(0, mesh)), state_at(3))
    zoo.save_state(state_at(4), folder / "replicated", mesh=mesh)

    large = zoo.TrainState.create({str(n): torch.ones(600, 50) for n in range(12)}, OPTIMIZER, mesh=mesh)
    whole = sum(x.nbytes for x in tree_leaves(large))
    with Watch() as watch:
        zoo.save_state(large, folder / "large")
        zoo.load_state(folder / "large", large)
    assert whole / mesh.size <= watch.peak < 1.2 * whole / mesh.size


@pytest.mark.parametrize("world", [2, 3])
def test_each_rank_writes_and_reads_its_share(world, tmp_path):
    Job(sharded, tmp_path, world=world).finish()
    assert_same(zoo.load_state(tmp_path / "twice"), state_at(2))
    assert_same(zoo.load_state(tmp_path / "replicated"), state_at(4))
    for folder in ("twice", "replicated"):
        files = [load_file(path) for path in sorted((tmp_path / folder).glob("*.safetensors"))]
        assert [len(file["params/w"]) for file in files if "params/w" in file] == {2: [4, 3], 3: [3, 3, 1]}[world]
