"""Stateless layers, masks and attention that compose with torch.func."""

from layers._attention.api import attention
from layers._masks.mask import Mask, causal, chunked, documents, mask_from_fn, padding, prefix_lm, sliding_window
from layers._masks.segments import segments_from_cu_seqlens
from layers._transforms.remat import remat
