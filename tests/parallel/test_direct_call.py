"""After its first call, a compiled piece runs without torch's wrappers, wherever those only passed things on."""

from types import SimpleNamespace

import pytest
import torch
from torch._inductor.output_code import CompiledFxGraph
from torch.testing import assert_close

import parallel
from layers._core.torch.direct_call import directly


def test_later_calls_skip_the_wrappers_and_autograd_still_sees_a_store(monkeypatch):
    wrapped, call = [], CompiledFxGraph.__call__
    monkeypatch.setattr(CompiledFxGraph, "__call__", lambda *args: wrapped.append(None) or call(*args))
    for _ in range(2):  # the second is loaded from the cache on disk
        step, x = parallel.jit(lambda x, y: (x * 2 + y, x - y), donate=0), torch.ones(5)
        results = [step(x, torch.full((5,), float(n)))[1] for n in range(3)]
        assert [r[0].item() for r in results] == [1, 1, 3] and x.tolist() == [12] * 5
        loss = (x * torch.ones(5, requires_grad=True)).sum()
        step(x, torch.ones(5))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        assert len(wrapped) <= 1
        del step, wrapped[:]


@pytest.mark.parametrize("change", ["arguments", "results"])
def test_wrappers_that_do_more_stay(change):
    code = SimpleNamespace(current_callable=lambda inputs: [inputs[0] - inputs[1]])

    def wrapped(a, b):
        return code.current_callable([b, a]) if change == "arguments" else [-code.current_callable([a, b])[0]]

    run = directly(wrapped, code, [])
    for _ in range(3):
        assert_close(run(torch.ones(2), torch.zeros(2)), [-torch.ones(2)])
