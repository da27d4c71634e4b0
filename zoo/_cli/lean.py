"""What the flags for lean training state ask of the weights, the optimizer and the step."""

from typing import Any

import torch

import parallel
from layers._core import Params, dtype_for
from zoo._cli.flags import flag
from zoo._cli.settings import Settings
from zoo._models.model import Precision


def dtype(name: str | None) -> torch.dtype | None:
    return None if name is None else getattr(torch, name)


def loading(settings: Settings) -> dict[str, Any]:
    """For `choose_model`, so that no float32 copy of the weights is ever made."""
    return {"dtype": torch.bfloat16} if settings.weight_dtype == "bfloat16" else {}


def with_weight_dtype(settings: Settings, params: Params) -> Params:
    """Adapters begin in float32, whatever their base is in."""
    if settings.weight_dtype != "bfloat16":
        return params
    floats = {name: x for name, x in params.items() if x.is_floating_point()}
    return params | {name: x.to(dtype_for(name, params, torch.bfloat16)) for name, x in floats.items()}


def storage(settings: Settings) -> dict[str, Any]:
    """For each optimizer."""
    options = {"compensate": settings.compensate, "offload": settings.offload_optimizer, "seed": settings.seed}
    return {"moment_dtype": dtype(settings.moment_dtype), **options}


def precision(settings: Settings, mesh: parallel.Mesh) -> Precision | None:
    """A model would follow its weights into bfloat16, in which most CPUs multiply slowly."""
    stays_wide = {settings.weight_dtype, settings.frozen_dtype} - {None, "float32"} and mesh.device.type != "cuda"
    return settings.precision or ("float32" if stays_wide else None)


def identity(settings: Settings) -> dict[str, Any]:
    """The flags that shape a checkpoint. Earlier runs did not record them, so they count only where they change it."""
    values = {name: getattr(settings, name) for name in ("weight_dtype", "compensate", "moment_dtype")}
    return {flag(name): x for name, x in values.items() if x and x != "float32"}
