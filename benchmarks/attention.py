"""Time `layers.attention`, forward and backward, beside FlashAttention-4 and -2, cuDNN, FlexAttention and SDPA.

    python benchmarks/attention.py [--cases causal/128 window/64] [--lengths 32768] [--peers FA4 cuDNN]

A case is a mask or a change to the scores, and the size of a head. FlashAttention-4 is `pip install flash-attn-4`.
Without a GPU only the CPU's table is printed. Each GPU case has a process of its own: those of one length all compile
at once, and then take turns to measure.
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

WINDOW, SOFTCAP = 1024, 50.0
# The size of a head of keys: (query heads, key heads, the size of a head of values)
SHAPES = {64: (32, 8, 64), 128: (32, 8, 128), 192: (16, 16, 128), 256: (16, 4, 256), 512: (8, 2, 512)}
TARGETS = {  # our speed over the fastest peer's, by head size
    "causal": {64: 1.05, 128: 1.0, 192: 1.0, 256: 1.0, 512: 1.3},
    "documents": {64: 1.1, 128: 1.0, 192: 1.0, 256: 1.0},
    "window": {64: 1.0, 128: 1.0, 256: 1.0},
    "sinks": {64: 1.0},  # causal, as is the next
    "softcap": {128: 1.0, 256: 1.0},
    "mask_mod": {64: 0.9, 128: 0.9},
}
PEERS = "FA4", "cuDNN", "FA2", "SDPA", "flex"
# FlexAttention tunes on blocks that are all kept, whatever the mask, so one length serves and a long one takes minutes.
FLEX_TUNING_LENGTH = 8192
# Its autotuner is not used for heads of 512. For each pass, these were the fastest of four tilings on an H200.
WIDE_FLEX = {f"bwd_BLOCK_{side}": 32 for side in ("M1", "N1", "M2", "N2")} | {"fwd_BLOCK_M": 64, "fwd_BLOCK_N": 32}
WIDE_FLEX |= {"fwd_num_warps": 8, "bwd_num_warps": 4, "fwd_num_stages": 2, "bwd_num_stages": 2}
TOKENS_AT_ONCE = 6 << 17  # of the cases that share the GPU's memory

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


def sinks_for(q: Tensor) -> Tensor:
    return torch.linspace(0, 4, q.shape[-2], device=q.device).to(q.dtype)


def our_step(name: str, ids: Tensor, q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
    mask = {
        "documents": lambda: layers.causal() & layers.documents(ids),
        "window": lambda: layers.sliding_window(WINDOW),
        "mask_mod": lambda: layers.mask_from_fn(mask_mod(name, ids)),
    }.get(name, layers.causal)()

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        return layers.attention(q, k, v, mask, sinks=sinks, softcap=SOFTCAP if name == "softcap" else None)

    out, pull_back = torch.func.vjp(attend, q, k, v, *([sinks_for(q)] if name == "sinks" else []))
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


def efficient(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The one fused kernel of SDPA that takes heads of 512. It needs a key head for each head."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return sdpa(SDPBackend.EFFICIENT_ATTENTION, q, k, v)


def bounds_of(case: Case) -> tuple[Tensor, int]:
    """Where documents start, and the longest. FlashAttention is given these, which a data loader knows."""
    lengths = document_lengths(case.length) if case.mask == "documents" else [case.length]
    return torch.tensor([0, *itertools.accumulate(lengths)]).int().cuda(), max(lengths)


def flash_4(case: Case, q: Tensor) -> Callable[..., Tensor]:
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    bounds, longest = bounds_of(case)
    sizes = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": longest, "max_seqlen_k": longest}
    options = {
        "window": {"window_size": (WINDOW - 1, 0)},
        "sinks": {"learnable_sink": sinks_for(q).requires_grad_()},
        "softcap": {"softcap": SOFTCAP},
    }.get(case.mask, {})

    def packed(*qkv: Tensor) -> Tensor:
        flat = (x.squeeze(0).transpose(0, 1) for x in qkv)
        return flash_attn_varlen_func(*flat, causal=True, **sizes)[0].transpose(0, 1).unsqueeze(0)

    def whole(*qkv: Tensor) -> Tensor:
        return flash_attn_func(*(x.transpose(1, 2) for x in qkv), causal=True, **options)[0].transpose(1, 2)

    return packed if case.mask == "documents" else whole


def flash_2(case: Case) -> Callable[..., Tensor]:
    """torch's copy."""
    (bounds, longest), operator = bounds_of(case), torch.ops.aten._flash_attention_forward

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
    heads, key_heads, value_size = SHAPES[size]
    shapes = (heads, size), (key_heads, size), (key_heads, value_size), (heads, value_size)
    return [torch.randn(1, length, *shape, dtype=dtype, device=device) for shape in shapes]


