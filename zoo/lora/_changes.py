"""Which weights have changed since the adapters were added. A model holds no weights, so it keeps their checksums."""

import json
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from layers._core import some, transforms_active
from parallel._internal import Channel, arrive_together, is_dtensor, mesh_of, share
from zoo._errors import warn
from zoo._models.model import Model
from zoo._pretrained.vocabulary import TABLES
from zoo.lora._layer import is_adapter

_ROUNDED = torch.float32, torch.bfloat16, torch.float16  # a weight that was only cast has not changed
_CHUNK = {"cpu": 1 << 18, "cuda": 1 << 24}


def remember_base(adapted: Model, params: Mapping[str, Tensor]) -> None:
    """Call it on a model that has just been made, on every rank."""
    known = {name: x for name, x in sorted(params.items()) if _has_values(x)}
    if not arrive_together(mesh := mesh_of(list(known.values())), "zoo.lora.add"):
        known, mesh = {name: x for name, x in known.items() if not is_dtensor(x)}, None  # `save` warns of the others
    channel = Channel(mesh)
    own = [_checksums(*share(x, channel.rank, channel.size), _ROUNDED) for x in known.values()]
    sums = dict(zip(known, torch.tensor(channel.exchange(own)).sum(0).tolist(), strict=True))
    if getattr(adapted._module, "_has_new_tokens", False):  # no checkpoint has these rows
        sums |= {name: [] for name in TABLES}
    vars(adapted._module)["_base_checksums"] = json.dumps(sums)  # a string, which copies of the module pass over


def changed_weights(model: Model, params: Mapping[str, Tensor]) -> list[str]:
    sums = json.loads(getattr(model._module, "_base_checksums", "{}"))
    names = [name for name in model.shapes if not is_adapter(name)]
    if unknown := [name for name in names if name not in sums or is_dtensor(params[name]) or params[name].is_meta]:
        warn(
            f"There is no telling whether {some(unknown)} were trained, so they are not saved with the adapters. Pass "
            "whole tensors, or name the trained weights with also=, which may be empty."
        )
    now = {name: _checksums(*share(params[name], 0, 1), _ROUNDED[:1])[0] for name in names if name not in unknown}
    return [name for name in now if now[name] not in sums[name]]


def _has_values(x: Tensor) -> bool:
    return (type(x) in (Tensor, nn.Parameter) or is_dtensor(x)) and not x.is_meta and not transforms_active()


def _checksums(rows: range, x: Tensor, dtypes: tuple[torch.dtype, ...]) -> list[int]:
    """For each dtype, the sum of the bits of x rounded to it. It is the same on any device, and adds up over shares.

    Each row has a factor of its own, so that rows which have changed places are noticed.
    """
    x = torch.view_as_real(x) if x.is_complex() else x
    sums = torch.zeros(len(dtypes), dtype=torch.int64, device=x.device)
    if not x.numel():
        return sums.tolist()
    x, factors = x.detach().reshape(len(rows), -1), 2 * torch.arange(rows.start, rows.stop, device=x.device) + 1
    size = max(_CHUNK.get(x.device.type, 1 << 24) // x.shape[1], 1)
    for part, factor in zip(x.split(size), factors.split(size), strict=True):
        sums += torch.stack([(part.to(each).float().view(torch.int32).sum(1) * factor).sum() for each in dtypes])
    return sums.tolist()
