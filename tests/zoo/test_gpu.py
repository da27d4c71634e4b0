"""What only a GPU runs, against the CPU in float64: its kernels, streams, CUDA graphs and grouped products."""

import pytest
import torch
from torch.func import grad
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import layers
import parallel
import zoo
from layers._core import Mix
from tests.layers.test_scan import python_loop
from tests.zoo.small import decoded, packed_batch, raw_gradient, small_model
from tests.zoo.test_families import BATCH, CASES, cases  # noqa: F401 (a fixture)
from tests.zoo.test_pretrained import TOKENS
from zoo._generation.sampling import Sampling
from zoo._generation.session import Session

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9


def on_gpu(tree, dtype=torch.float32):
    return tree_map(lambda x: x.to("cuda", dtype if x.is_floating_point() else x.dtype), tree)


def error(got, want):
    return ((got.cpu().double() - want.cpu()).norm() / want.norm()).item()


def worst(got, want):
    return max(error(got[name], want[name]) for name in want)


@pytest.mark.filterwarnings("ignore:Experts run one after another")
@pytest.mark.parametrize("name", CASES)
def test_each_family_has_the_cpus_gradient_and_tokens(cases, name, monkeypatch):  # noqa: F811
    if name == "phi3-longrope":  # transformers 5.17 cannot read this scaling under its old name, "su"
        monkeypatch.setitem(CASES[name]["rope_scaling"], "type", "longrope")
    case = cases(name)
    got = grad(lambda params: zoo.loss(case.model, params, on_gpu(BATCH)))(on_gpu(case.params))
    assert_close(got, on_gpu(grad(lambda params: zoo.loss(case.model, params, BATCH))(case.wide)), rtol=1e-3, atol=1e-5)
    compile = name in ("gemma2", "mamba2", "qwen3_next", "deepseek_v3", "gemma4_text", "lfm2")
    tokens = zoo.generate(case.model, on_gpu(case.params), TOKENS[:, :6], 12, compile=compile)
    assert tokens.equal(zoo.generate(case.model, case.wide, TOKENS[:, :6], 12, compile=False))


def test_replayed_decoding_outgrows_its_cache(monkeypatch):
    monkeypatch.setattr("zoo._generation.stream._AHEAD", 1)
    model, params = small_model(head_dim=16)
    prompts = [TOKENS[0, :5] % 31, TOKENS[1, :9] % 31]
    want = zoo.generate(model, params, prompts, 130, compile=False)
    assert_close(zoo.generate(model, on_gpu(params), prompts, 130), want)


def test_replayed_sampling_refills_rows_and_takes_new_weights():
    (model, params), cache, graphs = small_model(head_dim=16), zoo.Cache(copy_weights=True), []
    prompts = [TOKENS[n % 2, n : 2 * n + 3] % 31 for n in range(7)]
    options = {"temperature": 1.5, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.2, "stop": [0, 1, 2]}
    options |= {"return_logprobs": True, "cache_bytes": 2 * 128 * 512}  # two rows
    for scale in (1.0, 0.8):
        wide = {name: x * scale for name, x in params.items()}
        rows, logprobs = zoo.generate(model, on_gpu(wide), prompts, 9, cache=cache, **options)
        graphs.append(dict(cache._session._graphs))
        assert_close(rows, zoo.generate(model, on_gpu(wide), prompts, 9, compile=False, **options)[0])
        for prompt, row, found in zip(prompts, rows, logprobs, strict=True):
            want = model(wide, row[:-1]).log_softmax(-1).gather(1, row[1:, None])[len(prompt) - 1 :, 0]
            assert_close(found, want.float(), rtol=1e-3, atol=1e-3)
    assert len(graphs[0]) == 2 and graphs[0] == graphs[1]


def test_long_and_packed_prompts_in_bfloat16_take_the_cache_and_a_constant():
    model = zoo.Model(zoo.preset("tiny", layers=2, head_dim=64, windows=(700, None), max_length=1 << 17))
    params, random = model.init(dtype=torch.bfloat16, device="cuda"), torch.Generator().manual_seed(0)
    peaks = []
    for lengths in ([20_000], [100_000], [2000, 1900, 1803, 1777]):
        prompts = [torch.randint(257, (n,), generator=random) for n in lengths]
        session = Session(model, params, False)
        session.allocate(len(prompts), max(lengths))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        session.begin(Sampling(), False, 0)
        session.read({row: ids.tolist() for row, ids in enumerate(prompts)})
        peaks.append(torch.cuda.max_memory_allocated() - before)
        want = torch.stack([model(params, ids.cuda())[-1] for ids in prompts])
        assert error(session.logits, want.double()) < 0.03
    assert peaks[1] < 1.2 * peaks[0]


