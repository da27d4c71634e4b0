"""`train.py` on real text, beside its own step run bare: on the same batches, already on the device, with no logging.

    python benchmarks/train_loop.py --model 1b --max-length 32768 --tokens-per-step 32768 --buckets 1 --steps 24

It takes the flags of `train.py`. The first steps compile and warm the device, and do not count.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import zoo
from zoo._cli.main import run

WARM = 4
TRAIN = zoo.train


def train_and_compare(step, state, batches, **options):
    state = TRAIN(step, state, batches, **options)
    lines = [json.loads(line) for line in (options["out"] / "metrics.jsonl").read_text().splitlines()]
    if len(lines) <= WARM or lines[WARM - 1]["compiles"] != lines[-1]["compiles"]:
        sys.exit(f"It needs more than {WARM} steps, and no compilation after those. Pass --steps and --buckets 1.")
    ready, seconds = [batches[n].to(state.step.device) for n in range(len(lines))], {}
    seconds["train.py"] = sum(line["seconds"] for line in lines[WARM:])
    for part in (ready[:WARM], ready[WARM:]):
        start = time.perf_counter()
        for batch in part:
            state, _ = step(state, batch)
        state.step.item()
        seconds["bare step"] = time.perf_counter() - start
    print("\n| | tokens/s | ÷ bare step |\n|---|---|---|")
    tokens = sum(line["tokens"] for line in lines[WARM:])
    for name, spent in seconds.items():
        print(f"| {name} | {tokens / spent:,.0f} | {seconds['bare step'] / spent:.3f} |")
    sys.exit()  # the export is no part of this


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(zoo, "train", train_and_compare):
        run("train", ["--out", folder, "--keep", "0", *sys.argv[1:]])
