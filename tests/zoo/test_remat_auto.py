"""Recomputation chosen for each block: the search, what it counts, what it remembers, and its advice."""

import json
import re

import pytest
import torch
from torch.testing import assert_close

import parallel
import zoo
from layers._core import Mix
from parallel._jit.api import Jitted
from parallel._jit.ir import calls
from tests.zoo.small import packed_batch, small_model
from tests.zoo.test_balancing_bias import routed
from tests.zoo.test_plan import LLAMA
from tests.zoo.test_step import attention_calls  # noqa: F401 (a fixture)
from zoo._cli.main import run
from zoo._errors import InputError
from zoo._training.step.memory import GIB, held_bytes
from zoo._training.step.search import Estimate, fastest

SGD = zoo.optim.sgd(1.0)
BATCH = packed_batch(*[[40, 24]] * 4)
INPUT = 4 * 64 * 16 * 8  # bytes, of a block


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUNCZOO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "remat"


@pytest.fixture
def traces(monkeypatch):
    made, draft = [], Jitted._draft
    monkeypatch.setattr(Jitted, "_draft", lambda *args: made.append(None) or draft(*args))
    return made


def auto(model, limit=1e9, host=None, **options):
    """The limits are in bytes."""
    limits = {"memory_limit": limit / GIB, "host_memory_limit": host and host / GIB}
    return zoo.train_step(model, SGD, remat="auto", **limits, **{"compile": "trace"} | options)


@torch.no_grad()
def needs(model, state, mix, **options):
    traced = auto(model, **options)._step.jitted(mix).trace(state, BATCH)
    return held_bytes((state, BATCH)) + traced.peak_bytes(device="cuda" if mix.host else "cpu")


def in_a_line(mix, floor=0):
    """32 blocks, of which each holds 20 with "none", 6 with "keep_attention" and 4 with "full", its input."""
    each = {"none": 20, "keep_attention": 6, "full": 4}
    policies = [mix.rest if mix.rest and n >= mix.first else mix.policy for n in range(32)]
    pinned = 4 * min(mix.host // 4, 31)
    last = 30 * (policies[-1] == "none")  # the last block's MLP is not tiled
    return Estimate(max(100 + sum(map(each.get, policies)) - pinned + last, floor), pinned, 32)


@pytest.mark.parametrize("host", [0, 50, 1000])
def test_the_search_ends_where_trying_every_mix_would(host):
    ladder = [Mix("keep_attention", 0, n, "none") for n in range(33)]
    ladder += [Mix("keep_attention", min(4 * n, host)) for n in range(32)]
    ladder += [Mix("full", host, n, "keep_attention") for n in range(33)]
    for limit in range(90, 800):
        asked = []
        _, found = fastest(lambda mix, asked=asked: asked.append(mix) or in_a_line(mix), limit, host)
        best = next((x for x in map(in_a_line, ladder) if x.device <= limit), in_a_line(ladder[-1]))
        assert found == best and len(asked) <= 6, limit


def test_the_search_passes_a_peak_that_no_recomputation_lowers_and_keeps_its_margin():
    mix, found = fastest(lambda mix: in_a_line(mix, floor=600), 601, 0)
    assert found.device == 600 and mix.first <= 15  # 13 would do
    assert fastest(in_a_line, 600, 0, margin=50)[1].device in range(537, 551)
    assert fastest(in_a_line, 300, 0, margin=50)[0] == Mix("keep_attention")


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"accumulate": 2}, marks=pytest.mark.slow),
        pytest.param({"accumulate": 4, "compile": True}, marks=pytest.mark.slow),
        pytest.param({"mesh": parallel.Mesh.simulated(data=2)}, marks=pytest.mark.slow),
    ],
)
def test_each_block_follows_its_policy_and_each_policy_is_traced_once(options, attention_calls, monkeypatch):  # noqa: F811
    monkeypatch.setattr("zoo._models.block._TILE", 24 * 32)  # tiles are blocks within a block, and do not count
    (model, params), trace, counts = small_model(layers=5), calls.trace, []
    state, parts = zoo.TrainState.create(params, SGD), options.get("accumulate", 1)
    expected = zoo.train_step(model, SGD, compile=False)(state, BATCH)[0].params
    monkeypatch.setattr(calls, "trace", lambda *args: counts.append(None) or trace(*args))
    traced = []
    for count in (2, 3):
        attention_calls.clear(), counts.clear()
        with torch.no_grad():
            new = auto(model, **options)._step.jitted(Mix("full", 0, count, "none"))(state, BATCH)[0]
        assert_close(new.params, expected)
        assert len(attention_calls) == (5 + count) * parts
        traced.append(len(counts))
    assert traced[0] == traced[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["experts", "patched"])
def test_what_leaves_a_block_survives_a_change_of_policy(kind):
    model, params = routed(layers=3, balancing=0.1)
    model = zoo.patch(model, {"blocks.*.attention": lambda x, context: x.tanh()}) if kind == "patched" else model
    state, mix = zoo.TrainState.create(params, SGD), Mix("full", 2**30, 1, "keep_attention")
    with torch.no_grad():
        new, metrics = auto(model, accumulate=4)._step.jitted(mix)(state, BATCH)
    expected, sums = zoo.train_step(model, SGD, accumulate=4, compile=False)(state, BATCH)
    assert_close((new.params, metrics), (expected.params, sums))


