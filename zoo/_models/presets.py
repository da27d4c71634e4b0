"""Shapes to train from scratch."""

import dataclasses
import difflib
from typing import Any

from layers import Rope
from zoo._errors import InputError
from zoo._models.config import Config

_BYTES = 257  # and end of text

PRESETS = {
    "tiny": Config(
        vocab_size=_BYTES, dim=128, layers=3, heads=4, kv_heads=2, head_dim=32, mlp_dim=384, max_length=1024
    ),
    # As "tiny", in the form of a dense Qwen3-Next: two recurrent layers, then one of attention
    "hybrid": Config(
        vocab_size=_BYTES,
        dim=128,
        layers=3,
        heads=4,
        kv_heads=2,
        head_dim=32,
        mlp_dim=384,
        max_length=1024,
        mixers=("delta_net", "delta_net", "attention"),
        norm="offset_rms",
        qk_norm="head",
        attention_gate=True,
        family="qwen3_next",
    ),
    "small": Config(vocab_size=_BYTES, dim=512, layers=8, heads=8, kv_heads=4, head_dim=64, mlp_dim=1536),
    # SmolLM2-135M's shape
    "135m": Config(
        vocab_size=49152, dim=576, layers=30, heads=9, kv_heads=3, head_dim=64, mlp_dim=1536, rope=Rope(theta=100_000.0)
    ),
    # Llama-3.2-1B's shape
    "1b": Config(
        vocab_size=128256,
        dim=2048,
        layers=16,
        heads=32,
        kv_heads=8,
        head_dim=64,
        mlp_dim=8192,
        rope=Rope(theta=500_000.0, scaling="llama3", factor=32.0),
        max_length=131072,
    ),
}


def preset(name: str, **changes: Any) -> Config:
    """The config "tiny", "hybrid", "small", "135m" or "1b", with any of its fields changed.

    >>> preset("tiny", layers=2).layers
    2
    """
    if name.lower() not in PRESETS:
        close = difflib.get_close_matches(name.lower(), PRESETS, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise InputError(f"There is no preset {name!r}.{hint} The presets are {', '.join(PRESETS)}.")
    return dataclasses.replace(PRESETS[name.lower()], **changes)
