"""Sigmoid and grouped routing, against a loop over the tokens and a dense sum over the experts."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import layers
from layers import Experts, Routing
from tests.layers.battery import TRANSFORMS, check

GROUPED = Routing(groups=3, active_groups=2, scale=1.5)


def dense(params, x, routing, normalize=True):
    """Every expert on every token, with ranks in place of topk."""

    def above(x):
        return (x[..., None, :] > x[..., None]).sum(-1)

    def mlp(name, x):
        hidden = F.relu((params[f"{name}.up.weight"] * x[..., None, :]).sum(-1)) ** 2
        return (params[f"{name}.down.weight"] * hidden[..., None, :]).sum(-1)

    logits = x @ params["router.weight"].T
    scores = logits.sigmoid() if routing.scores == "sigmoid" else logits.softmax(-1)
    rated = (scores + params.get("balancing_bias", 0)).unflatten(-1, (routing.groups, -1))
    allowed = above((rated * (above(rated) < 2)).sum(-1)) < routing.active_groups
    picked = above(rated.where(allowed[..., None], -1e9).flatten(-2)) < 3
    weights = scores * picked
    weights = routing.scale * (weights / weights.sum(-1, keepdim=True) if normalize else weights)
    inner = x @ params["to_latent.weight"].T if "to_latent.weight" in params else x
    y = (mlp("experts", inner[..., None, :]) * weights[..., None]).sum(-2)
    y = y @ params["from_latent.weight"].T if "from_latent.weight" in params else y
    y = y + mlp("shared", x) * ((x @ params["shared_gate.weight"].T).sigmoid() if routing.shared_gate else 1)
    return y, torch.stack([picked.to(x.dtype), scores / scores.sum(-1, keepdim=True)]).flatten(1, -2).sum(1)


def problem(routing=GROUPED, normalize=True, **options):
    options |= dict(experts=9, active=3, gated=False, activation="relu2", shared=3, normalize=normalize)
    layer = Experts(4, 5, routing=routing, **options)
    shapes = {name: p.shape for name, p in layer.named_parameters() if name != "balancing_bias"}
    inputs = [torch.randn(shape, dtype=torch.float64) * 0.7 for shape in [(2, 3, 4), *shapes.values()]]
    bias = {} if routing.bias_rate is None else {"balancing_bias": torch.randn(9) / 4}

    def params(weights):
        return dict(zip(shapes, weights, strict=True)) | bias

    return (
        lambda x, *weights: layers.apply(layer, params(weights), x),
        lambda x, *weights: dense(params(weights), x, routing, normalize),
        inputs,
    )


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_every_transform(transform):
    check(*problem(), transform, "eager")


@pytest.mark.parametrize(
    "options",
    [
        dict(routing=Routing(scores="softmax", shared_gate=True), normalize=False),
        dict(routing=Routing(bias_rate=None, groups=3), latent=2),
    ],
    ids=["softmax", "latent"],
)
def test_options(options):
    check(*problem(**options), "grad", "eager")


def test_scores_that_all_underflow_give_zeros():
    layer = Experts(2, 2, experts=3, active=2, routing=Routing())
    y, load = layers.apply(layer, layers.init(layer) | {"router.weight": torch.full((3, 2), -200.0)}, torch.ones(1, 2))
    assert_close((y, load[1]), (torch.zeros(1, 2), torch.zeros(3)))


@pytest.mark.parametrize(
    ("routing", "options", "message"),
    [
        ({"scores": "tanh"}, {}, "scores must be"),
        ({"active_groups": 2}, {}, "from 1 to groups"),
        ({"scale": 0}, {}, "scale must be"),
        ({"bias_rate": -1}, {}, "bias_rate must be"),
        ({"groups": 4}, {}, "equal parts"),
        ({"groups": 6, "active_groups": 3}, {}, "2 or more"),
        ({"groups": 3}, {}, "hold only 2"),
        ({"shared_gate": True}, {}, "needs a shared expert"),
        ({}, {"gated": False, "limit": 7.0}, "gated=True"),
        ({}, {"latent": 0}, "latent must be"),
    ],
)
def test_refusals(routing, options, message):
    with pytest.raises(ValueError, match=message):
        Experts(4, 4, experts=6, active=3, routing=Routing(**routing), **options)
