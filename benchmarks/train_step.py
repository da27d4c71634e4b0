"""Our train step beside its peers, on one device, in one run.

    python benchmarks/train_step.py [--cases short dense] [--systems funczoo compiled] [--plot FILE]
    python benchmarks/train_step.py --device cpu

A GPU trains with float32 weights and optimizer state, bfloat16 products, clipping and AdamW, and a CPU in float32. Each
system has a process of its own for each model, and on a CPU for each case. A shared CPU's speed drifts, so there the
systems take turns, one step each. The peers with "fa4" need `pip install flash-attn-4`. "fa4+tuned" is "fa4+liger" with
the loss in chunks of 8,192 tokens. In the case "hybrid" the peers need `pip install fla-core` for their delta rule, and
"+conv" takes its convolution too. In "experts" they use grouped products in bfloat16.

The cases of the whole 8B shape have bfloat16 weights. "lean" trains all of them with 8-bit moments, which "lean+host"
offloads. "lora" and "peft" train adapters of rank 16 on the blocks, and "lora+nf4" needs `pip install bitsandbytes`.

Utilisation is tokens/s × (6 × parameters + 12 × layers × heads × d × mean keys seen) ÷ 989 TFLOP/s, the dense bfloat16
peak of an H100 or H200. Recomputation does not count, nor does an embedding that is only looked up, an idle expert or a
recurrence. Frozen parameters count 4 times in place of 6.
"""

import argparse
import functools
import gc
import itertools
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch
import train_peers

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import layers
import zoo
from zoo._models.frozen import narrow_dtypes, stored_as
from zoo._pretrained import config_file

PEAK_FLOPS = 989e12
GIB = 1 << 30
WAITING = "waiting for a turn"


def published(model_type, **keys):
    return config_file._parse({"model_type": model_type, "tie_word_embeddings": False} | keys, model_type)