def peers_for(case: Case, wanted: list[str]) -> list[str]:
    """Those that offer the case."""
    offered = {
        "FA4": case.mask != "mask_mod" and case.size <= 256,
        "cuDNN": case.mask == "causal" and case.size <= 128,
        "FA2": case.mask in ("causal", "documents", "window") and case.size in (64, 128, 256),
        "SDPA": case.mask == "causal" and case.size == 512,
        "flex": (case.mask in ("documents", "window", "mask_mod") and case.size <= 128) or case.size == 512,
    }
    return [name for name in wanted if offered[name]]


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


def milliseconds(steps: dict[str, Step], least: int) -> dict[str, float]:
    """Means over rounds in which all take turns, each round in the opposite order to the one before.

    The card's clock swings as it meets its power limit, so none may always come first, and the first round only warms
    it. Each system then makes at least `least` calls, in turns of at least 60 ms, or one call if that takes a second.
    The clock is the host's, so overhead counts.
    """

    def timed(step: Step, calls: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / calls

    once = {name: timed(step, 1) for name, step in steps.items()}
    rounds: dict[str, list[float]] = {name: [] for name in steps}
    count = min(least, 6)
    for number in range(-1 if max(once.values()) < 200 else 0, count):
        for name in list(steps)[:: -1 if number % 2 else 1]:
            calls = 1 if once[name] > 1000 else math.ceil(max(least / count, 60 / once[name]))
            rounds[name].append(timed(steps[name], calls))
    return {name: statistics.mean(times[-count:]) for name, times in rounds.items()}


def as_graph(step: Step) -> Step:
    """The same kernels in one launch, which leaves out the host's time."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def error(got: Tensor, want: Tensor) -> float:
    return ((got.to(want.dtype) - want).norm() / want.norm()).item()


def measure(case: Case, flex_options: dict[str, int] | None, flags: Any, compiled: Any) -> dict[str, float]:
    try:
        torch.manual_seed(0)
        ids, tensors = token_ids(case), operands(case.length, case.size, torch.bfloat16)
        mode, peers = flags.launch if flags.launch == "reduce-overhead" else None, peers_for(case, flags.peers)
        ours = torch.compile(our_step, fullgraph=True, dynamic=False, mode=mode)
        ours = parallel.jit(our_step) if flags.launch == "jit" else ours
        steps: dict[str, Step] = {"ours": functools.partial(ours, case.mask, ids, *tensors)}
        if "FA4" in peers:
            steps["FA4"] = peer_step(flash_4(case, tensors[0]), *tensors)
        if "flex" in peers:
            steps |= {name: peer_step(attend, *tensors) for name, attend in flex(case, ids, flex_options).items()}
        for step in steps.values():
            step()
            torch.cuda.empty_cache()
        torch.cuda.synchronize()
    finally:
        compiled.wait()

    with GPU:
        ready_made = {
            "cuDNN": lambda: functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION),
            "FA2": lambda: flash_2(case),
            "SDPA": lambda: efficient,
        }
        steps |= {name: peer_step(make(), *tensors) for name, make in ready_made.items() if name in peers}
        results = steps["ours"]()[:4]
        for name in steps.keys() - {"ours"}:
            worst = max(error(a.transpose(1, 2), b) for a, b in zip(steps[name](), results, strict=True))
            assert worst < 1e-2, f"{name} and ours differ by {worst} on {case}"
        del results
        steps = {name: as_graph(step) for name, step in steps.items()} if flags.launch == "graphs" else steps
        times = milliseconds(steps, flags.calls)
        print(case, {name: round(ms, 3) for name, ms in times.items()}, file=sys.stderr, flush=True)
        torch.cuda.empty_cache()
    return times


def measure_and_stay(case: Case, flex_options: dict[str, int] | None, flags: Any, everyone: Any) -> dict[str, float]:
    """A process that ends holds up the driver, and so the others' launches."""
    try:
        return measure(case, flex_options, flags, everyone)
    finally:
        everyone.wait()


def errors_against_float64(name: str, size: int, dtype: torch.dtype) -> tuple[float, float]:
    """(ours, SDPA's) for whichever of the output and the three gradients has the worst ratio."""
    case = Case(name, size, 4096)
    layers._kernels.hopper._FEWEST_SCORES = 0  # for the kernels that long rows get
    ids, tensors = token_ids(case), operands(case.length, size, dtype)
    at = torch.arange(case.length, device="cuda")
    masking = {"is_causal": True} if name == "causal" else {"attn_mask": mask_mod(name, ids)(0, 0, at[:, None], at)}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))  # or SDPA may use plain float32
        return F.scaled_dot_product_attention(q, k, v, **masking)

    ours = [x.transpose(1, 2) for x in our_step(name, ids, *tensors)]
    with GPU:  # the exact scores take many GiB
        exact, theirs = peer_step(attend, *(x.double() for x in tensors))(), peer_step(attend, *tensors)()
        torch.cuda.empty_cache()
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
    tunings = {"causal 512": WIDE_FLEX} | (json.loads(file.read_text()) if file and file.exists() else {})
    wanted = {f"{c.mask} {c.size}": c._replace(length=FLEX_TUNING_LENGTH) for c in cases}
    missing = {key: (case,) for key, case in wanted.items() if key not in tunings}
    tunings |= zip(missing, in_processes(tune_flex, list(missing.values())), strict=True)
    if None in tunings.values():
        sys.exit("FlexAttention could not be tuned.")
    if file and missing:
        file.write_text(json.dumps(tunings, indent=1))
    return tunings


