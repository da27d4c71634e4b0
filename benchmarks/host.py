"""What a train step costs the host: tracing with accumulation, the Python of one call, and the slowest step of a run.

The models are as deep as their namesakes but narrow, so that a CPU's kernels take little time. Times are the CPU time
of this process's main thread. The case "gpu" trains the whole 135m on 8,192 tokens a step, and times it on the GPU.
"""

import argparse
import contextlib
import gc
import io
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import zoo

OPTIMIZER = zoo.optim.chain(zoo.optim.clip_by_global_norm(1.0), zoo.optim.adamw(1e-3))


def seconds(f: Callable[[], Any]) -> float:
    start = time.thread_time()
    f()
    return time.thread_time() - start


def narrow(lora: bool) -> tuple[zoo.Model, zoo.TrainState]:
    """30 layers as in the 135m preset, or 32 with adapters as in Llama-8B."""
    sizes = dict(dim=32, heads=4, kv_heads=2, head_dim=8, mlp_dim=64, vocab_size=256)
    model = zoo.Model(zoo.preset("135m", layers=32 if lora else 30, **sizes))
    model, params = zoo.lora.add(model, model.init(), rank=4) if lora else (model, model.init())
    return model, zoo.TrainState.create(params, OPTIMIZER, freeze=["*", "!*.lora_?"] if lora else ())


@torch.no_grad()
def tracing() -> None:
    model = zoo.Model(zoo.preset("135m"))
    state = zoo.TrainState.create({n: torch.empty(x, device="meta") for n, x in model.shapes.items()}, OPTIMIZER)

    def trace(parts: int) -> float:
        batch = zoo.Batch(*(torch.empty(parts, 2048, dtype=torch.int64, device="meta") for _ in range(4)))
        step = zoo.train_step(model, OPTIMIZER, accumulate=parts, precision="bfloat16", donate=True)
        return seconds(lambda: step._step.trace(state, batch))

    trace(1)  # torch's own caches
    one, many = map(statistics.median, zip(*[(trace(1), trace(32)) for _ in range(3)], strict=True))
    print(f"tracing 135m: {one:.1f} s with one part, {many:.1f} s with 32 ({many / one:.2f}×)")


def run(lora: bool, steps: int) -> None:
    (model, state), batch = narrow(lora), zoo.Batch.from_tokens(torch.arange(16)[None])
    step, ends, pauses = zoo.train_step(model, OPTIMIZER, donate=True), list[float](), [0.0]

    def watch(phase: str, info: Any) -> None:
        if ends:
            pauses.append(time.thread_time() - (0 if phase == "start" else pauses.pop()))

    gc.callbacks.append(watch)
    with contextlib.redirect_stderr(io.StringIO()):
        zoo.train(step, state, [batch] * (steps + 1), callbacks=[lambda *_: ends.append(time.thread_time())])
    gc.callbacks.remove(watch)
    times = [b - a for a, b in itertools.pairwise(ends)]
    median = statistics.median(times)
    print(
        f"{'32 layers with LoRA' if lora else '30 layers'}: a step takes {median * 1e3:.1f} ms, the slowest of {steps} "
        f"{max(times) / median:.2f}× that, and the longest collection {max(pauses) * 1e3:.1f} ms"
    )


def on_gpu(steps: int) -> None:
    model = zoo.Model(zoo.preset("135m"))
    state, step = (
        zoo.TrainState.create(model.init(device="cuda"), OPTIMIZER),
        zoo.train_step(model, OPTIMIZER, donate=True),
    )
    batches, ends = [zoo.Batch.from_tokens(x) for x in torch.randint(49152, (steps + 1, 1, 8192))], list[Any]()

    def mark(*_: Any) -> None:
        ends.append(torch.cuda.Event(enable_timing=True))
        ends[-1].record()

    with contextlib.redirect_stderr(io.StringIO()):
        state = zoo.train(step, state, batches, callbacks=[mark])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step(state, batches[0])[1]["loss"].item()
    kernels = sum(event.self_device_time_total for event in profile.events()) / 1e3
    times = [a.elapsed_time(b) for a, b in itertools.pairwise(ends)]
    median, slowest = statistics.median(times), sorted(enumerate(times, 2), key=lambda each: -each[1])[:5]
    print(f"a step takes {median:.1f} ms, {median / kernels:.2f}× its kernels' time. The slowest, over the median:")
    print(", ".join(f"step {number}: {ms / median:.2f}×" for number, ms in slowest))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["tracing", "run", "lora", "gpu"])
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.case == "tracing":
        tracing()
    elif options.case == "gpu":
        on_gpu(options.steps)
    else:
        run(options.case == "lora", options.steps)
