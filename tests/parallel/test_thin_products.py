"""A few rows times several matrices, against float64: on a GPU, or else in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

import parallel
from layers._kernels import thin, thin_op
from tests.layers.test_kernels import assert_close, randn

DTYPE = torch.bfloat16 if torch.cuda.is_available() else torch.float16  # the interpreter has no bfloat16


@pytest.mark.parametrize(
    ("rows", "widths", "depth"),
    [
        (1, [7], 2100),
        (33, [4000, 100], 24),
        (3, [9000, 3300], 16),
        (1, [8, 1, 13], 5),
        (2, [40, 33], 128),
        (17, [32, 5, 70], 200),
        (64, [64, 16, 16], 8),
    ],
)
def test_ragged_sizes(rows, widths, depth):
    x, matrices = randn(rows, depth, dtype=DTYPE), [randn(width, depth, dtype=DTYPE) for width in widths]
    for got, w in zip(thin.products(x, matrices), matrices, strict=True):
        assert_close(got, x.double() @ w.double().T, DTYPE, "product")


def layer(x, bias, *weights):
    """Four matrices read x, one reads other rows of it, and one is computed."""
    a, b, c, d, e = weights
    return F.linear(x, a, bias), F.linear(x, b), F.linear(x, c), x @ d.T, F.linear(x[:1], e), F.linear(x, e * 2)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "launched"), [(1, [1, 1, 3]), (5, [1, 3]), (65, [1])])
def test_under_inductor_the_matrices_that_read_the_same_rows_share_a_launch(rows, launched, monkeypatch):
    calls, products = [], thin.products
    monkeypatch.setattr(thin_op, "_is_hopper", lambda _: True)
    monkeypatch.setattr(thin_op, "_FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(thin, "products", lambda x, matrices: calls.append(len(matrices)) or products(x, matrices))
    inputs = [randn(*shape, dtype=DTYPE) for shape in [(rows, 1, 48), (24,), *((n, 48) for n in (24, 8, 8, 40, 16))]]
    run = parallel.jit(layer)
    run(*inputs)
    calls.clear()
    for got, want in zip(run(*inputs), layer(*(x.double() for x in inputs)), strict=True):
        assert_close(got, want, DTYPE, "product")
    assert sorted(calls) == launched
