"""One token's attention to a ring of keys, against dense float64: on a GPU, or else in Triton's interpreter."""

import math

import pytest
import torch

pytest.importorskip("triton")

import layers
import parallel
from layers._attention import decoding
from layers._attention.api import Options
from layers._attention.triton_kernels import decode
from layers._masks.mask import node_of
from tests.compiling import launched
from tests.layers.test_kernels import DEVICE, assert_close, randn

CAUSAL = layers.causal()
MASKS = {  # each with its rule, for a query's position, the keys' and the heads [H, 1]
    "causal": (CAUSAL, lambda q, k, h: k <= q),
    "window": (layers.sliding_window(37), lambda q, k, h: q - k < 37),
    "itself": (layers.sliding_window(1), lambda q, k, h: q == k),
    "two ranges": (layers.sliding_window(9) | layers.chunked(64), lambda q, k, h: (q - k < 9) | (q // 64 == k // 64)),
    "by head": (
        CAUSAL & layers.mask_from_fn(lambda b, h, q, k: (k + h) % 3 == 1),
        lambda q, k, h: (k + h) % 3 == 1,
    ),
}


@pytest.fixture(autouse=True)
def on_the_kernel(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(decoding, "takes_kernel", lambda q: True)


def check(positions, mask="causal", shape=(6, 2, 16, 16), dtype=torch.float32, latent=False, wrap=None, **options):
    (heads, key_heads, size, value_size), (mask, rule), rows = shape, MASKS[mask], len(positions)
    length, node = max(positions) + 1, node_of(mask)
    q, k = randn(rows, 1, heads, size, dtype=dtype), randn(rows, length, key_heads, size, dtype=dtype)
    v = k[..., :value_size] if latent else randn(rows, length, key_heads, value_size, dtype=dtype)
    slots, at = int(min(length + 5, decoding.slots_needed(node))), torch.tensor(positions, device=DEVICE)
    whole = decoding.ring_of(k, None if latent else v, math.inf)
    ring = whole.new_full((*whole.shape[:3], slots, whole.shape[4]), math.nan)  # what is not in use must not be read
    for row, position in enumerate(positions):
        kept = torch.arange(max(position - slots, 0), position)
        ring[:, row, :, kept % slots] = whole[:, row, :, kept]

    def attend(q, k, v, ring, at):
        return decoding.attend_next(q, k, v, ring, at, node, Options(return_lse=True, **options))

    out, lse = (wrap(attend) if wrap else attend)(q, k[range(rows), at, None], v[range(rows), at, None], ring, at)
    for row, position in enumerate(positions):
        keys, values = (x[row, : position + 1].double().repeat_interleave(heads // key_heads, 1) for x in (k, v))
        places = torch.arange(position + 1, device=DEVICE)
        scores = torch.einsum("hd,shd->hs", q[row, 0].double(), keys) / size**0.5
        if cap := options.get("softcap"):
            scores = cap * (scores / cap).tanh()
        if "alibi" in options:
            scores -= options["alibi"][:, None] * (position - places)
        scores = scores.masked_fill(~rule(position, places, torch.arange(heads, device=DEVICE)[:, None]), -math.inf)
        assert_close(out[row, 0], torch.einsum("hs,shd->hd", scores.softmax(1).nan_to_num(), values), dtype, "output")
        torch.testing.assert_close(lse[row, 0].double(), scores.logsumexp(1), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("mask", MASKS)
def test_rows_at_positions_of_their_own(mask):
    check([0, 66, 300], mask)


def test_changes_to_the_scores():
    check([150], softcap=1.5, alibi=torch.rand(6, device=DEVICE) / 20)


@pytest.mark.parametrize("shape", [(3, 3, 8, 8), (18, 1, 24, 40), (2, 1, 192, 128), (2, 1, 512, 512)])
def test_heads_of_any_shape(shape):
    check([140], shape=shape, dtype=torch.bfloat16 if torch.cuda.is_available() else torch.float16)


def test_a_latent_whose_first_elements_are_the_values():
    check([40], shape=(20, 1, 576, 512), latent=True)
    if torch.cuda.is_available():
        check([40], shape=(20, 1, 576, 512), dtype=torch.bfloat16, latent=True)


def test_more_shares_than_are_joined_at_once(monkeypatch):
    monkeypatch.setattr(decode, "_LONGEST_SHARE", 100)
    check([4500], shape=(2, 1, 16, 16))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("mask", ["causal", "by head"])
def test_a_long_row_among_short_ones_under_inductor(mask):
    check([5, 70_000, 4096], mask, (8, 2, 128, 128), torch.bfloat16, wrap=parallel.jit)


COMPILE = """
from layers._attention.triton_kernels import decode

decode.programs_on = lambda device: 132
half, full = torch.bfloat16, torch.float32
for size, value_size, dtype in (64, 64, half), (576, 512, half), (256, 256, full), (576, 512, full):
    q, v, keys, values = (torch.empty(1, 1, n, d, dtype=dtype) for n in (1, 64) for d in (size, value_size))
    at = torch.zeros(1, 2).long()
    decode.attend(q, q, v, keys, values, at, at, at, torch.ones(1, 1, 65).bool(), torch.ones(1, 1), 1.0, 30.0)
"""


@pytest.mark.slow
def test_it_compiles_for_ampere_and_fits_its_shared_memory():
    used = launched(COMPILE, 86)
    assert len(used) == 8 and max(map(int, used)) <= 99 << 10
