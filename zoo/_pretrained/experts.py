"""The keys and the names of weights that families with experts share."""

from collections.abc import Iterator, Sequence
from typing import Any

from zoo._errors import InputError
from zoo._models.config import Config
from zoo._pretrained import common
from zoo._pretrained.family import Link, rename, stacked
from zoo._pretrained.settings import Settings

_FIELDS: common.Table = {"active_experts": ("num_experts_per_tok", int), "balancing": ("router_aux_loss_coef", float)}
_COUNTS = "num_local_experts", "num_experts"  # transformers takes either for the other


def read_experts(settings: Settings, default_count: int) -> dict[str, Any]:
    counts = {settings.get(key, int, None) for key in _COUNTS} - {None}
    if len(counts) > 1:
        raise InputError(f'"{_COUNTS[0]}" and "{_COUNTS[1]}" differ in {settings.origin}. Keep one of them.')
    settings.assume({"router_aux_loss_coef": 0.001})
    return settings.fields(_FIELDS) | {"experts": counts.pop() if counts else default_count}


def write_experts(config: Config, count_key: str = _COUNTS[0]) -> dict[str, Any]:
    if not config.experts:
        raise InputError(f'A "{config.family}" checkpoint must have experts. Set `experts`, or choose a dense family.')
    return common.write_fields(config, _FIELDS) | {count_key: config.experts}


def expert_weights(config: Config, module: str, parts: Sequence[str]) -> Iterator[Link]:
    """The routers, and experts that are stored one by one. `parts` are their names for gate, up and down."""
    for n in filter(config._has_experts, range(config.layers)):
        ours, theirs = f"blocks.{n}.mlp.", f"model.layers.{n}.{module}."
        yield from rename({"router": "gate"}, ours, theirs)
        for part, stored in zip(("gate", "up", "down"), parts, strict=True):
            names = (f"{theirs}experts.{expert}.{stored}.weight" for expert in range(config.experts))
            yield stacked(f"{ours}experts.{part}.weight", names)
