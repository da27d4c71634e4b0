"""Tile sizes for the recurrent mixers' kernels: check and time each kernel's variants, or read what they need.

    python benchmarks/mixer_tiles.py                   # on a GPU: compile and check in parallel, then time in turn
    python benchmarks/mixer_tiles.py --resources 90    # on any machine: registers, spills and shared memory for sm_90
    TRITON_INTERPRET=1 python benchmarks/mixer_tiles.py --sizes 1 1 16 16 --tokens 9 --kernel read    # a trial on a CPU

A variant is checked against a loop in float64, in a process of its own, since a miscompiled one can end it. Meanwhile
the other kernels have the tiles in use, or if those are wrong, two warps and so none of Hopper's own products. A time
is that of all the kernel's launches in a forward and a backward pass.

The fastest belong in layers/_recurrent/triton_kernels/tuning.py.
"""

import argparse
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import types
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import triton
import triton.testing

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from layers._kernels.triton import INTERPRETED
from layers._recurrent import triton_kernels
from layers._recurrent.triton_kernels import launch, tuning
from layers._recurrent.triton_kernels.tuning import Tiling
from tests.layers import recurrence

DEVICE, DTYPE = ("cpu", torch.float16) if INTERPRETED else ("cuda", torch.bfloat16)
SIZES = {"GatedDeltaNet": (16, 32, 128, 128), "Mamba2": (1, 64, 128, 64)}  # key heads, heads, keys, values
ONLY_FOR = dict.fromkeys(("solve", "erase", "erase back", "overlaps"), "GatedDeltaNet") | {"add": "Mamba2"}
SHARED_KIB = {90: 227}  # and 99 on every other GPU from Ampere on

_ERASE = [(256, 64, 4, 2), (256, 64, 4, 3), (256, 128, 8, 2), (256, 32, 4, 3), (256, 32, 2, 3), (256, 16, 2, 2)]
_PAIRS = [(64, 64, 4, 2), (64, 64, 4, 3), (128, 128, 4, 1), (128, 128, 4, 2), (128, 128, 4, 3), (64, 64, 4, 2, 168)]
_STATES = [(64, 64, 4, 2), (64, 64, 4, 3), (64, 128, 4, 1), (64, 128, 4, 2)]
VARIANTS = {
    "gates": [(0, 0, 1, 1), (0, 0, 4, 1)],
    "solve": [(128, 0, 4, 1), (64, 0, 4, 1), (64, 0, 4, 1, 128)],
    "add": [(64, 64, 4, 3), (64, 64, 4, 5), (128, 64, 4, 4), (64, 32, 2, 4)],
    "erase": [*_ERASE, (256, 64, 4, 4)],
    "erase back": _ERASE,
    "read": [(64, 64, 4, 2), (64, 128, 4, 3), (128, 64, 4, 1), (128, 128, 4, 1), (64, 128, 4, 2, 168)],
    "scores": _PAIRS,
    "overlaps": _PAIRS,
    "queries": [*_STATES, (128, 64, 4, 2), (128, 128, 4, 2)],
    "keys": [*_STATES, (64, 64, 4, 1), (64, 64, 4, 2, 168)],
    "decays": [(0, 0, 1, 1), (0, 0, 4, 1)],
}
CAUTIOUS = {name: Tiling(256 if "erase" in name else 64, 32, 2, 1) for name in VARIANTS}


def problem(mixer, sizes, tokens, device=DEVICE):
    torch.manual_seed(0)
    starts = torch.arange(tokens, device=device)[None] == 70
    return recurrence.problem(starts, sizes, DTYPE, erases=mixer == "GatedDeltaNet", rate=0.01)


