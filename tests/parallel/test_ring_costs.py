"""What travels, when, and what is computed, by counting. test_mesh.py runs the checks on real ranks."""

import itertools
import re
from unittest import mock

import pytest
import torch
from torch.func import grad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import layers
from layers._attention.block import Block
from layers._core.torch import cpu_flash
from layers._masks.mask import Mask
from parallel import Mesh, P, ring_attention, shard_map, sharded_attention
from tests.parallel.test_ring import LAYOUTS, STRATEGIES
from tests.parallel.test_shard_map import compiled, jit, randn
from tests.reference import segments


class Log(TorchDispatchMode):
    """`order` has a letter for each send (s), wait for one (w), and attention kernel, forward (F) and backward (B)."""

    def __init__(self):
        super().__init__()
        self.order, self.sent, self.blocks, self.pending = "", [], [], set()
        self.additions = []  # for each, how much of `order` came before it

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **kwargs or {}), op.name().split("::")[1]
        if name == "all_to_all_single" and 0 in args[2]:  # a gather sends to every rank
            self.order += "s"
            self.sent.append(args[0])
            self.pending.add(result.data_ptr())
        elif name == "wait_tensor" and args[0].data_ptr() in self.pending:
            self.order += "w"
            self.pending.remove(args[0].data_ptr())
        elif name == "add.Tensor":
            self.additions.append(len(self.order))
        elif name in ("attention", "attention_backward"):
            self.order += "F" if name == "attention" else "B"
            block = Block(*args[4:6] if name == "attention" else args[-2:])
            self.blocks += [(scores, args[1].shape[1]) for scores in block.parts(None, args[1].shape[1])]
        return result


def logged(f, *args):
    f(*args)  # a first call may trace
    with Log() as log:
        f(*args)
    return log


def _qkv(T, dtype=torch.float64):
    return [randn(1, T, heads, 4).to(dtype) for heads in (8, 2, 2)]


def _loss(mesh, mask, layout):
    return lambda *qkv: sharded_attention(*qkv, mask, mesh=mesh, layout=layout, strategy="ring").square().sum()


def _by_autograd(loss, *qkv):
    qkv = [x.detach().requires_grad_() for x in qkv]
    return torch.autograd.grad(loss(*qkv), qkv)


def check_only_grouped_keys_travel(mesh):
    log = logged(_by_autograd, _loss(mesh, layers.causal(), "zigzag"), *_qkv(32, torch.bfloat16))
    assert {x.numel() for x in log.sent} == {2 * 8 * 2 * 4}  # keys and values × tokens × key heads × d
    assert [x.dtype for x in log.sent] == [torch.bfloat16] * 9  # three hops each way, and their gradients


def check_a_window_makes_only_the_hops_it_needs(mesh):
    for size, hops in ((1, 0), (2, 1), (9, 1), (10, 2), (17, 2), (18, 3), (99, 3)):
        mask = layers.sliding_window(size) & layers.documents(segments(20, 12))
        assert len(logged(_by_autograd, _loss(mesh, mask, "contiguous"), *_qkv(32)).sent) == 3 * hops


