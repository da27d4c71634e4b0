"""Greedy decoding against the memory floor, beside transformers' `generate` with its compiled static cache.

    python benchmarks/generation.py                            # a CPU: SmolLM2-135M in float32
    python benchmarks/generation.py --device cuda              # Llama-3.2-1B's shape in bfloat16, with random weights
    python benchmarks/generation.py --device cuda --model 8b --prompts 1x130 64x260-400 --systems funczoo

The floor is the time to read the weights and the filled cache once, at the rate at which the device copies memory.
Reading is a whole call that makes one token. A token's time is the mean over a longer call, but for its first few.
Compilation is left out for all. Peak memory is what a call takes beside the weights.
"""

import argparse
import dataclasses
import gc
import statistics
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import layers
import zoo
from zoo._generation.sampling import Sampling
from zoo._generation.stops import Stops
from zoo._generation.stream import Request, stream

EIGHT = {"dim": 4096, "layers": 32, "head_dim": 128, "mlp_dim": 14336, "tie_embeddings": False}
SHAPES = {
    "tiny": zoo.preset("tiny"),
    "1b": zoo.preset("1b"),
    "8b": dataclasses.replace(zoo.preset("1b"), **EIGHT, rope=layers.Rope(500_000.0, "llama3", 8.0)),
}
PROMPTS = {"cpu": ["1x32"], "cuda": ["1x130", "1x33000", "1x120000", "64x260-400"]}
SETTLING = 4  # tokens, during which CUDA graphs are captured


def ours(name, device, dtype):
    """A function of (prompts, new tokens), which gives the time at which each step's tokens reached the host."""
    if name in SHAPES:
        model = zoo.Model(SHAPES[name])
        params = {key: torch.empty(shape, dtype=dtype, device=device) for key, shape in model.shapes.items()}
        params = {key: x.normal_(std=0.02) if x.dim() > 1 else x.fill_(1) for key, x in params.items()}
    else:
        model, params = zoo.load(name, dtype=dtype, device=device)

    def run(prompts, new):
        tokens = stream(model, params, prompts, Request(new, Sampling(), Stops(()), rows=len(prompts)))
        return [time.perf_counter() for token in tokens if token.prompt == 0]

    return run


def theirs(name, device, dtype, compiled):
    import transformers

    if config := SHAPES.get(name):
        sizes = {"hidden_size": config.dim, "intermediate_size": config.mlp_dim, "head_dim": config.head_dim}
        sizes |= {"num_attention_heads": config.heads, "num_key_value_heads": config.kv_heads}
        sizes |= {"num_hidden_layers": config.layers, "vocab_size": config.vocab_size}
        sizes |= {"tie_word_embeddings": config.tie_embeddings, "max_position_embeddings": config.max_length}
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**sizes), dtype=dtype).eval()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    model.generation_config.eos_token_id, options = None, {"do_sample": False, "pad_token_id": 0}
    if compiled:
        how = transformers.CompileConfig(fullgraph=True, mode="reduce-overhead" if device == "cuda" else "default")
        how._compile_all_devices = True
        options |= {"cache_implementation": "static", "compile_config": how}

    class Clock(list):
        def put(self, tokens):  # they are on the host by now
            self.append(time.perf_counter())

        def end(self):
            del self[0]  # the prompt

    def run(prompts, new):
        longest = max(map(len, prompts))
        ids = torch.tensor([[-1] * (longest - len(row)) + row for row in prompts], device=device)
        mask, times = (ids >= 0).long(), Clock()
        model.generate(ids.clamp(min=0), attention_mask=mask, max_new_tokens=new, streamer=times, **options)
        return times

    return run


SYSTEMS = {
    "funczoo": ours,
    "static": lambda *args: theirs(*args, compiled=True),
    "eager": lambda *args: theirs(*args, compiled=False),
}


def copy_rate(device):
    """Bytes a second, read and written."""
    source = torch.ones(1 << 30 if device == "cuda" else 1 << 28, dtype=torch.uint8, device=device)
    target, seconds = source.clone(), []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(10):
            target.copy_(source)
        target[0].item()
        seconds.append((time.perf_counter() - start) / 10)
    return 2 * len(source) / min(seconds)


