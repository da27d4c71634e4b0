"""Greedy decoding beside transformers' `generate`, eager and with its compiled static cache.

    python benchmarks/generation.py                 # a CPU: SmolLM2-135M in float32
    python benchmarks/generation.py --device cuda   # Llama-3.2-1B's shape in bfloat16, with random weights

A timed call reads the prompt and makes every new token. Compilation is left out for all.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import zoo


def systems(name, device, dtype, new):
    model, params = zoo.load(name, dtype=dtype, device=device)

    def peer(**options):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
        theirs.generation_config.eos_token_id = None
        return lambda prompt: theirs.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new, do_sample=False, **options
        )

    compiled = transformers.CompileConfig(fullgraph=True, mode="reduce-overhead" if device == "cuda" else "default")
    compiled._compile_all_devices = True
    return {
        "funczoo": lambda prompt: zoo.generate(model, params, prompt, new),
        "transformers": peer(),
        "transformers, compiled static cache": peer(cache_implementation="static", compile_config=compiled),
    }


def timed(run, prompt):
    start = time.perf_counter()
    ids = run(prompt).cpu()
    return time.perf_counter() - start, ids


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=32, help="tokens")
    parser.add_argument("--new", type=int, default=96, help="tokens")
    parser.add_argument("--repeats", type=int, default=3, help="rounds in which all take turns; the median counts")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        name, dtype = "HuggingFaceTB/SmolLM2-135M", torch.float32
        if flags.device == "cuda":
            name, dtype, model = folder, torch.bfloat16, zoo.Model(zoo.preset("1b"))
            zoo.save(model, model.init(dtype=dtype), folder)
        runs = systems(name, flags.device, dtype, flags.new)
        prompt = torch.randint(100, 10000, (flags.batch, flags.prompt), generator=torch.Generator().manual_seed(0))
        prompt = prompt.to(flags.device)
        first = {system: timed(run, prompt) for system, run in runs.items()}
        rounds = [{system: timed(run, prompt)[0] for system, run in runs.items()} for _ in range(flags.repeats)]
    seconds = {system: statistics.median(each[system] for each in rounds) for system in runs}
    where = torch.cuda.get_device_name() if flags.device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{where}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| system | tokens/s | funczoo's speed-up | first call, s | same tokens |\n|---|---|---|---|---|")
    for system, (cold, ids) in first.items():
        print(
            f"| {system} | {flags.batch * flags.new / seconds[system]:.1f} "
            f"| {seconds[system] / seconds['funczoo']:.2f}× | {cold:.0f} | {torch.equal(ids, first['funczoo'][1])} |"
        )


if __name__ == "__main__":
    main()