def check_the_next_block_is_in_flight(mesh):
    loss = _loss(mesh, layers.causal(), "zigzag")
    gradient = grad(loss, (0, 1, 2))
    for f in (lambda *qkv: _by_autograd(loss, *qkv), gradient, jit(gradient), jit(grad(layers.remat(loss), (0, 1, 2)))):
        order = logged(f, *_qkv(32)).order
        flying = [order[:i].count("s") - order[:i].count("w") for i in range(len(order))]
        forward, backward = ([n for n, letter in zip(flying, order, strict=True) if letter == x] for x in "FB")
        # Backward, the next keys travel during all hops but the last, and the last keys' gradients from the third on.
        assert forward == [1, 1, 1, 0] * (len(forward) // 4) and forward and backward == [1, 1, 2, 1], order


def check_packed_blocks_share_a_call(mesh):
    """The other ranks' keys travel during the call on a rank's own."""
    gradient = grad(_loss(mesh, layers.causal() & layers.documents(segments(20, 12)), "balanced"), (0, 1, 2))
    for f in (gradient, jit(gradient)):
        assert logged(f, *_qkv(32)).order == "sssFwwwF" + "sssBwwwBssswww"


def check_no_wait_cuts_the_sum_of_the_keys_gradients(mesh):
    """Inductor could not fuse across it."""
    gradient = grad(_loss(mesh, layers.causal() & layers.documents(segments(20, 12)), "balanced"), (0, 1, 2))
    log = logged(jit(gradient), *_qkv(32, torch.bfloat16))
    assert [n for n in log.additions if n > log.order.rindex("s") + 1] == [len(log.order)] * 6


def check_a_rank_saves_only_its_own_keys(mesh):
    saved = {}

    def note(x):
        if x.is_floating_point():
            saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes() // x.itemsize
        return x

    def local(q, k, v):
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            return ring_attention(q, k, v, layers.causal(), layout="zigzag")

    shard_map(local, mesh, P(None, "seq"), P(None, "seq"))(*(x.requires_grad_() for x in _qkv(32)))
    assert sorted(saved.values()) == [8 * 8, 8 * 2 * 4, 8 * 2 * 4, 8 * 8 * 4, 8 * 8 * 4]  # lse, k, v, q, out


def check_torch_compile_sends_the_keys_again(mesh):
    loss = compiled(_loss(mesh, layers.causal(), "zigzag"))(*(x.requires_grad_() for x in _qkv(32)))
    with Log() as log:
        loss.backward()
    assert len(log.sent) == 2 * (mesh.size - 1)  # keys, and their gradients


def _products(f, *args):
    """How many pairs of a query and a key the CPU kernel is given, forward and backward."""
    with (
        mock.patch.object(cpu_flash, "forward", wraps=cpu_flash.forward) as forward,
        mock.patch.object(cpu_flash, "backward", wraps=cpu_flash.backward) as backward,
    ):
        f(*args)
    calls = (spy.call_args_list for spy in (forward, backward))
    return [sum(c.args[0].shape[:2].numel() * c.args[1].shape[1] for c in each) for each in calls]


def check_emptied_blocks_cost_no_arithmetic(mesh):
    """With a document for each chunk, each is one square, and all other blocks are empty."""
    here = mesh.size if mesh._groups is None else 1
    for layout, chunks in (("contiguous", 1), ("zigzag", 2)):
        mask = layers.documents(segments(*[64] * chunks * mesh.size))
        done = _products(_by_autograd, _loss(mesh, mask, layout), *_qkv(64 * chunks * mesh.size))
        assert done == [64 * 64 * chunks * here] * 2


def check_no_copy_lies_between_the_messages_of_an_all_to_all(mesh):
    """Nothing fuses across a collective, so such a copy would be a pass of its own over memory."""
    letters = {"all_to_all_single": "s", "wait_tensor": "w", "clone": "c", "attention": "F", "attention_backward": "B"}
    order = []

    class Letters(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            order.append(letters.get(op.name().split("::")[1], ""))
            return op(*args, **kwargs or {})

    def loss(*qkv):
        return sharded_attention(*qkv, layers.causal(), mesh=mesh, strategy="all_to_all").square().sum()

    run, qkv = jit(grad(loss, (0, 1, 2))), _qkv(4 * mesh.size)
    run(*qkv)
    with Letters():
        run(*qkv)
    assert re.search("ssswwwF.*Bssswww", "".join(order)), "".join(order)


ON_FOUR_RANKS = [f for name, f in list(globals().items()) if name.startswith("check_") and "compile" not in name]


def test_emptied_blocks_cost_no_arithmetic():
    check_emptied_blocks_cost_no_arithmetic(Mesh.simulated(seq=4))


def _with_host_flag(docs):
    """What `documents_or_dense` makes of segments on a GPU."""
    kind, static, (start, end), parts = layers.documents(docs)._node
    return Mask((kind, static, (start, end, (end[..., 0] == docs.shape[-1])), parts))


def check_dense_hints(mesh):
    """On a GPU a hint sends its block to cuDNN, which does not read the intervals. So they must say the same."""
    T = 16 * mesh.size
    x, real = randn(1, T, 2 * mesh.size, 1), mesh._groups is not None
    single, packed = _with_host_flag(segments(T)), _with_host_flag(segments(5, T - 5))
    masks = None, layers.causal(), single, layers.causal() & single, layers.causal() & packed
    cases = [(s, layout, mask, x) for s, layout, mask in itertools.product(STRATEGIES, LAYOUTS, masks)]
    for strategy, layout, mask, x in [*cases, *((s, "zigzag", layers.causal(), x[:, 1:]) for s in STRATEGIES)]:
        with Log() as log:
            sharded_attention(x, x, x, mask, mesh=mesh, layout=layout, strategy=strategy)
        hinted = [(s, n) for s, n in log.blocks if s.dense and (s.dense_if is None or s.dense_if.all())]
        for scores, keys in hinted:
            first, count, causal = scores.dense
            i, j = torch.arange(scores.lo.shape[1])[:, None], torch.arange(keys)
            promised = (i >= first) & (j < count) & (j <= i - first if causal else True)
            assert not causal or len(i) - first == count
            seen = (j >= scores.lo[..., None]) & (j < scores.hi[..., None])
            assert_close(seen, promised.expand_as(seen), msg=f"{strategy}, {layout}, {mask}: {scores.dense}")
        if mask is masks[-1] or x.shape[1] % mesh.size:
            assert not hinted
        elif strategy == "all_to_all" or (strategy == "ring" and real and layout in ("zigzag", "balanced")):
            assert len(hinted) == len(log.blocks)  # or the GPU's fastest kernel would be lost unnoticed


@pytest.mark.parametrize("sizes", [{"seq": 1}, {"seq": 3}, {"seq": 2, "heads": 2}], ids=str)
def test_dense_hints(sizes):
    check_dense_hints(Mesh.simulated(**sizes))
