import pytest
import torch
from torch.testing import assert_close

from zoo import optim

SHAPES = {"tall": (12, 5), "wide": (4, 9), "bias": (5,)}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"nesterov": False, "momentum": 0.5, "iterations": 3}, {"nesterov": False, "momentum": 0.5, "ns_steps": 3}),
        ({"match_adamw": True, "weight_decay": 0}, {"adjust_lr_fn": "match_rms_adamw", "weight_decay": 0}),
    ],
)
def test_muon_beside_adamw_matches_torch(ours, theirs):
    params = {name: torch.randn(shape, dtype=torch.float64) for name, shape in SHAPES.items()}
    expected = {name: x.clone() for name, x in params.items()}
    oracles = [
        torch.optim.Muon([expected["tall"], expected["wide"]], lr=0.02, **theirs),
        torch.optim.AdamW([expected["bias"]], lr=0.1),
    ]
    optimizer = optim.partition(lambda name, p: p.ndim == 2, optim.muon(0.02, **ours), optim.adamw(0.1))
    state = optimizer.init(params)
    for _ in range(5):
        grads = {name: torch.randn_like(x) for name, x in params.items()}
        updates, state = optimizer.update(grads, state, params)
        params = optim.apply_updates(params, updates)
        for name, x in expected.items():
            x.grad = grads[name]
        for oracle in oracles:
            oracle.step()
    assert_close(params, expected)


def test_a_wrong_selection_is_refused():
    params = {name: torch.ones(shape) for name, shape in SHAPES.items()}
    with pytest.raises(ValueError, match=r"'bias' has shape \[5\].*partition"):
        optim.muon(0.1).init(params)
    with pytest.raises(ValueError, match="chose none"):
        optim.partition(lambda name, p: name == "tal", optim.muon(0.1), optim.adamw(0.1)).init(params)
