"""Each recurrent mixer, forward and backward, beside transformers and flash-linear-attention.

    python benchmarks/mixers.py            # 16,384 tokens in bfloat16 on a GPU; 2,048 in float32 on a CPU
    python benchmarks/mixers.py --systems funczoo flash-linear-attention --profile FILE
    python benchmarks/mixers.py --count    # operators, FLOPs and bytes without kernels, on any machine

The layers have the shapes of Mamba-2 1.3B and Qwen3-Next 80B, and all systems get the same weights. "transformers" is
its plain-PyTorch form, even where faster kernels are installed. "flash-linear-attention" is our layer under
torch.compile with that library's kernel (`pip install fla-core==0.6.*`) as the recurrence, so it has our kernel
for the convolution. Each system runs in a process of its own.
"""

import argparse
import functools
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import layers
import parallel
from layers._recurrent import conv, fused, state

GPU, DIM = torch.cuda.is_available(), 2048
MIXERS = {
    "Mamba2": lambda **options: layers.Mamba2(DIM, heads=64, head_dim=64, state_dim=128, **options),
    "GatedDeltaNet": lambda **options: layers.GatedDeltaNet(DIM, heads=32, head_dim=128, key_heads=16, **options),
}


def _context(x):
    return layers.Context.create(torch.zeros(x.shape[:-1], dtype=torch.int64, device=x.device), dtype=x.dtype)


def _by_autograd(forward):
    def run(params, x, cotangent):
        params, x = {name: w.detach().requires_grad_() for name, w in params.items()}, x.detach().requires_grad_()
        y = forward(params, x)
        return y.detach(), torch.autograd.grad(y, [x, *params.values()], cotangent)

    return run


def funczoo(mixer, as_block=False):
    """As a block, as in a model, the passes are compiled apart, and `jit` chooses what to keep between them."""

    def run(params, x, cotangent):
        context = _context(x)

        def forward(params, x):
            return layers.apply(mixer, params, x, context)

        y, pull = torch.func.vjp(functools.partial(context.block, forward) if as_block else forward, params, x)
        return y, pull(cotangent)

    return parallel.jit(run)


def without_kernels(mixer):
    fused._has_kernels = conv._has_kernel = lambda *_: False
    return funczoo(mixer)


def eager(mixer):
    return _by_autograd(lambda params, x: layers.apply(mixer, params, x, _context(x)))


def transformers(mixer):
    sys.modules.update(dict.fromkeys(("fla", "mamba_ssm", "causal_conv1d")))  # it would use them if it could
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextConfig, Qwen3NextGatedDeltaNet

    with torch.device("meta"):
        if isinstance(mixer, layers.Mamba2):
            peer = Mamba2Mixer(Mamba2Config(hidden_size=DIM, num_heads=64, head_dim=64, state_size=128, n_groups=1), 0)
        else:
            peer = Qwen3NextGatedDeltaNet(Qwen3NextConfig(hidden_size=DIM), 0)
    return _by_autograd(lambda params, x: torch.func.functional_call(peer, params, x, strict=True))


