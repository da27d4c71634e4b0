"""Time a model's compiled Hessian product beside its gradient, with bfloat16 products on a GPU.

python benchmarks/hessian.py [--preset 135m] [--tokens 8192] [--remat none] [--only jvp_of_grad]
"""

import argparse
import functools
import sys
import time
from pathlib import Path

import torch
from torch import Tensor
from torch.func import grad, jvp

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from attention import milliseconds

import parallel
import zoo

Params = dict[str, Tensor]


def gradient(model: zoo.Model, params: Params, direction: Params, batch: zoo.Batch) -> Params:
    return grad(lambda p: zoo.loss(model, p, batch))(params)


def jvp_of_grad(model: zoo.Model, params: Params, direction: Params, batch: zoo.Batch) -> Params:
    return jvp(lambda p: gradient(model, p, direction, batch), (params,), (direction,))[1]


def grad_of_grad(model: zoo.Model, params: Params, direction: Params, batch: zoo.Batch) -> Params:
    def slope(p: Params) -> Tensor:
        return torch.stack([(g * direction[n]).sum() for n, g in gradient(model, p, direction, batch).items()]).sum()

    return grad(slope)(params)


def main() -> None:
    functions = {f.__name__: f for f in (jvp_of_grad, gradient, grad_of_grad)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="135m")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--remat", default="none")
    parser.add_argument("--only", nargs="+", choices=functions, default=list(functions))
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("There is no GPU to time.")
    model = zoo.Model(zoo.preset(flags.preset), precision="bfloat16", remat=flags.remat)
    params, direction = (model.init(seed=seed, device="cuda") for seed in (0, 1))
    batch = zoo.Batch.from_tokens(torch.randint(model.config.vocab_size, (1, flags.tokens))).to("cuda")
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}\n")
    print("| | first call, s | later calls, ms | peak, GiB | norm |\n|" + "---|" * 5)
    for name in flags.only:
        call, start = functools.partial(parallel.jit(functions[name]), model, params, direction, batch), time.time()
        norm = torch.nn.utils.get_total_norm(call().values()).item()  # the two products should agree
        first = time.time() - start
        torch.cuda.reset_peak_memory_stats()
        ms, peak = milliseconds({name: call}, 2)[name], torch.cuda.max_memory_allocated() / 2**30
        print(f"| {name} | {first:.0f} | {ms:.1f} | {peak:.1f} | {norm:.4g} |", flush=True)


if __name__ == "__main__":
    main()
