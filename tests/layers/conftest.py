import pytest
import torch

from layers._attention import ops


@pytest.fixture(params=["cpu", "kernels"])
def place(request, monkeypatch):
    """The device and dtype of a back end. The GPU kernels run in Triton's interpreter where there is no GPU."""
    if request.param == "cpu":
        return {"device": "cpu", "dtype": torch.float64}
    if torch.cuda.is_available():
        return {"device": "cuda", "dtype": torch.float32}
    pytest.importorskip("triton")
    monkeypatch.setitem(ops._BACK_ENDS, "cpu", "triton_kernels")
    return {"device": "cpu", "dtype": torch.float32}
