"""Time attention's tangent and second order beside dense attention, and a learned bias beside FlexAttention.

    python benchmarks/attention_transforms.py [--tokens 8192] [--heads 9] [--size 64] [--bias-tokens 32768]

All are causal, in bfloat16, and differentiate for q, k and v. Ours are timed eagerly and under `parallel.jit`.
A lone forward call is bound by the host, so for the ratio to it, both are replayed as CUDA graphs.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.func import grad, jvp
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from attention import as_graph, error, milliseconds

import layers
import parallel

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Tensors = tuple[Tensor, ...]
# FlexAttention's own tiles for a gathered bias exceed the shared memory. The best of these counts.
FLEX_TILES = [
    {"fwd_BLOCK_M": queries, "fwd_BLOCK_N": 64, "fwd_num_stages": 2, "fwd_num_warps": 4, "bwd_num_stages": stages}
    | {"bwd_BLOCK_M1": inner, "bwd_BLOCK_N1": 64, "bwd_BLOCK_M2": 64, "bwd_BLOCK_N2": inner, "bwd_num_warps": 4}
    for queries, inner, stages in [(128, 64, 2), (64, 32, 3), (64, 64, 1)]
]


def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return layers.attention(q, k, v, layers.causal())


def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = torch.einsum("thd,shd->hts", q * q.shape[-1] ** -0.5, k)
    later = torch.ones(scores.shape[1:], dtype=torch.bool, device=q.device).triu(1)
    return torch.einsum("hts,shd->thd", scores.masked_fill(later, -torch.inf).softmax(-1), v)


def gradient(attend: Attend) -> Callable[..., Tensors]:
    return grad(lambda *qkv: attend(*qkv).float().square().sum(), (0, 1, 2))


def tangent(attend: Attend, qkv: Tensors, along: Tensors) -> Tensors:
    return (jvp(attend, qkv, along)[1],)


def jvp_of_grad(attend: Attend, qkv: Tensors, along: Tensors) -> Tensors:
    return jvp(gradient(attend), qkv, along)[1]


def grad_of_grad(attend: Attend, qkv: Tensors, along: Tensors) -> Tensors:
    def slope(*qkv: Tensor) -> Any:
        return sum((g * t).sum() for g, t in zip(gradient(attend)(*qkv), along, strict=True))

    return grad(slope, (0, 1, 2))(*qkv)


def orders_table(tokens: int, heads: int, size: int) -> None:
    qkv, along = (tuple(torch.randn(tokens, heads, size, device="cuda").bfloat16() for _ in "qkv") for _ in range(2))
    (plain := functools.partial(parallel.jit(ours), *qkv))()  # compiles
    forward = milliseconds({"forward": as_graph(plain)}, 30)["forward"]
    print(f"\n{tokens:,} tokens, {heads} heads of {size}. Our forward pass takes {forward:.2f} ms.\n")
    print("| | eager | jit | dense | graph | ÷ forward | dense ÷ jit | our error | dense's |\n|" + "---|" * 9)
    for f in tangent, jvp_of_grad, grad_of_grad:
        eager = functools.partial(f, ours)
        systems = {"eager": eager, "jit": parallel.jit(eager), "dense": functools.partial(f, dense)}
        steps = {name: functools.partial(system, qkv, along) for name, system in systems.items()}
        exact = f(dense, *(tuple(x[:, :1].double() for x in xs) for xs in (qkv, along)))  # of the first head
        errors = [max(map(error, (x[:, :1] for x in steps[name]()), exact)) for name in ("jit", "dense")]
        ms = milliseconds(steps | {"graph": as_graph(steps["jit"])}, 12)
        cells = [f"{x:.2f}" for x in (*ms.values(), ms["graph"] / forward, ms["dense"] / ms["jit"])]
        print(f"| {f.__name__} | {' | '.join(cells)} | {errors[0]:.1e} | {errors[1]:.1e} |", flush=True)


def bias_table(tokens: int, heads: int, size: int) -> None:
    """The output and all gradients, with a bias for each head and distance. Those beyond the table share its last."""
    q, k, v, dout = (torch.randn(1, tokens, heads, size, device="cuda").bfloat16() for _ in range(4))
    blocks = torch.compile(create_block_mask)(lambda b, h, i, j: i >= j, None, None, tokens, tokens)
    flex = torch.compile(flex_attention, dynamic=False)
    print(f"\nA learned relative bias, {tokens:,} tokens, forward and backward.\n")
    print("| distances | ours | FlexAttention | speed | difference of the bias's gradients |\n|" + "---|" * 5)

    def relative(bias: Tensor) -> Callable[..., Tensor]:
        last = bias.shape[1] - 1
        return lambda score, b, h, i, j: score + bias[h, (i - j).clamp(0, last)]

    def our_step(*leaves: Tensor) -> Tensors:
        out = layers.attention(*leaves[:3], layers.causal(), score_mod=relative(leaves[3]))
        return torch.autograd.grad(out, leaves, dout)

    def flex_step(tiles: dict[str, int], *leaves: Tensor) -> Tensors:
        out = flex(*(x.transpose(1, 2) for x in leaves[:3]), relative(leaves[3]), blocks, kernel_options=tiles)
        return torch.autograd.grad(out, leaves, dout.transpose(1, 2))

    for distances in 128, tokens:
        leaves = [x.requires_grad_() for x in (q, k, v, torch.randn(heads, distances, device="cuda"))]
        steps = {"ours": functools.partial(our_step, *leaves)}
        steps |= {str(tiles): functools.partial(flex_step, tiles, *leaves) for tiles in FLEX_TILES}
        own, *theirs = (step()[3] for step in steps.values())
        ms, *peers = milliseconds(steps, 2).values()
        cells = f"{ms:.1f} | {min(peers):.1f} | {min(peers) / ms:.2f}× | {error(own, theirs[0]):.1e}"
        print(f"| {distances:,} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--heads", type=int, default=9)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--bias-tokens", type=int, default=32768)
    parser.add_argument("--tables", nargs="+", choices=("orders", "bias"), default=("orders", "bias"))
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("There is no GPU to time.")
    torch.manual_seed(0)  # a few short rows dominate the errors, which vary threefold with the data
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}. Times are in ms.")
    if "orders" in flags.tables:
        orders_table(flags.tokens, flags.heads, flags.size)
    if "bias" in flags.tables:
        bias_table(flags.bias_tokens, flags.heads, flags.size)


if __name__ == "__main__":
    main()
