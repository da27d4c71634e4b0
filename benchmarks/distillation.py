"""The memory and time that distillation adds to a plain step. The teacher is in bfloat16.

python benchmarks/distillation.py [--preset 1b --length 32768 --device cuda]
python benchmarks/distillation.py --preset 1b --length 32768 --device meta    # a GPU's estimate, with no GPU
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch
from memory import peak_bytes

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import parallel
import zoo
from zoo._training.step.memory import GIB, held_bytes, policies

TARGET = 2  # GiB above the plain step and the teacher's weights


def weights(model, seed, dtype, device):
    if device == "meta":
        return {name: torch.empty(shape, dtype=dtype, device=device) for name, shape in model.shapes.items()}
    return model.init(seed, dtype=dtype, device=device)


def measure(model, loss, flags):
    """The estimated and the measured peak in bytes, with the state and without a teacher; and a step's seconds."""
    optimizer = zoo.optim.chain(zoo.optim.clip_by_global_norm(1.0), zoo.optim.adamw(1e-4))
    states = [zoo.TrainState.create(weights(model, 0, torch.float32, flags.device), optimizer)]
    batch = zoo.Batch.from_tokens(torch.randint(model.config.vocab_size, (1, flags.length))).to(flags.device)
    precision = None if flags.device == "cpu" else "bfloat16"
    step = zoo.train_step(model, optimizer, loss=loss, remat=flags.remat, precision=precision, donate=True)
    held = held_bytes((states[0], batch))
    with torch.no_grad():
        traced = step._step.trace(states[0], batch)
    estimated = held + traced.peak_bytes(device="cpu" if flags.device == "cpu" else "cuda")
    if flags.device == "meta":
        return estimated, None, None

    def run():
        start = time.perf_counter()
        states[0], metrics = step(states[0], batch)
        metrics["loss"].item()
        return time.perf_counter() - start

    run()
    return estimated, held + peak_bytes(run, flags.device), statistics.median(run() for _ in range(flags.steps))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="tiny")
    parser.add_argument("--teacher", help="a preset with the same vocabulary; by default the student's")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--beta", type=float, default=0.0)
    parser.add_argument("--remat", choices=policies(gpu=True), default="keep_attention")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--device", choices=("cpu", "cuda", "meta"), default="cpu")
    flags = parser.parse_args()
    parallel._jit.api.with_replay = lambda run, *_: run  # a replayed CUDA graph allocates nothing to measure
    model, teacher = (zoo.Model(zoo.preset(name)) for name in (flags.preset, flags.teacher or flags.preset))
    plain = measure(model, None, flags)
    frozen = weights(teacher, 1, torch.bfloat16, flags.device)
    distilled = measure(model, zoo.distillation_loss(teacher, frozen, beta=flags.beta), flags)
    size = held_bytes(frozen)
    print(f"The teacher's weights take {size / GIB:.3f} GiB. The target is at most {TARGET} GiB more than those.\n")
    print("| | plain | distillation | more, beside the teacher's weights |\n" + "|---" * 4 + "|")
    for name, a, b in zip(("estimated", "measured"), plain, distilled, strict=False):
        if a is not None:
            print(f"| {name} peak, GiB | {a / GIB:.3f} | {(b + size) / GIB:.3f} | {(b - a) / GIB:+.3f} |")
    if plain[2] is not None:
        print(f"| seconds a step | {plain[2]:.3f} | {distilled[2]:.3f} | {distilled[2] / plain[2] - 1:+.0%} |")


if __name__ == "__main__":
    main()
