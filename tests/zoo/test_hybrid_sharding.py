"""Parameters split within a host and replicated across hosts, and ranks that read only their share of the files."""

import json
from unittest import mock

import pytest
import torch
from torch.func import grad
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import parallel
import zoo
from parallel._jit.backend.traffic import traffic
from parallel._torch.replicas import replicas_of
from tests.ranks import run_ranks
from tests.zoo.small import packed_batch, raw_gradient, small_model
from tests.zoo.test_step_sharded import BATCH, CHECKS
from tests.zoo.test_step_traffic import LLAMA_8B
from zoo._cli import plan
from zoo._cli.main import run
from zoo._pretrained.tensors import StoredTensor


def check_traffic(mesh):
    model, params = small_model(layers=3, vocab_size=32)
    state = zoo.TrainState.create(params, zoo.optim.sgd(1.0), mesh=mesh)
    assert all(2 * len(x.to_local()) == len(x) for x in state.params.values())
    with torch.no_grad():
        sent = traffic(
            zoo.train_step(model, zoo.optim.sgd(1.0), mesh, compile="trace")._step.trace(state, BATCH)._graph
        )
    across = sent[replicas_of(mesh._groups.shards.get_group()).across.group_name]
    assert across == (3, sum(x.nbytes for x in params.values()) // 2)  # a bucket a block, and each share once
    assert mesh._groups.everyone.name not in sent


def check_the_rest(mesh):
    for name in ("accumulated", "not compiled", "own loss", "optimizers"):
        CHECKS[name](mesh, *small_model())
    (model, params), batch = small_model(), packed_batch(*[[5, 8]] * 6)
    found, _ = raw_gradient(model, params, batch, mesh, shard=True, accumulate=3, remat="full")
    assert_close(found, grad(zoo.loss, 1)(model, params, batch))


def check_saving(mesh, folder):
    (_, params), optimizer, flat = small_model(), zoo.optim.adamw(0.1), parallel.Mesh(data=4)
    whole, zeros = zoo.TrainState.create(params, optimizer), {name: x * 0 for name, x in params.items()}
    for saved_on, loaded_on in ((mesh, flat), (flat, mesh), (mesh, mesh)):
        zoo.save_state(zoo.TrainState.create(params, optimizer, mesh=saved_on), folder)
        state = zoo.load_state(folder, zoo.TrainState.create(zeros, optimizer, mesh=loaded_on))
        assert_close(tree_leaves(parallel.gather(state)), tree_leaves(whole), rtol=0, atol=0)
        files = json.loads((folder / "state.json").read_text())
        files = files.get("files") or files["content"]["files"]
        pieces = sorted(x["tensors"]["params/embed.weight"]["rows"] for x in files.values())
        assert pieces == [[0, 8], [8, 16], [16, 24], [24, 31]]


def on_two_hosts(folder, wide):
    mesh = parallel.Mesh(data=2, seq=2, shard_over=2)
    assert mesh != parallel.Mesh(data=2, seq=2) == parallel.Mesh(data=2, seq=2, shard_over=4)
    for wrong in (1, 3, 8):
        with pytest.raises(ValueError, match="shard_over"):
            parallel.Mesh(data=4, shard_over=wrong)
    check_saving(mesh, folder)
    CHECKS["whole weights"](mesh, *small_model(layers=3 if wide else 1), shard=True)
    if wide:
        check_traffic(mesh)
        check_the_rest(mesh)


@pytest.mark.parametrize("wide", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_replicas_change_no_number_and_only_gradients_cross(tmp_path, wide):
    run_ranks(on_two_hosts, 4, tmp_path / "state", wide, timeout=500)


def loads_a_share(folder, options):
    mesh, read, raw = parallel.Mesh(data=3), [], StoredTensor.raw
    expected = zoo.load(folder, **options)[1]
    with mock.patch.object(
        StoredTensor, "raw", lambda x, start, stop: read.append(stop - start) or raw(x, start, stop)
    ):
        params = zoo.load(folder, mesh=mesh, **options)[1]
    assert_close(parallel.gather(params), expected, rtol=0, atol=0)
    assert sum(read) < 0.52 * (folder / "model.safetensors").stat().st_size  # 4 experts go as 2, 2 and none


@pytest.mark.parametrize("options", [{}, pytest.param({"quantize": "nf4"}, marks=pytest.mark.slow)], ids=str)
def test_a_rank_reads_only_its_share_of_a_model(tmp_path, options):
    model, _ = small_model(family="mixtral", experts=4, active_experts=2, dim=64, mlp_dim=64)
    zoo.save(model, model.init(), tmp_path / "model")
    run_ranks(loads_a_share, 3, tmp_path / "model", options)


@pytest.mark.parametrize(
    ("flags", "suggested"),
    [
        ("--gpus 8 --max-length 4096 --tokens-per-step 65536", "--mesh data=8"),
        ("--gpus 16 --hosts 2 --max-length 65536 --tokens-per-step 262144", "--mesh data=4,heads=4 --shard-over 8"),
        ("--gpus 64 --hosts 8 --max-length 1048576 --memory-limit 24", "--mesh seq=8,heads=8"),
        ("--gpus 32 --hosts 4 --max-length 1048576 --memory-limit 24", "--mesh seq=4,heads=8 --strategy ring"),
        ("--gpus 16 --hosts 2 --max-length 1048576 --strategy all_gather", "--mesh seq=2,heads=8 --shard-over 8"),
        ("--gpus 6 --max-length 8192 --tokens-per-step 32768 --accumulate 2", "--mesh data=2,seq=3"),
    ],
)
@pytest.mark.quick("*--hosts 2*")
def test_a_plan_suggests_a_mesh(flags, suggested, tmp_path, capsys, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    monkeypatch.setattr(plan, "_plan", (planned := []).append)
    run("plan", ["--model", str(tmp_path), *flags.split()])
    assert capsys.readouterr().out.startswith(f"Suggested: {suggested}\n")
    assert planned[0].mesh == suggested.split()[1] and (planned[0].strategy == "ring") == ("ring" in suggested)


def test_ranks_that_cannot_share_the_heads_get_a_message(capsys):
    with pytest.raises(SystemExit):
        run("plan", ["--model", "tiny", "--mesh", "heads=3", "--remat", "none"])
    assert "error: An all-to-all over 3 ranks" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags", ["--hosts 2", "--gpus 8 --hosts 3", "--gpus 0", "--gpus 2 --mesh data=2", "--mesh data=4 --shard-over 3"]
)
def test_a_plan_refuses_what_makes_no_mesh(flags, capsys):
    with pytest.raises(SystemExit):
        run("plan", flags.split())
    assert flags.split()[-2] in capsys.readouterr().err