def test_packed_prompts_in_bfloat16_fill_their_rows_without_waiting_for_the_device():
    model = zoo.Model(zoo.preset("tiny", layers=2, head_dim=64, windows=(100, None), max_length=8192))
    params, random = model.init(dtype=torch.bfloat16, device="cuda"), torch.Generator().manual_seed(0)
    rows = [torch.randint(257, (n + 1,), generator=random) for n in (1, 5000, 333, 4000, 99, 2, 100, 1025)]
    prompts, session = dict(enumerate(ids[:-1].tolist() for ids in rows)), Session(model, params, False)
    session.allocate(len(rows), 8192)
    session.begin(Sampling(repetition_penalty=1.2), False, 0)
    session.read(dict(enumerate(reversed(prompts.values()))))  # it compiles the kernels, and leaves other keys behind
    torch.cuda.set_sync_debug_mode("error")
    try:
        session.read(prompts)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    first = session.logits.clone()
    session.tokens.copy_(torch.stack([ids[-1] for ids in rows]))
    session.advance()
    for ids, got in zip(rows, torch.stack([first, session.logits], 1), strict=True):
        assert error(got, model(params, ids.cuda())[-2:].double()) < 0.03


@pytest.mark.skipif(not HOPPER, reason="needs grouped products")
@pytest.mark.filterwarnings("error:Experts run one after another")
def test_grouped_products_train_and_replay():
    # With every expert active, rounding cannot change which ones a token takes.
    model = zoo.Model(zoo.preset("tiny", layers=1, experts=3, active_experts=3))
    params, batch = model.init(dtype=torch.float64), packed_batch([70, 31], [101])
    want = raw_gradient(model, params, batch, compile=False)[0]
    assert worst(raw_gradient(model, on_gpu(params), batch, compile=True)[0], want) < 0.03
    logits, session = decoded(model, on_gpu(params, torch.bfloat16), batch.tokens[:, :9], 4, True)
    assert "advance" in session._graphs and error(logits, model(params, batch.tokens[:, :9])[:, 3:]) < 0.03

    x, weight, ends = torch.randn(37, 16).double(), torch.randn(4, 24, 16).double(), torch.tensor([0, 5, 5, 37])
    y = torch.ops.funczoo.grouped_product(x, weight, ends)
    assert error(torch.ops.funczoo.grouped_product(*on_gpu((x, weight, ends), torch.bfloat16)), y) < 0.01
    outer = torch.ops.funczoo.grouped_outer(*on_gpu((y, x, ends), torch.bfloat16))
    assert error(outer, torch.ops.funczoo.grouped_outer(y, x, ends)) < 0.01


@pytest.mark.skipif(not HOPPER, reason="needs grouped products")
@pytest.mark.filterwarnings("error:Experts run one after another")
def test_adapters_on_experts_have_the_cpus_gradient():
    base = zoo.Model(zoo.preset("tiny", layers=1, experts=3, active_experts=3))
    model, params = zoo.lora.add(base, base.init(dtype=torch.float64), rank=3, targets="*.experts.*")
    params |= {name: torch.randn_like(x) / 8 for name, x in params.items() if "lora_b" in name}
    batch = packed_batch([70, 31], [101])
    want = raw_gradient(model, params, batch, compile=False)[0]
    assert worst(raw_gradient(model, on_gpu(params), batch, compile=True)[0], want) < 0.03


@pytest.mark.parametrize(("preset", "precision", "most"), [("hybrid", "bfloat16", 0.05), ("tiny", "float8", 0.3)])
def test_a_compiled_step_has_the_cpus_gradient(preset, precision, most):
    if precision == "float8" and not HOPPER:
        pytest.skip("needs float8")
    model = zoo.Model(zoo.preset(preset))
    params, batch = model.init(dtype=torch.float64), packed_batch([170, 86], [250, -6])
    got = raw_gradient(model, on_gpu(params), batch, compile=True, precision=precision)[0]
    want = raw_gradient(model, params, batch, compile=False)[0]
    assert worst(got, {name: x for name, x in want.items() if x.ndim > 1}) < most


@pytest.mark.parametrize("remat", ["keep_attention_offload", "offload"])
def test_offloaded_inputs_come_back_in_time(remat, monkeypatch):
    """A copy takes longer than one of these narrow blocks, so a missing wait would show."""
    monkeypatch.setattr("zoo._models.block._TILE", 16 * 16384)  # two tiles
    model = zoo.Model(zoo.preset("tiny", layers=6, dim=2048, mlp_dim=16))
    params, batch = model.init(device="cuda"), packed_batch(*[[100, 156]] * 128)
    assert (
        worst(raw_gradient(model, params, batch, remat=remat)[0], raw_gradient(model, params, batch, remat="full")[0])
        < 1e-3
    )


