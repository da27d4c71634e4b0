"""Work that `jit` moves into or out of a block: the values stay, and the graph changes as intended."""

import functools

import pytest
import torch
from torch.func import grad
from torch.testing import assert_close

import layers
import parallel
from parallel._jit.backend import executable
from parallel._jit.ir import calls
from tests.zoo.small import packed_batch, raw_gradient, small_model

jit = functools.partial(parallel.jit, compile="trace")


def graphs_built(monkeypatch):
    built = []
    monkeypatch.setattr("parallel._jit.api.build", lambda x, *_: built.append(x) or executable.build(x, False))
    return built


def test_a_blocks_gradients_wait_in_bfloat16_for_the_loops_that_read_them(monkeypatch):
    def f(weights, x):
        context = layers.Context.create(torch.zeros(len(x), dtype=torch.long))
        for a, b in weights:
            x = context.block(lambda x, a, b: (x @ a.bfloat16()).tanh() @ b.bfloat16(), x, a, b)
        return x.float().sum()

    def step(weights, x):
        """Each first gradient is read by two loops, and each second one by a product."""
        return [(da * 3 + a, da.sum(), db @ b) for (da, db), (a, b) in zip(grad(f)(weights, x), weights, strict=True)]

    built = graphs_built(monkeypatch)
    inputs = [list(pair) for pair in torch.randn(3, 2, 4, 4)], torch.randn(5, 4).bfloat16()
    assert_close(jit(step)(*inputs), step(*inputs), rtol=0, atol=0)
    given = [
        x.dtype
        for node in built[0].find_nodes(op="call_function", target=calls.REGION)
        for x in node.meta["val"]
        if x.shape == (4, 4)
    ]
    assert given.count(torch.bfloat16) == given.count(torch.float32) == 3


@pytest.mark.parametrize("policy", ["none", "full"])
def test_a_block_hands_its_cotangent_on_in_both_dtypes(policy, monkeypatch):
    def f(weights, x):
        context = layers.Context.create(torch.zeros(len(x), dtype=torch.long), remat=policy)
        for w in weights:
            x = context.block(lambda x, w: x + x.sin().bfloat16() @ w, x, w)
        return x.square().sum()

    built = graphs_built(monkeypatch)
    inputs = list(torch.randn(3, 4, 4).bfloat16()), torch.randn(5, 4)
    assert_close(jit(grad(f, (0, 1)))(*inputs), grad(f, (0, 1))(*inputs), rtol=0, atol=0)
    last = built[0].find_nodes(op="call_function", target=calls.REGION)[-1]
    handed = [
        x.meta["val"].dtype for x in last.args[0] if x.args and x.args[0].meta.get("region") is last.meta["region"]
    ]
    assert handed == [torch.float32, torch.bfloat16]


def test_a_slice_is_widened_inside_its_block(monkeypatch):
    def f(x):
        return layers.remat(lambda x: (x @ x)[-1].float())(x) + 1

    built, x = graphs_built(monkeypatch), torch.randn(4, 4).bfloat16()
    assert_close(jit(f)(x), f(x))
    assert built[0].find_nodes(op="call_function", target=calls.REGION)[0].meta["val"][0].dtype == torch.float32


def test_what_no_block_reads_is_not_made_and_scaling_waits_for_its_reader(monkeypatch):
    def f(x):
        block = layers.remat(lambda x, unread: x @ x)
        scaled = block(x, x.cumsum(0)) * x.sum()
        return scaled.T + block(x + 1, x)

    built, x = graphs_built(monkeypatch), torch.randn(4, 4)
    assert_close(jit(f)(x), f(x))
    names = [node.target.__name__.partition(".")[0] for node in built[0].nodes if node.op == "call_function"]
    assert "cumsum" not in names and names[-3:] == ["mul", "permute", "add"]


@pytest.mark.parametrize(("head_dim", "waits"), [(128, False), (32, True)])
@pytest.mark.parametrize("remat", ["none", "full"])
def test_a_step_on_hopper_asks_whether_rows_are_dense_only_if_that_helps(head_dim, waits, remat, monkeypatch):
    def flagged(segments):
        """As on a GPU, where the flag's way to the host is a wait."""
        kind, static, data, parts = layers.documents(segments)._node
        return layers.Mask((kind, static, (*data, segments.count_nonzero(-1) == 0), parts))

    monkeypatch.setattr("layers._nn.context.documents_or_dense", flagged)
    monkeypatch.setattr("layers._attention.api.runs_gluon", lambda q: True)
    built = graphs_built(monkeypatch)
    raw_gradient(*small_model(head_dim=head_dim), packed_batch([5, 3]), remat=remat)
    assert any("count_nonzero" in str(node.target) for node in built[0].nodes) == waits
