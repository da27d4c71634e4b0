"""The estimate behind `zoo plan` and `--remat auto`, beside what the compiled step then allocates.

python benchmarks/memory.py [--preset 1b --length 32768 --device cuda]
"""

import argparse
import itertools
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import parallel
import zoo
from zoo._training.step.memory import held_bytes, policies


def peak_bytes(run, device):
    """The most that run() allocates at once."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profiler:
        run()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="small")
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    flags = parser.parse_args()
    parallel._jit.api.with_replay = lambda run, *_: run  # a replayed CUDA graph allocates nothing to measure
    model, gpu = zoo.Model(zoo.preset(flags.preset)), flags.device == "cuda"
    optimizer = zoo.optim.chain(zoo.optim.clip_by_global_norm(1.0), zoo.optim.adamw(1e-4))
    states = [zoo.TrainState.create(model.init(device=flags.device), optimizer)]
    segments = torch.arange(flags.length)[None] // 1000
    batch = zoo.Batch.from_tokens(torch.randint(256, (1, flags.length)), segments).to(flags.device)
    held = held_bytes((states[0], batch))
    print(f"The state takes {held / 2**20:,.0f} MiB. With it, in MiB:\n")
    print("| remat | estimated | measured | error | error without the state |\n" + "|---" * 5 + "|")
    for policy in policies(gpu):
        step = zoo.train_step(model, optimizer, remat=policy, donate=True)

        def run(step=step):
            states[0] = step(states[0], batch)[0]

        with torch.no_grad():
            estimated = step._step.trace(states[0], batch).peak_bytes()
        run()
        measured = peak_bytes(run, flags.device)
        print(
            f"| {policy} | {(held + estimated) / 2**20:,.0f} | {(held + measured) / 2**20:,.0f} "
            f"| {(estimated - measured) / (held + measured):+.1%} | {estimated / measured - 1:+.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