@pytest.mark.parametrize("accumulate", [1, 4])
def test_auto_offloads_some_inputs_in_chunks(accumulate):
    model = zoo.Model(zoo.preset("tiny", layers=6, dim=1664, mlp_dim=16))  # 1024 + 512 + 128
    params, batch = model.init(device="cuda"), packed_batch(*[[100, 156]] * 128).to("cuda")
    options, one = {"remat": "auto", "compile": "trace", "accumulate": accumulate}, batch.tokens.numel() * 1664 * 4
    optimizer, mix = zoo.optim.sgd(1.0), Mix("full", 3 * one // accumulate, 4, "keep_attention")
    step, state = (
        zoo.train_step(model, optimizer, **options)._step.jitted(mix),
        zoo.TrainState.create(params, optimizer),
    )
    with torch.no_grad():
        assert step.trace(state, batch).host_bytes() == mix.host
        got = {name: params[name] - x for name, x in step(state, batch)[0].params.items()}
    assert worst(got, raw_gradient(model, params, batch, remat="full", accumulate=accumulate)[0]) < 1e-3


def test_a_compiled_loop_of_parts_has_the_cpus_gradient():
    model = zoo.Model(zoo.preset("tiny"))
    params, batch = model.init(dtype=torch.float64), packed_batch([170, 85], [250, -5], [255])  # rows are not aligned
    got = raw_gradient(model, on_gpu(params), batch, compile=True, accumulate=3)[0]
    assert worst(got, raw_gradient(model, params, batch, compile=False)[0]) < 0.05


def test_scan_compiles():
    def objective(w, xs, scan):
        return scan(lambda h, x: ((h @ w + x).tanh(), h), torch.zeros_like(xs[0]), xs)[1].square().sum()

    w, xs = torch.randn(16, 16).double() / 8, torch.randn(300, 4, 16).double()
    got = parallel.jit(grad(objective))(*on_gpu((w, xs)), layers.scan)
    assert error(got, grad(objective)(w, xs, python_loop)) < 1e-4


@pytest.mark.parametrize("strategy", ["ring", "all_gather", "all_to_all"])
@pytest.mark.parametrize("packed", [False, True])
def test_a_simulated_mesh_in_bfloat16(strategy, packed):
    def run(attend, q, k, v, dout):
        mask = layers.causal() & layers.documents(torch.arange(4096, device=q.device) // (1500 if packed else 4096))
        out, pull = torch.func.vjp(lambda *qkv: attend(*qkv, mask if packed else layers.causal()), q, k, v)
        return dict(enumerate((out, *pull(dout))))

    def sharded(*args):
        return parallel.sharded_attention(*args, mesh=parallel.Mesh.simulated(seq=2), strategy=strategy)

    tensors = [torch.randn(1, 4096, heads, 64).bfloat16().double() for heads in (4, 2, 2, 4)]
    assert worst(run(sharded, *on_gpu(tensors, torch.bfloat16)), run(layers.attention, *tensors)) < 0.01


@pytest.mark.skipif(not HOPPER, reason="on other GPUs it asks whether the rows are dense, for cuDNN")
def test_a_step_does_not_wait_for_the_device():
    model, optimizer = zoo.Model(zoo.preset("tiny", layers=1, head_dim=128)), zoo.optim.adamw(1e-3)
    step, batch = zoo.train_step(model, optimizer, compile="trace"), packed_batch([170, 86], [256]).to("cuda")
    state, first = step(zoo.TrainState.create(model.init(device="cuda"), optimizer), batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = step(state, batch)[1]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert second["loss"] < first["loss"]


@pytest.mark.filterwarnings("ignore:Triton's error above")
def test_a_hessian_product_whose_norms_triton_cannot_compile_at_first():
    """At just these sizes, Triton 3.6 fails on one of Inductor's kernels."""
    model = zoo.Model(zoo.preset("1b", layers=1, vocab_size=256), precision="bfloat16", remat="keep_attention")
    batch = zoo.Batch.from_tokens(torch.randint(256, (1, 32768))).to("cuda")

    def product(params, along):
        return torch.func.jvp(grad(lambda p: zoo.loss(model, p, batch)), (params,), (along,))[1]

    args = model.init(0, device="cuda"), model.init(1, device="cuda")
    assert worst(parallel.jit(product)(*args), product(*args)) < 0.05
