"""What sharding costs and saves.

    python benchmarks/sharding.py share        # a GPU: the slowest of 8 ranks against one device's time ÷ 8
    python benchmarks/sharding.py step         # a GPU: the same inside a compiled train step, with the host's time
    python benchmarks/sharding.py held         # a GPU: our kernels while a stand-in for NCCL holds multiprocessors
    python benchmarks/sharding.py scaling      # 2 or more GPUs: a train step over NCCL against one GPU's time
    python benchmarks/sharding.py activations  # a rank's activation memory in a ring, as ranks and length double
    python benchmarks/sharding.py state        # a rank's parameter and optimizer memory on 4 real ranks
    python benchmarks/sharding.py cpu          # 2 real one-thread ranks against 1, beside ring-attention-pytorch

`share`, `step` and `activations` need no second device. Each rank runs its real work under the `fake` process group,
where data arrives at no cost. Time on the link is bytes over `--link`, so it is projected.

`step` and `scaling` train a few blocks of Llama-3.1-8B's shape. In `step`, attention's time is what a step takes beyond
the same step without attention, so it includes every copy and every wait for the host that sharding adds.
"""

import argparse
import collections
import contextlib
import datetime
import functools
import importlib.util
import itertools
import math
import os
import random
import statistics
import sys
import tempfile
import time
import weakref
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import layers
import parallel
import zoo
from layers._attention.api import Options
from layers._core import run_region
from layers._core.torch.trees import tree_leaves
from layers._masks.mask import node_of
from layers._masks.resolve import Grid
from parallel._sharding.collectives import find_axes
from parallel._sharding.context import ShardedContext
from parallel._sharding.layouts import make_layout
from parallel._sharding.placement import Placement

CASES = [
    "causal,ring,zigzag",
    "causal,all_to_all,contiguous",
    "packed,ring,balanced",
    "packed,all_gather,balanced",
    "packed,all_gather,zigzag",
    "packed,all_to_all,contiguous",
]
STEP_CASES = ["causal,ring", "causal,auto", "packed,auto", "packed,ring"]


def spawn(work, ranks, *args):
    """work(rank, ranks, store, *args) in a process for each rank. Returns their results."""
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(_one_process, (work, ranks, folder, args), ranks)
        return [torch.load(f"{folder}/{rank}.pt", weights_only=False) for rank in range(ranks)]


def _one_process(rank, work, ranks, folder, args):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = dist.FileStore(f"{folder}/store", ranks)
    store.set_timeout(datetime.timedelta(hours=1))  # ranks wait for each other to compile
    torch.save(work(rank, ranks, store, *args), f"{folder}/{rank}.pt")
    if dist.is_initialized():
        dist.destroy_process_group()