def run(arguments, tilings, around=lambda name, start: start()):
    """Both passes, in which `around(name, start)` takes the place of each launch."""
    usual = launch._Chunks._run

    def watched(chunks, name, *args, **constants):
        around(name, lambda: usual(chunks, name, *args, **constants))

    with mock.patch.object(tuning, "choose", lambda *_: tilings), mock.patch.object(launch._Chunks, "_run", watched):
        return recurrence.results(triton_kernels, arguments)


def fault(got, wanted):
    name, error = max(recurrence.errors(got, wanted).items(), key=lambda each: each[1])
    return f"{name} is wrong by {error:.0e}" if error > 2 * torch.finfo(DTYPE).eps else None


def check(mixer, sizes, tokens, tilings):
    signal.alarm(200)
    arguments = problem(mixer, sizes, min(tokens, 200))
    return fault(run(arguments, tilings), recurrence.exact(arguments))


def chosen(sizes):
    return tuning.choose(torch.device(DEVICE, 0), sizes[2])


def timed(arguments, wanted, others, name, tiling):
    """Milliseconds, or a fault that shows only when programs fill the GPU."""
    times = []

    def around(each, start):
        start()
        if each == name:
            times.append(0.0 if INTERPRETED else triton.testing.do_bench(start, 2, 15, return_mode="median"))

    return fault(run(arguments, others | {name: tiling}, around), wanted) or sum(times)


def time_all(mixer, sizes, tokens, others, variants):
    signal.alarm(200)
    arguments = problem(mixer, sizes, tokens)
    wanted, results = {name: x.float() for name, x in run(arguments, others).items()}, {}
    for variant in variants:
        try:
            results[variant] = timed(arguments, wanted, others, *variant)
        except RuntimeError as error:  # the GPU is lost to this process
            return results | {variant: describe(error)}
    return results


def describe(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:100]}"


def apart(f, *args):
    """f's result from a process of its own, or what went wrong."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        try:
            return pool.submit(f, *args).result()
        except Exception as error:
            return describe(error)


def variants_of(mixer, sizes, now, flags):
    """(kernel, tiling), with those in use first. Tiles that differ only beyond the heads' widths count once."""
    found = {}
    for name in flags.kernel or VARIANTS:
        if ONLY_FOR.get(name, mixer) == mixer:
            others = [] if flags.in_use else [*(Tiling(*numbers) for numbers in VARIANTS[name]), CAUTIOUS[name]]
            for tiling in now[name], *others:
                blocks = launch._block(sizes[2], tiling.keys), launch._block(sizes[3], tiling.values)
                found.setdefault((name, *blocks, *tiling[2:]), (name, tiling))
    return list(found.values())


def tune(mixer, sizes, flags):
    now, case = chosen(sizes), (mixer, sizes, flags.tokens)
    others = now
    if wrong := apart(check, *case, now):
        print(f"The tiles in use fail: {wrong}\n", flush=True)
        if wrong := apart(check, *case, others := CAUTIOUS):
            print(f"So do two warps: {wrong}")
            return False
    variants = variants_of(mixer, sizes, now, flags)
    with ThreadPoolExecutor(flags.workers) as pool:
        faults = pool.map(lambda variant: apart(check, *case, others | dict([variant])), variants)
        results = {variant: wrong for variant, wrong in zip(variants, faults, strict=True) if wrong}
    while left := [variant for variant in variants if variant not in results]:
        times = apart(time_all, *case, others, left)
        results |= dict.fromkeys(left, times) if isinstance(times, str) else times
    best = {}
    print("| kernel | keys, values, warps, stages, registers | ms |\n|---|---|---|")
    for name, tiling in variants:
        result = results[name, tiling]
        if not isinstance(result, str):
            best[name], result = (
                min(best.get(name, (result, tiling)), (result, tiling), key=lambda x: x[0]),
                f"{result:.3f}",
            )
        print(f"| {name} | {tuple(tiling)}{' in use' * (tiling == now[name])} | {result} |")
    print(f"\nThe fastest take {sum(ms for ms, _ in best.values()):.2f} ms together:")
    print("\n".join(f'    "{name}": Tiling{tuple(tiling)},' for name, (_, tiling) in best.items()))
    return others is now and not any(
        isinstance(results[name, tiling], str) for name, tiling in variants if tiling == now[name]
    )


