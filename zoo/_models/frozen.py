"""The narrow forms in which a model's frozen matrices can be kept."""

from collections.abc import Collection
from typing import Literal

import torch
from torch import Tensor, nn

from layers import Embedding
from layers._core import nf4
from zoo._errors import InputError
from zoo._models.matrices import routing_layers

FrozenDtype = Literal["float32", "bfloat16", "nf4"]
Dtypes = dict[str, torch.dtype]  # by parameter; uint8 stands for NF4


def narrow_dtypes(module: nn.Module, frozen: Collection[str], kind: FrozenDtype, embeddings: bool = True) -> Dtypes:
    """NF4 is for the blocks, with bfloat16 elsewhere. Norms and routers are small and sensitive, and have no entry.

    The embedding's dtype is also that of the residual stream, so without `embeddings` it is left out.
    """
    exact, found = set(routing_layers(module)), Dtypes()
    for name, layer in module.named_modules():
        wanted = hasattr(layer, "_takes_nf4") or (embeddings and isinstance(layer, Embedding))
        if wanted and layer not in exact and f"{name}.weight" in frozen:
            dense = torch.float32 if kind == "float32" else torch.bfloat16
            found[f"{name}.weight"] = torch.uint8 if kind == "nf4" and name.startswith("blocks.") else dense
    return found


def stored_as(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return nf4.quantize(weight) if dtype == torch.uint8 else weight.to(dtype)


def check_nf4() -> None:
    try:
        nf4.kernels()
    except ImportError as error:
        raise InputError(str(error)) from None
