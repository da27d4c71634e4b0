"""How far the held-out loss falls with each lean state, beside float32's fall from the same weights and batches.

    python benchmarks/lean_quality.py [--seeds 3] [--states float32 int8] [--data, --steps and the like]

By default it tunes SmolLM2-135M for 200 steps at 2e-5, on the source of Python's standard library, with the optimizer
and the step of `zoo train`. A seed chooses the order of the data and the rounding. Every run is measured with float32
weights and products, since rounding float32 weights to bfloat16 would undo a part of such small updates. On a GPU all
but the first train with bfloat16 products, and that rounding also costs the default state a part of its fall. So a
state with float32 weights is held to the default's fall, and one with bfloat16 weights to that of float32 throughout.
It exits with 1 if a mean is over 3% off.
"""

import argparse
import dataclasses
import statistics
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import zoo
from zoo._cli import lean, resume
from zoo._cli.data import training_data
from zoo._cli.model import choose_model
from zoo._cli.parse import parse
from zoo._cli.settings import Settings
from zoo._cli.step import make_optimizer, make_step

DEFAULTS = "--model HuggingFaceTB/SmolLM2-135M --steps 200 --lr 2e-5 --buckets 1 --remat none"
STATES = {
    "float32": "--precision float32",
    "default": "",
    "moments": "--moment-dtype bfloat16",
    "int8": "--moment-dtype int8",
    "gradients": "--grad-dtype bfloat16",
    "weights": "--weight-dtype bfloat16",
    "compensated": "--weight-dtype bfloat16 --compensate",
    "bfloat16": "--weight-dtype bfloat16 --moment-dtype bfloat16",
    "smallest": "--weight-dtype bfloat16 --moment-dtype int8",
    "lean": "--weight-dtype bfloat16 --compensate --moment-dtype int8",
    "offloaded": "--weight-dtype bfloat16 --compensate --moment-dtype bfloat16 --offload-optimizer",
}
BASELINES, ALLOWED = ("float32", "default"), 0.03


def fall(settings):
    """Of the held-out loss, and the median seconds of a step."""
    settings.validate()
    mesh = settings.connect()
    chosen = choose_model(settings, settings.seed, device=mesh.device, **lean.loading(settings))
    data = training_data(settings, chosen.tokenizer, chosen.model.config.vocab_size, settings.seed, settings.accumulate)
    settings = resume.resolved(settings, chosen.default_lr, data.identity, {})
    optimizer = make_optimizer(settings, chosen)
    step = make_step(settings, chosen.model, optimizer, mesh, None)
    params = lean.with_weight_dtype(settings, chosen.params())
    state = zoo.TrainState.create(params, optimizer, seed=settings.seed, freeze=chosen.freeze)

    exact = zoo.train_step(chosen.model, optimizer, precision="float32", compile=False)

    def held_out(state):
        wide = {name: x.float() for name, x in state.params.items()}
        return exact.evaluate(state.replace(params=wide, opt_state={}), data.held_out)

    before, seconds = held_out(state), []
    for number in range(settings.steps):
        batch, start = data.batches[number], time.perf_counter()
        state, metrics = step(state, batch)
        metrics["loss"].item()
        seconds.append(time.perf_counter() - start)
    return before - held_out(state), statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--states", nargs="+", choices=STATES, default=list(STATES))
    own, flags = parser.parse_known_args()
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", "with torch", torch.__version__)
    print("\n| flags | fall | against float32 | against the default | by seed | seconds a step |\n" + "|---" * 6 + "|")
    falls, rest = {}, {}
    for name in dict.fromkeys([*BASELINES, *own.states]):
        settings = parse(Settings, [*DEFAULTS.split(), *STATES[name].split(), *flags], parser.prog)
        runs = [fall(dataclasses.replace(settings, seed=seed)) for seed in range(own.seeds)]
        each, seconds = zip(*runs, strict=True)
        falls[name] = statistics.mean(each)
        rest[name] = f"{', '.join(f'{x:.4f}' for x in each)} | {statistics.median(seconds):.3f}"
    for name, x in falls.items():
        against = " | ".join(f"{x / falls[other] - 1:+.1%}" for other in BASELINES)
        print(f"| {STATES[name] or 'none'} | {x:.4f} | {against} | {rest[name]} |")
    held_to = {name: "float32" if "--weight-dtype" in STATES[name] else "default" for name in falls.keys() - BASELINES}
    sys.exit(any(abs(falls[name] / falls[other] - 1) > ALLOWED for name, other in held_to.items()))


if __name__ == "__main__":
    main()