MODELS = {
    "SmolLM2-135M": zoo.preset("135m"),
    "Llama-3.2-1B": zoo.preset("1b"),
    "Llama-8B, 4 layers": zoo.preset("1b", dim=4096, layers=4, head_dim=128, mlp_dim=14336, tie_embeddings=False),
    "Llama-8B": zoo.preset("1b", dim=4096, layers=32, head_dim=128, mlp_dim=14336, tie_embeddings=False),
    "Qwen3-0.6B": zoo.preset(
        "1b", vocab_size=151936, dim=1024, layers=28, heads=16, head_dim=128, mlp_dim=3072, qk_norm="head",
        rope=layers.Rope(theta=1e6),
    ),
    "Qwen3.5-9B, 8 layers": published(
        "qwen3_5_text", vocab_size=248320, hidden_size=4096, intermediate_size=12288, num_hidden_layers=8,
        num_attention_heads=16, num_key_value_heads=4, head_dim=256, linear_num_key_heads=16, linear_num_value_heads=32,
    ),
    "Qwen3-30B-A3B, 3 layers": published(
        "qwen3_moe", vocab_size=151936, hidden_size=2048, num_hidden_layers=3, num_attention_heads=32,
        num_key_value_heads=4, head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
}  # fmt: skip


class Case(NamedTuple):
    model: str
    rows: int
    length: int
    packed: bool
    systems: tuple[str, ...]
    memory_limit: float | None = None  # GiB, for our choice of what to recompute
    peers_recompute: bool = False
    accumulate: int = 1
    peers_keep: int = 0  # how many of the last blocks a peer that recomputes has room to keep
    host_limit: float | None = None  # GiB

    def __str__(self):
        return f"{self.model}: {self.rows} × {self.length:,}" + ", packed" * self.packed


BEST = "funczoo", "fa4", "fa4+liger", "fa4+tuned", "compiled"
TUNED = "funczoo", "fa4+tuned"
CASES = {
    "cuda": {
        "short": Case("Llama-3.2-1B", 8, 4096, False, (*BEST, "float8", "liger", "compiled+liger", "jax"), 56),
        "dense": Case("Llama-3.2-1B", 1, 32768, False, (*BEST, "liger", "compiled+liger", "jax"), 56),
        "packed": Case("Llama-3.2-1B", 1, 32768, True, (*BEST, "compiled+liger"), 56),
        "long": Case("Llama-3.2-1B", 1, 131072, False, ("funczoo", "fa4+tuned", "compiled+liger"), 43, True),
        "longest": Case("Llama-3.2-1B", 1, 524288, True, ("funczoo",), 79),
        "8b-short": Case("Llama-8B, 4 layers", 8, 4096, False, BEST, 72),
        "8b-dense": Case("Llama-8B, 4 layers", 1, 32768, False, BEST, 72),
        "qwen-dense": Case("Qwen3-0.6B", 1, 32768, False, BEST, 72),
        "qwen-packed": Case("Qwen3-0.6B", 1, 32768, True, BEST, 72),
        "hybrid": Case(
            "Qwen3.5-9B, 8 layers", 1, 32768, False, (*TUNED, "fa4+tuned+conv", "sdpa+tuned"), 76, True, peers_keep=4
        ),
        "experts": Case("Qwen3-30B-A3B, 3 layers", 4, 4096, False, (*TUNED, "sdpa+tuned"), 72),
        "8b-all": Case("Llama-8B", 8, 4096, False, ("lean",), 75, accumulate=4),
        "8b-all-long": Case("Llama-8B", 1, 262144, True, ("lean+host",), 72, host_limit=95),
        "8b-lora": Case("Llama-8B", 1, 4096, False, ("lora", "peft"), 72),
        "8b-lora-dense": Case("Llama-8B", 1, 32768, False, ("lora", "peft"), 72, True, peers_keep=10),
        "8b-lora-longest": Case("Llama-8B", 1, 524288, True, ("lora",), 72, host_limit=95),
        "million": Case("Llama-3.2-1B", 1, 1048576, True, ("lean",), 64),
        "8b-nf4": Case("Llama-8B", 1, 32768, False, ("lora+nf4",), 21),
    },
    "cpu": {
        "dense": Case("SmolLM2-135M", 1, 2048, False, ("funczoo", "eager", "compiled")),
        "packed": Case("SmolLM2-135M", 1, 2048, True, ("funczoo", "eager", "compiled")),
    },
}


def make_batch(case, vocab):
    """Packed documents have log-normal lengths, with a median of about 1,500 tokens; in a short row, of 200."""
    tokens = torch.randint(vocab, (case.rows, case.length), generator=torch.Generator().manual_seed(0))
    rng, sizes = random.Random(0), []
    while case.packed and sum(sizes) < case.length:
        size = int(rng.lognormvariate(7.3 if case.length > 2048 else 5.3, 1.2))
        sizes.append(min(case.length - sum(sizes), max(16, size)))
    return zoo.Batch.from_tokens(tokens, torch.repeat_interleave(torch.tensor(sizes))[None] if case.packed else None)


def funczoo(config, device, precision=None):
    model = zoo.Model(config)
    optimizer = zoo.optim.chain(zoo.optim.clip_by_global_norm(1.0), zoo.optim.adamw(train_peers.LR))
    return stepping(model, optimizer, zoo.TrainState.create(model.init(device=device), optimizer), precision)


def drawn_on(device, model, frozen_dtype="bfloat16"):
    """`init` draws on the host, which takes long for 8B."""
    dtypes = narrow_dtypes(model._module, model.shapes, frozen_dtype)
    return {
        name: stored_as(torch.randn(shape, device=device).mul_(model.config.init_std), dtypes[name])
        if name in dtypes
        else torch.ones(shape, device=device)
        for name, shape in model.shapes.items()
    }


def lean(config, device, offload=False):
    model, adamw = zoo.Model(config), zoo.optim.adamw(train_peers.LR, moment_dtype=torch.int8, offload=offload)
    optimizer = zoo.optim.chain(zoo.optim.clip_by_global_norm(1.0), adamw)
    return stepping(model, optimizer, zoo.TrainState.create(drawn_on(device, model), optimizer))


def lora(config, device, frozen_dtype="bfloat16"):
    base = zoo.Model(config)
    model, params = zoo.lora.add(base, drawn_on(device, base, frozen_dtype), rank=train_peers.RANK)
    optimizer = zoo.optim.chain(zoo.optim.clip_by_global_norm(1.0), zoo.optim.adamw(train_peers.LR))
    return stepping(model, optimizer, zoo.TrainState.create(params, optimizer, freeze=["*", "!*.lora_?"]))


def stepping(model, optimizer, state, precision=None):
    @functools.cache
    def step(case):
        limits = {"memory_limit": case.memory_limit, "host_memory_limit": case.host_limit}
        options = {"precision": precision, "accumulate": case.accumulate}
        return zoo.train_step(model, optimizer, remat="auto", donate=True, **limits, **options)

    def run(batch, case):
        nonlocal state
        state, metrics = step(case)(state, batch)
        run.remat = step(case)._step.latest
        return metrics["loss"]

    return run


OURS = {"funczoo": funczoo, "float8": functools.partial(funczoo, precision="float8")}
OURS |= {"lean": lean, "lean+host": functools.partial(lean, offload=True)}
OURS |= {"lora": lora, "lora+nf4": functools.partial(lora, frozen_dtype="nf4")}
TUNED_HEAD = functools.partial(train_peers.liger_head, chunk=8192)
SYSTEMS = OURS | {
    "eager": functools.partial(train_peers.transformers, compiled=False),
    "compiled": functools.partial(train_peers.transformers, compiled=True),
    "liger": functools.partial(train_peers.transformers, compiled=False, liger=True),
    "compiled+liger": functools.partial(train_peers.transformers, compiled=True, liger=True),
    "fa4": functools.partial(train_peers.flash, head=train_peers.compiled_head),
    "fa4+liger": functools.partial(train_peers.flash, head=train_peers.liger_head),
    "fa4+tuned": functools.partial(train_peers.flash, head=TUNED_HEAD),
    "fa4+tuned+conv": functools.partial(train_peers.flash, head=TUNED_HEAD, fla_conv=True),
    "sdpa+tuned": functools.partial(train_peers.sdpa, head=TUNED_HEAD),
    "peft": functools.partial(train_peers.flash, head=TUNED_HEAD, lora=True),
    "jax": train_peers.jax,
}


def seconds_each(run, batch, case, steps):
    """Steps follow each other as in training, and only the last is awaited. Also gives its loss."""
    start = time.perf_counter()
    loss = float([run(batch, case) for _ in range(steps)][-1])
    if batch.tokens.is_cuda:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps, loss


def seconds_in_turn(run, batch, case, steps):
    """The same, but the parent process says when each step may begin."""
    timed = []
    for _ in range(steps):
        print(WAITING, flush=True)
        input()
        timed.append(seconds_each(run, batch, case, 1))
    return statistics.mean(seconds for seconds, _ in timed), timed[-1][1]


def peak_on_gpu():
    """A replayed CUDA graph allocates nothing, so the memory that it keeps is added."""
    torch.cuda.empty_cache()
    kept = [x["total_size"] - x["allocated_size"] for x in torch.cuda.memory_snapshot() if any(x["segment_pool_id"])]
    return torch.cuda.max_memory_allocated() + sum(kept)


def time_case(run, batch, case, flags):
    """A long row is timed once. Others are timed 5 times, or on a GPU 30 if a step takes under a second."""
    first, _ = seconds_each(run, batch, case, 1)
    gc.collect()  # or what compiling left would be collected in a timed step
    if batch.tokens.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    short = case.length <= 32768
    quick = short and flags.device == "cuda" and seconds_each(run, batch, case, 2)[0] < 1  # which also warms the card
    timer = seconds_in_turn if flags.in_turn else seconds_each
    seconds, loss = timer(run, batch, case, flags.repeats or (30 if quick else 5 if short else 1))
    if flags.device == "cpu":
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    else:
        memory = getattr(run, "peak_bytes", peak_on_gpu)()
    result = {"rate": batch.tokens.numel() / seconds, "first": first, "memory": memory / GIB, "loss": loss}
    return result | {"remat": getattr(run, "remat", "full" if case.peers_recompute else "none")}


def active_parameters(config):
    """Those that each token is multiplied by."""
    shapes = zoo.Model(config).shapes.values()
    routed = sum(shape.numel() for shape in shapes if len(shape) == 3 and shape[0] == config.experts)
    idle = routed - routed * config.active_experts // config.experts if routed else 0
    return sum(shape.numel() for shape in shapes) - idle - (not config.tie_embeddings) * config.vocab_size * config.dim


def measure(flags):
    """One system's cases, as JSON lines. They have one model."""
    config = MODELS[CASES[flags.device][flags.cases[0]].model]
    size = active_parameters(config)
    attending = sum(config.mixers[n % len(config.mixers)] == "attention" for n in range(config.layers))
    run = SYSTEMS[flags.only](config, flags.device)
    for name in flags.cases:
        case = CASES[flags.device][name]
        batch = make_batch(case, config.vocab_size)
        keys = batch.positions.double().mean().item() + 1
        flops = (
            4 if flags.only.startswith(("lora", "peft")) else 6
        ) * size + 12 * attending * config.heads * config.head_dim * keys
        batch = batch if flags.only == "jax" else batch.to(flags.device)
        result = time_case(run, batch, case, flags)
        print(json.dumps({"case": name, "utilisation": result["rate"] * flops / PEAK_FLOPS} | result), flush=True)
        if flags.profile and flags.only != "jax":
            with torch.profiler.profile() as profiler:
                run(batch, case)
            order = "self_cuda_time_total" if flags.device == "cuda" else "self_cpu_time_total"
            with open(flags.profile, "a") as file:
                print(flags.only, case, profiler.key_averages().table(sort_by=order, row_limit=45), sep="\n", file=file)
        torch.cuda.empty_cache()


def in_own_process(system, cases, results, *extra):
    """Add to `results`, and yield whenever the process waits for its turn. Results before a failure are kept."""
    # The compiled peer nearly fills an 80 GB card, and runs out of memory there if its cache fragments.
    env = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95"}
    command = [sys.executable, *sys.argv, "--only", system, *extra, "--cases", *cases]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, text=True) as process:
        for line in process.stdout:
            if line.startswith(WAITING):
                yield
                print(file=process.stdin, flush=True)
            elif line.startswith("{"):
                print(system, result := json.loads(line), file=sys.stderr, flush=True)
                results[result["case"], system] = result


