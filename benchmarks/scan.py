"""Loops that compile once, on a CPU.

    python benchmarks/scan.py            # all three
    python benchmarks/scan.py speed      # or: length, depth

length: cold compilation of a GRU's train step, 10,000 steps against 10.
speed:  that step at 1,000 steps, against the eager Python loop with ordinary autograd and torch.optim.
depth:  cold compilation of the decoder's train step, 32 layers against 4.

A cold compilation is the first call less a later one, in a new process with an empty Inductor cache. Times are CPU
seconds on one thread, with the C++ compiler's.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import layers
import parallel
import zoo

RATE = 1e-2
SIZES = (8, 32), (16, 64), (32, 128)  # rows and width


def cell(params, h, x):
    reset_x, update_x, new_x = F.linear(x, params["input"], params["input_bias"]).chunk(3, -1)
    reset_h, update_h, new_h = F.linear(h, params["hidden"], params["hidden_bias"]).chunk(3, -1)
    reset, update = (reset_x + reset_h).sigmoid(), (update_x + update_h).sigmoid()
    return torch.lerp((new_x + reset * new_h).tanh(), h, update)


def problem(length, rows, width):
    torch.manual_seed(0)
    params = {name: torch.randn(3 * width, width) / width**0.5 for name in ("input", "hidden")}
    params |= {f"{name}_bias": torch.zeros(3 * width) for name in params}
    return params, torch.randn(length, rows, width), torch.randn(length, rows, width)


def with_scan(params, xs, targets):
    def loss(params, xs, targets):
        _, hs = layers.scan(lambda h, x: (cell(params, h, x),) * 2, torch.zeros_like(xs[0]), xs)
        return F.mse_loss(hs, targets)

    @parallel.jit
    def step(params, xs, targets):
        grads, value = torch.func.grad_and_value(loss)(params, xs, targets)
        return {name: params[name] - RATE * grads[name] for name in params}, value

    def run():
        nonlocal params
        params, value = step(params, xs, targets)
        return value

    return run


def with_python_loop(params, xs, targets):
    params = {name: x.clone().requires_grad_() for name, x in params.items()}
    optimizer = torch.optim.SGD(params.values(), RATE)

    def run():
        h, hs = torch.zeros_like(xs[0]), []
        for x in xs:
            hs.append(h := cell(params, h, x))
        value = F.mse_loss(torch.stack(hs), targets)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        return value.detach()

    return run


def decoder(depth):
    model, optimizer = zoo.Model(zoo.preset("tiny", layers=depth)), zoo.optim.adamw(1e-3)
    optimizer = zoo.optim.chain(zoo.optim.clip_by_global_norm(1.0), optimizer)
    state, step = zoo.TrainState.create(model.init(), optimizer), zoo.train_step(model, optimizer)
    batch = zoo.Batch.from_tokens(torch.randint(256, (2, 128)))
    return lambda: step(state, batch)


def seconds(run):
    def now():
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    start = now()
    run()
    return now() - start


def cold(case, size):
    with tempfile.TemporaryDirectory() as cache:
        # Inductor keeps precompiled headers under TMPDIR, and its workers' time would not be counted.
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        return float(subprocess.check_output([sys.executable, __file__, case, "--cold", str(size)], env=env))


def compare_cold(case, what, small, large, target):
    a, b = cold(case, small), cold(case, large)
    print(f"cold, {large:,} {what} against {small}: {b:.1f} s / {a:.1f} s = {b / a:.2f}× (target: at most {target}×)")


def compare_speed(repeats):
    for rows, width in SIZES:
        runs = [make(*problem(1000, rows, width)) for make in (with_scan, with_python_loop)]
        for _ in range(2):  # the second loss has been through the gradients
            torch.testing.assert_close(*(run() for run in runs))
        ours, eager = map(
            statistics.median, zip(*([seconds(run) for run in runs] for _ in range(repeats)), strict=True)
        )
        print(
            f"1,000 steps of {rows} rows, {width} wide: scan {ours * 1e3:.0f} ms, Python loop {eager * 1e3:.0f} ms, "
            f"{eager / ours:.2f}× (target: at least 2×)"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", nargs="?", choices=("length", "speed", "depth"))
    parser.add_argument("--repeats", type=int, default=9, help="timed steps; the median counts")
    parser.add_argument("--cold", type=int, metavar="SIZE", help="print one compilation's seconds, in this process")
    flags = parser.parse_args()
    torch.set_num_threads(1)
    if flags.cold:
        run = decoder(flags.cold) if flags.case == "depth" else with_scan(*problem(flags.cold, *SIZES[1]))
        return print(seconds(run) - seconds(run))
    if flags.case in (None, "length"):
        compare_cold("length", "steps", 10, 10_000, 1.3)
    if flags.case in (None, "speed"):
        compare_speed(flags.repeats)
    if flags.case in (None, "depth"):
        compare_cold("depth", "layers", 4, 32, 1.5)


if __name__ == "__main__":
    main()
