"""Loss curves from the same weights and batches: ours in bfloat16 and float8, and transformers' in bfloat16.

    python benchmarks/precision.py [--preset 135m --length 4096 --tokens 32768 --device cuda]

The text is the source of Python's standard library, as bytes. A figure is the mean loss over a quarter of the steps,
and over the seeds of the initial weights. Any change of rounding sends a run another way, so one seed says little.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import parallel
import zoo


def ours(model, batches, schedule, device, seeds, precision):
    optimizer = zoo.optim.chain(zoo.optim.clip_by_global_norm(1.0), zoo.optim.adamw(schedule))
    step = zoo.train_step(model, optimizer, precision=precision, donate=True)
    for seed in seeds:
        state = zoo.TrainState.create(model.init(seed, device=device), optimizer)
        for batch in batches:
            state, metrics = step(state, batch)
            yield metrics["loss"].item()


def theirs(model, batches, schedule, device, seed):
    with tempfile.TemporaryDirectory() as folder:
        zoo.save(model, model.init(seed), folder)
        peer = transformers.AutoModelForCausalLM.from_pretrained(folder, use_cache=False).to(device).train()
    optimizer = torch.optim.AdamW(peer.parameters())
    for number, batch in enumerate(batch.to(device) for batch in batches):
        optimizer.param_groups[0]["lr"] = float(schedule(torch.tensor(number)))
        with torch.autocast(device, torch.bfloat16):
            loss = peer(
                batch.tokens, position_ids=batch.positions, labels=batch.tokens, shift_labels=batch.targets
            ).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="tiny")
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=1024, help="a step")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    flags = parser.parse_args()
    data = zoo.batches(None, zoo.Tokenizer.bytes(), parallel.Buckets([flags.length], flags.tokens), epochs=None)
    schedule = zoo.optim.warmup_cosine(flags.lr, flags.steps // 10, flags.steps, end=flags.lr / 10)
    shared = zoo.Model(zoo.preset(flags.preset)), [data[n] for n in range(flags.steps)], schedule, flags.device
    seeds, means = range(flags.seeds), {}
    curves = {kind: ours(*shared, seeds, kind) for kind in ("bfloat16", "float8")}
    curves["transformers"] = (loss for seed in seeds for loss in theirs(*shared, seed))
    print(
        "| run | first quarter | second | third | last | furthest from our bfloat16 | last, by seed |\n"
        + "|---" * 7
        + "|"
    )
    for name, curve in curves.items():
        quarters = torch.stack([part.mean(1) for part in torch.tensor(list(curve)).view(len(seeds), -1).chunk(4, 1)])
        means[name] = quarters.mean(1)
        gap = (means[name] / means["bfloat16"] - 1).abs().max()
        cells = *(f"{x:.4f}" for x in means[name]), f"{gap:.2%}", ", ".join(f"{x:.3f}" for x in quarters[-1])
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