def flash_linear_attention(mixer):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla, fused_chunk_simple_gla
    from fla.utils import IS_NVIDIA_HOPPER, TRITON_ABOVE_3_7_1

    # It refuses its usual backward kernel on Hopper with an older Triton.
    simple_gla = fused_chunk_simple_gla if IS_NVIDIA_HOPPER and not TRITON_ABOVE_3_7_1 else chunk_simple_gla

    class Kernels(layers.Context):
        def recur(self, *inputs, matrix=False, **_):
            if matrix:
                q, k, v, beta, log_decay = inputs
                return chunk_gated_delta_rule(q, k, v, g=log_decay, beta=beta.to(v.dtype), scale=1.0)[0]
            c, b, x, log_decay = inputs
            b, c = (y.repeat_interleave(x.shape[2] // y.shape[2], 2) for y in (b, c))
            return simple_gla(c, b, x, g=log_decay, scale=1.0)[0]

    forward = torch.compile(lambda params, x, context: layers.apply(mixer, params, x, context), dynamic=False)
    return _by_autograd(lambda params, x: forward(params, x, Kernels(**vars(_context(x)))))


PEERS = "transformers", "flash-linear-attention"
SYSTEMS = {
    "funczoo": funczoo,
    "funczoo, as a block": functools.partial(funczoo, as_block=True),
    "funczoo, without kernels": without_kernels,
    "funczoo, eager": eager,
    "transformers": transformers,
    "flash-linear-attention": flash_linear_attention,
}


def problem(name, flags, device):
    mixer = MIXERS[name](**{"chunk_size": flags.chunk_size} if flags.chunk_size else {})
    dtype, tokens = (torch.float32, 2048) if device == "cpu" else (torch.bfloat16, 16384)
    torch.manual_seed(0)
    x, cotangent = torch.randn(2, 1, flags.tokens or tokens, DIM, dtype=dtype, device=device)
    return mixer, (layers.init(mixer, dtype=dtype, device=device), x.clone(), cotangent.clone())


def measure(system, name, flags):
    mixer, args = problem(name, flags, "cuda" if GPU else "cpu")
    run = SYSTEMS[system](mixer)

    def seconds_each(calls):
        """Calls follow each other as in training, and only the last is awaited."""
        start = time.perf_counter()
        for _ in range(calls - 1):
            run(*args)
        sample = run(*args)[0][0, -1].tolist()
        return (time.perf_counter() - start) / calls, sample

    first, _ = seconds_each(1)
    if GPU:
        torch.cuda.reset_peak_memory_stats()
        seconds_each(flags.repeats)  # until the card has slowed to its power limit
    seconds, sample = seconds_each(flags.repeats)
    memory = torch.cuda.max_memory_allocated() / 2**30 if GPU else None
    if flags.profile:
        with torch.profiler.profile() as profiler:
            run(*args)[0][0, -1].tolist()
        order = "self_cuda_time_total" if GPU else "self_cpu_time_total"
        with open(flags.profile, "a") as file:
            print(system, name, profiler.key_averages().table(sort_by=order, row_limit=40), sep="\n", file=file)
    return {"ms": 1000 * seconds, "first": first, "memory": memory, "sample": sample}


class Counter(TorchDispatchMode):
    """Without fusion: each operator that is not a view reads its arguments and writes its results."""

    operators = narrow = wide = bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.funczoo.pass_state.default:
            with self:  # count the loop inside it
                return state._kernel(*args)
        if op is torch.ops.aten.matmul.default:  # only the loop's come here whole
            with self:
                return op.decompose(*args)
        result = op(*args, **kwargs or {})
        if op.is_view or op is torch.ops.aten._unsafe_view.default or "empty" in op.name():
            return result
        tensors = [x for x in torch.utils._pytree.tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
        self.bytes += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)
        self.operators += 1
        if op.overloadpacket in flop_registry:
            flops = flop_registry[op.overloadpacket](*args, **kwargs or {}, out_val=result)
            flops /= args[9] if op is torch.ops.aten.convolution_backward.default else 1  # torch forgets the groups
            self.narrow += flops * (tensors[0].itemsize == 2)
            self.wide += flops * (tensors[0].itemsize > 2)
        return result


def count(flags):
    fused._has_kernels = conv._has_kernel = lambda *_: False
    print("| mixer | system | operators | bfloat16 GFLOP | float32 GFLOP | GB moved |\n|---|---|---|---|---|---|")
    for name in MIXERS:
        mixer, args = problem(name, flags, "meta")
        for system in ("funczoo, eager", "transformers"):
            run = SYSTEMS[system](mixer)
            with Counter() as c:
                run(*args)
            totals = " | ".join(f"{n:,.0f}" for n in (c.operators, c.narrow / 1e9, c.wide / 1e9, c.bytes / 1e9))
            print(f"| {name} | {system} | {totals} |")


def in_own_process(system, name):
    if system == "flash-linear-attention" and not (GPU and importlib.util.find_spec("fla")):
        return "needs a GPU, and fla-core installed"
    env = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    command = [sys.executable, *sys.argv, "--only", system, name]
    done = subprocess.run(command, stdout=subprocess.PIPE, env=env)
    return "failed" if done.returncode else json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mixers", nargs="+", choices=MIXERS, default=list(MIXERS))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--profile", metavar="FILE", help="append each system's slowest kernels to this file")
    parser.add_argument("--chunk-size", type=int, help="of our layers without kernels, in place of their default")
    parser.add_argument("--repeats", type=int, default=100 if GPU else 2, help="timed runs; the mean counts")
    parser.add_argument("--count", action="store_true", help="count the eager forms' work instead of timing")
    parser.add_argument("--only", nargs=2, metavar=("SYSTEM", "MIXER"), help="measure in this process, and print JSON")
    flags = parser.parse_args()
    if flags.count:
        return count(flags)
    if flags.only:
        return print(json.dumps(measure(*flags.only, flags)))
    print(
        f"{torch.cuda.get_device_name() if GPU else f'CPU, {torch.get_num_threads()} threads'}, {torch.__version__}\n"
    )
    print("| mixer | system | ms | speed ÷ fastest peer | GiB | ÷ that peer | first call, s | last output differs by |")
    print("|---" * 8 + "|")
    for name in flags.mixers:
        results = {system: in_own_process(system, name) for system in flags.systems}
        peers = [results[system] for system in PEERS if isinstance(results.get(system), dict)]
        peer = min(peers, key=lambda result: result["ms"], default=None)
        for system, result in results.items():
            if isinstance(result, str):
                print(f"| {name} | {system} | {result} |")
                continue
            speed = error = more = ""
            if peer:
                ours, theirs = torch.tensor(result["sample"]), torch.tensor(peer["sample"])
                speed, error = f"{peer['ms'] / result['ms']:.2f}×", f"{(ours - theirs).norm() / theirs.norm():.0e}"
                more = f"{result['memory'] / peer['memory']:.2f}×" if GPU else ""
            memory = f"{result['memory']:.2f}" if GPU else ""
            cells = name, system, f"{result['ms']:.1f}", speed, memory, more, f"{result['first']:.0f}", error
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