def measure_all(wanted, device):
    """The results of these (case, system) pairs."""
    results = {}
    if device == "cuda":
        together = {}
        for name, system in wanted:
            together.setdefault((CASES[device][name].model, system), []).append(name)
        for (_, system), names in together.items():
            list(in_own_process(system, names, results))
    else:
        for name in dict.fromkeys(name for name, _ in wanted):
            turns = [in_own_process(system, [name], results, "--in-turn") for other, system in wanted if other == name]
            list(itertools.zip_longest(*turns))
    return results


def table(results, wanted, flags):
    print("| case | system | tokens/s | ÷ fastest peer | utilisation | peak GiB | first step, s | remat |")
    print("|---" * 8 + "|")
    for name, system in wanted:
        start = f"| {CASES[flags.device][name]} | {system} |"
        if (result := results.get((name, system))) is None:
            print(start, "failed |")
            continue
        peers = [other["rate"] for (case, peer), other in results.items() if case == name and peer not in OURS]
        ratio = f"{result['rate'] / max(peers):.2f}" if peers else ""
        used = f"{result['utilisation']:.1%}" if flags.device == "cuda" else ""
        rest = f"{result['memory']:.1f} | {result['first']:.0f} | {result['remat']}"
        print(start, f"{result['rate']:,.0f} | {ratio} | {used} | {rest} |")