def assembled(kernel, capability):
    """Registers for each thread, and bytes spilled."""
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "kernel.ptx")).write_text(kernel.asm["ptx"])
        gpu = re.search(r"\.target (\w+)", kernel.asm["ptx"])[1]
        command = triton.backends.nvidia.compiler.get_ptxas(capability).path, "-v", f"--gpu-name={gpu}", source
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return re.search(r"Used (\d+) registers", report)[1], re.search(r"(\d+) bytes spill stores", report)[1]


def may_race(kernel, stages):
    """Whether products stay in flight from one step of a loop to the next, with too few buffers for some operand."""
    code = kernel.asm["ttgir"]
    depths = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x", code)
    return bool(re.search(r"pendings = [1-9]", code)) and any(int(depth) < stages for depth in depths)


def resources(mixer, sizes, flags):
    target, kernels, fit = triton.backends.compiler.GPUTarget("cuda", flags.resources, 32), {}, True
    stand_in = {
        "get_current_device": lambda: 0,
        "get_current_stream": lambda _: 0,
        "get_current_target": lambda: target,
    }
    triton.runtime.driver.set_active(types.SimpleNamespace(**stand_in))
    with mock.patch.object(tuning, "_is_hopper", lambda _: flags.resources == 90):
        now, arguments, usual = chosen(sizes), problem(mixer, sizes, 1, "cpu"), triton.JITFunction.run

    def compile_only(*args, warmup, **options):
        kernel = usual(*args, warmup=True, **options)
        kernels[kernel.hash] = kernel

    print(
        "| kernel | keys, values, warps, stages, registers | shared KiB | registers | bytes spilled |"
        + "\n|"
        + "---|" * 5
    )
    for name, tiling in variants_of(mixer, sizes, now, flags):
        kernels.clear()
        with mock.patch.object(triton.JITFunction, "run", compile_only):
            run(arguments, now | {name: tiling}, lambda each, start, name=name: each == name and start())
        for kernel in kernels.values():
            shared, in_use = kernel.metadata.shared / 1024, tiling == now[name]
            races = may_race(kernel, tiling.stages)
            fit &= not in_use or (shared <= SHARED_KIB.get(flags.resources, 99) and not races)
            usage = " | ".join(assembled(kernel, flags.resources))
            print(
                f"| {name} | {tuple(tiling)}{' in use' * in_use}{' MAY RACE' * races} | {shared:.0f} | {usage} |",
                flush=True,
            )
    return fit


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mixer", choices=SIZES)
    parser.add_argument("--sizes", type=int, nargs=4, metavar=("KEY_HEADS", "HEADS", "KEYS", "VALUES"))
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--kernel", choices=VARIANTS, nargs="+")
    parser.add_argument("--in-use", action="store_true", help="only the tiles that are in use")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count(), 16), help="processes that compile")
    parser.add_argument("--resources", type=int, metavar="CAPABILITY", help="only compile, as for 80 or 90")
    flags = parser.parse_args()
    if not (flags.resources or INTERPRETED or torch.cuda.is_available()):
        parser.error("There is no GPU to time. Pass --resources to compile for one.")
    multiprocessing.set_forkserver_preload(["torch", "triton"])
    passed = True
    for mixer in [flags.mixer] if flags.mixer else SIZES:
        sizes = tuple(flags.sizes or SIZES[mixer])
        print(f"\n{mixer} {sizes}, Triton {triton.__version__}\n", flush=True)
        passed &= (resources if flags.resources else tune)(mixer, sizes, flags)
    sys.exit(0 if passed else "A tiling that is in use is wrong, or does not fit.")


if __name__ == "__main__":
    main()
