"""Per-example norms and the clipped sum of DP-SGD, beside the plain gradient and Opacus's ghost clipping.

python benchmarks/per_example.py [--preset 135m --rows 32 --length 512 --device cuda]

Opacus runs transformers' Llama of the same shape, eagerly. Its ghost clipping refuses tied weights, so its head is a
matrix of its own, which is the same arithmetic. Each ratio is to the gradient of the same library.
"""

import argparse
import gc
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from memory import peak_bytes

import parallel
import zoo
from zoo._privacy.mechanism import Sums


def ours(config, batch, device, compile):
    model = zoo.Model(config, precision="bfloat16" if device == "cuda" else None)
    params, (rows, length) = model.init(device=device), batch.tokens.shape
    gradient, norms = (parallel.jit(f, compile=compile) for f in (torch.func.grad(zoo.loss, 1), zoo.per_example_norms))
    yield "gradient", lambda: gradient(model, params, batch)
    yield "norms", lambda: norms(model, params, batch)
    data = zoo.batches([[0]], zoo.Tokenizer.bytes(), parallel.Buckets([length], rows * length), pack=False)
    step = zoo.private_step(model, zoo.optim.sgd(0.1), data, batch_size=1, clip=1, noise_multiplier=1, compile=compile)
    state = step.init(params)
    yield "clipped sum", lambda: step._step._add(Sums.zeros(state), state, batch, state.step)


def opacus(config, batch, device, compile):
    from opacus.grad_sample import GradSampleModuleFastGradientClipping  # here, so that our rows need no Opacus

    sizes = dict(vocab_size=config.vocab_size, hidden_size=config.dim, intermediate_size=config.mlp_dim)
    sizes |= dict(num_attention_heads=config.heads, num_key_value_heads=config.kv_heads, head_dim=config.head_dim)
    llama = transformers.LlamaConfig(**sizes, num_hidden_layers=config.layers, tie_word_embeddings=False)
    model = transformers.LlamaForCausalLM(llama).to(device)

    def losses():
        model.zero_grad(set_to_none=True)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = model(batch.tokens, use_cache=False).logits
        each = F.cross_entropy(logits.flatten(0, 1).float(), batch.targets.flatten(), reduction="none")
        return each.view_as(batch.targets).mean(1)

    def clipped_sum():
        each = losses()
        each.sum().backward(retain_graph=True)
        weights = model.get_clipping_coef()
        model.zero_grad(set_to_none=True)
        model.disable_hooks()
        (each * weights).sum().backward()
        model.enable_hooks()

    yield "gradient", lambda: losses().mean().backward()
    model = GradSampleModuleFastGradientClipping(model, loss_reduction="sum", max_grad_norm=1.0)
    yield "norms", lambda: (losses().sum().backward(), model.get_norm_sample())
    yield "clipped sum", clipped_sum


def median_seconds(run, device, repeats):
    times = []
    for _ in range(2 + repeats):
        start = time.perf_counter()
        run()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return sorted(times[2:])[repeats // 2]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="135m")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--trace", action="store_true", help="run on torch's own kernels, without Inductor")
    parser.add_argument("--no-opacus", action="store_true", help="measure only our own")
    flags = parser.parse_args()
    parallel._jit.api.with_replay = lambda run, *_: run  # a replayed CUDA graph allocates nothing to measure
    config = zoo.preset(flags.preset)
    batch = zoo.Batch.from_tokens(torch.randint(config.vocab_size, (flags.rows, flags.length))).to(flags.device)
    print("| | ms | ratio | GiB beside the weights | ratio |\n" + "|---" * 5 + "|")
    for library in [ours] if flags.no_opacus else [ours, opacus]:
        first = None
        for name, run in library(config, batch, flags.device, "trace" if flags.trace else True):
            seconds = median_seconds(run, flags.device, flags.repeats)
            gc.collect()
            peak = peak_bytes(run, flags.device)
            first = first or (seconds, peak)
            print(
                f"| {library.__name__}: {name} | {seconds * 1e3:,.1f} | {seconds / first[0]:.2f} "
                f"| {peak / 2**30:.3f} | {peak / first[1]:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
