"""Which parameters are the ordinary matrices of a model, which optimizers and float8 treat apart from the rest."""

from collections.abc import Collection

from torch import Tensor, nn

from layers import Experts, Linear
from layers._core import MULTIPLE, Float8Linear, is_balancing_bias, replace_in

_ROUTING = "router", "shared_gate"


def is_matrix(name: str, weight: Tensor) -> bool:
    """Experts have a row of biases each, which is no matrix."""
    return weight.ndim > 1 and not name.endswith("bias")


def is_hidden_matrix(name: str, weight: Tensor) -> bool:
    """A dense map inside a block of the decoder: no embedding, router, convolution or stack of experts."""
    owner = name.split(".")[-2:][0]
    return name.startswith("blocks.") and weight.ndim == 2 and is_matrix(name, weight) and owner not in _ROUTING


def has_no_gradient(name: str, names: Collection[str]) -> bool:
    """A balancing bias, or the gain of a block of Gemma 4. No optimizer may see one, or it would decay."""
    block, _, own = name.rpartition(".")
    return is_balancing_bias(name, names) or (own == "constant_gain" and f"{block}.mlp_out_norm.weight" in names)


def routing_layers(module: nn.Module) -> list[nn.Module]:
    found = (getattr(each, name, None) for each in module.modules() if isinstance(each, Experts) for name in _ROUTING)
    return [layer for layer in found if layer is not None]


def with_float8(module: nn.Module, wanted: bool) -> nn.Module:
    """The module, with float8 products in its `layers.Linear` of suitable sizes, or in none."""
    if wanted == any(isinstance(each, Float8Linear) for each in module.modules()):
        return module
    exact = routing_layers(module)
    chosen = [
        each
        for each in module.modules()
        if type(each) in (Linear, Float8Linear)
        and each not in exact
        and not any(size % MULTIPLE for size in each.get_parameter("weight").shape)
    ]
    if not chosen:
        raise ValueError(f"float8 needs layers.Linear modules whose sizes are multiples of {MULTIPLE}; there are none.")
    return replace_in(module, {id(each): Float8Linear if wanted else Linear for each in chosen})
