"""What a step with sharded parameters sends, and that sending less changes no gradient."""

import collections
import json
import re

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import parallel
import zoo
from layers._core import nf4, tree_map_only
from parallel._jit.backend.traffic import traffic
from parallel._jit.ir.calls import REGION
from parallel._jit.passes import bucketing
from parallel._torch import collectives
from parallel._torch.fake_group import fake_process_group
from tests.ranks import run_ranks
from tests.zoo.small import packed_batch, small_model
from tests.zoo.test_step_sharded import Watch
from zoo._cli.main import run
from zoo._models import block
from zoo._training.step.frozen import KEPT_WHOLE
from zoo._training.step.memory import GIB, held_bytes

# Its state is the last gradient, which a subtraction from the weights would round.
RECORDER = zoo.optim.Optimizer(
    lambda params: {name: torch.zeros_like(x, dtype=torch.float32) for name, x in params.items()},
    lambda grads, *_: ({name: g * 0 for name, g in grads.items()}, {name: g.float() for name, g in grads.items()}),
)
SGD = zoo.optim.sgd(1.0)
ADAPTERS = "*", "!*.lora_?"
LLAMA_8B = dict(model_type="llama", vocab_size=128256, hidden_size=4096, intermediate_size=14336)
LLAMA_8B |= dict(num_attention_heads=32, num_key_value_heads=8, num_hidden_layers=32, max_position_embeddings=8192)


class Sent(TorchDispatchMode):
    """What gloo is really given: the count and a rank's bytes for each group, on 2 ranks."""

    def __init__(self):
        super().__init__()
        self.groups, self.summed = collections.defaultdict(lambda: [0, 0]), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        library, name = op.name().split("::")
        if library == "_c10d_functional" and name != "wait_tensor":
            whole = name == "all_reduce" or (name == "all_to_all_single" and 0 in args[2])
            self.groups[args[-1]][0] += 1
            self.groups[args[-1]][1] += args[0].nbytes // (1 if whole else 2)
            self.summed |= {args[0].dtype} if name.startswith("reduce_scatter") else set()
        return op(*args, **kwargs or {})


def sent_by(step, state, batch):
    step(state, batch)
    with Sent() as sent:
        step(state, batch)
    return sent


def narrow_model(stored=None, **changes):
    """Products in bfloat16. With `stored`, it has adapters on matrices that are kept so."""
    model, _ = small_model(**{"layers": 3, "dim": 64, "mlp_dim": 64, "head_dim": 16} | changes)
    model = model.with_options(precision="bfloat16")
    params = model.init()
    if stored:
        targets = ["blocks.*", "*.experts.*"] if "experts" in changes else None
        model, params = zoo.lora.add(model, params, rank=1, targets=targets)  # so that a rank has no row of lora_a
        params |= {name: torch.randn_like(x) / 10 for name, x in params.items() if name.endswith("lora_b")}
        matrices = [n for n in params if re.fullmatch(r"blocks.*\.(q|k|v|up|gate|down)\.weight", n)]
        params |= {name: stored(params[name]) for name in matrices}
    return model, params


def rows_of(count):
    """Each row has 8 targets. A power of two of them divides the gradient without rounding."""
    return packed_batch(*[[4, 6]] * count)


def gradient(model, params, batch, freeze, mesh=None, over=None, **options):
    state = zoo.TrainState.create(params, RECORDER, mesh=over, freeze=freeze)
    state, _ = zoo.train_step(model, RECORDER, mesh, **{"compile": "trace"} | options)(state, batch)
    return parallel.gather(state.opt_state)


