"""A compiled Hessian product of a whole model's loss, beside its compiled gradient.

    python benchmarks/hessian.py [--preset 135m --length 8192]
    python benchmarks/hessian.py --preset 1b --length 32768 --remat keep_attention --forms jvp_of_grad

Weights are in float32, and on a GPU products are in bfloat16. A first call includes tracing and compiling.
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
    batch = zoo.Batch.from_tokens(torch.randint(model.config.vocab_size, (1, flags.length))).to(device)
    args = model, batch, model.init(0, device=device), model.init(1, device=device)
    print("| | first call, s | ms | ÷ the gradient | peak GiB, with the arguments |\n" + "|---" * 5 + "|")
    plain = None
    for f in gradient, *map(FORMS.get, flags.forms):
        run, start = functools.partial(parallel.jit(f), *args), time.perf_counter()
        peak = held_bytes(args[1:]) + peak_bytes(run, device)  # a later call may be a graph, which allocates nothing
        first, seconds = time.perf_counter() - start, median_seconds(run, device, flags.repeats)
        plain = plain or seconds
        cells = f"{first:.0f} | {seconds * 1e3:,.1f} | {seconds / plain:.2f} | {peak / GIB:.1f}"
        print(f"| {f.__name__} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
