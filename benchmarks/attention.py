"""Time `layers.attention`, forward and backward, beside cuDNN, FlashAttention-2, FlexAttention and the CPU's SDPA.

    python benchmarks/attention.py [--lengths 4096 32768] [--masks window] [--flex-tuning FILE]

Without a GPU only the CPU's table is printed. Each GPU case has a process of its own: they all compile at once, and
then take turns to measure.
"""

import argparse
import functools
import itertools
import json
import math
import multiprocessing
import random
import re
import statistics
import sys
import time
import timeit
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import layers
import parallel

HEADS, KEY_HEADS, WINDOW = 32, 8, 1024
TARGETS = {  # our speed over the fastest peer's, by head size
    "causal": {64: 0.97, 128: 0.97},
    "documents": {64: 1.3, 128: 1.15},
    "window": {64: 1.3, 128: 1.15},
    "mask_mod": {64: 0.9, 128: 0.9},
}
# FlexAttention tunes on blocks that are all kept, whatever the mask, so one length serves and a long one takes minutes.
FLEX_TUNING_LENGTH = 8192

FORK = multiprocessing.get_context("fork")
GPU = FORK.Lock()  # held while anything is timed

Step = Callable[[], Any]


class Case(NamedTuple):
    mask: str
    size: int
    length: int


def document_lengths(total: int) -> list[int]:
    """Log-normal with a median of 1,480 tokens."""
    generator, lengths = random.Random(0), list[int]()
    while (left := total - sum(lengths)) > 0:
        lengths.append(min(left, max(16, int(generator.lognormvariate(7.3, 1.2)))))
    return lengths


