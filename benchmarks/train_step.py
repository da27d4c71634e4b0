"""Our train step beside compiled transformers, on one GPU, in one run.

    python benchmarks/train_step.py

Llama-3.2-1B's shape, 32,768 tokens a step, float32 weights and optimizer state, bfloat16 products, clipping, AdamW.
The peer compiles each block and its loss, uses fused AdamW, and runs SDPA on dense rows and FlexAttention on packed
ones. Each system runs in a process of its own.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import zoo

TOKENS = 32768
CASES = {"8 × 4,096": (4096, False), "1 × 32,768": (32768, False), "1 × 32,768, packed": (32768, True)}


def make_batch(length, packed, vocab):
    """Packed rows hold documents of log-normal lengths, with a median of about 1,500 tokens."""
    tokens = torch.randint(vocab, (TOKENS // length, length), generator=torch.Generator().manual_seed(0))
    rng, sizes = random.Random(0), []
    while packed and sum(sizes) < length:
        sizes.append(min(length - sum(sizes), max(16, int(rng.lognormvariate(7.3, 1.2)))))
    segments = torch.repeat_interleave(torch.tensor(sizes))[None] if packed else None
    return zoo.Batch.from_tokens(tokens, segments).to("cuda")


def funczoo(config):
    model = zoo.Model(config)
    optimizer = zoo.optim.chain(zoo.optim.clip_by_global_norm(1.0), zoo.optim.adamw(1e-4))
    state = zoo.TrainState.create(model.init(device="cuda"), optimizer)
    step = zoo.train_step(model, optimizer, donate=True)

    def run(batch, packed):
        nonlocal state
        state, metrics = step(state, batch)
        return metrics["loss"]

    return run


def transformers(config):
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = LlamaConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.dim,
        intermediate_size=config.mlp_dim,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        num_key_value_heads=config.kv_heads,
        max_position_embeddings=config.max_length,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device("cuda"):
        model = LlamaForCausalLM(shape).train()
    for block in model.model.layers:
        block.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def run(batch, packed):
        model.config._attn_implementation = "flex_attention" if packed else "sdpa"
        positions = batch.positions if packed else None  # it finds the documents where positions restart
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch.tokens, position_ids=positions, labels=batch.tokens, shift_labels=batch.targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return run


SYSTEMS = {"funczoo": funczoo, "transformers": transformers}


def time_case(run, batch, packed, repeats):
    seconds = []
    for number in range(2 + repeats):
        if number == 1:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        run(batch, packed).item()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    memory = torch.cuda.max_memory_allocated() / 2**30
    return {"rate": TOKENS / statistics.median(seconds[2:]), "first": seconds[0], "memory": memory}


def measure(system, repeats, profile):
    config = zoo.preset("1b")
    run = SYSTEMS[system](config)
    for case, (length, packed) in CASES.items():
        batch = make_batch(length, packed, config.vocab_size)
        print(json.dumps({"case": case} | time_case(run, batch, packed, repeats)), flush=True)
        if profile:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
                run(batch, packed).item()
            table = profiler.key_averages().table(sort_by="self_cuda_time_total", row_limit=45)
            with open(profile, "a") as file:
                print(system, case, table, sep="\n", file=file)
        torch.cuda.empty_cache()


def in_own_process(system):
    """Its results by case. Each is shown as it comes, and those before a failure are kept."""
    # The peer nearly fills an 80 GB card, and runs out of memory there if its cache fragments.
    env = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    results = {}
    with subprocess.Popen([sys.executable, *sys.argv, "--only", system], stdout=subprocess.PIPE, env=env) as process:
        for result in (json.loads(line) for line in process.stdout if line.startswith(b"{")):
            print(system, result, file=sys.stderr, flush=True)
            results[result["case"]] = result
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=SYSTEMS, help="measure one system in this process, and print JSON lines")
    parser.add_argument("--repeats", type=int, default=5, help="timed steps; the median counts")
    parser.add_argument("--profile", metavar="FILE", help="append each case's slowest kernels to this file")
    flags = parser.parse_args()
    if flags.only:
        return measure(flags.only, flags.repeats, flags.profile)
    results = {system: in_own_process(system) for system in SYSTEMS}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| case | funczoo, tokens/s | transformers, tokens/s | ratio | GiB, ours / theirs | first step, s |")
    print("|---|---|---|---|---|---|")
    for case in CASES:
        if failed := [system for system in SYSTEMS if case not in results[system]]:
            print(f"| {case} | {' and '.join(failed)} failed |")
            continue
        ours, peer = (results[system][case] for system in SYSTEMS)
        print(
            f"| {case} | {ours['rate']:,.0f} | {peer['rate']:,.0f} | {ours['rate'] / peer['rate']:.2f}× "
            f"| {ours['memory']:.1f} / {peer['memory']:.1f} | {ours['first']:.0f} / {peer['first']:.0f} |"
        )


if __name__ == "__main__":
    main()