EXPERTS = dict(experts=3, active_experts=2, balancing=0.0)
CASES = {
    "kept": ({}, dict(remat="none")),
    "recomputed": ({}, dict(remat="full")),
    "two parts": ({}, dict(remat="keep_attention", accumulate=2)),
    "a loop of parts": ({}, dict(remat="full", accumulate=4)),
    "untied": (dict(tie_embeddings=False), dict(remat="offload")),
    "experts": (EXPERTS, dict(remat="full")),
    "adapters": (dict(stored=torch.Tensor.bfloat16), dict(remat="keep_attention")),
    "adapters on float32 experts": (dict(stored=torch.Tensor.float, **EXPERTS), {}),
    "nf4": (dict(stored=nf4.quantize), dict(remat="full", accumulate=2)),
    "narrow gradients": ({}, dict(grad_dtype=torch.bfloat16)),
    "narrow weights": ({}, dict(remat="full")),
    "narrow weights in parts": ({}, dict(remat="full", accumulate=3, grad_dtype=torch.float32)),
    "whole weights": ({}, {}),
    "small buckets": ({}, dict(remat="full")),
    "tiles": ({}, dict(remat="full")),
    "inductor": (dict(layers=2), dict(remat="full", compile=True)),
    "narrow weights, inductor": (dict(layers=2), dict(remat="full", compile=True)),
}


def check_gradients(ranks, names):
    mesh = parallel.Mesh(data=ranks)
    for name in names:
        changes, options = CASES[name]
        block._TILE = 256 if name == "tiles" else 1 << 27  # blocks within a block
        model, params = narrow_model(**changes)
        params = {n: x.bfloat16() for n, x in params.items()} if "narrow weights" in name else params
        limits = (2048, 4096) if name == "small buckets" else (1 << 26, 1 << 28)
        bucketing._LARGEST_MEMBER, bucketing._LARGEST_BUCKET = limits
        over, freeze = None if name == "whole weights" else mesh, ADAPTERS if "stored" in changes else ()
        batch = rows_of(rows := ranks * options.get("accumulate", 1))
        found = gradient(model, params, batch, freeze, mesh, over, **options)
        if mesh.rank == 0:  # row by row, since each row's gradient is rounded to bfloat16 before the sum
            alone = gradient(model, params, batch, freeze, remat=options.get("remat"), accumulate=rows)
            # Inductor skips some roundings to bfloat16.
            share = 0.05 if "inductor" in name else 2**-7 if name.startswith("narrow") else 1e-6
            for key, x in alone.items():
                assert (error := (found[key] - x).norm()) <= share * x.norm(), (name, key, error / x.norm())


@pytest.mark.quick("some")
@pytest.mark.parametrize(
    ("ranks", "names"),
    [(2, ["recomputed"]), (2, list(CASES)), (4, ["experts", "adapters", "small buckets"]), (3, ["two parts", "nf4"])],
    ids=["some", "all", "four ranks", "three ranks"],
)
def test_the_gradients_are_those_of_one_process(ranks, names):
    run_ranks(check_gradients, ranks, ranks, names, timeout=580)


def check_narrow_sums(compile):
    mesh, hybrid = parallel.Mesh(data=4), parallel.Mesh(data=4, shard_over=2)
    model, params = narrow_model(layers=2 if compile else 1, tie_embeddings=False)
    params, batch = {name: x.bfloat16() for name, x in params.items()}, rows_of(4)
    row = tree_map_only(torch.Tensor, lambda x: x[mesh.rank][None], batch)
    exact = {name: x.double() / 4 for name, x in gradient(model, params, row, (), compile=compile).items()}
    sizes = {name: x.abs() for name, x in exact.items()}
    for x in (*exact.values(), *sizes.values()):
        torch.distributed.all_reduce(x)
    for on, over in [(mesh, None), (mesh, mesh), (hybrid, hybrid)] if compile else [(mesh, None)]:
        for name, found in gradient(model, params, batch, (), on, over, compile=compile).items():
            allowed = 2**-8 * exact[name].abs() + 2**-22 * sizes[name]  # one rounding to bfloat16, and float32's own
            assert ((found - exact[name]).abs() <= allowed).all(), (over, name)


