"""What tells one checkpoint's weights from another's, in a run's identity."""

import zlib

import torch

from layers._core import Params, nf4, some
from parallel._internal import Channel, share
from zoo._errors import InputError
from zoo._training.run.divergence import not_finite
from zoo.lora._layer import is_adapter


def weights_checksum(name: str, params: Params, channel: Channel) -> str:
    """Identifies the first weights. It sums their bits as integers, which gives the same on any mesh."""
    if broken := not_finite(params, channel):
        raise InputError(f"{name} has weights whose norm is not finite: {some(broken)}. Choose another.")
    names = sorted(key for key in params if not is_adapter(key))
    rows = (share(params[key], channel.rank, channel.size)[1] for key in names)
    # Devices may round a weight to different codes, but find the same scales.
    shares = ((nf4.scales_of(x) if nf4.is_packed(x) else x).reshape(-1) for x in rows)
    sums = [sum(int(part.view(torch.int16).sum()) for part in x.split(2**24)) if len(x) else 0 for x in shares]
    return f"{zlib.crc32(repr([sum(each) for each in zip(*channel.exchange(sums), strict=True)]).encode()):08x}"
