"""A quick share of the random programs. `make fuzz` runs many more."""

import pytest

from parallel._jit.ir import graphs
from tests.differential.batches import run_batch

SCAN = "scan", {"size": 3, "reverse": False, "checkpoint": False}


def assert_all_agree(outcome, mode, size):
    assert not outcome.failures, "\n\n".join(outcome.failures)
    assert outcome.counts[mode] == size


@pytest.mark.parametrize("number", range(10))
def test_eager_and_traced(number):
    assert_all_agree(run_batch(0, number, 6, modes=("eager", "traced"), shrink_seconds=10), "traced", 6)


@pytest.mark.parametrize(("transforms", "size"), [([], 20), ([("grad", {}), SCAN], 3)], ids=["flat", "grad of scan"])
@pytest.mark.quick("flat")
def test_compiled(transforms, size):
    assert_all_agree(run_batch(0, 0, size, modes=("checked",), transforms=transforms), "checked", size)


def test_a_fault_is_found_and_shrunk(monkeypatch):
    monkeypatch.setattr(graphs, "dense_copy", lambda graph, node: node)  # donation overwrites what it still needs
    failures = run_batch(0, 0, 20, modes=("traced",), transforms=[]).failures
    assert any("wrong value" in text and "donated" in text and text.count(" = ") <= 1 for text in failures)
