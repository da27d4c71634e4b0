"""The keys and the names of weights of DeepSeek-V3's experts, which GLM and Nemotron took over."""

from collections.abc import Iterator, Mapping
from typing import Any

from layers import Routing
from layers._core import BIAS
from zoo._errors import InputError
from zoo._models.config import Config
from zoo._pretrained import common
from zoo._pretrained.experts import expert_weights
from zoo._pretrained.family import Link
from zoo._pretrained.settings import Settings
from zoo._pretrained.windows import pattern

STORED_BIAS = "gate.e_score_correction_bias"
# transformers reads none of these. DeepSeek's own code and servers such as vLLM do, and assume a softmax without them.
MAKERS_KEYS = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
_FIELDS: common.Table = {"experts": ("n_routed_experts", int), "active_experts": ("num_experts_per_tok", int)}
_FIELDS = {**_FIELDS, "normalize_routing": ("norm_topk_prob", bool), "expert_dim": ("moe_intermediate_size", int)}
_ROUTING = {"groups": ("n_group", int), "active_groups": ("topk_group", int), "scale": ("routed_scaling_factor", float)}
# transformers neither adds a balancing loss to these families nor moves their bias. It keeps the keys, unread.
_RATE, _BALANCING = "router_bias_update_rate", "router_aux_loss_coef"
_PARTS = "gate", "up", "down"


def read_routing(settings: Settings) -> dict[str, Any]:
    """All about the experts but their layers and the shared one."""
    fields = settings.fields(_FIELDS) | {"balancing": settings.get(_BALANCING, float, 0.0)}
    settings.only("num_local_experts", fields["experts"])  # transformers takes it for "n_routed_experts"
    for key, implemented in MAKERS_KEYS.items():
        settings.only(key, implemented)
    settings.take(["auto_map", "aux_loss_alpha", "ep_size", "seq_aux"])
    options = settings.fields(_ROUTING) | {"bias_rate": settings.get(_RATE, float, Routing.bias_rate)}
    try:
        return fields | {"routing": Routing(**options)}
    except ValueError as error:
        raise InputError(f'In the routing of {settings.origin} ("n_group", "topk_group", "{_RATE}"): {error}') from None


def write_routing(config: Config) -> dict[str, Any]:
    if not (routing := config.routing):
        raise InputError(
            f'A "{config.family}" checkpoint must have experts with a routing=layers.Routing(). Set `experts` and '
            "`routing`, or choose another family."
        )
    keys = {key: kind(getattr(config, field) or 0) for field, (key, kind) in _FIELDS.items()}
    keys["moe_intermediate_size"] = config.expert_dim or config.mlp_dim
    keys |= {key: kind(getattr(routing, field)) for field, (key, kind) in _ROUTING.items()}
    keys |= {} if routing.bias_rate == Routing.bias_rate else {_RATE: routing.bias_rate}
    return keys | ({_BALANCING: float(config.balancing)} if config.balancing else {})


def read_deepseek_experts(settings: Settings, layers: int) -> dict[str, Any]:
    """Some dense layers, then experts, with shared ones that are stored as one wide MLP."""
    fields, first = read_routing(settings), settings.get("first_k_dense_replace", int)
    fields["shared_expert_dim"] = fields["expert_dim"] * settings.positive("n_shared_experts", int)
    return fields | {"expert_layers": pattern([n >= first for n in range(layers)])}


def write_deepseek_experts(config: Config) -> dict[str, Any]:
    keys, first = write_routing(config), next(filter(config._has_experts, range(config.layers)), config.layers)
    shared = max((config.shared_expert_dim or 0) // keys["moe_intermediate_size"], 1)
    return keys | {"first_k_dense_replace": first, "n_shared_experts": shared}


def deepseek_weights(config: Config, block: Mapping[str, str] = common.BLOCK) -> Iterator[Link]:
    yield from common.weights(config, {**block, **{f"mlp.shared.{n}": f"mlp.shared_experts.{n}_proj" for n in _PARTS}})
    yield from expert_weights(config, "mlp", [f"{n}_proj" for n in _PARTS])
    for n in range(config.layers):
        yield Link((f"blocks.{n}.mlp.{BIAS}",), (f"model.layers.{n}.mlp.{STORED_BIAS}",))


def later_layers(config: Config) -> str:
    """A regular expression for the weights of multi-token prediction, which are stored as layers after the last."""
    count = config.extras.get("num_nextn_predict_layers", config.extras.get("num_mtp_layers", 1))
    numbers = range(config.layers, config.layers + (min(count, 64) if isinstance(count, int) else 0))
    return rf"(model\.)?layers\.({'|'.join(map(str, numbers))})\..*"
