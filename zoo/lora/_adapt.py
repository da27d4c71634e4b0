"""Adding adapters to a model, and merging them into its weights."""

import math
from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import Tensor, nn

import layers
import parallel
from layers._core import GroupedLinear, Params, at_least_float32, check_params, nf4, replace_in, some
from parallel._internal import beside, placed_like
from zoo._errors import InputError
from zoo._models.decoder import Decoder
from zoo._models.matrices import routing_layers
from zoo._models.model import Model, as_model, narrowest_matrix
from zoo._patterns import Patterns, matching
from zoo.lora._changes import remember_base
from zoo.lora._layer import Adapted, adapters, merged, with_adapter

ALL_BUT_ADAPTERS = "*", "!*.lora_?"


def add(
    model: Model | nn.Module,
    params: Mapping[str, Tensor],
    *,
    rank: int = 8,
    alpha: float | None = None,
    targets: Patterns | None = None,
    seed: int = 0,
) -> tuple[Model, Params]:
    """The model and `params`, with an adapter on each linear layer whose name fits `targets`. They compute the same.

    A layer's weight becomes `weight + alpha / rank * lora_b @ lora_a`, with the new parameters `lora_a` [rank, inputs]
    and `lora_b` [outputs, rank]. `alpha` is `2 * rank` by default. To train only those, create the `TrainState` with
    `freeze=["*", "!*.lora_?"]`, and for a classifier's head add "!score.*".
    The default targets are all the linear layers in the blocks that peft can adapt.
    Experts, routers and shared gates only fit a pattern that has the word, such as "*.experts.*" or "*.router". Each
    expert has an adapter of its own, along a first dimension.

    >>> model = Model(preset("tiny", layers=1))
    >>> model, params = add(model, model.init(), rank=4, targets="*.attention.q")
    >>> {name: tuple(x.shape) for name, x in params.items() if "lora" in name}
    {'blocks.0.attention.q.lora_a': (4, 128), 'blocks.0.attention.q.lora_b': (128, 4)}
    """
    model = as_model(model)
    check_params(model._module, params)
    model = with_adapters(model, rank, alpha, targets)
    remember_base(model, params)
    return model, with_first_values(model, params, seed)


def with_adapters(model: Model, rank: int, alpha: float | None, targets: Patterns | None) -> Model:
    if isinstance(rank, bool) or not isinstance(rank, int) or rank < 1:
        raise InputError(f"An adapter's rank must be a positive whole number, got {rank!r}.")
    if alpha is not None and not 0 < alpha < math.inf:
        raise InputError(f"An adapter's alpha must be positive, got {alpha!r}.")
    patterns = ["blocks.*"] if targets is None else [targets] if isinstance(targets, str) else list(targets)
    # As in the first release, "*" does not reach these. Adapters on all experts are often most of what is trained.
    asked = [
        name
        for name, word in routed_layers(model).items()
        if any(word in pattern and fnmatchcase(name, pattern.removeprefix("!")) for pattern in patterns)
    ]
    names = matching(patterns, [*linear_layers(model), *asked], "linear layer")
    names = [name for name in names if targets is not None or not refused_by_peft(model, name)]
    if not names:
        raise InputError(f"The targets {targets!r} leave no layer to adapt.")
    return adapted(model, dict.fromkeys(names, (rank, alpha or 2 * rank)))


def linear_layers(model: Model) -> list[str]:
    if adapters(model._module):
        raise InputError("This model has adapters already. Merge them first, with zoo.lora.merge(model, params).")
    if model._options["precision"] == "float8":
        raise InputError('A layer with an adapter has no float8 form. Use the precision "bfloat16".')
    routing, modules = routing_layers(model._module), model._module.named_modules()
    return [name for name, each in modules if type(each) in (layers.Linear, nn.Linear) and each not in routing]


