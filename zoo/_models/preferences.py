"""Completions' log-probabilities, and direct preference optimization (Rafailov et al., arXiv:2305.18290)."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers import Logits
from layers._core import BIAS, Params, in_graph, is_balancing_bias, needs_gradient, require, some
from zoo._errors import InputError
from zoo._models.distillation import check_frozen, detached, frozen_policy
from zoo._models.groups import Groups, first_tokens, numbers_in, sums_by
from zoo._models.losses import _count, _run, each_loss, loads_of, with_extras
from zoo._models.model import Model, as_model


def completion_logprobs(
    model: Model | nn.Module, params: Mapping[str, Tensor], groups: Groups, mesh: Any = None
) -> Tensor:
    """Each completion's log-probability given its prompt, in order, and then zeros: [rows × T].

    Each token's is `-zoo.token_losses(model, params, groups)`.

    >>> model, groups = Model(preset("tiny")), Groups.from_ids([([1, 2, 3], [[4, 5], [6]])])
    >>> completion_logprobs(model, model.init(), groups)[:3].round()
    tensor([-11.,  -6.,   0.])
    """
    return _logprobs(model, params, groups, mesh)[0]


def dpo_loss(
    reference: Mapping[str, Tensor] | None = None, *, beta: float = 0.1
) -> Callable[..., tuple[Tensor, Tensor, dict[str, Tensor]]]:
    """A loss for `train_step`, on `Groups` of (prompt, [chosen, rejected]). It counts pairs.

    A completion's reward is `beta` times what its log-probability has gained over the reference's, and a pair's loss
    is `-logsigmoid(margin)`, for the chosen reward less the rejected. The metrics are "margin", "accuracy" (how often
    that is positive), "chosen_reward" and "rejected_reward". The model's own losses are added as in `next_token_loss`,
    and "preference_loss" is then the rest.

    Args:
        reference: frozen parameters of the same model, which may be sharded and narrower. Those that the model
            does not train may be left out, and with LoRA so may all: the base is then the reference.

    >>> model, groups = Model(preset("tiny")), Groups.from_ids([([1, 2, 3], [[4, 5], [6]])])
    >>> dpo_loss(model.init())(model, model.init(), groups)[:2]
    (tensor(0.6931), tensor(1))
    """
    if not isinstance(beta, int | float) or not 0 < beta < math.inf:
        raise InputError(f"beta must be a positive number, such as 0.1, got {beta!r}.")
    if reference is not None and not isinstance(reference, Mapping):
        raise TypeError(f"reference must be a dict of parameters, got {type(reference).__name__}.")
    return _Dpo(None if reference is None else detached(reference), beta)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Dpo:
    reference: Params | None
    beta: float
    _without_extras = "preference_loss"

    def __call__(
        self, model: Model | nn.Module, params: Params, groups: Groups, *, mesh: Any = None, seed: Any = None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        model = as_model(model)
        # First, so that its activations are gone before those that the gradient needs are made.
        frozen = model._without_dropout().with_options(remat=frozen_policy("none", model._options["remat"]))
        check_frozen("reference", frozen, reference := self._reference_for(params), params)
        before = completion_logprobs(frozen, reference, groups, mesh)
        (now, *loads), aux = _logprobs(model, params, groups, mesh, with_aux=True)
        rewards = self.beta * (now - before.detach())
        chosen, rejected = rewards[: len(rewards) // 2 * 2].view(-1, 2).unbind(1)
        count, margin = _count_pairs(groups), chosen - rejected
        is_pair = torch.arange(len(margin), device=margin.device) < count
        # What a model sows is a sum over tokens, which is to be divided by their number and not by that of pairs.
        share = count / _count(groups).clamp(min=1)
        aux = {name: x if is_balancing_bias(name, params) else x * share for name, x in aux.items()}
        loss = -(F.logsigmoid(margin) * is_pair).sum()
        total, own = with_extras(loss, count, loads, aux, params)
        own |= {} if total is loss else {self._without_extras: loss}
        each = {"accuracy": margin > 0, "margin": margin, "chosen_reward": chosen, "rejected_reward": rejected}
        return total, count, own | {name: x.detach().sum(dtype=margin.dtype) for name, x in each.items()}

    def _check_on_host(self, state: Any, groups: Any) -> None:
        """A check that fails on a GPU takes the process's tensors with it, and only the state knows what is frozen."""
        if isinstance(groups, Groups) and groups.tokens.is_cpu:
            _count_pairs(groups)
            numbers_in(groups)
        shared = state.params.keys() - state.frozen - (self.reference or {}).keys()
        if moving := sorted(name for name in shared if is_balancing_bias(name, state.params)):
            raise InputError(
                f"The reference has no copy of {some(moving)}, which each step moves. Pass dpo_loss a copy of their "
                f'first values, or freeze them with "*{BIAS}".'
            )

    def _reference_for(self, params: Params) -> Params:
        adapters = {name: x.detach() for name, x in params.items() if name.endswith((".lora_a", ".lora_b"))}
        idle = {name: torch.zeros_like(x) if name.endswith("b") else x for name, x in adapters.items()}
        if self.reference is None and not adapters:
            raise InputError("DPO needs a reference: pass dpo_loss a copy of the first parameters, or add LoRA.")
        own = idle | (self.reference or {})
        shared = tuple(name for name in params if name not in own)
        _refuse_trained(shared, tuple(params[name] for name in shared))
        return {**params, **own}


@in_graph  # Dynamo itself cannot tell what `grad` differentiates
def _refuse_trained(names: tuple[str, ...], weights: tuple[Tensor, ...]) -> None:
    if trained := [name for name, x in zip(names, weights, strict=True) if needs_gradient(x)]:
        raise InputError(
            f"The reference has no copy of {some(trained)}, which training would change. Pass dpo_loss a copy of "
            'their first values, or freeze them, as freeze=["*", "!*.lora_?"] does.'
        )


def _count_pairs(groups: Groups) -> Tensor:
    first = first_tokens(groups)
    ends = F.pad(groups.segments[..., 1:] != groups.segments[..., :-1], (0, 1), value=True)
    odd = ends & (first.cumsum(-1) % 2 == 1)
    require(~odd.any(), "DPO takes groups of (prompt, [chosen, rejected]), but one has an odd number of completions.")
    return first.sum() // 2


def _logprobs(model: Model | nn.Module, params: Mapping[str, Tensor], groups: Groups, mesh: Any, **how: bool) -> Any:
    if not isinstance(groups, Groups):
        raise TypeError(
            "groups must be zoo.Groups, as from Groups.from_ids([(prompt, [completion, ...]), ...]), got "
            f"{type(groups).__name__}."
        )
    finish = functools.partial(_sums_and_loads, groups.tokens.numel())
    return _run(finish, model, params, groups, mesh, torch.stack([groups.targets, numbers_in(groups)], -1), **how)


def _sums_and_loads(count: int, output: Logits | Tensor, both: Tensor) -> list[Tensor]:
    targets, numbers = both.unbind(-1)
    return [sums_by(numbers, -each_loss(output, targets), count), *loads_of(output)]
