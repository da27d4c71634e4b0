"""Which tokens each rank holds."""

import itertools
import random

import pytest
import torch

import layers
from layers._masks.mask import node_of
from layers._masks.resolve import Grid
from parallel import sequence_order
from parallel._sharding.layouts import make_layout
from tests.reference import segments


def _layout(name, mask, length, ranks, multiple=1):
    return make_layout(name, node_of(mask), Grid.whole((1,), length, length, torch.device("cpu")), ranks, multiple)


def test_sequence_order():
    assert sequence_order("contiguous", 6, 3).tolist() == [0, 1, 2, 3, 4, 5]
    assert sequence_order("zigzag", 6, 3).tolist() == [0, 5, 1, 4, 2, 3]
    assert sequence_order("striped", 6, 3).tolist() == [0, 3, 1, 4, 2, 5]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("zigzag", 6, 2), "multiple of 4 tokens"),
        (("balanced", 8, 2), "depends on the mask"),
        (("spiral", 8, 2), "must be one of"),
        (("striped", 8, 0), "positive"),
    ],
)
def test_errors(args, message):
    with pytest.raises(ValueError, match=message):
        sequence_order(*args)


@pytest.mark.parametrize("name", ["contiguous", "zigzag", "striped", "balanced"])
def test_every_token_is_held_once_in_increasing_order_and_in_whole_chunks(name):
    for length, ranks, multiple in itertools.product((1, 7, 48, 5000), (1, 2, 3), (1, 2, 3)):
        layout = _layout(name, layers.sliding_window(3), length, ranks, multiple)
        order, runs = layout.table.flatten(), layout.table.reshape(-1, layout.chunk)
        assert len(order) >= length and layout.table.shape[1] % multiple == 0
        assert torch.equal(order[layout.inverse()], torch.arange(len(order)))
        assert (layout.table.diff() > 0).all() and (runs.diff() == 1).all() and not (runs[:, 0] % layout.chunk).any()


@pytest.mark.parametrize("seed", range(8))
def test_balanced_gives_near_equal_work_on_packed_rows(seed):
    rng, lengths, T = random.Random(seed), [], 65536
    while sum(lengths) < T:
        lengths.append(min(T - sum(lengths), max(16, int(rng.lognormvariate(7.3, 1.2)))))
    keys_seen = torch.cat([torch.arange(1, n + 1) for n in lengths]).double()
    mask = layers.causal() & layers.documents(segments(*lengths))
    balanced, zigzag = (keys_seen[_layout(name, mask, T, 8).table].sum(1) for name in ("balanced", "zigzag"))
    assert balanced.max() < 1.02 * balanced.mean() and balanced.max() < zigzag.max()


def test_zigzag_gives_equal_causal_work():
    assert len(set((_layout("zigzag", layers.causal(), 64, 4).table + 1).sum(1).tolist())) == 1
