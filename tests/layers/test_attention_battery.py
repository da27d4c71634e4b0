"""Masks × scores × transforms × modes × back ends, against dense float64."""

import pytest
import torch

import layers
from tests import reference as ref
from tests.layers.battery import MODES, TRANSFORMS, check, pairwise

ROWS, T, HEADS, KV_HEADS, SIZE = 2, 40, 4, 2, 16
SEGMENTS = torch.stack([ref.segments(35, 1, -4), ref.segments(3, -2, 15, 20)])
SIZES = torch.tensor([3, 34])
KEEP = torch.arange(T) >= torch.tensor([[0], [7]])
BOUNDARIES = torch.tensor([0, 6, 38, 38])


def striped(segments):
    return lambda b, h, q, k: (segments[b, q] == segments[b][k]) & ((q - k) % (h + 2) == 0)


# name -> (the mask, made inside the transforms from tensors on a device; the same from its definition)
MASKS = {
    "none": (lambda on: None, None),
    "causal": (lambda on: layers.causal(), ref.causal(T)),
    "window": (lambda on: layers.sliding_window(5), ref.sliding_window(5, T)),
    "chunked": (lambda on: layers.chunked(SIZES.to(on)), ref.chunked(SIZES, T)),
    "prefix": (
        lambda on: layers.prefix_lm(SIZES.to(on)) & layers.padding(KEEP.to(on)),
        ref.prefix_lm(SIZES, T) & ref.padding(KEEP),
    ),
    "documents": (
        lambda on: layers.causal() & layers.documents(SEGMENTS.to(on)),
        ref.causal(T) & ref.documents(SEGMENTS),
    ),
    "union": (
        lambda on: layers.sliding_window(9) | layers.documents(layers.segments_from_cu_seqlens(BOUNDARIES.to(on), T)),
        ref.sliding_window(9, T) | ref.documents(ref.segments(6, 32, -2)),
    ),
    "function": (
        lambda on: layers.mask_from_fn(striped(SEGMENTS.to(on))) | layers.sliding_window(SIZES.to(on) - 1),
        ref.from_fn(striped(SEGMENTS), ROWS, HEADS, T) | ref.sliding_window(SIZES - 1, T),
    ),
}
# name -> (fixed options, options that are differentiated)
SCORES = {
    "plain": ({}, ()),
    "softcap": ({"scale": 0.4, "softcap": 1.5}, ()),
    "sinks": ({}, ("sinks",)),
    "alibi+lse": ({"alibi": True, "return_lse": True}, ()),
    "everything": ({"scale": 0.1, "softcap": 2, "return_lse": True}, ("sinks", "alibi")),
}
# The mask and the scores with which each transform is traced.
TRACED = {
    "value": {"jit": ("none", "plain"), "compile": ("function", "everything")},
    "backward": {"jit": ("causal", "softcap"), "compile": ("union", "alibi+lse")},
    "grad": {"jit": ("window", "sinks"), "compile": ("documents", "sinks")},
    "vmap": {"jit": ("chunked", "alibi+lse"), "compile": ("prefix", "softcap")},
    "vmap(grad)": {"jit": ("prefix", "everything"), "compile": ("chunked", "plain")},
    "vmap_first(grad)": {"jit": ("documents", "plain"), "compile": ("window", "everything")},
    "grad(vmap_last)": {"jit": ("union", "softcap"), "compile": ("causal", "alibi+lse")},
    "jvp": {"jit": ("function", "sinks"), "compile": ("none", "sinks")},
    "jvp(grad)": {"jit": ("none", "alibi+lse"), "compile": ("function", "softcap")},
    "grad(grad)": {"jit": ("causal", "everything"), "compile": ("union", "plain")},
    "grad(jvp)": {"jit": ("window", "plain"), "compile": ("documents", "everything")},
    "jvp(jvp)": {"jit": ("chunked", "softcap"), "compile": ("prefix", "alibi+lse")},
    "jvp(vmap(grad))": {"jit": ("prefix", "sinks"), "compile": ("chunked", "sinks")},
    "jacrev": {"jit": ("documents", "alibi+lse"), "compile": ("window", "softcap")},
}


def compare(place, mask, scores, transform, mode):
    (make, dense), (options, learned) = MASKS[mask], SCORES[scores]
    inputs = [torch.randn(ROWS, T, heads, SIZE, **place) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    inputs += [torch.rand(HEADS, **place) / 4 for _ in learned]

    def call(attention, mask, q, k, v, *rest):
        result = attention(q, k, v, mask, **options, **{name: rest[i] for i, name in enumerate(learned)})
        return (result[0], result[1].clamp(min=-1e3)) if "return_lse" in options else result

    check(
        lambda *xs: call(layers.attention, make(place["device"]), *xs),
        lambda *xs: call(ref.attention, dense, *xs),
        inputs,
        transform,
        mode,
    )


@pytest.mark.parametrize("place", ["cpu"], indirect=True)
@pytest.mark.parametrize(("mask", "scores", "transform"), pairwise(MASKS, SCORES, TRANSFORMS))
def test_eager(place, mask, scores, transform):
    compare(place, mask, scores, transform, "eager")


@pytest.mark.parametrize("place", ["cpu"], indirect=True)
@pytest.mark.parametrize("mode", ["jit", "compile"])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.quick("*-jit-cpu", "backward-compile-cpu", "vmap(grad)-compile-cpu", "jvp-compile-cpu")
def test_compiled(place, transform, mode):
    compare(place, *TRACED[transform][mode], transform, mode)


@pytest.mark.parametrize("place", ["kernels"], indirect=True)
@pytest.mark.parametrize(
    ("mask", "scores", "transform", "mode"),
    pairwise(MASKS, SCORES, TRANSFORMS, MODES)
    if torch.cuda.is_available()
    else [  # the interpreter is slow
        ("none", "everything", "jvp(grad)", "eager"),
        ("causal", "sinks", "grad(grad)", "jit"),
        ("window", "softcap", "backward", "compile"),
        ("chunked", "plain", "jacrev", "eager"),
        ("prefix", "softcap", "jvp", "eager"),
        ("documents", "alibi+lse", "vmap(grad)", "jit"),
        ("union", "sinks", "vmap", "eager"),
        pytest.param("function", "plain", "grad", "eager", marks=pytest.mark.slow),
    ],
)
def test_kernels(place, mask, scores, transform, mode):
    compare(place, mask, scores, transform, mode)


@pytest.mark.parametrize(
    ("mask", "scores", "transform", "mode"),
    [("documents", "sinks", "vmap(grad)", "jit+inductor"), ("function", "plain", "backward", "compile+inductor")],
)
@pytest.mark.quick("*-compile+inductor")
def test_inductor(mask, scores, transform, mode):
    place = {"device": "cuda" if torch.cuda.is_available() else "cpu", "dtype": torch.float32}
    compare(place, mask, scores, transform, mode)