def plot(results, title, flags):
    from matplotlib.figure import Figure

    cases = list(dict.fromkeys(case for case, _ in results))
    figure = Figure((7, 0.6 + 1.4 * len(cases)), layout="constrained")
    for name, axes in zip(cases, figure.subplots(len(cases), squeeze=False)[:, 0], strict=True):
        rates = {system: result["rate"] for (case, system), result in results.items() if case == name}
        bars = axes.barh(list(rates), list(rates.values()), color=["C0" if x in OURS else "0.7" for x in rates])
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=str(CASES[flags.device][name]), xlim=(0, 1.15 * max(rates.values())), xticks=[])
        axes.invert_yaxis()
    figure.suptitle(f"Tokens/s: {title}")
    figure.savefig(flags.plot)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=CASES, default="cuda")
    parser.add_argument("--cases", nargs="+", choices=CASES["cuda"])
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--only", choices=SYSTEMS, help="measure one system in this process, and print JSON lines")
    parser.add_argument("--in-turn", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--repeats", type=int, help="timed steps, in place of the usual number; the mean counts")
    parser.add_argument("--profile", metavar="FILE", help="append each case's slowest kernels to this file")
    parser.add_argument("--plot", metavar="FILE", help="also draw the table")
    flags = parser.parse_args()
    cases = CASES[flags.device]
    flags.cases = flags.cases or list(cases)
    if unknown := set(flags.cases) - set(cases):
        parser.error(f"a CPU has no case {unknown.pop()}")
    if flags.only:
        if len({cases[name].model for name in flags.cases}) > 1:
            parser.error("--only needs --cases of one model")
        return measure(flags)
    wanted = [(name, system) for name in flags.cases for system in cases[name].systems if system in flags.systems]
    results = measure_all(wanted, flags.device)
    where = torch.cuda.get_device_name() if flags.device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(title := f"{where}, torch {torch.__version__}", end="\n\n")
    table(results, wanted, flags)
    if flags.plot and results:
        plot(results, title, flags)


if __name__ == "__main__":
    main()