def bytes_of_step(config, dtype, prompts, new):
    shapes = zoo.Model(config).shapes
    weights = sum(shape.numel() for key, shape in shapes.items() if config.tie_embeddings or key != "embed.weight")
    filled = sum(len(row) + (SETTLING + new) / 2 for row in prompts)
    return (weights + filled * 2 * config.layers * config.kv_heads * config.head_dim) * dtype.itemsize


def prompts_of(text, vocabulary):
    """The text 64x260-400 means 64 prompts, of lengths from 260 to 400."""
    count, lengths = text.split("x")
    shortest, longest = (int(lengths.split("-")[n]) for n in (0, -1))
    random = torch.Generator().manual_seed(0)
    sizes = torch.linspace(shortest, longest, int(count)).round().int().tolist()
    return [torch.randint(vocabulary, (size,), generator=random).tolist() for size in sizes]


def measure(run, prompts, flags):
    """Seconds for the first call, for reading and for a token, and bytes beside the weights."""
    on_gpu, reading, steps = flags.device == "cuda", [], []
    before, start = on_gpu and torch.cuda.memory_allocated(), time.perf_counter()
    first = run(prompts, flags.new)[-1] - start
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(flags.repeats):
        times = run(prompts, flags.new)[SETTLING:]
        steps.append((times[-1] - times[0]) / (len(times) - 1))
    peak = on_gpu and torch.cuda.max_memory_allocated() - before
    for _ in range(flags.repeats):
        start = time.perf_counter()
        reading.append(run(prompts, 1)[-1] - start)
    return first, statistics.median(reading), statistics.median(steps), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--model", help=f"a shape ({', '.join(SHAPES)}), or a checkpoint of Llama's family")
    parser.add_argument("--prompts", nargs="+", help="rows of the table, such as 1x130 or 64x260-400")
    parser.add_argument("--batch", type=int, help="with --prompt, one more row of the table; by default 1")
    parser.add_argument("--prompt", type=int, help="tokens; by default 32")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=["funczoo", "static"])
    parser.add_argument("--new", type=int, default=96, help="tokens")
    parser.add_argument("--repeats", type=int, default=3, help="the median counts")
    flags = parser.parse_args()
    if flags.new < SETTLING + 2:
        parser.error(f"--new must be at least {SETTLING + 2}")
    if flags.batch or flags.prompt:
        flags.prompts = [*(flags.prompts or ()), f"{flags.batch or 1}x{flags.prompt or 32}"]
    device, on_gpu = flags.device, flags.device == "cuda"
    name = flags.model or ("1b" if on_gpu else "HuggingFaceTB/SmolLM2-135M")
    config, dtype = SHAPES.get(name) or zoo.load(name)[0].config, torch.bfloat16 if on_gpu else torch.float32
    where = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    rate = copy_rate(device)
    print(f"{name} in {dtype} on {where}, which copies {rate / 1e9:,.0f} GB/s; torch {torch.__version__}\n")
    print("| system | prompts | reading, s | ms a token | floor, ms | floor ÷ time | peak GiB | first call, s |")
    print("|---" * 8 + "|")
    for system in flags.systems:
        for text in flags.prompts or PROMPTS[device]:
            torch.compiler.reset()  # so that no row runs on code for the last one's shapes, or keeps its cache
            gc.collect()
            prompts = prompts_of(text, config.vocab_size)
            floor = bytes_of_step(config, dtype, prompts, flags.new) / rate
            try:
                first, reading, step, peak = measure(SYSTEMS[system](name, device, dtype), prompts, flags)
                cells = f"{reading:.3f} | {step * 1e3:.2f} | {floor * 1e3:.2f} | {floor / step:.0%} | "
                cells += f"{f'{peak / 2**30:.2f}' if on_gpu else ''} | {first:.0f}"
            except torch.OutOfMemoryError:
                cells = "out of memory | | | | |"
            print(f"| {system} | {text} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