@pytest.mark.quick("False")
@pytest.mark.parametrize("compile", [False, "trace"])
def test_the_gradient_of_a_bfloat16_weight_is_rounded_once(compile):
    run_ranks(check_narrow_sums, 4, compile)


@pytest.mark.quick("hybrid")
@pytest.mark.parametrize("kind", ["sharded", "hybrid", "whole"])
def test_bfloat16_weights_have_the_sums_of_float32_ones(kind):
    """As many, as wide, and in the same places between the blocks."""

    def sums(dtype):
        state = zoo.TrainState.create({n: x.to(dtype) for n, x in params.items()}, SGD, mesh=over)
        graph = zoo.train_step(model, SGD, mesh, compile="trace")._step.trace(state, rows_of(4))._graph
        kinds = collectives.ALL_REDUCE, collectives.REDUCE_SCATTER
        nodes = [x for x in graph.nodes if x.target in (*kinds, REGION)]
        return [(x.target, x.target in kinds and (x.meta["val"].dtype, x.meta["val"].numel())) for x in nodes]

    with fake_process_group(0, 4), torch.no_grad():
        mesh = parallel.Mesh(data=4, device="cpu", shard_over=2 if kind == "hybrid" else None)
        over, (model, params) = None if kind == "whole" else mesh, narrow_model(layers=2, tie_embeddings=False)
        assert sums(torch.bfloat16) == sums(torch.float32)


def test_one_bucket_of_gradients_is_held_at_a_time_and_each_but_the_last_travels_during_a_block():
    with fake_process_group(0, 4), torch.no_grad():
        mesh, (model, params) = parallel.Mesh(data=4, device="cpu"), narrow_model()
        state = zoo.TrainState.create({name: x.bfloat16() for name, x in params.items()}, SGD, mesh=mesh)
        graph = zoo.train_step(model, SGD, mesh, compile="trace")._step.trace(state, rows_of(4))._graph
    starts = list(filter(bucketing.sums_in_place, graph.nodes))
    letters = {x: "(" for x in starts} | {wait: ")" for x in starts for wait in x.users}
    order = "".join("B" if x.target is REGION else letters.get(x, "") for x in graph.nodes)
    assert order.lstrip("B") == "(B)(B)()"


def check_traffic(axes, changes, options):
    mesh, (model, params) = parallel.Mesh(**axes), narrow_model(tie_embeddings=False, vocab_size=32, **changes)
    state, batch = zoo.TrainState.create(params, RECORDER, mesh=mesh), rows_of(2 * options.get("accumulate", 1))
    step = zoo.train_step(model, RECORDER, mesh, remat="full", compile="trace", **options)
    sent = sent_by(step, state, batch)
    with torch.no_grad():
        planned = traffic(step._step.trace(state, batch)._graph)
    assert {group: list(x) for group, x in planned.items()} == sent.groups
    assert sent.summed == {torch.float32} and len(sent.groups) == 2  # the weights have a group of their own
    count, size = (x / options.get("accumulate", 1) for x in sent.groups[mesh._groups.everyone.name])
    assert count <= 3 * model.config.layers + 6
    assert 2 * size <= 8 * sum(x.numel() for x in params.values())


@pytest.mark.quick("experts")
@pytest.mark.parametrize(
    ("axes", "changes", "options"),
    [({"data": 2}, dict(experts=4, active_experts=2), {}), ({"data": 2}, {}, dict(accumulate=3))],
    ids=["experts", "parts"],
)
def test_a_step_sends_what_was_planned_and_8_bytes_a_parameter(axes, changes, options):
    run_ranks(check_traffic, 2, axes, changes, options)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "most"), [("", 8), ("--weight-dtype bfloat16", 8), ("--lora-rank 16", 4)])
