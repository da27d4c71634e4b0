"""A layer with dropout that is called several times draws a mask for each call, however the calls are run."""

import pytest
import torch
from torch import nn
from torch.func import grad
from torch.testing import assert_close

import layers
import parallel
import zoo

TOKENS, CALLS, WIDTH = torch.arange(24).view(2, 12), 7, 64


class Repeating(nn.Module):
    """One layer, called 7 times. Its result holds the 7 masks, each times a weight."""

    def __init__(self, way):
        super().__init__()
        self.scale, self.way = layers.weight(WIDTH, std=1), way
        self.drop, self.idle = layers.Dropout(), layers.Dropout()

    def forward(self, tokens, context):
        x = self.scale.expand(*tokens.shape, -1)

        def twice(x):
            return torch.stack([self.drop(x), self.drop(x)])

        def scanned(f, length, carry=None, **options):
            return layers.scan(lambda carry, _: (carry, f(x)), carry, length=length, **options)[1].flatten(0, 1)

        first = self.drop(x)
        middle = {
            "loop": lambda: torch.stack([self.drop(x) for _ in range(4)]),
            "blocks": lambda: torch.stack([context.block(self.drop, x) for _ in range(4)]),
            "remat": lambda: torch.cat([layers.remat(twice)(x), layers.remat(layers.remat(twice))(x)]),
            "scan": lambda: scanned(twice, 2, carry=0),
            "checkpoint": lambda: scanned(lambda x: self.drop(x)[None], 4, checkpoint=3),
            "nested": lambda: scanned(lambda x: scanned(lambda x: context.block(self.drop, x)[None], 2), 2),
            "inner jit": lambda: torch.cat([parallel.jit(twice, compile="trace")(x) for _ in range(2)]),
        }[self.way]()
        return torch.cat([first, *middle, *context.block(twice, x)], -1)


def run(way, mesh=None, **options):
    """The masks, and those of the backward pass, as the gradient of a random weighting."""
    model = zoo.Model(Repeating(way), **options).with_dropout(3, 0.5)

    def weighted(params, weights):
        y = model(params, TOKENS, mesh=mesh).unflatten(-1, (CALLS, WIDTH))
        return (y * weights).sum(), y

    return grad(weighted, has_aux=True)


def inputs():
    return {"scale": torch.ones(WIDTH).double()}, torch.randn(*TOKENS.shape, CALLS, WIDTH).double()


def test_the_masks_of_one_layer_are_independent():
    masks = run("loop")(*inputs())[1].movedim(2, 0).flatten(1) / 2
    assert (masks.mean(1) - 0.5).abs().max() < 0.05
    assert torch.corrcoef(masks).triu(1).abs().max() < 0.1  # four standard deviations


@pytest.mark.parametrize("how", ["eager", "remat", "trace", "mesh", "traced mesh", "inductor"])
@pytest.mark.parametrize("way", ["blocks", "remat", "scan", "checkpoint", "nested"])
@pytest.mark.quick("*-eager", "blocks-remat", "nested-trace", "checkpoint-mesh")
def test_they_are_those_of_a_plain_loop_in_both_passes(way, how):
    mesh = parallel.Mesh.simulated(data=2, seq=2) if "mesh" in how else None
    f, (params, weights) = run(way, mesh, remat="full" if how in ("remat", "inductor") else "none"), inputs()
    f = parallel.jit(f, compile=how == "inductor" or "trace") if "trace" in how or how == "inductor" else f
    (gradient, got), want = f(params, weights), run("loop")(params, weights)[1]
    assert torch.equal(got, want)
    assert_close(gradient["scale"], (want * weights).sum((0, 1, 2)))


def test_the_calls_of_one_block_compile_once():
    model = zoo.Model(Repeating("blocks")).with_dropout(3, 0.5)
    graph = parallel.jit(lambda params: model(params, TOKENS)).trace(inputs()[0]).graph
    assert graph.count("\nblock") == 2  # the layer, and `twice`


def test_calls_that_cannot_be_counted_are_refused():
    with pytest.raises(RuntimeError, match=r"might repeat a mask.*around the whole model"):
        zoo.Model(Repeating("inner jit")).with_dropout(3, 0.5)(inputs()[0], TOKENS)
