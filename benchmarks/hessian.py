"""A compiled Hessian product of a whole model's loss, beside its compiled gradient.

    python benchmarks/hessian.py [--preset 135m --length 8192]
    python benchmarks/hessian.py --preset 1b --length 32768 --remat keep_attention --forms jvp_of_grad

Weights are in float32, and on a GPU products are in bfloat16. A first call includes tracing and compiling.
These functions donate nothing, so `jit` launches their kernels from Python. The kernels' own time stands beside.
"""

import argparse
import functools
import sys
import time
from pathlib import Path

import torch
from memory import peak_bytes
from per_example import median_seconds
from torch.func import grad, jvp

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import parallel
import zoo
from zoo._training.step.memory import GIB, held_bytes, policies


def gradient(model, batch, params, along=None):
    return grad(zoo.loss, 1)(model, params, batch)


def jvp_of_grad(model, batch, params, along):
    return jvp(functools.partial(gradient, model, batch), (params,), (along,))[1]


def grad_of_grad(model, batch, params, along):
    return grad(lambda p: sum((x * along[name]).sum() for name, x in gradient(model, batch, p).items()))(params)


FORMS = {f.__name__: f for f in (jvp_of_grad, grad_of_grad)}


def kernel_seconds(run, device):
    with torch.profiler.profile() as profiler:
        median_seconds(run, device, 1)  # three calls
    events = profiler.profiler.kineto_results.events()
    return sum(x.duration_ns() for x in events if x.device_type() == torch.autograd.DeviceType.CUDA) / 3e9


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="135m")
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--remat", choices=policies(gpu=True), default="none")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--repeats", type=int, default=7, help="the median counts")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    flags = parser.parse_args()
    device = flags.device
    model = zoo.Model(zoo.preset(flags.preset), precision="bfloat16" if device == "cuda" else None, remat=flags.remat)
    torch.manual_seed(0)
    batch = zoo.Batch.from_tokens(torch.randint(model.config.vocab_size, (1, flags.length))).to(device)
    args = model, batch, model.init(0, device=device), model.init(1, device=device)
    found = {}
    for f in *map(FORMS.get, flags.forms), gradient:  # so that the first product finds nothing compiled
        run, start = functools.partial(parallel.jit(f), *args), time.perf_counter()
        peak = held_bytes(args[1:]) + peak_bytes(run, device)
        found[f.__name__] = run, time.perf_counter() - start, peak, median_seconds(run, device, flags.repeats)
    print("| | first call, s | peak GiB | ms | ÷ the gradient | kernels, ms | ÷ the gradient |\n" + "|---" * 7 + "|")
    plain = None
    for name, (run, first, peak, seconds) in reversed(found.items()):  # only now, as a profiler slows later launches
        times = seconds, *([kernel_seconds(run, device)] if device == "cuda" else [])
        plain = plain or times
        cells = " | ".join(f"{x * 1e3:,.1f} | {x / base:.2f}" for x, base in zip(times, plain, strict=True))
        print(f"| {name} | {first:.0f} | {peak / GIB:.1f} | {cells} |", flush=True)
    norms = (torch.nn.utils.get_total_norm(found[name][0]().values()) for name in flags.forms)
    print("\nThe products' norms, which should agree:", *(f"{x:.4g}" for x in norms))


if __name__ == "__main__":
    main()
