"""Stateless layers, masks and attention that compose with torch.func."""

from layers import _core  # noqa: F401 (first, because its list imports from all the other folders)

# isort: split
from layers import random  # noqa: F401 (not in __all__, or `import *` would replace Python's own)
from layers._attention.api import attention
from layers._core.remat import remat
from layers._core.scan.api import scan
from layers._experts.layer import Experts
from layers._experts.routing import Routing
from layers._head.logits import Logits
from layers._masks.mask import Mask, causal, chunked, documents, mask_from_fn, padding, prefix_lm, sliding_window
from layers._masks.segments import segments_from_cu_seqlens
from layers._nn.basic import MLP, Embedding, Linear, RMSNorm
from layers._nn.context import Context
from layers._nn.rope import Rope
from layers._nn.self_attention import SelfAttention
from layers._nn.weights import apply, init, weight
from layers._random.dropout import Dropout, dropout
from layers._recurrent.delta_net import GatedDeltaNet
from layers._recurrent.mamba2 import Mamba2

__all__ = [
    "MLP",
    "Context",
    "Dropout",
    "Embedding",
    "Experts",
    "GatedDeltaNet",
    "Linear",
    "Logits",
    "Mamba2",
    "Mask",
    "RMSNorm",
    "Rope",
    "Routing",
    "SelfAttention",
    "apply",
    "attention",
    "causal",
    "chunked",
    "documents",
    "dropout",
    "init",
    "mask_from_fn",
    "padding",
    "prefix_lm",
    "remat",
    "scan",
    "segments_from_cu_seqlens",
    "sliding_window",
    "weight",
]