class FakeLink:
    """The `fake` process group, whose collectives here count the bytes sent and return copies of the first message."""

    def __init__(self, rank, ranks, device):
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
        self.mesh, self.sent, self.data = parallel.Mesh(seq=ranks, device=device), 0, {}
        self.library = torch.library.Library("_c10d_functional", "IMPL")
        for name, stand_in in {
            "all_to_all_single": lambda x, got, sent, _: self.swap(x, sum(got), 1 - sent[rank] / sum(sent)),
            "all_gather_into_tensor": lambda x, n, _: self.swap(x, n * len(x), n - 1),
            "reduce_scatter_tensor": lambda x, op, n, _: self.swap(x, len(x) // n, 1 - 1 / n),
        }.items():
            self.library.impl(name, stand_in, device.upper())

    def swap(self, x, rows, share):
        self.sent += x.nbytes * share
        key = (rows, *x.shape[1:]), x.dtype
        if key not in self.data:
            self.data[key] = x[torch.arange(rows, device=x.device) % len(x)]
        return self.data[key].detach()


def attention_step(attend):
    """(q, k, v, dout, *rest) -> the output and the three gradients."""

    def step(q, k, v, dout, *rest):
        out, pull = torch.func.vjp(lambda *qkv: attend(*qkv, *rest), q, k, v)
        return out, *pull(dout)

    return step


def own_share(mesh, mask, strategy, name, tokens):
    """Attention on this rank's own tokens, as each layer of a model runs it: nothing is dealt out or collected."""
    length = tokens * mesh.size
    grid = Grid.whole((1,), length, length, mesh.device)
    layout = make_layout(name, node_of(mask), grid, mesh.size, 1)
    found = []
    parallel.shard_map(lambda _: found.extend(find_axes("seq")), mesh, parallel.P(), None)(grid.rows)
    placement = Placement((1,), length, grid.rows, layout, found[0], None, strategy)
    return lambda q, k, v: placement.attend(q, k, v, node_of(mask), Options())


def inputs(tokens, heads, kv_heads, size, dtype, device):
    return [torch.randn(1, tokens, n, size, dtype=dtype, device=device) for n in (heads, kv_heads, kv_heads, heads)]


def make_segments(kind, length):
    """Packed rows hold documents of log-normal lengths, with a median of about 1,500 tokens."""
    rng, sizes = random.Random(0), []
    while sum(sizes) < length:
        sizes.append(min(length - sum(sizes), max(16, int(rng.lognormvariate(7.3, 1.2)))))
    return torch.repeat_interleave(torch.tensor(sizes if kind == "packed" else [length]))


def make_mask(kind, length, device):
    segments = make_segments(kind, length).to(device)
    return layers.causal() & layers.documents(segments) if kind == "packed" else layers.causal()


def milliseconds(run, device, calls=3):
    """A call's time as a CUDA graph, and from Python. In a model the host runs ahead, so the first is what counts."""
    if device == "cpu":
        start = time.perf_counter()
        run()
        return ((time.perf_counter() - start) * 1e3,) * 2
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    torch.cuda.synchronize()
    clock = (time.perf_counter() - start) * 1e3 / calls
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    for _ in range(2):  # the first round brings the device to the clock rate that it can sustain
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(replays := math.ceil(120 / clock)):
            graph.replay()
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / replays, clock


def write_profiles(runs, rank, flags):
    for case, run in runs.items():
        with torch.profiler.profile() as profiler:
            run()
            if flags.device == "cuda":
                torch.cuda.synchronize()
        table = profiler.key_averages().table(sort_by="self_device_time_total", row_limit=90, max_name_column_width=80)
        with open(flags.profile, "a") as file:
            print(f"process {rank}: {case}", table, sep="\n", file=file)


def time_share(rank, processes, store, flags):
    """The last process is the one device. All compile at once, and then take turns."""
    device, ranks = flags.device, processes - 1
    link = FakeLink(rank, ranks, device) if rank < ranks else None
    tensors = inputs(flags.tokens * (1 if link else ranks), *flags.heads, torch.bfloat16, device)
    runs, sent = {}, {}
    for case in flags.cases if link else {case.split(",")[0] for case in flags.cases}:
        kind, *how = case.split(",")
        mask = make_mask(kind, flags.tokens * ranks, device)
        attend = (
            own_share(link.mesh, mask, *how, flags.tokens) if link else functools.partial(layers.attention, mask=mask)
        )
        runs[case] = functools.partial(
            parallel.jit(attention_step(attend), compile=flags.inductor or "trace"), *tensors
        )
        before = link.sent if link else 0
        assert all(x.isfinite().all() for x in runs[case]()), f"{case} is not finite on rank {rank}"
        sent[case] = link.sent - before if link else 0
    store.set(f"ready{rank}", "")
    store.wait([f"ready{other}" for other in range(processes)] + [f"done{rank - 1}"] * (rank > 0))
    results = {case: (*milliseconds(run, device), sent[case]) for case, run in runs.items()}
    if flags.profile and rank >= ranks - 1:
        write_profiles(runs, rank, flags)
    store.set(f"done{rank}", "")
    store.wait([f"done{ranks}"])
    return results


def share(flags):
    *ranks, whole = spawn(time_share, flags.ranks + 1, flags)
    print(f"{hardware(flags)}\n")
    print(
        f"| mask | strategy | layout | one device ÷ {flags.ranks}, ms | slowest rank, ms | fastest | efficiency "
        f"| with the host's time | sent, MB | at {flags.link:g} GB/s, ms (projected) |\n{'|---' * 10}|"
    )
    for case in flags.cases:
        ideal, ideal_clock, _ = (x / flags.ranks for x in whole[case.split(",")[0]])
        times, clocks, sent = zip(*(rank[case] for rank in ranks), strict=True)
        print(
            f"| {case.replace(',', ' | ')} | {ideal:.2f} | {max(times):.2f} | {min(times):.2f} "
            f"| {ideal / max(times):.1%} | {ideal_clock / max(clocks):.1%} "
            f"| {max(sent) / 1e6:.0f} | {max(sent) / flags.link / 1e6:.2f} |"
        )


def train_step(flags, kind, mesh, strategy="auto", rows=1, remat="none", card=contextlib.nullcontext()):  # noqa: B008
    """A function that takes one step on `--tokens` for each of `--ranks`, and returns the loss. It is compiled.

    The first step holds the lock `card`, since one GPU has no room for the steps of all processes at once.
    """
    (heads, kv_heads, size), device = flags.heads, flags.device
    dim, length = heads * size, flags.tokens * flags.ranks // rows
    shape = {"dim": dim, "heads": heads, "kv_heads": kv_heads, "head_dim": size, "mlp_dim": dim * 7 // 2}
    config = zoo.preset("1b", layers=flags.layers, vocab_size=dim // 2, **shape)  # the head takes next to no time
    model, optimizer = zoo.Model(config, strategy=strategy, precision="bfloat16"), zoo.optim.sgd(1e-9)
    state = [zoo.TrainState.create(model.init(device=device, mesh=mesh), optimizer)]
    tokens = torch.randint(config.vocab_size, (rows, length), generator=torch.Generator().manual_seed(0))
    batch = zoo.Batch.from_tokens(tokens.to(device), make_segments(kind, length).repeat(rows, 1).to(device))
    step = zoo.train_step(model, optimizer, mesh, remat=remat, donate=True, compile=flags.inductor or "trace")

    def run():
        state[0], metrics = step(state[0], batch)
        assert step.compiles == 1
        return metrics["loss"]

    with torch.no_grad():
        step._step.trace(state[0], batch).compile()
    with card:
        assert run().isfinite()
        torch.cuda.empty_cache()
    return run


def back_to_back(runs, on_gpu):
    """Each call's milliseconds on the device, where waits for the host count too, and on the host."""
    events, clock = [], []

    def mark():
        clock.append(time.perf_counter() * 1e3)
        if on_gpu:
            events.append(torch.cuda.Event(enable_timing=True))
            events[-1].record()

    mark()
    for run in runs:
        run()
        mark()
    host = [end - start for start, end in itertools.pairwise(clock)]
    if not on_gpu:
        return host, host
    events[-1].synchronize()
    return [start.elapsed_time(end) for start, end in itertools.pairwise(events)], host


def in_turns(runs, rounds):
    """For each case, in milliseconds: its step, what that takes beyond "without", the spread of that, and the host's.

    A case alternates with "without", and each of its steps is compared with the mean of its two neighbours, which ran
    at nearly the same clock rate. Causal attention is half of its step, so half as many rounds are as precise.
    """
    found = {}
    for name in (name for name in runs if name != "without"):
        start = time.perf_counter()
        on_gpu = runs[name]().is_cuda  # this step warms up, and the next ones queue behind it
        unhindered = (time.perf_counter() - start) * 1e3  # later, the host may wait for room in the device's queue
        count = max(2, rounds // 2 if name.startswith("causal") else rounds)
        times, host = back_to_back([runs["without"], *[runs[name], runs["without"]] * count], on_gpu)
        # A host that cannot keep up with a case could catch up during "without", which it cannot in training.
        launching = min(unhindered, *host[1::2])
        steps = [max(x, launching) for x in times[1::2]]
        beyond = [x - statistics.mean(pair) for x, pair in zip(steps, itertools.pairwise(times[::2]), strict=True)]
        low, median, high = statistics.quantiles(beyond, method="inclusive")
        found[name] = statistics.median(steps), median, (high - low) / 2, launching
    return found


def time_step(rank, processes, store, flags, card):
    """As `time_share`."""
    ranks = processes - 1
    link = FakeLink(rank, ranks, flags.device) if rank < ranks else None
    mesh, runs = link and link.mesh, {}
    parallel._jit.api.with_replay = lambda run, *_: run  # a graph would keep its memory, and hide the host's time
    with mock.patch.object(ShardedContext if link else layers.Context, "attend", no_attention):
        runs["without"] = train_step(flags, "causal", mesh, "all_to_all", card=card)
    for case in flags.cases if link else sorted({case.split(",")[0] for case in flags.cases}):
        kind, *strategy = case.split(",")
        runs[case] = train_step(flags, kind, mesh, *strategy, card=card)
    store.set(f"ready{rank}", "")
    store.wait([f"ready{other}" for other in range(processes)] + [f"done{rank - 1}"] * (rank > 0))
    times = in_turns(runs, flags.repeats)
    if flags.profile and rank >= ranks - 1:
        write_profiles(runs, rank, flags)
    torch.cuda.empty_cache()
    store.set(f"done{rank}", "")
    store.wait([f"done{ranks}"])
    return {name: [x / flags.layers for x in found] for name, found in times.items()}


def no_attention(_context, q, k, v, *_, **__):
    """It keeps the products that make q, k and v in the step, and adds no pass over memory of its own."""
    return torch.cat([k + v, q[..., k.shape[-2] :, :]], -2)


def step(flags):
    *ranks, whole = spawn(time_step, flags.ranks + 1, flags, mp.get_context("spawn").Lock())
    print(f"{hardware(flags)}; ms for each block: the median ± half the interquartile range\n")
    print(
        f"| mask | strategy | attention: one device ÷ {flags.ranks} | slowest rank | mean | fastest | efficiency "
        f"| whole step: one device ÷ {flags.ranks} | slowest rank | efficiency | the host's time |\n{'|---' * 11}|"
    )
    for case in flags.cases:
        ideal_step, ideal, ideal_spread, _ = (x / flags.ranks for x in whole[case.split(",")[0]])
        steps, times, spreads, host = zip(*(rank[case] for rank in ranks), strict=True)
        slowest, spread = max(zip(times, spreads, strict=True))
        print(
            f"| {case.replace(',', ' | ')} | {ideal:.2f} ± {ideal_spread:.2f} | {slowest:.2f} ± {spread:.2f} "
            f"| {statistics.mean(times):.2f} | {min(times):.2f} | {ideal / slowest:.1%} "
            f"| {ideal_step:.2f} | {max(steps):.2f} | {ideal_step / max(steps):.1%} | {max(host):.2f} |"
        )


def hardware(flags):
    return f"{torch.cuda.get_device_name() if flags.device == 'cuda' else 'CPU'}, torch {torch.__version__}"


def time_scaling(rank, ranks, store, flags):
    """(milliseconds, loss) for each mask, mesh and strategy. One process does the work of all."""
    os.environ["LOCAL_RANK"] = str(rank)
    backend = "cpu:gloo,cuda:nccl" if flags.device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    found = {}
    for kind, axis, strategy in scaling_cases(flags):
        if (key := (kind, axis, strategy if ranks > 1 else None)) not in found:
            mesh = parallel.Mesh(device=flags.device, **{axis: ranks}) if ranks > 1 else None
            run = train_step(flags, kind, mesh, strategy, flags.ranks if axis == "data" else 1, "keep_attention")
            times, _ = back_to_back([run] * (1 + 3 * flags.repeats), flags.device == "cuda")
            found[key] = statistics.median(times[1:]), run().item()
    return found


def scaling_cases(flags):
    return [("packed", "data", "auto"), *((case.split(",")[0], "seq", case.split(",")[1]) for case in flags.cases)]


def scaling(flags):
    if flags.ranks < 2 or (flags.device == "cuda" and flags.ranks > torch.cuda.device_count()):
        sys.exit(f"This needs a GPU for each of 2 or more --ranks, and there are {torch.cuda.device_count()}.")
    (one,), many = spawn(time_scaling, 1, flags), spawn(time_scaling, flags.ranks, flags)
    print(f"{flags.ranks} × {hardware(flags)}; {flags.layers} blocks, {flags.ranks * flags.tokens:,} tokens a step\n")
    print(f"| mask | mesh | strategy | one device, ms | all, ms | efficiency | losses |\n{'|---' * 7}|")
    for kind, axis, strategy in scaling_cases(flags):
        (alone, expected), (clock, loss) = one[kind, axis, None], max(rank[kind, axis, strategy] for rank in many)
        print(
            f"| {kind} | {axis}={flags.ranks} | {strategy} | {alone:.1f} | {clock:.1f} "
            f"| {alone / flags.ranks / clock:.1%} | {expected:.4f}, {loss:.4f} |"
        )


@functools.cache
def holding_kernel():
    import triton
    import triton.language as tl
    from triton.language.extra.cuda import globaltimer

    @triton.jit
    def hold(Out, microseconds):
        now = globaltimer()
        end = now + microseconds.to(tl.int64) * 1000
        while now < end:
            now = globaltimer()
        tl.store(Out + tl.program_id(0), now)

    return hold


def beside_a_stand_in(run, programs, calls=10):
    """Milliseconds a call alone, and while so many programs of 512 threads spin on a second stream, as NCCL's do."""
    side, out, times = torch.cuda.Stream(priority=-1), torch.empty(programs, dtype=torch.int64, device="cuda"), []
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for is_held in (False, False, True, False, True, False, True):
        torch.cuda.synchronize()
        if is_held:
            with torch.cuda.stream(side):
                holding_kernel()[(programs,)](out, int(4e3 * calls * times[-1]), num_warps=16)
        start.record()
        for _ in range(calls):
            run()
        end.record()
        end.synchronize()
        assert not (is_held and side.query()), "The call took four times as long, and outlasted the stand-in."
        times.append(start.elapsed_time(end) / calls)
    return statistics.median(times[1::2]), statistics.median(times[2::2])


def held_cases(flags):
    """Each forward and backward, and compiled, but for the plain product."""
    (heads, _, size), tokens, device = flags.heads, flags.tokens, flags.device
    dim, compile = heads * size, flags.inductor or "trace"

    def randn(*shape, std=0.02):
        return (torch.randn(shape, device=device) * std).bfloat16()

    def gradient(f, *args):
        run = parallel.jit(torch.func.grad(lambda xs: f(*xs).float().square().sum()), compile=compile)
        return functools.partial(run, args)

    x, wide = randn(tokens, dim, std=1), [randn(dim * 7 // 2, dim) for _ in range(3)]
    yield "a plain product", lambda: x @ wide[0].T

    def mlp(x, a, b, c):
        return (F.silu(x @ a.T) * (x @ b.T)) @ c

    # As a block, for only then are its products fused.
    yield "gated MLP", gradient(lambda *args: run_region(mlp, args, {}, "none"), x, *wide)
    targets = torch.randint(8 * dim, (tokens,), device=device)
    yield "loss head", gradient(lambda x, w: layers.Logits(x, w).total_loss(targets), x, randn(8 * dim, dim))
    for kind, length in (("causal", 2 * tokens), ("packed", 8 * tokens)):
        attend = functools.partial(layers.attention, mask=make_mask(kind, length, device))
        tensors = inputs(length, *flags.heads, torch.bfloat16, device)
        yield f"{kind} attention", functools.partial(parallel.jit(attention_step(attend), compile=compile), *tensors)


def held(flags):
    FakeLink(0, 2, flags.device)  # the products are launched otherwise among ranks
    total = torch.cuda.get_device_properties().multi_processor_count
    print(
        f"{hardware(flags)}; {flags.hold} of {total} multiprocessors held, which leaves {1 - flags.hold / total:.1%}\n"
    )
    print("| work | alone, ms | beside the stand-in, ms | speed left |\n|---|---|---|---|")
    for name, run in held_cases(flags):
        run()
        alone, beside = beside_a_stand_in(run, flags.hold)
        print(f"| {name} | {alone:.2f} | {beside:.2f} | {alone / beside:.1%} |", flush=True)


class LiveBytes(TorchDispatchMode):
    """The most bytes held at once by tensors that operators returned while it was on."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if id(storage) not in given and id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self.free, id(storage))
        self.peak = max(self.peak, self.now)
        return result

    def free(self, key):
        self.now -= self.sizes.pop(key)


def peak_of_step(_rank, _processes, _store, ranks, tokens, preset):
    """The last rank's peak over a model's forward and backward pass, without the weights."""
    link, model = FakeLink(ranks - 1, ranks, "cpu"), zoo.Model(zoo.preset(preset), strategy="ring")
    params = model.init()
    batch = zoo.Batch.from_tokens(torch.randint(256, (tokens * ranks,)), torch.arange(tokens * ranks) // 1500)
    peaks = {}
    for precision in ("float32", "bfloat16"):
        typed = model.with_options(precision=precision)
        step = parallel.jit(torch.func.grad(lambda p, m=typed: zoo.loss(m, p, batch, link.mesh)), compile="trace")
        step(params)
        with LiveBytes() as live:
            step(params)
        peaks[precision] = live.peak
    return peaks


def activations(flags):
    print("| ranks | tokens | float32, MiB | bfloat16, MiB |\n|---|---|---|---|")
    for ranks in (2, 4, 8, 16):
        (peaks,) = spawn(peak_of_step, 1, ranks, flags.tokens, flags.preset)
        print(f"| {ranks} | {ranks * flags.tokens:,} | {' | '.join(f'{x / 2**20:.1f}' for x in peaks.values())} |")


def state_bytes(rank, ranks, store):
    """Of the storage behind the parameters and AdamW's state, after a step."""
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    mesh, model, optimizer = (
        parallel.Mesh(data=ranks, device="cpu"),
        zoo.Model(zoo.preset("tiny")),
        zoo.optim.adamw(1e-3),
    )
    state = zoo.TrainState.create(model.init(mesh=mesh), optimizer, mesh=mesh)
    batch = zoo.Batch.from_tokens(torch.randint(256, (4, 64)))
    state, _ = zoo.train_step(model, optimizer, mesh, compile="trace")(state, batch)
    held = [x.to_local() if hasattr(x, "to_local") else x for x in tree_leaves((state.params, state.opt_state))]
    return sum(x.untyped_storage().nbytes() for x in held)


def state(_flags):
    (one,), most = spawn(state_bytes, 1), max(spawn(state_bytes, 4))
    print(f"One process: {one / 2**20:.2f} MiB. The fullest of 4 ranks: {most / 2**20:.2f} MiB, or {most / one:.1%}.")


def peer_attention(ranks, tokens):
    from ring_attention_pytorch import ring_flash_attn

    return functools.partial(
        ring_flash_attn,
        causal=True,
        bucket_size=min(512, tokens),
        ring_reduce_col=ranks > 1,
        striped_ring_attn=ranks > 1,
    )


def time_cpu(rank, ranks, store, flags):
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    tokens = flags.tokens // ranks
    ours = functools.partial(layers.attention, mask=layers.causal())
    if ranks > 1:
        ours = own_share(parallel.Mesh(seq=ranks, device="cpu"), layers.causal(), "ring", "zigzag", tokens)
    systems = {"funczoo": ours}
    if importlib.util.find_spec("ring_attention_pytorch"):
        systems["ring-attention-pytorch"] = peer_attention(ranks, tokens)
    *qkv, dout = inputs(tokens, *flags.heads, torch.float32, "cpu")
    qkv, times = [x.requires_grad_() for x in qkv], collections.defaultdict(list)
    for _ in range(flags.repeats):
        for name, attend in systems.items():
            dist.barrier()
            start, used = time.perf_counter(), time.process_time()
            torch.autograd.grad(attend(*qkv), qkv, dout)
            dist.barrier()
            times[name].append((time.perf_counter() - start, time.process_time() - used))
    return {name: [min(x) for x in zip(*pairs, strict=True)] for name, pairs in times.items()}


def cpu(flags):
    (one,), two = spawn(time_cpu, 1, flags), spawn(time_cpu, 2, flags)
    print("| system | 1 rank, s | 2 ranks, s | speed-up | by CPU time |\n|---|---|---|---|---|")
    for name, (clock, used) in one.items():
        clock2, used2 = (max(rank[name][i] for rank in two) for i in (0, 1))
        print(f"| {name} | {clock:.2f} | {clock2:.2f} | {clock / clock2:.2f}× | {used / used2:.2f}× |")
    if len(one) == 1:
        print("\nFor the peer's row: pip install ring-attention-pytorch")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    sub = {run: commands.add_parser(run.__name__) for run in (share, step, held, scaling, activations, state, cpu)}
    for run, command in sub.items():
        command.set_defaults(run=run)
    for run in (share, step, held, scaling, cpu):
        heads = (8, 2, 64) if run is cpu else (32, 8, 128)
        sub[run].add_argument("--heads", type=int, nargs=3, default=heads, metavar=("QUERY", "KEY", "SIZE"))
    for run in (share, step, held, scaling):
        sub[run].add_argument("--tokens", type=int, default=8192, help="of each rank")
        sub[run].add_argument("--no-inductor", dest="inductor", action="store_false")
    for run in (share, step, scaling):
        sub[run].add_argument("--ranks", type=int, default=torch.cuda.device_count() if run is scaling else 8)
        sub[run].add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    for run in (step, scaling):
        sub[run].add_argument("--cases", nargs="+", default=STEP_CASES, metavar="MASK,STRATEGY")
        sub[run].add_argument("--layers", type=int, default=2 if run is step else 8)
        sub[run].add_argument("--repeats", type=int, default=24 if run is step else 5, help="the median counts")
    sub[held].add_argument("--hold", type=int, default=16, help="multiprocessors; NCCL takes one for each channel")
    sub[held].set_defaults(device="cuda")
    sub[share].add_argument("--cases", nargs="+", default=CASES, metavar="MASK,STRATEGY,LAYOUT")
    sub[share].add_argument("--link", type=float, default=450, help="GB/s one way; NVLink 4 by default")
    for run in (share, step):
        sub[run].add_argument("--profile", metavar="FILE", help="append the last rank's slowest kernels to this file")
    sub[activations].add_argument("--tokens", type=int, default=2048, help="of each rank")
    sub[activations].add_argument("--preset", default="tiny")
    sub[cpu].add_argument("--tokens", type=int, default=8192, help="in all")
    sub[cpu].add_argument("--repeats", type=int, default=3, help="the fastest counts")
    flags = parser.parse_args()
    flags.run(flags)


if __name__ == "__main__":
    main()