def routed_layers(model: Model) -> dict[str, str]:
    """The experts' layers and those that route, each with the word that a pattern must have to reach it."""
    routing = routing_layers(model._module)
    return {
        name: "experts" if isinstance(each, GroupedLinear) else name.rpartition(".")[2]
        for name, each in model._module.named_modules()
        if isinstance(each, GroupedLinear) or (each in routing and type(each) is layers.Linear)
    }


def refused_by_peft(model: Model, name: str) -> bool:
    """transformers' fused Mamba kernel reads this layer's weight, and would skip its adapter."""
    has_mamba = isinstance(model._module, Decoder) and model.config.family in ("mamba2", "nemotron_h")
    return has_mamba and name.endswith(".out_proj")


def adapted(model: Model, sizes: Mapping[str, tuple[int, float]]) -> Model:
    """`sizes` has the rank and alpha for each layer."""
    module = model._module
    owners = Counter(id(p) for each in module.modules() for p in each.parameters(recurse=False))
    if tied := [name for name in sizes if owners[id(module.get_parameter(f"{name}.weight"))] > 1]:
        raise InputError(f"The weight of {some(tied)} is tied to another, so an adapter could not be merged into it.")
    return exchanged(model, {name: with_adapter(module.get_submodule(name), *size) for name, size in sizes.items()})


def exchanged(model: Model, modules: Mapping[str, nn.Module]) -> Model:
    if hasattr(model._module, "_needed"):
        raise InputError("This model is patched, and would lose patches. Start from the plain one, and patch it last.")
    root = model._current()
    for name, new in modules.items():
        vars(new).update({key: x for key, x in vars(root.get_submodule(name)).items() if "_hook" in key})
    return model._with_module(replace_in(root, {id(root.get_submodule(name)): new for name, new in modules.items()}))


def with_first_values(model: Model, params: Mapping[str, Tensor], seed: int) -> Params:
    new = {}
    for name, layer in adapters(model._module).items():
        alone = nn.ModuleDict({name.replace(".", "/"): nn.ParameterDict({"lora_a": layer.lora_a})})
        (new[f"{name}.lora_a"],) = layers.init(alone, seed).values()
        new[f"{name}.lora_b"] = new[f"{name}.lora_a"].new_zeros(layer.lora_b.shape)
    return joined(model, params, new)


def joined(model: Model, params: Mapping[str, Tensor], new: Params) -> Params:
    """`params` and the adapters' values, each placed as its layer's weight is, in at least float32."""

    def placed(name: str) -> Tensor:
        weight = params[f"{name.rpartition('.')[0]}.weight"]
        return beside(new[name].to(at_least_float32(weight.dtype)).contiguous(), weight)

    return {name: placed(name) if name in new else params[name] for name in model.shapes}


def merge(model: Model, params: Mapping[str, Tensor]) -> tuple[Model, Params]:
    """The plain model, and weights that include the adapters. `zoo.save` takes the pair.

    An adapted weight in 4 bits is dequantised, to the dtype of the other matrices.

    >>> plain = Model(preset("tiny", layers=1))
    >>> model, params = merge(*add(plain, plain.init()))
    >>> params.keys() == plain.shapes.keys()
    True
    """
    found, params = adapters_of(model, params), dict(params)
    dense = narrowest_matrix(params)
    for name, layer in found.items():
        old = params[f"{name}.weight"]
        whole = parallel.gather([old, params.pop(f"{name}.lora_a"), params.pop(f"{name}.lora_b")])
        new = merged(whole[0], whole[1], whole[2], layer.alpha)
        params[f"{name}.weight"] = beside(new.to(dense), old) if nf4.is_packed(old) else placed_like(new, old)
    return exchanged(model, {name: layer.plain() for name, layer in found.items()}), params


def adapters_of(model: Model, params: Mapping[str, Tensor]) -> dict[str, Adapted]:
    if not isinstance(model, Model) or not (found := adapters(model._module)):
        raise InputError("This model has no adapters. Pass the one that zoo.lora.add or zoo.lora.load returned.")
    check_params(model._module, params)
    return found