def speed_table(cases: list[Case], flags: Any) -> None:
    """The cases have one length."""
    tunings = flex_tunings([case for case in cases if "flex" in peers_for(case, flags.peers)], flags.flex_tuning)
    torch._inductor.config.compile_threads = 1  # the cases already fill the cores
    with FORK.Manager() as manager:
        compiled = manager.Barrier(len(cases))
        jobs = [(case, tunings.get(f"{case.mask} {case.size}"), flags, compiled) for case in cases]
        results = list(in_processes(measure_and_stay, jobs))
    columns = ["ours", *flags.peers, *["flex, mask ready"] * ("flex" in flags.peers)]
    header("case", "d", "tokens", *columns, "speed-up", "target")
    for case, times in zip(cases, results, strict=True):
        if times is None:
            row(case.mask, case.size, f"{case.length:,}", "**failed**")
            continue
        ratio = min((times[name] for name in PEERS if name in times), default=math.nan) / times["ours"]
        target = TARGETS[case.mask][case.size]
        cells = (f"{times[name]:.2f}" if name in times else "" for name in columns)
        row(case.mask, case.size, f"{case.length:,}", *cells, f"{ratio:.2f}", f"{target}{verdict(ratio >= target)}")


def error_table() -> None:
    jobs = list(itertools.product(("causal", "documents"), (64, 128, 256), (torch.bfloat16, torch.float16)))
    jobs += itertools.product(("causal", "documents"), (192, 512), [torch.bfloat16])
    jobs += [("causal", 64, torch.float32), ("documents", 128, torch.float32)]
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
    names = [f"{mask}/{size}" for mask, sizes in TARGETS.items() for size in sizes]
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--calls", type=int, default=30, help="the fewest timed calls, where one takes under a second")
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
        for length in flags.lengths:
            cases = [Case(mask, int(size), length) for mask, size in (name.split("/") for name in flags.cases)]
            together = max(1, TOKENS_AT_ONCE // length)
            for first in range(0, len(cases), together):
                speed_table(cases[first : first + together], flags)
    if gpu and "error" in flags.tables:
        error_table()
    if "cpu" in flags.tables:
        cpu_table()


if __name__ == "__main__":
    main()