def token_ids(case: Case) -> Tensor:
    """Each token's document. For `mask_mod`, its thread: threads have 8 turns of 300 tokens on average, shuffled."""
    if case.mask == "mask_mod":
        turns = torch.randint(case.length // 2400 + 1, (case.length // 300 + 1,))
        return turns.repeat_interleave(300)[: case.length].int().cuda()
    return torch.repeat_interleave(torch.tensor(document_lengths(case.length))).int().cuda()


def mask_mod(name: str, ids: Tensor) -> Callable[..., Tensor]:
    return {
        "causal": lambda b, h, q, k: q >= k,
        "documents": lambda b, h, q, k: (q >= k) & (ids[q] == ids[k]),
        "window": lambda b, h, q, k: (q >= k) & (q - k < WINDOW),
        "mask_mod": lambda b, h, q, k: (q >= k) & ((q - k < 256) | (k < 64) | (ids[q] == ids[k])),
    }[name]


def our_step(name: str, ids: Tensor, q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
    mask = {
        "causal": layers.causal,
        "documents": lambda: layers.causal() & layers.documents(ids),
        "window": lambda: layers.sliding_window(WINDOW),
        "mask_mod": lambda: layers.mask_from_fn(mask_mod(name, ids)),
    }[name]()
    out, pull_back = torch.func.vjp(lambda *qkv: layers.attention(*qkv, mask), q, k, v)
    return out, *pull_back(dout)


def peer_step(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> Step:
    """`attend` takes and gives [B, heads, T, d]."""
    leaves = [x.transpose(1, 2).detach().requires_grad_() for x in (q, k, v)]
    dout = dout.transpose(1, 2)

    def step() -> tuple[Tensor, ...]:
        out = attend(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, dout)

    return step


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def flash(case: Case) -> Callable[..., Tensor]:
    """torch's copy of FlashAttention-2. It is given the documents' bounds, which a data loader knows."""
    lengths = document_lengths(case.length) if case.mask == "documents" else [case.length]
    bounds, longest = torch.tensor([0, *itertools.accumulate(lengths)]).int().cuda(), max(lengths)
    operator = torch.ops.aten._flash_attention_forward

    def packed(*qkv: Tensor) -> Tensor:
        flat = (x.squeeze(0).transpose(0, 1) for x in qkv)
        return operator(*flat, bounds, bounds, longest, longest, 0.0, True, False)[0].transpose(0, 1).unsqueeze(0)

    def windowed(*qkv: Tensor) -> Tensor:
        arguments = *(x.transpose(1, 2) for x in qkv), None, None, longest, longest, 0.0, True, False
        return operator(*arguments, window_size_left=WINDOW - 1, window_size_right=0)[0].transpose(1, 2)

    causal = functools.partial(sdpa, SDPBackend.FLASH_ATTENTION)
    return {"causal": causal, "documents": packed, "window": windowed}[case.mask]


def flex(case: Case, ids: Tensor, options: dict[str, int] | None) -> dict[str, Callable[..., Tensor]]:
    """With these tile sizes, or if None, autotuning."""
    mode = "max-autotune-no-cudagraphs" if options is None else None
    attend = torch.compile(flex_attention, dynamic=False, mode=mode)
    arguments = mask_mod(case.mask, ids), None, None, case.length, case.length
    build = functools.partial(torch.compile(create_block_mask, dynamic=False), *arguments)
    ready = build()
    return {
        "flex": lambda *qkv: attend(*qkv, block_mask=build(), enable_gqa=True, kernel_options=options),
        "flex, mask ready": lambda *qkv: attend(*qkv, block_mask=ready, enable_gqa=True, kernel_options=options),
    }


def operands(length: int, size: int, dtype: torch.dtype, device: str = "cuda") -> list[Tensor]:
    """q, k, v and the output's cotangent."""
    return [torch.randn(1, length, h, size, dtype=dtype, device=device) for h in (HEADS, KEY_HEADS, KEY_HEADS, HEADS)]


def tune_flex(case: Case) -> dict[str, int]:
    """Run FlexAttention's own autotuner, and return its choices as `kernel_options`."""
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    time_choices, options = AlgorithmSelectorCache.benchmark_choices, {}

    def time_alone_and_note(*args: Any, **kwargs: Any) -> Any:
        with GPU:
            timings = time_choices(*args, **kwargs)
        best = min(timings, key=timings.__getitem__).description
        prefix = "bwd_" if "BLOCK_M1" in best else "fwd_"
        for name, value in re.findall(r"\b(BLOCK_[MN][12]?|num_stages|num_warps)=(\d+)", best):
            options[prefix + name] = int(value)
        return timings

    AlgorithmSelectorCache.benchmark_choices = staticmethod(time_alone_and_note)
    with torch._inductor.utils.fresh_cache():  # a cached choice would not be timed, and so not noted
        step = peer_step(flex(case, token_ids(case), None)["flex"], *operands(case.length, case.size, torch.bfloat16))
        step()
    assert {"fwd_BLOCK_M", "bwd_BLOCK_M1"} <= options.keys(), options
    return options


def milliseconds(steps: dict[str, Step]) -> dict[str, float]:
    """Medians of three rounds in which all take turns, so that none has the GPU at its coolest.

    A round is one call at first, and then 60 ms of calls back to back. The clock is the host's, so overhead counts.
    """
    rounds: dict[str, list[float]] = {name: [] for name in steps}
    for _, (name, step) in itertools.product(range(3), steps.items()):
        calls = math.ceil(60 / rounds[name][-1]) if rounds[name] else 1
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
        rounds[name].append((time.perf_counter() - start) * 1e3 / calls)
    return {name: statistics.median(times) for name, times in rounds.items()}


def as_graph(step: Step) -> Step:
    """The same kernels in one launch, which leaves out the host's time."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def error(got: Tensor, want: Tensor) -> float:
    return ((got.to(want.dtype) - want).norm() / want.norm()).item()


def measure(case: Case, flex_options: dict[str, int] | None, launch: str, compiled: Any) -> dict[str, float]:
    try:
        torch.manual_seed(0)
        ids, tensors = token_ids(case), operands(case.length, case.size, torch.bfloat16)
        mode = launch if launch == "reduce-overhead" else None
        ours = torch.compile(our_step, fullgraph=True, dynamic=False, mode=mode)
        ours = parallel.jit(our_step) if launch == "jit" else ours
        steps: dict[str, Step] = {"ours": functools.partial(ours, case.mask, ids, *tensors)}
        if case.mask != "causal":
            steps |= {name: peer_step(attend, *tensors) for name, attend in flex(case, ids, flex_options).items()}
        for step in steps.values():
            step()
            torch.cuda.empty_cache()
        torch.cuda.synchronize()
    finally:
        compiled.wait()

    with GPU:
        if case.mask == "causal":
            steps["cuDNN"] = peer_step(functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION), *tensors)
        if case.mask != "mask_mod":
            steps["FA2"] = peer_step(flash(case), *tensors)
        results = steps["ours"]()
        for name in steps.keys() - {"ours"}:
            worst = max(error(a.transpose(1, 2), b) for a, b in zip(steps[name](), results, strict=True))
            assert worst < 1e-2, f"{name} and ours differ by {worst} on {case}"
        del results
        times = milliseconds({name: as_graph(step) for name, step in steps.items()} if launch == "graphs" else steps)
        print(case, {name: round(ms, 3) for name, ms in times.items()}, file=sys.stderr, flush=True)
        torch.cuda.empty_cache()
    return times


def measure_and_stay(case: Case, flex_options: dict[str, int] | None, launch: str, everyone: Any) -> dict[str, float]:
    """A process that ends holds up the driver, and so the others' launches."""
    try:
        return measure(case, flex_options, launch, everyone)
    finally:
        everyone.wait()


def errors_against_float64(name: str, size: int, dtype: torch.dtype) -> tuple[float, float]:
    """(ours, SDPA's) for whichever of the output and the three gradients has the worst ratio."""
    case = Case(name, size, 2048)
    ids, tensors = token_ids(case), operands(case.length, size, dtype)
    at = torch.arange(case.length, device="cuda")
    masking = {"is_causal": True} if name == "causal" else {"attn_mask": mask_mod(name, ids)(0, 0, at[:, None], at)}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x.repeat_interleave(HEADS // KEY_HEADS, 1) for x in (k, v))  # or SDPA may fall back to plain float32
        return F.scaled_dot_product_attention(q, k, v, **masking)

    exact, theirs = peer_step(attend, *(x.double() for x in tensors))(), peer_step(attend, *tensors)()
    ours = (x.transpose(1, 2) for x in our_step(name, ids, *tensors))
    pairs = [(error(a, want), error(b, want)) for a, b, want in zip(ours, theirs, exact, strict=True)]
    return max(pairs, key=lambda pair: pair[0] / pair[1])


def in_processes(function: Callable[..., Any], jobs: list[tuple[Any, ...]]) -> Iterator[Any]:
    """All at once, each in a new process. One that fails prints its traceback and gives None."""
    pools = [ProcessPoolExecutor(1, FORK) for _ in jobs]
    futures = [pool.submit(function, *job) for pool, job in zip(pools, jobs, strict=True)]
    for pool in pools:
        pool.shutdown()
    for future in futures:
        if failure := future.exception():
            traceback.print_exception(failure)
        yield None if failure else future.result()


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*names: str) -> None:
    print()
    row(*names)
    print("|---" * len(names) + "|")


def verdict(met: bool) -> str:
    return "" if met else " **missed**"


def flex_tunings(cases: list[Case], file: Path | None) -> dict[str, dict[str, int]]:
    tunings = json.loads(file.read_text()) if file and file.exists() else {}
    wanted = {f"{c.mask} {c.size}": c._replace(length=FLEX_TUNING_LENGTH) for c in cases if c.mask != "causal"}
    missing = {key: (case,) for key, case in wanted.items() if key not in tunings}
    tunings |= zip(missing, in_processes(tune_flex, list(missing.values())), strict=True)
    if None in tunings.values():
        sys.exit("FlexAttention could not be tuned.")
    if file and missing:
        file.write_text(json.dumps(tunings, indent=1))
    return tunings


def speed_table(cases: list[Case], tuning_file: Path | None, launch: str) -> None:
    tunings = flex_tunings(cases, tuning_file)
    torch._inductor.config.compile_threads = 1  # the cases already fill the cores
    with FORK.Manager() as manager:
        compiled = manager.Barrier(len(cases))
        jobs = [(case, tunings.get(f"{case.mask} {case.size}"), launch, compiled) for case in cases]
        results = list(in_processes(measure_and_stay, jobs))
    columns = ["ours", "cuDNN", "FA2", "flex", "flex, mask ready"]
    header("mask", "d", "tokens", *columns, "speed-up", "target")
    for case, times in zip(cases, results, strict=True):
        if times is None:
            row(case.mask, case.size, f"{case.length:,}", "**failed**")
            continue
        ratio = min(times.get(name, torch.inf) for name in ("cuDNN", "FA2", "flex")) / times["ours"]
        target = TARGETS[case.mask][case.size]
        cells = (f"{times[name]:.2f}" if name in times else "" for name in columns)
        row(case.mask, case.size, f"{case.length:,}", *cells, f"{ratio:.2f}", f"{target}{verdict(ratio >= target)}")


def error_table() -> None:
    jobs = list(itertools.product(("causal", "documents"), (64, 128), (torch.bfloat16, torch.float16, torch.float32)))
    header("mask", "d", "dtype", "our error", "SDPA's", "ratio", "at most")
    for (name, size, dtype), (ours, theirs) in zip(jobs, in_processes(errors_against_float64, jobs), strict=True):
        cells = f"{ours:.1e}", f"{theirs:.1e}", f"{ours / theirs:.2f}", f"2{verdict(ours <= 2 * theirs)}"
        row(name, size, str(dtype).removeprefix("torch."), *cells)


def cpu_table() -> None:
    """8,192 tokens in 16 documents of unequal lengths, float32, d = 64."""
    at = torch.arange(8192)
    ids = torch.bucketize(at, torch.tensor(sorted(random.Random(0).sample(range(1, 8192), 15))), right=True)
    tensors = operands(8192, 64, torch.float32, "cpu")

    def dense(*qkv: Tensor) -> Tensor:
        mask = mask_mod("documents", ids)(0, 0, at[:, None], at)
        return F.scaled_dot_product_attention(*qkv, attn_mask=mask, enable_gqa=True)

    def fastest(step: Step) -> float:
        return min(timeit.repeat(step, number=1, repeat=2)) * 1e3

    ours, theirs = fastest(lambda: our_step("documents", ids, *tensors)), fastest(peer_step(dense, *tensors))
    header("CPU threads", "ours", "SDPA, dense mask", "speed-up", "target")
    row(
        torch.get_num_threads(),
        f"{ours:.0f}",
        f"{theirs:.0f}",
        f"{theirs / ours:.1f}",
        f"4{verdict(theirs >= 4 * ours)}",
    )


def gpu_name() -> str | None:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tables", nargs="+", choices=["speed", "error", "cpu"], default=["speed", "error", "cpu"])
    parser.add_argument("--masks", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--sizes", nargs="+", type=int, choices=[64, 128], default=[64, 128])
    parser.add_argument("--lengths", nargs="+", type=int, default=[4096, 32768, 131072])
    parser.add_argument("--flex-tuning", type=Path, help="a JSON file that keeps FlexAttention's tuning between runs")
    parser.add_argument(
        "--launch",
        choices=["compile", "reduce-overhead", "jit", "graphs"],
        default="compile",
        help="ours under torch.compile, its CUDA-graph mode or parallel.jit; or every system replayed as a CUDA graph",
    )
    flags = parser.parse_args()

    (gpu,) = in_processes(gpu_name, [()])  # a process that has touched CUDA cannot fork
    print(f"torch {torch.__version__}, {gpu or 'no GPU'}. Times are in ms, for forward and backward.")
    if gpu and "speed" in flags.tables:
        cases = [Case(*each) for each in itertools.product(flags.masks, flags.sizes, flags.lengths)]
        speed_table(cases, flags.flex_tuning, flags.launch)
    if gpu and "error" in flags.tables:
        error_table()
    if "cpu" in flags.tables:
        cpu_table()


if __name__ == "__main__":
    main()