def test_llama_8b_on_8_ranks_makes_at_most_150_collectives(flags, most, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    run(
        "plan", f"--model {tmp_path} --mesh data=8 --max-length 512 --tokens-per-step 4096 --remat full {flags}".split()
    )
    sent = re.findall(r"([\d.]+) in (\d+)", capsys.readouterr().out)
    assert 3 * 31 < sum(int(count) for _, count in sent) <= 150
    assert sum(float(size) for size, _ in sent) * 8 / 7 <= most * 8.03


class Held(Watch):
    """NCCL holds what it is sending until the wait."""

    def __init__(self):
        super().__init__()
        self.sending = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if op is collectives.WAIT:
            del self.sending[args[0].data_ptr()]
        elif op.namespace == "_c10d_functional":
            self.sending[result.data_ptr()] = args[0]
        return result


@pytest.mark.slow
@pytest.mark.parametrize(("stored", "shard_over"), [(None, None), (torch.Tensor.bfloat16, None), (None, 2)])
def test_the_estimate_of_memory_counts_the_buckets(stored, shard_over, monkeypatch):
    monkeypatch.setattr("parallel._jit.backend.executable.all_gather", lambda *args: collectives.ALL_GATHER(*args))
    with fake_process_group(0, 4), torch.no_grad():
        mesh, batch = parallel.Mesh(data=4, device="cpu", shard_over=shard_over), rows_of(4)
        model, params = narrow_model(stored, layers=5, dim=256, mlp_dim=1024)
        state = zoo.TrainState.create(params, SGD, mesh=mesh, freeze=ADAPTERS if stored else ())
        step = zoo.train_step(model, SGD, mesh, remat="full", compile="trace", donate=True)
        estimate = step._step.trace(state, batch).peak_bytes()
        state, _ = step(state, batch)
        with Held() as held:
            step(state, batch)
    assert estimate == pytest.approx(held.peak, rel=0.03)


def check_frozen_weights_stay_whole():
    mesh, (model, params) = parallel.Mesh(data=2), narrow_model(torch.Tensor.bfloat16, layers=4)
    state, batch = zoo.TrainState.create(params, RECORDER, mesh=mesh, freeze=ADAPTERS), rows_of(2)
    frozen = sum(params[name].nbytes for name in state.frozen)
    sharded = zoo.train_step(model, RECORDER, mesh, compile="trace")
    with torch.no_grad():
        needs = held_bytes((state, batch)) + sharded._step.trace(state, batch).peak_bytes()

    def auto(room, **more):
        limit = (needs + room) / GIB
        return zoo.train_step(model, RECORDER, mesh, remat="auto", memory_limit=limit, compile="trace", **more)

    tight = auto(frozen * (2 if mesh.rank else 0.5))  # one rank without room decides for all
    tight(state, batch)
    assert tight._step.latest == "none"

    step = auto(1.2 * frozen)
    assert sum(size for _, size in sent_by(step, state, batch).groups.values()) < frozen / 10
    assert step._step.latest == "none" + KEPT_WHOLE
    for change in (lambda x: x, lambda x: x * 2, lambda x: x.mul_(2), lambda x: (x.to_local().mul_(2), x)[1]):
        state = state.replace(params=state.params | {"norm.weight": change(state.params["norm.weight"])})
        assert_close(*(parallel.gather(each(state, batch)[0].opt_state) for each in (step, sharded)))
    assert step.compiles == 1

    donating, expected = auto(1.2 * frozen, donate=True), parallel.gather(sharded(state, batch)[0].opt_state)
    state = donating(state, batch)[0]
    with Sent() as sent:
        state = donating(state, batch)[0]
    assert sum(size for _, size in sent.groups.values()) < frozen / 10
    assert_close(parallel.gather(state.opt_state), expected)
    assert all(len(x.to_local()) < len(x) or len(x) == 1 for x in state.params.values())


@pytest.mark.slow
def test_frozen_weights_stay_whole_where_they_fit():
    run_ranks(check_frozen_weights_stay_whole, 2, timeout=400)