@pytest.mark.slow
def test_it_offloads_what_it_must_and_the_host_can_hold(monkeypatch):
    model, params = small_model(layers=4)
    state, expected = zoo.TrainState.create(params, SGD), zoo.train_step(model, SGD, compile=False)
    with pytest.raises(InputError, match="is for a GPU's step"):
        auto(model, host=1)(state, BATCH)
    monkeypatch.setattr("zoo._training.step.fitted.can_offload", lambda device: True)
    limit, two = needs(model, state, Mix("keep_attention", 2 * INPUT)), f"{2 * INPUT / GIB:.3g} GiB"
    for host, choice in [
        (1e9, f"keep_attention, and {two} of inputs on the host"),
        (1.5 * INPUT, rf"full in \d of 4 blocks, keep_attention in the rest, and {INPUT / GIB:.3g} GiB of .*"),
    ]:
        new = (step := auto(model, limit, host))(state, BATCH)[0]
        assert re.fullmatch(choice, step._step.latest)
        assert_close(new.params, expected(state, BATCH)[0].params)
    monkeypatch.setattr("zoo._training.step.fitted.usable_bytes", lambda device: 1000)
    monkeypatch.setattr("zoo._training.step.memory.share_of_host", lambda: (held_bytes(state) + 2.5 * INPUT) / 0.95)
    with pytest.warns(UserWarning, match=f"That is with {two} on the host"):  # the rest is for a checkpoint's copy
        zoo.train_step(model, SGD, remat="auto", compile="trace")(state, BATCH)


def test_captured_weights_count_once():
    def loss(model, params, batch, *, mesh, seed):
        return (params["w"] * reference).sum(), 1, {}

    state = zoo.TrainState.create({"w": torch.ones(1), "base": torch.ones(2**18)}, SGD, freeze="base")
    reference = state.params["base"]
    auto(torch.nn.Linear(1, 1), 2.5 * 2**20, loss=loss, donate=False)(state, None)
    reference = reference.clone()
    with pytest.raises(InputError, match=r"needs about 0\.0029"):
        auto(torch.nn.Linear(1, 1), 2.5 * 2**20, loss=loss)(state, None)


def test_a_restart_traces_once_and_trusts_no_stale_or_damaged_entry(cache, traces):
    def loss(model, params, batch, *, mesh, seed):
        return zoo.next_token_loss(model, params, batch) if heavy else (params["norm.weight"].sum(), 1, {})

    def start():
        traces.clear()
        (step := auto(model, limit, loss=loss))(state, BATCH)
        return step._step.latest, len(traces)

    (model, params), heavy = small_model(layers=3), True
    limit = needs(model, state := zoo.TrainState.create(params, SGD), Mix("keep_attention", 0, 1, "none"))
    choice, searched = start()
    assert choice == "keep_attention in 1 of 3 blocks, none in the rest" and searched > 2
    assert start() == (choice, 1)
    (entry,) = cache.iterdir()
    stored = json.loads(entry.read_text())
    for each in stored["estimates"]:
        each["estimate"]["device"] = 0
    entry.write_text(json.dumps(stored))
    assert start() == (choice, searched)
    good, heavy = entry.read_text(), False
    assert start() == ("none", 2)
    for text in ("[", "[]", good.replace('"format": 1', '"format": 2'), good.replace(": 3}", ': "3"}')):
        entry.write_text(text)
        assert start() == ("none", 1)


def planned(folder, capsys, flags, command="plan"):
    (folder / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": 12, "num_key_value_heads": 2}))
    run(command, f"--model {folder} {flags}".split())
    return capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("limits", ["1.2", "0.5", "0.5 --host-memory-limit 0.1"])
def test_a_plan_from_a_few_layers_names_the_mix_of_all(limits, tmp_path, capsys, monkeypatch):
    flags = f"--max-length 16384 --memory-limit {limits}"
    quick = planned(tmp_path, capsys, flags).splitlines()[-1]
    whole = zoo._cli.sample.Sample
    monkeypatch.setattr("zoo._cli.estimates.sample", lambda model, frozen, cuts: whole(model, list(frozen), {}))
    assert quick.startswith("--remat auto needs") and quick == planned(tmp_path, capsys, flags).splitlines()[-1]


@pytest.mark.slow
def test_with_each_flag_that_a_plan_advises_it_fits(tmp_path, capsys):
    flags = "--max-length 8192 --tokens-per-step 32768 --memory-limit 0.8 --host-memory-limit 0"
    advised = re.findall(r"^  (--.*)  \(", planned(tmp_path, capsys, flags), re.M)
    assert {"--host-memory-limit", "--accumulate", "--mesh", "--max-length"} <= {x.split()[0] for x in advised}
    for more in advised:
        assert "None is within" not in planned(tmp_path, capsys, f"{flags} {more}")


@pytest.mark.slow
def test_a_run_that_does_not_fit_names_a_flag_with_which_it_does(tmp_path, capsys):
    (tmp_path / "text.txt").write_text("text " * 2000)
    flags = f"--data {tmp_path}/text.txt --out {tmp_path}/run --no-compile --device cpu --steps 1 --memory-limit 0.04"
    with pytest.raises(SystemExit):
        run("train", flags.split())
    (parts,) = re.findall(r"--accumulate \d+", capsys.readouterr().err)
    run("train", f"{flags} {parts}".split())
    assert (tmp_path / "run" / "final").exists()
