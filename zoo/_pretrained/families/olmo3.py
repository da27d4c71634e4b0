"""OLMo 3: OLMo 2 with a window in three layers of four, whose RoPE is not scaled."""

from typing import Any

from layers import Rope
from zoo._errors import warn
from zoo._models.config import Config
from zoo._pretrained import common
from zoo._pretrained.families.olmo2 import OLMO2
from zoo._pretrained.family import Family
from zoo._pretrained.rope import ORIGINAL, read_rope, write_rope
from zoo._pretrained.rope_sets import as_parameters, by_layer_type, ropes_by_type
from zoo._pretrained.settings import Settings
from zoo._pretrained.windows import FULL, SLIDING, first_window, pattern, read_windows, write_windows

_THETA = 500_000.0


def _read_config(settings: Settings) -> dict[str, Any]:
    fields = common.read_common(settings, common.ATTENTION_BIAS)
    windows = read_windows(settings, [(n + 1) % 4 != 0 for n in range(fields["layers"])])
    settings.take([ORIGINAL])
    sets, theta = by_layer_type(settings), settings.positive("rope_theta", float, _THETA)
    sets[FULL] = {"rope_theta": theta} | sets[FULL] | settings.get("rope_scaling", dict, {})
    if any(windows) and theta != _THETA and "rope_theta" not in sets[SLIDING]:
        warn(
            f'As in transformers 5, "rope_theta" in {settings.origin} is not for the layers with a window, which have '
            f'{_THETA:g}. Version 4 gives it to all. Say which is meant in "rope_parameters", under "{SLIDING}".'
        )
    full, sliding = (
        read_rope(
            Settings({"rope_parameters": sets[kind]}, f"{settings.origin} ({kind})"), _THETA, fields["max_length"]
        )
        for kind in (FULL, SLIDING)
    )
    rope = pattern([sliding if window else full for window in windows])
    return fields | {"rope": rope, "windows": windows, "norm_placement": "after", "qk_norm": "full"}


def _write_config(config: Config) -> dict[str, Any]:
    ropes = ropes_by_type(config, Rope(_THETA), Rope(_THETA))
    keys = OLMO2.write_config(config) | write_windows(config) | write_rope(ropes[FULL], config.max_length)
    if ropes[SLIDING] != Rope(_THETA) or ropes[FULL].theta != _THETA:
        keys["rope_parameters"] = {kind: as_parameters(rope, config.max_length) for kind, rope in ropes.items()}
    return keys | {"sliding_window": first_window(config) or config.max_length}  # transformers needs one


OLMO3 = Family(
    architecture="Olmo3ForCausalLM",
    read_config=_read_config,
    write_config=_write_config,
    weights=OLMO2.weights,
    defaults={**OLMO2.defaults, "sliding_window": 4096},
)
